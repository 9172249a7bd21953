"""`text_to_image`'s use of each pipeline, without a server."""

import io

import pytest

from tests.runtime.pipelines import pipeline
from trt_attn import TrtAttnError
from trt_attn.backends.limits import Limits
from trt_attn.serving.image_generator import ImageGenerator


def generator_for(case):
    limits = Limits({"image_tokens": (1, 2), "text_tokens": (1, 60)}, 16, "it", "Use")
    return ImageGenerator(pipeline(case), limits, max_steps=1)


def png(generator, prompt, **settings):
    return generator.generate(*generator.arguments_for(prompt, seed=1, **settings))


@pytest.mark.parametrize("case", ["flux1", "flux2 dev", "klein in fp16", "chroma", "qwen"])
def test_the_longest_prompt_is_read_to_its_end_and_guidance_counts(case):
    from PIL import Image

    generator = generator_for(case)
    if case == "flux2 dev":
        generator.pipe.system_message = "short"
    if case == "qwen":  # These count the real tokenizer's tokens.
        generator.pipe.prompt_template_encode, generator.pipe.prompt_template_encode_start_idx = "Describe: {}", 10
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


def test_guidance_that_would_be_ignored_and_a_black_image_are_refused():
    generator = generator_for("klein in fp16")
    generator.pipe.register_to_config(is_distilled=True)
    with pytest.raises(TrtAttnError, match="distilled to take none"):
        generator.arguments_for(b"a", guidance=3.5)
    generator.pipe.transformer.proj_out.weight.fill_(float("inf"))
    with pytest.raises(TrtAttnError, match="not finite"):
        png(generator, b"a", guidance=1.0)
