"""Computes in fp32 what a model computes in float64, which TensorRT lacks. Models use it for their rotary tables."""

import numpy as np
import onnx_ir as ir

_DOUBLE, _FLOAT = ir.DataType.DOUBLE, ir.DataType.FLOAT
_LEADING = 2**11  # A frequency's leading bits, whose product with a whole position is exact in fp32


def narrow_float64(graph: ir.Graph) -> int:
    """Sines and cosines of positions times frequencies keep fp32's accuracy. Returns how many values were narrowed."""
    for node in list(graph):
        if node.op_type == "Mul" and node.outputs[0].dtype == _DOUBLE:
            _split_angle(graph, node)
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    wide = [value for value in values if value.dtype == _DOUBLE]
    for value in wide:
        value.dtype = _FLOAT
        if (cast := value.producer()) and cast.op_type == "Cast":
            cast.attributes["to"] = ir.AttrInt64("to", _FLOAT)
    for value in graph.initializers.values():
        if value.dtype == _DOUBLE and value.const_value is not None:
            value.dtype, value.const_value = _FLOAT, ir.tensor(np.float32(value.const_value.numpy()), name=value.name)
    return len(wide)


def _split_angle(graph: ir.Graph, product: ir.Node) -> None:
    """cos(a + b) and sin(a + b), where `a` has the frequencies' leading bits and `b` their small rest."""
    positions, frequencies = sorted(product.inputs, key=lambda value: value is not None and value.is_initializer())
    waves = list(product.outputs[0].consumers())
    if frequencies is None or frequencies.const_value is None or not {node.op_type for node in waves} <= {"Cos", "Sin"}:
        return
    exact = frequencies.const_value.numpy()
    fraction, exponent = np.frexp(exact)
    leading = np.ldexp(np.round(fraction * _LEADING) / _LEADING, exponent)

    def add(op_type: str, *inputs: ir.Value | None) -> ir.Value:
        node = ir.node(op_type, inputs, metadata_props=dict(product.metadata_props))
        graph.insert_before(product, node)
        node.outputs[0].dtype, node.outputs[0].shape = _DOUBLE, product.outputs[0].shape
        return node.outputs[0]

    angles = []
    for label, part in (("leading", leading), ("rest", exact - leading)):
        graph.register_initializer(factor := ir.val(f"{product.name}/{label}", const_value=ir.tensor(part)))
        angles.append(add("Mul", positions, factor))
    (cos_a, cos_b), (sin_a, sin_b) = ([add(op_type, angle) for angle in angles] for op_type in ("Cos", "Sin"))
    results = {
        "Cos": add("Sub", add("Mul", cos_a, cos_b), add("Mul", sin_a, sin_b)),
        "Sin": add("Add", add("Mul", sin_a, cos_b), add("Mul", cos_a, sin_b)),
    }
    for node in waves:
        node.outputs[0].replace_all_uses_with(results[node.op_type], replace_graph_outputs=True)
    graph.remove([*waves, product], safe=True)
