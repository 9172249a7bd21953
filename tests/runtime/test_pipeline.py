"""`export --components` and `load_pipeline`, against diffusers' own pipelines."""

import copy
import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import trt_attn
from tests.exporter.models import seeded
from tests.exporter.test_lora import lora_for
from tests.exporter.text_encoders import save_pipeline
from tests.formats.edits import edit_json
from tests.runtime.pipelines import pipeline
from tests.runtime.test_text_encoder_loras import LAYERS, assert_changed_by, lora
from tests.seeded_models import seeding
from tests.tools.shape_reader import read
from trt_attn import TrtAttnError
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.origin import Origin
from trt_attn.exporter.pipeline import PipelineExport, check_left_out
from trt_attn.families.pipelines import run_seeded
from trt_attn.formats import bundle as bundles
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.components import graphs
from trt_attn.ops.accuracy import relative_error

pytestmark = pytest.mark.slow

CALL = {"prompt": "a red circle", "height": 64, "width": 64, "num_inference_steps": 20, "max_sequence_length": 16}


@pytest.fixture(scope="module")
def ours(pipeline_bundle):
    return trt_attn.load_pipeline(pipeline_bundle, backend="ort-cpu")


@pytest.fixture(scope="module")
def theirs(trained_pipeline):
    return diffusers.FluxPipeline.from_pretrained(trained_pipeline, dtype=torch.bfloat16)


def psnr(found, expected):
    return -10 * np.log10(np.square(found - expected).mean())


def test_a_bundle_of_all_components_draws_without_its_source(pipeline_bundle, theirs, tmp_path):
    """The limit is 10 dB below that of the transformer's bundle alone."""
    moved = shutil.copytree(pipeline_bundle, tmp_path / "moved")
    for file in (moved / "components.json", moved / "manifest.json"):
        file.write_text(file.read_text().replace("trained pipeline", "gone"))
    pipe = trt_attn.load_pipeline(moved, backend="ort-cpu")
    assert type(pipe) is diffusers.FluxPipeline
    assert {getattr(pipe, name).backend for name in ("transformer", *LAYERS, "vae")} == {"ort-cpu"}
    image = run_seeded(pipe, CALL, 0)
    assert read(Image.fromarray((255 * image).round().astype(np.uint8))) == "a red circle"
    assert psnr(image, run_seeded(theirs, CALL, 0)) > 47


@torch.no_grad()
def test_the_vae_encodes_and_decodes_in_tiles(ours, theirs):
    def round_trip(vae, pixels, tile):
        vae = copy.deepcopy(vae)
        vae.use_tiling, vae.tile_sample_min_size, vae.tile_latent_min_size = True, tile, tile // 8
        return vae.decode(vae.encode(pixels).latent_dist.mode()).sample

    image = torch.from_numpy(run_seeded(theirs, CALL | {"width": 80}, 0)).permute(2, 0, 1)[None]
    pixels = (2 * image - 1).bfloat16()
    whole, tiled = (round_trip(theirs.vae, pixels, tile) for tile in (128, 32))
    assert 3 * relative_error(round_trip(ours.vae, pixels, 32), tiled) < relative_error(whole, tiled)


def test_an_output_that_the_pipeline_does_not_read_is_refused_by_name(ours):
    result = ours.text_encoder(torch.zeros(1, 77, dtype=torch.int64), output_hidden_states=False)
    assert result[1] is result.pooler_output
    for use in (lambda: result[0] + 1, lambda: torch.stack([result.last_hidden_state]), lambda: result[0].shape):
        with pytest.raises(TrtAttnError, match="The output last_hidden_state was left out"):
            use()


def test_another_call_is_refused_with_advice_that_suits_a_component(ours):
    ids = torch.zeros(1, 77, dtype=torch.int64)
    for call in ({"input_ids": ids[:, :5]}, {"input_ids": ids, "attention_mask": ids}):
        with pytest.raises(TrtAttnError, match="or leave this model out of --components"):
            ours.text_encoder(**call, output_hidden_states=False)


@pytest.mark.parametrize("name", ["components.json", "tokenizer"])
def test_an_incomplete_copy_is_refused(pipeline_bundle, tmp_path, name):
    """Without its index, the bundle would otherwise run the source's PyTorch models."""
    folder = shutil.copytree(pipeline_bundle, tmp_path / "copy", ignore=shutil.ignore_patterns(name))
    with pytest.raises(TrtAttnError, match=f"{name} is missing"):
        trt_attn.load_pipeline(folder, backend="ort-cpu")


