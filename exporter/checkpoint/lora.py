"""LoRA files, as updates to a model's weights. Only their headers and alphas are read before those weights are."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.exporter import naming
from trt_attn.exporter.checkpoint.tensor_files import Stored, Weight, parse_json, read_header, read_json
from trt_attn.formats.bundle import AnyPath

log = logging.getLogger(__name__)

_TEXT_ENCODER = re.compile(r"(base_model\.model\.)?(lora_te\d*_|text_encoder|te\d*\.)")
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?:(?:model\.)?diffusion_model\.|transformer\.|unet\.|lora_unet_|lora_transformer_)?"
    r"(?P<layer>.+?)\.(?:lora[._](?P<part>A|B|down|up)(?:\.\w+)?\.weight|alpha)"
)
_PARTS = {"A": "down", "B": "up", "down": "down", "up": "up", None: "alpha"}

LoraSpec = AnyPath | tuple[AnyPath, float]


class Lora(NamedTuple):
    path: Path
    scale: float

    @classmethod
    def parse(cls, spec: LoraSpec) -> "Lora":
        """`FILE`, `FILE:SCALE` or a pair of the two."""
        name, scale = spec if isinstance(spec, tuple) else (spec, "1")
        if not isinstance(spec, tuple) and not Path(spec).expanduser().exists() and ":" in str(spec):
            name, _, scale = str(spec).rpartition(":")
        if not (path := Path(name).expanduser()).is_file():
            raise InputError(f"The LoRA {path} is not a file. Pass a .safetensors file, as FILE or FILE:SCALE.")
        try:
            number = float(scale)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"Cannot read the scale {scale!r} of {path}; use a number, like {path.name}:0.8.")
        return cls(path, number)


@dataclass(frozen=True)
class Update:
    """Adds `scale * up @ down` to a weight."""

    up: Weight
    down: Weight
    scale: float

    def factors(self) -> tuple[Tensor, Tensor]:
        up, down = (weight.read().float() for weight in (self.up, self.down))
        for weight, values in ((self.up, up), (self.down, down)):
            if not values.isfinite().all():
                raise InputError(f"{weight.parts[0]} holds NaN or Inf. Download the LoRA again.")
        return up * self.scale, down


def read_updates(lora: Lora, table: naming.Names, weights: Mapping[str, Weight]) -> list[tuple[str, Update]]:
    """What `lora` adds to each of `weights`. `table` has the original names of the model's layers."""
    tensors, metadata = read_header(lora.path)
    if skipped := [key for key in tensors if _TEXT_ENCODER.match(key)]:
        log.warning(
            "%d tensors of %s are for a text encoder, such as %s, and were not applied.",
            *(len(skipped), lora.path.name, skipped[0]),
        )
    layers: dict[str, dict[str, Stored]] = defaultdict(dict)
    for key in sorted(tensors.keys() - set(skipped)):
        if not (match := _KEY.fullmatch(key)) or _PARTS[match["part"]] in layers[match["layer"]]:
            raise InputError(
                f"{tensors[key]} is not a layer's one down, up or alpha tensor. "
                "Use a plain LoRA in PEFT's or kohya's naming; XLabs' naming, DoRA, LoKr, LoHa, biases and "
                "full-weight differences are not merged."
            )
        layers[match["layer"]][_PARTS[match["part"]]] = tensors[key]
    if not layers:
        raise InputError(f"{lora.path} has nothing for the transformer. Leave it out, or pass another LoRA.")

    linear = [name.removesuffix(".weight") for name, weight in weights.items() if len(weight.shape) == 2]
    own, config, updates = {naming.flat(name): name for name in linear}, _peft_config(lora.path, metadata), []
    for layer, parts in layers.items():
        example, name = next(iter(parts.values())), own.get(naming.flat(layer))
        targets = naming.split({name: 1}) if name else naming.diffusers_layers(table, layer)
        if not targets or any(naming.flat(target) not in own for target in targets):
            raise InputError(f"{example} matches no linear layer of this model. Use a LoRA that was trained for it.")
        if missing := {"down", "up"} - parts.keys():
            raise InputError(f"{example} has no {min(missing)} tensor beside it. Download the LoRA again.")
        down = parts["down"].select(naming.ALL_ROWS)
        for target, rows in targets.items():
            up, shape = parts["up"].select(rows), weights[f"{target}.weight"].shape
            if (up.shape, down.shape) != ((shape[0], down.shape[0]), (down.shape[0], shape[1])):
                raise InputError(
                    f"{parts['up']} gives {list(up.shape)} by {list(down.shape)} for {target}, which is {list(shape)}. "
                    "Use a LoRA that was trained for this model."
                )
            strength = _strength(target, down.shape[0], parts.get("alpha"), config, lora.path)
            updates.append((f"{target}.weight", Update(up, down, lora.scale * strength)))
    stored = any("alpha" in parts for parts in layers.values())
    alpha = "its own alphas" if stored else f"alpha {config['lora_alpha']}" if "lora_alpha" in config else "no alpha"
    log.info("Merging %s into %d layers, at scale %g, with %s.", lora.path.name, len(updates), lora.scale, alpha)
    if alpha == "no alpha" and any(key.startswith("base_model.model.") for key in tensors):
        log.warning(
            "%s has PEFT's names but no alpha, so alpha is taken to equal the rank. An adapter_config.json applies "
            "only to the adapter_model.safetensors beside it.",
            lora.path.name,
        )
    return updates


def _peft_config(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    """diffusers keeps PEFT's settings in the file's metadata, and PEFT itself in a file beside it."""
    if text := metadata.get("lora_adapter_metadata"):
        return {key.removeprefix("transformer."): value for key, value in parse_json(text, path).items()}
    beside = path.with_name("adapter_config.json")
    return read_json(beside) if path.stem == "adapter_model" and beside.is_file() else {}


def _strength(layer: str, rank: int, stored: Stored | None, config: Mapping[str, Any], path: Path) -> float:
    """alpha over the rank, or 1 with no alpha."""
    if stored is not None:
        alpha = stored.read().item() if math.prod(stored.shape) == 1 else f"of shape {list(stored.shape)}"
    else:
        try:
            patterns = (config.get("alpha_pattern") or {}).items()
            special = [value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer)]
        except (AttributeError, re.error) as error:
            raise InputError(
                f"The alpha_pattern of {path} must map regular expressions to numbers. Correct it."
            ) from error
        alpha = special[0] if special else config.get("lora_alpha", rank)
    if not isinstance(alpha, int | float) or not math.isfinite(alpha):
        raise InputError(f"The alpha of {layer} in {path} is {alpha}, expected a number. Download the LoRA again.")
    if (rslora := config.get("use_rslora")) not in (None, False, True):  # The text "false" would count as true.
        raise InputError(f"The use_rslora of {path} is {rslora!r}; write true or false, without quotes.")
    return alpha / (math.sqrt(rank) if rslora else rank)
