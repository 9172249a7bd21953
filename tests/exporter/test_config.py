"""What shapes cannot show: `--config`, markers, file names, and IP-Adapters' files."""

import json

import pytest
import torch
from safetensors.torch import save_file

import trt_attn
from tests.exporter.models import CASES, CLIP, ip_adapter, original_tensors, seeded
from tests.exporter.test_sources import assert_reads_as, converted_by_diffusers, model_of
from tests.runtime.pipelines import bare_pipeline
from trt_attn import TrtAttnError
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.checkpoint.config import read_given
from trt_attn.families import family_for
from trt_attn.formats.bundle import Bundle
from trt_attn.sizes import Size

pytestmark = pytest.mark.slow


MARKER = {"__index_timestep_zero__": torch.empty(0)}
EDIT_2511 = "qwen_image_edit_2511_4step.safetensors"


def qwen(**changes):
    return model_of("qwen", num_layers=1, num_attention_heads=1, **changes)


def saved(model, path, extra=None):
    save_file(original_tensors(model) | (extra or {}), path)
    return path


def test_a_marker_or_a_config_shows_zero_cond_t(tmp_path):
    model = qwen(zero_cond_t=True)
    assert_reads_as(saved(model, tmp_path / EDIT_2511, MARKER), model)
    file = saved(model, tmp_path / EDIT_2511)
    model.save_config(tmp_path)
    for given in (read_given(tmp_path / "config.json"), read_given(tmp_path), {"zero_cond_t": True}):
        assert_reads_as(file, model, given_config=given)
    assert_reads_as(file, qwen(), given_config={"zero_cond_t": False})


def test_an_unmarked_file_runs_from_text_and_refuses_references_until_a_config_tells(tmp_path):
    qwen(zero_cond_t=True, joint_attention_dim=8).save_config(tmp_path)  # another model's
    file = saved(qwen(), tmp_path / "qwen_image_2512_step25110.safetensors")
    assert_reads_as(file, qwen())
    family = Bundle.open(trt_attn.export(file, tmp_path / "out")).manifest.family()
    from_text = family.example_inputs(Size(64, 64), 1, 4, torch.Generator())
    with_reference = from_text | {"img_shapes": [[(1, 2, 4), (1, 2, 4)]]}
    for shapes in ([[(1, 4, 4)]], [(1, 4, 4)]):
        assert len(family.graph_inputs(from_text | {"img_shapes": shapes})["cos"]) == 20
    with pytest.raises(TrtAttnError, match="Reference images need zero_cond_t.*--config"):
        family.graph_inputs(with_reference)
    for value in (False, True):
        told = family_for(Checkpoint.open(file, given_config={"zero_cond_t": value}).config)
        assert ("modulate_index" in told.graph_inputs(with_reference)) == value


def test_a_config_in_the_header_that_contradicts_a_default_stops_the_export(tmp_path):
    header = {"config": json.dumps({"transformer": {"zero_cond_t": True}})}
    save_file(original_tensors(qwen()), file := tmp_path / "model.safetensors", header)
    with pytest.raises(TrtAttnError, match="The header of .* has zero_cond_t=true.*--config"):
        Checkpoint.open(file)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (EDIT_2511, {}, "is named like Qwen-Image-Edit-2511.*--config"),
        ("Qwen_Image_Layered.safetensors", {"use_additional_t_cond": True}, "named like Qwen-Image-Layered"),
        ("finetune.safetensors", {"use_additional_t_cond": True}, "shaped like Qwen-Image-Layered.*use_layer3d_rope"),
    ],
)
def test_a_name_that_contradicts_the_default_stops_the_export(tmp_path, name, changes, message):
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.export(saved(qwen(**changes), tmp_path / name), tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen", {"zero_cond_t": True}), ("flux3", {"rope_theta": 500}), ("flux1", {"axes_dims_rope": (32, 48, 48)})],
)
def test_so_does_a_config_beside_the_file(tmp_path, family, changes):
    file, model = saved(model_of(family), tmp_path / "model.safetensors"), seeded(family, **changes)
    model_of(family).save_config(tmp_path)
    assert_reads_as(file, model_of(family))
    model.save_config(tmp_path)
    with pytest.raises(TrtAttnError, match=f"config.json has {next(iter(changes))}=.*--config"):
        Checkpoint.open(file)
    assert_reads_as(file, model, given_config=read_given(tmp_path))


def test_a_config_allows_other_heads_and_overrides_a_folders(tmp_path):
    model = seeded("flux1", attention_head_dim=64, axes_dims_rope=(16, 24, 24))
    assert_reads_as(saved(model, tmp_path / "a.safetensors"), model, given_config={"axes_dims_rope": [16, 24, 24]})
    qwen().save_pretrained(tmp_path / "folder")
    assert_reads_as(tmp_path / "folder", qwen(zero_cond_t=True), given_config={"zero_cond_t": True})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"zero_cond": True}, "zero_cond, which is no setting of QwenImage.*Did you mean zero_cond_t"),
        ({"flow_map": True}, "flow_map, which is no setting"),
        ({"zero_cond_t": "false"}, "expected true or false"),
        ({"_class_name": "WanModel"}, "--config describes WanModel, but the checkpoint is a QwenImage"),
        ({"num_layers": 2}, "has no tensor transformer_blocks.1.*Check that --config"),
        ({"attention_head_dim": "128"}, 'attention_head_dim="128", expected a number from 0, without quotes'),
        ({"patch_size": None}, "patch_size=null, expected a number"),
        ({"axes_dims_rope": "16,56,56"}, r"expected a list of whole numbers, like \[16, 56, 56\]"),
        ({"axes_dims_rope": [64, 64]}, "diffusers rejects .* with --config"),
        ([], "holds a list, expected a JSON object. Pass the model's config.json"),
        (None, "--config .* is not a file"),
    ],
)
def test_a_bad_config_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "given.json").write_text(json.dumps(content))
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.export(saved(qwen(), tmp_path / "model.safetensors"), tmp_path / "out", config=tmp_path / "given.json")


