"""`ring_attention` on real ranks, against float64 and against one device."""

import time
import weakref
from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.cases import assert_correct, attention, case_id
from tests.parallel.ranks import PATIENCE
from tests.plugins.cuda.interpreted import interpret
from trt_attn import flash_attention
from trt_attn.ops import FlashAttention, torch_ops
from trt_attn.ops.accuracy import FP32_ERROR, relative_error
from trt_attn.ops.dtypes import spec_of
from trt_attn.parallel import Split, ring, ring_attention
from trt_attn.parallel.peers import Peers
from trt_attn.plugins.cuda import launcher

pytestmark = pytest.mark.slow


SHAPES = [(2, 1), (2, 2), (3, 1), (3, 3), (4, 1), (4, 2), (4, 4)]  # ranks, and head_ranks


def attend(group, case, order="contiguous", layout="bshd", device="cpu", **options):
    """As a user would: split, attend, gather."""
    q, k, v, *mask = (x.to(device) for x in case.inputs())
    queries, keys = (Split(x.shape[1], group=group, order=order) for x in (q, k))
    own = queries.take(q, 1), keys.take(k, 1), keys.take(v, 1)
    own = [x.transpose(0, 1).contiguous() for x in own] if layout == "sbhd" else own
    options |= {name: value for name, value in case.op.attributes().items() if name != "partial"}
    out = ring_attention(*own, group=group, order=order, layout=layout, mask=next(iter(mask), None), **options)
    assert (out.shape, out.dtype, out.is_contiguous()) == (own[0].shape, q.dtype, True)
    return queries.gather(out.transpose(0, 1) if layout == "sbhd" else out, 1).cpu()


def assert_as_accurate_as(one_device, outs, case):
    (exact,) = case.op.reference(case.inputs())
    assert all(torch.equal(out, outs[0]) for out in outs)
    assert relative_error(outs[0], exact) <= 1.05 * relative_error(one_device, exact)
    assert_correct(case.op, case.inputs(), outs[:1])


@pytest.mark.parametrize(("size", "head_ranks"), SHAPES)
@pytest.mark.parametrize(
    ("case", "options"),
    [
        (attention("bf16", batch=2, heads=4, queries=203, keys=203, skewed=True), {}),
        (attention("fp16", batch=2, heads=8, kv_heads=2, queries=101, keys=101, causal=1), {"layout": "sbhd"}),
        (attention("bf16", heads=12, kv_heads=4, dim=32, queries=131, keys=131, causal=1), {"order": "zigzag"}),
        (attention("fp16", heads=5, queries=40, keys=301, scale=0.3, precision="fp32", skewed=True), {}),
        (attention("bf16", batch=2, heads=4, mask=("bool", (2, 4, 33, 47))), {"order": "zigzag"}),
    ],
    ids=case_id,
)
def test_the_error_is_that_of_one_device(ranks, size, head_ranks, case, options):
    outs = ranks.run(size, attend, case, head_ranks=head_ranks, **options)
    assert_as_accurate_as(flash_attention(*case.inputs(), **case.op.attributes()), outs, case)


def test_at_the_length_of_a_2048_px_image(ranks):
    case = attention(dim=128, queries=32, keys=16896, skewed=True, precision="fp32")
    assert_as_accurate_as(flash_attention(*case.inputs()), ranks.run(4, attend, case), case)


def attend_in_the_interpreter(group, case):
    def call(op, arguments):
        inputs = [x.contiguous() for x in arguments if x is not None]
        return interpret(op.checked(list(map(spec_of, inputs))), inputs)

    with mock.patch.object(torch_ops, "call", call):
        return attend(group, case)


def test_on_the_cuda_kernels_in_the_interpreter(ranks):
    case = attention(queries=100, keys=100)
    assert_as_accurate_as(*interpret(case.op, case.inputs()), ranks.run(3, attend_in_the_interpreter, case), case)


def attend_to_slices(group, slices, **options):
    q, k, v, own = slices[group.rank()]
    return ring_attention(q, k, v, group=group, **own, **options)


