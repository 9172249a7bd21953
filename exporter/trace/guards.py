"""Reads what a trace assumed about a module's sizes out of PyTorch's tracer."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from trt_attn.errors import InputError, TraceError
from trt_attn.formats.guards import Expression, Guard, dimensions_in
from trt_attn.formats.schema import TensorSpec

log = logging.getLogger(__name__)

_OPS = {  # by the name of SymPy's or PyTorch's class
    "Or": "or",
    "And": "and",
    "Not": "not",
    "Equality": "==",
    "Unequality": "!=",
    "StrictLessThan": "<",
    "LessThan": "<=",
    "StrictGreaterThan": ">",
    "GreaterThan": ">=",
    "Add": "+",
    "Mul": "*",
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Pow": "**",
    "PowByNatural": "**",
    "FloatPow": "**",
    "Min": "min",
    "Max": "max",
    "Abs": "abs",
    "TruncToInt": "trunc",
    "TruncToFloat": "trunc",
    "FloorToInt": "floor",
    "floor": "floor",
    "CeilToInt": "ceil",
    "ceiling": "ceil",
    "RoundToInt": "round",
    "OpaqueUnaryFn_sqrt": "sqrt",
    "OpaqueUnaryFn_log2": "log2",
}
# Here PyTorch works out an op's strides, or how to decompose it. That code is no part of the graph.
_STRIDES = re.compile(
    r"torch/(_prims|_refs/|_subclasses/|_ops\.py|_decomp/|_export/|nn/modules/module\.py)|trace/modes"
)
# The CPU has another kernel for some convolutions from a batch of 16 on.
_CHOOSES_KERNEL = re.compile(r"fake_impls\.py.* in conv\b")
# diffusers' Upsample2D calls contiguous() for a large batch or tensor.
_ONLY_CONTIGUOUS = "diffusers/models/upsampling.py"


@dataclass
class TraceGuards:
    required: list[Guard] = field(default_factory=list)
    incidental: list[Guard] = field(default_factory=list)  # those that should only have chosen a memory layout
    derived: dict[str, Expression] = field(default_factory=dict)  # the dimensions that follow from others


def guards_of(program: ExportedProgram, inputs: Mapping[str, TensorSpec]) -> TraceGuards:
    """On the dimensions of `inputs`, the graph's. Raises InputError for a guard that a manifest cannot hold."""
    axes, found = list(_axes(program, inputs)), TraceGuards()
    environment = next((size.node.shape_env for _, size in axes if isinstance(size, torch.SymInt)), None)
    terms = [(name, size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)) for name, size in axes]
    names = _symbol_names(terms)

    def add(guards: list[Guard], guard: Expression) -> None:
        if isinstance(guard, Guard) and guard.op == "and":
            for part in guard.args:
                add(guards, part)
        elif isinstance(guard, Guard) and dimensions_in(guard) and guard not in guards:
            guards.append(guard)

    for name, term in terms:
        if (value := _converted(term, names)) != name:
            add(found.required, Guard.of("==", name, value))
            if isinstance(name, str) and dimensions_in(value) and name not in dimensions_in(value):
                found.derived[name] = value
    for condition, origin in _conditions(environment) if environment else ():
        incidental = _is_about_layout(condition, origin)
        if condition is not sympy.true and not incidental:
            log.debug("The trace assumed %s, at %s.", condition, origin)
        try:
            add(found.incidental if incidental else found.required, _converted(condition, names))
        except InputError:
            if not incidental:
                raise
    for guard in found.required:  # A table's length, say, must be the product of a video's sides.
        for side, value in (guard.args, guard.args[::-1]) if guard.op == "==" else ():
            sources = _sources(value, found.derived)
            if isinstance(side, str) and side not in found.derived and sources and side not in sources:
                found.derived[side] = value
                add(found.incidental, Guard.of(">", side, 1))
    return found


def _sources(term: Expression, derived: Mapping[str, Expression]) -> set[str]:
    """The dimensions that `term` depends on, also through others."""
    names = set(dimensions_in(term))
    return names.union(*(_sources(derived[name], derived) for name in names & derived.keys()))


def branching_at_one(
    program: ExportedProgram, inputs: Mapping[str, TensorSpec], branches: Collection[sympy.Basic]
) -> set[str]:
    """The dimensions in which a size of 1 may send the code down another branch. `branches` is as in `Trace`."""

    def may_branch(size: torch.SymInt) -> bool:
        environment, term = size.node.shape_env, size.node.expr
        conditions = {*map(environment.replace, branches)} - {
            environment.replace(guard.expr) for guard in environment.guards
        }
        own = [condition for condition in conditions if condition.free_symbols & term.free_symbols]
        return not all(term.is_Symbol and _at(condition, term, 1) is sympy.true for condition in own)

    return {str(name) for name, size in _axes(program, inputs) if isinstance(size, torch.SymInt) and may_branch(size)}


