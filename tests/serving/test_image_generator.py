"""`text_to_image`'s use of each pipeline, without a server."""

import io

import pytest
import torch

from tests.runtime.pipelines import pipeline
from tests.serving.client import png_of
from trt_attn import TrtAttnError
from trt_attn.backends.limits import Limits
from trt_attn.serving.image_generator import ImageGenerator


def generator_for(case, longest=60, max_steps=1, **settings):
    limits = Limits({"image_tokens": (1, 2), "text_tokens": (1, longest)}, 16, "it", "Use")
    pipe = pipeline(case) if isinstance(case, str) else case
    return ImageGenerator(pipe, limits, max_steps, **settings)


def shorten_template(pipe):
    """The real ones count the real tokenizers' tokens."""
    if hasattr(pipe, "system_message"):
        pipe.system_message = "short"
    if hasattr(pipe, "prompt_template_encode"):
        pipe.prompt_template_encode, pipe.prompt_template_encode_start_idx = "Describe: {}", 10


def png(generator, prompt, **settings):
    return png_of(generator, prompt, seed=1, **settings)


@pytest.mark.parametrize("case", ["flux1", "flux2 dev", "klein in fp16", "chroma", "qwen"])
def test_the_longest_prompt_is_read_to_its_end_and_guidance_counts(case):
    from PIL import Image

    generator = generator_for(case, max_sequence_length=60)
    shorten_template(generator.pipe)
    longest = b"a" * (60 - generator.traits.count_tokens(generator.pipe, ""))
    with pytest.raises(TrtAttnError, match="61 tokens"):
        generator.arguments_for(longest + b"a")
    seen, encoder = [], getattr(generator.pipe, "text_encoder_2", generator.pipe.text_encoder)
    encoder.register_forward_pre_hook(lambda _, args, kw: seen.append(kw.get("input_ids", *args)), with_kwargs=True)
    image = png(generator, longest[:-1] + b"~")
    assert generator.pipe.tokenizer.convert_tokens_to_ids("~") in seen[0]
    assert generator.pipe.tokenizer.pad_token_id not in seen[0]
    assert Image.open(io.BytesIO(image)).size == (32, 16)
    assert png(generator, b"a", guidance=1.0) != png(generator, b"a", guidance=9.0)


@pytest.mark.parametrize("case", ["flux1", "flux2 dev", "klein in fp16", "chroma", "qwen", "flux3"])
def test_a_limit_on_prompts_leaves_the_text_as_diffusers_encodes_it(case):
    generator, texts = generator_for(case, longest=30), []
    shorten_template(pipe := generator.pipe)

    def keep_text(_, __, given):
        texts.append(given["encoder_hidden_states"])
        raise KeyboardInterrupt

    with pipe.transformer.register_forward_pre_hook(keep_text, with_kwargs=True):
        with pytest.raises(KeyboardInterrupt):
            png(generator, b"a boat")
        with pytest.raises(KeyboardInterrupt):
            pipe(prompt="a boat", width=32, height=16)
    assert torch.equal(*texts)
    shortest, longest = generator.traits.padded_lengths(30)
    assert shortest <= texts[0].shape[1] <= longest


def test_a_step_distilled_model_gets_its_own_steps_and_guidance():
    def defaults(pipe, max_steps=100, **settings):
        arguments, _ = generator_for(pipe, max_steps=max_steps, **settings).arguments_for(b"a")
        return arguments["num_inference_steps"], arguments.get("guidance_scale")

    klein, flux = pipeline("klein in fp16"), pipeline("flux1")
    assert [defaults(klein), defaults(flux), defaults(flux, steps=8, guidance=2)] == [(50, None), (28, None), (8, 2)]
    klein.register_to_config(is_distilled=True)
    flux.transformer.register_to_config(guidance_embeds=False)
    assert [defaults(klein), defaults(flux), defaults(flux, max_steps=2)] == [(4, 1), (4, 1), (2, 1)]


def test_guidance_that_would_be_ignored_and_a_black_image_are_refused():
    generator = generator_for("klein in fp16")
    generator.pipe.register_to_config(is_distilled=True)
    with pytest.raises(TrtAttnError, match="distilled to take none"):
        generator.arguments_for(b"a", guidance=3.5)
    generator.pipe.transformer.proj_out.weight.fill_(float("inf"))
    with pytest.raises(TrtAttnError, match="not finite"):
        png(generator, b"a", guidance=1.0)
