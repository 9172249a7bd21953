"""`build`, `compare`, `bench` and `deploy` on a bundle that holds a whole pipeline."""

import io
import json
import logging
import shutil

import numpy as np
import pytest
import torch
from rich.console import Console
from safetensors.torch import save_file

import trt_attn
from tests.comparison.faults import change_weight, failures
from tests.exporter.test_more_examples import Gated, export_gated, randn
from tests.formats.edits import edit_json, forget_digests
from tests.runtime.stand_ins import Cuda, add_engine, pretend_tensorrt
from tests.serving.client import draw, worker_for
from trt_attn import TrtAttnError
from trt_attn.backends.tensorrt import timing_cache
from trt_attn.deployment import contents
from trt_attn.deployment.copies import Copies
from trt_attn.families.pipelines import run_seeded
from trt_attn.formats import engines, repository
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.components import graphs
from trt_attn.serving.image_generator import ImageGenerator
from trt_attn.tools.bench import image as image_timing
from trt_attn.tools.bench import step

pytestmark = pytest.mark.slow

OTHERS = {"text_encoder", "text_encoder_2", "vae.decoder", "vae.encoder"}
RANGES = {"size": "32..64", "batch": 1, "text_tokens": "1..16"}
CALL = {"prompt": "a red circle", "width": 64, "height": 48, "num_inference_steps": 2, "max_sequence_length": 16}


@pytest.fixture
def bundle(pipeline_bundle, tmp_path):
    return shutil.copytree(pipeline_bundle, tmp_path / "bundle", symlinks=True)


def lose_source(bundle):
    edit_json(bundle / "components.json", lambda index: index.update(source="/gone"))
    edit_json(bundle / "manifest.json", lambda manifest: manifest["source"].update(path="/gone/transformer"))


def change_decoder(bundle):
    """Turn the red channel over, so that an image shows whether the bundle's decoder made it."""
    decoder = graphs(Bundle.open(bundle))["vae.decoder"]
    (name,) = (name for name in decoder.shared_model.graph.initializers if name.endswith("conv_out.weight"))
    change_weight(name, lambda weight: weight[0].neg_())(decoder.path)
    forget_digests(decoder.path)


def test_one_build_gives_every_graph_an_engine_that_the_pipeline_runs(bundle, monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO, "trt_attn")
    monkeypatch.setattr(timing_cache, "path_for", lambda toolchain: tmp_path / "timings")
    world = pretend_tensorrt(monkeypatch, cuda := Cuda(monkeypatch))
    options = RANGES | {"attention": "stock"}

    cuda.free_bytes = 4 * 10**9  # enough for the builder and any one engine, but not for the VAE's largest image
    with pytest.raises(TrtAttnError, match="This pipeline needs .* for the VAE.* build with --size"):
        trt_attn.build(bundle, **options | {"size": "32..8192"})
    assert not world.built

    assert trt_attn.build(bundle, **options).parent == bundle
    for _ in range(2):
        assert [len(engines.stored(graph)) for graph in graphs(Bundle.open(bundle)).values()] == [1] * len(world.built)
        trt_attn.build(bundle, **options)
    for name in ("text_encoder_2", "vae"):  # Their examples have a batch of 2, and 64 tokens.
        report = trt_attn.compare(bundle / name, backend="tensorrt")
        assert report.passed and report.complete
    expected = run_seeded(trt_attn.load_pipeline(bundle, backend="ort-cpu"), CALL, 0)
    pipe = trt_attn.load_pipeline(bundle, backend="tensorrt")
    np.testing.assert_allclose(run_seeded(pipe, CALL, 0), expected, atol=0.05)
    latents = torch.ones(3, pipe.vae.config.latent_channels, 4, 4, dtype=pipe.vae.dtype)
    assert len(pipe.vae.decode(latents).sample) == 3  # The VAE's engines take one image at a time.
    strip = CALL | {"width": 96, "height": 32}  # Its area is within the transformer's range.
    with pytest.raises(TrtAttnError, match="A side of 96 is too long for the VAE's engine, which covers .* up to 64"):
        run_seeded(pipe, strip, 0)
    pipe.vae.use_tiling, pipe.vae.tile_sample_min_size, pipe.vae.tile_latent_min_size = True, 64, 8
    assert run_seeded(pipe, strip, 0).shape == (32, 96, 3)
    with pytest.raises(TrtAttnError, match="is 17, but the engine .* covers 1..16"):
        pipe.text_encoder_2(torch.zeros(1, 17, dtype=torch.int64), output_hidden_states=False)


