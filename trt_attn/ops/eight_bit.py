"""How `precision=fp8` and `precision=int8` round, in PyTorch. The CUDA and CPU kernels are held to this.

1. K's mean over the visible keys is subtracted from K. Keys that are not visible become zero, in V too.
2. Q is scaled by row, and K and V by tile of 128 keys and head, so that the largest magnitude is the format's largest.
   Q and K are then rounded to the precision's format, and V to e4m3.
3. The softmax weights are scaled so that the largest in each row of a tile is 256, and rounded to e4m3. Their sum is
   taken before they are rounded.
4. The subtraction lowered every score of a row by `scale * q . mean`, with Q unrounded. That is added back to `lse`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

TILE = 128
_LARGEST = {"fp8": 448.0, "int8": 127.0}
_SMALLEST_AMAX = 2.0**-42  # keeps products of scales normal
_LARGEST_WEIGHT = 256


def round_rows(x: Tensor, precision: str) -> Tensor:
    """Round fp32 `[B, S, H, D]`, with a scale for each row of D."""
    return _round(x, x.abs().amax(-1, keepdim=True), precision)


def round_tiles(x: Tensor, precision: str) -> Tensor:
    """Round fp32 `[B, S, H, D]`, with a scale for each sample, head and tile of S."""
    tiles = pad(x, (0, 0, 0, 0, 0, -x.shape[1] % TILE)).unflatten(1, (-1, TILE))
    return _round(tiles, tiles.abs().amax((2, 4), keepdim=True), precision).flatten(1, 2)[:, : x.shape[1]]


def round_weights(weights: Tensor) -> Tensor:
    """Round softmax weights, with a scale for each tile of the last axis."""
    tiles = pad(weights, (0, -weights.shape[-1] % TILE)).unflatten(-1, (-1, TILE))
    largest = tiles.amax(-1, keepdim=True).clamp(min=torch.finfo(tiles.dtype).tiny)
    rounded = _to_e4m3(tiles / largest * _LARGEST_WEIGHT) / _LARGEST_WEIGHT * largest
    return rounded.flatten(-2)[..., : weights.shape[-1]]


def visible_mean(k: Tensor, visible: Tensor) -> Tensor:
    """The `[B, 1, H, D]` mean of the keys for which `[B, S, H, 1]` `visible` is true. Zero if there are none."""
    return k.where(visible, 0).sum(1, keepdim=True) / visible.sum(1, keepdim=True).clamp(min=1)


def _round(x: Tensor, amax: Tensor, precision: str) -> Tensor:
    amax = amax.clamp(min=_SMALLEST_AMAX)
    largest = amax.new_tensor(_LARGEST[precision])  # Dividing a plain number would round twice.
    scaled = x * (largest / amax)
    return (scaled.round() if precision == "int8" else _to_e4m3(scaled)) * (amax / largest)


def _to_e4m3(x: Tensor) -> Tensor:
    return x.to(torch.float8_e4m3fn).to(x.dtype)
