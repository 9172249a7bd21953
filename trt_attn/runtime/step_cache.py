"""First-block caching, with the decisions and the arithmetic of diffusers' `FirstBlockCacheConfig`.

If the first block changes the image about as it did at the last computed step, the other blocks are taken to do so too.
"""

import threading
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trt_attn.backends.runner import Feed
from trt_attn.backends.signature import OUTPUT
from trt_attn.backends.split import BODY, HEAD, TAIL, SplitRunner
from trt_attn.models.base import IMAGE, TEXT

_MAX_UNNAMED = 8  # trajectories. An image needs two at most; a pipeline that was stopped leaves its own behind.


@dataclass
class _Trajectory:
    """The calls of one branch of guidance, for one image."""

    first: Feed  # the first call's inputs
    time: float  # of the last call
    steps: int = 0
    first_residual: Tensor | None = None  # what the first block added at the last computed step
    body_residual: Tensor | None = None  # and what the others added
    body_outputs: dict[str, Tensor] = field(default_factory=dict)

    def continues_with(self, feed: Feed) -> bool:
        """A pipeline resets the cache when it ends, but not when it is stopped. Within an image, time never rises."""
        if any(feed[name].shape != x.shape for name, x in self.first.items()):
            return False
        if (time := _time(feed)) == self.time and self.steps == 1:  # Two images' noise is about 1.4 apart.
            return _change(feed[IMAGE], self.first[IMAGE]) < 0.5
        return time <= self.time


class StepCache(threading.local):
    """Each thread has its own trajectories and counts. `skipped` of its `calls` ran only the first block."""

    def __init__(self, runner: SplitRunner, threshold: float) -> None:
        self.runner, self.threshold = runner, threshold
        self.calls = self.skipped = 0
        self._named: dict[str, _Trajectory] = {}
        self._unnamed: list[_Trajectory] = []

    def reset(self) -> None:
        self._named, self._unnamed = {}, []

    def run(self, feed: Feed, context: str | None, image_tokens: int | None) -> Tensor:
        """`image_tokens` is None where no block's stream has the text too."""
        try:
            return self._run(feed, self._trajectory(feed, context), image_tokens)
        except BaseException:
            self.reset()
            raise

    def _run(self, feed: Feed, trajectory: _Trajectory, image_tokens: int | None) -> Tensor:
        def image(stream: Tensor) -> Tensor:
            return stream[:, -image_tokens:] if image_tokens else stream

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
            # Of the body's other outputs, and of the text in this one, the tail reads only the shapes.
            stream = trajectory.body_outputs[split.last_output]
            text = stream[:, : stream.shape[1] - estimate.shape[1]]
            trajectory.body_outputs[split.last_output] = torch.cat([text, estimate], 1)
            self.skipped += 1
        self.calls += 1
        trajectory.time, trajectory.steps = _time(feed), trajectory.steps + 1
        return self.runner.infer_part(TAIL, values | trajectory.body_outputs)[OUTPUT]

    def _trajectory(self, feed: Feed, context: str | None) -> _Trajectory:
        """Many pipelines, such as Chroma's, name no context. Their prompts tell their branches of guidance apart."""
        if context is None:
            found = next((each for each in self._unnamed if _same(each.first[TEXT], feed[TEXT])), None)
        else:
            found = self._named.get(context)
        if found and found.continues_with(feed):
            return found
        new = _Trajectory({name: feed[name].clone() for name in (IMAGE, TEXT)}, _time(feed))
        if context is None:
            self._unnamed = [new, *(each for each in self._unnamed if each is not found)][:_MAX_UNNAMED]
        else:
            self._named[context] = new
        return new


def _change(new: Tensor, old: Tensor) -> float:
    """Over the whole batch, and in the tensors' own dtype, as in diffusers."""
    return ((new - old.to(new.device)).abs().mean() / old.abs().mean()).item()


def _time(feed: Feed) -> float:
    return feed["timestep"].max().item()


def _same(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)
