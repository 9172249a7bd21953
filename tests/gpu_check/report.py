"""What the jobs found, as Markdown."""

from collections import Counter
from dataclasses import dataclass, field

BAD = ("failed", "hung")


@dataclass
class Result:
    group: str  # the problem, whose timings can be compared
    name: str
    kernel: str | None = None  # the variant that it runs
    source: str | None = None  # that variant's file
    status: str = "not run"  # or passed, failed, hung, skipped; or timed, for a peer
    detail: str = ""
    seconds: float | None = None


@dataclass
class Report:
    machine: str = ""
    results: list[Result] = field(default_factory=list)
    error: str = ""  # why a worker could not start
    elapsed: float = 0

    def exit_status(self):
        if any(each.status in BAD for each in self.results):
            return 1
        return 2 if self.error or not any(each.status == "passed" for each in self.results) else 0

    def summary(self):
        counts = Counter(each.status for each in self.results)
        found = ", ".join(f"{count} {status}" for status, count in sorted(counts.items())) or "nothing was run"
        return f"After {self.elapsed:.0f} s: {found}. {self.error}".strip()

    def markdown(self):
        lines = ["# GPU check", "", self.machine, "", self.summary()]
        if bad := [each for each in self.results if each.status in BAD]:
            lines += ["", "## Failures", "", *(f"- {x.group}, {x.name}: {x.status}, {_cell(x.detail)}" for x in bad)]
        for group in dict.fromkeys(each.group for each in self.results):
            results = [each for each in self.results if each.group == group]
            peer = min((each.seconds for each in results if each.status == "timed"), default=None)
            lines += ["", f"## {group}", "", "| Job | Result | ms | Speed, of the fastest peer's | Detail |"]
            lines.append("|---|---|--:|--:|---|")
            for each in results:
                time = f"{each.seconds * 1e3:.3f}" if each.seconds else ""
                speed = f"{peer / each.seconds:.2f}x" if peer and each.seconds else ""
                lines.append(f"| {each.name} | {each.status} | {time} | {speed} | {_cell(each.detail)} |")
        return "\n".join(lines) + "\n"


def _cell(text):
    return " ".join(text.replace("|", "/").split())
