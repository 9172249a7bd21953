"""Previews of an image under way: what the model expects it to become, decoded by the pipeline's own code.

Each pipeline unpacks and scales its latents in its own way, at the end of its call. So a preview calls a copy of the
pipeline whose transformer does no work, and whose scheduler goes straight to the expected latents.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from itertools import product
from typing import Any

import torch
from torch import Tensor

from trt_attn.formats.components import TRANSFORMERS


@contextmanager
def previewing(pipe: Any, count: int, show: Callable[[Any], None]) -> Iterator[None]:
    """During a call of `pipe`, call `show` up to `count` times, evenly spaced, and never after the last step.

    `show` gets a pipeline that gives the preview when it is called with the same arguments.
    """
    scheduler = pipe.scheduler
    transformers = {name: _Idle(model) for name in TRANSFORMERS if (model := getattr(pipe, name, None)) is not None}
    own_step = scheduler.step
    done = 0

    @wraps(own_step)  # Some pipelines pass only the keywords in its signature.
    def step(prediction: Tensor, time: Tensor, latents: Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal done
        result = own_step(prediction, time, latents, *args, **kwargs)
        done += 1
        total = len(scheduler.timesteps) - (getattr(scheduler, "begin_index", None) or 0)
        if done < total and done in {max(1, total * part // (count + 1)) for part in range(1, count + 1)}:
            decoder = copy.copy(pipe)
            expected = _expected(scheduler, prediction, latents, result[0])
            vars(decoder).update(transformers, scheduler=_going_to(expected, scheduler))
            devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            with torch.random.fork_rng(devices):  # A stochastic scheduler must draw the same noise as without previews.
                show(decoder)
        return result

    with ExitStack() as changes:
        for running, idle in product(transformers.values(), repeat=2):  # A second transformer may not have run yet.
            changes.enter_context(running.model.register_forward_hook(idle.remember))
        scheduler.step = step
        changes.callback(delattr, scheduler, "step")
        yield


def _expected(scheduler: Any, prediction: Tensor, latents: Tensor, next_latents: Tensor) -> Tensor:
    """Where a flow model's velocity leads. For another kind of model, the latents as they are, with their noise."""
    if "FlowMatch" not in type(scheduler).__name__ and scheduler.config.get("prediction_type") != "flow_prediction":
        return next_latents.clone()
    sigma = float(scheduler.sigmas[scheduler.step_index - 1])
    return (latents.float() - sigma * prediction.float()).to(next_latents.dtype)


def _going_to(latents: Tensor, scheduler: Any) -> Any:
    """A new scheduler of the same kind, whose every step gives `latents`."""
    from diffusers.schedulers.scheduling_utils import SchedulerOutput

    fixed = type(scheduler).from_config(scheduler.config)
    fixed.step = lambda *_, **__: SchedulerOutput(prev_sample=latents)
    return fixed


class _Idle:
    """Stands in for a transformer. It repeats the last prediction, and leaves any history of steps alone."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._prediction: Any = None

    def remember(self, _: Any, __: Any, prediction: Any) -> None:
        self._prediction = prediction

    def __call__(self, *_: Any, **__: Any) -> Any:
        return self._prediction

    def cache_context(self, *_: Any, **__: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def _reset_stateful_cache(self, recurse: bool = True) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)
