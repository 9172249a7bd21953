"""OpenAI's videos API on one real server, through OpenAI's own client. diffusers' own pipeline is the reference."""

import base64
import io
import logging
import re
import shlex
import subprocess
import time
from types import SimpleNamespace

import diffusers
import numpy as np
import openai
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import trt_attn
from tests import tiny_pipelines
from tests.exporter.test_lora import linear_layers, lora_for
from tests.serving.client import openai_client
from tests.serving.test_api import until as wait_until
from tests.videos import decoded, luma_psnr, wan22
from trt_attn import TrtAttnError
from trt_attn.backends.limits import Limits
from trt_attn.deployment import container
from trt_attn.families.pipelines import load_without_weights
from trt_attn.formats import repository
from trt_attn.formats.video_job import VideoRequest
from trt_attn.serving import process
from trt_attn.serving.api.videos import mp4
from trt_attn.serving.refusals import FieldError
from trt_attn.serving.video_generator import VideoGenerator

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")]

KEY, PROMPT, QUEUE, ENDLESS = "s3cret", "a private boat", 2, 10_000
SMALL = {"num_frames": 5, "steps": 3, "seed": 7}
CLOSE = 31  # dB of luma. H.264 leaves about 35 of these noisy frames.


@pytest.fixture(scope="module")
def setup(video_bundle, tmp_path_factory):
    root, pipe = tmp_path_factory.mktemp("videos"), wan22()
    layers = linear_layers(pipe.transformer.state_dict(), "attn", "ffn")
    for seed, name in enumerate(("high", "low")):
        tensors = {key: 3 * x for key, x in lora_for(layers, "transformer.", seed=seed).items()}
        save_file(tensors, root / f"{name}.safetensors")
        pipe.load_lora_weights(tensors, adapter_name=name, load_into_transformer_2=name == "low")
    loras = [f"high={root}/high.safetensors", f"low=transformer_2={root}/low.safetensors"]
    limits = {"size": "32x32..128x96", "frames": "1..25", "max_steps": ENDLESS, "max_queue": QUEUE, "steps": 3}
    folder = trt_attn.deploy(
        video_bundle, root / "wan", lora=loras, max_sequence_length=24, runtime="ort-cpu", **limits
    )
    return SimpleNamespace(root=root, pipe=pipe, repository=folder)


@pytest.fixture(scope="module")
def server(setup):
    logger, handler = logging.getLogger("trt_attn"), logging.StreamHandler(log := io.StringIO())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRT_ATTN_API_KEY", KEY)
        patch.setenv("XDG_STATE_HOME", str(setup.root / "state"))
        started = trt_attn.serve(setup.repository, http_port=0, grpc_port=0, metrics_port=0)
    started.log = log
    with started:
        yield started
    logger.removeHandler(handler)
    logger.setLevel(level)


@pytest.fixture
def client(server):
    with openai_client(server, KEY) as client:
        yield client
        for video in client.videos.list():
            client.videos.delete(video.id)


def create(client, size="64x32", **extra):
    names = ["seconds", "model", *["input_reference"] * isinstance(extra.get("input_reference"), bytes)]
    own = {name: extra.pop(name) for name in names if name in extra}
    fields = {name: value for name, value in (SMALL | extra).items() if value is not None}
    return client.videos.create(prompt=PROMPT, size=size, **own, extra_body=fields)


def until(client, video, condition):
    deadline = time.monotonic() + 120
    while not condition(video := client.videos.retrieve(video.id)):
        assert video.status != "failed" and time.monotonic() < deadline, video
        time.sleep(0.02)
    return video


def finished(client, video):
    until(client, video, lambda video: video.status == "completed")
    return decoded(client.videos.download_content(video.id).read())


