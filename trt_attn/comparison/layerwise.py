"""Steps through the model, and gives the comparator PyTorch's results for each stage.

Three runs advance in lockstep, so nothing is kept from earlier blocks: the baseline (PyTorch in the bundle's dtype),
the reference (PyTorch in fp32 or fp64), and the backend on its own outputs. Isolated checks use the baseline's inputs.
Both of PyTorch's runs quantise the layers that the bundle does.
"""

from collections.abc import Collection, Mapping, Set
from contextlib import ExitStack
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trt_attn import progress
from trt_attn.backends.runner import Feed
from trt_attn.comparison.comparator import Case, Expectations, StageComparator
from trt_attn.comparison.op_case import OpCase
from trt_attn.comparison.quantized import SimulatedModel
from trt_attn.comparison.taps import AttentionTap, OverflowDetector
from trt_attn.exporter.device import moved, release_memory
from trt_attn.exporter.families.base import FamilyExporter
from trt_attn.exporter.options import op_attributes
from trt_attn.exporter.pytorch_model import SteppedRun, StreamedModel, cast_floats
from trt_attn.families.attention import projections
from trt_attn.formats.manifest import Manifest, StageRecord
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import unnumbered

_LARGE_RESIDUAL = 4  # times the size of what a block adds

Arguments = Mapping[str, Any]  # of a diffusers model or block
Values = dict[str, Tensor]
LayerOutputs = dict[str, list[str]]


def layers_of(manifest: Manifest, family: FamilyExporter) -> LayerOutputs:
    """The path of each layer in running order, with the names of its outputs."""
    layers: LayerOutputs = {}
    for name, path in family.stages(manifest.options)[0].producers.items():
        layers.setdefault(path, []).append(name)
    return layers | {record.path: list(record.outputs) for record in manifest.stages[1:]}


