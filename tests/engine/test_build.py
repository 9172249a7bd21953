"""Builds with the real TensorRT-RTX. Full TensorRT's path runs for real only in tests/test_tensorrt_on_gpu.py."""

import json
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import onnx_ir as ir
import pytest
import torch

import trt_attn
from tests.cases import attention
from tests.formats.edits import forget_digests, promise
from trt_attn import TrtAttnError, engine
from trt_attn.backends import memory
from trt_attn.backends.tensorrt import builder, toolchain
from trt_attn.ops.lowering import lower
from trt_attn.ops.nodes import fused_nodes, single_node_model
from trt_attn.plugins.cuda import device, selfcheck

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(device, "gpus", tuple)


@pytest.fixture
def builds(monkeypatch):
    """Replaces the slow last step, and lists the models that reach it."""
    models = []
    monkeypatch.setattr(engine, "build_engine", lambda model, *_: models.append(model) or b"engine")
    return models


def with_full_tensorrt(monkeypatch, gpu="A", version="11.4"):
    chain = toolchain.Toolchain(SimpleNamespace(__version__=version), device.Gpu(0, gpu, "sm_80", (13, 9)))
    monkeypatch.setattr(selfcheck, "failure", lambda *_: None)
    monkeypatch.setattr(memory, "on_gpu", lambda index: memory.GpuMemory(80 * 10**9, 80 * 10**9))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # These engines are only bytes.
    monkeypatch.setattr(engine, "best_toolchain", lambda: chain)
    monkeypatch.setattr(engine, "full_tensorrt", lambda *_: chain)


def test_builds_a_real_engine_and_says_whose_attention_it_has(bundle, caplog):
    graph = (bundle / "model.onnx").read_bytes()
    path = trt_attn.build(bundle, size="256..512", batch="1..2")
    assert path.stat().st_size > 0.9 * (bundle / "model.onnx.data").stat().st_size
    assert "uses TensorRT's own attention" in caplog.text
    recipe = json.loads(path.with_suffix(".engine.json").read_text())["recipe"]
    assert (recipe["builder"], recipe["bounds"]["image_tokens"]) == ("TensorRT-RTX", [256, 1024, 1024])
    assert (bundle / "model.onnx").read_bytes() == graph


def test_fp32_attention_builds_although_tensorrt_has_no_kernel_for_it(tmp_path):
    case, rtx = attention("fp32"), toolchain.best_toolchain()
    model = single_node_model(case.op, case.specs)
    lower(model, "tensorrt")
    profile = {name: [list(spec.shape)] * 3 for name, spec in zip("qkv", case.specs, strict=True)}
    assert len(memoryview(builder.build_engine(model, tmp_path, rtx, profile))) > 1000


