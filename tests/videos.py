"""A tiny Wan 2.2 that has all that a video pipeline can: two transformers, and a start from text or from an image."""

import io

import diffusers
import numpy as np
import torch
from skimage.metrics import peak_signal_noise_ratio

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
    for name, weight in vae.named_parameters():  # As they start, it would give much the same grey for any latents.
        weight.data *= 0 if name.endswith("bias") else 2 if weight.ndim > 3 and "conv_out" not in name else 1
    for model in (first, second):  # Let the prompt count.
        model.blocks[0].attn2.to_out[0].weight.data *= 8
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    parts = pipeline("wan").to(torch.float32).components
    parts |= {"transformer": first, "transformer_2": second, "vae": vae}
    parts |= {"scheduler": diffusers.UniPCMultistepScheduler(**flow)}
    pipe = diffusers.WanPipeline(**parts, boundary_ratio=0.8, expand_timesteps=True)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def decoded(content):
    """An MP4's frames in RGB, its frame rate, and its sound and sample rate or None."""
    import av

    with av.open(io.BytesIO(content)) as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
        fps, has_sound = file.streams.video[0].average_rate, bool(file.streams.audio)
    if not has_sound:
        return frames, fps, None
    with av.open(io.BytesIO(content)) as file:
        samples = np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], 1)
        return frames, fps, (samples, file.streams.audio[0].rate)


def luma_psnr(actual, expected):
    """A random model's colours change with every pixel, and 4:2:0 keeps only its brightness at that resolution."""
    return peak_signal_noise_ratio(*(x @ [0.2126, 0.7152, 0.0722] for x in (expected, actual)), data_range=255)
