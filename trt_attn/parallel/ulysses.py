"""All-to-all from a slice of the tokens to a slice of the heads, and back."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from trt_attn.parallel.peers import Peers, Transfer
from trt_attn.parallel.schedule import Heads, Schedule, head_stages

# Takes a stage's number, this rank's heads in that stage, and the pooled tensors.
Compute = Callable[[int, Heads, list[Tensor]], Sequence[Tensor]]


class Ulysses:
    """In each list of `[B, S, H, D]` tensors here, the first has Q's tokens and heads, and any others have K's."""

    def __init__(self, peers: Peers, schedule: Schedule, heads: int, kv_heads: int) -> None:
        self.peers, self.plan, self.members = peers, schedule, schedule.ulysses_group
        self.heads, self.kv_heads = heads, kv_heads
        self.stages = head_stages(heads, kv_heads, len(self.members))

    @property
    def repeats_kv_heads(self) -> bool:
        """Whether what comes back for a K/V head is a sum of several parts."""
        return sum(len(heads.kv) for stage in self.stages for heads in stage) > self.kv_heads

    def by_heads(self, compute: Compute, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Run `compute` on this rank's heads, and return this rank's tokens of the results.

        One stage's transfers overlap another stage's kernels.
        """
        with ExitStack() as posted:
            arriving = [posted.enter_context(self._to_heads(stage, inputs)) for stage in self.stages]
            returning = [
                posted.enter_context(
                    self._to_tokens(stage, compute(number, self._own(stage), self._pooled(transfer.wait())))
                )
                for number, (stage, transfer) in enumerate(zip(self.stages, arriving, strict=True))
            ]
            return self._joined(returning)

    def _own(self, stage: Sequence[Heads]) -> Heads:
        return stage[self.members.index(self.peers.rank)]

    def _shape(self, like: Tensor, index: int, rank: int, heads: Heads) -> tuple[int, ...]:
        lengths, head_indices = (self.plan.k_lengths, heads.kv) if index else (self.plan.q_lengths, heads.q)
        return len(like), sum(lengths[rank]), len(head_indices), like.shape[3]

    def _to_heads(self, stage: Sequence[Heads], inputs: Sequence[Tensor]) -> Transfer:
        sends, receives = [], []
        for member, heads in zip(self.members, stage, strict=True):
            for index, x in enumerate(inputs):
                sends.append((member, take_heads(x, heads.kv if index else heads.q)))
                receives.append((member, self._shape(x, index, member, self._own(stage))))
        return self.peers.post(sends, receives)

    def _pooled(self, received: list[Tensor]) -> list[Tensor]:
        count = len(received) // len(self.members)
        pooled = []
        for index in range(count):
            parts = received[index::count]
            runs = self.plan.k_runs if index else self.plan.q_runs
            pieces = [parts[self.members.index(run.rank)].narrow(1, run.row, run.length) for run in runs]
            pooled.append(torch.cat(pieces or [parts[0]], 1))
        return pooled

    def _to_tokens(self, stage: Sequence[Heads], outputs: Sequence[Tensor]) -> Transfer:
        sends, receives = [], []
        for member, heads in zip(self.members, stage, strict=True):
            for index, x in enumerate(outputs):
                runs = self.plan.k_runs if index else self.plan.q_runs
                pieces = zip(runs, x.split([run.length for run in runs], 1), strict=True)
                sends.append(
                    (member, torch.cat([x[:, :0], *(piece for run, piece in pieces if run.rank == member)], 1))
                )
                receives.append((member, self._shape(x, index, self.peers.rank, heads)))
        return self.peers.post(sends, receives)

    def _joined(self, returning: Sequence[Transfer]) -> list[Tensor]:
        parts = [x for transfer in returning for x in transfer.wait()]
        shares = [heads for stage in self.stages for heads in stage]
        count = len(parts) // len(shares)
        outputs = []
        for index in range(count):
            like = parts[index]
            whole = like.new_empty(*like.shape[:2], self.kv_heads if index else self.heads, like.shape[3])
            if summed := index and self.repeats_kv_heads:
                whole.zero_()
            for heads, part in zip(shares, parts[index::count], strict=True):
                if summed:
                    for head, head_part in zip(heads.kv, part.unbind(2), strict=True):
                        whole[:, :, head] += head_part
                else:
                    take_heads(whole, heads.kv if index else heads.q).copy_(part)
            outputs.append(whole)
        return outputs


def take_heads(x: Tensor, heads: Sequence[int], dim: int = 2) -> Tensor:
    """Select heads by slicing, since a list as an index would be copied to the GPU, and make the host wait."""
    if len(set(heads)) == len(heads):
        return x.narrow(dim, heads[0], len(heads))
    return torch.stack([x.select(dim, head) for head in heads], dim)