class LayerwiseComparison:
    def __init__(
        self, comparator: StageComparator, family: FamilyExporter, layers: LayerOutputs, chosen: Set[str]
    ) -> None:
        self.comparator, self.family, self.layers, self.chosen = comparator, family, layers, chosen
        self.stages = comparator.bundle.manifest.stages
        self.records = {record.path: record for record in self.stages}
        dtype = dtypes.TORCH[comparator.options.dtype]
        with progress.task("Loading the checkpoint"):
            self.baseline = SimulatedModel(comparator.quantized, family, dtype)
            wider = torch.float64 if dtype == torch.float32 else torch.float32
            self.reference = SimulatedModel(comparator.quantized, family, wider)
        self.baseline_values: Values = {}  # the latest of each name
        self.backend_values: Values = {}
        self.idle: list[str] = []  # the layers that diffusers does not run for these inputs

    def run(self, arguments: Arguments, inputs: Feed) -> Case | None:
        """Check the chosen layers. Returns the whole model's case if all layers were chosen, or else None."""
        upcast, head = self._upcast(arguments), self.stages[-1]
        self.baseline_values, self.backend_values = dict(inputs), dict(inputs)
        order, patterns = list(self.layers), self.family.idle_layers(arguments)
        self.idle = [path for path in order if any(fnmatchcase(path, pattern) for pattern in patterns)]
        if self.idle:
            self.comparator.results.report.notes.append(
                f"{len(self.idle)} layers, such as {self.idle[-1]}, were not checked: these inputs do not use them."
            )
        self._embeddings(arguments)
        last = max(map(order.index, self.chosen))
        blocks = [path for path in self.baseline.blocks if order.index(path) <= last]
        with SteppedRun(self.baseline, arguments) as baseline, SteppedRun(self.reference, upcast) as reference:
            with progress.task("Checking each block", len(blocks)) as advance:
                for path in blocks:
                    if path not in self.idle:
                        self._check_glue_before(path, self.family.block_inputs(path, baseline.at))
                        self._block(self.records[path], baseline, reference)
                    release_memory(cycles=False)
                    advance(1)
            if baseline.path:
                self._check_glue_before(baseline.path, self.family.block_inputs(baseline.path, baseline.at))
                return None
            whole, calls = Case(inputs, {"sample": baseline.at[0]}, {"sample": reference.at[0]}), baseline.at[1]

        self._check_glue_before(head.path, self.family.head_inputs(calls))
        if head.path in self.chosen:
            head_inputs, detector = _pick(self.baseline_values, head.inputs), self._detector()
            with self.reference.arithmetic(), detector.over(module := self.family.head(self.reference.model)):
                sample = module(moved(self._upcast(list(head_inputs.values())), self.reference.device))
            isolated = Case(head_inputs, whole.baseline, {"sample": sample.cpu()})
            self._check(head, Expectations(isolated, whole.reference, overflow=detector.found))
        return whole if len(self.chosen) == len(order) else None

    def _check(self, record: StageRecord, expected: Expectations) -> None:
        expected.linear_inputs = self.baseline.inputs
        self.backend_values |= self.comparator.stage(record, expected, self.backend_values)

    def _upcast(self, values: Any) -> Any:
        return cast_floats(values, self.reference.dtype)

    def _detector(self) -> OverflowDetector:
        return OverflowDetector(self.baseline.dtype == torch.float16)

    def _embeddings(self, arguments: Arguments) -> None:
        record = self.stages[0]
        embedders = [path for path in self.layers if path not in {*self.records, *self.idle}]
        baseline = self._embedded(self.baseline, arguments, embedders)
        reference = self._embedded(self.reference, self._upcast(arguments), embedders)
        case = Case(_pick(self.baseline_values, record.inputs), baseline, reference)
        if unused := [name for name in record.outputs if name not in baseline]:  # Later stages take them all the same.
            self.baseline_values |= self.comparator.unchecked(record, unused, case.inputs)
        self.baseline_values |= {name: baseline[name] for name in record.outputs if name in baseline}
        self.backend_values |= self.baseline_values
        for path in embedders:  # The stage holds several modules.
            if path not in self.chosen:
                continue
            names = [name for name in self.layers[path] if name in baseline]
            part = record.model_copy(update={"path": path, "outputs": _pick(record.outputs, names)})
            detector = self._detector()
            detector.see(path, _pick(reference, names))
            expected = Expectations(case, overflow=detector.found, linear_inputs=self.baseline.inputs)
            self.backend_values |= self.comparator.stage(part, expected, case.inputs)

    def _embedded(self, model: StreamedModel, arguments: Arguments, own: list[str]) -> Values:
        """The first value of each name, from a run in which the blocks change nothing."""
        seen: Values = {}

        def skip(path: str, arguments: Arguments) -> list[Tensor]:
            inputs = self.family.block_inputs(path, arguments)
            seen.update(inputs | seen)
            return [inputs[name] for name in self.family.block_outputs(list(self.records[path].outputs))]

        _, calls = model.run(arguments, skip)
        # A value that no block takes unchanged is read from the module that makes it.
        outputs = {
            name: calls[path][1] for path in own for name in self.layers[path] if isinstance(calls[path][1], Tensor)
        }
        return outputs | self.family.embedded(calls) | self.family.head_inputs(calls) | seen

    def _check_glue_before(self, path: str, observed: Feed) -> None:
        """Check that the glue stages just before `path` produce exactly `observed`, that stage's baseline inputs."""
        earlier = reversed(self.stages[: list(self.records).index(path)])
        for glue in reversed(list(takewhile(lambda stage: stage.kind == "glue", earlier))):
            inputs = _pick(self.baseline_values, glue.inputs)
            outputs = self.family.to_stage({**self.baseline_values, **observed}, glue.outputs)
            self.baseline_values |= outputs
            if glue.path in self.chosen:
                self._check(glue, Expectations(Case(inputs, outputs, cast_floats(outputs, torch.float32))))
            else:
                self.backend_values |= outputs
        self.baseline_values |= observed

    def _block(self, record: StageRecord, baseline: SteppedRun, reference: SteppedRun) -> None:
        if record.path not in self.chosen:  # Only the baseline runs this block; the other runs take its outputs.
            with self.baseline.loaded(record.path):
                outputs = self._call(self.baseline, record, baseline.at)
        if record.path in self.chosen or not _finite(outputs):  # An overflow here must not be blamed on a chosen layer.
            expected = self._expectations(record, baseline.at, reference.at)
            self._check(record, expected)
            outputs, accumulated = dict(expected.isolated.baseline), expected.accumulated_reference
            if not _finite(outputs):  # Keep the later isolated checks meaningful.
                dtype, largest = self.baseline.dtype, torch.finfo(self.baseline.dtype).max
                outputs = {
                    name: x.clamp(-largest, largest).to(dtype) for name, x in expected.isolated.reference.items()
                }
        else:
            self.backend_values, accumulated = self.backend_values | outputs, self._upcast(outputs)
        returned = self.family.to_block(outputs, baseline.at)
        self.baseline_values |= outputs | returned
        baseline.resume(list(returned.values()))
        reference.resume(list(self.family.to_block(accumulated, reference.at).values()))

    def _call(self, model: StreamedModel, record: StageRecord, arguments: Arguments) -> Values:
        """Run diffusers' block, which must be loaded, and return its outputs under the stage's names."""
        names, outputs = list(record.outputs), model.call(model.blocks[record.path], arguments)
        return self.family.to_stage(dict(zip(self.family.block_outputs(names), outputs, strict=True)), names)

    def _expectations(self, record: StageRecord, arguments: Arguments, reference_arguments: Arguments) -> Expectations:
        path, inputs, detector = record.path, _pick(self.baseline_values, record.inputs), self._detector()
        with self.reference.loaded(path) as block:
            with detector.over(block, path):
                reference = self._call(self.reference, record, self._upcast(arguments))
            detector.see(path, reference)
            accumulated = self._call(self.reference, record, reference_arguments)
            if small := _small_residual(_pick(inputs, record.outputs), reference):
                swaps = {id(self.baseline_values[n]): x for n, x in self.family.to_block(small, arguments).items()}
                small_arguments = tree_map_only(Tensor, lambda x: swaps.get(id(x), x), arguments)
                small_reference = self._call(self.reference, record, self._upcast(small_arguments))

        with self.baseline.loaded(path):
            small_case = None
            if small:
                small_case = Case(inputs | small, self._call(self.baseline, record, small_arguments), small_reference)
            taps = {module: self._tap(module) for module, _ in (unnumbered(op.path) for op in record.ops)}
            with ExitStack() as recordings:
                for tap in taps.values():
                    recordings.enter_context(tap.recording())
                baseline = self._call(self.baseline, record, arguments)
            tables = {name[-3:]: x for name, x in inputs.items() if name.rpartition(".")[2] in ("cos", "sin")}
            tolerance = self.comparator.tolerances[path]
            asked = op_attributes(self.comparator.options, path)
            with self.baseline.arithmetic():
                ops = []
                for op in record.ops:
                    tap, index = taps[unnumbered(op.path)[0]], unnumbered(op.path)[1]
                    tap.sdpa = self.family.attention_calls(tap.calls, moved(inputs, self.baseline.device))[index]
                    ops.append(OpCase.observed(op, asked, tap, tables, tolerance))
        return Expectations(Case(inputs, baseline, reference), accumulated, small_case, ops, detector.found)

    def _tap(self, path: str) -> AttentionTap:
        module = self.baseline.model.get_submodule(path)
        return AttentionTap(module, [name for names in projections(module).values() for name in names])


def _small_residual(streams: Feed, reference: Feed) -> Values:
    """The streams with each token scaled down to the size of what the block adds to it, if they are much larger.

    The rounding error of a large residual stream would hide a fault in the block's update. A block normalises each
    token first, so it computes nearly the same update for the small stream, where the fault shows.
    """
    shares = {name: (reference[name] - x).norm(dim=-1) / x.float().norm(dim=-1) for name, x in streams.items()}
    if not any(share.nanmedian() < 1 / _LARGE_RESIDUAL for share in shares.values()):
        return {}
    scales = {name: share.nan_to_num(1).clamp(2**-14, 1).log2().round().exp2() for name, share in shares.items()}
    return {name: (x * scales[name][..., None]).to(x.dtype) for name, x in streams.items()}


def _finite(values: Feed) -> bool:
    return all(x.isfinite().all() for x in values.values())


def _pick(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: values[name] for name in names}
