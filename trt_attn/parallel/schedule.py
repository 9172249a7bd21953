"""Who holds which tokens and heads, and what a rank computes at each step. It needs no tensors and no group."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from numbers import Integral
from typing import NamedTuple

from trt_attn.errors import InputError

ORDERS = ("contiguous", "zigzag")

Lengths = tuple[tuple[int, ...], ...]  # by rank, and then by sequence


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    sequence: int
    start: int  # in the whole sequence
    length: int
    row: int  # in the tensor that holds them
    rank: int


Span = tuple[Run, ...]  # runs that follow each other in a tensor


class Task(NamedTuple):
    """One call of the attention kernel."""

    queries: Span
    keys: Span
    causal: bool


class Heads(NamedTuple):
    q: range
    kv: list[int]  # A head repeats where that is needed to keep the groups equal.


@dataclass(frozen=True)
class Schedule:
    """One rank's part. A Ulysses group of `head_ranks` neighbours pools its tokens; the ring runs between groups."""

    ulysses_group: range
    next_rank: int
    previous_rank: int
    q_lengths: Lengths
    k_lengths: Lengths
    q_runs: list[Run]  # of the Ulysses group's tensors, in the order in which they are pooled
    k_runs: list[Run]
    spans: list[Span]  # the pooled queries, in pieces that each gather their own partials
    block_tokens: list[int]  # by step
    tasks: list[list[Task]]  # by step


def even_shards(total: int, parts: int) -> list[range]:
    """Split `total` into `parts` ranges that differ in length by at most one, the longer first."""
    ends = accumulate((total + parts - 1 - part) // parts for part in range(parts))
    return [range(start, end) for start, end in pairwise([0, *ends])]


def runs_of(lengths: Lengths, order: str) -> list[list[Run]]:
    """Each rank's runs. In zigzag order a sequence goes through the first halves, and back through the rest."""
    held: list[list[Run]] = [[] for _ in lengths]
    rows = [0] * len(lengths)
    for sequence, sizes in enumerate(zip(*lengths, strict=True)):
        back = [size // 2 if order == "zigzag" else 0 for size in sizes]
        out = [size - rest for size, rest in zip(sizes, back, strict=True)]
        start = 0
        for rank, length in [*enumerate(out), *reversed(list(enumerate(back)))]:
            if length:
                held[rank].append(Run(sequence, start, length, rows[rank], rank))
                start, rows[rank] = start + length, rows[rank] + length
    return held


def check_head_ranks(head_ranks: object, ranks: int) -> None:
    if not isinstance(head_ranks, Integral) or int(head_ranks) < 1 or ranks % int(head_ranks):
        choices = ", ".join(str(count) for count in range(1, ranks + 1) if ranks % count == 0)
        raise InputError(f"head_ranks is {head_ranks!r}, expected a divisor of the {ranks} ranks: {choices}.")


@lru_cache(maxsize=32)
def schedule_for(
    rank: int, head_ranks: int, q_lengths: Lengths, k_lengths: Lengths, order: str, causal: bool
) -> Schedule:
    ranks = len(q_lengths)
    ulysses_groups = [range(first, first + head_ranks) for first in range(0, ranks, head_ranks)]
    visits = [ulysses_groups[(rank // head_ranks - step) % len(ulysses_groups)] for step in range(len(ulysses_groups))]
    q_held, k_held = runs_of(q_lengths, order), runs_of(k_lengths, order)
    q_runs = sorted(run for member in visits[0] for run in q_held[member])
    blocks = [sorted(run for member in ulysses_group for run in k_held[member]) for ulysses_group in visits]
    # Under a causal mask each run sees other keys. Otherwise all the runs of a sequence share a call.
    pooled = _pooled(q_runs)
    spans: list[Span] = [(run,) for run in pooled] if causal else list(_by_sequence(pooled).values())
    return Schedule(
        ulysses_group=visits[0],
        next_rank=(rank + head_ranks) % ranks,
        previous_rank=(rank - head_ranks) % ranks,
        q_lengths=q_lengths,
        k_lengths=k_lengths,
        q_runs=q_runs,
        k_runs=blocks[0],
        spans=spans,
        block_tokens=[sum(run.length for run in block) for block in blocks],
        tasks=[_tasks(spans, _by_sequence(_pooled(block)), causal) for block in blocks],
    )


def _pooled(runs: Iterable[Run]) -> list[Run]:
    """The runs as they lie in one tensor, with neighbours joined."""
    pooled: list[Run] = []
    row = 0
    for run in runs:
        last = pooled[-1] if pooled else None
        if last and (last.sequence, last.start + last.length) == (run.sequence, run.start):
            pooled[-1] = last._replace(length=last.length + run.length)
        else:
            pooled.append(run._replace(row=row))
        row += run.length
    return pooled


def _by_sequence(runs: Iterable[Run]) -> dict[int, Span]:
    return {sequence: tuple(members) for sequence, members in groupby(runs, lambda run: run.sequence)}


def _tasks(spans: Sequence[Span], block: dict[int, Span], causal: bool) -> list[Task]:
    """Causal queries and keys are cut alike, so a run of keys is wholly before, the same, or wholly after."""
    tasks = []
    for span in spans:
        keys, start = block.get(span[0].sequence, ()), span[0].start
        if causal:
            tasks.append(Task(span, tuple(run for run in keys if run.start == start), True))
            keys = tuple(run for run in keys if run.start < start)
        tasks.append(Task(span, keys, False))
    return [task for task in tasks if task.keys]


def head_stages(heads: int, kv_heads: int, head_ranks: int) -> list[list[Heads]]:
    """Each Ulysses rank's heads, in two stages if all have enough, so that transfers overlap the kernels."""
    if heads < head_ranks:
        raise InputError(f"head_ranks is {head_ranks}, but there are only {heads} heads; use at most {heads}.")
    # A unit is one K/V head and its queries. A group is cut into several only to give every member an equal share.
    group = heads // kv_heads
    cuts = [cut for cut in range(1, group + 1) if group % cut == 0 and kv_heads * cut >= head_ranks]
    cut = next((cut for cut in cuts if kv_heads * cut % head_ranks == 0), cuts[0])
    shares = even_shards(kv_heads * cut, head_ranks)

    def heads_of(share: range, part: range) -> Heads:
        units = share[part.start : part.stop]
        kv = Counter(unit // cut for unit in units)
        needed = list(kv if len(set(kv.values())) == 1 else kv.elements())
        return Heads(range(units.start * group // cut, units.stop * group // cut), needed)

    stages = min(2, len(shares[-1]))
    return [[heads_of(share, even_shards(len(share), stages)[stage]) for share in shares] for stage in range(stages)]
