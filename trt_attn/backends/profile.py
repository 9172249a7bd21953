"""From sizes in pixels to TensorRT's optimisation profile."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from trt_attn.backends.limits import OPTIONS
from trt_attn.errors import InputError
from trt_attn.families import fixed_family_for
from trt_attn.families.base import Ranges
from trt_attn.families.dimensions import with_derived
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.schema import TensorSpec, dynamic_dimensions, is_settled
from trt_attn.ops.nodes import spec_of
from trt_attn.sizes import Size, parse_count, parse_range, parse_size

Bounds = tuple[int, int, int]  # smallest, the one to tune for, largest
Profile = dict[str, list[list[int]]]  # those three shapes, for each input
NamedRanges = str | Sequence[str] | Mapping[str, str | int] | None

_USUAL_SIZE = Size(1024, 1024)


def default_ranges(bundle: Bundle) -> Ranges:
    """The default ranges of the bundle's family or pipeline. A bundle of any other module gets an image model's."""
    source = bundle.manifest.source
    if (rules := source.ranges) and bundle.manifest.is_transformer:
        return Ranges(rules.size, rules.batch, rules.text_tokens, rules.frames or 1)
    return fixed_family_for(source.config).default_ranges if source.family else Ranges()


def bounds_for(
    bundle: Bundle,
    size: str | int | None,
    batch: str | int | None,
    text_tokens: str | int | None,
    frames: str | int | None,
) -> dict[str, Bounds]:
    """Each dynamic dimension's bounds. A range of None takes the family's default; a bad one raises InputError.

    A graph whose calls were learned from a pipeline has rules by which its dimensions follow the pipeline's ranges.
    """
    source = bundle.manifest.source
    if source.ranges:  # An engine's record always has an image model's dimensions too.
        own = source.ranges.bounds(size, batch, text_tokens, frames, source.guards)
        return dimension_bounds(1, *Ranges()[:3]) | own
    asked = zip((size, batch, text_tokens, frames), default_ranges(bundle), strict=True)
    ranges = Ranges(*(default if value is None else value for value, default in asked))
    patch = bundle.manifest.patch
    bounds = dimension_bounds(patch, ranges.size, ranges.batch, ranges.text_tokens)
    if source.family:
        bounds |= bundle.manifest.fixed_family().other_bounds
    bounds = {name: (low, high, high) for name, (low, high) in source.example_sizes.items() if low < high} | bounds
    if any("latent_frames" in spec.shape for spec in bundle.manifest.inputs.values()):
        return bounds | video_bounds(patch, ranges.size, ranges.frames)
    if frames is not None:
        raise InputError(f"--frames is for video models, and {bundle.path} is not one. Leave it out.")
    return bounds


def named_bounds(inputs: Mapping[str, TensorSpec], ranges: NamedRanges, taken: Collection[str]) -> dict[str, Bounds]:
    """Parse rules like `height=64..128..256`. With no middle value, tune for the highest (the lowest, for `batch`).

    `taken` lists the other options given, like `size`. Raises InputError for a rule that is bad or conflicts with one.
    """
    listed = [ranges] if isinstance(ranges, str) else ranges or ()
    rules = [f"{name}={text}" for name, text in listed.items()] if isinstance(listed, Mapping) else map(str, listed)
    dynamic = dynamic_dimensions(inputs)
    bounds: dict[str, Bounds] = {}
    for rule in rules:
        name, _, text = (part.strip() for part in rule.rpartition("="))
        if name not in dynamic:
            known = f"one of: {', '.join(dynamic)}" if dynamic else "a dynamic dimension, of which the graph has none"
            raise InputError(f"Cannot use --range {rule}; write NAME=LOW..HIGH, where NAME is {known}.")
        if name in bounds or OPTIONS.get(name) in taken:
            other = f"--{OPTIONS[name]}" if name not in bounds else "another --range"
            raise InputError(f"--range {rule} and {other} both set {name}. Leave one of them out.")
        if name == "tokens" and {"text_tokens", "image_tokens"} <= {*dynamic}:
            raise InputError("tokens is text_tokens + image_tokens, so it takes no --range. Set those two.")
        parts = text.split("..")
        if len(parts) > 3 or not all(re.fullmatch(r"\s*0*[1-9]\d{0,8}\s*", part, re.ASCII) for part in parts):
            raise InputError(f"Cannot read --range {rule}; use whole numbers from 1, like {name}=16..128.")
        if (sizes := list(map(int, parts))) != sorted(sizes):
            raise InputError(f"--range {rule} runs backwards; write {name}={'..'.join(map(str, sorted(sizes)))}.")
        bounds[name] = sizes[0], sizes[1 if len(sizes) == 3 else 0 if name == "batch" else -1], sizes[-1]
    return bounds


def dimension_bounds(patch: int, size: str | int, batch: str | int, text_tokens: str | int) -> dict[str, Bounds]:
    """The engine is tuned for the smallest batch, the longest text, and the size nearest to 1024 x 1024."""
    low, high = (end.tokens(patch) for end in parse_range(size, parse_size, lambda end: end.tokens(patch)))
    few, many = parse_range(batch, parse_count, int)
    short, long = parse_range(text_tokens, parse_count, int)
    return {
        "batch": (few, few, many),
        "image_tokens": (low, min(max(low, _USUAL_SIZE.tokens(patch)), high), high),
        "text_tokens": (short, long, long),
    }


def video_bounds(patch: int, size: str | int, frames: str | int) -> dict[str, Bounds]:
    """A video's latents are a grid, so each side has a range of its own. The engine is tuned for the largest."""
    grids = [end.grid(patch) for end in parse_range(size, parse_size, lambda end: end.tokens(patch))]
    counts = parse_range(frames, parse_count, int)
    for count in counts:
        if count % 4 != 1:
            raise InputError(f"The model cannot make {count} frames; use 1 more than a multiple of 4, like 81.")
    ends = {
        "latent_frames": [count // 4 + 1 for count in counts],
        "latent_height": [2 * rows for rows, _ in grids],
        "latent_width": [2 * columns for _, columns in grids],
    }
    return {name: (min(sizes), max(sizes), max(sizes)) for name, sizes in ends.items()}


def profile_for(inputs: Mapping[str, TensorSpec], bounds: Mapping[str, Bounds]) -> Profile:
    points = [with_derived({name: sizes[point] for name, sizes in bounds.items()}) for point in range(3)]
    owners = {size: name for name, spec in inputs.items() for size in spec.dynamic if not is_settled(size, points[0])}
    if owners:
        size = next(iter(owners))
        options = " ".join(f"--range {shlex.quote(dimension)}=LOW..HIGH" for dimension in owners)
        raise InputError(f"{owners[size]} has the dynamic dimension {size!r}, which has no range. Add: {options}")
    return {name: [list(spec.sized(point)) for point in points] for name, spec in inputs.items()}


def profile_of(graph: ir.Graph, bounds: Mapping[str, Bounds]) -> Profile:
    """The optimisation profile for a subgraph of a bundle."""
    return profile_for({str(value.name): TensorSpec.of(spec_of(value)) for value in graph.inputs}, bounds)
