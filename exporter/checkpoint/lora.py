"""A LoRA's file, and its settings from the header or from beside it."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint.tensor_files import parse_json, read_header, read_json
from trt_attn.exporter.families.base import FamilyExporter
from trt_attn.formats.bundle import AnyPath
from trt_attn.lora.adapter import Adapter
from trt_attn.lora.settings import Settings, header_entries, transformers_share

log = logging.getLogger(__name__)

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

    def read(self, family: FamilyExporter, shapes: Mapping[str, tuple[int, ...]]) -> Adapter:
        """What it does to a model whose tensors have those shapes. Its factors stay in the file until they are used."""
        tensors, metadata = read_header(self.path)
        adapter = Adapter(tensors, _settings(self.path, metadata), family, shapes, self.scale)
        name, stated = self.path.name, adapter.settings.alpha
        alpha = "its own alphas" if "alpha" in adapter.roles else "no alpha" if stated is None else f"alpha {stated}"
        log.info("%s changes %d tensors, at scale %g, with %s.", name, len(adapter.updates), self.scale, alpha)
        if alpha == "no alpha" and any(key.startswith("base_model.model.") for key in tensors):
            log.warning(
                "%s has PEFT's names but no alpha, so alpha is taken to equal the rank. An adapter_config.json applies "
                "only to the adapter_model.safetensors beside it.",
                name,
            )
        if left_out := adapter.left_out:
            log.warning("This model has no place for %d changes in %s, such as %s.", len(left_out), name, left_out[0])
        return adapter


def _settings(path: Path, metadata: Mapping[str, str]) -> Settings:
    beside = path.with_name("adapter_config.json")
    if text := metadata.get("lora_adapter_metadata"):
        return Settings(str(path), transformers_share(parse_json(text, path)), "diffusers")
    if path.stem == "adapter_model" and beside.is_file():
        return Settings(str(path), read_json(beside), "peft")
    return Settings(str(path), entries := header_entries(path, metadata), "header" if entries else "")
