"""Runs each stage's subgraph on the backend, and compares its outputs with PyTorch's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn import progress
from trt_attn.backends.base import Backend
from trt_attn.backends.runner import Feed
from trt_attn.comparison import remedies
from trt_attn.comparison.determinism import changed_shares, in_larger_batch
from trt_attn.comparison.graph_comparator import CannotRun, GraphComparator
from trt_attn.comparison.op_case import OpCase
from trt_attn.comparison.quantized import QuantizedLayers
from trt_attn.comparison.results import CheckId, Output, Results
from trt_attn.comparison.tolerances import Tolerances
from trt_attn.comparison.weights import worst_differences
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.device import pytorch_device
from trt_attn.exporter.pytorch_model import arithmetic
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.manifest import LinearRecord, OpRecord, StageRecord
from trt_attn.formats.schema import dimension_sizes
from trt_attn.ops import dtypes
from trt_attn.ops.accuracy import Verdict
from trt_attn.ops.nodes import spec_of

_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|MemoryError|bad_alloc|failed to allocate|CUDA error: 2\b", re.IGNORECASE)


@dataclass(frozen=True)
class Case:
    """A stage's inputs, and PyTorch's outputs: the baseline in the bundle's dtype, the reference in a wider one."""

    inputs: Feed
    baseline: Feed
    reference: Feed


@dataclass
class Expectations:
    """PyTorch's results for one stage, keyed by the stage's own names."""

    isolated: Case
    accumulated_reference: Feed = field(default_factory=dict)  # from the reference run's own earlier outputs
    small_residual: Case | None = None  # with the residual streams scaled down to the size of what is added
    ops: Sequence[OpCase | OpRecord] = ()  # An op that PyTorch does not show is held to its definition.
    overflow: tuple[str, float] | None = None
    linear_inputs: Feed = field(default_factory=dict)  # the baseline's, by the path of each quantised GEMM


