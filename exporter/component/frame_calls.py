"""The calls with which the VAEs of Wan and Qwen-Image run their encoder or decoder, one chunk of frames at a time."""

import inspect
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from trt_attn.exporter.component.calls import Axis, Call

# How many frames each call takes after the first, which takes one.
_LATER_FRAMES = {"QwenImageDecoder3d": 1, "QwenImageEncoder3d": 4, "WanDecoder3d": 1, "WanEncoder3d": 4}
_CHUNKS = 3  # The caches are empty, then hold one frame, and from then on two.


def frame_calls(module: nn.Module, examples: Sequence[Call], dynamic: Collection[Axis]) -> list[Call]:
    """The VAE's own calls of `module`, at the sizes of the examples. There are none if an example passes a cache."""
    frames = _LATER_FRAMES.get(type(module).__name__)
    if frames is None or any("feat_cache" in example for example in examples):
        return []
    videos = [example["x"] for example in examples]
    if dynamic:  # A second size shows which axes of the caches follow those of the video.
        videos.append(videos[0].repeat([2 if ("x", axis) in dynamic else 1 for axis in range(videos[0].ndim)]))
    return [call for video in videos for call in _calls(module, video[:, :, :1], frames)]


def _calls(module: nn.Module, frame: Tensor, later_frames: int) -> list[Call]:
    cache: list[object] = [None for layer in module.modules() if isinstance(layer, nn.Conv3d)]
    calls = []
    for index in range(_CHUNKS):
        call: Call = {"x": frame.repeat(1, 1, later_frames if index else 1, 1, 1)}
        if index == 0 and "first_chunk" in inspect.signature(module.forward).parameters:
            call["first_chunk"] = True
        calls.append(call | {"feat_cache": list(cache), "feat_idx": [0]})
        with torch.no_grad():
            module(**call, feat_cache=cache, feat_idx=[0])
    return calls
