"""Finds the fastest bundle and settings within a quality budget."""

import logging
import os
import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import trt_attn
from trt_attn import staging
from trt_attn.backends.choice import open_backend
from trt_attn.comparison.images import ImageComparison, ImageOptions
from trt_attn.comparison.prompts import read_prompts
from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint import Checkpoint, pipeline_files, sources
from trt_attn.exporter.checkpoint.lora import LoraSpec
from trt_attn.exporter.device import running_pytorch
from trt_attn.families import FixedInputFamily, family_for
from trt_attn.formats import bundle
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.component_index import ComponentIndex
from trt_attn.formats.components import TRANSFORMER, TRANSFORMERS
from trt_attn.formats.paths import pipeline_indexes
from trt_attn.formats.tuning import Tuned
from trt_attn.lora import merged
from trt_attn.sizes import Size, parse_size
from trt_attn.tuning import page
from trt_attn.tuning.candidates import Candidate, Recipe
from trt_attn.tuning.exports import Exports
from trt_attn.tuning.report import TuneReport
from trt_attn.tuning.search import MOST_DRAWINGS, Search
from trt_attn.tuning.target import Target
from trt_attn.tuning.trials import Trials
from trt_attn.tuning.workspace import Workspace, folder_beside

log = logging.getLogger(__name__)

_GPU_SIZE, _CPU_SIZE = Size(1024, 1024), Size(256, 256)
_FEWEST_DRAWINGS = 3  # PyTorch's, the unquantised bundle's, and a few with skipped steps
_PROMPTS = (
    "a portrait of an old fisherman in a yellow raincoat",
    "a child laughing on a swing, backlit by the evening sun",
    "a bakery window with a sign that reads OPEN",
    "a concert poster with the words NIGHT TRAIN",
    "a misty pine forest above a mountain lake",
    "a crowded street market in the rain at night",
    "a watercolour of a fox asleep in a teacup",
    "a close-up of the gears inside a pocket watch",
)


def tune(
    source: AnyPath,
    output: AnyPath,
    *,
    min_psnr: float,
    prompts: AnyPath | Sequence[str] | None = None,
    size: str | int | None = None,
    steps: int | None = None,
    arch: str | None = None,
    html: AnyPath | None = None,
    dtype: str | None = None,
    lora: AnyPath | Sequence[LoraSpec] | None = None,
    variant: str | None = None,
    pipeline: AnyPath | None = None,
    sparse_attention: bool | None = None,
) -> TuneReport:
    """Export the fastest bundle whose images all have `min_psnr` dB against PyTorch's, and record how to run it.

    `prompts` is a file with one a line, or a list. `arch`, like `sm_89` or `cpu`, is what to tune for; by default this
    machine. `dtype`, `lora` and `variant` are as for `export`, and `pipeline` as for `compare`. The same call
    resumes after an interruption. docs/tune.md describes the search. `sparse_attention` says whether to try that;
    by default it is left out where the bundle would not build, or would likely be slower.

    If nothing meets the budget, the report's `passed` is false and `output` is unchanged. Raises TrtAttnError for a
    bad option or checkpoint.
    """
    if min_psnr is None:
        raise InputError("tune needs a budget. Give --min-psnr, like 30.")
    options = ImageOptions(_distinct_prompts(prompts), steps, None, min_psnr, pipeline)
    target = Target.find(arch).with_sparse_attention(sparse_attention)
    pixels = parse_size(str(size)) if size is not None else _CPU_SIZE if target.backend == "ort-cpu" else _GPU_SIZE
    folder = Path(output).expanduser()
    bundle.check_destination(folder)
    if index := ComponentIndex.in_folder(folder):
        raise InputError(
            f"{folder} holds an exported {', '.join(index.exported) or 'pipeline'}, which would be lost, since tune "
            "exports only the transformer. Choose another folder."
        )
    page_file = _checked_page(html, folder, prompts)
    _prepare_source(source, variant, pipeline, pixels)

    with folder_beside(folder) as work:
        with staging.scratch_folder(work) as scratch:
            export_options = {"dtype": dtype, "lora": lora, "variant": variant}
            exports = Exports(source, export_options, scratch, target.backend, pixels)
            trials = _start_trials(exports, options, target, pixels, work, [page_file, *_files_of(folder)])
            _log_estimate(trials.seconds_to_draw_once(), len(options.prompts), target)
            trials.draw_references()
            search = Search(trials, min_psnr)
            choice = search.run()
            kept = [] if choice else [f"The images are kept in {work}, so a run with another budget starts from them."]
            report = TuneReport(
                bundle=folder,
                target=target,
                settings=trials.settings,
                prompts=list(options.prompts),
                min_psnr=min_psnr,
                trials=sorted(search.tried.values(), key=lambda trial: (trial != search.exact, -trial.cost)),
                checks=search.checked,
                choice=choice,
                drawings=trials.spent,
                notes=[*target.notes, *search.notes, *kept],
            )
            if page_file:
                page.write(report, trials.pixels, page_file)
            if choice:
                recipe, skipping = choice.candidate.recipe, choice.candidate.settings
                tuned = Tuned(
                    skipping=skipping, min_psnr=min_psnr, size=str(pixels), steps=trials.steps, target=target.name
                )
                exports.publish(recipe, tuned, folder)
        if choice:
            shutil.rmtree(work)
    return report


