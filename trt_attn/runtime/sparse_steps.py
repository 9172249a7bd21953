"""Sets the threshold of sparse attention in all the graphs of a loaded model, for one call."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from trt_attn.backends.step import Step


class SparseSteps:
    """Copies of a model share its graphs, and so this. Calls take turns, so that none runs with another's threshold."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps, self._lock = [step for step in steps if step.takes_sparsity], threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._steps)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @contextmanager
    def using(self, sparsity: float) -> Iterator[None]:
        with self._lock:
            try:
                self._set(sparsity)
                yield
            finally:
                self._set(0)

    def _set(self, sparsity: float) -> None:
        for step in self._steps:
            step.set_sparsity(sparsity)