def test_an_interrupt_cancels_the_build(bundle, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monitor = builder._monitor

    @contextmanager
    def interrupted(*arguments):
        with monitor(*arguments) as real:
            real.advance = lambda amount: signal.raise_signal(signal.SIGINT)  # It arrives inside a callback.
            yield real

    monkeypatch.setattr(builder, "_monitor", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trt_attn.build(bundle, size=256, batch=1)
    assert not list(bundle.glob("*.engine"))


def test_a_parser_error_is_reported(bundle):
    model = ir.load(bundle / "model.onnx")
    next(node for node in model.graph if node.op_type == "Gelu").op_type = "Nonsense"
    ir.save(model, bundle / "model.onnx")
    forget_digests(bundle)
    with pytest.raises(TrtAttnError, match="(?s)cannot parse the graph.*Nonsense"):
        trt_attn.build(bundle)
    assert not list(bundle.glob("*.engine"))


def test_a_size_that_depends_on_values_is_refused_before_rtx_builds(tmp_path, builds):
    class Positives(torch.nn.Module):
        def forward(self, x):
            return x[x > 0].sum()

    bundle = trt_attn.export(Positives(), torch.randn(4, 6), tmp_path / "out")
    with pytest.raises(TrtAttnError, match=r"cannot build .*out: the size of \S*NonZero"):
        trt_attn.build(bundle)
    assert not builds


def test_an_engine_is_reused_only_if_everything_matches(bundle, builds, monkeypatch):
    def change_a_weight():
        with (bundle / "model.onnx.data").open("r+b") as file:
            file.seek(-2, 2)
            file.write(b"\1\2")

    options = {"attention": "plugin", "launcher": "aot"}
    forget_digests(bundle)
    with_full_tensorrt(monkeypatch)
    changes = [
        lambda: None,
        lambda: options.update(size=512),
        lambda: options.update(batch=2),
        lambda: options.update(text_tokens=256),
        lambda: options.update(attention="native"),
        lambda: options.update(weight_streaming=True),
        change_a_weight,
        lambda: with_full_tensorrt(monkeypatch, gpu="B"),
        lambda: with_full_tensorrt(monkeypatch, gpu="B", version="11.5"),
        lambda: monkeypatch.setattr(engine.compiler, "fingerprint", lambda: "other kernels"),
        lambda: trt_attn.build(bundle, **options).write_bytes(b"cut"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert trt_attn.build(bundle, **options) == trt_attn.build(bundle, **options)
        assert len(builds) == count


@pytest.mark.parametrize(
    ("attention", "launcher", "op_types", "plugins"),
    [
        ("plugin", "aot", ["FusedQKNormRope", "FlashAttention"], {("trt_attn_", 1)}),
        ("plugin", "cupy", ["FusedQKNormRope", "FlashAttention"], {("trt_attn_", 0)}),
        ("plugin", "library", ["FusedQKNormRope", "FlashAttention"], {("trt_attn", None)}),
        ("native", "aot", ["FusedQKNormRope"], {("trt_attn_", 1)}),
        ("stock", "auto", [], set()),
    ],
)
def test_what_full_tensorrt_is_given(bundle, builds, monkeypatch, attention, launcher, op_types, plugins):
    with_full_tensorrt(monkeypatch)
    monkeypatch.setattr(engine, "import_extra", lambda *_: None)
    monkeypatch.setattr(engine, "proven_launcher", lambda asked, *_: asked)
    trt_attn.build(bundle, attention=attention, launcher=launcher)
    nodes = fused_nodes(builds[0].graph)
    assert [node.op_type for node in nodes] == op_types * 4
    assert {(x.attributes.get_string("plugin_namespace")[:9], x.attributes.get_int("aot")) for x in nodes} == plugins


def test_an_op_that_became_no_plugin_layer_is_named():
    with pytest.raises(TrtAttnError, match="Only 1 of 2 fused ops became plugin layers; b/FlashAttention did not"):
        builder.verify_plugin_layers(
            ["a/FlashAttention", "b/FlashAttention"], [SimpleNamespace(name="a/FlashAttention")]
        )


@pytest.mark.parametrize(("option", "value"), [("attention", "plugin"), ("launcher", "library"), ("launcher", "cupy")])
def test_plugins_are_never_dropped_when_asked_for(bundle, option, value):
    with pytest.raises(TrtAttnError, match=f"--{option} {value} needs TensorRT and a GPU, but no NVIDIA GPU"):
        trt_attn.build(bundle, **{option: value})


def test_a_launcher_with_nothing_to_launch_is_refused(bundle):
    with pytest.raises(TrtAttnError, match="--launcher library is for plugins, and --attention stock has none"):
        trt_attn.build(bundle, attention="stock", launcher="library")


@pytest.mark.parametrize(("name", "value"), [("deterministic", True), ("precision", "fp32")])
def test_a_promise_that_rtx_cannot_keep_is_refused(bundle, name, value):
    promise(bundle, **{name: value})
    with pytest.raises(TrtAttnError, match=rf"transformer_blocks.0.attn/\w+ asks for {name}=(1|fp32)"):
        trt_attn.build(bundle)


@pytest.mark.parametrize(
    ("share", "streaming", "warned", "offered"), [(4, False, 0, 0), (2, False, 1, 1), (2, True, 1, 0)]
)
def test_a_small_host_is_warned_before_the_build(bundle, monkeypatch, caplog, share, streaming, warned, offered):
    said = []
    monkeypatch.setattr(memory, "available_memory", lambda: share * (bundle / "model.onnx.data").stat().st_size)
    monkeypatch.setattr(engine, "build_engine", lambda *_: said.append(caplog.text) or b"engine")
    trt_attn.build(bundle, weight_streaming=streaming)
    assert (said[0].count("GiB of host memory"), said[0].count("--weight-streaming")) == (warned, offered)


def test_weight_streaming_reaches_the_real_builder(bundle, monkeypatch):
    trt, flags = toolchain.best_toolchain().trt, []
    build = trt.Builder.build_serialized_network

    def recording(self, network, config):
        flags.append(config.get_flag(trt.BuilderFlag.WEIGHT_STREAMING))
        return build(self, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", recording)
    path = trt_attn.build(bundle, size=256, batch=1, weight_streaming=True)
    assert flags == [True]
    assert path.stat().st_size > 0.9 * (bundle / "model.onnx.data").stat().st_size


def test_frames_are_only_for_video(bundle):
    with pytest.raises(TrtAttnError, match="--frames is for video models"):
        trt_attn.build(bundle, frames=81)


def test_no_builder_at_all_says_what_to_install(bundle, monkeypatch):
    monkeypatch.setattr(toolchain, "find_spec", lambda name: None)
    with pytest.raises(TrtAttnError, match="pip install tensorrt-rtx"):
        trt_attn.build(bundle)
