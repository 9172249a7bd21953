"""Every form of a checkpoint reads as the clean folder does. An export depends on nothing else."""

import json
import shutil
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from tests.exporter.models import CONFIGS, original_tensors, seeded
from trt_attn import TrtAttnError
from trt_attn.exporter import checkpoint as reader
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.options import checked_options
from trt_attn.exporter.pipeline import check_left_out
from trt_attn.exporter.pytorch_model import checked_model
from trt_attn.families import family_for

model_of = cache(seeded)
QKV = "double_blocks.1.img_attn.qkv"


def assert_reads_as(source, model, state=None, **options):
    checkpoint, state = Checkpoint.open(source, **options), state or model.state_dict()
    rebuilt = checked_model(checkpoint, family_for(checkpoint.config), torch.bfloat16)
    public = [{key: value for key, value in each.config.items() if key[0] != "_"} for each in (rebuilt, model)]
    assert (type(rebuilt), json.dumps(public[0], sort_keys=True)) == (
        type(model),
        json.dumps(public[1], sort_keys=True),
    )
    for name, tensor in state.items():
        assert torch.equal(checkpoint.tensor(name, tensor.dtype), tensor), name
    return checkpoint


def converted_by_diffusers(family, tensors, monkeypatch):
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    split = torch.split
    with monkeypatch.context() as patch:  # The converters have FLUX.1-dev's width written into them.
        patch.setattr(torch, "split", lambda x, sizes, dim: split(x, [n * len(x) // sum(sizes) for n in sizes], dim))
        return SINGLE_FILE_LOADABLE_CLASSES[CONFIGS[family][0]]["checkpoint_mapping_fn"](dict(tensors))


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("bundled", [False, True])
def test_a_single_file_reads_as_diffusers_converts_it(tmp_path, monkeypatch, family, prefix, bundled):
    model = model_of(family)
    tensors = original_tensors(model)
    torch.testing.assert_close(converted_by_diffusers(family, tensors, monkeypatch), model.state_dict(), rtol=0, atol=0)
    others = {"text_encoders.clip_l.position_ids": torch.arange(7), "vae.decoder.conv_in.weight": torch.ones(2, 2)}
    save_file({prefix + key: x for key, x in tensors.items()} | (others if bundled else {}), tmp_path / "a b é.sft")
    checkpoint = assert_reads_as(tmp_path / "a b é.sft", model)
    assert checkpoint.dtype(checkpoint.tensors) == "bf16"


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("flux1", {"guidance_embeds": False}),
        ("flux1", {"in_channels": 384, "out_channels": 64}),
        ("flux2", {"guidance_embeds": False, "mlp_ratio": 2.5}),
    ],
    ids=["schnell", "fill", "klein"],
)
@pytest.mark.parametrize("naming", ["comfy", "diffusers"])
def test_the_configuration_is_inferred(tmp_path, family, changes, naming):
    model = seeded(family, **changes)
    comfy = {key.replace("_norm.scale", "_norm.weight"): x for key, x in original_tensors(model).items()}
    save_file(comfy if naming == "comfy" else model.state_dict(), tmp_path / "model.safetensors")
    assert_reads_as(tmp_path / "model.safetensors", model)


@pytest.mark.parametrize(
    ("dtype", "scale_name", "by_row"),
    [
        (torch.float8_e4m3fn, None, False),
        (torch.float8_e5m2, None, False),
        (torch.float8_e4m3fn, "scale_weight", False),
        (torch.float8_e4m3fn, "weight_scale", True),
    ],
)
def test_fp8_is_widened(tmp_path, monkeypatch, dtype, scale_name, by_row):
    monkeypatch.setattr(reader, "_CHUNK", 50_000)
    model, stored, meant = model_of("flux1"), {"scaled_fp8": torch.empty(0, dtype=dtype)}, {}
    for key, x in original_tensors(model).items():
        scale = torch.tensor(1.0)
        if scale_name and x.ndim == 2:
            scale = (x.float().abs().amax(1, keepdim=True) if by_row else x.float().abs().max()) / 448
            layer = key.removesuffix("weight")
            stored |= {layer + scale_name: scale, f"{layer}input_scale": torch.tensor(3.0)}
        stored[key] = (x / scale).to(dtype)
        meant[key] = (stored[key].float() * scale).bfloat16()
    save_file(stored, tmp_path / "fp8.safetensors")
    checkpoint = assert_reads_as(
        tmp_path / "fp8.safetensors", model, converted_by_diffusers("flux1", meant, monkeypatch)
    )
    assert checkpoint.dtype(checkpoint.tensors) == "bf16"


@pytest.mark.parametrize("shard_size", ["8MB", "1GB"])
def test_variants(tmp_path, shard_size):
    half, plain = model_of("flux1", torch.float16), model_of("flux1")
    half.save_pretrained(tmp_path / "transformer", variant="fp16", max_shard_size=shard_size)
    assert assert_reads_as(tmp_path, half).variant == "fp16"
    plain.save_pretrained(tmp_path / "transformer")
    assert_reads_as(tmp_path / "transformer", plain)
    assert_reads_as(tmp_path, half, variant="fp16")
    with pytest.raises(TrtAttnError, match="diffusion_pytorch_model.ema.safetensors is missing"):
        Checkpoint.open(tmp_path, "ema")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_as_windows_saves_it(tmp_path, encoding):
    (model := model_of("flux1")).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"trained_by": "Zoë", "self": 1}
    text = json.dumps(config, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert_reads_as(tmp_path, model)


@pytest.mark.parametrize("spelling", ["bf16", "BF16", "bfloat16", " BFloat16", torch.bfloat16])
def test_dtype_spellings(spelling):
    options = checked_options(spelling, spelling, False, False)
    assert (options.dtype, options.precision) == ("bf16", "bf16")


@given(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]), st.lists(st.floats(width=32), min_size=1))
def test_the_fast_finite_check_agrees_with_pytorch(dtype, values):
    for x in (tensor := torch.tensor(values).to(dtype), -tensor, tensor.nan_to_num()):
        assert reader._finite(x) == x.isfinite().all()


