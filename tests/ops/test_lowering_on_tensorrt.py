"""Lowered attention in the real TensorRT-RTX builder, which reports the memory that an engine's activations need."""

import logging
import re
import shutil

import onnx_ir as ir
import pytest
import torch

import trt_attn
from tests.backends.kernel_list import kernels_of
from tests.cases import attention, rope
from trt_attn.backends.tensorrt import builder, logger, toolchain
from trt_attn.ops.accuracy import relative_error
from trt_attn.ops.contract import Spec
from trt_attn.ops.lowering import lower
from trt_attn.ops.nodes import single_node_model
from trt_attn.plugins.cuda import device
from trt_attn.plugins.ort import session

pytestmark = pytest.mark.slow


TOKENS = 16384


@pytest.fixture
def activation_bytes(monkeypatch, caplog):
    monkeypatch.setattr(device, "gpus", tuple)
    caplog.set_level(logging.DEBUG, logger.log.name)
    return lambda: int(re.findall(r"Total Activation Memory: (\d+)", caplog.text)[-1])


def build(case, folder, portable=False):
    specs = [Spec(dtype, tuple("tokens" if size == 99 else size for size in shape)) for dtype, shape in case.specs]
    model = single_node_model(case.op, specs)
    if portable:
        lower(model)
    lower(model, "tensorrt")
    profile = {
        name: [[tokens if size == "tokens" else size for size in spec.shape] for tokens in (8, 1024, TOKENS)]
        for name, spec in zip(case.op.INPUTS, specs, strict=False)
    }
    builder.build_engine(model, folder, toolchain.best_toolchain(), profile)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(("dtype", "mask"), [("fp16", None), ("fp16", "fp16"), ("fp16", "bool"), ("bf16", "bf16")])
def test_memory_does_not_grow_with_the_square_of_the_tokens(activation_bytes, tmp_path, dtype, mask, portable):
    build(attention(dtype, queries=99, keys=99, heads=2, mask=mask and (mask, (1, 1, 1, 99))), tmp_path, portable)
    assert activation_bytes() < TOKENS**2 // 4


@pytest.mark.parametrize("mask", ["bool", "fp16"])
def test_a_causal_mask_is_not_repeated_for_each_head(activation_bytes, tmp_path, mask):
    build(attention("fp16", queries=99, keys=99, heads=16, kv_heads=4, mask=(mask, (99,)), causal=1), tmp_path)
    assert activation_bytes() < 16 * TOKENS**2


@pytest.mark.parametrize(
    ("dim", "mask"), [(8, None), (9, None), (264, None), (16, "bool"), (20, "bool"), (256, "bool")]
)
def test_heads_at_the_edge_of_tensorrts_kernels_build(activation_bytes, tmp_path, caplog, dim, mask):
    build(attention(queries=99, keys=99, dim=dim, mask=mask and (mask, (99,))), tmp_path)
    assert (activation_bytes() > TOKENS**2) == ("whole score matrix" in caplog.text)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_attentions_with_operands_in_common_build_and_keep_their_values(activation_bytes, tmp_path, dtype):
    case = attention(dtype, queries=99, keys=99, heads=2)
    model = single_node_model(case.op, case.specs)
    (first,) = model.graph
    for index in range(3):
        out = ir.val(f"out_{index}", first.outputs[0].dtype, first.outputs[0].shape)
        model.graph.append(
            ir.node(
                first.op_type, first.inputs, first.attributes, domain=first.domain, outputs=[out], name=f"again_{index}"
            )
        )
        model.graph.outputs.append(out)
    lower(model, "tensorrt")
    builder.build_engine(model, tmp_path, toolchain.best_toolchain(), {})
    inputs = case.inputs()
    found = session.run(session.create_session(model), dict(zip("qkv", inputs, strict=True)))
    (expected,) = case.op.reference(inputs)
    assert [relative_error(x, expected) < torch.finfo(x.dtype).eps for x in found.values()] == [True] * 4


@pytest.mark.parametrize(
    "form",
    [{"text": 0}, {"text": 128}, {"rope": "half", "rotated": 96, "tables": (1, 8)}, {"rope": "none", "text": 128}],
    ids=str,
)
def test_q_and_k_pass_between_tensorrts_kernels_in_16_bits(tmp_path, form):
    case = rope(batch=1, heads=8, tokens=1024, **form)
    lower(model := single_node_model(case.op, case.specs), "tensorrt")
    written = [x for kernel in kernels_of(model, {}, tmp_path) for x in kernel.outputs]
    assert max(x.nbytes for x in written if x.dtype == "Float") <= 4 * 8 * 1024  # one number for each head of a token


@pytest.mark.parametrize("case", ["qwen", "chroma", "klein in fp16"])
def test_a_family_with_a_mask_or_in_fp16_needs_no_score_matrix(activation_bytes, exported, tmp_path, case):
    folder = shutil.copytree(exported(case).path, tmp_path / "bundle")
    trt_attn.build(folder, size="512..2048", batch="1..2")
    fp32_scores = 2 * 2 * TOKENS**2 * 4  # of 2 samples and 2 heads
    assert activation_bytes() < fp32_scores / 8
