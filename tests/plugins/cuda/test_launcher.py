import sys

import pytest

from tests.cases import assert_correct, attention, case_id, merge, nan_outputs, rope
from tests.plugins.cuda import stand_ins
from tests.plugins.cuda.interpreted import variants
from tests.plugins.cuda.stand_ins import InterpretedCuPy
from trt_attn import TrtAttnError
from trt_attn.plugins.cuda import launcher


def launch(case, inputs, outputs, stream=0):
    variant = variants(case.op, inputs, "sm_90a")[0]
    addresses = [[tensor.data_ptr() for tensor in side] for side in (inputs, outputs)]
    launcher.launch(variant, variant.launch([tensor.shape for tensor in inputs]), *addresses, 0, stream)
    return variant


@pytest.mark.parametrize("case", [attention(dim=128), attention(dim=40), rope(text=2), merge()], ids=case_id)
def test_launches_on_the_callers_stream(case, monkeypatch):
    cupy, inputs = InterpretedCuPy(monkeypatch), case.inputs()
    outputs = nan_outputs(case.op, inputs)
    cupy.tensors = inputs + outputs
    variant = launch(case, inputs, outputs, stream=77)
    assert cupy.launches == [(variant.name, 77)]
    assert_correct(case.op, inputs, outputs)


@pytest.mark.parametrize(
    ("sms", "free", "grid"), [(132, 0, 132), (132, 16, 116), (132, 5, 126), (14, 16, 6), (2, 16, 2)]
)
def test_a_persistent_grid_leaves_sms_free_in_whole_clusters(monkeypatch, sms, free, grid):
    grids = []
    InterpretedCuPy(monkeypatch)
    monkeypatch.setattr(launcher, "resident_blocks", lambda *_: sms)
    monkeypatch.setattr(stand_ins._Function, "__call__", lambda self, blocks, *_: grids.append(*blocks))
    case = attention(batch=70, queries=1, keys=1)
    with launcher.leaving_sms_free(free):
        launch(case, case.inputs(), nan_outputs(case.op, case.inputs()))
    launch(case, case.inputs(), nan_outputs(case.op, case.inputs()))
    assert grids == [grid, sms]


def test_an_empty_grid_launches_nothing(monkeypatch):
    cupy, case = InterpretedCuPy(monkeypatch), attention(queries=0)
    launch(case, case.inputs(), nan_outputs(case.op, case.inputs()))
    assert cupy.launches == []


def test_a_misaligned_tensor_is_refused():
    case = attention()
    q, k, v = case.inputs()
    shifted = q.new_empty(q.numel() + 1)[1:].view(q.shape)
    with pytest.raises(TrtAttnError, match="not aligned to 16 bytes"):
        launch(case, [shifted, k, v], [q])


def test_missing_cupy_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(TrtAttnError, match="pip install cupy-cuda13x"):
        launcher._cupy.__wrapped__()