def single_file(**changes):
    def write(path):
        tensors = (
            original_tensors(model_of("flux1")) | {QKV + key: x for key, x in changes.pop("qkv", {}).items()} | changes
        )
        save_file({key: x for key, x in tensors.items() if x is not None}, path)

    return write


def content(data):
    return lambda path: path.write_bytes(data)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 23802932552\n"


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (content(b"GGUF\3\0\0\0\1" + bytes(16)), "model.safetensors is a truncated or damaged GGUF file"),
        (content(POINTER), "model.safetensors is a Git LFS pointer.*git lfs pull"),
        (lambda path: torch.save({}, path), "model.safetensors is a pickle file"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "is a pickle file"),
        (content((1 << 25).to_bytes(8, "little") + b"{}"), "header of 33,554,432 bytes; the limit is 16,777,216"),
        (content(b"<!DOCTYPE html>"), "not a safetensors file"),
        (lambda path: save_file({"a.lora_A.weight": torch.ones(1)}, path), "is a LoRA.*--lora"),
        (lambda path: save_file({"decoder.weight": torch.ones(1)}, path), "holds none of .*decoder.weight"),
        (single_file(qkv={".weight": torch.ones(768, 8)}), rf"{QKV}.weight in .* \[256, 8\], expected \[256, 256\]"),
        (single_file(qkv={".weight": torch.ones(767, 256)}), f"{QKV}.weight in .* has 767 rows"),
        (single_file(qkv={".weight": torch.ones(768, 128, dtype=torch.uint8)}), f"{QKV}.weight in .* is U8"),
        (single_file(qkv={".weight": torch.full((768, 256), -torch.inf)}), f"{QKV}.weight in .* holds NaN or Inf"),
        (single_file(qkv={".weight_scale": torch.tensor(torch.nan)}), f"{QKV}.weight in .* holds NaN or Inf"),
        (single_file(qkv={".weight_scale": torch.ones(6, 2)}), "not scaled by blocks"),
        (single_file(qkv={".bias": None}), "has no tensor transformer_blocks.1.attn.to_q.bias"),
        (single_file(**{"img_in.weight": None}), "has no tensor for x_embedder.weight"),
        (single_file(**{"double_blocks.99999999.img_mlp.0.bias": torch.ones(1)}), "num_layers is 100000000.*up to 256"),
        (single_file(**{"double_blocks.0.img_attn.norm.query_norm.scale": torch.ones(64)}), "heads are 64 wide"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, write, message):
    write(tmp_path / "model.safetensors")
    with pytest.raises(TrtAttnError, match=message):
        assert_reads_as(tmp_path / "model.safetensors", model_of("flux1"))


