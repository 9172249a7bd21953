"""One real tritonserver, over HTTP and gRPC."""

import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import openai
import psutil
import pytest
import torch

import trt_attn
from tests.runtime.pipelines import feed_for
from tests.serving.client import image, image_and_versions, openai_client, sample, to_numpy, with_other_weights
from tests.serving.test_api import metric
from trt_attn.backends.choice import open_step
from trt_attn.formats import repository
from trt_attn.formats.bundle import Bundle
from trt_attn.ops.accuracy import relative_error
from trt_attn.serving import protocol as requests

pytestmark = pytest.mark.slow


LIMITS = {"size": "32..128", "batch": "1..4", "text_tokens": "1..32", "runtime": "ort-cpu"}
IMAGES = {"max_steps": 400, "max_sequence_length": 32}
both_protocols = pytest.mark.parametrize("protocol", ["http", "grpc"])


@pytest.fixture(scope="module")
def started():
    servers = []
    yield servers
    for each in servers:
        each.stop()


@pytest.fixture
def server(started, tmp_path_factory, shared_bundle, shared_pipeline, shared_fp32_bundle, exported):
    """It lasts until a test stops it. Other bundles' transformers join it, which saves starting a server for each."""
    if started and psutil.pid_exists(started[-1].pid):
        return started[-1]
    root = tmp_path_factory.mktemp("served")
    written = trt_attn.deploy(shared_bundle, root / "first", pipeline=shared_pipeline, **IMAGES, **LIMITS)
    others = {"fp32": shared_fp32_bundle, "wan": exported("wan").path, "qwen": exported("qwen").path}
    for name, bundle in others.items():
        other = trt_attn.deploy(bundle, root / name, transformer_only=True, **LIMITS)
        (other / "transformer").rename(written / name)
    folder = written.rename(root / "Zoë's $(models); 1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # The VAE's bits may depend on it.
        started.append(trt_attn.serve(folder, http_port=0, grpc_port=0, metrics_port=0))
    started[-1].folder = folder
    return started[-1]


@cache
def in_process(folder):
    return open_step(Bundle.open(folder), "ort-cpu")


def bundle_of(server, model="transformer", version=None):
    return server.folder / model / str(version or repository.versions(server.folder / model)[-1]) / "bundle"


def feed_of(server, model="transformer", seed=0, **dimensions):
    return feed_for(in_process(bundle_of(server, model)).signature.inputs, seed, **dimensions)


def assert_right(server, protocol, feed, model="transformer"):
    found, version = sample(server, protocol, feed, model)
    assert found == to_numpy(in_process(bundle_of(server, model, version))(feed)).tobytes()
    return version


def refused(message):
    from tritonclient.utils import InferenceServerException

    return pytest.raises(InferenceServerException, match=message)


@both_protocols
@pytest.mark.parametrize("model", ["transformer", "fp32", "qwen"])
def test_responses_equal_the_in_process_result(server, protocol, model):
    for seed, dimensions in enumerate([{"image_tokens": 4, "text_tokens": 1}, {"batch": 3, "image_tokens": 63}]):
        feed = feed_of(server, model, seed, **dimensions)
        if model == "qwen":
            feed["encoder_hidden_states_mask"][:, 2:] = False
        assert_right(server, protocol, feed, model)
    if model != "qwen":
        loaded = trt_attn.load(bundle_of(server, model), backend="ort-cpu")
        assert sample(server, protocol, feed, model)[0] == to_numpy(loaded(**feed).sample).tobytes()


@both_protocols
def test_a_bad_tensor_fails_its_request_alone(server, protocol):
    good = feed_of(server)

    def spoiled(name, value):
        tensor = good[name].clone()
        tensor.view(-1)[-1] = value
        return good | {name: tensor}

    for feed, message in [
        (good | {"hidden_states": good["hidden_states"][..., :32].contiguous()}, "unexpected shape"),
        (good | {"hidden_states": good["hidden_states"].float()}, "data-type"),
        ({name: x for name, x in good.items() if name != "guidance"}, "guidance"),
        (good | {"img_ids": torch.ones(15, 3), "txt_ids": torch.ones(8, 3)}, "img_ids has image_tokens = 15"),
        (good | {"timestep": torch.ones(2)}, "timestep has batch = 2"),
        (feed_of(server, text_tokens=0), "not empty"),
        (spoiled("hidden_states", torch.nan), "hidden_states holds NaN"),
        (spoiled("timestep", torch.inf), "timestep holds NaN or Inf"),
        (spoiled("timestep", 3e38), "result is not finite"),
        (feed_of(server, image_tokens=81), "144x144, but this deployment covers 32x32..128x128"),
        (feed_of(server, batch=5), "batch is 5, but this deployment covers 1..4"),
        (feed_of(server, text_tokens=33), "prompt length is 33"),
    ]:
        with refused(message):
            sample(server, protocol, feed)
        assert_right(server, protocol, good)


def test_batched_requests_get_their_own_answers(server):
    """Triton joins what waits behind a long request."""
    import tritonclient.grpc as triton

    feeds = [feed_of(server, "wan", seed, batch=1 + seed % 2) for seed in range(8)]
    feeds[3]["hidden_states"][0] = torch.nan
    blocker = feed_of(server, "wan", batch=4, latent_frames=12, latent_height=16, latent_width=16)

    def ask(feed):
        return sample(server, "grpc", feed | {"timestep": feed["timestep"][:, None]}, "wan")[0]

    def joined():
        with triton.InferenceServerClient(server.grpc) as client:
            return any(
                each.batch_size == 3 for each in client.get_inference_statistics("wan").model_stats[0].batch_stats
            )

    with ThreadPoolExecutor(9) as pool:
        for _ in range(20):  # No request has a batch of 3.
            _, *answers = [pool.submit(ask, feed) for feed in (blocker, *feeds)]
            with refused("holds NaN"):
                answers[3].result()
            for feed, answer in zip(feeds[:3] + feeds[4:], answers[:3] + answers[4:], strict=True):
                expected = in_process(bundle_of(server, "wan"))(feed)
                found = torch.frombuffer(bytearray(answer.result()), dtype=expected.dtype).view(expected.shape)
                assert relative_error(found, expected) < 0.01
            if joined():
                return
    pytest.fail("Triton never joined two requests.")


def pixels(png):
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(png), formats=["PNG"]))


