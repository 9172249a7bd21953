"""SparseAttention: each tile of queries computes only some blocks of keys, and takes the others by their means.

Tiles and blocks have 128 tokens. The choice of blocks is defined to the bit, so every backend makes the same one:

1. A mean is `block_means`. A tile's score for a block is the dot product of Q's and K's means, each rounded to bf16,
   summed in fp32 in the order of the channels, and negated if the scale is negative. Every product is exact.
2. A block is a candidate unless it is ragged, the mask changes one of its scores, it holds a text key, its index is
   within 1 of the tile's, or its score is NaN. With as many queries as keys, a tile that holds text has no candidates.
3. With n blocks that the mask does not wholly hide, the floor(T n) candidates with the lowest scores are skipped, or
   all if there are fewer. T n is an fp32 product. Of equal scores, the lower index goes first.

A skipped block counts as 128 keys that all equal its means of K and V, rounded to the inputs' dtype.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeVar

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn.functional import pad

from trt_attn.errors import InputError, RequirementError
from trt_attn.ops import eight_bit
from trt_attn.ops.contract import EIGHT_BITS, Mistake, Node, Runtime, Spec, show_shape, sizes_differ
from trt_attn.ops.flash_attention import FlashAttention
from trt_attn.ops.node_writer import NodeWriter
from trt_attn.ops.registry import register

T = TypeVar("T")

BLOCK = eight_bit.TILE
MOST_KEYS = 1 << 20  # A CUDA block holds a tile's scores in shared memory.
SPARSITY = Spec("fp32", (3,))  # T, the first text key, and the key after the last
_SAMPLE_SPARSITY = (0.4, 130, 140)  # csrc/ort/cuda_selfcheck.cc has it too


@register
@dataclass(frozen=True, kw_only=True)
class SparseAttention(FlashAttention):
    """A T that is not positive skips nothing, and gives the bits of FlashAttention."""

    INPUTS = ("q", "k", "v", "sparsity", "mask")  # type: ignore[assignment]
    INPUT_COUNTS = (4, 5)
    TORCH_NAME = "sparse_attention"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.causal:
            raise self._error("causal is 1, but sparse attention cannot be causal; use dense attention")

    @property
    def dense(self) -> FlashAttention:
        return FlashAttention(**self.attributes())

    @staticmethod
    def dense_inputs(inputs: Sequence[T]) -> list[T]:
        return [*inputs[:3], *inputs[4:]]

    def skipped_blocks(self, inputs: Sequence[Tensor]) -> Tensor:
        """Bool `[B, H, tiles, blocks]`: the blocks of keys that each tile of queries takes by their means."""
        q, k, _, sparsity, *_ = inputs
        q_means, k_means = (block_means(x).bfloat16().float().transpose(1, 2) for x in (q, k))
        k_means = k_means.repeat_interleave(q.shape[2] // k.shape[2], 1)
        scores = q_means.new_zeros(*q_means.shape[:3], k_means.shape[2])
        for channel in range(q.shape[3]):
            scores += q_means[..., channel, None] * k_means[..., None, :, channel]

        share, text_start, text_end = sparsity.float()
        tile, block = (torch.arange(size, device=q.device) for size in scores.shape[2:])
        is_text = (block * BLOCK < text_end) & ((block + 1) * BLOCK > text_start) & (text_start < text_end)
        plain, visible = self._block_states(inputs)
        candidates = plain[:, None, None] & ~is_text & ((tile[:, None] - block).abs() > 1) & ~scores.isnan()
        if q.shape[1] == k.shape[1]:
            candidates &= ~is_text[:, None]
        keys = (-scores if self.scale < 0 else scores).masked_fill(~candidates, math.nan)  # NaN sorts last.
        rank = keys.argsort(dim=-1, stable=True).argsort(dim=-1)
        return candidates & (rank < (share * visible.sum(-1).float()).floor()[:, None, None, None])

    def skipped_share(self, inputs: Sequence[Tensor]) -> float:
        """The share that is skipped, of the blocks that dense attention would compute."""
        skipped = self.skipped_blocks(inputs)
        visible = self._block_states(inputs)[1].sum().item() * skipped.shape[1] * skipped.shape[2]
        return skipped.sum().item() / max(1, visible)

    def reference(self, inputs: Sequence[Tensor], dtype: torch.dtype = torch.float64) -> list[Tensor]:
        q, k, v = (x.to(dtype) for x in (inputs[0], *map(_with_means, inputs[1:3])))
        return self._by_tile(inputs, dtype, lambda rows, bias: self.dense._compute([q[:, rows], k, v, bias]))

    def emulate(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The means of the blocks follow the keys, in tiles of their own, and are rounded as keys are."""
        q, k, v = inputs[:3]
        visible = self.dense.visible_keys(self.dense_inputs(inputs))
        mean = eight_bit.visible_mean(k.float(), visible)
        plain = self._block_states(inputs)[0][:, :, None, None].expand(-1, -1, k.shape[2], 1)
        used = torch.cat([_whole_blocks(visible), plain], 1)
        attend = self.dense.in_8_bits(_with_means(k).float(), _with_means(v).float(), used, mean)
        return self._by_tile(inputs, torch.float32, lambda rows, bias: attend(q[:, rows].float(), [bias]))

    def _by_tile(
        self, inputs: Sequence[Tensor], dtype: torch.dtype, attend: Callable[[slice, Tensor], list[Tensor]]
    ) -> list[Tensor]:
        """`attend(rows, bias)` is dense attention of those queries over `_with_means`, with an additive mask."""
        batch, queries, heads, _ = (q := inputs[0]).shape
        key_bias = self._key_bias(inputs).to(dtype)[:, None]
        out, lse = q.new_empty(q.shape, dtype=dtype), q.new_empty(batch, heads, queries, dtype=dtype)
        for tile, skipped in enumerate(self.skipped_blocks(inputs).unbind(2)):
            rows = slice(tile * BLOCK, (tile + 1) * BLOCK)
            of_keys = torch.where(skipped.repeat_interleave(BLOCK, -1), -math.inf, key_bias)
            of_means = torch.full_like(skipped, math.log(BLOCK), dtype=dtype).masked_fill(~skipped, -math.inf)
            out[:, rows], *lses = attend(rows, torch.cat([of_keys, of_means], -1)[:, :, None])
            if lses:
                lse[:, :, rows] = lses[0]
        return [out, lse] if self.partial else [out]

    def _key_bias(self, inputs: Sequence[Tensor]) -> Tensor:
        """`[B, blocks * 128]`: what the mask adds to each key's score, and -inf past the last key."""
        batch, keys, *_ = inputs[1].shape
        bias = inputs[1].new_zeros(batch, 1, 1, keys, dtype=torch.float32)
        for mask in inputs[4:]:
            bias = bias.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else bias + mask.float()
        return pad(bias[:, 0, 0], (0, -keys % BLOCK), value=-math.inf)

    def _block_states(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """`[B, blocks]` twice: whether a block is whole and left alone by the mask, and whether any of it shows."""
        bias = self._key_bias(inputs).unflatten(1, (-1, BLOCK))
        return (bias == 0).all(-1), ~bias.isneginf().all(-1)

    def _check(self, inputs: Sequence[Spec]) -> None:
        super()._check(self.dense_inputs(inputs))
        self._expect_dtype("sparsity", inputs[3], [SPARSITY.dtype])
        self._expect_shape("sparsity", inputs[3], SPARSITY.shape)
        if isinstance(keys := inputs[1].shape[1], int) and keys > MOST_KEYS:
            raise self._error(f"k has {keys} keys, expected at most {MOST_KEYS}; use dense attention")
        for mask in inputs[4:]:
            if any(sizes_differ(size, 1) for size in mask.shape[-3:-1]):
                raise self._error(
                    f"mask has shape {show_shape(mask.shape)}, expected one for all heads and queries, "
                    "like [batch, 1, 1, keys]; use dense attention for any other"
                )

    def lower(self, g: NodeWriter, inputs: list[ir.Value], specs: Sequence[Spec], runtime: Runtime) -> list[ir.Value]:
        raise RequirementError(f"{self.name} has no form in standard ONNX. Keep the fused ops.")

    def _sample_shapes(self, inputs: Sequence[Spec]) -> list[tuple[int, ...]]:
        q, k, v = super()._sample_shapes(inputs[:3])
        return [q, k, v, SPARSITY.shape, *((k[0], 1, 1, k[1])[4 - len(mask.shape) :] for mask in inputs[4:])]

    def sample_inputs(self, inputs: Sequence[Spec]) -> list[Tensor]:
        tensors = super().sample_inputs(inputs)
        tensors[3] = torch.tensor(_SAMPLE_SPARSITY, dtype=torch.float32, device="cpu")
        return tensors

    def late_key_gain(self, index: int) -> int:
        """In 8 bits, larger keys would outweigh the skipped blocks, and hide a fault in those within the limit."""
        return 3 if index == 1 and self.precision in EIGHT_BITS else super().late_key_gain(index)

    @classmethod
    def flux_nodes(cls) -> list[Node]:
        (_, qkv), *_ = FlashAttention.flux_nodes()
        return [(cls(precision=precision), (*qkv, SPARSITY)) for precision in ("bf16", "int8")]

    def likely_mistakes(self, inputs: Sequence[Tensor], actual: Sequence[Tensor]) -> Iterator[Mistake]:
        return self.dense.likely_mistakes(self.dense_inputs(inputs), actual)


def block_means(x: Tensor) -> Tensor:
    """The fp32 `[B, blocks, H, D]` means of each 128 tokens of `[B, S, H, D]`. Tokens past the end count as zeros.

    Tokens r, r + 16, ..., r + 112 are added in that order, and then those 16 sums in the order of r.
    """
    tokens = _whole_blocks(x).unflatten(1, (-1, 8, 16))
    sums = sum(part.float() for part in tokens.unbind(2))
    assert isinstance(sums, Tensor)
    return sum(sums.unbind(2), sums.new_zeros(())) / BLOCK


def check_sparsity(sparsity: Any) -> None:
    """Raise InputError unless `sparsity` is a number from 0 up to, but not including, 1."""
    if isinstance(sparsity, bool) or not isinstance(sparsity, Real) or not 0 <= float(sparsity) < 1:
        raise InputError(f"sparsity is {sparsity!r}; use a number that is at least 0 and less than 1.")


def sparsity_input(sparsity: float | Tensor, text_keys: Sequence[int], k: Tensor) -> Tensor:
    """The op's `sparsity` input, on the device of `k`. Nothing is copied from the host, so a CUDA graph can hold it."""
    if isinstance(sparsity, Tensor) and sparsity.numel() != 1:
        raise InputError(f"sparsity has shape {show_shape(sparsity.shape)}; pass one number.")
    if not (
        isinstance(text_keys, tuple | list)
        and len(text_keys) == 2
        and all(isinstance(key, (Integral, torch.SymInt)) for key in text_keys)
        and 0 <= text_keys[0] <= text_keys[1]
    ):
        raise InputError(f"text_keys is {text_keys!r}; pass (start, stop), with 0 <= start <= stop.")
    parts = [
        x.to(k.device, torch.float32).reshape(1) if isinstance(x, Tensor) else k.new_full((1,), x, dtype=torch.float32)
        for x in (sparsity, *text_keys)
    ]
    return torch.cat(parts)


def _whole_blocks(x: Tensor) -> Tensor:
    return pad(x, (0, 0, 0, 0, 0, -x.shape[1] % BLOCK))


def _with_means(x: Tensor) -> Tensor:
    """K or V in whole blocks, followed by one token for each block's mean."""
    return torch.cat([_whole_blocks(x), block_means(x).to(x.dtype)], 1)
