"""A module's arguments by name, and the axes of theirs that `dynamic_shapes` makes dynamic."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.export import Dim

from trt_attn.formats.module_call import Arguments

_FROM_CONFIG = ("output_attentions", "output_hidden_states", "return_dict")  # where transformers keeps their defaults


def positional_names(module: nn.Module, count: int = 0) -> list[str]:
    """The names of the arguments that `module` takes by position: at least `count`, if it takes `*args`."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
    return names + [f"argument {index}" for index in range(len(names), count)]


def by_name(module: nn.Module, arguments: Arguments) -> dict[str, Any]:
    positional, keywords = arguments
    return dict(zip(positional_names(module, len(positional)), positional, strict=False)) | keywords


def defaults_of(module: nn.Module) -> dict[str, Any]:
    """The defaults of the module's arguments that are constants."""
    parameters = inspect.signature(module.forward).parameters.values()
    defaults = {item.name: item.default for item in parameters if isinstance(item.default, int | float | str | None)}
    if hasattr(module, "config_class"):
        defaults |= {name: getattr(module.config, name, None) for name in _FROM_CONFIG if defaults.get(name) is None}
    return defaults


def marked_axes(value: Any, dynamic_shapes: Any, path: str = "") -> Iterator[tuple[str, Tensor, int, Any]]:
    """Each dynamic axis in `value`: its tensor's path, that tensor, the axis, and its name or Dim."""
    if not isinstance(dynamic_shapes, Mapping | list | tuple):
        return
    keys = value if isinstance(value, Mapping) else range(len(value)) if isinstance(value, list | tuple) else ()
    for key, item in dynamic_shapes.items() if isinstance(dynamic_shapes, Mapping) else enumerate(dynamic_shapes):
        if isinstance(value, Tensor):
            if not isinstance(item, int | None) and item != Dim.STATIC:
                yield path, value, key, item
        elif key in keys:
            yield from marked_axes(value[key], item, f"{path}.{key}" if path else str(key))


def named_axes(value: Any, dynamic_shapes: Any) -> Iterator[tuple[Tensor, int, str]]:
    """Each tensor in `value` with an axis that `dynamic_shapes` names, that axis, and its name."""
    for _, x, axis, item in marked_axes(value, dynamic_shapes):
        if isinstance(item, str | Dim):
            yield x, axis, item if isinstance(item, str) else item.__name__
