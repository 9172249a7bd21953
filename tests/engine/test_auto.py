"""`--attention auto` and `--launcher auto`, on the stand-in TensorRT. Its clock reads what each test sets.

tests/plugins/driver/cases_library.py runs the library's proof for real.
"""

import logging
import shutil
import sys

import onnx_ir as ir
import pytest

import trt_attn
from tests.cases import attention
from tests.plugins.cuda.stand_ins import pretend_gpu
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from trt_attn import TrtAttnError
from trt_attn.backends import devices
from trt_attn.backends.base import Unavailable
from trt_attn.engine import auto_attention, library_proof
from trt_attn.engine.gate import Gate
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.ops.nodes import fused_nodes, read_node, single_node_model
from trt_attn.plugins.cuda import compiler, device, selfcheck

pytestmark = pytest.mark.slow


RANGES = {"size": "32..64", "batch": "1..2", "text_tokens": "1..4"}


def kind_of(model):
    """The block's kind, and its arrangement."""
    plugins = {node.op_type for node in fused_nodes(model.graph)}
    single = all(name.startswith("single") or "." not in name for name in model.graph.initializers)
    return "single" if single else "double", ["stock", "native", "plugin"][len(plugins)]


def record_of(folder, path):
    return engines.stored(Bundle.open(folder))[path]


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda(monkeypatch)
    cuda.computes = lambda model: False
    monkeypatch.setattr(Gate, "_device", lambda self: None)  # test_check.py runs engines that compute.
    return cuda


@pytest.fixture
def world(monkeypatch, cuda, caplog):
    caplog.set_level(logging.INFO, "trt_attn")
    return pretend_tensorrt(monkeypatch, cuda)


@pytest.fixture
def python(monkeypatch, tmp_path):
    """Makes the proof's process a shell script, and keeps its verdict apart from other tests'."""
    verdict = library_proof._verdict_path
    monkeypatch.setattr(library_proof, "_verdict_path", lambda *given: tmp_path / verdict(*given).name)

    def run(script):
        (path := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(path))

    return run


@pytest.mark.parametrize(
    ("double", "single", "winner"),
    [((1, 2, 3), (1, 2, 3), "plugin"), ((1, 2, 9), (9, 2, 1), "native"), ((2, 3, 3), (4, 4, 1), "stock")],
)
def test_the_fastest_over_all_blocks_is_built_printed_and_stored(world, cuda, bundle, caplog, double, single, winner):
    times = {"double": double, "single": single}
    times = {kind: dict(zip(("plugin", "native", "stock"), each, strict=True)) for kind, each in times.items()}
    cuda.seconds = lambda model: times[kind_of(model)[0]][kind_of(model)[1]] / 1e3
    record = record_of(bundle, trt_attn.build(bundle, launcher="aot", **RANGES))
    assert (record.config.attention, kind_of(world.built[-1])[1]) == (winner, winner)
    assert record.config.launcher == (None if winner == "stock" else "aot")
    assert [(x.path, x.count) for x in record.timings.blocks] == [
        ("transformer_blocks.0", 2),
        ("single_transformer_blocks.0", 2),
    ]
    assert record.timings.totals()["native"] == pytest.approx(2 * (double[1] + single[1]) / 1e3)
    assert "transformer_blocks.0 (1 of 2) {:.3f} {:.3f} {:.3f}".format(*double) in " ".join(caplog.text.split())
    assert f"The fastest is --attention {winner}." in caplog.text


def test_timings_are_reused_until_something_that_they_depend_on_changes(world, bundle, monkeypatch):
    def builds(**options):
        world.built.clear()
        return trt_attn.build(bundle, **{"launcher": "aot"} | RANGES | options), len(world.built)

    path, count = builds(attention="plugin")
    assert (count, record_of(bundle, path).timings) == (1, None)
    assert builds() == (path, 6)  # Two kinds of block in three arrangements. The winner is there already.
    assert builds() == (path, 0)
    assert builds(attention="plugin") == (path, 0)
    assert builds() == (path, 0)
    assert builds(size="32..48")[1] == 7
    monkeypatch.setattr(compiler, "fingerprint", lambda: "other kernels")
    assert builds()[1] == 7


@pytest.mark.parametrize(
    ("op_type", "name", "value", "left"),
    [
        ("FlashAttention", "deterministic", 1, ["plugin"]),
        ("FlashAttention", "precision", "fp32", ["plugin"]),
        ("FlashAttention", "precision", "fp8", ["plugin", "native", "stock"]),
        ("FusedQKNormRope", "deterministic", 1, ["plugin", "native"]),
    ],
)
def test_what_would_break_one_nodes_promise_is_no_candidate(cuda, shared_bundle, caplog, op_type, name, value, left):
    caplog.set_level(logging.INFO, "trt_attn")
    graph = ir.load(shared_bundle / "model.onnx").graph
    node = [each for each in fused_nodes(graph) if each.op_type == op_type][-1]
    node.attributes[name] = ir.convenience.convert_attribute(name, value)
    assert auto_attention.candidates(graph, device.current_gpu(), "auto") == left
    assert caplog.text.count(f"is left out: {node.name} asks for {name}={value}") == 3 - len(left)


