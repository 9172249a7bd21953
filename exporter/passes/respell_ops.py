"""Rewrites the calls in a trace that PyTorch's conversion to ONNX gets wrong, or cannot translate."""

from collections.abc import Callable

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

aten = torch.ops.aten


def respell_ops(program: ExportedProgram) -> int:
    """The new nodes call Python functions, which the conversion traces. Returns how many nodes were rewritten."""
    count = 0
    for part in program.graph_module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                if node.op == "call_function" and (function := _respelled(node)):
                    node.target, count = function, count + 1
            part.recompile()
    return count


def _respelled(node: fx.Node) -> Callable[..., Tensor] | None:
    if node.target is aten.squeeze.dim and _value(node).ndim == _value(node.all_input_nodes[0]).ndim:
        return _unsqueezable
    return None


def _unsqueezable(x: Tensor, dim: int) -> Tensor:
    """PyTorch ignores a `squeeze` of a longer axis, and ONNX fails on it."""
    return x


def _value(node: fx.Node) -> Tensor:
    return node.meta["val"]
