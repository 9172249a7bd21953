"""Cuts whole tensors into the slices that `ring_attention` takes, and puts slices together again."""

import gc
from collections.abc import Sequence
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trt_attn.errors import InputError, one_of
from trt_attn.ops.dtypes import name_of
from trt_attn.parallel.peers import CallInfo, Peers
from trt_attn.parallel.ring import refuse_create_graph
from trt_attn.parallel.schedule import ORDERS, even_shards, runs_of

# Slices look alike in either order, so `check_order` goes by the Splits that are in use.
_splits: "WeakSet[Split]" = WeakSet()
_split_of_slice: Any = WeakIdKeyDictionary()  # This also keeps a Split for as long as its slices.


class Split:
    """An even share of a sequence for each rank of `group`, by default the world.

    `tokens` is the length of the whole sequence, or the `cu_seqlens` of several packed ones, which are each shared out.
    """

    def __init__(self, tokens: int | Tensor | Sequence[int], *, group: Any = None, order: str = "contiguous") -> None:
        one_of("order", order, ORDERS)
        tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if not isinstance(tokens, Sequence) and not (isinstance(tokens, Integral) and int(tokens) >= 0):
            raise InputError(f"tokens is {tokens!r}; pass the length of the whole sequence, as a whole number.")
        self._peers = Peers(group)
        self._order = order
        self._whole = [int(tokens)] if isinstance(tokens, Integral) else sequence_lengths(tokens)
        by_sequence = [map(len, even_shards(length, self._peers.size)) for length in self._whole]
        self._lengths = tuple(zip(*by_sequence, strict=True))
        self._runs = runs_of(self._lengths, order)
        _splits.add(self)

    @property
    def cu_seqlens(self) -> list[int]:
        """The bounds of this rank's slice of each sequence."""
        return [0, *accumulate(self._lengths[self._peers.rank])]

    def take(self, x: Tensor, dim: int) -> Tensor:
        """A copy of this rank's slice of `x`, whose tokens lie along `dim`."""
        _check_length(x, dim, sum(self._whole), "the whole")
        firsts = [0, *accumulate(self._whole)]
        runs = self._runs[self._peers.rank]
        pieces = [x.narrow(dim, firsts[run.sequence] + run.start, run.length) for run in runs]
        local = torch.cat(pieces or [x.narrow(dim, 0, 0)], dim)
        if not torch.compiler.is_compiling():
            _split_of_slice[local] = self
        return local

    @torch.compiler.disable
    def gather(self, x: Tensor, dim: int) -> Tensor:
        """The whole tensor, from each rank's slice. Every rank calls it, and gets the result.

        The gradient of `x` is this rank's slice of the result's gradient, which suits ranks that compute the same loss.
        """

        def describe() -> tuple[CallInfo, None]:
            _check_length(x, dim, self.cu_seqlens[-1], "this rank's slice")
            self._peers.check_device(x.device)
            shape = list(x.shape)
            shape[dim] = sum(self._whole)
            tensor = {"dtype": name_of(x.dtype), "device": x.device.type, "dim": dim % x.ndim, "the whole shape": shape}
            return tensor | {"the lengths": self._whole, "order": self._order}, None

        self._peers.agree("Split.gather", x, describe)
        return _Gather.apply(self, x, dim)

    def _gather(self, dim: int, x: Tensor) -> Tensor:
        shape = list(x.shape)
        shape[dim] = max(map(sum, self._lengths))
        padded = x.new_zeros(shape)
        padded.narrow(dim, 0, x.shape[dim]).copy_(x)
        parts = self._peers.all_gather(padded)
        runs = sorted(run for held in self._runs for run in held)
        return torch.cat([parts[run.rank].narrow(dim, run.row, run.length) for run in runs] or [x], dim)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, split: Split, x: Tensor, dim: int) -> Tensor:
        ctx.split, ctx.dim = split, dim
        return split._gather(dim, x)

    @staticmethod
    def backward(ctx: Any, whole: Tensor) -> tuple[None, Tensor, None]:
        refuse_create_graph("A sequence that is split over ranks")
        return None, ctx.split.take(whole, ctx.dim), None


def check_order(peers: Peers, order: str, name: str, x: Tensor, lengths: Sequence[int]) -> None:
    """Raise InputError if `x`, this rank's slice of sequences with those `lengths` here, was cut in another order.

    `x` has usually been computed from a slice. In that case `x` is judged by the Splits in use that give such lengths.
    """

    def is_other_order() -> bool:
        splits = [_split_of_slice[x]] if x in _split_of_slice else list(_splits)
        orders = {
            split._order
            for split in splits
            if split._peers.group is peers.group and split._lengths[peers.rank] == tuple(lengths)
        }
        return bool(orders) and order not in orders

    if peers.size == 1 or not any(lengths) or not is_other_order():
        return
    gc.collect()  # A Split that is only waiting to be collected is not in use.
    if is_other_order():
        (other,) = set(ORDERS) - {order}
        raise InputError(
            f"order is {order!r}, but {name} has the tokens of a Split whose order is {other!r}, so causality or the "
            f"mask would hide the wrong keys. Pass order={other!r}, or cut {name} with Split(..., order={order!r})."
        )


def sequence_lengths(cu_seqlens: Any) -> list[int]:
    bounds = cu_seqlens.tolist() if hasattr(cu_seqlens, "tolist") else cu_seqlens
    if not (
        isinstance(bounds, Sequence)
        and len(bounds) > 1
        and all(isinstance(bound, Integral) for bound in bounds)
        and bounds[0] == 0
        and all(start <= end for start, end in pairwise(bounds))
    ):
        raise InputError(f"cu_seqlens is {bounds!r:.80}, expected whole numbers that rise from 0, like [0, 70, 100].")
    return [int(end - start) for start, end in pairwise(bounds)]


def _check_length(x: Any, dim: int, tokens: int, what: str) -> None:
    if not isinstance(x, Tensor):
        raise InputError(f"Split got a {type(x).__name__}; pass a torch.Tensor.")
    if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim or x.shape[dim] != tokens:
        raise InputError(f"Split got shape {list(x.shape)}, expected the {tokens} tokens of {what} along dim {dim}.")
