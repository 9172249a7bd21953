"""Runs a bundle in this process."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from trt_attn.backends.choice import open_step
from trt_attn.formats.bundle import AnyPath, Bundle

if TYPE_CHECKING:
    from trt_attn.runtime.transformer import Transformer


def load(
    bundle: AnyPath,
    *,
    backend: str | None = None,
    device: str | int | torch.device | None = None,
    cuda_graph: bool = False,
) -> "Transformer":
    """A stand-in for `pipe.transformer` in a diffusers pipeline. The PyTorch checkpoint is not read.

    `backend` is `tensorrt`, `ort-cuda` or `ort-cpu`; by default the first of those that can run. `device` defaults to
    the current GPU. With `cuda_graph`, TensorRT replays a CUDA graph while the shapes stay the same.
    """
    opened = Bundle.open(Path(bundle).expanduser().absolute())  # `enable_cache` reads it again, maybe after a chdir.
    with opened.unchanged():
        step = open_step(opened, backend, device, cuda_graph)
    # It imports diffusers, which is slow, and which a server that only runs the graph does not need.
    from trt_attn.runtime.transformer import Transformer

    return Transformer(opened.manifest.family(), opened.manifest.options.dtype, step)
