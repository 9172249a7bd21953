"""Computes some of an image's steps, and extrapolates the model's outputs over the timestep for the others."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from trt_attn.errors import InputError
from trt_attn.skipping.config import ForecastConfig
from trt_attn.skipping.trajectories import Call, Trajectories

log = logging.getLogger(__name__)

LATENTS, TIMESTEP = ("hidden_states", "sample", "x"), ("timestep", "timesteps", "t")  # diffusers' names for each
_RESTARTS_TO_WARN = 8
# Without fresh noise, each move of the latents points about where the last did. Smaller moves may be only rounding.
_LEAST_COSINE, _LEAST_MOVE = 0.1, 0.1


class _Point(NamedTuple):
    times: Tensor  # one for each sample, or one for all
    outputs: list[Any]  # the leaves of what the model returned


class _History:
    """The computed outputs of one trajectory.

    Each call counts as a step, also a scheduler's second at one timestep. That spreads the computed calls over twice
    as many timesteps as computing both would.
    """

    def __init__(self) -> None:
        self.step = -1
        self.total: int | None = None  # the steps that this trajectory will have, if that is known
        self.times = torch.empty(0)
        self._points: list[_Point] = []  # at different timesteps
        self._structure: Any = None
        self._latents: list[Tensor] = []  # at the last two timesteps

    def advance(self, times: Tensor, latents: Tensor) -> None:
        self.step += 1
        if torch.equal(times, self.times):
            return
        self.times = times
        latents = latents.to(torch.float32, copy=True)
        if len(self._latents) == 2:
            _refuse_fresh_noise(self._latents[0], self._latents[1], latents)
        self._latents = [*self._latents[-1:], latents]

    @torch.compiler.disable
    def record(self, output: Any, order: int) -> None:
        leaves, self._structure = tree_flatten(output)
        if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves):
            raise InputError("A forecast step has no gradient. Call the model in torch.no_grad(), or disable_cache().")
        earlier = [point for point in self._points if not torch.equal(point.times, self.times)]
        self._points = [*earlier[-order:], _Point(self.times, [_copy(leaf) for leaf in leaves])]

    @torch.compiler.disable
    def forecast(self) -> Any:
        """The polynomial through the recorded outputs, at the current timestep."""
        weights = _lagrange_weights([point.times for point in self._points], self.times)
        series = zip(*(point.outputs for point in self._points), strict=True)
        return tree_unflatten([_weighted_sum(values, weights) for values in series], self._structure)


class Forecaster:
    """`skipped` counts the `calls` that did not run the model. Each thread has its own trajectories."""

    def __init__(self, config: ForecastConfig) -> None:
        self.config = config
        self.calls = self.skipped = 0
        self.reset_all_threads()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model starts with no history."""
        return Forecaster, (self.config,)

    def reset(self) -> None:
        self._trajectories.clear()
        self._restarts = 0

    def reset_all_threads(self) -> None:
        self._trajectories = Trajectories(_History)
        self._restarts = 0

    @torch.compiler.disable(recursive=False)  # Under torch.compile, only `compute` is traced.
    def run(
        self,
        compute: Callable[[], Any],
        arguments: Mapping[str, Any],
        context: str | None,
        timestep: Any,
        steps: int | None,
    ) -> Any:
        """What `compute` returns, or a forecast of it.

        `context` and `timestep` are those of `cache_context`. `steps` is the image's, for a timestep that shows none.
        """
        if arguments.get("kv_cache_mode") == "extract":  # Later steps read the K and V that this call must compute.
            self.calls += 1
            return compute()
        try:
            history, is_due = self._history_for(arguments, context, timestep, steps)
            if is_due:
                output = compute()
                history.record(output, self.config.order)
            else:
                output = history.forecast()
                self.skipped += 1
        except BaseException:
            self.reset()
            raise
        self.calls += 1
        return output

    @torch.compiler.disable
    def _history_for(
        self, arguments: Mapping[str, Any], context: str | None, timestep: Any, steps: int | None
    ) -> tuple[_History, bool]:
        """The call's history, and whether this step is to be computed."""
        call = call_of(arguments, context, timestep)
        history = self._trajectories.state_for(call)
        self._restarts = self._restarts + 1 if history.step < 0 else 0
        if self._restarts == _RESTARTS_TO_WARN:
            log.warning(
                "Forecasting is skipping no steps, since no call continues the last: the timestep rises, an input "
                "other than the latents changes at every step, or several images share one cache_context name."
            )
        if history.step < 0:
            history.total = call.steps_left or steps
        history.advance(_times(arguments, timestep), call.latents)
        return history, self.config.computes(history.step, history.total)


