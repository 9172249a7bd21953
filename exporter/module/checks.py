"""Refuses the modules whose graph could not do what they do."""

import logging
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_flatten, tree_leaves

from trt_attn.errors import InputError
from trt_attn.exporter.arguments import named_axes

log = logging.getLogger(__name__)

_RANDOM_OPS = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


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
                "more; the bundle still takes 1 if the module treats that like any other size."
            )


def refuse_randomness(module: nn.Module, graph: ir.Graph) -> None:
    """A runtime draws its own random numbers, which no seed of PyTorch's controls."""
    if not any(node.op_type in _RANDOM_OPS or _drops_out(node) for node in graph.all_nodes()):
        return
    name = type(module).__name__
    if any(part.training for part in module.modules()):
        dropouts = (path for path, part in module.named_modules() if isinstance(part, nn.Dropout) and part.training)
        raise InputError(
            f"{name} is in training mode, and has dropout or other randomness on ({next(dropouts, 'in its code')}), "
            "so the bundle's results would be random. Call eval() on the module first."
        )
    raise InputError(
        f"{name} draws random numbers, so the bundle's results could not be repeated. "
        "Turn its dropout off, or pass the noise as an argument."
    )


def _drops_out(node: ir.Node) -> bool:
    if node.op_type != "Dropout" or len(node.inputs) < 3 or node.inputs[2] is None:
        return False
    constants = (ir.convenience.get_const_tensor(value) for value in node.inputs[1:] if value is not None)
    return all(constant is None or constant.numpy().any() for constant in constants)  # its ratio, and training_mode


def refuse_writes(before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """Both have the module's arguments and buffers by name. `after` has fresh copies that have been through a call."""
    if changed := [name for name in before if not _same(before[name], after[name])]:
        raise InputError(
            f"A call of the module changes {', '.join(changed[:3])}{' and more' if changed[3:] else ''}, which a call "
            "of a bundle cannot. Call eval() on the module, or wrap it in one that works on copies and returns them."
        )


def refuse_state(module: nn.Module, first: Any, second: Any) -> None:
    """Those are the results of two calls on the example. A trace takes plain attributes for constants."""
    ours, theirs = ([x for x in tree_leaves(result) if isinstance(x, Tensor)] for result in (first, second))
    if [x.shape for x in ours] != [x.shape for x in theirs] or not all(map(_close, ours, theirs)):
        raise InputError(
            f"{type(module).__name__} gives another result when it is called again, so it keeps state or draws random "
            "numbers outside PyTorch, which a bundle cannot. Turn its caches off, or pass such values as arguments."
        )


def _close(first: Tensor, second: Tensor) -> bool:
    """Some GPU kernels sum in another order each time."""
    if is_fake(first) or is_fake(second):  # A global cache has kept a tensor of the trace, which has no values.
        return True
    if not first.is_floating_point():
        return first.is_cuda or torch.equal(first, second)
    ours, theirs = (x.float().nan_to_num(0, 0, 0) for x in (first, second))
    return not (ours - theirs).norm() > torch.finfo(first.dtype).eps ** 0.5 * ours.norm()


def _same(first: Any, second: Any) -> bool:
    (ours, layout), (theirs, other_layout) = tree_flatten(first), tree_flatten(second)
    return layout == other_layout and all(map(_same_leaf, ours, theirs))


def _same_leaf(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if not second.is_inference() and second._version:  # It was written to, if only with the values that it had.
            return False
        return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
    return first is second or (type(first) is type(second) and bool(first == second))
