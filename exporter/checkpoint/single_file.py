"""A checkpoint in one file, as a model's makers and ComfyUI store them: other names, and no configuration."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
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
    found = {family: prefixes for family in FAMILIES.values() if (prefixes := _prefixes(family, tensors))}
    resembled = {name for family in found for name in family.resembles}
    if family := next((family for family in found if family.class_name not in resembled), None):
        prefix, *more = found[family]
        if more:
            raise InputError(f"{path} holds the model twice, under {prefix!r} and {more[0]!r}. Keep one.")
        names = [name for name in tensors if name.startswith(prefix) and not name.startswith(_BUNDLED)]
        own = {name.removeprefix(prefix): tensors[name] for name in names}
        own = {
            name: _as_table(family, name, x) for name, x in own.items() if not name.startswith(family.unused_tensors)
        }
        if others := len(tensors) - len(own):
            log.info("Leaving out %d tensors that are not the transformer's.", others)
        return family, own
    if any("lora" in key for key in tensors):
        raise InputError(f"{path} is a LoRA. Pass the base model as the source, and this file with --lora.")
    raise InputError(
        f"{path} holds none of {', '.join(FAMILIES)}; its first tensor is {min(tensors, default='missing')}. "
        "Pass the diffusion model's file."
    )


def _prefixes(family: type[Family], keys: Collection[str]) -> list[str]:
    """What comes before the first of the family's signatures that the keys have, each time that they have it."""
    for signature in family.signatures:
        if prefixes := [key.removesuffix(signature) for key in keys if f".{key}".endswith(f".{signature}")]:
            return prefixes
    return []


def _as_table(family: type[Family], name: str, stored: Stored) -> Stored:
    for pattern, rows in family.flat_tables.items():
        if fnmatchcase(name, pattern) and len(stored.shape) == 1 and stored.shape[0] % rows == 0:
            return replace(stored, shape=(rows, stored.shape[0] // rows))
    return stored


def take_markers(family: type[Family], tensors: dict[str, Stored]) -> dict[str, Any]:
    """Remove the tensors that only mark a setting, and return those settings."""
    return {
        model_variant.key: True for model_variant in family.model_variants if tensors.pop(model_variant.marker, None)
    }


def renamed(family: type[Family], tensors: Mapping[str, Stored]) -> dict[str, Weight]:
    """The tensors under diffusers' names, with packed layers split. Raises InputError if two map to one layer."""
    table = family.names_for({key: stored.shape for key, stored in tensors.items()})
    weights: dict[str, Weight] = {}
    for key, stored in tensors.items():
        layer, _, last = key.rpartition(".")
        layer, suffix = (layer, _PARAMETERS[last]) if last in _PARAMETERS else (key, "")
        for target, rows in (naming.diffusers_layers(table, layer) or naming.split({layer: 1})).items():
            if earlier := weights.get(target + suffix):
                raise InputError(f"{stored} and {earlier.parts[0].name} are the same layer. Download the file again.")
            weights[target + suffix] = stored.select(rows)
    return weights
