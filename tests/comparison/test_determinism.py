import pytest
import torch

from tests.comparison import faults
from tests.comparison.faults import ATTN, BLOCK, compare, failures
from trt_attn.backends.base import Backend

WAYS = ["on a rerun", "in a batch of 2", "in a batch of 3", "on 1 thread", "on 3 threads"]


def test_each_op_repeats_and_the_whole_graph_is_reported_apart(variant):
    report = compare(variant("promised")[0])
    ops = [(layer.kind, layer.value) for layer in report.layers if layer.view == "determinism"]
    assert (report.passed, ops) == (True, [("FusedQKNormRope", 0), ("FlashAttention", 0)] * 2)
    assert list(report.whole_graph_repeats) == WAYS
    assert report.whole_graph_repeats["on a rerun"]
    assert "4 of 4 fused ops gave equal bits" in report.findings()[1]


def test_other_bundles_promise_nothing(shared_bundle):
    report = compare(shared_bundle, layers=BLOCK)
    assert (report.whole_graph_repeats, {layer.view for layer in report.layers}) == (None, {"isolated", "accumulated"})


@pytest.mark.parametrize(
    ("way", "strikes"),
    [
        ("on a rerun", lambda feeds, threads: len(feeds) > 1),
        ("in a batch of 3", lambda feeds, threads: len(next(iter(feeds[0].values()))) == 3),
        ("on 3 threads", lambda feeds, threads: threads == 3),
    ],
)
def test_one_changed_bit_fails_the_op(variant, monkeypatch, way, strikes):
    run = Backend.run

    def unsteady(self, piece, feeds, threads=0):
        results = run(self, piece, feeds, threads)
        if [node.name for node in piece.graph] == [f"{ATTN}/FlashAttention"] and strikes(feeds, threads):
            next(iter(results[-1].values())).view(torch.int16)[:, 5, 0, 0] ^= 1
        return results

    monkeypatch.setattr(Backend, "run", unsteady)
    report = compare(variant("promised")[0], layers=BLOCK)
    assert (failures(report), failures(report, "determinism")) == ([], [(ATTN, "FlashAttention")])
    assert (report.first_failure, f"its bits changed {way}" in report.remedy) == (ATTN, True)


def test_a_graph_that_does_not_repeat_outside_our_ops_still_passes(variant):
    bundle, _ = variant("promised")
    faults.scale_by_batch(f"{BLOCK}.ff.net.2/", 1 / 128)(bundle)
    report = compare(bundle)
    assert report.passed
    assert [report.whole_graph_repeats[way] for way in WAYS[:3]] == [True, False, False]
    assert "gave other bits in a batch of 2, in a batch of 3" in report.findings()[2]
