"""Runs each piece of the graph on the backend, and holds its outputs to PyTorch's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn import progress
from trt_attn.comparison import remedies
from trt_attn.comparison.backends import Backend, Feed
from trt_attn.comparison.determinism import among_others, changed_shares
from trt_attn.comparison.ledger import Check, Ledger, Output
from trt_attn.comparison.limits import Tolerances
from trt_attn.comparison.op_case import OpCase
from trt_attn.comparison.weights import worst_differences
from trt_attn.errors import RequirementError, TrtAttnError
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.manifest import StageRecord
from trt_attn.ops import dtypes
from trt_attn.ops.accuracy import Verdict
from trt_attn.ops.nodes import cut

_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|MemoryError|bad_alloc|failed to allocate|CUDA error: 2\b", re.IGNORECASE)


class CannotRun(RequirementError):
    """A piece of the graph gave no output at all."""


@dataclass(frozen=True)
class Trial:
    """A stage's inputs, and its outputs from PyTorch in the bundle's dtype and in a wider one."""

    inputs: Feed
    plain: Feed
    exact: Feed


@dataclass
class Evidence:
    """What PyTorch made of one stage. Tensors go by the stage's own names."""

    isolated: Trial
    exact_so_far: Feed = field(default_factory=dict)  # from the wide run, whose own outputs feed forward
    shrunk: Trial | None = None  # with the residual streams scaled down to the size of what is added
    ops: Sequence[OpCase] = ()
    overflow: tuple[str, float] | None = None


