"""The variants of FlashAttention, in order of preference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from trt_attn.errors import RequirementError
from trt_attn.ops import FlashAttention
from trt_attn.ops.contract import Spec
from trt_attn.plugins.cuda.variant import Launch, Prepass, Shapes, Target, Variant, ceil_div, define, round_up, static

_QUANT_BLOCK_N = 128  # See fp8_format.cuh.


def variants(op: FlashAttention, inputs: Sequence[Spec], target: Target) -> list[Variant]:
    problem = _problem(op, inputs, target)
    return _fp8(problem) if op.precision == "fp8" else [*_wgmma(problem), *_mma(problem)]


def why_not_fp8(op: FlashAttention, inputs: Sequence[Spec], target: Target) -> str | None:
    problem = _problem(op, inputs, target)
    if target.number < 89:
        return f"{target.arch} has no 8-bit tensor cores"
    if target.number // 10 in (10, 11):  # There ptxas widens each operand to fp16, at twice the instructions of bf16.
        return f"{target.arch} only emulates the 8-bit mma.sync that the kernel uses"
    if problem.dtype == "fp32" or problem.head_dim > 256:
        return "the 8-bit kernels take 16-bit inputs with head sizes up to 256"
    if not target.two_kernels:
        return "the graph has no quantising layer, which `trt-attn build` adds"
    return None if _fp8(problem) else "at this head size the 8-bit tiles need more than 48 KB of shared memory"


def _problem(op: FlashAttention, inputs: Sequence[Spec], target: Target) -> "_Problem":
    head_dim = static(op, "head size", inputs[0].shape[3])
    if head_dim % 8 or head_dim > 512:
        raise RequirementError(
            f"FlashAttention on CUDA has no kernel for head size {head_dim}; use a multiple of 8 up to 512."
        )
    heads, kv_heads = (static(op, "head count", spec.shape[2]) for spec in inputs[:2])
    mask = inputs[3].dtype if len(inputs) == 4 else None
    return _Problem(op, inputs[0].dtype, mask, heads, kv_heads, head_dim, target)


class _Tile(NamedTuple):
    block_m: int  # queries a block
    block_n: int  # keys a tile
    block_d: int  # output channels a block


@dataclass(frozen=True)
class _Problem:
    op: FlashAttention
    dtype: str
    mask: str | None
    heads: int
    kv_heads: int
    head_dim: int
    target: Target

    @property
    def fp32_precision(self) -> bool:
        return "fp32" in (self.op.precision, self.dtype)

    def block_d(self, most: int) -> int:
        """Registers bound the output channels of a block, so wide heads are spread evenly over several."""
        return round_up(ceil_div(self.head_dim, ceil_div(self.head_dim, most)), 16)

    def variant(self, kernel: str, tile: _Tile, threads: int, shared: int, **constants: int) -> list[Variant]:
        """The variant, if its shared memory fits."""
        op, mask = self.op, self.mask
        definitions = define(
            {"T": self.dtype, "Mask": mask or "void"},
            {"HAS_MASK": bool(mask), "MASK_IS_BOOL": mask == "bool", "HAS_LSE": bool(op.partial)},
            kHeads=self.heads,
            kKvHeads=self.kv_heads,
            kHeadDim=self.head_dim,
            kScale=op.scale_for(self.head_dim),
            kCausal=bool(op.causal),
            kPartial=bool(op.partial),
            kFp32Precision=self.fp32_precision,
            kBlockM=tile.block_m,
            kBlockN=tile.block_n,
            kBlockD=tile.block_d,
            kSharedBytes=shared,
            **constants,
        )
        stages = f"x{constants['kStages']}" if "kStages" in constants else ""
        sizes = f"h{self.heads}kv{self.kv_heads}d{self.head_dim}_{tile.block_m}x{tile.block_n}{stages}"
        features = {"exact": self.fp32_precision, "causal": op.causal, f"{mask}mask": mask, "partial": op.partial}
        features["qglobal"] = not constants.get("kQInShared", True)
        name = "_".join([kernel, self.dtype, sizes, *(word for word, on in features.items() if on)])
        launch = partial(_launch, tile.block_m, self.heads * ceil_div(self.head_dim, tile.block_d))
        prepass = quantizer(self.dtype, self.kv_heads, self.head_dim, self.target) if kernel.endswith("fp8") else None
        file, arithmetic = f"attention_{kernel}.cu", f"{kernel}, block_n={tile.block_n}"
        variant = Variant(
            f"attention_{name}", file, self.target.arch, definitions, threads, shared, launch, arithmetic, prepass
        )
        return [variant] if shared <= self.target.max_shared else []


def _launch(block_m: int, blocks_per_tile: int, shapes: Shapes) -> Launch:
    batch, queries = shapes[0][0], shapes[0][1]
    mask_shape = (1, 1, 1, 1, *shapes[3])[-4:] if len(shapes) > 3 else ()
    return Launch(ceil_div(queries, block_m) * batch * blocks_per_tile, (queries, shapes[1][1], *mask_shape))


def _mma(problem: _Problem) -> Iterator[Variant]:
    block_d = problem.block_d(128 if problem.fp32_precision else 256)  # The fp32 path keeps two copies of the output.
    if problem.dtype == "fp32":
        shapes = [(64, 16)]  # Splitting the operands takes the registers that more keys would need.
    elif problem.fp32_precision or problem.mask or block_d > 128:
        shapes = [(64, 32), (64, 16)]
    elif block_d > 96 and (problem.op.causal or problem.target.number not in (80, 90)):
        shapes = [(128, 32), (64, 64)]  # 128 x 64 would spill, or leave room for only one block on an SM.
    else:
        shapes = [(128, 64), (128, 32), (64, 64)]  # Two row tiles a warp halve the reads of K and V.
    k_row, v_row = (round_up(size * (4 if problem.dtype == "fp32" else 2), 128) for size in (problem.head_dim, block_d))
    for block_m, block_n in shapes:
        tile, shared = _Tile(block_m, block_n, block_d), block_n * (k_row + v_row)
        variants = problem.variant("mma", tile, 128, shared + block_m * k_row, kQInShared=True)
        yield from variants or (problem.variant("mma", tile, 128, shared, kQInShared=False) if block_m == 64 else [])


def _wgmma(problem: _Problem) -> list[Variant]:
    if problem.target.number != 90 or problem.head_dim not in (64, 128) or problem.fp32_precision:
        return []
    # A mask's loads need registers. The short tiles are for launchers that have only 48 KB.
    lengths = (128, 64, 32)[bool(problem.mask) : 2 + (problem.head_dim == 128)]
    tiles = {_Tile(128, keys, problem.head_dim): 4 * keys * problem.head_dim for keys in lengths}
    return _staged(problem, "wgmma", tiles)


def _fp8(problem: _Problem) -> list[Variant]:
    block_d = round_up(problem.block_d(128), 64 if problem.target.number == 90 else 16)
    tiles_bytes = _QUANT_BLOCK_N * (round_up(problem.head_dim, 128) + block_d)
    if problem.target.number == 90:
        return _staged(problem, "wgmma_fp8", {_Tile(128, _QUANT_BLOCK_N, block_d): tiles_bytes})
    return problem.variant("mma_fp8", _Tile(64, _QUANT_BLOCK_N, block_d), 128, tiles_bytes)


def _staged(problem: _Problem, kernel: str, tiles: dict[_Tile, int]) -> list[Variant]:
    """Hopper kernels with two stages of that many bytes, then with one for the tiles where only that fits."""
    found: dict[_Tile, list[Variant]] = {}
    for stages in (2, 1):
        for tile, size in tiles.items():  # A stage also has four 8-byte barriers.
            if fitting := problem.variant(kernel, tile, 384, stages * (size + 32), kStages=stages):
                found.setdefault(tile, fitting)
    return [variant for (variant,) in found.values()]


def records_shape(kv_heads: int, head_dim: int, shapes: Shapes) -> tuple[Any, ...]:
    """In int32, from the shapes of K and V."""
    batch, keys = shapes[0][0], shapes[0][1]
    return batch, ceil_div(keys, _QUANT_BLOCK_N) * kv_heads, (2 * _QUANT_BLOCK_N * round_up(head_dim, 32) + 128) // 4


def quantizer(dtype: str, kv_heads: int, head_dim: int, target: Target) -> Prepass:
    """Writes K and V in e4m3. The format does not depend on the attention variant that reads it."""
    padded, output_shape = round_up(head_dim, 32), partial(records_shape, kv_heads, head_dim)

    def launch(shapes: Shapes) -> Launch:
        batch, count, _ = output_shape(shapes)
        return Launch(count * batch, (shapes[0][1],))

    name, definitions = (
        f"quantize_kv_{dtype}_kv{kv_heads}d{head_dim}",
        define({"T": dtype}, {}, kKvHeads=kv_heads, kHeadDim=head_dim),
    )
    variant = Variant(name, "quantize_kv.cu", target.arch, definitions, 2 * padded, padded // 4, launch, name)
    return Prepass(variant, slice(1, 3), output_shape)
