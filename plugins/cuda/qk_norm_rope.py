"""The variants of FusedQKNormRope, fastest first."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from trt_attn.errors import RequirementError
from trt_attn.ops import FusedQKNormRope
from trt_attn.ops.contract import Spec
from trt_attn.plugins.cuda.variant import Launch, Shapes, Target, Variant, define, static

_WEIGHT_TYPES = {1: "QWeight", 2: "KWeight", 6: "TxtQWeight", 7: "TxtKWeight"}  # by input index


def variants(op: FusedQKNormRope, inputs: Sequence[Spec], target: Target) -> Iterator[Variant]:
    if op.head_dim % 8 or op.head_dim > 256:
        raise RequirementError(
            f"FusedQKNormRope on CUDA has no kernel for head size {op.head_dim}; use a multiple of 8 up to 256."
        )
    dtype = inputs[0].dtype
    dual = len(inputs) == 8
    across = op.norm == "across_heads"
    for threads in (128,) if op.deterministic else (128, 64, 256):
        sizes = {"kHeads": op.num_heads, "kKvHeads": op.num_kv_heads, "kHeadDim": op.head_dim, "kThreads": threads}
        definitions = define({"T": dtype}, {}, kAcrossHeads=across, **sizes) + "\n" + projection_definitions(op, inputs)
        heads = f"h{op.num_heads}kv{op.num_kv_heads}d{op.head_dim}"
        streams = "dual" if dual else "single"
        name = f"qk_norm_rope_{dtype}_{heads}_{streams}_{op.norm}_{rope_name(op, inputs)}_t{threads}"
        shared = 4 * threads // 32 if across else 0
        yield Variant(name, "qk_norm_rope.cu", target.arch, definitions, threads, shared, _launch, name)


def projection_definitions(op: FusedQKNormRope, inputs: Sequence[Spec]) -> str:
    """The C++ definitions that norm_rope.cuh needs, besides the dtype and the heads."""
    widths = [static(op, "row width", spec.shape[2]) for spec in inputs[::5]]
    pairs, table_heads = _table_sizes(op, inputs[3])
    return define(
        {name: inputs[index].dtype for index, name in _WEIGHT_TYPES.items() if index < len(inputs)},
        {"HAS_TEXT": len(inputs) == 8, "BATCHED_TABLES": len(inputs[3].shape) == 4},
        kWidth=widths[0],
        kTextWidth=widths[-1],
        kEps=op.eps,
        kHalf=op.rope == "half",
        kPairs=pairs,
        kTableHeads=table_heads,
        kAlignment=math.gcd(16, *(width * (4 if inputs[0].dtype == "fp32" else 2) for width in widths)),
    )


def rope_name(op: FusedQKNormRope, inputs: Sequence[Spec]) -> str:
    """The part of a kernel's name that says how it rotates, such as `half` or `half96_tables1`."""
    pairs, table_heads = _table_sizes(op, inputs[3])
    partial = str(2 * pairs) if 0 < 2 * pairs < op.head_dim else ""
    return op.rope + partial + (f"_tables{table_heads}" if len(inputs[3].shape) == 4 else "")


def table_scalars(shapes: Shapes) -> tuple[Any, ...]:
    """The arguments that norm_rope.cuh declares as TABLE_SHAPE."""
    return (shapes[3][0], shapes[3][1]) if len(shapes[3]) == 4 else ()


def _table_sizes(op: FusedQKNormRope, table: Spec) -> tuple[int, int]:
    """How many pairs of a head rotate, and for how many heads the tables have angles."""
    pairs = 0 if op.rope == "none" else static(op, "width of cos and sin", table.shape[-1])
    if pairs % 4:
        raise RequirementError(
            f"{op.name} on CUDA has no kernel for RoPE on {2 * pairs} channels; use a multiple of 8."
        )
    return pairs, static(op, "head count of cos and sin", table.shape[2]) if len(table.shape) == 4 else 1


def _launch(shapes: Shapes) -> Launch:
    batch, image_tokens = shapes[0][0], shapes[0][1]
    text_tokens = shapes[5][1] if len(shapes) > 5 else 0
    return Launch((image_tokens + text_tokens) * batch, (*table_scalars(shapes), image_tokens, text_tokens))
