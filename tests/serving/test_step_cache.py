"""`deploy --cache-threshold`, on the real tritonserver."""

import diffusers
import pytest
import torch

import trt_attn
from tests.runtime.pipelines import feed_for
from tests.serving.client import image, sample, to_numpy
from trt_attn.formats import repository
from trt_attn.serving.image_generator import ImageGenerator

pytestmark = pytest.mark.slow


def test_it_serves_the_cached_image_whatever_came_before(shared_bundle, shared_pipeline, tmp_path, monkeypatch):
    options = {"pipeline": shared_pipeline, "size": "32..64", "max_sequence_length": 32, "runtime": "ort-cpu"}
    folder = trt_attn.deploy(shared_bundle, tmp_path / "repository", cache_threshold=100, **options)
    deployment, model = repository.latest(folder), trt_attn.load(shared_bundle, backend="ort-cpu")
    pipe = diffusers.FluxPipeline.from_pretrained(shared_pipeline, transformer=model, dtype=torch.bfloat16)
    generator = ImageGenerator.of_deployment(pipe, deployment, 9)
    request = {"width": 64, "height": 48, "steps": 3, "seed": 1}
    uncached = generator.generate(*generator.arguments_for(b"a boat", **request))
    model.enable_cache(diffusers.FirstBlockCacheConfig(100))
    expected = generator.generate(*generator.arguments_for(b"a boat", **request))
    assert expected != uncached

    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # The VAE's bits may depend on it.
    with trt_attn.serve(folder, http_port=0, grpc_port=0, metrics_port=0) as server:
        image(server, prompt="a boat", **request | {"seed": 2})
        assert image(server, prompt="a boat", **request)[0] == expected
        model.disable_cache()
        feed = feed_for(deployment.inputs)
        assert sample(server, "grpc", feed)[0] == to_numpy(model(**feed).sample).tobytes()
