"""`compare` on quantised bundles: whether the runtime is right, and apart from that, what quantising cost."""

import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest
import torch
from diffusers import FirstBlockCacheConfig
from rich.console import Console

import trt_attn
from tests.exporter.models import seeded
from tests.quantization.bundles import CASES, calls_for
from trt_attn import TrtAttnError
from trt_attn.exporter.pytorch_model import cast_floats
from trt_attn.ops.accuracy import relative_error

pytestmark = pytest.mark.slow


FP4_LAYER, INT8_LAYER = "transformer_blocks.2.img_mlp.net.2", "transformer_blocks.3.txt_mlp.net.2"


def compare(folder, **options):
    return trt_attn.compare(folder, backend="ort-cpu", size=32, **options)


@pytest.mark.parametrize("case", CASES)
def test_each_format_passes_with_every_gemm_checked_and_costed(quantized, case, tmp_path):
    bundle = quantized(case)
    report = compare(bundle.path, json=tmp_path / "report.json", html=tmp_path / "report.html")
    assert report.passed and report.complete
    gemms = {each.path for each in bundle.manifest.linears()}
    checks = [each for each in report.layers if each.kind == "linear"]
    assert {each.path for each in checks} == gemms == {each.path for each in report.cost.layers}
    assert max(each.limit for each in checks) < (0.002 if case == "int8" else 0.015)  # 16-bit rounding, and no more
    assert all(each.error > 0 and each.saved_bytes > 0 for each in report.cost.layers)
    rule = json.loads((tmp_path / "report.json").read_text())["cost"]["suggestions"][0]["rule"]
    with (console := Console(width=400)).capture() as shown:
        console.print(report)
    assert rule in shown.get() and rule in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("tensor", "change"),
    [
        ("codes", lambda x: np.concatenate([x[:256] << 4 | x[:256] >> 4, x[256:]])),  # one row's nibbles
        ("scales", lambda x: np.roll(x, 1)),
        ("global_scale", lambda x: (x.view("f") * np.float32(1.05)).view("B")),
        ("pre_quant_scale", lambda x: np.roll(x, 4)),
        ("down", lambda x: x * 0),
    ],
)
def test_a_wrong_code_or_scale_fails_and_names_its_layer(quantized, tmp_path, tensor, change):
    folder = shutil.copytree(quantized("nvfp4").path, tmp_path / "bundle")
    layer = INT8_LAYER if tensor == "pre_quant_scale" else FP4_LAYER
    place = ir.load(folder / "model.onnx").graph.initializers[f"{layer}.{tensor}"].const_value
    data = np.memmap(folder / "model.onnx.data", offset=place.offset, shape=place.length)
    data[:] = change(np.array(data))
    data.flush()
    report = compare(folder, layers=layer)
    failure = next(each for each in report.layers if not each.passed)
    assert (failure.kind, failure.output) == ("weights", f"{layer}.weight") and layer in report.remedy


def test_a_merge_that_is_wrong_by_less_than_the_rounding_fails(quantized):
    """A LoRA that is 1% too strong moves these weights by 0.6%, and FP8 rounds them by 2.6%."""
    bundle, block = quantized("fp8"), "single_transformer_blocks.0"
    report = compare(bundle.path, lora=[(bundle.source / "lora.bin", 1.01)], layers=block)
    failure = next(each for each in report.layers if not each.passed)
    assert (failure.path, failure.kind) == (block, "weights") and "--lora" in report.remedy


def test_activations_that_are_scaled_wrongly_fail_and_name_their_layer(quantized, tmp_path):
    """The scale is 20% off on both sides of the rounding, so only the codes differ. The block's check misses that."""
    folder = shutil.copytree(quantized("nvfp4").path, tmp_path / "bundle")
    model = ir.load(folder / "model.onnx")
    (scale,) = (each.input_scale for each in quantized("nvfp4").manifest.linears() if each.path == FP4_LAYER)
    for node in (node for node in model.graph if node.name.startswith(FP4_LAYER) and node.op_type == "Constant"):
        if node.attributes["value"].value.numpy() == np.float32(scale):
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(np.array(1.2 * scale, "f")))
    ir.save(model, folder / "model.onnx")
    report = compare(folder, layers="transformer_blocks.2")
    assert [(each.path, each.kind) for each in report.layers if not each.passed] == [(FP4_LAYER, "linear")]
    assert "its activations" in report.remedy and report.cost is None


def test_the_cost_is_the_real_one_and_its_suggestion_finds_a_planted_outlier(tmp_path):
    model, layer = seeded("wan", num_layers=1, num_attention_heads=1), "blocks.0.ffn.net.2"
    model.blocks[0].ffn.net[0].proj.bias[7], model.get_submodule(layer).weight[:, 7] = 300, 0
    model.save_pretrained(tmp_path / "model")
    folder = trt_attn.export(tmp_path / "model", tmp_path / "bundle", quantize="blocks=int8", portable=True)
    with trt_attn.capture(model.float(), tmp_path / "call"):
        expected = model(**cast_floats(call := next(calls_for(model)), torch.float32)).sample
    cost = trt_attn.compare(folder, backend="ort-cpu", inputs=tmp_path / "call").cost
    actual = trt_attn.load(folder, backend="ort-cpu")(**call).sample
    assert cost.output == pytest.approx(relative_error(actual, expected), rel=0.1)
    assert cost.suggestions[0].rule == f"{layer}=none" and cost.suggestions[0].share > 0.9


def test_images_are_judged_against_the_unquantised_model(trained_pipeline, tmp_path):
    folder = trt_attn.export(trained_pipeline, tmp_path, quantize="nvfp4")
    options = {"prompt": "a red circle", "steps": 2, "min_psnr": 60, "layers": "x_embedder"}
    report = trt_attn.compare(folder, backend="ort-cpu", size=64, **options)
    (image,) = report.images
    assert 20 < image.psnr < image.noise_floor.psnr - 3 and "what quantising cost" in report.remedy


def test_step_caching_splits_nvfp4_and_onnx_runtime_says_that_it_only_simulates(quantized, caplog, tmp_path):
    bundle, (family, changes, _) = quantized("nvfp4"), CASES["nvfp4"]
    model, call = trt_attn.load(bundle.path, backend="ort-cpu"), next(calls_for(seeded(family, **changes)))
    assert "ort-cpu rounds as fp8 and int8 and nvfp4" in caplog.text
    whole = model(**call).sample
    model.enable_cache(FirstBlockCacheConfig(threshold=0.1))
    with model.cache_context("cond"):
        assert model(**call).sample.equal(whole)
    with pytest.raises(TrtAttnError, match="ONNX Runtime backend cannot load nvfp4"):
        trt_attn.deploy(bundle.path, tmp_path / "repository", backend="onnxruntime")
