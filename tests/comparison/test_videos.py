"""`compare --prompt` on videos, against diffusers' own frames and sound."""

import base64
import gc
import io
import json
import math
import re
import wave
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from tests import tiny_pipelines
from tests.comparison import faults
from tests.comparison.test_images import paint
from tests.videos import wan22
from trt_attn import TrtAttnError
from trt_attn.comparison import images, page
from trt_attn.comparison.pipeline import Generation
from trt_attn.families.video import seeded_clip, video_traits

pytestmark = pytest.mark.slow

OPTIONS = {"prompt": "a red boat", "size": "64x32", "steps": 4, "layers": "proj_out"}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(images, "TEXT_TOKENS", 48)
    monkeypatch.setattr(gc, "collect", partial(gc.collect, 0))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def embedded(file, kind):
    return [io.BytesIO(base64.b64decode(x)) for x in re.findall(f'"data:{kind};base64,([^"]+)', file.read_text())]


def test_a_video_of_two_transformers_is_judged_by_its_worst_frame(video_bundle, tmp_path):
    report = faults.compare(video_bundle, **OPTIONS, frames=9, forecast=2, min_psnr=99, html=tmp_path / "a.html")
    (video,) = report.images
    assert np.array_equal(video.pytorch_pixels, paint(wan22(), steps=4, width=64, num_frames=9)[0])
    assert video.uncached.lowest_psnr > 60 and video.calls == 8
    expected = list(map(peak_signal_noise_ratio, video.pytorch_pixels, video.bundle_pixels))
    assert video.frame_psnrs == pytest.approx(expected)
    assert video.lowest_psnr == min(video.frame_psnrs) < video.psnr
    assert f"videos fell below --min-psnr 99. The lowest PSNR of a frame is {min(expected):.1f}" in report.summary()
    assert f"frame {np.argmin(expected) + 1}, which differs most" in (tmp_path / "a.html").read_text()
    assert [Image.open(file).n_frames for file in embedded(tmp_path / "a.html", "image/webp")] == [9, 9]

    # Sound, from a pipeline that makes it. Equal frames do not hide a fault in it.
    pipe = tiny_pipelines.pipeline("ltx2")
    clip, _ = seeded_clip(pipe, {k: v for k, v in tiny_pipelines.CALLS["ltx2"].items() if k != "output_type"}, 0)
    sound = tiny_pipelines.run("ltx2", pipe)["audio"][0].numpy()
    assert np.array_equal(clip.sound.samples, sound) and clip.sound.rate == pipe.vocoder.config.output_sampling_rate
    right = Generation(torch.from_numpy(clip.frames), [torch.ones(1)], True, None, None, clip.sound)
    wrong = replace(right, sound=clip.sound._replace(samples=sound[::-1].copy()))
    score = images._score(wrong, right, None)
    assert score.psnr == math.inf and not score.identical
    assert score.lowest_psnr == pytest.approx(peak_signal_noise_ratio(sound, sound[::-1], data_range=abs(sound).max()))
    sounds = {"pytorch_sound": right.sound, "bundle_sound": wrong.sound}
    report.images = [replace(video, sound_psnr=score.sound_psnr, **sounds)]
    page.write(report, "bundle", tmp_path / "b.html")
    with wave.open(embedded(tmp_path / "b.html", "audio/wav")[0]) as file:
        played = np.frombuffer(file.readframes(10**9), np.int16).reshape(-1, 2).T / 32767
    assert abs(played - sound).max() < 1e-4
    report.write_json(tmp_path / "b.json")
    assert json.loads((tmp_path / "b.json").read_text())["images"][0]["sound_psnr"] == score.sound_psnr


def test_a_frame_count_that_the_pipeline_would_round_is_refused(video_bundle):
    with pytest.raises(TrtAttnError, match="cannot make 8 frames.*Try 9"):
        faults.compare(video_bundle, **OPTIONS, frames=8)


@pytest.mark.parametrize("name", ["ltx2", "minimax_h3", "hunyuan_video15", "wan_vace"])
def test_each_pipeline_makes_the_frames_that_its_facts_say(name):
    pipe, steps = tiny_pipelines.pipeline(name), []
    traits = video_traits(pipe)
    call = {key: value for key, value in tiny_pipelines.CALLS[name].items() if key != "output_type"}
    call |= {"num_frames": traits.fewest_frames + traits.frame_step, "height": 32, "width": 32}
    call |= {"callback_on_step_end": lambda _, step, *rest: steps.append(step) or {}}
    clip, is_finite = seeded_clip(pipe, call, 0)
    assert is_finite and clip.frames.shape == (call["num_frames"], 32, 32, 3) and steps[:2] == [0, 1]
    assert bool(clip.sound) == traits.has_sound
    if clip.sound:
        seconds = clip.sound.samples.shape[1] / clip.sound.rate
        assert seconds == pytest.approx(len(clip.frames) / traits.fps, abs=0.06)
