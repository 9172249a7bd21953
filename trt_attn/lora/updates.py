"""How a change is merged into one of the model's tensors, a run of rows at a time, in fp32."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_attn.lora.deltas import Delta, matrix
from trt_attn.lora.source import Source

Spans = Sequence[tuple[int, int]]  # the rows of a delta that are one tensor's, in that tensor's order
# From some rows with the earlier updates merged, the same rows without them, and their place, to the new rows.
Merge = Callable[[Tensor, Tensor, slice], Tensor]
BaseReader = Callable[[str], Iterator[Tensor]]  # a tensor's runs of rows, without any update


def row_numbers(spans: Spans) -> Tensor:
    return torch.cat([torch.arange(*span) for span in spans])


@dataclass(frozen=True)
class Update:
    """Adds `scale * strength * delta`."""

    origin: Source  # one of its tensors, for messages
    delta: Delta
    spans: Spans
    columns: int  # of the tensor. A narrower delta leaves the last ones as they are.
    strength: float  # alpha over the rank
    scale: float  # the user's

    def is_zero(self) -> bool:
        """A LoRA that was extracted from a fine-tune has a change for every tensor, even those that were frozen."""
        return type(self) is Update and self.delta.is_zero()

    def changes(self, spans: Spans | None = None) -> Callable[[slice], Tensor]:
        """Gives rows of `strength * delta`."""
        read, rows, padding = self.delta.load(), row_numbers(spans or self.spans), self.columns - self.delta.shape[1]

        def at(place: slice) -> Tensor:
            change = read(rows[place]).mul_(self.strength)
            return torch.nn.functional.pad(change, (0, padding)) if padding else change

        return at

    def start(self, read_base: BaseReader) -> Merge:
        changes = self.changes()
        return lambda merged, _, place: merged.add(changes(place), alpha=self.scale)


class Replacement(Update):
    """The delta is the new tensor, at any scale, as in diffusers and ComfyUI."""

    def start(self, read_base: BaseReader) -> Merge:
        changes = self.changes()
        return lambda _, __, place: changes(place)


@dataclass(frozen=True)
class PeftDora(Update):
    """Each row gets a learned length. The user's scale is inside the direction, as in PEFT."""

    magnitudes: Source

    def start(self, read_base: BaseReader) -> Merge:
        changes, magnitudes = self.changes(), matrix(self.magnitudes).view(-1, 1)[row_numbers(self.spans)]

        def merge(merged: Tensor, base: Tensor, place: slice) -> Tensor:
            change = self.scale * changes(place)
            return (merged + change) * _ratio(magnitudes[place], (base + change).norm(dim=1, keepdim=True))

        return merge


@dataclass(frozen=True)
class KohyaDora(Update):
    """Each row, or each column, gets a learned length. The user's scale blends that with the base, as in ComfyUI."""

    magnitudes: Source
    columns_across: Mapping[str, Spans] | None  # for lengths of columns, the tensors that the packed layer became

    def start(self, read_base: BaseReader) -> Merge:
        changes, magnitudes = self.changes(), matrix(self.magnitudes).flatten()
        by_column = _ratio(magnitudes, self._column_norms(read_base)) if self.columns_across else None
        by_row = None if self.columns_across else magnitudes[row_numbers(self.spans), None]

        def merge(merged: Tensor, base: Tensor, place: slice) -> Tensor:
            direction = base + changes(place)
            factor = by_column if by_row is None else _ratio(by_row[place], direction.norm(dim=1, keepdim=True))
            return merged.add(direction * factor - base, alpha=self.scale)  # type: ignore[operator]

        return merge

    def _column_norms(self, read_base: BaseReader) -> Tensor:
        squares = torch.zeros(self.columns)
        for name, spans in (self.columns_across or {}).items():
            changes, done = self.changes(spans), 0
            for run in read_base(name):
                squares += (run.flatten(1) + changes(slice(done, done := done + len(run)))).square().sum(0)
        return squares.sqrt()


def _ratio(magnitudes: Tensor, norms: Tensor) -> Tensor:
    return magnitudes / norms.clamp(min=1e-30)  # A row of zeros stays that.
