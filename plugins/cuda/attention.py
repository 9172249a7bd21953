"""The variants of FlashAttention, in order of preference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from trt_attn.errors import RequirementError
from trt_attn.ops import FlashAttention, SparseAttention
from trt_attn.ops.contract import EIGHT_BITS, Spec
from trt_attn.ops.eight_bit import TILE
from trt_attn.ops.split_lse import FlashAttentionSplitLse
from trt_attn.plugins.cuda.prepasses import Preparation
from trt_attn.plugins.cuda.variant import (
    Launch,
    Shapes,
    Target,
    TensorMap,
    Variant,
    ceil_div,
    define,
    round_up,
    static,
)

# These kernels differ from another only in how their operands arrive.
_ARITHMETIC = {"tma": "wgmma", "wgmma_sliced": "wgmma", "tma_8bit": "wgmma_8bit"}


def variants(op: FlashAttention, inputs: Sequence[Spec], target: Target) -> list[Variant]:
    problem = problem_of(op, inputs, target)
    if len(problem.prepasses) > target.max_prepasses:
        raise RequirementError(f"{op.name} needs layers before it that this graph lacks. Use `trt-attn build`.")
    others = _8bit(problem) if problem.is_8bit else [*_wgmma(problem), *_sliced(problem), *_mma(problem)]
    return [*_tma(problem, default_tuning(op, problem.head_dim)), *others]


class Tuning(NamedTuple):
    """The parameters of the persistent Hopper kernels."""

    block_m: int  # queries a block: 128 or 192
    block_n: int  # keys a tile: 64, 96, 128 or 160; in 8 bits only 128
    stages: int  # of K, and of V
    cluster: int  # blocks that share each tile of K and V


def default_tuning(op: FlashAttention, head_dim: int) -> Tuning:
    """Sparse attention has no clusters, since each tile of queries chooses its own keys."""
    stages = 2 if head_dim > 64 and op.precision not in EIGHT_BITS else 4
    return Tuning(128, 128, stages, 1 if isinstance(op, SparseAttention) else 2)


def tuned(op: FlashAttention, inputs: Sequence[Spec], target: Target, tuning: Tuning) -> Variant | None:
    """The persistent variant with the parameters in `tuning`, or None if there is none or it does not fit."""
    return next(iter(_tma(problem_of(op.checked(inputs), inputs, target), tuning)), None)


def why_not_8_bits(op: FlashAttention, inputs: Sequence[Spec], target: Target) -> str | None:
    """The reason why no kernel on `target` has the op's precision, which is fp8 or int8. None if one has."""
    problem = problem_of(op, inputs, target)
    if op.precision == "fp8" and target.number < 89:
        return f"{target.arch} has no 8-bit tensor cores for fp8; use precision=int8"
    # On these GPUs, ptxas widens each e4m3 operand to fp16, at twice the instructions of bf16.
    if target.has_tcgen05:
        return f"{target.arch} only emulates the 8-bit mma.sync that the kernel uses"
    if problem.dtype == "fp32" or problem.head_dim > 256:
        return "the 8-bit kernels take 16-bit inputs with head sizes up to 256"
    if len(problem.prepasses) > target.max_prepasses:
        return "the graph has no quantising layer, which `trt-attn build` adds"
    return None if _8bit(problem) else "at this head size the 8-bit tiles need more than 48 KB of shared memory"


def problem_of(op: FlashAttention, inputs: Sequence[Spec], target: Target) -> "Problem":
    head_dim = static(op, "head size", inputs[0].shape[3])
    if head_dim % 8 or head_dim > 512:
        raise RequirementError(
            f"FlashAttention on CUDA has no kernel for head size {head_dim}; use a multiple of 8 up to 512."
        )
    heads, kv_heads = (static(op, "head count", spec.shape[2]) for spec in inputs[:2])
    mask = inputs[-1].dtype if len(inputs) == len(op.INPUTS) else None
    has_one_row = isinstance(op, SparseAttention) or (1, 1, *inputs[-1].shape)[-2] == 1
    key_mask = bool(mask) and not op.causal and has_one_row
    return Problem(op, inputs[0].dtype, mask, heads, kv_heads, head_dim, target, key_mask)


