"""What the families whose calls are learned declare of their pipelines, against the pipelines themselves."""

import inspect
from contextlib import suppress
from functools import cache

import diffusers
import pytest

from tests import tiny_pipelines
from trt_attn import TrtAttnError
from trt_attn.families import family_for, pipeline_for
from trt_attn.sizes import Size

pipeline = cache(tiny_pipelines.pipeline)
PROMPT = "a red boat on a lake"


class Seen(Exception):
    pass


def first_call(name, module, **keywords):
    """The arguments, by name, of the first call of the pipeline's `module`."""
    pipe, seen = pipeline(name), {}

    def stop(model, args, kwargs):
        seen.update(dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs)
        raise Seen

    with getattr(pipe, module).register_forward_pre_hook(stop, with_kwargs=True), suppress(Seen):
        tiny_pipelines.run(name, pipe, **{"prompt": PROMPT} | keywords)
    return seen


def facts_of(pipe):
    facts = pipeline_for(type(pipe).__name__)
    assert facts in family_for({"_class_name": type(pipe.transformer).__name__}).pipelines.values()
    return facts


@pytest.mark.parametrize(
    ("name", "module", "count"),
    [
        ("z_image", "transformer", lambda call: len(call["cap_feats"][0])),
        ("qwen21", "transformer", lambda call: call["encoder_hidden_states"].shape[1]),
        ("sd3", "text_encoder_3", lambda call: call["input_ids"].count_nonzero()),
        ("ltx2", "text_encoder", lambda call: call["attention_mask"].sum()),
        ("minimax_h3", "transformer", lambda call: len(call["text_indices"])),
        ("hunyuan_video15", "transformer", lambda call: call["encoder_attention_mask"].sum()),
        ("wan_vace", "text_encoder", lambda call: call["attention_mask"].sum()),
    ],
)
def test_a_prompt_has_the_tokens_that_the_model_gets(name, module, count):
    pipe = pipeline(name)
    facts = facts_of(pipe)
    room = {"max_sequence_length": 64} if "max_sequence_length" in tiny_pipelines.CALLS[name] else {}
    assert facts.count_tokens(pipe, PROMPT) == count(first_call(name, module, **room))
    if default := inspect.signature(pipe.__call__).parameters.get("max_sequence_length"):
        assert facts.max_sequence_length == default.default


def test_krea2_cuts_off_a_prompt_exactly_when_it_has_more_tokens_than_that():
    pipe = pipeline("krea2")
    count = facts_of(pipe).count_tokens(pipe, PROMPT)
    calls = [first_call("krea2", "text_encoder", max_sequence_length=length) for length in (64, count, count - 1)]
    whole, just, cut = (call["attention_mask"].sum() for call in calls)
    assert whole == just == cut + 1


def test_qwen21_counts_its_reference_images():
    pipe, sizes = pipeline("qwen21"), [Size(64, 64), Size(96, 48)]
    editing = facts_of(pipe).editing
    images = [tiny_pipelines.picture(*size) for size in sizes]
    call = first_call("qwen21", "text_encoder", image=images, output_resolution=1024)
    assert editing.count_tokens(pipe, PROMPT, sizes) == call["input_ids"].shape[1] - pipe._drop_idx
    assert editing.references(sizes) == [Size(16 * width, 16 * height) for _, height, width in call["image_grid_thw"]]


def test_sd3_without_t5_refuses_a_prompt_that_clip_would_cut_off():
    pipe = tiny_pipelines.pipeline("sd3")
    pipe.register_modules(tokenizer_3=None, text_encoder_3=None)
    assert facts_of(pipe).count_tokens(pipe, "a" * 76) == 77
    with pytest.raises(TrtAttnError, match="78 tokens; with no T5, shorten it to 77"):
        facts_of(pipe).count_tokens(pipe, "a" * 77)


def model_calls(pipe, steps=None):
    """The samples that the transformer computes for one image, at the model's own settings."""
    facts, samples = facts_of(pipe), []
    steps = steps or facts.default_steps(pipe, {})
    arguments = facts.arguments(pipe, "boat", Size(32, 32), steps, 32, facts.default_guidance(pipe, {}))
    with pipe.transformer.register_forward_hook(lambda _, args, output: samples.append(len(output[0]))):
        pipe(**arguments, output_type="latent")
    return sum(samples)


def test_distilled_models_take_their_own_steps_and_no_guidance():
    z_image, krea2, qwen21 = map(tiny_pipelines.pipeline, ("z_image", "krea2", "qwen21"))
    assert model_calls(z_image) == 8
    z_image.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0)
    assert (facts_of(z_image).default_steps(z_image, {}), model_calls(z_image, steps=2)) == (50, 4)

    assert (facts_of(krea2).default_steps(krea2, {}), model_calls(krea2, steps=2)) == (28, 4)
    krea2.register_to_config(is_distilled=True)
    assert model_calls(krea2) == 8

    assert (facts_of(qwen21).default_steps(qwen21, {}), model_calls(qwen21, steps=2)) == (40, 2)
    qwen21.register_to_config(sample_sigmas=[1.0, 0.9, 0.5])
    assert (model_calls(qwen21), model_calls(qwen21, steps=2)) == (3, 2)
