"""The hooks that give each rank a slice of a transformer's tokens, and join the output.

diffusers has such hooks too. They leave masks and ControlNet residuals whole, skip ids of an unexpected rank with only
a warning, and need a token for every rank; and nothing in them checks that the ranks agree.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from trt_attn.errors import InputError
from trt_attn.families.base import IMAGE
from trt_attn.families.blocks import find_blocks
from trt_attn.ops import FlashAttention
from trt_attn.parallel.checks import WeightAgreement, agree_on_call, layout_of
from trt_attn.parallel.gradients import WholeGradients
from trt_attn.parallel.peers import Peers
from trt_attn.parallel.ring import Ring, check_mask
from trt_attn.parallel.schedule import even_shards, schedule_for
from trt_attn.parallel.split import Split


@dataclass(frozen=True)
class _Call:
    lengths: dict[str, int]  # of each stream
    mask: Tensor | None  # in the ring's order


class Sharding:
    """The hooks that split a model's tokens over the ranks. They stay installed until `remove`."""

    def __init__(self, model: Any, peers: Peers, head_ranks: int, op: FlashAttention) -> None:
        self.peers = peers
        self.head_ranks = head_ranks
        self.op = op
        self.layout = layout_of(model)
        self._gradients = WholeGradients(peers)
        self._weights = WeightAgreement(peers, self._gradients)
        self._running: _Call | None = None
        # Gradient checkpointing runs a block again after its call, with the same rotary tables.
        self._by_table: Any = WeakIdKeyDictionary()
        self._head_hook: RemovableHandle | None = None  # For one call, since PEFT wraps and copies layers.
        self._hooks = [
            model.register_forward_pre_hook(self._start_call, with_kwargs=True),
            model.register_forward_hook(self._end_call, prepend=True, always_call=True),
        ]
        for index, block in enumerate(find_blocks(model).values()):
            if inputs := {**self.layout.block_inputs, **({} if index else self.layout.first_block_inputs)}:
                hook = partial(self._split_block_inputs, inputs)
                self._hooks.append(block.register_forward_pre_hook(hook, with_kwargs=True))
        for path, dim in self.layout.table_outputs.items():
            self._hooks.append(model.get_submodule(path).register_forward_hook(partial(self._split_tables, dim)))

    def remove(self) -> None:
        self._forget_call()
        for hook in self._hooks:
            hook.remove()
        self._gradients.remove()

    @torch.compiler.disable
    def attend(self, path: str, q: Tensor, k: Tensor, v: Tensor, masked: bool, table: Tensor) -> Tensor:
        """Run ring attention for the attention module at `path`."""
        if not (call := self._running or self._by_table.get(table)):
            raise InputError(
                "The sequence was not split over the ranks; call transformer(...), not its forward method."
            )
        self._by_table[table] = call
        shards = [even_shards(call.lengths[name], self.peers.size) for name in self.layout.streams(path, call.lengths)]
        lengths = tuple((sum(map(len, rank_shards)),) for rank_shards in zip(*shards, strict=True))
        schedule = schedule_for(self.peers.rank, self.head_ranks, lengths, lengths, "contiguous", False)
        return Ring(self.peers, schedule, self.op, call.mask if masked else None).attend(q, k, v)

    @torch.compiler.disable
    def _start_call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The ranks agree here, so that no attention layer makes the host wait."""
        arguments = _by_name(model, args, kwargs)
        agree_on_call(self.peers, model, arguments, {"head_ranks": self.head_ranks, **self.op.attributes()})
        self._weights.check(model, arguments[IMAGE].device)
        lengths = self.layout.lengths(model, arguments)
        tokens = sum(lengths.values())
        if (mask := self.layout.mask(arguments, tokens)) is not None:
            check_mask(mask, len(arguments[IMAGE]), tokens, tokens, None)
            mask = _in_ring_order(mask, [even_shards(length, self.peers.size) for length in lengths.values()])
        self._forget_call()  # KeyboardInterrupt skips `_end_call`.
        if self.layout.head:
            head = model.get_submodule(self.layout.head)
            self._head_hook = head.register_forward_hook(lambda _, __, output: self._gather(model, output))
        self._running = _Call(lengths, mask)
        whole = {name: self._gradients.of_input(x) for name, x in arguments.items()}
        return (), self._split(self.layout.model_inputs, whole) | self.layout.changed(arguments)

    @torch.compiler.disable
    def _end_call(self, model: Any, _: Any, output: Any) -> Any:
        """`output` is None if the call failed."""
        try:
            if output is None or self.layout.head:
                return output
            sample = self._gather(model, output[0])
            return (sample,) if isinstance(output, tuple) else replace(output, sample=sample)
        finally:
            self._forget_call()

    def _forget_call(self) -> None:
        if self._head_hook:
            self._head_hook.remove()
        self._running = self._head_hook = None

    @torch.compiler.disable
    def _gather(self, model: Any, own: Tensor) -> Tensor:
        assert self._running
        split = Split(self._running.lengths[IMAGE], group=self.peers.group)
        return split.gather(self._gradients.of_output(model, own), 1)

    @torch.compiler.disable
    def _split_block_inputs(self, dims: Mapping[str, int], block: Any, args: Any, kwargs: Any) -> Any:
        return (), self._split(dims, _by_name(block, args, kwargs))

    @torch.compiler.disable
    def _split_tables(self, dim: int, _: Any, __: Any, tables: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self._own(table, dim) for table in tables)

    def _split(self, dims: Mapping[str, int], given: dict[str, Any]) -> dict[str, Any]:
        return given | {name: self._own(given[name], dim) for name, dim in dims.items() if given.get(name) is not None}

    def _own(self, x: Any, dim: int) -> Any:
        if not isinstance(x, Tensor):
            return [self._own(item, dim) for item in x]
        return Split(x.shape[dim], group=self.peers.group).take(x, dim) if dim < x.ndim else x


def _by_name(module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(list(inspect.signature(type(module).forward).parameters)[1:], args, strict=False)) | kwargs


def _in_ring_order(mask: Tensor, streams: Sequence[Sequence[range]]) -> Tensor:
    """A rank holds its slice of each stream in turn, and the ring sees the tokens in that order."""
    ranks = len(streams[0])
    for dim in range(max(0, mask.ndim - 2), mask.ndim):
        if mask.shape[dim] > 1:
            pieces = mask.split([len(cut) for shards in streams for cut in shards], dim)
            mask = torch.cat([piece for rank in range(ranks) for piece in pieces[rank::ranks]], dim)
    return mask
