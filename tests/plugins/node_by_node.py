"""Runs a whole graph with its fused nodes in a launcher under test, and the rest in ONNX Runtime's CPU provider."""

from trt_attn.ops.nodes import cut, fused_nodes, node_inputs
from trt_attn.plugins.ort import session


def run_graph(model, folder, feed, run_fused):
    """`run_fused(node, inputs)` gives a node's outputs. Returns the graph's, by name."""
    known = dict(feed)

    def values(wanted):
        if missing := [value.name for value in dict.fromkeys(wanted) if value.name not in known]:
            piece = cut(model, list(known), missing)
            created = session.create_session(piece, folder, threads=1)
            known.update(session.run(created, {value.name: known[value.name] for value in piece.graph.inputs}))
        return [known[value.name] for value in wanted]

    for node in fused_nodes(model.graph):
        outputs = run_fused(node, values(node_inputs(node)))
        known.update(zip([value.name for value in node.outputs], outputs, strict=True))
    return dict(zip([value.name for value in model.graph.outputs], values(model.graph.outputs), strict=True))
