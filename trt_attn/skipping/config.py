"""The settings of forecasting."""

import math
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real

from trt_attn.errors import InputError, check_count

_MAX_ORDER, _MAX_STEPS = 2, 1000


@dataclass(frozen=True)
class ForecastConfig:
    """For `enable_cache`: compute one step in `ratio`, and extrapolate the others from the computed outputs.

    `order` is 1 for a line through the last two outputs, or 2 for a parabola through the last three. The first
    `warmup` steps are all computed. If `ratio` was chosen for a number of `steps`, it shrinks for an image with fewer,
    so that as many are computed. Raises TrtAttnError for a bad value.
    """

    ratio: float = 3.5
    order: int = 1
    warmup: int = 1
    steps: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.ratio, bool) or not isinstance(self.ratio, Real) or not 1 <= self.ratio < math.inf:
            raise InputError(
                f"The forecast's ratio is {self.ratio!r}; use a number like 3.5, or 1 to compute every step."
            )
        check_count("The forecast's order", self.order or 0, _MAX_ORDER)
        check_count("The forecast's warmup", self.warmup or 0, _MAX_STEPS)
        check_count("The forecast's steps", self.steps, _MAX_STEPS)

    def computes(self, step: int, total: int | None = None) -> bool:
        """Whether the model runs at this step, counted from 0: at `ceil(i * ratio)` after the warm-up's last.

        `total` is the number of steps that the image runs, if it is known.
        """
        after = step - (self.warmup - 1)
        ratio = Fraction(str(self.ratio))  # In floats, 25 * 2.2 is over 55.
        if total and self.steps and total < self.steps:
            ratio *= Fraction(max(1, total - self.warmup + 1), max(1, self.steps - self.warmup + 1))
        return after <= 0 or after // ratio > (after - 1) // ratio

    def __str__(self) -> str:
        rest = "".join(f", {name} {value}" for name in ("order", "warmup") if (value := getattr(self, name)) != 1)
        return f"forecast {self.ratio:g}{rest}"
