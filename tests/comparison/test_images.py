"""`compare --prompt`, against diffusers' own pipelines and scikit-image."""

import base64
import gc
import io
import json
import math
import shutil
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import trt_attn
from tests.comparison import faults
from tests.comparison.stand_in_gpu import StandInGpu
from tests.comparison.test_reports import Elements, printed
from tests.exporter.models import original_tensors
from tests.runtime.pipelines import pipeline
from tests.runtime.stand_ins import Cuda, add_engine, pretend_tensorrt
from tests.seeded_models import seeded_flux
from tests.test_cli import run_here
from trt_attn import TrtAttnError
from trt_attn.backends import memory
from trt_attn.backends.ort import OrtCpu
from trt_attn.comparison import images, remedies, similarity
from trt_attn.comparison.pipeline import PromptRunner
from trt_attn.comparison.report_data import ImageResult, Score
from trt_attn.ops.accuracy import relative_error

pytestmark = pytest.mark.slow


PROMPT, MARKUP = "a red boat", "<script>alert('é')</script> [bold] & {{ 1 }}"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Padding to 512 tokens, and collecting among all that the tests have imported, would be most of the work."""
    monkeypatch.setattr(images, "TEXT_TOKENS", 48)
    monkeypatch.setattr(gc, "collect", partial(gc.collect, 0))


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, request):
    """As the stock pipelines here are, whose pixels must be equal."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def compare(bundle, **options):
    return faults.compare(bundle, **{"prompt": PROMPT, "size": "48x32", "steps": 2, "layers": "x_embedder"} | options)


def paint(pipe, prompt=PROMPT, seed=0, steps=2, **extra):
    """The stock pipeline's 8-bit frames, and its latents after each step."""
    latents = []
    extra["callback_on_step_end"] = lambda *call: latents.append(call[-1]["latents"]) or {}
    settings = {"width": 48, "height": 32, "num_inference_steps": steps, "max_sequence_length": 48}
    generator = torch.Generator().manual_seed(seed)
    (result,) = pipe(prompt=prompt, generator=generator, output_type="pil", **settings | extra)[0]
    return np.stack(result if isinstance(result, list) else [result]), latents


def assert_scores(score, actual, expected):
    (ours, our_latents), (theirs, their_latents) = actual, expected
    assert score.psnr == pytest.approx(peak_signal_noise_ratio(theirs, ours))
    each = [structural_similarity(*pair, channel_axis=-1) for pair in zip(theirs, ours, strict=True)]
    assert score.ssim == pytest.approx(np.mean(each))
    assert score.drift == pytest.approx(list(map(relative_error, our_latents, their_latents)))


@given(st.integers(0, 2**32 - 1), st.integers(7, 24), st.integers(7, 24), st.integers(1, 255), st.integers(1, 256))
def test_psnr_and_ssim_are_scikit_images(seed, height, width, noise, levels):
    random, shape = np.random.default_rng(seed), (height, width, 3)
    first = random.integers(0, levels, shape, np.uint8)
    second = (first + random.integers(-noise, noise + 1, shape)).clip(0, 255).astype(np.uint8)
    pair = torch.from_numpy(first)[None], torch.from_numpy(second)[None]
    assert similarity.psnr(*pair) == pytest.approx(peak_signal_noise_ratio(first, second))
    assert similarity.ssim(*pair) == pytest.approx(structural_similarity(first, second, channel_axis=-1), abs=1e-9)


