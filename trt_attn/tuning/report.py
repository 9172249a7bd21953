"""The report that `tune` returns."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from trt_attn.comparison.report_data import ImageSettings, show_psnr
from trt_attn.tuning.candidates import Candidate, Trial
from trt_attn.tuning.target import Target

COLUMNS = "Candidate", "Computed", "Speed", "Worst PSNR", "Held out", "Image"


@dataclass(frozen=True)
class TuneReport:
    bundle: Path
    target: Target
    settings: ImageSettings
    prompts: list[str]
    min_psnr: float
    trials: list[Trial]  # on the search's prompts: the one that loses nothing, then the others, slowest first
    checks: dict[Candidate, Trial]  # on the other prompts
    choice: Trial | None  # None if nothing met the budget
    drawings: float  # the transformer's calls that it took, over those of drawing all the prompts once
    notes: list[str]

    @property
    def passed(self) -> bool:
        return self.choice is not None

    def worst_psnr(self, trial: Trial) -> float:
        """The lowest PSNR of all the images that the trial's candidate drew."""
        return min(trial.psnr, self.checks.get(trial.candidate, trial).psnr)

    def summary(self) -> str:
        if self.choice is None:
            confirmed = [trial for trial in self.trials if trial.candidate in self.checks]
            closest = max(confirmed or self.trials, key=self.worst_psnr)
            return (
                f"Nothing met --min-psnr {self.min_psnr:g}. The closest was {closest.candidate}, at "
                f"{show_psnr(self.worst_psnr(closest))}. Lower --min-psnr, or give a wider --dtype."
            )
        if self.target.is_measured:
            speed = f"an image took {self.choice.seconds:.2f} s against {self.trials[0].seconds:.2f} s"
        else:
            speed = f"the transformer is {1 / self.choice.cost:.2f}x as fast by counted work"
        return (
            f"Chose {self.choice.candidate}: {speed}, and the worst of {len(self.prompts)} "
            f"images has {show_psnr(self.worst_psnr(self.choice))}, which meets --min-psnr {self.min_psnr:g}."
        )

    def heading(self) -> str:
        frames = f"{self.settings.frames} frames of " if self.settings.frames else ""
        where = f"{frames}{self.settings.size}, {self.settings.steps} steps, drawn on {self.target.backend}"
        return f"Candidates for {self.target.name}, against PyTorch's images ({where})"

    def legend(self) -> str:
        step = "measured time" if self.target.is_measured else "counted work"
        return (
            f"Speed: the transformer's alone, from the steps computed and one step's {step}, against the first row's. "
            "Held out: the worst PSNR on the half of the prompts and seeds that the search did not use. "
            f"Tuning made {self.drawings:.1f} times the calls of drawing the prompts once."
        )

    def cells(self, trial: Trial) -> tuple[str, ...]:
        check = self.checks.get(trial.candidate)
        seconds = f"{trial.seconds:.2f} s" if self.target.is_measured else ""
        scores = show_psnr(trial.psnr), show_psnr(check.psnr) if check else ""
        return str(trial.candidate), f"{trial.computed:.0%}", f"{1 / trial.cost:.2f}x", *scores, seconds

    def state(self, trial: Trial) -> str:
        return "chosen" if trial == self.choice else "within" if self.worst_psnr(trial) >= self.min_psnr else "below"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text(self.heading(), "bold")
        table = Table(COLUMNS[0], box=None, pad_edge=False, header_style="dim")
        for name in COLUMNS[1 : None if self.target.is_measured else -1]:
            table.add_column(name, justify="right", no_wrap=True)
        for trial in self.trials:
            style = {"chosen": "bold green", "within": "", "below": "dim"}[self.state(trial)]
            table.add_row(*map(Text, self.cells(trial)[: len(table.columns)]), style=style)
        yield table
        yield Text(self.legend(), "dim")
        yield from (Text(note, "yellow") for note in self.notes)
        yield Text(self.summary(), "bold green" if self.passed else "bold red")
        if self.passed:
            yield Text(
                f"The choice is recorded in {shlex.quote(str(self.bundle))}, which is ready for build and deploy."
            )
