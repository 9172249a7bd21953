"""Times the persistent Hopper attention kernel at each tile, stage count and cluster size, on this machine's GPU.

    python -m trt_attn.tools.sweep [--precision bf16|fp16|fp8|int8] [--tokens N]...

The winner belongs in `plugins.cuda.attention.default_tuning`. Changing the keys per tile changes the output's bits.
"""

import argparse
import itertools
import math
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import torch
from rich.console import Console
from rich.table import Table

from trt_attn.backends import devices
from trt_attn.backends.timing import cuda_event_timer, median_seconds
from trt_attn.errors import InputError, RequirementError, TrtAttnError, import_extra
from trt_attn.ops import FlashAttention, dtypes
from trt_attn.ops.contract import FLUX_HEAD_DIM
from trt_attn.plugins.cuda import attention, compiler, device, selfcheck
from trt_attn.plugins.cuda.attention import Tuning
from trt_attn.plugins.cuda.variant import Target
from trt_attn.plugins.pytorch import run_variant
from trt_attn.tools.bench.cuda import TOKENS
from trt_attn.tools.bench.inputs import attention_inputs
from trt_attn.tools.bench.results import attention_flops

TUNINGS = tuple(itertools.starmap(Tuning, itertools.product((128, 192), (64, 96, 128, 160), (2, 3, 4), (1, 2, 4))))
_ROUNDS = 9


@dataclass
class Row:
    tuning: Tuning
    fault: str | None  # why it was not timed
    seconds: dict[int, float] = field(default_factory=dict)  # by token count


def sweep(precision: str, token_counts: Sequence[int], tunings: Sequence[Tuning] = TUNINGS) -> list[Row]:
    """Time each tuning that fits in shared memory, compiles cleanly and passes its self-check, at FLUX's shape.

    Returns the rows, fastest first by their geometric mean. Raises RequirementError without a Hopper GPU.
    """
    if min(token_counts) < 1:
        raise InputError(f"--tokens is {min(token_counts)}; use a positive number.")
    if (gpu := device.current_gpu()).arch != "sm_90a":
        raise RequirementError(f"{gpu.name} is {gpu.arch}; the kernel to tune needs a Hopper GPU, such as an H100.")
    place = devices.cuda(gpu.index)
    import_extra("cupy", "cupy-cuda13x")  # before minutes of compiling
    op = FlashAttention(precision=precision)
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    specs = [dtypes.spec_of(tensor) for tensor in attention_inputs(1, dtype, "cpu")]
    fitting = {
        tuning: tuned for tuning in tunings if (tuned := attention.tuned(op, specs, Target.of(gpu.arch), tuning))
    }
    with ThreadPoolExecutor() as pool:
        binaries = list(pool.map(compiler.compile_variant, fitting.values()))
    rows = []
    for (tuning, variant), binary in zip(fitting.items(), binaries, strict=True):
        if binary.spilled_bytes or binary.notes:
            rows.append(Row(tuning, " ".join([f"spills {binary.spilled_bytes} bytes", *binary.notes])))
        else:
            rows.append(Row(tuning, selfcheck.failure(op, specs, variant, gpu)))

    timer = cuda_event_timer()
    sound = {str(row.tuning): row for row in rows if not row.fault}
    for tokens in token_counts:
        inputs = attention_inputs(tokens, dtype, place.type)
        outputs = [torch.empty_like(inputs[0])]
        runs = {name: partial(run_variant, fitting[row.tuning], inputs, outputs) for name, row in sound.items()}
        for name, seconds in median_seconds(runs, timer, _ROUNDS).items():
            sound[name].seconds[tokens] = seconds
    return sorted(rows, key=lambda row: math.inf if row.fault else math.prod(row.seconds.values()))


def table(rows: Sequence[Row], precision: str, token_counts: Sequence[int]) -> Table:
    default = attention.default_tuning(FlashAttention(precision=precision), FLUX_HEAD_DIM)
    shown = Table("Tile", "Stages", "Cluster", box=None, title=f"{precision} attention, in TFLOP/s at each token count")
    for tokens in token_counts:
        shown.add_column(f"{tokens:,}", justify="right")
    shown.add_column()
    for row in rows:
        rates = ["" if row.fault else f"{attention_flops(n) / row.seconds[n] / 1e12:.0f}" for n in token_counts]
        note = row.fault or ("the default" if row.tuning == default else "")
        shown.add_row("{} x {}".format(*row.tuning), str(row.tuning.stages), str(row.tuning.cluster), *rates, note)
    return shown


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m trt_attn.tools.sweep", description=__doc__.splitlines()[0])
    parser.add_argument("--precision", choices=("bf16", "fp16", "fp8", "int8"), default="bf16")
    parser.add_argument("--tokens", type=int, action="append", help=f"may be repeated; by default {TOKENS}")
    options = parser.parse_args(arguments)
    token_counts, errors = options.tokens or TOKENS, Console(stderr=True)
    try:
        with errors.status("Compiling, checking and timing each variant, which takes a few minutes"):
            rows = sweep(options.precision, token_counts, TUNINGS)
    except TrtAttnError as error:
        errors.print(f"Error: {error}", markup=False, soft_wrap=True)
        sys.exit(2)
    Console().print(table(rows, options.precision, token_counts))


if __name__ == "__main__":
    main()
