"""From a request to a video, within a deployment's limits. A model that can make one frame draws images too."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from trt_attn.errors import RequirementError
from trt_attn.families.pipelines import takes
from trt_attn.families.video import RATE_KEYWORD, VIDEO_PIPELINES, Clip, seeded_clip, video_traits
from trt_attn.formats.video_job import VideoRequest
from trt_attn.serving.editors import with_same_parts
from trt_attn.serving.image_generator import ImageGenerator, blank_image, fitted
from trt_attn.serving.protocol import MAX_GUIDANCE
from trt_attn.serving.refusals import FieldError, blaming
from trt_attn.serving.uploads import REFERENCE, Upload, open_uploads
from trt_attn.sizes import Size, parse_size

_SECOND_GUIDANCE = "guidance_scale_2"
_SHIFT_KEYS = {"UniPCMultistepScheduler": "flow_shift", "FlowMatchEulerDiscreteScheduler": "shift"}
_MOST_SHIFT, _SHORTEST_SIDE = 100, 16
_LATENT_SIDES = ("latent_width", "latent_height")


def generator_class(pipeline_class: str) -> type[ImageGenerator]:
    return VideoGenerator if pipeline_class in VIDEO_PIPELINES else ImageGenerator


class VideoGenerator(ImageGenerator):
    """Only `make` and `generate` need the weights."""

    def __init__(self, pipe: Any, *args: Any, **kwargs: Any) -> None:
        traits = video_traits(pipe)
        assert traits is not None
        self.video = traits
        super().__init__(pipe, *args, **kwargs)
        self._from_image = pipe if traits.from_image == type(pipe).__name__ else None
        if traits.from_image and self._from_image is None:
            self._from_image = with_same_parts(pipe, traits.from_image)
            self._from_image.set_progress_bar_config(disable=True)
            self.pipelines.append(self._from_image)
        self.takes_reference = self._from_image is not None
        self.edits = self.inpaints = False

        ranges = self.limits.ranges
        low, high = [4 * n - 3 for n in ranges["latent_frames"]] if "latent_frames" in ranges else ranges["frames"]
        counts = range(traits.fewest_frames, min(high, traits.most_frames or high) + 1, traits.frame_step)
        self.frame_counts = [count for count in counts if count >= low]
        if not self.frame_counts:
            raise FieldError(
                "frames", f"The model makes no video of {low} to {high} frames. Give --frames {traits.frames}."
            )
        self.frames = min(self.frame_counts, key=lambda count: abs(count - traits.frames))
        self.draws_images = self.frame_counts[0] == 1 and not (self.traits.needs_image or traits.has_sound)

    def default_size(self) -> Size:
        return self._nearest_size(self.video.size)

    def describe(self) -> dict[str, Any]:
        """What a client may ask for, and what it gets by default."""
        reference = "required" if self.traits.needs_image else "optional" if self.takes_reference else "refused"
        frames = {"min": self.frame_counts[0], "max": self.frame_counts[-1], "step": self.video.frame_step}
        usual = {"size": str(self.size), "num_frames": self.frames, "fps": self.video.fps, "steps": self.steps}
        return {"num_frames": frames, "sound": self.video.has_sound, REFERENCE: reference, "defaults": usual}

    def open_reference(self, content: bytes | None) -> Upload | None:
        """Read the header of the image that a video starts from. Raises FieldError if it cannot be used."""
        name = type(self.pipe).__name__
        if content is None:
            if self.traits.needs_image:
                raise FieldError(REFERENCE, f"{name} starts from an image. Send one as {REFERENCE}.")
            return None
        if not self.takes_reference:
            raise FieldError(REFERENCE, f"{name} cannot start from an image. Leave {REFERENCE} out.")
        return open_uploads([content], None, _SHORTEST_SIDE, REFERENCE)[0][0]

    def size_for(self, reference: Upload | None) -> Size:
        """The size of a video whose request names none: the usual one, or its area in the shape of the reference."""
        if reference is None:
            return self.size
        scale = math.sqrt(math.prod(self.video.size) / math.prod(reference.size))
        return self._nearest_size(Size(*(round(side * scale) for side in reference.size)))

    def check_frames(self, count: int) -> None:
        """Raises InputError unless the model makes that many frames, and the deployment covers them."""
        self.video.check_frames(count)
        is_latent = "latent_frames" in self.limits.ranges
        self.limits.check({"latent_frames": (count + 3) // 4} if is_latent else {"frames": count})

    def video_arguments(self, request: VideoRequest) -> dict[str, Any]:
        """The pipeline's arguments, less any image. Raises FieldError for what it would round, cut off or ignore."""
        with blaming("num_frames"):
            self.check_frames(request.frames)
        prompt, negative = (
            None if text is None else text.encode(errors="surrogatepass")
            for text in (request.prompt, request.negative_prompt)
        )
        sizes = request.width, request.height
        arguments, _ = self._checked(prompt or b"", *sizes, request.steps, request.guidance, request.seed, negative)
        arguments["num_frames"] = request.frames
        if RATE_KEYWORD in self.keywords:
            arguments[RATE_KEYWORD] = request.fps
        elif self.video.has_sound and request.fps != self.video.fps:
            raise FieldError("fps", f"fps is {request.fps:g}, but the model's sound is for {self.video.fps}. Use that.")
        self._shifted_scheduler(request.flow_shift)
        return arguments | self._second_guidance(request.guidance_2, arguments.get("guidance_scale"))

    def make(self, request: VideoRequest, reference: bytes | None, on_step: Callable[[int], None]) -> Clip:
        """Run the pipeline. `on_step` gets the progress in percent, and may raise to end the video."""
        arguments, pipe = self.video_arguments(request), self.pipe
        if upload := self.open_reference(reference):
            arguments["image"], pipe = _cropped(upload.colours(), request.width / request.height), self._from_image

        def report(_: Any, step: int, *__: Any) -> dict[str, Any]:
            on_step(99 * (step + 1) // arguments["num_inference_steps"])  # The VAE and the MP4 are still to come.
            return {}

        with _using(pipe, self._shifted_scheduler(request.flow_shift)):
            clip, is_finite = seeded_clip(pipe, arguments | {"callback_on_step_end": report}, request.seed)
        if not is_finite:
            raise RequirementError("The video is not finite, so it would be black. If the model is fp16, use bf16.")
        return clip

    def arguments_for(self, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], int]:
        """As for any image, which is here a video of one frame."""
        if not self.draws_images:
            could = self.video.fewest_frames == 1 and not (self.traits.needs_image or self.video.has_sound)
            remedy = ", or deploy with --frames that start at 1" if could else ""
            raise FieldError("model", f"This model makes only videos. Send the request to /v1/videos{remedy}.")
        arguments, seed = self._checked(*args, **kwargs)
        return arguments | {"num_frames": 1}, seed

    def generate(
        self,
        arguments: Mapping[str, Any],
        seed: int,
        previews: int = 0,
        show: Callable[[int, np.ndarray], None] = lambda index, pixels: None,
    ) -> np.ndarray:
        return super().generate(arguments, seed, previews, lambda index, frames: show(index, frames[0]))[0]

    def warm_up(self, on_gpu: bool) -> None:
        """Make the usual video on a GPU, and otherwise the smallest. Two steps reach both of Wan 2.2's transformers."""
        size = self.size if on_gpu else self._nearest_size(Size(64, 64))
        frames = self.frames if on_gpu else self.frame_counts[0]
        settings: dict[str, Any] = {"frames": frames, "fps": self.video.fps, "seed": 0, "steps": min(2, self.max_steps)}
        request = VideoRequest(prompt="a", width=size.width, height=size.height, **settings)
        self.make(request, blank_image(size) if self.traits.needs_image else None, lambda percent: None)

    def _checked(self, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], int]:
        arguments, seed = super().arguments_for(*args, **kwargs)
        is_guided = takes(type(self.pipe), "guidance_scale") or getattr(self.pipe, "guider", None) is not None
        if not is_guided and arguments.pop("guidance_scale", 1) > 1:
            raise FieldError("guidance", f"{type(self.pipe).__name__} takes no guidance. Leave it out.")
        return arguments, seed

    def _pipeline_for(self, has_image: bool, has_mask: bool) -> Any:
        if has_image or has_mask:
            raise FieldError("image", f"A video model edits no image. Send it to /v1/videos, as {REFERENCE}.")
        return self.pipe

    def _size(self, pipe: Any, width: int | None, height: int | None, images: Sequence[Size]) -> tuple[Size, bool]:
        with blaming("size"):
            size = parse_size(
                f"{self.size.width if width is None else width}x{self.size.height if height is None else height}"
            )
            rows, columns = size.grid(self.limits.patch)
            sides = dict(zip(_LATENT_SIDES, (2 * columns, 2 * rows), strict=True))
            self.limits.check(sides if sides.keys() <= self.limits.ranges.keys() else {"image_tokens": rows * columns})
        self._check_side(size, "size")
        return size, False

    def _nearest_size(self, wanted: Size) -> Size:
        """The size within the limits that is nearest to `wanted`, and as far as they allow, of its shape."""
        ranges, patch = self.limits.ranges, self.limits.patch
        longest = (self.longest_side or max(wanted) + patch) // patch
        if "image_tokens" in ranges:
            wanted = fitted(wanted, patch, *ranges["image_tokens"])
        bounds = [[count // 2 for count in ranges.get(name, (2, 2 * longest))] for name in _LATENT_SIDES]
        scale = min(1, *(min(high, longest) * patch / side for (_, high), side in zip(bounds, wanted, strict=True)))
        counts = (max(low, round(side * scale / patch)) for (low, _), side in zip(bounds, wanted, strict=True))
        return Size(*(patch * count for count in counts))

    def _second_guidance(self, scale: float | None, guidance: float | None) -> dict[str, Any]:
        if scale is None:
            return {}
        if self.pipe.config.get("boundary_ratio") is None:
            raise FieldError(
                _SECOND_GUIDANCE, f"{_SECOND_GUIDANCE} is for a model with two transformers. Leave it out."
            )
        if not 0 <= scale <= MAX_GUIDANCE:
            raise FieldError(_SECOND_GUIDANCE, f"{_SECOND_GUIDANCE} is {scale}; use 0 to {MAX_GUIDANCE}.")
        if guidance is not None and guidance <= 1 < scale:  # The pipeline would guide neither transformer.
            raise FieldError(_SECOND_GUIDANCE, f"{_SECOND_GUIDANCE} needs guidance above 1. Set that, or leave it out.")
        return {_SECOND_GUIDANCE: scale}

    def _shifted_scheduler(self, shift: float | None) -> Any:
        """The pipeline's scheduler, or for a `shift`, a new one like it. Raises FieldError if it would ignore that."""
        scheduler = self.pipe.scheduler
        if shift is None:
            return scheduler
        config, key = scheduler.config, _SHIFT_KEYS.get(type(scheduler).__name__)
        if key is None or config.get("use_dynamic_shifting") or not config.get("use_flow_sigmas", True):
            raise FieldError("flow_shift", f"This model's {type(scheduler).__name__} has no fixed shift. Leave it out.")
        if not 0 < shift <= _MOST_SHIFT:
            raise FieldError("flow_shift", f"flow_shift is {shift}; use a number above 0, up to {_MOST_SHIFT}.")
        return type(scheduler).from_config(config, **{key: shift})


@contextmanager
def _using(pipe: Any, scheduler: Any) -> Iterator[None]:
    own = pipe.scheduler
    vars(pipe)["scheduler"] = scheduler
    try:
        yield
    finally:
        vars(pipe)["scheduler"] = own


def _cropped(image: Image.Image, aspect: float) -> Image.Image:
    """The middle of the image, in that ratio of width to height. A pipeline would stretch it."""
    width, height = min(image.width, round(image.height * aspect)), min(image.height, round(image.width / aspect))
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + max(width, 1), top + max(height, 1)))
