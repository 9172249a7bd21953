"""From sizes in pixels to TensorRT's optimisation profile."""

from collections.abc import Mapping

import onnx_ir as ir

from trt_attn.backends.signature import with_derived
from trt_attn.errors import InputError
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.schema import TensorSpec
from trt_attn.models import family_for
from trt_attn.models.base import Ranges
from trt_attn.ops.nodes import spec_of
from trt_attn.sizes import Size, parse_count, parse_range, parse_size

Bounds = tuple[int, int, int]  # smallest, the one to tune for, largest
Profile = dict[str, list[list[int]]]  # those three shapes, for each input

_USUAL_SIZE = Size(1024, 1024)


def default_ranges(bundle: Bundle) -> Ranges:
    """Those of the bundle's family. A bundle of any other module gets an image model's."""
    source = bundle.manifest.source
    return family_for(source.config).default_ranges if source.family else Ranges()


def bounds_for(
    bundle: Bundle,
    size: str | int | None,
    batch: str | int | None,
    text_tokens: str | int | None,
    frames: str | int | None,
) -> dict[str, Bounds]:
    """The bounds of each dynamic dimension. A range that is None is the family's. Raises InputError for a bad one."""
    asked = zip((size, batch, text_tokens, frames), default_ranges(bundle), strict=True)
    ranges, patch = Ranges(*(default if given is None else given for given, default in asked)), bundle.manifest.patch
    bounds = dimension_bounds(patch, ranges.size, ranges.batch, ranges.text_tokens)
    bounds |= bundle.manifest.family().other_bounds if bundle.manifest.source.family else {}
    if any("latent_frames" in spec.shape for spec in bundle.manifest.inputs.values()):
        return bounds | video_bounds(patch, ranges.size, ranges.frames)
    if frames is not None:
        raise InputError(f"--frames is for video models, and {bundle.path} is not one. Leave it out.")
    return bounds


def dimension_bounds(patch: int, size: str | int, batch: str | int, text_tokens: str | int) -> dict[str, Bounds]:
    """The engine is tuned for the smallest batch, the longest text, and the size nearest to 1024 x 1024."""
    low, high = (each.tokens(patch) for each in parse_range(size, parse_size, lambda each: each.tokens(patch)))
    few, many = parse_range(batch, parse_count, int)
    short, long = parse_range(text_tokens, parse_count, int)
    return {
        "batch": (few, few, many),
        "image_tokens": (low, min(max(low, _USUAL_SIZE.tokens(patch)), high), high),
        "text_tokens": (short, long, long),
    }


def video_bounds(patch: int, size: str | int, frames: str | int) -> dict[str, Bounds]:
    """A video's latents are a grid, so each side has a range of its own. The engine is tuned for the largest."""
    grids = [each.grid(patch) for each in parse_range(size, parse_size, lambda each: each.tokens(patch))]
    counts = parse_range(frames, parse_count, int)
    for count in counts:
        if count % 4 != 1:
            raise InputError(f"The model cannot make {count} frames; use 1 more than a multiple of 4, like 81.")
    ends = {
        "latent_frames": [count // 4 + 1 for count in counts],
        "latent_height": [2 * rows for rows, _ in grids],
        "latent_width": [2 * columns for _, columns in grids],
    }
    return {name: (min(each), max(each), max(each)) for name, each in ends.items()}


def profile_for(inputs: Mapping[str, TensorSpec], bounds: Mapping[str, Bounds]) -> Profile:
    points = [with_derived({name: each[which] for name, each in bounds.items()}) for which in range(3)]
    for name, spec in inputs.items():
        if unknown := [size for size in spec.dynamic if size not in points[0]]:
            raise InputError(
                f"{name} has the dynamic dimension {unknown[0]!r}, for which build has no range. "
                f"Export with that size fixed, or named as one of: {', '.join(points[0])}."
            )
    return {name: [list(spec.sized(point)) for point in points] for name, spec in inputs.items()}


def profile_of(graph: ir.Graph, bounds: Mapping[str, Bounds]) -> Profile:
    """For a piece of a bundle's graph."""
    return profile_for({str(value.name): TensorSpec.of(spec_of(value)) for value in graph.inputs}, bounds)
