"""The fused ops. Each is one module, with its schema, reference, tolerance, lowering and sample inputs."""

from trt_attn.ops import torch_ops
from trt_attn.ops.attention_merge import AttentionMerge
from trt_attn.ops.flash_attention import FlashAttention
from trt_attn.ops.qk_norm_rope import FusedQKNormRope
from trt_attn.ops.registry import OPS

__all__ = ["OPS", "AttentionMerge", "FlashAttention", "FusedQKNormRope"]

for _kind in OPS.values():
    torch_ops.define(_kind)
