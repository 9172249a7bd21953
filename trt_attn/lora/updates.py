"""How a change is merged into one of the model's tensors, a run of rows at a time, in fp32."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_attn.lora.deltas import Delta, matrix
from trt_attn.lora.source import Source

Spans = Sequence[tuple[int, int]]  # the rows of a delta that are one tensor's, in that tensor's order
# Takes some rows with the earlier updates merged, the same rows without them, and their slice. Returns the new rows.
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
    columns: int  # of the tensor. A narrower delta leaves the last columns unchanged.
    strength: float  # alpha over the rank
    scale: float  # the user's

    def is_zero(self) -> bool:
        """A LoRA that was extracted from a fine-tune has a change for every tensor, even those that were frozen."""
        return type(self) is Update and self.delta.is_zero()

    def changes(self, spans: Spans | None = None) -> Callable[[slice], Tensor]:
        """Return a function from a slice of the tensor's rows to those rows of `strength * delta`."""
        read = self.delta.load()
        rows = row_numbers(spans or self.spans)
        padding = self.columns - self.delta.shape[1]

        def at(place: slice) -> Tensor:
            change = read(rows[place]).mul_(self.strength)
            return torch.nn.functional.pad(change, (0, padding)) if padding else change

        return at

    def start(self, read_base: BaseReader) -> Merge:
        """Load the update's tensors, and return the function that merges it into a run of rows."""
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
        changes = self.changes()
        magnitudes = matrix(self.magnitudes).view(-1, 1)[row_numbers(self.spans)]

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
        changes = self.changes()
        magnitudes = matrix(self.magnitudes).flatten()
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
            changes = self.changes(spans)
            done = 0
            for run in read_base(name):
                place = slice(done, done + len(run))
                done = place.stop
                squares += (run.flatten(1) + changes(place)).square().sum(0)
        return squares.sqrt()


def _ratio(magnitudes: Tensor, norms: Tensor) -> Tensor:
    return magnitudes / norms.clamp(min=1e-30)  # A row of zeros stays zero.
