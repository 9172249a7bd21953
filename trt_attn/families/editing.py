"""What a pipeline does with the images that it is given to edit. Its signature says whether it takes a mask."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trt_attn.sizes import Size

MEGAPIXEL = 1024 * 1024


@dataclass(frozen=True)
class Editing:
    # The sizes to which it scales the images, whose tokens join the transformer's. None, for one that adds no tokens.
    references: Callable[[Sequence[Size]], list[Size]] | None
    most_images: int = 1
    shortest_side: int = 16
    crops_back: bool = False  # whether, given no size, it returns the first image's exact one
    # For a text encoder that sees the images too: the tokens of a prompt with those images, and about what one adds.
    count_tokens: Callable[[Any, str, Sequence[Size]], int] | None = None
    text_tokens: int = 0


def with_area(sizes: Sequence[Size], area: int = MEGAPIXEL) -> list[Size]:
    """As Qwen-Image's pipelines scale each image, up or down."""
    scales = [math.sqrt(area / math.prod(size)) for size in sizes]
    return [Size(*(32 * round(side * scale / 32) for side in size)) for size, scale in zip(sizes, scales, strict=True)]


def cropped_to_megapixel(sizes: Sequence[Size]) -> list[Size]:
    """Each is scaled down to that if it is larger, and then cut to whole tokens."""
    scales = [min(1.0, math.sqrt(MEGAPIXEL / (width * height))) for width, height in sizes]
    return [Size(*(int(side * scale) // 16 * 16 for side in size)) for size, scale in zip(sizes, scales, strict=True)]
