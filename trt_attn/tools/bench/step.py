"""One step of a bundle on each backend, beside diffusers and a plugin-free engine."""

import logging
import math
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from trt_attn import progress, staging
from trt_attn.backends.choice import open_backend
from trt_attn.backends.limits import Limits, options_for
from trt_attn.backends.signature import Signature
from trt_attn.backends.tensorrt.backend import engine_limits
from trt_attn.backends.tensorrt.toolchain import full_tensorrt, lacking_for_tensorrt
from trt_attn.backends.timing import describe_cpu
from trt_attn.comparison.inputs import Inputs
from trt_attn.errors import InputError, RequirementError, TrtAttnError
from trt_attn.formats import engines
from trt_attn.formats.bundle import CALLS, EXAMPLE, GRAPH, MANIFEST, PYTORCH_WEIGHTS, WEIGHTS, Bundle
from trt_attn.formats.component_index import ComponentIndex
from trt_attn.formats.tuning import Skipping
from trt_attn.ops.accuracy import relative_error
from trt_attn.plugins.cuda import device as driver
from trt_attn.sizes import Size, parse_size
from trt_attn.skipping.config import ForecastConfig
from trt_attn.tools.bench.image import time_image
from trt_attn.tools.bench.inputs import TEXT_TOKENS
from trt_attn.tools.bench.step_call import CPU_SIZE, StepCall, learned_call
from trt_attn.tools.bench.step_report import TARGET_SIZE, TARGET_SPEEDUP, Row, Skipped, SpeedTarget, StepReport
from trt_attn.tools.bench.step_row import (
    COMPILED,
    EAGER,
    FORECAST,
    SKIPPED,
    SPARSE,
    STOCK,
    Job,
    Measurement,
    Outcome,
    measure,
    measure_in_subprocess,
)

log = logging.getLogger(__name__)

_BACKENDS = ("ort-cpu", "ort-cuda", "tensorrt")
_SKIPPING_ROWS = {backend + kind: backend for kind in (SPARSE, SKIPPED, FORECAST) for backend in _BACKENDS}
# torch.compile takes the longest, so it comes last.
_ROWS = (EAGER, "ort-cpu", "ort-cuda", STOCK, "tensorrt", *_SKIPPING_ROWS, COMPILED)
_FORECAST_STEPS = 28
_LATENT_FRAMES = 2  # used if there is no engine to take the count from


