"""diffusers' own pipelines of the families whose calls are learned, tiny and seeded, with nothing to download.

    folder = save("ltx2", tmp_path)
    outputs = run("ltx2", load(folder), height=96)    # {"frames": ..., "audio": ...}

A transformer has its class's real head size, and a VAE its real compression, so sizes in pixels mean the same.
"""

import re
import string
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from tests.seeded_models import SMALL_VAE, seeding

TEXT = 24  # The width of a prompt's embedding.
_ONE_HEAD = {"num_attention_heads": 1, "num_layers": 2}
_LTX2_VIDEO = {"num_attention_heads": 2, "gated_attn": True, "cross_attn_mod": True}
TRANSFORMERS = {
    "z_image": (
        "ZImageTransformer2DModel",
        {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "n_layers": 2, "n_refiner_layers": 1, "cap_feat_dim": TEXT},
    ),
    "qwen21": (
        "QwenImage21Transformer2DModel",
        {"num_attention_heads": 2, "num_layers": 2, "context_in_dim": TEXT, "mlp_ratio": 2},
    ),
    "krea2": (
        "Krea2Transformer2DModel",
        {"num_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 192}
        | {"text_hidden_dim": 128, "text_num_attention_heads": 1, "text_num_key_value_heads": 1, "num_text_layers": 3}
        | {"text_intermediate_size": 64, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1},
    ),
    "sd3": (
        "SD3Transformer2DModel",
        {"num_attention_heads": 2, "num_layers": 4, "dual_attention_layers": [0], "qk_norm": "rms_norm"}
        | {"joint_attention_dim": TEXT, "caption_projection_dim": 128, "pooled_projection_dim": 16}
        | {"sample_size": 16, "pos_embed_max_size": 96},
    ),
    "ltx2": (
        "LTX2VideoTransformer3DModel",
        _LTX2_VIDEO
        | {f"audio_{key}": value for key, value in _LTX2_VIDEO.items()}
        | {"in_channels": 8, "out_channels": 8, "audio_in_channels": 8, "audio_out_channels": 8, "num_layers": 3}
        | {"cross_attention_dim": 256, "audio_cross_attention_dim": 128, "caption_channels": 64}
        | {"rope_type": "split", "perturbed_attn": True},
    ),
    "minimax_h3": (
        "MiniMaxH3Transformer3DModel",
        {"num_attention_heads": 2, "num_layers": 2, "num_refiner_layers": 1, "hidden_size": 64, "ffn_dim": 96}
        | {"text_dim": 8, "time_embed_hidden_dim": 48, "time_embed_dim": 32, "in_channels": 4, "audio_in_channels": 4},
    ),
    "hunyuan_video15": (
        "HunyuanVideo15Transformer3DModel",
        _ONE_HEAD
        | {"in_channels": 9, "out_channels": 4, "num_refiner_layers": 1, "mlp_ratio": 2.0, "task_type": "t2v"}
        | {"text_embed_dim": TEXT, "text_embed_2_dim": 16, "image_embed_dim": 8},
    ),
    "wan_vace": (
        "WanVACETransformer3DModel",
        {"num_attention_heads": 2, "num_layers": 4, "vace_layers": [0, 2], "text_dim": TEXT, "ffn_dim": 96},
    ),
    "klein_kv": (
        "Flux2Transformer2DModel",
        _ONE_HEAD | {"num_single_layers": 2, "joint_attention_dim": TEXT, "guidance_embeds": False},
    ),
}

_SMALL = {"prompt": "a red boat", "height": 64, "width": 96, "num_inference_steps": 2, "output_type": "pt"}
_SHORT = _SMALL | {"max_sequence_length": 32}
CALLS = {
    "z_image": _SHORT,
    "qwen21": _SMALL | {"output_resolution": 64},  # The size to which it scales an `image`.
    "krea2": _SHORT,
    "sd3": _SHORT,
    # The default block to perturb is 28, which only `save(..., num_layers=29)` has.
    "ltx2": _SHORT | {"num_frames": 9, "spatio_temporal_guidance_blocks": [1]},
    "minimax_h3": _SMALL
    | {"height": 32, "width": 64, "num_frames": 124, "num_inference_steps": 3},  # 5 s is the least.
    "hunyuan_video15": _SMALL | {"height": 32, "width": 48, "num_frames": 5, "prompt": 'a boat named "Ada"'},
    "wan_vace": _SHORT | {"height": 32, "width": 48, "num_frames": 5},
    "klein_kv": _SHORT,  # It keeps K and V only when given an `image`.
}


def transformer(name, **changes):
    """The case's transformer in fp32, with `changes` to its configuration."""
    kind, config = TRANSFORMERS[name]
    with seeding():
        return _with_live_weights(getattr(diffusers, kind)(**config | changes))


def pipeline(name, **changes):
    """The case's pipeline in fp32, with `changes` to its transformer's configuration."""
    with seeding():
        kind, parts = _PARTS[name]()
        for part in parts.values():
            if isinstance(part, torch.nn.Module):
                _with_live_weights(part)
    parts["transformer"] = transformer(name, **changes)
    if issubclass(kind, diffusers.ModularPipelineBlocks):
        pipe = kind().init_pipeline()
        pipe.update_components(**parts)
    else:
        pipe = kind(**{"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)} | parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def save(name, folder, **changes):
    pipeline(name, **changes).save_pretrained(str(folder))
    return Path(folder)


def load(folder, dtype=torch.float32):
    """A saved pipeline, as diffusers alone loads it."""
    if (Path(folder) / "model_index.json").exists():
        pipe = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype)
    else:
        pipe = diffusers.ModularPipeline.from_pretrained(str(folder))
        pipe.load_components(dtype=dtype)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def run(name, pipe, seed=0, **changes):
    """The tensors that the pipeline returns for the case's small call with `changes`, by name."""
    keywords = CALLS[name] | {"generator": torch.Generator().manual_seed(seed)} | changes
    if isinstance(pipe, diffusers.ModularPipeline):
        return pipe(**keywords, output=["videos", "audio"])
    return dict(pipe(**keywords))


def picture(width=64, height=64, seed=0):
    """A reference image."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def _with_live_weights(model):
    """Replace the initial ones and zeros, which would hide a dropped weight or close a block's gates."""
    for name, weight in model.named_parameters():
        if "scale_shift_table" in name or (name.endswith("bias") and re.search("norm|adaln|mod|time_proj", name, re.I)):
            weight.normal_(std=0.5)
        elif weight.min() == weight.max():
            weight += torch.empty_like(weight).uniform_(-0.3, 0.3)
        elif "modulation" in name or (isinstance(model, diffusers.LTX2Vocoder) and weight.ndim == 3):
            weight *= 3
    return model.eval()


_MARKS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_VOCABULARY = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *_MARKS, *string.printable])}
_IDS = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}
_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if m.content is string else m.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _tokenizer(max_length=1024, end_mark=False):
    """One token for each character, and one for each of Qwen's marks."""
    from tokenizers import Tokenizer, models, processors

    letters = Tokenizer(models.BPE(_VOCABULARY, [], unk_token="<unk>"))
    letters.add_special_tokens(_MARKS)
    if end_mark:
        letters.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters,
        model_max_length=max_length,
        chat_template=_CHAT,
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        extra_special_tokens={"image_token": "<|image_pad|>"},
    )


