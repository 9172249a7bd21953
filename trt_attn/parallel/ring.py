"""Carries out a schedule on `[B, S, H, D]` tensors that the ranks have agreed on."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.ops import FlashAttention, dtypes, torch_ops
from trt_attn.ops.autograd import WithoutGradient, why_no_gradient
from trt_attn.ops.backward import AttentionDelta, FlashAttentionBackward
from trt_attn.ops.contract import Spec
from trt_attn.ops.split_lse import is_additive, merge_split, with_lse
from trt_attn.parallel.peers import Peers, Transfer
from trt_attn.parallel.schedule import Heads, Schedule, Span, Task
from trt_attn.parallel.ulysses import Ulysses, take_heads
from trt_attn.plugins.cuda.launcher import leaving_sms_free
from trt_attn.plugins.pytorch import attention_merge, flash_attention

_SMS_FOR_TRANSFERS = 16


def sms_for_transfers() -> int:
    """How many SMs attention leaves to NCCL, whose kernels cannot share one with a persistent block."""
    most = os.environ.get("NCCL_MAX_CTAS", "")
    return int(most) if most.isdecimal() else _SMS_FOR_TRANSFERS


class _Saved(NamedTuple):
    """What one ring keeps for its backward pass."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor  # in fp32
    lse: Tensor


