"""From a prompt to a PNG, within a deployment's limits."""

import inspect
import io
import secrets
from typing import Any

import numpy as np
import torch

from trt_attn.backends.limits import Limits
from trt_attn.errors import InputError, RequirementError
from trt_attn.models import PIPELINES
from trt_attn.sizes import Size, parse_size

MAX_PROMPT_BYTES, MAX_GUIDANCE = 16384, 100
_TEXT_TOKENS = 512  # as the pipelines pad by default


class ImageGenerator:
    """Makes one image at a time, and keeps nothing from one to the next."""

    def __init__(self, pipe: Any, limits: Limits, max_steps: int) -> None:
        self.pipe, self.limits, self.max_steps = pipe, limits, max_steps
        self.size = limits.nearest_size(Size(1024, 1024))
        self.traits = PIPELINES[type(pipe).__name__]
        fewest, most = limits.ranges["text_tokens"]
        self.text_tokens = min(max(fewest, _TEXT_TOKENS), most)
        self.steps = min(inspect.signature(pipe.__call__).parameters["num_inference_steps"].default, max_steps)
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
        arguments = {
            "prompt": self._text(prompt),
            "width": width,
            "height": height,
            "num_inference_steps": steps,
            "max_sequence_length": self.text_tokens,
        }
        if guidance is not None:
            if not 0 <= guidance <= MAX_GUIDANCE:
                raise InputError(f"guidance is {guidance}; use 0 to {MAX_GUIDANCE}.")
            if guidance > 1 and not self.traits.guided(self.pipe):
                raise InputError(f"guidance is {guidance}, but this model is distilled to take none. Leave it out.")
            arguments[self.traits.guidance] = guidance
        if self.traits.negative_prompt and (guidance is None or guidance > 1):
            arguments["negative_prompt"] = self.traits.negative_prompt
        return arguments, seed

    def _text(self, prompt: bytes) -> str:
        if len(prompt) > MAX_PROMPT_BYTES:
            raise InputError(f"The prompt has {len(prompt):,} bytes; shorten it to at most {MAX_PROMPT_BYTES:,}.")
        try:
            text = prompt.decode()
        except UnicodeDecodeError as error:
            raise InputError(f"The prompt is not UTF-8 at byte {error.start}. Send prompt.encode().") from error
        if (tokens := self.traits.count_tokens(self.pipe, text)) > self.text_tokens:
            raise InputError(f"The prompt has {tokens} tokens; shorten it to at most {self.text_tokens}.")
        return text

    def generate(self, arguments: dict[str, Any], seed: int) -> bytes:
        """Run the pipeline, and return a PNG."""
        torch.manual_seed(seed)  # A stochastic scheduler draws from the global generator.
        generator = torch.Generator().manual_seed(seed)  # on the CPU, so that every GPU starts from the same noise
        images = self.pipe(**arguments, generator=generator, output_type="np").images
        if not np.isfinite(images).all():
            raise RequirementError("The image is not finite, so it would be black. If the model is fp16, use bf16.")
        self.pipe.numpy_to_pil(images)[0].save(png := io.BytesIO(), "PNG", compress_level=1)
        return png.getvalue()
