"""Random inputs at FLUX's shape."""

import torch
from torch import Tensor

from trt_attn.ops.contract import FLUX_HEAD_DIM as HEAD_DIM
from trt_attn.ops.contract import FLUX_HEADS as HEADS
from trt_attn.ops.qk_norm_rope import FLUX_ROPE as ROPE

TEXT_TOKENS = 512


def attention_inputs(tokens: int, dtype: torch.dtype, device: str) -> list[Tensor]:
    return [torch.randn(1, tokens, HEADS, HEAD_DIM, dtype=dtype, device=device) for _ in range(3)]


def rope_inputs(tokens: int, dtype: torch.dtype, device: str) -> list[Tensor]:
    """Inputs for QK-norm + RoPE with two streams, as in a dual-stream block."""
    text = min(TEXT_TOKENS, tokens // 2)
    image_stream, text_stream = (
        [torch.randn(shape, dtype=dtype, device=device) for shape in ((1, length, ROPE.width), HEAD_DIM, HEAD_DIM)]
        for length in (tokens - text, text)
    )
    angles = torch.randn(tokens, HEAD_DIM // 2, device=device)
    return [*image_stream, angles.cos(), angles.sin(), *text_stream]


def rope_bytes(inputs: list[Tensor]) -> int:
    """The fewest bytes that QK-norm + RoPE must read and write."""
    return sum(tensor.nbytes for tensor in inputs) + sum(packed.nbytes for packed in inputs[::5])
