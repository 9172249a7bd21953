"""A linear layer's weight as codes and scales."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from trt_attn.quantization import numbers
from trt_attn.quantization.numbers import BLOCK

_CODES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8, "nvfp4": torch.uint8}


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An `[N, K]` weight. The constructor raises ValueError, with a clause that names the field, if it is malformed.

    The codes multiply `rotate(x * pre_quant_scale)`, where the layer has those, and otherwise its input `x`.
    """

    format: str  # fp8, int8 or nvfp4
    codes: Tensor  # E4M3 or int8 [N, K]; for nvfp4, uint8 [N, K / 2] with the even element in the low nibble
    scales: Tensor  # fp32 [] or [N]; for nvfp4, E4M3 [N, K / 16] in row-major order
    global_scale: float | None = None  # of nvfp4's scales
    input_scale: float | None = None  # a constant scale for the activations: their amax / `numbers.LARGEST[format]`
    pre_quant_scale: Tensor | None = None  # fp32 [K]
    rotation: int = 0  # the size of `numbers.rotate`'s groups, or 0 for none

    def __post_init__(self) -> None:
        if self.codes.dtype != _CODES[self.format] or self.codes.ndim != 2:
            raise ValueError(f"codes are {_described(self.codes)}, expected a matrix of {_CODES[self.format]}")
        rows, columns = self.shape
        blocked = self.format == "nvfp4"
        if blocked and columns % BLOCK:
            raise ValueError(f"codes have {columns} columns, expected a multiple of {BLOCK}")
        if blocked:
            _expect("scales", self.scales, torch.float8_e4m3fn, (rows, columns // BLOCK))
        else:
            _expect("scales", self.scales, torch.float32, (rows,) if self.scales.ndim else ())
        if blocked == (self.global_scale is None):
            raise ValueError(f"global_scale is {self.global_scale}, but nvfp4 alone has one")
        for name in ("global_scale", "input_scale"):
            if (scale := getattr(self, name)) is not None and not 0 < scale < torch.inf:
                raise ValueError(f"{name} is {scale}, expected a positive number")
        if self.pre_quant_scale is not None:
            _expect("pre_quant_scale", self.pre_quant_scale, torch.float32, (columns,))
        if self.rotation and (not numbers.is_rotation_size(self.rotation) or columns % self.rotation):
            raise ValueError(f"rotation is {self.rotation}, expected a power of 4 that divides {columns}")

    @classmethod
    def quantize(cls, weight: Tensor, format: str, amax: Tensor | None = None) -> Self:
        """Round to the nearest codes, with a scale for each row or, for nvfp4, each block.

        nvfp4's global scale follows from `amax`, which is for a weight that is quantised a few rows at a time.
        """
        values = weight.float()
        overall = None
        if format == "nvfp4":
            overall = numbers.scale_for(values.abs().max() if amax is None else amax, format).item()
        scales = numbers.weight_scales(values.abs(), format, overall)
        return cls(format, _rounded(values, format, scales, overall), scales, overall)

    def with_values(self, values: Tensor) -> Self:
        """A copy with the same scales, and the codes nearest to the fp32 `values`."""
        return replace(self, codes=_rounded(values, self.format, self.scales, self.global_scale))

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * (2 if self.format == "nvfp4" else 1)

    def scaled_codes(self, device: torch.device | None = None) -> Tensor:
        """The GEMM's operand, in fp32."""
        codes, scales = self.codes.to(device), self.scales.to(device)
        if self.global_scale is None:
            return codes.float() * scales.reshape(-1, 1)
        blocks = numbers.from_e2m1(codes).unflatten(1, (-1, BLOCK))
        return (blocks * (scales.float() * self.global_scale)[..., None]).flatten(1)

    def dequantize(self) -> Tensor:
        """The plain layer's weight, in fp32, with any rotation and `pre_quant_scale` undone."""
        values = numbers.rotate(self.scaled_codes(), self.rotation) if self.rotation else self.scaled_codes()
        return values if self.pre_quant_scale is None else values * self.pre_quant_scale

    def rows(self, start: int, stop: int) -> Self:
        scales = self.scales[start:stop] if self.scales.ndim else self.scales
        return replace(self, codes=self.codes[start:stop], scales=scales)

    def row_scales(self) -> Tensor:
        """`scales`, with a per-tensor scale repeated for each row."""
        return self.scales if self.scales.ndim else self.scales.repeat(len(self.codes))

    def joins(self, other: "QuantizedWeight") -> bool:
        """Whether one GEMM can compute both weights' layers, from the same quantised input."""
        ours, theirs = self.pre_quant_scale, other.pre_quant_scale
        same_input = ours is theirs if ours is None or theirs is None else ours.equal(theirs)
        names = "format", "global_scale", "input_scale", "rotation"
        return same_input and all(getattr(self, name) == getattr(other, name) for name in names)

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the parts' rows, with no bit changed. Raises ValueError unless each part `joins` the first."""
        if not all(map(parts[0].joins, parts[1:])):
            raise ValueError("its parts differ in format, global scale or the treatment of their input")
        if len(parts) == 1:
            return parts[0]
        shared = not parts[0].scales.ndim and all(part.scales.equal(parts[0].scales) for part in parts)
        scales = parts[0].scales if shared else torch.cat([part.row_scales() for part in parts])
        return replace(parts[0], codes=torch.cat([part.codes for part in parts]), scales=scales)


def _rounded(values: Tensor, format: str, scales: Tensor, overall: float | None) -> Tensor:
    if overall is None:
        return (numbers.to_e4m3 if format == "fp8" else numbers.to_int8)(values / scales.reshape(-1, 1))
    return numbers.to_e2m1((values.unflatten(1, (-1, BLOCK)) / (scales.float() * overall)[..., None]).flatten(1))


def _described(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _expect(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if tensor.dtype != dtype or tensor.shape != shape:
        raise ValueError(f"{name} is {_described(tensor)}, expected {dtype} {list(shape)}")
