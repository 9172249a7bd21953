"""`compare --backend tensorrt` with no GPU: ONNX Runtime stands in for the engines that it asks for."""

import pytest

import trt_attn
from tests.comparison import faults
from tests.comparison.faults import ATTN
from tests.formats.edits import forget_digests
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from trt_attn import TrtAttnError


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
