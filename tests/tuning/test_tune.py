"""`tune` on the demo's model, judged by diffusers' own images."""

import gc
import json
import shutil
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio

import trt_attn
from tests.comparison.test_reports import Elements, printed
from tests.exporter.test_hub import hub  # noqa: F401
from tests.test_cli import run_here
from trt_attn import TrtAttnError
from trt_attn.comparison import images
from trt_attn.comparison.pipeline import PromptRunner
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.component_index import INDEX, ComponentIndex
from trt_attn.tuning import workspace
from trt_attn.tuning.search import Search
from trt_attn.tuning.target import Target

pytestmark = pytest.mark.slow

PROMPTS, STEPS = ["a red circle", "a <b>blue</b> square"], 8
OPTIONS = {"prompts": PROMPTS, "size": 64, "steps": STEPS}


@pytest.fixture(autouse=True)
def quick(monkeypatch, trained_bundle):
    """Short prompts, and a copy in place of the unquantised export."""
    export = trt_attn.export

    def copy_or_export(source, folder, **options):
        return export(source, folder, **options) if any(options.values()) else shutil.copytree(trained_bundle, folder)

    monkeypatch.setattr(trt_attn, "export", copy_or_export)
    monkeypatch.setattr(images, "TEXT_TOKENS", 32)
    monkeypatch.setattr(gc, "collect", partial(gc.collect, 0))


@pytest.fixture
def drawn(monkeypatch):
    """The jobs that have been drawn. Setting `drawn.stop_at` interrupts that one."""

    class Drawn(list):
        stop_at = None

    jobs, generate = Drawn(), PromptRunner._generate

    def counting(self, job, advance):
        if len(jobs) == jobs.stop_at:
            raise KeyboardInterrupt
        jobs.append(job)
        return generate(self, job, advance)

    monkeypatch.setattr(PromptRunner, "_generate", counting)
    return jobs


def draw(pipe, prompt, seed):
    call = {"height": 64, "width": 64, "num_inference_steps": STEPS, "max_sequence_length": 32}
    return np.asarray(pipe(prompt, generator=torch.Generator().manual_seed(seed), **call).images[0])


def test_the_tuned_bundle_draws_within_the_budget(trained_pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(Target, "find", lambda arch: Target(arch, "ort-cpu", False, ("fp8",)))  # One format is quicker.
    run, gemms = Search.run, []

    def run_and_rank(search):
        choice = run(search)
        gemms.extend(search._trials.gemm_errors(choice.candidate.recipe))
        return choice

    monkeypatch.setattr(Search, "run", run_and_rank)
    folder, html = tmp_path / "tuned", tmp_path / "tune.html"
    report = trt_attn.tune(trained_pipeline, folder, min_psnr=25, arch="sm_89", html=html, **OPTIONS)
    manifest = Bundle.open(folder).manifest
    assert report.passed and report.drawings < 20
    assert manifest.formats() == ["fp8"] and manifest.tuned.skipping == report.choice.candidate.skipping
    assert sorted(tmp_path.iterdir()) == [html, folder]
    assert sorted(gemm.layers for gemm in gemms) == sorted(linear.layers for linear in manifest.linears())
    assert all(0 < gemm.error < 0.2 and gemm.work for gemm in gemms)

    original = diffusers.FluxPipeline.from_pretrained(trained_pipeline, dtype=torch.bfloat16)
    tuned = trt_attn.load_pipeline(folder, backend="ort-cpu")
    scores = [
        peak_signal_noise_ratio(draw(original, prompt, seed), draw(tuned, prompt, seed))
        for seed, prompt in enumerate(PROMPTS)
    ]
    assert scores == pytest.approx([report.choice.psnr, report.checks[report.choice.candidate].psnr], abs=0.05)
    counts = tuned.transformer.step_cache
    assert min(scores) >= 25 and counts.skipped >= counts.calls / 2
    assert not trt_attn.load_pipeline(folder, backend="ort-cpu", forecast=1).transformer.is_cache_enabled

    compared = trt_attn.compare(folder, backend="ort-cpu", prompt=PROMPTS[0], layers="x_embedder")
    assert compared.images[0].psnr == report.choice.psnr
    unjudged = trt_attn.compare(folder, backend="ort-cpu", size=64, layers="x_embedder")
    assert ["these checks skip no steps" in " ".join(result.notes) for result in (compared, unjudged)] == [False, True]

    page = Elements(html).text
    assert report.summary() in page and "by counted work" in page and PROMPTS[1] not in html.read_text()
    assert html.read_text().count("<circle") == html.read_text().count("<img") / 2 == len(report.trials)
    assert str(report.choice.candidate) in printed(report, 200)


def test_it_resumes_and_says_what_came_closest(trained_pipeline, tmp_path, drawn, monkeypatch, capsys, caplog):
    caplog.set_level("INFO", "trt_attn")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    folder = tmp_path / "tuned"
    drawn.stop_at = 2  # the bundle's first image, PyTorch's first, and then PyTorch's second
    with pytest.raises(KeyboardInterrupt):
        trt_attn.tune(trained_pipeline, folder, min_psnr=99, **OPTIONS)
    assert "tuning should take" in caplog.text

    drawn.stop_at = None
    (tmp_path / ".tuned.trt-attn-tuning/results/.DS_Store").touch()
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    options = "-o", folder, "--min-psnr", 99, "--prompts", prompts, "--size", 64, "--steps", STEPS
    assert run_here(monkeypatch, "tune", trained_pipeline, *options) == 1
    assert [(job.prompt, job.seed) for job in drawn] == [(0, 0), (0, 0), (1, 1)]
    assert "The closest was unquantised, no skipped steps, at " in " ".join(capsys.readouterr().out.split())
    assert not folder.exists()

    report = trt_attn.tune(trained_pipeline, folder, min_psnr=30, **OPTIONS | {"steps": 2})
    assert [job.steps for job in drawn[3:6]] == [2] * 3  # Images of other settings are not used.
    assert report.passed and report.target.is_measured and not Bundle.open(folder).manifest.formats()
    assert f"an image took {report.choice.seconds:.2f} s against" in report.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": ["a", "a"]}, "two or more that differ"),
        ({"min_psnr": float("nan")}, "--min-psnr is nan"),
        ({"arch": "4090"}, "Unknown architecture"),
        ({"size": 50}, "multiple"),
        ({"pipeline": "."}, "not a whole pipeline"),
        ({"html": "tuned/report.html"}, "must stay empty"),
    ],
)
def test_a_bad_option_is_refused_and_leaves_nothing(trained_pipeline, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trt_attn, "export", None)  # It is too slow to come first.
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.tune(trained_pipeline, "tuned", **{"min_psnr": 30} | OPTIONS | options)
    assert not any(tmp_path.iterdir())


