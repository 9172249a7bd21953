"""What a trace of a module would lose without a word."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from trt_attn.errors import InputError
from trt_attn.exporter.passes.name_dimensions import named_axes

log = logging.getLogger(__name__)

_SIZE = r"[\w\[\]'.]+\.size\(\)\[\d+\]"
# Each call checks that two axes agree. The other conditions only choose a memory layout or an index's width.
_HARMLESS = re.compile(rf"{_SIZE} == {_SIZE}|.* != 1|.* <=? 214748364[78]")


def check_axes(arguments: Mapping[str, Any], dynamic_shapes: Any) -> None:
    """PyTorch ignores some named axes, and fails on others with a message about its own internals."""
    for x, axis, name in named_axes(arguments, dynamic_shapes):
        if axis not in range(x.ndim):
            log.warning(
                "dynamic_shapes puts %s on axis %r of a tensor of shape %s, which has no effect. Count axes from 0.",
                *(name, axis, list(x.shape)),
            )
        elif x.shape[axis] < 2:
            raise InputError(
                f"{name} is {x.shape[axis]} in the example, so PyTorch would fix it at that. Give an example with 2 or "
                "more; the bundle still takes 1."
            )


def warn_of_branches(program: torch.export.ExportedProgram, module: str) -> None:
    """A trace holds one side of each `if` on a size, and the graph takes that side at every size."""
    guards = (re.sub(r"\bL\['(\w+)'\]", r"\1", each) for each in program._guards_code)
    if conditions := [each for each in dict.fromkeys(guards) if not _HARMLESS.fullmatch(each)]:
        log.warning(
            "%s was traced for sizes where %s. At any other the bundle may differ from it, so check such a size with "
            "trt_attn.compare(DIR, source=module, inputs=inputs).",
            *(module, " and ".join(conditions)),
        )


def warn_of_dropout(module: nn.Module) -> None:
    paths = (path for path, each in module.named_modules() if isinstance(each, nn.Dropout) and each.training and each.p)
    if (path := next(paths, None)) is not None:
        log.warning("The dropout %s is on, so the bundle's results are random. Call eval() on the module first.", path)


def warn_of_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """Both have the module's arguments and buffers by name, and `after` has been through a call."""
    if changed := [name for name in before if not _same(before[name], after[name])]:
        log.warning(
            "A call of the module changes %s, and a call of the bundle does not. If a later call or the caller reads "
            "that, as with a cache, export a module that returns it.",
            ", ".join(changed[:3]) + (" and more" if changed[3:] else ""),
        )


def _same(first: Any, second: Any) -> bool:
    (ours, layout), (theirs, other_layout) = tree_flatten(first), tree_flatten(second)
    return layout == other_layout and all(map(_same_leaf, ours, theirs))


def _same_leaf(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
    return first is second or (type(first) is type(second) and bool(first == second))
