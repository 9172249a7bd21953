"""Ring attention's backward pass on real ranks, against one device."""

import time
from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.cases import attention, case_id
from tests.finite_masks import HIDDEN, assert_like_pytorch, finite_mask_problem, output_and_gradients
from tests.gradients import errors, gradients, in_pytorch, incoming
from tests.parallel.test_failures import assert_all_refuse
from tests.parallel.test_ring import SHAPES, attend
from trt_attn.ops import torch_ops
from trt_attn.ops.accuracy import FP32_ERROR, relative_error
from trt_attn.ops.backward import FlashAttentionBackward
from trt_attn.parallel import Split, ring_attention
from trt_attn.parallel.peers import Peers

pytestmark = pytest.mark.slow


def ring_gradients(group, case, order="contiguous", checkpointed=False, device="cpu", **options):
    """Each rank's gradients of the whole inputs are zero outside its slice."""

    def forward(op, inputs):
        q, k, v, *masks = inputs
        queries, keys = (Split(x.shape[1], group=group, order=order) for x in (q, k))
        own = queries.take(q, 1), keys.take(k, 1), keys.take(v, 1)
        keywords = options | {name: value for name, value in op.attributes().items() if name != "partial"}
        keywords |= {"group": group, "order": order, "mask": next(iter(masks), None)}
        if checkpointed:
            return [queries.gather(checkpoint(ring_attention, *own, use_reentrant=False, **keywords), 1)]
        return [queries.gather(ring_attention(*own, **keywords), 1)]

    return gradients(case, device, forward)


def joined(by_rank):
    return [sum(parts) for parts in zip(*by_rank, strict=True)]


@pytest.mark.parametrize(("size", "head_ranks"), SHAPES)
@pytest.mark.parametrize(
    ("case", "options"),
    [
        (attention("bf16", batch=2, heads=4, queries=203, keys=203, skewed=True), {}),
        (attention("fp16", heads=8, kv_heads=2, queries=101, keys=101, causal=1), {"checkpointed": True}),
        (attention("bf16", heads=12, kv_heads=1, dim=32, queries=131, keys=131, causal=1), {"order": "zigzag"}),
        (attention("bf16", batch=2, heads=5, scale=0.3, mask=("bool", (2, 5, 33, 47))), {"order": "zigzag"}),
    ],
    ids=case_id,
)
def test_the_error_is_that_of_one_device(ranks, size, head_ranks, case, options):
    found = joined(ranks.run(size, ring_gradients, case, head_ranks=head_ranks, **options))
    for (ours, *_), (alone, *_) in zip(errors(case, found), errors(case, gradients(case)), strict=True):
        assert ours <= 1.02 * alone


def with_a_finite_mask(group, problem, order, head_ranks):
    split = Split(problem[0].shape[1], group=group, order=order)

    def attention(q, k, v, mask):
        own = (split.take(x, 1) for x in (q, k, v))
        return split.gather(ring_attention(*own, group=group, mask=mask, order=order, head_ranks=head_ranks), 1)

    return attention(*problem[:4]), *output_and_gradients(attention, *problem)


@given(
    st.sampled_from([(1, 1), (2, 1), (2, 2), (3, 1), (4, 1), (4, 2)]),
    st.sampled_from(["contiguous", "zigzag"]),
    st.sampled_from(HIDDEN),
    st.sampled_from([(23, 9), (23, 23), (3, 2)]),
    st.booleans(),
)
def test_rows_that_a_finite_mask_hides_wholly(ranks, shape, order, hidden, lengths, key_mask):
    """The slices differ in length, so the mean of the ranks' means of V is not the mean of V."""
    problem = finite_mask_problem(*hidden, *lengths, key_mask)
    by_rank = ranks.run(shape[0], with_a_finite_mask, problem, order, shape[1])
    inferred, trained = by_rank[0][:2]
    assert torch.equal(inferred, trained)
    assert_like_pytorch(problem, [trained, *joined(outcome[2:] for outcome in by_rank)])


def packed_gradients(group, case, bounds, order, head_ranks):
    def forward(op, inputs):
        split = Split(bounds, group=group, order=order)
        options = {"layout": "thd", "causal": op.causal, "order": order, "head_ranks": head_ranks}
        out = ring_attention(
            *(split.take(x[0], 0) for x in inputs), group=group, cu_seqlens=split.cu_seqlens, **options
        )
        return [split.gather(out, 0)[None]]

    return gradients(case, forward=forward)