def test_each_report_has_what_the_stock_pipeline_gives(shared_bundle, shared_pipeline, tmp_path):
    files, state = {"json": tmp_path / "report.json", "html": tmp_path / "report.html"}, torch.get_rng_state()
    report = compare(shared_bundle, pipeline=shared_pipeline, prompt=[PROMPT, MARKUP], seed=5, min_psnr=30, **files)
    assert report.passed
    assert torch.equal(torch.get_rng_state(), state)

    pipe, image = pipeline("flux1"), report.images[1]
    theirs, wide = paint(pipe, MARKUP, 5), pipe.transformer.float().forward
    pipe.transformer.forward = lambda **given: (
        wide(**{name: x.float() if torch.is_tensor(x) else x for name, x in given.items()})[0].bfloat16(),
    )
    assert_scores(image.noise_floor, theirs, paint(pipe, MARKUP, 5))
    pipe.transformer = trt_attn.load(shared_bundle, backend="ort-cpu")
    assert_scores(image, ours := paint(pipe, MARKUP, 5), theirs)

    saved = json.loads(files["json"].read_text(), parse_constant=pytest.fail)["images"]
    assert [(each["prompt"], each["psnr"], each["ssim"], each["noise_floor"]["psnr"]) for each in saved] == [
        (each.prompt, each.psnr, each.ssim, each.noise_floor.psnr) for each in report.images
    ]
    html = Elements(files["html"])
    assert MARKUP in html.text
    assert "script" not in {tag for tag, _ in html.found}
    urls = [each["src"].removeprefix("data:image/png;base64,") for tag, each in html.found if tag == "img"]
    *pictures, difference = (np.asarray(Image.open(io.BytesIO(base64.b64decode(url)))) for url in urls[3:])
    assert np.array_equal(pictures, [theirs[0][0], ours[0][0]])
    gap = np.abs(pictures[0].astype(int) - pictures[1])
    assert np.array_equal(difference, (gain := difference.max() // gap.max()) * gap)
    assert f"Times {gain}; the largest is {gap.max()} of 255" in html.text
    for words in (MARKUP, f"{image.psnr:.1f} dB  {image.ssim:.4f}", f"{image.noise_floor.drift[-1]:.1e}"):
        assert words in printed(report, 80)


@pytest.mark.parametrize(
    ("case", "extra"),
    [
        ("flux2 dev", {}),
        ("klein in fp16", {}),
        ("chroma", {}),
        ("qwen", {"negative_prompt": " "}),
        ("wan", {"num_frames": 5}),
    ],
)
def test_every_family_on_a_gpu(exported, tmp_path, monkeypatch, case, extra):
    """The layer checks run on the stand-in too."""
    pipe, bundle = pipeline(case), exported(case).path
    pipe.save_pretrained(tmp_path)
    # These tokenizers take a token for each letter of the pipelines' long instructions.
    monkeypatch.setattr(images, "TEXT_TOKENS", tokens := {"flux2 dev": 256, "qwen": 256}.get(case, 48))
    with StandInGpu(monkeypatch) as gpu:
        report = compare(bundle, pipeline=tmp_path, steps=1, layers=None)
    assert report.passed
    assert list(gpu.products) == [(True, "ieee")]
    dtype = {"default": pipe.vae.dtype, "vae": torch.float32} if case == "wan" else pipe.vae.dtype  # as it is served
    (image,), pipe = report.images, type(pipe).from_pretrained(tmp_path, dtype=dtype)
    assert np.array_equal(image.pytorch_pixels, paint(pipe, steps=1, max_sequence_length=tokens, **extra)[0])
    assert 0 < image.drift[0] < 3 * image.noise_floor.drift[0] < 0.2


def test_flux1_on_a_gpu_that_holds_only_a_block(shared_bundle, shared_pipeline, monkeypatch, caplog, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with StandInGpu(monkeypatch) as gpu:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**20, 2**20))
        report = compare(shared_bundle, pipeline=shared_pipeline, layers=None)
    assert (report.passed, report.complete, report.pytorch_device) == (True, True, "cuda:0")
    assert (list(gpu.products), matmul.fp32_precision) == ([(True, "ieee")], "tf32")
    assert "read each block's weights again" in caplog.text
    assert np.array_equal(report.images[0].pytorch_pixels, paint(pipeline("flux1"))[0])
    assert report.images[0].noise_floor is None
    assert "noise floor was not measured" in report.notes[0] and "GiB of GPU memory" in report.notes[0]


def test_the_fp64_reference_runs_on_a_gpu(shared_fp32_bundle, monkeypatch):
    with StandInGpu(monkeypatch) as gpu:
        assert faults.compare(shared_fp32_bundle, size=32, layers="transformer_blocks.0").passed
    assert list(gpu.products) == [(True, "ieee")]


@pytest.mark.gpu
def test_on_a_real_gpu(shared_bundle, shared_fp32_bundle, shared_pipeline):
    for bundle, least in ((shared_bundle, 30), (shared_fp32_bundle, 60)):
        report = compare(bundle, pipeline=shared_pipeline, layers=None, min_psnr=least)
        assert (report.passed, report.pytorch_device) == (True, "cuda:0")


def test_one_transformer_is_in_memory_at_a_time(shared_bundle, shared_pipeline, monkeypatch):
    models, load, opened, generate = [], images.loaded_model, OrtCpu.open, PromptRunner.generate

    def alone(make):
        def made(*arguments):
            assert not any(each() for each in models)
            models.append(weakref.ref(model := make(*arguments)))
            return model

        return made

    def short_of_memory_in_fp32(self, transformer, *more):
        assert (self.pipe.text_encoder, self.pipe.text_encoder_2) == (None, None)
        if transformer.dtype == torch.float32:
            raise torch.OutOfMemoryError
        return generate(self, transformer, *more)

    monkeypatch.setattr(images, "loaded_model", alone(load))
    monkeypatch.setattr(OrtCpu, "open", alone(opened))
    monkeypatch.setattr(OrtCpu, "open_piece", alone(OrtCpu.open_piece))
    monkeypatch.setattr(PromptRunner, "generate", short_of_memory_in_fp32)
    report = compare(shared_bundle, pipeline=shared_pipeline, steps=1)
    assert (len(models), report.passed, report.images[0].noise_floor) == (4, True, None)  # The last is the layer's.
    assert "does not fit in fp32: the GPU ran out of memory" in report.notes[0]


def test_min_psnr_is_a_gate(bundle, shared_pipeline, monkeypatch, capsys):
    faults.scale(f"{faults.BLOCK}.ff.net.2/", 3)(bundle)
    command = ["compare", bundle, "--backend", "ort-cpu", "--size", 32, "--layers", "x_embedder", "--steps", 1]
    command += ["--pipeline", shared_pipeline, "--prompt", PROMPT]
    assert run_here(monkeypatch, *command) == 0
    assert run_here(monkeypatch, *command, "--min-psnr", 40) == 1
    assert "1 of 1 images fell below --min-psnr 40" in capsys.readouterr().out


def test_an_image_that_is_not_finite_fails_without_a_gate(bundle, shared_pipeline, tmp_path):
    faults.scale(f"{faults.BLOCK}.ff.net.2/", math.nan)(bundle)
    report = compare(bundle, pipeline=shared_pipeline, steps=1, json=tmp_path / "a.json", html=tmp_path / "a.html")
    (saved,) = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)["images"]
    assert (report.passed, saved["psnr"], saved["identical"], saved["passed"]) == (False, None, False, False)
    assert "The bundle's output has NaN or Inf" in printed(report, 120)


