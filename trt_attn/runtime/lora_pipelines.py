"""Takes over the LoRA methods of diffusers' pipelines, for a pipeline whose transformer is a bundle.

diffusers converts a file, drops parts of it or raises, all before it calls the transformer. So `load_lora_weights` is
replaced, and reads the file as `export` and `deploy` do. Any other pipeline still runs diffusers' own code.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any

from torch import nn

from trt_attn.errors import InputError
from trt_attn.formats.components import TRANSFORMERS
from trt_attn.lora import text_encoder
from trt_attn.lora.text_encoder import TextEncoders
from trt_attn.runtime.lora_methods import LoraMethods, read_lora


@cache
def take_over() -> None:
    """Wrap the pipelines' LoRA methods, once for the process."""
    from diffusers.loaders.lora_pipeline import LoraBaseMixin

    for loader in LoraBaseMixin.__subclasses__():
        if "transformer" in loader._lora_loadable_modules:
            loader.load_lora_weights = _loading_ourselves(loader.load_lora_weights)
            loader._lora_loadable_modules = _WithTextEncoders(loader._lora_loadable_modules)
    LoraBaseMixin.fuse_lora = _refusing_first(LoraBaseMixin.fuse_lora)
    for name in ("set_adapters", "delete_adapters", "enable_lora", "disable_lora"):
        setattr(LoraBaseMixin, name, _for_all_models(getattr(LoraBaseMixin, name)))


def _bundles(pipe: Any) -> dict[str, LoraMethods]:
    """The pipeline's transformers that are bundles, also inside `torch.compile`'s wrapper."""
    models = {name: getattr(pipe, name, None) for name in TRANSFORMERS}
    models = {name: getattr(model, "_orig_mod", model) for name, model in models.items()}
    return {name: model for name, model in models.items() if isinstance(model, LoraMethods)}


class _WithTextEncoders:
    """The components whose LoRAs a pipeline scales, lists and unloads. diffusers' list has no text encoder but CLIP."""

    def __init__(self, usual: list[str]) -> None:
        self._usual = usual

    def __get__(self, pipe: Any, _: type) -> list[str]:
        if not _bundles(pipe):
            return self._usual
        encoders = [name for name in text_encoder.NAMES if hasattr(getattr(pipe, name, None), "peft_config")]
        return list(dict.fromkeys([*self._usual, *encoders]))


def _loading_ourselves(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def load_lora_weights(pipe: Any, *args: Any, **kwargs: Any) -> None:
        target = "transformer_2" if kwargs.get("load_into_transformer_2") else "transformer"
        if (transformer := _bundles(pipe).get(target)) is None:
            return original(pipe, *args, **kwargs)
        return _load(pipe, transformer, *args, **kwargs)

    return load_lora_weights


def _load(
    pipe: Any,
    transformer: LoraMethods,
    pretrained_model_name_or_path_or_dict: Any,
    adapter_name: str | None = None,
    hotswap: bool = False,
    **options: Any,
) -> None:
    """`load_lora_weights` for a bundle. Everything is checked before anything changes."""
    lora = read_lora(pretrained_model_name_or_path_or_dict, options)
    encoders = TextEncoders.of(pipe)
    for_transformer = transformer._read_factors(lora)
    for_encoders = encoders.factors(lora)
    lora.check_unchanged()
    name = transformer._adapter_name(adapter_name, encoders.adapter_names)
    if hotswap and (for_encoders or name in encoders.adapter_names):
        raise InputError("A LoRA with keys for a text encoder cannot be hotswapped. Call delete_adapters, and load it.")
    if not hotswap and name in {*encoders.adapter_names, *getattr(transformer, "peft_config", ())}:
        raise InputError(f"An adapter {name!r} is loaded already. Choose another name, or pass hotswap=True.")
    if for_encoders and (not name or "." in name or hasattr(nn.ModuleDict(), name)):
        raise InputError(f"PEFT cannot name a text encoder's adapter {name!r}. Choose another adapter_name.")
    if for_transformer or not for_encoders:
        transformer._load_factors(name, for_transformer, hotswap)
    if for_encoders:
        with _not_offloaded(pipe, encoders.models):
            encoders.add(name, for_encoders)


@contextmanager
def _not_offloaded(pipe: Any, changed: Mapping[str, nn.Module]) -> Iterator[None]:
    """Suspend offloading, since its hooks know only the layers that were there when they were installed."""
    from diffusers.hooks.group_offloading import _maybe_remove_and_reapply_group_offloading

    by_model, by_layer, _ = pipe._optionally_disable_offloading(pipe)
    try:
        yield
    finally:
        if by_model:
            pipe.enable_model_cpu_offload()
        elif by_layer:
            pipe.enable_sequential_cpu_offload()
        for model in changed.values():
            _maybe_remove_and_reapply_group_offloading(model)


def _refusing_first(original: Callable[..., None]) -> Callable[..., None]:
    """diffusers fuses one component after another, so a text encoder would be fused before the bundle refused."""

    @wraps(original)
    def fuse_lora(pipe: Any, components: list[str] | None = None, *args: Any, **kwargs: Any) -> None:
        for name, transformer in _bundles(pipe).items():
            if name in (components or ()):
                transformer.fuse_lora()
        original(pipe, components, *args, **kwargs)

    return fuse_lora


def _for_all_models(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap a method that gives each model every adapter's name, even of adapters that only other models have."""

    @wraps(original)
    def method(pipe: Any, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            for transformer in _bundles(pipe).values():
                names = {name for listed in pipe.get_list_adapters().values() for name in listed}
                stack.enter_context(transformer._beside_models_with(names))
            original(pipe, *args, **kwargs)

    return method
