"""Seeded inputs that several families have in common."""

from typing import Any

import torch
from torch import Tensor, nn

from trt_attn.families.base import IMAGE, TEXT
from trt_attn.sizes import Size


def streams(config: Any, tokens: int, batch: int, text: int, generator: torch.Generator) -> dict[str, Any]:
    return {
        IMAGE: torch.randn(batch, tokens, config.in_channels, generator=generator),
        TEXT: torch.randn(batch, text, config.joint_attention_dim, generator=generator),
        "timestep": timesteps(batch),
    }


def timesteps(batch: int) -> Tensor:
    """1000 times these is exact in bf16. Otherwise PyTorch's own error, and so the tolerance, would be large."""
    return torch.tensor([0.5, 1.0, 0.25]).repeat(batch)[:batch]


def ids(config: Any, size: Size, patch: int, text_tokens: int) -> dict[str, Tensor]:
    """The row and the column are the second and third axes."""
    axes, positions = len(config.axes_dims_rope), torch.cartesian_prod(*map(torch.arange, size.grid(patch))).float()
    before = min(1, axes - 2)
    image = nn.functional.pad(positions, (before, axes - 2 - before))
    return {"img_ids": image, "txt_ids": torch.zeros(text_tokens, axes)}


def text_mask(batch: int, text_tokens: int) -> Tensor:
    """Prompts of different lengths, each followed by padding."""
    return torch.arange(text_tokens) <= (text_tokens // (2 + torch.arange(batch)))[:, None]
