"""What a diffusers pipeline sees in place of its transformer."""

import inspect
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn, Self

import diffusers
import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from trt_attn.backends.step import Step
from trt_attn.errors import InputError
from trt_attn.models import Family
from trt_attn.ops import dtypes

log = logging.getLogger(__name__)

_MERGE_LORA = "Merge LoRAs as you export: trt-attn export SOURCE -o DIR --lora FILE[:SCALE]"
_USE_PYTORCH = "Use the PyTorch transformer for that."
# What pipelines and their users call to change a transformer.
_REFUSED = {
    **dict.fromkeys(("load_lora_adapter", "set_adapters", "fuse_lora", "add_adapter", "disable_lora"), _MERGE_LORA),
    **dict.fromkeys(("_load_ip_adapter_weights", "enable_cache", "fuse_qkv_projections"), _USE_PYTORCH),
    **dict.fromkeys(("set_attn_processor", "set_attention_backend", "enable_layerwise_casting"), _USE_PYTORCH),
    **dict.fromkeys(
        ("enable_parallelism", "load_state_dict", "enable_xformers_memory_efficient_attention"), _USE_PYTORCH
    ),
    "save_pretrained": "Copy the bundle instead.",
}


class Transformer(diffusers.ModelMixin, diffusers.ConfigMixin):
    """Has the `forward`, `config` and `dtype` of the model that was exported, and none of its weights.

    It is a ModelMixin because `from_pretrained(..., transformer=...)` accepts nothing else.
    """

    config_name = "config.json"

    def __init__(self, family: Family, dtype: str, step: Step) -> None:
        super().__init__()
        self._family, self._dtype, self._step = family, dtype, step
        original = getattr(diffusers, self._family.class_name)
        self._forward_signature = inspect.signature(original.forward)
        defaults = {name: each.default for name, each in inspect.signature(original).parameters.items()}
        self.register_to_config(**defaults | self._family.config)
        # diffusers and accelerate read a model's device and dtype from its parameters, and offload by moving them.
        self.anchor = nn.Parameter(torch.empty(0, dtype=dtypes.TORCH[self._dtype], device=step.device), False)

    @property
    def backend(self) -> str:
        """`tensorrt`, `ort-cuda` or `ort-cpu`."""
        return self._step.backend

    def extra_repr(self) -> str:
        return f"{self._family.class_name} in {self._dtype} on {self.backend} ({self._step.device})"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            _, *given = self._forward_signature.bind(self, *args, **kwargs).arguments.items()
        except TypeError as error:
            raise InputError(f"{self._family.class_name}.forward cannot take this call: {error}.") from error
        arguments = dict(given)
        for name in ("hidden_states", "encoder_hidden_states"):
            if not isinstance(arguments.get(name), Tensor):
                raise InputError(f"{name} is {type(arguments.get(name)).__name__}, expected a tensor.")
        latents = arguments["hidden_states"]
        if torch.is_grad_enabled() and latents.requires_grad:
            raise InputError("hidden_states requires a gradient, but a bundle has none. Call it in torch.no_grad().")
        feed = self._step.signature.fitted(self._family.graph_inputs(arguments))
        sample = self._step(feed).to(latents.device)
        return Transformer2DModelOutput(sample=sample) if arguments.get("return_dict", True) else (sample,)

    def cache_context(self, *_: Any, **__: Any) -> AbstractContextManager[None]:
        """Pipelines name each call for diffusers' caches, which cannot be enabled here."""
        return nullcontext()

    def unload_lora(self) -> None:
        """None can have been loaded. Those that the export merged stay."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every `to`, `half` and `cuda` comes through here. The backend stays where it is, and inputs go to it."""
        moved = fn(self.anchor.data)
        if moved.dtype != self.anchor.dtype:
            raise InputError(
                f"The bundle is {self._dtype}, and cannot become {dtypes.name_of(moved.dtype)}. "
                f"Pass dtype={self.anchor.dtype}, or export it again with another --dtype."
            )
        if moved.device.type == "cuda" and moved.device != self._step.device:
            advice = f"To move it, call trt_attn.load(DIR, device='{moved.device}')."
            log.warning("The transformer stays on %s (%s). %s", self.backend, self._step.device, advice)
        return super()._apply(fn, recurse)


def _refusing(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise InputError(f"A bundle is a fixed graph, so it cannot honour {name.strip('_')}. {advice}")

    return refuse


for _name, _advice in _REFUSED.items():
    setattr(Transformer, _name, _refusing(_name, _advice))
