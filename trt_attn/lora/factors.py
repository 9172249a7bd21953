"""An adapter as low-rank factors of linear layers, which is what a graph's LoRA inputs can take."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.lora.adapter import Adapter
from trt_attn.lora.deltas import Delta, LowRank, Whole, matrix
from trt_attn.lora.source import Source
from trt_attn.lora.updates import Update, row_numbers

_MERGE = "Merge it instead: trt-attn export SOURCE -o DIR --lora FILE"
_FEW_ROWS = 64  # of an output layer. Its whole difference has at most that rank; Wan's distilling LoRAs have one.


class LayerFactors(NamedTuple):
    """One layer's factors, which add `strength * up @ down` to its weight."""

    up: Tensor
    down: Tensor
    strength: Tensor  # one fp32 number


@dataclass(frozen=True, eq=False)
class Factors:
    """An adapter's factors and biases by layer path, on the CPU, in their original dtype."""

    weights: dict[str, LayerFactors]
    biases: dict[str, Tensor]

    @classmethod
    def of(cls, adapter: Adapter, layers: Collection[str]) -> Self:
        """The adapter's factors. Raises InputError if it changes anything but `layers`, or is not low-rank."""
        weights = {}
        biases = dict[str, Tensor]()
        for name, updates in adapter.updates.items():
            layer, _, part = name.rpartition(".")
            updates = [update for update in updates if not update.is_zero()]
            for update in updates:
                is_low_rank = part == "bias" or (len(updates) == 1 and _is_low_rank(update.delta))
                if type(update) is not Update or not is_low_rank or layer not in layers:
                    raise InputError(f"{update.origin} is not a plain low-rank change of a linear layer. {_MERGE}")
                if part == "bias":
                    biases[layer] = biases.get(layer, 0) + update.changes()(slice(None)).flatten()
                elif update.columns > adapter.shapes[name][1]:
                    raise InputError(f"{update.origin} widens the model's input to {update.columns} channels. {_MERGE}")
                elif isinstance(delta := update.delta, LowRank):
                    up = _checked(delta.up)[row_numbers(update.spans)]
                    down = _checked(delta.down).clone()
                    weights[layer] = LayerFactors(up, down, torch.tensor(update.strength))
                else:
                    change = update.changes()(slice(None))
                    weights[layer] = LayerFactors(torch.eye(len(change)), change, torch.tensor(1.0))
        return cls(weights, biases)

    @cached_property
    def largest(self) -> float:
        """The largest magnitude that the user's scale multiplies."""
        ups = (
            abs(float(factors.strength)) * float(factors.up.float().abs().max()) for factors in self.weights.values()
        )
        return max([0.0, *ups, *(float(bias.abs().max()) for bias in self.biases.values())])

    def save(self, path: Path) -> None:
        safetensors.torch.save_file(dict(self._tensors()), path)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            tensors = safetensors.torch.load_file(path)
            layers = [key.removesuffix(".up") for key in tensors if key.endswith(".up")]
            weights = {
                layer: LayerFactors(*(tensors[f"{layer}.{part}"] for part in LayerFactors._fields)) for layer in layers
            }
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} is missing or damaged ({error}). Deploy it again with --lora.") from error
        return cls(weights, {key.removesuffix(".bias"): x for key, x in tensors.items() if key.endswith(".bias")})

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for layer, factors in self.weights.items():
            yield from ((f"{layer}.{part}", x) for part, x in factors._asdict().items())
        yield from ((f"{layer}.bias", x) for layer, x in self.biases.items())


def _is_low_rank(delta: Delta) -> bool:
    return isinstance(delta, LowRank) or (isinstance(delta, Whole) and delta.shape[0] <= _FEW_ROWS)


def _checked(source: Source) -> Tensor:
    matrix(source)  # Raises InputError for NaN or Inf.
    return source.read().flatten(1)
