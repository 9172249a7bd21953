"""The C++ TensorRT plugin library, from a node's attributes to its kernel in the interpreter."""

import shutil
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch

from tests.cases import (
    CHANGED_CASES,
    Case,
    assert_change_arrives,
    assert_correct,
    attention,
    case_id,
    merge,
    rope,
    sparse,
)
from tests.plugins.cuda.interpreted import interpret, variants
from tests.plugins.driver import stand_in, tensorrt_on_cuda
from tests.plugins.tensorrt.library_host import LibraryLayer, Refused
from trt_attn import TrtAttnError
from trt_attn.engine import library_proof
from trt_attn.ops import OPS, FlashAttention
from trt_attn.ops.contract import Spec
from trt_attn.ops.nodes import single_node_model
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.plugins.cuda import device, selfcheck
from trt_attn.plugins.tensorrt import library, library_path

QKV = [Spec("bf16", ("batch", name, 1, 64)) for name in ("queries", "keys", "keys")]


@pytest.fixture
def trt(monkeypatch):
    trt = tensorrt_on_cuda.pretend(monkeypatch).trt
    library.load()
    stand_in.launches.clear()
    return trt


def node_of(case, specs=None):
    graph = single_node_model(case.op, specs or case.specs).graph
    library.prepare_nodes(graph, device.current_gpu())
    return graph[0]


def layer_of(trt, case, specs=None):
    return LibraryLayer(trt, node_of(case, specs), case.inputs())


def test_opening_it_registers_each_op_and_tensorrt_can_still_load_it_and_its_copies(trt, tmp_path):
    registry = trt.get_plugin_registry()
    for version in ("1", library.VERSION):
        creators = [registry.get_creator(name, version, "trt_attn") for name in OPS]
        assert [(creator.name, creator.plugin_version) for creator in creators] == [(name, version) for name in OPS]
    assert registry.load_library(library_path())
    for name in ("first engine's.so", "second engine's.so"):
        assert registry.load_library(shutil.copy(library_path(), tmp_path / name).as_posix())


@pytest.mark.parametrize("findable", [True, False])
def test_it_can_be_opened_before_tensorrt(tmp_path, findable):
    """Polygraphy does that. The lean runtime has the same registry."""
    lean = Path(find_spec("tensorrt_lean_libs").origin).with_name("libnvinfer_lean.so.11")
    if findable:
        (tmp_path / "libnvinfer.so.11").symlink_to(lean)
    script = f"""if True:
        import ctypes, sys
        ours, tensorrt = map(ctypes.CDLL, sys.argv[1:])
        assert {findable} or ours.trt_attn_register() & 1
        tensorrt.getPluginRegistry.restype = ctypes.c_void_p
        registry = tensorrt.getPluginRegistry()
        table = ctypes.cast(registry, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
        get_creator = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_char_p] * 3)(table[10])
        assert get_creator(registry, b"FlashAttention", b"1", b"trt_attn")
    """
    command = [sys.executable, "-S", "-c", script, library_path(), lean]
    assert subprocess.run(command, env={"LD_LIBRARY_PATH": str(tmp_path)}).returncode == 0


def test_tensorrts_bindings_read_the_plugin(trt):
    """They call through TensorRT's own declarations of the interfaces."""
    plugin = layer_of(trt, attention(partial=1)).plugin
    core, build = (plugin.get_capability_interface(getattr(trt.PluginCapabilityType, x)) for x in ("CORE", "BUILD"))
    assert (core.plugin_name, core.plugin_version, core.plugin_namespace) == ("FlashAttention", "2", "trt_attn")
    assert (build.num_outputs, build.format_combination_limit) == (2, 100)
    assert build.metadata_string.startswith("FlashAttention causal=0 deterministic=0 partial=1 precision=bf16")


@pytest.mark.parametrize("case", [rope(text=1), merge(partials=3), attention(mask=("bool", (33, 47)))], ids=case_id)
def test_each_tactic_is_another_kernel_and_right(trt, case):
    layer = layer_of(trt, case)
    for tactic in layer.tactics:
        assert_correct(case.op, case.inputs(), layer.run(tactic, stream=5))
    assert len(set(stand_in.launches)) == len(layer.tactics) > 1
    assert {stream for _, stream in stand_in.launches} == {5}
    with pytest.raises(Refused, match="setTactic"):
        layer.run(len(layer.tactics) + 1)


