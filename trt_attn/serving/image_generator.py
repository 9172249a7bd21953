"""From a request to an image, within a deployment's limits."""

import io
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, Self

import diffusers
import numpy as np
import transformers
from PIL import Image
from torch import nn

from trt_attn.backends.limits import Limits
from trt_attn.errors import RequirementError
from trt_attn.families import pipeline_for
from trt_attn.families.base import Pipeline, default_config
from trt_attn.families.editing import Editing
from trt_attn.families.pipelines import keywords, load_without_weights, run_seeded, takes
from trt_attn.formats.repository import Deployment, PipelineConfig
from trt_attn.serving.editors import IMAGE_TO_IMAGE, INPAINT, editor_for
from trt_attn.serving.previews import previewing
from trt_attn.serving.protocol import MAX_GUIDANCE, MAX_PROMPT_BYTES
from trt_attn.serving.refusals import FieldError, blaming
from trt_attn.serving.uploads import Upload, open_uploads
from trt_attn.sizes import Size, parse_size

_TRUE_CFG = "true_cfg_scale"
_LEAST_STRENGTH = 0.01


class _OnlyConfig(nn.Module, diffusers.ConfigMixin):
    """Stands in for a transformer where requests are only checked."""

    config_name = "config.json"


class ImageGenerator:
    """Makes one image at a time, and keeps nothing from one to the next. Only `generate` needs the weights."""

    def __init__(
        self,
        pipe: Any,
        limits: Limits,
        max_steps: int,
        max_sequence_length: int | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        longest_side: int | None = None,
    ) -> None:
        """`max_sequence_length`, `steps` and `guidance` default to the model's. A request may override the last two."""
        self.pipe, self.limits, self.max_steps = pipe, limits, max_steps
        self.longest_side = longest_side
        self.size = self.default_size()
        traits = pipeline_for(type(pipe).__name__)
        self.traits = replace(traits, count_tokens=lru_cache(8)(traits.count_tokens))  # One request asks several times.
        self.keywords = keywords(pipe)
        # Each is None if the model's own pipeline does that job, or if diffusers has none.
        self._image_to_image = None if traits.editing else editor_for(pipe, IMAGE_TO_IMAGE)
        self._inpaint = None if "mask_image" in self.keywords else editor_for(pipe, INPAINT)
        self.pipelines = [found for found in (pipe, self._image_to_image, self._inpaint) if found is not None]
        self.edits = bool(traits.editing) or self._image_to_image is not None
        self.inpaints = "mask_image" in self.keywords or self._inpaint is not None
        most_text_tokens = limits.ranges["text_tokens"][1]
        self.max_sequence_length = max_sequence_length or self.traits.padded_lengths(most_text_tokens)[1]
        self.longest_prompt = min(most_text_tokens, self.max_sequence_length)
        config = pipe.transformer.config
        self._steps = {type(own): min(steps or traits.default_steps(own, config), max_steps) for own in self.pipelines}
        self.steps = self._steps[type(pipe)]
        self.guidance = self.traits.default_guidance(pipe, config) if guidance is None else guidance
        for own in self.pipelines:
            own.set_progress_bar_config(disable=True)

    @classmethod
    def of_deployment(cls, pipe: Any, deployment: Deployment, pipeline: PipelineConfig) -> Self:
        """`deployment` is that of the version of `transformer` whose weights `pipe` holds."""
        limits = Limits.of_deployment(deployment.ranges, deployment.patch)
        settings = deployment.settings
        steps = settings.steps or deployment.tuned_steps
        length = deployment.max_sequence_length
        return cls(pipe, limits, pipeline.max_steps, length, steps, settings.guidance, pipeline.longest_side)

    @classmethod
    def without_weights(cls, folder: Path, pipeline: PipelineConfig, deployment: Deployment) -> Self:
        """A generator that only checks requests. Raises RequirementError if the pipeline in `folder` cannot load."""
        transformer: Any = _OnlyConfig()
        transformer.register_to_config(**default_config(deployment.config["_class_name"]) | deployment.config)
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # Importing a pipeline warns of processors that it may not use.
        try:
            pipe = load_without_weights(getattr(diffusers, pipeline.class_name), folder, transformer)
        except Exception as error:  # The exceptions of diffusers and transformers share no base class.
            raise RequirementError(f"Cannot load {folder}: {' '.join(str(error).split())}") from error
        finally:
            transformers.logging.set_verbosity(verbosity)
        return cls.of_deployment(pipe, deployment, pipeline)

    def default_size(self) -> Size:
        return self.limits.nearest_size(Size(1024, 1024))

    def arguments_for(
        self,
        prompt: bytes,
        width: int | None = None,
        height: int | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int | None = None,
        negative_prompt: bytes | None = None,
        true_cfg_scale: float | None = None,
        images: Sequence[bytes] = (),
        mask: bytes | None = None,
        strength: float | None = None,
        is_counted: bool = False,
    ) -> tuple[dict[str, Any], int]:
        """The arguments and the seed for `generate`. Raises FieldError for what a pipeline would cut off or ignore.

        `is_counted` says that another process has checked the prompts' lengths, so they need no tokenising here.
        """
        pipe = self._pipeline_for(bool(images), mask is not None)
        traits = replace(self.traits, count_tokens=lambda *_: 0, editing=None) if is_counted else self.traits
        steps = self._steps[type(pipe)] if steps is None else steps
        guidance = self.guidance if guidance is None else guidance
        if not 1 <= steps <= self.max_steps:
            raise FieldError(
                "steps", f"steps is {steps}; use 1 to {self.max_steps}, or deploy with a higher --max-steps."
            )
        seed = secrets.randbits(63) if seed is None else seed
        if not 0 <= seed < 2**63:
            raise FieldError("seed", f"seed is {seed}; use 0 to 2^63 - 1, or leave it out for a random one.")
        for name, scale in {"guidance": guidance, _TRUE_CFG: true_cfg_scale}.items():
            if scale is not None and not 0 <= scale <= MAX_GUIDANCE:
                raise FieldError(name, f"{name} is {scale}; use 0 to {MAX_GUIDANCE}.")
        uploads = self._uploads(pipe, images, mask)
        sizes = [upload.size for upload in uploads.get("image", ())]
        size, pipeline_picks_size = self._size(pipe, width, height, sizes)
        text = self._text("prompt", prompt, sizes, traits)
        with blaming("guidance"):
            arguments = traits.arguments(self.pipe, text, size, steps, self.max_sequence_length, guidance)
        if pipeline_picks_size:
            del arguments["width"], arguments["height"]
        negative = None if negative_prompt is None else self._text("negative_prompt", negative_prompt, sizes, traits)
        arguments |= self._negative(negative, guidance, true_cfg_scale) | self._strength(pipe, strength)
        return arguments | uploads, seed

    def generate(
        self,
        arguments: Mapping[str, Any],
        seed: int,
        previews: int = 0,
        show: Callable[[int, np.ndarray], None] = lambda index, pixels: None,
    ) -> np.ndarray:
        """Run the pipeline, and return uint8 [height, width, channels]. `show` gets up to `previews` on the way."""
        pipe = self._pipeline_for("image" in arguments, "mask_image" in arguments)
        decoded, indexes = with_pixels(arguments), count()
        if pipe is not self.pipe and not self.traits.editing:  # Most do this themselves, but Z-Image's would fail.
            decoded["image"] = pipe.image_processor.resize(decoded["image"], decoded["height"], decoded["width"])

        def preview(decoder: Any) -> None:
            show(next(indexes), _pixels(run_seeded(decoder, decoded, seed)))

        with previewing(pipe, previews, preview) if previews else nullcontext():
            return _pixels(run_seeded(pipe, decoded, seed))

    def tokens(self, arguments: Mapping[str, Any]) -> tuple[int, int, int]:
        """How many tokens the prompt, the images to edit and the result each have."""
        patch, sizes = self.limits.patch, [upload.size for upload in arguments.get("image", ())]
        references = self._references(sizes)
        size = Size(arguments["width"], arguments["height"]) if "width" in arguments else references[0]
        given = sum(image.tokens(patch) for image in references or [size] * len(sizes))
        return self.traits.count_tokens(self.pipe, arguments["prompt"]), given, size.tokens(patch)

    def warm_up(self, on_gpu: bool) -> None:
        """Run one step, which also shows whether the text encoders and the VAE fit the graph."""
        size = self.size if on_gpu else self.limits.nearest_size(Size(64, 64))
        images = [blank_image(size)] if self.traits.needs_image else []
        width, height = (None, None) if images else size
        self.generate(*self.arguments_for(b"a", width, height, steps=1, images=images))

    def _pipeline_for(self, has_image: bool, has_mask: bool) -> Any:
        name = type(self.pipe).__name__
        if not has_image and (self.traits.needs_image or has_mask):
            problem = "A mask is for an image" if has_mask else f"{name} only edits images"
            raise FieldError("image", f"{problem}. Send one, to /v1/images/edits.")
        if has_mask and not self.inpaints:
            raise FieldError("mask", f"{name} takes no mask. Leave it out, and say in the prompt what to change.")
        if has_mask and self._inpaint is not None:
            return self._inpaint
        if has_image and not self.edits:
            raise FieldError("image", f"{name} takes no image. Send only a prompt, to /v1/images/generations.")
        return self._image_to_image if has_image and self._image_to_image is not None else self.pipe

    def _strength(self, pipe: Any, strength: float | None) -> dict[str, Any]:
        if strength is None:
            return {}
        if not takes(type(pipe), "strength"):
            other = " without an image" if self._image_to_image is not None else " without a mask" * self.inpaints
            raise FieldError("strength", f"{type(pipe).__name__} takes no strength{other}. Leave it out.")
        if not _LEAST_STRENGTH <= strength <= 1:
            raise FieldError("strength", f"strength is {strength}; use {_LEAST_STRENGTH} to 1, which keeps nothing.")
        return {"strength": strength}

    def _uploads(self, pipe: Any, images: Sequence[bytes], mask: bytes | None) -> dict[str, Any]:
        if not images:
            return {}
        name = type(pipe).__name__
        editing = self.traits.editing or Editing(references=None)
        if pipe is self._inpaint:  # It would take several images for a batch.
            editing = replace(editing, most_images=1)
        if len(images) > editing.most_images:
            raise FieldError("image", f"There are {len(images)} images; {name} takes at most {editing.most_images}.")
        opened, opened_mask = open_uploads(images, mask, editing.shortest_side)
        if not takes(type(pipe), "mask_image"):
            return {"image": opened}
        source = opened_mask or opened[0]
        if not source.has_alpha:
            raise FieldError(
                "mask", f"{source.field} has no alpha channel. Send a mask that is transparent where to repaint."
            )
        return {"image": opened, "mask_image": source}

    def _references(self, images: Sequence[Size]) -> list[Size]:
        """The sizes at which the images join the transformer's tokens, if they do."""
        editing = self.traits.editing
        return editing.references(images) if images and editing and editing.references else []

    def _size(self, pipe: Any, width: int | None, height: int | None, images: Sequence[Size]) -> tuple[Size, bool]:
        """The result's size, and whether to leave it to the pipeline."""
        editing = self.traits.editing
        patch = self.limits.patch
        references = self._references(images)
        if references and pipe is self._inpaint:  # These pipelines ignore the size that they are given.
            if (width, height) not in ((None, None), references[0]):
                raise FieldError("size", f"{type(pipe).__name__} repaints this image at {references[0]}. Ask for that.")
            width, height = references[0]
        added = sum(reference.tokens(patch) for reference in references)
        if added and "reference_tokens" in self.limits.ranges:  # They have an input of their own.
            with blaming("image"):
                self.limits.check({"reference_tokens": added})
            added = 0
        low, high = self.limits.ranges["image_tokens"]
        default = fitted((references or images)[0], patch, low - added, high - added) if images else self.size
        with blaming("size"):
            size = parse_size(
                f"{default.width if width is None else width}x{default.height if height is None else height}"
            )
            tokens = size.tokens(patch)
        if added and tokens + added > high:
            raise FieldError(
                "size" if added < high else "image",
                f"The pipeline takes the images at {', '.join(map(str, references))}. With a result of {size} that is "
                f"{tokens + added:,} tokens, but this deployment covers {high:,}. Ask for less, or widen its --size.",
            )
        with blaming("size"):
            self.limits.check({"image_tokens": tokens + added})
        for image in (size, *references):
            self._check_side(image, "size" if image is size else "image")
        is_reference_size = width is None and height is None and references[:1] == [size]
        return size, is_reference_size and editing is not None and editing.crops_back

    def _check_side(self, image: Size, field: str) -> None:
        if self.longest_side and max(image) > self.longest_side:
            raise FieldError(
                field,
                f"An image of {image} is too long for the VAE's engine, which covers sides up to "
                f"{self.longest_side}. Ask for less, or build with a --size that has a side of {max(image)}.",
            )

    def _text(self, field: str, text: bytes, images: Sequence[Size], traits: Pipeline) -> str:
        if len(text) > MAX_PROMPT_BYTES:
            raise FieldError(field, f"The {field} has {len(text):,} bytes; shorten it to at most {MAX_PROMPT_BYTES:,}.")
        try:
            words = text.decode()
        except UnicodeDecodeError as error:
            raise FieldError(field, f"The {field} is not UTF-8 at byte {error.start}. Send it as that.") from error
        if (tokens := traits.count_tokens(self.pipe, words)) > self.longest_prompt:
            raise FieldError(field, f"The {field} has {tokens} tokens; shorten it to at most {self.longest_prompt}.")
        if images and traits.editing and (count_tokens := traits.editing.count_tokens):
            with blaming(field):
                self.limits.check({"text_tokens": count_tokens(self.pipe, words, images)})
        return words

    def _negative(self, text: str | None, guidance: float | None, true_cfg_scale: float | None) -> dict[str, Any]:
        """The arguments for a negative prompt. FLUX.1's guidance is distilled, so that prompt has its own scale."""
        name = type(self.pipe).__name__
        has_own_scale = _TRUE_CFG in self.keywords and self.traits.guidance != _TRUE_CFG
        if true_cfg_scale is not None and not has_own_scale:
            raise FieldError(_TRUE_CFG, f"{name} takes no {_TRUE_CFG} beside its guidance. Leave it out.")
        if text is not None and "negative_prompt" not in self.keywords:
            raise FieldError("negative_prompt", f"{name} takes no negative_prompt. Leave it out.")
        if has_own_scale and true_cfg_scale is not None and true_cfg_scale > 1:
            return {"negative_prompt": text or "", _TRUE_CFG: true_cfg_scale}
        if text is not None and (has_own_scale or (guidance is not None and guidance <= 1)):
            scale = _TRUE_CFG if has_own_scale else "guidance"
            raise FieldError("negative_prompt", f"negative_prompt needs {scale} above 1. Set that, or leave it out.")
        return {} if text is None else {"negative_prompt": text}


