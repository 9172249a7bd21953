"""`bench DIR`. No test holds a row to a speed: the clock is replaced wherever the times matter."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from rich.console import Console

import trt_attn
from tests.runtime.stand_ins import Cuda, add_engine, pretend_tensorrt
from trt_attn import TrtAttnError
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.manifest import Manifest
from trt_attn.plugins.ort import session
from trt_attn.tools.bench import step, step_row
from trt_attn.tools.bench.peak_memory import PeakMemory
from trt_attn.tools.bench.step_row import COMPILED, EAGER, STOCK, Job, Measurement

pytestmark = pytest.mark.slow


MIB = 1 << 20


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(step_row, "_MAX_ROUNDS", 3)


def printed(report):
    console = Console(width=400)
    with console.capture() as capture:
        console.print(report)
    return capture.get()


def reasons(report):
    return {each.name: each.reason for each in report.skipped}


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_on_the_cpu_each_row_runs_the_same_model(shared_bundle, tmp_path, monkeypatch):
    """ort-cpu gets its own process. Dynamo traces for real, but without Inductor, which would take a minute."""
    apart, compile_, graphs = step.measure_in_subprocess, torch.compile, []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model, dynamic: compile_(model, dynamic=dynamic, backend=backend))
    monkeypatch.setattr(
        step, "measure_in_subprocess", lambda job: (apart if job.name == "ort-cpu" else step.measure)(job)
    )
    monkeypatch.setattr(step, "TEXT_TOKENS", 8)
    report = trt_attn.bench(shared_bundle, size="64x32", device="cpu", json=tmp_path / "step.json")

    saved = json.loads((tmp_path / "step.json").read_text())
    assert [row["name"] for row in saved["rows"]] == [EAGER, "ort-cpu", "ort-cpu, skipped step", COMPILED], saved[
        "skipped"
    ]
    assert graphs
    assert all(row["seconds"] > 0 and row["difference"] < 0.02 for row in saved["rows"])
    assert saved["rows"][1]["difference"] > 0
    assert saved["rows"][1]["peak_bytes"] > Bundle.open(shared_bundle).manifest.weights_bytes
    assert saved["inputs"]["hidden_states"] == [1, 8, 64]
    assert saved["target"] is None
    assert f"Skipped ort-cuda, {STOCK}, tensorrt: " in printed(report)


def test_a_forecasting_row_is_the_mean_step_of_an_image(shared_bundle, monkeypatch):
    """The clock counts the graph's runs."""
    runs, run = [], session.run

    def count(work):
        runs.clear()
        work()
        return len(runs)

    monkeypatch.setattr(session, "run", lambda *arguments: runs.append(1) or run(*arguments))
    monkeypatch.setattr(step_row, "wall_clock", count)
    monkeypatch.setattr(step, "_ROWS", ("ort-cpu", "ort-cpu, forecasting"))
    monkeypatch.setattr(step, "measure_in_subprocess", step.measure)
    report = trt_attn.bench(shared_bundle, size=32, device="cpu", forecast=7)
    assert [(row.seconds, row.difference) for row in report.rows] == [(1, 0), (4 / 28, 0)]
    assert "mean of 28 steps, of which 4 are computed" in printed(report)


@pytest.mark.parametrize(("forecast", "noted"), [(None, "forecast 7"), (2, "forecast 2"), (1, None)])
def test_a_whole_image_is_timed_as_tuned_unless_told_otherwise(bundle, monkeypatch, forecast, noted):
    manifest, asked = json.loads((bundle / "manifest.json").read_text()), []
    tuned = {"skipping": {"forecast": {"ratio": 7}}, "min_psnr": 30, "size": "32x32", "steps": 14, "target": "cpu"}
    (bundle / "manifest.json").write_text(json.dumps(manifest | {"tuned": tuned}))
    monkeypatch.setattr(step, "_ROWS", ("ort-cpu",))
    monkeypatch.setattr(step, "measure_in_subprocess", step.measure)
    monkeypatch.setattr(step_row, "wall_clock", lambda work: 1)
    monkeypatch.setattr(step, "ComponentIndex", SimpleNamespace(in_folder=lambda folder: True))
    monkeypatch.setattr(step, "time_image", lambda *arguments: asked.append(arguments[-2]))
    report = trt_attn.bench(bundle, size=32, device="cpu", forecast=forecast)
    assert asked == [forecast and trt_attn.ForecastConfig(forecast)]  # With None, load_pipeline does as tuned.
    notes = [note for note in report.notes if "whole image" in note]
    assert notes == ([f"The whole image skips steps with {noted}."] if noted else [])


