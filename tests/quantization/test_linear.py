"""One quantised GEMM: PyTorch's against `torch._scaled_mm` and ModelOpt, and the graph's against that."""

from dataclasses import replace

import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx_ir.tensor_adapters import from_torch_dtype

from tests.quantization.test_weights import weight_with_outliers
from trt_attn.exporter.pytorch_model import arithmetic
from trt_attn.ops.accuracy import relative_error, row_errors
from trt_attn.ops.nodes import new_model
from trt_attn.plugins.ort import session
from trt_attn.quantization import FORMATS, QuantizedWeight, numbers
from trt_attn.quantization.linear import LowRank, QuantizedLinear, fake_quantize
from trt_attn.quantization.nodes import CODES, TypedWriter, tensors_of, write_product

E4M3, BF16, FP16 = torch.float8_e4m3fn, torch.bfloat16, torch.float16


def tokens(seed, dtype=BF16):
    """With a token of zeros, a block of zeros, a loud channel and one large outlier."""
    x = torch.randn(2, 6, 64, generator=torch.Generator().manual_seed(seed))
    x[0, 1], x[1, 0, 16:32], x[1, 2, 9] = 0, 0, 3000
    x[..., 40] *= 30
    return x.to(dtype)


def model_of(linear, x):
    tensors = tensors_of(linear) | {"rotation": numbers.hadamard(linear.weight.rotation or 4).to(x.dtype)}
    stored = {}
    for name, tensor in tensors.items():
        data = tensor.reshape(-1).view(torch.uint8).numpy()
        if name == "codes" and linear.weight.format == "nvfp4":
            value = ir.PackedTensor(data, CODES["nvfp4"], shape=list(linear.weight.shape), name=name)
        else:
            value = ir.tensor(data.view(from_torch_dtype(tensor.dtype).numpy()).reshape(tensor.shape), name=name)
        stored[name] = ir.val(name, const_value=value)
    source, g = ir.val("x", from_torch_dtype(x.dtype), ["batch", "tokens", x.shape[-1]]), TypedWriter("layer")
    y, _ = write_product(g, source, linear, stored)
    y.name, y.shape = "y", ir.Shape(["batch", "tokens", linear.weight.shape[0]])
    used = [each for each in stored.values() if each.uses()]
    return new_model(ir.Graph([source], [y], nodes=g.nodes, initializers=used, name="layer"))


def on_ort(linear, x):
    return session.run(session.create_session(model_of(linear, x), threads=1), {"x": x})["y"]


@given(st.integers(0, 2**32), st.booleans())
def test_fp8_is_scaled_mm(seed, by_tensor):
    weight, x = weight_with_outliers(seed, 32), tokens(seed).float().flatten(0, 1)
    if by_tensor:
        rows, scales = weight.abs().max() / 448, x.abs().max() / 448
        quantized = QuantizedWeight("fp8", (weight / rows).to(E4M3), rows, input_scale=scales.item())
    else:
        quantized, scales = QuantizedWeight.quantize(weight, "fp8"), x.abs().amax(1, True).clamp(min=1e-12) / 448
        rows = quantized.scales[None]
    expected = torch._scaled_mm((x / scales).to(E4M3), quantized.codes.T, scales, rows, out_dtype=torch.float32)
    assert row_errors(QuantizedLinear(quantized, BF16)(x), expected).max() < 1e-5


@given(st.integers(0, 2**32))
def test_int8_is_an_integer_product(seed):
    weight, x = QuantizedWeight.quantize(weight_with_outliers(seed), "int8"), tokens(seed).float().flatten(0, 1)
    codes = (x / 0.75).round().clamp(-128, 127).long()  # The outlier is past the range.
    expected = (codes @ weight.codes.long().T) * 0.75 * weight.scales.double()
    assert row_errors(QuantizedLinear(replace(weight, input_scale=0.75), BF16)(x), expected).max() < 1e-6


@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, 2**32))
def test_nvfp4_activations_are_modelopts(seed):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    x = tokens(seed).float().flatten(0, 1)
    codes, scales, overall = NVFP4QTensor.quantize(x, 16)
    expected = codes.dequantize(torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16})
    assert fake_quantize(x, "nvfp4", overall.item()).equal(expected)


def forms(format, dtype):
    weight = QuantizedWeight.quantize(weight_with_outliers(0, 32), format)
    constant = replace(weight, input_scale=numbers.scale_for(torch.tensor(90.0), format).item())  # It clips.
    factors = (torch.randn(shape, generator=torch.Generator().manual_seed(1)) / 64 for shape in ((32, 16), (16, 64)))
    yield QuantizedLinear(weight, dtype)
    yield QuantizedLinear(replace(weight, rotation=16), dtype)
    yield QuantizedLinear(constant, dtype)
    smoothed = replace(constant, pre_quant_scale=torch.linspace(0.1, 2, 64))
    yield QuantizedLinear(smoothed, dtype, LowRank(*(x.to(dtype) for x in factors)))
    if format != "nvfp4":
        yield from (QuantizedLinear(replace(each, scales=each.scales[0]), dtype) for each in (weight, constant))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("format", FORMATS)
def test_onnx_runtime_rounds_as_pytorch_does(format, dtype):
    for linear in forms(format, dtype):
        with arithmetic(dtype, torch.device("cpu")):
            expected = linear(x := tokens(0, dtype))
        actual = on_ort(linear, x)
        assert actual.isfinite().all() and not actual[0, 1].any()
        # The order of an fp32 sum may tip a last bit.
        assert (actual != expected).float().mean() < 0.01 and relative_error(actual, expected) < 1e-3


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("size", [1e-3, 30000])
@pytest.mark.parametrize("format", FORMATS)
def test_fp16_holds_every_step_if_it_holds_the_result(format, size, constant):
    """Every code is the largest, so the GEMM's sum is as large as it can be, at FLUX.2's widest input."""
    x, weight = torch.full((1, 2, 24576), size, dtype=FP16), torch.full((16, 24576), 2.0**-14)
    scale = numbers.scale_for(x.max(), format).item() if constant else None
    linear = QuantizedLinear(replace(QuantizedWeight.quantize(weight, format), input_scale=scale), FP16)
    assert relative_error(on_ort(linear, x), x.double() @ weight.double().T) < 2e-3


@pytest.mark.parametrize("format", FORMATS)
def test_a_loud_token_costs_the_others_nothing(format):
    linear, x = next(forms(format, BF16)), tokens(0)
    louder = x.clone()
    louder[0, 0] *= 1e6
    assert on_ort(linear, louder)[:, 1:].equal(on_ort(linear, x)[:, 1:])
