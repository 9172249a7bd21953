"""Times a bundle's whole step, or else the fused ops alone, beside their peers."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from json import dumps
from os import PathLike
from typing import TYPE_CHECKING

import torch

from trt_attn import staging
from trt_attn.errors import InputError, RequirementError, one_of
from trt_attn.skipping.config import ForecastConfig

if TYPE_CHECKING:
    from trt_attn.tools.bench.results import Results
    from trt_attn.tools.bench.step_report import StepReport


def bench(
    bundle: str | PathLike[str] | None = None,
    *,
    size: str | int | None = None,
    device: str | None = None,
    tokens: Sequence[int] | None = None,
    json: str | PathLike[str] | None = None,
    forecast: float | ForecastConfig | None = None,
    sparsity: float | None = None,
) -> "StepReport | Results":
    """Time one step of `bundle` on each backend, beside diffusers and a plugin-free engine. The bundle is not changed.

    `size` is in pixels: by default the one that the engine is tuned for, or else 1024x1024, and 256x256 on the CPU.
    With no bundle, time attention, its backward pass and QK-norm + RoPE at FLUX's shape, at each length in `tokens`.
    `device` is `cpu` or `cuda`; by default the GPU, if there is one. `json` is a file for the result.
    With a `forecast`, or one that `tune` chose, each backend also gets a row with the mean step of a whole image.
    Likewise with a `sparsity`, it gets a row with one sparse step.

    Returns a printable report. A step's has `rows`, each with `name`, `seconds` and `peak_bytes`, and `skipped`.
    For a bundle with components, its `image` has each one's share of a whole image.
    Raises `TrtAttnError` for a bad option, or if nothing could be timed.
    """
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    one_of("device", device, ("cpu", "cuda"))
    if device == "cuda" and not torch.cuda.is_available():
        raise RequirementError("--device cuda needs an NVIDIA GPU and a CUDA build of PyTorch. Use --device cpu.")
    if bundle is None and size is not None:
        raise InputError("--size is for a bundle's step. Name the bundle, or give the ops a length with --tokens.")
    config = forecast if isinstance(forecast, ForecastConfig | None) else ForecastConfig(forecast)
    if bundle is None and config:
        raise InputError("--forecast is for a bundle's steps. Name the bundle, or leave it out.")
    if bundle is None and sparsity is not None:
        raise InputError("--sparsity is for a bundle's steps. Name the bundle, or leave it out.")
    if bundle is not None and tokens:
        raise InputError("--tokens is for timing the ops alone. For a bundle, use --size.")
    if tokens and not 2 <= min(tokens) <= max(tokens) <= 1 << 17:
        raise InputError(f"Cannot time {list(tokens)} tokens; use lengths from 2 to {1 << 17:,}.")

    # Import late: each kind of benchmark needs libraries that the others do not.
    report: StepReport | Results
    if bundle is None:
        outputs = staging.check_outputs({"--json": json})
        suite = import_module(f"{__name__}.{device}")
        with torch.no_grad():
            report = suite.run(tokens or suite.TOKENS)
    else:
        from trt_attn.comparison.components import all_files
        from trt_attn.formats.bundle import Bundle
        from trt_attn.tools.bench import step

        opened = Bundle.open(bundle)
        inputs = {"the bundle": all_files(opened), "the checkpoint": opened.source_files()}
        outputs = staging.check_outputs({"--json": json}, inputs)
        with opened.unchanged():
            report = step.run(opened, size, device, forecast=config, sparsity=sparsity)
    if output := outputs.get("--json"):
        with staging.whole_file(output) as file:
            file.write_text(dumps(asdict(report), indent=1) + "\n")
    return report
