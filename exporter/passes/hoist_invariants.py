"""Computes once, before the blocks, what no block changes: the fused ops' tables, and slices taken between blocks."""

from collections.abc import Hashable

import onnx_ir as ir

from trt_attn.exporter.passes.localize_sizes import sizes_in
from trt_attn.exporter.stages import StagedGraph, inputs_of, module_of, place, stage_of
from trt_attn.ops import FusedQKNormRope

_TABLES = slice(3, 5)  # of FusedQKNormRope's inputs


def hoist_invariants(staged: StagedGraph) -> int:
    """Returns how many nodes left their stages. Equal ones become one."""
    first, last = staged.stages[0], staged.stages[-1]
    tables = _ancestors(
        [table for node in staged.graph if node.op_type == FusedQKNormRope.__name__ for table in node.inputs[_TABLES]]
    )
    sizes = sizes_in(staged.graph)  # Each stage gets its own copies of these afterwards.
    hoisted: dict[Hashable, ir.Node] = {}
    count = 0
    for node in list(staged.graph):
        stage = stage_of(node)
        is_wanted = node in tables if stage.is_block else stage not in (first, last) and not module_of(node)
        is_wanted |= stage is not first and node.outputs[0] in sizes
        sources = [value.producer() for value in inputs_of(node)]
        if not is_wanted or any(source and stage_of(source) is not first for source in sources):
            continue
        if any(
            value in staged.weights or value in stage.results.values() or value in staged.graph.outputs
            for value in (*node.inputs, *node.outputs)
        ):
            continue
        equal = hoisted.setdefault(_computation(node), place(node, first, ""))
        for old, new in zip(node.outputs, equal.outputs, strict=True) if equal is not node else ():
            staged.replace(old, new)
        count += 1
    staged.tidy()
    return count


def _computation(node: ir.Node) -> Hashable:
    """Equal for two nodes that compute the same."""
    attributes = (ir.to_proto(attribute).SerializeToString() for attribute in node.attributes.values())
    return node.op_type, node.inputs, len(node.outputs), frozenset(attributes)


def _ancestors(values: list[ir.Value | None]) -> set[ir.Node]:
    """The nodes in blocks that those values are computed from, back to each block's own arguments."""
    nodes: set[ir.Node] = set()
    waiting = [(value, stage_of(node)) for value in values if value and (node := value.producer())]
    while waiting:
        value, stage = waiting.pop()
        if (node := value.producer()) and node not in nodes and stage_of(node) is stage and stage.is_block:
            nodes.add(node)
            waiting += [(source, stage) for source in inputs_of(node)]
    return nodes
