"""Checks every fused op and every block of a bundle against unmodified diffusers, with Polygraphy, and its images."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from polygraphy.logger import G_LOGGER
from torch import Tensor

from trt_attn import staging
from trt_attn.backends.base import Backend
from trt_attn.backends.choice import open_backend
from trt_attn.backends.runner import Feed
from trt_attn.backends.tensorrt.toolchain import lacking_for_tensorrt
from trt_attn.comparison import page, polygraphy_files, remedies
from trt_attn.comparison.comparator import Case, StageComparator
from trt_attn.comparison.component_model import ComponentModel
from trt_attn.comparison.components import add_other_graphs, all_files, other_graphs
from trt_attn.comparison.cost import measure_cost
from trt_attn.comparison.graph_comparator import CannotRun
from trt_attn.comparison.images import ImageComparison, ImageOptions
from trt_attn.comparison.inputs import Inputs
from trt_attn.comparison.layers import layers_of
from trt_attn.comparison.layerwise import LayerwiseComparison
from trt_attn.comparison.loaders import as_loaded_by_diffusers
from trt_attn.comparison.module import ModuleComparator, example_for
from trt_attn.comparison.prompts import read_prompts
from trt_attn.comparison.report import Report
from trt_attn.comparison.report_data import ImageResult
from trt_attn.comparison.results import Results
from trt_attn.comparison.tolerances import Texts, Tolerances, chosen_layers, general_rules
from trt_attn.errors import InputError, check_count
from trt_attn.exporter import lora_list
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.checkpoint.lora import LoraSpec
from trt_attn.exporter.device import pytorch_device, release_memory, running_pytorch
from trt_attn.exporter.pytorch_model import ModelSource
from trt_attn.families import fixed_family_for
from trt_attn.formats.bundle import GRAPH, WEIGHTS, AnyPath, Bundle
from trt_attn.formats.components import TRANSFORMER
from trt_attn.formats.manifest import StageRecord
from trt_attn.formats.migrations import for_graph
from trt_attn.lora import merged
from trt_attn.sizes import parse_size
from trt_attn.skipping.config import ForecastConfig

log = logging.getLogger(__name__)

_MAX_BATCH = 64
_MOST_SHAPES = 8  # that a report lists; a video VAE's cache has dozens
_CHANNELS = 64  # of a module's output, that the report shows as one head


def compare(
    bundle: AnyPath,
    *,
    backend: str | None = None,
    size: str | int | None = None,
    batch: int | None = None,
    layers: Texts = None,
    tolerance: Texts = None,
    inputs: Any = None,
    seed: int = 0,
    source: AnyPath | torch.nn.Module | None = None,
    lora: AnyPath | Sequence[LoraSpec] | None = None,
    json: AnyPath | None = None,
    html: AnyPath | None = None,
    save_inputs: AnyPath | None = None,
    save_outputs: AnyPath | None = None,
    prompt: str | Sequence[str] | None = None,
    prompts: AnyPath | None = None,
    steps: int | None = None,
    forecast: float | ForecastConfig | None = None,
    cache_threshold: float | None = None,
    min_psnr: float | None = None,
    pipeline: AnyPath | None = None,
    frames: int | None = None,
) -> Report:
    """Compare the bundle with the checkpoint that it came from, on seeded inputs or those captured in `inputs`.

    For each `prompt`, and each line of the file `prompts`, it also compares the whole pipeline's images, after `steps`
    steps from `seed`. The bundle's side skips steps as `forecast` or `cache_threshold` says, or else as `tune` chose.
    An image below `min_psnr` dB fails. `pipeline` is a diffusers folder with the text encoders and the VAE, if they
    are not beside the checkpoint. A video has `frames` frames, and fails by its worst one or by its sound.

    A bundle's components are compared too, in the same report, and make the bundle's side of the images.

    A module's bundle is compared with the outputs that its export recorded, or with the module, if that is `source`.
    `inputs` are then its arguments, as for `export`.

    A mismatch is not an exception: see the report's `passed`, `first_failure`, `remedy`, `layers` and `images`.
    Raises TrtAttnError for a bad option, or a backend that cannot run. docs/compare.md describes the checks.
    """
    texts: list[Any] = [] if prompt is None else list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    texts += [] if prompts is None else read_prompts(prompts)
    image_options = ImageOptions(texts, steps, cache_threshold, min_psnr, pipeline, forecast, frames)
    opened = Bundle.open(bundle, strict=False)
    manifest = opened.manifest
    image_options = image_options.or_tuned(manifest.tuned)
    pixels = None if size is None else parse_size(str(size))
    wanted = {"--json": json, "--html": html, "--save-inputs": save_inputs, "--save-outputs": save_outputs}
    if manifest.source.family is None:
        for option, text in {"size": size, "batch": batch, "seed": seed, "lora": lora, "prompt": texts}.items():
            if text:
                raise InputError(f"--{option} is for a checkpoint, and {opened.path} came from a module. Leave it out.")
        files = _checked_outputs(wanted, {"the bundle": all_files(opened)})
        report = _compare_module(opened, backend, source, inputs, layers, tolerance, files)
        moved = source if isinstance(source, str | os.PathLike) else None
        _add_components(report, opened, layers, tolerance, moved)
        _save_report(report, opened, files)
        return report
    if isinstance(source, torch.nn.Module) or not isinstance(inputs, str | os.PathLike | None):
        raise InputError(f"{opened.path} came from a checkpoint, so give source and inputs as paths.")
    if pixels:
        pixels.grid(manifest.patch)
    check_count("--batch", batch, _MAX_BATCH)
    for option, value in {"--size": pixels, "--batch": batch, "--seed": seed}.items():
        if value and inputs is not None and (option == "--batch" or not texts):
            raise InputError(f"{option} is for seeded inputs, and --inputs has its own. Leave it out.")
    captured = None if inputs is None else Path(inputs).expanduser()
    checkpoint = _checkpoint(opened, source, lora_list(lora))
    read = {"the bundle": all_files(opened), "the checkpoint": checkpoint.files() + opened.source_files()}
    if parts := image_options.find_pipeline(opened, checkpoint) if texts else None:
        read["the pipeline"] = [parts.folder / file for file in parts.files]
    read["--prompts"] = [] if prompts is None else [Path(prompts).expanduser()]
    files = _checked_outputs(wanted, read | {"--inputs": [captured] if captured else []})
    family = for_graph(fixed_family_for(checkpoint.config, manifest.options.controlnet), manifest.inputs)
    paths = layers_of(manifest, opened.shared_model.graph, family.model())
    chosen, tolerances = chosen_layers(layers, paths), Tolerances(tolerance, paths)
    if save_outputs is not None and len(chosen) < len(paths):
        raise InputError("--save-outputs needs PyTorch to run the whole model. Leave out --layers.")
    runtime = _backend(opened, backend)
    if captured:
        model_inputs = Inputs.captured(opened, family, runtime.bounds, captured)
    else:
        model_inputs = Inputs.seeded(manifest, family, runtime.bounds, pixels, batch, seed)

    report = Report(
        runtime.name, manifest.options.dtype, model_inputs.size, notes=_notes(opened, runtime.name, tolerances)
    )
    checkpoint, unchecked = as_loaded_by_diffusers(checkpoint, family)
    report.notes += unchecked
    if manifest.tuned and manifest.tuned.skipping.skips and not texts:
        report.notes.append(
            f"tune chose {manifest.tuned.skipping}, and these checks skip no steps. --prompt judges that."
        )
    if any(linear.from_checkpoint for linear in manifest.linears()):
        report.notes.append(
            "The checkpoint is itself quantised, so its widened weights stand for the unquantised model. "
            "The cost and the images leave out what rounding those weights lost."
        )
    results = Results(report, checkpoint.config.get("attention_head_dim", 128))
    comparator = StageComparator(opened, checkpoint, runtime, tolerances, results)
    images: list[ImageResult] = []
    if parts:  # First, since only the pipeline can show that a prompt is too long.
        with opened.unchanged(), running_pytorch():
            tuned_size = parse_size(manifest.tuned.size) if manifest.tuned else None
            comparison = ImageComparison(runtime, checkpoint, family, image_options)
            report.image_settings, images = comparison.run(parts, pixels or tuned_size, seed)
        report.notes += comparison.notes
        release_memory()
    with _comparing(opened):
        call = model_inputs.arguments, model_inputs.feed, lambda result: {"sample": result[0]}
        whole = _walk(comparator, family, paths, chosen, *call)
        report.notes.extend(_changed_files(opened, len(chosen) == len(paths)))
        _save_for_polygraphy(runtime, files, model_inputs.feed, whole)
    moved = checkpoint.path.parent if source is not None and checkpoint.path.name == TRANSFORMER else None
    _add_components(report, opened, layers, tolerance, moved, size=size, batch=batch, seed=seed)
    report.images = images
    forecasts = image_options.skipping.forecast is not None
    report.remedy = report.remedy or remedies.for_images(images, min_psnr, bool(report.formats), report.cost, forecasts)
    _save_report(report, opened, files)
    return report


@contextmanager
def _comparing(bundle: Bundle) -> Iterator[None]:
    with bundle.unchanged(), running_pytorch(), G_LOGGER.verbosity(G_LOGGER.CRITICAL), torch.inference_mode():
        yield


def _walk(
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


def _compare_module(
    bundle: Bundle,
    backend: str | None,
    source: AnyPath | torch.nn.Module | None,
    inputs: Any,
    layers: Texts,
    tolerance: Texts,
    files: Mapping[str, Path],
) -> Report:
    """Compare a graph that has no family. Only a pipeline's component has a checkpoint, to check its layers by."""
    manifest, runtime = bundle.manifest, _backend(bundle, backend)
    component = None
    if manifest.source.ranges and inputs is None and not isinstance(source, torch.nn.Module):
        component = ComponentModel.behind(runtime, source)
    stages = component.layers(bundle) if component else {}
    paths = list(stages or manifest.expected_ops())
    chosen, tolerances = chosen_layers(layers, paths), Tolerances(tolerance, paths or [""])
    report = Report(runtime.name, manifest.options.dtype, "", notes=_notes(bundle, runtime.name, tolerances))
    results = Results(report, _CHANNELS)
    if component and stages:
        feed: Feed = component.feed
        comparator = StageComparator(bundle, component.checkpoint, runtime, tolerances, results)
        call = component.arguments(), feed, component.route.call.outputs
        with _comparing(bundle):
            whole = _walk(comparator, component.build, stages, chosen, *call)
        report.cost = report.cost and report.cost.of_component(component.checkpoint.path.name)
    else:
        example = component.run_whole() if component else example_for(bundle, runtime, source, inputs)
        feed, whole = example.inputs, Case(example.inputs, example.baseline, example.reference)
        with _comparing(bundle):
            if component:
                comparator = StageComparator(bundle, component.checkpoint, runtime, tolerances, results)
                comparator.weights("", bundle.shared_model, manifest.linears())
            ModuleComparator(bundle, runtime, tolerances, results).run(example, chosen)
    shapes = [f"{name} {list(x.shape)}" for name, x in feed.items()]
    report.size = ", ".join(shapes) if len(shapes) <= _MOST_SHAPES else f"{shapes[0]} and {len(shapes) - 1} more inputs"
    report.notes.extend(_changed_files(bundle, complete=whole is not None))
    _save_for_polygraphy(runtime, files, feed, whole)
    return report


