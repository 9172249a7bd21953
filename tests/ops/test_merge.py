"""Attention over pieces of the keys, merged, is attention over all of them."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.cases import assert_correct, attention, merge, verdicts
from tests.plugins.cuda.interpreted import interpret
from trt_attn import TrtAttnError, attention_merge, flash_attention
from trt_attn.backends.tensorrt import builder, toolchain
from trt_attn.ops import AttentionMerge, FlashAttention
from trt_attn.ops.accuracy import relative_error
from trt_attn.ops.contract import Spec
from trt_attn.ops.lowering import lower
from trt_attn.ops.nodes import fused_nodes, read_node, single_node_model
from trt_attn.plugins.cuda import device
from trt_attn.plugins.ort import session


def pieces(k, v, count):
    return zip(k.tensor_split(count, 1), v.tensor_split(count, 1), strict=True)


def test_the_reference_agrees_with_whole_attention():
    op = FlashAttention(partial=1)
    q, k, v = attention(heads=2, keys=4, skewed=True).inputs()
    partials = [x for piece in pieces(k, v, 5) for x in op.reference([q, *piece])]
    torch.testing.assert_close(AttentionMerge(partial=1).reference(partials), op.reference([q, k, v]))


@given(st.sampled_from(["bf16", "fp16", "fp32"]), st.lists(st.integers(0, 150), max_size=30), st.booleans())
def test_any_cuts_meet_the_limits_of_one_call(dtype, cuts, partial):
    case = attention(dtype, heads=2, keys=150, mask=("bool", (33, 150)), precision="fp32", partial=partial, skewed=True)
    q, k, v, mask = inputs = case.inputs()
    partials = [
        flash_attention(q, k[:, a:b], v[:, a:b], mask[:, a:b], partial=True)
        for a, b in pairwise([0, *sorted(cuts), 150])
    ]
    result = attention_merge(partials, partial=True) if partial else [attention_merge(partials, out_dtype=q.dtype)]
    assert_correct(case.op, inputs, result)


def test_partials_that_went_through_16_bits_fail_those_limits():
    case = attention(keys=300, precision="fp32")
    q, k, v = inputs = case.inputs()
    partials = [flash_attention(q, *piece, partial=True) for piece in pieces(k, v, 2)]
    rounded = [(out.bfloat16().float(), lse) for out, lse in partials]
    assert not all(verdicts(case.op, inputs, [attention_merge(rounded, out_dtype="bf16")]))


def test_on_the_hopper_kernel_pieces_are_as_accurate_as_one_call():
    case, arch = attention(queries=64, keys=300), "sm_90a"
    q, k, v = inputs = case.inputs()
    (exact,), (whole,) = case.op.reference(inputs), interpret(case.op, inputs, arch=arch)
    for count in (2, 3, 4):
        parts = [[q, *(x.contiguous() for x in piece)] for piece in pieces(k, v, count)]
        partials = [x for part in parts for x in interpret(FlashAttention(partial=1), part, arch=arch)]
        (merged,) = interpret(AttentionMerge(out_dtype="bf16"), partials, arch=arch)
        assert relative_error(merged, exact) <= 1.05 * relative_error(whole, exact)


@pytest.mark.parametrize("run", [interpret, lambda op, x: [attention_merge([x[:2], x[2:]], out_dtype=op.out_dtype)]])
def test_nan_in_a_partial_that_counts_is_not_swallowed(run):
    case = merge(batch=1, heads=1)
    inputs = case.inputs()
    inputs[1][0, 0, 4] = inputs[2][0, 7, 0, 9] = torch.nan
    assert run(case.op, inputs)[0].isnan().any(-1).flatten().nonzero().tolist() == [[4], [7]]


@pytest.mark.parametrize(
    ("partials", "message"),
    [
        ([], "got 0 inputs"),
        (torch.ones(2, 2), "partials is a Tensor; pass a list of"),
        (merge().inputs()[:2], "partial 0 is a Tensor; pass an"),
        ([merge().inputs()[:2], (None, None)], "partial 1 holds something other than tensors"),
        ([merge().inputs()[:2]] * 11 + [[x.half() for x in merge().inputs()[:2]]], "out_11 is fp16"),
    ],
)
def test_anything_but_pairs_is_refused(partials, message):
    with pytest.raises(TrtAttnError, match=message):
        attention_merge(partials)


class InPieces(torch.nn.Module):
    def forward(self, q, k, v):
        partials = [flash_attention(q, *piece, partial=True) for piece in pieces(k, v, 9)]
        return attention_merge(partials, out_dtype=q.dtype)


def test_it_compiles_and_has_no_gradient():
    q, k, v = attention().inputs()
    out = torch.compile(InPieces(), fullgraph=True, backend="aot_eager")(q.requires_grad_(), k, v)
    assert torch.equal(out, InPieces()(q, k, v))
    with pytest.raises(TrtAttnError, match="no gradient"):
        out.sum().backward()


def test_it_exports_as_a_chain_that_rounds_only_at_its_end():
    case = attention(precision="fp32")
    inputs = case.inputs()
    model = torch.onnx.export(InPieces().eval(), tuple(inputs), verbose=False).model
    merges = [read_node(node)[0] for node in fused_nodes(model.graph) if node.op_type == "AttentionMerge"]
    assert [(op.partial, op.out_dtype) for op in merges] == [(1, "fp32"), (0, "bf16")]
    feed = dict(zip("qkv", inputs, strict=True))
    assert torch.equal(*session.run(session.create_session(model), feed).values(), InPieces()(*inputs))
    assert lower(model) == 11
    assert_correct(case.op, inputs, list(session.run(session.create_session(model), feed).values()))


@pytest.mark.parametrize("short", [(2, 3), (2,), (3,), (1, 3)], ids=["a partial", "an out", "an lse", "every lse"])
def test_the_lowered_form_refuses_lengths_that_disagree_at_run_time(short):
    case = merge("fp32")
    specs = [Spec("fp32", (2, 3, f"n{index}") if index % 2 else (2, f"n{index}", 3, 64)) for index in range(4)]
    lower(model := single_node_model(case.op, specs))
    created, inputs = session.create_session(model), case.inputs()
    feed = dict(zip(case.op.INPUTS, inputs, strict=False))
    assert_correct(case.op, inputs, list(session.run(created, feed).values()))
    feed |= {case.op.INPUTS[index]: inputs[index].narrow(1 + index % 2, 0, 1).contiguous() for index in short}
    with pytest.raises(Exception, match="Concat"):
        session.run(created, feed)


def test_tensorrt_builds_the_lowered_form(tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(device, "gpus", tuple)
    case, rtx = merge(), toolchain.best_toolchain()
    model = single_node_model(case.op, case.specs)
    assert lower(model, "tensorrt") == 1
    profile = {name: [list(spec.shape)] * 3 for name, spec in zip(case.op.INPUTS, case.specs, strict=False)}
    assert len(memoryview(builder.build_engine(model, tmp_path, rtx, profile))) > 1000
