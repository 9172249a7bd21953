"""The ops as `torch.library` operators. They only trace and export until plugins/pytorch.py attaches the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.ops import dtypes
from trt_attn.ops.attributes import node_attributes
from trt_attn.ops.contract import DOMAIN, VERSION, Op, attribute_types

# Computes an op on contiguous inputs, into outputs that are already allocated.
Kernel = Callable[[Op, Sequence[Tensor], Sequence[Tensor]], None]

_library = torch.library.Library(DOMAIN, "DEF")


def define(kind: type[Op]) -> None:
    """Declare an op to PyTorch. The schema lists its inputs, its own attributes, and then those common to all ops."""
    required = kind.INPUT_COUNTS[0]
    tensors = [f"Tensor {name}" for name in kind.INPUTS[:required]]
    tensors += [f"Tensor? {name}=None" for name in kind.INPUTS[required:]]
    types = attribute_types(kind)
    common = {field.name for field in fields(Op)}
    attributes = [f"{types[name].__name__} {name}" for name in sorted(types, key=lambda name: name in common)]
    _library.define(f"{kind.TORCH_NAME}({', '.join([*tensors, '*', *attributes])}) -> Tensor[]")
    torch.library.register_fake(f"{DOMAIN}::{kind.TORCH_NAME}", partial(_run, kind, None), lib=_library)


def implement(kind: type[Op], dispatch_key: str, function: Callable[..., Sequence[Tensor]]) -> None:
    _library.impl(kind.TORCH_NAME, function, dispatch_key)


def attach(kind: type[Op], device: str, kernel: Kernel) -> None:
    """Make `kernel` an operator's kernel on a kind of device."""
    implement(kind, device.upper(), partial(_run, kind, kernel))


def operator(kind: type[Op]) -> Any:
    return getattr(torch.ops.trt_attn, kind.TORCH_NAME)


def run(op: Op, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    op = op.checked([dtypes.spec_of(tensor) for tensor in inputs])
    return operator(type(op))(*inputs, **op.attributes())


def constant(number: Any) -> Any:
    """Attributes are constants of a kernel, so a number that tracing made symbolic is pinned to its value."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # It imports SymPy, which is slow.

    return guard_scalar(number) if isinstance(number, int | float | torch.SymInt | torch.SymFloat) else number


def call(op: Op, arguments: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """Run `op`, or emit its node when `torch.onnx.export` is tracing."""
    inputs = present(op, arguments)
    if not torch.onnx.is_in_onnx_export():
        return run(op, inputs)
    specs = [dtypes.spec_of(tensor) for tensor in inputs]
    op = op.checked(specs)
    outputs = op.outputs(specs)
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{op.name}",
        inputs,
        node_attributes(op, len(inputs)),
        dtypes=[dtypes.TORCH[spec.dtype] for spec in outputs],
        shapes=[spec.shape for spec in outputs],
        version=VERSION,
    )


def is_autocast(x: Tensor) -> bool:
    return x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type)


def alike_under_autocast(tensors: Sequence[Any], precision: str | None) -> Sequence[Any]:
    """Cast the tensors to one dtype if autocast left them mixed. If they agree, they keep their dtype and precision."""
    floats = [x for x in tensors if isinstance(x, Tensor) and x.is_floating_point()]
    if len({x.dtype for x in floats}) < 2 or not is_autocast(floats[0]):
        return tensors
    dtype = torch.float32 if precision == "fp32" else torch.get_autocast_dtype(floats[0].device.type)
    return [x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in tensors]


def present(op: Op, arguments: Sequence[Any]) -> list[Tensor]:
    """The arguments without the trailing optional ones that are None. Raises InputError for any other non-tensor."""
    inputs = list(arguments)
    while len(inputs) > op.INPUT_COUNTS[0] and inputs[-1] is None:
        inputs.pop()
    for name, tensor in zip(op.INPUTS, inputs, strict=False):
        if not isinstance(tensor, Tensor):
            raise InputError(f"{op.name}: {name} is a {type(tensor).__name__}; pass a torch.Tensor.")
    return inputs


def _run(kind: type[Op], kernel: Kernel | None, *arguments: Tensor | None, **attributes: Any) -> list[Tensor]:
    op = kind(**attributes)
    inputs = present(op, arguments)
    specs = [dtypes.spec_of(tensor) for tensor in inputs]
    op = op.checked(specs)
    if len(devices := {str(tensor.device) for tensor in inputs}) > 1:
        raise InputError(f"{op.name}: the inputs are on {' and '.join(sorted(devices))}; move them to one device.")
    outputs = [inputs[0].new_empty(shape, dtype=dtypes.TORCH[dtype]) for dtype, shape in op.outputs(specs)]
    if kernel is not None and any(x.numel() for x in outputs):
        if torch.are_deterministic_algorithms_enabled():  # Read at each launch, so a compiled graph follows it too.
            op = replace(op, deterministic=1)
        kernel(op, [tensor.contiguous() for tensor in inputs], outputs)
    return outputs
