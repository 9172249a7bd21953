"""What a diffusers pipeline sees in place of its transformer."""

import inspect
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import diffusers
import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from trt_attn.backends.step import Step
from trt_attn.errors import InputError, check_threshold
from trt_attn.families import FixedInputFamily
from trt_attn.families.base import default_config
from trt_attn.formats import migrations
from trt_attn.runtime import lora_pipelines, outline
from trt_attn.runtime.ip_adapter_methods import EXPORT_WITH_IP_ADAPTER, IpAdapterMethods
from trt_attn.runtime.lora_methods import MERGE, LoraMethods
from trt_attn.runtime.outline import ENABLE_CACHE, USE_PYTORCH
from trt_attn.runtime.step_cache import StepCache
from trt_attn.runtime.weightless import Weightless, refusing
from trt_attn.skipping.config import ForecastConfig
from trt_attn.skipping.model import CacheContext, CacheMethods, enable_forecast


class _NoIpAdapter(InputError, AttributeError):
    """A pipeline that is given an IP-Adapter's image looks for the adapter before it calls the transformer."""


class _Forward:
    """A method with the exported class's signature. A modular pipeline passes only the arguments found there."""

    def __get__(self, model: "Transformer | None", owner: "type[Transformer]") -> Callable[..., Any]:
        if model is None:
            return owner._run
        bound = partial(model._run)
        bound.__signature__ = model._forward_signature  # type: ignore[attr-defined]
        return bound


@refusing(f"Merge LoRAs as you export: {MERGE}", "add_adapter")
class Transformer(LoraMethods, CacheMethods, IpAdapterMethods, Weightless, diffusers.ModelMixin, diffusers.ConfigMixin):
    """Has the `forward`, `config` and `dtype` of the model that was exported, and none of its weights.

    This class is a ModelMixin because `from_pretrained(..., transformer=...)` accepts nothing else.
    """

    _step: Step
    _family: FixedInputFamily
    config_name = "config.json"
    forward = _Forward()

    def __init__(self, family: FixedInputFamily, dtype: str, step: Step) -> None:
        super().__init__()
        self._family = migrations.for_graph(family, step.signature.inputs)
        self._step = step
        self.step_cache: StepCache | None = None
        self._cache_context = CacheContext()
        self._lora_lock = threading.Lock()
        self._start_ip_adapters()
        original = getattr(diffusers, self._family.class_name)
        self._forward_signature = inspect.signature(partial(original.forward, None))
        config = default_config(family.class_name) | family.config
        self.register_to_config(**{key: value for key, value in config.items() if key != "self"})
        self._place(family.class_name, dtype, step)
        self._diffusers_hook = outline.RefusingRegistry(self, is_called=True)
        self._modules |= outline.block_lists(self._family)
        lora_pipelines.take_over()

    def __repr__(self) -> str:
        return f"Transformer({self.extra_repr()})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if isinstance(cache := self.step_cache, StepCache):
            memo[id(cache)] = StepCache(cache.runner, cache.threshold)
        return self._copy_with_own_adapters(memo)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            arguments = self._forward_signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"{self._family.class_name}.forward cannot take this call: {error}.") from error
        for name in ("hidden_states", "encoder_hidden_states"):
            if not isinstance(arguments.get(name), Tensor):
                raise InputError(f"{name} is {type(arguments.get(name)).__name__}, expected a tensor.")
        latents = arguments["hidden_states"]
        if torch.is_grad_enabled() and latents.requires_grad:
            raise InputError("hidden_states requires a gradient, but a bundle has none. Call it in torch.no_grad().")
        with self._with_loras(arguments):
            feed = self._step.signature.fitted(self._family.graph_inputs(arguments))
            self._scale_ip_adapters(feed)
            if isinstance(self.step_cache, StepCache):  # A forecaster wraps the whole call instead.
                context = self._cache_context
                dimensions = self._step.check(feed)
                sample = self.step_cache.run(feed, context.name, context.timestep, dimensions).to(latents.device)
            else:
                sample = self._step(feed).to(latents.device)
        return Transformer2DModelOutput(sample=sample) if arguments.get("return_dict", True) else (sample,)

    @property
    def is_cache_enabled(self) -> bool:
        return self.step_cache is not None

    def enable_cache(self, config: Any) -> None:
        """Skip steps as `config` says, a `ForecastConfig` or a `FirstBlockCacheConfig`. This changes the image.

        Raises TrtAttnError for another config, if a cache is already on, or if the engine lacks `--step-cache`.
        """
        if isinstance(config, ForecastConfig):
            enable_forecast(self, config)
            return
        if not isinstance(config, diffusers.FirstBlockCacheConfig):
            raise InputError(f"A bundle cannot honour a {type(config).__name__}. {ENABLE_CACHE}")
        if self.is_cache_enabled:
            raise InputError("Caching has already been enabled. Call disable_cache() first.")
        check_threshold("The cache's threshold", "None" if config.threshold is None else config.threshold)
        self.step_cache = StepCache(self._step.split(), config.threshold)

    def disable_cache(self) -> None:
        self.step_cache = None

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_modules", ()):  # Only the outline is there.
            raise InputError(f"A bundle has no PyTorch blocks, so its {name} cannot be used or changed. {USE_PYTORCH}")
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "encoder_hid_proj":
                raise _NoIpAdapter(f"This bundle has no IP-Adapter. {EXPORT_WITH_IP_ADAPTER}") from None
            raise