def run(
    bundle: Bundle,
    size: str | int | None,
    device: str,
    quick: bool = False,
    text_tokens: int = TEXT_TOKENS,
    forecast: ForecastConfig | None = None,
    sparsity: float | None = None,
) -> StepReport:
    """Time one step in every way that can run here.

    `quick` is for a small model: it leaves out torch.compile and skipped steps, and starts no processes.
    `forecast` and `sparsity` take the place of what `tune` chose.
    """
    skipping = Skipping.chosen(bundle.manifest.tuned, forecast, None, sparsity)
    bundle.check_sparsity(skipping.sparsity)
    manifest = bundle.manifest
    pixels = None if size is None else parse_size(str(size))
    if pixels:
        pixels.grid(manifest.patch)
    gpu = _current_gpu() if device == "cuda" else None
    engine = _engine_to_load(bundle) if gpu else None
    reasons = _reasons_to_skip(bundle, gpu is not None, engine, quick)
    if manifest.is_transformer and not manifest.has_fixed_inputs:
        call = learned_call(bundle, pixels, text_tokens, on_gpu=gpu is not None)
    else:
        call = _fixed_call(bundle, pixels, text_tokens, engine, gpu is not None)
    if bundle.takes_sparsity:
        reasons.setdefault(STOCK, "sparse attention needs our plugins")
    if call.uncovered:
        reasons["tensorrt"] = call.uncovered
    elif engine and engine.config.launcher is None:
        reasons[STOCK] = "the bundle's own engine has no plugins"

    steps = manifest.tuned.steps if manifest.tuned else _FORECAST_STEPS
    outcomes: dict[str, Outcome] = {}
    measure_row = measure if quick else measure_in_subprocess
    for name in _ROWS:
        job = Job(name, bundle.path, gpu or torch.device("cpu"), torch.get_num_threads(), call.arguments)
        if name in _SKIPPING_ROWS and (quick or isinstance(outcomes[_SKIPPING_ROWS[name]], str)):
            continue
        if (
            name.endswith((SKIPPED, FORECAST)) and not manifest.has_fixed_inputs
        ):  # Only its whole image shows skipped steps.
            continue
        if name.endswith(SPARSE):
            if skipping.sparsity is None:
                continue
            job = replace(job, sparsity=skipping.sparsity)
        if name.endswith(FORECAST):
            if skipping.forecast is None:
                continue
            job = replace(job, forecast=skipping.forecast, steps=steps)
        if reason := reasons.get(name) or (name in _BACKENDS and _too_large(bundle, name, call.dimensions)):
            outcomes[name] = reason
        elif name == STOCK:
            streams = bool(engine and engine.config.weight_streaming)
            options = {**call.ranges, "attention": "stock", "weight_streaming": streams}
            with progress.task(f"Building and timing a {name}"), _scratch_view(bundle) as view:
                outcomes[name] = measure_row(replace(job, bundle=view, build=options))
        else:
            with progress.task(f"Timing a step with {name}"):
                outcomes[name] = measure_row(job)
        if not quick and isinstance(outcome := outcomes[name], Measurement):  # An interrupt then loses only one row.
            log.info("%s: %.1f ms a step.", name, 1e3 * outcome.seconds)

    machine = driver.current_gpu().name if gpu else describe_cpu()
    report = StepReport(machine, manifest.options.dtype, str(call.size), call.shapes, notes=list(call.notes))
    if formats := " and ".join(manifest.formats()):
        report.notes.append(
            f"The bundle has {formats} layers, which ONNX Runtime only simulates and diffusers' rows lack."
        )
    if skipping.forecast and manifest.has_fixed_inputs:
        computed = sum(map(skipping.forecast.computes, range(steps)))
        report.notes.append(
            f"With {skipping.forecast}, a row is the mean of {steps} steps, of which {computed} are computed."
        )
    if skipping.sparsity:
        report.notes.append(f"A sparse row is one step at sparsity {skipping.sparsity:g}. The other rows are dense.")
    _fill(report, outcomes, manifest.formats())
    if ComponentIndex.in_folder(bundle.path) and not quick:
        try:
            place = gpu or torch.device("cpu")
            report.image = time_image(bundle, call.size, call.text_tokens, call.frames, place, forecast, sparsity)
            if skipping.skips:
                report.notes.append(
                    f"The whole image skips {'steps' if skipping.skips_steps else 'work'} with {skipping}."
                )
        except (TrtAttnError, torch.OutOfMemoryError) as error:  # The steps' rows stand.
            report.skipped.append(Skipped("a whole image", str(error).partition("\n")[0]))
    return report


def _fixed_call(
    bundle: Bundle, size: Size | None, text_tokens: int, engine: engines.Engine | None, on_gpu: bool
) -> StepCall:
    manifest, signature = bundle.manifest, Signature.of(bundle, bundle.shared_model.graph)
    limits = engine_limits(bundle, *engine) if engine else None
    size = size or _default_size(engine, limits, on_gpu)
    counts = {"batch": 1, "text_tokens": text_tokens, "latent_frames": _LATENT_FRAMES}
    if engine:
        counts |= {name: tuned for name, (_, tuned, _) in engine.config.bounds.items() if name in counts}
    bounds = {name: [count] * 2 for name, count in counts.items()}
    inputs = Inputs.seeded(manifest, manifest.fixed_family(), bounds, size, None, 0)
    dimensions, uncovered = signature.measure(signature.fitted(inputs.feed)), ""
    if limits:
        try:
            limits.check(dimensions)
        except InputError as error:
            uncovered, limits = str(error), None
    # The plugin-free engine takes the ranges of the bundle's, since narrower ones would favour it, or else this shape.
    exact = options_for({name: [length] for name, length in dimensions.items()}, manifest.patch)
    ranges = {name.replace("-", "_"): text for name, text in (limits.options() if limits else exact).items()}
    shapes = {name: list(tensor.shape) for name, tensor in inputs.feed.items()}
    frames = 4 * counts["latent_frames"] - 3
    return StepCall(inputs.arguments, shapes, size, counts["text_tokens"], frames, ranges, dimensions, uncovered)


def _too_large(bundle: Bundle, backend: str, dimensions: dict[str, int] | None) -> str | None:
    """Why the model does not fit `backend`. None if it fits, or if the backend cannot run, which its row reports."""
    with suppress(RequirementError):
        return open_backend(bundle, backend).too_large(dimensions)
    return None


def _current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _engine_to_load(bundle: Bundle) -> engines.Engine | None:
    if lacking_for_tensorrt():
        return None
    identity = full_tensorrt("Timing an engine", "").identity()
    return engines.newest(bundle, lambda config: config.matches(identity))


