"""Carries out a schedule on `[B, S, H, D]` tensors that the ranks have agreed on."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.ops import FlashAttention, dtypes
from trt_attn.ops.contract import Spec
from trt_attn.parallel.peers import Peers, Transfer, WithoutGradient
from trt_attn.parallel.schedule import Heads, Run, Schedule, Span, Task, head_stages
from trt_attn.plugins.pytorch import attention_merge, flash_attention


@dataclass(frozen=True)
class Ring:
    peers: Peers
    schedule: Schedule
    op: FlashAttention
    mask: Tensor | None  # over the whole sequence

    @torch.compiler.disable
    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        plan, mask = self.schedule, self.mask
        if mask is not None:
            check_mask(mask, len(q), sum(map(sum, plan.q_lengths)), sum(map(sum, plan.k_lengths)), q.shape[2])
            mask = mask[(None,) * (4 - mask.ndim)]
        return WithoutGradient.apply(self._ulysses if len(plan.ulysses_group) > 1 else self._ring, q, k, v, mask)

    def _ring(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Ring attention. The next K/V block's transfer overlaps the kernels on this one."""
        plan, accumulator = self.schedule, _Accumulator(self.op, self.schedule, q, mask)
        k, v = k.contiguous(), v.contiguous()
        for tasks, arriving in zip(plan.tasks, plan.block_tokens[1:], strict=False):
            # Posted first: NCCL's stream waits for all that the current stream holds at this moment.
            shape = (len(k), arriving, *k.shape[2:])
            sends = [(plan.next_rank, k), (plan.next_rank, v)]
            with self.peers.post(sends, [(plan.previous_rank, shape)] * 2) as transfer:
                accumulator.add(tasks, k, v)
            k, v = transfer.wait()
        accumulator.add(plan.tasks[-1], k, v)
        return accumulator.result()

    def _ulysses(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """All-to-all from a slice of the tokens to a slice of the heads, ring attention on those, and back."""
        plan = self.schedule
        stages = head_stages(q.shape[2], k.shape[2], len(plan.ulysses_group))
        with ExitStack() as posted:
            arriving = [posted.enter_context(self._all_to_all_heads(stage, q, k, v)) for stage in stages]
            returning = [
                posted.enter_context(self._all_to_all_tokens(stage, self._stage(stage, transfer.wait(), mask), q.shape))
                for stage, transfer in zip(stages, arriving, strict=True)
            ]
            out = q.new_empty(q.shape)
        for stage, transfer in zip(stages, returning, strict=True):
            for heads, part in zip(stage, transfer.wait(), strict=True):
                out[:, :, heads.q.start : heads.q.stop] = part
        return out

    def _own(self, stage: Sequence[Heads]) -> Heads:
        return stage[self.schedule.ulysses_group.index(self.peers.rank)]

    def _all_to_all_heads(self, stage: Sequence[Heads], q: Tensor, k: Tensor, v: Tensor) -> Transfer:
        plan, own = self.schedule, self._own(stage)
        sends, receives = [], []
        for member, heads in zip(plan.ulysses_group, stage, strict=True):
            sends += [(member, _heads(q, heads.q)), (member, _heads(k, heads.kv)), (member, _heads(v, heads.kv))]
            receives += [(member, (len(q), sum(plan.q_lengths[member]), len(own.q), q.shape[3]))]
            receives += [(member, (len(q), sum(plan.k_lengths[member]), len(own.kv), q.shape[3]))] * 2
        return self.peers.post(sends, receives)

    def _stage(self, stage: Sequence[Heads], received: list[Tensor], mask: Tensor | None) -> Tensor:
        plan = self.schedule

        def pool(parts: Sequence[Tensor], runs: Sequence[Run]) -> Tensor:
            pieces = [parts[plan.ulysses_group.index(run.rank)].narrow(1, run.row, run.length) for run in runs]
            return torch.cat(pieces or [parts[0]], 1)

        q, k, v = (pool(received[i::3], runs) for i, runs in enumerate((plan.q_runs, plan.k_runs, plan.k_runs)))
        received.clear()
        if mask is not None and mask.shape[1] > 1:
            mask = _heads(mask, self._own(stage).q, 1)
        return self._ring(q, k, v, mask)

    def _all_to_all_tokens(self, stage: Sequence[Heads], out: Tensor, shape: Sequence[int]) -> Transfer:
        plan = self.schedule
        pieces = {member: [out[:, :0]] for member in plan.ulysses_group}
        for run, piece in zip(plan.q_runs, out.split([run.length for run in plan.q_runs], 1), strict=True):
            pieces[run.rank].append(piece)
        sends = [(member, torch.cat(each, 1)) for member, each in pieces.items()]
        shapes = [(*shape[:2], len(heads.q), shape[3]) for heads in stage]
        return self.peers.post(sends, list(zip(plan.ulysses_group, shapes, strict=True)))


class _Accumulator:
    """The partial output of each span of queries. It stays in fp32 until the span's last task, which rounds it."""

    def __init__(self, op: FlashAttention, schedule: Schedule, q: Tensor, mask: Tensor | None) -> None:
        self.op, self.mask, self.like = op, mask, q
        self.queries = {span: _rows(q, span).contiguous() for span in schedule.spans}
        self.remaining = Counter(task.queries for tasks in schedule.tasks for task in tasks)
        self.partials: dict[Span, Any] = {}

    def add(self, tasks: Sequence[Task], k: Tensor, v: Tensor) -> None:
        for task in tasks:
            self.remaining[task.queries] -= 1
            self.partials[task.queries] = self._after(task, _rows(k, task.keys), _rows(v, task.keys))

    def _after(self, task: Task, k: Tensor, v: Tensor) -> Any:
        span, earlier = task.queries, self.partials.get(task.queries)
        more = self.remaining[span] > 0
        mask = None if self.mask is None else _positions(_positions(self.mask, 2, span), 3, task.keys)
        op = replace(self.op, causal=task.causal, partial=more or earlier is not None)
        result = flash_attention(self.queries[span], k, v, mask, **op.attributes())
        if earlier is None:
            return result
        out_dtype = torch.float32 if more else k.dtype
        return attention_merge([earlier, result], out_dtype=out_dtype, partial=more, deterministic=op.deterministic)

    def result(self) -> Tensor:
        outs = [
            self.partials[span] if span in self.partials else torch.zeros_like(q) for span, q in self.queries.items()
        ]
        return _joined(outs or [torch.empty_like(self.like)], 1)


def check_mask(mask: Tensor, batch: int, queries: int, keys: int, heads: int | None) -> None:
    """Against the whole sequence, so that all ranks come to the same verdict."""
    q, kv = Spec("fp32", (batch, queries, heads, 1)), Spec("fp32", (batch, keys, 1, 1))
    try:
        FlashAttention().checked([q, kv, kv, dtypes.spec_of(mask)])
    except InputError as error:
        advice = " Give every rank the mask of the whole sequence." if "has shape" in str(error) else ""
        raise InputError(f"{error}{advice}") from None


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _rows(x: Tensor, span: Span) -> Tensor:
    return x[:, span[0].row : span[-1].row + span[-1].length]


def _positions(mask: Tensor, dim: int, span: Span) -> Tensor:
    return mask if mask.shape[dim] == 1 else _joined([mask.narrow(dim, run.start, run.length) for run in span], dim)


def _heads(x: Tensor, heads: Sequence[int], dim: int = 2) -> Tensor:
    """By slices, since a list as an index would be copied to the GPU, and make the host wait."""
    if len(set(heads)) == len(heads):
        return x.narrow(dim, heads[0], len(heads))
    return torch.stack([x.select(dim, head) for head in heads], dim)