@both_protocols
def test_text_to_image_gives_the_in_process_image(server, protocol, shared_pipeline):
    from diffusers import FluxPipeline

    transformer = trt_attn.load(bundle_of(server), backend="ort-cpu")
    pipe = FluxPipeline.from_pretrained(shared_pipeline, transformer=transformer, dtype=torch.bfloat16)
    prompt, generator = 'un "été" {à} Zürich\n', torch.Generator().manual_seed(2**40)
    settings = {"width": 64, "height": 48, "num_inference_steps": 2, "max_sequence_length": 32}
    expected = pipe(prompt, guidance_scale=2.5, generator=generator, **settings).images[0]
    found = pixels(image(server, protocol, prompt, guidance=2.5, seed=2**40)[0])
    difference = np.abs(found.astype(int) - np.asarray(expected))
    assert not difference.any() or (
        torch.cuda.is_available() and difference.mean() < 4
    )  # The server's VAE is on a GPU.


def test_a_seed_gives_one_image_whatever_else_is_in_flight(server):
    (alone, _), (random, seed) = image(server), image(server, seed=None, prompt="", width=None, height=None)
    assert pixels(random).shape == (128, 128, 3)
    assert image(server, seed=seed, prompt="", width=None, height=None)[0] == random
    with ThreadPoolExecutor(6) as pool:
        others = [pool.submit(image, server, "http", seed=seed) for seed in (6, 7)]
        others += [pool.submit(sample, server, "grpc", feed_of(server, batch=2))]
        again = [pool.submit(image, server) for _ in range(3)]
    assert {each.result()[0] for each in again} == {alone}
    assert len({alone, *(each.result()[0] for each in others)}) == 4


