"""FLUX.3 in its modular pipelines, with and without reference images."""

import numpy as np
import PIL.Image
import pytest
import torch
from diffusers import FirstBlockCacheConfig

import trt_attn
from tests.exporter.models import CASES, seeded
from tests.runtime.pipelines import flux3_pipeline
from tests.runtime.test_load import loaded_with_example
from trt_attn import TrtAttnError
from trt_attn.families.pipelines import default_steps, run_seeded
from trt_attn.ops.accuracy import relative_error

pytestmark = pytest.mark.slow


PICTURE = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8))
CALL = {"prompt": "a red boat", "width": 64, "height": 64, "num_inference_steps": 2}


def latents(pipe, transformer, **extra):
    pipe.update_components(transformer=transformer)
    return pipe(**CALL | extra, generator=torch.Generator().manual_seed(0), output="latents")


def original():
    return seeded("flux3", **CASES["flux3"][1])


def without_reference(arguments):
    return {name: x for name, x in arguments.items() if not name.startswith("image_cond")}


def test_one_bundle_takes_any_number_of_references(exported):
    pipe, ours = flux3_pipeline(), trt_attn.load(exported("flux3").path, backend="ort-cpu")
    calls = {}, {"image": PICTURE}, {"image": [PICTURE, PICTURE.rotate(180)]}
    expected = [latents(pipe, original(), **each) for each in calls]
    for index, each in enumerate(calls):
        errors = [relative_error(latents(pipe, ours, **each), right) for right in expected]
        assert errors.pop(index) < min(0.02, min(errors) / 3)


def test_a_lora_in_the_original_naming_is_swapped_in_as_peft_applies_it(exported):
    layers = ("txt_mode_blocks.0.v_proj", "content_mode_blocks.image.0.attn_out", "single_blocks.1.v_proj")
    generator, results = torch.Generator().manual_seed(0), []
    lora = {
        f"diffusion_model.{layer}.lora_{side}.weight": torch.randn(shape, generator=generator) / 4
        for layer in layers
        for side, shape in (("A", (4, 128)), ("B", (128, 4)))
    }
    for transformer in (original(), trt_attn.load(exported("flux3").path, backend="ort-cpu")):
        (pipe := flux3_pipeline(transformer)).load_lora_weights(dict(lora))
        results.append(latents(pipe, transformer))
    assert 5 * relative_error(*results) < relative_error(latents(pipe, original()), results[0])


@pytest.mark.parametrize("references", [True, False])
def test_a_skipped_step_adds_what_the_later_blocks_added_before(exported, references):
    """diffusers has no cache for this class, so its arithmetic is done here on the PyTorch model."""
    model, first = loaded_with_example(exported("flux3"))
    first = first if references else without_reference(first)
    second = first | {"hidden_states": first["hidden_states"] + first["hidden_states"].flip(1) / 2}
    second["timestep"] = first["timestep"] / 2
    theirs, seen = original(), []
    theirs.mode_blocks["image"][0].register_forward_hook(lambda _, __, output: seen.append(output))
    theirs.norm_out.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    _, uncached = theirs(**first), theirs(**second).sample
    early, (late, _), new_early, (_, temb) = seen
    expected = theirs.proj_out(theirs.norm_out(new_early + (late - early), temb))

    model.enable_cache(FirstBlockCacheConfig(threshold=100))
    _, found = model(**first), model(**second).sample
    assert model.step_cache.skipped == 1
    assert 3 * relative_error(found, expected) < relative_error(uncached, expected)


def test_compare_runs_the_modular_pipeline_on_a_capture_without_references(exported, tmp_path):
    pipe = flux3_pipeline()
    pipe.save_pretrained(str(tmp_path / "pipeline"))
    with trt_attn.capture(pipe, tmp_path / "capture"):
        run_seeded(pipe, CALL, 0)
    images = {"prompt": "a boat", "steps": 2, "size": 64, "min_psnr": 30, "pipeline": tmp_path / "pipeline"}
    report = trt_attn.compare(exported("flux3").path, backend="ort-cpu", inputs=tmp_path / "capture", **images)
    assert report.passed
    assert len(report.images[0].drift) == 2
    assert "were not checked: 1, such as mode_blocks.image_cond.0." in " ".join(report.notes)
    assert "single_transformer_blocks.1" in {layer.path for layer in report.layers}


def test_guidance_holds_for_one_call():
    pipe = flux3_pipeline(seeded("flux3", flow_map=False, **CASES["flux3"][1]))
    usual, unguided, again = (run_seeded(pipe, CALL | each, 0) for each in ({}, {"guidance_scale": 1}, {}))
    assert (usual == again).all() and (usual != unguided).any()
    assert (default_steps(pipe), default_steps(flux3_pipeline())) == (50, 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_cond_hidden_states": torch.ones(1, 1, 128)}, "image_cond_hidden_states has one token"),
        ({"image_cond_ids": None}, "image_cond_ids is missing"),
        ({"image_cond_hidden_states": None}, "image_cond_hidden_states is missing"),
        ({"target_timestep": None}, "target_timestep is missing"),
        ({"target_timestep": 0.0}, "target_timestep is float, expected a tensor"),
    ],
)
def test_a_call_that_the_graph_cannot_take_is_refused(exported, change, message):
    model, arguments = loaded_with_example(exported("flux3"))
    with pytest.raises(TrtAttnError, match=message):
        model(**arguments | change)
