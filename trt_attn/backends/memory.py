"""Whether this machine has the memory to build or run a model."""

import logging
from pathlib import Path

import torch

log = logging.getLogger(__name__)

_TIMES_WEIGHTS = 3  # A build holds the parsed weights, the builder's own copy and the serialised engine.


def available_memory() -> int:
    """Bytes that this process could still take, within its container's limit."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    available = int(fields["MemAvailable"].split()[0]) * 1024
    limit = Path("/sys/fs/cgroup/memory.max")
    return min(available, int(text)) if limit.exists() and (text := limit.read_text().strip()).isdigit() else available


def short_on(device: torch.device, needed: int) -> str | None:
    """Why that many bytes do not fit the device, if they do not."""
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
