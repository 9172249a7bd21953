"""A small FLUX pipeline with seeded random weights: the real classes, and nothing to download."""

import string
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

_SMALL = {
    "num_layers": 2,
    "num_single_layers": 2,
    "num_attention_heads": 2,
    "attention_head_dim": 128,
    "joint_attention_dim": 96,
    "pooled_projection_dim": 48,
    "guidance_embeds": True,
}
# It shrinks by 8 like the real one, so that sizes in pixels mean the same.
SMALL_VAE = {
    "block_out_channels": (8,) * 4,
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 1,
    "norm_num_groups": 4,
}


@contextmanager
def seeding(seed: int = 0) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        yield


def seeded_flux(seed: int = 0, **config: Any) -> Any:
    """A small bf16 FluxTransformer2DModel."""
    from diffusers import FluxTransformer2DModel

    with seeding(seed):
        model = FluxTransformer2DModel(**_SMALL | config)
        for name, weight in model.named_parameters():
            if ".attn.norm_" in name:  # These start as ones, which would hide a swapped or dropped weight.
                weight.uniform_(0.5, 2.5)
            elif ".norm" in name and name.endswith("bias"):  # Open the gates, so that each block adds a real share.
                weight.normal_()
    return model.type(torch.bfloat16).eval()


def letter_tokenizer(max_length: int) -> Any:
    """One token for each character, and then an end mark."""
    from tokenizers import Tokenizer, models, processors
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *string.printable])}
    letters = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    letters.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    marks = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=letters, model_max_length=max_length, **marks)


def seeded_pipeline() -> Any:
    """A bf16 FluxPipeline around `seeded_flux()`."""
    from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline
    from transformers import CLIPTextConfig, CLIPTextModel, T5Config, T5EncoderModel

    transformer = seeded_flux()
    clip = {"hidden_size": transformer.config.pooled_projection_dim, "intermediate_size": 64, "num_hidden_layers": 1}
    t5 = {"d_model": transformer.config.joint_attention_dim, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 1}
    marks = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}
    with seeding():
        parts = {
            "vae": AutoencoderKL(**SMALL_VAE, latent_channels=16, scaling_factor=0.36, shift_factor=0.12),
            "text_encoder": CLIPTextModel(CLIPTextConfig(**clip, **marks)),
            "text_encoder_2": T5EncoderModel(T5Config(**t5, **marks)),
        }
    return FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        tokenizer=letter_tokenizer(77),
        tokenizer_2=letter_tokenizer(512),
        transformer=transformer,
        **{name: nn.Module.to(part, torch.bfloat16).eval() for name, part in parts.items()},
    )
