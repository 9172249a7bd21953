"""`build` on quantised bundles, with the real TensorRT-RTX unless a test says otherwise."""

import logging
import re
import shutil
from types import SimpleNamespace

import onnx_ir as ir
import pytest
import torch

import trt_attn
from tests.cases import assert_correct, attention
from tests.formats.edits import forget_digests
from tests.plugins.cuda.stand_ins import pretend_gpu
from tests.quantization.test_linear import forms, model_of
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from trt_attn import TrtAttnError, engine
from trt_attn.backends import gpu_needs, gpu_plan
from trt_attn.backends.tensorrt import builder, gemm_types, logger, toolchain
from trt_attn.backends.tensorrt.logger import logger_for
from trt_attn.backends.tensorrt.wide_attention import widen_attention
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.ops.lowering import lower
from trt_attn.ops.nodes import single_node_model
from trt_attn.plugins.cuda import device
from trt_attn.plugins.ort import session

pytestmark = pytest.mark.slow


RANGES = {"size": "256..1024", "batch": "1..2"}


@pytest.fixture
def copy(quantized, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "trt_attn")
    monkeypatch.setattr(device, "gpus", tuple)
    return lambda case: shutil.copytree(quantized(case).path, tmp_path / case)


@pytest.mark.parametrize(
    ("case", "options", "proof"),
    [
        ("fp8", {"arch": "sm_89"}, "16 in fp8"),
        ("int8", {"arch": "sm_80"}, "8 in int8"),
        ("nvfp4", {"arch": "sm_120", "step_cache": True}, "4 in fp8 and 14 in nvfp4 and 2 in int8"),
    ],
)
def test_each_format_is_proved_on_its_gpu(copy, caplog, case, options, proof):
    caplog.set_level(logging.DEBUG, logger.log.name)
    path = trt_attn.build(folder := copy(case), **options, **RANGES)
    assert f"Quantised GEMMs shown to run as exported: {proof}." in caplog.text
    config, bundle = engines.read_record(path).config, Bundle.open(folder)
    assert config.archs == [options["arch"]]
    if case == "nvfp4":  # It needs the most. With one head, the others' figures are largely their rotary tables.
        needs = gpu_needs.for_new_engine(bundle, bundle.load_model().graph, config.bounds, None, False)
        reported = max(map(int, re.findall(r"Total Activation Memory: (\d+)", caplog.text)))
        assert reported <= gpu_plan.most(needs).parts["activations"] <= 2 * reported


@pytest.mark.parametrize(("format", "arch"), [("fp8", "sm_89"), ("int8", "sm_80"), ("nvfp4", "sm_120")])
def test_every_form_that_a_checkpoint_may_bring_is_a_quantised_gemm(format, arch, tmp_path):
    """Rotated, smoothed, and with one scale for the tensor."""
    for linear in forms(format, torch.bfloat16):
        model = model_of(linear, torch.ones(1, 1, 64, dtype=torch.bfloat16))
        gemm = next(x for x in model.graph if x.op_type == "Transpose").outputs[0].consumers()[0]
        record = SimpleNamespace(node=gemm.name, format=format, path="layer", layers=["layer"])
        profile = {"x": [[1, 1, 64], [1, 1024, 64], [2, 4096, 64]]}
        assert gemm_types.live_linears([record], model.graph)
        builder.build_engine(model, tmp_path, toolchain.rtx_toolchain(), profile, archs=[arch], linears=[record])


def test_a_masked_attention_too_small_for_tensorrts_kernel_keeps_its_scores_in_fp32(copy, caplog):
    trt_attn.build(copy("nvfp4"), arch="sm_120", size="64..128", text_tokens="1..8")
    assert "no fused attention kernel" in caplog.text and "14 in nvfp4" in caplog.text
    lines = "\n".join(logger_for(toolchain.rtx_toolchain().trt).layers).splitlines()
    products = [line for line in lines if "LayerType: gemm" in line and "/Attention_" in line]
    assert len(products) == 2 * 6  # The first of each block's two makes the scores.
    assert {re.search(r"Outputs: .*?Datatype: (\w+)", line)[1] for line in products[::2]} == {"Float"}


@pytest.mark.parametrize(
    "case", [attention(), attention(mask=("bool", (1, 1, 1, 47)), causal=1), attention("fp16", mask=("fp16", (33, 47)))]
)
def test_attention_as_separate_products_is_still_right(case):
    lower(model := single_node_model(case.op, case.specs), "tensorrt")
    widen_attention(model)
    inputs = case.inputs()
    outputs = session.run(session.create_session(model), dict(zip(case.op.INPUTS, inputs, strict=False)))
    assert "Attention" not in {node.op_type for node in model.graph}
    assert_correct(case.op, inputs, list(outputs.values()))