def _processor():
    """Qwen3-VL's own needs torchvision, for videos. PaddleOCR-VL's treats text and images in the same way."""
    size = {"shortest_edge": 32 * 32, "longest_edge": 4096 * 4096}
    images = transformers.Qwen2VLImageProcessorPil(patch_size=16, size=size)
    return transformers.PaddleOCRVLProcessor(images, _tokenizer(), chat_template=_CHAT)


def _language(width, depth, **more):
    sizes = {"hidden_size": width, "intermediate_size": 16, "num_hidden_layers": depth, "head_dim": 8}
    return _IDS | sizes | {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": width**-0.5} | more


def _qwen3_vl(width, depth):
    text = _language(width, depth, rope_parameters={"rope_type": "default", "mrope_section": [2, 1, 1]})
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 16}
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    return transformers.Qwen3VLConfig(
        text_config=text,
        vision_config=vision | {"out_hidden_size": width, "deepstack_visual_indexes": [0]},
        **{f"{key}_token_id": _VOCABULARY[f"<|{mark}|>"] for key, mark in marks.items()},
    )


def _t5(width):
    return _IDS | {"d_model": width, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 2}


_WAN_VAE = {"base_dim": 4, "z_dim": 16, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
_FLUX_VAE = SMALL_VAE | {"latent_channels": 16, "scaling_factor": 0.36, "shift_factor": 0.12}


def _z_image():
    return diffusers.ZImagePipeline, {
        "tokenizer": _tokenizer(),
        "text_encoder": transformers.Qwen3Model(transformers.Qwen3Config(**_language(TEXT, 3))),
        "vae": diffusers.AutoencoderKL(**_FLUX_VAE),
    }


def _qwen21():
    return diffusers.QwenImage21Pipeline, {
        "processor": _processor(),
        "text_encoder": transformers.Qwen3VLForConditionalGeneration(_qwen3_vl(TEXT, 2)),
        "vae": diffusers.AutoencoderKLQwenImage21(base_dim=4, decoder_base_dim=4, dim_mult=[1] * 5, num_res_blocks=1),
    }


def _krea2():
    tokenizer = _tokenizer()
    # The pipeline counts its template's tokens as Qwen's tokenizer does. Whole words leave room for the prompt.
    words = "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships"
    tokenizer.add_tokens([words, " of the objects and ", "assistant"])
    return diffusers.Krea2Pipeline, {
        "tokenizer": tokenizer,
        "text_encoder": transformers.Qwen3VLModel(_qwen3_vl(128, 4)),
        "text_encoder_select_layers": (1, 2, 3),
        "vae": diffusers.AutoencoderKLQwenImage(**_WAN_VAE),
    }


def _sd3():
    clip = {"hidden_size": 8, "projection_dim": 8, "intermediate_size": 16, "num_attention_heads": 1}
    config = transformers.CLIPTextConfig(**clip, **_IDS, num_hidden_layers=2)
    return diffusers.StableDiffusion3Pipeline, {
        "tokenizer": _tokenizer(77, end_mark=True),
        "tokenizer_2": _tokenizer(77, end_mark=True),
        "tokenizer_3": _tokenizer(512, end_mark=True),
        "text_encoder": transformers.CLIPTextModelWithProjection(config),
        "text_encoder_2": transformers.CLIPTextModelWithProjection(config),
        "text_encoder_3": transformers.T5EncoderModel(transformers.T5Config(**_t5(TEXT))),
        "vae": diffusers.AutoencoderKL(**_FLUX_VAE),
    }


def _ltx2():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    gemma = transformers.Gemma3Config(
        text_config=_language(64, 2, layer_types=["sliding_attention", "full_attention"], sliding_window=1024),
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=1,
    )
    connector = {"num_attention_heads": 1, "attention_head_dim": 64, "num_layers": 1, "num_learnable_registers": 8}
    return diffusers.LTX2Pipeline, {
        "tokenizer": _tokenizer(end_mark=True),
        "text_encoder": transformers.Gemma3ForConditionalGeneration(gemma),
        "connectors": diffusers.LTX2TextConnectors(
            caption_channels=64,
            text_proj_in_factor=3,
            rope_type="split",
            **{f"{kind}_connector_{key}": value for kind in ("video", "audio") for key, value in connector.items()},
        ),
        "vae": diffusers.AutoencoderKLLTX2Video(
            latent_channels=8,
            block_out_channels=(8, 8, 8, 8),
            decoder_block_out_channels=(8, 16, 32),
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 4,
            decoder_causal=False,
            decoder_spatial_padding_mode="zeros",  # Reflecting needs two latent rows, so 64 pixels.
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
        ),
        "audio_vae": diffusers.AutoencoderKLLTX2Audio(
            base_channels=8, ch_mult=(1, 1, 1), num_res_blocks=1, latent_channels=2, mel_bins=16
        ),
        "vocoder": diffusers.LTX2Vocoder(
            in_channels=32,
            hidden_channels=16,
            upsample_kernel_sizes=[16, 15],
            upsample_factors=[16, 15],
            resnet_kernel_sizes=[3],
            resnet_dilations=[[1]],
        ),
    }


def _minimax_h3():
    def statistics(channels):
        return {"latent_channels": channels, "latents_mean": [0.1] * channels, "latents_std": [0.8] * channels}

    return diffusers.MiniMaxH3Blocks, {
        "tokenizer": _tokenizer(),
        "processor": _processor(),
        "text_encoder": transformers.Qwen3VLForConditionalGeneration(_qwen3_vl(8, 51)),  # It reads layer 50.
        "scheduler": diffusers.MiniMaxH3Scheduler(),
        "audio_scheduler": diffusers.MiniMaxH3Scheduler(shift=3.0),
        "vae": diffusers.AutoencoderKLMiniMaxH3(
            block_out_channels=(4,) * 4,
            layers_per_block=1,
            spatial_downsample_factors=(2, 2, 2, 2),
            temporal_downsample_factors=(1, 2, 2, 1),
            norm_num_groups=2,
            decoder_num_layers=1,
            decoder_num_attention_heads=1,
            decoder_ffn_mult=1,
            **statistics(4),
        ),
        "audio_vae": diffusers.AutoencoderKLMiniMaxH3Audio(
            encoder_dim=2,
            encoder_rates=(20, 40),
            latent_dim=8,
            num_attention_heads=1,
            decoder_dim=8,
            decoder_rates=(40, 20),
            decoder_kernel_sizes=(40, 20),
            resblock_kernel_sizes=(3,),
            resblock_dilation_sizes=((1,),),
            **statistics(4),
        ),
    }


def _hunyuan_video15():
    text = _language(TEXT, 3, head_dim=12, rope_parameters={"rope_type": "default", "mrope_section": [2, 2, 2]})
    return diffusers.HunyuanVideo15Pipeline, {
        "tokenizer": _tokenizer(),
        "tokenizer_2": _tokenizer(end_mark=True),
        "text_encoder": transformers.Qwen2_5_VLTextModel(transformers.Qwen2_5_VLTextConfig(**text)),
        "text_encoder_2": transformers.T5EncoderModel(transformers.T5Config(**_t5(16))),
        "vae": diffusers.AutoencoderKLHunyuanVideo15(
            latent_channels=4, block_out_channels=(8,) * 5, layers_per_block=1
        ),
        "guider": diffusers.ClassifierFreeGuidance(guidance_scale=6.0),
    }


def _wan_vace():
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    return diffusers.WanVACEPipeline, {
        "tokenizer": _tokenizer(end_mark=True),
        "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(**_t5(TEXT))),
        "vae": diffusers.AutoencoderKLWan(**_WAN_VAE),
        "scheduler": diffusers.UniPCMultistepScheduler(**flow),
    }


def _klein_kv():
    return diffusers.Flux2KleinKVPipeline, {
        "tokenizer": _tokenizer(),
        "text_encoder": transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_language(TEXT // 3, 28))),
        "vae": diffusers.AutoencoderKLFlux2(**SMALL_VAE),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    }


_PARTS = {
    "z_image": _z_image,
    "qwen21": _qwen21,
    "krea2": _krea2,
    "sd3": _sd3,
    "ltx2": _ltx2,
    "minimax_h3": _minimax_h3,
    "hunyuan_video15": _hunyuan_video15,
    "wan_vace": _wan_vace,
    "klein_kv": _klein_kv,
}
