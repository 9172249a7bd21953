"""Runs a bundle as a whole diffusers pipeline."""

import logging
from pathlib import Path
from typing import Any

import torch

from trt_attn.errors import InputError
from trt_attn.families import pipelines
from trt_attn.families.weightless import model_class
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.component_index import ComponentIndex
from trt_attn.formats.components import FP32_FOR_VIDEO, TRANSFORMER, TRANSFORMERS, components
from trt_attn.formats.paths import pipeline_indexes
from trt_attn.formats.tensor_files import read_json
from trt_attn.formats.tuning import Skipping
from trt_attn.runtime import load, pipeline_methods
from trt_attn.skipping.config import ForecastConfig

log = logging.getLogger(__name__)


def load_pipeline(
    bundle: AnyPath,
    *,
    backend: str | None = None,
    device: str | int | torch.device | None = None,
    cuda_graph: bool = False,
    forecast: float | ForecastConfig | None = None,
    cache_threshold: float | None = None,
    sparsity: float | None = None,
) -> Any:
    """The diffusers pipeline that the bundle was exported from, with each exported component in place of its own.

    The other models are read from the bundle's source, and go to the same device. `backend`, `device` and `cuda_graph`
    are as for `load`. `forecast` or `cache_threshold` skips steps, and `sparsity` blocks of attention, each in place of
    what `tune` chose.
    Raises TrtAttnError if the bundle is not a pipeline's, or if it needs a source that is gone.
    """
    opened = Bundle.open(Path(bundle).expanduser().absolute())
    manifest = opened.manifest
    skipping = Skipping.chosen(manifest.tuned, forecast, cache_threshold, sparsity)
    opened.check_sparsity(skipping.sparsity)
    with opened.unchanged():
        index = ComponentIndex.in_folder(opened.path)
        exported = components(opened)
        folder, class_name = _own_pipeline(opened, index) if index else _source_pipeline(opened)
        kind = pipelines.pipeline_class(class_name)
        left_out = index.left_out_folders(opened.path) if index else {}
        options: dict[str, Any] = {"backend": backend, "device": device, "cuda_graph": cuda_graph}
        parts = {name: load(component.folder, **options) for name, component in exported.items()}
        ours, transformer = list(parts), parts[TRANSFORMER]
        variant = index.variant if index else manifest.source.variant
        for name, model in index.left_out.items() if index else ():
            dtype = torch.float32 if manifest.makes_video and name in FP32_FOR_VIDEO else transformer.dtype
            parts[name] = _pytorch_model(model, left_out[name], dtype, variant)
        pipe = pipeline_around(parts, kind, folder, None if index else variant, manifest.makes_video)
        transformer.merge_into_text_encoders(pipe, exported=ours)
    for name, part in pipe.components.items():
        if name not in ours and isinstance(part, torch.nn.Module):
            part.to(transformer.device)
    if skipping.skips:
        log.info("Skipping %s with %s.", "steps" if skipping.skips_steps else "work", skipping)
        for name in {*TRANSFORMERS} & {*ours}:
            skipping.apply(parts[name])
    return pipe


def pipeline_around(parts: dict[str, Any], kind: Any, folder: Path, variant: str | None, makes_video: bool) -> Any:
    """A pipeline of the class `kind` with those loaded `parts`, a transformer among them. `folder` has the others."""
    dtype = parts[TRANSFORMER].dtype
    if makes_video:
        dtype = dict.fromkeys(FP32_FOR_VIDEO, torch.float32) | {"default": dtype}
    pipeline_methods.check_sides_first(kind)
    return pipelines.load_pipeline(kind, folder, dtype=dtype, variant=variant, **parts)


def _own_pipeline(bundle: Bundle, index: ComponentIndex) -> tuple[Path, str]:
    """The folder and the class of the pipeline in a bundle. Raises InputError if one of its copied parts is missing."""
    if missing := [name for name in index.copied if not (bundle.path / name).exists()]:
        raise InputError(f"{bundle.path / missing[0]} is missing. Copy the bundle again, or export it again.")
    return bundle.path, index.pipeline


def _source_pipeline(bundle: Bundle) -> tuple[Path, str]:
    """The folder and the class of the pipeline around the source of a bundle that holds only a transformer."""
    if (folder := bundle.source_pipeline) is None:
        raise InputError(
            f"{bundle.path} holds one model, and no pipeline is found around its source. "
            "Export a whole pipeline with --components all, or call trt_attn.load."
        )
    return folder, str(read_json(pipeline_indexes(folder)[0]).get("_class_name"))


def _pytorch_model(class_name: str, folder: Path, dtype: torch.dtype, variant: str | None) -> Any:
    has_variant = any(f".{variant}" in file.name for file in folder.glob("*.safetensors"))
    kind = model_class(class_name, read_json(folder / "config.json"))
    return kind.from_pretrained(folder, dtype=dtype, variant=variant if has_variant else None, use_safetensors=True)
