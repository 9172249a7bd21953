"""`load` in the stock diffusers pipelines."""

import logging
import shutil

import numpy as np
import pytest
import torch

import trt_attn
from tests.exporter.models import CASES, seeded
from tests.runtime.pipelines import feed_for, pipeline
from trt_attn import TrtAttnError
from trt_attn.backends import memory
from trt_attn.families import family_for
from trt_attn.formats.bundle import Bundle
from trt_attn.ops.accuracy import relative_error
from trt_attn.plugins.cuda import device
from trt_attn.sizes import Size

pytestmark = pytest.mark.slow


EXTRA = {
    "flux1": {"negative_prompt": "fog", "true_cfg_scale": 2.0, "num_images_per_prompt": 2},
    "flux2 dev": {},
    "klein in fp16": {},
    "chroma": {},
    "qwen": {"negative_prompt": "thick fog"},
    "wan": {"num_frames": 5},
}


def paint(pipe, **extra):
    settings = {"width": 64, "height": 48, "num_inference_steps": 3, "max_sequence_length": 24, "output_type": "np"}
    images = pipe(prompt="a red boat", generator=torch.Generator().manual_seed(1), **settings | extra)[0]
    return torch.from_numpy(np.asarray(images)) - 0.5


@pytest.fixture(scope="module")
def model(shared_bundle):
    return trt_attn.load(shared_bundle, backend="ort-cpu")


@pytest.fixture
def feed(shared_bundle):
    return feed_for(Bundle.open(shared_bundle).manifest.inputs, batch=2)


@pytest.mark.parametrize("case", EXTRA)
def test_the_image_is_as_close_to_exact_as_pytorchs(exported, shared_bundle, case):
    pipe = pipeline(case)
    original, theirs = pipe.transformer, paint(pipe, **EXTRA[case])
    pipe.transformer = stand_in = trt_attn.load(shared_bundle if case == "flux1" else exported(case).path, device="cpu")
    ours, dtype = paint(pipe, **EXTRA[case]), stand_in.dtype
    assert sum(weight.numel() for weight in stand_in.parameters()) == 0

    def in_fp32(gain, **arguments):
        for name in ("hidden_states", "encoder_hidden_states", "pooled_projections", "attention_mask"):
            arguments |= {name: arguments[name].float()} if name in arguments else {}
        if case != "wan":  # diffusers rounds the timestep once more after scaling it, which is no error of the model's.
            arguments["timestep"] = (
                (arguments["timestep"] * 1000).float() / 1000 if case != "qwen" else arguments["timestep"]
            )
        if arguments.get("guidance") is not None:
            arguments["guidance"] = (arguments["guidance"].to(dtype) * 1000).float() / 1000
        return (gain * original.float()(**arguments)[0].to(dtype),)

    stand_in.forward = lambda **arguments: in_fp32(1, **arguments)
    exact = paint(pipe, **EXTRA[case])
    stand_in.forward = lambda **arguments: in_fp32(0.5, **arguments)
    allowed = 2 * relative_error(theirs, exact)
    assert relative_error(ours, exact) <= allowed < relative_error(paint(pipe, **EXTRA[case]), exact)


def test_from_pretrained_needs_no_transformer_weights_and_fp32_gives_pytorchs_pixels(
    shared_pipeline, shared_fp32_bundle, tmp_path
):
    from diffusers import FluxPipeline

    folder = shutil.copytree(shared_pipeline, tmp_path / "pipeline", ignore=shutil.ignore_patterns("transformer"))
    ours = FluxPipeline.from_pretrained(
        folder, transformer=trt_attn.load(shared_fp32_bundle, device="cpu"), dtype=torch.float32
    )
    theirs = FluxPipeline.from_pretrained(shared_pipeline, dtype=torch.float32)
    assert (paint(ours.to("cpu", torch.float32)) - paint(theirs)).abs().max() < 0.1 / 255
    with pytest.raises(TrtAttnError, match="The bundle is fp32, and cannot become bf16"):
        ours.to(torch.bfloat16)


