"""The hooks that give each rank a slice of a transformer's tokens, and join the output.

diffusers has such hooks too. They leave masks and ControlNet residuals whole, skip ids of an unexpected rank with only
a warning, and need a token for every rank; and nothing in them checks that the ranks agree.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_attn.models.attention import RING, broadcastable
from trt_attn.models.base import IMAGE, TEXT
from trt_attn.models.flux1 import RESIDUALS
from trt_attn.ops import FlashAttention
from trt_attn.ops.autograd import WithoutGradient
from trt_attn.parallel.checks import OPTIONS, agree_on_call
from trt_attn.parallel.peers import Peers
from trt_attn.parallel.ring import Ring, check_mask
from trt_attn.parallel.schedule import even_shards, schedule_for
from trt_attn.parallel.split import Split

# Each argument that has tokens, along its last dimension but one, and the stream that they belong to.
_STREAMS = {IMAGE: IMAGE, TEXT: TEXT, "img_ids": IMAGE, "txt_ids": TEXT}


@dataclass(frozen=True)
class _ModelRing(Ring):
    image: Split


@dataclass(eq=False)
class Sharding:
    peers: Peers
    head_ranks: int
    op: FlashAttention

    @torch.compiler.disable
    def split_inputs(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The ranks agree here, so that no attention layer makes the host wait."""
        given = dict(zip(list(inspect.signature(type(model).forward).parameters)[1:], args, strict=False)) | kwargs
        agree_on_call(self.peers, model, given, {"head_ranks": self.head_ranks, **self.op.attributes()})

        (batch, image_tokens, _), text_tokens = given[IMAGE].shape, given[TEXT].shape[1]
        splits = {name: Split(given[name].shape[1], group=self.peers.group) for name in (IMAGE, TEXT)}
        own = {name: splits[stream].take(given[name], -2) for name, stream in _STREAMS.items()}
        for name in RESIDUALS:
            if given.get(name) is not None:
                own[name] = [splits[IMAGE].take(x, -2) for x in given[name]]  # type: ignore[assignment]

        # A rank holds some text and then some image, and the ring sees the tokens in that order.
        texts, images = (even_shards(tokens, self.peers.size) for tokens in (text_tokens, image_tokens))
        options, tokens = dict(given.get(OPTIONS) or {}), text_tokens + image_tokens
        if (mask := broadcastable(options.pop("attention_mask", None), batch, tokens)) is not None:
            check_mask(mask, batch, tokens, tokens, None)
            mask = _in_ring_order(mask, texts, images)
        lengths = tuple((len(text) + len(image),) for text, image in zip(texts, images, strict=True))
        schedule = schedule_for(self.peers.rank, self.head_ranks, lengths, lengths, "contiguous", False)
        options[RING] = _ModelRing(self.peers, schedule, self.op, mask, splits[IMAGE])
        return (), given | own | {OPTIONS: options}

    @torch.compiler.disable
    def gather_output(self, _: Any, __: Any, kwargs: dict[str, Any], output: Any) -> Any:
        gather = partial(kwargs[OPTIONS][RING].image.gather, dim=1)
        sample = WithoutGradient.apply("A model that is fused over a group has no gradient.", gather, output[0])
        return (sample,) if isinstance(output, tuple) else type(output)(sample=sample)


def _in_ring_order(mask: Tensor, texts: Sequence[range], images: Sequence[range]) -> Tensor:
    for dim in range(max(0, mask.ndim - 2), mask.ndim):
        if mask.shape[dim] > 1:
            pieces = mask.split([len(cut) for cut in (*texts, *images)], dim)
            mask = torch.cat([piece for rank in range(len(texts)) for piece in pieces[rank :: len(texts)]], dim)
    return mask
