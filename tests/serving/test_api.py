"""The OpenAI images API on one real server, through OpenAI's own client.

The model is the demo's, as a Kontext pipeline, so it both draws what a prompt says and takes an image.
"""

import asyncio
import base64
import gc
import http.client
import io
import json
import logging
import os
import re
import select
import shutil
import socket
import subprocess
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import openai
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

import trt_attn
from tests.serving.client import image, image_and_versions, openai_client, with_other_weights
from tests.tools.shape_reader import read
from trt_attn.formats import repository
from trt_attn.serving import api
from trt_attn.serving.api import answers, arrivals, queue
from trt_attn.serving.api.model import ImageModel
from trt_attn.serving.refusals import FieldError

pytestmark = pytest.mark.slow


KEY, QUEUE, LONG = "s3cret key", 2, 10_000
SMALL = {"steps": 2, "seed": 5}


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.text = ""

    def emit(self, record):
        self.text += f"{self.format(record)}\n"


@pytest.fixture(scope="module")
def started():
    servers, logger = [], logging.getLogger("trt_attn.serving")
    logger.addHandler(lines := Lines())
    logger.setLevel(logging.DEBUG)
    yield servers, lines
    logger.removeHandler(lines)
    logger.setLevel(logging.NOTSET)
    for each in servers:
        each.stop()


@pytest.fixture
def server(started, tmp_path_factory, trained_bundle, trained_pipeline):
    """It lasts until a test stops it."""
    servers, lines = started
    if servers and psutil.pid_exists(servers[-1].pid):
        return servers[-1]
    root = tmp_path_factory.mktemp("api")
    index = shutil.copytree(trained_pipeline, root / "kontext") / "model_index.json"
    index.write_text(index.read_text().replace("FluxPipeline", "FluxKontextPipeline"))
    limits = {
        "size": "64..1040",
        "text_tokens": "1..16",
        "max_sequence_length": 16,
        "max_steps": LONG,
        "max_queue": QUEUE,
    }
    folder = trt_attn.deploy(trained_bundle, root / "repository", pipeline=index.parent, runtime="ort-cpu", **limits)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # The VAE's bits may depend on it.
        patch.setenv("TRT_ATTN_API_KEY", f"{KEY}\n")
        servers.append(server := trt_attn.serve(folder, http_port=0, grpc_port=0, metrics_port=0))
    server.folder, server.pipeline, server.log, server.client = folder, index.parent, lines, openai_client(server, KEY)
    return server


def generate(server, prompt="a red circle", size="64x64", **fields):
    ours = {name: fields.pop(name) for name in list(fields) if name in ("steps", "seed", "extra")}
    return server.client.images.generate(
        prompt=prompt, size=size, extra_body=SMALL | ours.pop("extra", {}) | ours, **fields
    )


def opened(item):
    return Image.open(io.BytesIO(base64.b64decode(item.b64_json)))


def saved(picture, kind="PNG"):
    picture.save(file := io.BytesIO(), kind)
    return file.getvalue()


def send(server, method, route, body=None, headers=None):
    with closing(http.client.HTTPConnection(server.api, timeout=120)) as connection:
        connection.request(method, route, body, {"Authorization": f"Bearer {KEY}"} | (headers or {}))
        response = connection.getresponse()
        return response.status, response.read()


def metric(server, name, **labels):
    families = text_string_to_metric_families(send(server, "GET", "/metrics")[1].decode())
    samples = (each for family in families for each in family.samples if each.name == name)
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


def steps_run(server):
    return metric(server, "trt_attn_model_steps_total")


def until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def busy(server, stops=False):
    """With an image that would take minutes, whose client leaves at the end of the block."""

    def left():
        return metric(server, "trt_attn_model_requests_total", outcome="cancelled")

    steps, before = steps_run(server), left()
    with closing(http.client.HTTPConnection(server.api)) as connection:
        body = json.dumps({"prompt": "a red circle", "size": "64x64", "steps": LONG})
        connection.request("POST", "/v1/images/generations", body, {"Authorization": f"Bearer {KEY}"})
        until(lambda: steps_run(server) > steps)
        yield
    if not stops:
        until(lambda: left() > before)


def edit(server, image, prompt="a red circle"):
    return server.client.images.edit(image=image, prompt=prompt, size="64x64", extra_body={"steps": 1})


