"""FlashAttention's backward pass. It recomputes the softmax weights P from the log-sum-exp, so memory stays linear.

delta = rowsum(dO * O)    dS = P * (dO V^T - delta)    dQ = scale dS K    dK = scale dS^T Q    dV = P^T dO
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from trt_attn.ops import accuracy, dtypes
from trt_attn.ops.accuracy import ToleranceCheck
from trt_attn.ops.backward.base import BackwardOp
from trt_attn.ops.contract import EIGHT_BITS, FLOATS, FLUX_HEAD_DIM, FLUX_HEADS, Node, Spec
from trt_attn.ops.flash_attention import FlashAttention
from trt_attn.ops.split_lse import is_additive, with_lse

T = TypeVar("T")

_FLUX = Spec("bf16", (None, None, FLUX_HEADS, FLUX_HEAD_DIM))


@dataclass(frozen=True, kw_only=True)
class AttentionDelta(BackwardOp):
    """The term that softmax's gradient subtracts from each row. `out` is attention's, before it was rounded."""

    INPUTS = ("out", "d_out")
    INPUT_COUNTS = (2,)
    OUTPUT_COUNTS = (1,)
    TORCH_NAME = "_attention_delta"

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("delta",)

    def outputs(self, inputs: Sequence[Spec]) -> list[Spec]:
        batch, queries, heads, _ = inputs[0].shape
        return [Spec("fp32", (batch, heads, queries))]

    @classmethod
    def flux_nodes(cls) -> list[Node]:
        return [(cls(), (Spec("fp32", _FLUX.shape), _FLUX))]

    def _check(self, inputs: Sequence[Spec]) -> None:
        self._expect("out", inputs[0], Spec("fp32", ("batch", "queries", "heads", "head_dim")))
        self._expect_dtype("d_out", inputs[1], FLOATS)
        self._expect_shape("d_out", inputs[1], inputs[0].shape)

    def _compute(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [(inputs[0] * inputs[1]).sum(-1).mT]

    def _tolerance_checks(self, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> list[ToleranceCheck]:
        return [accuracy.as_close_as(torch.float32, expected[0])]

    def _sample_shapes(self, inputs: Sequence[Spec]) -> list[tuple[int, ...]]:
        return [(2, 5, *inputs[0].shape[2:])] * 2


@dataclass(frozen=True, kw_only=True)
class FlashAttentionBackward(BackwardOp):
    """`lse` comes from `with_lse`. `lse` and `delta` may cover more keys than `k` has.

    With `partial`, the gradients stay in fp32.
    """

    INPUTS = ("q", "k", "v", "d_out", "lse", "delta", "mask")
    INPUT_COUNTS = (6, 7)
    OUTPUT_COUNTS = (3,)
    TORCH_NAME = "_flash_attention_backward"
    ROUNDS_OPERANDS = True

    scale: float = 0.0
    causal: int = 0
    partial: int = 0

    @property
    def forward(self) -> FlashAttention:
        return FlashAttention(**self.attributes())

    @staticmethod
    def forward_inputs(inputs: Sequence[T]) -> list[T]:
        return [*inputs[:3], *inputs[6:]]

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("dq", "dk", "dv")

    def outputs(self, inputs: Sequence[Spec]) -> list[Spec]:
        return [Spec("fp32" if self.partial else dtype, shape) for dtype, shape in inputs[:3]]

    def inputs_for(self, forward_inputs: Sequence[Tensor], d_out: Tensor) -> list[Tensor]:
        """This op's inputs for a forward call and its `d_out`, with `lse` and `delta` from the reference."""
        out, lse = with_lse(self.forward, *forward_inputs[3:]).reference(forward_inputs)
        (delta,) = AttentionDelta().reference([out, d_out])
        return [*forward_inputs[:3], d_out, lse.float(), delta.float().contiguous(), *forward_inputs[3:]]

    def sample_inputs(self, inputs: Sequence[Spec]) -> list[Tensor]:
        tensors = self.forward.sample_inputs(self.forward_inputs(inputs))
        return self.inputs_for(tensors, tensors[0].flip(0, 1, 3))

    @classmethod
    def flux_nodes(cls) -> list[Node]:
        specs = (_FLUX,) * 4 + (Spec("fp32", (None, FLUX_HEADS, None)),) * 2
        return [(cls(precision=precision), specs) for precision in ("bf16", "fp32")]

    def _check(self, inputs: Sequence[Spec]) -> None:
        if self.precision in EIGHT_BITS:
            raise self._error(f"precision {self.precision} has no gradient; use the default")
        _, lse = with_lse(self.forward, *inputs[6:]).checked(self.forward_inputs(inputs)).outputs(inputs)
        delta = Spec("fp32", lse.shape[:3])
        for name, spec, expected in zip(self.INPUTS[3:], inputs[3:], (inputs[0], lse, delta), strict=False):
            self._expect(name, spec, expected)

    def _compute(self, inputs: Sequence[Tensor], operand: Callable[[Tensor], Tensor] = lambda x: x) -> list[Tensor]:
        """`operand` rounds P and dS."""
        q, k, v, d_out, lse, delta, *masks = inputs
        group = q.shape[2] // k.shape[2]
        scale = self.forward.scale_for(q.shape[3])
        k, v = (x.repeat_interleave(group, 2).transpose(1, 2) for x in (k, v))
        offset, lse = lse.unbind(-1) if any(map(is_additive, masks)) else (torch.zeros_like(lse), lse)
        shift = lse.masked_fill(lse.isneginf(), torch.inf)
        dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
        for rows, scores in with_lse(self.forward, *masks).scores(q, k, masks):
            p = (scores - offset[:, :, rows, None] - shift[:, :, rows, None]).exp()
            d_rows = d_out[:, rows].transpose(1, 2)
            ds = operand(p * (d_rows @ v.mT - delta[:, :, rows, None]))
            dq[:, rows] = (ds @ k).transpose(1, 2) * scale
            dk += ds.mT @ q[:, rows].transpose(1, 2) * scale
            dv += operand(p).mT @ d_rows
        return [dq, *(x.unflatten(1, (-1, group)).sum(2).transpose(1, 2) for x in (dk, dv))]

    def _tolerance_checks(self, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> list[ToleranceCheck]:
        dtype = inputs[0].dtype
        out_dtype = dtypes.TORCH[self.outputs(list(map(dtypes.spec_of, inputs)))[0].dtype]
        if dtype == torch.float32 or self.precision == "fp32":
            return [accuracy.rounded_once(out_dtype, x) for x in expected]
        in_fp32 = [x.float() if x.is_floating_point() else x for x in inputs]
        baselines = self._compute(in_fp32, lambda x: x.to(dtype).float())
        return [accuracy.near_baseline(x.to(out_dtype), exact) for x, exact in zip(baselines, expected, strict=True)]

    def _sample_shapes(self, inputs: Sequence[Spec]) -> list[tuple[int, ...]]:
        q, k, v, *masks = self.forward._sample_shapes(self.forward_inputs(inputs))
        delta = (q[0], q[2], q[1])
        return [q, k, v, q, (*delta, *inputs[4].shape[3:]), delta, *masks]
