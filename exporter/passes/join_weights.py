"""Turns each concatenation of weights, such as Q's, K's and V's, into one weight."""

from collections.abc import Sequence

import onnx_ir as ir

from trt_attn.exporter.passes.lift_weights import Weights


def join_weights(graph: ir.Graph, weights: Weights) -> int:
    """Update `graph` and `weights`, and drop the weights that are left unused. Returns how many were made."""
    count = 0
    known = {keys: value for value, keys in weights.items()}  # Layers that are called twice are joined twice.
    for node in list(graph):
        parts = [value for value in node.inputs if value in weights]
        is_join = node.op_type == "Concat" and node.attributes["axis"].value == 0 and parts == list(node.inputs)
        if is_join and not node.outputs[0].is_graph_output():
            old = node.outputs[0]
            keys = tuple(name for part in parts for name in weights[part])
            if keys not in known:
                known[keys] = ir.Value(name=old.name, type=old.type, shape=old.shape)
                weights[known[keys]] = keys
                graph.inputs.append(known[keys])
            old.replace_all_uses_with(known[keys])
            graph.remove(node, safe=True)
            count += 1
    for value in [value for value in weights if not value.uses()]:
        graph.inputs.remove(value)
        del weights[value]
    return count


def joined_name(keys: Sequence[str]) -> str:
    """A weight's name in the graph, like `attn.to_q+to_k+to_v.weight`, or `token|layer.weight` if depths differ."""
    paths = [key.split(".") for key in keys]
    if len(set(map(len, paths))) > 1 or 1 == len(set(keys)) < len(keys):
        return "|".join(keys)
    return ".".join("+".join(words) if len(set(words)) > 1 else words[0] for words in zip(*paths, strict=True))


def joined_keys(name: str) -> list[str]:
    """The checkpoint's keys behind a weight's name."""
    if "|" in name:
        return name.split("|")
    levels = [level.split("+") for level in name.split(".")]
    return [".".join(words[index % len(words)] for words in levels) for index in range(max(map(len, levels)))]
