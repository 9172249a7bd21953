"""Nodes that others write: defaults apply, and a malformed one gives an error, never a crash."""

import re

import onnx_ir as ir
import pytest
import torch

from tests.cases import BAD_CASES, BAD_SPARSE_CASES, assert_correct, attention, case_id, merge, rope, zeros
from trt_attn.ops import OPS, dtypes
from trt_attn.ops.contract import DOMAIN
from trt_attn.ops.nodes import new_model
from trt_attn.plugins.ort import session


def run_node(op_type, attributes, tensors, outputs=None):
    """Shapes and output types are left undeclared. None is an absent input, and "" an absent output."""
    inputs = [
        None if x is None else ir.val(f"x{i}", dtypes.ONNX[dtypes.name_of(x.dtype)]) for i, x in enumerate(tensors)
    ]
    outputs = outputs or ["q", "k", "v"][: 3 if op_type == "FusedQKNormRope" else 1]
    results = [ir.val(output) if isinstance(output, str) else output for output in outputs]
    node = ir.node(op_type, inputs, attributes, domain=DOMAIN, outputs=results)
    graph = ir.Graph([x for x in inputs if x is not None], [x for x in results if x.name], nodes=[node], name="g")
    feed = {f"x{i}": x for i, x in enumerate(tensors) if x is not None}
    return list(session.run(session.create_session(new_model(graph)), feed).values())


@pytest.mark.parametrize(("node", "message"), BAD_CASES + BAD_SPARSE_CASES)
def test_bad_case(node, message):
    op_type, attributes, specs = node
    with pytest.raises(Exception, match=f"{op_type}: .*{re.escape(message)}"):
        run_node(op_type, attributes, zeros(specs), ["out", "lse"] if attributes.get("partial") else None)


@pytest.mark.parametrize("case", [attention(), rope(), merge("fp32")], ids=case_id)
def test_defaults_are_the_contracts(case):
    inputs = case.inputs()
    required = {name: value for name, value in case.op.attributes().items() if name in ("num_heads", "head_dim")}
    assert_correct(case.op, inputs, run_node(case.op.name, required, inputs))


@pytest.mark.parametrize("case", [attention(), rope(), merge("fp32")], ids=case_id)
def test_optional_inputs_may_have_empty_names(case):
    inputs = case.inputs()
    padded = inputs + [None] * (len(OPS[case.op.name].INPUTS) - len(inputs))
    assert_correct(case.op, inputs, run_node(case.op.name, case.op.checked(case.specs).attributes(), padded))


@pytest.mark.parametrize(
    ("attributes", "outputs", "message"),
    [
        ({"deterministic": "1"}, None, "deterministic has the wrong attribute type; write it as an int"),
        ({"scale": 1}, None, "scale has the wrong attribute type; write it as a float"),
        ({"precision": 32}, None, "precision has the wrong attribute type"),
        ({"causal": [1]}, None, "causal has the wrong attribute type"),
        ({"causal": ir.tensor([1])}, None, "causal has the wrong attribute type"),
        ({"precision": ["fp32"]}, None, "precision has the wrong attribute type"),
        ({"partial": 1}, ["out"], "the node has 1 outputs, expected 2"),
        ({"partial": 1}, ["", "lse"], "output 0|Output:0"),
        ({}, ["out", "lse"], "the node has 2 outputs, expected 1|lse"),
        ({"partial": 1}, [ir.val("out", ir.DataType.BFLOAT16), "lse"], "bfloat16|declared bf16"),
    ],
)
def test_malformed_attention_node(attributes, outputs, message):
    with pytest.raises(Exception, match=message):
        run_node("FlashAttention", attributes, attention().inputs(), outputs)


def test_missing_required_attribute():
    with pytest.raises(Exception, match="num_heads is 0"):
        run_node("FusedQKNormRope", {}, rope().inputs())


def test_missing_required_input():
    q, _, v = attention().inputs()
    with pytest.raises(Exception, match="input 1"):
        run_node("FlashAttention", {}, [q, None, v, torch.ones(1, dtype=torch.bool)])
