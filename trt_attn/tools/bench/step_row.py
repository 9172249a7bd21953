"""Measures one way of running a step."""

import logging
import math
import pickle
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import import_module
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import trt_attn
from trt_attn.backends import gpu_needs, memory
from trt_attn.backends.choice import BACKENDS
from trt_attn.backends.timing import median_seconds, wall_clock
from trt_attn.engine import OWN_ATTENTION
from trt_attn.errors import RequirementError, TrtAttnError
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.pytorch_model import loaded_model
from trt_attn.families import Family
from trt_attn.formats.bundle import Bundle
from trt_attn.lora import merged
from trt_attn.ops import dtypes
from trt_attn.skipping.config import ForecastConfig
from trt_attn.tools.bench.lora_swap import swapper
from trt_attn.tools.bench.peak_memory import PeakMemory

log = logging.getLogger(__name__)

EAGER, COMPILED, STOCK = "diffusers eager", "diffusers torch.compile", "plugin-free engine"
_MIN_ROUNDS, _MAX_ROUNDS = 3, 25
SKIPPED, FORECAST, SPARSE = ", skipped step", ", forecasting", ", sparse"  # after a backend's name
_SECONDS_TO_SPEND, _TIMEOUT = 2, 3600


@dataclass(frozen=True)
class Job:
    name: str  # a backend, alone or with SKIPPED, FORECAST or SPARSE, or EAGER, COMPILED or STOCK
    bundle: Path
    device: torch.device
    threads: int
    arguments: dict[str, Any]  # of diffusers' forward
    build: dict[str, Any] | None = None  # the options of an engine to build into `bundle` first
    forecast: ForecastConfig | None = None
    steps: int = 1  # of one image, whose mean is the row's time
    sparsity: float = 0


@dataclass(frozen=True)
class Measurement:
    seconds: float
    rounds: int
    peak_bytes: int
    output: Tensor
    warnings: list[str]
    swap_seconds: float | None = None


Outcome = Measurement | str  # a str says why there is no measurement


