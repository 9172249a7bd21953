"""A PyTorch module whose weights are in a backend."""

import logging
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from trt_attn.errors import InputError
from trt_attn.ops import dtypes

log = logging.getLogger(__name__)


class Weightless(nn.Module):
    def _place(self, dtype: str, backend: str, device: torch.device) -> None:
        self._backend, self._device = backend, device
        # diffusers and accelerate read a model's device and dtype from its parameters, and offload by moving them.
        self.anchor = nn.Parameter(torch.empty(0, dtype=dtypes.to_torch(dtype), device=device), False)

    @property
    def backend(self) -> str:
        """`tensorrt`, `ort-cuda` or `ort-cpu`."""
        return self._backend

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
