"""The methods by which a diffusers pipeline loads, scales and unloads LoRAs in its transformer."""

import inspect
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from trt_attn.backends.step import Step
from trt_attn.errors import InputError
from trt_attn.lora.settings import transformers_share
from trt_attn.models import Family
from trt_attn.runtime.lora_origin import MERGE, check_what_diffusers_dropped, pipeline_call
from trt_attn.runtime.step_cache import StepCache

if TYPE_CHECKING:
    from trt_attn.runtime.adapters import Adapters


class LoraMethods:
    """For `Transformer`. A swap takes effect at the next call."""

    _step: Step
    _family: Family
    _modules: dict[str, Any]
    _lora_lock: threading.Lock
    step_cache: StepCache | None

    @property
    def peft_config(self) -> dict[str, Any]:
        """A pipeline lists adapters by its keys, and takes a model that lacks it to have none."""
        if not (adapters := self._modules.get("adapters")) or not adapters.loaded:
            raise AttributeError("peft_config")
        return dict(adapters.loaded)

    def load_lora_adapter(
        self,
        pretrained_model_name_or_path_or_dict: Any,
        prefix: str | None = "transformer",
        hotswap: bool = False,
        *,
        adapter_name: str | None = None,
        network_alphas: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> None:
        """Raises TrtAttnError, and changes nothing, for a LoRA that is not low-rank or does not fit."""
        adapters, given = self._adapters("load_lora_adapter"), pretrained_model_name_or_path_or_dict
        adapters.begin_load()
        if not isinstance(given, Mapping):
            raise InputError("load_lora_adapter takes tensors by their keys. For a file, call pipe.load_lora_weights.")
        start = f"{prefix}." if prefix else ""
        tensors, alphas = (
            {key: x for key, x in each.items() if key.startswith(start)} for each in (given, network_alphas or {})
        )
        if tensors:
            check_what_diffusers_dropped(given, start)
            name = f"default_{len(adapters.loaded)}" if adapter_name is None else adapter_name
            adapters.load(name, tensors, alphas, metadata and transformers_share(metadata), hotswap)
        elif not any(key.startswith("text_encoder") for key in given):
            raise InputError(f"diffusers found nothing for the transformer in this LoRA. Merge it instead: {MERGE}")

    def set_adapters(self, adapter_names: Sequence[str] | str, weights: Any = None) -> None:
        """Switch on those, at those scales, and the others off. Raises TrtAttnError if their ranks do not fit."""
        adapters, names = self._adapters("set_adapters"), _as_list(adapter_names)
        scales = weights if isinstance(weights, list) else [weights] * len(names)
        if pipeline_call("set_adapters"):  # It has checked the names, and gives each of its models all of them.
            scales = [scale for name, scale in zip(names, scales, strict=True) if name in adapters.loaded]
            names = [name for name in names if name in adapters.loaded]
        adapters.activate(names, scales)

    def delete_adapters(self, adapter_names: Sequence[str] | str) -> None:
        adapters, names = self._adapters("delete_adapters"), _as_list(adapter_names)
        if pipeline_call("delete_adapters"):
            names = [name for name in names if name in adapters.loaded]
        adapters.delete(names)

    def active_adapters(self) -> list[str]:
        return list(self._adapters("active_adapters").active_adapters)

    def disable_lora(self) -> None:
        self._adapters("disable_lora").enabled = False

    def enable_lora(self) -> None:
        self._adapters("enable_lora").enabled = True

    def unload_lora(self) -> None:
        """Those that the export merged stay."""
        if self._modules.pop("adapters", None) is not None:
            self._adapters("unload_lora")

    def load_state_dict(self, *_: Any, **__: Any) -> NoReturn:
        """FLUX's pipelines call this for a LoRA's whole norms, but only after they have loaded its factors."""
        if any(frame.function == "_load_norm_into_transformer" for frame in inspect.stack(0)[:3]):
            self._adapters("load_state_dict").undo_load()
            raise InputError(f"This LoRA replaces norms, which is no low-rank change. Merge it instead: {MERGE}")
        raise InputError(
            "A bundle is a fixed graph, so it cannot honour load_state_dict. Use the PyTorch transformer for that."
        )

    def _adapters(self, method: str) -> "Adapters":
        if self._step.lora_inputs is None:
            raise InputError(
                f"This bundle has no LoRA inputs, so it cannot honour {method}. Export it with --max-lora-rank 32 to "
                f"swap LoRAs, or merge them: {MERGE}"
            )
        if "adapters" not in self._modules:
            from trt_attn.runtime.adapters import Adapters  # PEFT is slow to import.

            self._modules["adapters"] = Adapters(self._family, self._step.lora_inputs)
        return self._modules["adapters"]

    @contextmanager
    def _with_loras(self, arguments: dict[str, Any]) -> Iterator[None]:
        """Takes `scale` out of the call's `arguments`. Threads may give different ones, so they take turns."""
        scale = 1.0
        for name, value in arguments.items():
            if self._step.lora_inputs and name.endswith("attention_kwargs") and isinstance(value, Mapping):
                scale, arguments[name] = value.get("scale", 1.0), {**value, "scale": 1}
        if (adapters := self._modules.get("adapters")) is None:  # A server sets the step's LoRAs itself.
            yield
            return
        with self._lora_lock:
            if self._step.set_loras(adapters.selection(scale)) and self.step_cache:
                self.step_cache.reset_all_threads()
            yield


def _as_list(names: Sequence[str] | str) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