def test_a_gemm_that_tensorrt_silently_widens_is_named(copy):
    """With its activations left in 16 bits, the weight is widened in the kernel."""
    model = ir.load((folder := copy("int8")) / "model.onnx")
    layer = "transformer_blocks.0.ff.linear_out"
    (quantize,) = (x for x in model.graph if x.op_type == "QuantizeLinear" and x.name.startswith(layer))
    quantize.outputs[0].consumers()[0].outputs[0].replace_all_uses_with(quantize.inputs[0])
    ir.save(model, folder / "model.onnx")
    forget_digests(folder)
    with pytest.raises(TrtAttnError, match=f"{layer} was exported as int8, but .* runs in Half; 1 of 8 .*{layer}=none"):
        trt_attn.build(folder, **RANGES)
    assert not list(folder.glob("*.engine"))


def test_a_log_that_lists_no_kernels_proves_nothing_and_costs_no_engine(quantized, caplog):
    bundle = quantized("int8")
    kernels = gemm_types.logged_kernels(["Layers:"])
    gemm_types.prove(bundle.manifest.linears(), bundle.load_model().graph, kernels, "TensorRT")
    assert "does not show the types of 8 of 8 quantised GEMMs" in caplog.text
    assert "as exported" not in caplog.text


@pytest.mark.parametrize(
    ("kernels", "verdict"),
    [
        *(([(kind, "FP8")], "QUANTIZED") for kind in ("kgen", "correlation", "runtime_composite", "some_new_kind")),
        ([("fused_mlp_cuda_tile", "FP8 BFloat16")], "QUANTIZED"),
        ([("gemm", "FP8"), ("kgen", "BFloat16")], "QUANTIZED"),  # The second only converts the result.
        ([("kgen", "FP8"), ("gemm", "BFloat16")], "WIDE"),  # The first widens the operand.
        ([("kgen", "Half")], "WIDE"),
        ([("gemm", "FP8"), ("gemm", "Float")], "WIDE"),
        ([("kgen", "FP8"), ("kgen", "BFloat16")], "UNKNOWN"),
        ([("fused_mlp_cuda_tile", "BFloat16", "quantizer")], "UNKNOWN"),
        ([("gemm", "")], "UNKNOWN"),
        ([], "UNKNOWN"),
    ],
    ids=str,
)
def test_a_kernel_is_judged_by_its_nodes_and_operands(kernels, verdict):
    listed = [gemm_types.Kernel(kind, inputs.split(), ["product", *nodes]) for kind, inputs, *nodes in kernels]
    assert gemm_types.judge("fp8", listed, "quantizer").name == verdict


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        ("fp8", {"arch": ["sm_120", "sm_86"]}, "fp8 layers, which need sm_89 or later, not sm_86.*--quantize int8 for"),
        ("nvfp4", {"arch": "sm_89"}, "nvfp4 layers, which need sm_100 or later, not sm_89"),
        ("int8", {"arch": "sm_75"}, "Export without --quantize"),
        ("fp8", {"arch": "sm_90"}, "cannot build for --arch sm_90; use one of: .*sm_89, sm_120"),
        ("fp8", {"arch": "sm_89", "attention": "plugin"}, "which has no plugins"),
    ],
)
def test_a_gpu_that_lacks_the_format_is_refused_before_building(copy, monkeypatch, case, options, message):
    monkeypatch.delattr(engine, "build_engine")
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.build(copy(case), **options)


def test_full_tensorrt_is_asked_through_its_inspector(copy, monkeypatch, caplog):
    """On the stand-in, whose inspector says what the test does."""
    folder, world = copy("int8"), pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
    small = {"size": "32..64", "batch": 1, "text_tokens": "1..4"}

    def described_as(datatype):
        inputs = [{"Format/Datatype": f"Row major linear {datatype} format"}]
        return lambda node: {"LayerType": "gemm", "Inputs": inputs, "Metadata": f"[ONNX Layer: {node.name}]"}

    world.described = described_as("FP16")
    with pytest.raises(TrtAttnError, match="in TensorRT's engine it runs in Row major linear FP16 format; 8 of 8"):
        trt_attn.build(folder, attention="stock", **small)
    world.described = described_as("Int8")
    trt_attn.build(folder, attention="stock", **small)
    assert "8 in int8" in caplog.text and "the engine matches ort-cpu" in caplog.text
    pretend_gpu(monkeypatch, "sm_86")
    with pytest.raises(TrtAttnError, match="not sm_86"):
        trt_attn.build(copy("fp8"))


@pytest.mark.gpu
def test_on_a_gpu_the_engine_has_int8_gemms_and_computes_what_pytorch_does(quantized, tmp_path):
    pytest.importorskip("tensorrt")
    trt_attn.build(folder := shutil.copytree(quantized("int8").path, tmp_path / "bundle"), **RANGES)
    assert trt_attn.compare(folder, backend="tensorrt").passed