@both_protocols
def test_an_image_past_the_limits_fails_alone(server, protocol):
    expected = image(server)
    for settings, message in [
        ({"width": 4096, "height": 4096}, "covers 32x32..128x128. Deploy again with: --size 32x32..4096x4096"),
        ({"width": 2**31 - 1}, "size"),
        ({"width": 72}, "multiple of 16"),
        ({"height": -16}, "size"),
        ({"steps": 401}, "steps is 401; use 1 to 400"),
        ({"steps": 0}, "steps is 0"),
        ({"guidance": float("nan")}, "guidance is nan"),
        ({"seed": -1}, "seed is -1"),
        ({"prompt": "x" * 32}, "33 tokens; shorten it to at most 32"),
        ({"prompt": "x" * 10**6}, "1,000,000 bytes"),
        ({"prompt": b"caf\xe9"}, "not UTF-8 at byte 3"),
    ]:
        with refused(message):
            image(server, protocol, **settings)
    assert image(server, protocol) == expected


def test_the_printed_example_works(server, capsys):
    for name, shape in {"transformer": (1, 64, 64), "wan": (1, 16, 1, 4, 4)}.items():
        program = requests.example(repository.latest(server.folder, name), server.grpc)
        exec(program.replace('"transformer"', f'"{name}"'), {})
        assert capsys.readouterr().out == f"{shape}\n"


def test_a_new_version_loads_under_traffic(server, shared_pipeline, tmp_path, monkeypatch):
    """Clients call both models, so each has loaded the weights."""
    import tritonclient.grpc as triton

    changed = with_other_weights(bundle_of(server), tmp_path)
    old, feed, done = assert_right(server, "grpc", feed_of(server)), feed_of(server), threading.Event()
    before = image_and_versions(server, steps=8)

    def traffic(ask, pause):
        answers = {ask()}
        while not done.wait(pause):
            answers.add(ask())
        return answers | {ask()}

    asks = [lambda: assert_right(server, "http", feed), lambda: assert_right(server, "grpc", feed)]
    with ThreadPoolExecutor(3) as pool, triton.InferenceServerClient(server.grpc) as client:
        clients = [pool.submit(traffic, ask, 0.1) for ask in asks]
        clients += [pool.submit(traffic, lambda: image_and_versions(server, steps=8), 0.1)]
        try:
            trt_attn.deploy(changed, server.folder, pipeline=shared_pipeline, text_tokens="1..24")
            deadline = time.monotonic() + 300
            while not all(client.is_model_ready(name, str(old + 1)) for name in repository.MODELS):
                assert time.monotonic() < deadline
                time.sleep(0.2)
        finally:
            done.set()
    after = image_and_versions(server, steps=8)
    assert before[0] != after[0] and (before[1:], after[1:]) == ((old, old), (old + 1, old + 1))
    assert [each.result() for each in clients] == [{old, old + 1}, {old, old + 1}, {before, after}]
    assert repository.versions(server.folder / "transformer")[-2:] == [old, old + 1]
    stop_under_an_image(server, monkeypatch)


def stop_under_an_image(server, monkeypatch):
    """One that outlasts the time allowed. Its client is told to try again."""
    monkeypatch.setattr("trt_attn.serving.server.STOP_SECONDS", 0.2)
    with ThreadPoolExecutor(1) as pool:

        def steps_so_far():
            return metric(server, "trt_attn_model_steps_total")

        before, answer = (
            steps_so_far(),
            pool.submit(openai_client(server).images.generate, prompt="a", n=10, extra_body={"steps": 400}),
        )
        while steps_so_far() == before and not answer.done():
            time.sleep(0.02)
        server.stop()
        with pytest.raises(openai.InternalServerError, match="503.*stopping"):
            answer.result()
