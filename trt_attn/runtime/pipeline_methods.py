"""Takes over `from_pipe`, `save_pretrained` and `prepare_latents`, for a pipeline or a model that holds a bundle.

Any other pipeline or model still runs only its library's own code.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from torch import nn

from trt_attn.errors import InputError
from trt_attn.runtime.weightless import Weightless

_keeping_dtypes = ContextVar("keeping_dtypes", default=False)


@cache
def take_over() -> None:
    """Wrap the methods, once for the process."""
    from diffusers import DiffusionPipeline, ModelMixin, ModularPipeline
    from transformers import PreTrainedModel

    for owner in (DiffusionPipeline, ModularPipeline, ModelMixin, PreTrainedModel):
        owner.save_pretrained = _refusing_bundles(owner.save_pretrained)
    DiffusionPipeline.from_pipe = classmethod(_sharing_bundles(DiffusionPipeline.from_pipe.__func__))
    DiffusionPipeline.to = _unless_keeping_dtypes(DiffusionPipeline.to)


@cache
def check_sides_first(kind: Any) -> None:
    """Make a class of pipeline refuse an image that its VAE's engine cannot decode before the steps, not after them."""
    if not (original := getattr(kind, "prepare_latents", None)):  # A modular pipeline has none.
        return

    @wraps(original)
    def prepare_latents(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        if (longest := getattr(getattr(pipe, "vae", None), "longest_side", None)) and not pipe.vae.use_tiling:
            given = inspect.signature(original).bind(pipe, *args, **kwargs).arguments
            if (side := max(given.get("height") or 0, given.get("width") or 0)) > longest:
                raise InputError(
                    f"A side of {side} is too long for the VAE's engine, which covers sides up to {longest}. Ask for "
                    f"less, call pipe.vae.enable_tiling(), or build with a --size that has a side of {side}."
                )
        return original(pipe, *args, **kwargs)

    kind.prepare_latents = prepare_latents


def _bundles_in(holder: Any) -> dict[str, Weightless]:
    """The loaded bundles in a model or a pipeline, by path."""
    parts = {"": holder} if isinstance(holder, nn.Module) else vars(holder)
    models = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    modules = (pair for name, model in models.items() for pair in model.named_modules(prefix=name))
    return {path: module for path, module in modules if isinstance(module, Weightless)}


def _refusing_bundles(original: Callable[..., Any]) -> Callable[..., Any]:
    """A pipeline saves one component after another, so the refusal has to come before the first."""

    @wraps(original)
    def save_pretrained(holder: Any, *args: Any, **kwargs: Any) -> Any:
        if paths := list(_bundles_in(holder)):
            raise InputError(
                f"A bundle is a fixed graph, so it cannot honour save_pretrained: the weights of "
                f"{paths[0] or 'this model'} are not in PyTorch. Nothing was written. Copy the bundle instead."
            )
        return original(holder, *args, **kwargs)

    return save_pretrained


def _sharing_bundles(original: Callable[..., Any]) -> Callable[..., Any]:
    """diffusers shares only models of exactly the expected class, and casts all to fp32 unless given a dtype."""

    @wraps(original)
    def from_pipe(cls: Any, pipeline: Any, **kwargs: Any) -> Any:
        if not (bundles := _bundles_in(pipeline)):
            return original(cls, pipeline, **kwargs)
        check_sides_first(cls)
        for name, kinds in cls._get_signature_types().items():
            if name in bundles and bundles[name].exported_class in (getattr(kind, "__name__", "") for kind in kinds):
                kwargs.setdefault(name, bundles[name])
        token = _keeping_dtypes.set(not (kwargs.get("dtype") or kwargs.get("torch_dtype")))
        try:
            return original(cls, pipeline, **kwargs)
        finally:
            _keeping_dtypes.reset(token)

    return from_pipe


def _unless_keeping_dtypes(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def to(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        return pipeline if _keeping_dtypes.get() else original(pipeline, *args, **kwargs)

    return to
