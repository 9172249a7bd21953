"""The interpreter's cases on a real GPU. They need only PyTorch, CuPy and NVRTC."""

from functools import partial

import pytest
import torch

import trt_attn
from tests.cases import (
    CASES,
    LONG_CASES,
    SPARSE_CASES,
    assert_correct,
    attention,
    case_id,
    nan_outputs,
    rope,
    rope_of_models,
    sparse,
)
from tests.gradients import GRADIENT_CASES, assert_gradients_correct, backward_problem, gradients
from trt_attn import flash_attention
from trt_attn.ops import FlashAttention
from trt_attn.ops.accuracy import FP32_ERROR
from trt_attn.ops.dtypes import spec_of
from trt_attn.ops.nodes import single_node_model
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.ops.torch_ops import call
from trt_attn.plugins.cuda import catalogue, device, launcher
from trt_attn.plugins.pytorch import run_variant

pytestmark = pytest.mark.gpu

MODEL_ROPES = rope_of_models(batch=2, tokens=600, heads=24)


@pytest.mark.parametrize("case", CASES + LONG_CASES + SPARSE_CASES, ids=case_id)
def test_every_tactic(case):
    inputs = case.inputs()
    on_gpu = [tensor.cuda() for tensor in inputs]
    for variant in catalogue.every_variant((case.op, case.specs), device.gpus()[0].arch):
        outputs = nan_outputs(case.op, inputs, "cuda")
        run_variant(variant, on_gpu, outputs)
        assert_correct(case.op, inputs, [tensor.cpu() for tensor in outputs])


@pytest.mark.parametrize("case", CASES + SPARSE_CASES, ids=case_id)
def test_torch_op(case):
    inputs = case.inputs()
    assert_correct(case.op, inputs, [tensor.cpu() for tensor in call(case.op, [tensor.cuda() for tensor in inputs])])


