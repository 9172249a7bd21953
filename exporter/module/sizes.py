"""Finds the sizes at which a module's graph is right, from the tracer's guards and from runs beside PyTorch.

The guards alone would not do. The tracer assumes that no dynamic size is 1 and records nothing of that, it sees nothing
of the translation to ONNX, and many of its guards only choose a memory layout.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trt_attn.errors import InputError, TraceError, first_line
from trt_attn.exporter.module.run import run_as_it_is, run_widened
from trt_attn.exporter.trace import Trace, export_program
from trt_attn.exporter.trace.blocks import BlockMarker
from trt_attn.exporter.trace.guards import branching_at_one, guards_of
from trt_attn.formats import bundle
from trt_attn.formats.guards import Guard, Sizes, dimensions_in, evaluate
from trt_attn.formats.module_call import Arguments
from trt_attn.formats.schema import TensorSpec
from trt_attn.lora.inputs import zeros_for
from trt_attn.ops.accuracy import relative_error
from trt_attn.plugins.ort import session

log = logging.getLogger(__name__)

# These limits look for another computation, not for a loss of precision. `compare` has the tight ones.
_FP32_ERROR, _FP16_ERROR, _BF16_ERROR = 1e-4, 4e-3, 3e-2
_TIMES_PYTORCH = 5
_FLIPPED_SHARE = 0.25  # of an output like an argmax, which 16-bit rounding may change


def checked_guards(
    module: nn.Module,
    arguments: Arguments,
    inputs: Mapping[str, TensorSpec],
    traced: Trace,
    folder: Path,
) -> list[Guard]:
    """The guards for the graph in `folder`, from its trace. Raises InputError if it is wrong at a second size."""
    if not any(spec.dynamic for spec in inputs.values()):
        return []
    own = guards_of(traced.program, inputs)
    guards, incidental = _distinct(own.required), _distinct(own.incidental)
    space = _SizeSpace(_example_sizes(arguments, inputs), own.derived)
    candidates = [space.second_size(guards, incidental, larger) for larger in (False, True)]
    try:
        probe = _Probe(module, arguments, inputs, folder)
    except (session.OnnxRuntimeError, InputError) as error:
        _refuse_invalid(module, error)
        log.warning("The export cannot be checked at other sizes, so the bundle refuses a size of 1. %s", error)
        return _distinct(guards + [Guard.of(">", name, 1) for name in space.free] + incidental)

    # Small inputs are quick, but the example's indices may not fit them.
    second = next((sizes for sizes in candidates if probe.runs(sizes)), candidates[-1])
    if fault := probe.fault(second):
        raise TraceError(
            f"Cannot export {type(module).__name__} with these sizes dynamic: at {_shown(second)}, {fault}. "
            "Take the axes that its code cannot vary out of dynamic_shapes, or give them one size in every example."
        )
    for guard in incidental:
        if (sizes := space.satisfying([*guards, Guard.of("not", guard)], second)) and probe.fault(sizes):
            guards.append(guard)
    return _distinct(guards + list(_guards_at_one(probe, space, second, guards, traced)))


def check_repeats(module: nn.Module, arguments: Arguments, inputs: Mapping[str, TensorSpec], folder: Path) -> None:
    """Raises InputError if a graph with repeated blocks and fixed sizes is wrong. `checked_guards` runs any other."""
    try:
        probe = _Probe(module, arguments, inputs, folder)
    except (session.OnnxRuntimeError, InputError) as error:
        _refuse_invalid(module, error)
        log.warning("The export cannot be checked against the module. %s", error)
        return
    if fault := probe.fault({}):
        raise InputError(
            f"Cannot export {type(module).__name__}: on the example, {fault}. Its blocks may depend on state outside "
            "them, such as a global variable. Pass that to each block as an argument."
        )


def _refuse_invalid(module: nn.Module, error: Exception) -> None:
    """Another runtime may have an op that the CPU's lacks, but none can run a graph whose shapes do not fit."""
    if "ShapeInferenceError" in str(error):
        raise TraceError(f"Cannot export {type(module).__name__}: its translation to ONNX is not valid. {error}")


