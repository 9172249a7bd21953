"""Applies a LoRA's keys for a pipeline's text encoders: swapped as PEFT's adapters, or merged into the weights."""

import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import nn

from trt_attn.errors import InputError, first_line
from trt_attn.families import naming
from trt_attn.families.weightless import weightless_model
from trt_attn.formats.tensor_files import read_json
from trt_attn.lora import keys
from trt_attn.lora.adapter import Adapter
from trt_attn.lora.factors import Factors
from trt_attn.lora.file import LoraFile
from trt_attn.lora.targets import EncoderTarget
from trt_attn.lora.updates import Update

log = logging.getLogger(__name__)

NAMES = ("text_encoder", "text_encoder_2", "text_encoder_3", "connectors")  # of a pipeline's components

_UNUSED = re.compile(r"(^|_)(text_projection|lm_head|logit_scale)$")  # No pipeline reads these layers' results.
_SECOND = re.compile(r"(te2|text_encoder_2|clip_g)[_.]$")  # in a key's prefix
_OF_CLIP = re.compile(r"(^|_)text_model_|^(encoder_layers_|embeddings_|final_layer_norm$)")

_merged_into: WeakSet[nn.Module] = WeakSet()  # A second merge would double the change.


class TextEncoders:
    """A pipeline's text encoders. A key goes to the encoder with its layer, since trainers number them differently."""

    def __init__(self, pipeline_name: str, models: Mapping[str, Any]) -> None:
        """`models` has each of the pipeline's encoders by its name, or None for one that is not loaded."""
        self.models = {name: model for name, model in models.items() if _is_pytorch(model)}
        self._not_pytorch = [name for name in models if name not in self.models]
        self._lacks_clip = pipeline_name.startswith("Chroma")  # Chroma takes FLUX.1's LoRAs, and keeps only its T5.
        self._has_two_clips = pipeline_name.startswith("StableDiffusion3")  # Their layers have the same names.

    @classmethod
    def of(cls, pipe: Any) -> Self:
        return cls(type(pipe).__name__, {name: getattr(pipe, name) for name in NAMES if hasattr(pipe, name)})

    @classmethod
    def without_weights(cls, pipeline_name: str, folder: Path) -> Self:
        """The encoders in a pipeline's folder, on the meta device, to check that a LoRA fits them."""
        return cls(pipeline_name, {name: _on_meta(folder / name) for name in NAMES if (folder / name).is_dir()})

    def adapters(self, lora: LoraFile, scale: float = 1.0) -> dict[str, Adapter]:
        """What `lora` does to each encoder that it changes. Raises InputError for a key that fits none."""
        if not lora.text_encoder_keys:
            return {}
        targets = {name: EncoderTarget(model) for name, model in self.models.items()}
        shares: dict[str, keys.Layers] = defaultdict(dict)
        left_out = []
        for (prefix, layer), parts in keys.text_encoder_layers(lora.tensors).items():
            if owner := self._owner(prefix, [name for name, target in targets.items() if target.layers(layer)]):
                shares[owner][prefix, layer] = parts
            elif self._lacks_clip and _OF_CLIP.search(naming.flat(layer)):
                left_out.append(layer)
            elif not _UNUSED.search(naming.flat(layer)):
                raise InputError(f"{next(iter(parts.values()))} {self._why_no_place()}")
        if left_out:
            log.warning("%s changes %d layers of CLIP, which this model does not use.", lora.label, len(left_out))
        adapters = {}
        for name, layers in shares.items():
            saved_as = next((prefix[:-1] for prefix, _ in layers if prefix[:-1] in NAMES), name)
            adapters[name] = Adapter(lora, layers, lora.settings(saved_as), targets[name], scale)
        return adapters

    def _owner(self, prefix: str, candidates: Sequence[str]) -> str | None:
        """Of the encoders that have a key's layer, the one that its prefix means, or None if that one is absent."""
        if self._has_two_clips and not {*candidates} & {*NAMES[2:]}:
            meant = NAMES[1] if _SECOND.search(prefix) else NAMES[0]
            return meant if meant in candidates else None
        return next(iter(candidates), None)

    def _why_no_place(self) -> str:
        if not self._not_pytorch:
            return "matches no layer of this model's text encoders. Use a LoRA that was trained for it."
        return (
            f"is for a text encoder, but this pipeline's {' and '.join(self._not_pytorch)} is a bundle or is not "
            "loaded. Keep the PyTorch text encoder, or apply those keys to it yourself and pass only the others."
        )

    def factors(self, lora: LoraFile) -> dict[str, Factors]:
        """Each encoder's factors, for `add`. Raises InputError unless all are low-rank changes of linear layers."""
        by_encoder = {
            name: Factors.of(adapter, EncoderTarget(self.models[name]).linear_layers)
            for name, adapter in self.adapters(lora).items()
        }
        return {name: factors for name, factors in by_encoder.items() if factors.weights or factors.biases}

    @property
    def adapter_names(self) -> set[str]:
        return {name for model in self.models.values() for name in getattr(model, "peft_config", ())}

    def add(self, adapter_name: str, factors: Mapping[str, Factors]) -> None:
        """Add an adapter. As in diffusers, it becomes the only active one in each encoder that it changes."""
        for name, encoder_factors in factors.items():
            _add_adapter(self.models[name], adapter_name, encoder_factors)

    def activate(self, scales: Mapping[str, float]) -> None:
        """Switch on the adapters in `scales`, in the encoders that have them, and switch the other adapters off."""
        from diffusers.utils.peft_utils import set_weights_and_activate_adapters

        for model in self.models.values():
            if loaded := getattr(model, "peft_config", None):
                names = [name for name in scales if name in loaded]
                set_weights_and_activate_adapters(model, names, [scales[name] for name in names])


