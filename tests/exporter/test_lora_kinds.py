"""Every other kind of adapter, against PEFT, diffusers or LyCORIS."""

import json
import re

import pytest
import torch
from peft import LoHaConfig, LoKrConfig, LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file

from tests.exporter.models import original_tensors, seeded
from tests.exporter.test_lora import TO_Q, assert_merges_to, fused_by_diffusers, linear_layers, lora_for
from tests.exporter.test_sources import converted_by_diffusers
from trt_attn import TrtAttnError
from trt_attn.exporter import checkpoint as reader
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.pytorch_model import checked_model
from trt_attn.families import family_for

pytestmark = pytest.mark.slow


TARGETS = {"target_modules": ["to_q", "to_k", "proj_mlp"], "r": 4}
PATTERNS = {"alpha_pattern": {"to_q": 3}, "rank_pattern": {"to_k": 2}}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_CHUNK", 20_000)
    torch.manual_seed(0)
    return tmp_path / "lora.safetensors"


def base(family="flux1", **changes):
    return seeded(family, torch.float32, **changes)


def trained(config):
    model = get_peft_model(base(), config)
    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.detach().add_(torch.randn_like(weight) / 16)
    return model


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(use_dora=True, lora_alpha=6, **TARGETS, **PATTERNS),
        LoraConfig(lora_bias=True, use_rslora=True, **TARGETS),
        LoraConfig(bias="lora_only", modules_to_save=["x_embedder", "norm_added_q"], **TARGETS),
        *(LoraConfig(init_lora_weights=each, **TARGETS) for each in ("gaussian", "orthogonal", "mica", "nora")),
        LoKrConfig(alpha=6, **TARGETS, **PATTERNS),
        LoKrConfig(alpha=6, decompose_both=True, **TARGETS),
        LoKrConfig(alpha=6, **TARGETS | {"r": 64}),
        LoHaConfig(alpha=6, **TARGETS, **PATTERNS),
    ],
    ids=["dora", "lora_bias", "whole", "gaussian", "orthogonal", "mica", "nora", "lokr", "both", "full", "loha"],
)
def test_what_peft_saves_merges_as_in_peft(file, config):
    (model := trained(config)).save_pretrained(file.parent)
    loras = [(file.with_name("adapter_model.safetensors"), 1)]
    assert_merges_to(model.merge_and_unload().state_dict(), base(), loras, file.parent)


def test_scaled_doras_stack_as_in_diffusers(file):
    loras = [(file, 0.7), (file.with_stem("second"), 0.4)]
    for path, _ in loras:
        tensors = get_peft_model_state_dict(trained(LoraConfig(use_dora=True, lora_alpha=4, **TARGETS)))
        save_file({key.replace("base_model.model", "transformer"): x for key, x in tensors.items()}, path)
    assert_merges_to(fused_by_diffusers("flux1", loras), base(), loras, file.parent)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("LoConModule", {"weight_decompose": True, "wd_on_out": True}),
        ("LoConModule", {"weight_decompose": True, "wd_on_out": False}),
        ("LohaModule", {}),
        ("LohaModule", {"weight_decompose": True, "rs_lora": True}),
        ("LokrModule", {"factor": 4}),
        ("LokrModule", {"decompose_both": True}),
        ("LokrModule", {"full_matrix": True}),
    ],
)
def test_what_lycoris_saves_merges_as_it_trained_even_on_packed_layers(file, monkeypatch, algorithm, options):
    import lycoris.modules

    weights, tensors = original_tensors(base()), {}
    for layer in ("double_blocks.1.img_attn.qkv", "single_blocks.0.linear1", "final_layer.adaLN_modulation.1"):
        linear = torch.nn.Linear(*weights[f"{layer}.weight"].shape[::-1], bias=False).requires_grad_(False)
        linear.weight.copy_(weights[f"{layer}.weight"])
        module = getattr(lycoris.modules, algorithm)("", linear, lora_dim=4, alpha=2, **options).eval()
        for weight in module.requires_grad_(False).parameters():
            weight += torch.randn_like(weight) / 16
        tensors |= {
            f"lora_unet_{layer.replace('.', '_')}.{key}": x.contiguous() for key, x in module.state_dict().items()
        }
        weights[f"{layer}.weight"] = module(torch.eye(linear.in_features)).T  # What it computes in training.
    save_file(tensors, file)
    assert_merges_to(converted_by_diffusers("flux1", weights, monkeypatch), base(), [(file, 1)], file.parent)


