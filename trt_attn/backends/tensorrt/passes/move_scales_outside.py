"""Brings a checkpoint's FP8 layers, as release 0.2.0 exported them, to the form in which they are exported now.

A layer with one scale for its weight had that scale, and any constant one for its input, inside Q/DQ. TensorRT before
11.5 is reported to give NaN when it merges two such GEMMs that share an input. The codes stay as they are.
"""

import onnx_ir as ir

from trt_attn.ops.nodes import node_inputs
from trt_attn.quantization.linear import INPUT_UNIT, WEIGHT_UNIT
from trt_attn.quantization.nodes import E4M3, TypedWriter


def move_scales_outside(graph: ir.Graph) -> int:
    """Move per-tensor scales out of Q/DQ, and return the number of layers rewritten."""
    count = 0
    for product in [node for node in graph if node.op_type == "MatMul"]:
        inputs = _chain(product.inputs[0], "Cast", "DequantizeLinear", "QuantizeLinear")
        weights = _chain(product.inputs[1], "Transpose", "Cast", "DequantizeLinear")
        if not inputs or not weights:
            continue
        codes, scale, *_ = node_inputs(weights[-1])
        if codes.dtype == E4M3 and str(codes.name).endswith(".codes") and scale.is_initializer() and scale.shape == []:
            _rewrite(graph, product, inputs[-1], inputs[-2], weights[-1])
            count += 1
    return count


def _chain(value: ir.Value | None, *op_types: str) -> list[ir.Node]:
    """Follow first inputs upward from `value` and return the producers, or [] unless their types are `op_types`."""
    nodes = []
    for op_type in op_types:
        if value is None or (node := value.producer()) is None or node.op_type != op_type:
            return []
        nodes.append(node)
        value = node.inputs[0]
    return nodes


def _rewrite(graph: ir.Graph, product: ir.Node, quantize: ir.Node, dequantize: ir.Node, weight: ir.Node) -> None:
    g = TypedWriter(f"{product.name}/scales")
    result = product.outputs[0]
    values, input_scale = node_inputs(quantize)[:2]
    input_unit, weight_unit = g.constant(INPUT_UNIT["fp8"]), g.constant(WEIGHT_UNIT["fp8"])
    divisor = g("Div", input_scale, input_unit)
    factor = g("Mul", g("Div", node_inputs(weight)[1], weight_unit), divisor)
    quantize.replace_input_with(0, g("Div", values, divisor))
    for node, unit in ((quantize, input_unit), (dequantize, input_unit), (weight, weight_unit)):
        node.replace_input_with(1, unit)
    graph.insert_before(quantize, g.nodes)

    g = TypedWriter(f"{product.name}/scaled")
    assert result.dtype is not None
    scaled = g.cast(g("Mul", g.cast(result), factor), result.dtype)
    result.replace_all_uses_with(scaled, replace_graph_outputs=True)
    g.nodes[0].replace_input_with(0, result)
    graph.insert_after(product, g.nodes)
    name, result.name = result.name, f"{result.name}/unscaled"
    scaled.name, scaled.shape = name, result.shape
