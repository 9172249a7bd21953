"""Gives a trace's dynamic dimensions the names in `dynamic_shapes`, and notes the size that each scalar holds."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.export import ExportedProgram

from trt_attn.exporter.arguments import named_axes

SIZE = "size"  # the key, in a scalar's `meta`, for the dimension that it equals


def name_dimensions(
    graph: ir.Graph, program: ExportedProgram, leaves: Sequence[Any], arguments: Mapping[str, Any], dynamic_shapes: Any
) -> None:
    """`leaves` are the flattened arguments, whose tensors are the graph's inputs. No tensor may be there twice."""
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    if len(tensors) != len(graph.inputs):  # A number is dynamic too.
        return
    shapes = {id(x): value.shape for x, value in zip(tensors, graph.inputs, strict=True)}
    names: dict[str, str] = {}
    for x, axis, name in named_axes(arguments, dynamic_shapes):
        shape = shapes[id(x)]
        if shape is not None and axis in range(x.ndim) and re.fullmatch(r"s\d+", symbol := str(shape[axis])):
            names.setdefault(symbol, name)

    def renamed(size: Any) -> Any:
        if isinstance(size, int) or getattr(size, "value", "") is None:
            return size
        return re.sub(r"\bs\d+\b", lambda match: names.get(match[0], match[0]), str(size))

    traced = {node.name: node.meta.get("val") for node in program.graph.nodes}
    for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(map(renamed, value.shape))
        if isinstance(size := traced.get(value.name), torch.SymInt):
            value.meta[SIZE] = renamed(size)
