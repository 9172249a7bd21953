"""The installed command and the samples."""

import json
import logging
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from trt_attn import cli

pytestmark = pytest.mark.slow


COMMAND = Path(sys.executable).with_name("trt-attn")
SAMPLES = Path(__file__).parent.parent / "samples"


def run(*arguments, program=COMMAND):
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)


def run_here(monkeypatch, *arguments):
    """In this process, which saves importing PyTorch. Returns the exit status."""
    logger = logging.getLogger("trt_attn")
    level = logger.level
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["trt-attn", *map(str, arguments)])
        patch.setattr(signal, "signal", lambda *_: None)
        for name in ("handlers", "propagate"):
            patch.setattr(logger, name, getattr(logger, name))
        cli.main()
    logger.setLevel(level)
    return stop.value.code


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export [red]nowhere -o out", "[red]nowhere does not exist"),
        ("export {checkpoint} -o out --precision tf32", "Unknown precision 'tf32'"),
        ("export {checkpoint} -o {checkpoint}", "is not a bundle"),
        ("export {checkpoint} -o out --lora style.safetensors:0.5", "The LoRA style.safetensors does not exist"),
        ("export {checkpoint} -o out --precision blocks.9=fp32 --precision bf16", "matches no block"),
        ("build {bundle} --size 1000", "multiple of 16"),
        ("compare {checkpoint}", "is not a bundle"),
        ("deploy {bundle} -o out --backend tensorrt", "has no engine"),
        ("serve {bundle} --quantize fp8", "is exported already"),
        ("rollback {bundle} --to 1", "is not a repository"),
        ("prune {bundle} --keep 1", "is not a repository"),
        ("prune {bundle} --keep 0", "--keep is 0"),
        ("bench --device tpu", "Unknown device 'tpu'"),
        ("bench --size 256", "--size is for a bundle"),
        ("bench {bundle} --tokens 64", "use --size"),
        ("bench {bundle} --size 1000", "multiple of 16"),
        ("bench {checkpoint}", "is not a bundle"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(
    shared_checkpoint, shared_bundle, tmp_path, monkeypatch, capfd, arguments, message
):
    monkeypatch.chdir(tmp_path)
    words = [word.format(checkpoint=shared_checkpoint, bundle=shared_bundle) for word in arguments.split()]
    assert run_here(monkeypatch, *words) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line


def test_debug_shows_the_traceback():
    result = run("build", "nowhere", "--debug")
    assert (result.returncode, "Traceback" in result.stderr) == (2, True)


def test_a_mismatch_exits_with_1(bundle, monkeypatch, capsys):
    with (bundle / "model.onnx.data").open("r+b") as file:
        file.seek(-128, 2)
        file.write(b"\x40" * 128)
    assert run_here(monkeypatch, "compare", bundle, "--size", "64", "--backend", "ort-cpu") == 1
    assert "The first is proj_out" in " ".join(capsys.readouterr().out.split())


def test_an_interrupted_export_leaves_nothing(shared_checkpoint, tmp_path):
    process = subprocess.Popen(
        [COMMAND, "export", shared_checkpoint, "-o", tmp_path / "out"], stderr=subprocess.PIPE, text=True
    )
    assert "Tracing" in process.stderr.readline()
    assert list(tmp_path.iterdir())
    time.sleep(1)
    process.send_signal(signal.SIGTERM)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert not list(tmp_path.iterdir())


def test_kernels_prints_nothing_but_json(bundle):
    result = run("kernels", "--arch", "sm_80", "--json", "--bundle", bundle)
    assert {kernel["arch"] for kernel in json.loads(result.stdout)["kernels"]} == {"sm_80"}
    assert "Stored the kernels" in result.stderr


def test_doctor():
    result = run("doctor")
    assert (result.returncode, "ort-cpu" in result.stdout) == (0, True), result.stdout


def test_bench_times_every_peer(tmp_path):
    result = run("bench", "--device", "cpu", "--tokens", 32, "--json", tmp_path / "bench.json")
    assert result.returncode == 0, result.stderr
    saved = json.loads((tmp_path / "bench.json").read_text())
    ours, *peers = (each["seconds"] for each in saved["timings"] if each["op"] == "attention")
    assert len(peers) == 3
    assert saved["ratios"][0]["measured"] == min(peers) / ours
    ours, peer = (each["seconds"] for each in saved["timings"] if each["op"] == "forward + backward")
    assert (saved["ratios"][2]["measured"], saved["ratios"][2]["wanted"]) == (peer / ours, 1)


def test_samples_of_the_four_steps(shared_pipeline, tmp_path, monkeypatch):
    """In this process, which saves importing PyTorch for each."""
    from PIL import Image

    monkeypatch.chdir(tmp_path)
    for name, *arguments in (
        ("step1_export.py", shared_pipeline, "bundle"),
        ("step2_build.py", "bundle", "64x64..256x256"),
        ("step3_compare.py", "bundle"),
        ("step4_deploy.py", "bundle", "repository", "a lighthouse", "128x64"),
    ):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(SAMPLES / name))
    assert list((tmp_path / "bundle").glob("*.engine"))
    assert (tmp_path / "bundle.report.json").exists()
    assert Image.open("image.png").size == (128, 64)


def test_sample_export_any_module(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sys, "argv", ["sample", str(tmp_path / "out")])
    runpy.run_path(str(SAMPLES / "export_any_module.py"))
    assert "Fused 2 of 2 attention calls" in caplog.text


def test_sample_ops_in_onnxruntime():
    result = run(SAMPLES / "ops_in_onnxruntime.py", program=sys.executable)
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (0, ["Same bits in both runtimes: True"]), (
        result.stderr
    )
