"""Has TensorRT cut a packed input, such as a block's LoRA factors, into its tensors with one kernel.

TensorRT copies each slice of an input in a kernel of its own, but joins the slices of a computed tensor. So they are
taken from a reshape of the input.
"""

import math

import onnx_ir as ir

from trt_attn.quantization.nodes import TypedWriter


def unpack_inputs_at_once(graph: ir.Graph) -> int:
    """Rewrite each vector input that is read only as several reshaped slices, and return how many."""
    count = 0
    for packed in graph.inputs:
        slices = packed.consumers()
        if packed.shape is None or len(packed.shape) != 1 or not isinstance(size := packed.shape[0], int):
            continue
        spans = [span for node in slices if (span := _span(node, size))]
        if len(spans) < max(2, len(slices)) or any(node.graph is not graph for node in slices):
            continue
        width = math.gcd(size, *(edge for span in spans for edge in span))
        g = TypedWriter(f"{packed.name}/unpack")
        rows = g("Reshape", packed, [-1, width])
        for node, (start, stop) in zip(slices, spans, strict=True):
            node.outputs[0].replace_all_uses_with(g("Slice", rows, [start // width], [stop // width], [0]))
        graph.insert_before(graph[0], g.nodes)
        graph.remove(slices, safe=True)
        count += 1
    return count


def _span(node: ir.Node, size: int) -> tuple[int, int] | None:
    """The start and stop of a constant Slice whose readers all give it a shape of their own."""
    if node.op_type != "Slice" or len(node.inputs) != 3 or node.outputs[0].is_graph_output():
        return None
    start, stop = (_constant(edge) for edge in node.inputs[1:])
    targets = [_constant(reader.inputs[1]) if reader.op_type == "Reshape" else [] for reader in node.successors()]
    if start and stop and 0 <= start[0] < stop[0] <= size and all(target and 0 not in target for target in targets):
        return start[0], stop[0]
    return None


def _constant(value: ir.Value | None) -> list[int]:
    """The value's elements, or [] if it is not a constant."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return [] if tensor is None else tensor.numpy().tolist()
