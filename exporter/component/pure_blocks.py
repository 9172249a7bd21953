"""Shows a block that fills or reads a cache to the tracer as a function from tensors to tensors.

Such a block can then be traced once and repeated, and is a stage that `compare` and `build` can run alone.
"""

import copy
from functools import cache, wraps
from typing import Any

from torch import nn

from trt_attn.errors import InputError
from trt_attn.exporter.arguments import by_name
from trt_attn.exporter.component.calls import Call, called
from trt_attn.formats.routes import CLASS, closed, in_objects, leaves, opened, overwrite


def pure(block: nn.Module) -> nn.Module:
    """A block with the same layers, for `call_pure`."""
    twin: Any = copy.copy(block)
    twin.__class__ = _pure_class(twin.__class__)
    return twin


def call_pure(block: nn.Module, call: Call) -> Any:
    """Call a result of `pure` as the original is called. What it stores goes into the objects of `call`."""
    given = opened(call)
    if not _has_objects(given):
        return called(block, call, block)
    result, stored = called(block, given, block)
    for name, content in opened(call, stored.get).items():
        if any(path.startswith(f"{name}.") for path in stored):
            overwrite(call[name], content)
    return result


@cache
def _pure_class(kind: Any) -> type:
    @wraps(kind.forward)
    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Given opened objects, this also returns what the block stored in them, by path."""
        given = by_name(block, (args, kwargs))
        if not _has_objects(given):
            return kind.forward(block, *args, **kwargs)
        before, call = leaves(given), closed(given)
        result = called(block, call, kind.forward.__get__(block))
        after = leaves(opened(call))
        if reshaped := sorted(before.keys() ^ after.keys()):
            raise InputError(f"{kind.__name__} adds or removes {reshaped[0]}, but a graph can only fill what is there.")
        changed = (path for path in in_objects(after) if after[path] is not before[path])
        return result, {path: after[path] for path in changed if not path.endswith(CLASS)}

    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "forward": forward})


def _has_objects(arguments: Call) -> bool:
    return any(path.endswith(f".{CLASS}") for path in leaves(arguments))