def test_runs_on_the_current_stream():
    case = attention(heads=4, dim=128, queries=300, keys=300)
    inputs = case.inputs()
    q, k, v = (tensor.cuda() for tensor in inputs)
    late_q = torch.zeros_like(q)
    flash_attention(late_q, k, v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A kernel on any other stream would still see zeros.
        out = flash_attention(late_q.copy_(q), k, v).cpu()
    assert_correct(case.op, inputs, [out])


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_deterministic_bits_across_reruns_and_batches(dim):
    q, k, v = (x.cuda() for x in attention(batch=3, heads=8, dim=dim, queries=1100, keys=1100).inputs())
    alone = flash_attention(q[2:], k[2:], v[2:], deterministic=True)
    assert all(torch.equal(flash_attention(q, k, v, deterministic=True)[2:], alone) for _ in range(50))


@pytest.mark.parametrize("precision", ["bf16", "fp8", "int8"])
def test_every_deterministic_variant_and_the_pair_give_the_same_bits_over_several_waves(precision):
    case, op = rope(heads=24, text=300, tokens=1300), FlashAttention(precision=precision, deterministic=1)
    inputs, mask = [x.cuda() for x in case.inputs()], torch.ones(2, 1, 1, 1600, dtype=torch.bool, device="cuda")
    mask[0, ..., 77:300] = False
    apart = [*call(case.op, inputs), mask]
    (expected,) = call(op, apart)
    assert_correct(op, [x[:1, :, :1].cpu() for x in apart], [expected[:1, :, :1].cpu()])
    for each, tensors in ((op, apart), (NormRopeAttention.of(case.op, op), [*inputs, mask])):
        for variant in catalogue.every_variant((each, tuple(map(spec_of, tensors))), device.gpus()[0].arch):
            run_variant(variant, tensors, [out := torch.full_like(expected, torch.nan)])
            assert torch.equal(out, expected), variant.name


@pytest.mark.parametrize("precision", ["bf16", "fp8", "int8"])
def test_sparse_attention_at_17000_tokens_and_its_dense_bits(precision):
    case = sparse(attention(heads=2, dim=128, queries=17000, keys=17000, precision=precision), 0.75, (0, 512))
    q, k, v, _ = inputs = [x.cuda() for x in case.inputs()]
    attend = partial(flash_attention, q, k, v, precision=precision)
    assert_correct(case.op, inputs, [attend(sparsity=0.75, text_keys=(0, 512))])
    assert torch.equal(attend(sparsity=q.new_zeros(())), attend())


def test_leaving_sms_free_changes_no_bit():
    inputs = [x.cuda() for x in attention(heads=24, dim=128, queries=1600, keys=1600).inputs()]
    with launcher.leaving_sms_free(16):
        out = flash_attention(*inputs)
    assert torch.equal(out, flash_attention(*inputs))


@pytest.mark.parametrize("precision", ["bf16", "fp8", "int8", "fp32"])
def test_tensors_past_2_to_the_31_elements(precision):
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of free GPU memory")
    case = attention(queries=128, keys=128, dim=128, precision=precision)
    inputs = case.inputs()
    out = flash_attention(*(x.cuda().repeat(2**17 + 1, 1, 1, 1) for x in inputs), precision=precision)
    assert_correct(case.op, inputs, [out[-1:].cpu()])


def test_norm_and_rope_past_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of free GPU memory")
    case = rope(batch=1, tokens=8, heads=8)
    qkv, *rest = inputs = case.inputs()
    outputs = call(case.op, [qkv.cuda().repeat(2**18 + 1, 1, 1), *(x.cuda() for x in rest)])
    assert_correct(case.op, inputs, [x[-1:].cpu() for x in outputs])


@pytest.mark.parametrize("case", CASES + SPARSE_CASES, ids=case_id)
def test_onnxruntime_on_cuda(case, tmp_path):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    from trt_attn.plugins.ort import cuda_kernels, session

    model, inputs = single_node_model(case.op, case.specs), case.inputs()
    cuda_kernels.store(model.graph, tmp_path, device.gpus()[0].arch)
    created = session.create_session(model, provider=session.CUDA, kernels=tmp_path)
    assert_correct(
        case.op, inputs, list(session.run(created, dict(zip(case.op.INPUTS, inputs, strict=False))).values())
    )


@pytest.mark.parametrize("case", GRADIENT_CASES, ids=case_id)
def test_gradients(case):
    assert_gradients_correct(case, gradients(case, "cuda"), "cuda", floor=FP32_ERROR)


def test_gradients_at_flux_shape():
    for case in (attention(heads=24, dim=128, queries=1536, keys=1536), rope(heads=24, text=512, tokens=1024)):
        test_gradients(case)


@pytest.mark.parametrize("model", MODEL_ROPES)
def test_a_models_rope_forward_backward_and_joined_with_attention(model):
    case, op = MODEL_ROPES[model], FlashAttention(deterministic=1)
    test_torch_op(case)
    test_gradients(case)
    inputs = [x.cuda() for x in case.inputs()]
    (expected,) = call(op, call(case.op, inputs))
    for variant in catalogue.every_variant((NormRopeAttention.of(case.op, op), case.specs), device.gpus()[0].arch):
        run_variant(variant, inputs, [out := torch.full_like(expected, torch.nan)])
        assert torch.equal(out, expected), variant.name


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_gradients_repeat_and_every_variant_gives_the_same_bits(dim):
    op, inputs = backward_problem(attention(batch=3, heads=8, kv_heads=4, dim=dim, queries=1100, keys=1100))
    inputs = [x.cuda() for x in inputs]
    alone = call(op, [x[2:] for x in inputs])
    for variant in catalogue.every_variant((op, tuple(map(spec_of, inputs))), device.gpus()[0].arch):
        for _ in range(20):
            run_variant(variant, inputs, outputs := nan_outputs(op, inputs, "cuda"))
            assert all(torch.equal(x[2:], y) for x, y in zip(outputs, alone, strict=True)), variant.name


def test_doctor_passes_every_self_check():
    findings = {each.name: each for each in trt_attn.doctor().findings}
    assert findings[f"Kernels on {device.gpus()[0].name}"].status == findings["PyTorch, CUDA"].status == "ok", findings


def test_bench_runs():
    timings = trt_attn.bench(tokens=[256]).timings
    assert {"trt-attn", "PyTorch flash", "copy"} <= {each.name for each in timings}
    assert {"trt-attn", "PyTorch flash"} <= {each.name for each in timings if "backward" in each.op}
