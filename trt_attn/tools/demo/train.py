"""Trains the demo's FLUX.1 pipeline on one CPU core: `python -m trt_attn.tools.demo.train DIR`.

A part that DIR already holds is kept, so a stopped run goes on. Each part has its own seed, and the same CPU and
libraries give the same weights. It computes in fp32, stores bf16, and takes about 13 minutes.
"""

import argparse
import math
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import l1_loss, mse_loss
from transformers import CLIPTextConfig, CLIPTextModel, PreTrainedTokenizerFast, T5Config, T5EncoderModel

from trt_attn.tools.demo import shapes

STEPS = {"text_encoder": 300, "text_encoder_2": 150, "vae": 1000, "transformer": 2400}
WORDS = ["<pad>", "</s>", "<unk>", "a", *shapes.COLOURS, *shapes.SHAPES]
TEXT_WIDTH, LATENT_CHANNELS, SHIFT = 32, 4, 2.0
PROMPT_TOKENS = 8  # The longest prompt and its end mark.
PADDED_LENGTHS = (9, 16, 32, 77, 256, 512)  # The caller chooses `max_sequence_length`, and FLUX masks no padding.
_TOKEN_IDS = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}


def seed(name: str) -> None:
    random.seed(name)
    torch.manual_seed(random.getrandbits(32))


def word_tokenizer(max_length: int) -> Any:
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.normalizer = normalizers.Lowercase()
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    marks = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=max_length, **marks)


def prompt_ids(tokenizer: Any, subjects: Tensor, length: int) -> Tensor:
    prompts = [shapes.describe(subject) for subject in subjects.tolist()]
    return tokenizer(prompts, padding="max_length", max_length=length, return_tensors="pt").input_ids


def random_subjects(count: int) -> Tensor:
    return torch.randint(len(shapes.SUBJECTS), (count,))


def is_modulation(name: str) -> bool:
    return "norm" in name and ".linear." in name


def orthogonalized(matrix: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration. `torch.optim.Muon` runs it in bf16, which is 30 times slower on many CPUs."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


def fit(model: nn.Module, loss_of_batch: Callable[[], Tensor], steps: int, rate: float) -> None:
    """Muon for the matrices except adaLN's, and Adam for the rest."""
    named = list(model.named_parameters())
    vectors = [weight for _, weight in named if weight.ndim < 2]
    modulation = [weight for name, weight in named if weight.ndim >= 2 and is_modulation(name)]
    momenta = {
        weight: torch.zeros_like(weight) for name, weight in named if weight.ndim >= 2 and not is_modulation(name)
    }
    adam = torch.optim.Adam([{"params": vectors}, {"params": modulation}], betas=(0.9, 0.99), fused=True)
    start, losses = time.process_time(), []
    for step in range(1, steps + 1):
        model.zero_grad()
        loss = loss_of_batch()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scheduled = rate * min(step / 20, 1, (steps + 1 - step) / (0.7 * steps))
        adam.param_groups[0]["lr"], adam.param_groups[1]["lr"] = scheduled, scheduled / 4
        adam.step()
        for weight, momentum in momenta.items():
            if weight.grad is not None:
                update = orthogonalized(weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9).flatten(1))
                size = 0.2 * max(update.shape) ** 0.5  # As large as Adam's steps.
                weight.detach().mul_(1 - 0.01 * scheduled).sub_(update.reshape(weight.shape), alpha=scheduled * size)
        losses.append(loss.item())
        if step % 50 == 0:
            mean, seconds = sum(losses[-50:]) / 50, time.process_time() - start
            print(f"{type(model).__name__} {step}/{steps}: loss {mean:.4f}, {seconds:.0f} s of CPU", flush=True)