def test_a_video_model_has_a_step_too(exported):
    report = step.run(exported("wan"), 32, "cpu", quick=True)
    assert [row.name for row in report.rows] == [EAGER, "ort-cpu"], report.skipped
    assert report.rows[1].difference < 0.02


def test_without_its_checkpoint_a_bundle_is_still_timed(bundle, monkeypatch):
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["source"]["path"] = "moved"
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    report = step.run(Bundle.open(bundle), 32, "cpu", quick=True)
    assert [row.name for row in report.rows] == ["ort-cpu"]
    assert "no longer at" in reasons(report)[EAGER]

    monkeypatch.setattr(step_row.memory, "available_memory", lambda: 0)
    with pytest.raises(TrtAttnError, match="Nothing could be timed.*no longer at.*Skipped ort-cpu: .*GiB is free"):
        step.run(Bundle.open(bundle), 32, "cpu", quick=True)


def test_the_report_cannot_replace_what_is_timed(shared_bundle, shared_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(step, "run", lambda *_: pytest.fail("It was not refused."))
    (link := tmp_path / "link.json").symlink_to(shared_bundle / "manifest.json")
    for path in (shared_bundle / "manifest.json", shared_checkpoint / "config.json", link):
        with pytest.raises(TrtAttnError, match="--json"):
            trt_attn.bench(shared_bundle, json=path)


@pytest.mark.parametrize(
    ("script", "reason"),
    [("kill -KILL $$", "too much memory"), ("echo last words; exit 3", "crashed (exit status 3). last words")],
)
def test_a_process_that_dies_gives_a_reason(tmp_path, monkeypatch, script, reason):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    assert reason in step.measure_in_subprocess(Job("ort-cpu", tmp_path, torch.device("cpu"), 1, {}))


def test_peak_memory_counts_what_is_held_and_not_what_loading_freed():
    peak = PeakMemory(torch.device("cpu"))
    weights, kept = torch.ones(64 * MIB, dtype=torch.uint8), []
    torch.ones(256 * MIB, dtype=torch.uint8)
    assert peak.during(lambda: kept.append(weights + 1)) == pytest.approx(128 * MIB, abs=24 * MIB)


def test_peak_memory_on_a_gpu_sees_what_a_step_frees_again(monkeypatch):
    gpu = SimpleNamespace(used=100, seen=set())

    def mem_get_info(_):
        gpu.seen.add(used := gpu.used)
        return 1000 - used, 1000

    def work():
        gpu.used = 700
        while 700 not in gpu.seen:
            pass
        gpu.used = 300

    monkeypatch.setattr(torch.cuda, "mem_get_info", mem_get_info)
    assert PeakMemory(torch.device("cuda")).during(work) == 600


@pytest.fixture
def gpu(monkeypatch, bundle):
    """Runs `bench` on the stand-ins. `builds` gets each build's options, and the engines that it could reuse."""
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch), bundle)
    builds = []

    def build(folder, *, attention, weight_streaming, **ranges):
        builds.append((ranges, [path.name for path in engines.stored(Bundle.open(folder))]))
        if not builds[-1][1]:
            add_engine(folder, **ranges, attention=attention, launcher=None, weight_streaming=weight_streaming)

    monkeypatch.setattr(trt_attn, "build", build)
    monkeypatch.setattr(step, "_current_gpu", lambda: torch.device("cpu", 0))
    monkeypatch.setattr(session, "lacking_for_cuda", lambda: "it is the CPU build")
    return SimpleNamespace(builds=builds, bench=lambda size=None: step.run(Bundle.open(bundle), size, "cuda", True))