def _add_components(
    report: Report, bundle: Bundle, layers: Texts, tolerance: Texts, pipeline: AnyPath | None, **seeded_inputs: Any
) -> None:
    """Add the bundle's other graphs to `report`. `pipeline` is the source's folder, if it has moved.

    Layers that an option names are those of the first graph.
    """
    if layers is not None:
        if names := ", ".join(other_graphs(bundle)):
            report.notes.append(f"--layers left out {names}.")
        return
    rules = general_rules(tolerance)

    def compare_graph(name: str, graph: Bundle) -> Report:
        release_memory()
        if graph.manifest.source.family is None:
            return _compare_module(graph, report.backend, pipeline, None, None, rules, {})
        moved = None if pipeline is None else Path(pipeline, name)
        return compare(graph.path, backend=report.backend, tolerance=rules, source=moved, **seeded_inputs)

    add_other_graphs(report, bundle, compare_graph)


def _backend(bundle: Bundle, name: str | None) -> Backend:
    return open_backend(bundle, name or ("ort-cpu" if lacking_for_tensorrt() else "tensorrt"))


def _checked_outputs(wanted: Mapping[str, AnyPath | None], read: Mapping[str, Sequence[Path]]) -> dict[str, Path]:
    files = staging.check_outputs(wanted, read)
    for option, file in files.items():
        if option.startswith("--save") and not file.suffix and (file.is_file() or not file.exists()):
            raise InputError(f"Polygraphy would take {file} for a folder; give {option} a name that ends in .json.")
    return files