@pytest.mark.parametrize("family", ["flux1", "flux2", "chroma", "qwen", "wan"])
def test_whole_differences_of_every_tensor(file, monkeypatch, family):
    """A file of differences from a second model must, at scale 0.5, give the model halfway between."""
    weights = original_tensors(base(family))
    changes = {key: torch.randn_like(x) / 16 for key, x in weights.items()}
    ends = {".weight": ".diff", ".scale": ".scale.diff", ".bias": ".diff_b", ".modulation": ".diff_m"}
    names = {key: key[: key.rindex(".")] + ends[key[key.rindex(".") :]] for key in weights}
    save_file({f"diffusion_model.{names[key]}": x for key, x in changes.items()}, file)
    expected = converted_by_diffusers(family, {key: x + changes[key] / 2 for key, x in weights.items()}, monkeypatch)
    assert not assert_merges_to(expected, base(family), [(file, 0.5)], file.parent).adapters[0].left_out


def test_xlabs_naming(file):
    shapes = {
        f"double_blocks.0.processor.{name}_lora{side}": (rows, 256)
        for side in "12"
        for name, rows in (("qkv", 768), ("proj", 256))
    }
    shapes |= {"single_blocks.1.processor.qkv_lora": (768, 256), "single_blocks.1.processor.proj_lora": (256, 1280)}
    save_file(
        {key.replace("lora_A", "down").replace("lora_B", "up"): x for key, x in lora_for(shapes, "").items()}, file
    )
    assert_merges_to(fused_by_diffusers("flux1", [(file, 0.8)]), base(), [(file, 0.8)], file.parent)


def test_a_control_lora_widens_the_input_and_replaces_norms_beside_a_plain_one(file):
    layers = linear_layers(base().state_dict(), "attn", "x_embedder")
    save_file(lora_for(layers, "transformer.", seed=1), plain := file.with_stem("plain"))
    control = lora_for(layers | {"x_embedder.weight": (256, 128)}, "transformer.")
    control |= {key.replace("B.weight", "B.bias"): torch.randn(len(x)) for key, x in control.items() if "lora_B" in key}
    control |= {f"transformer.{key}": torch.rand(128) for key in base().state_dict() if ".norm_q" in key}
    save_file(control, file)
    loras = [(file, 0.85), (plain, 0.5)]
    checkpoint = assert_merges_to(fused_by_diffusers("flux1", loras), base(), loras, file.parent)
    config = checked_model(checkpoint, family_for(checkpoint.config), torch.float32).config
    assert (config.in_channels, config.out_channels) == (128, 64)


def test_black_forest_labs_own_names_for_norms_and_biases(file, monkeypatch):
    weights, layer, norm = (
        original_tensors(base()),
        "double_blocks.0.txt_attn.qkv",
        "single_blocks.1.norm.key_norm.scale",
    )
    tensors = lora_for({layer: (768, 256)}, "") | {f"{layer}.lora_B.bias": torch.randn(768), norm: torch.rand(128)}
    save_file(tensors, file)
    weights[f"{layer}.weight"] += tensors[f"{layer}.lora_B.weight"] @ tensors[f"{layer}.lora_A.weight"]
    weights[f"{layer}.bias"] += tensors[f"{layer}.lora_B.bias"]
    expected = converted_by_diffusers("flux1", weights | {norm: tensors[norm]}, monkeypatch)
    assert_merges_to(expected, base(), [(file, 1)], file.parent)


def test_a_narrower_input_layer_is_padded(file):
    save_file(lora_for(linear_layers(base().state_dict(), "to_q", "x_embedder"), "transformer."), file)
    fill = {"in_channels": 384, "out_channels": 64}
    assert_merges_to(fused_by_diffusers("flux1", [(file, 1)], **fill), base(**fill), [(file, 1)], file.parent)


def test_what_a_sibling_model_lacks_is_left_out_and_listed(file, caplog):
    layers = linear_layers(original_tensors(base("wan")), "blocks")
    save_file(lora_for(layers, "diffusion_model."), fitting := file.with_stem("fitting"))
    extra = lora_for(layers | {"blocks.0.cross_attn.k_img": (256, 256)}, "diffusion_model.")
    save_file(extra | {"diffusion_model.patch_embedding.diff": torch.ones(256, 36, 1, 2, 2)}, file)
    checkpoint = assert_merges_to(fused_by_diffusers("wan", [(fitting, 1)]), base("wan"), [(file, 1)], file.parent)
    assert checkpoint.adapters[0].left_out == [
        "diffusion_model.blocks.0.cross_attn.k_img.lora_B.weight",
        "diffusion_model.patch_embedding.diff",
    ]
    assert f"no place for 2 changes in {file}" in caplog.text


@pytest.mark.parametrize("naming", ["original", "diffusers"])
@pytest.mark.parametrize(
    ("trained_on", "family", "changes"),
    [("flux1", "flux1", {"guidance_embeds": False}), ("flux1", "chroma", {}), ("chroma", "flux1", {})],
    ids=["dev on schnell", "dev on chroma", "chroma on dev"],
)
def test_a_siblings_lora_on_every_layer_changes_the_layers_that_both_have(file, naming, trained_on, family, changes):
    sibling, model = base(trained_on), base(family, **changes)
    layers = linear_layers(original_tensors(sibling) if naming == "original" else sibling.state_dict(), ".")
    save_file(lora_for(layers, "diffusion_model."), file)
    model.save_pretrained(file.parent)
    shared = linear_layers(sibling.state_dict(), ".").keys() & model.state_dict().keys()
    assert Checkpoint.open(file.parent, loras=[file]).updates.keys() == shared


