"""Writes a graph for each kind of call, as one bundle."""

import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
from torch import nn

from trt_attn.errors import InputError, TraceError
from trt_attn.exporter.component.calls import Axis, Call, Sample, by_kind, dynamic_axes, traceable
from trt_attn.exporter.component.shared_weights import SharedWeights
from trt_attn.exporter.component.tensor_call import Keep, TensorCall
from trt_attn.formats.bundle import GRAPH, GRAPHS, MANIFEST, Bundle
from trt_attn.formats.guards import Guard, dimensions_in
from trt_attn.formats.manifest import Manifest
from trt_attn.formats.routes import Route
from trt_attn.formats.schema import dimension_sizes

log = logging.getLogger(__name__)

# Takes a module, its path in the model, its example, dynamic_shapes and a folder.
WriteGraph = Callable[[nn.Module, str, Any, Any, Path], None]


class Seen(NamedTuple):
    """The size of a graph's dimension in one of the model's example calls."""

    call: int  # its index
    size: int
    is_own: bool  # whether this graph takes the call, and not one for another kind


class GraphSet:
    def __init__(self, folder: Path, write_graph: WriteGraph, needs_any_size: bool = False) -> None:
        """With `needs_any_size`, `add` raises TraceError for a graph that suits little but its example's sizes."""
        self._needs_any_size = needs_any_size
        self._folder, self._write_graph = folder, write_graph
        self._manifests: dict[Path, Manifest] = {}
        self._weights: dict[str, SharedWeights] = {}
        self.seen: dict[Path, dict[str, list[Seen]]] = {}  # by each graph's folder, and then by dimension

    def add_example(self, module: nn.Module, example: Any, dynamic_shapes: Any) -> None:
        """Export the one call of a module that the exporter takes as it is."""
        self._write("", module, "", example, dynamic_shapes)

    def add(
        self,
        module: nn.Module,
        calls: Sequence[Call],
        sizes: Sequence[str] = (),
        named: Mapping[Axis, Any] = {},
        keep: Keep | None = None,
        submodule: str = "",
        blocks: Mapping[str, Any] = {},
        origins: Sequence[int] = (),
    ) -> None:
        """Export graphs until each call has one that takes it.

        `sizes` are the paths of the integers that vary, and `named` the axes that the user made dynamic. `module` is
        the model's `submodule`, or else a run of its `blocks`, which are as in `Route`. Then `origins` has, for each
        call, the index of the model's call that made it.
        """
        samples = [Sample.of(call, sizes) for call in calls]
        group = next(iter(blocks), "").rpartition(".")[0] or submodule
        for kind in by_kind(samples):
            names = dynamic_axes(kind, samples, named)
            waiting = sorted(kind, key=lambda sample: _cost(sample, names))
            limited: set[str] = set()  # the dimensions for whose sizes an earlier graph refused the next sample
            while waiting:  # A guard of the first graph may exclude some sizes.
                first = waiting[0]
                dynamic = {axis: names[axis] for axis in traceable(names, first, samples)}
                try:
                    call, folder = self._trace(group, module, submodule, first, keep, dynamic)
                except TraceError:  # A guard like `frames != 2` leaves one size, which a trace can only fix.
                    if not limited & {*dynamic.values()}:
                        raise
                    dynamic = {axis: name for axis, name in dynamic.items() if name not in limited}
                    call, folder = self._trace(group, module, submodule, first, keep, dynamic)
                manifest = self._manifests[folder]
                if self._needs_any_size and (pinned := [*filter(_pins_sizes, manifest.source.guards)]):
                    raise TraceError(f"Its code makes a constant of its sizes, so a graph needs {pinned[0]}.")
                outputs = [str(value.name) for value in ir.load(folder / GRAPH).graph.outputs]
                assert manifest.source.call is not None
                route = call.route(list(manifest.inputs), outputs, manifest.source.call.narrowed)
                taken = [_dimensions(manifest, first, sample) for sample in waiting]
                route = Route.model_validate(route.model_dump(exclude_unset=True) | {"blocks": blocks})
                self._describe(folder, route, submodule, [sizes for sizes in taken if sizes is not None])
                own = [sample for sample, sizes in zip(waiting, taken, strict=True) if sizes is not None]
                self.seen[folder] = _seen(manifest, own, samples, origins or range(len(calls)))
                waiting = [sample for sample, sizes in zip(waiting[1:], taken[1:], strict=True) if sizes is None]
                limited |= _limiting(manifest, first, waiting[0]) if waiting else set()

    def _trace(
        self, group: str, module: nn.Module, path: str, sample: Sample, keep: Keep | None, dynamic: Mapping[Axis, Any]
    ) -> tuple[TensorCall, Path]:
        call = TensorCall(module, sample, keep, dynamic)
        example = {name: sample.tensors[tensor] for tensor, name in call.parameters.items()}
        shapes: dict[str, dict[int, Any]] = {name: {} for name in example}
        for (tensor, axis), name in dynamic.items():
            shapes[call.parameters[tensor]][axis] = name
        return call, self._write(group, call.module, path, example, shapes)

    def _write(self, group: str, module: nn.Module, path: str, example: Any, dynamic_shapes: Any) -> Path:
        folder = self._folder / GRAPHS / str(len(self._manifests)) if self._manifests else self._folder
        if self._manifests:
            shutil.rmtree(folder, ignore_errors=True)  # what a failed trace left
        folder.mkdir(parents=True, exist_ok=True)
        self._write_graph(module, path, example, dynamic_shapes, folder)
        self._manifests[folder] = Bundle.open(folder).manifest
        if group in self._weights:
            self._weights[group].take(folder)
        else:
            self._weights[group] = SharedWeights(folder)
        return folder

    def _describe(self, folder: Path, route: Route, submodule: str, seen: Sequence[Mapping[str, int]]) -> None:
        if not seen:
            raise InputError("The graph does not take the sizes of the example that it was traced on.")
        spans = {name: (min(sizes[name] for sizes in seen), max(sizes[name] for sizes in seen)) for name in seen[0]}
        self._update_source(folder, submodule=submodule, example_sizes=spans)
        if route.sizes or route.updates or route.blocks or route.complex:
            self._update_source(folder, route=route)
        else:  # The call is one that compare can make of the module itself.
            self._update_source(folder, call=route.call)

    def _update_source(self, folder: Path, **changes: Any) -> None:
        manifest = self._manifests[folder]
        self._manifests[folder] = manifest.model_copy(update={"source": manifest.source.model_copy(update=changes)})

    def finish(self, **source: Any) -> None:
        """Write the manifests. `source` is added to the first, which describes the whole bundle."""
        if len(self._manifests) > 1:
            source["more_graphs"] = len(self._manifests) - 1
            log.info("The bundle has %d graphs.", len(self._manifests))
        self._update_source(self._folder, **source)
        for weights in self._weights.values():
            for folder, changes in weights.link().items():
                self._manifests[folder] = self._manifests[folder].model_copy(update=changes)
        for folder, manifest in self._manifests.items():
            (folder / MANIFEST).write_text(manifest.to_json())


