"""The number formats, and how fp32 values round to them. Every rounding saturates, and sends ties to even."""

from functools import cache

import torch
from torch import Tensor

E4M3_MAX, E2M1_MAX = 448.0, 6.0
# The largest value of each format, as a multiple of its fp32 scale.
LARGEST = {"fp8": E4M3_MAX, "int8": 127.0, "nvfp4": E2M1_MAX * E4M3_MAX}
FORMATS = tuple(LARGEST)
BLOCK = 16  # neighbouring NVFP4 values that share an E4M3 scale
SMALLEST_AMAX = 2.0**-40  # Keeps a scale positive where all values are zero.
_SMALLEST_E4M3 = 2.0**-9

_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, E2M1_MAX]
_E2M1 = torch.tensor(_MAGNITUDES + [-float(magnitude) for magnitude in _MAGNITUDES])
E2M1_PAIRS = torch.cartesian_prod(_E2M1, _E2M1).flip(1)  # the two values in each byte, the low nibble's first


def scale_for(amax: Tensor, format: str) -> Tensor:
    """The fp32 scale at which `amax` is the format's largest value."""
    return amax.float().clamp(min=SMALLEST_AMAX) / LARGEST[format]


def weight_scales(sizes: Tensor, format: str, overall: float | None) -> Tensor:
    """The scales for a weight with the magnitudes `sizes`: one a row or, given nvfp4's `overall` scale, one a block."""
    if overall is None:
        return scale_for(sizes.amax(1), format)
    block_amax = sizes.unflatten(1, (-1, BLOCK)).amax(2)
    return to_e4m3((block_amax / (E2M1_MAX * sizes.new_tensor(overall))).clamp(min=_SMALLEST_E4M3))


def to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def to_int8(x: Tensor) -> Tensor:
    return x.round().clamp_(-128, 127).to(torch.int8)


def to_e2m1(x: Tensor) -> Tensor:
    """Round to E2M1, and pack two codes to a byte along the last axis, the even element in the low nibble."""
    size = x.abs()
    # Codes count steps of 0.5, then 1, then 2. The code is concave in the size, so it is the least of three lines.
    line = (size * 2).round_().clamp_(max=size.round().add_(2))
    codes = line.clamp_(max=size.div_(2).round_().add_(4).clamp_(max=7)).to(torch.uint8) | (
        x.signbit().view(torch.uint8) << 3
    )
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def from_e2m1(packed: Tensor) -> Tensor:
    return torch.nn.functional.embedding(packed.int(), E2M1_PAIRS.to(packed.device)).flatten(-2)


def is_rotation_size(size: int) -> bool:
    """Whether `size` is a power of 4."""
    return size >= 4 and size.bit_count() == 1 and size.bit_length() % 2 == 1


@cache
def hadamard(size: int) -> Tensor:
    """The regular Hadamard matrix of ComfyUI's rotated INT8. It is symmetric, its own inverse, and exact in 16 bits."""
    with torch.inference_mode(False):
        four = (1 - 2 * torch.eye(4).flip(0)) / 2
        return four if size == 4 else torch.kron(hadamard(size // 4), four)


def rotate(x: Tensor, size: int) -> Tensor:
    """Multiply each group of `size` neighbours along the last axis by `hadamard(size)`."""
    return (x.unflatten(-1, (-1, size)) @ hadamard(size).to(x)).flatten(-2)
