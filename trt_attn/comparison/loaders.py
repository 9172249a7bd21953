"""Gives PyTorch's side the weights that diffusers' and PEFT's own loaders would, so that it can show a wrong export.

Their loaders hold a whole model in memory. So here they get stand-ins for the weights, and merge a layer at a time.
"""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.checkpoint.lora import Lora
from trt_attn.families import Family, ip_adapter
from trt_attn.formats.tensor_files import Stored, Weight
from trt_attn.lora.adapter import Adapter
from trt_attn.lora.deltas import Delta, RowReader, Whole
from trt_attn.lora.updates import KohyaDora, PeftDora, Replacement, Update

_ADAPTER = "default"
_ROW_BITS = 32
# diffusers joins these layers for a LoKr, which cannot be split.
_FUSED = {"to_qkv": ("to_q", "to_k", "to_v"), "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj")}


def as_loaded_by_diffusers(checkpoint: Checkpoint, family: Family) -> tuple[Checkpoint, list[str]]:
    """Return the checkpoint as diffusers would load it, and notes on whatever still relies on the exporter's reader."""
    notes: list[str] = []
    if checkpoint.original_tensors:
        try:
            converted = _renamed(checkpoint.original_tensors, family)
            converted |= {
                name: weight for name, weight in checkpoint.tensors.items() if ip_adapter.index_of(name) is not None
            }
        except Exception as error:  # diffusers' converters raise whatever a missing key leads to.
            converted, reason = {}, f"cannot convert {checkpoint.path.name} ({_brief(error)})"
        else:
            converted = {name: weight for name, weight in converted.items() if name in checkpoint.tensors}
            reason = (
                f"converts only {len(converted)} of the {len(checkpoint.tensors)} tensors of {checkpoint.path.name}"
            )
        if len(converted) < len(checkpoint.tensors):
            notes.append(f"diffusers {reason}, so a fault in the exporter's renaming would not show.")
        padded = {name: replace(weight, padding=checkpoint.tensors[name].padding) for name, weight in converted.items()}
        checkpoint = replace(checkpoint, tensors=checkpoint.tensors | padded)

    updates: dict[str, list[Update]] = {}
    for lora, adapter in zip(checkpoint.loras, checkpoint.adapters, strict=True):
        try:
            merged, reason = _merged_by_peft(lora, adapter, checkpoint, family), "skip or misread them"
        except Exception as error:
            merged, reason = {}, f"cannot read it ({_brief(error)})"
        if shared := adapter.updates.keys() - merged.keys():
            notes.append(
                f"For {len(shared)} of the {len(adapter.updates)} tensors that {lora.path.name} changes, "
                f"a fault in the exporter's merge would not show: diffusers and PEFT {reason}."
            )
        for name in adapter.updates | merged:
            exporter_updates = adapter.updates.get(name, [])
            rescales_earlier = name in updates and any(isinstance(update, PeftDora) for update in exporter_updates)
            updates[name] = updates.get(name, []) + (
                [merged[name]] if name in merged and not rescales_earlier else exporter_updates
            )
    return replace(checkpoint, updates=updates), notes