def test_a_swapped_lora_for_an_exported_text_encoder_is_refused(ours, theirs):
    tensors = {"text_encoder_2.encoder.block.0.layer.0.SelfAttention.v.lora_A.weight": torch.ones(4, 4)}
    tensors |= {key.replace("lora_A", "lora_B"): x for key, x in tensors.items()}
    with pytest.raises(TrtAttnError, match="text_encoder_2 is a bundle"):
        ours.load_lora_weights(tensors)


def planned(source, folder, precision, quantize):
    origin = Origin(source, Checkpoint.open(source), None, True, [], [])
    return PipelineExport(origin.pipeline, origin.checkpoint, "all", folder, precision, quantize, origin.learn)


def test_ranges_follow_the_size_the_batch_and_the_prompt(pipeline_bundle):
    def largest(graph):
        bounds = graph.manifest.source.ranges.bounds("256x512..1024x768", "2..3", "8..100")
        (spec,) = graph.manifest.inputs.values()
        return [spec.sized({name: sizes[point] for name, sizes in bounds.items()}) for point in (0, 2)]

    found = {
        name: largest(graph) for name, graph in graphs(Bundle.open(pipeline_bundle)).items() if name != "transformer"
    }
    clip, channels = found["text_encoder"][0][1], found["vae.decoder"][0][1]
    assert found == {
        "text_encoder": [(1, clip), (3, clip)],
        "text_encoder_2": [(1, 1), (3, 100)],
        "vae.decoder": [(1, channels, 1, 1), (1, channels, 128, 128)],
        "vae.encoder": [(1, 3, 8, 8), (1, 3, 1024, 1024)],
    }


def test_the_rest_come_from_the_source_and_a_lora_reaches_both_kinds_once(shared_pipeline, tmp_path):
    source = shutil.copytree(shared_pipeline, tmp_path / "source")
    theirs = diffusers.FluxPipeline.from_pretrained(source, dtype=torch.float32)
    encoders = {name: getattr(theirs, name) for name in LAYERS}
    save_file(lora(encoders), file := tmp_path / "lora.safetensors")
    bundle = trt_attn.export(source, tmp_path / "bundle", components="text_encoder_2", dtype="fp32", lora=[(file, 0.5)])
    shutil.rmtree(source / "text_encoder_2")
    pipe = trt_attn.load_pipeline(bundle, backend="ort-cpu")
    assert [hasattr(getattr(pipe, name), "backend") for name in (*LAYERS, "vae")] == [False, True, False]
    assert_changed_by(pipe, encoders, 0.5)
    assert np.isfinite(run_seeded(pipe, CALL | {"num_inference_steps": 1}, 0)).all()
    shutil.rmtree(source)
    with pytest.raises(TrtAttnError, match="bundle has no text_encoder, and .* is gone"):
        trt_attn.load_pipeline(bundle, backend="ort-cpu")


@torch.no_grad()
def test_a_language_model_is_traced_once_and_ends_at_the_last_layer_that_is_read(tmp_path, monkeypatch):
    from transformers.models.mistral.modeling_mistral import MistralMLP

    theirs = save_pipeline("flux2 dev", tmp_path / "source").text_encoder.float()
    forward, lengths = MistralMLP.forward, []
    monkeypatch.setattr(MistralMLP, "forward", lambda mlp, x: lengths.append(x.shape[1]) or forward(mlp, x))
    bundle = trt_attn.export(tmp_path / "source", tmp_path / "bundle", components="text_encoder", dtype="fp32")
    assert sum(isinstance(length, torch.SymInt) for length in lengths) == 1
    stages = Bundle.open(bundle / "text_encoder").manifest.stages
    assert [stage.path for stage in stages if stage.kind == "block"][-1] == "model.language_model.layers.29"

    ours = trt_attn.load_pipeline(bundle, backend="ort-cpu")
    for side in ("left", "right"):
        call = ours.tokenizer(["a boat", "two red boats"], padding=True, padding_side=side, return_tensors="pt")
        found, expected = (
            model(**call, output_hidden_states=True, use_cache=False).hidden_states
            for model in (ours.text_encoder, theirs)
        )
        assert max(relative_error(found[layer], expected[layer]) for layer in (10, 20, 30)) < 1e-5
    with pytest.raises(TrtAttnError, match="The output hidden_states.31 was left out"):
        ours(**CALL, text_encoder_out_layers=(10, 20, 31))


