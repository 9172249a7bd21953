"""The models that an adapter can change, and how each finds its own layers by the names in a file."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Self

from torch import nn

from trt_attn.families import Family, naming

Shapes = Mapping[str, tuple[int, ...]]

# The layers that diffusers' `fuse_qkv_projections` joins, one under another.
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
# Trainers and releases of transformers nest the same encoder under different prefixes.
_WRAPPERS = re.compile(r"^((transformer|text_model|language_model|model)_)+")
_ENCODER_RENAMES = {
    r"self_attn_to_(q|k|v|out)$": r"self_attn_\1_proj",  # diffusers once saved CLIP's so.
    r"aggregate_embed$": "text_proj_in",  # This and the next are the original names in LTX-2's connectors.
    r"embeddings_connector_transformer_1d_blocks": "connector_transformer_blocks",
}


class Target(ABC):
    shapes: Shapes  # of its tensors
    resizable_input = ""  # the weight that takes a change of any width

    @abstractmethod
    def layers(self, name: str) -> naming.Layers:
        """The layers that a file means by `name`, each with its rows of the change. The model may lack them."""

    def for_keys(self, keys: Collection[str]) -> Self:
        """The target as a file with those keys names it. Trainers differ in how they pack some layers."""
        return self

    def is_siblings(self, name: str) -> bool:
        """Whether a known sibling model has the layer `name`, which this model lacks or has in another shape."""
        return False


class TransformerTarget(Target):
    def __init__(self, family: Family, shapes: Shapes | None = None) -> None:
        """`shapes` defaults to those of the family's model."""
        self.shapes = shapes or {name: tuple(x.shape) for name, x in family.model().state_dict().items()}
        self.resizable_input, self._family = family.resizable_input, family
        self._names = family.names_for(self.shapes)
        self._own = {naming.flat(layer): layer for layer in (name.removesuffix(".weight") for name in self.shapes)}

    def layers(self, name: str) -> naming.Layers:
        flat = naming.flat(name)
        if flat in self._own:
            return naming.split({self._own[flat]: 1})
        if flat.endswith("linear1_qkv"):  # Only the attention's share of a single block's packed layer.
            return naming.split(dict.fromkeys(list(self.layers(flat.removesuffix("_qkv")))[:3], 1))
        for fused, parts in _FUSED.items():
            joined = [flat.removesuffix(fused) + part for part in parts]
            if flat.endswith(f"_{fused}") and all(part in self._own for part in joined):
                return naming.split({self._own[part]: self.shapes[f"{self._own[part]}.weight"][0] for part in joined})
        return naming.diffusers_layers(self._names, name) or {}

    def for_keys(self, keys: Collection[str]) -> Self:
        target = copy.copy(self)
        target._names = self._family.names_for(self.shapes, keys)
        return target

    def is_siblings(self, name: str) -> bool:
        return any(re.search(pattern, naming.flat(name)) for pattern in self._family.sibling_layers)


class EncoderTarget(Target):
    """A text encoder, which may already have PEFT's layers around its own."""

    def __init__(self, model: nn.Module) -> None:
        shapes = {name: tuple(x.shape) for name, x in model.named_parameters(remove_duplicate=False)}
        linears = {path: module for path, module in model.named_modules() if isinstance(module, nn.Linear)}
        # A quantised layer's weight has a packed shape.
        shapes |= {f"{path}.weight": (linear.out_features, linear.in_features) for path, linear in linears.items()}
        self.shapes = {name.replace(".base_layer", ""): shape for name, shape in shapes.items() if ".lora_" not in name}
        self.linear_layers = {path.removesuffix(".base_layer") for path in linears if ".lora_" not in path}
        self._own = {self._plain(layer): layer for layer in (name.removesuffix(".weight") for name in self.shapes)}

    def layers(self, name: str) -> naming.Layers:
        layer = self._own.get(self._plain(name))
        return naming.split({layer: 1}) if layer else {}

    @staticmethod
    def _plain(name: str) -> str:
        name = _WRAPPERS.sub("", naming.flat(name))
        for pattern, replacement in _ENCODER_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        return name
