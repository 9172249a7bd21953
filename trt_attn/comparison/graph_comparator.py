"""Runs pieces of a bundle's graph on the backend, and checks a fused op alone."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from trt_attn.backends.base import Backend
from trt_attn.backends.runner import Feed
from trt_attn.comparison import remedies
from trt_attn.comparison.determinism import changed_shares
from trt_attn.comparison.op_case import OpCase
from trt_attn.comparison.report_data import AttentionCost
from trt_attn.comparison.results import CheckId, Output, Results
from trt_attn.comparison.tolerances import Tolerances
from trt_attn.errors import RequirementError, TrtAttnError
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.manifest import OpRecord
from trt_attn.ops import FlashAttention, SparseAttention
from trt_attn.ops.accuracy import Verdict, relative_error
from trt_attn.ops.contract import EIGHT_BITS
from trt_attn.ops.nodes import SPARSITY_INPUT, cut, fused_nodes, node_inputs, read_node, single_node_model


class CannotRun(RequirementError):
    """The backend could not run a subgraph."""


class GraphComparator:
    def __init__(self, bundle: Bundle, backend: Backend, tolerances: Tolerances, results: Results) -> None:
        self.bundle, self.backend, self.tolerances, self.results = bundle, backend, tolerances, results
        self.model, self.options = bundle.shared_model, bundle.manifest.options

    def _op(self, block: str, case: OpCase, subgraph: ir.Model, overflow: tuple[str, float] | None) -> None:
        path, names = case.record.path, list(case.record.outputs.values())
        check = CheckId(block, path, case.op.name)
        if broken := case.broken_promise(subgraph):
            self.results.add(check, broken[0], Verdict("promise", 1, 0), lambda: remedies.for_promise(*broken))
        with self._running(path):
            (actual,) = self.backend.run(subgraph, [case.feed])
        ours = [actual[name] for name in names]

        def remedy() -> str:
            if not all(x.isfinite().all() for x in ours):
                return str(self._range(overflow, actual))
            return remedies.for_op(case.op, block, list(case.inputs.values()), ours, case.reference)

        labels = [f"{path}.{name}" for name in case.record.outputs]
        self.results.compare(
            check, dict(zip(labels, map(Output, ours, case.reference, case.checks), strict=True)), remedy
        )
        self._attention_cost(case, ours[0])
        if case.op.deterministic:
            with self._running(path):
                shares = dict(changed_shares(self.backend, subgraph, case.feed, case.batched, actual))
            way = next((way for way, share in shares.items() if share), "")
            verdict = Verdict("changed", max(shares.values()), 0)
            self.results.add(
                replace(check, view="determinism"), labels[0], verdict, lambda: remedies.NOT_REPEATABLE.format(way)
            )

    def _attention_cost(self, case: OpCase, actual: Tensor) -> None:
        """Record how far 8 bits and sparsity move an attention's output from dense attention in float64."""
        op, inputs, report = case.op, list(case.inputs.values()), self.results.report
        if isinstance(op, SparseAttention) and report.sparsity:
            skipped, (exact,) = op.skipped_share(inputs), op.dense.reference(op.dense_inputs(inputs))
        elif isinstance(op, FlashAttention) and op.precision in EIGHT_BITS:
            skipped, exact = None, case.reference[0]
        else:
            return
        if self.backend.lowers_attention:  # Its small error must not pass for that of 8 bits.
            note = f"Without our kernels, {op.precision} attention ran in {self.options.dtype}, at no cost or gain."
            report.notes += [note] if note not in report.notes else []
        elif actual.shape == exact.shape:
            error = relative_error(actual, exact)
            report.attention.append(AttentionCost(case.record.path, str(op.precision), skipped, error))

    def _sparse_output(self, feed: Feed, dense: Feed) -> None:
        """Record how far the whole graph's outputs move from `dense` at the report's sparsity."""
        report = self.results.report
        if report.sparsity and self.bundle.manifest.takes_sparsity:
            runner = self.backend.open_base(self.model)
            runner.hold(self._threshold())
            outputs = {name: x.cpu() for name, x in runner.infer(feed).items() if x.is_floating_point()}
            report.sparse_output_error = max((relative_error(x, dense[name]) for name, x in outputs.items()), default=0)

    def _threshold(self) -> dict[str, Tensor]:
        return {SPARSITY_INPUT: torch.tensor([self.results.report.sparsity or 0], dtype=torch.float32)}

    def _ops_by_definition(self, stage: str, records: Sequence[OpRecord], model: ir.Model, feed: Feed) -> None:
        """Check each fused op against its definition, on the inputs that the backend computes for it from `feed`."""
        feed = {**feed, **self._threshold()}
        nodes = {node.name: node for node in fused_nodes(model.graph)}
        chosen = {name: record for record in records if (name := f"{record.path}/{record.op_type}") in nodes}
        names = {
            name: dict(zip(record.op.INPUTS, (str(value.name) for value in node_inputs(nodes[name])), strict=False))
            | record.inputs
            for name, record in chosen.items()
        }
        values = self._values(model, (value for own in names.values() for value in own.values()), feed) if names else {}
        for name, record in chosen.items():
            op, specs = read_node(nodes[name])
            inputs = {key: values[value] for key, value in names[name].items()}
            case = OpCase.defined(record, inputs, self.tolerances[stage or record.path])
            # The model's batch may be fixed, and the check of determinism varies it.
            specs = [
                spec._replace(shape=("batch", *spec.shape[1:])) if key in case.batched else spec
                for key, spec in zip(inputs, specs, strict=False)
            ]
            self._op(stage or record.path, case, single_node_model(op, specs), None)

    def _values(self, model: ir.Model, wanted: Iterable[str], feed: Feed) -> dict[str, Tensor]:
        piece = model.clone()
        values = ir.convenience.create_value_mapping(piece.graph)
        names = list(dict.fromkeys(wanted))
        copies = [ir.node("Identity", [values[name]]) for name in names]  # Some are inputs, or weights.
        for name, node in zip(names, copies, strict=True):
            copy = node.outputs[0]
            copy.name, copy.type, copy.shape = f"{name}/copy", values[name].type, values[name].shape
        piece.graph.extend(copies)
        piece.graph.outputs[:] = [node.outputs[0] for node in copies]
        RemoveUnusedNodesPass()(piece)
        with self._running("the graph up to its attention"):
            (outputs,) = self.backend.run(piece, [feed])
        return {name: outputs[f"{name}/copy"] for name in names}

    def _range(self, overflow: tuple[str, float] | None, outputs: Feed) -> str | None:
        return remedies.for_range(self.options.dtype, overflow, list(outputs.values()))

    def _cut(self, path: str, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> ir.Model:
        try:
            return cut(self.model, list(dict.fromkeys(inputs.values())), list(outputs.values()))
        except ValueError as error:
            raise CannotRun(
                f"{path} in model.onnx no longer matches the manifest ({error}). Export the model again."
            ) from error

    @contextmanager
    def _running(self, what: str) -> Iterator[None]:
        """Raise any error as CannotRun naming `what`. The runtimes' errors share no base class, and name no layer."""
        try:
            yield
        except Exception as error:
            cause = str(error).strip().rstrip(".")
            advice = "" if isinstance(error, TrtAttnError) else " If model.onnx was edited, export the model again."
            raise CannotRun(f"{self.backend.name} could not run {what}: {cause}.{advice}") from error
