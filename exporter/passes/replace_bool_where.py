"""Selects between masks with logic, since ONNX Runtime has no Where for bool."""

import onnx_ir as ir


def replace_bool_where(graph: ir.Graph) -> int:
    """Returns how many nodes were replaced."""
    selections = [node for node in graph if node.op_type == "Where" and node.outputs[0].dtype == ir.DataType.BOOL]
    for node in selections:
        _replace(graph, node)
    return len(selections)


def _replace(graph: ir.Graph, where: ir.Node) -> None:
    condition, chosen, other = where.inputs
    nodes: list[ir.Node] = []

    def add(op_type: str, *inputs: ir.Value | None) -> ir.Value:
        nodes.append(ir.node(op_type, inputs, metadata_props=dict(where.metadata_props)))
        nodes[-1].outputs[0].dtype = ir.DataType.BOOL
        return nodes[-1].outputs[0]

    result = add("Or", add("And", condition, chosen), add("And", add("Not", condition), other))
    ir.convenience.replace_nodes_and_values(graph, where, [where], nodes, where.outputs, [result])