def by_diffusers(pipe, loras=None, seed=7, **changes):
    for name, model in {"high": pipe.transformer, "low": pipe.transformer_2}.items():
        model.set_adapters(name, (loras or {}).get(name, 0))
    call = {"width": 64, "height": 32, "num_frames": 5, "num_inference_steps": 3, "max_sequence_length": 24}
    return np.stack(
        pipe(prompt=PROMPT, generator=torch.Generator().manual_seed(seed), output_type="pil", **call | changes).frames[
            0
        ]
    )


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_a_video_is_what_diffusers_makes_with_both_transformers(client, setup):
    video = create(client, model="sora-2", seconds="1", num_frames=None, fps=8)
    assert (video.status, video.seconds, video.size, video.num_frames, video.version) == (
        "queued",
        "1",
        "64x32",
        9,
        None,
    )
    frames, fps, sound = finished(client, video)
    assert luma_psnr(frames, by_diffusers(setup.pipe, num_frames=9)) > CLOSE and (fps, sound) == (8, None)
    done = client.videos.retrieve(video.id)
    assert (done.progress, done.version, done.seed, done.prompt, done.error) == (100, 1, 7, PROMPT, None)
    assert done.expires_at - done.completed_at in (86_400, 86_401)
    thumbnail = Image.open(io.BytesIO(client.videos.download_content(video.id, variant="thumbnail").read()))
    assert (thumbnail.format, thumbnail.size) == ("WEBP", (64, 32))
    part = client.videos.with_raw_response.download_content(video.id, extra_headers={"Range": "bytes=4-7"})
    assert (part.content, part.headers["Trt-Attn-Version"], part.headers["Content-Type"]) == (b"ftyp", "1", "video/mp4")


@pytest.mark.parametrize(
    ("fields", "call"),
    [
        ({"seed": 8}, {"seed": 8}),
        ({"guidance_scale": 30}, {"guidance_scale": 30}),
        ({"guidance_scale_2": 60}, {"guidance_scale_2": 60}),
        ({"negative_prompt": "fog", "guidance": 60}, {"negative_prompt": "fog", "guidance_scale": 60}),
        ({"loras": {"high": 0.8}}, {"loras": {"high": 0.8}}),
        ({"loras": ["low"]}, {"loras": {"low": 1}}),
        ({"flow_shift": 0.3}, {}),
    ],
)
def test_each_setting_does_what_it_does_in_diffusers(client, setup, monkeypatch, fields, call):
    usual = by_diffusers(setup.pipe)
    if shift := fields.get("flow_shift"):
        scheduler = diffusers.UniPCMultistepScheduler.from_config(setup.pipe.scheduler.config, flow_shift=shift)
        monkeypatch.setattr(setup.pipe, "scheduler", scheduler)
    frames, *_ = finished(client, create(client, **fields))
    assert luma_psnr(frames, by_diffusers(setup.pipe, **call)) > CLOSE > luma_psnr(frames, usual)
    assert luma_psnr(finished(client, create(client))[0], usual) > CLOSE  # Nothing stays for the next video.


def test_a_video_starts_from_a_file_or_a_data_url_cropped_to_its_shape(client, setup):
    picture = tiny_pipelines.picture(64, 64)
    pipe = diffusers.WanImageToVideoPipeline.from_pipe(setup.pipe)
    expected = by_diffusers(pipe, image=picture.crop((0, 16, 64, 48)))
    url = {"image_url": f"data:image/png;base64,{base64.b64encode(png(picture)).decode()}"}
    body = {"prompt": PROMPT, "size": "64x32", "input_reference": url, "seconds": "0.2", **SMALL}
    as_json = client.post("/videos", body=body, cast_to=openai.types.Video)
    for video in (as_json, create(client, input_reference=png(picture)), create(client, input_reference=url)):
        assert luma_psnr(finished(client, video)[0], expected) > CLOSE
    assert luma_psnr(by_diffusers(setup.pipe), expected) < CLOSE
    assert create(client, size="auto", input_reference=png(picture.resize((300, 900)))).size == "32x96"


def test_the_same_model_draws_an_image_as_one_frame(client, setup):
    request = {"prompt": PROMPT, "size": "64x32", "extra_body": {"seed": 7, "guidance_scale": 30}}
    *previews, done = client.images.generate(**request, stream=True, partial_images=1)
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(done.b64_json))))
    guided, usual = (by_diffusers(setup.pipe, num_frames=1, guidance_scale=scale)[0] for scale in (30, 5))
    assert abs(pixels.astype(int) - guided).max() <= 1 < abs(pixels.astype(int) - usual).max() and len(previews) == 1
    with pytest.raises(openai.BadRequestError, match="Send it to /v1/videos"):
        client.images.edit(image=png(tiny_pipelines.picture()), **request)
    (model,) = client.models.list()
    assert model.generations and model.videos["num_frames"] == {"min": 1, "max": 25, "step": 4}