def test_compare_reports_on_each_component_and_draws_with_them(bundle, tmp_path):
    change_decoder(bundle)
    files = {"json": tmp_path / "report.json", "html": tmp_path / "report.html"}
    report = trt_attn.compare(bundle, backend="ort-cpu", size=64, prompt="a red circle", steps=2, **files)
    assert {part.name: part.passed for part in report.components} == {name: name != "vae.decoder" for name in OTHERS}
    assert not report.passed and report.complete and report.remedy
    assert {layer.component for layer in report.layers if not layer.passed} == {"vae.decoder"}
    assert report.first_failure.startswith("vae.decoder")
    (result,) = report.images
    red, green, blue = np.abs(result.bundle_pixels.astype(int) - result.pytorch_pixels).mean((0, 1, 2))
    assert red > 10 * max(green, blue, 1)
    stored = json.loads(files["json"].read_text())
    assert not stored["passed"] and {part["name"] for part in stored["components"]} == OTHERS
    assert all(name in files["html"].read_text() for name in OTHERS)


def test_compare_names_the_layer_of_a_text_encoder_whose_source_has_moved(bundle, trained_pipeline):
    lose_source(bundle)
    change_weight("encoder.layers.0.mlp.fc2.weight", lambda weight: weight[3].neg_())(bundle / "text_encoder")
    report = trt_attn.compare(bundle / "text_encoder", backend="ort-cpu", source=trained_pipeline)
    assert failures(report) == [("encoder.layers.0", "weights"), ("encoder.layers.0", "block")]
    with pytest.raises(TrtAttnError, match="/gone has no model_index.json"):
        trt_attn.compare(bundle / "text_encoder", backend="ort-cpu")


@pytest.mark.parametrize("name", ["components.json", "scheduler/scheduler_config.json", "vae/manifest.json"])
def test_no_report_replaces_a_components_file(bundle, name):
    for command in (trt_attn.compare, trt_attn.bench):
        with pytest.raises(TrtAttnError, match="is part of the bundle"):
            command(bundle, json=bundle / name)


def test_bench_gives_each_components_share_of_an_image(bundle, monkeypatch):
    lose_source(bundle)
    monkeypatch.setattr(step, "_ROWS", ("ort-cpu",))
    monkeypatch.setattr(step, "measure_in_subprocess", step.measure)
    monkeypatch.setattr(image_timing, "_MOST_ROUNDS", 1)
    report = step.run(Bundle.open(bundle), 32, "cpu", text_tokens=16)
    timing = report.image
    assert timing, report.skipped
    calls = {share.name: share.calls for share in timing.components}
    assert calls == {"text_encoder": 1, "text_encoder_2": 1, "transformer": timing.steps, "vae": 1}
    assert all(share.backend == "ort-cpu" and share.seconds > 0 for share in timing.components)
    assert sum(share.seconds for share in timing.components) < timing.seconds
    Console(file=(text := io.StringIO())).print(report)
    assert "text_encoder_2" in text.getvalue() and "100.0%" in text.getvalue()


def test_the_server_runs_the_bundles_components_with_no_source(bundle, tmp_path):
    lose_source(bundle)
    change_decoder(bundle)
    expected = run_seeded(trt_attn.load_pipeline(bundle, backend="ort-cpu"), CALL, 5)
    folder = trt_attn.deploy(bundle, tmp_path / "repository", runtime="ort-cpu", max_sequence_length=16)
    shutil.rmtree(bundle)
    np.testing.assert_allclose(draw(worker_for(folder), CALL["prompt"], seed=5), 255 * expected, atol=0.51)


def test_a_part_that_was_left_out_comes_from_the_source(bundle, trained_pipeline, tmp_path):
    shutil.rmtree(bundle / "text_encoder")
    edit_json(
        bundle / "components.json", lambda x: x["left_out"].update(text_encoder=x["exported"].pop("text_encoder"))
    )
    folder = trt_attn.deploy(bundle, tmp_path / "repository", runtime="ort-cpu")
    assert sorted(repository.latest(folder).pipeline.exported) == ["text_encoder_2", "vae"]
    weights = "text_encoder/model.safetensors"
    assert (folder / "text_to_image/1/pipeline" / weights).read_bytes() == (trained_pipeline / weights).read_bytes()
    lose_source(bundle)
    with pytest.raises(TrtAttnError, match="has no text_encoder, and .* is gone"):
        trt_attn.deploy(bundle, folder)


