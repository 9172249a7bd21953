"""The two models that keep K and V between steps, in their real pipelines. Each has several graphs."""

import copy
import gc
import shutil
import weakref
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import trt_attn
from tests import tiny_pipelines
from tests.comparison.faults import change_weight, edited, failures
from tests.conftest import _once
from tests.exporter.test_lora import lora_for
from tests.tiny_pipelines import picture, run
from trt_attn import TrtAttnError
from trt_attn.exporter.pipeline import probes
from trt_attn.formats import repository
from trt_attn.formats.bundle import PYTORCH_WEIGHTS, Bundle
from trt_attn.serving.loras import DeployedLoras

pytestmark = pytest.mark.slow

THREE = {"image": [picture(96, 64, seed) for seed in range(3)], "num_inference_steps": 3}  # No export saw three.
_CHANGED = probes._changed


def all_layers(name):
    layers = tiny_pipelines.transformer(name).named_modules()
    return {path: tuple(layer.weight.shape) for path, layer in layers if isinstance(layer, nn.Linear)}


def exported(tmp_path_factory, name, **options):
    """`source` and `bundle`. Only a few of the export's runs are made, none with a batch, which halves the work."""

    def fewer(base):
        return {label: request for label, request in _CHANGED(base).items() if len(request.prompts) == 1}

    def make(folder):
        tiny_pipelines.save(name, folder / "source")
        for seed, lora in enumerate(("merged", "first", "second")):
            save_file(lora_for(all_layers(name), "transformer.", seed=seed), folder / f"{lora}.safetensors")
        merged = [(folder / "merged.safetensors", 0.5)] if options else None
        with mock.patch.object(probes, "_changed", fewer):
            trt_attn.export(folder / "source", folder / "bundle", lora=merged, **options)

    return _once(tmp_path_factory, f"{name}_with_cache", make)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return exported(tmp_path_factory, "qwen21", max_lora_rank=8)


@pytest.fixture(scope="module")
def klein(tmp_path_factory):
    return exported(tmp_path_factory, "klein_kv")


def pipelines(folder):
    """Ours, and diffusers' own with any merged LoRA fused by PEFT."""
    ours, theirs = trt_attn.load_pipeline(folder / "bundle", backend="ort-cpu"), tiny_pipelines.load(folder / "source")
    ours.set_progress_bar_config(disable=True)
    if Bundle.open(folder / "bundle").manifest.source.loras:
        theirs.load_lora_weights(folder / "merged.safetensors")
        theirs.fuse_lora(lora_scale=0.5)
        theirs.unload_lora_weights()
    return ours, theirs


def assert_same(name, ours, theirs, **changes):
    expected = run(name, theirs, output_type="latent", **changes)
    torch.testing.assert_close(run(name, ours, output_type="latent", **changes), expected, atol=2e-4, rtol=1e-4)
    return expected["images"]


@pytest.mark.parametrize(("name", "fixture"), [("qwen21", "qwen"), ("klein_kv", "klein")])
def test_each_image_equals_diffusers_and_keeps_nothing_of_the_last(name, fixture, request):
    ours, theirs = pipelines(request.getfixturevalue(fixture))
    caches = []

    def watch(_, __, call):
        caches.extend([weakref.ref(call["kv_cache"])] if call.get("kv_cache_mode") == "cached" else [])

    ours.transformer.register_forward_pre_hook(watch, with_kwargs=True)
    for changes in (THREE, {"image": picture(seed=7)}, {"image": picture(seed=8)}, {}):
        assert_same(name, ours, theirs, **changes)
    gc.collect()
    assert len(caches) >= 4 and not any(cache() for cache in caches)


def test_a_forecast_never_stands_in_for_the_step_that_fills_the_cache(klein):
    ours, theirs = pipelines(klein)
    ours.transformer.enable_cache(trt_attn.ForecastConfig(ratio=2))
    trt_attn.skipping.model.enable_forecast(theirs.transformer, trt_attn.ForecastConfig(ratio=2))
    calls = []
    with theirs.transformer.register_forward_pre_hook(lambda _, __, call: calls.append(call), with_kwargs=True):
        assert_same("klein_kv", ours, theirs, image=picture(), num_inference_steps=5)
    assert ours.transformer.step_cache.skipped == 2
    with torch.no_grad():  # In a loop of the user's own, the same first step comes again for the next image.
        first, second = (ours.transformer(**calls[0])[1] for _ in range(2))
    assert first is not second and second.get_single(0).k_ref is not None


def test_without_lora_inputs_a_lora_and_its_scale_are_refused(klein):
    ours, _ = pipelines(klein)
    with pytest.raises(TrtAttnError, match="no LoRA inputs, so it cannot honour load_lora_weights"):
        ours.load_lora_weights(klein / "first.safetensors")
    with pytest.raises(TrtAttnError, match="sets the LoRA scale 0.5, but a bundle's LoRAs are merged"):
        run("klein_kv", ours, attention_kwargs={"scale": 0.5})


