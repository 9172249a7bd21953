"""Loads and runs a TensorRT engine. Nothing else deserialises one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trt_attn.backends import memory
from trt_attn.backends.runner import NO_FEED, DeviceRunner, Feed, Layout, Workspace
from trt_attn.backends.tensorrt.builder import load_plugins
from trt_attn.backends.tensorrt.logger import logger_for
from trt_attn.errors import InputError, RequirementError
from trt_attn.formats.engines import BuildConfig

_DTYPES = {"FLOAT": torch.float32, "HALF": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool}
_DTYPES |= {"INT8": torch.int8, "UINT8": torch.uint8, "INT32": torch.int32, "INT64": torch.int64}
_SPARE_BYTES = 3_500_000_000  # left free by default when streaming weights: enough for a VAE at 1024 x 1024


class EngineRunner(DeviceRunner):
    """Runs one plan. Activation memory is sized for the largest call so far, not for the engine's largest shapes.

    With `weight_streaming`, at most `weight_budget` bytes of weights stay on the GPU; by default, as many as fit.
    `already_resident` bytes of that budget are taken by the engine's other plans. `weights` has the bytes of
    each weight that is an input of the engine.
    """

    def __init__(
        self,
        trt: Any,
        serialised: Any,
        device: torch.device,
        launcher: str | None,
        weight_streaming: bool = False,
        cuda_graph: bool = False,
        label: str = "the engine",
        workspace: Workspace | None = None,
        weight_budget: int | None = None,
        already_resident: int = 0,
        weights: Feed = NO_FEED,
    ) -> None:
        super().__init__(device, workspace)
        self._logger, self._cuda_graph = logger_for(trt), cuda_graph
        self._logger.errors.clear()
        if launcher != "aot":  # With aot, the kernels and their launches are all in the engine.
            load_plugins(launcher)
        with torch.cuda.device(device):
            self._runtime = trt.Runtime(self._logger)  # It must outlive the engine.
            self._runtime.engine_host_code_allowed = launcher == "library"  # The engine embeds a copy of the library.
            engine = self._checked(self._runtime.deserialize_cuda_engine(serialised), f"load {label}")
            self.resident_weights = 0
            if weight_streaming:
                self.resident_weights = self._stream_weights(engine, weight_budget, already_resident, label)
            self.activation_bytes: int = engine.device_memory_size_v2  # at the largest shapes
            context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._engine, self._context = engine, self._checked(context, f"make a context for {label}")
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._weights = {name: weights[name] for name in names if name in weights}
        for name, data in self._weights.items():  # Their shapes are fixed, and their addresses never change.
            self._checked(self._context.set_tensor_address(name, data.data_ptr()), f"take the address of {name}")
        names = [name for name in names if name not in weights]
        self._dtypes = {name: _DTYPES[engine.get_tensor_dtype(name).name] for name in names}
        self._outputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT]
        self._shapes: dict[str, torch.Size] | None = None  # the input shapes set on the context
        self._addresses: list[int] | None = None  # the addresses bound to the context, once it has run with them
        self._graph: Any = None

    def _stream_weights(self, engine: Any, budget: int | None, already_resident: int, label: str) -> int:
        """Set and return the weight budget. TensorRT's automatic budget is cut to 32 bits by its Python bindings."""
        if budget is None:
            engine.weight_streaming_budget_v2 = 0  # The context's memory now includes the room to stage weights in.
            available = memory.stated_gpu_bytes() or memory.on_gpu(self.device.index).free + already_resident
            budget = available - engine.device_memory_size_v2 - _SPARE_BYTES
        budget = min(max(0, budget - already_resident), engine.streamable_weights_size)
        engine.weight_streaming_budget_v2 = budget
        self._checked(not self._logger.errors, f"put {budget / 1e9:.1f} GB of the weights of {label} on the GPU")
        return budget

    def _output_layouts(self, inputs: Feed) -> Mapping[str, Layout]:
        for name, tensor in inputs.items():
            if tensor.dtype != self._dtypes[name]:
                raise InputError(f"{name} is {tensor.dtype}, but the engine takes {self._dtypes[name]}. Cast it.")
        if (shapes := {name: tensor.shape for name, tensor in inputs.items()}) != self._shapes:
            self._shapes = self._addresses = None
            self._finished.synchronize()  # A context must not change while it runs.
            self._logger.errors.clear()
            for name, shape in shapes.items():
                self._checked(self._context.set_input_shape(name, tuple(shape)), f"take the shape of {name}")
            self._shapes = shapes
        return {name: (self._dtypes[name], self._output_shape(name)) for name in self._outputs}

    def _output_shape(self, name: str) -> tuple[int, ...]:
        shape = self._context.get_tensor_shape(name)
        # Inputs that disagree give a rank of -1, for which len() raises. A size that depends on the data is -1.
        self._checked(shape.__len__() >= 0 and all(size >= 0 for size in shape), f"work out the shape of {name}")
        return tuple(shape)

    def _enqueue(self, inputs: Feed, outputs: Feed, current: Any) -> None:
        """Queue one run. A CUDA graph is valid for one set of shapes and addresses, and needs a plain run first."""
        tensors = {**inputs, **outputs}
        if self._addresses_of(tensors) != self._addresses:
            self._addresses = self._graph = None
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
        self._addresses = self._addresses_of(tensors)

    def _addresses_of(self, tensors: Feed) -> list[int]:
        return [tensor.data_ptr() for tensor in (*tensors.values(), self._workspace.memory)]

    def _bind(self, tensors: Feed) -> None:
        self._finished.synchronize()
        for name, tensor in tensors.items():
            self._checked(self._context.set_tensor_address(name, tensor.data_ptr()), f"take the address of {name}")
        size = max(1, self._context.update_device_memory_size_for_shapes())  # An empty tensor has no address.
        if len(self._workspace.memory) < size:
            self._workspace.memory = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._context.set_device_memory(self._workspace.memory.data_ptr(), size)

    def _execute(self, stream: Any) -> None:
        self._logger.errors.clear()
        self._checked(self._context.execute_async_v3(stream.cuda_stream), "run the engine")

    def _checked(self, result: Any, action: str) -> Any:
        if result is None or result is False:
            cause = self._logger.cause
            advice = " Free some GPU memory, or build with smaller ranges." if "memory" in cause.lower() else ""
            raise RequirementError(f"TensorRT could not {action}: {cause}{advice}")
        return result


def load_plans(
    trt: Any,
    plans: Sequence[Any],
    device: torch.device,
    config: BuildConfig,
    label: str,
    cuda_graph: bool = False,
    weight_budget: int | None = None,
    weights: Feed = NO_FEED,
    workspace: Workspace | None = None,
) -> list[EngineRunner]:
    """Load a runner for each of an engine's plans. They run in turn, so they share a workspace and `weight_budget`."""
    runners, workspace = list[EngineRunner](), workspace or Workspace()
    for plan in plans:
        resident = sum(runner.resident_weights for runner in runners)
        options = config.launcher, config.weight_streaming, cuda_graph, label, workspace, weight_budget, resident
        runners.append(EngineRunner(trt, plan, device, *options, weights))
    return runners
