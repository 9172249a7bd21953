"""The kernels that run before attention in 8 bits. What they write does not depend on the variant that reads it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from trt_attn.ops import FlashAttention
from trt_attn.ops.contract import EIGHT_BITS
from trt_attn.ops.eight_bit import TILE
from trt_attn.plugins.cuda.variant import Launch, Prepass, Shapes, Target, Variant, ceil_div, define, round_up


def mask_shape(shapes: Shapes) -> tuple[Any, ...]:
    """The arguments that arguments.cuh declares as MASK_SHAPE."""
    return (1, 1, 1, 1, *shapes[3])[-4:] if len(shapes) > 3 else ()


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
    def quantizes_v(self) -> bool:
        return self.is_8bit and self.target.number >= 89

    @property
    def has_key_blocks(self) -> bool:
        """Engines of releases 0.1 and 0.2 have room only for the quantiser, so there K keeps its mean."""
        return self.is_8bit and self.target.max_prepasses > 1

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
        if self.has_key_blocks:
            found.append(self._prepass("key_blocks", self.key_blocks_shape))
        if self.is_8bit:
            found.append(self._prepass("quantize_kv", self.kv_tiles_shape))
        return tuple(found)

    def key_blocks_shape(self, shapes: Shapes) -> tuple[Any, ...]:
        """The int32 shape of the KeyBlocks in key_blocks.cuh."""
        return shapes[1][0], ceil_div(shapes[1][1], TILE) * self.kv_heads, self.padded_dim + 32

    def kv_tiles_shape(self, shapes: Shapes) -> tuple[Any, ...]:
        """The int32 shape of the QuantizedKv tiles in quantized_kv.cuh."""
        size = (TILE * (1 + self.quantizes_v) + 4 * self.stores_mean) * self.padded_dim + 128
        return shapes[1][0], ceil_div(shapes[1][1], TILE) * self.kv_heads, size // 4

    def _prepass(self, kernel: str, output_shape: Any) -> Prepass:
        """A kernel with a thread block for each record of its output."""
        features = {str(self.op.precision): self.is_8bit, "causal": self.op.causal, f"{self.mask}mask": self.mask}
        features["partial"] = self.stores_mean
        sizes = f"h{self.heads}kv{self.kv_heads}d{self.head_dim}"
        name = "_".join([kernel, self.dtype, sizes, *(word for word, on in features.items() if on)])
        threads = 2 * self.padded_dim
        launch = partial(self._launch, output_shape)
        variant = Variant(name, f"{kernel}.cu", self.target.arch, self.definitions, threads, 32 * threads, launch, name)
        return Prepass(variant, slice(None), output_shape)

    def _launch(self, output_shape: Any, shapes: Shapes) -> Launch:
        batch, count, _ = output_shape(shapes)
        return Launch(count * batch, (shapes[0][1], shapes[1][1], *mask_shape(shapes)))
