"""The kernels that run before 8-bit or sparse attention. What they write suits every variant of the op."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from trt_attn.ops import FlashAttention, SparseAttention
from trt_attn.ops.contract import EIGHT_BITS
from trt_attn.ops.dtypes import TORCH
from trt_attn.ops.eight_bit import TILE
from trt_attn.ops.sparse_attention import MOST_KEYS
from trt_attn.plugins.cuda.variant import Launch, Prepass, Shapes, Target, Variant, ceil_div, define, round_up

OutputShape = Callable[[Shapes], tuple[Any, ...]]


@dataclass(frozen=True)
class Preparation:
    """The prepasses of one node, and the formats of their outputs."""

    op: FlashAttention
    dtype: str
    mask: str | None
    heads: int
    kv_heads: int
    head_dim: int
    target: Target

    @property
    def is_8bit(self) -> bool:
        return self.op.precision in EIGHT_BITS

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.op, SparseAttention)

    @property
    def quantizes_v(self) -> bool:
        return self.is_8bit and self.target.number >= 89

    @property
    def has_key_blocks(self) -> bool:
        """Engines of releases 0.1 and 0.2 have room only for the quantiser, so there K keeps its mean."""
        return self.is_sparse or (self.is_8bit and self.target.max_prepasses > 1)

    @property
    def stores_mean(self) -> bool:
        return self.is_8bit and self.has_key_blocks and bool(self.op.partial)

    @property
    def padded_dim(self) -> int:
        return round_up(self.head_dim, 32)

    @property
    def definitions(self) -> str:
        """The C++ that the prepasses and the attention kernel share."""
        return define(
            {"T": self.dtype, "Mask": self.mask or "void", "Qk": "s8" if self.op.precision == "int8" else "e4m3"},
            {
                "HAS_MASK": bool(self.mask),
                "MASK_IS_BOOL": self.mask == "bool",
                "IS_8BIT": self.is_8bit,
                "IS_SPARSE": self.is_sparse,
                "QUANTIZES_V": self.quantizes_v,
                "HAS_KEY_BLOCKS": self.has_key_blocks,
                "STORES_MEAN": self.stores_mean,
            },
            kHeads=self.heads,
            kKvHeads=self.kv_heads,
            kHeadDim=self.head_dim,
            kCausal=bool(self.op.causal),
        )

    @property
    def prepasses(self) -> tuple[Prepass, ...]:
        found = []
        for_sums = 64 * self.padded_dim  # the shared memory of add_across_threads in key_rows.cuh
        if self.has_key_blocks:
            found.append(self._prepass("key_blocks", self.key_blocks_shape, for_sums))
        if self.is_sparse:
            shared = 4 * (MOST_KEYS // TILE + self.padded_dim)
            constants = {"kMostKeys": MOST_KEYS, "kSharedBytes": shared, "kNegativeScale": self.op.scale < 0}
            found.append(self._prepass("choose_blocks", self.choices_shape, shared, **constants))
        if self.is_8bit:
            found.append(self._prepass("quantize_kv", self.kv_tiles_shape, for_sums))
        return tuple(found)

    def mask_shape(self, shapes: Shapes) -> tuple[Any, ...]:
        """The arguments that arguments.cuh declares as MASK_SHAPE."""
        return (1, 1, 1, 1, *shapes[-1])[-4:] if self.mask else ()

    def key_blocks_shape(self, shapes: Shapes) -> tuple[Any, ...]:
        """The int32 shape of the KeyBlocks in key_blocks.cuh."""
        means = 2 * TORCH[self.dtype].itemsize * self.is_sparse
        size = (means + 4) * self.padded_dim + 128
        return shapes[1][0], ceil_div(shapes[1][1], TILE) * self.kv_heads, size // 4

    def choices_shape(self, shapes: Shapes) -> tuple[Any, ...]:
        """The int32 shape of the Choices in key_blocks.cuh."""
        row_words = ceil_div(self._tile_count(shapes) + 1, TILE) * 16
        return shapes[0][0], ceil_div(shapes[0][1], TILE) * self.heads, row_words

    def kv_tiles_shape(self, shapes: Shapes) -> tuple[Any, ...]:
        """The int32 shape of the QuantizedKv tiles in quantized_kv.cuh."""
        size = (TILE * (1 + self.quantizes_v) + 4 * self.stores_mean) * self.padded_dim + 128
        return shapes[1][0], self._tile_count(shapes) * self.kv_heads, size // 4

    def _tile_count(self, shapes: Shapes) -> Any:
        blocks = ceil_div(shapes[1][1], TILE)
        return blocks + ceil_div(blocks, TILE) if self.is_sparse else blocks

    def _prepass(self, kernel: str, output_shape: OutputShape, shared: int, **constants: int) -> Prepass:
        """A kernel with a thread block for each row of its output."""
        features = {str(self.op.precision): self.is_8bit, "sparse": self.is_sparse, "causal": self.op.causal}
        features |= {f"{self.mask}mask": bool(self.mask), "partial": self.stores_mean}
        sizes = f"h{self.heads}kv{self.kv_heads}d{self.head_dim}"
        name = "_".join([kernel, self.dtype, sizes, *(word for word, on in features.items() if on)])
        definitions = f"{self.definitions}\n{define({}, {}, **constants)}"
        launch = partial(self._launch, output_shape)
        threads = 2 * self.padded_dim
        variant = Variant(name, f"{kernel}.cu", self.target.arch, definitions, threads, shared, launch, name)
        return Prepass(variant, slice(None), output_shape)

    def _launch(self, output_shape: OutputShape, shapes: Shapes) -> Launch:
        batch, count, _ = output_shape(shapes)
        return Launch(count * batch, (shapes[0][1], shapes[1][1], *self.mask_shape(shapes)))
