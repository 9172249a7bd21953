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
from trt_attn.formats.components import TRANSFORMER, TRANSFORMERS, components
from trt_attn.formats.paths import pipeline_indexes
from trt_attn.formats.tensor_files import read_json
from trt_attn.formats.tuning import Skipping
from trt_attn.runtime import load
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
) -> Any:
    """The diffusers pipeline that the bundle was exported from, with each exported component in place of its own.

    The other models are read from the bundle's source, and go to the same device. `backend`, `device` and `cuda_graph`
    are as for `load`. `forecast` or `cache_threshold` skips steps, in place of what `tune` chose.
    Raises TrtAttnError if the bundle is not a pipeline's, or if it needs a source that is gone.
    """
    opened = Bundle.open(Path(bundle).expanduser().absolute())
    manifest = opened.manifest
    skipping = Skipping.of_options(forecast, cache_threshold) or (manifest.tuned and manifest.tuned.skipping)
    with opened.unchanged():
        index = ComponentIndex.in_folder(opened.path)
        folder, class_name = (opened.path, index.pipeline) if index else _source_pipeline(opened)
        kind = pipelines.pipeline_class(class_name)
        left_out = _left_out_models(opened, index) if index else {}
        options: dict[str, Any] = {"backend": backend, "device": device, "cuda_graph": cuda_graph}
        parts = {name: load(component.folder, **options) for name, component in components(opened).items()}
        ours, transformer = list(parts), parts[TRANSFORMER]
        variant = index.variant if index else manifest.source.variant
        for name, (model, source) in left_out.items():
            parts[name] = _pytorch_model(model, source, transformer.dtype, variant)
        pipe = pipelines.load_pipeline(
            kind, folder, dtype=transformer.dtype, variant=None if index else variant, **parts
        )
        transformer.merge_into_text_encoders(pipe, exported=ours)
    for name, part in pipe.components.items():
        if name not in ours and isinstance(part, torch.nn.Module):
            part.to(transformer.device)
    if skipping and skipping.skips:
        log.info("Skipping steps with %s.", skipping)
        for name in {*TRANSFORMERS} & {*ours}:
            skipping.apply(parts[name])
    return pipe


def _source_pipeline(bundle: Bundle) -> tuple[Path, str]:
    """The folder and the class of the pipeline around the source of a bundle that holds only a transformer."""
    is_in_pipeline = bundle.manifest.source.family and bundle.source.name == TRANSFORMER
    if not (is_in_pipeline and (indexes := pipeline_indexes(bundle.source.parent))):
        raise InputError(
            f"{bundle.path} holds one model, and no pipeline is found around its source. "
            "Export a whole pipeline with --components all, or call trt_attn.load."
        )
    return bundle.source.parent, str(read_json(indexes[0]).get("_class_name"))


def _left_out_models(bundle: Bundle, index: ComponentIndex) -> dict[str, tuple[str, Path]]:
    """The class and the source folder of each model that the bundle lacks. Raises InputError if a folder is gone."""
    source = bundle.path / index.source
    if gone := [name for name in index.left_out if not (source / name).is_dir()]:
        raise InputError(
            f"The bundle has no {gone[0]}, and {source / gone[0]} is gone. "
            "Put it back, or export with --components all."
        )
    return {name: (class_name, source / name) for name, class_name in index.left_out.items()}


def _pytorch_model(class_name: str, folder: Path, dtype: torch.dtype, variant: str | None) -> Any:
    has_variant = any(f".{variant}" in file.name for file in folder.glob("*.safetensors"))
    kind = model_class(class_name, read_json(folder / "config.json"))
    return kind.from_pretrained(folder, dtype=dtype, variant=variant if has_variant else None, use_safetensors=True)