def _default_size(engine: engines.Engine | None, limits: Limits | None, on_gpu: bool) -> Size:
    if engine is None or limits is None:
        return TARGET_SIZE if on_gpu else CPU_SIZE
    if "image_tokens" in limits.ranges:
        return limits.nearest_size(TARGET_SIZE)
    return Size(*(engine.config.bounds[f"latent_{side}"][1] * limits.patch // 2 for side in ("width", "height")))


def _reasons_to_skip(bundle: Bundle, on_gpu: bool, engine: engines.Engine | None, quick: bool) -> dict[str, str]:
    """The reasons to skip rows, by row name, that are known without loading anything."""
    reasons = {COMPILED: "it is slow to compile; `trt-attn bench DIR` times it too"} if quick else {}
    if not bundle.source.exists():
        reasons |= dict.fromkeys((EAGER, COMPILED), f"the checkpoint is no longer at {bundle.source}")
    if not on_gpu:
        if torch.cuda.is_available():
            no_gpu = "the device is cpu"
        else:
            no_gpu = "this PyTorch has no CUDA" if driver.gpus() else "no NVIDIA GPU was found"
        return reasons | dict.fromkeys(("ort-cuda", STOCK, "tensorrt"), no_gpu)
    reasons["ort-cpu"] = "the device is cuda; --device cpu times it"
    if lacking := lacking_for_tensorrt():
        reasons |= dict.fromkeys((STOCK, "tensorrt"), lacking)
    elif engine is None:
        command = shlex.join(["trt-attn", "build", str(bundle.path)])
        reasons["tensorrt"] = f"the bundle has no engine for this GPU and TensorRT ({command})"
    return reasons


@contextmanager
def _scratch_view(bundle: Bundle) -> Iterator[Path]:
    """The same model in a folder of its own, so that building there does not change which engine the bundle loads."""
    # An engine is as large as the weights, so the bundle's disk is the likeliest to have room.
    parent = bundle.path if os.access(bundle.path, os.W_OK) else Path(tempfile.gettempdir())
    with staging.scratch_folder(parent) as view:
        for graph in bundle.graphs():
            (folder := view / graph.path.relative_to(bundle.path)).mkdir(parents=True, exist_ok=True)
            reusable = [path for path, record in engines.stored(graph).items() if record.config.attention == "stock"]
            for file in (graph.path / GRAPH, graph.path / MANIFEST, *map(engines.record_of, reusable)):
                shutil.copyfile(file, folder / file.name)
            large = (graph.path / name for name in (WEIGHTS, EXAMPLE, CALLS, PYTORCH_WEIGHTS))
            for file in filter(Path.exists, (*large, *reusable)):
                (folder / file.name).symlink_to(file.resolve())
        yield view


def _arithmetic_of(row: str, dtype: str, formats: Sequence[str]) -> str:
    """The dtypes that a row computes in.

    ONNX Runtime's CPU provider has no 16-bit arithmetic, and only TensorRT multiplies in the quantised formats.
    """
    if (name := _SKIPPING_ROWS.get(row, row)) == "ort-cpu":
        return "fp32"
    return "+".join([dtype, *formats]) if name in (STOCK, "tensorrt") else dtype


def _fill(report: StepReport, outcomes: dict[str, Outcome], formats: Sequence[str]) -> None:
    baseline = None
    for name, outcome in outcomes.items():
        if isinstance(outcome, str):
            report.skipped.append(Skipped(name, outcome))
            continue
        baseline = outcome.output if baseline is None else baseline
        error = relative_error(outcome.output, baseline)
        difference = error if math.isfinite(error) else None
        dtype = _arithmetic_of(name, report.dtype, formats)
        timing = outcome.seconds, outcome.rounds, outcome.peak_bytes
        report.rows.append(Row(name, *timing, difference, outcome.swap_seconds, dtype))
        report.notes += [f"{name}: {warning}" for warning in outcome.warnings]
    if not report.rows:
        raise RequirementError(f"Nothing could be timed. {' '.join(report.why_skipped())}")
    seconds = {row.name: row.seconds for row in report.rows}
    if STOCK in seconds and "tensorrt" in seconds:
        speedup = seconds[STOCK] / seconds["tensorrt"]
        met = speedup >= TARGET_SPEEDUP if report.size == str(TARGET_SIZE) else None
        report.target = SpeedTarget(speedup, TARGET_SPEEDUP, met)
