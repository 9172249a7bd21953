"""The timings of a whole step."""

from dataclasses import dataclass, field

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from trt_attn.sizes import Size

TARGET_SPEEDUP, TARGET_SIZE = 1.10, Size(1024, 1024)
TARGET_SWAP = 0.1  # seconds, on a GPU


@dataclass(frozen=True)
class Row:
    name: str
    seconds: float  # the median
    rounds: int
    peak_bytes: int  # of GPU memory, or of resident memory on the CPU; with the weights
    difference: float | None  # the relative error of its output from the baseline's; None if that is not finite
    swap_seconds: float | None = None  # to swap a LoRA of the bundle's largest rank on every linear layer
    computes_in: str = ""  # Speeds are compared only between rows that compute in the same dtypes.


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


@dataclass(frozen=True)
class SpeedTarget:
    """How many times faster the bundle's engine is than a plugin-free one."""

    measured: float
    wanted: float
    met: bool | None  # None at any size but the target's own


@dataclass(frozen=True)
class Share:
    """One component's part in an image."""

    name: str
    backend: str  # or PyTorch, for a component that was not exported
    calls: int
    seconds: float  # of all its calls


@dataclass(frozen=True)
class ImageTiming:
    """The median of `rounds` whole images, from the prompt to the pixels."""

    steps: int
    rounds: int
    seconds: float
    components: list[Share]

    def table(self) -> Table:
        table = Table(f"One image, {self.steps} steps", "Runs on", box=None, pad_edge=False)
        for name in ("Calls", "ms", "Share"):
            table.add_column(name, justify="right")
        rest = self.seconds - sum(share.seconds for share in self.components)
        rows = [(share.name, share.backend, str(share.calls), share.seconds) for share in self.components]
        for *cells, seconds in (*rows, ("the rest", "PyTorch", "", rest), ("total", "", "", self.seconds)):
            table.add_row(*map(str, cells), f"{seconds * 1e3:,.1f}", f"{seconds / self.seconds:.1%}")
        return table


@dataclass
class StepReport:
    machine: str
    dtype: str
    size: str
    inputs: dict[str, list[int]]  # the shape of each
    rows: list[Row] = field(default_factory=list)  # The first is the baseline.
    skipped: list[Skipped] = field(default_factory=list)
    target: SpeedTarget | None = None
    notes: list[str] = field(default_factory=list)
    image: ImageTiming | None = None  # for a bundle with components

    def why_skipped(self) -> list[str]:
        """One sentence for each reason that rows were skipped."""
        names: dict[str, list[str]] = {}
        for row in self.skipped:
            names.setdefault(row.reason.rstrip("."), []).append(row.name)
        return [f"Skipped {', '.join(group)}: {reason}." for reason, group in names.items()]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        batch, text_tokens = self.inputs["encoder_hidden_states"][:2]
        yield Text(
            f"One step in {self.dtype} at {self.size}, batch {batch}, {text_tokens} text tokens, on {self.machine}."
        )
        yield from (Text(sentence, "dim") for sentence in self.why_skipped())
        yield from (Text(note, "yellow") for note in self.notes)
        yield self._table()
        if others := [row.name for row in self.rows if row.computes_in != self.rows[0].computes_in]:
            yield Text(f"No speed is given for {others[0]}, which computes in another dtype than the first row.", "dim")
        for name, seconds in ((row.name, row.swap_seconds) for row in self.rows if row.swap_seconds):
            verdict = "met" if seconds <= TARGET_SWAP else "missed"
            judged = "" if name == "ort-cpu" else f" The target is {1e3 * TARGET_SWAP:.0f} ms: {verdict}."
            yield Text(f"On {name}, a LoRA swap takes {1e3 * seconds:,.1f} ms.{judged}")
        if target := self.target:
            outcome = {True: ("met", "green"), False: ("missed", "bold red"), None: ("not judged at this size", "dim")}
            yield Text.assemble(
                f"The engine runs at {target.measured:.3f}x the speed of a plugin-free one. ",
                f"The target is {target.wanted:.2f}x at {TARGET_SIZE}: ",
                outcome[target.met],
                ".",
            )
        if self.image:
            yield ""
            yield self.image.table()

    def _table(self) -> Table:
        table, baseline = Table("Run with", box=None, pad_edge=False), self.rows[0]
        for name in ("Computes in", "ms a step", "Speed", "Peak MiB", "Output differs by"):
            table.add_column(name, justify="right")
        for row in self.rows:
            if row.difference is None:
                difference = Text("not finite", "bold red")
            else:
                difference = Text("baseline" if row is baseline else f"{row.difference:.1e}")
            peers = [other for other in self.rows if other.computes_in == row.computes_in]
            speed = f"{baseline.seconds / row.seconds:.2f}x" if baseline in peers and len(peers) > 1 else ""
            cells = row.computes_in, f"{row.seconds * 1e3:,.1f}", speed, f"{row.peak_bytes / 2**20:,.0f}"
            table.add_row(row.name, *cells, difference)
        return table
