"""Steps through the model, and gives the comparator PyTorch's results for each layer.

The runs advance in lockstep, so nothing is kept from earlier blocks: the baseline (PyTorch in the bundle's dtype), the
reference (PyTorch in fp32 or fp64), and the backend on its own outputs. Isolated checks use the baseline's inputs, so
a second run of the reference takes its blocks' results from the baseline. PyTorch quantises what the bundle does.

PyTorch shows a value of the graph if a block takes or gives it, or if a module outside the blocks gives it. The
backend computes any other value, which is checked as part of the next one that PyTorch shows.
"""

from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import ExitStack, suppress
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trt_attn import progress
from trt_attn.backends.runner import Feed
from trt_attn.comparison.comparator import Case, Expectations, StageComparator
from trt_attn.comparison.layers import module_of
from trt_attn.comparison.op_case import observed_cases
from trt_attn.comparison.quantized import SimulatedModel
from trt_attn.comparison.taps import AttentionTap, OverflowDetector
from trt_attn.exporter.device import release_memory
from trt_attn.exporter.pytorch_model import ModelSource, SteppedRun, StreamedModel, cast_floats
from trt_attn.formats.manifest import StageRecord
from trt_attn.formats.nested import decoded, tensors_in
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import unnumbered

_LARGE_RESIDUAL = 4  # times the size of what a block adds

Arguments = Mapping[str, Any]  # of a model or a block
Values = dict[str, Tensor]


class _NotAStream(Exception):
    """A block gives something other than its updated arguments, so it cannot be skipped."""