def _pixels(image: np.ndarray) -> np.ndarray:
    """Rounded as diffusers rounds."""
    if not np.isfinite(image).all():
        raise RequirementError("The image is not finite, so it would be black. If the model is fp16, use bf16.")
    return (image * 255).round().astype(np.uint8)


def with_pixels(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The pipeline's arguments, with the uploads decoded. Raises FieldError for a damaged one."""
    decoded = dict(arguments)
    uploads: list[Upload] = arguments.get("image", [])
    if uploads:
        decoded["image"] = uploads[0].colours() if len(uploads) == 1 else [upload.colours() for upload in uploads]
    if "mask_image" in arguments:
        decoded["mask_image"] = arguments["mask_image"].transparent_part()
    return decoded


def blank_image(size: Size) -> bytes:
    file = io.BytesIO()
    Image.new("RGBA", size).save(file, "PNG")
    return file.getvalue()


def fitted(size: Size, patch: int, fewest: int, most: int) -> Size:
    """The size nearest to `size`, in whole tokens and of the same aspect, with about `fewest` to `most` tokens."""
    columns, rows = (max(1, round(side / patch)) for side in size)
    scale = math.sqrt(max(1, min(max(columns * rows, fewest), most)) / (columns * rows))
    to_whole = math.ceil if scale > 1 else math.floor
    return Size(*(patch * max(1, to_whole(round(count * scale, 6))) for count in (columns, rows)))
