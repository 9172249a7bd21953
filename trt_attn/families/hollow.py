"""A model of diffusers or transformers that holds only the weights outside the parts that were exported."""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from trt_attn.errors import InputError
from trt_attn.families.weightless import weightless_model


class ExportedLayer(nn.Module):
    """A layer whose weights are in a graph. Its parameters are empty, and only show their dtype and device."""

    path: str

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{self.path} is part of a bundle's graph, so it cannot run alone. Use the PyTorch model.")


def tensors_outside(model: nn.Module, parts: Collection[str]) -> dict[str, Tensor]:
    """The parameters and buffers that are in none of the submodules `parts`. The path "" is the whole model."""
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    prefixes = tuple(part and f"{part}." for part in parts)
    return {name: x for name, x in tensors if not name.startswith(prefixes)}


def processor_class(processor: object) -> str | None:
    """The full name of an attention processor's class, or None unless all of that class's instances act alike."""
    is_stateless = getattr(processor, "__dict__", None) == {}
    return f"{type(processor).__module__}.{type(processor).__qualname__}" if is_stateless else None


def hollow_model(
    class_name: str,
    config: Mapping[str, Any],
    dtype: torch.dtype,
    parts: Collection[str],
    outside: Mapping[str, Tensor],
) -> Any:
    """Build the model with the tensors `outside`, and with no weights in the submodules `parts`.

    Raises InputError if the class, built from `config`, has other submodules or tensors than those.
    """
    model = weightless_model(class_name, config, dtype)
    expected = tensors_outside(model, parts)
    paths = dict(model.named_modules(remove_duplicate=False))
    if differing := sorted((expected.keys() ^ outside.keys()) | ({*parts} - paths.keys())):
        raise InputError(
            f"{class_name}, built from its config, differs from the exported model in {differing[0]}. "
            "Export a model whose layers are those of its config, with this version of its library."
        )
    for name, x in outside.items():
        owner, _, attribute = name.rpartition(".")
        is_parameter = isinstance(expected[name], nn.Parameter)
        setattr(paths[owner], attribute, nn.Parameter(x, requires_grad=False) if is_parameter else x)
    for part in parts:
        for path, layer in paths[part].named_modules(prefix=part):
            _empty(layer, path)
    return model


def _empty(layer: nn.Module, path: str) -> None:
    parameters = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
    for name, x in parameters.items():
        setattr(layer, name, nn.Parameter(torch.empty(0, dtype=x.dtype), requires_grad=False))
    for name, buffer in list(layer.named_buffers(recurse=False)):
        if name not in layer._non_persistent_buffers_set:  # The constructor's values are not the checkpoint's.
            setattr(layer, name, torch.empty(0, dtype=buffer.dtype))
    # As an nn.Linear, the layer would accept a LoRA or a quantiser that the graph then ignored.
    if parameters and path and not list(layer.children()):
        layer.__class__ = ExportedLayer
        vars(layer)["path"] = path
