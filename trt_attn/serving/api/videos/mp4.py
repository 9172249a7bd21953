"""Encodes a clip as an MP4 that browsers play: H.264 in BT.709, and AAC."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

from trt_attn.families.video import Clip

_QUALITY = {"crf": "18"}  # x264's default of 23 blurs fine detail.
_BITS_PER_CHANNEL = 96_000  # each second
_LARGEST_DENOMINATOR = 1001  # as in 30000/1001


def write(clip: Clip, fps: float, path: Path) -> None:
    # With the index at the front, a player can start before the download ends.
    with av.open(path, "w", format="mp4", options={"movflags": "faststart"}) as file:
        video = file.add_stream("libx264", Fraction(fps).limit_denominator(_LARGEST_DENOMINATOR), _QUALITY)
        assert isinstance(video, av.VideoStream)
        video.height, video.width = clip.frames.shape[1:3]
        video.pix_fmt = "yuv420p"
        # Untagged, a player would guess the colours' matrix from the size.
        video.colorspace, video.color_range = Colorspace.ITU709, ColorRange.MPEG
        video.color_primaries, video.color_trc = ColorPrimaries.BT709, ColorTrc.IEC61966_2_1
        if clip.sound:
            samples = np.ascontiguousarray(clip.sound.samples.clip(-1, 1))
            layout = "mono" if len(samples) == 1 else "stereo"
            audio = file.add_stream("aac", clip.sound.rate, layout=layout, bit_rate=_BITS_PER_CHANNEL * len(samples))
            sound = av.AudioFrame.from_ndarray(samples, "fltp", layout)
            sound.sample_rate, sound.pts = clip.sound.rate, 0
            file.mux([*audio.encode(sound), *audio.encode(None)])
        for pixels in clip.frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)
            file.mux(video.encode(frame))
        file.mux(video.encode(None))
