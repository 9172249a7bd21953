"""The stock pipelines that start from a picture, each against itself with the PyTorch transformer, in fp32."""

import diffusers
import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import save_file

import trt_attn
from tests.exporter.models import CASES, ip_adapter, seeded
from tests.runtime.pipelines import bare_pipeline, pipeline
from tests.runtime.test_load import loaded_with_example
from tests.seeded_models import seeding
from trt_attn import TrtAttnError
from trt_attn.backends.limits import Limits
from trt_attn.backends.profile import bounds_for
from trt_attn.formats.bundle import Bundle
from trt_attn.ops.accuracy import relative_error

pytestmark = pytest.mark.slow


PICTURE = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))
LIMIT = 1e-4


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def latents(pipe, **arguments):
    settings = {"width": 64, "height": 64, "num_inference_steps": 2, "output_type": "latent"}
    return pipe(**settings | arguments, generator=torch.Generator().manual_seed(0))[0]


def original(case, **changes):
    return seeded(CASES[case][0], **CASES[case][1] | changes).float()


def loaded(exported, case):
    return trt_attn.load(exported(case).path, backend="ort-cpu")


def test_qwen_edit_2511_gives_its_references_the_time_0(exported, monkeypatch):
    monkeypatch.setattr("diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus.VAE_IMAGE_SIZE", 64 * 64)
    vae, call = pipeline("qwen").vae.float(), {"image": [PICTURE, PICTURE.rotate(90)], "true_cfg_scale": 1}
    call |= {"prompt_embeds": noise(1, 9, 48), "prompt_embeds_mask": (torch.arange(9) < 6)[None]}

    def edit(transformer, choice=1):
        def add_choice(_, positional, keywords):  # This pipeline has none, so that one export can test both.
            return positional, keywords | {"additional_t_cond": torch.tensor([choice])}

        with transformer.register_forward_pre_hook(add_choice, with_kwargs=True):
            return latents(bare_pipeline("QwenImageEditPlusPipeline", transformer=transformer, vae=vae), **call)

    ours, expected = loaded(exported, "qwen edit"), edit(original("qwen edit"))
    assert relative_error(edit(ours), expected) < LIMIT
    assert relative_error(edit(original("qwen edit", zero_cond_t=False)), expected) > 10 * LIMIT
    assert relative_error(edit(ours, 0), edit(original("qwen edit"), 0)) < LIMIT
    assert relative_error(edit(ours, 0), expected) > 10 * LIMIT


def test_wan_takes_clips_keys_and_a_timestep_for_each_token(exported):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    video = {"base_dim": 4, "z_dim": 48, "dim_mult": [1] * 4, "num_res_blocks": 1, "in_channels": 12, "patch_size": 2}
    video |= {"scale_factor_spatial": 16, "latents_mean": [0] * 48, "latents_std": [1] * 48}
    with seeding():
        parts = {
            "vae": diffusers.AutoencoderKLWan(**video).eval(),
            "image_encoder": transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**sizes)).eval(),
            "image_processor": transformers.CLIPImageProcessorPil(),
        }
    call = {"image": PICTURE, "num_frames": 5, "prompt_embeds": noise(1, 512, 48), "guidance_scale": 1}
    ours, theirs = (
        latents(bare_pipeline("WanImageToVideoPipeline", transformer=each, expand_timesteps=True, **parts), **call)
        for each in (loaded(exported, "wan from an image"), original("wan from an image"))
    )
    assert relative_error(ours, theirs) < LIMIT


def test_wan_takes_any_timesteps(exported):
    model, arguments = loaded_with_example(exported("wan from an image"))
    arguments["hidden_states"], theirs = noise(1, 48, 2, 4, 6), original("wan from an image")
    first_frame = torch.tensor([0.0, 500.0]).repeat_interleave(6)[None]
    calls = [arguments | {"timestep": each} for each in (first_frame, torch.tensor([500]), 70 * torch.arange(12)[None])]
    expected = [theirs(**call).sample for call in calls]
    assert max(relative_error(model(**call).sample, x) for call, x in zip(calls, expected, strict=True)) < LIMIT
    assert relative_error(expected[1], expected[0]) > 30 * LIMIT