def stall(server, route, sent, announced):
    """A connection that has sent only part of its body."""
    connection = http.client.HTTPConnection(server.api, timeout=120)
    headers = {"Authorization": f"Bearer {KEY}", "Content-Length": announced}
    connection.request("POST", f"/v1/images/{route}", b" " * sent, headers)
    return closing(connection)


def test_it_draws_what_is_asked_and_gives_each_seed(server):
    answer = generate(server, "a blue cross", n=2, steps=8, model="text_to_image", quality="auto", user="a")
    assert [(read(opened(each)), each.seed) for each in answer.data] == [("a blue cross", 5), ("a blue cross", 6)]
    assert (answer.size, answer.output_format) == ("64x64", "png")
    png, _ = image(server, prompt="a blue cross", width=64, height=64, steps=8, seed=6)
    assert base64.b64decode(answer.data[1].b64_json) == png != base64.b64decode(answer.data[0].b64_json)
    (random,) = generate(server, seed=None).data
    assert random.seed < 2**53 and generate(server, seed=random.seed).data[0].b64_json == random.b64_json
    (model,) = server.client.models.list()
    assert model == server.client.models.retrieve("text_to_image")
    assert (model.version, model.edits, model.max_steps) == (answer.version, True, LONG)


def test_formats_urls_and_guidance(server):
    for kind in ("jpeg", "webp"):
        best, small = (generate(server, steps=8, output_format=kind, output_compression=x).data[0] for x in (100, 30))
        assert (opened(best).format, read(opened(best))) == (kind.upper(), "a red circle")
        assert len(small.b64_json) < len(best.b64_json)
    plain, url = (
        generate(server, size="96x64").data[0],
        generate(server, size="96x64", response_format="url").data[0].url,
    )
    route = url.removeprefix(f"http://{server.api}")
    assert send(server, "GET", route, headers={"Authorization": ""}) == (200, base64.b64decode(plain.b64_json))
    assert send(server, "GET", "/v1/images/files/..%2Fmodels")[0] == send(server, "GET", route + "x")[0] == 404
    extras = [{}, {"true_cfg_scale": 3}, {"true_cfg_scale": 3, "negative_prompt": "a blue cross"}]
    assert len({generate(server, extra=each).data[0].b64_json for each in extras}) == 3


def test_an_edit_is_diffusers_own(server):
    from diffusers import FluxKontextPipeline

    source, bundle = (
        Image.radial_gradient("L").convert("RGB"),
        f"transformer/{repository.served_version(server.folder)}",
    )
    transformer = trt_attn.load(server.folder / bundle / "bundle", backend="ort-cpu")
    pipe = FluxKontextPipeline.from_pretrained(server.pipeline, transformer=transformer, dtype=torch.bfloat16)
    settings = {"width": 64, "height": 64, "max_area": 64 * 64, "num_inference_steps": 1, "max_sequence_length": 16}
    expected = pipe(source, "a red circle", generator=torch.Generator().manual_seed(5), **settings).images[0]
    fields = {"prompt": "a red circle", "size": "64x64", "extra_body": {"steps": 1, "seed": 5}}
    found = opened(server.client.images.edit(image=[saved(source)], **fields).data[0])
    assert torch.cuda.is_available() or found.tobytes() == expected.tobytes()  # There the server's VAE is on the GPU.
    assert found.tobytes() != opened(generate(server, steps=1).data[0]).tobytes()


