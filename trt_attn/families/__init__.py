"""What each family of models is: its dimensions, inputs, attention processors and pipelines.

To add one, write its module here.
"""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from trt_attn.errors import InputError
from trt_attn.families.base import Family

FAMILIES: dict[str, type[Family]] = {
    value.class_name: value
    for module in pkgutil.iter_modules(__path__)
    for value in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(value, type) and issubclass(value, Family) and value is not Family
}
FUSED_PROCESSORS = {name: ours for family in FAMILIES.values() for name, ours in family.processors.items()}
# Those that make images, which `deploy` can serve.
PIPELINES = {
    name: pipeline
    for family in FAMILIES.values()
    if not family.makes_video
    for name, pipeline in {**family.pipelines, **family.edit_pipelines}.items()
}


def family_for(config: Mapping[str, Any], controlnet: str | None = None) -> Family:
    """The family of a diffusers config.json, with the export's `--controlnet`. Raises InputError if there is none."""
    name = str(config.get("_class_name") or config.get("architectures") or "an unnamed class")
    if name not in FAMILIES:
        raise InputError(
            f"config.json describes {name}, expected one of {', '.join(FAMILIES)}. "
            "For any other model, call trt_attn.export(module, example_inputs, DIR) in Python."
        )
    return FAMILIES[name](config, controlnet)
