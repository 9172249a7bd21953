"""The methods by which a diffusers pipeline loads, scales and unloads LoRAs in its transformer."""

import copy
import itertools
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, Self

from trt_attn.backends.step import Step
from trt_attn.errors import InputError
from trt_attn.families import Family
from trt_attn.lora import keys, merged, text_encoder
from trt_attn.lora.adapter import Adapter
from trt_attn.lora.factors import Factors
from trt_attn.lora.file import LoraFile
from trt_attn.lora.inputs import LoraInputs, Selection
from trt_attn.lora.locate import HUB_OPTIONS, locate
from trt_attn.lora.targets import TransformerTarget
from trt_attn.runtime.model_steps import ModelSteps
from trt_attn.runtime.step_cache import StepCache

if TYPE_CHECKING:
    from trt_attn.runtime.adapters import Adapters

MERGE = "trt-attn export SOURCE -o DIR --lora FILE[:SCALE]"


def read_lora(source: Any, options: Mapping[str, Any]) -> LoraFile:
    """Read the LoRA that diffusers' `load_lora_weights` was given: its first argument, and its other keywords."""
    if isinstance(source, Mapping):
        return LoraFile.of_state_dict(source, options.get("metadata"))
    location = {
        name: options[name] for name in ("weight_name", "subfolder", *HUB_OPTIONS) if options.get(name) is not None
    }
    return LoraFile.open(locate(source, **location))


