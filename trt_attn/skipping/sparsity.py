"""Which steps of an image get sparse attention. The first lay out the image, so they stay dense."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trt_attn.errors import InputError
from trt_attn.ops.sparse_attention import check_sparsity
from trt_attn.skipping.forecast import call_of, is_a_step
from trt_attn.skipping.trajectories import Call, Trajectories

log = logging.getLogger(__name__)

DENSE_SHARE = 0.2  # of an image's steps
_ASSUMED_STEPS = 20  # of an image whose calls do not show their number
_RESTARTS_TO_WARN = 8


def check_threshold(sparsity: float, is_supported: bool, model: str) -> None:
    """Raises InputError for a bad `sparsity`, or for one above 0 unless the bundle `model` has sparse attention."""
    check_sparsity(sparsity)
    if sparsity and not is_supported:
        raise InputError(
            f"{model} has no sparse attention, so it cannot honour sparsity {sparsity:g}. "
            "Export it with --sparse-attention."
        )


def dense_steps(steps: int, dense_share: float = DENSE_SHARE) -> int:
    return round(dense_share * steps)


@dataclass
class _Progress:
    step: int = -1
    time: float | None = None


class SparseSchedule:
    """Each thread has its own images."""

    def __init__(self, sparsity: float, dense_share: float = DENSE_SHARE) -> None:
        if isinstance(dense_share, bool) or not isinstance(dense_share, int | float) or not 0 <= dense_share < 1:
            raise InputError(f"dense_share is {dense_share!r}; use a number that is at least 0 and less than 1.")
        self.sparsity, self.dense_share = float(sparsity), dense_share
        self._trajectories, self._restarts = Trajectories(_Progress), 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model starts with no history."""
        return SparseSchedule, (self.sparsity, self.dense_share)

    def threshold_for(
        self, arguments: Mapping[str, Any], context: str | None, timestep: Any, steps: int | None
    ) -> float:
        """The threshold for a call. Asking again gives the same. A model that takes no timestep is always sparse.

        `context` and `timestep` are those of `cache_context`. `steps` is the image's, for a timestep that shows none.
        """
        if not self.dense_share or not is_a_step(arguments):
            return self.sparsity
        call = call_of(arguments, context, timestep)
        step, total = call.place_in_schedule or (self._count(call), steps or _ASSUMED_STEPS)
        return self.sparsity if step >= dense_steps(total, self.dense_share) else 0

    def _count(self, call: Call) -> int:
        """How many other timesteps this image has had."""
        progress = self._trajectories.state_for(call)
        if call.time != progress.time:
            self._restarts = self._restarts + 1 if progress.time is None else 0
            progress.step, progress.time = progress.step + 1, call.time
        if self._restarts == _RESTARTS_TO_WARN:
            log.warning(
                "Attention stays dense, since no call continues the last, and an image's first steps are dense. "
                "To make every call sparse: set_sparsity(%g, dense_share=0).",
                self.sparsity,
            )
        return progress.step