def test_a_bad_folder_is_refused_by_name(checkpoint):
    shard = min(checkpoint.glob("*.safetensors"))
    with pytest.raises(TrtAttnError, match="is one part of a model. Pass its folder"):
        Checkpoint.open(shard)
    shard.write_bytes(POINTER)
    with pytest.raises(TrtAttnError, match=f"{shard.name} is a Git LFS pointer"):
        Checkpoint.open(checkpoint)
    (pickled := checkpoint / "pickled").mkdir()
    torch.save({}, pickled / "diffusion_pytorch_model.bin")
    with pytest.raises(TrtAttnError, match="has no config.json. To export a single file, pass the file"):
        Checkpoint.open(pickled)
    shutil.copy(checkpoint / "config.json", pickled)
    with pytest.raises(TrtAttnError, match="diffusion_pytorch_model.bin is a pickle file"):
        Checkpoint.open(pickled)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        (
            "flux1",
            lambda all: {f"{p}.{key}": x.clone() for p in ("ema", "model") for key, x in all.items()},
            "the model twice",
        ),
        (
            "flux1",
            lambda all: {key: x for key, x in all.items() if "single" not in key},
            "no blocks for num_single_layers",
        ),
    ],
)
def test_an_ambiguous_or_partial_single_file_is_refused(tmp_path, family, change, message):
    save_file(change(original_tensors(model_of(family))), tmp_path / "model.safetensors")
    with pytest.raises(TrtAttnError, match=message):
        Checkpoint.open(tmp_path / "model.safetensors")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_weight_without_a_scale_is_read_if_it_was_cast_and_refused_if_it_was_scaled(tmp_path, dtype):
    tensors = original_tensors(model_of("flux1"))
    scaled = tensors[f"{QKV}.weight"].float()
    tensors[f"{QKV}.weight"] = (scaled / scaled.abs().max() * torch.finfo(dtype).max).to(dtype)
    tensors["img_in.weight"] = tensors["img_in.weight"].to(dtype)
    save_file(tensors, tmp_path / "model.safetensors")
    checkpoint = Checkpoint.open(tmp_path / "model.safetensors")
    assert checkpoint.tensor("x_embedder.weight", torch.float32).equal(tensors["img_in.weight"].float())
    with pytest.raises(TrtAttnError, match=f"{QKV}.weight in .* reaches .* but has no weight_scale"):
        for name in checkpoint.tensors:
            checkpoint.tensor(name, torch.float32)


def test_a_second_model_in_the_pipeline_is_pointed_out(tmp_path, caplog):
    for name in ("transformer", "transformer_2"):
        model_of("wan").save_pretrained(tmp_path / name)
    check_left_out(Checkpoint.open(tmp_path), [], tmp_path / "out", has_second_loras=False)
    assert "add --components transformer_2" in caplog.text


def test_wan_takes_a_timestep_that_is_repeated_for_each_token():
    wan, timesteps = (
        family_for(model_of("wan").config | {"_class_name": CONFIGS["wan"][0]}),
        torch.tensor([[5.0] * 3, [7.0] * 3]),
    )
    latents = {"hidden_states": torch.ones(2, 16, 3, 2, 2)}
    assert wan.graph_inputs(latents | {"timestep": timesteps})["timestep"].tolist() == [5, 7]
    with pytest.raises(TrtAttnError, match="a value for each token"):
        wan.graph_inputs(latents | {"timestep": timesteps.T})
