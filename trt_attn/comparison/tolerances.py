"""How much error each check allows, and which layers are checked."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.ops import accuracy
from trt_attn.ops.accuracy import FP32_ERROR, ToleranceCheck, Verdict, relative_error, row_errors
from trt_attn.ops.contract import Op

# An ONNX graph rounds in more places than PyTorch, such as between a product and its bias.
TIMES_PYTORCH = 3.0
_SINGLE_TOKEN_FACTOR = 10  # times the limit for all tokens together

Texts = str | float | Sequence[str | float] | None


@dataclass(frozen=True)
class Tolerance:
    """A multiple of PyTorch's own error, a fixed relative error, or the larger. With neither, a check's default."""

    times: float | None = None
    fixed: float | None = None

    def limit(self, baseline_error: float) -> float:
        if self.fixed and not self.times:
            return self.fixed
        return max((self.times or TIMES_PYTORCH) * baseline_error, FP32_ERROR, self.fixed or 0)

    def layer(
        self, reference: Tensor, baseline: Tensor, trusted: bool = True, given: Tensor | None = None
    ) -> ToleranceCheck:
        """Make the check of a layer's output. `baseline` is PyTorch's result in the bundle's dtype.

        `given` is the block's residual input. With it, errors are relative to what the block adds.
        """
        if not (trusted and baseline.isfinite().all()):  # PyTorch overflowed, so use the reference, rounded once.
            fits = reference.abs() <= torch.finfo(baseline.dtype).max
            baseline = torch.where(fits, reference.to(baseline.dtype).to(reference.dtype), reference)
        if given is None:
            return accuracy.within(self.limit(relative_error(baseline, reference)), reference)
        added = reference.double() - given.double()
        scale = added if added.norm(dim=-1).median() > 0 else reference
        by_token = partial(row_errors, expected=reference, scale=scale)

        def error(actual: Tensor) -> float:  # RMS over tokens, so that outliers cannot dominate.
            return by_token(actual).square().mean().sqrt().item()

        limit, token_limit = self.limit(error(baseline)), self.limit(by_token(baseline).max().item())
        return _for_each_token(lambda actual: Verdict("error", error(actual), limit), by_token, token_limit)

    def op(self, op: Op, inputs: Sequence[Tensor], reference: Sequence[Tensor]) -> list[ToleranceCheck]:
        if self.fixed:
            checks = [accuracy.within(self.fixed, x) for x in reference]
        else:
            checks = op.tolerance_checks(inputs, reference)
            if self.times and op.ROUNDS_OPERANDS and op.precision != "fp32":
                limit = checks[0](reference[0]).limit * self.times / accuracy.TIMES_PYTORCH
                checks = [accuracy.within(limit, reference[0])]
        pairs = zip(checks, reference, strict=True)
        return [_for_each_token(check, partial(token_errors, reference=x)) for check, x in pairs]


def token_errors(actual: Tensor, reference: Tensor) -> Tensor:
    """The relative error of each token of a fused op's output, one sample after another."""
    return row_errors(actual.flatten(2), reference.flatten(2))


def _for_each_token(check: ToleranceCheck, by_token: Callable[[Tensor], Tensor], least: float = 0) -> ToleranceCheck:
    """Also check the worst token: among a large image's 16,896, one wholly wrong adds less error than rounding."""

    def strict(actual: Tensor) -> Verdict:
        if not (verdict := check(actual)) or verdict.measure != "error":
            return verdict
        worst = Verdict("token", by_token(actual).max().item(), max(_SINGLE_TOKEN_FACTOR * verdict.limit, least))
        return verdict if worst else worst

    return strict


class Tolerances:
    """Tolerances by layer, from rules like `5x`, `0.02` and `single_*=5x`. A later rule overrides an earlier one."""

    def __init__(self, rules: Texts, paths: Collection[str]) -> None:
        self.rules, self._paths = _items(rules), list(paths)
        self._parsed: list[tuple[Collection[str] | None, Tolerance]] = []
        for rule in self.rules:
            pattern, _, text = (part.strip() for part in rule.rpartition("="))
            match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([x\N{MULTIPLICATION SIGN}%]?)", text.lower())
            if not match or not 0 < (number := float(match[1])) < math.inf:
                raise InputError(
                    f"Cannot read --tolerance {rule!r}; give a positive multiple of PyTorch's own error, like 5x, "
                    "or a relative error, like 0.02."
                )
            if not match[2] and number >= 1:
                raise InputError(
                    f"--tolerance {rule} would allow an error of {number:.0%}. For a multiple, write {text}x."
                )
            fixed = {"": number, "%": number / 100}.get(match[2])
            tolerance = Tolerance(fixed=fixed) if fixed else Tolerance(times=number)
            self._parsed.append((matching("--tolerance", [pattern], paths) if pattern else None, tolerance))

    def __getitem__(self, path: str) -> Tolerance:
        return next(
            (tolerance for paths, tolerance in reversed(self._parsed) if paths is None or path in paths), Tolerance()
        )

    def up_to(self, path: str | None = None) -> Tolerance:
        """The loosest tolerance of `path` and the earlier layers, whose errors it inherits. By default, of all."""
        rules = [self[layer] for layer in self._paths[: None if path is None else self._paths.index(path) + 1]]
        times = [rule.times or TIMES_PYTORCH for rule in rules if not rule.fixed]
        return Tolerance(max(times, default=None), max((rule.fixed for rule in rules if rule.fixed), default=None))


def general_rules(rules: Texts) -> list[str]:
    """The rules of --tolerance that name no layer."""
    return [rule for rule in _items(rules) if "=" not in rule]


def chosen_layers(patterns: Texts, paths: Collection[str]) -> set[str]:
    if patterns is not None and not _items(patterns):
        raise InputError("--layers is empty; name a layer, like transformer_blocks.3, or leave it out.")
    return set(paths) if patterns is None else matching("--layers", _items(patterns), paths)


def matching(option: str, patterns: Iterable[str], paths: Collection[str]) -> set[str]:
    """The layers that each pattern names or contains, or else the layer that contains it. InputError if none does."""
    layers: set[str] = set()
    for pattern in patterns:
        forms = pattern, f"{pattern}.*", re.sub(r"(\.(\d+|\*))\.[a-z].*", r"\1", pattern)
        by_form = [{path for path in paths if fnmatchcase(path, form)} for form in forms]
        if not (matches := by_form[0] | by_form[1] or by_form[2]):
            kinds = dict.fromkeys(re.sub(r"\.\d+", ".N", path) for path in paths)
            raise InputError(f"{option} {pattern} matches no layer. Use one that exists, of: {', '.join(kinds)}.")
        layers |= matches
    return layers


def _items(texts: Texts) -> list[str]:
    listed = [] if texts is None else texts if isinstance(texts, list | tuple) else [texts]
    return [item.strip() for text in listed for item in str(text).split(",") if item.strip()]
