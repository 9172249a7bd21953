"""From a node's attributes, through the real plugin, to its PTX and launch arguments in the interpreter."""

import onnx_ir as ir
import pytest

from tests.cases import CHANGED_CASES, assert_change_arrives, assert_correct, attention, case_id, merge, rope, sparse
from tests.plugins.cuda.stand_ins import InterpretedCuPy, pretend_gpu
from tests.plugins.tensorrt.builder import Layer, run_graph
from trt_attn import TrtAttnError
from trt_attn.ops.nodes import fused_nodes, read_node, single_node_model
from trt_attn.plugins.cuda import plan, selfcheck
from trt_attn.plugins.tensorrt import layers

pytestmark = pytest.mark.slow


def node_of(case, **changes):
    (node,) = single_node_model(case.op, case.specs).graph
    node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(changes)})
    return node


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("transformer_blocks.1.attn/FusedQKNormRope", rope(heads=2, text=3)),
        ("single_transformer_blocks.0.attn/FusedQKNormRope", rope(heads=2)),
        ("transformer_blocks.0.attn/FlashAttention", attention(batch=2, heads=2, dim=128, queries=70, keys=70)),
    ],
)
def test_every_embedded_tactic_of_an_exported_node(trt, shared_bundle, name, case):
    (node,) = (each for each in fused_nodes(ir.load(shared_bundle / "model.onnx").graph) if each.name == name)
    inputs = case.inputs()
    layer = Layer(trt, node, inputs)
    assert len({layer.embedded(tactic)[0] for tactic in layer.tactics}) == len(layer.tactics) > 1
    for tactic in layer.tactics:
        assert layer.embedded(tactic)[2]["shared_mem"] <= 48 * 1024
        assert_correct(read_node(node)[0], inputs, layer.run_embedded(tactic))


@pytest.mark.parametrize("case", [attention(dim=128), rope(text=1), merge()], ids=case_id)
def test_cupy_launches_every_tactic_on_request(trt, monkeypatch, case):
    cupy, inputs = InterpretedCuPy(monkeypatch), case.inputs()
    layer = Layer(trt, node_of(case, aot=0), inputs)
    for tactic in layer.tactics:
        assert_correct(case.op, inputs, layer.enqueue(tactic, cupy, stream=5))
    assert len(set(cupy.launches)) == len(layer.tactics) > 1
    assert {stream for _, stream in cupy.launches} == {5}


@pytest.mark.parametrize("aot", [0, 1])
@pytest.mark.parametrize("case", [attention(dim=128), rope(), merge()], ids=case_id)
def test_deterministic_offers_one_tactic(trt, case, aot):
    assert Layer(trt, node_of(case, deterministic=1, aot=aot), case.inputs()).tactics == [1]


@pytest.mark.parametrize(
    "case",
    [attention(mask=("bool", (33, 47))), attention(partial=1), attention(mask=("fp32", (1, 47)), partial=1, causal=1)],
    ids=case_id,
)
def test_each_form_of_attention(trt, case):
    inputs = case.inputs()
    assert_correct(case.op, inputs, Layer(trt, node_of(case), inputs).run_embedded(1))