@settings(max_examples=40)
@given(
    st.sampled_from([(1, 1), *SHAPES]),
    st.sampled_from(["contiguous", "zigzag"]),
    st.booleans(),
    st.lists(st.sampled_from([3, 0, 1, 2, 13]), max_size=2),
    st.sampled_from([(4, 4), (5, 5), (4, 1), (6, 2), (9, 3), (10, 2), (14, 7)]),
)
def test_any_packed_sequences(ranks, shape, order, causal, lengths, heads):
    """Slices, sequences and whole ranks may be empty, and heads need not divide."""
    bounds = torch.tensor([0, 2, *lengths]).cumsum(0).tolist()
    case = attention("fp32", queries=bounds[-1], keys=bounds[-1], heads=heads[0], kv_heads=heads[1], causal=causal)

    def apart(op, inputs):
        return [torch.cat([in_pytorch(op, [x[:, a:b] for x in inputs])[0] for a, b in pairwise(bounds) if a < b], 1)]

    found = joined(ranks.run(shape[0], packed_gradients, case, bounds, order, shape[1]))
    assert max(map(relative_error, found, gradients(case, forward=apart, dtype=torch.float64))) <= FP32_ERROR


def in_training_and_inference(group, case, head_ranks):
    inputs = [x.requires_grad_() for x in case.inputs()]
    with mock.patch.object(type(case), "inputs", lambda _: inputs):
        trained = attend(group, case, "zigzag", "sbhd", head_ranks=head_ranks)
        with torch.no_grad():
            return trained.requires_grad, torch.equal(trained, attend(group, case, "zigzag", head_ranks=head_ranks))


@pytest.mark.parametrize("head_ranks", [1, 2])
def test_training_has_the_forward_bits_of_inference(ranks, head_ranks):
    case = attention(batch=2, heads=2, queries=70, keys=70, causal=1)
    assert ranks.run(4, in_training_and_inference, case, head_ranks) == [(True, True)] * 4


def in_a_batch_and_alone(group, case, head_ranks):
    def run(samples):
        *qkv, d_out = (Split(x.shape[1], group=group).take(x[samples], 1) for x in case.inputs() + incoming(case))
        qkv = [x.requires_grad_() for x in qkv]
        return torch.autograd.grad(
            ring_attention(*qkv, group=group, head_ranks=head_ranks, deterministic=1), qkv, d_out
        )

    together = run(slice(None))
    time.sleep(0.02 * group.rank())  # Another order of arrival.
    with mock.patch.object(torch, "get_num_threads", lambda: 3):
        return all(torch.equal(x[1:], y) for x, y in zip(together, run(slice(1, None)), strict=True))


@pytest.mark.parametrize(("size", "head_ranks"), [(3, 1), (4, 2)])
def test_bits_do_not_depend_on_the_run_the_batch_or_the_threads(ranks, size, head_ranks):
    case = attention("fp32", batch=2, heads=4, kv_heads=1, queries=401, keys=401)
    assert all(ranks.run(size, in_a_batch_and_alone, case, head_ranks))


def backward_calls(group, case):
    with (
        mock.patch.object(torch_ops, "run", wraps=torch_ops.run) as run,
        mock.patch.object(Peers, "post", autospec=True, side_effect=Peers.post) as post,
    ):
        ring_gradients(group, case)
    ops = [each.args[0] for each in run.call_args_list if isinstance(each.args[0], FlashAttentionBackward)]
    return ops, [each.args[1][0][1].itemsize for each in post.call_args_list]


def test_the_promises_reach_every_backward_kernel_and_sums_travel_in_fp32(ranks):
    promises = {"precision": "fp32", "deterministic": 1, "scale": 0.5}
    for ops, sent in ranks.run(3, backward_calls, attention(**promises)):
        assert ops == [FlashAttentionBackward(partial=1, **promises)] * 3
        assert sent == [2, 2, 2, 4, 2, 4, 4]  # K and V twice, and then in turn with the sums


def bad_backward(group, how):
    q, k, v, mask = attention(heads=2, queries=4, keys=4, mask=("fp32", (8,))).inputs()
    q.requires_grad_(how != "one rank" or group.rank() == 0)
    options = {"mask": mask.requires_grad_(how == "mask"), "precision": "fp8" if how == "fp8" else None}
    out = (
        Split(8, group=group).gather(q, 1)
        if how == "gathered twice"
        else ring_attention(q, k, v, group=group, **options)
    )
    torch.autograd.grad(out.sum(), [q, mask] if how == "mask" else q, create_graph="twice" in how)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("one rank", "disagree on whether q, k or v requires a gradient"),
        ("fp8", "no gradient with precision=fp8"),
        ("mask", "no gradient for mask"),
        ("twice", "Ring attention has no second derivative"),
        ("gathered twice", "split over ranks has no second derivative"),
    ],
)
def test_every_rank_refuses(ranks, how, message):
    assert_all_refuse(ranks.outcomes(2, bad_backward, how), message)
