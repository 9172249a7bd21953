"""What diffusers' video pipelines make, and the facts about them that their code does not state."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from trt_attn.errors import InputError
from trt_attn.families.pipelines import seeded_outputs
from trt_attn.sizes import Size

RATE_KEYWORD = "frame_rate"  # of a pipeline whose model is told the frame rate


@dataclass(frozen=True)
class VideoTraits:
    fps: int  # that the model was trained for
    size: Size  # the usual video's
    frames: int  # likewise
    frame_step: int = 4  # A video has `fewest_frames`, plus a multiple of this.
    fewest_frames: int = 1
    most_frames: int | None = None
    has_sound: bool = False
    from_image: str | None = None  # the pipeline class that starts from an `image`, with the same weights

    def nearest_frames(self, wanted: float) -> int:
        return self.fewest_frames + self.frame_step * max(0, round((wanted - self.fewest_frames) / self.frame_step))

    def check_frames(self, count: int) -> None:
        """Raises InputError for a count that the pipeline would round or refuse."""
        if count != (nearest := self.nearest_frames(count)):
            rule = f"{self.fewest_frames} plus a multiple of {self.frame_step}"
            raise InputError(f"The model cannot make {count} frames: the count must be {rule}. Try {nearest}.")
        if self.most_frames and count > self.most_frames:
            raise InputError(f"The model cannot make {count} frames. Ask for at most {self.most_frames}.")


_WAN = VideoTraits(fps=16, size=Size(832, 480), frames=81)
_WAN_FROM_IMAGE, _LTX2_FROM_IMAGE = "WanImageToVideoPipeline", "LTX2ImageToVideoPipeline"
_LTX2 = VideoTraits(fps=24, size=Size(768, 512), frames=121, frame_step=8, has_sound=True, from_image=_LTX2_FROM_IMAGE)
VIDEO_PIPELINES = {
    "WanPipeline": _WAN,
    _WAN_FROM_IMAGE: replace(_WAN, from_image=_WAN_FROM_IMAGE),
    "WanVACEPipeline": _WAN,
    "HunyuanVideo15Pipeline": VideoTraits(fps=24, size=Size(848, 480), frames=121),
    "LTX2Pipeline": _LTX2,
    _LTX2_FROM_IMAGE: _LTX2,
    "MiniMaxH3ModularPipeline": VideoTraits(
        fps=24,
        size=Size(1344, 768),
        frames=124,
        frame_step=17,
        fewest_frames=124,
        most_frames=345,
        has_sound=True,
        from_image="MiniMaxH3ModularPipeline",
    ),
}
_WAN_TI2V = VideoTraits(fps=24, size=Size(1280, 704), frames=121, from_image=_WAN_FROM_IMAGE)


def video_traits(pipe: Any) -> VideoTraits | None:
    """The facts about a video pipeline, or None if its class is not one of `VIDEO_PIPELINES`."""
    traits = VIDEO_PIPELINES.get(type(pipe).__name__)
    return _WAN_TI2V if traits and pipe.config.get("expand_timesteps") else traits


class Sound(NamedTuple):
    samples: np.ndarray  # float32 [channels, samples], from -1 to 1
    rate: int  # in Hz


class Clip(NamedTuple):
    frames: np.ndarray  # uint8 [frames, height, width, channels]; an image is one frame
    sound: Sound | None = None


def seeded_clip(pipe: Any, arguments: Mapping[str, Any], seed: int) -> tuple[Clip, bool]:
    """The pipeline's first video or image, and whether it was free of NaN and Inf. Those become 0."""
    outputs = seeded_outputs(pipe, arguments, seed)
    pixels = next(iter(outputs.values()))[0]
    pixels = pixels.reshape(-1, *pixels.shape[-3:])
    frames = np.empty(pixels.shape, np.uint8)
    is_finite = True
    for index, frame in enumerate(pixels):  # One at a time, since a video's floats may take gigabytes.
        is_finite &= bool(np.isfinite(frame).all())
        frames[index] = (255 * np.nan_to_num(frame)).round()
    if outputs.get("audio") is None:
        return Clip(frames), is_finite
    samples = outputs["audio"][0].float().cpu()
    rate = outputs.get("sampling_rate") or pipe.vocoder.config.output_sampling_rate
    sound = Sound(samples.nan_to_num(0, 0, 0).numpy(), rate)
    return Clip(frames, sound), is_finite and bool(samples.isfinite().all())