def test_the_plugin_free_engine_gets_the_same_ranges_and_leaves_the_bundle_alone(gpu, bundle):
    add_engine(bundle, size="32..64")
    before = snapshot(bundle)
    report = gpu.bench()
    assert snapshot(bundle) == before
    assert gpu.builds == [({"size": "32x32..64x64", "batch": "1..2", "text_tokens": "1..16"}, [])]
    assert (report.size, report.inputs["encoder_hidden_states"][:2]) == ("64x64", [1, 16])
    eager, stock, ours = report.rows
    assert (eager.name, stock.name, ours.name) == (EAGER, STOCK, "tensorrt")
    assert 0 < ours.difference == stock.difference < 0.02
    assert (report.target.measured, report.target.met) == (stock.seconds / ours.seconds, None)
    assert "it is the CPU build" in reasons(report)["ort-cuda"]


def test_a_plugin_free_engine_of_the_bundles_is_offered_for_reuse(gpu, bundle):
    stock = add_engine(bundle, size="32", attention="stock", launcher=None)
    assert "own engine has no plugins" in reasons(gpu.bench())[STOCK]
    assert gpu.builds == []
    add_engine(bundle, size="32")
    assert gpu.bench().target
    assert gpu.builds[0][1] == [stock.name]


def test_a_size_outside_the_engine_skips_only_that_row(gpu, bundle):
    add_engine(bundle, size="64..128")
    report = gpu.bench("32x32")
    assert "--size 32x32..128x128" in reasons(report)["tensorrt"]
    assert gpu.builds[0][0] == {"size": "32x32", "batch": "1", "text_tokens": "16"}
    assert ([row.name for row in report.rows], report.target) == ([EAGER, STOCK], None)


@pytest.mark.parametrize(("stock", "outcome"), [(1.1, "met"), (1.099, "missed")])
def test_the_target_is_judged_at_its_size(gpu, bundle, monkeypatch, stock, outcome):
    def measure(job):
        return Measurement(stock if job.name == STOCK else 1, 3, MIB, torch.ones(1), [])

    monkeypatch.setattr(step, "measure", measure)
    add_engine(bundle, size="512..2048")
    expected = f"{stock:.3f}x the speed of a plugin-free one. The target is 1.10x at 1024x1024: {outcome}."
    assert expected in printed(gpu.bench())


def test_no_speed_is_given_between_a_quantised_engine_and_diffusers(gpu, bundle, monkeypatch):
    monkeypatch.setattr(
        step, "measure", lambda job: Measurement(7 if job.name == EAGER else 1, 3, MIB, torch.ones(1), [])
    )
    monkeypatch.setattr(Manifest, "formats", lambda self: ["fp8"])
    add_engine(bundle)
    report = gpu.bench()
    assert [row.computes_in for row in report.rows] == ["bf16", "bf16", "bf16+fp8", "bf16+fp8"]  # ort-cuda is second.
    assert printed(report).count("7.00x") == 1 and report.target.measured == 1


def test_tensorrt_builds_from_the_scratch_view(bundle):
    pytest.importorskip("tensorrt_rtx")
    with step._scratch_view(Bundle.open(bundle)) as view:
        options = {"batch": 1, "size": "32x32", "text_tokens": 8, "attention": "stock"}
        engine = trt_attn.build(view, **options)
        assert engines.stored(Bundle.open(view))[engine].config.attention == "stock"
    assert not list(bundle.rglob("*.engine"))


@pytest.mark.gpu
def test_on_a_gpu(request):
    for module in ("diffusers", "tensorrt"):
        pytest.importorskip(module)
    bundle = request.getfixturevalue("bundle")
    trt_attn.build(bundle, size=256, batch=1, attention="plugin")
    report = trt_attn.bench(bundle)
    assert {EAGER, COMPILED, STOCK, "tensorrt"} <= {row.name for row in report.rows}, report.skipped
    assert all(row.difference < 0.02 and row.peak_bytes > 0 for row in report.rows)
