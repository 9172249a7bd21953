"""Teach the demo's model to draw rings, with a LoRA that trains on the fused ops. Then serve it by name.

Usage: python train_lora.py FOLDER

FOLDER gets ring.safetensors, which is the same file on every run, and the images base.png and ring.png.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import tritonclient.grpc as triton
from diffusers import FluxPipeline
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file
from tritonclient.utils import np_to_triton_dtype

import trt_attn
from trt_attn.tools.demo import PIPELINE
from trt_attn.tools.demo.shapes import BACKGROUND, COLOURS, SIZE

RANK, STEPS, BATCH, TEXT_TOKENS = 8, 100, 12, 9


def draw_rings() -> torch.Tensor:
    """The training set: a ring in each colour, as images in [-1, 1]."""
    pixels = torch.arange(SIZE) - (SIZE - 1) / 2
    coverage = (5.5 - (torch.hypot(pixels, pixels[:, None]) - 17).abs()).clamp(0, 1)
    ink = torch.tensor(list(COLOURS.values()))[:, :, None, None]
    return (coverage * ink + (1 - coverage) * torch.tensor(BACKGROUND)[:, None, None]) / 127.5 - 1


def train(file: Path, steps: int = STEPS) -> None:
    """Flow matching, as for any FLUX.1 LoRA."""
    pipe = FluxPipeline.from_pretrained(PIPELINE, dtype=torch.float32)
    with torch.no_grad():
        prompts = [f"a {colour} ring" for colour in COLOURS]
        text, pooled, text_ids = pipe.encode_prompt(prompts, max_sequence_length=TEXT_TOKENS)
        latents = pipe.vae.encode(draw_rings()).latent_dist.mode().contiguous()
        latents = (latents - pipe.vae.config.shift_factor) * pipe.vae.config.scaling_factor
    images = pipe._pack_latents(latents, *latents.shape)
    image_ids = pipe._prepare_latent_image_ids(1, SIZE // 16, SIZE // 16, "cpu", torch.float32)

    torch.manual_seed(0)
    model = trt_attn.fuse(pipe.transformer.requires_grad_(False), deterministic=True)
    layers = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "proj_mlp", "proj_out"]
    model.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers))
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for step in range(1, steps + 1):
        chosen, sigma = torch.arange(BATCH) % len(images), torch.rand(BATCH).sqrt()
        noise = torch.randn_like(clean := images[chosen])
        velocity = model(
            hidden_states=torch.lerp(clean, noise, sigma[:, None, None]),
            encoder_hidden_states=text[chosen],
            pooled_projections=pooled[chosen],
            timestep=sigma,
            guidance=torch.full((BATCH,), 3.5),
            img_ids=image_ids,
            txt_ids=text_ids,
        ).sample
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(velocity, noise - clean)).backward()
        optimizer.step()
        schedule.step()
        if step % 20 == 0:
            print(f"Step {step} of {steps}: loss {loss.item():.3f}")
    save_file({f"transformer.{name}": x for name, x in get_peft_model_state_dict(model).items()}, file)


def ask(address: str, **texts: str) -> bytes:
    """A PNG from the server."""
    arrays = {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}
    arrays |= {"width": np.int32([SIZE]), "height": np.int32([SIZE]), "steps": np.int32([8]), "seed": np.int64([0])}
    inputs = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    with triton.InferenceServerClient(address) as client:
        return client.infer("text_to_image", inputs).as_numpy("png").tobytes()


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    train(lora := folder / "ring.safetensors")
    bundle = trt_attn.export(PIPELINE, folder / "bundle", max_lora_rank=RANK)
    options = {"size": SIZE, "max_sequence_length": TEXT_TOKENS, "backend": "python"}
    repository = trt_attn.deploy(bundle, folder / "repository", lora=[f"ring={lora}"], **options)
    with trt_attn.serve(repository, http_port=0, grpc_port=0, metrics_port=0) as server:
        (folder / "base.png").write_bytes(ask(server.grpc, prompt="a yellow ring"))
        (folder / "ring.png").write_bytes(ask(server.grpc, prompt="a yellow ring", lora="ring"))
    print(f"Compare {folder / 'base.png'} with {folder / 'ring.png'}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
