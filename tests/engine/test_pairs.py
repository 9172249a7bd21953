"""The pass that joins QK-norm + RoPE with attention: it fires, the outputs agree, and near misses are left alone."""

import onnx_ir as ir
import pytest
import torch

from tests.cases import rope
from tests.plugins.cuda.stand_ins import pretend_gpu
from trt_attn.backends.tensorrt.pairs import join_pairs, joined_nodes
from trt_attn.ops import FlashAttention
from trt_attn.ops.attributes import node_attributes
from trt_attn.ops.contract import DOMAIN
from trt_attn.ops.nodes import distinct_nodes, read_node, single_node_model
from trt_attn.plugins.cuda import selfcheck
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target

pytestmark = pytest.mark.slow


CASE = rope(batch=1, text=2, eps=1e-2)


def block(order=(0, 1, 2), masked=False, **attributes):
    graph = single_node_model(CASE.op, CASE.specs).graph
    inputs, op = [graph.outputs[index] for index in order], FlashAttention(precision="bf16", **attributes)
    if masked:
        graph.inputs.append(mask := ir.val("mask", ir.DataType.BOOL, (1, 1, 1, 7)))
        inputs.append(mask)
    outputs = [ir.val(name, inputs[0].dtype, inputs[0].shape) for name in op.output_names]
    graph.append(ir.node(op.name, inputs, node_attributes(op, len(inputs)), domain=DOMAIN, outputs=outputs, name="a"))
    graph.outputs[:] = outputs
    return graph


def test_a_pair_becomes_one_node_with_the_attributes_and_outputs_of_both(monkeypatch):
    gpu, graph = pretend_gpu(monkeypatch, "sm_90a"), block(masked=True, scale=0.3, deterministic=1)
    attention, expected = read_node(graph[1])[0], joined_nodes(graph, gpu)
    assert join_pairs(graph, gpu) == 1
    (node,) = graph
    assert (node.name, list(node.inputs), distinct_nodes(graph)) == ("a", list(graph.inputs), expected)
    assert (graph.outputs[0] is node.outputs[0], graph.outputs[0].name) == (True, "out")
    op, inputs, mask = read_node(node)[0], CASE.inputs(), torch.arange(7).view(1, 1, 1, 7) != 3
    assert op.deterministic
    assert torch.equal(op.reference([*inputs, mask])[0], attention.reference([*CASE.op.reference(inputs), mask])[0])


def also_an_output(graph):
    graph.outputs.append(graph[0].outputs[1])
    return graph


def also_read_elsewhere(graph):
    graph.append(ir.node("Neg", [graph[0].outputs[2]]))
    return graph


@pytest.mark.parametrize(
    ("graph", "arch"),
    [
        (block(), "sm_89"),
        (block(causal=1), "sm_90a"),
        (block(partial=1), "sm_90a"),
        (block(order=(1, 0, 2)), "sm_90a"),
        (also_an_output(block()), "sm_90a"),
        (also_read_elsewhere(block()), "sm_90a"),
    ],
    ids=["another GPU", "causal", "partial", "Q and K exchanged", "K is an output", "V is read elsewhere"],
)
def test_a_near_miss_is_left_alone(monkeypatch, graph, arch):
    nodes = list(graph)
    assert (join_pairs(graph, pretend_gpu(monkeypatch, arch)), list(graph)) == (0, nodes)


def test_a_failed_self_check_leaves_the_two_apart_with_a_warning(monkeypatch, caplog):
    gpu = pretend_gpu(monkeypatch, "sm_90a")
    monkeypatch.setattr(selfcheck, "failure", lambda *_: "it is wrong")
    assert join_pairs(block(), gpu) == 0
    assert "norm_rope_attention_tma_bf16" in caplog.text


@pytest.mark.parametrize(
    ("case", "joined", "apart", "ending"),
    [
        ("fill with controlnet", 3, 2, "c2"),  # Two blocks have precision=fp32.
        ("klein in fp16", 4, 0, "c2"),
        ("chroma", 0, 4, ""),  # Q, K and V feed two attentions.
        ("qwen", 2, 0, "_boolkeymask"),
        ("wan", 0, 2, ""),  # It norms across heads.
    ],
)
def test_each_familys_pairs(monkeypatch, exported, case, joined, apart, ending):
    graph = exported(case).load_model().graph
    nodes = joined_nodes(graph, gpu := pretend_gpu(monkeypatch, "sm_90a"))
    assert join_pairs(graph, gpu) == joined
    assert sum(node.op_type == "FusedQKNormRope" for node in graph) == apart
    assert all(f"{ending}_" in plan(*node, Target.of("sm_90a"))[0].name for node in nodes)