def _seen(
    manifest: Manifest, own: Sequence[Sample], samples: Sequence[Sample], origins: Sequence[int]
) -> dict[str, list[Seen]]:
    """Each dimension's sizes in all the samples that have its first axis. The graph takes those in `own`."""
    axes: dict[str, Axis] = {}
    for path, spec in zip(own[0].tensors, manifest.inputs.values(), strict=True):
        axes = {name: (path, axis) for axis, name in enumerate(spec.shape) if isinstance(name, str)} | axes
    known = [(origin, sample.axes, id(sample) in map(id, own)) for origin, sample in zip(origins, samples, strict=True)]
    return {
        name: [Seen(origin, sizes[axis], is_own) for origin, sizes, is_own in known if axis in sizes]
        for name, axis in axes.items()
    }


def _pins_sizes(guard: Guard) -> bool:
    """As `round(45 / width * height) == 30` does. `width // (width // 2) == 2` holds for most sizes."""
    terms = [term for term in guard.args if not isinstance(term, int | float)]
    is_pinned = guard.op == "==" and len(terms) == 1 and 0 not in guard.args
    trials = ({name: 48 * (start + 2 * index) for index, name in enumerate(dimensions_in(guard))} for start in (1, 8))
    return is_pinned and getattr(terms[0], "op", None) != "%" and not all(map(guard.holds, trials))


def _cost(sample: Sample, dynamic: Mapping[Axis, Any]) -> tuple[int, int, int]:
    """The best example to trace has no dynamic size of 1, which a trace would fix, and is small.

    Nor has it a length of 2, which is 1 once a video's first frame is taken off.
    """
    axes = sample.axes
    twos = sum(axes[axis] == 2 for axis in dynamic if axis[1])
    return sum(axes[axis] < 2 for axis in dynamic), twos, sum(x.numel() for x in sample.tensors.values())


def _shapes(manifest: Manifest, traced: Sample, sample: Sample) -> dict[str, Sequence[int]]:
    return {name: sample.tensors[path].shape for name, path in zip(manifest.inputs, traced.tensors, strict=True)}


def _limiting(manifest: Manifest, traced: Sample, sample: Sample) -> set[str]:
    """The dimensions in the guards that `sample` breaks."""
    sizes = dimension_sizes(manifest.inputs, _shapes(manifest, traced, sample))
    return {name for guard in manifest.source.guards if not guard.holds(sizes) for name in dimensions_in(guard)}


def _dimensions(manifest: Manifest, traced: Sample, sample: Sample) -> dict[str, int] | None:
    """The graph's dynamic dimensions for `sample`, or None if the graph does not take it."""
    shapes = _shapes(manifest, traced, sample)
    sizes = dimension_sizes(manifest.inputs, shapes)
    fits = all(spec.sized(sizes) == shapes[name] for name, spec in manifest.inputs.items())
    return sizes if fits and all(guard.holds(sizes) for guard in manifest.source.guards) else None