class LoraMethods:
    """For a loaded transformer. A swap takes effect at the next call. A method that raises has changed nothing."""

    _step: Step | ModelSteps
    _family: Family
    _modules: dict[str, Any]
    _lora_lock: threading.Lock
    step_cache: StepCache | None
    _has_unapplied_keys = False  # whether a merged LoRA's text encoder keys are still to apply; `load` sets it
    _pipelines_adapters: Collection[str] = ()  # while a pipeline calls: the names that any of its models has

    @property
    def peft_config(self) -> dict[str, Any]:
        """The loaded adapters. A pipeline lists these keys, and takes a model without this attribute to have none."""
        if not self._loaded:
            raise AttributeError("peft_config")
        return dict(self._loaded)

    def load_lora_adapter(
        self,
        pretrained_model_name_or_path_or_dict: Any,
        prefix: str | None = "transformer",
        hotswap: bool = False,
        *,
        adapter_name: str | None = None,
        network_alphas: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Load the transformer's share of a LoRA. Raises TrtAttnError for one that is not low-rank or does not fit."""
        self._adapters("load_lora_adapter")
        lora = read_lora(pretrained_model_name_or_path_or_dict, options)
        alphas = {
            key.partition(".lora_A.")[0].removesuffix(".alpha") + ".alpha": alpha
            for key, alpha in (network_alphas or {}).items()
        }
        tensors = {**lora.tensors, **LoraFile.of_state_dict(alphas).tensors}
        transformer_tensors = {
            key.removeprefix(f"{prefix}."): x for key, x in tensors.items() if not keys.is_for_text_encoder(key)
        }
        if transformer_tensors or not tensors:
            factors = self._read_factors(replace(lora, tensors=transformer_tensors))
            lora.check_unchanged()
            self._load_factors(self._adapter_name(adapter_name), factors, hotswap)

    def set_adapters(self, adapter_names: Sequence[str] | str, weights: Any = None) -> None:
        """Activate only the named adapters, scaled by `weights`. Raises TrtAttnError if their ranks do not fit."""
        names = _as_list(adapter_names)
        scales = weights if isinstance(weights, list) else [weights] * len(names)
        if len(names) != len(scales):
            raise InputError(f"There are {len(names)} adapters, but {len(scales)} weights. Give one for each.")
        if not self._only_others_have_adapters:
            chosen = {name: scale for name, scale in zip(names, scales, strict=True) if not self._is_anothers(name)}
            self._adapters("set_adapters").activate(chosen)

    def delete_adapters(self, adapter_names: Sequence[str] | str) -> None:
        if names := [name for name in _as_list(adapter_names) if not self._is_anothers(name)]:
            self._adapters("delete_adapters").delete(names)

    def active_adapters(self) -> list[str]:
        return list(self._adapters("active_adapters").active_adapters)

    def disable_lora(self) -> None:
        if not self._only_others_have_adapters:
            self._adapters("disable_lora").enabled = False

    def enable_lora(self) -> None:
        if not self._only_others_have_adapters:
            self._adapters("enable_lora").enabled = True

    def unload_lora(self) -> None:
        """Unload every adapter. LoRAs that the export merged stay."""
        if self._modules.pop("adapters", None) is not None:
            self._adapters("unload_lora")

    def fuse_lora(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"A bundle is a fixed graph, so it cannot honour fuse_lora. Merge LoRAs as you export: {MERGE}"
        )

    def merge_into_text_encoders(self, pipe: Any, exported: Collection[str] = ()) -> None:
        """Merge the text encoder keys of the bundle's merged LoRAs into the weights of the pipeline's text encoders.

        `exported` names the pipeline's components that come from this bundle, and so have those keys already.
        Raises TrtAttnError if the keys do not fit the encoders, or if the encoders have had keys merged already.
        """
        assert self._step.source is not None
        bundle = self._step.source.bundle
        with bundle.unchanged():
            records = [record for record in bundle.manifest.source.loras if record.text_encoder_keys]
            loras = [(LoraFile.open(merged.file_of(bundle, record)), record.scale) for record in records]
            text_encoder.merge(pipe, loras, exported)
        self._has_unapplied_keys = False

    def ignore_text_encoder_keys(self) -> None:
        """Run without `merge_into_text_encoders`: the encoders have those keys already, or they are not wanted."""
        self._has_unapplied_keys = False

    @property
    def lora_inputs(self) -> LoraInputs | None:
        return self._step.lora_inputs

    def set_loras(self, selection: Selection) -> bool:
        """For a server, which keeps its own adapters: as `Step.set_loras`."""
        return self._step.set_loras(selection)

    def _copy_with_own_adapters(self, memo: dict[int, Any]) -> Self:
        """A deep copy shares the step. So both models set their own LoRAs before each call, under one lock."""
        if self._step.lora_inputs:
            self._adapters("deepcopy")
        memo[id(self._lora_lock)] = self._lora_lock
        memo[id(self)] = duplicate = object.__new__(type(self))
        duplicate.__setstate__(copy.deepcopy(vars(self), memo))  # type: ignore[attr-defined]
        return duplicate

    @property
    def _loaded(self) -> Mapping[str, Factors]:
        return self._modules["adapters"].loaded if "adapters" in self._modules else {}

    @cached_property
    def _lora_target(self) -> TransformerTarget:
        return TransformerTarget(self._family)

    def _read_factors(self, lora: LoraFile) -> Factors | None:
        """The transformer's share, or None if `lora` has keys only for text encoders."""
        if lora.tensors and len(lora.text_encoder_keys) == len(lora.tensors):
            return None
        layers = self._adapters("load_lora_weights").inputs.layers
        return Factors.of(Adapter.of_transformer(lora, self._lora_target), layers)

    def _load_factors(self, name: str, factors: Factors | None, hotswap: bool) -> None:
        self._adapters("load_lora_weights").load(name, factors or Factors({}, {}), hotswap)

    def _adapter_name(self, given: str | None, taken: Collection[str] = ()) -> str:
        """diffusers numbers an adapter that has no name by how many there are."""
        used = {*self._loaded, *taken}
        numbered = (f"default_{number}" for number in itertools.count(len(used)))
        return next(name for name in numbered if name not in used) if given is None else given

    @contextmanager
    def _beside_models_with(self, adapter_names: Collection[str]) -> Iterator[None]:
        self._pipelines_adapters = adapter_names
        try:
            yield
        finally:
            self._pipelines_adapters = ()

    def _is_anothers(self, name: str) -> bool:
        return name in self._pipelines_adapters and name not in self._loaded

    @property
    def _only_others_have_adapters(self) -> bool:
        return bool(self._pipelines_adapters) and not self._loaded

    def _adapters(self, method: str) -> "Adapters":
        if self._step.lora_inputs is None:
            raise InputError(
                f"This bundle has no LoRA inputs, so it cannot honour {method}. Export it with --max-lora-rank 32 to "
                f"swap LoRAs, or merge them: {MERGE}"
            )
        if "adapters" not in self._modules:
            from trt_attn.runtime.adapters import Adapters  # PEFT is slow to import.

            self._modules["adapters"] = Adapters(self._step.lora_inputs)
        return self._modules["adapters"]

    @contextmanager
    def _with_loras(self, arguments: dict[str, Any]) -> Iterator[None]:
        """Set the LoRAs for a call, taking `scale` out of its `arguments`.

        Threads may give different scales, so they take turns.
        """
        if self._has_unapplied_keys:
            raise InputError(
                "A LoRA that was merged into this bundle also changes a text encoder, which is not part of the graph. "
                "Call pipe.transformer.merge_into_text_encoders(pipe) once, before any prompt is encoded, or "
                "pipe.transformer.ignore_text_encoder_keys() to go without."
            )
        scale = 1.0
        for name, value in arguments.items():
            if self._step.lora_inputs and name.endswith("attention_kwargs") and isinstance(value, Mapping):
                scale = value.get("scale", 1.0)
                arguments[name] = {**value, "scale": 1}
        if (adapters := self._modules.get("adapters")) is None:  # A server sets the step's LoRAs itself.
            yield
            return
        with self._lora_lock:
            if self._step.set_loras(adapters.selection(scale)) and self.step_cache:
                self.step_cache.reset_all_threads()
            yield


def _as_list(names: Sequence[str] | str) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
