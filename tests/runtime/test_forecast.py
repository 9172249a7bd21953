"""Forecasting, against numpy's polynomials and in diffusers' own pipelines."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import trt_attn
from tests.exporter.models import CASES, seeded
from tests.runtime.pipelines import bare_pipeline, feed_for, pipeline
from trt_attn import ForecastConfig, TrtAttnError
from trt_attn.comparison.similarity import psnr
from trt_attn.families.pipelines import load_pipeline
from trt_attn.formats.bundle import Bundle
from trt_attn.skipping.model import enable_forecast

pytestmark = pytest.mark.slow


class Toy(torch.nn.Module):
    """Two smooth outputs and one that is no tensor. It notes the timestep of each call that it computes."""

    def __init__(self):
        super().__init__()
        self.computed = []

    def forward(self, hidden_states, timestep, prompt=1.0):
        self.computed.append(timestep.max().item())
        wave = (3 * timestep).sin()[:, None] * prompt
        return {"video": wave + hidden_states, "audio": [wave.exp()], "name": "toy"}


def toy(**settings):
    enable_forecast(model := Toy(), ForecastConfig(**settings))
    return model


def denoise(model, times, batch=1, **arguments):
    latents = torch.ones(batch, 3, dtype=torch.float64)
    return [model(latents, torch.as_tensor(time, dtype=torch.float64).expand(batch), **arguments) for time in times]


@given(st.integers(10, 90), st.integers(1, 2), st.integers(1, 3), st.integers(1, 60))
def test_each_output_lies_on_the_polynomial_through_its_last_computed_ones(tenths, order, warmup, steps):
    times = (np.linspace(1, 0.05, steps) ** 0.7).tolist()
    model = toy(ratio=tenths / 10, order=order, warmup=warmup)
    outputs, exact = denoise(model, times), denoise(Toy(), times)
    computed = {*range(warmup), *(warmup - 1 + math.ceil(i * Fraction(tenths, 10)) for i in range(steps))}
    assert model.computed == [time for step, time in enumerate(times) if step in computed]
    assert (model.step_cache.calls, model.step_cache.skipped) == (steps, steps - len(model.computed))
    for step, output in enumerate(outputs):
        known = sorted(earlier for earlier in computed if earlier <= step)[-order - 1 :]
        for pick in (lambda result: result["video"][0, 0], lambda result: result["audio"][0][0, 0]):
            curve = np.polyfit([times[i] for i in known], [pick(exact[i]) for i in known], len(known) - 1)
            assert pick(output).item() == pytest.approx(np.polyval(curve, times[step]), abs=1e-7)
        assert output["name"] == "toy"


def test_samples_at_different_timesteps_get_what_they_would_alone():
    first, second = [1, 0.9, 0.7, 0.6, 0.3, 0.2], [0.5, 0.3, 0.2, 0.15, 0.1, 0.02]
    together = denoise(toy(ratio=2), list(zip(first, second, strict=True)), batch=2)
    for row, times in enumerate((first, second)):
        alone = denoise(toy(ratio=2), times)
        assert all(torch.equal(a["video"][row], b["video"][0]) for a, b in zip(together, alone, strict=True))


@pytest.mark.parametrize("names", [("cond", "uncond"), (None, None)])
def test_branches_of_guidance_keep_apart(names):
    model, times, outputs = toy(ratio=2), [1, 0.8, 0.6, 0.4], {1.0: [], -2.0: []}
    for time in times:
        for name, prompt in zip(names, outputs, strict=True):
            with model.cache_context(name):
                outputs[prompt] += denoise(model, [time], prompt=prompt)
    assert model.step_cache.skipped == 4
    for prompt, results in outputs.items():
        assert torch.equal(results[-1]["video"], denoise(toy(ratio=2), times, prompt=prompt)[-1]["video"])


@pytest.mark.parametrize("prompts", [(1.0, 1.0), (1.0, 2.0, 1.0)])
@pytest.mark.parametrize("has_own_name", [False, True])
def test_images_that_take_turns_on_one_schedule_keep_apart(prompts, has_own_name):
    model, noises = toy(ratio=3), torch.randn(3, 1, 256, generator=torch.Generator().manual_seed(0))
    for time in torch.linspace(1, 0.1, 6):
        for index, prompt in enumerate(prompts):
            with model.cache_context(f"cond{index * has_own_name}", timestep=time):
                output = model(noises[index], time[None], prompt)["video"]
            assert (output - noises[index]).std() < 1e-5
    assert model.step_cache.skipped == 4 * len(prompts) * has_own_name

    model.step_cache.skipped = 0
    for time in torch.linspace(1, 0.1, 6):
        with model.cache_context("cond0", timestep=time):
            model(noises[0], time[None])
    assert model.step_cache.skipped == 4


def test_threads_and_copies_keep_apart_and_outputs_may_be_changed_in_place():
    model, expected = toy(ratio=3), denoise(Toy(), [1, 0.9])
    denoise(model, [1])[0]["video"].zero_()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(denoise, model, [0.9]).result()[0]["video"], expected[1]["video"])
    assert torch.equal(denoise(copy.deepcopy(model), [0.9])[0]["video"], expected[1]["video"])
    assert torch.equal(denoise(model, [0.9])[0]["video"], expected[0]["video"])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_forecasts_alike(in_place):
    model, times, graphs = toy(ratio=2), [1, 0.8, 0.6, 0.4], []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph}
    torch.compiler.reset()
    compiled = (model.compile(**options) or model) if in_place else torch.compile(model, **options)
    assert torch.equal(denoise(compiled, times)[-1]["video"], denoise(toy(ratio=2), times)[-1]["video"])
    assert graphs and model.step_cache.skipped == 2


def test_time_may_count_up_from_zero_and_a_loop_that_cannot_skip_is_told(caplog):
    denoise(model := toy(ratio=2), [0, 0.2, 0.4, 0.6] * 2)
    assert model.computed == [0, 0.4] * 2
    assert not caplog.records
    denoise(toy(ratio=2), np.linspace(0.1, 1, 10))
    assert "skipping no steps" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [*({"ratio": ratio} for ratio in (0, 0.5, math.nan, math.inf, "3", True, None)), {"order": 3}, {"warmup": 0}],
)
def test_a_bad_config_is_refused(settings):
    with pytest.raises(TrtAttnError, match=f"The forecast's {next(iter(settings))} is"):
        ForecastConfig(**settings)


@pytest.fixture(scope="module")
def trained(trained_pipeline):
    pipe = diffusers.FluxPipeline.from_pretrained(trained_pipeline, dtype=torch.float32)
    trt_attn.fuse(pipe.transformer)
    return pipe


@pytest.fixture
def pipe(trained):
    yield diffusers.FluxPipeline(**trained.components)
    trained.transformer.disable_cache()


def draw(pipe, prompts=("a red circle",), seeds=(0,), steps=28, **options):
    pipe.set_progress_bar_config(disable=True)
    options |= {"height": 64, "width": 64, "num_inference_steps": steps, "max_sequence_length": 16}
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return (255 * pipe(list(prompts), generator=generators, output_type="pt", **options).images).round()


class Heun(diffusers.FlowMatchHeunDiscreteScheduler):
    """FluxPipeline passes sigmas and mu, which this scheduler does not take."""

    def set_timesteps(self, sigmas=None, device=None, mu=None):
        super().set_timesteps(len(sigmas), device)


@pytest.mark.parametrize("task", ["text", "image-to-image", "inpainting", "two calls a step"])
def test_it_beats_as_many_plain_steps(pipe, task):
    options = {}
    if task in ("image-to-image", "inpainting"):
        options = {"image": Image.new("RGB", (64, 64), (28, 32, 44)), "strength": 0.9}
        pipe = diffusers.FluxImg2ImgPipeline(**pipe.components)
    if task == "inpainting":
        options["mask_image"] = Image.fromarray(np.pad(np.full((48, 48), 255, np.uint8), 8))
        pipe = diffusers.FluxInpaintPipeline(**pipe.components)
    if task == "two calls a step":
        pipe.scheduler = Heun()
    exact, plain = draw(pipe, **options), draw(pipe, steps=8, **options)
    pipe.transformer.enable_cache(ForecastConfig(3.5))
    assert psnr(draw(pipe, **options), exact) > psnr(plain, exact) + 3
    counts = pipe.transformer.step_cache
    assert counts.calls - counts.skipped == (16 if task == "two calls a step" else 8)


@pytest.mark.parametrize(("steps", "computed"), [(2, 2), (4, 4), (9, 4), (14, 4), (21, 6)])
def test_fewer_steps_than_the_ratio_is_meant_for_compute_as_many(pipe, steps, computed):
    pipe.transformer.enable_cache(ForecastConfig(3.5, steps=14))
    draw(pipe, steps=steps)
    assert steps - pipe.transformer.step_cache.skipped == computed


def test_image_to_image_computes_as_many_steps_as_the_ratio_is_meant_for(pipe):
    pipe.transformer.enable_cache(ForecastConfig(3.5, steps=14))
    editing = diffusers.FluxImg2ImgPipeline(**pipe.components)
    draw(editing, steps=14, image=Image.new("RGB", (64, 64)), strength=0.5)
    assert (pipe.transformer.step_cache.calls, pipe.transformer.step_cache.skipped) == (7, 3)


def test_a_scheduler_that_adds_fresh_noise_is_refused(pipe):
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    pipe.transformer.enable_cache(ForecastConfig(3.5))
    with pytest.raises(TrtAttnError, match="adds fresh noise"):
        draw(pipe)


def test_an_image_depends_on_neither_its_batch_nor_a_stopped_image(pipe):
    def stop(_, step, *__):
        if step == 1:
            raise KeyboardInterrupt
        return {}

    pipe.transformer.enable_cache(ForecastConfig(3.5))
    alone, late = draw(pipe, steps=8), draw(pipe, sigmas=[0.5, 0.4, 0.3])
    assert (draw(pipe, ["a red circle", "a blue cross"], [0, 1], steps=8)[:1] - alone).abs().max() <= 1
    with suppress(KeyboardInterrupt):
        draw(pipe, callback_on_step_end=stop)
    assert torch.equal(draw(pipe, sigmas=[0.5, 0.4, 0.3]), late)


def test_a_fused_model_keeps_its_name_its_other_caches_and_its_gradients(pipe, tmp_path):
    model, exact = pipe.transformer, draw(pipe, steps=3)
    model.enable_cache(ForecastConfig())
    for config in (ForecastConfig(), diffusers.FirstBlockCacheConfig()):
        with pytest.raises(ValueError, match="already been enabled"):
            model.enable_cache(config)
    model.save_pretrained(tmp_path)
    assert type(diffusers.AutoModel.from_pretrained(str(tmp_path))) is diffusers.FluxTransformer2DModel
    with pytest.raises(TrtAttnError, match="has no gradient"):
        pipe.__call__.__wrapped__(pipe, "a red circle", height=64, width=64, max_sequence_length=16)
    model.disable_cache()
    assert type(model) is diffusers.FluxTransformer2DModel
    assert torch.equal(draw(pipe, steps=3), exact)
    model.enable_cache(diffusers.FirstBlockCacheConfig(math.inf))
    assert not torch.equal(draw(pipe, steps=3), exact)


def test_each_of_two_transformers_starts_with_a_computed_step():
    models = {
        name: trt_attn.fuse(seeded("wan", **CASES["wan"][1]).float()) for name in ("transformer", "transformer_2")
    }
    pipe, computed = bare_pipeline("WanPipeline", boundary_ratio=0.75, **models), []
    for name, model in models.items():
        model.enable_cache(ForecastConfig(3))
        model.register_forward_hook(lambda *_, name=name: computed.append((name, pipe.scheduler.step_index or 0)))
    text = torch.randn(1, 7, pipe.transformer.config.text_dim, generator=torch.Generator().manual_seed(0))
    sizes = {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 8, "output_type": "latent"}
    pipe(prompt_embeds=text, negative_prompt_embeds=-text, generator=torch.Generator().manual_seed(0), **sizes)
    assert computed[::2] == computed[1::2] == [("transformer", 0), ("transformer_2", 2), ("transformer_2", 5)]


def test_a_modular_pipeline_that_names_no_context(tmp_path):
    pipe = pipeline("flux3")
    trt_attn.fuse(pipe.transformer).enable_cache(ForecastConfig(2))
    options = {"prompt": "a boat", "height": 32, "width": 32, "num_inference_steps": 6, "output_type": "pt"}
    first, second = (pipe(**options, generator=torch.Generator().manual_seed(0), output="images") for _ in range(2))
    assert torch.equal(first, second)
    assert pipe.transformer.step_cache.skipped == pipe.transformer.step_cache.calls / 2 > 0

    pipe.transformer.disable_cache()
    pipe.save_pretrained(str(tmp_path))
    pipe = load_pipeline(type(pipe), tmp_path, pipe.transformer, pipe.transformer.dtype, None)
    pipe.transformer.enable_cache(ForecastConfig(3, steps=12))
    pipe(**options)
    assert pipe.transformer.step_cache.skipped == pipe.transformer.step_cache.calls / 3  # 4 of 6 are computed.


def test_a_bundle_forecasts_without_being_split_or_run(shared_bundle):
    model, feed = trt_attn.load(shared_bundle, backend="ort-cpu"), feed_for(Bundle.open(shared_bundle).manifest.inputs)
    calls = [feed | {"timestep": torch.full_like(feed["timestep"], time)} for time in (1, 0.875, 0.75, 0.5)]
    exact, runner = [model(**call).sample for call in calls], model._step.runner
    model.enable_cache(ForecastConfig(2))
    outputs = [model(**call).sample for call in calls[:3]]
    model._step.runner = None
    assert torch.equal(model(**calls[3]).sample, (2 * exact[2].float() - exact[0]).to(exact[0].dtype))
    assert all(map(torch.equal, outputs, (exact[0], exact[0], exact[2])))
    model._step.runner = runner
    model.disable_cache()
    assert not model.is_cache_enabled
    assert torch.equal(model(**calls[3]).sample, exact[3])
