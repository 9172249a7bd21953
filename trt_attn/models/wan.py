"""Wan video models. The norm spans all heads, and cross-attention has no RoPE, so it is FlashAttention alone."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trt_attn.errors import InputError
from trt_attn.models import examples
from trt_attn.models.base import TEXT, Family, Pipeline, Ranges
from trt_attn.sizes import Size


class Wan(Family):
    class_name = "WanTransformer3DModel"
    block_lists = ("blocks",)
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "WanPipeline": Pipeline(lambda pipe, prompt: len(pipe.tokenizer(prompt).input_ids))
    }
    makes_video = True

    @property
    def patch(self) -> int:
        return 32 if self.config.get("out_channels") == 48 else 16  # The VAE with 48 channels shrinks by 16.

    @property
    def default_ranges(self) -> Ranges:
        """The pipeline's usual video, upright or not: 81 frames of 832x480, or 121 of 1280x704 for TI2V-5B."""
        if self.patch == 32:
            return Ranges(size="480x480..1280x1280", batch="1..2", frames="1..121")
        return Ranges(size="480x480..832x832", batch="1..2", frames="1..81")

    def fused_ops(self, attention: nn.Module) -> list[str]:
        return ["FlashAttention"] if attention.is_cross_attention else super().fused_ops(attention)

    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        config, (rows, columns) = self.model().config, size.grid(self.patch)
        return {
            "hidden_states": torch.randn(batch, config.in_channels, frames, 2 * rows, 2 * columns, generator=generator),
            TEXT: torch.randn(batch, text_tokens, config.text_dim, generator=generator),
            "timestep": 1000 * examples.timesteps(batch),
        }

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        timesteps = arguments.get("timestep")
        if not isinstance(timesteps, Tensor) or timesteps.ndim != 2:  # TI2V-5B repeats it for each token.
            return super().graph_inputs(arguments)
        if (timesteps != timesteps[:, :1]).any():
            raise InputError(
                "timestep has a value for each token, but the graph takes one for each sample. Use text-to-video."
            )
        return super().graph_inputs({**arguments, "timestep": timesteps[:, 0]})
