"""What a quantised linear layer computes, in PyTorch. `nodes.write_product` writes the same steps in ONNX."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from trt_attn.quantization import numbers
from trt_attn.quantization.numbers import BLOCK, LARGEST
from trt_attn.quantization.weights import QuantizedWeight

# Every fp32 scale of FP8 and INT8 is applied outside the GEMM, whose operand is then its codes times one of these.
# As powers of two they round nothing. They keep activations under 2 and weights under 1/2, so that fp16 holds the sum.
INPUT_UNIT = {"fp8": 2.0**-8, "int8": 2.0**-6, "nvfp4": 2.0**-11}
WEIGHT_UNIT = {"fp8": 2.0**-10, "int8": 2.0**-8}


class LowRank(NamedTuple):
    """A 16-bit branch beside the GEMM, which adds `x @ down.T @ up.T`."""

    up: Tensor  # [N, rank]
    down: Tensor  # [rank, K]


@dataclass(frozen=True, eq=False)
class QuantizedLinear:
    """One GEMM, without its bias. Unless the weight has an `input_scale`, each token gets a scale of its own."""

    weight: QuantizedWeight
    dtype: torch.dtype  # the model's
    low_rank: LowRank | None = None

    @property
    def scales_result(self) -> bool:
        """Whether the weight's scales multiply the GEMM's result. NVFP4's are operands of the GEMM."""
        return self.weight.format != "nvfp4"

    def input_scales(self) -> tuple[float, float | None]:
        """The scale at which the input is quantised, and any constant that it is divided by first."""
        constant = self.weight.input_scale
        unit = INPUT_UNIT[self.weight.format]
        if constant is None:
            return unit, None
        return (unit, constant / unit) if self.scales_result else (constant, None)

    def __call__(self, x: Tensor) -> Tensor:
        """Apply the layer, rounding as the graph does if `x` is in `dtype`.

        A wider `x` gets the same codes, and no other rounding.
        """
        weight = self.weight
        values = x.float()
        if weight.pre_quant_scale is not None:
            values = values * weight.pre_quant_scale.to(x.device)
        if weight.rotation:
            values = numbers.rotate(values.to(self.dtype).float(), weight.rotation).to(self.dtype).float()
        scale, divisor = self.input_scales()
        if weight.input_scale is None:
            amax = values.abs().amax(-1, keepdim=True).clamp(min=numbers.SMALLEST_AMAX)
            factors: Tensor | None = amax / amax.new_tensor(LARGEST[weight.format] * scale)
        else:
            factors = None if divisor is None else values.new_tensor(divisor)
        operands = fake_quantize(values if factors is None else values / factors, weight.format, scale).to(x.dtype)
        if self.scales_result:
            unit = WEIGHT_UNIT[weight.format]
            y = linear(operands, weight.codes.to(x) * unit) * (weight.row_scales().to(x.device) / unit)
        else:
            y = linear(operands, weight.scaled_codes(x.device).to(x.dtype))
        y = (y if factors is None else y * factors).to(x.dtype)
        return y + linear(linear(x, self.low_rank.down.to(x)), self.low_rank.up.to(x)) if self.low_rank else y

    def rows(self, start: int, stop: int) -> Self:
        low_rank = self.low_rank._replace(up=self.low_rank.up[start:stop]) if self.low_rank else None
        return replace(self, weight=self.weight.rows(start, stop), low_rank=low_rank)

    def dequantize(self) -> Tensor:
        """The weight of the equivalent plain layer, in fp32."""
        values = self.weight.dequantize()
        return values + self.low_rank.up.float() @ self.low_rank.down.float() if self.low_rank else values


def fake_quantize(x: Tensor, format: str, scale: float) -> Tensor:
    """Quantise fp32 activations with the constant `scale`, and widen them again."""
    step = x.new_tensor(scale)  # On a GPU, PyTorch would multiply by a number's reciprocal instead of dividing.
    if format != "nvfp4":
        return (numbers.to_e4m3 if format == "fp8" else numbers.to_int8)(x / step).float() * step
    blocks = x.unflatten(-1, (-1, BLOCK))
    steps = numbers.to_e4m3(blocks.abs().amax(-1, keepdim=True) / (numbers.E2M1_MAX * step)).float() * step
    return (numbers.from_e2m1(numbers.to_e2m1(blocks / steps.where(steps > 0, 1))) * steps).flatten(-2)
