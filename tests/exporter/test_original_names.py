"""Single files and LoRAs of the families whose calls are learned, against diffusers' converters."""

import json
import re
from functools import cache

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from safetensors.torch import save_file

import trt_attn
from tests import tiny_pipelines
from tests.exporter.models import original_tensors
from tests.exporter.quantized_files import as_tensor, comfy_layer
from tests.exporter.test_lora import linear_layers, lora_for
from trt_attn import TrtAttnError
from trt_attn.comparison.loaders import as_loaded_by_diffusers
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.layer_formats import _defaults
from trt_attn.families import family_for

pytestmark = pytest.mark.slow

_WITHOUT_GATES = dict.fromkeys(["gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod"], False)
# For each case: its model, changes to its configuration, and the parts of names that only diffusers has. A converter
# passes such a name through, so it would not show that a family's table lacks the layer.
CASES = {
    "z_image": ("z_image", {}, r"to_[qkvo]|norm_[qk]|all_"),
    "qwen21": ("qwen21", {}, r"gate_layer|img_mlp.proj"),
    "krea2": ("krea2", {}, r"to_|norm_|norm\d|ff\.|transformer|text_|_in\.|time_|final|table"),
    "sd3.5": ("sd3", {}, r"transformer|time_text|norm_out|proj_out|pos_embed\."),
    "sd3": ("sd3", {"qk_norm": None, "dual_attention_layers": []}, r"transformer"),
    "ltx2": ("ltx2", _WITHOUT_GATES | {"perturbed_attn": False}, r"proj_in|time_embed\.|_cross_attn|norm_[qk]"),
    "ltx2.3": ("ltx2", {}, r"proj_in|time_embed\.|_cross_attn|norm_[qk]|adaln\."),
    "ltx2.5": (
        "ltx2",
        {"ff_bias": False, "use_keyframes_abs_pos_embedding": True, "use_prompt_adaln_single": False}
        | {"use_prompt_embeddings": False, "caption_channels": 3840},
        r"proj_in",
    ),
    "minimax_h3": ("minimax_h3", {}, r"to_|norm_|ff\.|transformer|refiner_blocks|linear_|context|^(audio_)?proj"),
    "hunyuan_video15": (
        "hunyuan_video15",
        {"task_type": "i2v", "use_meanflow": True},
        r"transformer|^\w*embed(der|\.)",
    ),
    "wan_vace": ("wan_vace", {}, r"attn\d|table|condition|proj_(in|out)|\.net\."),
}
CONVERTED = ["z_image", "qwen21", "krea2", "sd3.5", "sd3", "ltx2", "minimax_h3", "wan_vace"]
FAMILIES = ["z_image", "qwen21", "krea2", "sd3.5", "ltx2.3", "minimax_h3", "hunyuan_video15", "wan_vace"]
UNSHOWN = {"hunyuan_video15": {"target_size": 640}, "sd3": {"sample_size": 16}}


@cache
def model_of(case):
    return tiny_pipelines.transformer(CASES[case][0], **CASES[case][1])


def config_of(model):
    return json.loads(json.dumps({key: value for key, value in model.config.items() if key[0] != "_"}))


def opened(case, tensors, path, header=None, **options):
    save_file({key: x.contiguous() for key, x in tensors.items()}, path, header)
    return Checkpoint.open(path, **{"given_config": UNSHOWN.get(CASES[case][0])} | options)


def assert_holds(checkpoint, state, atol=0):
    found = {name: checkpoint.tensor(name, torch.float32) for name in checkpoint.tensors}
    torch.testing.assert_close(found, dict(state), rtol=0, atol=atol)


def converted(model, tensors):
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__]["checkpoint_mapping_fn"]
    return convert(dict(tensors), config=model.config)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("case", CASES)
def test_a_single_file_gives_the_model_and_its_configuration(case, path):
    model = model_of(case)
    tensors = original_tensors(model)
    assert not [key for key in tensors if re.search(CASES[case][2], key)]
    if case in CONVERTED:
        torch.testing.assert_close(converted(model, tensors), model.state_dict(), rtol=0, atol=0)
    whole_pipeline = {f"model.diffusion_model.{key}": x for key, x in tensors.items()} | {"vae.w": torch.ones(1)}
    for saved in (model.state_dict(), whole_pipeline, tensors):
        checkpoint = opened(case, saved, path)
        assert_holds(checkpoint, model.state_dict())
        rebuilt = family_for(checkpoint.config).model()
        assert (type(rebuilt), config_of(rebuilt)) == (type(model), config_of(model))
    as_loaded, notes = as_loaded_by_diffusers(checkpoint, family_for(checkpoint.config))
    assert_holds(as_loaded, model.state_dict())
    assert not notes or case not in CONVERTED