@torch.no_grad()
def test_a_text_encoder_is_quantised_only_by_its_name(tmp_path):
    theirs = save_pipeline("qwen", source := tmp_path / "source")
    plain = planned(source, tmp_path / "bundle", "fp32", "fp8,*.to_q=none")
    assert plain.rules["transformer"] == (["fp32"], ["fp8", "*.to_q=none"])
    assert plain.rules["text_encoder"] == plain.rules["vae"] == (["fp32"], [])

    rules = "text_encoder=int8,text_encoder.*.down_proj=none"
    bundle = trt_attn.export(source, tmp_path / "bundle", components="text_encoder", quantize=rules)
    transformer, encoder = (graph.manifest for graph in graphs(Bundle.open(bundle)).values())
    assert transformer.formats() == []
    quantized = {layer.rpartition(".")[2] for linear in encoder.linears() for layer in linear.layers}
    assert quantized == {"q_proj", "o_proj", "gate_proj", "up_proj"}  # K and V are too narrow.
    ours = trt_attn.load_pipeline(bundle, backend="ort-cpu")
    found, expected = (pipe.encode_prompt(["a boat", "two red boats"])[0] for pipe in (ours, theirs))
    assert relative_error(found, expected) < 0.02


def test_a_vae_with_a_frame_cache_decodes_and_encodes_in_tiles(tmp_path):
    theirs = pipeline("qwen").to(torch.float32)
    with seeding():
        sizes = {"base_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 0, "temperal_downsample": [False]}
        theirs.register_modules(vae=diffusers.AutoencoderKLQwenImage(**sizes).eval())
    theirs.save_pretrained(tmp_path / "source")
    ours = trt_attn.load(trt_attn.export(tmp_path / "source", tmp_path / "bundle", components="vae") / "vae")
    pixels = torch.rand(2, 3, 1, 20, 28, generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def round_trip(vae):
        return vae.decode(vae.encode(pixels).latent_dist.mode()).sample

    assert relative_error(round_trip(ours), round_trip(theirs.vae)) < 1e-4
    for vae in (ours, theirs.vae):
        vae.enable_tiling(16, 16, 12, 12)
    assert relative_error(round_trip(ours), round_trip(theirs.vae)) < 1e-4


def test_a_video_vae_that_stays_in_pytorch_is_fp32(exported, tmp_path):
    (theirs := pipeline("wan")).save_pretrained(tmp_path / "source")
    folder = shutil.copytree(exported("wan").path, tmp_path / "bundle")
    edit_json(folder / "manifest.json", lambda x: x["source"].update(path=f"{tmp_path}/source/transformer"))
    ours = trt_attn.load_pipeline(folder, backend="ort-cpu")
    assert (ours.vae.dtype, ours.text_encoder.dtype) == (torch.float32, theirs.transformer.dtype)
    assert ours.text_encoder.dtype != torch.float32


def test_a_second_transformer_takes_the_later_steps_with_its_own_lora(tmp_path, caplog):
    first, second = (seeded("wan", torch.float32, num_layers=1) for _ in range(2))
    second.proj_out.weight.data *= -1
    parts = pipeline("wan").to(torch.float32).components | {"transformer": first, "transformer_2": second}
    (theirs := diffusers.WanPipeline(**parts, boundary_ratio=0.7)).save_pretrained(tmp_path / "source")
    file = tmp_path / "low noise.safetensors"
    save_file(lora_for({"blocks.0.attn1.to_v": second.blocks[0].attn1.to_v.weight.shape}, "transformer."), file)
    options = {"output": tmp_path / "bundle", "lora": f"transformer_2={file}:0.5"}
    with pytest.raises(TrtAttnError, match="A --lora is for transformer_2, which is not exported"):
        trt_attn.export(tmp_path / "source", **options)
    bundle = trt_attn.export(tmp_path / "source", **options, components="transformer_2")
    ours = trt_attn.load_pipeline(bundle, backend="ort-cpu")
    assert ours.transformer_2.backend == "ort-cpu"
    assert "second transformer" not in caplog.text
    call = CALL | {"num_inference_steps": 3, "num_frames": 5, "height": 32, "width": 32}
    without_lora = run_seeded(theirs, call, 0)
    theirs.load_lora_weights(file, adapter_name="low", load_into_transformer_2=True)
    second.set_adapters("low", 0.5)
    expected = run_seeded(theirs, call, 0)
    assert psnr(run_seeded(ours, call, 0), expected) > 80 > psnr(without_lora, expected)
    theirs.transformer_2 = first
    assert psnr(run_seeded(theirs, call, 0), expected) < 50


def test_a_bundle_of_the_transformer_alone(trained_bundle, shared_bundle, theirs):
    pipe = trt_attn.load_pipeline(trained_bundle, backend="ort-cpu")
    assert psnr(run_seeded(pipe, CALL, 0), run_seeded(theirs, CALL, 0)) > 47
    with pytest.raises(TrtAttnError, match="holds one model, and no pipeline is found"):
        trt_attn.load_pipeline(shared_bundle)


def test_a_new_export_removes_the_old_components_and_keeps_unchanged_engines(pipeline_bundle, trained_bundle, tmp_path):
    folder = shutil.copytree(pipeline_bundle, tmp_path / "bundle")
    engine = folder / "vae/model.graphs/1/tensorrt-sm_89.engine"
    notes = folder / "notes.txt", folder / "vae/notes.txt"
    for file in (engine, *notes):
        file.write_text("kept")
    with bundles.replacing(folder) as content:
        shutil.copytree(pipeline_bundle, content, dirs_exist_ok=True)
    assert all(file.read_text() == "kept" for file in (engine, *notes))
    with bundles.replacing(folder) as content:
        shutil.copytree(trained_bundle, content, dirs_exist_ok=True)
    files = {path for path in folder.rglob("*") if path.is_file()}
    assert files == {*notes, *(folder / path.name for path in trained_bundle.iterdir())}


def test_an_export_names_the_components_that_it_will_remove(pipeline_bundle, trained_pipeline, caplog):
    check_left_out(Checkpoint.open(trained_pipeline), ["vae"], pipeline_bundle, has_second_loras=False)
    assert "will remove text_encoder, text_encoder_2 from" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": "vae,t5"}, "no model 't5'. Use all, or any of: text_encoder, text_encoder_2, vae"),
        ({"components": "vae", "quantize": "text_encoder=fp8"}, "text_encoder, which is not exported"),
        ({"components": ["text_encoder", "vae"]}, "vae is not part of a bundle, and --components needs that name"),
    ],
)
def test_refusals_lose_nothing(trained_pipeline, bundle, options, message):
    (bundle / "vae").mkdir()
    (bundle / "vae/mine").touch()
    before = sorted(bundle.rglob("*"))
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.export(trained_pipeline, bundle, **options)
    assert sorted(bundle.rglob("*")) == before


