"""A tiny Wan 2.2 that has all that a video pipeline can: two transformers, and a start from text or from an image."""

import diffusers
import torch

from tests.exporter.models import TI2V, seeded
from tests.runtime.pipelines import pipeline
from tests.seeded_models import seeding


def wan22():
    first, second = (seeded("wan", torch.float32, **TI2V, num_layers=1, num_attention_heads=1) for _ in range(2))
    second.proj_out.weight.data *= -1
    sizes = {"base_dim": 4, "z_dim": 48, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1, "scale_factor_spatial": 16}
    patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12}
    with seeding():
        vae = diffusers.AutoencoderKLWan(**sizes, **patches, latents_mean=[0.0] * 48, latents_std=[1.0] * 48).eval()
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    parts = pipeline("wan").to(torch.float32).components
    parts |= {"transformer": first, "transformer_2": second, "vae": vae}
    parts |= {"scheduler": diffusers.UniPCMultistepScheduler(**flow)}
    pipe = diffusers.WanPipeline(**parts, boundary_ratio=0.8, expand_timesteps=True)
    pipe.set_progress_bar_config(disable=True)
    return pipe
