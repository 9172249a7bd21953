"""Checks a transformer whose calls were learned: each of its graphs, and the weights that stay in PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from trt_attn.backends.base import Backend
from trt_attn.backends.choice import open_backend
from trt_attn.backends.runner import Feed, Runner
from trt_attn.backends.step import Step
from trt_attn.comparison import remedies
from trt_attn.comparison.comparator import Case
from trt_attn.comparison.component_model import ComponentModel
from trt_attn.comparison.components import add_other_graphs
from trt_attn.comparison.one_graph import CHANNELS, compare_graph
from trt_attn.comparison.report import Report
from trt_attn.comparison.results import CheckId, Results
from trt_attn.comparison.tolerances import Texts, Tolerances, chosen_layers
from trt_attn.comparison.weights import difference_from
from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.device import moved, release_memory
from trt_attn.exporter.pipeline.probes import calls_at
from trt_attn.exporter.pytorch_model import checked_model
from trt_attn.families import pipeline_for
from trt_attn.families.video import VIDEO_PIPELINES
from trt_attn.formats.bundle import PYTORCH_WEIGHTS, Bundle
from trt_attn.formats.captures import read_capture
from trt_attn.formats.components import TRANSFORMER
from trt_attn.ops import dtypes
from trt_attn.ops.accuracy import Verdict
from trt_attn.ops.nodes import numbered
from trt_attn.runtime import model_of
from trt_attn.sizes import Size

_SIZE, _FRAMES = Size(256, 256), 9


class LearnedChecks:
    """The constructor and `prepare` raise InputError for a bad option, before any long work."""

    def __init__(self, bundle: Bundle, checkpoint: Checkpoint, layers: Texts, tolerance: Texts) -> None:
        self.bundle, self.checkpoint, self.graphs = bundle, checkpoint, bundle.graphs()
        family = bundle.manifest.family()
        checked_model(checkpoint, family, torch.float32)
        self.models = [ComponentModel.of(graph, family.model, checkpoint) for graph in self.graphs]
        self.paths = [model.paths(graph) for model, graph in zip(self.models, self.graphs, strict=True)]
        every = list(dict.fromkeys(path for own in self.paths for path in own))
        self.chosen, self.tolerances = chosen_layers(layers, every), Tolerances(tolerance, every or [""])
        self.covers_all = len(self.chosen) == len(every)

    def prepare(self, runtime: Backend, captured: Path | None, size: Size | None, batch: int | None, _: int) -> None:
        """Find each graph's inputs: in the capture, in the pipeline's calls at that size, or else in its example."""
        self.backends = [runtime, *(open_backend(graph, runtime.name) for graph in self.graphs[1:])]
        if captured:
            try:
                self.feeds = self._feeds_of([read_capture(captured)])
            except InputError as error:
                raise InputError(f"{captured} does not fit this bundle. {error}") from error
        elif size or batch:
            self.feeds = self._feeds_of(self._calls_at(size or _SIZE, batch or 1))
        else:
            examples = map(ComponentModel.with_example, self.models, self.backends)
            self.feeds = {index: model.feed for index, model in enumerate(examples)}

    def run(self, runtime: Backend, notes: Sequence[str], sparsity: float | None) -> tuple[Report, Feed, Case | None]:
        """The first graph that is checked gives the report its own layers, and the others follow under their names."""
        wanted = [index for index in self.feeds if self.covers_all or self.chosen & {*self.paths[index]}]
        if not wanted:
            raise InputError("These inputs reach none of the layers that --layers names. Leave one of the two out.")
        report, feed, whole = self._compare(wanted[0], sparsity)
        report.notes += notes
        if self.covers_all:
            self._check_pytorch_weights(report)
        others = {numbered(TRANSFORMER, index): index for index in wanted[1:]}
        add_other_graphs(report, others, lambda _, index: self._compare(index, sparsity)[0])
        if unused := len(self.graphs) - len(self.feeds):
            report.notes.append(f"{unused} of {len(self.graphs)} graphs are for other calls, and were not checked.")
        return report, feed, whole

    def _compare(self, index: int, sparsity: float | None) -> tuple[Report, Feed, Case | None]:
        release_memory()
        model, chosen = replace(self.models[index], feed=self.feeds[index]), self.chosen & {*self.paths[index]}
        return compare_graph(self.backends[index], model, chosen, self.tolerances, sparsity)

    def _calls_at(self, size: Size, batch: int) -> list[dict[str, Any]]:
        """The pipeline's calls for its usual prompt length, and for a short video if it makes videos."""
        if (pipeline := self.bundle.manifest.source.pipeline) is None:
            raise InputError(f"{self.bundle.path} has no pipeline to make calls at a size. Give a capture as --inputs.")
        traits = VIDEO_PIPELINES.get(pipeline.class_name)
        frames = traits.nearest_frames(_FRAMES) if traits else _FRAMES
        return calls_at(self.bundle, size, batch, pipeline_for(pipeline.class_name).max_sequence_length, frames)

    def _feeds_of(self, calls: Sequence[Mapping[str, Any]]) -> dict[int, Feed]:
        """The first inputs that each graph gets from those calls of the loaded model, with PyTorch in their place."""
        runners = list(map(_PyTorchRunner, self.models))
        model = model_of(self.bundle, list(map(Step.of, self.backends, runners)))
        model.ignore_text_encoder_keys()
        with torch.no_grad():
            for call in calls:
                model(**moved(call, model.device))
        return {index: runner.first for index, runner in enumerate(runners) if runner.first}

    def _check_pytorch_weights(self, report: Report) -> None:
        file, record = self.bundle.path / PYTORCH_WEIGHTS, self.bundle.manifest.source.component
        assert record is not None
        try:
            tensors = load_file(file) if record.weights else {}
        except (OSError, SafetensorError) as error:
            raise InputError(f"{file} is missing or damaged. Copy the bundle again, or export it again.") from error
        stored = {key: x for key, x in tensors.items() if key in self.checkpoint.tensors and x.is_floating_point()}
        limit = self.tolerances[""].limit(torch.finfo(dtypes.TORCH[self.bundle.manifest.options.dtype]).eps / 2)
        results, has_loras = Results(report, CHANNELS), bool(self.checkpoint.loras)
        for path in dict.fromkeys(key.partition(".")[0] for key in stored):
            own = (
                difference_from(self.checkpoint, key, x) for key, x in stored.items() if key.partition(".")[0] == path
            )
            worst = max(own, key=lambda difference: difference.error)
            remedy = remedies.for_weights(worst, has_loras)
            results.add(CheckId(path, path, "weights"), worst.key, Verdict("error", worst.error, limit), remedy.__str__)


class _PyTorchRunner(Runner):
    def __init__(self, model: ComponentModel) -> None:
        self._model = model
        self.first: Feed = {}

    def hold(self, feed: Feed) -> None:
        """PyTorch's model has no use for a sparsity."""

    def infer(self, feed: Feed) -> dict[str, Tensor]:
        feed = {name: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, x in feed.items()}
        self.first = self.first or feed
        return self._model.run(feed, self._model.dtype)
