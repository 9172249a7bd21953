"""First-block caching, with the decisions and the arithmetic of diffusers' `FirstBlockCacheConfig`.

If the first block changes the image about as it did at the last computed step, the other blocks are taken to do so too.
"""

import re
import threading
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trt_attn.backends.runner import Feed
from trt_attn.backends.signature import OUTPUT, Dimensions
from trt_attn.backends.split import BODY, HEAD, TAIL, SplitRunner
from trt_attn.models.base import IMAGE

_MAX_UNNAMED = 8  # trajectories. An image needs two at most; a pipeline that was stopped leaves its own behind.
_CHANGING = re.compile(rf"{IMAGE}|.*timestep|controlnet_.*")  # Other inputs stay the same throughout an image.


@dataclass
class _Trajectory:
    """The calls of one branch of guidance, for one image."""

    settings: Feed
    latents: Tensor  # of the last call
    time: float  # likewise
    schedule: Tensor | None  # see `_schedule_of`
    steps: int = 0
    first_residual: Tensor | None = None  # what the first block added at the last computed step
    body_residual: Tensor | None = None  # and what the others added
    body_outputs: dict[str, Tensor] = field(default_factory=dict)

    def has_settings_of(self, feed: Feed) -> bool:
        return all(_same(x, feed[name]) for name, x in self.settings.items())

    def continues_with(self, feed: Feed, time: float, schedule: Tensor | None) -> bool:
        """A pipeline resets the cache when it ends, but not when it is stopped. Its next call has a new schedule.

        A loop that shows no schedule is judged by its calls alone. Within an image, time never rises.
        """
        if _address(schedule) != _address(self.schedule):
            return False
        if time > self.time or feed[IMAGE].shape != self.latents.shape or not self.has_settings_of(feed):
            return False
        is_first_again = time == self.time and self.steps == 1
        return _change(feed[IMAGE], self.latents) < (0.5 if is_first_again else 1)  # Two noises are about 1.4 apart.


class _Trajectories(threading.local):
    def __init__(self) -> None:
        self.named: dict[str, _Trajectory] = {}
        self.unnamed: list[_Trajectory] = []


class StepCache:
    """`skipped` of its `calls` ran only the first block. Each thread has its own trajectories."""

    def __init__(self, runner: SplitRunner, threshold: float) -> None:
        self.runner, self.threshold = runner, threshold
        self.calls = self.skipped = 0
        self._kept = _Trajectories()

    def reset(self) -> None:
        self._kept.named, self._kept.unnamed = {}, []

    def reset_all_threads(self) -> None:
        self._kept = _Trajectories()

    def run(self, feed: Feed, context: str | None, timestep: Any, dimensions: Dimensions) -> Tensor:
        """`context` and `timestep` are what the caller gave `cache_context`, if anything."""
        try:
            return self._run(feed, self._trajectory(feed, context, _schedule_of(timestep)), dimensions)
        except BaseException:
            self.reset()
            raise

    def _run(self, feed: Feed, trajectory: _Trajectory, dimensions: Dimensions) -> Tensor:
        def image(stream: Tensor) -> Tensor:
            """A longer stream has the text before the image, and any references after it."""
            length, start = dimensions.get("image_tokens", stream.shape[1]), dimensions["text_tokens"]
            return stream if stream.shape[1] == length else stream[:, start : start + length]

        split, values = self.runner.split, {**feed, **self.runner.infer_part(HEAD, feed)}
        after_first = image(values[split.first_output])
        residual = after_first - image(values[split.first_input])
        if trajectory.first_residual is None or _change(residual, trajectory.first_residual) > self.threshold:
            trajectory.body_outputs = self.runner.infer_part(BODY, values)
            trajectory.first_residual = residual
            trajectory.body_residual = image(trajectory.body_outputs[split.last_output]) - after_first
        else:
            estimate = trajectory.body_residual + after_first  # type: ignore[operator]
            for name in split.controlnet:  # diffusers adds these between its skipped blocks too.
                estimate += feed[name].to(estimate.device)
            # Of the body's other outputs, and of the other tokens in this one, the tail reads only the shapes.
            stream = trajectory.body_outputs[split.last_output] = trajectory.body_outputs[split.last_output].clone()
            image(stream).copy_(estimate)
            self.skipped += 1
        self.calls += 1
        trajectory.steps += 1
        return self.runner.infer_part(TAIL, values | trajectory.body_outputs)[OUTPUT]

    def _trajectory(self, feed: Feed, context: str | None, schedule: Tensor | None) -> _Trajectory:
        """FLUX.3's pipelines name no context. Their prompts tell their branches of guidance apart."""
        kept, time, latents = self._kept, feed["timestep"].max().item(), feed[IMAGE].clone()
        if context is None:
            found = next((each for each in kept.unnamed if each.has_settings_of(feed)), None)
        else:
            found = kept.named.get(context)
        if found and found.continues_with(feed, time, schedule):
            found.latents, found.time = latents, time
            return found
        settings = {name: x.clone() for name, x in feed.items() if not _CHANGING.fullmatch(name)}
        new = _Trajectory(settings, latents, time, schedule)
        if context is None:
            kept.unnamed = [new, *(each for each in kept.unnamed if each is not found)][:_MAX_UNNAMED]
        else:
            kept.named[context] = new
        return new


def _schedule_of(timestep: Any) -> Tensor | None:
    """A pipeline's `timestep` is a view into its scheduler's timesteps, which are allocated anew for each image.

    The view's storage so identifies the image, and keeping the view keeps that address from being used again.
    """
    if not isinstance(timestep, Tensor) or timestep.ndim:
        return None
    # Under inference_mode a view does not know its base.
    is_view = timestep._base is not None or timestep.untyped_storage().nbytes() > timestep.itemsize
    return timestep if is_view else None


def _address(schedule: Tensor | None) -> int | None:
    return None if schedule is None else schedule.untyped_storage().data_ptr()


def _change(new: Tensor, old: Tensor) -> float:
    """Over the whole batch, and in the tensors' own dtype, as in diffusers."""
    return ((new - old.to(new.device)).abs().mean() / old.abs().mean()).item()


def _same(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)
