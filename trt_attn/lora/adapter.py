"""An adapter's tensors, as updates to a model's. Its factors are read only when an update is used."""

import logging
import math
from collections.abc import Mapping
from typing import Any, Self

from trt_attn.errors import InputError
from trt_attn.families import naming
from trt_attn.lora import keys
from trt_attn.lora.changes import Change, changes_of
from trt_attn.lora.file import LoraFile
from trt_attn.lora.settings import Settings
from trt_attn.lora.targets import Target
from trt_attn.lora.updates import KohyaDora, Replacement, Spans, Update

log = logging.getLogger(__name__)

_SAME = 0.02  # the relative distance within which two copies of an update differ only by rounding


class Adapter:
    """The updates that some of a file's layers make to one model. Raises InputError for a change that does not fit."""

    def __init__(self, file: LoraFile, layers: keys.Layers, settings: Settings, target: Target, scale: float) -> None:
        self.file, self.settings, self.scale = file, settings, scale
        self.shapes, self._target = target.shapes, target
        self.updates: dict[str, list[Update]] = {}  # for each tensor
        self.left_out: list[str] = []  # a sibling model's changes, by the file's names
        self.lacking_alpha: set[str] = set()  # tensors whose factors have no alpha, in a file where others have one
        self.roles = {role for parts in layers.values() for role in parts}
        for (_, layer), parts in layers.items():
            self._add_layer(layer, parts)

    @classmethod
    def of_transformer(cls, file: LoraFile, target: Target, scale: float = 1.0) -> Self:
        """The transformer's share of the file, which is empty if all its keys are for text encoders."""
        layers = keys.transformer_layers(file.tensors)
        has_changes = any(parts.keys() - {"weight", "bias"} for parts in layers.values())
        if not has_changes and not keys.text_encoder_layers(file.tensors):
            raise InputError(f"{file.label} has nothing for the transformer. Leave it out, or pass another LoRA.")
        adapter = cls(file, layers, file.settings(), target.for_keys(file.tensors), scale)
        if left_out := adapter.left_out:
            if not adapter.updates:
                raise InputError(
                    f"{file.label} changes only layers that this model lacks, such as {left_out[0]}. "
                    "Use a LoRA that was trained for it."
                )
            log.warning(
                "This model has no place for %d changes in %s, such as %s. They are for a sibling model's layers.",
                *(len(left_out), file.label, left_out[0]),
            )
        return adapter

    @property
    def text_encoder_keys(self) -> list[str]:
        return self.file.text_encoder_keys

    def _add_layer(self, layer: str, parts: keys.Parts) -> None:
        targets = self._target.layers(layer)
        layer_updates = dict[str, list[Update]]()
        for change in changes_of(parts):
            names = {self._tensor_of(target, change.to_bias): rows for target, rows in targets.items()}
            if not (problem := self._misfit(change, names)):
                height = change.delta.shape[0]
                spans = {
                    name: [(int(start * height), int(stop * height)) for start, stop in rows]
                    for name, rows in names.items()
                }
                for name in spans:
                    layer_updates.setdefault(name, []).append(self._update(change, layer, name, spans))
            elif self._target.is_siblings(layer):
                self.left_out.append(change.origin.name)
            elif names.keys() & self.shapes.keys() or change.kind is not Update or not change.delta.is_zero():
                raise InputError(f"{change.origin} {problem}. Use a LoRA that was trained for this model.")
        if "alpha" in self.roles and "alpha" not in parts:
            self.lacking_alpha |= layer_updates.keys()
        for name, updates in layer_updates.items():
            self.updates[name] = _one_of(self.updates[name], updates) if name in self.updates else updates

    def _tensor_of(self, layer: str, is_bias: bool) -> str:
        """The name of the layer's tensor. A modulation table is a tensor of its block, so its name has no suffix."""
        return f"{layer}.bias" if is_bias else layer if layer in self.shapes else f"{layer}.weight"

    def _misfit(self, change: Change, names: Mapping[str, naming.Rows]) -> str | None:
        """Why the change does not fit the named tensors, or None if it fits."""
        if not names or not names.keys() <= self.shapes.keys():
            return f"matches no {'bias' if change.to_bias else 'linear layer'} of this model"
        height, width = change.delta.shape
        for name, shares in names.items():
            rows, *rest = self.shapes[name]
            any_width = name == self._target.resizable_input and change.kind is not Replacement
            fits_rows = sum(stop - start for start, stop in shares) * height == rows
            if not (fits_rows and (any_width or width == math.prod(rest))):
                return f"gives a change of {[height, width]}, which does not fit {name} of {[rows, *rest]}"
        return None

    def _update(self, change: Change, layer: str, name: str, spans: Mapping[str, Spans]) -> Update:
        height, width = change.delta.shape
        extra = list[Any]()
        columns = max(width, math.prod(self.shapes[name][1:]))
        strength = self.settings.strength(layer, change.factors.rank, change.alpha) if change.factors else 1.0
        if magnitudes := change.magnitudes:
            # LyCORIS stores the columns' lengths as one row.
            by_column = change.kind is KohyaDora and magnitudes.shape[:1] != (height,)
            if math.prod(magnitudes.shape) != (columns if by_column else height):
                raise InputError(
                    f"{magnitudes} has shape {list(magnitudes.shape)}, expected a length for each row or column of "
                    f"{[height, columns]}. Download the LoRA again."
                )
            extra = [magnitudes, spans if by_column else None] if change.kind is KohyaDora else [magnitudes]
        return change.kind(change.origin, change.delta, spans[name], columns, strength, self.scale, *extra)


def _one_of(first: list[Update], second: list[Update]) -> list[Update]:
    """Choose between the updates of a layer that the file names in two ways.

    Training on fused projections leaves the factors of the separate projections at zero.
    """
    if all(update.is_zero() for update in first):
        return second
    if all(update.is_zero() for update in second) or _agree(first, second):
        return first
    raise InputError(
        f"{first[0].origin} and {second[0].origin.name} are two namings of one layer, with different "
        "updates, and loaders disagree on which counts. Save the file with only the keys that you mean."
    )


def _agree(first: list[Update], second: list[Update]) -> bool:
    """Whether the two lists of updates are the same, judged by a sample of rows spread from first to last."""
    if [(type(update), update.columns) for update in first] != [(type(update), update.columns) for update in second]:
        return False
    rows = slice(None, None, 1 + sum(stop - start for start, stop in first[0].spans) // 64)
    pairs = ((ours.changes()(rows), theirs.changes()(rows)) for ours, theirs in zip(first, second, strict=True))
    return all((ours - theirs).norm() <= _SAME * ours.norm() for ours, theirs in pairs)