class StageComparator(GraphComparator):
    def __init__(
        self, bundle: Bundle, checkpoint: Checkpoint, backend: Backend, tolerances: Tolerances, results: Results
    ) -> None:
        super().__init__(bundle, backend, tolerances, results)
        self.checkpoint = checkpoint
        self.quantized = QuantizedLayers(bundle, self.model.graph, checkpoint)
        self.overflowed = False  # After an overflow, the baseline's accumulated error cannot set a tolerance.

    def stage(self, record: StageRecord, expected: Expectations, ours: Feed) -> tuple[Feed, Feed]:
        """Check a stage. Returns its outputs from `ours`, the backend's own values so far, and from the baseline's."""
        path, names = record.path, record.outputs
        subgraph = self._cut(path, record.inputs, names)
        linears = [linear for linear in record.linears if f"{linear.path}.codes" in subgraph.graph.initializers]
        self.weights(path, subgraph, linears)
        for linear in (
            linear
            for linear in linears
            if linear.output in _value_names(subgraph) and linear.path in expected.linear_inputs
        ):
            self._linear(path, linear, expected.linear_inputs[linear.path], expected.overflow)
        for case in expected.ops:
            if isinstance(case, OpRecord):
                around = {
                    name: value
                    for name, value in (case.inputs | case.outputs).items()
                    if value not in record.inputs.values()
                }
                self._ops_by_definition(
                    path,
                    [case],
                    self._cut(path, record.inputs, around),
                    _renamed(expected.isolated.inputs, record.inputs),
                )
            else:
                self._op(
                    path, case, self._cut(case.record.path, case.record.inputs, case.record.outputs), expected.overflow
                )
        cases = [case for case in (expected.isolated, expected.small_residual) if case]
        feeds = [_renamed(feed, record.inputs) for feed in (ours, *(case.inputs for case in cases))]
        with self._running(path):
            outputs = self.backend.run(subgraph, feeds)
        accumulated, *actual = ({name: result[value] for name, value in names.items()} for result in outputs)
        self.overflowed |= bool(expected.overflow)
        if expected.isolated.reference:
            self._layer(record, subgraph, expected, list(zip(cases, actual, strict=True)), accumulated)
        return accumulated, actual[0]

    def unchecked(self, record: StageRecord, names: Sequence[str], feed: Feed) -> dict[str, Tensor]:
        """Run a stage without checking it, and return the outputs in `names`, for which PyTorch has no values."""
        outputs = {name: record.outputs[name] for name in names}
        with self._running(record.path):
            (result,) = self.backend.run(
                self._cut(record.path, record.inputs, outputs), [_renamed(feed, record.inputs)]
            )
        return {name: result[value] for name, value in outputs.items()}

    def shipped(self, case: Case) -> None:
        sizes = dimension_sizes(self.bundle.manifest.inputs, {name: x.shape for name, x in case.inputs.items()})
        report, reason = self.results.report, self.backend.too_large(sizes)
        try:
            if not reason:
                self._shipped(case)
        except CannotRun as error:
            if not _OUT_OF_MEMORY.search(reason := f"{type(error.__cause__).__name__}: {error.__cause__}"):
                raise
        if reason:
            what = "The whole graph's repeats were" if report.complete else "The as-shipped view was"
            report.notes.append(f"{what} not run: {reason.strip().rstrip('.')}.")

    def _shipped(self, case: Case) -> None:
        """Check the whole model as shipped. Also runs a larger batch, since the other views see only one batch size."""
        batched = [name for name, spec in self.bundle.manifest.inputs.items() if spec.shape[:1] == ["batch"]]
        if self.checkpoint.config.get("_class_name") and not self.bundle.manifest.has_fixed_inputs:
            batched = []  # Nothing shows what else of a learned call follows the batch, and its example has several.
        feeds, batch = [case.inputs], len(case.inputs[batched[0]]) + 1 if batched else None
        if batch and batch <= self.backend.bounds.get("batch", [batch])[-1]:
            feeds.append(in_larger_batch(case.inputs, batched, 1, 0))
        with progress.task("Running the whole model as shipped"), self._running("the whole model"):
            actual, *larger = self.backend.run_whole(self.model, feeds)
            self._sparse_output(case.inputs, actual)
        outputs = {}
        for name, reference in case.reference.items():
            within = self.tolerances.up_to().layer(reference, case.baseline[name], not self.overflowed)
            outputs[name] = Output(actual[name], reference, within)
            for result in larger:
                outputs[f"{name} (in a batch of {batch})"] = Output(result[name][1:], reference, within)

        def remedy() -> str:
            if all(outputs[name].verdict() for name in case.reference):
                return remedies.BATCH.format(batch)
            return self._range(None, actual) or remedies.for_shipped(self.backend.name)

        self.results.compare(CheckId("", "", "model", "shipped"), outputs, remedy)
        if self.options.deterministic:
            with progress.task("Repeating the whole model"), self._running("the whole model"):
                shares = changed_shares(self.backend, self.model, case.inputs, batched, actual, whole=True)
                self.results.report.whole_graph_repeats = {way: not share for way, share in shares}

    def weights(self, path: str, subgraph: ir.Model, linears: Sequence[LinearRecord]) -> None:
        differences = worst_differences(subgraph, self.bundle.path, self.checkpoint)
        differences = differences + [
            difference for linear in linears for difference in self.quantized.differences(linear)
        ]
        if differences:
            worst = max(differences, key=lambda difference: difference.error)
            limit = self.tolerances[path].limit(torch.finfo(dtypes.TORCH[self.options.dtype]).eps / 2)
            self.results.add(
                CheckId(path, path, "weights"),
                worst.key,
                Verdict("error", worst.error, limit),
                lambda: remedies.for_weights(worst, bool(self.checkpoint.loras)),
            )

    def _linear(self, stage: str, record: LinearRecord, x: Tensor, overflow: tuple[str, float] | None) -> None:
        """Check one quantised GEMM. On one input both sides have the same codes, so only 16-bit rounding differs."""
        if not x.isfinite().all():  # The stage's own check names the overflow.
            return
        subgraph = self._cut(record.path, {"x": record.input}, {"y": record.output})
        # Where diffusers repeats a row for each token, the graph has it once.
        x = x[tuple(slice(size if isinstance(size, int) else None) for size in spec_of(subgraph.graph.inputs[0]).shape)]
        with self._running(record.path):
            (actual,) = self.backend.run(subgraph, [{record.input: x}])
        linear, on_device = self.quantized.expected(record), x.to(pytorch_device())
        with arithmetic(x.dtype, on_device.device):
            baseline, reference = linear(on_device).cpu(), linear(on_device.float()).cpu()
        self.results.compare(
            CheckId(stage, record.path, "linear"),
            {
                record.output: Output(
                    actual[record.output], reference, self.tolerances[stage].layer(reference, baseline)
                )
            },
            lambda: self._range(overflow, actual) or remedies.for_linear(record),
        )

    def _layer(
        self,
        record: StageRecord,
        subgraph: ir.Model,
        expected: Expectations,
        runs: Sequence[tuple[Case, Feed]],
        accumulated: Feed,
    ) -> None:
        path, names = record.path, {name: record.outputs[name] for name in expected.isolated.reference}
        kind = record.kind if record.kind in ("block", "glue") else "module"
        check, tolerance = CheckId(path, path, kind), self.tolerances[path]
        outputs = {}
        for (case, actual), suffix in zip(runs, ("", " (small residual)"), strict=False):
            for name in names:
                ours, baseline, reference = _comparable(actual[name], case.baseline[name], case.reference[name])
                residual = case.inputs.get(name) if kind == "block" and reference.ndim == 3 else None
                within = tolerance.layer(reference, baseline, not expected.overflow, residual)
                outputs[names[name] + suffix] = Output(ours, reference, within)

        def remedy() -> str:
            fallback = (
                remedies.GLUE if kind == "glue" else remedies.for_layer(record, self.backend.joins_pairs(subgraph))
            )
            return self._range(expected.overflow, runs[0][1]) or fallback

        self.results.compare(check, outputs, remedy)
        if accumulated_reference := expected.accumulated_reference:
            baselines, trusted = expected.isolated.baseline, not self.overflowed
            checks = {
                name: self.tolerances.up_to(path).layer(accumulated_reference[name], baselines[name], trusted)
                for name in names
            }
            self.results.compare(
                replace(check, view="accumulated"),
                {names[name]: Output(accumulated[name], accumulated_reference[name], checks[name]) for name in names},
                lambda: self._range(expected.overflow, accumulated) or remedies.DRIFT,
            )


def _comparable(*sides: Tensor) -> list[Tensor]:
    """Masks and indices as floats, and at least a matrix."""
    return [torch.atleast_2d(x if x.is_floating_point() else x.float()) for x in sides]


def _value_names(model: ir.Model) -> set[str | None]:
    return {value.name for node in model.graph for value in node.outputs}


def _renamed(values: Feed, names: Mapping[str, str]) -> Feed:
    return {value: values[name] for name, value in names.items()}
