"""Reads a value itself, where the trace repeats it for each token and then takes the first token again."""

import onnx_ir as ir


def skip_expands(graph: ir.Graph) -> int:
    """Returns how many slices were dropped."""
    count = 0
    for node in list(graph):
        expand = node.inputs[0].producer() if node.op_type == "Slice" and node.inputs[0] else None
        if expand and expand.op_type == "Expand" and (source := expand.inputs[0]) and source.shape is not None:
            (result,) = node.outputs
            is_cut = result.shape != expand.outputs[0].shape  # A flip is a Slice too.
            is_source = is_cut and source.shape == result.shape
            if is_source and not source.shape.has_unknown_dim() and not result.is_graph_output():
                result.replace_all_uses_with(source)
                graph.remove(node, safe=True)
                count += 1
    return count
