"""Checks every fused op and every block of a bundle against unmodified diffusers, with Polygraphy, and its images."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from trt_attn import staging
from trt_attn.backends.base import Backend
from trt_attn.backends.choice import open_backend
from trt_attn.backends.runner import Feed
from trt_attn.backends.tensorrt.toolchain import lacking_for_tensorrt
from trt_attn.comparison import page, polygraphy_files, remedies
from trt_attn.comparison.comparator import Case, StageComparator
from trt_attn.comparison.component_model import ComponentModel
from trt_attn.comparison.components import add_other_graphs, all_files, other_graphs
from trt_attn.comparison.images import ImageComparison, ImageOptions
from trt_attn.comparison.inputs import Inputs
from trt_attn.comparison.layers import layers_of
from trt_attn.comparison.learned import LearnedChecks
from trt_attn.comparison.loaders import as_loaded_by_diffusers
from trt_attn.comparison.module import example_for
from trt_attn.comparison.one_graph import changed_files, compare_graph, comparing, notes_on, walk
from trt_attn.comparison.prompts import read_prompts
from trt_attn.comparison.report import Report
from trt_attn.comparison.report_data import ImageResult
from trt_attn.comparison.results import Results
from trt_attn.comparison.tolerances import Texts, Tolerances, chosen_layers, general_rules
from trt_attn.errors import InputError, check_count
from trt_attn.exporter import lora_list
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.checkpoint.lora import LoraSpec
from trt_attn.exporter.device import release_memory, running_pytorch
from trt_attn.families import Family, FixedInputFamily, fixed_family_for
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.components import TRANSFORMER
from trt_attn.formats.migrations import for_graph
from trt_attn.lora import merged
from trt_attn.sizes import Size, parse_size
from trt_attn.skipping.config import ForecastConfig

log = logging.getLogger(__name__)

_MAX_BATCH = 64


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
    sparsity: float | None = None,
) -> Report:
    """Compare the bundle with the checkpoint that it came from, on seeded inputs or those captured in `inputs`.

    For each `prompt`, and each line of the file `prompts`, it also compares the whole pipeline's images, after `steps`
    steps from `seed`. The bundle's side skips steps as `forecast` or `cache_threshold` says, or else as `tune` chose.
    An image below `min_psnr` dB fails. `pipeline` is a diffusers folder with the text encoders and the VAE, if they
    are not beside the checkpoint. A video has `frames` frames, and fails by its worst one or by its sound.

    Sparse attention is checked at `sparsity`, and makes the images with it. The report's `attention` has what that and
    8 bits cost in each layer.

    A bundle's components are compared too, in the same report, and make the bundle's side of the images.

    A module's bundle is compared with the outputs that its export recorded, or with the module, if that is `source`.
    `inputs` are then its arguments, as for `export`.

    A mismatch is not an exception: see the report's `passed`, `first_failure`, `remedy`, `layers` and `images`.
    Raises TrtAttnError for a bad option, or a backend that cannot run. docs/compare.md describes the checks.
    """
    texts: list[Any] = [] if prompt is None else list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    texts += [] if prompts is None else read_prompts(prompts)
    image_options = ImageOptions(texts, steps, cache_threshold, min_psnr, pipeline, forecast, frames, sparsity)
    opened = Bundle.open(bundle, strict=False)
    manifest = opened.manifest
    image_options = image_options.or_tuned(manifest.tuned)
    opened.check_sparsity(sparsity := image_options.sparsity)
    pixels = None if size is None else parse_size(str(size))
    wanted = {"--json": json, "--html": html, "--save-inputs": save_inputs, "--save-outputs": save_outputs}
    if not manifest.is_transformer:
        for option, text in {"size": size, "batch": batch, "seed": seed, "lora": lora, "prompt": texts}.items():
            if text:
                raise InputError(f"--{option} is for a checkpoint, and {opened.path} came from a module. Leave it out.")
        files = _checked_outputs(wanted, {"the bundle": all_files(opened)})
        report = _compare_module(opened, backend, source, inputs, layers, tolerance, files, sparsity)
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
    if manifest.has_fixed_inputs:
        family: Family = for_graph(fixed_family_for(checkpoint.config, manifest.options.controlnet), manifest.inputs)
    else:
        family = manifest.family()
    checkpoint, notes = as_loaded_by_diffusers(checkpoint, family)
    if manifest.tuned and manifest.tuned.skipping.skips_steps and not texts:
        notes.append(f"tune chose {manifest.tuned.skipping}, and these checks skip no steps. --prompt judges that.")
    if any(linear.from_checkpoint for graph in opened.graphs() for linear in graph.manifest.linears()):
        notes.append(
            "The checkpoint is itself quantised, so its widened weights stand for the unquantised model. "
            "The cost and the images leave out what rounding those weights lost."
        )
    checks: _FixedInputChecks | LearnedChecks
    if isinstance(family, FixedInputFamily):
        checks = _FixedInputChecks(opened, checkpoint, family, layers, tolerance)
    else:
        checks = LearnedChecks(opened, checkpoint, layers, tolerance)
        if seed and not texts:
            raise InputError(f"--seed is only for --prompt here: the layers of {opened.path} get its pipeline's calls.")
    if save_outputs is not None and not checks.covers_all:
        raise InputError("--save-outputs needs PyTorch to run the whole model. Leave out --layers.")
    if save_inputs or save_outputs:
        opened.require_single_graph("Polygraphy")
    runtime = _backend(opened, backend)
    checks.prepare(runtime, captured, pixels, batch, seed)

    images: list[ImageResult] = []
    settings = None
    if parts:  # First, since only the pipeline can show that a prompt is too long.
        with opened.unchanged(), running_pytorch():
            tuned_size = parse_size(manifest.tuned.size) if manifest.tuned else None
            comparison = ImageComparison(runtime, checkpoint, family, image_options)
            settings, images = comparison.run(parts, pixels or tuned_size, seed)
        notes += comparison.notes
        release_memory()
    report, feed, whole = checks.run(runtime, notes, sparsity)
    report.image_settings = settings
    _save_for_polygraphy(runtime, files, feed, whole)
    moved = checkpoint.path.parent if source is not None and checkpoint.path.name == TRANSFORMER else None
    _add_components(report, opened, layers, tolerance, moved, size=size, batch=batch, seed=seed)
    report.images = images
    losses = bool(report.formats), report.cost, image_options.skipping, report.attention
    report.remedy = report.remedy or remedies.for_images(images, min_psnr, *losses)
    _save_report(report, opened, files)
    return report


class _FixedInputChecks:
    """The layers of a transformer that is one graph with its family's inputs. `LearnedChecks` has the same methods."""

    def __init__(
        self, bundle: Bundle, checkpoint: Checkpoint, family: FixedInputFamily, layers: Texts, tolerance: Texts
    ) -> None:
        self.bundle, self.checkpoint, self.family = bundle, checkpoint, family
        self.paths = layers_of(bundle.manifest, bundle.shared_model.graph, family.model())
        self.chosen, self.tolerances = chosen_layers(layers, self.paths), Tolerances(tolerance, self.paths)
        self.covers_all = len(self.chosen) == len(self.paths)

    def prepare(self, runtime: Backend, captured: Path | None, size: Size | None, batch: int | None, seed: int) -> None:
        if captured:
            self.inputs = Inputs.captured(self.bundle, self.family, runtime.bounds, captured)
        else:
            self.inputs = Inputs.seeded(self.bundle.manifest, self.family, runtime.bounds, size, batch, seed)

    def run(self, runtime: Backend, notes: Sequence[str], sparsity: float | None) -> tuple[Report, Feed, Case | None]:
        bundle, inputs = self.bundle, self.inputs
        notes = [*notes_on(bundle, self.tolerances, sparsity), *notes]
        report = Report(runtime.name, bundle.manifest.options.dtype, inputs.size, notes=notes, sparsity=sparsity)
        results = Results(report, self.checkpoint.config.get("attention_head_dim", 128))
        comparator = StageComparator(bundle, self.checkpoint, runtime, self.tolerances, results)
        with comparing(bundle):
            call = inputs.arguments, inputs.feed, lambda result: {"sample": result[0]}
            whole = walk(comparator, self.family, self.paths, self.chosen, *call)
            report.notes.extend(changed_files(bundle, self.covers_all))
        return report, inputs.feed, whole


