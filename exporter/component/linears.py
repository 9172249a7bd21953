"""Decides the linear layers' formats once for the whole model, so that all its graphs agree."""

from statistics import mode

from torch import nn

from trt_attn.errors import InputError
from trt_attn.exporter.calibration import Calibration
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.layer_formats import layer_formats
from trt_attn.exporter.options import LinearOptions, Rules, checked_options
from trt_attn.families import Family
from trt_attn.formats.manifest import UNQUANTIZED
from trt_attn.ops import dtypes


def linear_options(
    model: nn.Module,
    weights: Checkpoint,
    family: Family | None,
    quantize: Rules,
    calibration: Calibration | None,
    max_lora_rank: int | None,
    portable: bool,
) -> LinearOptions:
    """Raises InputError for a bad rule, or for captures that do not fit the model."""
    formats: dict[str, str] = {}
    if quantize:  # A model may keep some layers in fp32.
        dtype = dtypes.name_of(mode(x.dtype for x in model.parameters() if x.ndim > 1))
        formats = layer_formats(quantize, weights, model, checked_options(dtype, None, False, portable), family)
    if not calibration:
        return LinearOptions(formats, max_lora_rank=max_lora_rank)
    if not formats:
        raise InputError("--calibration is for quantised layers. Add --quantize fp8, or leave it out.")
    assert family is not None
    quantized = [path for path, format in formats.items() if format != UNQUANTIZED]
    amax = calibration.measure(weights, family, None, None, quantized)
    return LinearOptions(formats, amax, len(calibration), max_lora_rank)
