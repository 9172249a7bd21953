"""What gateways and user interfaces send, through OpenAI's client and LiteLLM, to `serve` of a plain FLUX.1 bundle."""

import base64
import io
import os

import diffusers
import httpx2
import openai
import psutil
import pytest
import torch
from openai.types import ImageEditCompletedEvent, ImageGenCompletedEvent, ImageGenPartialImageEvent, ImageModel
from PIL import Image

import trt_attn
from tests.serving.client import openai_client
from tests.serving.test_api import metric, opened, saved, until
from tests.tools.shape_reader import read

pytestmark = pytest.mark.slow

PROMPT, ONE_STEP = "a red circle", {"steps": 1, "seed": 3}


@pytest.fixture(scope="module")
def server(tmp_path_factory, trained_bundle):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # The VAE's bits may depend on it.
        patch.setenv("TRT_ATTN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("trt_attn.tools.model_cache.lacking_for_tensorrt", lambda: "the bundle is not to be changed")
        server = trt_attn.serve(trained_bundle, size=64, model_name="ours", http_port=0, grpc_port=0, metrics_port=0)
    with server:
        server.client = openai_client(server)
        yield server


@pytest.fixture(scope="module")
def by_diffusers(trained_bundle):
    pipe = trt_attn.load_pipeline(trained_bundle)

    def draw(name="FluxPipeline", **arguments):
        own = getattr(diffusers, name).from_pipe(pipe)
        own.set_progress_bar_config(disable=True)
        return own(prompt=PROMPT, width=64, height=64, generator=torch.Generator().manual_seed(3), **arguments)[0][0]

    return draw


def generate(server, extra=ONE_STEP, **fields):
    return server.client.images.generate(prompt=PROMPT, extra_body=extra, **fields)


def test_the_weights_are_loaded_once(server):
    stubs = psutil.Process(server.pid).children()
    assert sorted(any("libtorch" in region.path for region in stub.memory_maps()) for stub in stubs) == [False, True]


def test_it_answers_to_openais_names_its_own_and_the_one_given(server):
    for name in (*ImageModel.__args__, "sora-2", "text_to_image", "trained pipeline", "maker/Trained Pipeline"):
        assert server.client.models.retrieve(name).id == "ours"
    assert generate(server, model="ours").model == "ours"
    with pytest.raises(openai.NotFoundError, match="no model 'sdxl'. Use 'ours'"):
        generate(server, model="sdxl")
    (image,) = generate(server, model="dall-e-3", quality="hd", style="vivid").data
    assert httpx2.get(image.url, trust_env=False).content == base64.b64decode(image.b64_json)
    (plain,) = generate(server, model="gpt-image-1", quality="low").data
    assert (plain.url, plain.b64_json) == (None, image.b64_json)


def test_diffusers_names_mean_what_they_do_there(server, by_diffusers):
    arguments = {"num_inference_steps": 3, "guidance_scale": 2.0}
    assert opened(generate(server, arguments | {"seed": 3, "steps": 3}).data[0]).tobytes() == (
        by_diffusers(**arguments).tobytes()
    )
    assert len({generate(server, {"steps": 1, "seed": -1}).data[0].seed for _ in range(2)}) == 2
    for extra, name in [
        ({"num_inference_steps": 0}, "num_inference_steps"),
        ({"guidance_scale": "high"}, "guidance_scale"),
        ({"guidance_scale": 2, "guidance": 3}, "guidance_scale"),
        ({"strength": 0.5}, "strength"),
        ({"sampler": "euler"}, "sampler"),
    ]:
        with pytest.raises(openai.BadRequestError, match=name) as caught:
            generate(server, extra)
        assert caught.value.param == name


def test_image_to_image_and_inpainting_are_diffusers_own(server, by_diffusers):
    """In fp32, 0.8 of 5 steps would be all 5."""
    source = Image.radial_gradient("L").convert("RGB")
    (white := Image.new("L", source.size)).paste(255, (0, 0, 128, 256))
    (mask := source.convert("RGBA")).paste((0, 0, 0, 0), (0, 0, 128, 256))
    arguments = {"num_inference_steps": 5, "strength": 0.8}
    fields = {"prompt": PROMPT, "image": saved(source), "extra_body": arguments | {"seed": 3}}
    changed = opened(server.client.images.edit(**fields).data[0])
    assert changed.tobytes() == by_diffusers("FluxImg2ImgPipeline", image=source, **arguments).tobytes()
    *previews, last = server.client.images.edit(mask=saved(mask), stream=True, partial_images=1, **fields)
    expected = by_diffusers("FluxInpaintPipeline", image=source, mask_image=white, **arguments)
    assert opened(last).tobytes() == expected.tobytes() != changed.tobytes()
    assert [event.type for event in previews] == ["image_edit.partial_image"]
    assert ImageEditCompletedEvent.model_validate(last.to_dict()).usage.input_tokens_details.image_tokens == 16


def test_a_stream_has_openais_events_with_previews_of_the_same_image(server):
    extra = {"steps": 8, "seed": 3}
    *previews, last = generate(server, extra, stream=True, partial_images=3, quality="hd")
    assert [ImageGenPartialImageEvent.model_validate(x.to_dict()).partial_image_index for x in previews] == [0, 1, 2]
    assert ImageGenCompletedEvent.model_validate(last.to_dict()).b64_json == generate(server, extra).data[0].b64_json
    assert [read(opened(event)) for event in previews[1:]] == [PROMPT] * 2
    assert len({event.b64_json for event in (*previews, last)}) == 4
    (only,) = generate(server, stream=True, partial_images=2, output_format="jpeg")
    assert opened(only).format == "JPEG"
    for fields, name in [({"stream": True, "n": 2}, "n"), ({"partial_images": 1}, "partial_images")]:
        with pytest.raises(openai.BadRequestError) as caught:
            generate(server, **fields)
        assert caught.value.param == name


def test_a_preview_comes_before_the_end_and_leaving_the_stream_cancels_the_image(server):
    before = metric(server, "trt_attn_model_steps_total")
    with generate(server, {"steps": 100}, stream=True, partial_images=3) as stream:
        assert next(stream).partial_image_index == 0
    until(lambda: metric(server, "trt_attn_model_requests_total", outcome="cancelled") == 1)
    until(lambda: metric(server, "trt_attn_api_requests_total", outcome="cancelled") == 1)
    assert 25 <= metric(server, "trt_attn_model_steps_total") - before < 100
    assert not any(server._api._service.spool.iterdir())


def test_litellm_generates_and_edits(server, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Its import sets variables of its own.
    for table in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"):
        os.environ[f"LITELLM_LOCAL_{table}"] = "True"  # It would download these.
    os.environ |= {"LITELLM_MODE": "PRODUCTION", "no_proxy": "*", "NO_PROXY": "*"}
    import litellm

    monkeypatch.setattr(litellm, "telemetry", False, raising=False)
    ours = {"api_base": f"http://{server.api}/v1", "api_key": "none", "prompt": PROMPT, "size": "64x64"}
    expected = generate(server).data[0].b64_json
    for model, fields in {"openai/gpt-image-1": {"quality": "high"}, "openai/ours": {}}.items():
        made = litellm.image_generation(model=model, num_inference_steps=1, seed=3, **ours, **fields)
        assert made.data[0].b64_json == expected
    png = base64.b64decode(expected)
    edited = litellm.image_edit(model="openai/gpt-image-1", image=io.BytesIO(png), quality="high", **ours)
    assert opened(edited.data[0]).size == (64, 64)
    with pytest.raises(litellm.BadRequestError, match="cannot honour sampler"):
        litellm.image_generation(model="openai/ours", sampler="euler", **ours)
