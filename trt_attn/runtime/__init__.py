"""Runs a bundle in this process."""

from pathlib import Path
from typing import Any

import torch

from trt_attn.backends.choice import choose, open_step
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.runtime.module import Module


def load(
    bundle: AnyPath,
    *,
    backend: str | None = None,
    device: str | int | torch.device | None = None,
    cuda_graph: bool = False,
) -> Any:
    """A stand-in for `pipe.transformer` in a diffusers pipeline, or for an exported module.

    `backend` is `tensorrt`, `ort-cuda` or `ort-cpu`; by default the first of those that can run. `device` defaults to
    the current GPU. With `cuda_graph`, TensorRT replays a CUDA graph while the shapes stay the same.
    """
    opened = Bundle.open(Path(bundle).expanduser().absolute())  # `enable_cache` reads it again, maybe after a chdir.
    with opened.unchanged():
        if opened.manifest.source.family is None:
            model = opened.shared_model
            return Module(choose(opened, backend, device, cuda_graph), model)
        step = open_step(opened, backend, device, cuda_graph)
    # Imported late: it loads diffusers, which is slow, and which a server that only runs the graph does not need.
    from trt_attn.runtime.transformer import Transformer

    transformer = Transformer(opened.manifest.family(), opened.manifest.options.dtype, step)
    transformer._has_unapplied_keys = any(lora.text_encoder_keys for lora in opened.manifest.source.loras)
    return transformer