def _compare_module(
    bundle: Bundle,
    backend: str | None,
    source: AnyPath | torch.nn.Module | None,
    inputs: Any,
    layers: Texts,
    tolerance: Texts,
    files: Mapping[str, Path],
    sparsity: float | None,
) -> Report:
    """Compare a graph that has no family. Only a pipeline's component has a checkpoint, to check its layers by."""
    manifest, runtime = bundle.manifest, _backend(bundle, backend)
    component = None
    if manifest.source.ranges and inputs is None and not isinstance(source, torch.nn.Module):
        component = ComponentModel.behind(runtime, source)
    paths = component.paths(bundle) if component else list(manifest.expected_ops())
    chosen, tolerances = chosen_layers(layers, paths), Tolerances(tolerance, paths or [""])
    model = component or example_for(bundle, runtime, source, inputs)
    report, feed, whole = compare_graph(runtime, model, chosen, tolerances, sparsity)
    if component and report.cost:
        report.cost = report.cost.of_component(component.checkpoint.path.name)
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

    def compare_other(name: str, graph: Bundle) -> Report:
        release_memory()
        if not graph.manifest.is_transformer:
            return _compare_module(graph, report.backend, pipeline, None, None, rules, {}, report.sparsity)
        moved = None if pipeline is None else Path(pipeline, name)
        options = {"backend": report.backend, "tolerance": rules, "sparsity": report.sparsity, **seeded_inputs}
        return compare(graph.path, source=moved, **options)

    add_other_graphs(report, other_graphs(bundle), compare_other)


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
