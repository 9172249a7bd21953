"""Turns a trace's weights into graph inputs, which constant folding cannot reach."""

from collections.abc import Mapping

import onnx_ir as ir

Weights = dict[ir.Value, tuple[str, ...]]  # the parameters that each weight input joins along its first axis


def lift_weights(graph: ir.Graph, parameters: Mapping[str, str]) -> Weights:
    """Lift the initializers that are keys of `parameters`, whose values are their names in the checkpoint."""
    weights: Weights = {}
    for name in [name for name in graph.initializers if name in parameters]:
        value = graph.initializers.pop(name)
        value.const_value = None
        graph.inputs.append(value)
        weights[value] = (parameters[name],)
    return weights
