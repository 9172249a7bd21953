"""Takes PyTorch through the model a stage at a time, and hands each stage's evidence to the examiner.

Three runs go abreast, so nothing is kept from earlier blocks: PyTorch in the bundle's dtype ("plain"), PyTorch in a
wider one ("wide"), and the backend on its own outputs ("ours"). The isolated checks take the plain run's values.
"""

import ctypes
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trt_attn import progress
from trt_attn.comparison.backends import Feed
from trt_attn.comparison.examiner import Evidence, Examiner, Trial
from trt_attn.comparison.op_case import OpCase
from trt_attn.comparison.reference import PausedRun, StreamedModel, widened
from trt_attn.comparison.taps import AttentionTap, OverflowWatch
from trt_attn.exporter.families.base import FamilyExporter
from trt_attn.exporter.options import Options
from trt_attn.formats.manifest import Manifest, StageRecord
from trt_attn.models.attention import projections
from trt_attn.ops import dtypes

_LARGE_RESIDUAL = 4  # times the size of what a block adds


def layers_of(manifest: Manifest, family: FamilyExporter) -> dict[str, list[str]]:
    """The path of each layer in running order, with the names of its outputs."""
    layers: dict[str, list[str]] = {}
    for name, path in family.stages(Options(**dict(manifest.options)))[0].producers.items():
        layers.setdefault(path, []).append(name)
    return layers | {record.path: list(record.outputs) for record in manifest.stages[1:]}