@pytest.mark.parametrize(
    ("case", "extra"),
    [
        ("z_image", ["norm_final.weight"]),
        ("minimax_h3", ["rope.inv_freq"]),
        ("ltx2", ["video_embeddings_connector.learnable_registers", "vocoder.conv_pre.weight", "audio_vae.w"]),
    ],
)
def test_tensors_that_are_no_part_of_the_transformer_are_left_out(case, extra, path):
    tensors = original_tensors(model_of(case)) | {name: torch.ones(2) for name in extra}
    assert_holds(opened(case, tensors, path), model_of(case).state_dict())


def test_hunyuan_video_as_comfyui_names_it(path):
    model, tensors = model_of("hunyuan_video15"), {}
    renames = {
        r"(_in|t_embedder)\.mlp\.0|(c_embedder)\.linear_1": r"\1\2.in_layer",
        r"(_in|t_embedder)\.mlp\.2|(c_embedder)\.linear_2": r"\1\2.out_layer",
        r"_mod\.linear": "_mod.lin",
        r"mlp\.fc1": "mlp.0",
        r"mlp\.fc2": "mlp.2",
        r"_attn_q_norm\.weight": "_attn.norm.query_norm.scale",
        r"_attn_k_norm\.weight": "_attn.norm.key_norm.scale",
        r"_attn_(proj|qkv)": r"_attn.\1",
    }
    original = original_tensors(model)
    for key in [key for key in original if "_attn_q." in key]:
        parts = [original.pop(key.replace("_attn_q.", f"_attn_{x}.")) for x in "qkv"]
        original[key.replace("_attn_q.", "_attn_qkv.")] = torch.cat(parts)
    for key, x in original.items():
        for old, new in renames.items():
            key = re.sub(old, new, key)
        tensors[key] = x
    assert_holds(opened("hunyuan_video15", tensors, path), model.state_dict())


@pytest.mark.parametrize("case", FAMILIES)
def test_comfyuis_quantised_layers_keep_their_values_through_splits_and_swaps(case, path):
    tensors = original_tensors(model_of(case))
    meant = dict(tensors)
    weights = [
        key for key, x in tensors.items() if key.endswith(".weight") and x.ndim == 2 and re.search(r"\.\d\.", key)
    ]
    weights = [key for key in weights if tensors[key].shape[0] % 16 == tensors[key].shape[1] % 64 == 0]
    for index, key in enumerate(weights):
        own, settings, meant[key] = comfy_layer(tensors[key], ("nvfp4", "fp8", "int8")[index % 3])
        own["comfy_quant"] = as_tensor(settings)
        tensors |= {key.removesuffix("weight") + word: x for word, x in own.items()}
    expected = opened(case, meant, path.with_name("widened.safetensors"))
    checkpoint = opened(case, tensors, path)
    assert checkpoint.config == expected.config
    assert {checkpoint.stored_format(name) for name in checkpoint.tensors} == {None, "nvfp4", "fp8", "int8"}
    assert_holds(checkpoint, {name: expected.tensor(name, torch.float32) for name in expected.tensors}, atol=1e-6)


def test_what_no_shape_shows_comes_from_the_pipeline_or_is_asked_for(path):
    tensors = original_tensors(model := model_of("hunyuan_video15"))
    with pytest.raises(TrtAttnError, match="cannot show target_size.*--config.*--pipeline"):
        opened("hunyuan_video15", tensors, path, given_config=None)
    own = config_of(model) | {"target_size": 960, "task_type": "t2v"}
    checkpoint = Checkpoint.open(path, pipeline_config=own)
    assert checkpoint.given_config == {"target_size": 960, "task_type": "t2v"}
    assert config_of(family_for(checkpoint.config).model()) == own
    with pytest.raises(TrtAttnError, match="cannot show target_size"):
        Checkpoint.open(path, pipeline_config=own | {"num_layers": 54})

    uneven = tiny_pipelines.transformer("wan_vace", num_layers=3, num_attention_heads=1)
    with pytest.raises(TrtAttnError, match="cannot show vace_layers"):
        opened("wan_vace", original_tensors(uneven), path)
    assert Checkpoint.open(path, given_config={"vace_layers": [0, 2]}).config["vace_layers"] == [0, 2]


