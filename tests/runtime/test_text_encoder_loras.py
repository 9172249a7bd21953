"""A LoRA's keys for text encoders, against the same change made to their weights by hand."""

import copy

import pytest
import torch
from peft import LoHaConfig, LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file

import trt_attn
from tests import tiny_pipelines
from tests.exporter.test_lora import lora_for
from tests.runtime.pipelines import bare_pipeline, feed_for, pipeline
from trt_attn import TrtAttnError
from trt_attn.formats.bundle import Bundle
from trt_attn.lora import text_encoder
from trt_attn.lora.file import LoraFile
from trt_attn.ops.accuracy import relative_error

pytestmark = pytest.mark.slow


CLIP, T5 = "encoder.layers.0.mlp.fc1", "encoder.block.0.layer.0.SelfAttention.v"
LAYERS = {"text_encoder": CLIP, "text_encoder_2": T5}
# What comes before CLIP's and T5's layers, and whether names have underscores for dots.
NAMINGS = {
    "diffusers": ("text_encoder.text_model.", "text_encoder_2.", False),
    "kohya": ("lora_te1_text_model_", "lora_te3_", True),
    "onetrainer": ("lora_te1_text_model_", "lora_te2_", True),
    "comfyui": ("text_encoders.clip_l.transformer.text_model.", "text_encoders.t5xxl.transformer.", False),
}


@pytest.fixture(scope="module")
def model(shared_fp32_bundle):
    """It has no LoRA inputs, which a LoRA for the text encoders alone does not need."""
    return trt_attn.load(shared_fp32_bundle, backend="ort-cpu")


@pytest.fixture(scope="module")
def encoders():
    return {name: getattr(pipeline("flux1"), name).float() for name in LAYERS}


@pytest.fixture
def pipe(model, encoders):
    return bare_pipeline("FluxPipeline", transformer=model, **copy.deepcopy(encoders))


def lora(encoders, naming="diffusers"):
    """Of rank 4 and alpha 8."""
    *prefixes, is_flat = NAMINGS[naming]
    tensors = {}
    for prefix, (name, layer) in zip(prefixes, LAYERS.items(), strict=True):
        tensors |= lora_for({layer: encoders[name].get_submodule(layer).weight.shape}, prefix, is_flat, alpha=8.0)
    return tensors


@torch.no_grad()
def encoded(model):
    return model(torch.arange(3, 12)[None]).last_hidden_state


def assert_changed_by(pipe, encoders, scale):
    for name, layer in LAYERS.items():
        weight = (by_hand := copy.deepcopy(encoders[name])).get_submodule(layer).weight
        down, up = lora_for({layer: weight.shape}, "").values()
        weight.data += scale * 2 * up @ down
        assert relative_error(encoded(getattr(pipe, name)), encoded(by_hand)) < 1e-5
        assert not scale or relative_error(encoded(encoders[name]), encoded(by_hand)) > 1e-3


@pytest.mark.parametrize("naming", NAMINGS)
def test_each_naming_reaches_clip_and_t5_swapped_or_merged(pipe, encoders, naming):
    pipe.load_lora_weights(tensors := lora(encoders, naming))
    assert_changed_by(pipe, encoders, 1)
    pipe.unload_lora_weights()
    text_encoder.merge(pipe, [(LoraFile.of_state_dict(tensors), 0.7)])
    with pytest.raises(TrtAttnError, match="merged into it already"):
        text_encoder.merge(pipe, [(LoraFile.of_state_dict(tensors), 0.7)])
    assert_changed_by(pipe, encoders, 0.7)


@pytest.mark.parametrize("change", ["meta", torch.float8_e4m3fn], ids=["offloaded", "quantised"])
def test_a_merge_that_one_encoder_cannot_take_changes_neither(pipe, encoders, change):
    loras = [(LoraFile.of_state_dict(lora(encoders)), 0.7)]
    pipe.text_encoder_2.to(change)
    with pytest.raises(TrtAttnError, match="text_encoder_2 is quantised or offloaded"):
        text_encoder.merge(pipe, loras)
    pipe.text_encoder_2 = copy.deepcopy(encoders["text_encoder_2"])
    text_encoder.merge(pipe, loras)
    assert_changed_by(pipe, encoders, 0.7)


