"""PEFT's settings for an adapter. Each setting that changes the arithmetic is honoured or refused."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trt_attn.errors import InputError
from trt_attn.lora.source import Source

FOR_STRENGTH = ("peft_type", "r", "rank_pattern", "lora_alpha", "alpha", "alpha_pattern", "use_rslora")

_KINDS = ("LORA", "LOKR", "LOHA")
_SAME_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # values of init_lora_weights
# PEFT's variants are all switched on by a `use_*` or a `*_config`, except for these.
_OTHER_VARIANTS = ("alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices")
_ACCEPTED = ("use_rslora", "use_dora", "use_effective_conv2d", "runtime_config", "megatron_config")
# These only tune init_lora_weights, and stay in an adapter that PEFT has converted to a plain one.
_FOR_THE_START = ("eva_config", "corda_config", "loftq_config", "lora_ga_config")
IN_HEADER = {"alpha": "lora_alpha", "network_alpha": "lora_alpha"}
IN_HEADER |= {name: name for name in ("lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights")}


@dataclass(frozen=True)
class Settings:
    label: str  # of the adapter, for messages
    values: Mapping[str, Any]
    origin: str  # "diffusers" for its metadata, "peft" for adapter_config.json, "header" for plain entries, or ""

    @property
    def alpha(self) -> Any:
        return self.values.get("lora_alpha", self.values.get("alpha"))

    def strength(self, layer: str, rank: int | None, stored: Source | None) -> float:
        """Alpha over the rank, or 1 with no alpha. A LoKr of two whole factors has a rank only in PEFT."""
        if self.values.get("peft_type") == "LOKR":
            rank = self._number("rank", layer, self._for_layer("rank_pattern", layer, self.values.get("r", rank)))
        if not rank:
            return 1.0
        if stored is not None:
            alpha = stored.read().item() if math.prod(stored.shape) == 1 else f"of shape {list(stored.shape)}"
        else:
            alpha = self._for_layer("alpha_pattern", layer, rank if self.alpha is None else self.alpha)
        return float(self._number("alpha", layer, alpha) / (math.sqrt(rank) if self.values.get("use_rslora") else rank))

    def _for_layer(self, setting: str, layer: str, default: Any) -> Any:
        try:
            patterns = (self.values.get(setting) or {}).items()
            return next((value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer)), default)
        except (AttributeError, re.error) as error:
            raise InputError(
                f"The {setting} of {self.label} must map regular expressions to numbers. Correct it."
            ) from error

    def _number(self, name: str, layer: str, value: Any) -> Any:
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise InputError(
                f"The {name} of {layer} in {self.label} is {value}, expected a number. Download the LoRA again."
            )
        return value

    def __post_init__(self) -> None:
        # The text "false" would count as true.
        if (rslora := self.values.get("use_rslora")) not in (None, False, True):
            raise InputError(f"The use_rslora of {self.label} is {rslora!r}; write true or false, without quotes.")
        if (start := self.values.get("init_lora_weights")) not in _SAME_BASE:
            raise InputError(
                f"The init_lora_weights of {self.label} is {start!r}, so it was trained against changed base weights. "
                "Make it a plain LoRA with PEFT's save_pretrained(..., path_initial_model_for_weight_conversion=...)."
            )
        for name, value in self.values.items():
            is_variant = name.startswith("use_") or name.endswith("_config") or name in _OTHER_VARIANTS
            is_unknown = is_variant and name not in (*_ACCEPTED, *_FOR_THE_START)
            if value and (is_unknown or (name == "peft_type" and value not in _KINDS)):
                raise InputError(
                    f"The {name} of {self.label} is {value!r}, which cannot be merged here. "
                    "Merge it with PEFT, and export the result."
                )


def header_entries(place: object, metadata: Mapping[str, str]) -> dict[str, Any]:
    """The settings in a file's header.

    kohya's `ss_network_alpha` is ignored, since converters fold it into the weights but leave the entry.
    """
    entries: dict[str, Any] = {}
    for key in sorted(IN_HEADER.keys() & metadata.keys()):
        if (value := metadata[key]) in ("None", "null", ""):  # Trainers write every argument, set or not.
            continue
        with suppress(ValueError):  # A word such as pissa stays text.
            value = json.loads(value.lower() if value in ("True", "False") else value)
        if entries.setdefault(IN_HEADER[key], value) != value:
            raise InputError(f"The header of {place} has two alphas, {entries['lora_alpha']} and {value}. Keep one.")
    return entries