def is_a_step(arguments: Mapping[str, Any]) -> bool:
    """Whether a call has latents and a timestep."""
    return all(any(arguments.get(name) is not None for name in names) for names in (LATENTS, TIMESTEP))


def call_of(arguments: Mapping[str, Any], context: str | None, timestep: Any) -> Call:
    return Call(arguments, _latents(arguments), _times(arguments, timestep).max().item(), context, timestep)


def _argument(arguments: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    value = next((arguments[name] for name in names if name in arguments), None)
    if value is None:
        raise InputError(f"This call has no {names[0]}, which forecasting needs. Pass it, or call disable_cache().")
    return value


def _latents(arguments: Mapping[str, Any]) -> Tensor:
    """The latents as one tensor. Some models take a list, with a size for each sample."""
    leaves = tree_leaves(_argument(arguments, LATENTS))
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise InputError(f"{LATENTS[0]} is {type(_argument(arguments, LATENTS)).__name__}, expected a tensor.")
    return leaves[0].detach() if len(leaves) == 1 else torch.cat([leaf.detach().flatten() for leaf in leaves])


def _times(arguments: Mapping[str, Any], of_context: Any) -> Tensor:
    """Each sample's timestep. Where tokens have their own, those of a given image stay at 0, and the largest counts.

    With `timestep_indices`, the argument is a table of the tokens' times, so the step's comes from `cache_context`.
    """
    is_table = arguments.get("timestep_indices") is not None
    if is_table and of_context is None:
        raise InputError("Forecasting needs this model's step. Call it inside cache_context(name, timestep=t).")
    times = torch.atleast_1d(torch.as_tensor(of_context if is_table else _argument(arguments, TIMESTEP)).detach())
    return times.reshape(len(times), -1).amax(1).to("cpu", torch.float64)


def _refuse_fresh_noise(first: Tensor, second: Tensor, third: Tensor) -> None:
    """A model's output follows the noise in its input, so earlier outputs say nothing of new noise."""
    earlier, later = (second - first).flatten(), (third - second).flatten()
    measures = torch.stack([earlier.norm(), later.norm(), second.norm(), earlier.dot(later)])
    earlier_move, later_move, size, product = measures.tolist()
    if min(earlier_move, later_move) > _LEAST_MOVE * size and product < _LEAST_COSINE * earlier_move * later_move:
        raise InputError(
            "The latents change direction at every step, as when a scheduler adds fresh noise, so steps cannot be "
            "forecast. Use a deterministic scheduler, or call disable_cache()."
        )


def _lagrange_weights(known: list[Tensor], times: Tensor) -> list[Tensor]:
    """The weight of each known point, for each sample. A sample whose time has not moved keeps its last output."""
    weights = []
    for index, own in enumerate(known):
        factors = ((times - other) / (own - other) for other in known[:index] + known[index + 1 :])
        weights.append(math.prod(factors, start=torch.ones_like(times)))
    has_moved = torch.stack(weights).isfinite().all(0)
    return [weight.where(has_moved, index == len(known) - 1) for index, weight in enumerate(weights)]


def _weighted_sum(values: tuple[Any, ...], weights: list[Tensor]) -> Any:
    last = values[-1]
    if not (isinstance(last, Tensor) and last.is_floating_point()):
        return _copy(last)
    if all((weight == weight[0]).all() for weight in weights):
        weights = [weight[:1] for weight in weights]
    elif last.shape[:1] != weights[0].shape:
        raise InputError("The samples' timesteps differ, but the output has no batch axis. Call disable_cache().")
    wide = torch.promote_types(last.dtype, torch.float32)
    total = torch.zeros_like(last, dtype=wide)
    for value, weight in zip(values, weights, strict=True):
        total += value.to(wide) * weight.to(last.device, wide).reshape(-1, *[1] * (last.ndim - 1)).squeeze(0)
    return total.to(last.dtype)


def _copy(leaf: Any) -> Any:
    """A pipeline may change an output in place."""
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
