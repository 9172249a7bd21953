"""Every step, on a tiny FLUX.1 that `train.py` has taught to draw coloured shapes."""

import logging
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

from trt_attn.backends.tensorrt.toolchain import best_toolchain
from trt_attn.comparison import compare
from trt_attn.comparison.report import Report
from trt_attn.deployment import deploy
from trt_attn.engine import build
from trt_attn.exporter import write_bundle
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.formats import bundle
from trt_attn.tools.bench import step
from trt_attn.tools.bench.step_report import StepReport
from trt_attn.tools.demo import pictures
from trt_attn.tools.demo.shapes import SIZE
from trt_attn.tools.serve import lacking_for_serving
from trt_attn.tuning import tune
from trt_attn.tuning.report import TuneReport

log = logging.getLogger(__name__)

PIPELINE = Path(__file__).with_name("pipeline")
CHECKPOINT, REPOSITORY, PICTURES = "demo-checkpoint", "demo-repository", "demo.png"
TUNED, TUNING_REPORT = "demo-tuned", "tune.html"
_MIN_PSNR = 40


def demo(output: bundle.AnyPath = "demo-bundle") -> Report:
    """Copy the trained pipeline into the bundle `output`, and take it through export, build, compare and deploy.

    Returns the comparison's report. Raises `TrtAttnError` if `output` holds other files, or TensorRT is missing.
    """
    folder = Path(output).expanduser()
    best_toolchain()  # Fail before the work if nothing can build an engine.
    with bundle.replacing(folder) as content:
        log.info("1/5 Copying a tiny FLUX.1 pipeline, which was trained to draw coloured shapes.")
        _copy_pipeline(content / CHECKPOINT)
        log.info("2/5 Exporting to %s.", folder)
        write_bundle(Checkpoint.open(content / CHECKPOINT), content, final=content)
    log.info("3/5 Building an engine.")
    build(folder, size="64x64..1024x1024", batch="1..2")
    log.info("4/5 Comparing with diffusers.")
    report = compare(folder)
    if reason := lacking_for_serving():
        log.info("5/5 Writing no model repository, since %s", reason)
    elif report.passed:
        log.info("5/5 Writing a model repository for Triton Inference Server.")
        deploy(folder, folder / REPOSITORY, backend="python", size=SIZE)
    return report


def draw_pictures(output: Path) -> pictures.Pictures:
    """Draw with PyTorch and with the demo's bundle, and save the pictures in the bundle's folder."""
    folder = output.expanduser()
    return pictures.draw(folder / CHECKPOINT, folder, folder / PICTURES)


def time_step(output: Path) -> StepReport:
    """Time a step of the demo's pictures as `bench` does, without the slow rows."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return step.run(bundle.Bundle.open(output), SIZE, device, quick=True, text_tokens=pictures.TEXT_TOKENS)


@pictures.one_thread()
def tune_steps(output: Path) -> TuneReport:
    """Tune the demo's model for the CPU, which needs no engine and no quantised export, into the bundle's folder."""
    folder = output.expanduser()
    log.info(
        "Tuning: how many steps can be skipped within %d dB? The report goes to %s.", _MIN_PSNR, folder / TUNING_REPORT
    )
    options: dict[str, Any] = {"prompts": pictures.PROMPTS[:2], "size": SIZE, "steps": pictures.STEPS, "arch": "cpu"}
    return tune(folder / CHECKPOINT, folder / TUNED, min_psnr=_MIN_PSNR, html=folder / TUNING_REPORT, **options)


def _copy_pipeline(folder: Path) -> None:
    """Copy the files without their permissions: an installation may be read-only, and a rerun must replace the copy."""
    for file in filter(Path.is_file, PIPELINE.rglob("*")):
        copy = folder / file.relative_to(PIPELINE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def next_commands(output: Path) -> str:
    """What to try next, as commands that can be pasted."""
    program, prompt = _program(), pictures.PROMPTS[0]
    images = ["--prompt", prompt, "--size", str(SIZE), "--steps", "8", "--html", str(output / "report.html")]
    served = output if lacking_for_serving() else output / REPOSITORY
    return (
        f"The model has learned only prompts like {prompt!r}, at {SIZE}x{SIZE}. To score its image against PyTorch's:\n"
        f"  {shlex.join([program, 'compare', str(output), *images])}\n"
        "To serve it on Triton Inference Server (put such a prompt in the request that this prints):\n"
        f"  {shlex.join([program, 'serve', str(served)])}"
    )


def _program() -> str:
    """The command to print. `make demo` does not put ours on PATH, which may hold another installation's."""
    ours, on_path = Path(sys.executable).with_name("trt-attn"), shutil.which("trt-attn")
    return str(ours) if ours.exists() and not (on_path and ours.samefile(on_path)) else "trt-attn"
