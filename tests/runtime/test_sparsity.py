"""A FLUX with sparse and 8-bit attention, through load, compare, build, bench and deploy."""

import contextlib
import copy
import json
import shutil

import diffusers
import pytest
import torch
from rich.console import Console

import trt_attn
from tests.conftest import _once
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from tests.seeded_models import seeded_flux
from trt_attn import TrtAttnError
from trt_attn.backends.ort import HostRunner, OrtCpu
from trt_attn.backends.tensorrt import timing_cache
from trt_attn.families import fixed_family_for
from trt_attn.formats import repository
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.tuning import Skipping, Tuned
from trt_attn.ops.accuracy import relative_error
from trt_attn.ops.nodes import SPARSITY_INPUT
from trt_attn.sizes import Size
from trt_attn.skipping.sparsity import SparseSchedule
from trt_attn.tools.bench import step, step_row

pytestmark = pytest.mark.slow

SIZE = "512x320"  # 5 blocks of image tokens


@pytest.fixture(scope="module")
def sparse(tmp_path_factory, trained_pipeline):
    """Not to be changed."""

    def export(folder):
        precision = "transformer_blocks.0=int8,single_transformer_blocks.0=fp8"
        trt_attn.export(trained_pipeline, folder, sparse_attention=True, precision=precision)

    return _once(tmp_path_factory, "sparse bundle", export)


@pytest.fixture
def thresholds(monkeypatch):
    """The sparsity that each run of a graph had."""
    seen, infer = [], HostRunner.infer

    def noting(self, feed):
        seen.append(round(self._held[SPARSITY_INPUT].item(), 6))
        return infer(self, feed)

    monkeypatch.setattr(HostRunner, "infer", noting)
    return seen


def draw(pipe, steps=10, **more):
    pipe.set_progress_bar_config(disable=True)
    call = {"height": 32, "width": 32, "max_sequence_length": 8, "output_type": "latent"}
    return pipe("a red circle", num_inference_steps=steps, **call, **more)


def test_each_image_starts_dense_also_after_one_that_was_stopped(sparse, thresholds):
    def stop(pipe, step, *_):
        if step == 3:
            raise KeyboardInterrupt
        return {}

    pipe = trt_attn.load_pipeline(sparse, sparsity=0.6)
    with pytest.raises(KeyboardInterrupt):
        draw(pipe, callback_on_step_end=stop)
    draw(pipe)
    draw(pipe, 5)
    assert thresholds == [0, 0, 0.6, 0.6] + [0, 0] + [0.6] * 8 + [0] + [0.6] * 4

    thresholds.clear()
    sparse_copy = copy.deepcopy(pipe.transformer)
    Skipping().apply(pipe.transformer)  # as the server does for the quality "high"
    draw(pipe, 5)
    pipe.transformer = sparse_copy
    draw(pipe, 5)
    Skipping(forecast=trt_attn.ForecastConfig(2), sparsity=0.3).apply(pipe.transformer)
    draw(pipe)
    assert thresholds == [0] * 5 + [0] + [0.6] * 4 + [0] + [0.3] * 4


def test_a_pipeline_that_shows_no_schedule_is_judged_by_its_scheduler(sparse, thresholds):
    """Stable Diffusion 3's is one. `compare` and `tune` read its scheduler too, so they judge what is served."""
    pipe = trt_attn.load_pipeline(sparse, sparsity=0.6)
    pipe.transformer.cache_context = lambda *_, **__: contextlib.nullcontext()
    draw(pipe, 4)
    assert thresholds == [0, 0.6, 0.6, 0.6]

    thresholds.clear()
    other = diffusers.FluxPipeline(**pipe.components)
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config)  # idle, with 1,000 timesteps
    draw(other, 5)
    assert thresholds == [0, 0, 0, 0, 0.6]


def test_a_loop_that_shows_no_schedule_is_judged_by_its_calls():
    schedule = SparseSchedule(0.5)

    def image(steps):
        latents = torch.randn(1, 64, 8)
        calls = [{"x": latents * (1 - i / 50), "t": 1 - i / 10, "prompt": text} for i in range(steps) for text in "ab"]
        return [schedule.threshold_for(call, None, None, None) for call in calls]

    assert [image(6), image(1), image(5)] == [[0] * 8 + [0.5] * 4, [0, 0], [0] * 8 + [0.5] * 2]


def test_the_step_cache_keeps_the_sparsity(sparse):
    model = trt_attn.load(sparse)
    call = Bundle.open(sparse).manifest.family().example_inputs(Size(512, 320), 1, 8, torch.Generator().manual_seed(0))
    call |= {name: call[name].bfloat16() for name in ("hidden_states", "encoder_hidden_states", "pooled_projections")}
    dense = model(**call).sample
    model.set_sparsity(0.6, dense_share=0)
    whole = model(**call).sample
    model.enable_cache(diffusers.FirstBlockCacheConfig(0))
    assert torch.equal(model(**call).sample, whole) and not torch.equal(whole, dense)


def test_fuse_takes_8_bits_and_int8_is_the_nearer():
    model = seeded_flux(num_layers=1, num_single_layers=1).float()
    call = fixed_family_for({**model.config, "_class_name": type(model).__name__}).example_inputs(
        Size(128, 128), 1, 8, torch.Generator().manual_seed(0)
    )
    with torch.no_grad():
        exact = model(**call).sample
        errors = [
            relative_error(trt_attn.fuse(model, precision=bits)(**call).sample, exact) for bits in ("int8", "fp8")
        ]
    assert 1e-3 < errors[0] < errors[1] < 0.05


