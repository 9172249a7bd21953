"""PyTorch's side reads files with diffusers and PEFT, so it disagrees with an exporter that reads them wrongly."""

import re

import pytest
import torch
from peft import LoHaConfig, LoraConfig
from safetensors.torch import save_file

import trt_attn
from tests.exporter.models import CONFIGS, original_tensors, seeded
from tests.exporter.test_lora import linear_layers, lora_for
from tests.exporter.test_lora_kinds import TARGETS, base, trained
from trt_attn.comparison.loaders import as_loaded_by_diffusers
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.families import FAMILIES, family_for, naming
from trt_attn.lora.settings import Settings

pytestmark = pytest.mark.slow


def reference_for(source, *loras):
    ours = Checkpoint.open(source, loras=loras)
    return ours, *as_loaded_by_diffusers(ours, family_for(ours.config))


def differing(ours, theirs):
    pairs = {name: [each.tensor(name, torch.float32) for each in (ours, theirs)] for name in ours.tensors}
    return [name for name, (a, b) in pairs.items() if not torch.allclose(a, b, rtol=0, atol=1e-6)]


def forget_alpha(monkeypatch):
    monkeypatch.setattr(Settings, "strength", lambda *_: 1.0)


def swap_q_and_k(monkeypatch):
    table, layer = FAMILIES["FluxTransformer2DModel"].original_names, "double_blocks.#.txt_attn.qkv"
    q, k, v = table[layer]
    monkeypatch.setitem(table, layer, naming.split(dict.fromkeys((k, q, v), 1)))


@pytest.mark.parametrize("family", CONFIGS)
def test_each_family_agrees_on_a_single_file_with_a_lora(tmp_path, monkeypatch, family):
    save_file(tensors := original_tensors(seeded(family)), source := tmp_path / "model.safetensors")
    layers = {key: shape for key, shape in linear_layers(tensors, "blocks").items() if "single" not in key}
    if family == "flux3":  # diffusers reads neither kohya's names nor alpha for it.
        factors = lora_for(layers, "diffusion_model.")
    else:
        factors = lora_for(layers, "lora_unet_", kohya=True, alpha=3.0)
    save_file({key: x.half() for key, x in factors.items()}, lora := tmp_path / "lora.safetensors")
    ours, theirs, notes = reference_for(source, (lora, 0.7))
    assert (differing(ours, theirs), notes) == ([], [])
    monkeypatch.setattr(Settings, "strength", lambda *_: 2.0)
    ours, theirs, _ = reference_for(source, (lora, 0.7))
    assert set(differing(ours, theirs)) == ours.updates.keys()


@pytest.mark.parametrize(
    "config", [LoraConfig(use_dora=True, **TARGETS), LoraConfig(lora_bias=True, **TARGETS), LoHaConfig(**TARGETS)]
)
def test_pefts_own_folders(tmp_path, monkeypatch, config):
    trained(config).save_pretrained(tmp_path)
    base().save_pretrained(tmp_path / "base")
    files = tmp_path / "base", (tmp_path / "adapter_model.safetensors", 0.5)
    ours, theirs, notes = reference_for(*files)
    assert (differing(ours, theirs), notes) == ([], [])
    forget_alpha(monkeypatch)
    ours, theirs, _ = reference_for(*files)
    assert set(differing(ours, theirs)) == ours.updates.keys()


@pytest.mark.parametrize(
    ("family", "prefix", "renamed", "header", "note"),
    [
        ("flux1", "transformer.", {}, {"lora_alpha": "1"}, "cannot read it .*header"),
        ("flux1", "base_model.model.", {}, None, "cannot read it .KeyError"),
        ("flux1", "transformer.", {"_A": "_down", "_B": "_up"}, None, "For 50 of the 50 tensors"),
        ("flux2", "diffusion_model.", {}, None, "For 1 of the 39 tensors"),
    ],
)
def test_what_diffusers_cannot_read_or_misreads_is_noted(tmp_path, family, prefix, renamed, header, note):
    (model := base(family)).save_pretrained(tmp_path)
    layers = linear_layers(original_tensors(model) if family == "flux2" else model.state_dict(), ".")
    tensors = lora_for(layers, prefix, alpha=2.0 if renamed else None)
    for old, new in renamed.items():
        tensors = {key.replace(old, new): x for key, x in tensors.items()}
    save_file(tensors, lora := tmp_path / "lora.safetensors", header)
    ours, theirs, (found,) = reference_for(tmp_path, lora)
    assert not differing(ours, theirs)
    assert re.search(note, found)


def test_a_lokr_for_which_diffusers_joins_q_k_and_v(tmp_path, monkeypatch):
    base("flux2").save_pretrained(tmp_path)
    factors = {"lokr_w1": (4, 4), "lokr_w2": (192, 64)}
    layers = [f"diffusion_model.double_blocks.0.{side}_attn.qkv" for side in ("img", "txt")]
    tensors = {f"{layer}.{name}": torch.randn(shape) / 8 for layer in layers for name, shape in factors.items()}
    save_file(tensors, lora := tmp_path / "lora.safetensors")
    ours, theirs, notes = reference_for(tmp_path, (lora, 0.7))
    assert (differing(ours, theirs), notes) == ([], [])
    monkeypatch.setattr(Settings, "strength", lambda *_: 2.0)
    assert len(differing(*reference_for(tmp_path, (lora, 0.7))[:2])) == 6


def test_a_layer_to_which_diffusers_lends_anothers_alpha_is_noted(tmp_path):
    (model := base()).save_pretrained(tmp_path)
    queries, keys = (linear_layers(model.state_dict(), word) for word in ("to_q", "to_k"))
    tensors = lora_for(queries, "transformer.") | lora_for(keys, "transformer.", alpha=2.0)
    save_file(tensors, lora := tmp_path / "lora.safetensors")
    ours, theirs, (note,) = reference_for(tmp_path, lora)
    assert not differing(ours, theirs)
    assert f"For {len(queries)} of the {2 * len(queries)} tensors" in note


def test_a_file_that_diffusers_cannot_convert_is_noted(tmp_path):
    tensors = {key.replace(".scale", ".weight"): x for key, x in original_tensors(seeded("flux1")).items()}
    save_file(tensors, source := tmp_path / "model.safetensors")
    ours, theirs, (note,) = reference_for(source)
    assert not differing(ours, theirs)
    assert "cannot convert model.safetensors" in note


def test_compare_fails_an_export_that_merges_or_renames_wrongly(tmp_path, monkeypatch):
    """The faults stay planted while it compares. In fp32 the limits are tightest, so the right layers pass there."""
    save_file(original_tensors(seeded("flux1", num_layers=1)), source := tmp_path / "model.safetensors")
    save_file(lora_for({"single_blocks.1.linear2": (256, 1280)}, "lora_unet_", True, alpha=2.0), tmp_path / "wrong")
    right = lora_for({"single_blocks.0.linear2": (256, 1280)}, "lora_unet_", True, rank=64, alpha=64.0)
    save_file(right, tmp_path / "right")
    forget_alpha(monkeypatch)
    swap_q_and_k(monkeypatch)
    loras = [(tmp_path / name, 0.7) for name in ("wrong", "right")]
    report = trt_attn.compare(trt_attn.export(source, tmp_path / "bundle", lora=loras, dtype="fp32"), size=32)
    failed = {each.path for each in report.layers if each.kind == "weights" and not each.passed}
    assert failed == {"transformer_blocks.0", "single_transformer_blocks.1"}
    assert report.first_failure == "transformer_blocks.0"