class Examiner:
    def __init__(
        self, bundle: Bundle, checkpoint: Checkpoint, backend: Backend, tolerances: Tolerances, ledger: Ledger
    ) -> None:
        self.bundle, self.checkpoint, self.backend = bundle, checkpoint, backend
        self.tolerances, self.ledger = tolerances, ledger
        self.model, self.options = bundle.load_model(check_stages=True), bundle.manifest.options
        self.overflowed = False  # From then on, PyTorch's own accumulated error sets no standard.

    def stage(self, record: StageRecord, evidence: Evidence, ours: Feed) -> dict[str, Tensor]:
        """Check a stage, and return its outputs for `ours`, the backend's own values so far."""
        path, names = record.path, record.outputs
        piece = self._cut(path, record.inputs, names)
        self._weights(path, piece)
        for case in evidence.ops:
            self._op(path, case, evidence.overflow)
        trials = [each for each in (evidence.isolated, evidence.shrunk) if each]
        feeds = [_renamed(feed, record.inputs) for feed in (ours, *(trial.inputs for trial in trials))]
        with self._running(path):
            results = self.backend.run(piece, feeds)
        so_far, *actual = ({name: each[value] for name, value in names.items()} for each in results)
        self.overflowed |= bool(evidence.overflow)
        self._layer(record, evidence, list(zip(trials, actual, strict=True)), so_far)
        return so_far

    def shipped(self, trial: Trial) -> None:
        report, reason = self.ledger.report, self.backend.too_large()
        try:
            if not reason:
                self._shipped(trial)
        except CannotRun as error:
            if not _OUT_OF_MEMORY.search(reason := f"{type(error.__cause__).__name__}: {error.__cause__}"):
                raise
        if reason:
            what = "The whole graph's repeats were" if report.complete else "The as-shipped view was"
            report.notes.append(f"{what} not run: {reason.strip().rstrip('.')}.")

    def _shipped(self, trial: Trial) -> None:
        """It also runs behind another sample, since the other views see only one batch size."""
        batched = [name for name, spec in self.bundle.manifest.inputs.items() if spec.shape[0] == "batch"]
        exact, plain, feeds = trial.exact["sample"], trial.plain["sample"], [trial.inputs]
        if (batch := len(exact) + 1) <= self.backend.bounds.get("batch", [batch])[-1]:
            feeds.append(among_others(trial.inputs, batched, 1, 0))
        with progress.task("Running the whole model as shipped"), self._running("the whole model"):
            actual, *larger = self.backend.run_whole(self.model, feeds)
        judge = self.tolerances.up_to().layer(exact, plain, not self.overflowed)
        outputs = {"sample": Output(actual["sample"], exact, judge)}
        outputs |= {f"sample (in a batch of {batch})": Output(each["sample"][1:], exact, judge) for each in larger}

        def remedy() -> str:
            if outputs["sample"].verdict():
                return remedies.BATCH.format(batch)
            return self._range(None, actual) or remedies.for_shipped(self.backend.name)

        self.ledger.judge(Check("", "", "model", "shipped"), outputs, remedy)
        if self.options.deterministic:
            with progress.task("Repeating the whole model"), self._running("the whole model"):
                shares = changed_shares(self.backend, self.model, trial.inputs, batched, actual, whole=True)
                self.ledger.report.whole_graph_repeats = {way: not share for way, share in shares}

    def _weights(self, path: str, piece: ir.Model) -> None:
        if differences := worst_differences(piece, self.bundle.path, self.checkpoint):
            worst = max(differences, key=lambda each: each.error)
            limit = self.tolerances[path].limit(torch.finfo(dtypes.TORCH[self.options.dtype]).eps / 2)
            self.ledger.add(
                Check(path, path, "weights"),
                worst.key,
                Verdict("error", worst.error, limit),
                lambda: remedies.for_weights(worst, bool(self.checkpoint.loras)),
            )

    def _op(self, block: str, case: OpCase, overflow: tuple[str, float] | None) -> None:
        path, names = case.record.path, list(case.record.outputs.values())
        check, piece = Check(block, path, case.op.name), self._cut(path, case.record.inputs, case.record.outputs)
        if broken := case.broken_promise(piece):
            self.ledger.add(check, broken[0], Verdict("promise", 1, 0), lambda: remedies.for_promise(*broken))
        with self._running(path):
            (actual,) = self.backend.run(piece, [case.feed])
        ours = [actual[name] for name in names]

        def remedy() -> str:
            if not all(x.isfinite().all() for x in ours):
                return str(self._range(overflow, actual))
            return remedies.for_op(case.op, block, list(case.inputs.values()), ours, case.exact)

        labels = [f"{path}.{name}" for name in case.record.outputs]
        self.ledger.judge(check, dict(zip(labels, map(Output, ours, case.exact, case.judges), strict=True)), remedy)
        if case.op.deterministic:
            with self._running(path):
                shares = dict(changed_shares(self.backend, piece, case.feed, case.batched, actual))
            way = next((way for way, share in shares.items() if share), "")
            verdict = Verdict("changed", max(shares.values()), 0)
            self.ledger.add(
                replace(check, view="determinism"), labels[0], verdict, lambda: remedies.NOT_REPEATABLE.format(way)
            )

    def _layer(self, record: StageRecord, evidence: Evidence, runs: Sequence[tuple[Trial, Feed]], so_far: Feed) -> None:
        path, names = record.path, record.outputs
        kind = record.kind if record.kind in ("block", "glue") else "module"
        check, tolerance = Check(path, path, kind), self.tolerances[path]
        outputs = {}
        for (trial, actual), suffix in zip(runs, ("", " (small residual)"), strict=False):
            for name in names:
                exact, given = trial.exact[name], trial.inputs[name] if kind == "block" else None
                judge = (
                    tolerance.glue(exact)
                    if kind == "glue"
                    else tolerance.layer(exact, trial.plain[name], not evidence.overflow, given)
                )
                outputs[names[name] + suffix] = Output(actual[name], exact, judge)

        def remedy() -> str:
            tokens = sum(evidence.isolated.plain[name].shape[1] for name in names)
            other = remedies.GLUE if kind == "glue" else remedies.for_layer(record, tokens)
            return self._range(evidence.overflow, runs[0][1]) or other

        self.ledger.judge(check, outputs, remedy)
        if exact_so_far := evidence.exact_so_far:
            plain, trusted = evidence.isolated.plain, not self.overflowed
            judges = {
                name: self.tolerances.up_to(path).layer(exact_so_far[name], plain[name], trusted) for name in names
            }
            self.ledger.judge(
                replace(check, view="accumulated"),
                {names[name]: Output(so_far[name], exact_so_far[name], judges[name]) for name in names},
                lambda: self._range(evidence.overflow, so_far) or remedies.DRIFT,
            )

    def _range(self, overflow: tuple[str, float] | None, outputs: Feed) -> str | None:
        return remedies.for_range(self.options.dtype, overflow, list(outputs.values()))

    def _cut(self, path: str, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> ir.Model:
        try:
            return cut(self.model, list(inputs.values()), list(outputs.values()))
        except ValueError as error:
            raise CannotRun(
                f"{path} in model.onnx no longer matches the manifest ({error}). Export the model again."
            ) from error

    @contextmanager
    def _running(self, what: str) -> Iterator[None]:
        """The runtimes' exceptions share no base class, and do not say which layer was running."""
        try:
            yield
        except Exception as error:
            cause = str(error).strip().rstrip(".")
            advice = "" if isinstance(error, TrtAttnError) else " If model.onnx was edited, export the model again."
            raise CannotRun(f"{self.backend.name} could not run {what}: {cause}.{advice}") from error


def _renamed(values: Feed, names: Mapping[str, str]) -> Feed:
    return {value: values[name] for name, value in names.items()}
