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
from trt_attn.families.base import IMAGE
from trt_attn.families.dimensions import with_derived

_MAX_UNNAMED = 8  # trajectories. An image needs two at most; a pipeline that was stopped leaves its own behind.
_CHANGING = re.compile(rf"{IMAGE}|.*timestep|controlnet_.*")  # Other inputs stay the same throughout an image.


@dataclass
class _Trajectory:
    """The calls of one branch of guidance, for one image."""

    settings: Feed
    latents: Tensor  # of the last call
    time: float  # of the last call
    schedule: Tensor | None  # see `_schedule_of`
    steps: int = 0
    first_residual: Tensor | None = None  # what the first block added at the last computed step
    body_residual: Tensor | None = None  # what the other blocks added at that step
    body_outputs: dict[str, Tensor] = field(default_factory=dict)

    def has_settings_of(self, feed: Feed) -> bool:
        return all(_same(x, feed[name]) for name, x in self.settings.items())

    def continues_with(self, feed: Feed, time: float, schedule: Tensor | None) -> bool:
        """Whether this call belongs to the same image.

        A pipeline resets the cache when it ends, but not when it is stopped. Its next call has a new schedule.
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
    """The cache. `skipped` counts the `calls` that ran only the first block. Each thread has its own trajectories."""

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
        def image(name: str, values: Feed) -> Tensor:
            """A stream's image tokens. It may have the text before those, and references after them."""
            start = dimensions["text_tokens"] if name in split.after_text else 0
            return values[name][:, start : start + with_derived(dimensions)["image_tokens"]]

        split = self.runner.split
        values = {**feed, **self.runner.infer_part(HEAD, feed)}
        after_first = image(split.first_output, values)
        residual = after_first - image(split.first_input, values)
        if trajectory.first_residual is None or _change(residual, trajectory.first_residual) > self.threshold:
            trajectory.body_outputs = self.runner.infer_part(BODY, values)
            trajectory.first_residual = residual
            trajectory.body_residual = image(split.last_output, trajectory.body_outputs) - after_first
        else:
            estimate = trajectory.body_residual + after_first  # type: ignore[operator]
            for name in split.controlnet:  # diffusers adds these between its skipped blocks too.
                estimate += feed[name].to(estimate.device)
            # Of the body's other outputs, and of the other tokens in this stream, the tail reads only the shapes.
            trajectory.body_outputs[split.last_output] = trajectory.body_outputs[split.last_output].clone()
            image(split.last_output, trajectory.body_outputs).copy_(estimate)
            self.skipped += 1
        self.calls += 1
        trajectory.steps += 1
        return self.runner.infer_part(TAIL, values | trajectory.body_outputs)[OUTPUT]

    def _trajectory(self, feed: Feed, context: str | None, schedule: Tensor | None) -> _Trajectory:
        """The trajectory that this call continues, or a new one.

        FLUX.3's pipelines name no context, so their branches of guidance are told apart by their prompts.
        """
        kept = self._kept
        time = feed["timestep"].max().item()
        latents = feed[IMAGE].clone()
        if context is None:
            previous = next((trajectory for trajectory in kept.unnamed if trajectory.has_settings_of(feed)), None)
        else:
            previous = kept.named.get(context)
        if previous and previous.continues_with(feed, time, schedule):
            previous.latents, previous.time = latents, time
            return previous
        settings = {name: x.clone() for name, x in feed.items() if not _CHANGING.fullmatch(name)}
        new = _Trajectory(settings, latents, time, schedule)
        if context is None:
            others = [trajectory for trajectory in kept.unnamed if trajectory is not previous]
            kept.unnamed = [new, *others][:_MAX_UNNAMED]
        else:
            kept.named[context] = new
        return new


def _schedule_of(timestep: Any) -> Tensor | None:
    """A pipeline's `timestep` is a view into its scheduler's timesteps, which are allocated anew for each image.

    So the view's storage identifies the image, and keeping the view keeps that address from being used again.
    """
    if not isinstance(timestep, Tensor) or timestep.ndim:
        return None
    # Under inference_mode a view does not know its base.
    is_view = timestep._base is not None or timestep.untyped_storage().nbytes() > timestep.itemsize
    return timestep if is_view else None


def _address(schedule: Tensor | None) -> int | None:
    return None if schedule is None else schedule.untyped_storage().data_ptr()


def _change(new: Tensor, old: Tensor) -> float:
    """The relative mean change, over the whole batch and in the tensors' own dtype, as in diffusers."""
    return ((new - old.to(new.device)).abs().mean() / old.abs().mean()).item()


def _same(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)
