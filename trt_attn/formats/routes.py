"""Calls that hold more than a graph can take: integers that vary, complex tensors, objects, and caches to update."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from trt_attn.formats.module_call import ModuleCall
from trt_attn.formats.nested import Value
from trt_attn.formats.schema import Schema


class Route(Schema):
    """How a call reaches a graph that takes and returns only its tensors. Those have the graph's names here."""

    call: ModuleCall  # with its arguments as `plain` gives them
    sizes: list[str] = []  # the paths of the integers that vary
    updates: dict[str, Value] = {}  # what each argument that the call changes holds afterwards
    blocks: dict[str, Value] = {}  # for a run of blocks, what each block returns


def plain(arguments: Mapping[str, Any], sizes: Collection[str] = ()) -> dict[str, Any]:
    """The arguments as real tensors, constants, lists and dicts.

    An integer whose path is in `sizes` becomes a tensor of that length, so that it
    is a dynamic dimension like any other.
    """

    def converted(path: str, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_complex():
            return torch.view_as_real(value.resolve_conj())
        if path in sizes and type(value) is int and value > 0:
            return torch.zeros(value, dtype=torch.int32)
        return value

    return opened(arguments, converted)


def opened(arguments: Mapping[str, Any], convert: Callable[[str, Any], Any] = lambda _, leaf: leaf) -> dict[str, Any]:
    """A copy of the arguments' containers, with a dict for each object and a tuple for each slice."""
    contents = {name: vars(value) if _is_object(value) else value for name, value in arguments.items()}
    return {name: _mapped(name, value, convert, lambda *ends: ends) for name, value in contents.items()}


def restored(arguments: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The inverse of `plain`: a copy of `arguments` that holds `tensors`, which are keyed by path."""

    def converted(path: str, value: Any) -> Any:
        if path not in tensors:
            return value
        if isinstance(value, int):
            return tensors[path].shape[0]
        return torch.view_as_complex(tensors[path]) if value.is_complex() else tensors[path]

    result = {}
    for name, value in arguments.items():
        if _is_object(value):
            result[name] = copy.copy(value)
            vars(result[name]).update(_mapped(name, vars(value), converted, slice))
        else:
            result[name] = _mapped(name, value, converted, slice)
    return result


def overwrite(argument: Any, content: Any) -> Any:
    """Make the lists, dicts and object in `argument` hold `content`, in place. Returns what takes its place."""
    if isinstance(argument, list | tuple) and isinstance(content, list | tuple):
        items = [overwrite(old, new) for old, new in zip(chain(argument, repeat(None)), content, strict=False)]
        if isinstance(argument, tuple):
            return tuple(items)
        argument[:] = items
    elif (isinstance(argument, dict) or _is_object(argument)) and isinstance(content, dict):
        entries = argument if isinstance(argument, dict) else vars(argument)
        updated = {key: overwrite(entries.get(key), new) for key, new in content.items()}
        entries.clear()
        entries.update(updated)
    else:
        return content
    return argument


def leaves(values: Mapping[str, Any]) -> dict[str, Any]:
    """Each tensor and constant by its path, like `feat_cache.3`. An empty container counts as a constant."""

    def walk(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping | list | tuple) and len(value):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from walk(f"{path}.{key}", item)
        else:
            yield path, value

    return dict(pair for name, value in values.items() for pair in walk(name, value))


def kind_of(arguments: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    """What a graph fixes of a call's plain arguments: each constant, and which of them are tensors."""
    found = leaves(arguments).items()
    return frozenset((path, "tensor" if isinstance(value, Tensor) else repr(value)) for path, value in found)


def _is_object(value: Any) -> bool:
    """Whether `value` only holds attributes, as a layer's K/V cache does."""
    is_container = isinstance(value, Tensor | Mapping | list | tuple | int | float | str)
    return hasattr(value, "__dict__") and not is_container and not callable(value)


def _mapped(path: str, value: Any, convert: Callable[[str, Any], Any], make_slice: Callable[..., Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(f"{path}.{key}", item, convert, make_slice) for key, item in value.items()}
    if isinstance(value, slice):
        return make_slice(*_mapped(path, (value.start, value.stop, value.step), convert, make_slice))
    if isinstance(value, list | tuple):
        items = [_mapped(f"{path}.{index}", item, convert, make_slice) for index, item in enumerate(value)]
        return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
    return convert(path, value)
