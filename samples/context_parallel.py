"""One step of a FLUX.1 transformer, with its tokens split over the ranks: on NCCL with GPUs, and on gloo without.

Usage: torchrun --nproc-per-node 2 context_parallel.py TRANSFORMER_FOLDER [PIXELS]
"""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from diffusers import FluxTransformer2DModel

import trt_attn

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=timedelta(minutes=5))

model = FluxTransformer2DModel.from_pretrained(sys.argv[1], dtype=torch.bfloat16).to(device)
config, side, text_tokens = model.config, int(sys.argv[2] if len(sys.argv) > 2 else 512) // 16, 77

torch.manual_seed(0)  # Every rank passes the same whole inputs. In a pipeline, seed its generator.
rows = torch.arange(float(side))
inputs = {
    "hidden_states": torch.randn(1, side * side, config.in_channels).bfloat16(),
    "encoder_hidden_states": torch.randn(1, text_tokens, config.joint_attention_dim).bfloat16(),
    "pooled_projections": torch.randn(1, config.pooled_projection_dim).bfloat16(),
    "timestep": torch.tensor([0.5]),
    "img_ids": torch.cartesian_prod(torch.zeros(1), rows, rows),
    "txt_ids": torch.zeros(text_tokens, 3),
} | ({"guidance": torch.tensor([4.0])} if config.guidance_embeds else {})
inputs = {name: x.to(device) for name, x in inputs.items()}

with torch.inference_mode():
    alone = model(**inputs).sample.float()
    trt_attn.fuse(model, dist.group.WORLD)
    together = model(**inputs).sample.float()

if dist.get_rank() == 0:
    difference = (together - alone).norm() / alone.norm()
    print(f"{dist.get_world_size()} ranks differ from diffusers on one device by {difference:.1e}")
dist.destroy_process_group()
