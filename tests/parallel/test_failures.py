"""Bad calls raise on every rank, and a lost rank fails the others. Nothing hangs."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from unittest import mock
from weakref import WeakSet

import pytest
import torch
import torch.distributed as dist

from tests.parallel.ranks import Ranks
from tests.plugins.cuda.stand_ins import pretend_gpu
from trt_attn import TrtAttnError, flash_attention
from trt_attn.errors import InputError, RequirementError
from trt_attn.ops import FlashAttention
from trt_attn.ops.contract import Spec
from trt_attn.parallel import Split, ring, ring_attention, split
from trt_attn.parallel.peers import Peers
from trt_attn.plugins.pytorch import check_covered

pytestmark = pytest.mark.slow


def qkv(*shape, dtype=torch.bfloat16, names="qkv", device="cpu"):
    return dict.fromkeys(names, torch.ones(shape, dtype=dtype, device=device))


GOOD, PACKED = qkv(1, 6, 4, 8), qkv(6, 4, 8) | {"layout": "thd", "cu_seqlens": [0, 2, 6]}


def call(group, usual, on_rank_1):
    return ring_attention(**usual | (on_rank_1 if group.rank() == 1 else {}), group=group)


def assert_all_refuse(outcomes, message):
    assert [(type(each), message in str(each)) for each in outcomes] == [(InputError, True)] * len(outcomes), outcomes


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (GOOD, qkv(1, 6, 4, 8, dtype=torch.float16), "disagree on dtype (bf16 on rank 0, 2; fp16 on rank 1)"),
        (GOOD, qkv(2, 6, 4, 8), "disagree on the batch size (1 on rank 0, 2; 2 on rank 1)"),
        (GOOD, qkv(1, 6, 8, 8, names="q"), "disagree on heads"),
        (GOOD, qkv(1, 6, 2, 8, names="kv"), "disagree on K/V heads"),
        (GOOD, qkv(1, 6, 4, 16), "disagree on the head size"),
        (GOOD, {"mask": torch.ones(18)}, "disagree on mask (None on rank 0, 2; fp32 [18] on rank 1)"),
        (GOOD | {"mask": torch.arange(18) != 3}, {"mask": torch.arange(18) != 4}, "checksum of the mask's values"),
        (GOOD | {"mask": torch.eye(18)}, {"mask": torch.eye(18).flip(0)}, "checksum of the mask's values"),
        *(
            (GOOD, {name: value}, f"disagree on {name}")
            for name, value in {
                "causal": True,
                "scale": 0.5,
                "precision": "fp32",
                "deterministic": True,
                "layout": "sbhd",
                "order": "zigzag",
                "head_ranks": 3,
            }.items()
        ),
        (PACKED, {"cu_seqlens": [0, 6]}, "disagree on the number of sequences"),
        # What only one rank gets wrong.
        (GOOD, {"k": None}, "k is a NoneType"),
        (GOOD, qkv(1, 6, 4, 8, dtype=torch.float32, names="v"), "are bf16, bf16 and fp32"),
        (GOOD, qkv(6, 4, 8), "layout bshd needs 4 dimensions"),
        (GOOD, qkv(1, 6, 4, 8, device="meta", names="k"), "q is on cpu and k on meta"),
        (GOOD, qkv(1, 6, 4, 8, device="meta"), "The tensors are on meta"),
        (GOOD, {"layout": "bhsd"}, "Unknown layout 'bhsd'; use one of: bshd, sbhd, thd"),
        (GOOD, {"order": "striped"}, "Unknown order 'striped'"),
        (GOOD, {"precision": "fp16"}, "precision fp16 does not suit bf16"),
        (GOOD, {"head_ranks": 2}, "head_ranks is 2, expected a divisor of the 3 ranks: 1, 3"),
        (GOOD, {"cu_seqlens": [0, 6]}, "cu_seqlens is for packed sequences"),
        (GOOD | {"causal": True}, qkv(1, 5, 4, 8, names="q"), "causal needs Q and K cut alike"),
        (PACKED, {"cu_seqlens": None}, "layout thd needs cu_seqlens"),
        (PACKED, {"cu_seqlens": [0, 6, 18]}, "cu_seqlens ends at 18, but q has 6 tokens here"),
        (PACKED, {"cu_seqlens": [0, 7, 6]}, "expected whole numbers that rise from 0"),
        (PACKED, {"cu_seqlens": torch.tensor([0.0, 6.0])}, "expected whole numbers"),
        (PACKED, {"cu_seqlens_k": [0, 6]}, "cu_seqlens has 2 sequences and cu_seqlens_k 1"),
        (PACKED, {"mask": torch.ones(18)}, "layout thd takes no mask"),
        # What is wrong only for the whole.
        (GOOD | {"mask": torch.ones(6, 6)}, {}, "broadcasts to [1, 4, 18, 18]. Give every rank the mask of the whole"),
        (qkv(1, 6, 2, 8) | {"head_ranks": 3}, {}, "head_ranks is 3, but there are only 2 heads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_rank_raises_and_the_group_goes_on(ranks, usual, odd, message):
    assert_all_refuse(ranks.outcomes(3, call, usual, odd), message)
    assert all(torch.equal(out, GOOD["v"]) for out in ranks.run(3, call, GOOD, {}))


def change_a_mask_in_place(group, inference):
    with torch.inference_mode(inference):
        mask = torch.ones(12, dtype=torch.bool)
        ring_attention(**GOOD, group=group, mask=mask)
        mask[group.rank()] = False
        ring_attention(**GOOD, group=group, mask=mask)


@pytest.mark.parametrize("inference", [False, True])
def test_a_mask_is_compared_again_once_it_has_changed(ranks, inference):
    assert_all_refuse(ranks.outcomes(2, change_a_mask_in_place, inference), "checksum of the mask's values")


def cut_and_attend(group, cut, projected, also_in_use, options):
    with mock.patch.object(split, "_splits", WeakSet()):  # without those that earlier tests' tracebacks hold
        others = [Split(14, group=group, order=order) for order in also_in_use]
        x = Split(14, group=group, order=cut).take(torch.ones(1, 14, 1, 8), 1)
        q = 2 * x if projected else x
        return len(others), ring_attention(q, q, q, group=group, **options)


@pytest.mark.parametrize(
    ("cut", "projected", "also_in_use", "options"),
    [
        ("zigzag", False, [], {"causal": True}),
        ("zigzag", True, [], {"causal": True}),
        ("zigzag", True, [], {"mask": torch.ones(14, dtype=torch.bool)}),
        ("contiguous", True, [], {"causal": True, "order": "zigzag"}),
        ("zigzag", False, ["contiguous"], {"causal": True}),
    ],
)
def test_another_order_than_the_splits_is_refused(ranks, cut, projected, also_in_use, options):
    assert_all_refuse(ranks.outcomes(2, cut_and_attend, cut, projected, also_in_use, options), f"Pass order={cut!r}")


@pytest.mark.parametrize(
    ("size", "also_in_use", "options"),
    [(2, [], {}), (1, [], {"causal": True}), (2, ["contiguous"], {"causal": True, "order": "zigzag"})],
    ids=["the order changes nothing", "one rank", "both orders in use"],
)
def test_an_order_that_is_right_or_harmless_is_not_refused(ranks, size, also_in_use, options):
    for _, out in ranks.run(size, cut_and_attend, "zigzag", True, also_in_use, options):
        torch.testing.assert_close(out, torch.full((1, 14 // size, 1, 8), 2.0))


def run_out_of_memory(group, head_ranks):
    with mock.patch.object(ring, "flash_attention", side_effect=torch.OutOfMemoryError):
        ring_attention(**GOOD, group=group, head_ranks=head_ranks)


@pytest.mark.parametrize("head_ranks", [1, 2, 4])
def test_the_group_goes_on_after_an_error_midway_on_all_ranks(ranks, head_ranks):
    assert {type(each) for each in ranks.outcomes(4, run_out_of_memory, head_ranks)} == {torch.OutOfMemoryError}
    assert all(torch.equal(out, GOOD["v"]) for out in ranks.run(4, call, GOOD | {"head_ranks": head_ranks}, {}))


def there_and_back(group, x):
    shares = Split(torch.tensor(len(x)), group=group)
    return shares.gather(shares.take(x, 0), 0)


def test_a_dtype_that_the_backend_lacks_is_gathered(ranks):
    x = torch.arange(5, dtype=torch.int16)
    assert all(torch.equal(each, x) for each in ranks.run(2, there_and_back, x))


def test_a_head_size_without_a_cuda_kernel_is_refused_before_any_transfer(monkeypatch):
    pretend_gpu(monkeypatch)
    check_covered(FlashAttention(), [Spec("bf16", (1, 0, 4, 64))] * 3, 0)
    with pytest.raises(TrtAttnError, match="12"):
        check_covered(FlashAttention(), [Spec("bf16", (1, 0, 4, 12))] * 3, 0)


def misuse(group, how):
    odd = group.rank() == 1
    if how == "another call":
        return ring_attention(**GOOD, group=group) if odd else Split(12, group=group).gather(GOOD["q"], 1)
    if how == "CUDA":
        return Peers(group).check_device(torch.device("cuda", 0))
    if how == "no member":
        return ring_attention(**GOOD, group=dist.GroupMember.NON_GROUP_MEMBER)
    if how == "take":
        return Split(12, group=group).take(GOOD["q"], 1)
    return Split(12, group=group).gather(torch.ones(6 + odd, 2) if how == "length" else torch.ones(6, 2 + odd), 0)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("another call", "disagree on the call (Split.gather on rank 0; ring_attention on rank 1)"),
        ("CUDA", "on cuda:0, which needs nccl, but the group's backend is gloo"),
        ("no member", "expected a process group that this rank belongs to"),
        ("take", "shape [1, 6, 4, 8], expected the 12 tokens of the whole along dim 1"),
        ("length", "shape [7, 2], expected the 6 tokens of this rank's slice"),
        ("width", "disagree on the whole shape ([12, 2] on rank 0; [12, 3] on rank 1)"),
    ],
)
def test_other_misuse(ranks, how, message):
    assert_all_refuse(ranks.outcomes(2, misuse, how), message)


def test_without_a_process_group():
    with pytest.raises(TrtAttnError, match="no process group. Start the script with torchrun"):
        ring_attention(**GOOD)


TIMEOUT = 4


def lose_rank_1(_, how, when, head_ranks):
    """Returns the error and how long it took. The survivors stay up, so none learns of the loss from another's exit."""
    dist.barrier()  # The timeout covers connecting too, so all start together.
    group = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
    dist.barrier()

    def leave(*_, **__):
        if how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        raise InterruptedError

    lost, start = group.rank() == 1, time.monotonic()
    if lost and when == "before":
        leave()
    try:
        with mock.patch.object(ring, "flash_attention", leave if lost else flash_attention):
            ring_attention(**GOOD, group=group, head_ranks=head_ranks)
            ring_attention(**GOOD, group=group)  # A rank may have had all that it needed for the first call.
    except RequirementError as error:
        return str(error), time.monotonic() - start


@pytest.mark.parametrize(
    ("how", "when", "head_ranks"),
    [
        ("dies", "before", 1),
        ("dies", "midway", 1),
        ("dies", "midway", 2),
        ("stalls", "before", 1),
        ("stalls", "midway", 1),
    ],
)
def test_a_lost_rank_fails_the_others_in_time(tmp_path, request, how, when, head_ranks):
    ranks = Ranks(tmp_path)
    request.addfinalizer(ranks.stop)
    outcomes = ranks.outcomes(4, lose_rank_1, how, when, head_ranks)
    assert isinstance(outcomes.pop(1), EOFError if how == "dies" else InterruptedError)
    for message, seconds in outcomes:
        assert "lost contact with its group" in message
        assert seconds < TIMEOUT + 8  # The margin is for a busy machine.


_ALONE = """
import sys
sys.modules.update(dict.fromkeys(["diffusers", "onnxruntime", "tensorrt"]))
import torch, trt_attn
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
x = torch.ones(1, 2, 1, 8)
assert torch.equal(trt_attn.parallel.ring_attention(x, x, x), x)
torch.distributed.destroy_process_group()
"""


def test_it_needs_neither_diffusers_nor_a_runtime():
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run([sys.executable, "-c", _ALONE], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
