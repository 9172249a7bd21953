"""Previews and kept embeddings, for each pipeline, without a server. Neither may change an image."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.serving.test_image_generator import generator_for, shorten_template
from trt_attn.serving.embeddings import PromptCache


@pytest.mark.parametrize("case", ["flux1", "klein in fp16", "chroma", "qwen", "flux3"])
def test_the_image_is_the_same_with_previews_and_kept_embeddings(case):
    generator, calls, previews = generator_for(case, max_steps=3, max_sequence_length=40), [], []
    shorten_template(pipe := generator.pipe)
    pipe.scheduler.register_to_config(stochastic_sampling=True)
    request = generator.arguments_for(b"a boat", steps=3, guidance=1, seed=1)
    expected = generator.generate(*request)

    PromptCache().install(pipe)
    for name in ("text_encoder", "transformer"):
        getattr(pipe, name).register_forward_hook(lambda *_, name=name: calls.append(name))
    assert np.array_equal(generator.generate(*request, 3, lambda *preview: previews.append(preview)), expected)
    assert np.array_equal(generator.generate(*request), expected)
    assert calls == ["text_encoder", *["transformer"] * 6]
    assert [(index, pixels.shape) for index, pixels in previews] == [(0, expected.shape), (1, expected.shape)]
    assert not np.array_equal(previews[0][1], previews[1][1])


class Encoder:
    calls = 0

    def encode_prompt(self, prompt, image=None, generator=None):
        self.calls += 1
        shade = image.getpixel((0, 0)) if image else 0
        return torch.full((2**14,), float(len(prompt) + 10 * shade + 100 * self.state)), None


@given(st.lists(st.tuples(st.sampled_from(["a", "ab"]), st.integers(0, 2), st.integers(0, 1)), max_size=30))
def test_embeddings_follow_the_prompt_the_image_and_the_loras_within_the_bound(requests):
    cache, pipe = PromptCache(most_bytes=4 * 2**17), Encoder()
    cache.install(pipe)
    for prompt, shade, state in requests:
        pipe.state = cache.encoder_state = state
        for _ in range(2):
            calls = pipe.calls
            embeddings, _ = pipe.encode_prompt(prompt, image=Image.new("L", (1, 1), shade))
            assert (embeddings == len(prompt) + 10 * shade + 100 * state).all()
            embeddings.zero_()
        assert pipe.calls == calls and cache.bytes <= 4 * 2**17
        pipe.encode_prompt(prompt, generator=(generator := torch.Generator()))
        pipe.encode_prompt(prompt, generator=generator)
        assert pipe.calls == calls + 2