def train_clip(steps: int) -> Any:
    """Train CLIP, whose pooled output learns the sum of a random code for the colour and one for the shape."""
    sizes = {"hidden_size": TEXT_WIDTH, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, tokenizer = CLIPTextModel(CLIPTextConfig(**sizes, **_TOKEN_IDS)), word_tokenizer(77)
    codes = dict(zip(WORDS, torch.randn(len(WORDS), TEXT_WIDTH) / 2**0.5, strict=True))
    targets = torch.stack([codes[colour] + codes[shape] for colour, shape in shapes.SUBJECTS])

    def loss() -> Tensor:
        subjects = random_subjects(64)
        return mse_loss(model(prompt_ids(tokenizer, subjects, PROMPT_TOKENS)).pooler_output, targets[subjects])

    fit(model, loss, steps, rate=1e-2)
    return model


def train_t5(steps: int) -> Any:
    """Train T5, in which each token learns a random code for its word, however long the padding is."""
    sizes = {"d_model": TEXT_WIDTH, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 1, "dropout_rate": 0.0}
    model, tokenizer = T5EncoderModel(T5Config(**sizes, **_TOKEN_IDS)), word_tokenizer(512)
    codes = torch.randn(len(WORDS), TEXT_WIDTH)

    def loss() -> Tensor:
        length = random.choice(PADDED_LENGTHS)
        ids = prompt_ids(tokenizer, random_subjects(max(4, 512 // length)), length)
        kept = [*range(PROMPT_TOKENS), random.randrange(PROMPT_TOKENS, length)]
        return mse_loss(model(ids).last_hidden_state[:, kept], codes[ids[:, kept]])

    fit(model, loss, steps, rate=2e-2)
    return model


def train_vae(steps: int) -> Any:
    """Train a VAE that shrinks by 8 like FLUX's, so that a size in pixels gives the same number of tokens."""
    model = AutoencoderKL(
        block_out_channels=(16, 16, 32, 32),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        latent_channels=LATENT_CHANNELS,
        norm_num_groups=2,
        sample_size=shapes.SIZE,
        mid_block_add_attention=False,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
    nn.init.constant_(model.encoder.conv_out.bias[LATENT_CHANNELS:], -4)  # The log variance: start with little noise.

    def loss() -> Tensor:
        images = shapes.draw(random_subjects(6))
        posterior = model.encode(images).latent_dist
        decoded = model.decode(posterior.sample()).sample
        return mse_loss(decoded, images) + 0.3 * l1_loss(decoded, images) + 1e-5 * posterior.kl().mean()

    fit(model, loss, steps, rate=6e-3)
    with torch.no_grad():
        latents = model.encode(shapes.draw(random_subjects(128))).latent_dist.mode()
    model.register_to_config(shift_factor=round(latents.mean().item(), 4))
    model.register_to_config(scaling_factor=round(1 / latents.std().item(), 4))
    return model


@torch.no_grad()
def encode_images(vae: Any, subjects: Tensor) -> Tensor:
    parts = [vae.encode(shapes.draw(part)).latent_dist.mode() for part in subjects.split(16)]
    latents = torch.cat(parts)
    latents = (latents - vae.config.shift_factor) * vae.config.scaling_factor
    return FluxPipeline._pack_latents(latents.contiguous(), *latents.shape)


@torch.no_grad()
def encode_prompts(clip: Any, t5: Any, subjects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """CLIP's pooled output, T5's states for the prompt and one padding token, and how many that one stands for."""
    tokenizer, states, padding = word_tokenizer(512), [], []
    for part in subjects.split(4):
        length = random.choice(PADDED_LENGTHS)
        kept = [*range(PROMPT_TOKENS), random.randrange(PROMPT_TOKENS, length)]
        states.append(t5(prompt_ids(tokenizer, part, length)).last_hidden_state[:, kept])
        padding += [length - PROMPT_TOKENS] * len(part)
    return clip(prompt_ids(tokenizer, subjects, PROMPT_TOKENS)).pooler_output, torch.cat(states), torch.tensor(padding)


def new_transformer() -> Any:
    model = FluxTransformer2DModel(
        in_channels=4 * LATENT_CHANNELS,
        num_layers=2,
        num_single_layers=2,
        num_attention_heads=1,  # A second head of 128 would make the weights four times as large.
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=TEXT_WIDTH,
        guidance_embeds=True,
    )
    for name, weight in model.named_parameters():
        if is_modulation(name) or name.startswith("proj_out") or "guidance_embedder" in name:  # adaLN-Zero
            nn.init.zeros_(weight)
        elif name.endswith(("to_q.bias", "to_k.bias", "add_k_proj.bias")):
            nn.init.constant_(weight, 0.5)  # Only RoPE says where a token is, and it needs a constant to rotate.
    return model


def train_transformer(steps: int, clip: Any, t5: Any, vae: Any) -> Any:
    """Flow matching, on latents and prompts that are encoded once."""
    kinds, side, batch = len(shapes.SUBJECTS), shapes.SIZE // 16, 48
    images_each, prompts_each = math.ceil(steps / 20), math.ceil(steps / 200)
    latents = encode_images(vae, torch.arange(kinds).repeat(images_each))
    pooled, states, padding = encode_prompts(clip, t5, torch.arange(kinds).repeat(prompts_each))
    image_ids = FluxPipeline._prepare_latent_image_ids(1, side, side, "cpu", torch.float32)
    model = new_transformer()

    # A short run never unlearns the timestep's fast sinusoids, and they would make each step unlike the last.
    slow = torch.arange(256) % 128 >= 64
    time_weight = model.time_text_embed.timestep_embedder.linear_1.weight
    time_weight.detach().mul_(slow)
    hook = model.time_text_embed.time_proj.register_forward_hook(lambda _module, _inputs, sinusoids: sinusoids * slow)

    def loss() -> Tensor:
        subjects = random_subjects(batch)
        clean = latents[subjects + kinds * torch.randint(images_each, (batch,))]
        prompts = subjects + kinds * torch.randint(prompts_each, (batch,))
        uniform = (torch.arange(batch) + torch.rand(batch)) / batch
        sigma = SHIFT * uniform / (1 + (SHIFT - 1) * uniform)
        noise = torch.randn_like(clean)
        # Text tokens share one position, so n equal keys are the same as one whose score is raised by log n.
        bias = torch.zeros(batch, 1, 1, PROMPT_TOKENS + 1 + side * side)
        bias[:, 0, 0, PROMPT_TOKENS] = padding[prompts].log()
        velocity = model(
            hidden_states=torch.lerp(clean, noise, sigma[:, None, None]),
            encoder_hidden_states=states[prompts],
            pooled_projections=pooled[prompts],
            timestep=sigma,
            guidance=torch.ones(batch),
            img_ids=image_ids,
            txt_ids=torch.zeros(PROMPT_TOKENS + 1, 3),
            joint_attention_kwargs={"attention_mask": bias},
        ).sample
        return mse_loss(velocity, noise - clean)

    with hook, sdpa_kernel(SDPBackend.MATH):  # The fused kernel's backward pass is slow for so few tokens.
        fit(model, loss, steps, rate=6e-3)
    return model


def train(folder: Path, steps: dict[str, int] = STEPS) -> None:
    """Train each part that `folder` lacks for its number of `steps`, and save the whole pipeline there."""

    def part(name: str, kind: Any, train_part: Callable[..., Any], *needs: Any) -> Any:
        if not any((folder / name).glob("*.safetensors")):
            seed(name)
            nn.Module.to(train_part(steps[name], *needs), torch.bfloat16).save_pretrained(folder / name)
        return kind.from_pretrained(folder / name, dtype=torch.float32)

    clip = part("text_encoder", CLIPTextModel, train_clip)
    t5 = part("text_encoder_2", T5EncoderModel, train_t5)
    vae = part("vae", AutoencoderKL, train_vae)
    transformer = part("transformer", FluxTransformer2DModel, train_transformer, clip, t5, vae)
    rest = {
        "scheduler": FlowMatchEulerDiscreteScheduler(shift=SHIFT),
        "tokenizer": word_tokenizer(77),
        "tokenizer_2": word_tokenizer(512),
    }
    for name, component in rest.items():
        component.save_pretrained(folder / name)
    FluxPipeline(text_encoder=clip, text_encoder_2=t5, vae=vae, transformer=transformer, **rest).save_config(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="DIR", type=Path)
    torch.set_num_threads(1)
    train(parser.parse_args().folder)