def test_a_source_that_cannot_be_drawn_with_is_refused_before_any_export(trained_pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(trt_attn, "export", None)
    source = shutil.copytree(trained_pipeline / "transformer", tmp_path / "model/transformer")
    with pytest.raises(TrtAttnError, match="Give --pipeline"):
        trt_attn.tune(source, tmp_path / "tuned", min_psnr=30, **OPTIONS)
    index = json.loads((trained_pipeline / "model_index.json").read_text())
    source.with_name("model_index.json").write_text(json.dumps(index | {"transformer_2": index["transformer"]}))
    with pytest.raises(TrtAttnError, match="two transformers"):
        trt_attn.tune(source, tmp_path / "tuned", min_psnr=30, **OPTIONS)


def test_a_hub_id_is_downloaded_whole(trained_pipeline, tmp_path, hub, monkeypatch, trained_bundle):  # noqa: F811
    def export(source, folder, **_):
        manifest = json.loads((shutil.copytree(trained_bundle, folder) / "manifest.json").read_text())
        manifest["source"]["path"] = str(next(hub.cache.glob("*/snapshots/*/transformer")))
        (folder / "manifest.json").write_text(json.dumps(manifest))
        return folder

    shutil.copytree(trained_pipeline, hub.files, dirs_exist_ok=True)
    monkeypatch.setattr(trt_attn, "export", export)
    assert trt_attn.tune("maker/flux", tmp_path / "tuned", min_psnr=30, arch="cpu", **OPTIONS | {"steps": 1}).passed


def test_a_bundles_components_are_not_replaced(trained_pipeline, trained_bundle, tmp_path):
    folder = shutil.copytree(trained_bundle, tmp_path / "whole")
    parts = {"exported": {"vae": "AutoencoderKL"}, "copied": [], "left_out": {}}
    (folder / INDEX).write_text(ComponentIndex(pipeline="FluxPipeline", source=".", variant=None, **parts).to_json())
    with pytest.raises(TrtAttnError, match="exported vae, which would be lost"):
        trt_attn.tune(trained_pipeline, folder, min_psnr=30, **OPTIONS)
    assert (folder / INDEX).exists()


def test_two_runs_cannot_share_an_output(trained_pipeline, tmp_path):
    with workspace.folder_beside(tmp_path / "tuned"), pytest.raises(TrtAttnError, match="Another tune"):
        trt_attn.tune(trained_pipeline, tmp_path / "tuned", min_psnr=30, **OPTIONS)
