"""What every backend has in common, and the buffers and stream order of those on a GPU."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trt_attn.backends.limits import Limits
from trt_attn.backends.signature import OUTPUT, Dimensions, Signature
from trt_attn.ops import dtypes


class Runner(ABC):
    """Runs a graph on tensors from any device. The result is on `device`, and is the caller's to keep."""

    def __init__(self, backend: str, signature: Signature, device: torch.device, limits: Limits | None = None) -> None:
        self.backend, self.signature, self.device, self.limits = backend, signature, device, limits

    def __call__(self, feed: Mapping[str, Tensor]) -> Tensor:
        dimensions = self.signature.measure(feed)
        if self.limits:
            self.limits.check(dimensions)
        return self._run(feed, dimensions)

    @abstractmethod
    def _run(self, feed: Mapping[str, Tensor], dimensions: Dimensions) -> Tensor: ...


class DeviceRunner(Runner):
    """Work is queued behind the caller's current stream, and the host never waits for it.

    The inputs are copied into buffers that only ever grow, so their addresses hold while the shapes do, as a CUDA graph
    needs. The result is copied out, since a pipeline keeps one prediction while it asks for the next.
    """

    def __init__(self, backend: str, signature: Signature, device: torch.device, limits: Limits | None = None) -> None:
        super().__init__(backend, signature, device, limits)
        self.stream = torch.cuda.Stream(device)
        self._finished = torch.cuda.Event()  # The last call may have been on another stream.
        self._lock = threading.Lock()
        self._buffers: dict[str, Tensor] = {}

    def _run(self, feed: Mapping[str, Tensor], dimensions: Dimensions) -> Tensor:
        # Buffers made in inference mode could not be written outside it.
        with self._lock, torch.cuda.device(self.device), torch.inference_mode(False), torch.no_grad():
            current = torch.cuda.current_stream()
            current.wait_event(self._finished)
            specs = self.signature.inputs | {OUTPUT: self.signature.output}
            tensors = {name: self._buffer(name, each.dtype, each.sized(dimensions)) for name, each in specs.items()}
            try:
                for name, tensor in feed.items():
                    tensors[name].copy_(tensor)
                self._enqueue(tensors, current)
                return tensors[OUTPUT].clone()
            finally:
                self._finished.record(current)

    def _buffer(self, name: str, dtype: str, shape: tuple[int, ...]) -> Tensor:
        count = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < count:
            self._finished.synchronize()  # The old one may be in use on a stream that the allocator does not know of.
            self._buffers[name] = torch.empty(count, dtype=dtypes.TORCH[dtype], device=self.device)
        return self._buffers[name][:count].view(shape)

    @contextmanager
    def _own_stream_after(self, current: Any) -> Iterator[None]:
        """What the block queues on `self.stream` runs as if it had been queued on `current`."""
        self.stream.wait_stream(current)
        try:
            yield
        finally:
            current.wait_stream(self.stream)

    @abstractmethod
    def _enqueue(self, tensors: Mapping[str, Tensor], current: Any) -> None:
        """Queue one run on `tensors`, which are the inputs and the output."""
