"""Finds what each dynamic dimension of a component follows, from its sizes in two runs of the pipeline."""

from collections.abc import Mapping, Sequence

from trt_attn.errors import InputError
from trt_attn.exporter.pipeline.calls import Run
from trt_attn.families.base import Ranges
from trt_attn.formats.size_rules import Quantity, SizeRule, SizeRules

_SIDES: tuple[Quantity, ...] = ("height", "width")


def size_rules(sizes: Mapping[str, tuple[int, int]], runs: Sequence[Run], defaults: Ranges, is_vae: bool) -> SizeRules:
    """`sizes` has each dimension's size in both runs. Raises InputError for one that follows nothing that we know."""
    small, large = runs
    return SizeRules(
        size=str(defaults.size),
        batch=str(defaults.batch),
        text_tokens=str(defaults.text_tokens),
        dimensions={name: _rule(name, pair, small, large, is_vae) for name, pair in sizes.items()},
    )


def _rule(name: str, sizes: tuple[int, int], small: Run, large: Run, is_vae: bool) -> SizeRule:
    if sizes == (small.batch, large.batch):
        return SizeRule(follows="batch", scale=1, offset=0, low=1)
    if not is_vae:  # An encoder may also read a template, whose tokens the pipeline then drops.
        template = max(sizes[0] - small.text_tokens, sizes[1] - large.text_tokens, 0)
        return SizeRule(follows="text_tokens", scale=1, offset=template, low=1)
    for side in _SIDES:
        if (scale := sizes[0] / getattr(small, side)) == sizes[1] / getattr(large, side):
            return SizeRule(follows=side, scale=scale, offset=0, low=max(1, round(scale * small.pixels_per_latent)))
    raise InputError(f"Its dimension {name} follows neither the batch nor a side of the image, so it has no range.")