class Tile(NamedTuple):
    block_m: int  # queries a block
    block_n: int  # keys a tile
    block_d: int  # output channels a block


@dataclass(frozen=True)
class Problem(Preparation):
    key_mask: bool  # whether the mask is known to be the same for every query

    @property
    def fp32_precision(self) -> bool:
        return "fp32" in (self.op.precision, self.dtype)

    @property
    def suits_wgmma(self) -> bool:
        return self.target.number == 90 and self.head_dim in (64, 128) and not self.fp32_precision

    def block_d(self, most: int) -> int:
        """A block's output channels. Registers limit them to `most`, so a wide head is split evenly over blocks."""
        return round_up(ceil_div(self.head_dim, ceil_div(self.head_dim, most)), 16)

    def variant(self, kernel: str, tile: Tile, threads: int, shared: int, **constants: int) -> list[Variant]:
        """A list of one variant, or an empty list if its shared memory does not fit."""
        op = self.op
        mask = self.mask
        cluster = constants.get("kCluster", 1)
        split_lse = isinstance(op, FlashAttentionSplitLse)
        definitions = define(
            {},
            {"HAS_LSE": bool(op.partial), "HAS_CLUSTER": cluster > 1},
            kScale=op.scale_for(self.head_dim),
            kPartial=bool(op.partial),
            kSplitLse=split_lse,
            kFp32Precision=self.fp32_precision,
            kKeyMask=self.key_mask,
            kBlockM=tile.block_m,
            kBlockN=tile.block_n,
            kBlockD=tile.block_d,
            kSharedBytes=shared,
            **constants,
        )
        stages = f"x{constants['kStages']}" if "kStages" in constants else ""
        stages += f"c{cluster}" if "kCluster" in constants else ""
        sizes = f"h{self.heads}kv{self.kv_heads}d{self.head_dim}_{tile.block_m}x{tile.block_n}{stages}"
        masked = f"{mask}keymask" if self.key_mask else f"{mask}mask"
        features = {"exact": self.fp32_precision, "sparse": self.is_sparse, "causal": op.causal, masked: mask}
        features |= {"partial": op.partial, "splitlse": split_lse}
        features["qglobal"] = not constants.get("kQInShared", constants.get("kResidentInShared", True))
        family = f"{kernel.removesuffix('_8bit')}_{op.precision}" if self.is_8bit else kernel
        name = "_".join([family, self.dtype, sizes, *(word for word, on in features.items() if on)])
        launch = partial(_launch, self, tile.block_m, self.heads * ceil_div(self.head_dim, tile.block_d))
        # sm_120 has its block-scaled products only in code for that exact GPU.
        arch = self.target.arch + "a" * (self.is_8bit and self.target.number // 10 == 12)
        definitions = f"{self.definitions}\n{definitions}"
        file = f"attention_{kernel}.cu"
        arithmetic = f"{_ARITHMETIC.get(kernel, kernel)}, block_n={tile.block_n}"
        variant = Variant(
            f"attention_{name}", file, arch, definitions, threads, shared, launch, arithmetic, self.prepasses
        )
        return [variant] if shared <= self.target.max_shared else []


def _launch(problem: Problem, block_m: int, blocks_per_tile: int, shapes: Shapes) -> Launch:
    batch, queries = shapes[0][0], shapes[0][1]
    return Launch(
        ceil_div(queries, block_m) * batch * blocks_per_tile, (queries, shapes[1][1], *problem.mask_shape(shapes))
    )


def _tma(problem: Problem, tuning: Tuning) -> list[Variant]:
    """The persistent TMA variant, unless causal: a fixed schedule cannot balance rows of different lengths."""
    op = problem.op
    target = problem.target
    head_dim = problem.head_dim
    is_8bit = problem.is_8bit
    if not problem.suits_wgmma or target.embedded or op.causal or (is_8bit and tuning.block_n != TILE):
        return []
    block_m, block_n, stages, cluster = tuning
    stage_bytes = block_n * (128 + head_dim if is_8bit else 4 * head_dim) + 32  # with its four barriers
    shared = stages * stage_bytes + (1 if op.partial else 2) * block_m * head_dim * 2 + 16
    # The consumers get the registers that the producer leaves, in multiples of 8.
    constants = {"kStages": stages, "kCluster": cluster, "kProducerRegisters": 24 if block_m == 128 else 32}
    tile = Tile(block_m, block_n, head_dim)
    threads = 128 + 2 * block_m
    return [
        replace(variant, launch=partial(_tma_launch, problem, tuning), cluster=cluster, persistent=True)
        for variant in problem.variant("tma_8bit" if is_8bit else "tma", tile, threads, shared, **constants)
    ]


def _tma_launch(problem: Problem, tuning: Tuning, shapes: Shapes) -> Launch:
    batch, queries, *_ = shapes[0]
    keys = shapes[1][1]
    head_dim = problem.head_dim
    block_m, block_n, _, cluster = tuning
    width = problem.heads * head_dim
    pointers = len(shapes) + len(problem.prepasses)
    if problem.is_8bit:
        k_and_v = _quantized_maps(pointers - 1, problem, shapes, cluster)
    else:
        k_and_v = [rows_map(index, problem.kv_heads * head_dim, keys, batch, block_n // cluster) for index in (1, 2)]
        k_and_v += _means_maps(len(shapes), problem, shapes) if problem.is_sparse else []
    out = [] if problem.op.partial else [rows_map(pointers, width, queries, batch, 16)]
    # Enough blocks for every item to be split. The launcher caps them at one an SM.
    blocks, scalars, _ = _launch(problem, block_m * cluster, problem.heads * cluster * (block_m // 64), shapes)
    return Launch(blocks, (*scalars, batch), (*k_and_v, rows_map(0, width, queries, batch, block_m), *out))


def rows_map(tensor: int, width: int, tokens: Any, batch: Any, box_rows: int) -> TensorMap:
    """The tensor map of a 16-bit `[batch, tokens, width]` tensor, in boxes one swizzled panel wide."""
    return TensorMap(tensor, 2, (width, tokens, batch), (2 * width, tokens * (2 * width)), (64, box_rows, 1), 128)


def _quantized_maps(tensor: int, problem: Problem, shapes: Shapes, cluster: int) -> list[TensorMap]:
    """The tensor maps of K and of the transposed V in each QuantizedKv."""
    batch, count, words = problem.kv_tiles_shape(shapes)
    dim, size = problem.head_dim, TILE
    return [
        TensorMap(tensor, 1, (width, rows, count * batch), (width, 4 * words), (128, rows // cluster, 1), 128, offset)
        for width, rows, offset in ((dim, size, 0), (size, dim, size * dim))
    ]


def _means_maps(tensor: int, problem: Problem, shapes: Shapes) -> list[TensorMap]:
    """The tensor maps of the means of K and of V in the KeyBlocks."""
    batch, _, words = problem.key_blocks_shape(shapes)
    blocks = ceil_div(shapes[1][1], TILE)
    sizes, strides = (problem.head_dim, blocks, batch * problem.kv_heads), (4 * words, blocks * (4 * words))
    return [TensorMap(tensor, 2, sizes, strides, (64, TILE, 1), 128, offset) for offset in (0, 2 * problem.head_dim)]


def _mma(problem: Problem) -> list[Variant]:
    """Sparse or in int8, only the largest tile that fits, unless `deterministic` needs one that every launcher has."""
    found = list(_mma_tiles(problem))
    return found[:1] if (problem.is_sparse or problem.is_8bit) and not problem.op.deterministic else found


def _mma_tiles(problem: Problem) -> Iterator[Variant]:
    block_d = problem.block_d(128 if problem.fp32_precision else 256)  # The fp32 path keeps two copies of the output.
    if problem.dtype == "fp32":
        shapes = [(64, 16)]  # Splitting the operands takes the registers that more keys would need.
    elif problem.fp32_precision or (problem.mask and not problem.key_mask) or block_d > 128:
        shapes = [(64, 32), (64, 16)]
    elif problem.key_mask and problem.op.deterministic:
        shapes = [(128, 32), (64, 32)]  # The same bits as where the mask's shape is not known.
    elif block_d > 96 and (
        problem.op.causal
        or problem.mask not in (None, "bool")
        or not (problem.is_8bit or problem.target.number in (80, 90))
    ):
        shapes = [(128, 32), (64, 64)]  # 128 x 64 would spill, or leave room for only one block on an SM.
    else:
        shapes = [(128, 64), (128, 32), (64, 64)]  # Two row tiles a warp halve the reads of K and V.
    k_row, v_row = (round_up(size * (4 if problem.dtype == "fp32" else 2), 128) for size in (problem.head_dim, block_d))
    if problem.is_8bit:
        k_row = round_up(problem.head_dim, 128)
    for block_m, block_n in shapes:
        tile = Tile(block_m, block_n, block_d)
        shared = block_n * (k_row + v_row) + (4 * block_m + 16) * problem.is_8bit  # with its `Waiting`
        variants = problem.variant("mma", tile, 128, shared + block_m * k_row, kQInShared=True)
        yield from variants or (problem.variant("mma", tile, 128, shared, kQInShared=False) if block_m == 64 else [])


def _wgmma(problem: Problem) -> list[Variant]:
    if not problem.suits_wgmma or problem.is_sparse:
        return []
    # A mask's loads need registers. The short tiles are for launchers that have only 48 KB.
    lengths = (128, 64, 32)[bool(problem.mask) : 2 + (problem.head_dim == 128)]
    tiles = {Tile(128, keys, problem.head_dim): 4 * keys * problem.head_dim for keys in lengths}
    return _staged(replace(problem, key_mask=False), "wgmma", tiles)


def _sliced(problem: Problem) -> list[Variant]:
    if not (problem.suits_wgmma and (problem.op.deterministic or problem.is_sparse)):
        return []
    return problem.variant("wgmma_sliced", Tile(128, 128, problem.head_dim), 256, 48 * 1024)


def _8bit(problem: Problem) -> list[Variant]:
    if not problem.quantizes_v:
        return _mma(problem)
    block_d = round_up(problem.block_d(128), 64 if problem.target.number == 90 else 16)
    tiles_bytes = TILE * (round_up(problem.head_dim, 128) + block_d)
    if problem.target.number == 90:
        problem = replace(problem, key_mask=problem.key_mask and problem.is_sparse)
        return _staged(problem, "wgmma_8bit", {Tile(128, TILE, block_d): tiles_bytes})
    return problem.variant("mma_8bit", Tile(64, TILE, block_d), 128, tiles_bytes)


def _staged(problem: Problem, kernel: str, tiles: dict[Tile, int]) -> list[Variant]:
    """Hopper variants with two stages, then with one stage for the tiles where only one fits.

    `tiles` gives the bytes of a stage for each tile.
    """
    by_tile: dict[Tile, list[Variant]] = {}
    for stages in (2, 1):
        for tile, size in tiles.items():  # A stage also has four 8-byte barriers.
            if fitting := problem.variant(
                kernel, tile, 384, stages * (size + 32), kStages=stages, kProducerRegisters=40
            ):
                by_tile.setdefault(tile, fitting)
    return [variant for (variant,) in by_tile.values()]