def _guards_at_one(
    probe: "_Probe", space: "_SizeSpace", second: Sizes, guards: list[Guard], traced: Trace
) -> Iterator[Guard]:
    """Tries a size of 1 in each dimension, in each pair, and in all."""
    refused: list[set[str]] = []
    branching = branching_at_one(traced.program, probe.inputs, traced.branches)
    for count in sorted({1, 2, len(space.free)}):
        for names in combinations(space.free, count):
            sizes = space.completed({**second, **dict.fromkeys(names, 1)})
            on_these = [guard for guard in guards if {*dimensions_in(guard)} <= {*names}]
            if any(fewer <= {*names} for fewer in refused) or not _all_hold(on_these, sizes):
                continue
            if not _all_hold(guards, sizes):
                sizes = space.satisfying(guards, sizes) or sizes
            is_right = _all_hold(guards, sizes) and not probe.fault(sizes)
            # With a size of 1, the code may reach other branches on the remaining sizes.
            may_branch = count == 1 < len(space.free) and names[0] in branching
            further = probe.guards_at(sizes, repeat_blocks=bool(traced.calls)) if is_right and may_branch else []
            above_one = [Guard.of(">", name, 1) for name in names]
            if not is_right or further is None:
                refused.append({*names})
                yield above_one[0] if count == 1 else Guard.of("or", *above_one)
            for guard in further or ():
                if guard not in guards and dimensions_in(guard) != [*names]:
                    yield Guard.of("or", *above_one, guard)


