"""Puts forecasting around any transformer: a loaded bundle, or a model in PyTorch."""

import inspect
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from trt_attn.errors import InputError
from trt_attn.skipping.config import ForecastConfig
from trt_attn.skipping.forecast import Forecaster


class CacheContext(threading.local):
    name: str | None = None
    timestep: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is in no context."""
        return CacheContext, ()


class CacheMethods:
    """What diffusers' pipelines call on a model that may skip steps."""

    step_cache: Any
    _cache_context: CacheContext

    @contextmanager
    def cache_context(self, name: str, timestep: Any = None, **_: Any) -> Iterator[None]:
        """Pipelines name each branch of guidance, and each name has a history of its own."""
        context = self._cache_context
        outer = context.name, context.timestep
        context.name, context.timestep = name, timestep
        try:
            yield
        finally:
            context.name, context.timestep = outer

    def _reset_stateful_cache(self, recurse: bool = True) -> None:
        """A pipeline calls this as it ends."""
        if self.step_cache:
            self.step_cache.reset()


class _Forecasting(CacheMethods):
    """What a model gains while it forecasts.

    It wraps `__call__` and not `forward`, so a forecast step runs no hook. Hooks move weights to the GPU, and split
    the inputs over ranks, which must all decide alike.
    """

    step_cache: Forecaster
    _cache_config: ForecastConfig  # diffusers' name, under which ranks compare their caches
    _forecast_parameters: list[str]
    is_cache_enabled = True

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._forecast_parameters, args, strict=False)) | kwargs
        context = self._cache_context
        sparsity_for(self, arguments)  # A forecast step counts towards the dense ones too.
        compute = partial(super().__call__, *args, **kwargs)  # type: ignore[misc]
        return self.step_cache.run(compute, arguments, context.name, context.timestep, _scheduled_steps(self))

    def disable_cache(self) -> None:
        self.__class__ = type(self).__bases__[1]
        vars(self)["step_cache"] = None
        del self._cache_config, self._forecast_parameters


def follow_scheduler(model: torch.nn.Module, pipe: Any) -> None:
    """Let forecasting and sparsity read the number of steps from `pipe`. Many pipelines' calls do not show it."""
    vars(model)["_followed_pipeline"] = weakref.ref(pipe)


@torch.compiler.disable
def _scheduled_steps(model: Any) -> int | None:
    """None while the pipeline's scheduler is idle, as when the caller's own loop runs the model."""
    reference = vars(model).get("_followed_pipeline")
    scheduler = getattr(reference and reference(), "scheduler", None)
    if scheduler is None or (timesteps := getattr(scheduler, "timesteps", None)) is None:
        return None
    return None if len(timesteps) == scheduler.config.get("num_train_timesteps") else len(timesteps)


@torch.compiler.disable
def sparsity_for(model: Any, arguments: Mapping[str, Any]) -> float:
    """The threshold of sparse attention for one call of a model."""
    if (schedule := vars(model).get("sparse_schedule")) is None:
        return 0
    context = vars(model).get("_cache_context") or CacheContext()
    return float(schedule.threshold_for(arguments, context.name, context.timestep, _scheduled_steps(model)))


@cache
def _forecasting_class(kind: type) -> type:
    """A subclass under the model's own name, by which diffusers saves it and looks things up."""
    return type(kind.__name__, (_Forecasting, kind), {"__module__": kind.__module__})


def enable_forecast(model: Any, config: ForecastConfig) -> None:
    """Make `model` forecast until its `disable_cache()`. Raises InputError if it already skips steps."""
    if getattr(model, "is_cache_enabled", False):
        raise InputError("Caching has already been enabled. Call disable_cache() first.")
    model._forecast_parameters = list(inspect.signature(model.forward).parameters)
    model._cache_context = CacheContext()
    model._cache_config = config
    model.step_cache = Forecaster(config)
    model.__class__ = _forecasting_class(model.__class__)


def enable_cache(model: Any, config: Any) -> None:
    """`enable_cache` for a PyTorch model: it takes a ForecastConfig beside diffusers' own configs."""
    if isinstance(config, ForecastConfig):
        enable_forecast(model, config)
    elif hasattr(type(model), "enable_cache"):
        type(model).enable_cache(model, config)
    else:
        raise InputError(f"{type(model).__name__} cannot honour a {type(config).__name__}. Use a ForecastConfig.")