@pytest.mark.parametrize(("case", "changed"), CHANGED_CASES, ids=case_id)
def test_each_attribute_reaches_the_kernel_and_the_timing_cache_id(trt, monkeypatch, case, changed):
    def first_passes(op, inputs, variants, gpu):  # Only the kernel that runs need be compiled.
        yield variants[0]

    monkeypatch.setattr(selfcheck, "passing", first_passes)
    layers = {each: layer_of(trt, each) for each in (case, changed)}
    assert_change_arrives(lambda each: layers[each].run(), case, changed)
    builds = [layers[each].plugin.get_capability_interface(trt.PluginCapabilityType.BUILD) for each in (case, changed)]
    assert builds[0].timing_cache_id != builds[1].timing_cache_id


def test_deterministic_and_a_failed_self_check_leave_fewer_tactics(trt, monkeypatch):
    assert layer_of(trt, rope(deterministic=1)).tactics == [1]
    monkeypatch.setattr(selfcheck, "failure", lambda op, inputs, x, gpu: "wrong" if "t128" in x.name else None)
    layer = layer_of(trt, rope())
    assert layer.tactics == [1, 2]
    layer.run()
    assert stand_in.launches[-1][0].endswith("t64")


def test_one_context_serves_every_size_from_one_workspace_and_loads_each_module_once(trt):
    cases = [attention(batch=b, queries=q, keys=k, precision="fp8") for b, q, k in ((2, 9, 130), (1, 5, 3), (1, 9, 70))]
    layers = [layer_of(trt, cases[0], QKV) for _ in range(2)]
    loaded = len(stand_in.modules)
    for layer in layers:
        context = layer.context()
        for case in cases:
            inputs = case.inputs()
            assert_correct(case.op, inputs, layer.run(context=context, inputs=inputs, outputs=inputs[:1]))
    assert layers[0].workspace_bytes > 0
    assert len(stand_in.modules) - loaded <= 3  # the two prepasses and attention, unless an earlier test has them
    assert not stand_in.allocations


def test_sparse_attention_keeps_its_temporaries_in_the_workspace(trt):
    case = sparse(attention(queries=5, keys=700, deterministic=1, mask=("bool", (700,))))
    assert_correct(case.op, case.inputs(), layer_of(trt, case).run())


def test_one_context_takes_tables_for_each_sample_or_for_all_and_no_other_number(trt, capfd):
    cases = [rope(batch=3, rotated=96, tables=(samples, 3)) for samples in (3, 1, 2)]
    dynamic = [Spec(x.dtype, (None, None, *x.shape[2:])) if len(x.shape) > 1 else x for x in cases[0].specs]
    layer = layer_of(trt, cases[0], dynamic)
    context = layer.context()
    for case in cases[:2]:
        assert_correct(case.op, case.inputs(), layer.run(context=context, inputs=case.inputs()))
    with pytest.raises(Refused, match="onShapeChange"):
        layer.run(context=context, inputs=cases[2].inputs())
    assert "cos has shape [2, 5, 3, 48], expected [3, 5, 3, 48]" in capfd.readouterr().err


def test_a_layer_of_plugin_version_1_still_runs(trt, monkeypatch):
    monkeypatch.setattr(library, "VERSION", "1")
    layer = layer_of(trt, case := rope())
    assert layer.plugin.get_capability_interface(trt.PluginCapabilityType.CORE).plugin_version == "1"
    assert_correct(case.op, case.inputs(), layer.run())


def test_deterministic_bits_are_the_embedded_kernels_with_more_tiles_than_blocks(trt):
    case = attention(batch=5, keys=150, deterministic=1)
    (embedded, *_), inputs = variants(case.op, case.inputs(), "sm_90a", embedded=True), case.inputs()
    assert torch.equal(layer_of(trt, case).run()[0], interpret(case.op, inputs, embedded)[0])
    assert "tma" in stand_in.launches[-1][0]


@pytest.mark.parametrize(("text", "precision"), [(3, "bf16"), (None, "fp8")])
def test_the_pair_as_one_takes_a_mask_and_refuses_a_short_one(trt, capfd, text, precision):
    apart = rope(heads=1, dim=64, text=text)
    op = NormRopeAttention.of(apart.op, FlashAttention(precision=precision))
    inputs = [*apart.inputs(), torch.arange(len(apart.inputs()[3])) != 1]
    layer = LibraryLayer(trt, node_of(Case(op, (*apart.specs, Spec("bool", (len(inputs[-1]),))))), inputs)
    assert_correct(op, inputs, layer.run())
    with pytest.raises(Refused, match="onShapeChange"):
        layer.run(inputs=[*inputs[:-1], inputs[-1][:-1]])
    assert "mask has shape" in capfd.readouterr().err


