"""Whether this machine has the memory to build or run a model."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

import torch
from cuda.bindings import driver

from trt_attn.errors import InputError, RequirementError

log = logging.getLogger(__name__)

GPU_BYTES_VARIABLE = "TRT_ATTN_GPU_BYTES"
_TIMES_WEIGHTS = 3  # A build holds the parsed weights, the builder's own copy and the serialised engine.


class GpuMemory(NamedTuple):
    free: int
    total: int


def on_gpu(index: int) -> GpuMemory:
    """Read a GPU's memory from the driver. This needs no CUDA build of PyTorch, and leaves no context in `serve`."""
    torch.cuda.empty_cache()
    device = driver.CUdevice(index)
    status, context = driver.cuDevicePrimaryCtxRetain(device)
    if status == driver.CUresult.CUDA_SUCCESS:
        driver.cuCtxPushCurrent(context)
        status, free, total = driver.cuMemGetInfo()
        driver.cuCtxPopCurrent()
        driver.cuDevicePrimaryCtxRelease(device)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RequirementError(f"Cannot read the memory of GPU {index} ({status.name}). See what nvidia-smi says.")
    return GpuMemory(free, total)


def stated_gpu_bytes() -> int | None:
    """The bytes of each GPU to plan with, from TRT_ATTN_GPU_BYTES. None if unset; raises InputError if invalid."""
    if (text := os.environ.get(GPU_BYTES_VARIABLE)) is None:
        return None
    try:
        if (size := int(float(text))) >= 10**6:
            return size
    except (ValueError, OverflowError):
        pass
    raise InputError(f"{GPU_BYTES_VARIABLE} is {text!r}; use a number of bytes, like 24e9, or unset it.")


def available_on_gpu(index: int) -> int:
    """The bytes to plan with: TRT_ATTN_GPU_BYTES if set, or else the GPU's free memory."""
    return stated_gpu_bytes() or on_gpu(index).free


def available_memory() -> int:
    """Bytes that this process could still take, within its container's limit."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    available = int(fields["MemAvailable"].split()[0]) * 1024
    limit = Path("/sys/fs/cgroup/memory.max")
    return min(available, int(text)) if limit.exists() and (text := limit.read_text().strip()).isdigit() else available


def short_on(device: torch.device, needed: int) -> str | None:
    """Why `needed` bytes do not fit on the device, or None if they fit."""
    kind, free = (
        ("GPU memory", torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else ("memory", available_memory())
    )
    if needed <= free:
        return None
    return f"it needs about {needed / 2**30:.1f} GiB of {kind}, and {free / 2**30:.1f} GiB is free"


def warn_if_short(weights_bytes: int, weight_streaming: bool) -> None:
    needed, free = _TIMES_WEIGHTS * weights_bytes, available_memory()
    if needed > free:
        offer = " If the weights do not fit the GPU either, --weight-streaming lets the engine keep them on the host."
        log.warning(
            "This build may need about %.1f GiB of host memory, and %.1f GiB is free. "
            "Add swap, or build on a larger machine.%s",
            *(needed / 2**30, free / 2**30, "" if weight_streaming else offer),
        )
