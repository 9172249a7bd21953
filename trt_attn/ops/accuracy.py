"""What "correct" means for an op's outputs. The tests and `compare` share these limits."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

FP32_ERROR = 1e-5
MISROUNDED_SHARE = 0.01
TIMES_PYTORCH = 2.0
# The error of 8-bit attention on DINOv2's activations: its mean over the layers, and that of the worst layer.
EIGHT_BIT_TARGETS = {"int8": (0.02, 0.03), "fp8": (0.04, 0.07)}


@dataclass(frozen=True)
class Verdict:
    measure: str
    value: float
    limit: float

    def __bool__(self) -> bool:
        return math.isfinite(self.value) and self.value <= self.limit


ToleranceCheck = Callable[[Tensor], Verdict]


def relative_error(actual: Tensor, expected: Tensor, scale: Tensor | None = None) -> float:
    """The L2 norm of the difference, divided by the norm of `scale`, which defaults to `expected`.

    The result is not finite if any element is not.
    """
    error = (actual.double() - expected.double()).norm().item()
    size = (expected if scale is None else scale).double().norm().item()
    if error == 0:
        return 0.0
    return error / size if size else math.inf


def within(limit: float, expected: Tensor, scale: Tensor | None = None) -> ToleranceCheck:
    return lambda actual: Verdict("error", relative_error(actual, expected, scale), limit)


def near_baseline(baseline: Tensor, expected: Tensor, scale: Tensor | None = None) -> ToleranceCheck:
    """Allows a multiple of the error of `baseline`, PyTorch's result in the working dtype."""
    baseline_error = relative_error(baseline, expected, scale)
    # Where PyTorch itself overflows it sets no standard, and a few roundings are allowed instead.
    if not math.isfinite(baseline_error):
        baseline_error = torch.finfo(baseline.dtype).eps
    return within(max(TIMES_PYTORCH * baseline_error, FP32_ERROR), expected, scale)


def row_errors(actual: Tensor, expected: Tensor, scale: Tensor | None = None, min_norm: float = 0) -> Tensor:
    """The error along the last axis, relative to that row of `scale`. A norm near zero is clamped."""
    errors = (actual.double() - expected.double()).norm(dim=-1).flatten()
    sizes = (expected if scale is None else scale).double().norm(dim=-1).flatten()
    floor = max(min_norm, sizes.median().item() / 16) if len(sizes) else 0
    return torch.where(errors == 0, 0, errors / sizes.clamp(min=floor))


def correctly_rounded(expected: Tensor) -> ToleranceCheck:
    """Allows a small share of misrounded elements. Each row must be close too, or one wholly wrong token would pass."""

    def check(actual: Tensor) -> Verdict:
        rounded = expected.to(actual.dtype)
        finfo = torch.finfo(actual.dtype)
        share = (actual != rounded).sum().item() / max(1, actual.numel())
        verdict = Verdict("misrounded", share if actual.isfinite().all() else math.nan, MISROUNDED_SHARE)
        if verdict and share:
            worst = Verdict("token", row_errors(actual, rounded, min_norm=finfo.tiny).max().item(), 2 * finfo.eps)
            return verdict if worst else worst
        return verdict

    return check


def as_close_as(dtype: torch.dtype, expected: Tensor) -> ToleranceCheck:
    """The check for a result that is computed in fp32, and then rounded once to `dtype`."""
    return within(FP32_ERROR, expected) if dtype == torch.float32 else correctly_rounded(expected)


def rounded_once(dtype: torch.dtype, expected: Tensor) -> ToleranceCheck:
    """Like `as_close_as`, but for sums that cancel and so misround more often.

    Allows 1.1 times the error of one rounding. A second rounding would give 1.4 times.
    """
    return within(1.1 * relative_error(expected.to(dtype), expected) + FP32_ERROR, expected)


def log_sum_exp(expected: Tensor, baseline: Tensor | None = None) -> ToleranceCheck:
    """The check for a log-sum-exp. Rows with no visible key must be -inf, and the other rows are compared."""
    empty = expected.isneginf()
    finite = expected.masked_fill(empty, 0)
    check = near_baseline(
        finite if baseline is None else baseline.masked_fill(empty, 0), finite, finite.abs().clamp(min=1)
    )
    return lambda actual: check(actual.masked_fill(empty, math.nan).masked_fill(empty & actual.isneginf(), 0))
