"""The ops as `torch.library` operators. plugins/pytorch.py attaches the kernels; here they only trace and export."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.ops import dtypes
from trt_attn.ops.contract import DOMAIN, VERSION, Op, attribute_types
from trt_attn.ops.nodes import node_attributes
from trt_attn.ops.registry import OPS

# Computes an op on contiguous inputs, into outputs that are already allocated.
Kernel = Callable[[Op, Sequence[Tensor], Sequence[Tensor]], None]

NO_GRADIENT = "The trt_attn ops are for inference and have no gradient; train with PyTorch's attention."

_library = torch.library.Library(DOMAIN, "DEF")


def define(kind: type[Op]) -> None:
    """Declare an op to PyTorch. Its schema follows from its inputs and its attributes, its own ones first."""
    required = kind.INPUT_COUNTS[0]
    tensors = [f"Tensor {x}" for x in kind.INPUTS[:required]] + [f"Tensor? {x}=None" for x in kind.INPUTS[required:]]
    types = attribute_types(kind)
    common = {each.name for each in fields(Op)}
    attributes = [f"{types[name].__name__} {name}" for name in sorted(types, key=lambda name: name in common)]
    _library.define(f"{kind.TORCH_NAME}({', '.join([*tensors, '*', *attributes])}) -> Tensor[]")
    name = f"{DOMAIN}::{kind.TORCH_NAME}"
    torch.library.register_fake(name, partial(_run, kind, None), lib=_library)
    torch.library.register_autograd(name, _backward, setup_context=_remember_inputs, lib=_library)


def constant(number: Any) -> Any:
    """Attributes are constants of a kernel, so a number that tracing made symbolic is pinned to its value."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # It imports SymPy, which is slow.

    return guard_scalar(number) if isinstance(number, int | float | torch.SymInt | torch.SymFloat) else number


def call(op: Op, arguments: Sequence[Tensor | None]) -> Sequence[Tensor]:
    """Run `op`, or emit its node when `torch.onnx.export` is tracing."""
    inputs = _present(op, arguments)
    specs = [dtypes.spec_of(tensor) for tensor in inputs]
    op = op.checked(specs)
    if not torch.onnx.is_in_onnx_export():
        return getattr(torch.ops.trt_attn, op.TORCH_NAME)(*inputs, **op.attributes())
    outputs = op.outputs(specs)
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{op.name}",
        inputs,
        node_attributes(op, len(inputs)),
        dtypes=[dtypes.TORCH[spec.dtype] for spec in outputs],
        shapes=[spec.shape for spec in outputs],
        version=VERSION,
    )


def attach(device: str, kernel: Kernel) -> None:
    """Make `kernel` the kernel of every operator on a kind of device."""
    for kind in OPS.values():
        _library.impl(kind.TORCH_NAME, partial(_run, kind, kernel), device.upper())


def _present(op: Op, arguments: Sequence[Any]) -> list[Tensor]:
    """The arguments, less the optional ones at the end that are None."""
    inputs = list(arguments)
    while len(inputs) > op.INPUT_COUNTS[0] and inputs[-1] is None:
        inputs.pop()
    for name, tensor in zip(op.INPUTS, inputs, strict=False):
        if not isinstance(tensor, Tensor):
            raise InputError(f"{op.name}: {name} is a {type(tensor).__name__}; pass a torch.Tensor.")
    return inputs


def _run(kind: type[Op], kernel: Kernel | None, *arguments: Tensor | None, **attributes: Any) -> list[Tensor]:
    op = kind(**attributes)
    inputs = _present(op, arguments)
    specs = [dtypes.spec_of(tensor) for tensor in inputs]
    op = op.checked(specs)
    if len(devices := {str(tensor.device) for tensor in inputs}) > 1:
        raise InputError(f"{op.name}: the inputs are on {' and '.join(sorted(devices))}; move them to one device.")
    outputs = [inputs[0].new_empty(shape, dtype=dtypes.TORCH[dtype]) for dtype, shape in op.outputs(specs)]
    if kernel is not None and outputs[0].numel():
        kernel(op, [tensor.contiguous() for tensor in inputs], outputs)
    return outputs


# An op of its own, so that torch.compile can trace a backward pass that then fails only if it is run.
@torch.library.custom_op(f"{DOMAIN}::_no_gradient", mutates_args=())
def _no_gradient(incoming: Tensor) -> Tensor:
    raise InputError(NO_GRADIENT)


_no_gradient.register_fake(lambda incoming: incoming.new_empty(()))


def _remember_inputs(ctx: Any, inputs: Any, keyword_only_inputs: Any, output: Any) -> None:
    ctx.inputs = [None if x is None or not x.is_floating_point() else (x.shape, x.dtype) for x in inputs]


def _backward(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    refusal = _no_gradient(gradients[0])
    return tuple(x and refusal.to(x[1]).expand(x[0]) for x in ctx.inputs[: len(ctx.needs_input_grad)])
