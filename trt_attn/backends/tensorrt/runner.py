"""A bundle's engine on TensorRT."""

import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_attn.backends.limits import Limits
from trt_attn.backends.runner import DeviceRunner
from trt_attn.backends.signature import OUTPUT, Signature
from trt_attn.backends.tensorrt.builder import logger_for
from trt_attn.errors import InputError, RequirementError
from trt_attn.formats.engines import BuildConfig
from trt_attn.plugins import tensorrt as plugins


class TensorRT(DeviceRunner):
    def __init__(
        self,
        trt: Any,
        engine: Path,
        config: BuildConfig,
        signature: Signature,
        limits: Limits,
        device: torch.device,
        cuda_graph: bool,
    ) -> None:
        if cuda_graph and config.launcher == "cupy":
            raise InputError(f"cuda_graph needs embedded kernels, but {engine} has --launcher cupy. Build without it.")
        super().__init__("tensorrt", signature, device, limits)
        if config.launcher == "cupy":
            plugins.register()
        self._logger, self._cuda_graph = logger_for(trt), cuda_graph
        self._bound: list[tuple[torch.Size, int]] = []
        self._graph: Any = None
        self._logger.errors.clear()
        self._runtime = trt.Runtime(self._logger)  # It must outlive the engine.
        with engine.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as serialised:
            self._engine = self._checked(self._runtime.deserialize_cuda_engine(serialised), f"load {engine}")
        if config.weight_streaming:
            self._engine.weight_streaming_budget_v2 = self._engine.get_weight_streaming_automatic_budget()
        self._context = self._checked(self._engine.create_execution_context(), f"make a context for {engine}")

    def _enqueue(self, tensors: Mapping[str, Tensor], current: Any) -> None:
        """A graph holds only for the context's present shapes and addresses, and needs a plain run after a change."""
        wanted = [(tensor.shape, tensor.data_ptr()) for tensor in tensors.values()]
        if wanted != self._bound:
            self._bound, self._graph = [], None
            self._bind(tensors)
        elif self._cuda_graph and self._graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                self._execute(self.stream)
            self._graph = graph

        if self._graph is not None:
            self._graph.replay()
        elif current.cuda_stream:
            self._execute(current)
        else:  # On the default stream, TensorRT would synchronise the whole device.
            with self._own_stream_after(current):
                self._execute(self.stream)
        self._bound = wanted

    def _bind(self, tensors: Mapping[str, Tensor]) -> None:
        self._finished.synchronize()  # A context must not change while it runs.
        for name, tensor in tensors.items():
            if name != OUTPUT:
                self._checked(self._context.set_input_shape(name, tuple(tensor.shape)), f"take the shape of {name}")
            self._checked(self._context.set_tensor_address(name, tensor.data_ptr()), f"take the address of {name}")

    def _execute(self, stream: Any) -> None:
        self._checked(self._context.execute_async_v3(stream.cuda_stream), "run the engine")

    def _checked(self, result: Any, action: str) -> Any:
        if result is None or result is False:
            cause = self._logger.errors[-1] if self._logger.errors else "it gave no reason."
            advice = " Free some GPU memory, or build with smaller ranges." if "memory" in cause.lower() else ""
            raise RequirementError(f"TensorRT could not {action}: {cause}{advice}")
        return result