@pytest.mark.parametrize("case", [merge(partials=8, skewed=True), merge("fp32", partials=1, partial=1)], ids=case_id)
def test_a_merge_with_dynamic_sizes(trt, case):
    out, lse = case.specs[:2]
    dynamic = [out._replace(shape=("b", "n", *out.shape[2:])), lse._replace(shape=("b", lse.shape[1], "n"))]
    (node,) = single_node_model(case.op, dynamic * (len(case.specs) // 2)).graph
    inputs = case.inputs()
    assert_correct(case.op, inputs, Layer(trt, node, inputs).run_embedded(1))


@pytest.mark.parametrize("aot", [True, False], ids=["embedded", "CuPy"])
@pytest.mark.parametrize(("case", "changed"), CHANGED_CASES, ids=case_id)
def test_each_attribute_reaches_the_kernel(trt, monkeypatch, case, changed, aot):
    gpu, cupy = pretend_gpu(monkeypatch, "sm_90a"), InterpretedCuPy(monkeypatch)

    def run(each):
        graph = single_node_model(each.op, each.specs).graph
        layers.prepare_nodes(graph, gpu, aot)
        return run_graph(trt, graph, each.inputs(), lambda x: x.run_embedded(1) if aot else x.enqueue(1, cupy, 0))

    assert_change_arrives(run, case, changed)


def test_deterministic_reaches_the_kernel(trt, monkeypatch):
    pretend_gpu(monkeypatch, "sm_90a")
    case = attention(dim=128)
    free, pinned = (Layer(trt, node_of(case, deterministic=flag), case.inputs()) for flag in (0, 1))
    assert ("128x32" in free.embedded(1)[0], "sliced" in pinned.embedded(1)[0]) == (True, True)


@pytest.mark.parametrize(
    ("arch", "precision", "prepasses"), [("sm_89", "fp8", 2), ("sm_80", "fp8", 0), ("sm_80", "int8", 2)]
)
def test_8_bits_get_quantising_layers_where_they_can_use_them(trt, monkeypatch, arch, precision, prepasses):
    op_types = ["FlashAttentionPrepass"] * prepasses + ["FlashAttention"]
    case = attention(batch=2, keys=200, precision=precision, mask=("bool", (33, 200)))
    dynamic = [spec._replace(shape=("b", f"n{min(i, 1)}", *spec.shape[2:])) for i, spec in enumerate(case.specs[:3])]
    graph, inputs = single_node_model(case.op, [*dynamic, case.specs[3]]).graph, case.inputs()
    layers.prepare_nodes(graph, pretend_gpu(monkeypatch, arch), aot=True)
    assert [node.op_type for node in graph] == op_types
    assert_correct(case.op, inputs, run_graph(trt, graph, inputs, lambda layer: layer.run_embedded(1)))


@pytest.mark.parametrize(("aot", "precision"), [(True, "int8"), (False, None)], ids=["embedded", "CuPy"])
def test_sparse_attention_runs_as_a_layer_for_each_kernel(trt, monkeypatch, aot, precision):
    case = sparse(attention(queries=20, keys=700, precision=precision, mask=("bool", (700,))))
    dynamic = [spec._replace(shape=("b", f"n{min(i, 1)}", *spec.shape[2:])) for i, spec in enumerate(case.specs[:3])]
    graph, cupy = single_node_model(case.op, [*dynamic, *case.specs[3:]]).graph, InterpretedCuPy(monkeypatch)
    layers.prepare_nodes(graph, pretend_gpu(monkeypatch, "sm_90a"), aot)
    assert [node.op_type for node in graph] == ["SparseAttentionPrepass"] * (2 + aot) + ["SparseAttention"]
    outputs = run_graph(trt, graph, case.inputs(), lambda x: x.run_embedded(1) if aot else x.enqueue(1, cupy, 0))
    assert_correct(case.op, case.inputs(), outputs)


def test_the_layers_of_a_released_cupy_engine_in_fp8_still_run(trt, monkeypatch):
    pretend_gpu(monkeypatch, "sm_89")
    cupy, case = InterpretedCuPy(monkeypatch), attention(keys=200, precision="fp8", partial=1)
    graph, records = single_node_model(case.op, case.specs).graph, ir.val("records", ir.DataType.INT32, (1, 2, 4128))
    (node,), common = graph, {"plugin_version": "1", "aot": 0}
    own = common | {"plugin_namespace": "trt_attn_2in_1out"}
    graph.insert_before(node, ir.node("QuantizeKV", node.inputs[1:], own, domain=node.domain, outputs=[records]))
    node.resize_inputs(4)
    node.replace_input_with(3, records)
    changes = common | {"plugin_namespace": "trt_attn_3in_2out_fp8"}
    node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(changes)})
    assert Layer(trt, graph[0], case.inputs()[1:])._outputs()[0].shape == (1, 2, 4128)  # as the engine holds it
    assert_correct(case.op, case.inputs(), run_graph(trt, graph, case.inputs(), lambda x: x.enqueue(1, cupy, 0)))


def test_fp8_without_that_layer_runs_in_16_bits_and_says_so(trt, monkeypatch, caplog):
    pretend_gpu(monkeypatch, "sm_89")
    plan._warn_of_16_bits.cache_clear()
    inputs = attention().inputs()
    assert_correct(attention().op, inputs, Layer(trt, node_of(attention(precision="fp8")), inputs).run_embedded(1))
    assert "no quantising layer" in caplog.text


def test_a_tactic_that_fails_its_self_check_is_not_offered(trt, monkeypatch):
    monkeypatch.setattr(
        selfcheck, "failure", lambda op, inputs, variant, gpu: "wrong" if "t64" in variant.name else None
    )
    assert sorted(Layer(trt, node_of(rope()), rope().inputs()).tactics) == [1, 3]


@pytest.mark.parametrize(
    ("arch", "aot", "warned"), [("sm_90a", True, True), ("sm_90a", False, False), ("sm_89", True, False)]
)
def test_aot_says_when_it_cannot_have_the_largest_tile(monkeypatch, caplog, arch, aot, warned):
    layers._warn_of_small_tiles.cache_clear()
    case = attention(dim=128)
    layers.prepare_nodes(single_node_model(case.op, case.specs).graph, pretend_gpu(monkeypatch, arch), aot)
    assert ("--launcher library has no such limit" in caplog.text) == warned


def test_only_the_graphs_dtypes_are_offered(trt):
    case = rope(weights="fp32")
    offered = [each.type.name for each in Layer(trt, node_of(case), case.inputs()).formats]
    assert offered == ["BF16", *["FLOAT"] * 4, *["BF16"] * 3]


def test_an_unknown_precision_is_refused(trt):
    with pytest.raises(TrtAttnError, match="Unknown precision 'tf32'"):
        Layer(trt, node_of(attention(), precision="tf32"), attention().inputs())


def test_mixed_dtypes_are_refused(trt):
    node = node_of(attention())
    node.inputs[0].dtype = ir.DataType.FLOAT
    with pytest.raises(TrtAttnError, match="fp32, bf16 and bf16"):
        Layer(trt, node, attention().inputs())


def test_a_missing_attribute_is_refused(trt):
    node = node_of(attention())
    del node.attributes["precision"]
    with pytest.raises(TrtAttnError, match="lacks precision"):
        Layer(trt, node, attention().inputs())


def test_ptx_newer_than_the_driver_is_refused(trt, monkeypatch):
    pretend_gpu(monkeypatch, driver_version=(12, 8))
    with pytest.raises(TrtAttnError, match=r"CUDA 12.8 driver cannot load. Update the driver\.$"):
        Layer(trt, node_of(rope()), rope().inputs()).embedded(1)
