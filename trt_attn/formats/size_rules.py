"""How a graph's dynamic dimensions follow the size, the batch, the prompt and the frames of the pipeline's call."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from trt_attn.errors import InputError
from trt_attn.formats.guards import Guard, nearest_allowed
from trt_attn.formats.schema import Schema
from trt_attn.sizes import Size, parse_count, parse_range, parse_size

CONSTANT, SIDES = "1", ("height", "width")
_FACTOR = "(1|batch|height|width|area|frames|text_tokens)"
# A sum of products, each with its coefficient, like {"area*frames": 0.001, "text_tokens": 1, "1": 32}.
Formula = dict[
    Annotated[str, Field(pattern=rf"^{_FACTOR}(\*{_FACTOR})*$")], Annotated[float, Field(allow_inf_nan=False)]
]
_USUAL_SIDE = 1024

Range = str | int | None  # `LOW..HIGH`, one value, or None for the default


class SizeRule(Schema):
    """The dimension is at most the largest formula, and may be as small as `low`: a tile's edge, or a single prompt."""

    largest: list[Formula] = Field(min_length=1)
    low: PositiveInt

    def at(self, quantities: Mapping[str, int]) -> int:
        def product(term: str) -> int:
            return math.prod(1 if name == CONSTANT else quantities[name] for name in term.split("*"))

        sums = (sum(scale * product(term) for term, scale in formula.items()) for formula in self.largest)
        return max(self.low, math.ceil(round(max(sums), 3)))


class SizeRules(Schema):
    """The pipeline's default ranges, each `LOW..HIGH` or one value, and a rule for each dynamic dimension."""

    size: str
    batch: str
    text_tokens: str
    frames: str | None = None  # only for a video
    frame_step: PositiveInt = 1  # The pipeline makes only multiples of it, plus the remainder.
    frame_remainder: NonNegativeInt = 0
    # Whether a VAE takes one image at a time. FLUX.1's would need 43 GB to decode four at 2048 x 2048.
    is_sliced: bool = False
    dimensions: dict[str, SizeRule]

    def bounds(
        self,
        size: Range = None,
        batch: Range = None,
        text_tokens: Range = None,
        frames: Range = None,
        guards: Sequence[Guard] = (),
    ) -> dict[str, tuple[int, int, int]]:
        """Each dimension's smallest size, the one to tune for, and its largest. Raises InputError for a bad range.

        Each of the three shapes is moved to the nearest that the graph's `guards` allow.
        """
        if frames is not None and self.frames is None:
            raise InputError("--frames is for video models, and this bundle is not one. Leave it out.")
        small, large = parse_range(self.size if size is None else size, parse_size, lambda end: math.prod(end))
        few, many = parse_range(self.batch if batch is None else batch, parse_count, int)
        _, long = parse_range(self.text_tokens if text_tokens is None else text_tokens, parse_count, int)
        _, count = parse_range((self.frames or 1) if frames is None else frames, parse_count, int)
        shared = {"text_tokens": long, "frames": count + (self.frame_remainder - count) % self.frame_step}
        usual = Size(*(min(max(min(ends), _USUAL_SIDE), max(ends)) for ends in zip(small, large, strict=True)))
        usual = large if self.frames else usual
        tuned = shared | usual._asdict() | {"batch": few, "area": min(math.prod(usual), math.prod(large))}
        # An image may be upright or not.
        largest = shared | dict.fromkeys(SIDES, max(*small, *large)) | {"batch": many, "area": math.prod(large)}
        rules = self.dimensions
        points = [{name: rule.low for name, rule in rules.items()}]
        points += [{name: rule.at(quantities) for name, rule in rules.items()} for quantities in (tuned, largest)]
        low, middle, high = (nearest_allowed(guards, point) for point in points)
        high = high if all(low[name] <= high[name] for name in rules) else nearest_allowed(guards, _larger(low, high))
        middle = middle if all(low[name] <= middle[name] <= high[name] for name in rules) else high
        return {name: (low[name], middle[name], high[name]) for name in rules}

    def longest_sides(self, bounds: Mapping[str, Sequence[int]]) -> list[int]:
        """The most pixels that an engine with `bounds` covers, for each dimension that follows a side of the image."""
        return [
            round((bounds[name][-1] - formula.get(CONSTANT, 0)) / formula[side])
            for name, rule in self.dimensions.items()
            for formula in rule.largest
            for side in SIDES
            if formula.keys() - {CONSTANT} == {side}
        ]


def _larger(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    return {name: max(size, second[name]) for name, size in first.items()}
