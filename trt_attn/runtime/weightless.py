"""What all that `load` returns has in common: a PyTorch module whose weights are in a backend."""

import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeVar

import torch
from torch import Tensor, nn

from trt_attn.backends.step import Step
from trt_attn.errors import InputError
from trt_attn.ops import dtypes
from trt_attn.runtime.sparse_steps import SparseSteps
from trt_attn.skipping.model import sparsity_for
from trt_attn.skipping.sparsity import DENSE_SHARE, SparseSchedule, check_threshold

log = logging.getLogger(__name__)

T = TypeVar("T", bound=type)


def refusing(advice: str, *names: str) -> Callable[[T], T]:
    """Give a class methods of those names, which raise an InputError that ends with `advice`."""

    def method(name: str) -> Callable[..., NoReturn]:
        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise InputError(f"A bundle is a fixed graph, so it cannot honour {name}. {advice}")

        return refuse

    def decorate(kind: T) -> T:
        for name in names:
            setattr(kind, name, method(name))
        return kind

    return decorate


@refusing(
    "Use the PyTorch model for that.",
    *("load_state_dict", "fuse_qkv_projections", "set_attention_backend", "enable_layerwise_casting"),
    *("enable_parallelism", "enable_xformers_memory_efficient_attention"),
)
class Weightless(nn.Module):
    """A deep copy shares the backend's memory, and has settings of its own."""

    sparse_schedule: SparseSchedule | None = None

    def _place(self, exported_class: str, dtype: str, step: Step, *more_steps: Step) -> None:
        self._sparse_steps = SparseSteps([step, *more_steps])
        self.exported_class, self._backend, self._device = exported_class, step.backend, step.device
        # diffusers and accelerate read a model's device and dtype from its parameters, and offload by moving them.
        self.anchor = nn.Parameter(torch.empty(0, dtype=dtypes.to_torch(dtype), device=step.device), False)

    def set_sparsity(self, sparsity: float, dense_share: float = DENSE_SHARE) -> None:
        """Skip about that share of attention's blocks, after the first `dense_share` of an image's steps. 0 is dense.

        This changes the image. Raises TrtAttnError for a bad value, or if the export lacked `--sparse-attention`.
        """
        check_threshold(sparsity, bool(self._sparse_steps), f"This {self.exported_class}")
        self.sparse_schedule = SparseSchedule(sparsity, dense_share) if sparsity else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._sparse_steps:
            return super().__call__(*args, **kwargs)
        arguments = dict(zip(self._parameter_names(), args, strict=False)) | kwargs
        with self._sparse_steps.using(sparsity_for(self, arguments)):
            return super().__call__(*args, **kwargs)

    def _parameter_names(self) -> Sequence[str]:
        return list(inspect.signature(self.forward).parameters)

    @property
    def backend(self) -> str:
        """`tensorrt`, `ort-cuda` or `ort-cpu`."""
        return self._backend

    @property
    def dtype(self) -> torch.dtype:
        return self.anchor.dtype

    def extra_repr(self) -> str:
        return f"{self.exported_class} in {dtypes.name_of(self.dtype)} on {self.backend} ({self._device})"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every `to`, `half` and `cuda` comes through here. The backend stays where it is, and inputs go to it."""
        moved = fn(self.anchor.data)
        dtype = self.anchor.dtype
        if moved.dtype != dtype:
            raise InputError(
                f"The bundle is {dtypes.name_of(dtype)}, and cannot become {dtypes.name_of(moved.dtype)}. "
                f"Pass dtype={dtype}, or export it again with another --dtype."
            )
        if moved.device.type == "cuda" and moved.device != self._device:
            advice = f"To move it, call trt_attn.load(DIR, device='{moved.device}')."
            log.warning("The bundle stays on %s (%s). %s", self.backend, self._device, advice)
        return super()._apply(fn, recurse)
