"""Every step, on a small FLUX with seeded random weights."""

import logging
import shlex
import shutil
import sys
from pathlib import Path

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
from trt_attn.tools.demo_models import seeded_pipeline

log = logging.getLogger(__name__)

REPOSITORY = "demo-repository"


def demo(output: bundle.AnyPath = "demo-bundle") -> Report:
    """Save a small pipeline inside the bundle `output`, and take it through export, build, compare and deploy.

    Returns the comparison's report. Raises `TrtAttnError` if `output` holds other files, or TensorRT is missing.
    """
    folder = Path(output).expanduser()
    best_toolchain()  # Fail before the work if nothing can build an engine.
    with bundle.replacing(folder) as content:
        log.info("1/5 Saving a small FLUX pipeline. Its weights are random, so its images are noise.")
        _save_quietly(content / "demo-checkpoint")
        log.info("2/5 Exporting to %s.", folder)
        write_bundle(Checkpoint.open(content / "demo-checkpoint"), content, final=content)
    log.info("3/5 Building an engine.")
    build(folder, size="256x256..1024x1024", batch="1..2")
    log.info("4/5 Comparing with diffusers.")
    report = compare(folder)
    if report.passed:
        log.info("5/5 Writing a model repository for Triton Inference Server.")
        deploy(folder, folder / REPOSITORY, backend="python", size="256x256..512x512")
    return report


def time_step(output: Path) -> StepReport:
    """What `bench` measures of the demo's bundle, less the slow parts."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return step.run(bundle.Bundle.open(output), "256x256", device, quick=True)


def _save_quietly(folder: Path) -> None:
    from transformers.utils import logging as output

    shown, level = output.is_progress_bar_enabled(), output.get_verbosity()
    output.set_verbosity_error()  # It warns of image processors, which this pipeline does not have.
    output.disable_progress_bar()
    try:
        seeded_pipeline().save_pretrained(folder)
    finally:
        output.set_verbosity(level)
        if shown:
            output.enable_progress_bar()


def serve_command(output: Path) -> str:
    """`make demo` does not put the command on PATH."""
    program = "trt-attn" if shutil.which("trt-attn") else str(Path(sys.executable).with_name("trt-attn"))
    return shlex.join([program, "serve", str(output / REPOSITORY)])
