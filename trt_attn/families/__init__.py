"""What each family of models is: its tensor names, sensitive layers, attention processors and pipelines.

To add one, write its module here. A transformer of diffusers that has none gets a family with no facts.
"""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

from trt_attn.errors import InputError
from trt_attn.families.base import Family, Pipeline
from trt_attn.families.fixed_inputs import FixedInputFamily

PIPELINE_KEY = "_pipeline"  # in a config: the class of a pipeline for which the model has a family of its own
_DECLARED: list[type[Family]] = [
    value
    for module in pkgutil.iter_modules(__path__)
    for value in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(value, type) and issubclass(value, Family) and hasattr(value, "class_name")
]
FAMILIES = {family.class_name: family for family in _DECLARED if not family.only_for_pipeline}
BY_PIPELINE = {family.only_for_pipeline: family for family in _DECLARED if family.only_for_pipeline}
# Those that make images, which `deploy` can serve.
PIPELINES = {
    name: pipeline
    for family in FAMILIES.values()
    if not family.makes_video
    for name, pipeline in {**family.pipelines, **family.edit_pipelines}.items()
}


def family_for(config: Mapping[str, Any], controlnet: str | None = None) -> Family:
    """The family of a diffusers config.json, with the export's `--controlnet`.

    Raises InputError unless it describes one of the installed diffusers' transformers.
    """
    name = str(config.get("_class_name") or config.get("architectures") or "an unnamed class")
    special = BY_PIPELINE.get(str(config.get(PIPELINE_KEY)))
    if special and special.class_name == name:
        return special(config, controlnet)
    return (FAMILIES.get(name) or _undeclared(name))(config, controlnet)


def fixed_family_for(config: Mapping[str, Any], controlnet: str | None = None) -> FixedInputFamily:
    """As `family_for`, but raises InputError for a family whose graph has no fixed inputs."""
    if not isinstance(family := family_for(config, controlnet), FixedInputFamily):
        fixed = ", ".join(name for name, kind in FAMILIES.items() if issubclass(kind, FixedInputFamily))
        raise InputError(f"This is for one of {fixed}, but the model is a {family.class_name}.")
    return family


@cache
def pipeline_for(class_name: str) -> Pipeline:
    """How to call any pipeline of diffusers: as a family declares, or else as its signature shows."""
    families = [*BY_PIPELINE.values(), *FAMILIES.values()]
    declared = ({**family.pipelines, **family.edit_pipelines}.get(class_name) for family in families)
    return next(filter(None, declared), None) or Pipeline.of_signature(class_name)


@cache
def _undeclared(name: str) -> type[Family]:
    import diffusers

    kind = getattr(diffusers, name, None)
    is_model = isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)
    if not (is_model and "transformer" in f"{kind.__module__}.{name}".lower()):
        raise InputError(
            f"config.json describes {name}, expected one of the transformers of diffusers {diffusers.__version__}, "
            f"such as {', '.join(FAMILIES)}. Upgrade diffusers, or call trt_attn.export(module, example_inputs, DIR)."
        )
    return type(name, (Family,), {"class_name": name})
