"""A graph's LoRA inputs: one flat tensor for each stage, which holds the factors of all its linear layers.

The inputs' shapes never change, so a swap only overwrites them. Zeros give the base model.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.formats.manifest import LoraSlot, Manifest
from trt_attn.lora.factors import Factors
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import LORA_PREFIX, held_inputs, spec_of

Selection = Sequence[tuple[Factors, float]]  # the adapters that are on, with their scales


def zeros_for(graph: ir.Graph) -> dict[str, Tensor]:
    """The held inputs that give the plain model: no LoRA, and dense attention."""
    specs = {str(value.name): spec_of(value) for value in held_inputs(graph)}
    return {name: torch.zeros(int(shape[0]), dtype=dtypes.TORCH[dtype]) for name, (dtype, shape) in specs.items()}


@dataclass(frozen=True)
class LoraInputs:
    slots: dict[str, list[LoraSlot]]  # for each input
    max_rank: int
    dtype: torch.dtype

    @classmethod
    def of(cls, manifest: Manifest) -> "LoraInputs | None":
        """What the whole model takes: every linear layer's factors, whether it is in a graph or in PyTorch."""
        inputs, component = cls.of_graph(manifest), manifest.source.component
        if inputs is None or component is None:
            return inputs
        shapes = component.lora_layers.items()
        return replace(inputs, slots={"": [LoraSlot(layers={path: rows}, columns=k) for path, (rows, k) in shapes]})

    @classmethod
    def of_graph(cls, manifest: Manifest) -> "LoraInputs | None":
        if not (max_rank := manifest.options.max_lora_rank):
            return None
        slots = {LORA_PREFIX + stage.path: stage.lora for stage in manifest.stages if stage.lora}
        return cls(slots, max_rank, dtypes.TORCH[manifest.options.dtype])

    @property
    def layers(self) -> set[str]:
        return {layer for slots in self.slots.values() for slot in slots for layer in slot.layers}

    def misfit(self, factors: Factors) -> str | None:
        """A layer of `factors` that this graph lacks or has in another shape, if any. They may be another graph's."""
        slots = (slot for slots in self.slots.values() for slot in slots)
        shapes = {layer: (rows, slot.columns) for slot in slots for layer, rows in slot.layers.items()}
        for layer in factors.weights.keys() | factors.biases.keys():
            rows, columns = shapes.get(layer, (0, 0))
            weight, bias = factors.weights.get(layer), factors.biases.get(layer)
            if weight and (len(weight.up) != rows or weight.down.shape[1] > columns):
                return layer
            if bias is not None and len(bias) != rows:
                return layer
        return None

    def check(self, selection: Selection, what: str) -> None:
        """Raise InputError if the selected adapters overflow or exceed the rank. `what` names them in the message."""
        ranks = Counter[str]()
        largest = torch.finfo(self.dtype).max
        for factors, scale in selection:
            for layer, weight in factors.weights.items():
                ranks[layer] += len(weight.down)
            if abs(scale) * factors.largest > largest:
                raise InputError(
                    f"{what} would overflow {dtypes.name_of(self.dtype)} at the scale {scale:g}. Lower it."
                )
        for layer, rank in ranks.most_common(1):
            if rank > self.max_rank:
                raise InputError(
                    f"{what} would need rank {rank} in {layer}, but the bundle takes {self.max_rank}. "
                    f"Use fewer at once, or export with --max-lora-rank {rank}."
                )

    def packed(self, selection: Selection, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Yield each input's name and tensor, one at a time, so that a swap takes little extra memory."""
        for name, slots in self.slots.items():
            sizes = [size for slot in slots for size in slot.sizes(self.max_rank)]
            packed = torch.zeros(sum(sizes), dtype=self.dtype, device=device)
            parts = iter(packed.split(sizes))
            for slot in slots:
                self._fill(slot, selection, *(next(parts).view(shape) for shape in slot.shapes(self.max_rank)))
            yield name, packed

    def _fill(self, slot: LoraSlot, selection: Selection, down: Tensor, up: Tensor, bias: Tensor) -> None:
        row = 0
        for index, (layer, height) in enumerate(slot.layers.items()):
            rows = slice(row, row + height)
            row = rows.stop
            used = index * self.max_rank
            for factors, scale in selection:
                if weight := factors.weights.get(layer):
                    ranks = slice(used, used + len(weight.down))
                    used = ranks.stop
                    down[ranks, : weight.down.shape[1]] = weight.down.to(down.device)
                    up[ranks, rows] = weight.up.to(up.device).float().T * (scale * float(weight.strength))
            if biases := [scale * factors.biases[layer] for factors, scale in selection if layer in factors.biases]:
                bias[rows] = torch.stack(biases).sum(0).to(bias.device)
