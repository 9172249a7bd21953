"""Judges the bundle of a pipeline whose calls are learned, beside diffusers, on requests that the export never made."""

from contextlib import contextmanager
from unittest import mock

import diffusers
import torch
import transformers

import trt_attn
from tests import tiny_pipelines
from tests.seeded_models import SMALL_VAE, seeding
from tests.tiny_pipelines import TEXT, _language, _t5, _tokenizer, _with_live_weights, picture
from trt_attn.backends.example_inputs import feed_at
from trt_attn.backends.profile import bounds_for
from trt_attn.backends.step import Step
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.components import graphs

_PROMPTS = ["a cat", 'a tall green house with a sign that says "Open", seen from far away']
_OTHER = {"height": 96, "width": 160, "prompt": _PROMPTS, "max_sequence_length": 112}
_VIDEO = {"height": 64, "width": 32, "prompt": _PROMPTS[1], "num_frames": 13}
# What each request changes in the case's small call.
REQUESTS = {
    "z_image": [{}, _OTHER, {"guidance_scale": 0.0, "height": 48}],
    "qwen21": [
        {},
        {"height": 96, "width": 160, "prompt": _PROMPTS},
        {"negative_prompt": "fog", "true_cfg_scale": 3.0},
        {"image": picture(64, 96)},
    ],
    "krea2": [{}, _OTHER, {"guidance_scale": 0.0}],
    "sd3": [{}, _OTHER, {"guidance_scale": 1.0}],
    "ltx2": [{}, _OTHER | {"num_frames": 17, "frame_rate": 25.0}, {"guidance_scale": 1.0, "audio_guidance_scale": 1.0}],
    "minimax_h3": [{}, _VIDEO | {"num_frames": 158}, {"image": picture()}],
    "hunyuan_video15": [{}, _VIDEO, {"num_frames": 1}],
    "wan_vace": [
        {},
        _VIDEO | {"conditioning_scale": [0.5, 0.2], "max_sequence_length": 112},
        {"reference_images": [picture()], "guidance_scale": 1.0},
    ],
    "pixart": [{}, _OTHER, {"guidance_scale": 1.0}],
    "sana": [{}, _OTHER, {"guidance_scale": 1.0}],
    "lumina2": [{}, _OTHER, {"guidance_scale": 1.0}],
    "cogvideox": [{}, _VIDEO, {"guidance_scale": 1.0, "prompt": _PROMPTS}],
}
RANGES = {"size": "160x96", "batch": "1..2", "text_tokens": "1..112"}  # just enough for those requests
FRAMES = {"ltx2": 17, "minimax_h3": 158, "hunyuan_video15": 13, "wan_vace": 13, "cogvideox": 13}
EXPORT_OPTIONS = {
    "ltx2": {"pipeline_arguments": {"spatio_temporal_guidance_blocks": [1]}},  # It lacks the default block, 28.
    "cogvideox": {"components": "text_encoder"},  # Its VAE is refused.
}


def _t5_parts():
    encoder = transformers.T5EncoderModel(transformers.T5Config(**_t5(TEXT)))
    return {"tokenizer": _tokenizer(end_mark=True), "text_encoder": encoder}


def _gemma_parts():
    encoder = transformers.Gemma2Model(transformers.Gemma2Config(**_language(TEXT, 2)))
    return {"tokenizer": _tokenizer(end_mark=True), "text_encoder": encoder}


def _pixart():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 32, "sample_size": 32}
    return diffusers.PixArtSigmaPipeline(
        **_t5_parts(),
        transformer=diffusers.PixArtTransformer2DModel(**sizes, num_layers=2, caption_channels=TEXT),
        vae=diffusers.AutoencoderKL(**SMALL_VAE | {"latent_channels": 4}),
        scheduler=diffusers.DPMSolverMultistepScheduler(),
    )


