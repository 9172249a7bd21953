"""Run every model of a FLUX.1 pipeline from a bundle: both text encoders, the transformer and the VAE's decoder.

Usage: python whole_pipeline.py OUTPUT_FOLDER [PIPELINE_FOLDER]

With no pipeline it takes the demo's. Each model runs on TensorRT where it can, and otherwise on ONNX Runtime.
"""

import logging
import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import FluxPipeline
from transformers import PreTrainedTokenizerBase

import trt_attn
from trt_attn.tools.demo import PIPELINE

logging.basicConfig(format="%(message)s")
logging.getLogger("trt_attn").setLevel(logging.INFO)

output, source = Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else PIPELINE
size, text_tokens = (64, 16) if source == PIPELINE else (1024, 512)
device = "cuda" if torch.cuda.is_available() else "cpu"
pipe = FluxPipeline.from_pretrained(source, dtype=torch.bfloat16).to(device)


def draw(name: str) -> np.ndarray:
    options = {"height": size, "width": size, "max_sequence_length": text_tokens, "num_inference_steps": 20}
    image = pipe("a red circle", generator=torch.Generator().manual_seed(0), **options).images[0]
    image.save(output / f"{name}.png")
    return np.asarray(image, float)


def token_ids(tokenizer: PreTrainedTokenizerBase, length: int) -> dict[str, torch.Tensor]:
    prompts = ["a blue square", "a green cross"]  # PyTorch would fix a dimension whose example is 1.
    ids = tokenizer(prompts, padding="max_length", max_length=length, return_tensors="pt").input_ids
    return {"input_ids": ids.to(device)}


side, batch = size // pipe.vae_scale_factor, {0: "batch"}
latents = torch.randn(2, pipe.vae.config.latent_channels, side // 2, side // 2, dtype=torch.bfloat16, device=device)
clip = trt_attn.export(
    pipe.text_encoder,
    token_ids(pipe.tokenizer, pipe.tokenizer_max_length),
    output / "clip",
    dynamic_shapes={"input_ids": batch},
)
t5 = trt_attn.export(
    pipe.text_encoder_2,
    token_ids(pipe.tokenizer_2, text_tokens),
    output / "t5",
    dynamic_shapes={"input_ids": batch | {1: "length"}},
)
decoder = trt_attn.export(
    pipe.vae.decoder,
    latents,
    output / "decoder",
    dynamic_shapes={"sample": batch | {2: "height", 3: "width"}},
)
transformer = trt_attn.export(source, output / "transformer")

# The ranges cover the examples too, so that compare can run those on the engines.
trt_attn.build(clip, batch="1..2")
trt_attn.build(t5, batch="1..2", range=f"length=1..{text_tokens}")
trt_attn.build(decoder, batch="1..2", range={"height": f"{side // 2}..{side}", "width": f"{side // 2}..{side}"})
trt_attn.build(transformer, size=size, batch=1, text_tokens=text_tokens)
for bundle in (clip, t5, decoder):
    report = trt_attn.compare(bundle)
    print(f"{bundle.name}: {report.summary()}")
    assert report.passed, report.remedy

expected = draw("pytorch")
pipe.text_encoder, pipe.text_encoder_2 = trt_attn.load(clip), trt_attn.load(t5)
pipe.transformer, pipe.vae.decoder = trt_attn.load(transformer), trt_attn.load(decoder)
psnr = 10 * np.log10(255**2 / np.square(draw("bundles") - expected).mean())
print(f"On {pipe.transformer.backend}, the image has a PSNR of {psnr:.1f} dB against PyTorch's.")
