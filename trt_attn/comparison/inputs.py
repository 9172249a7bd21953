"""The inputs of a comparison: seeded, or captured from a pipeline."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trt_attn.backends.example_inputs import typed_call
from trt_attn.backends.limits import Limits
from trt_attn.backends.signature import Signature
from trt_attn.errors import InputError
from trt_attn.families import FixedInputFamily
from trt_attn.families.base import IMAGE, TEXT
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.captures import read_capture
from trt_attn.formats.manifest import Manifest
from trt_attn.sizes import Size

_SIZE, _BATCH, _TEXT_TOKENS, _LATENT_FRAMES = Size(256, 256), 1, 77, 2

Bounds = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Inputs:
    size: str  # as the report gives it
    arguments: dict[str, Any]  # of diffusers' forward, in the bundle's dtypes
    feed: dict[str, Tensor]  # for the graph

    @classmethod
    def seeded(
        cls,
        manifest: Manifest,
        family: FixedInputFamily,
        bounds: Bounds,
        size: Size | None,
        batch: int | None,
        seed: int,
    ) -> "Inputs":
        size, batch, text_tokens, frames = shape_within(size, batch, manifest.patch, bounds)
        generator = torch.Generator().manual_seed(seed % 2**63)
        arguments = family.within(bounds).example_inputs(size, batch, text_tokens, generator, frames)
        return cls(str(size), *typed_call(manifest, family, arguments))

    @classmethod
    def captured(cls, bundle: Bundle, family: FixedInputFamily, bounds: Bounds, path: Path) -> "Inputs":
        capture, manifest = read_capture(path), bundle.manifest
        signature = Signature.of(bundle, bundle.shared_model.graph)
        try:
            if missing := [name for name in (IMAGE, TEXT) if not isinstance(capture.get(name), Tensor)]:
                raise InputError(f"{missing[0]} is missing.")
            arguments, feed = typed_call(manifest, family, capture)
            feed = signature.fitted(feed)
            dimensions = signature.measure(feed)
            arguments = family.normalize_arguments(arguments)
        except InputError as error:
            raise InputError(f"{path} does not fit this bundle; capture a pipeline of its model. {error}") from error
        # A pipeline leaves out a mask that hides nothing. PyTorch gets the graph's, so that each piece has its inputs.
        arguments |= {name: x for name, x in feed.items() if name.endswith("mask") and arguments.get(name) is None}
        if name := next((name for name, x in feed.items() if not x.isfinite().all()), None):
            raise InputError(
                f"In {path}, {name} is not finite in {manifest.inputs[name].dtype}, so the fault lies before this "
                "call. Capture an earlier step, or check the text encoders."
            )
        ranges = {name: (ends[0], ends[-1]) for name, ends in bounds.items() if name in signature.dynamic}
        remedy = f"Run: trt-attn build {shlex.quote(str(bundle.path))}"
        Limits(ranges, manifest.patch, "the engine", remedy).check(dimensions)
        return cls(f"{_tokens(dimensions):,} image tokens from {path.name}", arguments, feed)


def _tokens(dimensions: Mapping[str, int]) -> int:
    sides = (dimensions.get(f"latent_{side}", 0) for side in ("frames", "height", "width"))
    return dimensions.get("image_tokens", math.prod(sides) // 4)


def shape_within(
    size: Size | None, batch: int | None, patch: int, bounds: Bounds, text_tokens: int = _TEXT_TOKENS
) -> tuple[Size, int, int, int]:
    """The size, batch, text length and latent frames to run, within an engine's limits."""

    def nearest(name: str, wanted: int) -> int:
        low, *_, high = bounds.get(name, [wanted, wanted])
        return min(max(low, wanted), high)

    wanted = size or _SIZE
    if "latent_height" in bounds:
        grid = zip(("latent_height", "latent_width"), wanted.grid(patch), strict=True)
        rows, columns = (nearest(name, 2 * count) // 2 for name, count in grid)
        allowed, covered = Size(columns * patch, rows * patch), (rows, columns) == wanted.grid(patch)
    else:
        tokens = nearest("image_tokens", wanted.tokens(patch))
        allowed, covered = Size.squarest(tokens, patch), tokens == wanted.tokens(patch)
    if size and not covered:
        raise InputError(f"The engine does not cover {size}. Build one that does: trt-attn build DIR --size {size}")
    if batch and nearest("batch", batch) != batch:
        raise InputError(f"The engine does not cover a batch of {batch}. Build one that does: --batch 1..{batch}")
    counts = (
        nearest("batch", batch or _BATCH),
        nearest("text_tokens", text_tokens),
        nearest("latent_frames", _LATENT_FRAMES),
    )
    return size or allowed, *counts