def test_a_single_file_has_its_merged_lora_in_both_images(shared_pipeline, tmp_path):
    generator, layer = torch.Generator().manual_seed(0), "transformer.transformer_blocks.0.attn.to_v"
    shapes = {f"{layer}.lora_A.weight": (4, 256), f"{layer}.lora_B.weight": (256, 4)}
    save_file(
        {name: torch.randn(shape, generator=generator) / 4 for name, shape in shapes.items()}, lora := tmp_path / "a"
    )
    save_file(original_tensors(seeded_flux()), single := tmp_path / "flux.safetensors")
    bundle = trt_attn.export(single, tmp_path / "bundle", dtype="fp32", lora=f"{lora}:0.5")
    with pytest.raises(TrtAttnError, match="flux.safetensors is not a whole pipeline; give --pipeline a diffusers"):
        compare(bundle)
    report = compare(bundle, pipeline=shared_pipeline, min_psnr=70)
    assert report.passed and "no noise floor" in report.notes[0]

    pipe, pixels = pipeline("flux1").to(torch.float32), report.images[0].pytorch_pixels
    assert peak_signal_noise_ratio(paint(pipe)[0], pixels) < 45
    pipe.load_lora_weights(load_file(lora))
    assert np.abs(paint(pipe, joint_attention_kwargs={"scale": 0.5})[0].astype(int) - pixels).max() <= 1


def test_equal_images_give_valid_json(shared_fp32_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(
        images.ImageComparison, "_with_bundle", lambda self, runner: (self.with_pytorch(runner), [], [])
    )
    report = compare(shared_fp32_bundle, steps=1, min_psnr=99, json=tmp_path / "a.json", html=tmp_path / "a.html")
    (saved,) = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)["images"]
    assert (saved["psnr"], saved["ssim"], saved["identical"], saved["passed"]) == (None, pytest.approx(1), True, True)
    assert report.images[0].psnr == math.inf
    assert "The lowest PSNR is infinite, which meets --min-psnr 99." in Elements(tmp_path / "a.html").text


def test_caching_costs_what_it_costs_in_diffusers(shared_fp32_bundle):
    from diffusers import FirstBlockCacheConfig

    report = compare(shared_fp32_bundle, prompt=["fog", PROMPT], steps=5, cache_threshold=0.15, min_psnr=65)
    pipe, image, computed = pipeline("flux1").to(torch.float32), report.images[1], []
    uncached = paint(pipe, steps=5)[0]
    pipe.transformer.transformer_blocks[1].ff.register_forward_hook(lambda *_: computed.append(1))
    pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=0.15))
    assert image.psnr == pytest.approx(peak_signal_noise_ratio(uncached, paint(pipe, steps=5)[0]), abs=0.1)
    assert 0 < image.skipped == image.calls - len(computed) < 4
    assert (image.calls, report.passed) == (5, False)
    assert "Lower --cache-threshold" in report.remedy
    assert f"skipped {image.skipped} of 5 calls" in printed(report, 80)


