"""Nodes that mark places in a trace. They pass through the conversion to ONNX, and no bundle holds one."""

import torch
from torch import fx

MARKERS = "trt_attn_markers"  # their ONNX domain
ENTER, LEAVE = "Enter", "Leave"  # pass on the arguments and the results of a block that is traced
REPEAT = "Repeat"  # stands for a block like one that is traced
UNFUSED = "Unfused"  # passes on the result of an attention call that stays standard ONNX, and gives the reason
UNFUSED_NORM_ROPE = "UnfusedNormRope"  # likewise, for a call whose norm and RoPE stay standard ONNX


def marker_of(node: fx.Node) -> str | None:
    """The name of the block marker that the node is, if it is one."""
    is_symbolic = node.target is torch.ops.onnx_symbolic._symbolic_multi_out.default
    return str(node.args[1]) if is_symbolic and node.kwargs.get("domain") == MARKERS else None
