"""The sizes that an engine or a deployment covers, in the pixels and frames that users type."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trt_attn.errors import InputError
from trt_attn.sizes import Size

# The option of `build` and `deploy` that sets each dimension's range.
OPTIONS = {
    "batch": "batch",
    "image_tokens": "size",
    "latent_height": "size",
    "latent_width": "size",
    "latent_frames": "frames",
    "frames": "frames",
    "text_tokens": "text-tokens",
}
_LABELS = {"batch": "batch", "size": "image size", "frames": "frame count", "text-tokens": "prompt length"}
_ODD_ASPECT = 4


@dataclass(frozen=True)
class Limits:
    ranges: dict[str, tuple[int, int]]  # of the graph's dynamic dimensions
    patch: int
    owner: str  # whose limits these are, as the subject of a sentence
    remedy: str  # the command that widens the limits; the options for the wider ranges are appended
    in_pixels: bool = True  # False for a module, whose dimensions are reported by their own names.

    @classmethod
    def of_deployment(cls, ranges: Mapping[str, Sequence[int]], patch: int) -> "Limits":
        ends = {name: (sizes[0], sizes[-1]) for name, sizes in ranges.items()}
        return cls(ends, patch, "this deployment", "Deploy again with:")

    def check(self, dimensions: Mapping[str, int]) -> None:
        wider = {
            name: (min(low, dimensions.get(name, low)), max(high, dimensions.get(name, high)))
            for name, (low, high) in self.ranges.items()
        }
        for name in wider:
            if wider[name] == self.ranges[name]:
                continue
            if self._is_named(name):
                label, actual, allowed = name, str(dimensions[name]), _range(*self.ranges[name])
            else:
                option = OPTIONS[name]
                label, allowed = _LABELS[option], self.options()[option]
                actual = options_for({key: (size, size) for key, size in dimensions.items()}, self.patch)[option]
                if name == "image_tokens":  # Only the area shows, so the sides may not be the caller's.
                    actual = f"{dimensions[name]} tokens, the area of {actual}"
            flags = replace(self, ranges=wider).flags()
            raise InputError(f"The {label} is {actual}, but {self.owner} covers {allowed}. {self.remedy} {flags}")

    def flags(self) -> str:
        """The command-line options that give these ranges."""
        words = [f"--{option} {text}" for option, text in self.options().items()] if self.in_pixels else []
        named = (f"{name}={_range(*ends)}" for name, ends in self.ranges.items() if self._is_named(name))
        return " ".join([*words, *(f"--range {shlex.quote(rule)}" for rule in named)])

    def _is_named(self, dimension: str) -> bool:
        return not (self.in_pixels and dimension in OPTIONS)

    def options(self) -> dict[str, str]:
        return options_for(self.ranges, self.patch)

    def nearest_size(self, wanted: Size) -> Size:
        low, high = self.ranges["image_tokens"]
        tokens = min(max(wanted.tokens(self.patch), low), high)
        return wanted if tokens == wanted.tokens(self.patch) else _size(tokens, self.patch, tokens == low)


def options_for(bounds: Mapping[str, Sequence[int]], patch: int) -> dict[str, str]:
    """The value of each command-line option that gives `bounds`, using each dimension's first and last value."""
    ranges = {name: (sizes[0], sizes[-1]) for name, sizes in bounds.items()}
    ends: dict[str, list[object]] = {}
    if "image_tokens" in ranges:
        ends["size"] = [_size(tokens, patch, bool(up)) for up, tokens in enumerate(ranges["image_tokens"])]
    if "latent_height" in ranges:
        sides = zip(ranges["latent_width"], ranges["latent_height"], strict=True)
        ends["size"] = [Size(width * patch // 2, height * patch // 2) for width, height in sides]
    if "latent_frames" in ranges:
        ends["frames"] = [4 * count - 3 for count in ranges["latent_frames"]]
    ends |= {OPTIONS[name]: list(ranges[name]) for name in ("batch", "text_tokens", "frames") if name in ranges}
    return {option: _range(*values) for option, values in ends.items()}


def _range(low: object, high: object) -> str:
    return str(low) if low == high else f"{low}..{high}"


def _size(tokens: int, patch: int, round_up: bool) -> Size:
    """The squarest size with `tokens` tokens. If that is a thin strip, the next size up or down that is not."""
    while True:
        size = Size.squarest(tokens, patch)
        if size.width <= _ODD_ASPECT * size.height:
            return size
        tokens += 1 if round_up else -1
