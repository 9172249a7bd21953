"""A quantised checkpoint reads as the library that wrote it would widen it, and keeps its bits."""

import sys

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.exporter import quantized_files as files
from tests.exporter.quantized_files import as_tensor, bfl_layer, comfy_layer, write_single_file
from tests.exporter.test_sources import QKV, converted_by_diffusers
from trt_attn import TrtAttnError
from trt_attn.exporter import checkpoint as reader
from trt_attn.exporter.checkpoint import Checkpoint, gguf_file, quantized
from trt_attn.exporter.passes.quantize_weight import stored_weight
from trt_attn.exporter.pytorch_model import checked_model
from trt_attn.families import family_for
from trt_attn.formats.tensor_files import read_header
from trt_attn.ops.accuracy import relative_error

pytestmark = pytest.mark.slow


TO_K = "transformer_blocks.1.attn.to_k.weight"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_CHUNK", 50_000)  # Runs of rows then start inside tiles and blocks.
    return tmp_path / "model.safetensors"


def assert_widens_to(path, expected, dtype="bf16", **options):
    """Two orders of the same fp32 products differ in the last bit."""
    checkpoint = Checkpoint.open(path, **options)
    names = checked_model(checkpoint, family_for(checkpoint.config), torch.bfloat16).state_dict()
    assert checkpoint.dtype(names) == dtype
    for name in names:
        torch.testing.assert_close(checkpoint.tensor(name, torch.float32), expected[name].float(), rtol=3e-7, atol=1e-7)
    return checkpoint


@pytest.mark.parametrize(
    ("family", "layer_of", "format", "options"),
    [
        ("flux2", comfy_layer, "nvfp4", {"in_header": True}),
        ("wan", comfy_layer, "nvfp4", {"prefix": "model.diffusion_model."}),
        ("flux1", comfy_layer, "nvfp4", {"prefix": "model.diffusion_model.", "in_header": True}),
        ("flux1", comfy_layer, "int8", {}),
        ("chroma", comfy_layer, "int8", {"in_header": True}),
        ("qwen", comfy_layer, "fp8", {}),
        ("flux2", bfl_layer, "fp8", {}),
        ("flux2", bfl_layer, "nvfp4", {}),
    ],
)
def test_a_single_file(path, monkeypatch, family, layer_of, format, options):
    expected = converted_by_diffusers(family, write_single_file(path, family, layer_of, format, **options), monkeypatch)
    checkpoint = assert_widens_to(path, expected)
    coded = [name for name in checkpoint.tensors if checkpoint.stored_format(name)]
    assert len(coded) >= 20
    for name in coded:
        stored = checkpoint.stored_quantized(name)
        assert stored.format == checkpoint.stored_format(name) == format
        torch.testing.assert_close(stored.dequantize(), expected[name], rtol=3e-7, atol=1e-7)
    assert stored.input_scale == (
        None if (layer_of, format) == (bfl_layer, "fp8") or format == "int8" else pytest.approx(0.02)
    )


@pytest.mark.parametrize(
    ("family", "prefix", "tells"), [("flux2", "", True), ("qwen", "model.diffusion_model.", True), ("qwen", "", False)]
)
def test_comfyuis_nvfp4_that_lost_its_metadata(path, monkeypatch, family, prefix, tells):
    meant = write_single_file(path, family, comfy_layer, "nvfp4", in_header=True, prefix=prefix)
    save_file({name: x.clone() for name, x in load_file(path).items()}, path)
    expected = converted_by_diffusers(family, meant, monkeypatch)
    if tells:
        assert_widens_to(path, expected)
    else:  # With diffusers' names, it could be ModelOpt's with swizzled scales.
        with pytest.raises(TrtAttnError, match="no metadata.*--config.*nvfp4_layout"):
            Checkpoint.open(path)
        assert_widens_to(path, expected, given_config={"nvfp4_layout": "comfyui"})
    with pytest.raises(TrtAttnError, match="sets nvfp4_layout to modelopt, but the scales .* are in tiles"):
        Checkpoint.open(path, given_config={"nvfp4_layout": "modelopt"})


