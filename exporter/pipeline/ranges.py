"""Finds what each dynamic dimension of a component follows, from its sizes in two runs of the pipeline."""

from collections.abc import Sequence

from trt_attn.errors import InputError
from trt_attn.exporter.pipeline.calls import Run
from trt_attn.families.base import Ranges
from trt_attn.formats.manifest import Source
from trt_attn.formats.size_rules import SIDES, SizeRule, SizeRules


def size_rules(graph: Source, runs: Sequence[Run], defaults: Ranges, is_vae: bool) -> SizeRules:
    """Each range starts at one latent or token if the graph's guards allow that, and otherwise at two.

    Raises InputError for a dimension that follows nothing that the user sets.
    """
    for shortest in (1, 2):
        rules = {name: _rule(name, sizes, runs, is_vae, shortest) for name, sizes in graph.example_sizes.items()}
        if all(guard.holds({name: rule.low for name, rule in rules.items()}) for guard in graph.guards):
            break
    ranges = {key: str(getattr(defaults, key)) for key in ("size", "batch", "text_tokens")}
    return SizeRules(**ranges, dimensions=rules)


def _rule(name: str, sizes: tuple[int, int], runs: Sequence[Run], is_vae: bool, shortest: int) -> SizeRule:
    small, large = runs
    if sizes == (small.batch, large.batch):
        return SizeRule(follows="slice" if is_vae else "batch", scale=1, offset=0, low=1)
    if not is_vae:  # An encoder may also read a template, whose tokens the pipeline then drops.
        template = max(sizes[0] - small.text_tokens, sizes[1] - large.text_tokens, 0)
        return SizeRule(follows="text_tokens", scale=1, offset=template, low=shortest)
    for side in SIDES:
        if (scale := sizes[0] / getattr(small, side)) == sizes[1] / getattr(large, side):
            return SizeRule(follows=side, scale=scale, offset=0, low=round(scale * small.pixels_per_latent * shortest))
    raise InputError(f"Its dimension {name} follows neither the batch nor a side of the image, so it has no range.")
