"""Qwen-Image 2.1's block-causal attention, in a form that one graph can take for any number of references.

diffusers makes a call of attention for each piece of text and each reference, so a trace would fix their number.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


def with_visible_keys(arguments: dict[str, Any]) -> dict[str, Any]:
    """A block's arguments, with `segments` as the tensor that `PrefixProcessor` takes."""
    if not (segments := arguments.get("segments")):
        return arguments
    visible = _visible_keys(tuple(segments), arguments["rotary_emb"].device)
    return arguments | {"segments": visible, "cache_write_slice": None}


@lru_cache(maxsize=4)  # The blocks of a run share an input only if they get the same tensor.
def _visible_keys(segments: tuple[tuple[int, int, bool], ...], device: torch.device) -> Tensor:
    """For each token before the image's, how many keys it sees: text up to itself, and a reference up to its end."""
    counts = [token + 1 if is_text else end for start, end, is_text in segments for token in range(start, end)]
    with torch.inference_mode(False):
        return torch.tensor(counts, dtype=torch.int32, device=device)


class PrefixProcessor:
    """Makes two calls of attention: one with a mask for the text and the references, and one for the image."""

    def __call__(self, attn: Any, hidden_states: Tensor, **arguments: Any) -> Any:
        from diffusers.models.transformers import transformer_qwenimage21 as original  # It is slow to import.

        if not isinstance(visible := arguments.get("segments"), Tensor):
            return original.QwenImage21AttnProcessor()(attn, hidden_states, **arguments)
        length, is_valid = visible.shape[0], arguments["key_valid"]
        cache = arguments["layer_cache"], arguments["kv_cache_mode"], slice(0, length)
        q, k, v, _ = original._qwenimage21_prepare_qkv(attn, hidden_states, arguments["rotary_emb"], *cache)
        keys = None if is_valid is None else is_valid[:, None, None, :]
        mask = torch.arange(length, dtype=torch.int32, device=visible.device) < visible[None, None, :, None]
        mask = mask if keys is None else mask & keys[..., :length]
        prefix = original.dispatch_attention_fn(q[:, :length], k[:, :length], v[:, :length], attn_mask=mask)
        image = original.dispatch_attention_fn(q[:, length:], k, v, attn_mask=keys)
        return attn.to_out[0](torch.cat([prefix, image], 1).flatten(2, 3).type_as(q))