def test_a_merged_loras_keys_must_be_applied_or_declined(shared_checkpoint, encoders, tmp_path):
    save_file(lora(encoders), file := tmp_path / "lora.safetensors")
    bundle = trt_attn.export(shared_checkpoint, tmp_path / "bundle", lora=[(file, 0.7)])
    applying, declining = (trt_attn.load(bundle, backend="ort-cpu") for _ in range(2))
    feed = feed_for(Bundle.open(bundle).manifest.inputs)
    with pytest.raises(TrtAttnError, match="also changes a text encoder.*merge_into_text_encoders"):
        applying(**feed)
    pipe = bare_pipeline("FluxPipeline", transformer=applying, **copy.deepcopy(encoders))
    applying.merge_into_text_encoders(pipe)
    assert_changed_by(pipe, encoders, 0.7)
    declining.ignore_text_encoder_keys()
    assert torch.equal(applying(**feed).sample, declining(**feed).sample)


def test_the_pipelines_calls_reach_t5(pipe, encoders):
    pipe.load_lora_weights(lora(encoders), adapter_name="a")
    assert pipe.get_list_adapters() == {"text_encoder": ["a"], "text_encoder_2": ["a"]}
    pipe.set_adapters("a", 0.5)
    assert_changed_by(pipe, encoders, 0.5)
    pipe.disable_lora()
    assert_changed_by(pipe, encoders, 0)
    pipe.enable_lora()
    pipe.load_lora_weights(lora(encoders, "kohya"), adapter_name="b")
    pipe.set_adapters(["a", "b"], [0.5, -2])
    assert_changed_by(pipe, encoders, -1.5)
    pipe.delete_adapters("b")
    assert_changed_by(pipe, encoders, 0.5)


def test_a_refused_call_changes_nothing(pipe, encoders):
    pipe.load_lora_weights(tensors := lora(encoders), adapter_name="a")
    for call, message in [
        (lambda: pipe.fuse_lora(components=["text_encoder", "transformer"], lora_scale=3), "cannot honour fuse_lora"),
        (lambda: pipe.load_lora_weights(tensors, adapter_name="pop"), "PEFT cannot name"),
        (lambda: pipe.load_lora_weights(tensors, adapter_name="a"), "loaded already"),
        (lambda: pipe.load_lora_weights(tensors, adapter_name="a", hotswap=True), "cannot be hotswapped"),
        (lambda: pipe.load_lora_weights(tensors | lora_for({"proj_out": (64, 256)}, "")), "no LoRA inputs"),
        (lambda: pipe.load_lora_weights(tensors | lora_for({"a.b": (8, 8)}, "lora_te3_", True)), "matches no layer"),
        (lambda: pipe.load_lora_weights(lora_for({T5: (7, 7)}, "lora_te3_", True)), "does not fit"),
    ]:
        with pytest.raises(TrtAttnError, match=message):
            call()
        assert pipe.get_list_adapters() == {"text_encoder": ["a"], "text_encoder_2": ["a"]}
        assert_changed_by(pipe, encoders, 1)


def trained(encoder, config):
    torch.manual_seed(0)
    adapted = get_peft_model(copy.deepcopy(encoder), config)
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.detach().add_(torch.randn_like(weight) / 8)
    tensors = {
        key.replace("base_model.model", "text_encoder"): x for key, x in get_peft_model_state_dict(adapted).items()
    }
    return adapted, tensors


def test_diffusers_metadata_with_ranks_and_biases_gives_what_peft_trained(pipe, encoders, tmp_path):
    patterns = {"rank_pattern": {"fc1": 2}, "alpha_pattern": {"v_proj": 3}}
    config = LoraConfig(r=4, lora_alpha=9, lora_bias=True, target_modules=["fc1", "v_proj", "fc2"], **patterns)
    adapted, tensors = trained(encoders["text_encoder"], config)
    layers = {key.removeprefix("text_encoder."): x for key, x in tensors.items()}
    pipe.save_lora_weights(
        tmp_path, text_encoder_lora_layers=layers, text_encoder_lora_adapter_metadata=config.to_dict()
    )
    LoraFile.open(tmp_path / "pytorch_lora_weights.safetensors").text_encoder_part().save(stored := tmp_path / "stored")
    for source in (tmp_path, stored):
        pipe.load_lora_weights(source)
        assert relative_error(encoded(pipe.text_encoder), encoded(adapted)) < 1e-5
        pipe.unload_lora_weights()


