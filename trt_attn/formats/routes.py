"""Calls that hold more than a graph can take: integers that vary, complex tensors, objects, and caches to update."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.families.block_runs import is_object
from trt_attn.formats.left_out import LeftOut
from trt_attn.formats.module_call import ModuleCall
from trt_attn.formats.nested import Value, decoded
from trt_attn.formats.schema import Schema

UNCHANGED = LeftOut("unchanged")  # stands in an update for a size that the call leaves as it is
CLASS = "__class__"  # the key for an object's class, in the dict that stands for the object
_classes: dict[str, type] = {}  # of the objects that this process has opened


class Route(Schema):
    """How a call reaches a graph that takes and returns only its tensors. Those have the graph's names here."""

    call: ModuleCall  # with its arguments as `plain` gives them
    sizes: list[str] = []  # the paths of the integers that vary
    updates: dict[str, Value] = {}  # what each argument that the call changes holds afterwards
    blocks: dict[str, Value] = {}  # for a run of blocks, what each block returns
    complex: list[str] = []  # the paths of the complex tensors

    def arguments_for(self, feed: Mapping[str, Tensor]) -> dict[str, Any]:
        """The call's arguments by name, for those inputs of the graph. Every container and object is new."""

        def converted(path: str, value: Any) -> Any:
            if path in self.sizes:
                return len(value)
            return torch.view_as_complex(value) if path in self.complex else value

        arguments = {name: decoded(value, feed.__getitem__) for name, value in self.call.arguments.items()}
        return closed(opened(arguments, converted))

    def outputs(self, result: Any, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        """The tensors of a call's result, and those that its `arguments` hold afterwards, by the graph's names."""
        if self.blocks:  # A run's graph leaves out the results that nothing uses.
            result = {name: result[name] for name in decoded(self.call.result, str)}
        found, after = self.call.outputs(result), opened(arguments)
        for name, content in self.updates.items():
            found |= self.call.model_copy(update={"result": content}).outputs(after[name])
        return found

    def cached(self) -> set[str]:
        """The graph's inputs and outputs that an object holds between calls, as a layer's K/V cache does."""
        names: set[str] = set()
        for contents in (self.call.arguments, self.updates):
            found = leaves({name: decoded(value, lambda tensor: {tensor}) for name, value in contents.items()})
            names.update(*(found[path] for path in in_objects(found) if isinstance(found[path], set)))
        return names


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
    """A copy of the arguments' containers, with a dict for each slice and each object. An object in another stays."""
    return {name: _mapped(name, value, convert, False) for name, value in arguments.items()}


def closed(value: Any) -> Any:
    """The inverse of `opened`, with new objects. Raises InputError if the class of one is not imported."""
    if isinstance(value, list | tuple):
        return _like(value, [closed(item) for item in value])
    if not isinstance(value, Mapping):
        return value
    entries = {key: closed(item) for key, item in value.items() if key != CLASS}
    if CLASS not in value:
        return entries
    module, _, name = value[CLASS].partition(":")
    if not isinstance(kind := _classes.get(value[CLASS]) or getattr(sys.modules.get(module), name, None), type):
        raise InputError(f"The bundle's call has a {name}, which {module} lacks here. Export it again.")
    if kind is slice:
        return slice(*entries.values())
    instance: Any = kind.__new__(kind)  # type: ignore[call-overload]
    instance.__dict__.update(entries)
    return instance


def in_objects(found: Mapping[str, Any]) -> list[str]:
    """Among the `leaves` of opened arguments, the paths of those that are inside an object. A slice is not one."""
    objects = (path for path, kind in found.items() if path.endswith(f".{CLASS}") and kind != "builtins:slice")
    prefixes = tuple(path.removesuffix(CLASS) for path in objects)
    return [path for path in found if path.startswith(prefixes)]


def restored(arguments: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The inverse of `plain`: a copy of `arguments` that holds `tensors`, which are keyed by path."""

    def converted(path: str, value: Any) -> Any:
        if path not in tensors:
            return value
        if isinstance(value, int):
            return tensors[path].shape[0]
        return torch.view_as_complex(tensors[path]) if value.is_complex() else tensors[path]

    return closed(opened(arguments, converted))


def overwrite(argument: Any, content: Any) -> Any:
    """Make the lists, dicts and object in `argument` hold `content`, in place. Returns what takes its place."""
    if isinstance(content, LeftOut):
        return argument
    if isinstance(argument, list | tuple) and isinstance(content, list | tuple):
        items = [overwrite(old, new) for old, new in zip(chain(argument, repeat(None)), content, strict=False)]
        if isinstance(argument, tuple):
            return tuple(items)
        argument[:] = items
    elif (isinstance(argument, dict) or is_object(argument)) and isinstance(content, dict):
        entries = argument if isinstance(argument, dict) else vars(argument)
        updated = {key: overwrite(entries.get(key), new) for key, new in content.items() if key != CLASS}
        entries.clear()
        entries.update(updated)
    else:
        return closed(content)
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


def _mapped(path: str, value: Any, convert: Callable[[str, Any], Any], is_in_object: bool) -> Any:
    if isinstance(value, slice) or (is_object(value) and not is_in_object):
        _classes[name := f"{type(value).__module__}:{type(value).__qualname__}"] = type(value)
        ends = {key: getattr(value, key) for key in ("start", "stop", "step")} if isinstance(value, slice) else None
        return {CLASS: name} | _mapped(path, ends or vars(value), convert, True)
    if isinstance(value, Mapping):
        return {key: _mapped(f"{path}.{key}", item, convert, is_in_object) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return _like(value, [_mapped(f"{path}.{at}", item, convert, is_in_object) for at, item in enumerate(value)])
    return convert(path, value)


def _like(sequence: list[Any] | tuple[Any, ...], items: list[Any]) -> Any:
    return items if isinstance(sequence, list) else getattr(sequence, "_make", tuple)(items)