def _axes(program: ExportedProgram, inputs: Mapping[str, TensorSpec]) -> Iterator[tuple[str | int, Any]]:
    """Each axis of each input: its name or size in the graph, and its size in the trace."""
    nodes = (node for node in program.graph.nodes if node.op == "placeholder")
    values = (node.meta["val"] for node in nodes if node.name in program.graph_signature.user_inputs)
    traced = [value for value in values if isinstance(value, torch.Tensor | torch.SymInt)]
    for spec, value in zip(inputs.values(), traced, strict=True):
        if isinstance(value, torch.Tensor):
            yield from zip(spec.shape, value.shape, strict=True)


def _symbol_names(terms: list[tuple[str | int, sympy.Expr]]) -> dict[sympy.Symbol, Expression]:
    names: dict[sympy.Symbol, Expression] = {term: name for name, term in reversed(terms) if term.is_Symbol}
    for name, term in terms:  # A derived Dim, like 2 * k + 1, need not have an axis for its k.
        if len(unnamed := term.free_symbols - names.keys()) == 1:
            offset, product = term.as_coeff_Add()
            factor, symbol = product.as_coeff_Mul()
            if symbol in unnamed:
                names[symbol] = Guard.of("//", Guard.of("+", name, -int(offset)) if offset else name, int(factor))
    return names


def _conditions(environment: ShapeEnv) -> Iterator[tuple[sympy.Basic, str]]:
    """Each condition on the inputs' sizes, and the source line that asked for it, if that is known."""
    asked = [(guard.expr, str(guard.sloc.framework_loc)) for guard in environment.guards]
    asked += [(check.expr, "") for checks in environment.deferred_runtime_asserts.values() for check in checks]
    asked = [(environment.replace(condition), origin) for condition, origin in asked]
    # An unbacked symbol is a size that depends on values, and no branch can have been taken on it.
    yield from (pair for pair in asked if not free_unbacked_symbols(pair[0]))

    # A Dim's min and max decide branches without a guard. Other bounds only repeat a guard.
    for symbol, bounds in environment.var_to_range.items():
        if symbol in environment.replacements or free_unbacked_symbols(symbol):
            continue
        for bound, outside, relation in ((bounds.lower, -1, sympy.Ge), (bounds.upper, 1, sympy.Le)):
            if isinstance(bound, sympy.Integer) and bound + outside > 1:
                alone = (condition for condition, _ in asked if condition.free_symbols == {symbol})
                if not any(_at(condition, symbol, bound + outside) is sympy.false for condition in alone):
                    yield relation(symbol, bound), ""


def _at(condition: sympy.Basic, symbol: sympy.Symbol, size: int) -> sympy.Basic | None:
    try:
        return condition.subs(symbol, size)
    except ZeroDivisionError:
        return None


def _is_about_layout(condition: sympy.Basic, origin: str) -> bool:
    if "in check_contiguous" in origin or _CHOOSES_KERNEL.search(origin):
        return True
    if _STRIDES.search(origin):
        is_stride_order = bool(re.search("_prims_common|in matmul", origin)) and not isinstance(condition, sympy.Eq)
        return is_stride_order or isinstance(condition, sympy.Ne) or _excludes_0_or_1(condition)
    return _ONLY_CONTIGUOUS in origin


def _excludes_0_or_1(condition: sympy.Basic) -> bool:
    """Whether it only says that a size is not one of those, which broadcast or have arbitrary strides."""
    if not isinstance(condition, sympy.Rel):
        return False
    size, limit = (condition := condition.canonical).args
    if isinstance(condition, sympy.Ne):
        return limit in (0, 1) and _OPS.get(type(size).__name__) != "%"
    return isinstance(condition, sympy.Gt) and limit in (0, 1)


def _converted(term: sympy.Basic, names: Mapping[sympy.Symbol, Expression]) -> Expression:
    kind = type(term).__name__
    if term in names:
        return names[term]
    if term is sympy.true or term is sympy.false:
        return int(bool(term))
    if term.is_Number:
        return int(term) if term.is_Integer else float(term)
    if kind in ("ToFloat", "Identity"):
        return _converted(term.args[0], names)
    if kind not in _OPS:
        raise TraceError(
            f"The module's code depends on its sizes through {term}, which a bundle cannot check. "
            "Take those sizes out of dynamic_shapes, or keep them the same in every example."
        )
    return Guard.of(_OPS[kind], *(_converted(argument, names) for argument in term.args))
