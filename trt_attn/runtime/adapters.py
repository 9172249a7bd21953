"""The LoRAs that are loaded into a bundle's model, and which of them are on, with diffusers' and PEFT's rules."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from trt_attn.errors import InputError
from trt_attn.lora.factors import Factors
from trt_attn.lora.inputs import LoraInputs, Selection


class Adapters(nn.Module, BaseTunerLayer):
    """The loaded LoRAs. A method that raises has changed nothing.

    This is a PEFT layer, since pipelines ask a model's first PEFT layer which adapters are active.
    """

    def __init__(self, inputs: LoraInputs) -> None:
        super().__init__()
        self.inputs = inputs
        self.loaded: dict[str, Factors] = {}
        self.enabled = True
        self._scales: dict[str, float] = {}  # as last set, for each loaded adapter
        self._active_adapter: list[str] = []

    @property
    def lora_A(self) -> dict[str, nn.Module]:
        """What a pipeline's `set_lora_device` moves. The factors wait on the CPU anyway."""
        return {}

    def unmerge(self) -> None:
        """For a pipeline's `unfuse_lora`. Nothing is ever fused."""

    def selection(self, scale: float = 1.0) -> Selection:
        """The active adapters, each at its own scale times `scale`, which is from the call's attention keywords."""
        scales = {name: _checked_scale(scale) * self._scales[name] for name in self._active_adapter if self.enabled}
        return self._fitting(self.loaded, scales)

    def load(self, name: str, factors: Factors, hotswap: bool) -> None:
        """Load an adapter. It becomes the only active one, unless `hotswap` puts it in another's place."""
        if hotswap and name not in self.loaded:
            raise InputError(f"There is no adapter {name!r} to swap. Leave out hotswap=True.")
        if name in self.loaded and not hotswap:
            raise InputError(f"An adapter {name!r} is loaded already. Choose another name, or pass hotswap=True.")
        active = self._active_adapter if hotswap else [name]
        scales = self._scales | {name: 1.0}
        self._fitting(self.loaded | {name: factors}, {adapter: scales[adapter] for adapter in (*active, name)})
        self.loaded = self.loaded | {name: factors}
        self._scales = scales
        self._active_adapter = active

    def activate(self, scales: Mapping[str, Any]) -> None:
        self._check_loaded(scales)
        chosen = {name: _checked_scale(1 if scale is None else scale) for name, scale in scales.items()}
        self._fitting(self.loaded, chosen)
        self._scales, self._active_adapter = self._scales | chosen, list(chosen)

    def delete(self, names: Sequence[str]) -> None:
        """Delete the adapters. As in PEFT, if no active adapter is left, the first remaining one becomes active."""
        self._check_loaded(names)
        self.loaded = {name: factors for name, factors in self.loaded.items() if name not in names}
        if self._active_adapter:
            self._active_adapter = [name for name in self._active_adapter if name in self.loaded] or [*self.loaded][:1]

    def _check_loaded(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self.loaded]:
            raise InputError(f"No adapter {unknown[0]!r} is loaded; there are {list(self.loaded)}.")

    def _fitting(self, loaded: Mapping[str, Factors], scales: Mapping[str, float]) -> Selection:
        """The selection for `scales`, checked against the bundle's inputs. An adapter at scale 0 takes no room."""
        names = [name for name in scales if scales[name]]
        selection = [(loaded[name], scales[name]) for name in names]
        self.inputs.check(selection, " with ".join(map(repr, names)))
        return selection


def _checked_scale(scale: Any) -> float:
    scale = scale.item() if isinstance(scale, Tensor) and scale.numel() == 1 else scale
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise InputError(f"A LoRA's scale is {scale!r}; use one finite number for the whole transformer.")
    return float(scale)
