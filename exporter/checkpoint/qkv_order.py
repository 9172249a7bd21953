"""Tells from a packed weight's values whether it holds all of Q, then K, then V, or those three head by head.

Names and shapes are the same in both orders. But in a trained layer, Q, K and V differ in size and in the channels
that they read, so the heads of one of them resemble each other more than they do the others'.
"""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.families.base import Family
from trt_attn.formats.tensor_files import Stored

_SAMPLED_LAYERS, _SAMPLED_ROWS = 8, 16  # the rows are of each head
_CONCLUSIVE = 2.0  # times what chance explains, and what the other order does


def check(family: type[Family], tensors: Mapping[str, Stored], config: Mapping[str, Any]) -> None:
    """Raises InputError if the weights that the family reads as stacked go head by head."""
    packed = [stored for name, stored in tensors.items() if fnmatchcase(name, family.stacked_qkv)]
    heads = config.get("num_attention_heads", 0)
    packed = [stored for stored in packed if heads > 1 and len(stored.shape) == 2 and not stored.shape[0] % (3 * heads)]
    if not packed:
        return
    sampled = packed[:: math.ceil(len(packed) / _SAMPLED_LAYERS)]
    stacked, by_head = torch.stack([_likeness(stored, heads) for stored in sampled]).nanmean(0).tolist()
    if by_head > _CONCLUSIVE * max(stacked, 1):
        raise InputError(
            f"{packed[0]} has Q, K and V head by head, as the makers' own shards do, but a single file must have all "
            "of Q, then K, then V. Use ComfyUI's file, or the model's diffusers folder."
        )


def _likeness(stored: Stored, heads: int) -> Tensor:
    """The F statistic of the heads, grouped into Q, K and V as each order has them. By chance it is about 1."""
    width = stored.shape[0] // (3 * heads)
    rows = (stored.rows(start, start + min(width, _SAMPLED_ROWS)) for start in range(0, stored.shape[0], width))
    sizes = torch.stack([part.read().float().square().mean(0) for part in rows])  # of each head's columns
    sizes = (sizes + sizes.mean() / 1000).log()  # A quantised column may be all zeros.
    groups = torch.stack([sizes.view(3, heads, -1), sizes.view(heads, 3, -1).transpose(0, 1)])
    return heads * groups.mean(2).var(1).mean(1) / groups.var(2).mean((1, 2))
