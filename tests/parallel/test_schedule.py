"""Groups larger than the tests can start, as schedules alone."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from trt_attn.parallel.schedule import head_stages, schedule_for


def tokens(span):
    return [position for run in span for position in range(run.start, run.start + run.length)]


@settings(max_examples=60)
@given(st.data(), st.integers(1, 8), st.integers(1, 4), st.sampled_from(["contiguous", "zigzag"]), st.booleans())
def test_each_visible_pair_is_computed_once(data, ulysses_groups, head_ranks, order, causal):
    size = ulysses_groups * head_ranks
    lengths = tuple(data.draw(st.lists(st.tuples(st.integers(0, 4)), min_size=size, max_size=size)))
    plans = [schedule_for(rank, head_ranks, lengths, lengths, order, causal) for rank in range(size)]
    pairs = Counter(
        (query, key)
        for plan in plans[::head_ranks]
        for tasks in plan.tasks
        for task in tasks
        for row, query in enumerate(tokens(task.queries))
        for key in tokens(task.keys)[: row + 1 if task.causal else None]
    )
    total = sum(length for (length,) in lengths)
    assert pairs == Counter((query, key) for query in range(total) for key in range(query + 1 if causal else total))
    assert all(plan.block_tokens[1:] == plans[plan.previous_rank].block_tokens[:-1] for plan in plans)


@settings(max_examples=100)
@given(st.data(), st.integers(1, 12), st.integers(1, 12))
def test_each_head_goes_to_one_rank_with_its_own_keys(data, kv_heads, group):
    heads = kv_heads * group
    head_ranks = data.draw(st.integers(1, heads))
    stages = head_stages(heads, kv_heads, head_ranks)
    pairs = [
        (head, share.kv[index * len(share.kv) // len(share.q)])
        for stage in stages
        for share in stage
        for index, head in enumerate(share.q)
    ]
    assert sorted(pairs) == [(head, head // group) for head in range(heads)]
    assert all(share.q and len(share.q) % len(share.kv) == 0 for stage in stages for share in stage)
    loads = {sum(len(share.q) for share in member) for member in zip(*stages, strict=True)}
    assert len(loads) == 1 or heads % head_ranks
