"""Runs a bundle in this process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from trt_attn.backends.choice import open_steps
from trt_attn.backends.step import Step
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.runtime import pipeline_methods
from trt_attn.runtime.graphs import Graph
from trt_attn.runtime.learned_transformer import with_lora_methods
from trt_attn.runtime.module import Module, load_component


def load(
    bundle: AnyPath,
    *,
    backend: str | None = None,
    device: str | int | torch.device | None = None,
    cuda_graph: bool = False,
    sparsity: float | None = None,
) -> Any:
    """A stand-in for `pipe.transformer` in a diffusers pipeline, or for an exported module.

    `backend` is `tensorrt`, `ort-cuda` or `ort-cpu`; by default the first of those that can run. `device` defaults to
    the current GPU. With `cuda_graph`, TensorRT replays a CUDA graph while the shapes stay the same.
    `sparsity`, for a bundle with sparse attention, is the share of blocks to skip after an image's first steps.
    """
    opened = Bundle.open(Path(bundle).expanduser().absolute())  # `enable_cache` reads it again, maybe after a chdir.
    opened.check_sparsity(sparsity)
    model = load_bundle(opened, backend, device, cuda_graph)
    model.set_sparsity(sparsity or 0)
    return model


def load_bundle(
    opened: Bundle,
    backend: str | None,
    device: str | int | torch.device | None,
    cuda_graph: bool,
    weight_budget: int | None = None,
) -> Any:
    """`load`, for a caller that has planned the GPU's memory. `weight_budget` is as in `Backend`."""
    with opened.unchanged():
        return model_of(opened, open_steps(opened.graphs(), backend, device, cuda_graph, weight_budget))


def model_of(bundle: Bundle, steps: Sequence[Step]) -> Any:
    """What `load` returns, around a step for each of the bundle's graphs."""
    manifest, source = bundle.manifest, bundle.manifest.source
    pipeline_methods.take_over()
    if not manifest.has_fixed_inputs:
        stand_in = load_component if source.component else Module
        model = stand_in(bundle, list(map(Graph.of, bundle.graphs(), steps)))
        return with_lora_methods(model, manifest, steps) if manifest.is_transformer else model
    # Imported late: it loads diffusers, which is slow, and which a server that only runs the graph does not need.
    from trt_attn.runtime.transformer import Transformer

    transformer = Transformer(manifest.fixed_family(), manifest.options.dtype, steps[0])
    transformer._has_unapplied_keys = any(lora.text_encoder_keys for lora in source.loras)
    return transformer
