"""The ops of the backward pass. Only PyTorch runs them: they have no ONNX form, and are not in the registry."""

from trt_attn.ops.backward.attention import AttentionDelta, FlashAttentionBackward
from trt_attn.ops.backward.base import BackwardOp
from trt_attn.ops.backward.qk_norm_rope import QKNormRopeBackward

__all__ = ["BACKWARD_OPS", "AttentionDelta", "BackwardOp", "FlashAttentionBackward", "QKNormRopeBackward"]

BACKWARD_OPS: tuple[type[BackwardOp], ...] = (AttentionDelta, FlashAttentionBackward, QKNormRopeBackward)