@dataclass(frozen=True)
class Ring:
    peers: Peers
    schedule: Schedule
    op: FlashAttention
    mask: Tensor | None  # over the whole sequence

    @torch.compiler.disable
    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        plan = self.schedule
        inputs = [q, k, v]
        if self.mask is not None:
            check_mask(self.mask, len(q), sum(map(sum, plan.q_lengths)), sum(map(sum, plan.k_lengths)), q.shape[2])
            inputs.append(self.mask[(None,) * (4 - self.mask.ndim)])
        if not needs_gradient(inputs):
            return self.forward(None, *inputs)
        if reason := why_no_gradient(self.op, inputs):
            return WithoutGradient.apply(reason, partial(self.forward, None), *inputs)
        return _RingAttention.apply(self, *inputs)

    def forward(
        self, saved: list[_Saved] | None, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Compute the output. What the backward pass needs is appended to `saved`, unless `saved` is None."""
        if len(self.schedule.ulysses_group) == 1:
            return self._ring(saved, q, k, v, mask=mask)
        ulysses = Ulysses(self.peers, self.schedule, q.shape[2], k.shape[2])

        def compute(_: int, heads: Heads, qkv: list[Tensor]) -> list[Tensor]:
            return [self._ring(saved, *qkv, mask=_own(mask, heads))]

        with leaving_sms_free(sms_for_transfers() if len(ulysses.stages) > 1 else 0):  # for another stage's transfers
            return ulysses.by_heads(compute, [q, k, v])[0]

    def backward(self, saved: Sequence[_Saved], kv_heads: int, d_out: Tensor, mask: Tensor | None) -> list[Tensor]:
        """dQ, dK and dV. Each is rounded once, when its sum is complete."""
        if len(self.schedule.ulysses_group) == 1:
            return [x.to(d_out.dtype) for x in self._ring_backward(saved[0], d_out.contiguous(), mask)]
        ulysses = Ulysses(self.peers, self.schedule, d_out.shape[2], kv_heads)
        sent_as = torch.float32 if ulysses.repeats_kv_heads else d_out.dtype

        def compute(stage: int, heads: Heads, pooled: list[Tensor]) -> list[Tensor]:
            return [x.to(sent_as) for x in self._ring_backward(saved[stage], pooled[0], _own(mask, heads))]

        return [x.to(d_out.dtype) for x in ulysses.by_heads(compute, [d_out])]

    def _pass_on(self, step: int, k: Tensor, v: Tensor) -> Transfer:
        """Send `k` and `v` of this step's block, and receive the next step's; after the last step, this rank's own."""
        plan = self.schedule
        shape = (len(k), plan.block_tokens[(step + 1) % len(plan.tasks)], *k.shape[2:])
        return self.peers.post([(plan.next_rank, k), (plan.next_rank, v)], [(plan.previous_rank, shape)] * 2)

    def _ring(self, saved: list[_Saved] | None, *qkv: Tensor, mask: Tensor | None) -> Tensor:
        """Ring attention. The next K/V block's transfer overlaps the kernels on the current block."""
        plan = self.schedule
        q, k, v = qkv
        accumulator = _Accumulator(self.op, plan, q, mask, stays_partial=saved is not None)
        k, v = k.contiguous(), v.contiguous()
        for step, tasks in enumerate(plan.tasks[:-1]):
            # Posted first: NCCL's stream waits for all that the current stream holds at this moment.
            with self._pass_on(step, k, v) as transfer, leaving_sms_free(sms_for_transfers()):
                accumulator.add(tasks, k, v)
            k, v = transfer.wait()
        accumulator.add(plan.tasks[-1], k, v)
        if saved is None:
            return accumulator.result()
        saved.append(_Saved._make((*qkv, *accumulator.partial_result())))
        return saved[-1].out.to(q.dtype)

    def _ring_backward(self, saved: _Saved, d_out: Tensor, mask: Tensor | None) -> list[Tensor]:
        """K and V go round again. The fp32 sums of their gradients follow one step behind, and end where they began."""
        plan = self.schedule
        q, k, v, out, lse = saved
        op = FlashAttentionBackward(**replace(self.op, partial=1).attributes())
        (delta,) = torch_ops.run(AttentionDelta(deterministic=op.deterministic), [out, d_out])
        dq = torch.zeros_like(out)
        sums = None
        with ExitStack() as posted:
            for step, tasks in enumerate(plan.tasks):
                block = posted.enter_context(self._pass_on(step, k, v)) if step + 1 < len(plan.tasks) else None
                dk, dv = (out.new_zeros(k.shape) for _ in range(2))
                for task in tasks:
                    queries, keys = task.queries, task.keys
                    inputs = [_rows(q, queries), _rows(k, keys), _rows(v, keys), _rows(d_out, queries)]
                    inputs += [_rows(lse, queries, 2), _rows(delta, queries, 2)]
                    inputs += [] if mask is None else [_mask_of(task, mask)]
                    parts = torch_ops.run(replace(op, causal=task.causal), inputs)
                    for total, span, part in zip((dq, dk, dv), (queries, keys, keys), parts, strict=True):
                        _rows(total, span).add_(part)
                if sums is not None:
                    dk, dv = map(Tensor.add_, (dk, dv), sums.wait())
                if len(plan.tasks) > 1:
                    sums = posted.enter_context(self._pass_on(step, dk, dv))
                if block is not None:
                    k, v = block.wait()
        return [dq, *((dk, dv) if sums is None else sums.wait())]


class _RingAttention(torch.autograd.Function):
    """One node for the whole exchange, so that its transfers come in the same order on every rank."""

    @staticmethod
    def forward(ctx: Any, ring: Ring, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        saved: list[_Saved] = []
        out = ring.forward(saved, q, k, v, mask)
        ctx.ring, ctx.kv_heads = ring, k.shape[2]
        ctx.save_for_backward(mask, *chain.from_iterable(saved))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("Ring attention")
        mask, *tensors = ctx.saved_tensors
        size = len(_Saved._fields)
        saved = [_Saved(*tensors[first : first + size]) for first in range(0, len(tensors), size)]
        return None, *ctx.ring.backward(saved, ctx.kv_heads, d_out, mask), None


class _Accumulator:
    """The partial output of each span of queries. It stays in fp32 until the span's last task, which rounds it."""

    def __init__(
        self, op: FlashAttention, schedule: Schedule, q: Tensor, mask: Tensor | None, stays_partial: bool
    ) -> None:
        self.op, self.mask, self.like, self.stays_partial = op, mask, q, stays_partial
        self.queries = {span: _rows(q, span).contiguous() for span in schedule.spans}
        self.remaining = Counter(task.queries for tasks in schedule.tasks for task in tasks)
        self.partials: dict[Span, Any] = {}

    def add(self, tasks: Sequence[Task], k: Tensor, v: Tensor) -> None:
        for task in tasks:
            self.remaining[task.queries] -= 1
            self.partials[task.queries] = self._after(task, _rows(k, task.keys), _rows(v, task.keys))

    def _after(self, task: Task, k: Tensor, v: Tensor) -> Any:
        span = task.queries
        earlier = self.partials.get(task.queries)
        more = self.remaining[span] > 0 or self.stays_partial
        mask = None if self.mask is None else _mask_of(task, self.mask)
        op = replace(self.op, causal=task.causal, partial=more or earlier is not None)
        if op.partial and is_additive(mask):
            result: Any = tuple(torch_ops.call(with_lse(op, mask), [self.queries[span], k, v, mask]))
        else:
            result = flash_attention(self.queries[span], k, v, mask, **op.attributes())
        if earlier is None:
            return result
        merge = merge_split if is_additive(mask) else attention_merge
        out_dtype = torch.float32 if more else k.dtype
        return merge([earlier, result], out_dtype=out_dtype, partial=more, deterministic=op.deterministic)

    def result(self) -> Tensor:
        outs = [
            self.partials[span] if span in self.partials else torch.zeros_like(q) for span, q in self.queries.items()
        ]
        return _joined(outs or [torch.empty_like(self.like)], 1)

    def partial_result(self) -> tuple[Tensor, Tensor]:
        """The fp32 output and its log-sum-exp. Needs `stays_partial`."""
        pairs = [self.partials.get(span) or self._without_keys(q) for span, q in self.queries.items()]
        outs, lses = zip(*pairs or [self._without_keys(self.like)], strict=True)
        return _joined(outs, 1), _joined(lses, 2)

    def _without_keys(self, q: Tensor) -> tuple[Tensor, Tensor]:
        out = q.new_zeros(q.shape, dtype=torch.float32)
        lse = out.new_full((len(q), q.shape[2], q.shape[1]), -torch.inf)
        if is_additive(self.mask):
            lse = torch.stack([torch.full_like(lse, torch.finfo(lse.dtype).min), lse], -1)
        return out, lse


def refuse_create_graph(what: str) -> None:
    """Raise InputError in a backward pass with `create_graph=True`.

    Autograd does not see what ranks exchange, so a second derivative would lack those terms.
    """
    if torch.is_grad_enabled():
        raise InputError(f"{what} has no second derivative; leave out create_graph=True.")


def needs_gradient(tensors: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def check_mask(mask: Tensor, batch: int, queries: int, keys: int, heads: int | None) -> None:
    """Check the mask against the whole sequence, so that all ranks come to the same verdict."""
    q, kv = Spec("fp32", (batch, queries, heads, 1)), Spec("fp32", (batch, keys, 1, 1))
    try:
        FlashAttention().checked([q, kv, kv, dtypes.spec_of(mask)])
    except InputError as error:
        advice = " Give every rank the mask of the whole sequence." if "has shape" in str(error) else ""
        raise InputError(f"{error}{advice}") from None


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _rows(x: Tensor, span: Span, dim: int = 1) -> Tensor:
    return x.narrow(dim, span[0].row, span[-1].row + span[-1].length - span[0].row)


def _mask_of(task: Task, mask: Tensor) -> Tensor:
    for dim, span in ((2, task.queries), (3, task.keys)):
        if mask.shape[dim] > 1:
            mask = _joined([mask.narrow(dim, run.start, run.length) for run in span], dim)
    return mask


def _own(mask: Tensor | None, heads: Heads) -> Tensor | None:
    return mask if mask is None or mask.shape[1] == 1 else take_heads(mask, heads.q, 1)
