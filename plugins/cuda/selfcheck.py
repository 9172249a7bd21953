"""Checks a variant against the reference on its first use on a GPU, since most GPUs have never run these kernels."""

import hashlib
import logging
import math
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from trt_attn import staging
from trt_attn.errors import RequirementError
from trt_attn.ops import dtypes
from trt_attn.ops.contract import Op, Spec
from trt_attn.plugins.cuda import compiler, trial
from trt_attn.plugins.cuda.device import Gpu
from trt_attn.plugins.cuda.variant import Variant, steps

log = logging.getLogger(__name__)

_TIMEOUT = 2 * trial.KERNEL_SECONDS  # for the whole child process
_verdicts: dict[Path, str | None] = {}  # In this process. Also holds timeouts, and verdicts that could not be stored.


def passing(op: Op, inputs: Sequence[Spec], variants: Sequence[Variant], gpu: Gpu) -> Iterator[Variant]:
    """Yield the variants that pass, checking each only when it is needed. Raises RequirementError if none passes."""
    failures = 0
    for variant in variants:
        if passes(op, inputs, variant, gpu):
            yield variant
        else:
            failures += 1
    if failures == len(variants):
        raise RequirementError(
            f"No {op.name} kernel that keeps the requested promises passes its self-check on {gpu.name} "
            f"({variants[0].name}: {failure(op, inputs, variants[0], gpu)}). "
            "Run `trt-attn doctor`, and try a newer driver."
        )


def passes(op: Op, inputs: Sequence[Spec], variant: Variant, gpu: Gpu) -> bool:
    """Whether the variant passes its self-check. Logs a warning if it fails."""
    if reason := failure(op, inputs, variant, gpu):
        log.warning("%s failed its self-check on %s (%s), and will not be used.", variant.name, gpu.name, reason)
    return reason is None


def failure(op: Op, inputs: Sequence[Spec], variant: Variant, gpu: Gpu) -> str | None:
    """What is wrong with the variant on this GPU, if anything. The verdict is cached."""
    machine = hashlib.sha256(f"{gpu.name} {gpu.driver_version}".encode()).hexdigest()[:12]
    path = compiler.cache_path(variant).with_suffix(f".{machine}.verdict")
    if path not in _verdicts:
        _verdicts[path] = _stored_or_checked(
            variant.name, path, partial(_check, op.checked(inputs), inputs, variant, gpu)
        )
    return _verdicts[path]


def _stored_or_checked(name: str, path: Path, check: Callable[[], str | None]) -> str | None:
    with suppress(OSError):
        if verdict := path.read_text():
            return None if verdict == "passed" else verdict
    try:
        reason = check()
    except subprocess.TimeoutExpired:
        return f"no result within {_TIMEOUT} s"  # Not stored: the child was slow to get the GPU, which may be busy.
    except trial.ContextLost as error:
        advice = (
            "Start it again, and that kernel will not be used."
            if _store(path, str(error))
            else "Set TRT_ATTN_CACHE to a writable folder, so that the failure can be remembered."
        )
        raise RequirementError(
            f"{name} hung or faulted in its self-check ({error}), which leaves this process without a GPU. {advice}"
        ) from error
    _store(path, reason or "passed")
    return reason


def _store(path: Path, verdict: str) -> bool:
    """Store the verdict. Returns False if the cache cannot be written, which the compiler has already warned of."""
    try:
        with staging.whole_file(path) as file:
            file.write_text(verdict)
    except OSError:
        return False
    return True


def forget_verdicts() -> None:
    _verdicts.clear()
    for path in compiler.cache_folder().glob("*.verdict"):
        path.unlink(missing_ok=True)


def crowded_grid(kernel: Variant, blocks: int) -> int:
    """A persistent grid in which each cluster takes at least three tiles of queries, and so reaches its steady state.

    `blocks` is the launch's full grid, which has a cluster for each consumer of each tile.
    csrc/core/cuda_launcher.cc uses the same formula.
    """
    consumers = kernel.threads // 128 - 1
    tiles = blocks // kernel.cluster // consumers
    return max(1, tiles * 3 // 10) * kernel.cluster  # Not a third, so that there is often a last wave to split.


def _check(op: Op, specs: Sequence[Spec], variant: Variant, gpu: Gpu) -> str | None:
    inputs = op.sample_inputs(specs)
    outputs = op.outputs([dtypes.spec_of(x) for x in inputs])
    buffers = [x.reshape(-1).view(torch.uint8).numpy().tobytes() for x in inputs]

    def add_buffer(size: int) -> int:
        buffers.append(b"\xff" * size)  # NaN in every dtype, so an unwritten element fails.
        return len(buffers) - 1

    wanted = [add_buffer(math.prod(shape) * dtypes.TORCH[dtype].itemsize) for dtype, shape in outputs]
    launches = steps(
        variant, [x.shape for x in inputs], range(len(inputs)), wanted, lambda words: add_buffer(4 * words)
    )
    work: list[trial.Step] = []
    for kernel, (blocks, scalars, maps), reads, writes in launches:
        if kernel.persistent:
            blocks = crowded_grid(kernel, blocks)
        function = compiler.compile_variant(kernel).cubin, kernel.name, blocks, kernel.threads, kernel.shared_bytes
        work.append((*function, list(reads), scalars, writes, list(map(tuple, maps))))
    try:
        results = _run_apart(gpu.index, buffers, work, wanted)
    except trial.NoContext as error:
        raise RequirementError(f"Cannot use {gpu.name} ({error}). Check its free memory with nvidia-smi.") from error
    except trial.ContextLost:
        raise
    except RuntimeError as error:
        return str(error)
    checks = op.tolerance_checks(inputs)
    for name, (dtype, shape), data, check in zip(op.output_names, outputs, results, checks, strict=True):
        if not (verdict := check(torch.frombuffer(bytearray(data), dtype=dtypes.TORCH[dtype]).view(shape))):
            return f"{verdict.measure} of {name} is {verdict.value:.3g}, above {verdict.limit:.3g}"
    return None


def _run_apart(device: int, buffers: list[bytes], work: Sequence[trial.Step], wanted: list[int]) -> list[bytes]:
    call = pickle.dumps((device, buffers, work, wanted))
    command = [sys.executable, "-P", trial.__file__]
    with suppress(OSError):
        child = subprocess.run(command, input=call, capture_output=True, timeout=_TIMEOUT)
        if child.returncode == 0:
            return pickle.loads(child.stdout)
        if child.returncode == trial.KERNEL_FAILED:
            raise RuntimeError(child.stderr.decode(errors="replace").strip().splitlines()[-1])
        if -child.returncode == signal.SIGALRM:
            raise RuntimeError(f"it was still running after {trial.KERNEL_SECONDS} s")
        if -child.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL):
            raise RuntimeError(f"the driver crashed with {signal.Signals(-child.returncode).name}")
    log.info("A second process cannot use the GPU, so the self-check runs in this one.")
    return trial.run(device, buffers, work, wanted)
