"""Tells which of a transformer's calls belong to one branch of guidance of one image."""

import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

State = TypeVar("State")

_MAX_UNNAMED = 8  # trajectories. An image needs two at most; a pipeline that was stopped leaves its own behind.
# The inputs that move from step to step. All others stay the same throughout an image.
_CHANGING = re.compile(
    r"(audio_)?hidden_states|sample|x|t|.*timesteps?|timestep_.*|.*sigma|.*controlnet_.*|.*_residuals?"
)


@dataclass(frozen=True)
class Call:
    inputs: Mapping[str, Any]
    latents: Tensor
    time: float
    context: str | None  # the name that the caller gave `cache_context`
    context_timestep: Any  # the `timestep` that the caller gave `cache_context`

    @property
    def schedule(self) -> Tensor | None:
        """A pipeline's timestep is a view into its scheduler's timesteps, which are allocated anew for each image.

        So the view's storage identifies the image, and keeping the view keeps that address from being used again.
        """
        timestep = self.context_timestep
        if not isinstance(timestep, Tensor) or timestep.ndim:
            return None
        # Under inference_mode a view does not know its base.
        is_view = timestep._base is not None or timestep.untyped_storage().nbytes() > timestep.itemsize
        return timestep if is_view else None

    @property
    def place_in_schedule(self) -> tuple[int, int] | None:
        """This timestep's index among the scheduler's, and their number, if the call shows them."""
        if (schedule := self.schedule) is None:
            return None
        return int(schedule.storage_offset()), schedule.untyped_storage().nbytes() // schedule.itemsize

    @property
    def steps_left(self) -> int | None:
        """The scheduler's timesteps from this one on, if the call shows them. Image-to-image starts part of the way."""
        return None if (place := self.place_in_schedule) is None else place[1] - place[0]

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.inputs.items() if not _CHANGING.fullmatch(name)}


class _Trajectory(Generic[State]):
    def __init__(self, call: Call, state: State, previous: "_Trajectory[State] | None") -> None:
        self.state = state
        self.settings = tree_map_only(Tensor, Tensor.clone, call.settings)
        self.schedule = call.schedule
        self.time_rises = call.time == 0  # Z-Image counts from 0 to 1.
        # Tiles, or several seeds, may take turns at each timestep under one name. Then no call continues the last.
        self.is_shared: bool = previous is not None and previous.shares_a_step_with(call)
        self.calls = 0
        self.advance(call)

    def advance(self, call: Call) -> None:
        self.latents, self.time = call.latents.clone(), call.time
        self.calls += 1

    def has_settings_of(self, call: Call) -> bool:
        settings = call.settings
        return settings.keys() == self.settings.keys() and all(
            _same(value, settings[name]) for name, value in self.settings.items()
        )

    def shares_a_step_with(self, call: Call) -> bool:
        """For a call of another image: whether the two images are being stepped through one schedule together."""
        is_same_schedule = self.schedule is not None and _address(call.schedule) == _address(self.schedule)
        return is_same_schedule and (self.is_shared or call.time == self.time)

    def continues_with(self, call: Call) -> bool:
        """Whether this call belongs to the same image.

        A pipeline resets the cache when it ends, but not when it is stopped. Its next call has a new schedule.
        A loop that shows no schedule is judged by its calls alone. Within an image, time never turns back.
        """
        turns_back = call.time < self.time if self.time_rises else call.time > self.time
        if self.is_shared or turns_back or _address(call.schedule) != _address(self.schedule):
            return False
        if call.latents.shape != self.latents.shape or not self.has_settings_of(call):
            return False
        if call.time == self.time and self.calls == 1:
            return relative_change(call.latents, self.latents) < 0.5
        return self.schedule is not None or relative_change(call.latents, self.latents) < 1  # Two noises give 1.4.


class Trajectories(threading.local, Generic[State]):
    """A state for each trajectory. Each thread has its own."""

    def __init__(self, new_state: Callable[[], State]) -> None:
        self._new_state = new_state
        self.clear()

    def clear(self) -> None:
        self._named: dict[str, _Trajectory[State]] = {}
        self._unnamed: list[_Trajectory[State]] = []

    def state_for(self, call: Call) -> State:
        """The state of the trajectory that this call continues, or of a new one.

        FLUX.3's pipelines name no context, so their branches of guidance are told apart by their prompts.
        """
        if call.context is None:
            previous = next((trajectory for trajectory in self._unnamed if trajectory.has_settings_of(call)), None)
        else:
            previous = self._named.get(call.context)
        if previous and previous.continues_with(call):
            previous.advance(call)
            return previous.state
        new = _Trajectory(call, self._new_state(), previous)
        if call.context is None:
            others = [trajectory for trajectory in self._unnamed if trajectory is not previous]
            self._unnamed = [new, *others][:_MAX_UNNAMED]
        else:
            self._named[call.context] = new
        return new.state


def relative_change(new: Tensor, old: Tensor) -> float:
    """The relative mean change, over the whole batch and in the tensors' own dtype, as in diffusers."""
    return ((new - old.to(new.device)).abs().mean() / old.abs().mean()).item()


def _address(schedule: Tensor | None) -> int | None:
    return None if schedule is None else schedule.untyped_storage().data_ptr()


def _same(first: Any, second: Any) -> bool:
    first, second = tree_leaves(first), tree_leaves(second)
    return len(first) == len(second) and all(map(_same_leaf, first, second))


def _same_leaf(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return isinstance(second, Tensor) and first.device == second.device and torch.equal(first, second)
    if isinstance(first, Number | str):
        return type(first) is type(second) and bool(first == second)
    return first is second
