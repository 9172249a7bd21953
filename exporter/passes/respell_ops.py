"""Rewrites the calls in a trace that PyTorch's conversion to ONNX gets wrong, or cannot translate for every runtime."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.utils._pytree import tree_map, tree_map_only

aten = torch.ops.aten

# These only move their first argument's elements. The conversion takes few of them for a complex tensor.
_MOVES = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "permute", "transpose"),
    *("slice", "select", "narrow", "index", "index_select", "gather", "split", "split_with_sizes", "chunk", "unbind"),
    *("cat", "concat", "stack", "repeat", "repeat_interleave", "flip", "roll", "clone", "contiguous", "alias"),
}


def respell_ops(program: ExportedProgram) -> int:
    """The new nodes call Python functions, which the conversion traces. Returns how many nodes were rewritten."""
    count = 0
    for part in program.graph_module.modules():
        if isinstance(part, fx.GraphModule):
            calls = [node for node in part.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
            may_copy = not any(map(_writes_into_complex, calls))  # A write must reach the tensor behind its view.
            functions = {node: _respelled(node, may_copy) for node in calls}
            for node, function in functions.items():
                if function:
                    node.target, count = function, count + 1
            part.recompile()
    return count


def _respelled(node: fx.Node, may_copy: bool) -> Callable[..., Any] | None:
    op: Any = node.target
    if op is aten.squeeze.dim and node.meta["val"].ndim == node.all_input_nodes[0].meta["val"].ndim:
        return _unsqueezable
    if may_copy and op._opname in _MOVES and op is not aten.view.dtype and _all_complex(node.args[0]):
        return _on_each_part(op)
    if op is aten.repeat_interleave.self_int and isinstance(node.args[1], fx.Node):
        return _repeat_interleave
    if op in (aten.index_put.default, aten.index_put_.default):
        traced: Any = fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
        if _fills_by_mask(*traced[0], **traced[1]):
            return _fill_in_place if op._schema.is_mutable else _filled
    return None


def _fills_by_mask(x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False) -> bool:
    """Whether this is `x[mask] = value` or `x[:, mask] = value`, with the same value for each place in the mask."""
    *before, mask = indices
    if mask is None or mask.dtype != torch.bool or any(index is not None for index in before):
        return False
    return not (accumulate or x.is_complex()) and value.ndim <= x.ndim - len(before) - mask.ndim


def _filled(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False) -> Tensor:
    """The conversion's own lists the mask's places with NonZero, which TensorRT-RTX lacks."""
    *before, mask = indices
    for _ in range(x.ndim - len(before) - mask.ndim):
        mask = mask.unsqueeze(-1)
    return torch.where(mask, value, x)


def _fill_in_place(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False) -> Tensor:
    return x.copy_(_filled(x, indices, value))


def _unsqueezable(x: Tensor, dim: int) -> Tensor:
    """PyTorch ignores a `squeeze` of a longer axis, and ONNX fails on it."""
    return x


def _repeat_interleave(x: Tensor, repeats: int, dim: int | None = None, output_size: int | None = None) -> Tensor:
    """The conversion's own is wrong if `repeats` follows from a dynamic size."""
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.ndim)
    return x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :]).flatten(dim, dim + 1).clone()


def _on_each_part(op: Callable[..., Any]) -> Callable[..., Any]:
    def on_each_part(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        def moved(part: int) -> Any:
            return op(tree_map_only(Tensor, lambda x: torch.view_as_real(x)[..., part], tensors), *args, **kwargs)

        return tree_map(torch.complex, moved(0), moved(1))

    return on_each_part


def _all_complex(argument: Any) -> bool:
    values = [getattr(node, "meta", {}).get("val") for node in (argument if isinstance(argument, list) else [argument])]
    return all(isinstance(x, Tensor) and x.is_complex() for x in values)


def _writes_into_complex(node: Any) -> bool:
    if not node.target._schema.is_mutable:
        return False
    target = node.args[0]
    while not _all_complex(target) and getattr(getattr(target, "target", None), "is_view", False):
        target = target.args[0]
    return _all_complex(target)