def scored(psnr, floor=None, uncached=None):
    floor, uncached = (each and Score(each, 1, False, []) for each in (floor, uncached))
    return ImageResult(psnr, 1, False, [], PROMPT, False, floor, uncached, None, None, None, None)


@pytest.mark.parametrize(
    ("results", "advice"),
    [
        ([scored(33, 58, uncached=55), scored(32, 57, uncached=50)], "has 50.0 dB. Lower --cache-threshold"),
        ([scored(38, floor=41)], "near the noise floor of 41.0 dB"),
        ([scored(20, floor=39, uncached=37)], "has 37.0 dB, which is near the noise floor"),
        ([scored(12, floor=39)], "The drift shows"),  # Rounding alone would miss the gate too, but not by so much.
        ([scored(12)], "The drift shows"),
    ],
)
def test_the_advice_is_for_the_worst_image_and_blames_rounding_only_near_the_floor(results, advice):
    assert advice in remedies.for_images(results, min_psnr=40)


def test_a_pipeline_that_does_not_suit_is_named_before_the_work(shared_bundle, trained_pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(PromptRunner, "generate", None)
    folder = shutil.copytree(trained_pipeline, tmp_path / "other")
    with pytest.raises(TrtAttnError, match="in .*other make encoder_hidden_states of width 32, .* takes 96. Give --p"):
        compare(shared_bundle, pipeline=folder)
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"scheduler": ["diffusers", "DDIMScheduler"]}))
    with pytest.raises(TrtAttnError, match="diffusers cannot run .*other .*DDIMScheduler.* Give --pipeline"):
        compare(shared_bundle, pipeline=folder)


def test_an_engine_sets_the_size_and_must_be_built_for_caching(bundle, shared_pipeline, monkeypatch):
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch), bundle)
    add_engine(bundle, size="32..48", text_tokens="1..16")
    options = {"backend": "tensorrt", "size": None, "pipeline": shared_pipeline, "steps": 1}
    report = compare(bundle, min_psnr=30, **options)
    assert (report.passed, report.image_settings.size, report.image_settings.text_tokens) == (True, "48x48", 16)
    monkeypatch.setattr(images, "load_pipeline", None)
    with pytest.raises(TrtAttnError, match="Cannot use --cache-threshold: .* trt-attn build .* --step-cache"):
        compare(bundle, cache_threshold=0.1, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": None}, "--steps is for comparing images. Add --prompt"),
        ({"prompt": [], "steps": None, "min_psnr": 0}, "--min-psnr is for comparing images"),
        ({"prompt": None, "steps": None, "cache_threshold": 0}, "--cache-threshold is for comparing images"),
        ({"prompt": ["fog", 3]}, "--prompt is 3"),
        ({"prompt": "caf\udce9"}, "use text in UTF-8"),
        ({"prompt": "a" * 48}, "49 tokens; shorten it to at most 48"),
        ({"steps": 0}, "--steps is 0"),
        ({"cache_threshold": -0.1}, "--cache-threshold is -0.1"),
        ({"cache_threshold": math.nan}, "--cache-threshold is nan"),
        ({"min_psnr": math.nan}, "--min-psnr is nan"),
        ({"min_psnr": "30"}, "--min-psnr is '30'"),
        ({"pipeline": "nowhere"}, "nowhere is not a whole pipeline"),
    ],
)
def test_bad_options_are_refused_before_the_work(shared_fp32_bundle, monkeypatch, options, message):
    monkeypatch.setattr("trt_attn.comparison.one_graph.LayerwiseComparison", None)
    monkeypatch.setattr(PromptRunner, "encode_prompts", None)
    with pytest.raises(TrtAttnError, match=message):
        compare(shared_fp32_bundle, **options)


def test_what_is_missing_is_named_before_the_work(shared_bundle, shared_pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr("trt_attn.comparison.one_graph.LayerwiseComparison", None)
    folder = shutil.copytree(shared_pipeline, tmp_path / "pipeline")
    with pytest.raises(TrtAttnError, match="is part of the pipeline"):
        compare(shared_bundle, pipeline=folder, json=folder / "vae/config.json")
    next(folder.glob("vae/*.safetensors")).write_bytes(b"cut short")
    with pytest.raises(TrtAttnError, match="diffusers cannot load .*pipeline"):
        compare(shared_bundle, source=folder)
    monkeypatch.setattr(memory, "available_memory", lambda: 0)
    with pytest.raises(TrtAttnError, match="does not fit on ort-cpu"):
        compare(shared_bundle, pipeline=shared_pipeline)