@pytest.mark.parametrize(
    ("rule", "message"),
    [("vae=fp8", "Cannot quantise vae"), ("text_encoder=fp9", "fp9"), ("text_encoder.nope=fp8", "matches no layer")],
)
def test_a_components_bad_rule_is_refused_before_any_work(trained_pipeline, tmp_path, rule, message):
    with pytest.raises(TrtAttnError, match=message):
        planned(trained_pipeline, tmp_path, None, rule)


def test_a_model_alone_has_no_components(shared_checkpoint, tmp_path):
    with pytest.raises(TrtAttnError, match="--components needs a whole pipeline's folder"):
        trt_attn.export(shared_checkpoint, tmp_path / "bundle", components="all")


def test_a_component_that_cannot_be_exported_is_named(trained_pipeline, tmp_path):
    import transformers

    source = shutil.copytree(trained_pipeline, tmp_path / "source")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**sizes))
    model.save_pretrained(source / "image_encoder")
    index = json.loads((source / "model_index.json").read_text())
    (source / "model_index.json").write_text(
        json.dumps(index | {"image_encoder": ["transformers", type(model).__name__]})
    )
    with pytest.raises(
        TrtAttnError, match="Cannot export image_encoder: .* --components text_encoder,text_encoder_2,vae"
    ):
        trt_attn.export(source, tmp_path / "bundle", components="all")
    assert not (tmp_path / "bundle").exists()
