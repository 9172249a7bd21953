"""Merged weights against diffusers' own loaders and `fuse_lora`."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import trt_attn
from tests.exporter.models import original_tensors, seeded
from trt_attn import TrtAttnError
from trt_attn.exporter import checkpoint as reader
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.checkpoint.lora import Lora
from trt_attn.families.flux1 import Flux1
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.manifest import MergedLora
from trt_attn.lora import merged

pytestmark = pytest.mark.slow


PIPELINES = {"flux1": "Flux", "chroma": "Chroma", "flux2": "Flux2", "qwen": "QwenImage", "wan": "Wan"}
TO_Q = "transformer.transformer_blocks.0.attn.to_q"


def lora_for(shapes, prefix, kohya=False, rank=4, alpha=None, seed=0):
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for key, (rows, columns) in shapes.items():
        layer = key.removesuffix(".weight")
        layer = prefix + (layer.replace(".", "_") if kohya else layer)
        down, up = ("lora_down", "lora_up") if kohya else ("lora_A", "lora_B")
        tensors[f"{layer}.{down}.weight"] = torch.randn(rank, columns, generator=generator) / 8
        tensors[f"{layer}.{up}.weight"] = torch.randn(rows, rank, generator=generator) / 8
        tensors |= {} if alpha is None else {f"{layer}.alpha": torch.tensor(alpha)}
    return tensors


def linear_layers(tensors, *words):
    return {key: x.shape for key, x in tensors.items() if x.ndim == 2 and any(word in key for word in words)}


def pipeline_around(transformer, name):
    import inspect

    import diffusers

    kind = getattr(diffusers, f"{name}Pipeline")
    required = [name for name, each in inspect.signature(kind).parameters.items() if each.default is each.empty]
    return kind(**dict.fromkeys(required) | {"transformer": transformer})


def fused_by_diffusers(family, loras, **changes):
    pipeline = pipeline_around(seeded(family, torch.float32, **changes), PIPELINES[family])
    names = [f"adapter{index}" for index in range(len(loras))]
    for name, (path, _) in zip(names, loras, strict=True):
        pipeline.load_lora_weights(path.parent, weight_name=path.name, adapter_name=name)
    pipeline.transformer.set_adapters(names, [scale for _, scale in loras])
    pipeline.fuse_lora(components=["transformer"], adapter_names=names)
    pipeline.transformer.unload_lora()
    return pipeline.transformer.state_dict()


def assert_merges_to(expected, model, loras, folder):
    model.save_pretrained(folder / "base")
    checkpoint = Checkpoint.open(folder / "base", loras=[f"{path}:{scale}" for path, scale in loras])
    changed = {name for name, x in model.state_dict().items() if not x.equal(expected[name])}
    assert changed and changed == checkpoint.updates.keys()
    found = {name: checkpoint.tensor(name, torch.float32) for name in expected}
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=1e-6)
    return checkpoint


@pytest.mark.parametrize(
    ("family", "prefix", "words", "options"),
    [
        *((family, "transformer.", ["."], {}) for family in PIPELINES),
        ("flux1", "transformer.", ["attn"], {"alpha": 2.0}),
        ("flux1", "lora_transformer_", ["attn"], {"kohya": True, "alpha": 2.0}),
        ("flux1", "lora_unet_", ["double_blocks", "linear2", "modulation.lin"], {"kohya": True, "alpha": 1.0}),
        ("chroma", "lora_unet_", ["double_blocks", "linear2"], {"kohya": True, "alpha": 8}),
        ("flux2", "diffusion_model.", ["_blocks"], {}),
        ("flux2", "lora_unet_", ["_blocks"], {"kohya": True, "alpha": 2.0}),
        ("qwen", "lora_unet_", ["_blocks"], {"kohya": True, "alpha": 2.0}),
        ("wan", "diffusion_model.", ["blocks"], {}),
        ("wan", "lora_unet_", ["blocks"], {"kohya": True, "alpha": 2.0}),
    ],
)
def test_two_loras_merge_as_fuse_lora_does(tmp_path, monkeypatch, family, prefix, words, options):
    monkeypatch.setattr(reader, "_CHUNK", 50_000)
    model = seeded(family, torch.float32)
    layers = linear_layers(model.state_dict() if "transformer" in prefix else original_tensors(model), *words)
    loras = [(tmp_path / "first é.safetensors", 0.8), (tmp_path / "second.safetensors", -0.5)]
    for seed, (path, _) in enumerate(loras):
        save_file(lora_for(layers, prefix, rank=4 + seed, seed=seed, **options), path)
    assert_merges_to(fused_by_diffusers(family, loras), model, loras, tmp_path)


def test_kohyas_packed_layers_at_full_width(tmp_path):
    """diffusers' converter takes these only at FLUX.1-dev's width."""
    from diffusers.loaders.lora_conversion_utils import _convert_kohya_flux_lora_to_diffusers

    layers = {"single_blocks.37.linear1": (21504, 3072), "final_layer.adaLN_modulation.1": (6144, 3072)}
    save_file(tensors := lora_for(layers, "lora_unet_", kohya=True, alpha=4.0), tmp_path / "lora.safetensors")
    theirs = {key.removeprefix("transformer."): x for key, x in _convert_kohya_flux_lora_to_diffusers(tensors).items()}
    shapes = {name: tuple(x.shape) for name, x in Flux1({}).model().state_dict().items()}
    ours = Lora(tmp_path / "lora.safetensors", 1).read(Flux1({}), shapes).updates
    assert {name.replace("weight", f"lora_{part}.weight") for name in ours for part in "AB"} == theirs.keys()
    for name, (update,) in ours.items():
        up, down = (theirs[name.replace("weight", f"lora_{part}.weight")] for part in "BA")
        torch.testing.assert_close(update.changes()(slice(None, None, 7)), up[::7] @ down, rtol=0, atol=1e-7)


@pytest.mark.parametrize("saved_by", ["diffusers", "peft"])
@pytest.mark.parametrize("use_rslora", [False, True])
def test_alpha_comes_from_pefts_settings(tmp_path, saved_by, use_rslora):
    from diffusers import FluxPipeline
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

    patterns = {"alpha_pattern": {"to_v": 3}, "rank_pattern": {"to_k": 2}, "use_rslora": use_rslora}
    config = LoraConfig(
        r=4, lora_alpha=16, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False, **patterns
    )
    model = seeded("flux1", torch.float32)
    if saved_by == "peft":
        (adapted := get_peft_model(model, config)).save_pretrained(tmp_path)
        loras, expected = [(tmp_path / "adapter_model.safetensors", 1)], adapted.merge_and_unload().state_dict()
    else:
        model.add_adapter(config)
        metadata = {"transformer_lora_adapter_metadata": config.to_dict()}
        FluxPipeline.save_lora_weights(tmp_path, get_peft_model_state_dict(model), **metadata)
        loras = [(tmp_path / "pytorch_lora_weights.safetensors", 1)]
        expected = fused_by_diffusers("flux1", loras)
    assert_merges_to(expected, seeded("flux1", torch.float32), loras, tmp_path)


@pytest.mark.parametrize("settings", [{"use_rslora": "false"}, {"alpha_pattern": [1]}, {"alpha_pattern": {"*q": 1}}])
def test_a_mistyped_setting_is_refused(shared_checkpoint, tmp_path, settings):
    tensors = {f"{TO_Q}.lora_A.weight": torch.ones(4, 256), f"{TO_Q}.lora_B.weight": torch.ones(256, 4)}
    save_file(tensors, file := tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    with pytest.raises(TrtAttnError, match=f"The {next(iter(settings))} of .*adapter_model"):
        Checkpoint.open(shared_checkpoint, loras=[file])


def test_the_bundle_keeps_its_lora_when_the_next_training_run_overwrites_it(shared_checkpoint, tmp_path, caplog):
    def train(seed):
        tensors = lora_for({"double_blocks.1.img_attn.qkv": (768, 256)}, "lora_unet_", True, alpha=2.0, seed=seed)
        save_file(tensors | lora_for({"text_model.encoder.layers.0.mlp.fc1": (8, 8)}, "lora_te1_", True), file)

    file = tmp_path / "style.safetensors"
    train(0)
    out = trt_attn.export(shared_checkpoint, tmp_path / "out", lora=f"{file}:0.75")
    assert "2 tensors of style.safetensors are for a text encoder" in caplog.text
    (record,) = json.loads((out / "manifest.json").read_text())["source"]["loras"]
    assert (record["path"], record["scale"], record["text_encoder_keys"]) == (f"model.loras/0/{file.name}", 0.75, 2)

    options = {"backend": "ort-cpu", "size": 64}
    train(1)
    assert trt_attn.compare(out, **options).passed
    moved = shutil.move(out / record["path"], tmp_path / "moved.safetensors")
    with pytest.raises(TrtAttnError, match="no longer at .*style.safetensors.*--lora FILE:0.75"):
        trt_attn.compare(out, **options)
    shutil.copy(file, out / record["path"])
    with pytest.raises(TrtAttnError, match="style.safetensors has changed since the export"):
        trt_attn.compare(out, **options)
    assert trt_attn.compare(out, lora=[(moved, 0)], **options).first_failure == "transformer_blocks.1"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            lora_for({"transformer_blocks.7.attn.to_q": (256, 256)}, "transformer."),
            "blocks.7.* matches no linear layer",
        ),
        (lora_for({"double_blocks.7.img_attn.proj": (256, 256)}, "lora_unet_", True), "matches no linear layer"),
        ({f"{TO_Q}.lora_magnitude_vector": torch.ones(25)}, "expected a length for each row or column"),
        ({f"{TO_Q}.oft_blocks": torch.ones(4, 4)}, "oft_blocks in .* is no part of a LoRA"),
        ({f"{TO_Q}.lora_mid.weight": torch.ones(4, 4)}, "lora_mid.weight in .* is no part of a LoRA"),
        ({f"{TO_Q}.lora_A.other.weight": torch.ones(4, 256)}, "are both one layer's down"),
        ({f"{TO_Q}.lokr_w1": torch.ones(4, 4)}, "lokr_w1 in .* does not go with its layer's other tensors"),
        ({f"{TO_Q}.lora_A.weight": torch.ones(5, 256)}, "has rank 4, but .* has 5"),
        (lora_for({"transformer_blocks.0.attn.to_q": (256, 256)}, "lora_unet_", True, seed=1), "two namings of one"),
        ({f"{TO_Q}.lora_B.weight": None}, "has no up tensor"),
        ({"lora_unet_img_in.alpha": torch.tensor(2.0)}, "img_in.alpha in .* has no down tensor"),
        ({f"{TO_Q}.lora_B.weight": torch.ones(3072, 4)}, r"change of \[3072, 256\], .*to_q.weight of \[256, 256\]"),
        ({f"{TO_Q}.lora_B.weight": torch.full((256, 4), torch.nan)}, "lora_B.weight in .* holds NaN or Inf"),
        ({f"{TO_Q}.alpha": torch.tensor(torch.inf)}, "alpha of .*to_q .* is inf"),
        ({f"{TO_Q}.alpha": torch.tensor(1e9)}, "to_q.weight reaches .* with its LoRAs, which overflows fp16"),
        (
            {f"{TO_Q}.lora_A.weight": None, f"{TO_Q}.lora_B.weight": None, f"{TO_Q}.bias": torch.ones(256)},
            "has nothing for the transformer",
        ),
        (
            lora_for(dict.fromkeys((f"transformer_blocks.1.attn.to_{x}" for x in "qkvx"), (256, 256)), "transformer."),
            "to_x.* matches no linear layer",
        ),
        (lora_for({"context_embedder": (256, 4096)}, "transformer."), "does not fit context_embedder.weight"),
    ],
)
def test_a_bad_lora_is_refused_by_name(shared_checkpoint, tmp_path, changes, message):
    tensors = lora_for({TO_Q: (256, 256)}, "") | changes
    save_file({key: x for key, x in tensors.items() if x is not None}, tmp_path / "lora.safetensors")
    with pytest.raises(TrtAttnError, match=message):
        checkpoint = Checkpoint.open(shared_checkpoint, loras=[tmp_path / "lora.safetensors"])
        checkpoint.tensor("transformer_blocks.0.attn.to_q.weight", torch.float16)


@given(st.text("ab é:.1", min_size=1, max_size=8), st.floats(-4, 4))
def test_file_and_scale_read_back(tmp_path_factory, name, scale):
    (path := tmp_path_factory.mktemp("lora") / f"x{name}").touch()
    assert (Lora.parse(str(path)), Lora.parse(f"{path}:{scale}")) == ((path, 1), (path, scale))
    for bad in ("0,8", "nan", ""):
        with pytest.raises(TrtAttnError, match="Cannot read the scale"):
            Lora.parse(f"{path}:{bad}")


def test_a_peft_adapter_that_is_parted_from_its_alpha(shared_checkpoint, tmp_path, caplog):
    tensors = lora_for({"transformer_blocks.0.attn.to_q": (256, 256)}, "base_model.model.")
    for name in ("style", "adapter_model"):
        save_file(tensors, tmp_path / f"{name}.safetensors")
    Checkpoint.open(shared_checkpoint, loras=[tmp_path / "style.safetensors"])
    assert "alpha is taken to equal the rank" in caplog.text
    with pytest.raises(TrtAttnError, match="keeps its alpha in adapter_config.json, and that is missing"):
        Checkpoint.open(shared_checkpoint, loras=[tmp_path / "adapter_model.safetensors"])
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 8}')
    with pytest.raises(TrtAttnError, match="may or may not be its own"):
        Checkpoint.open(shared_checkpoint, loras=[tmp_path / "style.safetensors"])


def test_a_lora_that_is_overwritten_during_the_export_is_refused(shared_checkpoint, tmp_path):
    save_file(lora_for({TO_Q: (256, 256)}, ""), file := tmp_path / "lora.safetensors")
    (adapter,) = Checkpoint.open(shared_checkpoint, loras=[file]).adapters
    save_file(lora_for({TO_Q: (256, 256)}, "", rank=5), file)
    with pytest.raises(TrtAttnError, match="changed while it was being read"):
        merged.keep(adapter, 1, tmp_path, 0)


@pytest.mark.parametrize("origin", ["header", "diffusers", "peft"])
def test_the_bundles_copy_keeps_the_alpha_and_none_of_the_trainers_paths(shared_checkpoint, tmp_path, origin):
    settings = {"lora_alpha": 8, "base_model_name_or_path": "/private/flux"}
    in_diffusers = json.dumps({f"transformer.{key}": value for key, value in settings.items()})
    header = {"header": {"lora_alpha": "8"}, "diffusers": {"lora_adapter_metadata": in_diffusers}, "peft": {}}[origin]
    tensors, file = lora_for({TO_Q: (256, 256)}, ""), tmp_path / "adapter_model.safetensors"
    save_file(tensors, file, header | {"ss_dataset_dirs": "/private/photos"})
    if origin == "peft":
        (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    (adapter,) = Checkpoint.open(shared_checkpoint, loras=[file]).adapters
    copied = tmp_path / "bundle" / merged.keep(adapter, 1, tmp_path / "bundle", 0).path
    assert not any(b"private" in kept.read_bytes() for kept in copied.parent.iterdir())
    torch.testing.assert_close(safetensors.torch.load_file(copied), tensors, rtol=0, atol=0)
    (again,) = Checkpoint.open(shared_checkpoint, loras=[copied]).adapters
    assert (again.settings.alpha, again.settings.origin) == (8, origin)


def test_an_earlier_releases_bundle_reads_the_original_unless_that_is_newer(shared_bundle, tmp_path):
    bundle, file = Bundle.open(shared_bundle), tmp_path / "lora.safetensors"
    record, exported_at = MergedLora(path=str(file), scale=1), (shared_bundle / "manifest.json").stat().st_mtime
    file.touch()
    os.utime(file, (exported_at - 5,) * 2)
    assert merged.file_of(bundle, record) == file
    os.utime(file, (exported_at + 5,) * 2)
    with pytest.raises(TrtAttnError, match="newer than the bundle"):
        merged.file_of(bundle, record)