class Walk:
    def __init__(
        self, examiner: Examiner, family: FamilyExporter, layers: Mapping[str, list[str]], chosen: Collection[str]
    ) -> None:
        self.examiner, self.family, self.layers, self.chosen = examiner, family, layers, chosen
        self.stages = examiner.bundle.manifest.stages
        self.records = {record.path: record for record in self.stages}
        self.options = Options(**dict(examiner.options))
        dtype = dtypes.TORCH[self.options.dtype]
        with progress.task("Loading the checkpoint"):
            self.plain = StreamedModel(examiner.checkpoint, family, dtype)
            wider = torch.float64 if dtype == torch.float32 else torch.float32
            self.wide = StreamedModel(examiner.checkpoint, family, wider)
        self.latest: dict[str, Tensor] = {}  # the plain run's value of each name
        self.ours: dict[str, Tensor] = {}

    def go(self, arguments: Mapping[str, Any], inputs: Feed) -> Trial | None:
        """Check the chosen layers. If that is all of them, returns the whole model's trial."""
        wide_arguments, head = widened(arguments, self.wide.dtype), self.stages[-1]
        self.latest, self.ours = dict(inputs), dict(inputs)
        self._embeddings(arguments, wide_arguments)
        order = list(self.layers)
        last = max(map(order.index, self.chosen))
        blocks = [path for path in self.plain.blocks if order.index(path) <= last]
        with PausedRun(self.plain, arguments) as plain, PausedRun(self.wide, wide_arguments) as wide:
            with progress.task("Checking each block", len(blocks)) as advance:
                for path in blocks:
                    self._arrive(path, self.family.block_inputs(path, plain.at))
                    self._block(self.records[path], plain, wide)
                    _release_freed_memory()
                    advance(1)
            if rest := list(self.plain.blocks)[len(blocks) :]:
                self._arrive(rest[0], self.family.block_inputs(rest[0], plain.at))
                return None
            (sample, calls), (exact, _) = plain.at, wide.at

        self._arrive(head.path, self.family.head_inputs(calls))
        if head.path in self.chosen:
            given, watch = _pick(self.latest, head.inputs), self._watch()
            with self.wide.arithmetic(), watch.over(piece := self.family.head(self.wide.model)):
                isolated = piece(widened(list(given.values()), self.wide.dtype))
            trial = Trial(given, {"sample": sample}, {"sample": isolated})
            self.examiner.stage(head, Evidence(trial, {"sample": exact}, overflow=watch.found), self.ours)
        return Trial(inputs, {"sample": sample}, {"sample": exact}) if len(self.chosen) == len(order) else None

    def _watch(self) -> OverflowWatch:
        return OverflowWatch(self.plain.dtype == torch.float16)

    def _embeddings(self, arguments: Mapping[str, Any], wide_arguments: Mapping[str, Any]) -> None:
        record, own = self.stages[0], [path for path in self.layers if path not in self.records]
        plain, exact = self._embedded(self.plain, arguments, own), self._embedded(self.wide, wide_arguments, own)
        given = _pick(self.latest, record.inputs)
        self.latest |= _pick(plain, record.outputs)
        self.ours |= self.latest
        for path in (path for path in own if path in self.chosen):  # The stage holds several modules.
            part, watch = (
                record.model_copy(update={"path": path, "outputs": _pick(record.outputs, self.layers[path])}),
                self._watch(),
            )
            watch.see(path, _pick(exact, self.layers[path]))
            self.ours |= self.examiner.stage(part, Evidence(Trial(given, plain, exact), overflow=watch.found), given)

    def _embedded(self, model: StreamedModel, arguments: Mapping[str, Any], own: list[str]) -> dict[str, Tensor]:
        """The first value of each name, from a run in which the blocks change nothing."""
        seen: dict[str, Tensor] = {}

        def skip(path: str, arguments: dict[str, Any]) -> list[Tensor]:
            inputs = self.family.block_inputs(path, arguments)
            seen.update(inputs | seen)
            return [inputs[name] for name in self.family.block_outputs(list(self.records[path].outputs))]

        _, calls = model.run(arguments, skip)
        # The model's own modules show what no block reads as it is.
        made = {name: calls[path][1] for path in own for name in self.layers[path]}
        return made | self.family.head_inputs(calls) | seen

    def _arrive(self, path: str, observed: Feed) -> None:
        """Take note of a stage's inputs in the plain run. Glue just before that stage must make exactly those."""
        earlier = reversed(self.stages[: list(self.records).index(path)])
        for before in reversed(list(takewhile(lambda stage: stage.kind == "glue", earlier))):
            given, made = (
                _pick(self.latest, before.inputs),
                self.family.to_stage({**self.latest, **observed}, before.outputs),
            )
            self.latest |= made
            if before.path in self.chosen:
                made = self.examiner.stage(
                    before, Evidence(Trial(given, made, widened(made, torch.float32))), self.ours
                )
            self.ours |= made
        self.latest |= observed

    def _block(self, record: StageRecord, plain: PausedRun, wide: PausedRun) -> None:
        path, names = record.path, list(record.outputs)
        if path not in self.chosen:  # Only the plain run goes on, and the other two start again from it.
            with self.plain.loaded(path) as block:
                outputs = self._call(self.plain, block, plain.at, names)
        if path in self.chosen or not _finite(outputs):  # An overflow here must not be blamed on a chosen layer.
            evidence = self._evidence(record, plain.at, wide.at)
            self.ours |= self.examiner.stage(record, evidence, self.ours)
            outputs, exact = dict(evidence.isolated.plain), evidence.exact_so_far
            if not _finite(outputs):  # Keep the later isolated checks meaningful.
                largest = torch.finfo(self.plain.dtype).max
                outputs = {
                    n: x.clamp(-largest, largest).to(self.plain.dtype) for n, x in evidence.isolated.exact.items()
                }
        else:
            self.ours, exact = self.ours | outputs, widened(outputs, self.wide.dtype)
        returned = self.family.to_block(outputs, plain.at)
        self.latest |= outputs | returned
        plain.resume(list(returned.values()))
        wide.resume(list(self.family.to_block(exact, wide.at).values()))

    def _call(
        self, model: StreamedModel, block: Any, arguments: Mapping[str, Any], names: list[str]
    ) -> dict[str, Tensor]:
        returned = dict(zip(self.family.block_outputs(names), model.call(block, arguments), strict=True))
        return self.family.to_stage(returned, names)

    def _evidence(self, record: StageRecord, arguments: dict[str, Any], wide_arguments: dict[str, Any]) -> Evidence:
        path, names, watch = record.path, list(record.outputs), self._watch()
        given = _pick(self.latest, record.inputs)

        def call(model: StreamedModel, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
            return self._call(model, block, arguments, names)

        with self.wide.loaded(path) as block:
            with watch.over(block, path):
                exact = call(self.wide, widened(arguments, self.wide.dtype))
            watch.see(path, exact)
            exact_so_far = call(self.wide, wide_arguments)
            if small := _shrunk(_pick(given, names), exact):
                swaps = {id(self.latest[name]): x for name, x in self.family.to_block(small, arguments).items()}
                small_arguments = tree_map_only(Tensor, lambda x: swaps.get(id(x), x), arguments)
                small_exact = call(self.wide, widened(small_arguments, self.wide.dtype))

        with self.plain.loaded(path) as block:
            shrunk = Trial(given | small, call(self.plain, small_arguments), small_exact) if small else None
            taps = {op.path: self._tap(op.path) for op in record.ops}
            with ExitStack() as recordings:
                for tap in taps.values():
                    recordings.enter_context(tap.recording())
                plain = call(self.plain, arguments)
            tables, tolerance = _pick(given, ("cos", "sin")), self.examiner.tolerances[path]
            options = self.options
            asked = {
                "precision": options.block_precision.get(path, options.precision),
                "deterministic": options.deterministic,
            }
            with self.plain.arithmetic():
                ops = [OpCase.observed(op, asked, taps[op.path], tables, tolerance) for op in record.ops]
        return Evidence(Trial(given, plain, exact), exact_so_far, shrunk, ops, watch.found)

    def _tap(self, path: str) -> AttentionTap:
        module = self.plain.model.get_submodule(path)
        return AttentionTap(module, [name for names in projections(module).values() for name in names])


def _shrunk(streams: Feed, exact: Feed) -> dict[str, Tensor]:
    """The streams with each token scaled down to the size of what the block adds to it, if they are much larger.

    Rounding a large stream costs more than a fault in what is added. A block normalises each token before it reads it,
    so it adds much the same to the small stream, where that fault shows.
    """
    shares = {name: (exact[name] - x).norm(dim=-1) / x.float().norm(dim=-1) for name, x in streams.items()}
    if not any(share.nanmedian() < 1 / _LARGE_RESIDUAL for share in shares.values()):
        return {}
    scales = {name: share.nan_to_num(1).clamp(2**-14, 1).log2().round().exp2() for name, share in shares.items()}
    return {name: (x * scales[name][..., None]).to(x.dtype) for name, x in streams.items()}


def _release_freed_memory() -> None:
    """glibc keeps freed memory that lies below anything still in use, and so would grow with each block."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _finite(values: Feed) -> bool:
    return all(x.isfinite().all() for x in values.values())


def _pick(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: values[name] for name in names}