def _sana():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 32}
    sizes |= {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "in_channels": 4, "out_channels": 4}
    stages = {"block_types": "ResBlock", "block_out_channels": (8,) * 4, "layers_per_block": (1,) * 4}
    stages |= {"qkv_multiscales": ((),) * 4}
    both = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in stages.items()}
    return diffusers.SanaPipeline(
        **_gemma_parts(),
        transformer=diffusers.SanaTransformer2DModel(**sizes, num_layers=2, caption_channels=TEXT),
        vae=diffusers.AutoencoderDC(**both, latent_channels=4),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def _lumina2():
    sizes = {"hidden_size": 48, "num_attention_heads": 2, "num_kv_heads": 1, "axes_dim_rope": (8, 8, 8)}
    depths = {"num_layers": 2, "num_refiner_layers": 1, "axes_lens": (600, 128, 128)}
    return diffusers.Lumina2Pipeline(
        **_gemma_parts(),
        transformer=diffusers.Lumina2Transformer2DModel(**sizes, **depths, in_channels=4, cap_feat_dim=TEXT),
        vae=diffusers.AutoencoderKL(**SMALL_VAE | {"latent_channels": 4, "shift_factor": 0.1}),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def _cogvideox():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "time_embed_dim": 16, "text_embed_dim": TEXT}
    rest = {"in_channels": 4, "out_channels": 4, "num_layers": 2, "use_rotary_positional_embeddings": True}
    vae = {"block_out_channels": (8,) * 4, "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}
    return diffusers.CogVideoXPipeline(
        **_t5_parts(),
        transformer=diffusers.CogVideoXTransformer3DModel(**sizes, **rest),
        vae=diffusers.AutoencoderKLCogVideoX(**vae),
        scheduler=diffusers.CogVideoXDDIMScheduler(),
    )


UNDECLARED = {"pixart": _pixart, "sana": _sana, "lumina2": _lumina2, "cogvideox": _cogvideox}
_SMALL = tiny_pipelines.CALLS["sd3"]
_CALLS = {
    "pixart": _SMALL | {"use_resolution_binning": False, "clean_caption": False},
    "sana": _SMALL | {"use_resolution_binning": False, "complex_human_instruction": None},
    "lumina2": _SMALL | {"system_prompt": "Draw."},
    "cogvideox": _SMALL | {"height": 32, "width": 48, "num_frames": 9},
}


def save(name, folder):
    if name not in UNDECLARED:
        return tiny_pipelines.save(name, folder)
    with seeding():
        pipe = UNDECLARED[name]()
        _with_live_weights(pipe.transformer)
    pipe.save_pretrained(folder)
    return folder


def run(name, pipe, **changes):
    pipe.set_progress_bar_config(disable=True)
    with mock.patch.dict(tiny_pipelines.CALLS, _CALLS):
        lists = {key: list(value) for key, value in changes.items() if isinstance(value, list)}  # Z-Image edits them.
        return tiny_pipelines.run(name, pipe, **changes | lists)


def errors(name, source, bundle):
    """For each request, the largest relative error among the outputs. Every call must lie within `build`'s ranges."""
    ours, theirs = trt_attn.load_pipeline(bundle, backend="ort-cpu"), tiny_pipelines.load(source)
    found = []
    for changes in REQUESTS[name]:
        with _within_ranges(name):
            actual = run(name, ours, **changes)
        expected = run(name, theirs, **changes)
        found.append(max(float((actual[key] - right).norm() / right.norm()) for key, right in expected.items()))
    return found


def bounds(name, graph):
    return bounds_for(graph, *RANGES.values(), FRAMES.get(name))


@contextmanager
def _within_ranges(name):
    check = Step.check

    def check_ranges(step, feed):
        sizes, covered = check(step, feed), bounds(name, step.source.bundle)
        for dimension, size in sizes.items():
            assert covered[dimension][0] <= size <= covered[dimension][2], (step.source.bundle.path, sizes, covered)
        return sizes

    with mock.patch.object(Step, "check", check_ranges):
        yield


def run_at_range_ends(name, bundle):
    """Run each graph on the inputs that the engine check makes for its smallest and its largest shapes."""
    from trt_attn.backends.choice import open_step

    for label, graph in graphs(Bundle.open(bundle)).items():
        step = open_step(graph, "ort-cpu")
        for end in (0, 2):
            sizes = {dimension: ends[end] for dimension, ends in bounds(name, graph).items()}
            outputs = step.infer(feed_at(graph, graph.shared_model.graph, sizes))
            assert not any(torch.isnan(x).all() for x in outputs.values()), (label, sizes)
