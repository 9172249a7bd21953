"""Adapters' files, as updates to a model's tensors. Their factors are read only when those tensors are."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trt_attn.errors import InputError
from trt_attn.exporter import naming
from trt_attn.exporter.checkpoint.lora import keys
from trt_attn.exporter.checkpoint.lora.changes import Change, changes_of
from trt_attn.exporter.checkpoint.lora.settings import Settings
from trt_attn.exporter.checkpoint.lora.updates import KohyaDora, Replacement, Spans, Update
from trt_attn.exporter.checkpoint.tensor_files import read_header
from trt_attn.exporter.families.base import FamilyExporter
from trt_attn.formats.bundle import AnyPath

log = logging.getLogger(__name__)

_SAME = 0.02  # the relative distance within which two copies of an update differ only by rounding

LoraSpec = AnyPath | tuple[AnyPath, float]


class Lora(NamedTuple):
    path: Path
    scale: float

    @classmethod
    def parse(cls, spec: LoraSpec) -> "Lora":
        """`FILE`, `FILE:SCALE` or a pair of the two."""
        name, scale = spec if isinstance(spec, tuple) else (spec, "1")
        if not isinstance(spec, tuple) and not Path(spec).expanduser().exists() and ":" in str(spec):
            name, _, scale = str(spec).rpartition(":")
        if not (path := Path(name).expanduser()).is_file():
            raise InputError(f"The LoRA {path} is not a file. Pass a .safetensors file, as FILE or FILE:SCALE.")
        try:
            number = float(scale)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"Cannot read the scale {scale!r} of {path}; use a number, like {path.name}:0.8.")
        return cls(path, number)


class Adapter:
    """What one file does to a model of that family, whose tensors have those shapes."""

    def __init__(self, lora: Lora, family: FamilyExporter, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.lora, self._family, self._shapes = lora, family, shapes
        self._own = {naming.flat(layer): layer for layer in (name.removesuffix(".weight") for name in shapes)}
        self.updates: dict[str, list[Update]] = {}  # for each tensor
        self.left_out: list[str] = []  # what the model has no place for, by the file's names
        tensors, metadata = read_header(lora.path)
        self.settings, layers = Settings.read(lora.path, metadata), keys.by_layer(tensors)
        self.roles = {role for parts in layers.values() for role in parts}
        self.text_encoder_keys = sorted(filter(keys.is_for_text_encoder, tensors))
        if not self.roles - {"weight", "bias"}:
            raise InputError(f"{lora.path} has nothing for the transformer. Leave it out, or pass another LoRA.")
        unfit = [parts for (_, layer), parts in layers.items() if not self._add_layer(layer, parts)]
        if 2 * len(unfit) >= len(layers):
            raise InputError(
                f"{next(iter(unfit[0].values()))} matches no linear layer of this model; only "
                f"{len(layers) - len(unfit)} of the file's {len(layers)} layers do. Use a LoRA that was trained for it."
            )
        self._report(has_pefts_names=any(prefix.startswith("base_model") for prefix, _ in layers))

    def _add_layer(self, layer: str, parts: keys.Parts) -> bool:
        """Returns whether any of it fits."""
        targets, found = self._targets(layer), dict[str, list[Update]]()
        for change in changes_of(parts):
            names = {self._tensor_of(target, change.to_bias): rows for target, rows in targets.items()}
            if not (spans := self._spans(change, names)):
                self.left_out.append(change.origin.name)
            for name, target in zip(spans, targets, strict=False):
                found.setdefault(name, []).append(self._update(change, target, name, spans))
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
        return f"{layer}.bias" if is_bias else layer if layer in self._shapes else f"{layer}.weight"

    def _spans(self, change: Change, names: Mapping[str, naming.Rows]) -> dict[str, Spans]:
        """Each tensor's rows of the delta, or nothing if it has no place. Blocks of other sizes are no sibling's."""
        if not names or not names.keys() <= self._shapes.keys():
            return {}
        (height, width), spans = change.delta.shape, dict[str, Spans]()
        for name, shares in names.items():
            rows, *rest = self._shapes[name]
            spans[name] = [(int(start * height), int(stop * height)) for start, stop in shares]
            any_width = name == self._family.resizable_input and change.kind is not Replacement
            if sum(stop - start for start, stop in shares) * height != rows or not (
                any_width or width == math.prod(rest)
            ):
                if name.partition(".")[0] not in self._family.block_lists:
                    return {}
                raise InputError(
                    f"{change.origin} gives a change of {[height, width]}, which does not fit {name} of "
                    f"{[rows, *rest]}. Use a LoRA that was trained for this model."
                )
        return spans

    def _update(self, change: Change, layer: str, name: str, spans: Mapping[str, Spans]) -> Update:
        (height, width), extra = change.delta.shape, list[Any]()
        columns = max(width, math.prod(self._shapes[name][1:]))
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
        return change.kind(change.origin, change.delta, spans[name], columns, strength, self.lora.scale, *extra)

    def _report(self, has_pefts_names: bool) -> None:
        name, stated = self.lora.path.name, self.settings.alpha
        alpha = "its own alphas" if "alpha" in self.roles else "no alpha" if stated is None else f"alpha {stated}"
        log.info("Merging %s into %d tensors, at scale %g, with %s.", name, len(self.updates), self.lora.scale, alpha)
        if alpha == "no alpha" and has_pefts_names:
            log.warning(
                "%s has PEFT's names but no alpha, so alpha is taken to equal the rank. An adapter_config.json applies "
                "only to the adapter_model.safetensors beside it.",
                name,
            )
        if self.left_out:
            log.warning(
                "This model has no place for %d changes in %s, such as %s. The manifest lists them as left out.",
                *(len(self.left_out), name, self.left_out[0]),
            )
        if self.text_encoder_keys:
            log.warning(
                "%d tensors of %s are for a text encoder, such as %s, and were not applied.",
                *(len(self.text_encoder_keys), name, self.text_encoder_keys[0]),
            )


def _agree(first: list[Update], second: list[Update]) -> bool:
    """Judged by some of their rows, from the first to the last."""
    if [(type(each), each.columns) for each in first] != [(type(each), each.columns) for each in second]:
        return False
    rows = slice(None, None, 1 + sum(stop - start for start, stop in first[0].spans) // 64)
    pairs = ((ours.changes()(rows), theirs.changes()(rows)) for ours, theirs in zip(first, second, strict=True))
    return all((ours - theirs).norm() <= _SAME * ours.norm() for ours, theirs in pairs)
