"""What `compare` says of skipped steps, its file of prompts, and LPIPS."""

import json
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio

import trt_attn
from tests.comparison.test_reports import Elements, printed
from trt_attn import TrtAttnError
from trt_attn.comparison import images, perceptual
from trt_attn.comparison.prompts import read_prompts

pytestmark = pytest.mark.slow

PROMPTS = ["a red circle", 'a "café", at night; 100%']


@pytest.fixture
def lpips_weights(monkeypatch, tmp_path):
    """A stand-in for lpips, whose distance is the mean difference. Gives the path of its weights, which are absent."""

    def distance(first, second, normalize):
        assert normalize and first.shape == (1, 3, 64, 64) and 0 <= first.min() <= first.max() <= 1
        return (first - second).abs().mean()

    module = SimpleNamespace(LPIPS=lambda net, verbose: distance, __spec__=ModuleSpec("lpips", None))
    monkeypatch.setitem(sys.modules, "lpips", module)
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    (tmp_path / "checkpoints").mkdir()
    return tmp_path / "checkpoints" / "alexnet-owt-7be5be79.pth"


def test_forecast_steps_are_shown_beside_as_many_plain_ones(
    trained_bundle, trained_pipeline, tmp_path, monkeypatch, lpips_weights
):
    monkeypatch.setattr(images, "TEXT_TOKENS", 16)
    lpips_weights.touch()
    (prompts := tmp_path / "prompts.txt").write_text("a red circle\n")
    options = {"prompts": prompts, "size": 64, "steps": 14, "layers": "x_embedder", "backend": "ort-cpu"}
    report = trt_attn.compare(
        trained_bundle, forecast=3.5, json=tmp_path / "a.json", html=tmp_path / "a.html", **options
    )
    (image,) = report.images
    assert (image.calls, image.skipped, image.plain_steps) == (14, 10, 4)

    model = trt_attn.load(trained_bundle, backend="ort-cpu")
    pipe = diffusers.FluxPipeline.from_pretrained(trained_pipeline, transformer=model, dtype=torch.bfloat16)
    call = {"height": 64, "width": 64, "max_sequence_length": 16, "generator": torch.Generator().manual_seed(0)}
    plain = np.asarray(pipe("a red circle", num_inference_steps=4, **call).images[0])
    assert image.plain.psnr == pytest.approx(peak_signal_noise_ratio(image.pytorch_pixels[0], plain), abs=0.05)
    assert image.plain.psnr < image.psnr < image.uncached.psnr
    assert image.lpips == pytest.approx(np.abs(image.bundle_pixels / 255 - image.pytorch_pixels / 255).mean(), 1e-4)

    summary = report.summary()
    assert f"The lowest PSNR is {image.psnr:.1f} dB ({image.plain.psnr:.1f} dB with as many plain steps)" in summary
    assert "highest LPIPS" in summary and "the images were not judged" in summary
    for text in (printed(report, 120), Elements(tmp_path / "a.html").text):
        assert "4 plain steps" in text and "forecast 3.5" in text and f"{image.plain.lpips:.3f}" in text
    saved = json.loads((tmp_path / "a.json").read_text())
    assert (saved["image_settings"]["forecast"]["ratio"], saved["images"][0]["plain"]["psnr"]) == (
        3.5,
        image.plain.psnr,
    )
    with pytest.raises(TrtAttnError, match="--prompts and --html both name"):
        trt_attn.compare(trained_bundle, html=prompts, **options)


def test_lpips_downloads_nothing_and_says_how_to_get_its_weights(lpips_weights):
    assert perceptual.load_lpips(notes := []) is None
    assert "lpips.LPIPS()" in notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \n\n"])
def test_a_file_of_prompts_as_editors_save_it(tmp_path, encoding, ending):
    (file := tmp_path / "prompts.txt").write_bytes((ending + ending.join(PROMPTS)).encode(encoding))
    assert read_prompts(file) == PROMPTS


@pytest.mark.parametrize(
    ("content", "message"),
    [(b" \n", "has no prompts"), ("café".encode("cp1252"), "not UTF-8 at byte 3"), ("a".encode("utf-16-le"), "NUL")],
)
def test_a_file_that_is_not_prompts_is_refused(tmp_path, content, message):
    (file := tmp_path / "prompts.txt").write_bytes(content)
    with pytest.raises(TrtAttnError, match=message):
        read_prompts(file)