@settings(max_examples=25)
@given(
    st.sampled_from([comfy_layer, bfl_layer]),
    st.sampled_from([64, 128, 256]),
    st.sampled_from([32, 64, 512]),
    st.floats(0, 1.5),
    st.floats(0, 1.5),
)
def test_nvfp4_without_metadata_is_right_or_refused(tmp_path_factory, layer_of, rows, columns, by_row, by_column):
    def randn(*shape):
        return torch.randn(shape, generator=generator)

    generator = torch.Generator().manual_seed(0)
    weight = randn(rows, columns) * (by_row * randn(rows, 1) + by_column * randn(columns)).exp()
    own, _, meant = layer_of(weight, "nvfp4")
    save_file({f"a.{word}": x for word, x in own.items()}, path := tmp_path_factory.mktemp("bare") / "a.safetensors")
    try:
        (layer,) = quantized.with_scales(read_header(path)[0], {path: {}}).values()
    except TrtAttnError as error:
        assert "nvfp4_layout" in str(error) and columns < 512
    else:
        torch.testing.assert_close(layer.read(), meant.float())


def test_nvfp4_whose_values_tell_nothing_needs_a_config(path):
    own, _, _ = bfl_layer(torch.ones(128, 64), "nvfp4")
    save_file({f"a.{word}": x for word, x in own.items()}, path)
    stored = read_header(path)[0]
    for layout, message in ((None, "do not settle their layout"), ("comfy", "use one of: comfyui, modelopt")):
        with pytest.raises(TrtAttnError, match=message):
            quantized.with_scales(stored, {path: {}}, layout)
    for layout in ("comfyui", "modelopt"):
        assert quantized.with_scales(stored, {path: {}}, layout)["a.weight"].tiled == (layout == "comfyui")


@settings(max_examples=25)
@given(st.integers(1, 20), st.integers(1, 9), st.data())
def test_any_rows_of_tiled_nvfp4_of_any_shape(tmp_path_factory, height, width, data):
    weight = torch.randn(16 * height, 16 * width, generator=torch.Generator().manual_seed(0))
    own, comfy, meant = comfy_layer(weight * torch.rand_like(weight[:, :1]), "nvfp4")
    own |= {"comfy_quant": as_tensor(comfy), "pre_quant_scale": (smoothing := torch.linspace(0.5, 2, 16 * width))}
    save_file({f"a.{word}": x for word, x in own.items()}, path := tmp_path_factory.mktemp("rows") / "a.safetensors")
    (layer,) = quantized.with_scales(read_header(path)[0], {path: {}}).values()
    start = data.draw(st.integers(0, len(weight) - 1))
    stop = data.draw(st.integers(start + 1, len(weight)))
    assert torch.equal(layer.rows(start, stop).read(), meant[start:stop] * smoothing)


@pytest.mark.parametrize(
    ("recipe", "format", "error"), [("FP8_DEFAULT_CFG", "fp8", 0.03), ("NVFP4_DEFAULT_CFG", "nvfp4", 0.12)]
)
def test_modelopts_folder(tmp_path, recipe, format, error):
    original, stored = files.write_modelopt(tmp_path, recipe)
    checkpoint = Checkpoint.open(tmp_path)
    checked_model(checkpoint, family_for(checkpoint.config), torch.bfloat16)
    assert "quantization_config" not in checkpoint.config
    layers = [key.removesuffix(".weight_scale") for key in stored if key.endswith(".weight_scale")]
    assert len(layers) > 20
    layers.remove(zero := "time_text_embed.guidance_embedder.linear_2")
    assert any(x.float().isnan().all() for key, x in stored.items() if key.startswith(zero))
    assert not checkpoint.tensor(f"{zero}.weight", torch.float32).any()
    assert not (kept := stored_weight(checkpoint, zero, format)).dequantize().any() and kept.scales.float().all()
    for layer in layers:
        weight = checkpoint.stored_quantized(f"{layer}.weight")
        assert weight.format == format
        assert torch.equal(weight.codes.view(torch.uint8), stored[f"{layer}.weight"].view(torch.uint8))
        assert torch.equal(weight.scales.float(), stored[f"{layer}.weight_scale"].float())
        assert weight.input_scale == stored[f"{layer}.input_scale"].item()
        assert relative_error(checkpoint.tensor(f"{layer}.weight", torch.float32), original[f"{layer}.weight"]) < error


