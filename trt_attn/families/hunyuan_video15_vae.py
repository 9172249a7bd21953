"""What HunyuanVideo 1.5's VAE needs to be traced at any size."""

from typing import Any

import torch
from torch import Tensor


def mask_frames_without_loop(component: Any) -> None:
    """Replace the function that makes the attention's mask, in any of the component's layers that have it."""
    for layer in component.modules():
        if hasattr(layer, "prepare_causal_attention_mask"):
            layer.prepare_causal_attention_mask = _causal_mask


def _causal_mask(frames: int, area: int, dtype: torch.dtype, device: torch.device, batch_size: int) -> Tensor:
    """The VAE's mask over frames. diffusers fills it in a loop over the tokens, which would fix their number."""
    frame = torch.arange(frames, device=device)[:, None].expand(frames, area).flatten()
    return (frame[:, None] >= frame)[None, None]