def _save_for_polygraphy(backend: Backend, files: Mapping[str, Path], feed: Feed, whole: Case | None) -> None:
    if path := files.get("--save-inputs"):
        polygraphy_files.save_inputs(feed, path)
    if whole and (path := files.get("--save-outputs")):
        polygraphy_files.save_outputs(whole.reference, path)
        log.info(
            "To check it with Polygraphy: %s", polygraphy_files.command(backend.bundle, backend.name, files, whole)
        )


def _save_report(report: Report, bundle: Bundle, files: Mapping[str, Path]) -> None:
    if path := files.get("--json"):
        report.write_json(path)
    if path := files.get("--html"):
        page.write(report, bundle.path.resolve().name, path)


def _changed_files(bundle: Bundle, complete: bool) -> Iterator[str]:
    """Yield a note for each file changed since the export. The weights are hashed only if all were compared."""
    for name in (GRAPH, WEIGHTS) if complete else (GRAPH,):
        try:
            bundle.verify(name)
        except InputError:
            yield f"{name} has changed since the export, so build, load and deploy refuse it."


def _notes(bundle: Bundle, backend: str, tolerances: Tolerances) -> list[str]:
    options, notes = bundle.manifest.options, []
    if backend == "ort-cpu" and "fp8" in (options.precision, *options.block_precision.values()):
        notes.append("The CPU computes precision=fp8 in fp32, so only a GPU backend can show what fp8 costs.")
    if tolerances.rules:
        notes.append(f"The limits are not the defaults: --tolerance {','.join(tolerances.rules)}.")
    return notes


def _checkpoint(bundle: Bundle, source: AnyPath | None, loras: Sequence[LoraSpec]) -> Checkpoint:
    recorded = bundle.manifest.source
    if source is None and not bundle.source.exists():
        raise InputError(f"The checkpoint is no longer at {bundle.source}. Say where it is with --source.")
    loras = loras or merged.stored(bundle)
    source = bundle.source if source is None else source
    checkpoint = Checkpoint.behind(bundle, source, loras)
    exported_config, source_config = recorded.config, checkpoint.config
    for key in sorted(exported_config.keys() & source_config.keys()):
        if not key.startswith("_") and exported_config[key] != source_config[key]:
            raise InputError(
                f"{checkpoint.path} has {key}={source_config[key]}, "
                f"but the bundle was exported with {exported_config[key]}. "
                "Pass the bundle's own checkpoint as --source."
            )
    return checkpoint
