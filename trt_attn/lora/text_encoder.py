"""An adapter's keys for a text encoder. diffusers applies them, and has a loader only for FLUX.1's CLIP."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.lora import keys

_PIPELINES, _ENCODER = ("FluxPipeline", "FluxKontextPipeline", "FluxFillPipeline"), "text_encoder"
_FOR_CLIP = ("text_encoder.", "lora_te1_", "lora_te_")


@dataclass(frozen=True)
class TextEncoderLora:
    path: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str] | None
    others: list[str]  # keys for a text encoder that diffusers cannot apply

    @classmethod
    def read(cls, path: Path, pipeline: str | None) -> Self:
        """For the pipeline class of that name."""
        with safetensors.safe_open(path, "pt") as file:
            own = list(filter(keys.is_for_text_encoder, file.keys()))
            taken = [key for key in own if pipeline in _PIPELINES and key.startswith(_FOR_CLIP) and _is_plain(key)]
            return cls(path, {key: file.get_tensor(key) for key in taken}, file.metadata(), sorted({*own} - {*taken}))

    def save(self, path: Path) -> None:
        safetensors.torch.save_file(self.tensors, path, self.metadata)

    def load_into(self, pipe: Any, name: str) -> None:
        """As the adapter `name`. Raises InputError if it does not fit that text encoder."""
        try:
            settings = json.loads((self.metadata or {}).get("lora_adapter_metadata", "null"))
            tensors, alphas = pipe.lora_state_dict(dict(self.tensors), return_alphas=True)
            with warnings.catch_warnings(action="ignore"):  # PEFT remarks on every adapter after the first.
                pipe.load_lora_into_text_encoder(
                    tensors, alphas, pipe.text_encoder, adapter_name=name, metadata=settings
                )
            pipe.text_encoder.peft_config[name]
        except Exception as error:  # Those of diffusers and PEFT share no base class.
            cause = " ".join(str(error).split())[:200]
            raise InputError(
                f"diffusers cannot load {self.path} into the text encoder ({cause}). Remove those keys."
            ) from error


def _is_plain(key: str) -> bool:
    return key.endswith(".alpha") or (key.endswith(".weight") and ".lora" in key)


def activate(pipe: Any, scales: Mapping[str, float]) -> None:
    """Switch on those adapters that the text encoder has, and the others off."""
    from diffusers.utils.peft_utils import set_weights_and_activate_adapters

    if loaded := getattr(getattr(pipe, _ENCODER, None), "peft_config", None):
        names = [name for name in scales if name in loaded]
        set_weights_and_activate_adapters(pipe.text_encoder, names, [scales[name] for name in names])
