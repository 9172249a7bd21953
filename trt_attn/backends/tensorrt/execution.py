"""Builds a small graph with full TensorRT and runs it on PyTorch's CUDA tensors, for `doctor` and `bench`."""

from collections.abc import Callable, Mapping
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.backends.tensorrt.builder import build_engine, logger_for, prepare
from trt_attn.backends.tensorrt.toolchain import Toolchain
from trt_attn.errors import RequirementError
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import spec_of


def engine_for(
    model: ir.Model, feed: Mapping[str, Tensor], toolchain: Toolchain, aot: bool = True
) -> Callable[[], list[Tensor]]:
    """A function that runs the model, which has fixed shapes, on `feed` and on PyTorch's current stream."""
    prepare(model, toolchain, native_attention=False, aot=aot)
    serialised = build_engine(model, Path(), toolchain, {name: [list(x.shape)] * 3 for name, x in feed.items()})
    logger = logger_for(toolchain.trt)
    runtime = toolchain.trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(serialised)
    if engine is None or (context := engine.create_execution_context()) is None:
        raise RequirementError(f"TensorRT cannot load an engine that it built: {logger.errors[-1:]}")
    specs = {str(value.name): spec_of(value) for value in model.graph.outputs}
    outputs = {
        name: torch.empty(shape, dtype=dtypes.TORCH[dtype], device="cuda") for name, (dtype, shape) in specs.items()
    }
    tensors = {**feed, **outputs}
    for name, tensor in tensors.items():
        context.set_tensor_address(name, tensor.data_ptr())

    def run(_kept_alive: object = (runtime, engine, tensors)) -> list[Tensor]:
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RequirementError(f"TensorRT could not run the engine: {logger.errors[-1:]}")
        return list(outputs.values())

    return run