def positions(lengths, order):
    """For each rank, where its tokens lie in the packed whole. It states the docs' rule apart from the schedule."""
    held, numbers = [[] for _ in lengths], iter(range(10**6))
    for sizes in zip(*lengths, strict=True):
        firsts = [size if order == "contiguous" else -(-size // 2) for size in sizes]
        for rank in range(len(sizes)):
            held[rank] += [next(numbers) for _ in range(firsts[rank])]
        for rank in reversed(range(len(sizes))):
            held[rank] += [next(numbers) for _ in range(sizes[rank] - firsts[rank])]
    return [torch.tensor(each, dtype=torch.long) for each in held]


@settings(max_examples=80)
@given(st.data(), st.sampled_from([(1, 1), *SHAPES]), st.sampled_from(["contiguous", "zigzag"]), st.booleans())
def test_any_slices_of_packed_sequences(ranks, data, shape, order, causal):
    """Slices, sequences and whole ranks may be empty, and heads need not divide."""
    (size, head_ranks), sequences = shape, data.draw(st.integers(1, 3))
    row = st.lists(st.sampled_from([3, 0, 1, 8, 13]), min_size=sequences, max_size=sequences)
    table = st.lists(row, min_size=size, max_size=size)
    q_lengths = data.draw(table)
    k_lengths = q_lengths if causal else data.draw(table)
    heads, kv_heads = data.draw(st.sampled_from([(4, 4), (5, 5), (4, 1), (6, 2), (9, 3), (10, 2), (14, 7)]))
    q_ends, k_ends = ([0, *accumulate(map(sum, zip(*each, strict=True)))] for each in (q_lengths, k_lengths))
    q, k, v = attention("fp32", queries=q_ends[-1], keys=k_ends[-1], heads=heads, kv_heads=kv_heads, dim=8).inputs()

    q_held, k_held = positions(q_lengths, order), positions(k_lengths, order)
    bounds = [
        {"cu_seqlens": torch.tensor([0, *accumulate(a)], dtype=torch.int32), "cu_seqlens_k": [0, *accumulate(b)]}
        for a, b in zip(q_lengths, k_lengths, strict=True)
    ]
    slices = [(q[0, a], k[0, b], v[0, b], own) for a, b, own in zip(q_held, k_held, bounds, strict=True)]
    outs = ranks.run(size, attend_to_slices, slices, layout="thd", order=order, causal=causal, head_ranks=head_ranks)

    cuts = zip(pairwise(q_ends), pairwise(k_ends), strict=True)
    exact = [FlashAttention(causal=causal).reference([q[:, a:b], k[:, c:d], v[:, c:d]])[0] for (a, b), (c, d) in cuts]
    assert [len(out) for out in outs] == list(map(len, q_held))
    assert relative_error(torch.cat(outs), torch.cat(exact, 1)[0, torch.cat(q_held)]) <= FP32_ERROR


@given(
    st.sampled_from(SHAPES),
    st.sampled_from(["contiguous", "zigzag"]),
    st.booleans(),
    st.sampled_from(["bool", "fp32"]),
    st.sampled_from([(23,), (23, 23), (2, 1, 1, 23), (5, 23, 1), (2, 5, 23, 23)]),
)
def test_any_mask(ranks, shape, order, causal, dtype, mask):
    case = attention("fp32", batch=2, heads=5, dim=8, queries=23, keys=23, causal=causal, mask=(dtype, mask))
    assert_correct(case.op, case.inputs(), ranks.run(shape[0], attend, case, order, head_ranks=shape[1])[:1])


def attend_packed(group, case, cu_seqlens, order, head_ranks):
    split = Split(cu_seqlens, group=group, order=order)
    own = [split.take(x[0], 0) for x in case.inputs()]
    options = {"layout": "thd", "causal": True, "order": order, "head_ranks": head_ranks}
    return split.gather(ring_attention(*own, group=group, cu_seqlens=split.cu_seqlens, **options), 0)


@pytest.mark.parametrize(("size", "head_ranks", "order"), [(2, 1, "zigzag"), (3, 1, "contiguous"), (4, 2, "zigzag")])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_packed_sequences_by_split(ranks, dtype, size, head_ranks, order):
    case, bounds = attention(dtype, heads=4, kv_heads=2, queries=150, keys=150, causal=1), [0, 70, 70, 72, 150]
    sequences = [[x[:, a:b] for x in case.inputs()] for a, b in pairwise(bounds)]
    exact = torch.cat([case.op.reference(each)[0] for each in sequences], 1)
    one_device = torch.cat([flash_attention(*each, causal=True) for each in sequences], 1)
    for out in ranks.run(size, attend_packed, case, torch.tensor(bounds), order, head_ranks):
        assert relative_error(out[None], exact) <= 1.05 * relative_error(one_device, exact)


def attend_to_many_sequences(group, count):
    x = torch.full((count, 1, 8), float(group.rank()))
    return ring_attention(x * 0, x, x, group=group, layout="thd", cu_seqlens=range(count + 1))


def test_more_sequences_than_fit_the_first_message(ranks):
    assert all(torch.equal(out, torch.full((700, 1, 8), 0.5)) for out in ranks.run(2, attend_to_many_sequences, 700))


@pytest.mark.parametrize("size", [1, 4])
def test_without_a_ring_the_bits_are_those_of_one_device(ranks, size):
    case = attention("fp32", heads=8, queries=50, keys=50, causal=1, deterministic=1)
    out, *_ = ranks.run(size, attend, case, "zigzag", head_ranks=size)
    assert torch.equal(out, flash_attention(*case.inputs(), causal=True))


def in_a_batch_and_alone(group, case, head_ranks):
    own = [Split(x.shape[1], group=group).take(x, 1) for x in case.inputs()]
    together = ring_attention(*own, group=group, head_ranks=head_ranks, deterministic=True)
    time.sleep(0.02 * group.rank())  # Another order of arrival.
    with mock.patch.object(torch, "get_num_threads", lambda: 3):
        return together[2:], ring_attention(*(x[2:] for x in own), group=group, head_ranks=head_ranks, deterministic=1)


@pytest.mark.parametrize(("size", "head_ranks"), [(3, 1), (4, 2)])
def test_bits_do_not_depend_on_the_run_the_batch_or_the_threads(ranks, size, head_ranks):
    case = attention("fp32", batch=3, heads=4, queries=401, keys=401)
    assert all(torch.equal(*pair) for pair in ranks.run(size, in_a_batch_and_alone, case, head_ranks))


def kernel_calls(group, case, **options):
    with mock.patch.object(torch_ops, "call", wraps=torch_ops.call) as call:
        attend(group, case, **options)
    return [(each.args[0], [x.shape for x in each.args[1][:2]]) for each in call.call_args_list]


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_the_promises_reach_every_kernel_and_only_the_last_merge_rounds(ranks, precision):
    for calls in ranks.run(4, kernel_calls, attention(precision=precision, deterministic=1, scale=0.5)):
        assert {op for op, _ in calls if op.name == "FlashAttention"} == {
            FlashAttention(precision=precision, deterministic=1, scale=0.5, partial=1)
        }
        merges = [(op.out_dtype, op.deterministic) for op, _ in calls if op.name == "AttentionMerge"]
        assert merges == [("fp32", 1), ("fp32", 1), ("bf16", 1)]


@pytest.mark.parametrize(("order", "shares"), [("zigzag", [4, 4, 4, 4]), ("contiguous", [1, 3, 5, 7])])
def test_hidden_blocks_are_skipped_and_zigzag_evens_out_the_rest(ranks, order, shares):
    work = [
        sum(q[1] * k[1] / (1 + op.causal) for op, (q, k) in calls if op.name == "FlashAttention")
        for calls in ranks.run(4, kernel_calls, attention(queries=64, keys=64, causal=1), order=order)
    ]
    assert work == [64 * 64 / 2 * share / 16 for share in shares]


def blocks_that_arrive_during_the_kernel(group):
    """Each kernel call is held up until the next block is in memory, which nothing has waited for yet."""
    transfers, arrived, post = [], [], Peers.post

    def held_up(*arguments, **keywords):
        if len(arrived) < len(transfers):
            sender, deadline = (group.rank() - len(transfers)) % group.size(), time.monotonic() + PATIENCE / 4
            while not (done := all((x == 100 + sender).all() for x in transfers[-1].received)):
                assert time.monotonic() < deadline
                time.sleep(0.005)
            arrived.append(done and len(transfers[-1].received) == 2)
        return flash_attention(*arguments, **keywords)

    def remembered(*arguments):
        transfers.append(post(*arguments))
        return transfers[-1]

    kv = torch.full((1, 4096, 1, 64), 100.0 + group.rank())
    with mock.patch.object(Peers, "post", remembered), mock.patch.object(ring, "flash_attention", held_up):
        ring_attention(kv[:, :1] * 0, kv, kv, group=group)
    return arrived


def test_transfers_overlap_with_compute(ranks):
    assert ranks.run(4, blocks_that_arrive_during_the_kernel) == [[True] * 3] * 4


def free_sms_at_each_kernel(group, environment, heads=1, head_ranks=1):
    seen = []

    def attend_and_note(*arguments, **keywords):
        seen.append(launcher._free_sms.get())
        return flash_attention(*arguments, **keywords)

    with mock.patch.object(ring, "flash_attention", attend_and_note), mock.patch.dict("os.environ", environment):
        attend(group, attention(heads=heads), head_ranks=head_ranks)
    return [*seen, launcher._free_sms.get()]


@pytest.mark.parametrize(("setting", "free"), [("", 16), ("4", 4)])
def test_sms_are_left_free_only_while_a_transfer_runs(ranks, setting, free):
    assert ranks.run(3, free_sms_at_each_kernel, {"NCCL_MAX_CTAS": setting}) == [[free, free, 0, 0]] * 3


@pytest.mark.parametrize(("heads", "free"), [(3, [0]), (6, [16, 16])])
def test_sms_are_left_free_where_ulysses_overlaps_two_stages(ranks, heads, free):
    assert ranks.run(3, free_sms_at_each_kernel, {"NCCL_MAX_CTAS": ""}, heads, 3) == [[*free, 0]] * 3


class PeakBytes(TorchDispatchMode):
    def __init__(self, *known):
        super().__init__()
        self.live, self.peak = {x.untyped_storage().data_ptr(): 0 for x in known}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if storage.data_ptr() not in self.live:
                self.live[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage.data_ptr())
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_bytes(group, case):
    inputs = case.inputs()
    with PeakBytes(*inputs) as mode:
        ring_attention(*inputs, group=group)
    return mode.peak


@pytest.mark.parametrize(("size", "blocks", "partials"), [(2, 1, 2.5), (3, 2, 3), (4, 2, 3)])
def test_memory_does_not_grow_with_the_ranks(ranks, size, blocks, partials):
    """A rank holds the block that it reads and the one in flight; and the sum so far, a new partial and their merge."""
    unit = 4096 * 64 * 4  # K and V in bf16, or an output in fp32
    for case, expected in ((attention(queries=1, keys=4096), blocks), (attention(queries=4096, keys=1), partials)):
        assert [peak / unit for peak in ranks.run(size, peak_bytes, case)] == pytest.approx([expected] * size, abs=0.1)


def compiled_and_eager(group):
    def layer(q, k, v):
        return ring_attention(q * 2, k, v, group=group) + 1

    inputs = attention().inputs()
    return torch.compile(layer, backend="eager")(*inputs), layer(*inputs)


def test_under_torch_compile(ranks):
    assert torch.equal(*ranks.run(1, compiled_and_eager)[0])
