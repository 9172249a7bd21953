"""Keeps recent prompts' embeddings, so that a prompt which comes again is neither tokenised nor encoded."""

import re
from collections.abc import Callable, Hashable, Iterator
from functools import wraps
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from xxhash import xxh128

_MOST_BYTES = 256 * 2**20  # in host memory, which the GPU's plan does not count: 60 prompts of FLUX.1
_ENTRY_BYTES = 2**16  # for an entry's key, which holds the prompt
_BLOCK_METHOD = re.compile(r"_?get_\w*prompt_embeds")  # A modular pipeline has no `encode_prompt`.


class _Unknown(Exception):
    """An argument whose effect on the embeddings no key can hold, such as a random generator."""


class _Stored:
    """A copy of a tensor on the host. A pipeline may change the embeddings that it gets, so each call gets its own."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.device = tensor.to("cpu", copy=True), tensor.device

    def restored(self) -> Tensor:
        return self.tensor.to(self.device, copy=True)


class _Entry(NamedTuple):
    result: Any
    bytes: int


class PromptCache:
    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self.encoder_state: Hashable = ()  # whatever else the embeddings depend on: the text encoders' active LoRAs
        self._entries = LRUCache[Hashable, _Entry](most_bytes, getsizeof=lambda entry: entry.bytes)

    @property
    def bytes(self) -> int:
        return int(self._entries.currsize)

    def install(self, pipe: Any) -> None:
        """Make the pipeline look here before it encodes a prompt. Images that its encoder sees are part of the key."""
        if hasattr(pipe, "encode_prompt"):
            pipe.encode_prompt = self._cached(pipe.encode_prompt, pipe)
        for block in _blocks(pipe._blocks) if hasattr(pipe, "_blocks") else ():
            for name in filter(_BLOCK_METHOD.fullmatch, dir(block)):
                setattr(block, name, self._cached(getattr(block, name), pipe))

    def _cached(self, encode: Callable[..., Any], pipe: Any) -> Callable[..., Any]:
        @wraps(encode)
        def cached(*args: Any, **kwargs: Any) -> Any:
            is_guided = getattr(pipe, "do_classifier_free_guidance", None)  # Some then encode a negative prompt too.
            try:
                key = encode.__qualname__, self.encoder_state, _key([args, kwargs, is_guided])
            except _Unknown:
                return encode(*args, **kwargs)
            if entry := self._entries.get(key):
                return tree_map_only(_Stored, _Stored.restored, entry.result)
            result = encode(*args, **kwargs)
            size = _ENTRY_BYTES + sum(leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
            if size <= self._entries.maxsize:
                self._entries[key] = _Entry(tree_map_only(Tensor, _Stored, result), size)
            return result

        return cached


def _blocks(block: Any) -> Iterator[Any]:
    yield block
    for inner in block.sub_blocks.values():
        yield from _blocks(inner)


def _key(value: Any) -> Hashable:
    if value is None or isinstance(value, str | int | float | torch.device | torch.dtype):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, dict):
        return tuple((name, _key(item)) for name, item in value.items())
    if isinstance(value, Image.Image):
        return value.mode, value.size, xxh128(value.tobytes()).digest()
    if isinstance(value, nn.Module | PreTrainedTokenizerBase | ProcessorMixin):  # They live as long as the pipeline.
        return id(value)
    raise _Unknown
