"""The runner interface, and the buffers and stream ordering shared by runners on a GPU."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Feed = Mapping[str, Tensor]
NO_FEED: Feed = {}
Layout = tuple[torch.dtype, Sequence[int]]  # a tensor's dtype and shape


class Runner(ABC):
    """One loaded graph."""

    # The inputs and outputs that a cache keeps between calls. They are large, so a runner uses them where they are.
    cached: Collection[str] = ()

    @abstractmethod
    def infer(self, feed: Feed) -> dict[str, Tensor]:
        """Return the outputs by name, which the caller owns. `feed` has the unheld inputs, on any device."""

    def hold(self, feed: Feed) -> None:
        """Keep these inputs for every later call, until `hold` replaces them."""
        raise NotImplementedError


class Workspace:
    """Memory that is used only during a call. Runners that share one take turns."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.finished = torch.cuda.Event()  # The last call may have been on another stream.
        self.memory = torch.empty(0, dtype=torch.uint8)


class DeviceRunner(Runner):
    """Work is queued behind the caller's current stream, and the host never waits for it.

    The inputs are copied into buffers that only ever grow, so their addresses hold while the shapes do, as a CUDA graph
    needs. The outputs are copied out, since a pipeline keeps one prediction while it asks for the next.
    """

    def __init__(self, device: torch.device, workspace: Workspace | None = None) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self._workspace = workspace or Workspace()
        self._finished, self._lock = self._workspace.finished, self._workspace.lock
        self._buffers: dict[str, Tensor] = {}
        self._held: dict[str, Tensor] = {}
        self._last: tuple[Feed, Feed] | None = None

    def infer(self, feed: Feed) -> dict[str, Tensor]:
        with self._in_order() as current:
            inputs = self._copied_in(feed) | self._held
            outputs = {name: self._buffer(name, *layout) for name, layout in self._output_layouts(inputs).items()}
            self._enqueue(inputs, outputs, current)
            self._last = None if self.cached else (inputs, outputs)  # A cache must not outlive its image.
            return {name: x if name in self.cached else x.clone() for name, x in outputs.items()}

    def hold(self, feed: Feed) -> None:
        with self._in_order():
            self._held |= self._copied_in(feed)

    def _copied_in(self, feed: Feed) -> dict[str, Tensor]:
        def is_usable(x: Tensor) -> bool:
            return x.device.type == self.device.type and (x.device.index or 0) == self.device.index and _is_whole(x)

        return {
            name: x if name in self.cached and is_usable(x) else self._buffer(name, x.dtype, x.shape).copy_(x)
            for name, x in feed.items()
        }

    def repeat(self) -> None:
        """Queue the last call again without its copies, for timing. Not for a graph with a cache."""
        assert self._last is not None
        with self._in_order() as current:
            self._enqueue(*self._last, current)

    @contextmanager
    def _in_order(self) -> Iterator[Any]:
        """Take the workspace, order this call after the previous one, and yield the current stream."""
        # Buffers made in inference mode could not be written outside it.
        with self._lock, torch.cuda.device(self.device), torch.inference_mode(False), torch.no_grad():
            current = torch.cuda.current_stream()
            current.wait_event(self._finished)
            try:
                yield current
            finally:
                self._finished.record(current)

    def _buffer(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        if name in self.cached:
            return torch.empty(tuple(shape), dtype=dtype, device=self.device)
        size = math.prod(shape) * dtype.itemsize
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._finished.synchronize()  # The old buffer may be in use on a stream unknown to the allocator.
            self._buffers[name] = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self._buffers[name][:size].view(dtype).view(shape)

    @contextmanager
    def _own_stream_after(self, current: Any) -> Iterator[None]:
        """Make work queued on `self.stream` inside the block run as if it had been queued on `current`."""
        self.stream.wait_stream(current)
        try:
            yield
        finally:
            current.wait_stream(self.stream)

    @abstractmethod
    def _output_layouts(self, inputs: Feed) -> Mapping[str, Layout]: ...

    @abstractmethod
    def _enqueue(self, inputs: Feed, outputs: Feed, current: Any) -> None:
        """Queue one run."""


def _is_whole(x: Tensor) -> bool:
    """Whether `x` starts its allocation and has no gaps, and so is aligned as the runtimes need."""
    return x.is_contiguous() and not x.storage_offset()