def _renamed(stored: dict[str, Stored], family: Family) -> dict[str, Weight]:
    """Run diffusers' converter on a label for each row. Its splits, joins and renames then show where each row goes."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    tensors = list(stored.values())
    labels = {key: (index << _ROW_BITS) + torch.arange(x.shape[0]) for index, (key, x) in enumerate(stored.items())}
    if not labels.keys() >= {name for name in family.model().state_dict() if ip_adapter.index_of(name) is None}:
        if family.class_name not in SINGLE_FILE_LOADABLE_CLASSES:
            raise NotImplementedError(f"it has no converter for {family.class_name}")
        convert = SINGLE_FILE_LOADABLE_CLASSES[family.class_name]["checkpoint_mapping_fn"]
        with _AnyWidth():
            labels = {name: x.flatten() for name, x in convert(labels, config=vars(family.settings)).items()}

    def rows(run: Tensor) -> Stored:
        index, start = divmod(int(run[0]), 1 << _ROW_BITS)
        return tensors[index].rows(start, start + len(run))

    return {
        name: Weight(tuple(map(rows, row_labels.tensor_split((row_labels.diff() != 1).nonzero().flatten() + 1))))
        for name, row_labels in labels.items()
    }


class _AnyWidth(TorchFunctionMode):
    """diffusers' converters split a single block's packed layer at FLUX.1-dev's sizes. This keeps their proportions."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.split and not isinstance(sizes := args[1], int):
            args = args[0], [size * len(args[0]) // sum(sizes) for size in sizes], *args[2:]
        return func(*args, **(kwargs or {}))


def _merged_by_peft(lora: Lora, adapter: Adapter, checkpoint: Checkpoint, family: Family) -> dict[str, Update]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    with _quiet():
        model = _with_adapter(lora, adapter, family)
    updates = {}
    for path, layer in model.named_modules():
        if not isinstance(layer, BaseTunerLayer):
            continue
        parent, _, last = path.rpartition(".")
        paths = [f"{parent}.{name}" for name in _FUSED[last]] if last in _FUSED else [path]
        for part in ("weight", "bias") if _has_bias(layer) else ("weight",):
            delta, row = _MergedLayer(checkpoint, paths, layer, part), 0
            for name in (f"{layer_path}.{part}" for layer_path in paths):
                weight = checkpoint.tensors[name]
                rows = (row, row + weight.shape[0])
                row = rows[1]
                if not _is_misread(name, adapter.updates.get(name, []), adapter, family):
                    updates[name] = Update(weight.parts[0], delta, [rows], delta.shape[1], 1, 1)
    return updates


def _with_adapter(lora: Lora, adapter: Adapter, family: Family) -> Any:
    """The diffusers model with that adapter loaded, and no memory behind its own matrices."""
    import diffusers
    import peft

    path, scale = lora
    origin = adapter.settings.origin
    model = family.model(torch.float32)
    if origin == "header":
        raise ValueError("they do not look for settings in plain entries of the header")
    stand_ins = {name: torch.zeros(x.shape[-1:]).expand(x.shape) for name, x in model.state_dict().items()}
    model.load_state_dict(stand_ins, assign=True)
    if origin == "peft":
        peft.PeftModel.from_pretrained(model, path.parent, _ADAPTER, torch_device="cpu")
    else:
        load = partial(_loader_of(model, family), adapter_name=_ADAPTER)
        if origin == "diffusers":
            load(path.parent, weight_name=path.name)
        else:  # diffusers' converters fold alpha into the factors, which would round them in 16 bits.
            load({key: x.float() for key, x in load_file(path).items() if key not in adapter.text_encoder_keys})
    for name, weight in model.named_parameters():
        if name.endswith("qkv.base_layer.weight"):  # Joining the projections allocated real memory.
            weight.data = torch.zeros(weight.shape[-1:]).expand(weight.shape)
    diffusers.utils.peft_utils.set_weights_and_activate_adapters(model, [_ADAPTER], [scale])
    return model


def _loader_of(model: Any, family: Family) -> Any:
    """`load_lora_weights` of a pipeline that has only `model`, or the model's own loader if the pipeline has none."""
    import diffusers

    kind: Any = getattr(diffusers, next(iter({**family.pipelines, **family.edit_pipelines}), ""), None)
    if not hasattr(kind, "load_lora_weights"):
        return model.load_lora_adapter
    if issubclass(kind, diffusers.ModularPipeline):
        pipe = kind()
        pipe.transformer = model
    else:  # Some constructors use the tokenizer or the VAE.
        pipe = object.__new__(kind)
        pipe.register_modules(**dict.fromkeys(kind._get_signature_keys(kind)[0]) | {"transformer": model})
    return pipe.load_lora_weights


def _has_bias(layer: Any) -> bool:
    """Whether the LoRA has a real bias. diffusers adds one to all layers if any has one, zero where it was dropped."""
    up = layer.lora_B[_ADAPTER] if hasattr(layer, "lora_B") else None
    return up is not None and up.bias is not None and bool(up.bias.any())


def _is_misread(name: str, updates: list[Update], adapter: Adapter, family: Family) -> bool:
    """Whether diffusers 0.43 is known to load this update but apply something other than what its trainer did."""
    for update in updates:
        key = update.origin.name
        drops_part = isinstance(update, KohyaDora | Replacement) or (
            isinstance(update.delta, Whole) and "weight" in name
        )
        drops_alpha = "alpha" in adapter.roles and key.startswith("transformer.") and ".lora_up." in key
        borrows_alpha = key.startswith("transformer.") and ".lora_B." in key and name in adapter.lacking_alpha
        keeps_halves = family.class_name == "Flux2Transformer2DModel" and "adaLN_modulation" in key
        if drops_part or drops_alpha or borrows_alpha or keeps_halves:
            return True
    return False


@dataclass
class _MergedLayer(Delta):
    """What PEFT's `merge` adds to one parameter of a layer."""

    checkpoint: Checkpoint
    paths: list[str]  # of the layers whose rows are stacked in this one
    layer: Any
    part: str

    @property
    def shape(self) -> tuple[int, int]:
        shapes = [self.checkpoint.tensors[f"{path}.{self.part}"].shape for path in self.paths]
        return sum(shape[0] for shape in shapes), math.prod(shapes[0][1:])

    def load(self) -> RowReader:
        base = self.layer.get_base_layer()
        stand_ins = dict(base.named_parameters())
        try:
            with torch.inference_mode(False), torch.no_grad():
                for part in stand_ins:
                    runs = (run for path in self.paths for run in self.checkpoint.base_runs(f"{path}.{part}"))
                    setattr(base, part, nn.Parameter(torch.cat(list(runs)).float(), requires_grad=False))
                before = getattr(base, self.part).clone()
                self.layer.merge()
                change = before.neg_().add_(getattr(base, self.part)).view(self.shape)
        finally:
            self.layer.merged_adapters.clear()
            for part, stand_in in stand_ins.items():
                setattr(base, part, stand_in)
        return lambda rows: change[rows]


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the loaders, which warn of the text encoders that this pipeline lacks, and repeat our own notes."""
    logger = logging.getLogger("diffusers")
    level = logger.level
    try:
        logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100]}"
