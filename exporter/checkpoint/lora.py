"""A LoRA to merge, as `--lora` names it."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trt_attn.errors import InputError
from trt_attn.families.base import Family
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
        """Parse `FILE`, `FILE:SCALE` or a (file, scale) pair. A folder or a Hub id may replace the file."""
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

    def read(self, family: Family, shapes: Mapping[str, tuple[int, ...]]) -> Adapter:
        """Read the LoRA as updates to tensors of the given shapes. Its factors stay in the file until they are used."""
        adapter = Adapter.of_transformer(LoraFile.open(self.path), TransformerTarget(family, shapes), self.scale)
        name = self.path.name
        stated = adapter.settings.alpha
        alpha = "its own alphas" if "alpha" in adapter.roles else "no alpha" if stated is None else f"alpha {stated}"
        log.info("%s changes %d tensors, at scale %g, with %s.", name, len(adapter.updates), self.scale, alpha)
        return adapter
