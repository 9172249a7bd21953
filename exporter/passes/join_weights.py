"""Turns each concatenation of weights, such as Q's, K's and V's, into one weight."""

from collections.abc import Sequence

import onnx_ir as ir

from trt_attn.exporter.passes.lift_weights import Weights


def join_weights(graph: ir.Graph, weights: Weights) -> int:
    """Update `graph` and `weights`, and drop the weights that are left unused. Returns how many were made."""
    count = 0
    for node in list(graph):
        parts = [value for value in node.inputs if value in weights]
        if node.op_type == "Concat" and node.attributes["axis"].value == 0 and parts == list(node.inputs):
            old = node.outputs[0]
            joined = ir.Value(name=old.name, type=old.type, shape=old.shape)
            weights[joined] = tuple(name for part in parts for name in weights[part])
            graph.inputs.append(joined)
            old.replace_all_uses_with(joined)
            graph.remove(node, safe=True)
            count += 1
    for value in [value for value in weights if not value.uses()]:
        graph.inputs.remove(value)
        del weights[value]
    return count


def joined_name(keys: Sequence[str]) -> str:
    """A weight's name in the graph, like `attn.to_q+to_k+to_v.weight`."""
    return ".".join("+".join(dict.fromkeys(words)) for words in zip(*(key.split(".") for key in keys), strict=True))


def joined_keys(name: str) -> list[str]:
    """The checkpoint's keys behind a weight's name."""
    words = [word.split("+") for word in name.split(".")]
    return [".".join(each[index % len(each)] for each in words) for index in range(max(map(len, words)))]
