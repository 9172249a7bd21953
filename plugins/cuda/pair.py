"""The variants of NormRopeAttention: kernels that prepare K, then a persistent Hopper attention kernel."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trt_attn.ops.contract import Spec
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.plugins.cuda import attention, qk_norm_rope
from trt_attn.plugins.cuda.variant import Launch, Prepass, Shapes, Target, Variant, define, static


def variants(op: NormRopeAttention, inputs: Sequence[Spec], target: Target) -> list[Variant]:
    """The joined variant, which gives the same bits as the two ops run apart. Empty if they must run apart."""
    count = op.projection_count(inputs)
    tuning = attention.default_tuning(op.attention, op.head_dim)
    projections = inputs[:count]
    widths = [static(op, "row width", spec.shape[2]) for spec in projections[::5]]
    if op.norm != "per_head" or any(width % 8 for width in widths):
        return []
    if not (plain := attention.tuned(op.attention, op.attention_inputs(inputs), target, tuning)):
        return []

    suffix = f"_{'dual' if count == 8 else 'single'}_{qk_norm_rope.rope_name(op.norm_rope, projections)}"
    extra = "\n#define IS_PAIR 1\n" + qk_norm_rope.projection_definitions(op.norm_rope, projections)
    box_rows = tuning.block_n // tuning.cluster
    row_words = _workspace_width(op, count) // 2
    if plain.prepasses:
        prepasses = tuple(_on_projections(op, prepass, suffix, extra) for prepass in plain.prepasses)
    else:
        whole = next(qk_norm_rope.variants(op.norm_rope, projections, target))
        definitions = whole.definitions + "\n" + define({}, {"KEYS_ONLY": True}, kSeamRows=box_rows)
        first = replace(whole, name=whole.name.removeprefix("q"), definitions=definitions)
        prepasses = (Prepass(first, slice(count), lambda shapes: (*_joint(shapes), row_words)),)
    launch = partial(_launch, op, plain, widths, box_rows)
    name = f"norm_rope_{plain.name}{suffix}"
    return [replace(plain, name=name, definitions=plain.definitions + extra, launch=launch, prepasses=prepasses)]


def _on_projections(op: NormRopeAttention, plain: Prepass, suffix: str, extra: str) -> Prepass:
    """One of attention's prepasses, made to norm and rotate K as it reads it."""

    def launch(shapes: Shapes) -> Launch:
        blocks, (_, _, *mask_shape), _ = plain.variant.launch(_attention_shapes(op, shapes))
        return Launch(blocks, (*_scalars(shapes), *mask_shape))

    name, definitions = f"norm_rope_{plain.variant.name}{suffix}", plain.variant.definitions + extra
    variant = replace(plain.variant, name=name, definitions=definitions, launch=launch)
    return Prepass(variant, plain.inputs, lambda shapes: plain.output_shape(_attention_shapes(op, shapes)))


def _attention_shapes(op: NormRopeAttention, shapes: Shapes) -> Shapes:
    return [_joint(shapes)] * 3 + list(shapes[op.projection_count(shapes) :])


def _lengths(shapes: Shapes) -> tuple[Any, Any]:
    """The token counts of the image and of the text."""
    return shapes[0][1], shapes[5][1] if len(shapes) >= 8 else 0


def _scalars(shapes: Shapes) -> tuple[Any, ...]:
    """The first int32 arguments of each kernel that reads the projections."""
    return *qk_norm_rope.table_scalars(shapes), *_lengths(shapes)


def _joint(shapes: Shapes) -> tuple[Any, Any]:
    image, text = _lengths(shapes)
    return shapes[0][0], image + text


def _workspace_width(op: NormRopeAttention, count: int) -> int:
    """A 16-bit row holds K and, with two streams, room for V. Only the box of V where the streams meet is written."""
    return op.num_kv_heads * op.head_dim * (2 if count == 8 else 1)


def _launch(op: NormRopeAttention, plain: Variant, widths: list[int], box_rows: int, shapes: Shapes) -> Launch:
    count = op.projection_count(shapes)
    workspace = len(shapes) + max(0, len(plain.prepasses) - 1)  # the last temporary
    batch, tokens = _joint(shapes)
    blocks, (_, _, *scalars), (k, v, _, out) = plain.launch(_attention_shapes(op, shapes))
    if plain.prepasses:
        maps = [tensor_map._replace(tensor=workspace) for tensor_map in (k, v)]
    else:
        maps = [attention.rows_map(workspace, _workspace_width(op, count), tokens, batch, box_rows)]
        for index, width in zip((0, 5), widths, strict=False):
            maps.append(attention.rows_map(index, width, shapes[index][1], batch, box_rows))
    # The kernel always takes a map of the text, though it may not use it.
    return Launch(
        blocks, (*_scalars(shapes), tokens, *scalars), (*maps[:2], maps[-1], out._replace(tensor=workspace + 1))
    )