@pytest.mark.parametrize("config", [{"zero_cond_t": True}, json.dumps({"zero_cond_t": True, "_note": "x" * 300})])
def test_settings_in_place_of_a_file_are_refused(config):
    with pytest.raises(TrtAttnError, match="or a file that holds settings like"):
        read_given(config)


def test_a_folders_setting_of_the_wrong_kind_is_named_until_a_config_replaces_it(tmp_path):
    model_of("flux3").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"eps": "1e-6"}))
    with pytest.raises(TrtAttnError, match='config.json has eps="1e-6", expected a number'):
        Checkpoint.open(tmp_path)
    assert_reads_as(tmp_path, model_of("flux3"), given_config={"eps": 1e-6})


def test_the_older_models_config_does_not_override_the_marker(tmp_path):
    qwen().save_config(tmp_path)
    with pytest.raises(TrtAttnError, match="marker for zero_cond_t, but --config sets that to false"):
        Checkpoint.open(saved(qwen(), tmp_path / "model.safetensors", MARKER), given_config=read_given(tmp_path))


def test_a_file_at_the_top_of_a_pipeline_is_checked_against_its_transformers_config(tmp_path):
    qwen(zero_cond_t=True).save_config(tmp_path / "transformer")
    with pytest.raises(TrtAttnError, match="transformer/config.json has zero_cond_t=true"):
        Checkpoint.open(saved(qwen(), tmp_path / "model.safetensors"))


def test_a_folders_unknown_key_gets_a_warning_and_its_unknown_class_an_error(tmp_path, caplog):
    qwen().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"pooled_projection_dim": 768}
    assert_reads_as(tmp_path, qwen(), given_config=config)
    (tmp_path / "config.json").write_text(json.dumps(config | {"new_switch": True}))
    assert_reads_as(tmp_path, qwen())
    assert "has new_switch, which is no setting" in caplog.text
    assert "pooled_projection_dim" not in caplog.text
    (tmp_path / "config.json").write_text(json.dumps(config | {"_class_name": "Flux9Transformer2DModel"}))
    with pytest.raises(TrtAttnError, match="describes Flux9Transformer2DModel, expected one of .*Flux3"):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize("changes", [{}, {"pos_embed_seq_len": 514}])
def test_wans_image_to_video_file_reads_as_diffusers_converts_it(tmp_path, monkeypatch, changes):
    model = seeded("wan", num_attention_heads=1, in_channels=36, **CLIP, **changes)
    tensors = original_tensors(model)
    assert {"img_emb.proj.4.bias", "blocks.1.cross_attn.norm_k_img.weight"} < tensors.keys()
    converted = converted_by_diffusers("wan", tensors, monkeypatch)
    if changes:  # diffusers has no name for the first and last frame's positions.
        converted["condition_embedder.image_embedder.pos_embed"] = converted.pop("img_emb.emb_pos")
    torch.testing.assert_close(converted, model.state_dict(), rtol=0, atol=0)
    assert_reads_as(saved(model, tmp_path / "model.safetensors"), model)


def test_flux3s_training_heads_are_left_out(tmp_path):
    model = seeded("flux3", flow_map=False, cond_in_channels=64)
    assert_reads_as(saved(model, tmp_path / "model.safetensors", {"repa_projectors.0.weight": torch.ones(2)}), model)


def xlabs_file(model, path, seed=0):
    parts = ip_adapter(model, seed)
    tensors = {f"ip_adapter_proj_model.{key}": x.float() for key, x in parts["image_proj"].items()}
    for key, x in parts["ip_adapter"].items():
        index, layer, part = key.split(".")
        tensors[f"double_blocks.{index}.processor.ip_adapter_double_stream_{layer[3]}_proj.{part}"] = x.float()
    save_file(tensors, path)
    return path


def test_ip_adapters_files_read_as_diffusers_loads_them(exported, tmp_path):
    model = seeded("flux1", **CASES["ip adapters"][1] | {"ip_adapters": 0})
    model.save_pretrained(tmp_path / "base")
    files = [xlabs_file(model, tmp_path / f"{seed}.safetensors", seed) for seed in range(2)]
    bare_pipeline("FluxPipeline", transformer=model).load_ip_adapter(
        str(tmp_path), [file.name for file in files], image_encoder_pretrained_model_name_or_path=None
    )
    checkpoint = Checkpoint.open(tmp_path / "base", ip_adapter_files=files)
    found = {name: checkpoint.tensor(name, torch.bfloat16) for name in checkpoint.tensors}
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=0)
    assert checkpoint.dtype(checkpoint.tensors) == "bf16"
    assert family_for(checkpoint.config).ip_adapters == exported("ip adapters").manifest.family().ip_adapters


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("flux1", {"num_layers": 1}, "has 8 tensors, expected 12.*trained for it"),
        ("flux1", {"num_attention_heads": 1}, r"\[128, 48\], expected \[256, 48\]. Use an IP-Adapter that was trained"),
        ("chroma", {}, "--ip-adapter is for FLUX.1"),
    ],
)
def test_another_models_ip_adapter_is_refused(tmp_path, family, changes, message):
    model_of(family).save_pretrained(tmp_path / "base")
    file = xlabs_file(seeded("flux1", **changes), tmp_path / "adapter.safetensors")
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.export(tmp_path / "base", tmp_path / "out", ip_adapter=file)