def test_ltx2_takes_its_headers_settings(path):
    tensors = original_tensors(model_of("ltx2"))
    stated = {"rope_type": "interleaved", "av_ca_timestep_scale_multiplier": 1.0, "qk_norm": "rms_norm"}
    stated |= {"positional_embedding_max_pos": [30, 1024, 512], "frequencies_precision": "float32"}
    config = family_for(opened("ltx2", tensors, path, {"config": json.dumps({"transformer": stated})}).config).settings
    found = [config.rope_type, config.cross_attn_timestep_scale_multiplier, config.rope_double_precision]
    assert found == ["interleaved", 1, False]
    assert (config.pos_embed_max_pos, config.base_height, config.base_width) == (30, 1024, 512)
    with pytest.raises(TrtAttnError, match="The header of .* has rope_theta"):
        opened("ltx2", tensors, path, {"config": json.dumps({"transformer": {"positional_embedding_theta": "big"}})})
    path.with_name("config.json").write_text(json.dumps({"rope_type": "interleaved"}))
    with pytest.raises(TrtAttnError, match="config.json has rope_type"):
        opened("ltx2", tensors, path)


def test_a_pruned_minimax_h3_is_refused_by_name(path):
    tensors = {key: x for key, x in original_tensors(model_of("minimax_h3")).items() if "time_embedder" not in key}
    with pytest.raises(TrtAttnError, match="pruned to an adaln_t_table"):
        opened("minimax_h3", tensors | {"adaln_t_table": torch.ones(4, 4)}, path)


@pytest.mark.parametrize("heads", [2, 3, 8])
def test_a_minimax_h3_whose_rows_go_head_by_head_is_refused(heads, path):
    model = tiny_pipelines.transformer("minimax_h3", num_attention_heads=heads)
    for block in model.transformer_blocks:  # Training leaves V with another size than Q and K.
        block.attn.to_v.weight.data *= 0.6
    tensors = original_tensors(model)
    assert_holds(opened("minimax_h3", tensors, path), model.state_dict())
    for key in [key for key in tensors if "qkv_proj" in key]:
        tensors[key] = tensors[key].unflatten(0, (3, heads, -1)).transpose(0, 1).flatten(0, 2)
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__]["checkpoint_mapping_fn"]
    torch.testing.assert_close(convert(dict(tensors), model.config, "interleaved"), model.state_dict())
    with pytest.raises(TrtAttnError, match="qkv_proj.* head by head.*diffusers folder"):
        opened("minimax_h3", tensors, path)


def lora_layers(tensors, pattern="."):
    layers = linear_layers(tensors, ".weight")
    return {key: shape for key, shape in layers.items() if re.search(pattern, key) and "cond_type" not in key}


def merged(case, lora, path):
    save_file(lora, file := path.with_name("lora.safetensors"))
    return opened(case, model_of(case).state_dict(), path, loras=[(file, 1.0)])


@pytest.mark.parametrize(
    ("case", "loader", "is_original", "prefix", "pattern", "options"),
    [
        ("z_image", "ZImage", False, "diffusion_model.", ".", {}),
        ("z_image", "ZImage", False, "lora_unet_", r"attention\.|feed_forward", {"kohya": True, "alpha": 2.0}),
        ("z_image", "ZImage", True, "lora_unet_", r"attention\.|feed_forward", {"kohya": True, "alpha": 2.0}),
        ("qwen21", "QwenImage", False, "diffusion_model.", ".", {}),
        ("qwen21", "QwenImage", False, "lora_unet_", r"attn", {"kohya": True, "alpha": 2.0}),
        ("krea2", "Krea2", True, "diffusion_model.", ".", {}),
        ("krea2", "Krea2", True, "base_model.model.", ".", {}),
        ("sd3.5", "SD3", False, "transformer.", ".", {}),
        ("ltx2.3", "LTX2", True, "diffusion_model.", ".", {}),
        ("minimax_h3", "MiniMaxH3", True, "diffusion_model.", ".", {}),
        ("minimax_h3", "MiniMaxH3", True, "lora_unet_", ".", {"kohya": True, "alpha": 2.0}),
        ("minimax_h3", "MiniMaxH3", True, "", ".", {"adapter": "default"}),
        ("wan_vace", "Wan", True, "diffusion_model.", "^blocks", {}),
        ("wan_vace", "Wan", True, "lora_unet_", "^blocks", {"kohya": True, "alpha": 2.0}),
    ],
)
def test_a_trainers_lora_merges_as_diffusers_converts_it(case, loader, is_original, prefix, pattern, options, path):
    model, options = model_of(case), dict(options)
    adapter = options.pop("adapter", None)
    lora = lora_for(
        lora_layers(original_tensors(model) if is_original else model.state_dict(), pattern), prefix, **options
    )
    if adapter:
        lora = {key.replace(".weight", f".{adapter}.weight"): x for key, x in lora.items()}
    checkpoint = merged(case, lora, path)
    mixin = getattr(diffusers.loaders, f"{loader}LoraLoaderMixin")
    factors = mixin.lora_state_dict(path.parent, weight_name="lora.safetensors")
    expected = dict(model.state_dict())
    for key in [key for key in factors if ".lora_A." in key]:
        name = key.removeprefix("transformer.").replace(".lora_A", "")
        expected[name] = expected[name] + factors[key.replace(".lora_A.", ".lora_B.")] @ factors[key]
    assert checkpoint.updates
    assert_holds(checkpoint, expected, atol=1e-6)


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.parametrize("kohya", [False, True])
def test_a_lora_in_the_original_names_changes_what_merging_it_into_the_single_file_would(case, kohya, path):
    """This covers the layers and namings that diffusers' LoRA converters lack."""
    tensors = original_tensors(model_of(case))
    layers = lora_layers(tensors)
    lora = lora_for(layers, "lora_unet_" if kohya else "diffusion_model.", kohya)
    factors = list(lora.values())
    for key, down, up in zip(layers, factors[::2], factors[1::2], strict=True):
        tensors[key] = tensors[key] + up @ down
    expected = opened(case, tensors, path.with_name("merged.safetensors"))
    state = {name: expected.tensor(name, torch.float32) for name in expected.tensors}
    assert_holds(merged(case, lora, path), state, atol=1e-6)


