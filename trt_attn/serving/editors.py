"""diffusers' image-to-image and inpainting pipelines for a model, on the weights that its own pipeline holds."""

import inspect
from typing import Any

from trt_attn.errors import InputError
from trt_attn.families.pipelines import pipeline_class

IMAGE_TO_IMAGE, INPAINT = "Img2Img", "Inpaint"  # as in the names of diffusers' classes


def editor_for(pipe: Any, task: str) -> Any | None:
    """The pipeline for `task` with the same parts as `pipe`, or None if diffusers has none."""
    try:
        kind = pipeline_class(f"{type(pipe).__name__.removesuffix('Pipeline')}{task}Pipeline")
    except InputError:
        return None
    # `from_pipe` would leave out a part that stands in for another class, and cast the rest.
    own = inspect.signature(type(pipe)).parameters
    wanted = inspect.signature(kind).parameters
    if any(name not in own and parameter.default is parameter.empty for name, parameter in wanted.items()):
        return None
    given = {name: vars(pipe).get(name, pipe.config.get(name)) for name in wanted if name in own}
    return kind(**given)
