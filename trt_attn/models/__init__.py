"""What each family of models is: its dimensions, inputs, attention processors and pipelines.

To add one, write its module here, list it below, and write the module of the same name in `exporter/families`.
"""

from collections.abc import Mapping
from typing import Any

from trt_attn.errors import InputError
from trt_attn.models.base import Family
from trt_attn.models.chroma import Chroma
from trt_attn.models.flux1 import Flux1
from trt_attn.models.flux2 import Flux2
from trt_attn.models.qwen_image import QwenImage
from trt_attn.models.wan import Wan

FAMILIES: dict[str, type[Family]] = {family.class_name: family for family in (Flux1, Flux2, Chroma, QwenImage, Wan)}
# Those that make images, which `deploy` can serve.
PIPELINES = {
    name: pipeline
    for family in FAMILIES.values()
    if not family.makes_video
    for name, pipeline in family.pipelines.items()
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