def test_bad_requests_are_refused_by_name_without_waiting_their_turn(server):
    png = saved(Image.radial_gradient("L"))
    inline = {"image_url": "data:image/png;base64," + base64.b64encode(png[:-600]).decode()}
    with busy(server), socket.create_server(("127.0.0.1", 0)) as elsewhere:
        url = {"image_url": f"http://127.0.0.1:{elsewhere.getsockname()[1]}/a.png"}
        for fields, name, message in [
            ({"prompt": "a red circle " * 9}, "prompt", "tokens; shorten it to at most 16"),
            ({"prompt": None}, "prompt", "missing"),
            ({"n": 11}, "n", "n is 11"),
            ({"n": "2"}, "n", "expected integer"),
            ({"size": "72x64"}, "size", "multiple of 16"),
            ({"size": "2048x2048"}, "size", "covers 64x64..1040x1040"),
            ({"size": "large"}, "size", "WIDTHxHEIGHT"),
            ({"steps": LONG + 1}, "steps", "use 1 to 10000"),
            ({"steps": 2**40}, "steps", "use 1 to 10000"),
            ({"seed": -2}, "seed", "seed is -2"),
            ({"extra": {"guidance": 101}}, "guidance", "0 to 100"),
            ({"extra": {"negative_prompt": "blur"}}, "negative_prompt", "needs true_cfg_scale above 1"),
            ({"extra": {"loras": {"ink": 1}}}, "loras", "this version has none"),
            ({"extra": {"image": "a.png"}}, "image", "Use /v1/images/edits"),
            ({"extra": {"width": 64}}, "width", "Use size"),
            ({"output_format": "gif"}, "output_format", "'png', 'jpeg' or 'webp'"),
            ({"output_compression": 50}, "output_compression", "jpeg and webp"),
            ({"background": "transparent"}, "background", "cannot honour"),
            ({"quality": "best"}, "quality", "'high', 'hd'"),
            ({"style": "anime"}, "style", "'vivid' or 'natural'"),
            ({"stream": True, "response_format": "url"}, "response_format", "not a url"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message) as caught:
                generate(server, **fields)
            assert (caught.value.param, caught.value.type) == (name, "invalid_request_error")
        for fields, name, message in [
            ({"image": b"GIF89a"}, "image", "not a PNG, JPEG or WebP"),
            ({"image": png[:-600]}, "image", "damaged"),
            ({"images": [inline]}, "image", "damaged"),
            ({"images": [url]}, "images", "fetches no URL"),
            ({"image": [png, png]}, "image", "at most 1"),
            ({"image": saved(Image.new("1", (7100, 7100)))}, "image", "50,410,000 pixels"),
            ({"image": png, "mask": png}, "mask", "has no alpha channel"),
            ({"image": png, "size": "256x256"}, "size", "4,352 tokens, but this deployment covers 4,225"),
            ({"image": png, "extra_body": {"loras": {"ink": 0.5}}}, "loras", "names 'ink'"),
            ({"image": png, "extra_body": {"steps": "many"}}, "steps", "expected integer"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message) as caught:
                server.client.images.edit(prompt="a red circle", **fields)
            assert caught.value.param == name
        for prompt, message in [("猫".encode("gbk"), "prompt is not UTF-8"), ("猫".encode(), "image is not a PNG")]:
            parts = [(b'"prompt"', prompt), (b'"image"; filename="a"', png if "UTF" in message else b"a")]
            form = b"".join(b"--b\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n" % each for each in parts)
            kind = {"Content-Type": "multipart/form-data; boundary=b"}
            assert message in send(server, "POST", "/v1/images/edits", form + b"--b--", kind)[1].decode()
        with pytest.raises(openai.NotFoundError, match="Use 'text_to_image'"):
            generate(server, model="sdxl")
        assert send(server, "POST", "/v1/images/edits", headers={"Content-Length": str(2**30)})[0] == 413
        assert send(server, "POST", "/v1/images/generations", iter([b" " * 2**16] * 5))[0] == 413
        assert metric(server, "trt_attn_api_running") == 1
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()


def test_uploads_arrive_intact_and_are_decoded_one_at_a_time(server, monkeypatch):
    def check_pixels(_, arguments):
        seen.append(arguments["image"][0].content)
        release.wait(200)
        raise FieldError("image", "seen")

    seen, release, png = [], threading.Event(), saved(Image.effect_noise((600, 600), 64))
    monkeypatch.setattr(ImageModel, "check_pixels", check_pixels)
    inline = {"images": [{"image_url": "data:image/png;base64," + base64.encodebytes(png).decode()}]}
    with ThreadPoolExecutor(3) as pool:
        try:
            edits = [pool.submit(server.client.images.edit, prompt="a", **x) for x in (inline, inline, {"image": png})]
            until(lambda: seen and server._api._service.decoder.statistics().tasks_waiting == 2)
            assert len(seen) == 1
        finally:
            release.set()
    assert seen == [png] * 3 and all("seen" in str(each.exception()) for each in edits)


@pytest.mark.parametrize(("route", "size", "count"), [("edits", 49 * 2**20, 3), ("generations", 2**18 - 64, 128)])
def test_stalled_uploads_hold_no_place_and_lose_their_memory_to_others(server, monkeypatch, route, size, count):
    room = getattr(server._api._service, "uploads" if route == "edits" else "_generations")
    monkeypatch.setattr(arrivals, "_STALL_SECONDS", 1000)
    png = saved(Image.radial_gradient("L")) + bytes(4 * 2**20)

    def ask():
        """For the edit, a refusal that comes only after its whole body has been read."""
        if route == "generations":
            return generate(server)
        with pytest.raises(openai.BadRequestError, match="at most 1"):
            edit(server, [png, png])

    with ExitStack() as held:
        stalled = [held.enter_context(stall(server, route, size, size + 1)) for _ in range(count)]
        until(lambda: room.total_bytes == count * size)
        assert metric(server, "trt_attn_api_queue_length") == 0
        with pytest.raises(openai.RateLimitError, match="arriving at once"):  # So far they are only the older uploads.
            ask()
        assert route == "generations" or generate(server).data
        monkeypatch.setattr(arrivals, "_STALL_SECONDS", 0)
        ask()
        (dropped,) = select.select([connection.sock for connection in stalled], [], [], 120)[0]
        assert dropped.recv(12) == b"HTTP/1.1 429"
    until(lambda: room.total_bytes == 0)


def test_a_body_that_never_arrives_gets_408(server, monkeypatch):
    monkeypatch.setattr(arrivals, "_READ_SECONDS", 0.1)
    with stall(server, "edits", 1, 2) as connection:
        assert connection.getresponse().status == 408


def test_the_queue_bounds_its_images_bytes_and_a_refused_upload_is_freed_without_a_collection(server, monkeypatch):
    png = saved(Image.radial_gradient("L")) + bytes(4 * 2**20)
    form = b"".join(
        b"--b\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n" % part
        for part in [(b'"prompt"', b"a"), (b'"size"', b"64x64"), (b'"image"; filename="a"', png)]
    )
    url = {"image_url": "data:image/png;base64," + base64.b64encode(png).decode()}
    cases = [(form + b"--b--", 429), (form.replace(b"64x64", b"65x64") + b"--b--", 400), (b"[[]," * 2**20, 400)]
    cases += [(form.replace(b"IDAT", b"IDAT!") + b"--b--", 400)]
    cases += [(json.dumps({"prompt": "a", "images": [url], "size": "64x64"}).encode(), 429)]
    cases += [(json.dumps({"prompt": "a", "images": [url, {}]}).encode(), 400)]
    monkeypatch.setattr(queue, "_MOST_UPLOAD_BYTES", len(png) - 1)
    gc.disable()
    tracemalloc.start()
    try:
        for body, status in cases:
            kind = "multipart/form-data; boundary=b" if body.startswith(b"--b") else "application/json"
            assert send(server, "POST", "/v1/images/edits", body, {"Content-Type": kind})[0] == status
        until(lambda: tracemalloc.get_traced_memory()[0] < len(png))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert peak < 4 * max(len(body) for body, _ in cases)
    assert generate(server).data


def test_an_edits_files_wait_in_the_spool_and_are_gone_once_its_client_leaves(server):
    spool, png = server._api._service.spool, saved(Image.radial_gradient("L"))
    body = json.dumps(
        {"prompt": "a", "size": "64x64", "images": [{"image_url": f"data:;base64,{base64.b64encode(png).decode()}"}]}
    )
    with busy(server):
        with closing(http.client.HTTPConnection(server.api)) as connection:
            connection.request("POST", "/v1/images/edits", body, {"Authorization": f"Bearer {KEY}"})
            until(lambda: [file.read_bytes() for file in spool.glob("*/*")] == [png])
        until(lambda: not any(spool.iterdir()))


def test_prompts_stay_out_of_the_log(server, monkeypatch, capfd):
    prompt = "red cross blue square"

    def check(_, body):
        raise ValueError(body.fields.prompt)

    assert generate(server, prompt).data
    for bad in (prompt * 9, [prompt]):
        with pytest.raises(openai.BadRequestError):
            generate(server, bad)
    send(server, "GET", f"/v1/images/generations?prompt={prompt.replace(' ', '+')}")
    monkeypatch.setattr(ImageModel, "check", check)
    with pytest.raises(openai.InternalServerError):
        generate(server, prompt)
    assert "A request failed with ValueError" in server.log.text and "in check" in server.log.text
    assert not re.search("cross.blue", server.log.text + "".join(capfd.readouterr()))


def test_a_web_page_needs_the_key_and_cannot_go_around_it_to_triton(server):
    page = {"Origin": "https://elsewhere.example", "Host": "elsewhere.example"}
    assert send(server, "GET", "/v1/models", headers=page)[0] == 200
    assert send(server, "GET", "/v1/models", headers=page | {"Authorization": ""})[0] == 401
    body = json.dumps({"inputs": [{"name": "prompt", "datatype": "UINT8", "shape": [1], "data": [97]}]})
    with closing(http.client.HTTPConnection(server.http, timeout=120)) as triton:
        triton.request("POST", "/v2/models/text_to_image/infer", body, {"Origin": page["Origin"]})
        assert triton.getresponse().status == 403


def test_no_body_gets_anything_but_an_error_in_openais_shape(server):
    text = st.text(st.characters(), max_size=8) | st.just("\ud800")
    values = st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | text,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(text, inner, max_size=2),
        max_leaves=3,
    )
    names = "prompt model n size seed steps guidance negative_prompt true_cfg_scale loras quality images mask"
    names += " num_inference_steps guidance_scale strength stream partial_images style"

    @given(st.dictionaries(st.sampled_from(names.split()) | text, values, max_size=3), st.binary(max_size=20))
    def check(fields, junk):
        document = json.dumps({"prompt": "a"} | fields | {"steps": 0}).encode()
        form = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n' + junk
        for route in ("generations", "edits"):
            for body, kind in ((document, "application/json"), (junk, ""), (form, "multipart/form-data; boundary=b")):
                status, answer = send(server, "POST", f"/v1/images/{route}", body, {"Content-Type": kind})
                assert status in (400, 404) and set(json.loads(answer)["error"]) == {"message", "type", "param", "code"}

    check()
    assert "message" in json.loads(send(server, "GET", "/v1/images/generations")[1])["error"]


def test_the_key_guards_all_but_health_and_the_printed_command_saves_an_image(server, tmp_path):
    stranger = openai_client(server, "wrong")
    for call in (stranger.models.list, lambda: stranger.images.generate(prompt="a")):
        with pytest.raises(openai.AuthenticationError):
            call()
    statuses = [send(server, "GET", x, headers={"Authorization": ""})[0] for x in ("/metrics", "/health/ready")]
    assert statuses == [401, 200] and send(server, "HEAD", "/health/live")[0] == 200
    assert "TRT_ATTN_API_KEY" not in psutil.Process(server.pid).environ() and KEY not in server.log.text
    command = re.findall("^curl .*", server.log.text, re.MULTILINE)[-1]
    command = command.replace('{"prompt"', '{"size": "64x64", "steps": 2, "prompt"')
    environment = os.environ | {"TRT_ATTN_API_KEY": KEY, "no_proxy": "*"}
    subprocess.run(command, shell=True, check=True, cwd=tmp_path, env=environment)
    assert Image.open(tmp_path / "image.png", formats=["PNG"]).size == (64, 64)


def test_both_queues_are_bounded_and_a_client_that_leaves_stops_costing_steps(server):
    def counts():
        return {
            x: metric(server, "trt_attn_api_requests_total", outcome=x) for x in ("success", "overloaded", "cancelled")
        }

    def split(asked):
        until(lambda: sum(each.done() for each in asked) == len(asked) - QUEUE)
        return [each.exception() for each in asked if each.done()], [each for each in asked if not each.done()]

    before, steps, png = counts(), steps_run(server), saved(Image.radial_gradient("L"))
    with ThreadPoolExecutor(20) as pool:
        with busy(server):
            refused, waiting = split([pool.submit(generate, server) for _ in range(10)])
            assert {(type(each), each.code) for each in refused} == {(openai.RateLimitError, "queue_full")}
            assert all(int(each.response.headers["Retry-After"]) >= 1 for each in refused)
            assert metric(server, "trt_attn_api_queue_length") == QUEUE
            with pytest.raises(openai.BadRequestError, match="tokens; shorten it"):
                generate(server, "a red circle " * 9)
            with pytest.raises(openai.BadRequestError, match="damaged"):
                edit(server, png[:-600])
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                edit(server, png)
        assert [len(each.result().data) for each in waiting] == [1] * QUEUE
        assert {x: n - before[x] for x, n in counts().items()} == {"success": QUEUE, "overloaded": 9, "cancelled": 1}
        assert steps_run(server) - steps < LONG
        with busy(server):
            refused, waiting = split([pool.submit(image, server, x, height=64) for x in ("http", "grpc") * 4])
            assert all(re.search(r"(\[503|UNAVAILABLE).*Exceeds maximum queue size", str(each)) for each in refused)
        assert all(each.result() for each in waiting)


def test_a_queue_that_holds_a_request_is_nudged_with_one_that_no_model_runs(server):
    """Triton's stall is a race, which benchmarks/serving_image.py provokes."""

    def counts():
        timed_out = metric(server, "nv_inference_request_failure_total", model="text_to_image", reason="REJECTED")
        return timed_out, metric(server, "trt_attn_model_requests_total")

    nudge, (timed_out, ran) = server._api._service.triton._nudge, counts()
    with ThreadPoolExecutor(QUEUE) as pool, busy(server):
        asyncio.run(nudge())
        assert not metric(server, "nv_inference_pending_request_count") and counts()[0] == timed_out
        waiting = [pool.submit(image, server, height=64)]
        until(lambda: metric(server, "nv_inference_pending_request_count"))
        asyncio.run(nudge())
        waiting.append(pool.submit(image, server, height=64))  # The nudges have left it the last place.
    assert all(each.result() for each in waiting)
    until(lambda: counts()[0] > timed_out and not metric(server, "nv_inference_pending_request_count"))
    assert counts()[1] == ran + 3


def test_failures_on_tritons_routes_are_counted_as_failures(server):
    def counts():
        name, outcomes = "trt_attn_model_requests_total", ("success", "invalid")
        return [metric(server, name, model="text_to_image", outcome=each) for each in outcomes]

    image(server, height=64)
    successes, failures = counts()
    with pytest.raises(InferenceServerException, match="steps is 0"):
        image(server, height=64, steps=0)
    assert counts() == [successes, failures + 1]
    assert metric(server, "trt_attn_model_seconds_count", model="text_to_image") == successes
    assert b"nv_inference_request_success" not in send(server, "GET", "/metrics")[1]


def test_every_answer_names_the_version_that_made_it_and_stopping_finishes_the_last(
    server, trained_bundle, tmp_path, monkeypatch
):
    def by_api():
        answer = generate(server, n=2)
        return answer.version, base64.b64decode(answer.data[0].b64_json), base64.b64decode(answer.data[1].b64_json)

    def by_triton():
        png, named, output = image_and_versions(server, prompt="a red circle", height=64)
        assert named == output
        return named, png

    def health():
        with closing(http.client.HTTPConnection(server.http)) as triton:
            triton.request("GET", "/v2/health/ready")
            return triton.getresponse().status, *(send(server, "GET", f"/health/{x}")[0] for x in ("live", "ready"))

    def traffic(ask):
        seen = {ask()}
        while not done.wait(0.2):
            seen.add(ask())
        return seen | {ask()}

    old, done = by_api(), threading.Event()
    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(traffic, ask) for ask in (by_api, by_triton, health)]
        try:
            trt_attn.deploy(with_other_weights(trained_bundle, tmp_path), server.folder, transformer_only=True)
            until(lambda: f"Serving version {old[0] + 1}." in server.log.text)
        finally:
            done.set()
    new = by_api()
    assert new[0] == old[0] + 1 and new[1] != old[1]
    assert [each.result() for each in clients] == [{old, new}, {old[:2], new[:2]}, {(200, 200, 200)}]

    for model in repository.MODELS:  # The deploy linked to the old version's files, which Triton must not notice.
        assert server.log.text.count(f"ModelInstanceInitialize: {model}_") == 2

    def as_json(*arguments):
        """Large images take longer to encode than the time that is left for errors."""
        time.sleep(1)
        return encode(*arguments)

    encode = answers.as_json
    monkeypatch.setattr(answers, "as_json", as_json)
    monkeypatch.setattr(api, "_SEND_SECONDS", 0.1)
    monkeypatch.setattr("trt_attn.serving.server.STOP_SECONDS", 200)
    with ThreadPoolExecutor(3) as pool, closing(http.client.HTTPConnection(server.api, timeout=120)) as stalled:
        stalled.request(
            "POST", "/v1/images/generations", headers={"Authorization": f"Bearer {KEY}", "Content-Length": 9}
        )
        with busy(server, stops=True):
            accepted = [pool.submit(generate, server), pool.submit(image, server, height=64, steps=100)]
            until(lambda: metric(server, "trt_attn_api_queue_length"))
            until(lambda: metric(server, "nv_inference_pending_request_count", model="text_to_image"))
            stopped = pool.submit(server.stop)
            until(lambda: send(server, "GET", "/health/ready")[0] == 503)
            with pytest.raises(openai.InternalServerError, match="503.*stopping"):
                generate(server)
        assert accepted[0].result().data and accepted[1].result() and stopped.result() is None
        assert stalled.getresponse().status == 503
