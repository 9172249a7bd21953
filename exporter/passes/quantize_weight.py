"""Quantises the weight of one GEMM as it streams past, a few rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.quantization import QuantizedWeight, numbers
from trt_attn.quantization.linear import LowRank, QuantizedLinear

RANK = 32  # of nvfp4's branch; an eighth of the weight's shorter side, in whole 16s, if that is less
SMOOTHED = ("int8",)  # The others scale each value or each block, and their images gained nothing from it.
_MIGRATION = 0.5  # the share of the activations' range that smoothing moves into the weight
_CHANNEL_RANGE = 2.0**-10  # A channel that was quieter than this in calibration must not be amplified further.
_OVERSAMPLING, _ITERATIONS = 16, 2
_CANCELLATION = 2.0**-16  # of a row's amax: fp32's error in a weight that its LoRA nearly cancels
_DOWN_SCALE = 2.0**-4  # Its product sums all of a token's channels, which must not overflow fp16.


@dataclass(frozen=True)
class Rows:
    """The weights of some layers, one below another, as the 16-bit bundle would have them: with their LoRAs merged."""

    checkpoint: Checkpoint
    layers: Sequence[str]
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int]:
        shapes = [self.checkpoint.tensors[f"{layer}.weight"].shape for layer in self.layers]
        return sum(shape[0] for shape in shapes), shapes[0][1]

    def __iter__(self) -> Iterator[Tensor]:
        """In fp32. Each iteration reads them anew."""
        for layer in self.layers:
            yield from (chunk.float() for chunk in self.checkpoint.chunks(f"{layer}.weight", self.dtype))


def quantize_weight(rows: Rows, format: str, input_amax: Tensor | None = None) -> QuantizedLinear:
    """`input_amax` has the calibrated range of each input channel, for smoothing and a constant scale."""
    smoothing = _smoothing(rows, input_amax) if input_amax is not None and format in SMOOTHED else None
    rank = min(RANK, min(rows.shape) // 128 * 16) if format == "nvfp4" else 0
    linear = quantize_rest(rows, format, smoothing, _low_rank(rows, rank) if rank else None)
    return replace(linear, weight=calibrated(linear.weight, input_amax))


def quantize_rest(rows: Rows, format: str, smoothing: Tensor | None, low_rank: LowRank | None) -> QuantizedLinear:
    """Quantise what the branch leaves of the weight. The result is the same on every machine."""

    def rest() -> Iterator[Tensor]:
        return (each for _, each in _with_rest(rows, smoothing, low_rank))

    amax = torch.stack([chunk.abs().max() for chunk in rest()]).max() if format == "nvfp4" else None
    weight = QuantizedWeight.cat([QuantizedWeight.quantize(chunk, format, amax) for chunk in rest()])
    return QuantizedLinear(replace(weight, pre_quant_scale=smoothing), rows.dtype, low_rank)


def follows_from(rows: Rows, linear: QuantizedLinear) -> bool:
    """Whether `quantize_rest` could give those codes and scales, if each weight were off by its last bit at most.

    Every rounding is monotonic, so each must lie between what the two ends of that range give.
    """
    weight, smoothing, done = linear.weight, linear.weight.pre_quant_scale, 0
    largest = torch.zeros(2)
    for plain, rest in _with_rest(rows, smoothing, linear.low_rank):
        own = weight.rows(done, done := done + len(plain))
        slack = plain.abs() * torch.finfo(rows.dtype).eps + plain.abs().amax(1, keepdim=True) * _CANCELLATION
        slack = slack if smoothing is None else slack / smoothing
        sizes = (rest.abs() - slack).clamp(min=0), rest.abs() + slack
        largest = torch.maximum(largest, torch.stack([each.max() for each in sizes]))
        scales = (numbers.weight_scales(each, own.format, own.global_scale).float() for each in sizes)
        values = (own.with_values(rest + each).scaled_codes() for each in (-slack, slack))
        if not (_between(own.scales.float(), *scales) and _between(own.scaled_codes(), *values)):
            return False
    overall = weight.global_scale
    return overall is None or _between(torch.tensor(overall), *numbers.scale_for(largest, weight.format))


def _between(x: Tensor, low: Tensor, high: Tensor) -> bool:
    return bool(((low <= x) & (x <= high)).all())


def _with_rest(rows: Rows, smoothing: Tensor | None, low_rank: LowRank | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Each run of rows, and what of it is left to quantise."""
    done = 0
    for chunk in rows:
        rest = chunk
        if low_rank:  # In fp32 the order of the sum would show.
            up, down = low_rank.up[done : done + len(chunk)].double(), low_rank.down.double()
            rest = torch.addmm(chunk.double(), up, down, alpha=-1).float()
        done += len(chunk)
        yield chunk, rest if smoothing is None else rest / smoothing


def stored_weight(checkpoint: Checkpoint, layer: str, format: str) -> QuantizedWeight | None:
    """The checkpoint's own codes, if they are in that format. Raises InputError if they are damaged."""
    name = f"{layer}.weight"
    if checkpoint.stored_format(name) != format or (weight := checkpoint.stored_quantized(name)) is None:
        return None
    scales, smoothing = weight.scales.float(), weight.pre_quant_scale
    has_nan = format == "fp8" and (weight.codes.view(torch.uint8) & 0x7F).max() == 0x7F
    if has_nan or not all(x is None or x.isfinite().all() for x in (scales, smoothing)) or (scales < 0).any():
        raise InputError(f"{name} in {checkpoint.path} holds NaN, Inf or a negative scale. Download it again.")
    return weight


def calibrated(weight: QuantizedWeight, input_amax: Tensor | None) -> QuantizedWeight:
    """With the constant scale for that input. The range of its channels says nothing of a rotated one."""
    if input_amax is None or weight.rotation:
        return weight
    amax = input_amax if weight.pre_quant_scale is None else input_amax * weight.pre_quant_scale.abs()
    if not amax.any():  # A constant scale would clip everything.
        return weight
    return replace(weight, input_scale=numbers.scale_for(amax.max(), weight.format).item())


def _smoothing(rows: Rows, input_amax: Tensor) -> Tensor:
    """SmoothQuant's factor for each input channel, scaled so that the input's amax stays as it was."""
    weight_amax = torch.zeros_like(input_amax)
    for chunk in rows:
        weight_amax = torch.maximum(weight_amax, chunk.abs().amax(0))
    inputs, weights = (
        x.clamp(min=max(x.max().item() * _CHANNEL_RANGE, numbers.SMALLEST_AMAX)) for x in (input_amax, weight_amax)
    )
    factors = weights ** (1 - _MIGRATION) / inputs**_MIGRATION
    return factors * (inputs.max() / (factors * inputs).max())


def _low_rank(rows: Rows, rank: int) -> LowRank:
    """The weight's leading singular directions, as in SVDQuant, by seeded subspace iteration."""
    basis = torch.randn(rows.shape[1], rank + _OVERSAMPLING, generator=torch.Generator().manual_seed(0))
    for _ in range(_ITERATIONS):
        total = torch.zeros_like(basis)
        for chunk in rows:
            total.addmm_(chunk.T, chunk @ basis)
        basis = torch.linalg.qr(total).Q
    projected = torch.cat([chunk @ basis for chunk in rows])
    directions = torch.linalg.svd(projected, full_matrices=False).Vh[:rank]
    up, down = projected @ directions.T / _DOWN_SCALE, directions @ basis.T * _DOWN_SCALE
    return LowRank(up.to(rows.dtype).contiguous(), down.to(rows.dtype).contiguous())
