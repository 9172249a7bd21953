"""An adapter's tensors, as updates to a model's. Its factors are read only when an update is used."""

import math
from collections.abc import Mapping
from typing import Any

from trt_attn.errors import InputError
from trt_attn.lora import keys
from trt_attn.lora.changes import Change, changes_of
from trt_attn.lora.settings import Settings
from trt_attn.lora.source import Source
from trt_attn.lora.updates import KohyaDora, Replacement, Spans, Update
from trt_attn.models import Family, naming

_SAME = 0.02  # the relative distance within which two copies of an update differ only by rounding


class Adapter:
    """What it does to a model of that family, whose tensors have those shapes."""

    def __init__(
        self,
        tensors: Mapping[str, Source],
        settings: Settings,
        family: Family,
        shapes: Mapping[str, tuple[int, ...]],
        scale: float = 1.0,
    ) -> None:
        self.settings, self._family, self.shapes, self._scale = settings, family, shapes, scale
        self._own = {naming.flat(layer): layer for layer in (name.removesuffix(".weight") for name in shapes)}
        self.updates: dict[str, list[Update]] = {}  # for each tensor
        self.left_out: list[str] = []  # what the model has no place for, by the file's names
        self.lacking_alpha: set[str] = set()  # tensors whose factors have no alpha, in a file where others have one
        layers = keys.by_layer(tensors)
        self.roles = {role for parts in layers.values() for role in parts}
        self.text_encoder_keys = sorted(filter(keys.is_for_text_encoder, tensors))
        if not self.roles - {"weight", "bias"}:
            raise InputError(f"{settings.label} has nothing for the transformer. Leave it out, or pass another LoRA.")
        unfit = [parts for (_, layer), parts in layers.items() if not self._add_layer(layer, parts)]
        if 2 * len(unfit) >= len(layers):
            raise InputError(
                f"{next(iter(unfit[0].values()))} matches no linear layer of this model; only "
                f"{len(layers) - len(unfit)} of the file's {len(layers)} layers do. Use a LoRA that was trained for it."
            )

    def _add_layer(self, layer: str, parts: keys.Parts) -> bool:
        """Returns whether any of it fits."""
        targets, found = self._targets(layer), dict[str, list[Update]]()
        for change in changes_of(parts):
            names = {self._tensor_of(target, change.to_bias): rows for target, rows in targets.items()}
            if not (spans := self._spans(change, names)):
                self.left_out.append(change.origin.name)
            for name, target in zip(spans, targets, strict=False):
                found.setdefault(name, []).append(self._update(change, target, name, spans))
        if "alpha" in self.roles and "alpha" not in parts:
            self.lacking_alpha |= found.keys()
        for name, updates in found.items():
            if (earlier := self.updates.setdefault(name, updates)) is not updates and not _agree(earlier, updates):
                raise InputError(
                    f"{earlier[0].origin} and {updates[0].origin.name} are two namings of one layer, with different "
                    "updates, and loaders disagree on which counts. Save the file with only the keys that you mean."
                )
        return bool(found)

    def _targets(self, layer: str) -> naming.Layers:
        if name := self._own.get(naming.flat(layer)):
            return naming.split({name: 1})
        if layer.endswith("linear1_qkv"):  # Only the attention's share of a single block's packed layer.
            return naming.split(dict.fromkeys(list(self._targets(layer.removesuffix("_qkv")))[:3], 1))
        return naming.diffusers_layers(self._family.original_names, layer) or {}

    def _tensor_of(self, layer: str, is_bias: bool) -> str:
        """A table of modulations is a tensor of its block, with no suffix."""
        return f"{layer}.bias" if is_bias else layer if layer in self.shapes else f"{layer}.weight"

    def _spans(self, change: Change, names: Mapping[str, naming.Rows]) -> dict[str, Spans]:
        """Each tensor's rows of the delta, or nothing if it has no place. Blocks of other sizes are no sibling's."""
        if not names or not names.keys() <= self.shapes.keys():
            return {}
        (height, width), spans = change.delta.shape, dict[str, Spans]()
        for name, shares in names.items():
            rows, *rest = self.shapes[name]
            spans[name] = [(int(start * height), int(stop * height)) for start, stop in shares]
            any_width = name == self._family.resizable_input and change.kind is not Replacement
            if sum(stop - start for start, stop in shares) * height != rows or not (
                any_width or width == math.prod(rest)
            ):
                if not self._family.is_in_block(name):
                    return {}
                raise InputError(
                    f"{change.origin} gives a change of {[height, width]}, which does not fit {name} of "
                    f"{[rows, *rest]}. Use a LoRA that was trained for this model."
                )
        return spans

    def _update(self, change: Change, layer: str, name: str, spans: Mapping[str, Spans]) -> Update:
        (height, width), extra = change.delta.shape, list[Any]()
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
        return change.kind(change.origin, change.delta, spans[name], columns, strength, self._scale, *extra)


def _agree(first: list[Update], second: list[Update]) -> bool:
    """Judged by some of their rows, from the first to the last."""
    if [(type(each), each.columns) for each in first] != [(type(each), each.columns) for each in second]:
        return False
    rows = slice(None, None, 1 + sum(stop - start for start, stop in first[0].spans) // 64)
    pairs = ((ours.changes()(rows), theirs.changes()(rows)) for ours, theirs in zip(first, second, strict=True))
    return all((ours - theirs).norm() <= _SAME * ours.norm() for ours, theirs in pairs)
