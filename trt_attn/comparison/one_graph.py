"""Compares one graph: layer by layer where PyTorch's model can be stepped through, and otherwise by its ops."""

from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any

import torch
from polygraphy.logger import G_LOGGER
from torch import Tensor

from trt_attn.backends.base import Backend
from trt_attn.backends.runner import Feed
from trt_attn.comparison.comparator import Case, StageComparator
from trt_attn.comparison.component_model import ComponentModel
from trt_attn.comparison.cost import measure_cost
from trt_attn.comparison.graph_comparator import CannotRun
from trt_attn.comparison.layerwise import LayerwiseComparison
from trt_attn.comparison.module import ModuleComparator
from trt_attn.comparison.report import Report
from trt_attn.comparison.results import Results
from trt_attn.comparison.tolerances import Tolerances
from trt_attn.errors import InputError
from trt_attn.exporter.device import pytorch_device, running_pytorch
from trt_attn.exporter.pytorch_model import ModelSource
from trt_attn.formats.bundle import GRAPH, WEIGHTS, Bundle
from trt_attn.formats.example import Example
from trt_attn.formats.manifest import StageRecord

CHANNELS = 64  # of a module's output, that the report shows as one head
_MOST_SHAPES = 8  # that a report lists; a video VAE's cache has dozens


def compare_graph(
    runtime: Backend, model: ComponentModel | Example, chosen: Set[str], tolerances: Tolerances, sparsity: float | None
) -> tuple[Report, Feed, Case | None]:
    """Compare the backend's graph, which has no fixed inputs, with the model behind it or with one run of that.

    Also returns the graph's inputs, and the whole graph's case if that was run.
    """
    bundle = runtime.bundle
    notes = notes_on(bundle, tolerances, sparsity)
    report = Report(runtime.name, bundle.manifest.options.dtype, "", notes=notes, sparsity=sparsity)
    results = Results(report, CHANNELS)
    whole: Case | None
    if isinstance(model, ComponentModel) and (stages := model.layers(bundle)):
        feed: Feed = model.feed
        comparator = StageComparator(bundle, model.checkpoint, runtime, tolerances, results)
        with comparing(bundle):
            whole = walk(comparator, model.as_graph, stages, chosen, feed, feed, dict)
    else:
        example = model.run_whole() if isinstance(model, ComponentModel) else model
        feed, whole = example.inputs, Case(example.inputs, example.baseline, example.reference)
        with comparing(bundle):
            if isinstance(model, ComponentModel):
                comparator = StageComparator(bundle, model.checkpoint, runtime, tolerances, results)
                comparator.weights("", bundle.shared_model, bundle.manifest.linears())
            ModuleComparator(bundle, runtime, tolerances, results).run(example, chosen)
    shapes = [f"{name} {list(x.shape)}" for name, x in feed.items()]
    is_short = len(shapes) <= (1 if isinstance(model, ComponentModel) and model.route.blocks else _MOST_SHAPES)
    report.size = ", ".join(shapes) if is_short else f"{shapes[0]} and {len(shapes) - 1} more inputs"
    report.notes.extend(changed_files(bundle, complete=whole is not None))
    return report, feed, whole


@contextmanager
def comparing(bundle: Bundle) -> Iterator[None]:
    with bundle.unchanged(), running_pytorch(), G_LOGGER.verbosity(G_LOGGER.CRITICAL), torch.inference_mode():
        yield


def walk(
    comparator: StageComparator,
    source: ModelSource,
    layers: Mapping[str, StageRecord],
    chosen: Set[str],
    arguments: Mapping[str, Any],
    feed: Feed,
    outputs_of: Callable[[Any], dict[str, Tensor]],
) -> Case | None:
    """Check the chosen layers, then the whole model as shipped and what quantising cost. Returns that model's case."""
    report, whole = comparator.results.report, None
    report.pytorch_device, report.formats = str(pytorch_device()), comparator.bundle.manifest.formats()
    try:
        if whole := LayerwiseComparison(comparator, source, layers, chosen).run(arguments, feed, outputs_of):
            comparator.shipped(whole)
        else:
            report.notes.append(f"--layers chose {len(chosen)} of {len(layers)} layers.")
    except CannotRun as error:
        if report.passed:
            raise
        report.notes.append(f"It stopped early, after that failure: {error}")
    if report.formats and whole and report.passed:
        *_, (name, output) = whole.reference.items()
        report.cost = measure_cost(comparator.quantized, source, arguments, output, lambda x: outputs_of(x)[name])
    elif report.formats:
        report.notes.append("What quantising cost by layer is measured only once every layer is checked and passes.")
    return whole


def changed_files(bundle: Bundle, complete: bool) -> Iterator[str]:
    """Yield a note for each file changed since the export. The weights are hashed only if all were compared."""
    for name in (GRAPH, WEIGHTS) if complete else (GRAPH,):
        try:
            bundle.verify(name)
        except InputError:
            yield f"{name} has changed since the export, so build, load and deploy refuse it."


def notes_on(bundle: Bundle, tolerances: Tolerances, sparsity: float | None) -> list[str]:
    notes = []
    if bundle.manifest.takes_sparsity and not sparsity:
        notes.append("Sparse attention was checked only with nothing skipped. --sparsity T checks the rest.")
    if tolerances.rules:
        notes.append(f"The limits are not the defaults: --tolerance {','.join(tolerances.rules)}.")
    return notes