@pytest.mark.parametrize(
    "config",
    [LoHaConfig(r=4, alpha=4, target_modules=["fc1"]), LoraConfig(r=8, use_dora=True, target_modules=["fc1"])],
    ids=["loha", "dora"],
)
def test_what_is_not_low_rank_can_only_be_merged(pipe, encoders, config):
    adapted, tensors = trained(encoders["text_encoder"], config)
    with pytest.raises(TrtAttnError, match="not a plain low-rank change"):
        pipe.load_lora_weights(tensors)
    text_encoder.merge(pipe, [(LoraFile.of_state_dict(tensors), 1)])
    assert relative_error(encoded(pipe.text_encoder), encoded(adapted)) < 1e-5


def test_chroma_takes_a_flux_loras_t5_keys_and_has_no_clip(encoders, model, tmp_path, caplog):
    chroma = bare_pipeline("ChromaPipeline", transformer=model, text_encoder=copy.deepcopy(encoders["text_encoder_2"]))
    save_file(lora(encoders, "kohya"), file := tmp_path / "lora.safetensors")
    chroma.load_lora_weights(file)
    assert "changes 1 layers of CLIP" in caplog.text
    flux = bare_pipeline("FluxPipeline", transformer=model, **copy.deepcopy(encoders))
    flux.load_lora_weights(file)
    assert torch.equal(encoded(chroma.text_encoder), encoded(flux.text_encoder_2))


@pytest.mark.parametrize("prefix", ["text_encoder.model.", "text_encoders.qwen3_4b.transformer.model.", "lora_te."])
def test_a_language_model_whose_pipeline_has_no_loader_for_it(model, prefix):
    encoder, layer = pipeline("klein in fp16").text_encoder.float(), "layers.0.mlp.up_proj"
    klein = bare_pipeline("Flux2KleinPipeline", transformer=model, text_encoder=copy.deepcopy(encoder))
    weight = encoder.model.get_submodule(layer).weight
    klein.load_lora_weights(tensors := lora_for({layer: weight.shape}, prefix), adapter_name="a")
    klein.set_adapters("a", 3)
    before, (down, up) = encoded(encoder.model), tensors.values()
    weight.data += 3 * up @ down
    expected = encoded(encoder.model)
    assert relative_error(encoded(klein.text_encoder.model), expected) < 1e-5 < relative_error(before, expected) / 100


_CONNECTOR = "video_connector.transformer_blocks.0.attn1.to_q"
_ORIGINAL_CONNECTOR = "diffusion_model.video_embeddings_connector.transformer_1d_blocks.0.attn1.to_q"


@pytest.mark.parametrize(
    ("name", "key", "encoder", "layer"),
    [
        ("sd3", "lora_te1_text_model_encoder_layers_0_mlp_fc1", "text_encoder", CLIP),
        ("sd3", "lora_te2_text_model_encoder_layers_0_mlp_fc1", "text_encoder_2", CLIP),
        ("sd3", f"text_encoder_2.text_model.{CLIP}", "text_encoder_2", CLIP),
        ("sd3", f"text_encoders.clip_g.transformer.text_model.{CLIP}", "text_encoder_2", CLIP),
        ("sd3", "lora_te3_" + T5.replace(".", "_"), "text_encoder_3", T5),
        ("ltx2", "text_embedding_projection.aggregate_embed", "connectors", "text_proj_in"),
        ("ltx2", f"connectors.{_CONNECTOR}", "connectors", _CONNECTOR),
        ("ltx2", _ORIGINAL_CONNECTOR, "connectors", _CONNECTOR),
    ],
)
def test_a_key_reaches_only_its_own_of_two_clips_t5_and_connectors(tmp_path, name, key, encoder, layer):
    pipe = tiny_pipelines.pipeline(name)
    model = getattr(pipe, encoder)
    path, module = next(pair for pair in model.named_modules() if pair[0].endswith(layer))
    down, up = (tensors := lora_for({key: module.weight.shape}, "")).values()
    lora, expected = LoraFile.of_state_dict(tensors), module.weight + up @ down
    pipe.save_pretrained(tmp_path)
    adapters = text_encoder.TextEncoders.without_weights(type(pipe).__name__, tmp_path).adapters(lora)
    assert {owner: [*adapter.updates] for owner, adapter in adapters.items()} == {encoder: [f"{path}.weight"]}

    swapped = text_encoder.TextEncoders(type(pipe).__name__, {encoder: (other := copy.deepcopy(model))})
    swapped.add("style", swapped.factors(lora))
    text_encoder.merge(pipe, [(lora, 1.0)])
    torch.testing.assert_close(module.weight, expected)
    x = torch.randn(1, module.in_features)
    torch.testing.assert_close(other.get_submodule(path)(x), module(x))
