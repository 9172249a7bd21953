"""The demo's whole step against diffusers, with every fused node in a C++ library and the PTX interpreter."""

import logging
import re
import shutil

import onnx_ir as ir
import onnxruntime
import pytest
import torch
from diffusers import FluxPipeline, FluxTransformer2DModel

import trt_attn
from tests.plugins.driver import ort_on_cuda, stand_in, tensorrt_on_cuda
from trt_attn.ops.accuracy import relative_error
from trt_attn.ops.nodes import fused_nodes, read_node
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import DEFAULT_SHARED, Target
from trt_attn.plugins.ort import session


@pytest.fixture(scope="module")
def feed(trained_pipeline):
    """The pipeline's call halfway to an image. More than one tile of queries and of keys, and a ragged last one."""
    pipe, calls = FluxPipeline.from_pretrained(trained_pipeline, dtype=torch.bfloat16), []
    pipe.transformer.register_forward_pre_hook(lambda _, __, arguments: calls.append(arguments), with_kwargs=True)
    options = {"num_inference_steps": 3, "guidance_scale": 2.0, "max_sequence_length": 7, "output_type": "latent"}
    pipe("a red circle", height=192, width=192, generator=torch.Generator().manual_seed(0), **options)
    tensors = {name: x for name, x in calls[-1].items() if isinstance(x, torch.Tensor)}
    assert tensors["timestep"] == 0.5  # In bf16, 1000 times this and the guidance is exact.
    return tensors | {name: tensors[name].float() for name in ("timestep", "img_ids", "txt_ids")}


@pytest.fixture(scope="module")
def assert_matches_diffusers(trained_pipeline, feed):
    """As `compare` judges: no further from float64 than twice diffusers' own error in bf16, and within 2%."""
    model = FluxTransformer2DModel.from_pretrained(trained_pipeline / "transformer", dtype=torch.bfloat16)
    with torch.no_grad():
        baseline = model(**feed).sample
        exact = model.double()(**{name: x.double() for name, x in feed.items()}).sample

    def check(sample):
        assert relative_error(sample, exact) <= min(2 * relative_error(baseline, exact), 0.02)

    return check


@pytest.fixture
def best_kernels(trained_bundle):
    """Each node's first choice on Hopper, in the graph's order."""
    stand_in.launches.clear()
    nodes = fused_nodes(ir.load(trained_bundle / "model.onnx").graph)
    variants = [plan(*read_node(node), Target.of("sm_90a"))[0] for node in nodes]
    assert len(variants) == 8
    assert all("128x128" in each.name and each.shared_bytes > 2 * DEFAULT_SHARED for each in variants[1::2])
    return [each.name for each in variants]


@pytest.fixture
def bundle(trained_bundle, tmp_path):
    return shutil.copytree(trained_bundle, tmp_path / "bundle")


def launched_on(stream):
    return [name for name, each in stand_in.launches if each == stream]


def test_through_the_tensorrt_library(monkeypatch, bundle, feed, best_kernels, assert_matches_diffusers, caplog):
    """The main job: `build`, whose launcher proves itself in another process and which checks the engine, then `load`
    and `compare`.
    """
    tensorrt_on_cuda.pretend(monkeypatch)
    monkeypatch.setattr(session, "lacking_for_cuda", lambda: "a GPU")  # The check's reference shares no kernel.
    with caplog.at_level(logging.INFO, "trt_attn"):
        trt_attn.build(bundle, attention="plugin", size="32..192", batch=1, text_tokens="1..8")
    assert [record.message for record in caplog.records if record.levelno > logging.INFO] == []
    assert re.findall(r"At its (\w+) shapes .* the engine matches ort-cpu", caplog.text) == ["smallest", "tuned"]
    assert len(launched_on(tensorrt_on_cuda.STREAM)) == 3 * len(best_kernels)

    stand_in.launches.clear()
    assert_matches_diffusers(trt_attn.load(bundle, backend="tensorrt")(**feed).sample)
    launched = launched_on(tensorrt_on_cuda.STREAM)  # Each pair runs as one: K's norm, then the rest.
    assert [f"q{name}" for name in launched[::2]] == best_kernels[::2]
    assert all(x.startswith(f"norm_rope_{y}") for x, y in zip(launched[1::2], best_kernels[1::2], strict=True))

    report = trt_attn.compare(bundle, backend="tensorrt", size=32)
    assert report.passed and report.complete and report.layers[-1].kind == "model"


def test_through_orts_cuda_provider(trained_bundle, feed, best_kernels, assert_matches_diffusers, tmp_path):
    model = ir.load(trained_bundle / "model.onnx")
    ort_on_cuda.store(model.graph, tmp_path)
    assert_matches_diffusers(ort_on_cuda.run_step(model, trained_bundle, feed, tmp_path)["sample"])
    assert launched_on(ort_on_cuda.STREAM) == best_kernels


def test_orts_cuda_provider_takes_every_fused_node_of_the_whole_graph(trained_bundle, tmp_path, monkeypatch):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    monkeypatch.setattr(onnxruntime, "SessionOptions", lambda: options)
    model = ir.load(trained_bundle / "model.onnx")
    created = ort_on_cuda.open_session(model, tmp_path, trained_bundle)
    placed = {
        node.name: part.ep_name for part in created.get_provider_graph_assignment_info() for node in part.get_nodes()
    }
    assert {placed[node.name] for node in fused_nodes(model.graph)} == {"CUDAExecutionProvider"}