def test_a_bundles_components_replace_a_kept_pipeline_and_are_kept_in_turn(
    bundle, trained_bundle, trained_pipeline, tmp_path
):
    def exported(source, **options):
        folder = trt_attn.deploy(source, tmp_path / "repository", runtime="ort-cpu", **options)
        return len(repository.latest(folder).pipeline.exported)

    alone = shutil.copytree(trained_bundle, tmp_path / "alone")
    edit_json(alone / "manifest.json", lambda manifest: manifest["source"].update(path="/gone/transformer"))
    assert [exported(alone, pipeline=trained_pipeline), exported(bundle), exported(alone)] == [0, 3, 3]

    save_file({"unread": torch.zeros(1)}, alone / "lora.safetensors")
    merged = {"path": "lora.safetensors", "scale": 1.0, "text_encoder_keys": 2}
    edit_json(alone / "manifest.json", lambda manifest: manifest["source"].update(loras=[merged]))
    with pytest.raises(TrtAttnError, match="text_encoder.* was not exported with this bundle's merged LoRAs"):
        exported(alone)


def test_deploy_takes_every_graphs_engine_or_refuses(bundle, tmp_path):
    options = {"backend": "tensorrt", "max_sequence_length": 16}
    transformer, *others = graphs(Bundle.open(bundle)).values()
    add_engine(transformer.path)
    with pytest.raises(TrtAttnError, match="has no engine for TensorRT .* though the transformer has"):
        trt_attn.deploy(bundle, tmp_path / "repository", **options)
    built = {add_engine(graph.path).relative_to(bundle) for graph in others}
    folder = trt_attn.deploy(bundle, tmp_path / "repository", **options)
    stored = folder / "text_to_image/1/pipeline"
    assert {file.relative_to(stored) for file in stored.rglob("*.engine")} == built
    assert "tensorrt-cu13" in (folder / "Dockerfile").read_text()
    deployment = repository.latest(folder)
    generator = ImageGenerator.without_weights(stored, deployment.pipeline, deployment)
    generator.arguments_for(b"a", width=128, height=64)
    with pytest.raises(TrtAttnError, match="144x64 is too long for the VAE's engine, which covers sides up to 128"):
        generator.arguments_for(b"a", width=144, height=64)
    needs = deployment.gpu_needs.pipeline
    tensors = [value.const_value for graph in others for value in graph.shared_model.graph.initializers.values()]
    assert sum(needs.exported.values()) + needs.vae == sum(x.nbytes for x in tensors)  # The files also have padding.


def test_deploy_refuses_a_damaged_component(bundle, tmp_path):
    with (bundle / "text_encoder_2/model.onnx.data").open("r+b") as file:
        file.write(b"damage")
    with pytest.raises(TrtAttnError, match="text_encoder_2/model.onnx.data has changed since the export"):
        trt_attn.deploy(bundle, tmp_path / "repository", runtime="ort-cpu")
    assert not (tmp_path / "repository").exists()


def test_a_module_of_several_graphs_takes_each_command_once(tmp_path, monkeypatch):
    folder, call = export_gated(tmp_path / "gated"), (randn(4, 64), randn(4))
    with pytest.raises(TrtAttnError, match="Triton needs a single graph"):
        trt_attn.deploy(folder, tmp_path / "repository")

    contents._write_bundle(Bundle.open(folder), tmp_path / "copy", {}, copies := Copies())
    copies.write(tmp_path, tmp_path / "repository")
    assert {file.resolve() for file in (tmp_path / "copy").rglob("*.data")} == {tmp_path / "copy/model.onnx.data"}
    torch.testing.assert_close(trt_attn.load(tmp_path / "copy", backend="ort-cpu")(*call), Gated()(*call))

    pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
    trt_attn.build(folder, range="batch=1..8")
    report = trt_attn.compare(folder, backend="tensorrt")
    assert report.passed and [part.passed for part in report.components] == [True]
