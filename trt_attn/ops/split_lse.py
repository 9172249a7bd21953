"""Partial attention whose log-sum-exp has two terms, for additive masks.

A mask of -1e9 or `finfo.min` over a whole row makes `lse = max + log(sum)` so large that fp32 rounds `log(sum)` away.
The backward pass and the ring's merge need that term, so here `lse` is `[B, H, Sq, 2]`: an offset near the row's
largest score, and the log-sum-exp of the scores less that offset. A row with no visible key has `finfo.min` and `-inf`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trt_attn.ops import dtypes
from trt_attn.ops.accuracy import ToleranceCheck
from trt_attn.ops.attention_merge import attention_merge
from trt_attn.ops.contract import FLOATS, Node, Spec
from trt_attn.ops.flash_attention import FlashAttention

Partial = tuple[Tensor, Tensor]  # out and lse


@dataclass(frozen=True, kw_only=True)
class FlashAttentionSplitLse(FlashAttention):
    """Only PyTorch runs it, so it is not in the registry. `out` has the bits of FlashAttention's with `partial=1`."""

    INPUT_COUNTS = (4,)  # type: ignore[assignment]
    OUTPUT_COUNTS = (2,)  # type: ignore[assignment]
    TORCH_NAME = "_flash_attention_split_lse"

    def outputs(self, inputs: Sequence[Spec]) -> list[Spec]:
        out, lse = super().outputs(inputs)
        return [out, Spec("fp32", (*lse.shape, 2))]

    @classmethod
    def flux_nodes(cls) -> list[Node]:
        return []

    def scores(self, q: Tensor, k: Tensor, masks: Sequence[Tensor]) -> Iterator[tuple[slice, Tensor]]:
        """Scores rounded to fp32, as in the kernels. Beside a large mask value, the rounding decides the softmax."""
        for rows, scores in super().scores(q, k, masks):
            yield rows, scores.float().to(scores.dtype)

    def tolerance_checks(
        self, inputs: Sequence[Tensor], expected: Sequence[Tensor] | None = None
    ) -> list[ToleranceCheck]:
        """A kernel may choose its offsets, so only the sum of the two terms is checked."""
        whole = None if expected is None else [expected[0], expected[1].sum(-1)]
        check_out, check_lse = FlashAttention(**self.attributes()).tolerance_checks(inputs, whole)
        return [check_out, lambda lse: check_lse(lse.double().sum(-1))]

    def _check(self, inputs: Sequence[Spec]) -> None:
        super()._check(inputs)
        self._expect_dtype("mask", inputs[3], FLOATS)
        if not self.partial:
            raise self._error("partial is 0; use 1")

    def _compute(self, inputs: Sequence[Tensor], rounded: Callable[[Tensor], Tensor] = lambda x: x) -> list[Tensor]:
        q, k, _, mask = inputs
        out, whole_lse = super()._compute(inputs, rounded)
        offset = whole_lse.float().clamp(min=torch.finfo(torch.float32).min).to(whole_lse.dtype)
        rest = torch.empty_like(offset)
        k = k.repeat_interleave(q.shape[2] // k.shape[2], 2).transpose(1, 2)
        for rows, scores in self.scores(q, k, [mask]):
            rest[:, :, rows] = (scores - offset[:, :, rows, None]).logsumexp(-1)
        return [out, torch.stack([offset, rest], -1)]


def is_additive(mask: Tensor | Spec | None) -> bool:
    return mask is not None and (dtypes.spec_of(mask) if isinstance(mask, Tensor) else mask).dtype != "bool"


def with_lse(op: FlashAttention, mask: Tensor | Spec | None = None) -> FlashAttention:
    """The op that gives `op`'s output in fp32, and the `lse` that the backward pass takes with `mask`."""
    op = replace(op, partial=1)
    return FlashAttentionSplitLse(**op.attributes()) if is_additive(mask) else op


def merge_split(
    partials: Sequence[Partial], *, out_dtype: torch.dtype, partial: bool, deterministic: int
) -> Tensor | Partial:
    """Like `attention_merge`, for results of FlashAttentionSplitLse."""
    offset = torch.stack([lse[..., 0] for _, lse in partials]).amax(0)
    relative = [(out, (lse[..., 0] - offset) + lse[..., 1]) for out, lse in partials]
    merged = attention_merge(relative, out_dtype=out_dtype, partial=partial, deterministic=deterministic)
    return (merged[0], torch.stack([offset, merged[1]], -1)) if partial else merged
