"""Decides whether two blocks compute the same on their own weights. In doubt, they do not."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

PLAIN = (type(None), bool, int, float, str)
SYMBOLIC = (torch.SymInt, torch.SymFloat)
_MODULE_INTERNALS = {*vars(nn.Module()), "forward"} - {"training"}

Attribute = tuple[str, str]  # the path of a module within its block, and the attribute's name


def layouts_of(model: nn.Module, blocks: Mapping[str, nn.Module], streamed: Container[str]) -> dict[str, list[Any]]:
    """For each block, its layers and tensors. `streamed` names the weights; any other tensor counts by its values."""
    uses = Counter(id(x) for _, x in _tensors_of(model))

    def layout(path: str, block: nn.Module) -> Iterator[Any]:
        for name, module in block.named_modules(remove_duplicate=False):
            # A block's own hooks run outside its `forward`. Other added code may depend on which module it is given.
            has_added_code = "forward" in vars(module) or (module is not block and _has_hooks(module))
            yield name, type(module), vars(module).keys() - _MODULE_INTERNALS, has_added_code and id(module)
        for name, x in _tensors_of(block):
            is_tied = uses[id(x)] > 1  # A trace knows such a weight by only one of its names.
            yield name, x.dtype, x.shape, (is_tied and id(x)) if f"{path}.{name}" in streamed else x.tolist()

    return {path: list(layout(path, block)) for path, block in blocks.items()}


def _tensors_of(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]


def _has_hooks(module: nn.Module) -> bool:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    # transformers gives every layer a hook that only records outputs.
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


@dataclass
class Reads:
    """The attributes that a call of a block read, as they were then."""

    values: dict[Attribute, Any]
    has_writes: bool = False  # whether the call changed an attribute

    def hold_for(self, block: nn.Module) -> bool:
        return all(
            _snapshot(vars(block.get_submodule(path)).get(name), block) == value
            for (path, name), value in self.values.items()
        )


@contextmanager
def recording_reads(block: nn.Module) -> Iterator[Reads]:
    reads, before = Reads({}), _attributes_of(block)
    paths = defaultdict(list)  # by each module's `__dict__`, which the tracer's proxy for that module shares
    for path, module in block.named_modules(remove_duplicate=False):
        paths[id(vars(module))].append(path)

    def read(module: nn.Module, name: str) -> Any:
        value, own = object.__getattribute__(module, name), object.__getattribute__(module, "__dict__")
        if name in own and name not in _MODULE_INTERNALS:
            for path in paths.get(id(own), ()):
                if (path, name) not in reads.values:
                    reads.values[path, name] = _snapshot(value, block)
        return value

    with mock.patch.object(nn.Module, "__getattribute__", read):
        yield reads
    reads.has_writes = _attributes_of(block) != before or not reads.hold_for(block)


def _attributes_of(block: nn.Module) -> dict[Attribute, Any]:
    return {
        (path, name): _identity(value)
        for path, module in block.named_modules()
        for name, value in vars(module).items()
        if name not in _MODULE_INTERNALS
    }


def _identity(value: Any) -> tuple[int, Any]:
    """Equal only for the same object. It holds the object, so that no other can get its id."""
    return id(value), value


def _snapshot(attribute: Any, block: nn.Module) -> Any:
    """Equal for two attributes that are the same to a trace, such as each layer's own processor.

    It is a copy, since an object that the blocks share may change between their calls.
    """
    seen: dict[int, int] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, PLAIN + SYMBOLIC):
            return type(value), str(value)
        if isinstance(value, nn.Parameter) or (isinstance(value, nn.Module) and _tensors_of(value)):
            return _identity(value), id(block)  # Weights that a block only refers to must not be taken for its own.
        if isinstance(value, Tensor):
            return _identity(value), value.is_inference() or value._version
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
        if isinstance(value, list | tuple | set):
            return type(value), [copied(item) for item in value]
        if isinstance(value, dict):
            return type(value), [(copied(key), copied(item)) for key, item in value.items()]
        if isinstance(value, partial):  # such as transformers' GELU
            return partial, copied(value.func), copied(value.args), copied(value.keywords)
        is_code = inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, type)
        return _identity(value) if is_code or not hasattr(value, "__dict__") else (type(value), copied(vars(value)))

    return copied(attribute)
