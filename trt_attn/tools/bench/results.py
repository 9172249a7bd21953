"""Measurements, and the targets that they are held to."""

from dataclasses import dataclass, field

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.table import Table
from rich.text import Text

from trt_attn.ops.contract import FLUX_HEAD_DIM as HEAD_DIM
from trt_attn.ops.contract import FLUX_HEADS as HEADS


@dataclass(frozen=True)
class Timing:
    op: str
    tokens: int
    name: str
    seconds: float  # the median
    work: float  # bytes for norm + RoPE, otherwise floating-point operations


@dataclass(frozen=True)
class Ratio:
    """How many times faster we are than a peer."""

    claim: str
    tokens: int
    measured: float
    wanted: float


@dataclass
class Results:
    machine: str
    method: str
    timings: list[Timing] = field(default_factory=list)
    ratios: list[Ratio] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, op: str, tokens: int, seconds: dict[str, float], work: float) -> None:
        self.timings += [Timing(op, tokens, name, median, work) for name, median in seconds.items()]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text(f"{self.machine}. {HEADS} heads of {HEAD_DIM}, batch 1. {self.method}")
        timings = _table("Op", "Implementation", "Tokens", "ms", "Rate")
        ratios = _table("Speedup", "", "Tokens", "Measured", "Target")
        for timing in self.timings:
            unit = "GB/s" if timing.op == "norm + RoPE" else "GFLOP/s"
            rate = f"{timing.work / timing.seconds / 1e9:,.1f} {unit}"
            timings.add_row(timing.op, timing.name, f"{timing.tokens:,}", f"{timing.seconds * 1e3:,.3f}", rate)
        for ratio in self.ratios:
            verdict = Text("met", "green") if ratio.measured >= ratio.wanted else Text("missed", "bold red")
            ratios.add_row(ratio.claim, verdict, f"{ratio.tokens:,}", f"{ratio.measured:.2f}x", f"{ratio.wanted:.2f}x")
        yield Group(timings, "", ratios, *(Text(note, "yellow") for note in self.notes))


def attention_flops(tokens: int) -> int:
    return 4 * HEADS * tokens * tokens * HEAD_DIM


def _table(*names: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(names):
        table.add_column(name, justify="left" if index < 2 else "right")
    return table
