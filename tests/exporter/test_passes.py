"""Each pass fires where it should, and leaves near misses alone. test_families.py checks the outputs."""

import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trt_attn.exporter.passes.join_weights import join_weights, joined_keys, joined_name
from trt_attn.exporter.passes.lift_weights import lift_weights


def concatenation(axis=0):
    parts = [ir.val(name, const_value=ir.tensor([[1.0]], name=name)) for name in "qk"]
    concat = ir.node("Concat", parts, {"axis": axis})
    user = ir.node("Relu", concat.outputs)
    return ir.Graph([], user.outputs, nodes=[concat, user], initializers=parts)


def test_concatenated_weights_become_one_input():
    graph = concatenation()
    weights = lift_weights(graph, {"q", "k"})
    assert join_weights(graph, weights) == 1
    assert ([node.op_type for node in graph], dict(graph.initializers)) == (["Relu"], {})
    assert weights == {graph[0].inputs[0]: ("q", "k")}
    assert list(graph.inputs) == list(weights)


@pytest.mark.parametrize(("axis", "lifted"), [(1, "qk"), (0, "q")], ids=["another axis", "with a constant"])
def test_other_concatenations_stay(axis, lifted):
    graph = concatenation(axis)
    weights = lift_weights(graph, lifted)
    assert (join_weights(graph, weights), len(graph), len(weights)) == (0, 2, len(lifted))


@given(st.lists(st.lists(st.sampled_from(["q", "k", "0"]), min_size=1, max_size=2), min_size=1, max_size=4))
def test_a_joined_name_gives_its_keys_back(layers):
    keys = [".".join(["blocks", *layer, "weight"]) for layer in layers]
    assert joined_keys(joined_name(keys)) == keys
