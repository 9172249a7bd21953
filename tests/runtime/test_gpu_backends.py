"""The backends that need a GPU: against stand-ins everywhere, and for real where there is one."""

import re
import shlex

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trt_attn
from tests.runtime.pipelines import feed_for
from tests.runtime.stand_ins import Cuda, add_engine, pretend_tensorrt
from trt_attn import TrtAttnError
from trt_attn.backends.limits import Limits
from trt_attn.backends.profile import dimension_bounds, video_bounds
from trt_attn.formats.bundle import Bundle
from trt_attn.ops.accuracy import relative_error
from trt_attn.plugins.ort import cuda_kernels, session

# Repeats, growth, and a return to an earlier shape.
CALLS = [{"image_tokens": count} for count in (16, 16, 16, 64, 16, 16)]


@pytest.fixture
def cuda(monkeypatch):
    return Cuda(monkeypatch)


@pytest.fixture
def trt(monkeypatch, cuda, bundle):
    return pretend_tensorrt(monkeypatch, cuda, bundle)


def run_all(bundle, **options):
    """The results are all kept until the end, so a reused buffer would show."""
    model, inputs = trt_attn.load(bundle, **options), Bundle.open(bundle).manifest.inputs
    feeds = [feed_for(inputs, seed, **call) for seed, call in enumerate(CALLS)]
    return torch.cat([model(**{name: x.to(model.device) for name, x in feed.items()}).sample for feed in feeds], 1)


@pytest.mark.parametrize(
    ("stream", "cuda_graph", "queued"),
    [
        (7, False, ["run on 7"] * 6),
        (0, False, ["own waits for 0", "run on own", "0 waits for own"] * 6),
        (7, True, ["run on 7", "replay", "replay", "run on 7", "run on 7", "replay"]),
    ],
)
def test_tensorrt_follows_the_current_stream(trt, cuda, bundle, stream, cuda_graph, queued):
    add_engine(bundle)
    cuda.current = cuda.stream(stream)
    assert torch.equal(run_all(bundle, cuda_graph=cuda_graph), run_all(bundle, backend="ort-cpu"))
    assert cuda.log == queued


def test_buffers_are_reused_across_inference_mode(trt, bundle):
    add_engine(bundle)
    model, inputs = trt_attn.load(bundle), Bundle.open(bundle).manifest.inputs
    with torch.inference_mode():
        model(**feed_for(inputs, image_tokens=64))
    addresses = dict(trt.context._addresses)
    model(**feed_for(inputs, image_tokens=32))
    assert trt.context._addresses == addresses


def test_a_call_on_another_stream_waits_for_the_last_and_the_host_does_not(trt, cuda, bundle):
    add_engine(bundle)
    model, feed = trt_attn.load(bundle), feed_for(Bundle.open(bundle).manifest.inputs)
    model(**feed)
    assert cuda.events[-2:] == ["the host waits", "0 records"]
    cuda.current, cuda.events = cuda.stream(7), []
    model(**feed)
    assert cuda.events == ["7 waits", "7 records"]


def test_a_call_that_runs_out_of_memory_does_not_spoil_the_next(trt, bundle, monkeypatch):
    add_engine(bundle)
    model, inputs = trt_attn.load(bundle, cuda_graph=True), Bundle.open(bundle).manifest.inputs
    for _ in range(2):
        model(**feed_for(inputs))
    runner = model._step.runner
    old, grow = list(runner._buffers.values()), runner._buffer  # Held, so that the new ones lie elsewhere.

    def no_room_for_the_output(name, *spec):
        if name == "sample":
            raise torch.OutOfMemoryError
        return grow(name, *spec)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(runner, "_buffer", no_room_for_the_output)
        model(**feed_for(inputs, image_tokens=64))
    assert old[0] is not runner._buffers["hidden_states"]
    feed = feed_for(inputs, seed=1)
    assert torch.equal(model(**feed).sample, trt_attn.load(bundle, backend="ort-cpu")(**feed).sample)


