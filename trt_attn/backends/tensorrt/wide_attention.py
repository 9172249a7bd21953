"""Rewrites attention for which TensorRT-RTX has no fused kernel. RTX's own fallback rounds scores to 16 bits."""

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from trt_attn.ops import FlashAttention
from trt_attn.ops.contract import Spec
from trt_attn.ops.node_writer import NodeWriter
from trt_attn.ops.nodes import node_inputs

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


def widen_attention(model: ir.Model) -> None:
    """Replace each standard Attention node by separate products in fp32, whose result is rounded once."""
    ShapeInferencePass(check_type=False, strict_mode=False)(model)  # Lowered masks have no types yet.
    for node in [node for node in model.graph if node.op_type == "Attention"]:
        g = NodeWriter(f"{node.name}/fp32")
        inputs = node_inputs(node)
        scale, causal = node.attributes.get_float("scale", 0.0), node.attributes.get_int("is_causal", 0)
        operands = [g("Transpose", x, perm=_SWAP_HEADS_AND_TOKENS) for x in inputs[:3]]
        op = FlashAttention(scale=scale, causal=causal, precision="fp32")
        (result,) = op.lower(g, operands + inputs[3:], [Spec("fp32", (None,) * 4)] * 3, "tensorrt")
        rounded = g("CastLike", g("Transpose", result, perm=_SWAP_HEADS_AND_TOKENS), inputs[0])
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], g.nodes, node.outputs, [rounded])