def test_jobs_share_the_queue_with_images_and_delete_cancels(client, server):
    running = until(client, create(client, steps=ENDLESS // 10, num_frames=25), lambda video: video.progress > 0)
    waiting = [create(client, steps=ENDLESS), create(client)]
    assert running.status == "in_progress"
    for request in (lambda: create(client), lambda: client.images.generate(prompt="a", size="32x32")):
        with pytest.raises(openai.RateLimitError):
            request()
    with pytest.raises(openai.NotFoundError, match="The video is queued"):
        client.videos.download_content(waiting[1].id)
    ids = [video.id for video in (running, *waiting)]
    assert [video.id for video in client.videos.list(limit=2, order="asc")] == ids
    assert [video.id for video in client.videos.list(limit=1)] == ids[::-1]
    assert all(client.videos.delete(name).deleted for name in (ids[1], ids[0]))
    finished(client, waiting[1])
    for call in (client.videos.retrieve, client.videos.delete, client.videos.download_content):
        with pytest.raises(openai.NotFoundError):
            call(ids[0])
    metrics = client.get(f"http://{server.api}/metrics", cast_to=str)
    counts = dict(
        re.findall(r'^trt_attn_model_requests_total{model="text_to_image",outcome="(\w+).* (.*)', metrics, re.M)
    )
    assert float(counts["cancelled"]) > 0 == float(counts["error"])
    assert 'trt_attn_api_requests_total{outcome="cancelled",route="video_jobs"} 0.0' not in metrics


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"size": "720x1280"}, "size", "multiple of 32. Try 704x1280"),
        ({"size": "160x32"}, "size", "Deploy again with: --size 32x32..160x96"),
        ({"num_frames": 8}, "num_frames", "Try 9"),
        ({"seconds": "4", "num_frames": None}, "seconds", "frame count is 97.*--frames 1..97"),
        ({"seconds": "1"}, "seconds", "are 25 frames, not 5"),
        ({"seconds": "soon"}, "seconds", "expected number"),
        ({"fps": "nan"}, "fps", "fps is 'nan'"),
        ({"num_inference_steps": 0, "steps": None}, "num_inference_steps", "use 1 to"),
        ({"guidance": 1, "guidance_scale_2": 3}, "guidance_scale_2", "needs guidance above 1"),
        ({"flow_shift": "inf"}, "flow_shift", "above 0"),
        ({"negative_prompt": "fog " * 20}, "negative_prompt", "at most 24"),
        ({"loras": "chalk"}, "loras", "has high, low"),
        ({"boundary_ratio": 0.5}, "boundary_ratio", "cannot honour"),
        ({"input_reference": b"\0\0\0 ftypisom"}, "input_reference", "not a PNG, JPEG or WebP"),
        ({"input_reference": png(tiny_pipelines.picture())[:-99]}, "input_reference", "damaged"),
        ({"input_reference": {"image_url": "file:photo.png"}}, "input_reference", "fetches no URL"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_leaves_no_job(client, fields, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as refusal:
        create(client, **fields)
    assert refusal.value.param == param and not client.videos.list().data


def test_every_route_needs_the_key_and_no_prompt_is_logged(client, server, setup):
    create_command = next(line for line in server.log.getvalue().splitlines() if line.startswith("curl"))
    subprocess.run(["sh", "-c", f"TRT_ATTN_API_KEY={KEY}; {create_command} --noproxy '*'"], check=True)
    form = ["-d", "prompt=caf%C3%A9+%26+tea", "-d", "num_frames=1", "--noproxy", "*"]
    subprocess.run([*shlex.split(create_command.replace("$TRT_ATTN_API_KEY", KEY))[:5], *form], check=True)
    video, usual = client.videos.list()
    assert (video.prompt, usual.size, usual.num_frames, usual.fps) == ("café & tea", "128x64", 25, 24)
    with openai_client(server, "wrong") as stranger:
        videos = stranger.videos
        for call in (lambda _: create(stranger), videos.retrieve, videos.delete, videos.download_content):
            with pytest.raises(openai.AuthenticationError):
                call(video.id)
        with pytest.raises(openai.AuthenticationError):
            videos.list()
    for query in ({"limit": 101}, {"order": "up"}, {"after": "../x"}):
        with pytest.raises(openai.BadRequestError, match=next(iter(query))):
            client.videos.list(**query)
    assert (setup.root / "state/trt-attn/videos").is_dir() and "private" not in server.log.getvalue()


def test_deploy_keeps_a_loras_transformer_and_refuses_what_it_cannot_serve(setup, video_bundle, tmp_path):
    assert "type=volume,source=trt-attn-videos-" in container.command(setup.repository)
    lora = f"low=transformer_2={setup.root}/low.safetensors"
    for options in ({"lora": lora}, {"steps": 2}):
        assert repository.latest(trt_attn.deploy(video_bundle, tmp_path / "a", **options)).second_loras == ["low"]
    with pytest.raises(TrtAttnError, match="The LoRA low is for transformer_2"):
        trt_attn.deploy(video_bundle, tmp_path / "b", lora=lora, transformer_only=True)


def generator_for(name):
    ranges = {"batch": (1, 2), "image_tokens": (1, 6), "text_tokens": (1, 1000), "frames": (1, 200)}
    length = tiny_pipelines.CALLS[name].get("max_sequence_length")
    return VideoGenerator(tiny_pipelines.pipeline(name), Limits.of_deployment(ranges, 32), 10, length)


@pytest.mark.parametrize(
    ("name", "fields", "call"),
    [
        ("ltx2", {"fps": 12, "frames": 9}, {"frame_rate": 12, "spatio_temporal_guidance_blocks": [28]}),
        ("minimax_h3", {"frames": 124}, {"image": tiny_pipelines.picture(64, 32)}),
        ("hunyuan_video15", {"guidance": 2}, {}),
    ],
)
def test_other_pipelines_make_diffusers_frames_and_sound(tmp_path, name, fields, call):
    generator, progress = generator_for(name), []
    sizes = {"prompt": PROMPT, "width": 64, "height": 32}
    request = VideoRequest(**sizes, **{"frames": 5, "fps": 24, "seed": 3, "steps": 2} | fields)
    clip = generator.make(request, png(call["image"]) if "image" in call else None, progress.append)
    pipe = generator.pipe
    if "guidance" in fields:
        pipe.guider = pipe.guider.new(guidance_scale=2)
    expected = tiny_pipelines.run(name, pipe, 3, **sizes, **call, num_inference_steps=2)
    pixels = (255 * next(iter(expected.values()))[0]).round().permute(0, 2, 3, 1).numpy()
    assert np.array_equal(clip.frames, pixels) and progress[0] == 49
    tiny_pipelines.save(name, tmp_path / "pipeline")  # The API checks a request with no weights.
    light = load_without_weights(type(pipe), tmp_path / "pipeline", pipe.transformer)
    checker = VideoGenerator(light, generator.limits, 10, generator.max_sequence_length)
    assert checker.video_arguments(request) == generator.video_arguments(request)
    mp4.write(clip, request.fps, tmp_path / "a.mp4")
    frames, fps, sound = decoded((tmp_path / "a.mp4").read_bytes())
    assert (len(frames), fps, bool(sound)) == (request.frames, request.fps, "audio" in expected)
    if sound:
        samples = expected["audio"][0].numpy()
        assert np.corrcoef(sound[0][:, : samples.shape[1]].ravel(), samples.ravel())[0, 1] > 0.9


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("minimax_h3", {"frames": 124, "guidance": 4}, "takes no|take none"),
        ("minimax_h3", {"frames": 124, "fps": 30}, "sound is for 24"),
        ("minimax_h3", {"frames": 124, "flow_shift": 3}, "no fixed shift"),
        ("wan_vace", {"guidance_2": 3}, "two transformers"),
    ],
)
def test_a_setting_that_a_pipeline_would_ignore_is_refused(name, fields, message):
    request = VideoRequest(prompt="a", width=32, height=32, **{"frames": 5, "fps": 24, "seed": 3} | fields)
    with pytest.raises(FieldError, match=message):
        generator_for(name).video_arguments(request)


def test_a_worker_that_dies_costs_its_job_a_start_and_the_waiting_ones_nothing(server, monkeypatch):
    """This ends the server."""
    monkeypatch.setattr(process, "_ZOMBIE_SECONDS", 0.5)
    with openai_client(server, KEY) as client:
        videos = [create(client, steps=ENDLESS // 10, num_frames=25), create(client)]
        until(client, videos[0], lambda video: video.progress > 0)
    for stub in psutil.Process(server.pid).children():
        stub.kill()
    wait_until(lambda: "failed in Triton" in server.log.getvalue())
    with pytest.raises(TrtAttnError, match="process died"):
        server.wait()
    jobs = [server._api._videos.jobs.store.read(video.id) for video in videos]
    assert [(job.status, job.starts) for job in jobs] == [("in_progress", 1), ("queued", 0)]
