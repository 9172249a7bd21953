"""`deploy --cache-threshold` and `--forecast`, on the real tritonserver. test_worker.py runs the cache."""

import base64
import shutil

import diffusers
import pytest
import torch

import trt_attn
from tests.serving.client import image, openai_client, png_of
from trt_attn.formats import repository
from trt_attn.formats.bundle import MANIFEST, Bundle
from trt_attn.formats.tuning import Skipping, Tuned
from trt_attn.serving.image_generator import ImageGenerator

pytestmark = pytest.mark.slow


def through_the_api(server, **fields):
    answer = openai_client(server).images.generate(
        prompt="a boat", size="64x48", extra_body={"seed": 1, "steps": 3}, **fields
    )
    return base64.b64decode(answer.data[0].b64_json)


def tuned_copy(bundle, folder, skipping):
    tuned = Tuned(skipping=skipping, min_psnr=30, size="64x64", steps=3, target="cpu")
    manifest = Bundle.open(shutil.copytree(bundle, folder)).manifest
    (folder / MANIFEST).write_text(manifest.model_copy(update={"tuned": tuned}).to_json())
    return folder


def test_it_forecasts_as_tuned_unless_a_request_wants_high_quality(
    shared_bundle, shared_pipeline, tmp_path, monkeypatch
):
    bundle = tuned_copy(shared_bundle, tmp_path / "bundle", Skipping(forecast=(config := trt_attn.ForecastConfig(2))))
    options = {"pipeline": shared_pipeline, "size": "32..64", "max_sequence_length": 32, "runtime": "ort-cpu"}
    folder = trt_attn.deploy(bundle, tmp_path / "repository", **options)
    model = trt_attn.load(bundle, backend="ort-cpu")
    pipe = diffusers.FluxPipeline.from_pretrained(shared_pipeline, transformer=model, dtype=torch.bfloat16)
    generator = ImageGenerator.of_deployment(pipe, deployment := repository.latest(folder), deployment.pipeline)
    exact = png_of(generator, b"a boat", width=64, height=48, steps=3, seed=1)
    model.enable_cache(config)
    expected = png_of(generator, b"a boat", width=64, height=48, steps=3, seed=1)
    assert expected != exact

    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    with trt_attn.serve(folder, http_port=0, grpc_port=0, metrics_port=0) as server:
        assert image(server, prompt="a boat", steps=None, seed=1)[0] == expected
        assert through_the_api(server, quality="high") == exact
        assert through_the_api(server) == expected


def test_an_option_replaces_the_tuned_choice_and_only_options_are_kept(shared_bundle, shared_pipeline, tmp_path):
    cache, forecast = Skipping(cache_threshold=0.2), Skipping(forecast=trt_attn.ForecastConfig(3))
    tuned = tuned_copy(shared_bundle, tmp_path / "bundle", cache)

    def deployed(bundle, **options):
        folder = trt_attn.deploy(bundle, tmp_path / "repository", pipeline=shared_pipeline, backend="python", **options)
        return repository.latest(folder).skipping

    assert deployed(tuned) == cache
    assert deployed(shared_bundle) == Skipping()
    assert deployed(tuned, forecast=3) == deployed(shared_bundle) == forecast
    assert deployed(shared_bundle, cache_threshold=0.2) == cache
    assert deployed(tuned, forecast=1) == Skipping()
    with pytest.raises(trt_attn.TrtAttnError, match="two ways to skip steps"):
        deployed(tuned, forecast=2, cache_threshold=0.1)
    with pytest.raises(trt_attn.TrtAttnError, match="--forecast is for text_to_image"):
        trt_attn.deploy(shared_bundle, tmp_path / "other", forecast=2)
