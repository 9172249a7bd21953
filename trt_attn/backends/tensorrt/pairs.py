"""Joins a FusedQKNormRope with the FlashAttention that is its only reader, where the GPU has one kernel for both."""

from collections.abc import Iterator

import onnx_ir as ir

from trt_attn.ops import FlashAttention, FusedQKNormRope
from trt_attn.ops.contract import DOMAIN, Node
from trt_attn.ops.nodes import fused_nodes, node_inputs, read_node, without_symbols
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.plugins.cuda import selfcheck
from trt_attn.plugins.cuda.device import Gpu
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target

_Pair = tuple[ir.Node, ir.Node, Node]  # the norm + RoPE node, the attention node, and their replacement


def join_pairs(graph: ir.Graph, gpu: Gpu) -> int:
    """Replace each joinable pair by a NormRopeAttention with the attention's name. Returns the number of pairs."""
    pairs = _sound_pairs(graph, gpu)
    for first, second, (op, _) in pairs:
        inputs = node_inputs(first) + node_inputs(second)[3:]
        joined = ir.node(op.name, inputs, op.attributes(), domain=DOMAIN, name=second.name)
        ir.convenience.replace_nodes_and_values(
            graph, second, [second, first], [joined], second.outputs, joined.outputs
        )
    return len(pairs)


def joined_nodes(graph: ir.Graph, gpu: Gpu | None = None) -> list[Node]:
    """The distinct nodes that `join_pairs` would make. With no `gpu`, this includes nodes that may have no kernel."""
    return list(dict.fromkeys(node for _, _, node in (_sound_pairs(graph, gpu) if gpu else _pairs(graph))))


def _sound_pairs(graph: ir.Graph, gpu: Gpu) -> list[_Pair]:
    sound = {node for node in joined_nodes(graph) if _has_sound_kernel(node, gpu)}
    return [pair for pair in _pairs(graph) if pair[2] in sound]


def _pairs(graph: ir.Graph) -> Iterator[_Pair]:
    for second in fused_nodes(graph):
        first = node_inputs(second)[0].producer()
        if first is None or first.domain != DOMAIN or not _feeds_only(first, second, graph):
            continue
        (norm_rope, projections), (attention, specs) = read_node(first), read_node(second)
        if not (isinstance(norm_rope, FusedQKNormRope) and isinstance(attention, FlashAttention)):
            continue
        if op := NormRopeAttention.of(norm_rope, attention):
            yield first, second, (op, tuple(map(without_symbols, projections + specs[3:])))


def _feeds_only(first: ir.Node, second: ir.Node, graph: ir.Graph) -> bool:
    return first.graph is second.graph is graph and all(
        list(value.uses()) == [(second, index)] and not value.is_graph_output()
        for index, value in enumerate(first.outputs)
    )


def _has_sound_kernel(node: Node, gpu: Gpu) -> bool:
    """Whether a kernel passes its self-check. A failing kernel is named in a warning, and the two ops stay apart."""
    return any(selfcheck.passes(*node, variant, gpu) for variant in plan(*node, Target.of(gpu.arch)))