class LayerwiseComparison:
    def __init__(
        self, comparator: StageComparator, source: ModelSource, layers: Mapping[str, StageRecord], chosen: Set[str]
    ) -> None:
        self.comparator, self.layers, self.chosen = comparator, layers, chosen
        self.source = source
        self.values = ir.convenience.create_value_mapping(comparator.model.graph)
        dtype = dtypes.TORCH[comparator.options.dtype]
        with progress.task("Loading the checkpoint"):
            self.baseline = SimulatedModel(comparator.quantized, source, dtype)
            wider = torch.float64 if dtype == torch.float32 else torch.float32
            self.reference = SimulatedModel(comparator.quantized, source, wider)
        self.baseline_values: Values = {}  # by their names in the graph, until no layer reads them any more
        self.backend_values: Values = {}

    def run(self, arguments: Arguments, inputs: Feed, outputs_of: Callable[[Any], Values]) -> Case | None:
        """Check the chosen layers. Returns the whole model's case if all layers were chosen, or else None.

        `outputs_of` gives the graph's outputs from the model's result.
        """
        self.baseline_values, self.backend_values = dict(inputs), dict(inputs)
        records, upcast = list(self.layers.values()), self._upcast(arguments)
        records = records[: 1 + max(map(list(self.layers).index, self.chosen))]
        self._check_embedders([record for record in records if record.kind == "embeddings"], arguments)
        records, idle = [record for record in records if record.kind != "embeddings"], []
        with ExitStack() as stack:
            starts = (self.baseline, arguments), (self.reference, upcast), (self.reference, upcast)
            runs = baseline, isolated, reference = [stack.enter_context(SteppedRun(*start)) for start in starts]
            advance = stack.enter_context(progress.task("Checking each block", len(records)))
            for record in records:
                self._run_unexported_blocks(runs)
                if record.kind == "block" and baseline.path != unnumbered(record.path)[0]:
                    idle.append(record.path)
                    self._compute_missing(record)
                elif record.kind == "block":
                    self._check_block(record, runs)
                elif record.kind == "glue":
                    block = self.layers.get(str(baseline.path))
                    narrow, wide = (self._arguments(block, run.at) if block else {} for run in (baseline, isolated))
                    self._check_outer(record, narrow, wide)
                else:
                    self._check_head(record, runs, outputs_of)
                self._forget_before(record)
                release_memory(cycles=False)
                advance(1)
        if idle:
            note = f"Blocks that these inputs do not use were not checked: {len(idle)}, such as {idle[-1]}."
            self.comparator.results.report.notes.append(note)
        if len(self.chosen) < len(self.layers):
            return None
        return Case(inputs, outputs_of(baseline.at[0]), outputs_of(reference.at[0]))

    def _check_embedders(self, records: list[StageRecord], arguments: Arguments) -> None:
        if records:
            names = [name for record in records for name in record.outputs]
            baseline = self._embedded(self.baseline, arguments, names)
            reference = self._embedded(self.reference, self._upcast(arguments), names)
            reference |= self._tables_in_float64(arguments, baseline, reference)
        for record in records:
            known = {name: name for name in self.baseline_values}
            self._check_outer(record.model_copy(update={"inputs": known}), baseline, reference)

    def _tables_in_float64(self, arguments: Arguments, baseline: Values, reference: Values) -> Values:
        """A wider reference for what a 16-bit model computes in fp32, where one in fp32 shows no error of PyTorch's.

        LTX's RoPE has angles of thousands of radians, so one rounding in another order moves its tables by 1e-4.
        """
        if self.comparator.bundle.manifest.has_fixed_inputs or self.reference.dtype == torch.float64:
            return {}
        in_fp32 = [name for name, x in baseline.items() if x.dtype == torch.float32 and name in reference]
        if not (tables := [name for name in in_fp32 if torch.equal(baseline[name], reference[name])]):
            return {}
        model = SimulatedModel(self.comparator.quantized, self.source, torch.float64)
        widest = self._embedded(model, cast_floats(arguments, torch.float64), tables)
        return {name: widest[name] for name in tables if name in widest}

    def _embedded(self, model: StreamedModel, arguments: Arguments, names: Iterable[str]) -> Values:
        """What PyTorch shows of the embeddings' values, in a run in which the blocks change nothing."""
        shown: Values = {}

        def skip(path: str, given: Arguments) -> Any:
            if path not in self.layers:
                raise _NotAStream
            shown.update(self._arguments(self.layers[path], given) | shown)
            tensors = tensors_in(given)
            if not tensors.keys() >= {*_result_names(self.layers[path])}:
                raise _NotAStream
            return decoded(self.layers[path].returns, tensors.__getitem__)

        calls: dict[str, list[Any]] = {}
        with suppress(_NotAStream):
            model.run(arguments, skip, calls)
        for name in names:
            node, dtype = self.values[name].producer(), self.values[name].dtype
            if not (dtype and dtype.is_floating_point()):  # A mask's node may be named after its stage, not a module.
                continue
            results = calls.get(module_of(node), []) if node else []
            is_result = node and all(module_of(reader) != module_of(node) for reader in node.successors())
            if is_result and len(results) == 1 and isinstance(results[0], Tensor) and node and len(node.outputs) == 1:
                shown.setdefault(name, self._fitted(name, results[0]))
        return shown

    def _check_head(self, record: StageRecord, runs: list[SteppedRun], outputs_of: Callable[[Any], Values]) -> None:
        baseline, isolated, reference = (outputs_of(run.at[0]) for run in runs)
        detector = self._detector()
        for path, results in runs[1].at[1].items():
            detector.see(path, results)
        self._check_outer(record, baseline, isolated, reference, detector)

    def _check_outer(
        self,
        record: StageRecord,
        baseline: Feed,
        reference: Feed,
        accumulated: Feed | None = None,
        detector: OverflowDetector | None = None,
    ) -> None:
        """Check code outside the blocks. PyTorch's results are by their names in the graph."""
        shown = {name: value for name, value in record.outputs.items() if value in baseline and value in reference}
        if record.path in self.chosen:
            case = Case(_pick(self.baseline_values, record.inputs), _pick(baseline, shown), _pick(reference, shown))
            (detector := detector or self._detector()).see(record.path, case.reference)
            self._check(
                record, Expectations(case, _pick(accumulated, shown) if accumulated else {}, overflow=detector.found)
            )
        self._keep(record, _pick(baseline, shown))

    def _check_block(self, record: StageRecord, runs: list[SteppedRun]) -> None:
        baseline, isolated, reference = runs
        path = str(baseline.path)
        if record.path not in self.chosen:  # Only the baseline runs this block; the other runs take its results.
            with self.baseline.loaded(path) as block:
                result = self.baseline.call(block, baseline.at)
            accumulated = self._upcast(result)
        if record.path in self.chosen or not _is_finite(
            result
        ):  # An overflow here must not be blamed on a later layer.
            expected, result, accumulated = self._expectations(record, path, baseline.at, reference.at)
            self._check(record, expected)
        self._keep(record, _outputs(record, result))
        baseline.resume(result)
        isolated.resume(self._upcast(result))
        reference.resume(accumulated)

    def _run_unexported_blocks(self, runs: list[SteppedRun]) -> None:
        """No output of the graph depends on those, but PyTorch's run does not know that."""
        while (path := runs[0].path) is not None and path not in self.layers:
            with self.baseline.loaded(path) as block:
                result = self.baseline.call(block, runs[0].at)
            for run, given in zip(runs, (result, self._upcast(result), self._upcast(result)), strict=True):
                run.resume(given)

    def _expectations(
        self, record: StageRecord, path: str, arguments: Arguments, reference_arguments: Arguments
    ) -> tuple[Expectations, Any, Any]:
        """Also gives the block's results with which the baseline and the reference go on."""
        inputs, detector = _pick(self.baseline_values, record.inputs), self._detector()
        with self.reference.loaded(path) as block:
            with detector.over(block, path):
                wide = self.reference.call(block, self._upcast(arguments))
            detector.see(path, reference := _outputs(record, wide))
            accumulated = self.reference.call(block, reference_arguments)
            if small := _small_residual({name: inputs[name] for name in reference if name in inputs}, reference):
                small_arguments = _with_streams(arguments, small)
                small_reference = _outputs(record, self.reference.call(block, self._upcast(small_arguments)))

        with self.baseline.loaded(path) as block:
            small_case = None
            if small:
                small_case = Case(
                    inputs | small, _outputs(record, self.baseline.call(block, small_arguments)), small_reference
                )
            taps = {
                module: AttentionTap.of(self.baseline.model, module, record.ops)
                for module, _ in (unnumbered(op.path) for op in record.ops)
            }
            with ExitStack() as recordings:
                for tap in taps.values():
                    recordings.enter_context(tap.recording())
                result = self.baseline.call(block, arguments)
            options, tolerance = self.comparator.options, self.comparator.tolerances[record.path]
            with self.baseline.arithmetic():
                ops = observed_cases(record.ops, taps, self.values, self.baseline_values, options, tolerance)
        case = Case(inputs, _outputs(record, result), reference)
        if not _is_finite(result):  # Keep the later isolated checks meaningful.
            dtype, largest = self.baseline.dtype, torch.finfo(self.baseline.dtype).max
            result = tree_map_only(Tensor, lambda x: x.clamp(-largest, largest).to(dtype), wide)
        return Expectations(case, _outputs(record, accumulated), small_case, ops, detector.found), result, accumulated

    def _check(self, record: StageRecord, expected: Expectations) -> None:
        expected.linear_inputs = self.baseline.inputs
        accumulated, isolated = self.comparator.stage(record, expected, _pick(self.backend_values, record.inputs))
        self.backend_values |= {record.outputs[name]: x for name, x in accumulated.items()}
        self.baseline_values |= {record.outputs[name]: x for name, x in isolated.items()}

    def _keep(self, record: StageRecord, shown: Feed) -> None:
        """Later layers get the baseline's outputs, which are by the record's own names."""
        values = {record.outputs[name]: x for name, x in shown.items()}
        self.baseline_values |= values
        self.backend_values = values | self.backend_values
        self._compute_missing(record)

    def _compute_missing(self, record: StageRecord) -> None:
        if missing := [name for name, value in record.outputs.items() if value not in self.baseline_values]:
            outputs = self.comparator.unchecked(record, missing, _pick(self.baseline_values, record.inputs))
            self._keep(record, outputs)

    def _forget_before(self, record: StageRecord) -> None:
        later = list(self.layers.values())[list(self.layers).index(record.path) + 1 :]
        needed = {value for layer in later for value in layer.inputs.values()}
        for values in (self.baseline_values, self.backend_values):
            for name in values.keys() - needed:
                del values[name]

    def _arguments(self, record: StageRecord, arguments: Arguments) -> Values:
        """A block's arguments, by their names in the graph."""
        given = _joined(record.arguments, tensors_in(arguments))
        return {record.arguments[name]: self._fitted(record.arguments[name], x) for name, x in given.items()}

    def _fitted(self, name: str, x: Tensor) -> Tensor:
        """The graph has a complex number as a pair, and a value that is the same for every token only once."""
        x, shape = torch.view_as_real(x) if x.is_complex() else x, self.values[name].shape
        return x[:, :1] if x.ndim == 3 and shape is not None and len(shape) == 3 and shape[1] == 1 else x

    def _upcast(self, values: Any) -> Any:
        return cast_floats(values, self.reference.dtype)

    def _detector(self) -> OverflowDetector:
        return OverflowDetector(self.baseline.dtype == torch.float16)


