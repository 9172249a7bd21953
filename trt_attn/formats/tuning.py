"""How steps are skipped, and the choice that `tune` records in a bundle's manifest."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from trt_attn.errors import InputError, check_threshold
from trt_attn.formats.schema import Schema
from trt_attn.ops.sparse_attention import check_sparsity
from trt_attn.skipping.config import ForecastConfig


class Skipping(Schema):
    """One way to skip steps, or none, and how much of attention to skip in the steps that are computed."""

    forecast: ForecastConfig | None = None
    cache_threshold: NonNegativeFloat | None = None
    sparsity: Annotated[float, Field(gt=0, lt=1)] | None = None

    @model_validator(mode="after")
    def _only_one(self) -> Self:
        if self.forecast and self.cache_threshold is not None:
            raise ValueError("forecast and cache_threshold are both set, expected one")
        return self

    @classmethod
    def of_options(cls, forecast: float | ForecastConfig | None, cache_threshold: float | None) -> Self | None:
        """What --forecast and --cache-threshold ask for, or None if neither was given. Raises InputError."""
        check_threshold("--cache-threshold", cache_threshold)
        if forecast is None:
            return None if cache_threshold is None else cls(cache_threshold=float(cache_threshold))
        config = forecast if isinstance(forecast, ForecastConfig) else ForecastConfig(forecast)
        if config.ratio == 1:
            return cls.of_options(None, cache_threshold) or cls()
        if cache_threshold:
            raise InputError("--forecast and --cache-threshold are two ways to skip steps. Give one.")
        return cls(forecast=config)

    @classmethod
    def chosen(
        cls,
        tuned: "Tuned | None",
        forecast: float | ForecastConfig | None,
        cache_threshold: float | None,
        sparsity: float | None,
    ) -> "Skipping":
        """What the options ask for. Steps and sparsity each default to what `tune` chose. Raises InputError."""
        default = tuned.skipping if tuned else cls()
        steps = cls.of_options(forecast, cache_threshold) or default
        return steps.with_sparsity(default.sparsity if sparsity is None else sparsity)

    def with_sparsity(self, sparsity: float | None) -> Self:
        """None and 0 are dense. Raises InputError for a bad value."""
        if sparsity is not None:
            check_sparsity(sparsity)
        given: dict[str, Any] = dict(self) | {"sparsity": float(sparsity) if sparsity else None}
        return type(self)(**{name: value for name, value in given.items() if value is not None})

    @property
    def skips_steps(self) -> bool:
        return self.forecast is not None or self.cache_threshold is not None

    @property
    def skips(self) -> bool:
        return self.skips_steps or self.sparsity is not None

    def apply(self, transformer: Any) -> None:
        """Make a loaded transformer skip work in this way, in place of any other."""
        transformer.set_sparsity(self.sparsity or 0)
        transformer.disable_cache()
        if self.forecast:
            transformer.enable_cache(self.forecast)
        elif self.cache_threshold is not None:
            from diffusers import FirstBlockCacheConfig

            transformer.enable_cache(FirstBlockCacheConfig(self.cache_threshold))

    def __str__(self) -> str:
        parts = [str(self.forecast)] if self.forecast else []
        parts += [] if self.cache_threshold is None else [f"cache threshold {self.cache_threshold:g}"]
        parts += [f"sparsity {self.sparsity:g}"] if self.sparsity else []
        return " and ".join(parts) or "no skipped steps"


class Tuned(Schema):
    """What `tune` chose for running the bundle, and what that was measured for."""

    skipping: Skipping
    min_psnr: float
    size: str
    steps: PositiveInt
    target: str  # a GPU's architecture, or "cpu"