def merge(pipe: Any, loras: Sequence[tuple[LoraFile, float]], exported: Collection[str] = ()) -> None:
    """Merge the LoRAs, each at its scale, into the pipeline's text encoders: in order, in fp32, and rounded once.

    `exported` names the components that were exported with these LoRAs, and so have their changes already.
    """
    if not loras:
        return
    models = {name: getattr(pipe, name) for name in NAMES if hasattr(pipe, name)}
    for name in models.keys() & exported:  # Their layers still tell which keys are theirs.
        config = models[name].config
        settings = config if isinstance(config, Mapping) else config.to_dict()
        models[name] = weightless_model(type(models[name]).__name__, settings)
    encoders = TextEncoders(type(pipe).__name__, models)
    updates: dict[str, dict[str, list[Update]]] = defaultdict(lambda: defaultdict(list))
    for lora, scale in loras:
        for encoder, adapter in encoders.adapters(lora, scale).items():
            for name, tensor_updates in adapter.updates.items() if encoder not in exported else ():
                updates[encoder][name] += [update for update in tensor_updates if not update.is_zero()]
    if repeated := [name for name in updates if encoders.models[name] in _merged_into]:
        raise InputError(f"This pipeline's {repeated[0]} has had LoRAs merged into it already. Load it again first.")
    for encoder, tensors in updates.items():
        weights = map(encoders.models[encoder].get_parameter, tensors)
        if any(weight.is_meta or weight.itemsize == 1 for weight in weights):
            raise InputError(
                f"This pipeline's {encoder} is quantised or offloaded, so a LoRA cannot be merged into it. "
                "Load it in 16 or 32 bits, and merge before you offload it."
            )
    for encoder, tensors in updates.items():
        _merged_into.add(encoders.models[encoder])
        for name, tensor_updates in tensors.items():
            if tensor_updates:
                _merge_into(encoders.models[encoder].get_parameter(name), tensor_updates)


@torch.no_grad()
def _merge_into(weight: nn.Parameter, updates: Sequence[Update]) -> None:
    merged = base = weight.float().cpu().view(len(weight), -1)
    for update in updates:
        merged = update.start(lambda _: iter([base]))(merged, base, slice(None))
    if not (rounded := merged.to(weight.dtype)).isfinite().all():
        raise InputError(f"{updates[-1].origin} overflows the text encoder's {weight.dtype}. Lower its scale.")
    weight.copy_(rounded.view_as(weight))


@torch.no_grad()
def _add_adapter(model: Any, name: str, factors: Factors) -> None:
    """Every layer gets the largest rank, padded with zeros, and has its strength folded into `up`."""
    from peft import LoraConfig

    rank = max((len(weight.down) for weight in factors.weights.values()), default=1)
    layers = sorted(factors.weights.keys() | factors.biases.keys())
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules=layers, lora_bias=bool(factors.biases))
    # PEFT draws first values from the global generator, and remarks on every adapter after the first.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        model.add_adapter(config, name)
    for path in layers:
        layer = model.get_submodule(path)
        down, up = layer.lora_A[name], layer.lora_B[name]  # `up` starts as zeros.
        down.weight.zero_()
        if weight := factors.weights.get(path):
            down.weight[: len(weight.down)].copy_(weight.down)
            up.weight[:, : len(weight.down)].copy_(weight.up.float() * weight.strength)
        if path in factors.biases:
            up.bias.copy_(factors.biases[path])


def _is_pytorch(model: Any) -> bool:
    """A loaded bundle has its class's methods, and also a `backend`."""
    return hasattr(model, "add_adapter") and not hasattr(model, "backend")


def _on_meta(folder: Path) -> nn.Module:
    import transformers

    file = folder / "config.json"
    if file.is_file() and "_class_name" in (stated := read_json(file)):  # one of diffusers' own models
        return weightless_model(stated["_class_name"], stated)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            if config.architectures:
                return getattr(transformers, config.architectures[0])(config)
            return transformers.AutoModel.from_config(config)
    except (OSError, ValueError, AttributeError) as error:
        cause = first_line(error)
        raise InputError(f"transformers cannot read {folder} ({cause}). Download it again.") from error
