"""A transformer without fixed inputs, whose calls come from its pipeline or from a capture.

benchmarks/learned_pipelines.py judges twelve pipelines with all their components.
"""

import copy
import math
import shutil

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trt_attn
from tests import learned_pipelines as cases
from tests import tiny_pipelines
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from tests.seeded_models import seeding
from trt_attn import TrtAttnError
from trt_attn.exporter.learned_transformer import _unread_numbers
from trt_attn.exporter.pipeline.calls import Run
from trt_attn.exporter.pipeline.probes import Request, _changed
from trt_attn.exporter.pipeline.ranges import _from_differences
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.call_forms import call_form, what_is_new
from trt_attn.formats.captures import read_calls, stored_calls
from trt_attn.formats.guards import Guard, nearest_allowed
from trt_attn.formats.size_rules import SizeRule
from trt_attn.sizes import Size
from trt_attn.tools.bench import step

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """PixArt has no family. Only the transformer's weights are needed, as when the source is a Hub id."""
    return cases.save("pixart", tmp_path_factory.mktemp("pixart") / "pipeline")


@pytest.fixture(scope="module")
def bundle(source):
    bare = shutil.copytree(source, source.with_name("bare"))
    for part in ("text_encoder", "vae"):
        next((bare / part).glob("*.safetensors")).unlink()
    folder = trt_attn.export(bare, source.with_name("bundle"))
    shutil.copytree(source, bare, dirs_exist_ok=True)
    return folder


def test_it_draws_what_diffusers_draws_at_other_sizes_prompts_and_batches(source, bundle):
    assert max(cases.errors("pixart", source, bundle)) < 1e-4
    manifest = Bundle.open(bundle).manifest
    assert (manifest.fusion["FlashAttention"], manifest.fusion["left"], manifest.patch) == (4, {}, 16)


def test_a_call_that_the_pipeline_never_makes_is_right_or_refused_by_name(source, bundle):
    ours, call = trt_attn.load(bundle, backend="ort-cpu"), stored_calls(Bundle.open(bundle))[0]
    with torch.no_grad():
        torch.testing.assert_close(ours(**call).sample, tiny_pipelines.load(source).transformer(**call).sample)
    with pytest.raises(TrtAttnError, match="encoder_attention_mask.*--pipeline-arguments or --more-examples"):
        ours(**call | {"encoder_attention_mask": None})
    with pytest.raises(TrtAttnError, match="attention_mask is a Tensor, but was None"):
        ours(**call, attention_mask=torch.ones(2, 32))
    with pytest.raises(TrtAttnError, match="a hook on it would never run"):
        ours.transformer_blocks[0].ff.register_forward_hook(print)


def test_a_change_to_a_layer_inside_a_graph_is_refused(bundle):
    block = copy.deepcopy(trt_attn.load(bundle, backend="ort-cpu")).transformer_blocks[0]
    with pytest.raises(TrtAttnError, match="cannot honour a change of its layers' 'processor'"):
        block.attn1.set_processor(object())
    block.attn1.set_processor(type(block.attn1.processor)())  # This one does what the graph does.
    with pytest.raises(TrtAttnError, match="cannot honour a change of its layers' 'processor'"):
        block.attn1.set_processor(type("AttnProcessor2_0", (), {})())
    with pytest.raises(TrtAttnError, match="cannot honour a change of its layers' 'ff'"):
        block.ff = torch.nn.Identity()
    with pytest.raises(TrtAttnError, match="cannot honour a change of its layers' '1'"):
        del block.ff.net[1]


def test_a_mask_of_another_dtype_is_named():
    model, mask = torch.nn.Identity(), torch.ones(2)
    cause = what_is_new(call_form(model, {"mask": mask}), [call_form(model, {"mask": mask.bool()})])
    assert "mask is a Tensor, but was a Tensor of bool" in cause


