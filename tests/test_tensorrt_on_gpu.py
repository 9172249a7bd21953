"""The whole path on full TensorRT."""

import pytest

import trt_attn
from tests.cases import CASES, assert_correct, case_id
from trt_attn.backends.tensorrt.execution import engine_for
from trt_attn.backends.tensorrt.toolchain import full_tensorrt
from trt_attn.ops.nodes import single_node_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("options", [{}, {"launcher": "cupy"}, {"attention": "native"}], ids=str)
def test_engine_matches_diffusers(request, options):
    pytest.importorskip("tensorrt")
    bundle = request.getfixturevalue("bundle")
    trt_attn.build(bundle, size="256..512", batch="1..2", **options)
    for size in ("256", "512x384"):
        report = trt_attn.compare(bundle, backend="tensorrt", size=size)
        assert report.passed, report
        assert report.layers[-1].kind == "model"


@pytest.mark.parametrize("aot", [True, False])
@pytest.mark.parametrize("case", [case for case in CASES if all(all(spec.shape) for spec in case.specs)], ids=case_id)
def test_one_op_engine(case, aot):
    pytest.importorskip("tensorrt")
    inputs = case.inputs()
    feed = {name: tensor.cuda() for name, tensor in zip(case.op.INPUTS, inputs, strict=False)}
    run = engine_for(single_node_model(case.op, case.specs), feed, full_tensorrt("This test", ""), aot)
    assert_correct(case.op, inputs, [tensor.cpu() for tensor in run()])