def test_compare_passes_and_reports_each_layers_cost(sparse, tmp_path):
    files = {"json": tmp_path / "report.json", "html": tmp_path / "report.html"}
    report = trt_attn.compare(sparse, size=SIZE, sparsity=0.6, prompt="a red circle", steps=2, **files)
    assert report.passed and report.complete
    ops = [op for stage in Bundle.open(sparse).manifest.stages for op in stage.ops if op.op_type == "SparseAttention"]
    assert [(layer.path, layer.precision) for layer in report.attention] == [(op.path, op.op.precision) for op in ops]
    assert {"int8", "fp8", "bf16"} == {layer.precision for layer in report.attention}
    assert all(0 < layer.skipped < 0.6 and layer.error > 1e-3 for layer in report.attention)
    assert report.sparse_output_error > 0
    (image,) = report.images
    assert list(image.scores())[:2] == ["sparse", "dense"] and image.psnr < image.uncached.psnr
    stored = json.loads(files["json"].read_text())
    assert stored["sparsity"] == 0.6 and stored["attention"][0]["skipped"] == report.attention[0].skipped
    (console := Console(record=True, width=120)).print(report)
    for text in (console.export_text(), files["html"].read_text()):
        assert (
            "Blocks skipped" in text and "Sparsity 0.6 changes" in text and f"{report.attention[0].error:.2%}" in text
        )


def test_compare_shows_no_cost_for_8_bits_that_did_not_run(sparse, monkeypatch):
    monkeypatch.setattr(OrtCpu, "lowers_attention", True)
    report = trt_attn.compare(sparse, size=32, layers="transformer_blocks.0")
    assert not report.attention and any("int8 attention ran in bf16" in note for note in report.notes)


@pytest.mark.parametrize("step", ["load", "load_pipeline", "compare", "bench", "deploy"])
def test_a_sparsity_that_cannot_be_honoured_is_refused(step, sparse, trained_bundle, tmp_path):
    run, output = getattr(trt_attn, step), [tmp_path / "repository"] * (step == "deploy")
    with pytest.raises(TrtAttnError, match=r"cannot honour sparsity 0\.5\. Export it with --sparse-attention"):
        run(trained_bundle, *output, sparsity=0.5)
    for bad in (1, -0.1, float("nan"), "0.5", True):
        with pytest.raises(TrtAttnError, match="at least 0 and less than 1"):
            run(sparse, *output, sparsity=bad)


def test_steps_and_sparsity_each_default_to_what_tune_chose():
    chosen = Skipping(forecast=trt_attn.ForecastConfig(2), sparsity=0.7)
    tuned = Tuned(skipping=chosen, min_psnr=30, size="64x64", steps=3, target="cpu")
    assert Skipping.chosen(tuned, None, None, None) == chosen
    assert Skipping.chosen(tuned, 1, None, None) == Skipping(sparsity=0.7)
    assert Skipping.chosen(tuned, None, None, 0) == Skipping(forecast=chosen.forecast)


def test_deploy_keeps_the_sparsity_until_it_is_given_again(sparse, tmp_path):
    def deployed(**options):
        return repository.latest(trt_attn.deploy(sparse, tmp_path / "repository", **options))

    with pytest.raises(TrtAttnError, match="has an input for its sparsity, which the onnxruntime backend"):
        deployed(backend="onnxruntime")
    with pytest.raises(TrtAttnError, match="--sparsity is for text_to_image"):
        deployed(transformer_only=True, sparsity=0.5)
    versions = [deployed(sparsity=0.5), deployed(forecast=2), deployed(sparsity=0)]
    assert [version.skipping.sparsity for version in versions] == [0.5, 0.5, None]
    assert versions[0].backend == "python" and versions[2].skipping.forecast


def test_bench_times_a_sparse_step(sparse, monkeypatch):
    monkeypatch.setattr(step, "_ROWS", ("ort-cpu", "ort-cpu, sparse"))
    monkeypatch.setattr(step, "measure_in_subprocess", step_row.measure)
    monkeypatch.setattr(step_row, "_SECONDS_TO_SPEND", 0)
    dense, sparse_row = trt_attn.bench(sparse, size=SIZE, sparsity=0.6).rows
    assert sparse_row.name == "ort-cpu, sparse" and sparse_row.difference > dense.difference == 0


def test_build_keeps_sparse_attention_or_refuses(sparse, tmp_path, monkeypatch, caplog):
    bundle, ranges = shutil.copytree(sparse, tmp_path / "bundle"), {"size": "32..64", "batch": 1, "text_tokens": 4}
    with pytest.raises(TrtAttnError, match="which TensorRT-RTX does not have. Build it on a GPU"):
        trt_attn.build(bundle, arch="sm_89", **ranges)
    monkeypatch.setattr(timing_cache, "path_for", lambda toolchain: tmp_path / "timings")
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
    with pytest.raises(TrtAttnError, match="asks for sparse attention"):
        trt_attn.build(bundle, attention="stock", **ranges)
    with pytest.raises(TrtAttnError, match="asks for sparse attention"):
        trt_attn.build(bundle, attention="native", launcher="aot", **ranges)
    caplog.set_level("INFO", "trt_attn")
    trt_attn.build(bundle, attention="plugin", launcher="aot", **ranges)
    assert "sparsity 0.5), the engine matches" in caplog.text