def test_modelopts_swizzled_scales_are_not_taken_for_plain_ones(tmp_path):
    files.write_modelopt(tmp_path, "NVFP4_DEFAULT_CFG", enable_swizzle_layout=True)
    with pytest.raises(TrtAttnError, match="does not record if it swizzled"):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize(
    ("family", "kind", "dtype"),
    [("flux1", "Q4_0", "bf16"), ("wan", "Q8_0", "bf16"), ("qwen", "BF16", "bf16"), ("flux2", "F16", "fp16")],
)
def test_gguf(path, monkeypatch, family, kind, dtype):
    meant = files.write_gguf(path := path.with_suffix(".gguf"), family, kind)
    assert_widens_to(path, converted_by_diffusers(family, meant, monkeypatch), dtype)


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_gguf_k_quants_widen_as_in_diffusers(path, kind):
    """The gguf package cannot write these, but any bytes are a block whose fp16 scales are finite."""
    from diffusers.quantizers.gguf.utils import dequantize_functions

    kind = gguf.GGMLQuantizationType[kind]
    per_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(64, size=(12, block_bytes), dtype=np.uint8)
    writer = gguf.GGUFWriter(path, "flux")
    writer.add_tensor("a", blocks.reshape(6, -1), raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    expected = dequantize_functions[kind](torch.from_numpy(blocks), per_block, block_bytes).view(6, -1)
    assert relative_error(gguf_file.read_tensors(path)["a"].rows(1, 5).read(), expected[1:5]) < 1e-3  # It uses fp16.


def test_a_gguf_file_that_is_cut_short_or_lacks_its_package(path, monkeypatch):
    files.write_gguf(path, "flux1", "Q8_0")
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(TrtAttnError, match="is a truncated or damaged GGUF file"):
        Checkpoint.open(path)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(TrtAttnError, match="pip install gguf"):
        Checkpoint.open(path)


def test_settings_may_be_nested_or_leave_out_the_group_size(path):
    write_single_file(
        path, "flux1", comfy_layer, "int8", change={f"{QKV}.comfy_quant": as_tensor({"params": {"convrot": True}})}
    )
    assert Checkpoint.open(path).stored_quantized(TO_K).rotation == 256


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("fp8", {"comfy_quant": as_tensor({"format": "mxfp8"})}, "is in ComfyUI's format 'mxfp8'"),
        ("int8", {"comfy_quant": as_tensor({"format": "convrot_w4a4"})}, "is in ComfyUI's format 'convrot_w4a4'"),
        ("int8", {"comfy_quant": as_tensor({"convrot": 1, "convrot_groupsize": 128})}, "rotation is 128, expected a"),
        (
            "int8",
            {"comfy_quant": as_tensor({"convrot": 1, "convrot_groupsize": "a"})},
            "convrot_groupsize of .* is 'a'",
        ),
        ("int8", {"comfy_quant": torch.ones(3, dtype=torch.uint8)}, "comfy_quant in .* is not valid JSON"),
        ("int8", {"weight_scale": None}, "is I8, but has no weight_scale"),
        ("nvfp4", {"comfy_quant": None}, "list of such layers lacks it"),
        ("nvfp4", {"weight_scale_2": None}, "lacks NVFP4's weight_scale or weight_scale_2"),
        ("nvfp4", {"weight_scale_2": torch.tensor(-1.0)}, "global_scale is -1.0"),
        ("nvfp4", {"weight_scale_2": torch.ones(3)}, r"weight_scale_2 in .* has shape \[3\], expected one number"),
        ("nvfp4", {"weight_scale": torch.ones(768, 8, dtype=torch.uint8)}, r"but NVFP4 has F8_E4M3 \[768, 16\]"),
        ("nvfp4", {"weight_scale": torch.full((768, 16), 255, dtype=torch.uint8)}, "holds NaN or Inf"),
        ("fp8", {"weight.quant_state.bitsandbytes__nf4": torch.ones(1)}, "belongs to bitsandbytes' 4-bit weights"),
        ("fp8", {"qweight": torch.ones(1)}, "belongs to Nunchaku's"),
        ("nvfp4", {"svdquant_lora_a": torch.ones(1)}, "belongs to ModelOpt's SVDQuant"),
    ],
)
def test_an_unknown_or_damaged_layout_is_refused_by_name(path, format, change, message):
    def one_layer(weight, format):
        own, comfy, meant = comfy_layer(weight, format) if len(weight) == 768 else ({}, None, weight)
        return own, comfy, meant

    write_single_file(path, "flux1", one_layer, format, change={f"{QKV}.{word}": x for word, x in change.items()})
    with pytest.raises(TrtAttnError, match=message):
        Checkpoint.open(path).tensor(TO_K, torch.bfloat16)