def measure_in_subprocess(job: Job) -> Outcome:
    """Measure in a new process, so that no earlier model is left in memory, and a crash loses only this row."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        command = [sys.executable, "-P", "-m", __name__, str(result)]
        try:
            streams: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            child = subprocess.run(command, input=pickle.dumps(job), timeout=_TIMEOUT, **streams)
        except subprocess.TimeoutExpired:
            return f"it gave no result within {_TIMEOUT // 60} minutes"
        if printed := child.stdout.decode(errors="replace").strip():
            log.debug("%s printed:\n%s", job.name, printed)
        with suppress(OSError, EOFError, pickle.UnpicklingError):  # A crash on the way out spoils nothing.
            return pickle.loads(result.read_bytes())
    if child.returncode == -signal.SIGKILL:
        return "its process was killed, most likely for using too much memory"
    ending = signal.strsignal(-child.returncode) if child.returncode < 0 else f"exit status {child.returncode}"
    last_line = printed.rpartition("\n")[2]
    return f"its process crashed ({ending}). {last_line}".strip()


def measure(job: Job) -> Outcome:
    """Measure in this process. On any failure, returns the reason instead."""
    try:
        return _measure(job)
    except TrtAttnError as error:
        return str(error)
    except Exception as error:  # Such as torch.compile with no compiler. The other rows stand.
        log.debug("%s failed.", job.name, exc_info=True)
        first_line = str(error).strip().partition("\n")[0]
        return f"it failed with {type(error).__name__}: {first_line}"


def _measure(job: Job) -> Measurement:
    """A first step warms up and gives the output, a second gives the memory, and more give the time."""
    bundle = Bundle.open(job.bundle)
    family = bundle.manifest.family()
    # Import the libraries now, so that their code is not counted as the model's memory.
    getattr(import_module("diffusers"), family.class_name)
    for module in ("runtime", "runtime.transformer"):
        import_module(f"trt_attn.{module}")
    on_gpu, warnings = job.device.type == "cuda", BufferingHandler(sys.maxsize)
    warnings.setLevel(logging.WARNING)
    with ExitStack() as stack, torch.no_grad():
        logging.getLogger("trt_attn").addHandler(warnings)
        stack.callback(logging.getLogger("trt_attn").removeHandler, warnings)
        if on_gpu:
            stack.enter_context(torch.cuda.device(job.device))
        if job.build is not None:
            trt_attn.build(job.bundle, **job.build)
        peak = PeakMemory(job.device)
        arguments = tree_map_only(Tensor, lambda x: x.to(job.device), job.arguments)
        model = _load(job, bundle, family)

        def step() -> Any:
            """Run the job's steps at falling timesteps, and return the first one's output."""
            if job.forecast:
                model.step_cache.reset()
            outputs = model(**arguments, return_dict=False)
            for index in range(1, job.steps):
                model(**arguments | {"timestep": arguments["timestep"] * (1 - index / job.steps)}, return_dict=False)
            if on_gpu:
                torch.cuda.synchronize()
            return outputs

        output = torch.cat([x.cpu().flatten() for x in tree_leaves(step()) if isinstance(x, Tensor)])
        peak_bytes = peak.during(step)
        samples: list[float] = []
        while len(samples) < _MIN_ROUNDS or (len(samples) < _MAX_ROUNDS and sum(samples) < _SECONDS_TO_SPEND):
            samples.append(wall_clock(step))
        swap_seconds = None
        if job.name in BACKENDS and bundle.manifest.options.max_lora_rank and bundle.manifest.has_fixed_inputs:
            swap_seconds = median_seconds({"swap": swapper(model._step)}, wall_clock, 5)["swap"]
    messages = [record.getMessage() for record in warnings.buffer if record.msg != OWN_ATTENTION]
    return Measurement(statistics.median(samples) / job.steps, len(samples), peak_bytes, output, messages, swap_seconds)


def _load(job: Job, bundle: Bundle, family: Family) -> Any:
    """Load the model as a pipeline would call it, so that our checks and copies are timed too."""
    if job.name not in (EAGER, COMPILED):
        backend = "tensorrt" if job.name == STOCK else job.name.partition(",")[0]
        loaded = trt_attn.load(job.bundle, backend=backend, device=job.device)
        loaded.ignore_text_encoder_keys()
        if job.name.endswith(SKIPPED):  # Only the first step is then computed.
            loaded.enable_cache(import_module("diffusers").FirstBlockCacheConfig(math.inf))
        loaded.set_sparsity(job.sparsity, dense_share=0)
        if job.forecast:
            loaded.enable_cache(job.forecast)
        return loaded
    manifest = bundle.manifest
    if reason := memory.short_on(job.device, gpu_needs.widened_bytes(bundle)):
        raise RequirementError(reason)
    checkpoint = Checkpoint.behind(bundle, bundle.source, merged.stored(bundle))
    model = loaded_model(checkpoint, family, dtypes.TORCH[manifest.options.dtype], job.device)
    return torch.compile(model, dynamic=False) if job.name == COMPILED else model


def _main(result: Path) -> None:
    with suppress(OSError):  # If memory runs out, this is the process to lose.
        Path("/proc/self/oom_score_adj").write_text("1000")
    logging.getLogger("trt_attn").addHandler(logging.StreamHandler())
    logging.getLogger("trt_attn").setLevel(logging.DEBUG)
    job: Job = pickle.load(sys.stdin.buffer)
    torch.set_num_threads(job.threads)
    result.write_bytes(pickle.dumps(measure(job)))


if __name__ == "__main__":
    # Import this module by name, so that the classes it pickles do not belong to `__main__`.
    import_module("trt_attn.tools.bench.step_row")._main(Path(sys.argv[1]))
