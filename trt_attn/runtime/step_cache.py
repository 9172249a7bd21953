"""First-block caching, with the decisions and the arithmetic of diffusers' `FirstBlockCacheConfig`.

If the first block changes the image about as it did at the last computed step, the other blocks are taken to do so too.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trt_attn.backends.runner import Feed
from trt_attn.backends.signature import OUTPUT, Dimensions
from trt_attn.backends.split import BODY, HEAD, TAIL, SplitRunner
from trt_attn.families.base import IMAGE
from trt_attn.families.dimensions import with_derived
from trt_attn.skipping.trajectories import Call, Trajectories, relative_change


@dataclass
class _Residuals:
    """What is kept for one branch of guidance, for one image."""

    first_residual: Tensor | None = None  # what the first block added at the last computed step
    body_residual: Tensor | None = None  # what the other blocks added at that step
    body_outputs: dict[str, Tensor] = field(default_factory=dict)


class StepCache:
    """The cache. `skipped` counts the `calls` that ran only the first block. Each thread has its own trajectories."""

    def __init__(self, runner: SplitRunner, threshold: float) -> None:
        self.runner, self.threshold = runner, threshold
        self.calls = self.skipped = 0
        self.reset_all_threads()

    def reset(self) -> None:
        self._trajectories.clear()

    def reset_all_threads(self) -> None:
        self._trajectories = Trajectories(_Residuals)

    def run(self, feed: Feed, context: str | None, timestep: Any, dimensions: Dimensions) -> Tensor:
        """`context` and `timestep` are what the caller gave `cache_context`, if anything."""
        try:
            call = Call(feed, feed[IMAGE], feed["timestep"].max().item(), context, timestep)
            return self._run(feed, self._trajectories.state_for(call), dimensions)
        except BaseException:
            self.reset()
            raise

    def _run(self, feed: Feed, kept: _Residuals, dimensions: Dimensions) -> Tensor:
        def image(name: str, values: Feed) -> Tensor:
            """A stream's image tokens. It may have the text before those, and references after them."""
            start = dimensions["text_tokens"] if name in split.after_text else 0
            return values[name][:, start : start + with_derived(dimensions)["image_tokens"]]

        split = self.runner.split
        values = {**feed, **self.runner.infer_part(HEAD, feed)}
        after_first = image(split.first_output, values)
        residual = after_first - image(split.first_input, values)
        if kept.first_residual is None or relative_change(residual, kept.first_residual) > self.threshold:
            kept.body_outputs = self.runner.infer_part(BODY, values)
            kept.first_residual = residual
            kept.body_residual = image(split.last_output, kept.body_outputs) - after_first
        else:
            estimate = kept.body_residual + after_first  # type: ignore[operator]
            for name in split.controlnet:  # diffusers adds these between its skipped blocks too.
                estimate += feed[name].to(estimate.device)
            # Of the body's other outputs, and of the other tokens in this stream, the tail reads only the shapes.
            kept.body_outputs[split.last_output] = kept.body_outputs[split.last_output].clone()
            image(split.last_output, kept.body_outputs).copy_(estimate)
            self.skipped += 1
        self.calls += 1
        return self.runner.infer_part(TAIL, values | kept.body_outputs)[OUTPUT]
