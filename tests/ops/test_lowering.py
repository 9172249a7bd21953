import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.cases import CASES, attention, case_id, check, merge, rope
from trt_attn import TrtAttnError
from trt_attn.ops.contract import Spec
from trt_attn.ops.dtypes import spec_of
from trt_attn.ops.lowering import lower
from trt_attn.ops.nodes import fused_nodes, single_node_model
from trt_attn.plugins.ort import session


def run_lowered(op, inputs, target="onnx"):
    model = single_node_model(op, [spec_of(tensor) for tensor in inputs])
    assert lower(model, target) == 1
    for node in model.graph:
        if target == "tensorrt" and node.op_type == "Attention" and len(node.inputs) == 4:
            # Unlike TensorRT, ONNX Runtime does not broadcast a mask over queries or keys.
            lengths = ir.node("Constant", [], {"value_ints": [inputs[0].shape[1], inputs[1].shape[1]]})
            expand = ir.node("Expand", [node.inputs[3], lengths.outputs[0]])
            model.graph.insert_before(node, [lengths, expand])
            node.replace_input_with(3, expand.outputs[0])
    assert list(model.opset_imports) == [""]
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    return list(session.run(session.create_session(model), dict(zip(op.INPUTS, inputs, strict=False))).values())


def is_empty(case):
    return any(0 in spec.shape for spec in case.specs)


@pytest.mark.parametrize(
    "case", [case for case in CASES if not case.op.deterministic and not is_empty(case)], ids=case_id
)
def test_case(case):
    check(run_lowered, case)


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case.op.name == "FusedQKNormRope" and not case.op.deterministic and not is_empty(case)],
    ids=case_id,
)
def test_tensorrts_form_of_norm_and_rope_meets_the_same_limits(case):
    check(lambda op, inputs: run_lowered(op, inputs, "tensorrt"), case)


def test_tables_of_dynamic_width_rotate_the_whole_head_or_are_refused():
    case = rope("fp32")
    table = Spec("fp32", (5, "pairs"))
    lower(model := single_node_model(case.op, [*case.specs[:3], table, table]))

    def run(op, inputs):
        return list(session.run(session.create_session(model), dict(zip(op.INPUTS, inputs, strict=False))).values())

    check(run, case)
    with pytest.raises(Exception, match="Reshape"):
        check(run, rope("fp32", rotated=2))  # One pair would broadcast over the head.


@given(
    dtype=st.sampled_from(["bf16", "fp16"]),
    additive=st.booleans(),
    shape=st.sampled_from([(2, 1, 1, 47), (2, 4, 33, 47), (4, 33, 47), (33, 47), (33, 1), (47,)]),
    causal=st.sampled_from([0, 1]),
    kv_heads=st.sampled_from([2, 4]),
    target=st.sampled_from(["onnx", "tensorrt"]),
)
def test_a_mask_stays_inside_the_standard_op(dtype, additive, shape, causal, kv_heads, target):
    mask = (dtype if additive else "bool", shape)
    case = attention(dtype, batch=2, heads=4, kv_heads=kv_heads, mask=mask, causal=causal)
    lower(model := single_node_model(case.op, case.specs), target)
    assert [node.op_type for node in model.graph if node.op_type in ("Attention", "MatMul")] == ["Attention"]
    check(lambda op, inputs: run_lowered(op, inputs, target), case)


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
@pytest.mark.parametrize("mask_dtype", ["bool", "fp16"])
def test_a_sample_with_no_visible_key_gives_zeros(target, mask_dtype):
    case = attention("fp16", batch=2, mask=(mask_dtype, (2, 1, 1, 47)))
    inputs = case.inputs()
    inputs[3][1] = False if mask_dtype == "bool" else -torch.inf
    (out,) = run_lowered(case.op, inputs, target)
    assert out[0].isfinite().all() and out[0].any()
    assert not out[1].any()


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(("dtype", "upcast"), [("fp16", True), ("bf16", False)])
def test_tensorrt_is_asked_for_fp32_sums_in_fp16(dtype, upcast, portable):
    case = attention(dtype)
    model = single_node_model(case.op, case.specs)
    if portable:
        lower(model)
        model = ir.from_proto(ir.to_proto(model))
    lower(model, "tensorrt")
    (node,) = (node for node in model.graph if node.op_type == "Attention")
    around = [*(value.producer() for value in node.inputs), *node.successors()]
    casts = [each.attributes["to"].value for each in around if each.op_type == "Cast"]
    assert casts == ([ir.DataType.FLOAT] * 3 + [ir.DataType.FLOAT16] if upcast else [])
    check(lambda op, inputs: run_lowered(op, inputs, "tensorrt"), case)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (attention(mask=("fp32", (33, 47))), "its mask is fp32, and would be rounded to bf16"),
        (attention(dim=512), "its heads are 512 wide"),
        (attention(dim=20, mask=("bool", (33, 47))), "its heads are 20 wide"),
        (attention(partial=1), "it returns the log-sum-exp"),
    ],
)
def test_attention_that_tensorrt_cannot_fuse_is_named(case, reason, caplog):
    check(lambda op, inputs: run_lowered(op, inputs, "tensorrt"), case)
    assert f"whole score matrix in fp32. The first is FlashAttention: {reason}." in caplog.text


@pytest.mark.parametrize(
    ("case", "target", "message"),
    [
        (attention(deterministic=1), "onnx", "deterministic=1, which standard ONNX cannot promise"),
        (rope(deterministic=1), "tensorrt", "deterministic=1"),
        (merge(deterministic=1), "onnx", "deterministic=1"),
        (attention(precision="fp32"), "tensorrt", "precision=fp32 on bf16 inputs"),
    ],
)
def test_what_the_target_cannot_promise_is_refused(case, target, message):
    model = single_node_model(case.op, case.specs)
    with pytest.raises(TrtAttnError, match=message):
        lower(model, target)
    assert len(fused_nodes(model.graph)) == 1


def test_outputs_that_do_not_match_the_attributes_are_refused():
    model = single_node_model(merge().op, merge().specs)
    fused_nodes(model.graph)[0].attributes.update(
        partial=ir.AttrInt64("partial", 1), out_dtype=ir.AttrString("out_dtype", "fp32")
    )
    with pytest.raises(TrtAttnError, match="has 1 outputs, expected out and lse"):
        lower(model, "onnx")
