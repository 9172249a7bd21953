"""Connects the `torch.library` operators to their backward ops, or to an error that says why there is none."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from trt_attn.errors import InputError
from trt_attn.ops import torch_ops
from trt_attn.ops.backward import AttentionDelta, BackwardOp, FlashAttentionBackward, QKNormRopeBackward
from trt_attn.ops.contract import DOMAIN, EIGHT_BITS, Op
from trt_attn.ops.flash_attention import FlashAttention
from trt_attn.ops.qk_norm_rope import FusedQKNormRope
from trt_attn.ops.sparse_attention import SparseAttention
from trt_attn.ops.split_lse import with_lse

_RING = "to train on keys that are split over ranks, use trt_attn.parallel.ring_attention"


def register(kind: type[Op]) -> None:
    torch_ops.implement(kind, "Autograd", partial(_differentiable, kind))


def why_no_gradient(op: Op, inputs: Sequence[Tensor]) -> str | None:
    """The error message for a backward pass through this call, or None if the call has a gradient."""
    if isinstance(op, BackwardOp):
        return f"{op.name} has no gradient, so the fused ops have no second derivative; use PyTorch's ops for that."
    if not isinstance(op, FlashAttention | FusedQKNormRope):
        return f"{op.name} has no gradient; {_RING}."
    if isinstance(op, SparseAttention):
        return f"{op.name} has no gradient; train without sparsity."
    if isinstance(op, FlashAttention) and op.partial:
        return f"{op.name} has no gradient with partial=1; {_RING}."
    if isinstance(op, FlashAttention) and op.precision in EIGHT_BITS:
        return f"{op.name} has no gradient with precision={op.precision}; train with the default precision."
    for name, x in zip(op.INPUTS, inputs, strict=False):
        if name in ("mask", "cos", "sin") and x.requires_grad:
            return f"{op.name} has no gradient for {name}, which requires one; pass {name}.detach()."
    return None


def _differentiable(kind: type[Op], *arguments: Tensor | None, **attributes: Any) -> Sequence[Tensor]:
    if any(x is not None and unpack_dual(x).tangent is not None for x in arguments):  # PyTorch would give zeros.
        raise InputError(
            f"{kind.__name__} has no forward-mode derivative, which jvp needs; use PyTorch's ops for that."
        )
    if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in arguments)):
        with torch._C._AutoDispatchBelowAutograd():
            return torch_ops.operator(kind)(*arguments, **attributes)
    op = kind(**attributes)
    inputs = torch_ops.present(op, arguments)
    if reason := why_no_gradient(op, inputs):
        return list(WithoutGradient.apply(reason, lambda *tensors: tuple(torch_ops.run(op, tensors)), *inputs))
    if isinstance(op, FlashAttention):
        return [_Attention.apply(op, *inputs)]
    return list(_NormRope.apply(op, *inputs))


class _Attention(torch.autograd.Function):
    """Saves the output in fp32: `delta` from a rounded output would add the same error to a whole row of dS."""

    @staticmethod
    def forward(ctx: Any, op: FlashAttention, *inputs: Tensor) -> Tensor:
        out, lse = torch_ops.run(with_lse(op, *inputs[3:]), inputs)
        rounded = out.to(inputs[0].dtype)
        ctx.op = op
        ctx.save_for_backward(out, lse, *inputs)
        return rounded

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, q, k, v, *masks = ctx.saved_tensors
        d_out = d_out.contiguous()
        (delta,) = torch_ops.run(AttentionDelta(deterministic=ctx.op.deterministic), [out, d_out])
        gradients = torch_ops.run(FlashAttentionBackward(**ctx.op.attributes()), [q, k, v, d_out, lse, delta, *masks])
        return None, *gradients, *[None] * len(masks)


class _NormRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: FusedQKNormRope, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.op = op
        ctx.save_for_backward(*inputs)
        return tuple(torch_ops.run(op, inputs))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        needed = ctx.needs_input_grad[1:]
        shared = [*inputs[3:5], *(x.contiguous() for x in incoming)]
        gradients: list[Tensor | None] = [None] * len(inputs)
        for first in range(0, len(inputs), 5):
            if not any(needed[first : first + 3]):
                continue
            op = QKNormRopeBackward(**ctx.op.attributes(), text=first // 5)
            qkv, *weights = inputs[first : first + 3]
            d_qkv, d_weights = torch_ops.run(op, [qkv, *weights, *shared])
            ignored = qkv.shape[2] - d_qkv.shape[2]
            gradients[first] = torch.nn.functional.pad(d_qkv, (0, ignored)) if ignored else d_qkv
            for index, sums in enumerate(d_weights.split(op.widths[:2], -1), first + 1):
                if needed[index]:
                    gradients[index] = _pairwise_sum(sums.reshape(-1, len(inputs[index]))).to(inputs[index].dtype)
        return None, *gradients


@torch.library.custom_op(f"{DOMAIN}::_pairwise_sum", mutates_args=())
def _pairwise_sum(rows: Tensor) -> Tensor:
    """Sum the rows in a fixed order. `Tensor.sum`'s depends on the threads, and under `torch.compile` on tuning."""
    total = rows.new_zeros(1 << max(0, len(rows) - 1).bit_length(), rows.shape[1])
    total[: len(rows)] = rows
    while len(total) > 1:
        total = torch.add(*total.chunk(2))
    return total[0]


_pairwise_sum.register_fake(lambda rows: rows.new_empty(rows.shape[1]))


class WithoutGradient(torch.autograd.Function):
    """`apply(reason, run, *tensors)` gives `run(*tensors)`. Only a backward pass fails, since inference needs none."""

    @staticmethod
    def forward(ctx: Any, reason: str, run: Any, *tensors: Tensor) -> Any:
        ctx.reason, ctx.inputs = reason, [(x.shape, x.dtype) for x in tensors]
        return run(*tensors)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        refusal = _no_gradient(incoming[0], ctx.reason)
        pairs = zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(refusal.to(dtype).expand(shape) if needed else None for (shape, dtype), needed in pairs)


# An op of its own, so that torch.compile can trace a backward pass that then fails only if it is run.
@torch.library.custom_op(f"{DOMAIN}::_no_gradient", mutates_args=())
def _no_gradient(incoming: Tensor, reason: str) -> Tensor:
    raise InputError(reason)


_no_gradient.register_fake(lambda incoming, reason: incoming.new_empty(()))