def test_a_size_outside_the_engine_gives_a_command_that_covers_it(trt, bundle):
    trt.folder = bundle = bundle.rename(bundle.with_name("Zoë's bundle"))
    add_engine(bundle, attention="native")
    feed = feed_for(Bundle.open(bundle).manifest.inputs, image_tokens=12 * 8, batch=2)
    with pytest.raises(TrtAttnError, match="96 tokens, the area of 192x128, but .* covers 64x64..128x128") as caught:
        trt_attn.load(bundle)(**feed)
    words = shlex.split(str(caught.value).partition("Run: ")[2])
    assert words[:7] == ["trt-attn", "build", str(bundle), "--attention", "native", "--launcher", "aot"]
    assert words[7:] == ["--size", "64x64..192x128", "--batch", "1..2", "--text-tokens", "1..16"]
    add_engine(bundle, *words[8::2])
    assert trt_attn.load(bundle)(**feed).sample.shape == (2, 96, 64)


@given(st.lists(st.integers(1, 40000), min_size=3, max_size=3), st.lists(st.integers(1, 60), min_size=9, max_size=9))
def test_the_suggested_ranges_cover_the_old_ones_and_the_call(tokens, sides):
    video = {"latent_frames": sides[:3], "latent_height": [2 * x for x in sides[3:6]]}
    for values in ({"image_tokens": tokens}, video | {"latent_width": [2 * x for x in sides[6:]]}):
        limits = Limits({name: (min(x[:2]), max(x[:2])) for name, x in values.items()}, 16, "it", "Use")
        if all(min(x[:2]) <= x[2] <= max(x[:2]) for x in values.values()):
            limits.check({name: x[2] for name, x in values.items()})
            continue
        with pytest.raises(TrtAttnError) as caught:
            limits.check({name: x[2] for name, x in values.items()})
        options = dict(re.findall(r"--(\S+) (\S+)", str(caught.value)))
        bounds = dimension_bounds(16, options["size"], 1, 1) | video_bounds(
            16, options["size"], options.get("frames", 1)
        )
        assert all(bounds[name][0] <= min(x) and max(x) <= bounds[name][2] for name, x in values.items())


@pytest.mark.parametrize("change", [{"gpu": None}, {"gpu": "Other (sm_90a)"}, {"version": "11.3"}, {"model": "other"}])
def test_an_engine_for_something_else_is_not_loaded(trt, bundle, change):
    add_engine(bundle, **change)
    with pytest.raises(TrtAttnError, match="no engine of this model for TensorRT 11.4.*trt-attn build"):
        trt_attn.load(bundle, backend="tensorrt")


def test_ort_cuda_binds_its_buffers_between_two_waits(cuda, shared_bundle, monkeypatch, caplog):
    """The binding is the real one, on the CPU provider."""
    expected, create, seen = run_all(shared_bundle, backend="ort-cpu"), session.create_session, {}

    def on_cpu(model, folder, provider, threads, kernels, settings):
        seen.update(settings, provider=provider)
        return create(model, folder)

    monkeypatch.setattr(session, "create_session", on_cpu)
    monkeypatch.setattr(session, "lacking_for_cuda", lambda: None)
    monkeypatch.setattr(cuda_kernels, "store", lambda graph, folder, arch: seen.update(arch=arch))
    assert torch.equal(run_all(shared_bundle), expected)
    assert cuda.log == ["own waits for 0", "0 waits for own"] * 6
    assert seen == {"provider": session.CUDA, "device_id": 0, "user_compute_stream": "own", "arch": "sm_80"}
    assert re.search("on ort-cuda .* Cannot use tensorrt", caplog.text)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt", "ort-cuda"])
def test_on_a_gpu(request, backend):
    pytest.importorskip("diffusers")
    pytest.importorskip("tensorrt" if backend == "tensorrt" else "onnxruntime")
    bundle = request.getfixturevalue("bundle")
    if backend == "tensorrt":
        trt_attn.build(bundle, size="64..128", batch=1, text_tokens="1..16")
    plain = run_all(bundle, backend=backend)
    assert plain.is_cuda
    assert relative_error(plain.cpu(), run_all(bundle, backend="ort-cpu")) < 0.02
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        assert torch.equal(run_all(bundle, backend=backend, cuda_graph=backend == "tensorrt"), plain)
