"""What a diffusers pipeline sees in place of its transformer."""

import inspect
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NoReturn

import diffusers
import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from trt_attn.backends.step import Step
from trt_attn.errors import InputError, check_threshold
from trt_attn.models import Family
from trt_attn.models.base import default_config
from trt_attn.runtime.ip_adapter_methods import EXPORT_WITH_IP_ADAPTER, IpAdapterMethods
from trt_attn.runtime.lora_methods import LoraMethods
from trt_attn.runtime.step_cache import StepCache
from trt_attn.runtime.weightless import Weightless

_MERGE_LORA = "Merge LoRAs as you export: trt-attn export SOURCE -o DIR --lora FILE[:SCALE]"
_USE_PYTORCH = "Use the PyTorch transformer for that."
_HARMLESS_HOOKS = ("apply_group_offloading",)  # It moves weights, and there are none to move.
# What pipelines and their users call to change a transformer.
_REFUSED = {
    **dict.fromkeys(("fuse_lora", "add_adapter"), _MERGE_LORA),
    **dict.fromkeys(("fuse_qkv_projections", "set_attention_backend", "enable_layerwise_casting"), _USE_PYTORCH),
    **dict.fromkeys(("enable_parallelism", "enable_xformers_memory_efficient_attention"), _USE_PYTORCH),
    "save_pretrained": "Copy the bundle instead.",
}
_ENABLE_CACHE = "Call transformer.enable_cache(FirstBlockCacheConfig(threshold=0.1)), the one cache that it has."


class _NoIpAdapter(InputError, AttributeError):
    """A pipeline that is given an IP-Adapter's image looks for the adapter before it calls the transformer."""


class _CacheContext(threading.local):
    name: str | None = None


class _Forward:
    """A method with the exported class's signature. A modular pipeline passes only the arguments found there."""

    def __get__(self, model: "Transformer | None", owner: "type[Transformer]") -> Callable[..., Any]:
        if model is None:
            return owner._run
        bound = partial(model._run)
        bound.__signature__ = model._forward_signature  # type: ignore[attr-defined]
        return bound


class Transformer(LoraMethods, IpAdapterMethods, Weightless, diffusers.ModelMixin, diffusers.ConfigMixin):
    """Has the `forward`, `config` and `dtype` of the model that was exported, and none of its weights.

    It is a ModelMixin because `from_pretrained(..., transformer=...)` accepts nothing else.
    """

    config_name = "config.json"
    forward = _Forward()

    def __init__(self, family: Family, dtype: str, step: Step) -> None:
        super().__init__()
        self._family, self._dtype, self._step = family.for_graph(step.signature.inputs), dtype, step
        self.step_cache: StepCache | None = None
        self._cache_context = _CacheContext()
        self._lora_lock = threading.Lock()
        self._start_ip_adapters()
        original = getattr(diffusers, self._family.class_name)
        self._forward_signature = inspect.signature(partial(original.forward, None))
        config = default_config(family.class_name) | family.config
        self.register_to_config(**{key: value for key, value in config.items() if key != "self"})
        self._place(dtype, step.backend, step.device)

    def extra_repr(self) -> str:
        return f"{self._family.class_name} in {self._dtype} on {self.backend} ({self._step.device})"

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
            if self.step_cache:
                sample = self.step_cache.run(feed, self._cache_context.name, self._step.check(feed)).to(latents.device)
            else:
                sample = self._step(feed).to(latents.device)
        return Transformer2DModelOutput(sample=sample) if arguments.get("return_dict", True) else (sample,)

    @property
    def is_cache_enabled(self) -> bool:
        return self.step_cache is not None

    def enable_cache(self, config: Any) -> None:
        """Skip steps as diffusers does for `config`, a `FirstBlockCacheConfig`. This changes the image.

        Raises TrtAttnError for another kind, if a cache is on already, or for an engine built without `--step-cache`.
        """
        if not isinstance(config, diffusers.FirstBlockCacheConfig):
            raise InputError(f"A bundle cannot honour a {type(config).__name__}. {_ENABLE_CACHE}")
        if self.is_cache_enabled:
            raise InputError("Caching has already been enabled. Call disable_cache() first.")
        check_threshold("The cache's threshold", "None" if config.threshold is None else config.threshold)
        self.step_cache = StepCache(self._step.split(), config.threshold)

    def disable_cache(self) -> None:
        self.step_cache = None

    @contextmanager
    def cache_context(self, name: str, **_: Any) -> Iterator[None]:
        """Pipelines name each branch of guidance, and each name has a cache of its own."""
        outer, self._cache_context.name = self._cache_context.name, name
        try:
            yield
        finally:
            self._cache_context.name = outer

    def _reset_stateful_cache(self, recurse: bool = True) -> None:
        """A pipeline calls this as it ends."""
        if self.step_cache:
            self.step_cache.reset()

    def named_children(self) -> Any:
        _refuse_hook_functions()
        return super().named_children()

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        _refuse_hook_functions()
        return super().named_modules(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            _refuse_hook_functions()
            if name == "encoder_hid_proj":
                raise _NoIpAdapter(f"This bundle has no IP-Adapter. {EXPORT_WITH_IP_ADAPTER}") from None
            raise


def _refuse_hook_functions() -> None:
    """diffusers' `apply_*` functions put hooks on a model's blocks, and most do nothing if they find none.

    They call no method that is theirs alone, so only the stack can tell their search from any other.
    """
    for frame, _ in islice(traceback.walk_stack(inspect.currentframe()), 6):
        name = frame.f_code.co_name
        is_hook = name.startswith("apply_") and frame.f_globals.get("__name__", "").startswith("diffusers.hooks.")
        if is_hook and name not in _HARMLESS_HOOKS:
            advice = _ENABLE_CACHE if "cache" in name or "broadcast" in name else _USE_PYTORCH
            raise InputError(f"A bundle has no PyTorch blocks for {name} to change. {advice}")


def _refusing(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise InputError(f"A bundle is a fixed graph, so it cannot honour {name.strip('_')}. {advice}")

    return refuse


for _name, _advice in _REFUSED.items():
    setattr(Transformer, _name, _refusing(_name, _advice))