@pytest.mark.parametrize(("case", "left"), [(attention(), ["plugin", "stock"]), (attention("fp32"), ["plugin"])])
def test_a_score_matrix_is_no_candidate_and_nor_is_a_repeat(cuda, case, left):
    assert auto_attention.candidates(single_node_model(case.op, case.specs).graph, device.current_gpu(), "auto") == left


def test_a_kernel_that_cannot_run_here_costs_only_the_arrangements_that_need_it(
    world, python, bundle, monkeypatch, caplog
):
    python("exit 0")
    monkeypatch.setattr(selfcheck, "failure", lambda op, *_: "wrong" if op.name == "FlashAttention" else None)
    record = record_of(bundle, trt_attn.build(bundle, **RANGES))
    assert (list(record.timings.totals()), record.config.launcher) == (["native", "stock"], "library")
    assert "--attention plugin is left out: No FlashAttention kernel" in caplog.text
    assert trt_attn.build(bundle, attention="native", **RANGES)
    pretend_gpu(monkeypatch, "sm_75")
    assert record_of(bundle, trt_attn.build(bundle, **RANGES)).config.attention == "stock"


def test_an_arrangement_that_fails_is_left_out_and_tried_again_next_time(world, cuda, bundle, caplog):
    cuda.seconds = lambda model: 1 if kind_of(model)[1] == "native" else 2
    world.builds = lambda model: kind_of(model) != ("single", "native")
    assert record_of(bundle, trt_attn.build(bundle, launcher="aot", **RANGES)).config.attention == "plugin"
    assert "--attention native is left out, since it failed on single_transformer_blocks.0" in caplog.text
    world.builds = lambda model: True
    assert record_of(bundle, trt_attn.build(bundle, launcher="aot", **RANGES)).config.attention == "native"
    world.builds = lambda model: False
    with pytest.raises(TrtAttnError, match="No choice of attention .* transformer_blocks.0.*find any implementation"):
        trt_attn.build(bundle, launcher="aot", size=32)


@pytest.mark.parametrize(("case", "ranges"), [("wan", {"frames": "1..5"}), ("qwen", {}), ("chroma", {})])
def test_each_familys_blocks_can_be_timed(world, cuda, exported, tmp_path, case, ranges):
    cuda.computes = lambda model: kind_of(model)[1] == "plugin"  # The ops check that the shapes agree.
    folder = shutil.copytree(exported(case).path, tmp_path / "bundle")
    timings = record_of(folder, trt_attn.build(folder, launcher="aot", **RANGES | ranges)).timings
    assert list(timings.totals()) == ["plugin", "native", "stock"]
    assert sum(each.count for each in timings.blocks) == sum(x.kind == "block" for x in exported(case).manifest.stages)


def test_without_cuda_in_pytorch_it_builds_without_plugins_and_says_so(world, bundle, monkeypatch, caplog):
    def no_cuda(index):
        raise Unavailable("this PyTorch has no CUDA")

    monkeypatch.setattr(devices, "cuda", no_cuda)
    config = record_of(bundle, trt_attn.build(bundle, **RANGES)).config
    assert (config.attention, config.launcher) == ("stock", None)
    assert [each.levelname for each in caplog.records if "has no CUDA" in each.message] == ["WARNING"] * 2


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("kill -SEGV $$", "it crashed with SIGSEGV"),
        ("echo no >&2; echo wrong >&2; exit 1", "wrong"),
        ("exec sleep 9", ""),
    ],
)
def test_a_library_that_fails_its_proof_gives_aot_and_a_warning(
    world, python, bundle, monkeypatch, caplog, script, reason
):
    python(script)
    if not reason:
        monkeypatch.setattr(library_proof, "_TIMEOUT", 0.1)
    assert record_of(bundle, trt_attn.build(bundle, attention="plugin", **RANGES)).config.launcher == "aot"
    assert f"proved here: {reason or 'it gave no result within 0.1 s'}. Using --launcher aot" in caplog.text


def test_only_a_pass_is_remembered(world, python, bundle):
    for script, launcher in (("exit 1", "aot"), ("exit 0", "library"), ("exit 1", "library")):
        python(script)
        assert record_of(bundle, trt_attn.build(bundle, attention="plugin", **RANGES)).config.launcher == launcher


def test_a_library_that_was_asked_for_is_never_replaced(world, cuda, python, bundle):
    cuda.computes = lambda model: True
    world.run_fused = lambda node, inputs, stream: [2 * x for x in read_node(node)[0].reference(inputs)]
    with pytest.raises(TrtAttnError, match="could not be proved here: FusedQKNormRope's .* of q .*--launcher aot"):
        trt_attn.build(bundle, attention="plugin", launcher="library", **RANGES)
    assert not list(bundle.glob("*.engine"))
