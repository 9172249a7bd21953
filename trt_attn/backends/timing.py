"""Times several functions in interleaved rounds, which spreads any drift of the machine over all of them."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Work = Callable[[], object]
Timer = Callable[[Work], float]  # runs the work once, and returns the seconds

_WARM_UP_ROUNDS = 2


def median_seconds(runs: Mapping[str, Work], timer: Timer, rounds: int) -> dict[str, float]:
    samples = [{name: timer(work) for name, work in runs.items()} for _ in range(_WARM_UP_ROUNDS + rounds)]
    return {name: statistics.median(sample[name] for sample in samples[_WARM_UP_ROUNDS:]) for name in runs}


def wall_clock(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def cuda_event_timer(device: torch.device | str = "cuda") -> Timer:
    """Make a timer for kernels on the current stream, which starts each run with a cold L2 cache."""
    # Overwriting this empties L2, and keeps the GPU busy while Python queues the work, so launch time is not counted.
    flush = torch.empty(1 << 31, dtype=torch.uint8, device=device)

    def timer(work: Work) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush.zero_()
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return timer


def describe_cpu() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
