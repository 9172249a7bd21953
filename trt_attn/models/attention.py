"""diffusers attention processors that run the fused ops in PyTorch.

Unlike the exporter's, they call each projection as a module and count heads by the width that it returns. So LoRAs,
quantised layers and tensor parallelism all keep working.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trt_attn.errors import InputError
from trt_attn.ops.flash_attention import flash_attention
from trt_attn.ops.qk_norm_rope import fused_qk_norm_rope

RING = "trt_attn_ring"  # the key in `joint_attention_kwargs` under which a call's ring reaches the processors

Rotary = tuple[Tensor, Tensor]  # cos and sin


def projections(attn: nn.Module) -> dict[str, tuple[str, ...]]:
    """The attention module's layers behind each packed input of FusedQKNormRope."""
    own = ("to_qkv_mlp_proj",) if hasattr(attn, "to_qkv_mlp_proj") else ("to_q", "to_k", "to_v")
    text = {"txt_qkv": ("add_q_proj", "add_k_proj", "add_v_proj")} if getattr(attn, "add_q_proj", None) else {}
    return {"qkv": own, **text}


@dataclass(eq=False)
class FusedProcessor:
    """With `across_ranks`, attention is computed by the ring that comes with each call."""

    precision: str | None = None
    deterministic: bool | int = False
    across_ranks: bool = False

    def attend(
        self, attn: Any, qkv: Tensor, width: int, txt_qkv: Tensor | None, mask: Tensor | None, rotary: Rotary, ring: Any
    ) -> Tensor:
        """`width` is that of Q, K and V together."""
        if self.across_ranks and ring is None:
            raise InputError(
                "The sequence was not split over the ranks; call transformer(...), not its forward method."
            )
        if rotary is None:
            raise InputError("image_rotary_emb is None, but QK-norm and RoPE are one op; pass the model's tables.")
        cos, sin = (table[:, ::2].float() for table in rotary)  # diffusers repeats each column.
        inputs = [qkv, _weight(attn.norm_q), _weight(attn.norm_k), cos, sin]
        if txt_qkv is not None:
            inputs += [txt_qkv, _weight(attn.norm_added_q), _weight(attn.norm_added_k)]
        heads, rest = divmod(width, 3 * attn.head_dim)
        if rest:
            raise InputError(
                f"This rank has {width / 3:g} channels of Q, expected whole heads of {attn.head_dim}; "
                f"use a tensor-parallel degree that divides the {attn.heads} heads."
            )
        promises: dict[str, Any] = {"precision": self.precision, "deterministic": self.deterministic}
        q, k, v = fused_qk_norm_rope(*inputs, num_heads=heads, head_dim=attn.head_dim, eps=attn.norm_q.eps, **promises)
        if self.across_ranks:
            return ring.attend(q, k, v).flatten(2)
        return flash_attention(q, k, v, broadcastable(mask, *k.shape[:2]), **promises).flatten(2)


class FusedAttnProcessor(FusedProcessor):
    """For FLUX.1's blocks, and FLUX.2's double ones."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None,
        attention_mask: Tensor | None,
        image_rotary_emb: Rotary,
        trt_attn_ring: Any = None,
    ) -> Any:
        image, text = hidden_states, encoder_hidden_states
        qkv = _project(attn, image, "qkv", "to_qkv")
        txt = None if text is None else _project(attn, text, "txt_qkv", "to_added_qkv")
        out = self.attend(attn, qkv, qkv.shape[2], txt, attention_mask, image_rotary_emb, trt_attn_ring)
        if text is None:
            return out
        text_out, image_out = (x.contiguous() for x in out.split([text.shape[1], image.shape[1]], 1))
        return attn.to_out[1](attn.to_out[0](image_out)), attn.to_add_out(text_out)


class FusedParallelSelfAttnProcessor(FusedProcessor):
    """For FLUX.2's single blocks, whose one projection gives Q, K, V and then the MLP's input."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        image_rotary_emb: Rotary,
        trt_attn_ring: Any = None,
    ) -> Tensor:
        packed, whole = attn.to_qkv_mlp_proj(hidden_states), 3 * attn.inner_dim
        width = packed.shape[2] * whole // (whole + attn.mlp_hidden_dim * attn.mlp_mult_factor)
        out = self.attend(attn, packed, width, None, attention_mask, image_rotary_emb, trt_attn_ring)
        return attn.to_out(torch.cat([out, attn.mlp_act_fn(packed[..., width:])], -1))


def broadcastable(mask: Tensor | None, batch: int, keys: int) -> Tensor | None:
    """diffusers reads a `[B, S]` mask as one over the keys."""
    return mask[:, None, None] if isinstance(mask, Tensor) and mask.shape == (batch, keys) else mask


def _weight(norm: Any) -> Tensor:
    """The norm is never called, so the hook of sequential offloading would not fetch it."""
    if not norm.weight.is_meta:
        return norm.weight
    from accelerate.utils import align_module_device

    with align_module_device(norm):
        return norm.weight


def _project(attn: Any, x: Tensor, packed: str, joined: str) -> Tensor:
    if attn.fused_projections:
        return getattr(attn, joined)(x)
    return torch.cat([getattr(attn, name)(x) for name in projections(attn)[packed]], -1)