def test_swapped_loras_reach_every_graph_and_the_layers_in_pytorch(qwen):
    ours, theirs = pipelines(qwen)
    edit = {"image": picture()}
    images = [assert_same("qwen21", ours, theirs, **edit)]
    for pipe in (ours, theirs):
        for name in ("first", "second"):
            pipe.load_lora_weights(qwen / f"{name}.safetensors", adapter_name=name)
        pipe.set_adapters(["first", "second"], [0.8, -0.5])
    images.append(assert_same("qwen21", ours, theirs, **edit))
    images.append(assert_same("qwen21", ours, theirs, **edit, attention_kwargs={"scale": 0.3}))
    with_loras = copy.deepcopy(ours.transformer)
    ours.unload_lora_weights()
    torch.testing.assert_close(
        run("qwen21", ours, output_type="latent", **edit)["images"], images[0], atol=2e-4, rtol=0
    )
    ours.transformer = with_loras
    assert_same("qwen21", ours, theirs, **edit)
    assert min((images[1] - other).abs().max() for other in images[::2]) > 0.01
    with pytest.raises(TrtAttnError, match="would need rank 9 in img_in, but the bundle takes 8"):
        ours.load_lora_weights(lora_for({"img_in": all_layers("qwen21")["img_in"]}, "transformer.", rank=9))


def test_a_deployed_lora_in_the_original_naming_equals_pefts(qwen, tmp_path):
    rows, columns = all_layers("qwen21")[f"{(mlp := 'transformer_blocks.1.img_mlp')}.proj"]
    down, up = (joined := lora_for({f"{mlp}.gate_up": (2 * rows, columns)}, "diffusion_model.")).values()
    outside = lora_for({"proj_out": all_layers("qwen21")["proj_out"]}, "diffusion_model.")
    save_file(joined | outside, tmp_path / "comfy.safetensors")
    options = {"runtime": "ort-cpu", "size": "64..128", "lora": f"ink={tmp_path / 'comfy.safetensors'}"}
    folder = trt_attn.deploy(qwen / "bundle", tmp_path / "repository", **options)
    ours, theirs = pipelines(qwen)
    stored = next(folder.rglob(repository.lora_file(folder, "ink").name)).parents[1]
    DeployedLoras(stored, ["ink"]).apply(ours.transformer, {"ink": 0.7})

    split = {key.replace("diffusion_model", "transformer"): x for key, x in outside.items()}
    for layer, half in zip(("gate_layer", "proj"), up.chunk(2), strict=True):
        split |= {f"transformer.{mlp}.{layer}.lora_A.weight": down, f"transformer.{mlp}.{layer}.lora_B.weight": half}
    theirs.load_lora_weights(split, adapter_name="ink")
    theirs.set_adapters("ink", 0.7)
    assert_same("qwen21", ours, theirs)


def test_compare_checks_every_graph_and_the_images(qwen):
    report = trt_attn.compare(qwen / "bundle", prompt="a red boat", size="64x96", steps=2, min_psnr=50)
    assert report.passed and report.complete and not any("would not show" in note for note in report.notes)
    assert {"transformer_blocks.1", "transformer#2.transformer_blocks.1", "img_in"} <= report.rows().keys()


def test_compare_names_a_wrong_layer_in_any_graph_or_in_pytorch(qwen, tmp_path):
    bundle = shutil.copytree(qwen / "bundle", tmp_path / "bundle", symlinks=True)
    with edited(Bundle.open(bundle).graphs()[1].path) as graph:  # Only the later steps add the cached V.
        cached = next(value for value in graph.inputs if value.name.endswith("1_layer_cache_v"))
        keys = next(value for value in graph.inputs if value.name.endswith("1_layer_cache_k"))
        for reader, index in list(cached.uses()):
            reader.replace_input_with(index, keys)
    with trt_attn.capture(pipe := pipelines(qwen)[1], tmp_path / "step.safetensors", step=1):
        run("qwen21", pipe, image=picture())
    assert trt_attn.compare(bundle).first_failure == "transformer#2.transformer_blocks.1"
    report = trt_attn.compare(bundle, inputs=tmp_path / "step.safetensors", layers="transformer_blocks.1")
    assert failures(report) == [("transformer_blocks.1", "block")]

    change_weight("transformer_blocks.0.img_mlp.out.weight", lambda weight: weight[3].neg_())(bundle)
    tensors = load_file(bundle / PYTORCH_WEIGHTS)
    save_file(tensors | {"proj_out.weight": tensors["proj_out.weight"].flip(0)}, bundle / PYTORCH_WEIGHTS)
    report = trt_attn.compare(bundle)
    assert report.first_failure == "transformer_blocks.0" and "img_mlp.out.weight, most in row 3" in report.remedy
    assert ("proj_out", "weights") in failures(report)
