"""Puts a pipeline's parts on a device, as the memory plan says."""

from typing import Any

import accelerate
import torch
from torch import nn

from trt_attn.runtime.weightless import Weightless


def place_pipeline(pipe: Any, device: torch.device, text_encoders_on_host: bool) -> None:
    """Move the pipeline's parts to `device`.

    With `text_encoders_on_host`, each layer of a PyTorch text encoder is copied to the device only while it runs.

    Moving a whole encoder would not do: T5-XXL alone is larger than what NVFP4 FLUX.1 leaves free of 16 GB.
    Load any LoRAs into the encoders first.
    """
    for name, part in pipe.components.items():
        if not isinstance(part, nn.Module):
            continue
        if text_encoders_on_host and name.startswith("text_encoder") and not isinstance(part, Weightless):
            accelerate.cpu_offload(part, device, offload_buffers=True)
        else:
            part.to(device)
