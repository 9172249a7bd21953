"""From a prompt to a PNG, within a deployment's limits."""

import io
import secrets
from typing import Any

import numpy as np
from diffusers.utils import numpy_to_pil

from trt_attn.backends.limits import Limits
from trt_attn.errors import InputError, RequirementError
from trt_attn.models import PIPELINES
from trt_attn.models.base import TEXT_TOKENS
from trt_attn.models.pipelines import default_steps, run_seeded
from trt_attn.sizes import Size, parse_size

MAX_PROMPT_BYTES, MAX_GUIDANCE = 16384, 100


class ImageGenerator:
    """Makes one image at a time, and keeps nothing from one to the next."""

    def __init__(self, pipe: Any, limits: Limits, max_steps: int) -> None:
        self.pipe, self.limits, self.max_steps = pipe, limits, max_steps
        self.size = limits.nearest_size(Size(1024, 1024))
        self.traits = PIPELINES[type(pipe).__name__]
        fewest, most = limits.ranges["text_tokens"]
        self.text_tokens = min(max(fewest, TEXT_TOKENS), most)
        self.steps = min(default_steps(pipe), max_steps)
        pipe.set_progress_bar_config(disable=True)

    def arguments_for(
        self,
        prompt: bytes,
        width: int | None = None,
        height: int | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int | None = None,
    ) -> tuple[dict[str, Any], int]:
        """The pipeline's arguments and the seed. What a pipeline would round, cut off or ignore is refused."""
        width, height = (
            default if side is None else side for side, default in zip((width, height), self.size, strict=True)
        )
        self.limits.check({"image_tokens": parse_size(f"{width}x{height}").tokens(self.limits.patch)})
        steps = self.steps if steps is None else steps
        if not 1 <= steps <= self.max_steps:
            raise InputError(f"steps is {steps}; use 1 to {self.max_steps}, or deploy with a higher --max-steps.")
        seed = secrets.randbits(63) if seed is None else seed
        if seed < 0:
            raise InputError(f"seed is {seed}; use 0 or more, or leave it out for a random one.")
        if guidance is not None and not 0 <= guidance <= MAX_GUIDANCE:
            raise InputError(f"guidance is {guidance}; use 0 to {MAX_GUIDANCE}.")
        size = Size(width, height)
        return self.traits.arguments(self.pipe, _decoded(prompt), size, steps, self.text_tokens, guidance), seed

    def generate(self, arguments: dict[str, Any], seed: int) -> bytes:
        """Run the pipeline, and return a PNG."""
        image = run_seeded(self.pipe, arguments, seed)
        if not np.isfinite(image).all():
            raise RequirementError("The image is not finite, so it would be black. If the model is fp16, use bf16.")
        numpy_to_pil(image)[0].save(png := io.BytesIO(), "PNG", compress_level=1)
        return png.getvalue()


def _decoded(prompt: bytes) -> str:
    if len(prompt) > MAX_PROMPT_BYTES:
        raise InputError(f"The prompt has {len(prompt):,} bytes; shorten it to at most {MAX_PROMPT_BYTES:,}.")
    try:
        return prompt.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"The prompt is not UTF-8 at byte {error.start}. Send prompt.encode().") from error
