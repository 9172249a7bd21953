"""Turns a trace's weights into graph inputs, which constant folding cannot reach."""

from collections.abc import Container

import onnx_ir as ir

Weights = dict[ir.Value, tuple[str, ...]]  # the parameters that each weight input joins along its first axis


def lift_weights(graph: ir.Graph, names: Container[str]) -> Weights:
    """Lift the initializers that have those names."""
    weights: Weights = {}
    for name in [name for name in graph.initializers if name in names]:
        value = graph.initializers.pop(name)
        value.const_value = None
        graph.inputs.append(value)
        weights[value] = (name,)
    return weights


def products_of(weight: ir.Value) -> list[ir.Node]:
    """The products of a linear layer with that weight, one for each call. Empty if the weight has any other use."""
    products = []
    for reader in weight.consumers():
        is_transposed = reader.op_type == "Transpose"
        operand = reader.outputs[0] if is_transposed else weight
        for node in operand.consumers() if is_transposed else [reader]:
            is_linear = node.op_type == "MatMul" if is_transposed else node.attributes.get_int("transB") == 1
            if not is_linear or node.inputs[1] is not operand:
                return []
            products.append(node)
    return sorted(products, key=lambda node: list(node.graph or ()).index(node)) if products[1:] else products
