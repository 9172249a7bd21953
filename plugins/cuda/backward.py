"""The variants of the backward ops, in order of preference. None has atomics, and an op's variants sum in one order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from trt_attn.errors import RequirementError
from trt_attn.ops.backward import AttentionDelta, FlashAttentionBackward, QKNormRopeBackward
from trt_attn.ops.backward.qk_norm_rope import CHUNK_TOKENS
from trt_attn.ops.contract import Op, Spec
from trt_attn.plugins.cuda.attention import Problem, Tile, problem_of
from trt_attn.plugins.cuda.qk_norm_rope import projection_definitions, rope_name, table_scalars
from trt_attn.plugins.cuda.variant import Launch, Shapes, Target, Variant, ceil_div, define, round_up, static

_STATISTICS_BYTES = 1024  # of a stage; see attention_backward.cuh


def attention_variants(op: FlashAttentionBackward, inputs: Sequence[Spec], target: Target) -> list[Variant]:
    _check_head_dim(op, static(op, "head size", inputs[0].shape[3]))
    problem = problem_of(op.forward, op.forward_inputs(inputs), target)
    return [*_wgmma(problem), *_mma(problem)[:2]]


def _wgmma(problem: Problem) -> list[Variant]:
    if not problem.suits_wgmma:
        return []
    tile = Tile(128, 64, problem.head_dim)
    stages = 3
    shared = _resident_bytes(problem, tile) + stages * (_stage_bytes(problem, tile) + 16)  # with its two barriers
    return _variant(problem, "wgmma", tile, 384, shared, kStages=stages, kProducerRegisters=40)


def _mma(problem: Problem) -> list[Variant]:
    """Registers hold 128 channels of both dK and dV. Splitting operands takes the registers for more keys."""
    max_block_d = 64 if problem.dtype == "fp32" and problem.target.number >= 100 else 128  # On these, 128 would spill.
    block_d = min(max_block_d, round_up(problem.head_dim, 16))
    variants = []
    small = Tile(64, 16, block_d)
    for tile in (small,) if problem.fp32_precision else (Tile(128, 32, block_d), small):
        shared = _resident_bytes(problem, tile) + 2 * _stage_bytes(problem, tile)
        variants += _variant(problem, "mma", tile, 2 * tile.block_m, shared, kStages=2, kResidentInShared=True)
    shared = 2 * _stage_bytes(problem, small)
    return variants or _variant(problem, "mma", small, 128, shared, kStages=2, kResidentInShared=False)


def _row_bytes(problem: Problem, channels: int) -> int:
    return round_up(channels * (4 if problem.dtype == "fp32" else 2), 128)


def _resident_bytes(problem: Problem, tile: Tile) -> int:
    return 2 * tile.block_m * _row_bytes(problem, problem.head_dim)


def _stage_bytes(problem: Problem, tile: Tile) -> int:
    return 2 * tile.block_n * _row_bytes(problem, round_up(problem.head_dim, tile.block_d)) + _STATISTICS_BYTES


def _variant(problem: Problem, kernel: str, tile: Tile, threads: int, shared: int, **constants: int) -> list[Variant]:
    variants = problem.variant(f"backward_{kernel}", tile, threads, shared, **constants)
    return [replace(variant, launch=partial(_launch, problem, tile), arithmetic="backward") for variant in variants]


def _launch(problem: Problem, tile: Tile, shapes: Shapes) -> Launch:
    (batch, queries, *_), keys = shapes[0], shapes[1][1]
    tiles = ceil_div(queries, tile.block_m) * problem.heads + ceil_div(keys, tile.block_m) * problem.kv_heads
    mask_shape = (1, 1, 1, 1, *shapes[6])[-4:] if len(shapes) > 6 else ()
    return Launch(tiles * batch * ceil_div(problem.head_dim, tile.block_d), (queries, keys, *mask_shape))


def delta_variants(op: AttentionDelta, inputs: Sequence[Spec], target: Target) -> Iterator[Variant]:
    dtype = inputs[1].dtype
    heads = static(op, "head count", inputs[0].shape[2])
    head_dim = static(op, "head size", inputs[0].shape[3])
    _check_head_dim(op, head_dim)
    definitions = define({"T": dtype}, {}, kHeads=heads, kHeadDim=head_dim, kThreads=64)
    name = f"attention_delta_{dtype}_h{heads}d{head_dim}"
    yield Variant(name, "attention_delta.cu", target.arch, definitions, 64, 0, _delta_launch, "delta")


def _delta_launch(shapes: Shapes) -> Launch:
    return Launch(shapes[0][1] * shapes[0][0], (shapes[0][1],))


def norm_rope_variants(op: QKNormRopeBackward, inputs: Sequence[Spec], target: Target) -> Iterator[Variant]:
    _check_head_dim(op, op.head_dim)
    dtype = inputs[0].dtype
    across = op.norm == "across_heads"
    sizes = {"kHeads": op.num_heads, "kKvHeads": op.num_kv_heads, "kHeadDim": op.head_dim, "kThreads": 128}
    constants = define({"T": dtype}, {}, kAcrossHeads=across, kIsText=bool(op.text), kChunkTokens=CHUNK_TOKENS, **sizes)
    definitions = f"{constants}\n{projection_definitions(op.forward, inputs[:5])}"
    heads = f"h{op.num_heads}kv{op.num_kv_heads}d{op.head_dim}"
    stream = "text" if op.text else "image"
    name = f"qk_norm_rope_backward_{dtype}_{heads}_{stream}_{op.norm}_{rope_name(op.forward, inputs)}"
    shared = 8 * CHUNK_TOKENS * across
    yield Variant(name, "qk_norm_rope_backward.cu", target.arch, definitions, 128, shared, _norm_rope_launch, name)


def _norm_rope_launch(shapes: Shapes) -> Launch:
    batch, tokens, _ = shapes[0]
    return Launch(ceil_div(tokens, CHUNK_TOKENS) * batch * 3, (*table_scalars(shapes), tokens, shapes[5][1]))


def _check_head_dim(op: Op, head_dim: int) -> None:
    if head_dim % 8 or head_dim > 256:
        raise RequirementError(
            f"The backward pass on CUDA has no {op.name} kernel for head size {head_dim}; "
            "use a multiple of 8 up to 256."
        )