def _result_names(record: StageRecord) -> list[str]:
    names: list[str] = []
    decoded(record.returns, names.append)
    return names


def _outputs(record: StageRecord, result: Any) -> Values:
    """A block's result, by the names of its stage's outputs."""
    tensors = tensors_in({"result": result}).values()
    return _joined(record.outputs, dict(zip(_result_names(record), tensors, strict=False)))


def _joined(names: Iterable[str], tensors: Feed) -> Values:
    """The tensor for each name that has one. A name like `text+image` joins several along their tokens."""
    parts = {
        name: [tensors[part] for part in name.split("+")] for name in names if tensors.keys() >= {*name.split("+")}
    }
    return {name: torch.cat(found, 1) if found[1:] else found[0] for name, found in parts.items()}


def _with_streams(arguments: Arguments, streams: Feed) -> Arguments:
    """The inverse of `_joined`: a block's arguments with those streams in place of their own."""
    tensors, swaps = tensors_in(arguments), dict[int, Tensor]()
    for name, stream in streams.items():
        parts = [tensors[part] for part in name.split("+")]
        swaps.update(zip(map(id, parts), stream.split([x.shape[1] for x in parts], 1), strict=True))
    return tree_map_only(Tensor, lambda x: swaps.get(id(x), x), arguments)


def _small_residual(streams: Feed, reference: Feed) -> Values:
    """The streams with each token scaled down to the size of what the block adds to it, if they are much larger.

    The rounding error of a large residual stream would hide a fault in the block's update. A block normalises each
    token first, so it computes nearly the same update for the small stream, where the fault shows.
    """
    streams = {name: x for name, x in streams.items() if x.ndim == 3}
    shares = {name: (reference[name] - x).norm(dim=-1) / x.float().norm(dim=-1) for name, x in streams.items()}
    if not any(share.nanmedian() < 1 / _LARGE_RESIDUAL for share in shares.values()):
        return {}
    scales = {name: share.nan_to_num(1).clamp(2**-14, 1).log2().round().exp2() for name, share in shares.items()}
    return {name: (x * scales[name][..., None]).to(x.dtype) for name, x in streams.items()}


def _is_finite(result: Any) -> bool:
    return all(x.isfinite().all() for x in tensors_in({"result": result}).values())


def _pick(values: Mapping[str, Tensor], names: Mapping[str, str]) -> Values:
    """The values that `names` maps to, under its keys."""
    return {name: values[value] for name, value in names.items()}
