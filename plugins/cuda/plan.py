"""The one place that maps attributes, dtypes, shapes and an architecture to kernels."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from trt_attn.ops import AttentionMerge, FlashAttention, FusedQKNormRope, SparseAttention
from trt_attn.ops.backward import AttentionDelta, FlashAttentionBackward, QKNormRopeBackward
from trt_attn.ops.contract import EIGHT_BITS, Op, Spec
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.ops.split_lse import FlashAttentionSplitLse
from trt_attn.plugins.cuda import attention, backward, merge, pair, qk_norm_rope
from trt_attn.plugins.cuda.variant import Target, Variant

log = logging.getLogger(__name__)


def plan(op: Op, inputs: Sequence[Spec], target: Target) -> list[Variant]:
    """The variants that meet the op's `precision` and `deterministic`, in order of preference.

    The list never depends on the batch size or on a token count, which may be symbolic. With `deterministic=1` all
    of them give the same bits, in every launcher.
    """
    return list(_PLANNERS[type(op)](op.checked(inputs), inputs, target))


def _attention(op: FlashAttention, inputs: Sequence[Spec], target: Target) -> list[Variant]:
    tightest = Target.of(target.arch, embedded=True, max_prepasses=target.max_prepasses)
    if op.precision in EIGHT_BITS and (
        reason := attention.why_not_8_bits(op, inputs, tightest if op.deterministic else target)
    ):
        _warn_of_16_bits(op.precision, reason, inputs[0].dtype)
        op = replace(op, precision=inputs[0].dtype)
    variants = attention.variants(op, inputs, target)
    if not op.deterministic:
        return variants
    in_every_launcher = {variant.arithmetic for variant in attention.variants(op, inputs, tightest)}
    roomiest = attention.variants(op, inputs, Target.of(target.arch))
    pinned = next(variant.arithmetic for variant in roomiest if variant.arithmetic in in_every_launcher)
    return [variant for variant in variants if variant.arithmetic == pinned]


_PLANNERS: dict[type[Op], Callable[..., Iterable[Variant]]] = {
    FusedQKNormRope: qk_norm_rope.variants,
    FlashAttention: _attention,
    FlashAttentionSplitLse: _attention,
    SparseAttention: _attention,
    AttentionMerge: merge.variants,
    NormRopeAttention: pair.variants,
    AttentionDelta: backward.delta_variants,
    FlashAttentionBackward: backward.attention_variants,
    QKNormRopeBackward: backward.norm_rope_variants,
}


@cache
def _warn_of_16_bits(precision: str, reason: str, dtype: str) -> None:
    log.warning("precision=%s runs in %s here, which is more precise but no faster: %s.", precision, dtype, reason)