class _SizeSpace:
    """Chooses sizes. Only the free dimensions are chosen, and the derived ones follow."""

    def __init__(self, example: dict[str, int], derived: Mapping[str, Any]) -> None:
        self.example, self.derived = example, derived
        self.free = [name for name in example if name not in derived]

    def completed(self, sizes: Sizes) -> dict[str, Any]:
        sizes = dict(sizes)
        for _ in self.derived:  # One may follow from another.
            sizes |= {name: evaluate(term, sizes).astype(np.int64) for name, term in self.derived.items()}
        return sizes

    def second_size(self, guards: list[Guard], incidental: list[Guard], larger: bool) -> Sizes:
        """Every free dimension differs from the example's. Raises InputError if the guards allow no such size."""
        for wanted in (guards + incidental, guards):
            sizes, fixed = self.example, []
            for index, name in enumerate(self.free):
                start = self.example[name] + 1 if larger else 5 + 2 * index
                values = np.r_[start : 2 * self.example[name] + start + 64, start - 1 : 1 : -1]
                values = values[values != self.example[name]]
                if len(values := values[self._allowed(wanted, sizes, name, values)]):
                    sizes = self.completed(sizes | {name: values[0]})
                else:
                    fixed.append(name)
            if not fixed:
                return sizes
        doubled = self.completed({name: 2 * size for name, size in self.example.items()})
        if _all_hold(guards, doubled):  # Some dimensions can change only together.
            return doubled
        reasons = " and ".join(str(guard) for guard in guards if fixed[0] in dimensions_in(guard))
        raise TraceError(
            f"The module's graph works only where {fixed[0]} is {self.example[fixed[0]]}, since its trace assumed "
            f"{reasons}. Adaptive pooling and area interpolation can cause that. Take that axis out of dynamic_shapes, "
            "or give it one size in every example."
        )

    def satisfying(self, guards: list[Guard], sizes: Sizes) -> dict[str, Any] | None:
        """`sizes`, with one that is above 1 changed to another small one so that the guards hold."""
        for name in (name for name in self.free if sizes[name] > 1):
            values = np.arange(2, 2 * sizes[name] + 8)
            if len(values := values[self._allowed(guards, sizes, name, values)]):
                return self.completed({**sizes, name: values[0]})
        return None

    def _allowed(self, guards: list[Guard], sizes: Sizes, name: str, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(_all_hold(guards, self.completed({**sizes, name: values})), values.shape)


class _Probe:
    """Runs the saved graph and the module on the example, repeated or cut to other sizes."""

    def __init__(self, module: nn.Module, arguments: Arguments, inputs: Mapping[str, TensorSpec], folder: Path) -> None:
        if len(_tensors(arguments)) != len(inputs):
            raise InputError("One of its dynamic arguments is a number.")
        self.module, self.arguments, self.inputs = module, arguments, inputs
        model = ir.load(folder / bundle.GRAPH)
        self.session = session.create_session(model, folder, low_memory=True)
        self.held = zeros_for(model.graph)
        dtypes = {value.dtype for node in model.graph.all_nodes() for value in (*node.inputs, *node.outputs) if value}
        limits = {ir.DataType.BFLOAT16: _BF16_ERROR, ir.DataType.FLOAT16: _FP16_ERROR}
        self.limit = max((limit for dtype, limit in limits.items() if dtype in dtypes), default=_FP32_ERROR)
        self._outcomes: dict[str, tuple[bool, str | None]] = {}

    def runs(self, sizes: Sizes) -> bool:
        return self._outcome(sizes)[0]

    def fault(self, sizes: Sizes) -> str | None:
        """What is wrong at those sizes, if anything."""
        return self._outcome(sizes)[1]

    def guards_at(self, sizes: Sizes, repeat_blocks: bool) -> list[Guard] | None:
        """Those of another trace of the module, or None if it cannot be traced there."""
        arguments, shapes = self._resized(sizes), torch.export.ShapesCollection()
        for x, spec in zip(_tensors(arguments), self.inputs.values(), strict=True):
            named = [axis for axis, size in enumerate(spec.shape) if isinstance(size, str) and x.shape[axis] > 1]
            shapes[x] = dict.fromkeys(named, torch.export.Dim.AUTO)
        try:
            with BlockMarker(self.module, self.module.state_dict()).marking() if repeat_blocks else nullcontext():
                return guards_of(export_program(self.module, arguments, shapes), self.inputs).required
        except Exception:  # The module's code may raise anything.
            log.debug("Cannot trace the module at %s.", _shown(sizes), exc_info=True)
            return None

    def _outcome(self, sizes: Sizes) -> tuple[bool, str | None]:
        if (key := _shown(sizes)) not in self._outcomes:
            try:
                self._outcomes[key] = True, self._difference(self._resized(sizes))
            except Exception as error:  # The module's code may raise anything.
                self._outcomes[key] = False, f"it fails ({first_line(error)})"
            log.debug("At %s: %s.", key, self._outcomes[key][1] or "the graph agrees with PyTorch")
        return self._outcomes[key]

    def _difference(self, arguments: Arguments) -> str | None:
        # The graph runs first. It refuses an index that is out of range, which on a GPU would end PyTorch's context.
        feed = {name: x.cpu() for name, x in zip(self.inputs, _tensors(arguments), strict=True)}
        outputs = session.run(self.session, feed | self.held)
        expected, wide = _outputs(run_as_it_is(self.module, arguments)), None
        if len(outputs) != len(expected):
            return f"the graph has {len(outputs)} outputs, and PyTorch has {len(expected)}"
        for index, ((name, ours), theirs) in enumerate(zip(outputs.items(), expected, strict=True)):
            if theirs.ndim == 0 and ours.numel() == 1:
                ours = ours.reshape(())
            if ours.shape != theirs.shape:
                return f"the graph's {name} has the shape {list(ours.shape)}, and PyTorch's has {list(theirs.shape)}"
            if not theirs.is_floating_point():
                if (ours != theirs).sum() > (self.limit > _FP32_ERROR) * _FLIPPED_SHARE * theirs.numel():
                    return f"the graph's {name} differs from PyTorch's"
            elif not (error := _error(ours, theirs)) <= self.limit:
                wide = wide or _outputs(run_widened(self.module, arguments))
                if not _error(ours, wide[index]) <= _TIMES_PYTORCH * min(_error(theirs, wide[index]), 0.1):
                    return f"the graph's {name} differs from PyTorch's by {error:.2g}"
        return None

    def _resized(self, sizes: Sizes) -> Arguments:
        specs, generator = iter(self.inputs.values()), torch.Generator().manual_seed(0)

        def resized(x: Tensor) -> Tensor:
            is_dummy = x.is_floating_point() and x.numel() > 1 and bool(x.min() == x.max())
            for axis, size in enumerate(next(specs).sized(sizes)):
                x = x.index_select(axis, torch.arange(int(size), device=x.device) % x.shape[axis])
            # An example of zeros or ones would hide most differences.
            return x + torch.rand(x.shape, generator=generator).to(x) if is_dummy else x

        return tree_map_only(Tensor, resized, self.arguments)


def _example_sizes(arguments: Arguments, inputs: Mapping[str, TensorSpec]) -> dict[str, int]:
    shapes = zip(
        (x.shape for x in _tensors(arguments) if x.ndim), (s.shape for s in inputs.values() if s.shape), strict=False
    )
    return {
        name: size for shape, names in shapes for size, name in zip(shape, names, strict=False) if isinstance(name, str)
    }


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _outputs(result: Any) -> list[Tensor]:
    """A number in the result is an output of the graph too."""
    return [torch.as_tensor(x).cpu() for x in tree_leaves(result) if isinstance(x, Tensor | int | float)]


def _error(actual: Tensor, expected: Tensor) -> float:
    both_special = (expected.isinf() & (actual == expected)) | (expected.isnan() & actual.isnan())
    return relative_error(actual.masked_fill(both_special, 0), expected.masked_fill(both_special, 0))


def _all_hold(guards: Sequence[Guard], sizes: Sizes) -> Any:
    holds: Any = True
    for guard in guards:
        holds = holds & guard.holds(sizes)
    return holds


def _distinct(guards: list[Guard]) -> list[Guard]:
    return list({str(guard): guard for guard in guards}.values())


def _shown(sizes: Sizes) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())
