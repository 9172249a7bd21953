"""Collects verdicts into a report, and explains the first failure."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from polygraphy.comparator import Comparator, IterationResult, RunResults
from torch import Tensor

from trt_attn.comparison.report import Report
from trt_attn.comparison.report_data import Breakdown, Layer
from trt_attn.ops.accuracy import ToleranceCheck, Verdict

_COLUMNS = 120  # of a breakdown's map


@dataclass(frozen=True)
class Output:
    actual: Tensor
    reference: Tensor
    tolerance: ToleranceCheck

    def verdict(self) -> Verdict:
        """Judge the output. A wrong shape fails outright, so that it cannot pass by broadcasting."""
        if self.actual.shape != self.reference.shape:
            return Verdict("error", math.inf, self.tolerance(self.reference).limit)
        return self.tolerance(self.actual)


@dataclass(frozen=True)
class CheckId:
    """Where a check belongs in the report. The fields are those of `Layer`."""

    stage: str
    path: str
    kind: str
    view: str = "isolated"


class Results:
    def __init__(self, report: Report, head_dim: int) -> None:
        self.report, self.head_dim = report, head_dim

    def add(self, check: CheckId, output: str, verdict: Verdict, remedy: Callable[[], str]) -> None:
        if not verdict and self.report.passed:
            self.report.remedy = remedy()
        numbers = verdict.measure, verdict.value, verdict.limit, bool(verdict)
        self.report.layers.append(Layer(check.path, check.kind, check.view, check.stage, output, *numbers))

    def compare(self, check: CheckId, outputs: Mapping[str, Output], remedy: Callable[[], str]) -> None:
        """Check each output, and add the one that comes nearest to its limit."""
        # Polygraphy's statistics go wrong in 16 bits, so it gets fp32 copies; the tolerance checks need the real dtype.
        sides = {
            self.report.backend: {name: output.actual.float() for name, output in outputs.items()},
            "pytorch": {name: output.reference for name, output in outputs.items()},
        }
        paired = RunResults([(side, [IterationResult(tensors, runner_name=side)]) for side, tensors in sides.items()])
        verdicts: dict[str, Verdict] = {}

        def compare_func(ours: Any, _: Any) -> dict[str, bool]:
            for name, output in outputs.items():
                verdicts[name] = replace(output, actual=ours[name].to(output.actual.dtype)).verdict()
            # For a key that is an output's name, Polygraphy would sort both tensors, for statistics that nobody sees.
            return {f"check of {name}": bool(verdict) for name, verdict in verdicts.items()}

        passed = Comparator.compare_accuracy(paired, compare_func=compare_func)
        name = max(verdicts, key=lambda name: (not verdicts[name], verdicts[name].value / verdicts[name].limit))
        worst = outputs[name]
        if not passed and not self.report.breakdown and worst.actual.shape == worst.reference.shape:
            self.report.breakdown = self._breakdown(check, name, worst)
        self.add(check, name, verdicts[name], remedy)

    def _breakdown(self, check: CheckId, name: str, output: Output) -> Breakdown:
        actual, reference = (self._by_token_and_head(x.double()) for x in (output.actual, output.reference))
        squares = (actual - reference).square().mean((0, 3)) / reference.square().mean().clamp(min=1e-300)
        tokens = len(squares)
        runs = torch.stack([part.mean(0) for part in squares.split(-(-tokens // _COLUMNS))], 1)
        by_token, by_head, cells = (x.sqrt().tolist() for x in (squares.mean(1), squares.mean(0), runs))
        return Breakdown(check.path, check.kind, name, output.reference.ndim == 4, by_token, by_head, cells)

    def _by_token_and_head(self, x: Tensor) -> Tensor:
        """View `x` as `[batch, tokens, heads, channels]`. Outside attention, a head is a run of adjacent channels."""
        if x.ndim == 4:
            return x
        x = x.flatten(2).mT if x.ndim == 5 else x.reshape(-1, *x.shape[-2:])  # Video has its channels first.
        return x.unflatten(2, (-1, math.gcd(x.shape[2], self.head_dim)))
