"""Conditions on a module's dynamic dimensions. Its graph computes what the module does only where they all hold."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from trt_attn.formats.schema import Schema, expect

Sizes = Mapping[str, Any]  # for each dimension a number, or an array of them

# These take two or more arguments, from left to right.
_INFIX: dict[str, Callable[..., Any]] = {
    "or": np.logical_or,
    "and": np.logical_and,
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "+": np.add,
    "*": np.multiply,
    "/": np.true_divide,
    "//": np.floor_divide,
    "%": np.mod,
    "**": np.power,
}
_BINARY = _INFIX | {"min": np.minimum, "max": np.maximum}
_UNARY: dict[str, Callable[..., Any]] = {
    "not": np.logical_not,
    "abs": np.abs,
    "trunc": np.trunc,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sqrt": np.sqrt,
    "log2": np.log2,
}
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


class Guard(Schema):
    """A condition, or a term of one. Each argument is another term, a dimension's name or a number."""

    op: str
    args: "list[Expression]" = Field(min_length=1)

    @model_validator(mode="after")
    def _known_op(self) -> Self:
        expect("op", self.op, _UNARY if len(self.args) == 1 else _BINARY)
        return self

    @classmethod
    def of(cls, op: str, *args: "Expression") -> Self:
        return cls(op=op, args=list(args))

    def holds(self, sizes: Sizes) -> Any:
        """Whether the condition holds at `sizes`: a bool, or an array of bools if the sizes are arrays."""
        return evaluate(self, sizes) != 0

    def __str__(self) -> str:
        if self.op not in _INFIX:
            return f"{self.op}({', '.join(map(str, self.args))})"

        def operand(term: Expression) -> str:
            if not isinstance(term, Guard) or term.op not in _INFIX or _precedence(term.op) > _precedence(self.op):
                return str(term)
            return f"({term})"

        return f" {self.op} ".join(map(operand, self.args))


Expression = Guard | str | int | float


def evaluate(term: Expression, sizes: Sizes) -> Any:
    """Evaluate `term` in float64, which is exact for any tensor's element count. Division by zero gives Inf or NaN."""
    if not isinstance(term, Guard):
        return np.float64(sizes[term] if isinstance(term, str) else term)
    values = [evaluate(argument, sizes) for argument in term.args]
    with np.errstate(all="ignore"):
        return np.float64(_UNARY[term.op](*values) if term.op in _UNARY else reduce(_BINARY[term.op], values))


def dimensions_in(term: Expression) -> list[str]:
    if not isinstance(term, Guard):
        return [term] if isinstance(term, str) else []
    return list(dict.fromkeys(name for argument in term.args for name in dimensions_in(argument)))


def _precedence(op: str) -> int:
    return 0 if op in ("and", "or") else 1 if op in _COMPARISONS else 2 if op == "+" else 3


def nearest_allowed(guards: Sequence[Guard], sizes: Mapping[str, int]) -> dict[str, int]:
    """Sizes near `sizes` at which the guards hold, or `sizes` if none are found.

    Each step mends one guard by changing one dimension: upward if that is possible, and as little as possible.
    """
    found = dict(sizes)
    for _ in range(4 * len(guards) + 1):
        if (broken := next((guard for guard in guards if not guard.holds(found)), None)) is None:
            return found
        changes = []
        for name in dimensions_in(broken):
            values = np.arange(1, 2 * max(found.values()) + 1024)
            allowed = broken.holds({**found, name: values})
            for guard in guards:  # A limit on this dimension alone can never be mended through another.
                allowed = allowed & guard.holds({name: values}) if dimensions_in(guard) == [name] else allowed
            steps = values[allowed] - found[name]
            if len(steps):
                step = int(steps[steps > 0].min() if steps.max() > 0 else steps.max())
                changes.append((step < 0, abs(step), name, step))
        if not changes:
            break
        *_, name, step = min(changes)
        found[name] += step
    return dict(sizes)
