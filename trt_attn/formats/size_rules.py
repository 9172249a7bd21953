"""How a component's dynamic dimensions follow the size, the batch and the prompt of the pipeline's call."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from trt_attn.formats.schema import Schema
from trt_attn.sizes import Size, parse_count, parse_range, parse_size

# A VAE's batch follows "slice", which is one image. FLUX.1's would need 43 GB to decode four at 2048 x 2048.
Quantity = Literal["batch", "slice", "height", "width", "text_tokens"]
SIDES: tuple[Quantity, ...] = ("height", "width")
_USUAL_SIDE = 1024


class SizeRule(Schema):
    """The dimension is `scale * follows + offset`, and may be as small as `low`: a tile's edge, or a single prompt."""

    follows: Quantity
    scale: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    offset: int
    low: PositiveInt

    def at(self, value: int) -> int:
        return max(self.low, math.ceil(self.scale * value) + self.offset)


class SizeRules(Schema):
    """The pipeline's default ranges, each `LOW..HIGH` or one value, and a rule for each dynamic dimension."""

    size: str
    batch: str
    text_tokens: str
    dimensions: dict[str, SizeRule]

    def bounds(
        self, size: str | int | None = None, batch: str | int | None = None, text_tokens: str | int | None = None
    ) -> dict[str, tuple[int, int, int]]:
        """Each dimension's smallest size, the one to tune for, and its largest. Raises InputError for a bad range."""
        small, large = parse_range(self.size if size is None else size, parse_size, lambda end: math.prod(end))
        few, many = parse_range(self.batch if batch is None else batch, parse_count, int)
        _, long = parse_range(self.text_tokens if text_tokens is None else text_tokens, parse_count, int)
        side = max(*small, *large)  # An image may be upright or not.
        usual = Size(*(min(max(min(ends), _USUAL_SIDE), max(ends)) for ends in zip(small, large, strict=True)))
        points = {
            "batch": (few, many),
            "slice": (1, 1),
            "height": (usual.height, side),
            "width": (usual.width, side),
            "text_tokens": (long, long),
        }
        return {
            name: (rule.low, rule.at(points[rule.follows][0]), rule.at(points[rule.follows][1]))
            for name, rule in self.dimensions.items()
        }

    def longest_sides(self, bounds: Mapping[str, Sequence[int]]) -> list[int]:
        """The most pixels that an engine with `bounds` covers, for each dimension that follows a side of the image."""
        rules = {name: rule for name, rule in self.dimensions.items() if rule.follows in SIDES}
        return [round((bounds[name][-1] - rule.offset) / rule.scale) for name, rule in rules.items()]