def _prepare_source(source: AnyPath, variant: str | None, pipeline: AnyPath | None, size: Size) -> None:
    """Download a Hub id's whole pipeline. Raises InputError, ahead of any export, if images cannot be drawn."""
    checkpoint = Checkpoint.open(source, variant)
    if not isinstance(family := family_for(checkpoint.config), FixedInputFamily):
        raise InputError(
            f"tune cannot search a {family.class_name}. Export it, and judge --quantize and --forecast with "
            "compare --prompt."
        )
    size.grid(family.patch)
    folder = checkpoint.path if pipeline is None else Path(pipeline).expanduser()
    if pipeline is None and folder.name == TRANSFORMER:
        folder = sources.pipeline_folder(source, folder, checkpoint.variant, with_weights=True)
    if not (indexes := pipeline_indexes(folder)):
        raise InputError(
            f"tune draws images, and {folder} is not a whole pipeline. Give --pipeline a diffusers folder with the "
            "text encoders and the VAE."
        )
    if TRANSFORMERS[1] in pipeline_files.part_classes(indexes[0]):
        raise InputError(f"tune cannot search {folder}, which has two transformers. Export it with --components.")


def _start_trials(
    exports: Exports, options: ImageOptions, target: Target, size: Size, work: Path, outputs: Sequence[Path | None]
) -> Trials:
    """Export the unquantised bundle, and load the pipeline. Raises InputError if one of `outputs` is part of either."""
    exact = exports.bundle(Recipe())
    checkpoint = Checkpoint.behind(exact, exact.source, merged.stored(exact))
    parts = options.find_pipeline(exact, checkpoint)
    part_files = [parts.folder / file for file in parts.files]
    read = [file for file in (*exact.source_files(), *part_files) if file.exists()]
    for output in outputs:
        if output and output.exists() and any(map(output.samefile, read)):
            raise InputError(f"{output} is part of the checkpoint. Choose another name or folder.")

    exports.model(Candidate())  # TensorRT's backend opens only once it has an engine.
    exports.unload()
    comparison = ImageComparison(open_backend(exact, target.backend), checkpoint, exact.manifest.family(), options)
    with running_pytorch():
        runner = comparison.prepared(parts, size, 0)
    inputs = options.prompts, size, runner.settings.steps, target, *_identity(exact, part_files)
    workspace = Workspace(work / "results", inputs)
    if workspace.is_resumed:
        log.info("Resuming with the images in %s.", work)
    return Trials(comparison, runner, exports, workspace, target)


def _files_of(folder: Path) -> list[Path]:
    return [folder / name for name in bundle.FILES]


def _checked_page(html: AnyPath | None, folder: Path, prompts: AnyPath | Sequence[str] | None) -> Path | None:
    if html is None:
        return None
    if not bundle.is_bundle(folder) and folder.resolve() in Path(html).expanduser().resolve().parents:
        raise InputError(f"--html is inside {folder}, which must stay empty until the bundle is written. Move it out.")
    prompts_file = [Path(prompts).expanduser()] if isinstance(prompts, str | os.PathLike) else []
    return staging.check_outputs({"--html": html}, {"--prompts": prompts_file, "the bundle": _files_of(folder)})[
        "--html"
    ]


def _distinct_prompts(prompts: AnyPath | Sequence[str] | None) -> list[str]:
    given = (
        read_prompts(prompts) if isinstance(prompts, str | os.PathLike) else _PROMPTS if prompts is None else prompts
    )
    if len(texts := list(dict.fromkeys(given))) < 2:
        raise InputError("tune searches on half of the prompts and confirms on the rest. Give two or more that differ.")
    return texts


def _identity(exact: Bundle, part_files: Sequence[Path]) -> tuple[Any, ...]:
    """What the images depend on, beside the options."""
    files = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in part_files]
    loras = [(lora.xxh128, lora.scale) for lora in exact.manifest.source.loras]
    return exact.digest(), loras, files, trt_attn.__version__, version("diffusers"), version("torch")


def _log_estimate(seconds: float, prompts: int, target: Target) -> None:
    def duration(seconds: float) -> str:
        return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"

    log.info(
        "Drawing the %d prompts once takes about %s, so tuning should take %s to %s%s. If you stop it, the same "
        "command resumes.",
        *(prompts, duration(seconds), duration(_FEWEST_DRAWINGS * seconds), duration(MOST_DRAWINGS * seconds)),
        f", plus an export{' and a build' * target.is_measured} for each quantised candidate" if target.formats else "",
    )
