"""The whole path on full TensorRT."""

import shutil
import subprocess
import sys

import pytest

import trt_attn
from tests.cases import CASES, SPARSE_CASES, assert_correct, case_id
from trt_attn.backends.tensorrt.attention_options import LAUNCHERS, AttentionBuildOptions
from trt_attn.backends.tensorrt.backend import build_runner, fixed_profile
from trt_attn.backends.tensorrt.toolchain import full_tensorrt
from trt_attn.formats import engines
from trt_attn.ops.nodes import single_node_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "options",
    [{}, {"attention": "native"}, {"attention": "stock"}, *({"attention": "plugin", "launcher": x} for x in LAUNCHERS)],
    ids=str,
)
def test_engine_matches_diffusers(request, options):
    pytest.importorskip("tensorrt")
    bundle = request.getfixturevalue("bundle")
    assert engines.read_record(trt_attn.build(bundle, size="256..512", batch="1..2", **options)).run
    for size in ("256", "512x384"):
        report = trt_attn.compare(bundle, backend="tensorrt", size=size)
        assert report.passed, report
        assert report.layers[-1].kind == "model"


@pytest.mark.parametrize("streams", [False, True])
def test_the_demos_trained_model_on_its_tuned_path(request, tmp_path, streams):
    pytest.importorskip("tensorrt")
    bundle = shutil.copytree(request.getfixturevalue("trained_bundle"), tmp_path / "bundle")
    options = {"attention": "plugin", "launcher": "library", "weight_streaming": streams}
    assert engines.read_record(trt_attn.build(bundle, size="64..512", batch="1..2", **options)).run
    assert trt_attn.compare(bundle, backend="tensorrt", prompt="a red circle", size=64, steps=8, min_psnr=40).passed


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize(
    "case", [case for case in CASES + SPARSE_CASES if all(all(spec.shape) for spec in case.specs)], ids=case_id
)
def test_one_op_engine(case, launcher):
    pytest.importorskip("tensorrt")
    inputs = case.inputs()
    feed = {name: tensor.cuda() for name, tensor in zip(case.op.INPUTS, inputs, strict=False)}
    model, toolchain = single_node_model(case.op, case.specs), full_tensorrt("This test", "")
    outputs = build_runner(model, fixed_profile(feed), toolchain, AttentionBuildOptions("plugin", launcher)).infer(feed)
    assert_correct(case.op, inputs, [outputs[name].cpu() for name in case.op.output_names])


def test_an_engine_carries_the_library_into_a_process_without_trt_attn(request):
    pytest.importorskip("tensorrt")
    engine = trt_attn.build(
        request.getfixturevalue("bundle"), size=256, batch=1, attention="plugin", launcher="library"
    )
    script = """if True:
        import sys, tensorrt as trt
        runtime = trt.Runtime(trt.Logger())
        runtime.engine_host_code_allowed = True
        for _ in range(2):
            assert runtime.deserialize_cuda_engine(open(sys.argv[1], "rb").read()).create_execution_context()
    """
    assert subprocess.run([sys.executable, "-c", script, engine]).returncode == 0
