"""Each command follows the plan for the GPU's memory, on the stand-in TensorRT."""

import logging
import shutil

import pytest
import torch
from diffusers import FluxPipeline

import trt_attn
from tests.runtime.pipelines import feed_for
from tests.runtime.stand_ins import Cuda, add_engine, pretend_tensorrt
from trt_attn import TrtAttnError
from trt_attn.backends import gpu_plan, memory
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.repository import Deployment
from trt_attn.runtime.placement import place_pipeline
from trt_attn.serving import gpu_memory

pytestmark = pytest.mark.slow


GB = 10**9
OPTIONS = {"size": "32..64", "batch": "1..2", "text_tokens": "1..512", "attention": "stock"}


@pytest.fixture
def cuda(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "trt_attn")
    return Cuda(monkeypatch)


@pytest.fixture
def bundle(trained_bundle, tmp_path):
    return shutil.copytree(trained_bundle, tmp_path / "bundle")


@pytest.fixture
def world(monkeypatch, cuda, bundle):
    return pretend_tensorrt(monkeypatch, cuda, bundle)


def test_build_refuses_before_it_builds_anything(world, cuda, bundle, monkeypatch):
    cuda.free_bytes = 2_800_000_000
    with pytest.raises(TrtAttnError, match="This build needs about 3.0 GB .* 2.8 GB .* build with --batch 1..2[.;]"):
        trt_attn.build(bundle)
    assert not world.built
    monkeypatch.setenv(memory.GPU_BYTES_VARIABLE, "2e9")
    with pytest.raises(TrtAttnError, match="has 2.0 GB"):
        trt_attn.build(bundle, **OPTIONS)


def test_load_compare_and_bench_say_that_an_engine_does_not_fit(world, cuda, bundle):
    trt_attn.build(bundle, **OPTIONS)
    cuda.free_bytes = gpu_plan.PROCESS_BYTES
    with pytest.raises(TrtAttnError, match="does not fit on tensorrt: it needs about 0.6 GB"):
        trt_attn.load(bundle)
    with pytest.raises(TrtAttnError, match="--prompt runs the whole model, which does not fit on tensorrt"):
        trt_attn.compare(bundle, backend="tensorrt", prompt="a red circle")


def test_deploy_counts_instances_against_the_gpu_that_ran_the_engine(world, cuda, bundle, tmp_path, monkeypatch):
    world.activation_bytes, cuda.total_bytes = 10**6, 5 * GB
    trt_attn.build(bundle, **OPTIONS)
    with pytest.raises(TrtAttnError, match=r"This deployment needs about 5.4 GB .* deploy with --instances 7\."):
        trt_attn.deploy(bundle, tmp_path / "repository", backend="python", instances=8)
    assert not (tmp_path / "repository").exists()

    folder = trt_attn.deploy(bundle, tmp_path / "repository", backend="python", instances=4)
    deployment = Deployment.read(folder / "transformer" / "1")
    needs, pipe = deployment.gpu_needs, FluxPipeline.from_pretrained(Bundle.open(bundle).source.parent)
    encoders = [*pipe.text_encoder.parameters(), *pipe.text_encoder_2.parameters()]
    assert needs.pipeline.text_encoders == 2 * sum(x.numel() for x in encoders)
    assert gpu_plan.most(needs).parts["activations"] == pytest.approx(4 * 10**6, rel=0.2)  # TensorRT's own figure

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    cuda.free_bytes = 2 * GB
    with pytest.raises(TrtAttnError, match="This deployment needs about 3.0 GB .* has 2.0 GB .* --instances 2"):
        trt_attn.serve(folder)
    cuda.free_bytes = 5 * GB
    budget = gpu_memory.GpuBudget.for_serving(deployment)
    assert budget.environment() == {memory.GPU_BYTES_VARIABLE: str(5 * GB)}
    with pytest.raises(TrtAttnError, match="Beside the version being served it needs about 5.4 GB.* Restart"):
        budget.check_swap(deployment, deployment)
    gpu_memory.GpuBudget(6 * GB).check_swap(deployment, deployment)

    tight = gpu_plan.most(needs).total - 1
    monkeypatch.setenv(memory.GPU_BYTES_VARIABLE, str(tight))
    assert gpu_memory.plan_on(torch.device("cuda", 0), deployment).text_encoders_on_host


@pytest.mark.parametrize(("free", "budget"), [(24 * GB, 19_500_000_000), (80 * GB, 40 * GB), (2 * GB, 0)])
def test_streamed_weights_get_a_budget_past_32_bits(world, cuda, bundle, free, budget):
    add_engine(bundle, weight_streaming=True)
    world.activation_bytes, cuda.free_bytes = GB, free
    trt_attn.load(bundle)
    assert world.engine.weight_streaming_budget_v2 == budget


def test_an_engine_that_needs_no_workspace_runs(world, bundle):
    add_engine(bundle)
    world.activation_bytes, feed = 0, feed_for(Bundle.open(bundle).manifest.inputs)
    assert torch.equal(trt_attn.load(bundle)(**feed).sample, trt_attn.load(bundle, backend="ort-cpu")(**feed).sample)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_text_encoders_that_wait_on_the_host_give_the_same_embeddings(trained_pipeline, device):
    embeddings, place = [], torch.device(device)
    for on_host in (False, True):
        place_pipeline(pipe := FluxPipeline.from_pretrained(trained_pipeline, dtype=torch.bfloat16), place, on_host)
        with torch.no_grad():
            embeddings.append(pipe.encode_prompt("a red circle", device=place, max_sequence_length=16))
        held = {x.device.type for encoder in (pipe.text_encoder, pipe.text_encoder_2) for x in encoder.parameters()}
        assert (held, pipe.vae.device.type) == ({"meta" if on_host else device}, device)
    assert all(map(torch.equal, *embeddings))