@pytest.mark.parametrize(
    ("family", "changes", "fused"),
    [
        ("flux1", {}, ["to_qkv", "to_added_qkv"]),
        ("wan", {"image_dim": 16, "added_kv_proj_dim": 256}, ["to_qkv", "to_kv", "to_added_kv"]),
    ],
)
def test_a_lora_on_fused_projections_is_split(file, family, changes, fused):
    """PEFT also wraps the separate layers that fusing leaves behind, and they stay untrained."""
    (model := base(family, **changes)).fuse_qkv_projections()
    config = LoraConfig(r=4, lora_alpha=6, target_modules=[*fused, "to_k"], alpha_pattern={fused[1]: 2})
    adapted = get_peft_model(model, config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name and ".to_k." not in name:
            weight.detach().normal_(std=1 / 16)
    adapted.save_pretrained(file.parent)
    weights, expected = adapted.merge_and_unload().state_dict(), base(family, **changes).state_dict()
    for name, weight in weights.items():
        if match := re.fullmatch(r"(.*)\.to_(added_)?(q?kv)\.weight", name):
            for letter, rows in zip(match[3], weight.chunk(len(match[3])), strict=True):
                expected[f"{match[1]}.{f'add_{letter}_proj' if match[2] else f'to_{letter}'}.weight"] = rows
    assert_merges_to(expected, base(family, **changes), [(file.with_name("adapter_model.safetensors"), 1)], file.parent)


def test_one_update_under_two_namings_counts_once(file):
    ours = lora_for({"transformer_blocks.1.attn.to_out.0": (256, 256)}, "transformer.")
    kohyas = lora_for({"double_blocks.1.img_attn.proj": (256, 256)}, "lora_unet_", kohya=True, alpha=2.0)
    save_file(ours | {key: (2 * x if "up" in key else x).half() for key, x in kohyas.items()}, file)
    save_file(ours, alone := file.with_stem("alone"))
    base().save_pretrained(file.parent)
    both, one = (Checkpoint.open(file.parent, loras=[each]) for each in (file, alone))
    name = "transformer_blocks.1.attn.to_out.0.weight"
    torch.testing.assert_close(both.tensor(name, torch.float32), one.tensor(name, torch.float32), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    "header", [{"lora_alpha": "6"}, {"alpha": "6.0"}, {"network_alpha": "6", "use_rslora": "True"}]
)
def test_alpha_in_the_header(file, header):
    model = trained(LoraConfig(lora_alpha=6, use_rslora="use_rslora" in header, **TARGETS))
    save_file(get_peft_model_state_dict(model), file, header | {"ss_network_alpha": "1"})
    assert_merges_to(model.merge_and_unload().state_dict(), base(), [(file, 1)], file.parent)


@pytest.mark.parametrize("where", ["peft", "diffusers"])
@pytest.mark.parametrize(
    "setting",
    [
        *({"init_lora_weights": each} for each in ("pissa", "pissa_niter_4", "olora", "corda", "loftq", "lora_ga")),
        {"use_qalora": True},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 1]]},
        {"kasa_config": {"beta": 1}},
        {"peft_type": "ADALORA"},
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(shared_checkpoint, tmp_path, where, setting):
    metadata = {"lora_adapter_metadata": json.dumps({f"transformer.{key}": x for key, x in setting.items()})}
    save_file(
        lora_for({TO_Q: (256, 256)}, ""),
        file := tmp_path / "adapter_model.safetensors",
        metadata if where == "diffusers" else None,
    )
    (tmp_path / "adapter_config.json").write_text(json.dumps(setting if where == "peft" else {}))
    with pytest.raises(TrtAttnError, match=f"The {next(iter(setting))} of .*adapter_model"):
        Checkpoint.open(shared_checkpoint, loras=[file])


@pytest.mark.parametrize(
    ("more", "header", "config"),
    [
        ({f"{TO_Q.removeprefix('transformer.')}.alpha": torch.tensor(2.0)}, None, None),
        ({}, {"lora_alpha": "2", "network_alpha": "None", "init_lora_weights": "None"}, None),
        ({}, None, {"lora_alpha": 2, "init_lora_weights": True, "corda_config": {"corda_method": "ipm"}}),
    ],
    ids=["alpha under another prefix", "unset entries", "a converted CorDA"],
)
def test_what_only_looks_like_another_setting(shared_checkpoint, tmp_path, more, header, config):
    save_file(lora_for({TO_Q: (256, 256)}, "") | more, file := tmp_path / "adapter_model.safetensors", header)
    if config:
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    ((update,),) = Checkpoint.open(shared_checkpoint, loras=[file]).updates.values()
    assert update.strength == 2 / 4