def test_a_graph_takes_float64_positions_in_fp32_since_tensorrt_lacks_float64(tmp_path):
    pipe = tiny_pipelines.pipeline("minimax_h3", num_layers=1, num_refiner_layers=0)
    pipe.transformer.save_pretrained(tmp_path / "lone")
    with trt_attn.capture(pipe, tmp_path / "calls.safetensors", step="all"):
        tiny_pipelines.run("minimax_h3", pipe, width=32, num_inference_steps=2)
    call = next(read_calls(tmp_path / "calls.safetensors"))
    assert call["position_ids"].dtype == torch.float64
    folder = trt_attn.export(tmp_path / "lone", tmp_path / "bundle", more_examples=[call])
    assert Bundle.open(folder).manifest.inputs["position_ids"].dtype == "fp32"
    with torch.no_grad():
        actual, expected = (model(**call) for model in (trt_attn.load(folder, backend="ort-cpu"), pipe.transformer))
    torch.testing.assert_close(actual[0], expected[0], atol=1e-4, rtol=0)


def test_compare_allows_for_pytorchs_own_error_in_the_fp32_tables_of_a_bf16_model(tmp_path):
    sizes = {"num_attention_heads": 1, "cross_attention_dim": 64, "caption_channels": 8, "num_layers": 1}
    with seeding():
        diffusers.LTXVideoTransformer3DModel(in_channels=4, out_channels=4, **sizes).save_pretrained(tmp_path / "lone")
        call = {
            "hidden_states": torch.randn(1, 24, 4).bfloat16(),
            "encoder_hidden_states": torch.randn(1, 5, 8).bfloat16(),
            "encoder_attention_mask": None,
            "timestep": torch.tensor([500.0]),
            "video_coords": 20 * torch.rand(1, 3, 24),
        }
    folder = trt_attn.export(tmp_path / "lone", tmp_path / "bundle", dtype="bf16", more_examples=[call])
    assert trt_attn.compare(folder, backend="ort-cpu", layers="rope").passed


def test_it_builds_for_the_ranges_of_the_pipeline(source, bundle, tmp_path, monkeypatch):
    folder = shutil.copytree(bundle, tmp_path / "copy")
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
    trt_attn.build(folder, size="96x64", batch=1, text_tokens="1..32")
    pipe = tiny_pipelines.load(source)
    expected = cases.run("pixart", pipe)
    pipe.transformer = trt_attn.load(folder, backend="tensorrt")
    torch.testing.assert_close(cases.run("pixart", pipe), expected, atol=1e-4, rtol=0)
    with pytest.raises(TrtAttnError, match="batch is 4, but the engine .* covers 1..2. Build the bundle with a larger"):
        cases.run("pixart", pipe, prompt=["a", "b"])


def test_bench_times_the_pipelines_call(bundle):
    report = step.run(Bundle.open(bundle), "32x64", "cpu", quick=True, text_tokens=16)
    assert report.inputs["hidden_states"] == [2, 4, 8, 4]
    assert [row.name for row in report.rows] == ["diffusers eager", "ort-cpu"] and report.rows[1].difference < 1e-5


def test_mistakes_are_refused_before_the_work(source, tmp_path):
    lone = shutil.copytree(source / "transformer", tmp_path / "lone")
    for origin, options, message in [
        (lone, {}, "calls are learned from its pipeline. Add --pipeline"),
        (lone, {"pipeline": tmp_path}, "has no transformer/config.json"),
        (lone, {"more_examples": [{"hidden_states": torch.ones(1, 3)}]}, r"more_examples\[0\] does not fit this model"),
        (source, {"pipeline_arguments": "steps=3"}, "Cannot read --pipeline-arguments"),
        (source, {"pipeline_arguments": {"step": 3}}, "has step, which PixArtSigmaPipeline does not take"),
    ]:
        with pytest.raises(TrtAttnError, match=message):
            trt_attn.export(origin, tmp_path / "bundle", **options)
    assert not (tmp_path / "bundle").exists()