def test_a_single_file_with_a_lora_draws_as_diffusers_does(path, tmp_path):
    pipe = tiny_pipelines.load(folder := tiny_pipelines.save("krea2", tmp_path / "pipeline"))
    of_pipeline = tiny_pipelines.run("krea2", pipe)["images"]
    tensors = {key: 0.9 * x for key, x in original_tensors(pipe.transformer).items()}
    save_file(tensors, path)
    lora = lora_for(lora_layers(tensors, "attn"), "diffusion_model.")
    save_file(lora, file := tmp_path / "lora.safetensors")
    bundle = trt_attn.export(path, tmp_path / "bundle", pipeline=folder, lora=file)

    pipe.transformer = diffusers.Krea2Transformer2DModel.from_single_file(
        str(path), config=str(folder), subfolder="transformer"
    )
    pipe.load_lora_weights(lora)
    expected = tiny_pipelines.run("krea2", pipe)["images"]
    pipe.transformer = trt_attn.load(bundle, backend="ort-cpu")
    torch.testing.assert_close(tiny_pipelines.run("krea2", pipe)["images"], expected, rtol=0, atol=1e-4)
    assert (of_pipeline - expected).abs().max() > 0.01


@pytest.mark.parametrize(
    ("case", "quantised", "modulation", "kept"),
    [
        ("z_image", "layers.1.feed_forward.w1", "layers.1.adaLN_modulation.0", ["layers.29", "noise_refiner"]),
        ("qwen21", "transformer_blocks.2.attn.to_q", None, ["transformer_blocks.1.", "modulation"]),
        ("krea2", "transformer_blocks.1.ff.up", None, ["transformer_blocks.27", "text_fusion"]),
        ("sd3", "transformer_blocks.1.attn.to_q", "transformer_blocks.1.norm1_context.linear", ["blocks.17"]),
        ("ltx2.3", "transformer_blocks.2.audio_ff.net.2", None, ["transformer_blocks.46", "to_gate_logits"]),
        ("minimax_h3", "transformer_blocks.1.ff.net.2", "transformer_blocks.1.adaln_proj.linear", ["token_refiner"]),
        ("hunyuan_video15", "transformer_blocks.1.ff.net.2", "transformer_blocks.1.norm1.linear", ["context_embedder"]),
        ("wan_vace", "vace_blocks.2.ffn.net.2", None, ["blocks.38", "vace_blocks.0", "vace_blocks.7"]),
    ],
)
def test_the_sensitive_layers_of_a_full_size_model(case, quantised, modulation, kept):
    config = {"_class_name": type(model_of(case)).__name__} | ({"gated_attn": True} if case == "ltx2.3" else {})
    family = family_for(config)
    with torch.device("meta"):
        model = family.model()
    linears = {path: each for path, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    formats = _defaults("nvfp4", family, model, linears)
    assert formats[quantised] == "nvfp4"
    assert modulation is None or formats[modulation] == "fp8"
    for part in kept:
        assert any(part in path for path in linears) and not any(part in path for path in formats)
