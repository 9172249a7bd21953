"""A checkpoint in one file, as Black Forest Labs, Wan and ComfyUI store them: other names, and no configuration."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint.quantized import refuse_other_layouts
from trt_attn.families import FAMILIES, naming
from trt_attn.families.base import Family
from trt_attn.formats.tensor_files import Stored, Weight

log = logging.getLogger(__name__)

_BUNDLED = ("text_encoder", "vae.", "first_stage_model.", "cond_stage_model.", "conditioner.")
_PARAMETERS = {"weight": ".weight", "scale": ".weight", "bias": ".bias"}


def transformer_in(path: Path, tensors: Mapping[str, Stored]) -> tuple[type[Family], dict[str, Stored]]:
    """The file's family, and the transformer's tensors without their prefix."""
    refuse_other_layouts({name: tensor for name, tensor in tensors.items() if not name.startswith(_BUNDLED)})
    for family in FAMILIES.values():
        for signature in family.signatures:
            prefixes = [key.removesuffix(signature) for key in tensors if f".{key}".endswith(f".{signature}")]
            if len(prefixes) > 1:
                raise InputError(f"{path} holds the model twice, under {prefixes[0]!r} and {prefixes[1]!r}. Keep one.")
            for prefix in prefixes:
                names = [name for name in tensors if name.startswith(prefix) and not name.startswith(_BUNDLED)]
                names = [name for name in names if not name.removeprefix(prefix).startswith(family.unused_tensors)]
                if others := len(tensors) - len(names):
                    log.info("Leaving out %d tensors that are not the transformer's.", others)
                return family, {name.removeprefix(prefix): tensors[name] for name in names}
    if any("lora" in key for key in tensors):
        raise InputError(f"{path} is a LoRA. Pass the base model as the source, and this file with --lora.")
    raise InputError(
        f"{path} holds none of {', '.join(FAMILIES)}; its first tensor is {min(tensors, default='missing')}. "
        "Pass the diffusion model's file."
    )


def take_markers(family: type[Family], tensors: dict[str, Stored]) -> dict[str, Any]:
    """Remove the tensors that only mark a setting, and return those settings."""
    return {
        model_variant.key: True for model_variant in family.model_variants if tensors.pop(model_variant.marker, None)
    }


def renamed(family: type[Family], tensors: Mapping[str, Stored]) -> dict[str, Weight]:
    """The tensors under diffusers' names, with packed layers split. Raises InputError if two map to one layer."""
    weights: dict[str, Weight] = {}
    for key, stored in tensors.items():
        layer, _, last = key.rpartition(".")
        layer, suffix = (layer, _PARAMETERS[last]) if last in _PARAMETERS else (key, "")
        for target, rows in (naming.diffusers_layers(family.original_names, layer) or naming.split({layer: 1})).items():
            if earlier := weights.get(target + suffix):
                raise InputError(f"{stored} and {earlier.parts[0].name} are the same layer. Download the file again.")
            weights[target + suffix] = stored.select(rows)
    return weights