def test_it_says_which_backend_it_took_and_why(shared_bundle, monkeypatch, caplog):
    monkeypatch.setattr(device, "gpus", tuple)
    with caplog.at_level(logging.WARNING):
        assert trt_attn.load(shared_bundle).backend == "ort-cpu"
    assert "on ort-cpu (cpu). Cannot use tensorrt or ort-cuda: no NVIDIA GPU was found" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tensorrt"}, "Cannot use tensorrt: no NVIDIA GPU"),
        ({"backend": "ort-cuda"}, "Cannot use ort-cuda: no NVIDIA GPU"),
        ({"cuda_graph": True}, "Cannot use tensorrt: no NVIDIA GPU"),
        ({"device": "cuda"}, "Cannot use ort-cpu: the device is cuda"),
        ({"backend": "ort-cpu", "cuda_graph": True}, "cuda_graph is for the tensorrt backend"),
        ({"backend": "onnx"}, "Unknown backend 'onnx'"),
        ({"device": "gpu"}, "Cannot read the device 'gpu'"),
        ({"backend": "ort-cpu"}, "needs about .* GiB of memory"),
    ],
)
def test_what_is_asked_for_and_unavailable_is_an_error(shared_bundle, monkeypatch, options, message):
    monkeypatch.setattr(device, "gpus", tuple)
    monkeypatch.setattr(memory, "available_memory", lambda: 1000)
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.load(shared_bundle, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"joint_attention_kwargs": {"scale": 0.5}}, "LoRA scale 0.5.*--lora FILE:0.5"),
        ({"joint_attention_kwargs": {"ip_adapter_image_embeds": [1]}}, "cannot honour joint.*ip_adapter_image_embeds"),
        ({"controlnet_block_samples": [torch.ones(2, 16, 256)]}, "--controlnet 1,0, but the bundle has none"),
        ({"attention_mask": torch.ones(2)}, "unexpected keyword argument 'attention_mask'"),
        ({"guidance": None}, "guidance is missing"),
        ({"guidance": 3.5}, "guidance is float, expected a tensor"),
        ({"encoder_hidden_states": None}, "encoder_hidden_states is NoneType"),
        ({"hidden_states": torch.ones(2, 16, 64)}, "hidden_states is fp32, expected bf16"),
        ({"hidden_states": torch.ones(2, 16, 64, requires_grad=True)}, "requires a gradient"),
        ({"hidden_states": torch.ones(2, 16, 32).bfloat16()}, r"\[2, 16, 32\], expected \[batch, image_tokens, 64\]"),
        ({"txt_ids": torch.ones(0, 3)}, "not empty"),
        ({"img_ids": torch.ones(15, 3), "txt_ids": torch.ones(8, 3)}, "img_ids has image_tokens = 15, but hidden.* 16"),
    ],
)
def test_an_argument_that_the_graph_cannot_honour_is_refused(model, feed, change, message):
    with pytest.raises(TrtAttnError, match=message):
        model(**feed | change)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("flux2 dev", {"kv_cache_mode": "extract"}, "cannot honour kv_cache_mode"),
        ("klein in fp16", {"guidance": torch.ones(1)}, "cannot honour guidance"),
        ("chroma", {"controlnet_block_samples": [torch.ones(1)]}, "cannot honour controlnet_block_samples"),
        ("chroma", {"attention_mask": torch.ones(1, 5).bfloat16()}, "tokens = 5, but the text with the image has 9"),
        ("qwen", {"additional_t_cond": torch.ones(1)}, "cannot honour additional_t_cond"),
        ("wan", {"encoder_hidden_states_image": torch.ones(1)}, "cannot honour encoder_hidden_states_image"),
        ("wan", {"hidden_states": torch.ones(1, 16, 1, 3, 4).bfloat16()}, "latent_height = 3, expected an even"),
        ("fill with controlnet", {"controlnet_blocks_repeat": True}, "2,1,repeat, but the bundle has --controlnet 2,1"),
    ],
)
def test_each_family_refuses_its_own(exported, case, change, message):
    model, arguments = loaded_with_example(exported(case))
    with pytest.raises(TrtAttnError, match=message):
        model(**arguments | change)


def loaded_with_example(bundle):
    model = trt_attn.load(bundle.path, backend="ort-cpu")
    family = family_for(bundle.manifest.source.config, bundle.manifest.options.controlnet)

    def narrow(value):
        if isinstance(value, list):
            return list(map(narrow, value))
        return value.to(model.dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    return model, {name: narrow(x) for name, x in family.example_inputs(Size(32, 32), 1, 5, torch.Generator()).items()}


def test_a_controlnet_bundle_also_runs_without_residuals(exported):
    model, arguments = loaded_with_example(exported("fill with controlnet"))
    plain = {name: x for name, x in arguments.items() if "controlnet" not in name}
    original = seeded("flux1", **CASES["fill with controlnet"][1])
    for each in (arguments, plain):
        assert relative_error(model(**each).sample, original(**each).sample) < 0.02
    assert relative_error(model(**plain).sample, model(**arguments).sample) > 0.1


def test_harmless_forms_of_a_call_give_the_same_bits(model, feed):
    feed["guidance"][:] = 3
    expected = model(**feed).sample
    other = {"guidance": torch.tensor([3]), "img_ids": feed["img_ids"][None], "joint_attention_kwargs": {"scale": 1.0}}
    rest = {name: x for name, x in (feed | other).items() if name != "hidden_states"}
    (sample,) = model(feed["hidden_states"].mT.contiguous().mT, **rest, return_dict=False)
    assert torch.equal(sample, expected)


def test_a_lora_cannot_be_loaded_into_it(model):
    pipe = pipeline("flux1")
    pipe.transformer = model
    lora = {f"transformer.transformer_blocks.0.attn.to_q.lora_{x}.weight": torch.ones(256, 256) for x in "AB"}
    with pytest.raises(TrtAttnError, match="has no LoRA inputs.*--max-lora-rank.*--lora FILE"):
        pipe.load_lora_weights(lora)
    pipe.unload_lora_weights()


def test_it_passes_to_another_pipeline(model):
    from diffusers import FluxImg2ImgPipeline

    pipe = pipeline("flux1")
    pipe.transformer = model
    assert FluxImg2ImgPipeline.from_pipe(pipe, transformer=model, dtype=torch.bfloat16).transformer is model


def test_offloading_hooks_leave_it_working(shared_bundle, feed):
    from accelerate import cpu_offload_with_hook

    model = trt_attn.load(shared_bundle, backend="ort-cpu")
    expected = model(**feed).sample
    model, hook = cpu_offload_with_hook(model, "cpu")
    hook.offload()
    assert torch.equal(model(**feed).sample, expected)
