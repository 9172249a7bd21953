"""A model of diffusers or transformers loads as its own class, around graphs."""

import copy
import shutil

import diffusers
import pytest
import torch
import transformers
from peft import LoraConfig, inject_adapter_in_model

import trt_attn
from tests.runtime.pipelines import bare_pipeline
from trt_attn import TrtAttnError
from trt_attn.exporter.checkpoint.component import open_component
from trt_attn.exporter.component import write_component
from trt_attn.exporter.component.frame_calls import frame_calls
from trt_attn.families.weightless import weightless_model
from trt_attn.formats.bundle import PYTORCH_WEIGHTS, Bundle
from trt_attn.ops.accuracy import relative_error

pytestmark = pytest.mark.slow


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture(scope="module")
def vae():
    torch.manual_seed(0)
    sizes = {"base_dim": 4, "z_dim": 2, "dim_mult": [1, 1], "num_res_blocks": 0, "temperal_downsample": [True]}
    return diffusers.AutoencoderKLWan(**sizes).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def vae_bundle(vae, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vae")
    calls = frame_calls(vae.decoder, [{"x": randn(1, 2, 1, 4, 6)}], ())
    write_component(vae, {"decoder": [((), call) for call in calls]}, folder)
    return folder


def test_a_video_vae_runs_its_own_frame_loop_around_the_decoders_graphs(vae, vae_bundle):
    loaded = trt_attn.load(vae_bundle, backend="ort-cpu")
    assert isinstance(loaded, diffusers.AutoencoderKLWan) and len(Bundle.open(vae_bundle).graphs()) == 3
    assert (loaded.config.z_dim, loaded.dtype, loaded.device.type) == (2, torch.float32, "cpu")
    assert not any(x.numel() for x in loaded.decoder.parameters())
    latents = randn(1, 2, 5, 4, 6)
    for model in (loaded, copy.deepcopy(loaded).to("cpu", torch.float32)):
        torch.testing.assert_close(model.decode(latents).sample, vae.decode(latents).sample, atol=1e-4, rtol=0)
    with pytest.raises(TrtAttnError, match="keeps AutoencoderKLWan in PyTorch, around graphs for its decoder"):
        Bundle.open(vae_bundle).require_single_graph("Triton")


def test_what_would_change_or_bypass_the_graph_is_refused(vae_bundle):
    loaded = trt_attn.load(vae_bundle, backend="ort-cpu")
    with pytest.raises(TrtAttnError, match="The bundle is fp32, and cannot become fp16"):
        loaded.half()
    assert loaded.post_quant_conv.weight.dtype == torch.float32
    with pytest.raises(TrtAttnError, match="decoder.conv_in is part of a bundle's graph"):
        loaded.decoder.conv_in(randn(1, 2, 1, 4, 6))
    with pytest.raises(TrtAttnError, match="has no PyTorch blocks for LayerwiseCastingHook"):
        diffusers.hooks.apply_layerwise_casting_hook(loaded.decoder.mid_block, torch.float16, torch.float32, False)
    with pytest.raises(ValueError, match="is not supported"):
        inject_adapter_in_model(LoraConfig(target_modules=["to_qkv"]), loaded.decoder)


def test_changed_pytorch_weights_are_refused(vae_bundle, tmp_path):
    file = shutil.copytree(vae_bundle, tmp_path / "copy") / PYTORCH_WEIGHTS
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with pytest.raises(TrtAttnError, match=f"{PYTORCH_WEIGHTS} is missing, or has changed"):
        trt_attn.load(file.parent, backend="ort-cpu")


def test_a_pipeline_shares_its_bundles_in_their_dtypes_and_saves_nothing(shared_bundle, vae_bundle, tmp_path):
    transformer, vae = (trt_attn.load(folder, backend="ort-cpu") for folder in (shared_bundle, vae_bundle))
    pipe = bare_pipeline("FluxPipeline", transformer=transformer)
    assert diffusers.FluxImg2ImgPipeline.from_pipe(pipe).transformer is transformer
    video = bare_pipeline("WanPipeline", vae=vae)
    assert diffusers.WanVideoToVideoPipeline.from_pipe(video).vae is vae
    for holder in (pipe, video, transformer, vae):
        with pytest.raises(TrtAttnError, match="cannot honour save_pretrained"):
            holder.save_pretrained(str(tmp_path / "saved"))
    assert not list(tmp_path.iterdir())


def prompts(length, *used):
    mask = (torch.arange(length) < torch.tensor(used)[:, None]).long()
    ids = torch.randint(1, 50, mask.shape, generator=torch.Generator().manual_seed(length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "output_hidden_states": True, "use_cache": False}


@pytest.fixture(scope="module")
def encoder():
    """With dynamic RoPE, the code around its blocks branches on the largest position."""
    torch.manual_seed(0)
    widths = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_attention_heads": 2}
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    config = transformers.Qwen3Config(**widths, num_hidden_layers=2, num_key_value_heads=1, rope_parameters=rope)
    return transformers.Qwen3Model(config).eval().requires_grad_(False)


def test_one_example_with_dynamic_shapes_is_told_how_to_fall_back(encoder, tmp_path):
    call = prompts(8, 8, 5)
    shapes = dict.fromkeys(call) | {name: {1: "length"} for name in ("input_ids", "attention_mask")}
    with pytest.raises(TrtAttnError, match="branches on .* give another size in more_examples"):
        trt_attn.export(encoder, call, tmp_path / "bundle", dynamic_shapes=shapes)


def test_code_that_cannot_be_traced_stays_in_pytorch_around_one_graph(encoder, tmp_path, caplog):
    options = {"more_examples": [prompts(11, 3, 11)], "precision": "layers.1.self_attn=fp32"}
    out = trt_attn.export(encoder, prompts(8, 8, 5), tmp_path / "bundle", **options)
    assert "the code around its blocks stays in PyTorch" in caplog.text and "layers.0 to layers.1" in caplog.text
    (graph,) = Bundle.open(out).graphs()
    assert graph.manifest.options.block_precision == {"layers.1.self_attn": "fp32"}
    with pytest.raises(TrtAttnError, match="keeps Qwen3Model in PyTorch, around graphs for its blocks"):
        graph.require_single_graph("Triton")
    loaded, call = trt_attn.load(out, backend="ort-cpu"), prompts(13, 4, 9)
    assert isinstance(loaded, transformers.Qwen3Model) and not any(x.numel() for x in loaded.layers.parameters())
    for model in (loaded, copy.deepcopy(loaded)):
        torch.testing.assert_close(dict(model(**call)), dict(encoder(**call)), atol=1e-4, rtol=0)
    with pytest.raises(TrtAttnError, match="cannot honour layers.0.cache: it is a dict"):
        loaded(**call | {"use_cache": True})
    with pytest.raises(TrtAttnError, match="cannot honour add_adapter"):
        loaded.add_adapter(LoraConfig(target_modules=["q_proj"]))


def test_runs_of_blocks_stream_from_a_checkpoint_and_can_be_quantised(encoder, tmp_path):
    encoder.save_pretrained(tmp_path / "source")
    config = encoder.config.to_dict()
    model = weightless_model("Qwen3Model", config, torch.float16)
    weights = open_component(tmp_path / "source", None, model, config)
    (out := tmp_path / "bundle").mkdir()
    calls = {"": [((), prompts(8, 8, 5)), ((), prompts(11, 3, 11))]}
    write_component(model, calls, out, weights=weights, quantize="layers.1.mlp=int8")
    assert all(x.is_meta for x in model.layers.parameters())
    assert Bundle.open(out).manifest.formats() == ["int8"]
    call = prompts(13, 4, 9)
    actual, expected = trt_attn.load(out, backend="ort-cpu")(**call).hidden_states, encoder(**call).hidden_states
    assert relative_error(actual[1], expected[1]) < 4e-3 and relative_error(actual[2], expected[2]) < 0.02


def test_a_text_encoder_that_has_run_keeps_its_hidden_states_and_passes_type_checks(encoder, tmp_path):
    config = copy.deepcopy(encoder.config)
    config.rope_parameters = {"rope_type": "default", "rope_theta": 1e4}
    model, call = transformers.Qwen3ForCausalLM(config).eval().requires_grad_(False), prompts(6, 6, 2)
    expected = model(**call).hidden_states
    loaded = trt_attn.load(trt_attn.export(model, call, tmp_path / "bundle"), backend="ort-cpu")
    for runner in (model, loaded, copy.deepcopy(loaded)):
        torch.testing.assert_close(runner(**call).hidden_states, expected)
    bare_pipeline("Flux2KleinPipeline", text_encoder=model).save_pretrained(str(tmp_path / "pipeline"))
    missing = dict.fromkeys(("transformer", "vae", "tokenizer"))
    pipe = diffusers.Flux2KleinPipeline.from_pretrained(tmp_path / "pipeline", text_encoder=loaded, **missing)
    assert pipe.text_encoder is loaded and loaded.config.hidden_size == 32


def test_a_change_that_the_config_does_not_describe_is_refused(encoder, tmp_path):
    changed = copy.deepcopy(encoder)
    changed.norm.variance_epsilon = 1.0
    with pytest.raises(TrtAttnError, match="gives another result when it is built from its config"):
        trt_attn.export(changed, prompts(8, 8, 5), tmp_path / "bundle")