def test_a_thread_without_a_context_takes_the_streams(trt):
    layer, results = layer_of(trt, case := rope()), []

    def run():
        stand_in.thread.context = 0
        results.extend(layer.run())
        results.append(stand_in.thread.context)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert results.pop() == 1
    assert_correct(case.op, case.inputs(), results)


@pytest.mark.parametrize("check_shapes", [True, False], ids=["onShapeChange", "enqueue"])
@pytest.mark.parametrize(
    ("case", "index", "change", "message"),
    [
        (rope(text=2), 3, lambda cos: cos[:-1], "cos has shape"),
        (attention(mask=("bool", (33, 47))), 3, lambda mask: mask[:, :-1], "mask"),
        (attention(), 2, lambda v: v[:, :-1], "v has shape"),
        (attention(), 0, lambda q: q[:, :-1], "the outputs are"),
        (attention(), 0, lambda q: q.half(), "cast them to one dtype"),
    ],
)
def test_inputs_that_disagree_never_reach_a_kernel(trt, capfd, case, index, change, message, check_shapes):
    dynamic = [Spec(spec.dtype, (None, None, *spec.shape[2:])) for spec in case.specs[:3]] + list(case.specs[3:])
    layer = layer_of(trt, case, None if "cos" in message else dynamic)
    inputs = list(layer.inputs)
    inputs[index] = change(inputs[index])
    with pytest.raises(Refused, match="onShapeChange" if check_shapes else "enqueue"):
        layer.run(inputs=inputs, check_shapes=check_shapes)
    assert message in capfd.readouterr().err
    assert not stand_in.launches


def test_only_the_graphs_dtypes_are_offered(trt):
    layer = layer_of(trt, attention())
    layer.dynamic[0].desc.type, layer.dynamic[3].desc.format = int(trt.DataType.HALF), int(trt.TensorFormat.CHW2)
    assert [layer.supports(position) for position in range(4)] == [False, True, True, False]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("launch", None, "the node has no launch attribute; build the engine with `trt-attn build`"),
        ("launch", lambda text: text[:-9], "the launch data is damaged"),
        ("launch", lambda text: text.replace("launch 1", "launch 2"), "from another version"),
        ("cubins", lambda tensor: ir.tensor(np.zeros(9, np.int8)), "the cubins have 9 bytes"),
        ("precision", lambda _: "tf32", "precision"),
        ("deterministic", lambda _: 1, "but its kernels are for"),
        ("scale", lambda _: 1, "scale has the wrong attribute type"),
    ],
)
def test_a_damaged_node_is_refused_with_a_reason(trt, capfd, name, change, message):
    node = node_of(attention())
    old = node.attributes.pop(name).value
    if change:
        node.attributes[name] = ir.convenience.convert_attribute(name, change(old))
    with pytest.raises(Refused, match="createPlugin"):
        LibraryLayer(trt, node, attention().inputs())
    assert message in capfd.readouterr().err


def test_a_drivers_error_is_a_status_and_no_exception(trt, monkeypatch, capfd):
    monkeypatch.setenv("STAND_IN_FAULTS", "crash:rope")
    with pytest.raises(Refused, match="enqueue"):
        layer_of(trt, rope()).run()
    assert "trt-attn: FusedQKNormRope: cuLaunchKernel failed with CUDA error 700" in capfd.readouterr().err


def test_an_empty_batch_launches_nothing(trt):
    layer = layer_of(trt, attention(), QKV)
    empty = [x[:0] for x in layer.inputs]
    assert layer.run(inputs=empty, outputs=empty[:1])[0].shape == torch.Size([0, 33, 1, 64])
    assert not stand_in.launches


@pytest.mark.parametrize("case", [attention(), attention(keys=0, precision="fp8")], ids=case_id)
def test_a_workspace_of_zero_bytes_may_be_null(trt, case):
    layer = layer_of(trt, case, QKV)
    assert (layer.workspace_bytes, torch.empty(0).data_ptr()) == (0, 0)
    assert_correct(case.op, case.inputs(), layer.run())


def test_a_null_workspace_is_refused_where_one_is_needed(trt, capfd):
    layer = layer_of(trt, attention(precision="fp8"))
    layer.workspace_bytes = 0
    with pytest.raises(Refused, match="enqueue"):
        layer.run()
    assert "needs a workspace, and got none" in capfd.readouterr().err


def test_the_proof_catches_a_wrong_launch(trt, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULTS", "wrong:rope")
    with pytest.raises(TrtAttnError, match="FusedQKNormRope's misrounded of q is nan"):
        library_proof.prove([(rope().op, tuple(rope().specs))], device.current_gpu())
