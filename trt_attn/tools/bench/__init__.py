"""Times attention and QK-norm + RoPE beside their peers, in one run."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import torch

from trt_attn import staging
from trt_attn.errors import InputError, RequirementError, one_of
from trt_attn.formats.bundle import AnyPath
from trt_attn.tools.bench.results import Results


def bench(*, device: str | None = None, tokens: Sequence[int] | None = None, json: AnyPath | None = None) -> Results:
    """`device` is `cpu` or `cuda`; by default the GPU, if there is one."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    one_of("device", device, ("cpu", "cuda"))
    if device == "cuda" and not torch.cuda.is_available():
        raise RequirementError("--device cuda needs an NVIDIA GPU and a CUDA build of PyTorch. Use --device cpu.")
    if tokens and not 2 <= min(tokens) <= max(tokens) <= 1 << 17:
        raise InputError(f"Cannot time {list(tokens)} tokens; use lengths from 2 to {1 << 17:,}.")
    if json is not None:
        staging.check_writable(Path(json))
    suite = import_module(f"{__name__}.{device}")  # Only the CPU suite needs ONNX Runtime.
    with torch.no_grad():
        results = suite.run(tokens or suite.TOKENS)
    if json is not None:
        results.write_json(Path(json))
    return results
