"""Image sizes and ranges, as users type them."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from trt_attn.errors import InputError

T = TypeVar("T")
_MAX_SIDE = 16384


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @classmethod
    def squarest(cls, tokens: int, patch: int) -> "Size":
        """The squarest size that has exactly `tokens` tokens and is no higher than it is wide."""
        rows = next(rows for rows in range(math.isqrt(tokens), 0, -1) if tokens % rows == 0)
        return cls(tokens // rows * patch, rows * patch)

    def grid(self, patch: int) -> tuple[int, int]:
        """Rows and columns of tokens, when a token covers `patch` by `patch` pixels."""
        if self.width % patch or self.height % patch:
            near = Size(*(max(patch, round(side / patch) * patch) for side in self))
            raise InputError(f"The model cannot patch {self}: each side must be a multiple of {patch}. Try {near}.")
        return self.height // patch, self.width // patch

    def tokens(self, patch: int) -> int:
        rows, columns = self.grid(patch)
        return rows * columns


def parse_size(text: str) -> Size:
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX\N{MULTIPLICATION SIGN}]\s*(\d{1,9})\s*)?", text)):
        raise InputError(f"Cannot read the size {text!r}; write pixels as WIDTHxHEIGHT, like 1024x768, or just 1024.")
    size = Size(int(match[1]), int(match[2] or match[1]))
    if not 0 < min(size) <= max(size) <= _MAX_SIDE:
        raise InputError(f"The size {size} is out of range; use sides from 1 to {_MAX_SIDE} pixels.")
    return size


def parse_count(text: str) -> int:
    if not re.fullmatch(r"\s*\d{1,5}\s*", text) or not int(text):
        raise InputError(f"Cannot read the count {text!r}; use a whole number from 1 to 99999, or a range like 1..4.")
    return int(text)


def parse_range(text: str | int, parse: Callable[[str], T], measure: Callable[[T], int]) -> tuple[T, T]:
    """Parse `LOW..HIGH`, or one value for both ends. Raises InputError if LOW is the larger by `measure`."""
    first, dots, second = str(text).partition("..")
    low, high = parse(first), parse(second if dots else first)
    if measure(low) > measure(high):
        raise InputError(f"The range {text} runs backwards; write {high}..{low}.")
    return low, high
