"""A LoRA to merge, as `--lora` names it."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trt_attn.errors import InputError
from trt_attn.exporter.families.base import FamilyExporter
from trt_attn.formats.bundle import AnyPath
from trt_attn.lora.adapter import Adapter
from trt_attn.lora.file import LoraFile
from trt_attn.lora.locate import locate
from trt_attn.lora.targets import TransformerTarget

log = logging.getLogger(__name__)

LoraSpec = AnyPath | tuple[AnyPath, float]


class Lora(NamedTuple):
    path: Path
    scale: float

    @classmethod
    def parse(cls, spec: LoraSpec) -> "Lora":
        """`FILE`, `FILE:SCALE` or a pair of the two. In place of a file, a folder or a Hub id will do."""
        name, scale = spec if isinstance(spec, tuple) else (spec, "1")
        if not isinstance(spec, tuple) and not Path(spec).expanduser().exists() and ":" in str(spec):
            name, _, scale = str(spec).rpartition(":")
        path = locate(name)
        try:
            number = float(scale)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"Cannot read the scale {scale!r} of {path}; use a number, like {path.name}:0.8.")
        return cls(path, number)

    def read(self, family: FamilyExporter, shapes: Mapping[str, tuple[int, ...]]) -> Adapter:
        """What it does to a model whose tensors have those shapes. Its factors stay in the file until they are used."""
        adapter = Adapter.of_transformer(LoraFile.open(self.path), TransformerTarget(family, shapes), self.scale)
        name, stated = self.path.name, adapter.settings.alpha
        alpha = "its own alphas" if "alpha" in adapter.roles else "no alpha" if stated is None else f"alpha {stated}"
        log.info("%s changes %d tensors, at scale %g, with %s.", name, len(adapter.updates), self.scale, alpha)
        return adapter
