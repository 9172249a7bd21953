"""Masks that hide keys with a large finite number, and their judge: PyTorch's written-out attention in fp32."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from trt_attn.ops import dtypes

# The dtype of Q, K and V, that of the mask, and the value that hides a key.
HIDDEN = [
    *((dtype, dtype, value) for dtype in ("fp32", "bf16") for value in ("min", -1e9, -1e4)),
    ("fp16", "fp16", "min"),
    ("fp16", "fp16", -1e4),
    ("bf16", "fp32", "min"),
    ("fp16", "fp32", -1e9),
]


def finite_mask_problem(dtype, mask_dtype, hidden, tokens=70, padding=23, key_mask=False):
    """q, k, v, mask and the output's gradient. The second sample is padded on the left, which hides whole rows.

    Every score is a multiple of 1/32, and exact in fp32. So all implementations round its sum with the mask alike.
    """
    generator = torch.Generator().manual_seed(0)
    q, k, v, d_out = (torch.randn(2, tokens, heads, 64, generator=generator) for heads in (2, 1, 1, 2))
    q, k = ((2 * x).round() / 2 for x in (q, k))
    visible = (torch.arange(tokens) >= torch.tensor([[0], [padding]]))[:, None, None]
    if not key_mask:
        visible = visible & torch.ones(tokens, tokens, dtype=torch.bool).tril()
    mask = torch.zeros(visible.shape, dtype=dtypes.TORCH[mask_dtype])
    mask.masked_fill_(~visible, torch.finfo(mask.dtype).min if hidden == "min" else hidden)
    q, k, v, d_out = (x.to(dtypes.TORCH[dtype]) for x in (q, k, v, d_out))
    return q, k, v, mask, d_out


def output_and_gradients(attention, q, k, v, mask, d_out):
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = attention(*leaves, mask)
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out)]


def _in_pytorch(q, k, v, mask):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.MATH):
        # It would scale Q and K by the root of the scale, which is not exact.
        return scaled_dot_product_attention(q / 8, k, v, mask, scale=1.0, enable_gqa=True).transpose(1, 2)


def assert_like_pytorch(problem, found):
    expected = output_and_gradients(_in_pytorch, *(x.float() for x in problem))
    limit = max(1e-5, torch.finfo(problem[0].dtype).eps)
    for name, ours, theirs in zip(("out", "dq", "dk", "dv"), found, expected, strict=True):
        assert (ours - theirs).norm() <= limit * theirs.norm(), name
