"""How each family is exported. A module here has the name of one in `trt_attn.families`, and defines `Exporter`."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from trt_attn.exporter.families.base import FamilyExporter
from trt_attn.families import FAMILIES, family_for

EXPORTERS: dict[str, type[FamilyExporter]] = {
    name: import_module(f".{family.__module__.rpartition('.')[2]}", __name__).Exporter
    for name, family in FAMILIES.items()
}


def exporter_for(config: Mapping[str, Any], controlnet: str | None = None) -> FamilyExporter:
    """Like `family_for`, with the means to export that family."""
    return EXPORTERS[family_for(config, controlnet).class_name](config, controlnet)
