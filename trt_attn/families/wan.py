"""Wan video models. The norm spans all heads, and cross-attention has no RoPE, so it is FlashAttention alone."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trt_attn.errors import InputError
from trt_attn.families import examples
from trt_attn.families.base import IMAGE, TEXT, Bounds, Family, Pipeline, Ranges
from trt_attn.sizes import Size

CLIP = "encoder_hidden_states_image"
_CLIP_TOKENS = 257  # of one image
TEXT_BESIDE_CLIP = 512  # diffusers takes the last so many keys for the text's, and those before for CLIP's.


class Wan(Family):
    class_name = "WanTransformer3DModel"
    block_lists = ("blocks",)
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "WanPipeline": Pipeline(lambda pipe, prompt: len(pipe.tokenizer(prompt).input_ids))
    }
    makes_video = True
    example_lengths: Mapping[str, int] = {"clip_tokens": _CLIP_TOKENS}

    @property
    def has_token_times(self) -> bool:
        """TI2V-5B gives an image's tokens the time 0. The graphs of release 0.1.0 have a time for each sample."""
        return self.patch == 32 and (not self.exported_inputs or len(self.exported_inputs["timestep"].shape) > 1)

    @property
    def patch(self) -> int:
        return 32 if self.config.get("out_channels") == 48 else 16  # The VAE with 48 channels shrinks by 16.

    @property
    def default_ranges(self) -> Ranges:
        """The pipeline's usual video, upright or not: 81 frames of 832x480, or 121 of 1280x704 for TI2V-5B."""
        ranges = Ranges(size="480x480..832x832", batch="1..2", frames="1..81")
        if self.patch == 32:
            ranges = ranges._replace(size="480x480..1280x1280", frames="1..121")
        return ranges._replace(text_tokens=TEXT_BESIDE_CLIP) if self.config.get("image_dim") else ranges

    @property
    def other_bounds(self) -> dict[str, Bounds]:
        is_dynamic = self.config.get("image_dim") and not self.config.get("pos_embed_seq_len")
        return {"clip_tokens": (_CLIP_TOKENS, _CLIP_TOKENS, _CLIP_TOKENS)} if is_dynamic else {}

    def fused_ops(self, attention: nn.Module) -> list[str]:
        if not attention.is_cross_attention:
            return super().fused_ops(attention)
        return ["FlashAttention"] * (1 if attention.add_k_proj is None else 2)

    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        config, (rows, columns) = self.model().config, size.grid(self.patch)
        text_tokens = TEXT_BESIDE_CLIP if config.image_dim else text_tokens
        inputs = {
            IMAGE: torch.randn(batch, config.in_channels, frames, 2 * rows, 2 * columns, generator=generator),
            TEXT: torch.randn(batch, text_tokens, config.text_dim, generator=generator),
            "timestep": 1000 * examples.timesteps(batch),
        }
        if self.has_token_times:  # The first of several frames is the image.
            is_noisy = (torch.arange(frames) > 0) | (frames == 1)
            inputs["timestep"] = inputs["timestep"][:, None] * is_noisy.repeat_interleave(rows * columns)
        if config.image_dim:  # With pos_embed_seq_len, the first and the last frame's come as two samples.
            both = config.pos_embed_seq_len
            shape = (2 * batch, both // 2) if both else (batch, self.example_lengths["clip_tokens"])
            inputs[CLIP] = torch.randn(*shape, config.image_dim, generator=generator)
        return inputs

    def normalize_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        if not self.has_token_times:
            return {**arguments, "timestep": self.graph_inputs(arguments)["timestep"]}
        return {**arguments, "timestep": self.graph_inputs(arguments)["timestep"][:, :, ::2, ::2].flatten(1)}

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        inputs = super().graph_inputs(arguments)
        if self.config.get("image_dim") and CLIP in inputs:
            if (length := inputs[TEXT].shape[1]) != TEXT_BESIDE_CLIP:
                raise InputError(
                    f"{TEXT} has {length} tokens, but beside CLIP's keys diffusers counts on {TEXT_BESIDE_CLIP}, and "
                    f"would mix the two up. Pass max_sequence_length={TEXT_BESIDE_CLIP}."
                )
            if self.config.get("pos_embed_seq_len") and len(inputs[CLIP]) == 2 * len(inputs[IMAGE]):
                inputs[CLIP] = inputs[CLIP].unflatten(0, (-1, 2)).flatten(1, 2)
        if (times := inputs.get("timestep")) is None or inputs[IMAGE].ndim != 5:  # The graph's own check names these.
            return inputs
        if self.has_token_times:
            return inputs | {"timestep": _for_each_latent(times, inputs[IMAGE])}
        if times.ndim == 2 and (times != times[:, :1]).any():
            advice = "Export it again." if self.patch == 32 else "Only TI2V-5B's takes that."
            raise InputError(f"timestep has a value for each token, but the graph takes one for each sample. {advice}")
        return inputs | {"timestep": times[:, 0] if times.ndim == 2 else times}


def _for_each_latent(times: Tensor, latents: Tensor) -> Tensor:
    """The times in the latents' own grid, so that the graph needs no further dimension. A token is 2 x 2 of those."""
    batch, _, frames, height, width = latents.shape
    if times.ndim < 2 and times.numel() in (1, batch):
        return times.float().reshape(-1, 1, 1, 1).expand(batch, frames, height, width)
    tokens = frames * (height // 2) * (width // 2)
    if times.shape not in ((1, tokens), (batch, tokens)):
        raise InputError(f"timestep has the shape {list(times.shape)}, expected [{batch}] or [{batch}, {tokens}].")
    grid = times.float().reshape(-1, frames, height // 2, width // 2).expand(batch, -1, -1, -1)
    return grid.repeat_interleave(2, 2).repeat_interleave(2, 3)
