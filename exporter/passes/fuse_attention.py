"""Replaces each call of `scaled_dot_product_attention` in a trace with FlashAttention, where that can serve it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trt_attn.errors import InputError
from trt_attn.exporter.markers import MARKERS, UNFUSED, UNFUSED_NORM_ROPE
from trt_attn.ops import dtypes
from trt_attn.ops.contract import FLOATS
from trt_attn.ops.flash_attention import flash_attention

SDPA = torch.ops.aten.scaled_dot_product_attention.default
NORM_ROPE_LEFT = "norm_rope_left"  # the key, in a call's `meta`, for why its norm and RoPE were not fused


def fuse_attention(program: ExportedProgram, op_attributes: Mapping[str, Any], root: str) -> None:
    """The new nodes call Python functions, which the conversion to ONNX traces. `root` names the whole model."""
    for part in program.graph_module.modules():
        if not isinstance(part, fx.GraphModule):
            continue
        if part.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
            raise InputError("it calls flex_attention, which has no translation to ONNX.")
        for node in part.graph.find_nodes(op="call_function", target=SDPA):
            path = ["", *(path for path, _ in node.meta.get("nn_module_stack", {}).values())][-1]
            settings = dict(op_attributes), path or root, node.meta.get(NORM_ROPE_LEFT)
            node.target, node.args = _attention, (*settings, *node.args)
        part.recompile()


def _attention(
    op_attributes: Mapping[str, Any],
    path: str,
    norm_rope_left: str | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise InputError(
            f"the attention in {path} has dropout {dropout_p}, so the bundle's results would be "
            "random. Call eval() on the module, or pass dropout_p=0."
        )
    if reason := _obstacle(q, k, v, scale):
        out = _written_out(q, k, v, attn_mask, is_causal, scale, enable_gqa)
        return _marked(_marked(out, UNFUSED, reason), UNFUSED_NORM_ROPE, norm_rope_left)
    rank = max(x.ndim for x in (q, k, v))
    q, k, v = (x[(None,) * (4 - x.ndim)] if x.ndim < 4 else x for x in (q, k, v))
    # PyTorch broadcasts batches and heads. The op does that only for the heads of K and V.
    (batch,) = torch.broadcast_shapes(q.shape[:1], k.shape[:1], v.shape[:1])
    (kv_heads,) = torch.broadcast_shapes(k.shape[1:2], v.shape[1:2])
    heads = kv_heads if q.shape[1] == 1 else q.shape[1]
    q, k, v = (_expanded(x, batch, count).transpose(1, 2) for x, count in ((q, heads), (k, kv_heads), (v, kv_heads)))
    out = flash_attention(q, k, v, attn_mask, scale=scale, causal=is_causal, **op_attributes)
    return _marked(out, UNFUSED_NORM_ROPE, norm_rope_left).to(v.device).transpose(1, 2).contiguous()[(0,) * (4 - rank)]


def _marked(out: Tensor, marker: str, reason: str | None) -> Tensor:
    if reason is None:
        return out
    name = f"{MARKERS}::{marker}"
    return torch.onnx.ops.symbolic(name, [out], {"reason": reason}, dtype=out.dtype, shape=out.shape, version=1)


def _expanded(x: Tensor, batch: int, heads: int) -> Tensor:
    is_whole = statically_known_true(x.shape[0] == batch) and statically_known_true(x.shape[1] == heads)
    return x if is_whole else x.expand(batch, heads, -1, -1)


def _obstacle(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> str | None:
    """Why FlashAttention cannot serve a call, if it cannot."""
    if (dtype := dtypes.name_of(v.dtype)) not in FLOATS:
        return f"its inputs are {dtype}, not one of {', '.join(FLOATS)}"
    if (rank := max(x.ndim for x in (q, k, v))) > 4:
        return f"its inputs have {rank} dimensions, and the op takes at most 4"
    if q.shape[-1] != v.shape[-1]:
        return f"V's heads are {v.shape[-1]} wide, and Q's are {q.shape[-1]}"
    return "its scale is 0, which the op reads as the default" if scale == 0 else None


def _written_out(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, gqa: bool
) -> Tensor:
    """PyTorch's own steps for attention. ONNX's Attention op takes few of the calls that ours cannot."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
    steps = torch.ops.aten._scaled_dot_product_attention_math
    return steps(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=gqa)[0]