def test_both_of_wan_22s_transformers_load_in_one_pipeline(exported):
    pipe, calls = pipeline("wan"), []
    pipe.transformer_2 = pipe.transformer
    pipe.register_to_config(boundary_ratio=0.5)
    expected = latents(pipe, prompt="a boat", num_frames=1, guidance_scale=1, max_sequence_length=8)
    for name in ("transformer", "transformer_2"):
        setattr(pipe, name, model := loaded(exported, "wan"))
        model.register_forward_hook(lambda *_, name=name: calls.append(name))
    found = latents(pipe, prompt="a boat", num_frames=1, guidance_scale=1, max_sequence_length=8)
    assert calls == ["transformer", "transformer_2"]
    assert relative_error(found, expected) < 0.02


def test_ip_adapters_are_loaded_scaled_and_unloaded_with_diffusers_calls(exported, tmp_path):
    plain = original("ip adapters", ip_adapters=0)
    adapters = [ip_adapter(plain, seed) for seed in range(2)]
    text = {"prompt_embeds": noise(1, 5, 48), "pooled_prompt_embeds": noise(1, 24), "num_images_per_prompt": 1}
    embeds = [noise(1, 3, 16), noise(1, 1, 24)]
    images = {"ip_adapter_image_embeds": embeds, "negative_ip_adapter_image_embeds": embeds}

    def results(transformer):
        pipe = bare_pipeline("FluxPipeline", transformer=transformer)
        pipe.load_ip_adapter(adapters, ["", ""], image_encoder_pretrained_model_name_or_path=None)
        yield latents(pipe, **text, **images)
        pipe.set_ip_adapter_scale([[0.2, 1.5], [0.7, 0.0]])
        yield latents(pipe, **text, **images)
        pipe.unload_ip_adapter()
        yield latents(pipe, **text)

    ours, expected = list(results(model := loaded(exported, "ip adapters"))), list(results(plain))
    assert max(map(relative_error, ours, expected)) < LIMIT
    assert min(relative_error(each, expected[0]) for each in expected[1:]) > 30 * LIMIT
    for other in (adapters[::-1], adapters[:1], [adapters[0], adapters[0]]):
        with pytest.raises(TrtAttnError, match="not the 2 that the bundle was exported with.*--ip-adapter FILE"):
            model._load_ip_adapter_weights(other)


def test_a_bundle_without_an_ip_adapter_says_how_to_add_one(shared_bundle, tmp_path):
    pipe = pipeline("flux1")
    save_file({"image_proj.proj.bias": torch.ones(1)}, tmp_path / "adapter.safetensors")
    pipe.transformer = trt_attn.load(shared_bundle, backend="ort-cpu")
    for call in (
        lambda: pipe.load_ip_adapter(tmp_path, "adapter.safetensors", image_encoder_pretrained_model_name_or_path=None),
        lambda: pipe.set_ip_adapter_scale(0.5),
        lambda: latents(pipe, prompt="a boat", ip_adapter_image_embeds=[noise(1, 1, 16)]),
    ):
        with pytest.raises(TrtAttnError, match="has no IP-Adapter.*--ip-adapter FILE"):
            call()


def test_reduxs_long_prompt_runs_or_gets_the_build_command(shared_fp32_bundle):
    from diffusers.pipelines.flux.modeling_flux import ReduxImageEncoder

    pipe = pipeline("flux1").to(torch.float32)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    with seeding():  # The published encoder also makes 27 x 27 tokens.
        encoder = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**sizes, image_size=54, patch_size=2))
        redux = diffusers.FluxPriorReduxPipeline(
            encoder.eval(),
            transformers.SiglipImageProcessorPil(size={"height": 54, "width": 54}),
            ReduxImageEncoder(8, 96),
            **{name: getattr(pipe, name) for name in ("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")},
        )
    prompt = redux(PICTURE, prompt="a boat")
    expected = latents(pipe, **prompt)
    pipe.transformer = trt_attn.load(shared_fp32_bundle, backend="ort-cpu")
    assert relative_error(latents(pipe, **prompt), expected) < LIMIT

    bounds = bounds_for(Bundle.open(shared_fp32_bundle), "64..128", None, None, None)
    ranges = {name: (low, high) for name, (low, _, high) in bounds.items()}
    pipe.transformer._step.limits = Limits(ranges, 16, "the engine", "Run: trt-attn build flux")
    with pytest.raises(TrtAttnError, match=r"prompt length is 1241.*build flux .*--text-tokens 1\.\.1241"):
        latents(pipe, **prompt)
