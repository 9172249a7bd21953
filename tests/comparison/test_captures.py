from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn
from torch.utils._pytree import tree_flatten

import trt_attn
from tests.comparison import faults
from tests.comparison.faults import ATTN
from tests.runtime import pipelines
from trt_attn import TrtAttnError
from trt_attn.formats.captures import read_capture

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pipeline():
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline

    from tests.seeded_models import seeded_flux

    pipeline = FluxPipeline(FlowMatchEulerDiscreteScheduler(), None, None, None, None, None, seeded_flux())
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def generate(pipeline, **options):
    """Two images, with true guidance, which calls the transformer twice in each step."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"prompt_embeds": (2, 9, 96), "pooled_prompt_embeds": (2, 48)}
    prompts = {
        sign + name: torch.randn(shape, generator=generator).bfloat16()
        for sign in ("", "negative_")
        for name, shape in shapes.items()
    }
    settings = {"height": 48, "width": 64, "num_inference_steps": 3, "true_cfg_scale": 2.0, "output_type": "latent"}
    return pipeline(**prompts, **settings, generator=generator, **options).images, prompts


def replay(bundle, file, **options):
    return trt_attn.compare(bundle, backend="ort-cpu", inputs=file, **options)


def test_a_real_step_is_saved_and_replayed(pipeline, bundle, tmp_path):
    from polygraphy.json import load_json

    latents = []
    expected, prompts = generate(pipeline, callback_on_step_end=lambda *step: latents.append(step[3]["latents"]) or {})
    with trt_attn.capture(pipeline, file := tmp_path / "step é.safetensors", step=2):
        assert torch.equal(generate(pipeline)[0], expected)
    assert not pipeline.transformer._forward_pre_hooks

    report = replay(bundle, file, save_inputs=tmp_path / "inputs.json")
    assert report.passed and report.size == "12 image tokens from step é.safetensors"
    (used,) = load_json(str(tmp_path / "inputs.json"))
    assert torch.equal(used["hidden_states"], latents[1].float())
    assert torch.equal(used["encoder_hidden_states"], prompts["prompt_embeds"].float())
    faults.swap_inputs((1, 2))(bundle)
    assert replay(bundle, file).first_failure == ATTN


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_states": None}, "does not fit this bundle.*hidden_states is missing"),
        ({"guidance": None}, "does not fit this bundle.*guidance is missing"),
        ({"encoder_hidden_states": torch.ones(2, 9, 4096)}, r"has the shape \[2, 9, 4096\]"),
        ({"img_ids": torch.ones(5, 3)}, "img_ids has image_tokens = 5"),
        ({"attention_mask": torch.ones(2, 21)}, "cannot honour attention_mask"),
        ({"pooled_projections": torch.full((2, 48), torch.nan)}, "pooled_projections is not finite.*earlier step"),
    ],
)
def test_inputs_that_the_graph_cannot_take_are_refused(pipeline, shared_bundle, tmp_path, change, message):
    with trt_attn.capture(pipeline, file := tmp_path / "step"):
        generate(pipeline)
    arguments = read_capture(file) | change
    with trt_attn.capture(module := Anything(), file):
        module(**arguments)
    with pytest.raises(TrtAttnError, match=message):
        replay(shared_bundle, file)


@pytest.mark.parametrize("case", ["flux2 dev", "chroma", "qwen", "wan"])
def test_one_prompt_replays_in_each_family(exported, tmp_path, case):
    """Qwen-Image's pipeline then passes no mask."""
    pipe = pipelines.pipeline(case)
    settings = {"width": 32, "height": 32, "num_inference_steps": 2, "max_sequence_length": 24, "output_type": "latent"}
    with trt_attn.capture(pipe, tmp_path / "step", step=1):
        pipe(prompt="a red boat", **settings | ({"num_frames": 5} if case == "wan" else {}))
    assert replay(exported(case).path, tmp_path / "step").passed


def test_steps_count_on_into_a_second_transformer(tmp_path, caplog):
    pipe = SimpleNamespace(transformer=Anything(), transformer_2=Anything())
    with trt_attn.capture(pipe, tmp_path / "step", step=2):
        for step, module in enumerate([pipe.transformer] + [pipe.transformer_2] * 3):
            module(torch.tensor([step]))
    assert read_capture(tmp_path / "step")["timestep"] == 2
    assert "Step 2 ran on transformer_2" in caplog.text


def test_a_step_that_never_comes_is_an_error(pipeline, tmp_path):
    with pytest.raises(TrtAttnError, match="ran 3 steps"), trt_attn.capture(pipeline, tmp_path / "step", step=3):
        generate(pipeline)
    assert not list(tmp_path.iterdir())


class Anything(nn.Module):
    def forward(self, timestep, **_):
        pass


leaves = st.none() | st.booleans() | st.integers() | st.text() | st.integers(0, 3).map(lambda n: torch.ones(n, 2).T)
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(".0a", max_size=3), inner),
    max_leaves=8,
)


@given(values)
def test_any_arguments_come_back_as_they_were(tmp_path_factory, value):
    file, module = tmp_path_factory.mktemp("capture") / "step", Anything()
    with trt_attn.capture(module, file):
        module(torch.ones(1), value=value)
    (before, layout), (after, same_layout) = map(tree_flatten, (value, read_capture(file)["value"]))
    assert (layout, list(map(repr, before))) == (same_layout, list(map(repr, after)))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: None, "is not a file of captured inputs.*trt_attn.capture"),
        (lambda file: file.write_text("[{}]"), "is damaged"),
        (lambda file: save_file({"a": torch.ones(1)}, file), "holds other tensors"),
        (lambda file: save_file({}, file, {"format": "trt-attn-capture", "format_version": "2"}), "Upgrade trt-attn"),
    ],
)
def test_another_file_is_refused(shared_bundle, tmp_path, write, message):
    write(tmp_path / "file")
    with pytest.raises(TrtAttnError, match=message):
        replay(shared_bundle, tmp_path / "file")