def test_a_lone_model_is_exported_from_a_capture_as_runs_of_blocks(tmp_path):
    pipe = tiny_pipelines.pipeline("z_image", n_refiner_layers=0)
    pipe.transformer.save_pretrained(tmp_path / "lone")
    with trt_attn.capture(pipe, tmp_path / "calls.safetensors", step="all"):
        cases.run("z_image", pipe)
        cases.run("z_image", pipe, height=128, prompt=["a", "b"])
    folder = trt_attn.export(tmp_path / "lone", tmp_path / "bundle", more_examples=[tmp_path / "calls.safetensors"])
    other = {"width": 224, "guidance_scale": 0.0}
    expected = cases.run("z_image", pipe, **other)
    pipe.transformer = trt_attn.load(folder, backend="ort-cpu")
    torch.testing.assert_close(cases.run("z_image", pipe, **other), expected, atol=1e-4, rtol=0)
    call = stored_calls(Bundle.open(folder))[0]
    with pytest.raises(TrtAttnError, match="controlnet_block_samples is a dict of 0, but was None"):
        pipe.transformer(**call, controlnet_block_samples={0: torch.zeros(1)})


def test_a_capture_keeps_what_a_cache_held_at_each_call(tmp_path):
    pipe = tiny_pipelines.pipeline("qwen21")
    with trt_attn.capture(pipe, tmp_path / "calls.safetensors", step="all"):
        tiny_pipelines.run("qwen21", pipe)
    first, second = read_calls(tmp_path / "calls.safetensors")
    assert first["kv_cache"].get_layer(1).k is None
    with torch.no_grad():
        pipe.transformer(**first)
    torch.testing.assert_close(second["kv_cache"].get_layer(1).get(), first["kv_cache"].get_layer(1).get())


def test_only_numbers_that_no_call_reads_are_left_free():
    class Model(torch.nn.Module):
        def forward(self, x, gain, kind, fps=24.0, rows=None):
            return x * 2 if isinstance(kind, int) and gain > 1 and rows is not None else x

    call = {"x": torch.ones(2), "gain": 2, "kind": 1, "rows": 3}
    assert _unread_numbers(Model(), [call]) == {"fps": 24.0, "rows": 3}


def up(number, multiple):
    return math.ceil(number / multiple) * multiple


# Dimensions of published models, from the batch, the area, the frames, the padded length and the prompt's own.
DIMENSIONS = [
    lambda batch, area, frames, padded, prompt: 2 * batch + 1,
    lambda batch, area, frames, padded, prompt: up(area / 256, 32) + up(prompt + 9, 32),
    lambda batch, area, frames, padded, prompt: area // 1024 * (frames // 8 + 1) + padded + 77,
    lambda batch, area, frames, padded, prompt: 4 * round(frames / 24 * 25) - 3,
    lambda batch, area, frames, padded, prompt: area // 1024 * (frames // 8 + 2) + round(frames / 0.6) + prompt,
    lambda batch, area, frames, padded, prompt: batch * (area // 256 + padded),
]


@given(st.sampled_from(DIMENSIONS), st.integers(1, 8), st.integers(8, 32), st.integers(2, 60), st.integers(256, 2048))
def test_a_range_covers_a_large_request_without_much_to_spare(dimension, batch, side, latents, text):
    base = Request(Size(64, 128), 17, 128)
    points = {}
    for label, (size, frames, padded, prompts) in {
        label: vars(request).values() for label, request in ({"base": base} | _changed(base)).items()
    }.items():
        run = Run(label, 0, len(prompts), size.height, size.width, frames, padded, max(prompts))
        points[label] = run, dimension(len(prompts), math.prod(size), frames, padded, max(prompts))
    asked = {"batch": batch, "area": (64 * side) ** 2, "frames": 8 * latents + 1, "text_tokens": text}
    rule = SizeRule(largest=[_from_differences(points)], low=1)
    needed = dimension(*asked.values(), text)
    assert needed <= rule.at(asked | {"height": 64 * side, "width": 64 * side}) <= 1.15 * needed + 64


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 900))
def test_a_shape_is_moved_to_where_the_guards_hold(rows, text, tokens):
    guards = [
        Guard.of("==", "tokens", Guard.of("+", "rows", "text")),
        Guard.of("==", Guard.of("%", "rows", 2), 0),
        Guard.of("<=", "text", 256),
    ]
    sizes = nearest_allowed(guards, {"rows": rows, "text": text, "tokens": tokens})
    assert all(guard.holds(sizes) for guard in guards)
    assert sizes["rows"] >= rows and sizes["text"] >= min(text, 256)
