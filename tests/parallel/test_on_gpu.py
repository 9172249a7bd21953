"""The ring on CUDA tensors: over NCCL given two GPUs or more, and through host memory given one."""

from unittest import mock

import pytest
import torch

from tests.cases import attention, case_id
from tests.gradients import assert_gradients_correct
from tests.parallel.ranks import Ranks
from tests.parallel.test_backward import joined, ring_gradients
from tests.parallel.test_failures import assert_all_refuse
from tests.parallel.test_ring import assert_as_accurate_as, attend
from trt_attn import flash_attention
from trt_attn.parallel import ring_attention
from trt_attn.parallel.peers import Peers

pytestmark = pytest.mark.gpu

CASES = [
    attention("bf16", batch=2, heads=8, dim=128, queries=1001, keys=1001, skewed=True),
    attention("fp16", heads=8, kv_heads=2, queries=701, keys=701, causal=1, deterministic=1),
    attention("bf16", heads=4, queries=301, keys=1, precision="fp32"),  # Most ranks have no keys.
]


def on_one_gpu(case):
    return flash_attention(*(x.cuda() for x in case.inputs()), **case.op.attributes()).cpu()


@pytest.fixture(scope="module", params=["nccl", "cpu:gloo,cuda:nccl"])
def nccl(request, tmp_path_factory):
    if (size := min(4, torch.cuda.device_count())) < 2:
        pytest.skip("needs two GPUs")
    ranks = Ranks(tmp_path_factory.mktemp("ranks"), size, request.param, on_gpus=True)
    yield ranks, size
    ranks.stop()


@pytest.fixture(scope="module")
def sharing_a_gpu(tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("ranks"), on_gpus=True)
    yield ranks
    ranks.stop()


def attend_on_a_slow_stream(group, case, **options):
    """A transfer that did not wait for this stream, or a kernel that did not wait for a transfer, would read junk."""
    post = Peers.post

    def late(self, sends, receives):
        copies = [(rank, torch.full_like(x, torch.nan)) for rank, x in sends]
        torch.cuda._sleep(10**7 * (1 + group.rank()))
        return post(self, [(rank, y.copy_(x)) for (rank, y), (_, x) in zip(copies, sends, strict=True)], receives)

    with torch.cuda.stream(torch.cuda.Stream()), mock.patch.object(Peers, "post", late):
        return attend(group, case, "zigzag", device="cuda", **options)


@pytest.mark.parametrize("by_heads", [False, True])
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_over_nccl(nccl, case, by_heads):
    ranks, size = nccl
    outs = ranks.run(size, attend_on_a_slow_stream, case, head_ranks=(2 + size % 2) if by_heads else 1)
    assert_as_accurate_as(on_one_gpu(case), outs, case)


@pytest.mark.parametrize("by_heads", [False, True])
def test_gradients_over_nccl(nccl, by_heads):
    ranks, size = nccl
    found = ranks.run(
        size, ring_gradients, CASES[1], "zigzag", device="cuda", head_ranks=(2 + size % 2) if by_heads else 1
    )
    assert_gradients_correct(CASES[1], joined(found), "cuda")


def disagree(group):
    x = torch.ones(1, 8, 1 + group.rank(), 64, device="cuda")
    return ring_attention(x, x, x, group=group)


def test_ranks_that_disagree_over_nccl(nccl):
    ranks, size = nccl
    assert_all_refuse(ranks.outcomes(size, disagree), "disagree on heads")


def attend_through_the_host(group, case, **options):
    """NCCL refuses two ranks on one GPU."""
    post = Peers.post

    def staged(self, sends, receives):
        transfer = post(self, [(rank, x.cpu()) for rank, x in sends], receives)
        return mock.Mock(wait=lambda: [x.cuda() for x in transfer.wait()])

    with mock.patch.object(Peers, "post", staged), mock.patch.object(Peers, "check_device"):
        return attend(group, case, "zigzag", device="cuda", **options)


@pytest.mark.parametrize(("size", "head_ranks"), [(2, 1), (3, 1), (4, 2)])
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_on_one_gpu(sharing_a_gpu, case, size, head_ranks):
    outs = sharing_a_gpu.run(size, attend_through_the_host, case, head_ranks=head_ranks)
    assert_as_accurate_as(on_one_gpu(case), outs, case)
