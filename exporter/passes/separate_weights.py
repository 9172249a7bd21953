"""Keeps the optimiser from sharing a node between a traced block and the code outside it.

A weight may also be used outside its block, or in a second trace of that block. If the two shared its `Transpose`,
the block would lose that node, and each of its repeats would read the first block's weight.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from trt_attn.exporter.markers import ENTER, LEAVE, MARKERS
from trt_attn.exporter.passes.lift_weights import Weights


@contextmanager
def separate_weights(graph: ir.Graph, weights: Weights) -> Iterator[None]:
    """Within the context, each traced block has its own graph input for each of its weights."""
    originals: dict[ir.Value, ir.Value] = {}
    own: dict[ir.Value, ir.Value] | None = None
    for node in graph.all_nodes():
        if node.domain == MARKERS and node.op_type in (ENTER, LEAVE):
            own = {} if node.op_type == ENTER else None
            continue
        for index, value in enumerate(node.inputs):
            if own is not None and value is not None and value in weights:
                if value not in own:
                    own[value] = ir.Value(name=f"{value.name}/{len(originals)}", type=value.type, shape=value.shape)
                    originals[own[value]] = value
                node.replace_input_with(index, own[value])
    graph.inputs.extend(originals)
    yield
    for copy, original in originals.items():
        copy.replace_all_uses_with(original)
        graph.inputs.remove(copy)
