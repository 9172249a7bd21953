import re
from itertools import zip_longest

import numpy as np
import pytest
import torch

from tests.cases import BAD_CASES, CASES, assert_correct, attention, case_id, merge, rope, zeros
from trt_attn import TrtAttnError, attention_merge, flash_attention, fused_qk_norm_rope
from trt_attn.ops.nodes import fused_nodes, read_node
from trt_attn.plugins.ort import session


def merge_in_pairs(*tensors, **attributes):
    return attention_merge(list(zip_longest(tensors[::2], tensors[1::2])), **attributes)


FUNCTIONS = {"FlashAttention": flash_attention, "FusedQKNormRope": fused_qk_norm_rope, "AttentionMerge": merge_in_pairs}


def run(op, inputs):
    outputs = FUNCTIONS[op.name](*inputs, **op.attributes())
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_case(case):
    inputs = case.inputs()
    assert_correct(case.op, inputs, run(case.op, inputs))


@pytest.mark.parametrize(("node", "message"), BAD_CASES)
def test_bad_case(node, message):
    op_type, attributes, specs = node
    with pytest.raises(TrtAttnError, match=re.escape(message)):
        FUNCTIONS[op_type](*zeros(specs), **attributes)


def test_strided_inputs():
    case = attention(heads=2)
    inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in case.inputs()]
    assert_correct(case.op, inputs, run(case.op, inputs))


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("flash_attention", attention(partial=1, mask=("bool", (33, 47)))),
        ("fused_qk_norm_rope", rope(text=2)),
        ("attention_merge", merge(partials=3)),
    ],
)
def test_registration_is_sound(name, case):
    results = torch.library.opcheck(
        getattr(torch.ops.trt_attn, name), tuple(case.inputs()), case.op.checked(case.specs).attributes()
    )
    assert set(results.values()) == {"SUCCESS"}


class Attention(torch.nn.Module):
    def forward(self, *inputs):
        qkv = fused_qk_norm_rope(*inputs, num_heads=3, head_dim=128, eps=1e-3)
        return flash_attention(*qkv, causal=True, precision="fp32", deterministic=True)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (lambda q: (q, None, q, q), {}, "k is a NoneType; pass a torch.Tensor"),
        (lambda q: (q.numpy(), q, q), {}, "q is a ndarray"),
        (lambda q: (q, q, q), {"scale": 1e-50}, "scale is 1e-50, which is 0 in fp32"),
        (lambda q: (q, q, q), {"scale": "1"}, "scale is '1'; use a finite number"),
    ],
)
def test_awkward_arguments_are_refused(arguments, keywords, message):
    with pytest.raises(TrtAttnError, match=message):
        flash_attention(*arguments(torch.ones(1, 2, 1, 8)), **keywords)


def test_numpy_numbers_are_accepted():
    case = rope(eps=0.5)
    outputs = fused_qk_norm_rope(*case.inputs(), num_heads=np.int64(3), head_dim=np.int32(128), eps=np.float32(0.5))
    assert_correct(case.op, case.inputs(), outputs)


def test_torch_compile_with_dynamic_numbers_and_weights_that_require_a_gradient():
    def attend(*inputs):
        q, k, v = fused_qk_norm_rope(*inputs, num_heads=inputs[0].shape[2] // 384, head_dim=128)
        return flash_attention(q, k, v, scale=q.shape[-1] ** -0.5)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9):
        inputs = rope(tokens=tokens).inputs()
        inputs[1].requires_grad_()
        out = compiled(*inputs)
        assert torch.equal(out, eager := attend(*inputs))
        assert torch.equal(*(torch.autograd.grad(each, inputs[1], out.detach())[0] for each in (out, eager)))


class NormAlone(torch.nn.Module):
    def forward(self, *inputs):
        return fused_qk_norm_rope(*inputs, num_heads=3, head_dim=128, rope="none")


def test_a_norm_without_rope_takes_no_tables_when_called_compiled_or_exported():
    case = rope(rope="none")
    inputs = case.inputs()[:3]
    assert_correct(case.op, case.inputs(), eager := NormAlone()(*inputs))
    assert all(map(torch.equal, torch.compile(NormAlone(), fullgraph=True, backend="aot_eager")(*inputs), eager))
    model = torch.onnx.export(NormAlone().eval(), tuple(inputs), verbose=False).model
    feed = {value.name: tensor for value, tensor in zip(model.graph.inputs, inputs, strict=True)}
    assert all(map(torch.equal, session.run(session.create_session(model), feed).values(), eager))


def test_rope_without_tables_is_refused():
    with pytest.raises(TrtAttnError, match="cos is a NoneType"):
        fused_qk_norm_rope(*rope().inputs()[:3], num_heads=3, head_dim=128)


def test_torch_compile_keeps_one_graph():
    inputs = rope(text=2).inputs()
    assert torch.equal(torch.compile(Attention(), fullgraph=True, backend="aot_eager")(*inputs), Attention()(*inputs))


def test_torch_onnx_export_emits_the_nodes_with_every_attribute():
    inputs = rope(text=2).inputs()
    model = torch.onnx.export(Attention().eval(), tuple(inputs), verbose=False).model
    nodes = fused_nodes(model.graph)
    assert all(read_node(node)[0].attributes().keys() <= node.attributes.keys() for node in nodes)
    assert [read_node(node)[0] for node in nodes] == [
        rope(eps=1e-3, precision="bf16").op,
        attention(causal=1, precision="fp32", deterministic=1).op,
    ]
    assert not model.functions
    feed = {value.name: tensor for value, tensor in zip(model.graph.inputs, inputs, strict=True)}
    (out,) = session.run(session.create_session(model), feed).values()
    assert torch.equal(out, Attention()(*inputs))
