"""diffusers' image-to-image and inpainting pipelines for a model, on the weights that its own pipeline holds."""

import inspect
from typing import Any

from trt_attn.errors import InputError
from trt_attn.families.pipelines import pipeline_class

IMAGE_TO_IMAGE, INPAINT = "Img2Img", "Inpaint"  # as in the names of diffusers' classes


def editor_for(pipe: Any, task: str) -> Any | None:
    """The pipeline for `task` with the same parts as `pipe`, or None if diffusers has none."""
    try:
        return with_same_parts(pipe, f"{type(pipe).__name__.removesuffix('Pipeline')}{task}Pipeline")
    except InputError:
        return None


def with_same_parts(pipe: Any, class_name: str) -> Any:
    """A pipeline of that class around the parts of `pipe`. Raises InputError if there is none, or it needs more."""
    kind = pipeline_class(class_name)
    # `from_pipe` would leave out a part that stands in for another class, and cast the rest.
    own = inspect.signature(type(pipe)).parameters
    wanted = inspect.signature(kind).parameters
    if any(name not in own and parameter.default is parameter.empty for name, parameter in wanted.items()):
        raise InputError(f"{class_name} needs parts that {type(pipe).__name__} lacks.")
    given = {name: vars(pipe).get(name, pipe.config.get(name)) for name in wanted if name in own}
    if (
        class_name == "ChromaInpaintPipeline"
    ):  # It reads a setting of FLUX.1's, which only some of Chroma's configs have.
        pipe.transformer.register_to_config(guidance_embeds=False)
    return kind(**given)
