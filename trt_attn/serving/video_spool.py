"""The files in which the API and the model exchange a video job. Raw frames are too large for gRPC and Triton."""

import json
from pathlib import Path

import numpy as np

from trt_attn.families.video import Clip, Sound
from trt_attn.formats.video_job import VideoRequest

_REQUEST, _REFERENCE, _PROGRESS = "request.json", "reference", "progress"
_FRAMES, _SOUND = "frames.npy", "sound.npz"


def write_request(folder: Path, request: VideoRequest, reference: Path | None) -> None:
    (folder / _REQUEST).write_text(json.dumps(request.model_dump()))
    if reference:
        (folder / _REFERENCE).symlink_to(reference)


def read_request(folder: Path) -> tuple[VideoRequest, bytes | None]:
    """The request, and the file of the image that the video starts from."""
    reference = folder / _REFERENCE
    request = VideoRequest(**json.loads((folder / _REQUEST).read_bytes()))
    return request, reference.read_bytes() if reference.is_symlink() else None


def write_progress(folder: Path, percent: int) -> None:
    (folder / _PROGRESS).write_bytes(bytes([percent]))


def read_progress(folder: Path) -> int:
    """The percentage, or 0 before the first step and while it is being written."""
    file = folder / _PROGRESS
    return sum(file.read_bytes()) if file.exists() else 0


def write_clip(folder: Path, clip: Clip) -> None:
    np.save(folder / _FRAMES, clip.frames)
    if clip.sound:
        np.savez(folder / _SOUND, samples=clip.sound.samples, rate=clip.sound.rate)


def read_clip(folder: Path) -> Clip:
    frames = np.load(folder / _FRAMES, mmap_mode="r")
    if not (folder / _SOUND).exists():
        return Clip(frames)
    with np.load(folder / _SOUND) as sound:
        return Clip(frames, Sound(sound["samples"], int(sound["rate"])))
