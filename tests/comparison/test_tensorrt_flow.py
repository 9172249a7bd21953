"""`compare --backend tensorrt` with no GPU: ONNX Runtime stands in for the engines that it asks for."""

import logging
from dataclasses import replace

import pytest

import trt_attn
from tests.comparison import faults
from tests.comparison.faults import ATTN
from tests.formats.edits import forget_digests
from tests.plugins.cuda.stand_ins import pretend_gpu
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from trt_attn import TrtAttnError, engine
from trt_attn.ops.nodes import fused_nodes
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.plugins.tensorrt import library

pytestmark = pytest.mark.slow


@pytest.fixture
def built(variant, monkeypatch):
    def build(plant=lambda bundle: None):
        folder, _ = variant("promised")
        plant(folder)
        forget_digests(folder)
        pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
        trt_attn.build(folder, size="32..64x48", batch="1..2", text_tokens="1..8", launcher="aot")
        return folder

    return build


def test_it_stays_within_the_engines_profile(built):
    report = trt_attn.compare(folder := built(), backend="tensorrt")
    assert (report.passed, report.complete, report.size) == (True, True, "64x48")
    assert list(report.whole_graph_repeats) == ["on a rerun", "in a batch of 2"]
    with pytest.raises(TrtAttnError, match="does not cover 512x512"):
        trt_attn.compare(folder, backend="tensorrt", size=512)
    with pytest.raises(TrtAttnError, match="does not cover a batch of 3"):
        trt_attn.compare(folder, backend="tensorrt", batch=3)


def test_it_names_a_fault(built):
    assert trt_attn.compare(built(faults.swap_inputs((1, 2))), backend="tensorrt").first_failure == ATTN


def test_an_engine_of_another_graph_is_not_used(built):
    faults.swap_inputs((1, 2))(folder := built())
    with pytest.raises(TrtAttnError, match="no engine of this model"):
        trt_attn.compare(folder, backend="tensorrt")


def test_a_joined_pair_is_checked_op_by_op_and_suspected_if_only_its_block_fails(variant, monkeypatch, caplog):
    folder, _ = variant("fp16")
    world = pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
    pretend_gpu(monkeypatch, "sm_90a")
    monkeypatch.setattr(engine, "proven_launcher", lambda *_: "library")
    monkeypatch.setattr(library, "plugin_fields", lambda node, gpu: node[0].attributes())  # Nothing is compiled.
    with caplog.at_level(logging.INFO, "trt_attn"):
        trt_attn.build(folder, size=32, batch=1, text_tokens=4, attention="plugin")
    assert "All 4 fused ops became plugin layers" in caplog.text
    assert "2 of 2 QK-norm + RoPE ops run as one layer" in caplog.text
    assert trt_attn.compare(folder, backend="tensorrt").passed
    built = {tuple(node.op_type for node in fused_nodes(model.graph)) for model in world.built}
    assert {("FusedQKNormRope",), ("FlashAttention",), ("NormRopeAttention",)} <= built

    monkeypatch.setattr(NormRopeAttention, "lower", lowered_with_a_wrong_scale)
    report = trt_attn.compare(folder, backend="tensorrt")
    assert report.first_failure == "transformer_blocks.0"
    assert "QK-norm + RoPE and attention as one" in report.remedy


def lowered_with_a_wrong_scale(op, *arguments, lower=NormRopeAttention.lower):
    return lower(replace(op, scale=1.0), *arguments)
