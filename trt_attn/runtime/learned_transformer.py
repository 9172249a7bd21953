"""Gives a transformer whose calls were learned the LoRA methods of any other bundle's."""

import inspect
import threading
from collections.abc import Mapping, Sequence
from functools import cache, wraps
from typing import Any, Self

from trt_attn.backends.step import Step
from trt_attn.errors import check_merged_scale
from trt_attn.formats.manifest import Manifest
from trt_attn.runtime import lora_pipelines
from trt_attn.runtime.lora_methods import MERGE, LoraMethods
from trt_attn.runtime.model_steps import ModelSteps
from trt_attn.runtime.weightless import refusing
from trt_attn.skipping.model import CacheContext, CacheMethods


@refusing(f"Merge LoRAs as you export: {MERGE}", "add_adapter")
class LearnedTransformer(LoraMethods, CacheMethods):
    """A mixin of the class that `load_component` gives."""

    step_cache = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._copy_with_own_adapters(memo)


def with_lora_methods(model: Any, manifest: Manifest, steps: Sequence[Step]) -> LearnedTransformer:
    """Make `model`, a result of `load_component`, a `LearnedTransformer`."""
    model._step, model._family, model._lora_lock = ModelSteps(model, steps), manifest.family(), threading.Lock()
    model._has_unapplied_keys = any(lora.text_encoder_keys for lora in manifest.source.loras)
    model._cache_context = CacheContext()  # It shows sparse attention which step a call is.
    model.__class__ = _transformer_class(model.__class__)
    lora_pipelines.take_over()
    return model


@cache
def _transformer_class(component: Any) -> type:
    names = list(inspect.signature(component.forward).parameters)[1:]

    @wraps(component.forward)
    def forward(model: LearnedTransformer, *args: Any, **kwargs: Any) -> Any:
        by_position = dict(zip(names, args, strict=False))
        arguments = by_position | kwargs
        with model._with_loras(arguments):
            arguments = {name: _without_scale(name, value) for name, value in arguments.items()}
            positional = [*(arguments[name] for name in by_position), *args[len(names) :]]
            return component.forward(model, *positional, **{name: arguments[name] for name in kwargs})

    members = {"__module__": component.__module__, "forward": forward}
    return type(component.__name__, (LearnedTransformer, component), members)


def _without_scale(name: str, value: Any) -> Any:
    """The argument as the export saw it. A bundle that takes LoRAs has by now applied the scale, and set it to 1."""
    if not (name.endswith("attention_kwargs") and isinstance(value, Mapping) and "scale" in value):
        return value
    check_merged_scale(name, value["scale"])
    return {key: item for key, item in value.items() if key != "scale"} or None
