"""Attention over a sequence that is split across the ranks of a `torch.distributed` group."""

from trt_attn.parallel.attention import ring_attention
from trt_attn.parallel.split import Split

__all__ = ["Split", "ring_attention"]
