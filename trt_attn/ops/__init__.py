"""The fused ops. Each is one module, with its schema, reference, tolerance, lowering and sample inputs."""

from trt_attn.ops import autograd, torch_ops
from trt_attn.ops.attention_merge import AttentionMerge
from trt_attn.ops.backward import BACKWARD_OPS
from trt_attn.ops.contract import Op
from trt_attn.ops.flash_attention import FlashAttention
from trt_attn.ops.qk_norm_rope import FusedQKNormRope
from trt_attn.ops.registry import OPS
from trt_attn.ops.sparse_attention import SparseAttention
from trt_attn.ops.split_lse import FlashAttentionSplitLse

__all__ = ["OPS", "TORCH_OPS", "AttentionMerge", "FlashAttention", "FusedQKNormRope", "SparseAttention"]

TORCH_OPS: tuple[type[Op], ...] = (*OPS.values(), FlashAttentionSplitLse, *BACKWARD_OPS)

for _kind in TORCH_OPS:
    torch_ops.define(_kind)
    autograd.register(_kind)
