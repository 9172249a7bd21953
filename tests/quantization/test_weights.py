"""Codes and scales, against NVIDIA's ModelOpt and ml_dtypes."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trt_attn.quantization import FORMATS, QuantizedWeight, numbers


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def weight_with_outliers(seed, rows=24, columns=64):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(rows, columns, generator=generator) * torch.randn(rows, 1, generator=generator).exp() / 50
    weight[3, 5] *= 300
    return weight.bfloat16().float()


def test_e2m1_rounds_as_ml_dtypes_does_at_and_beside_every_tie():
    grid = torch.arange(-64, 65) / 8
    values = torch.cat([grid, grid.nextafter(grid + 1), grid.nextafter(grid - 1), torch.tensor([1e30])])
    expected = values.clamp(-6, 6).numpy().astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    assert numbers.from_e2m1(numbers.to_e2m1(values)).tolist() == expected.tolist()


@given(st.integers(0, 2**32))
@pytest.mark.filterwarnings("ignore")  # those of its import
def test_codes_and_scales_are_modelopts(seed):
    from modelopt.torch.quantization.qtensor import FP8QTensor, INT8QTensor, NVFP4QTensor

    weight = weight_with_outliers(seed)
    for format, kind in (("fp8", FP8QTensor), ("int8", INT8QTensor)):
        ours, (theirs, scales) = QuantizedWeight.quantize(weight, format), kind.quantize(weight, axis=0)
        assert ours.scales.equal(scales.flatten()) and bits(ours.codes).equal(bits(theirs._quantized_data))
    ours, (theirs, scales, overall) = QuantizedWeight.quantize(weight, "nvfp4"), NVFP4QTensor.quantize(weight, 16)
    assert ours.global_scale == overall.item() and bits(ours.scales).equal(bits(scales))
    assert ours.codes.equal(theirs._quantized_data)
    widened = theirs.dequantize(torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16})
    assert ours.dequantize().equal(widened)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zeros_with_positive_scales(format):
    weight = weight_with_outliers(0)
    weight[7] = 0
    for each in (weight, torch.zeros_like(weight)):
        quantized = QuantizedWeight.quantize(each, format)
        assert (quantized.scales.float() > 0).all() and quantized.dequantize().isfinite().all()
        assert not quantized.dequantize()[7].any()


@pytest.mark.parametrize("format", FORMATS)
def test_rows_and_cat_change_no_bit(format):
    whole = QuantizedWeight.quantize(weight_with_outliers(1), format)
    swapped = QuantizedWeight.cat([whole.rows(10, 24), whole.rows(0, 10)])
    assert swapped.dequantize().equal(whole.dequantize().roll(-10, 0))
    with pytest.raises(ValueError, match="parts differ"):
        QuantizedWeight.cat([whole, replace(whole, input_scale=0.5)])


def test_cat_keeps_each_tensors_own_scale():
    codes = QuantizedWeight.quantize(weight_with_outliers(2), "fp8").codes
    parts = [QuantizedWeight("fp8", codes, torch.tensor(scale)) for scale in (0.3, 0.7)]
    assert QuantizedWeight.cat(parts).dequantize().equal(torch.cat([each.dequantize() for each in parts]))


def test_dequantize_undoes_rotation_and_smoothing():
    weight, smoothing = weight_with_outliers(3), torch.linspace(0.5, 2, 64)
    stored = QuantizedWeight.quantize(numbers.rotate(weight / smoothing, 16), "int8")
    restored = replace(stored, rotation=16, pre_quant_scale=smoothing).dequantize()
    assert (restored - weight).norm() < 0.02 * weight.norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "fp8"}, "codes are torch.uint8"),
        ({"scales": torch.ones(24)}, r"scales is torch.float32 \[24\]"),
        ({"global_scale": None}, "global_scale is None"),
        ({"input_scale": float("nan")}, "input_scale is nan"),
        ({"rotation": 32}, "rotation is 32"),
        ({"pre_quant_scale": torch.ones(3)}, "pre_quant_scale is"),
    ],
)
def test_a_malformed_weight_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(QuantizedWeight.quantize(weight_with_outliers(4), "nvfp4"), **changes)
