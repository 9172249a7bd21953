"""Wan video models. The norm spans all heads, and cross-attention has no RoPE, so it is FlashAttention alone."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.families import examples, shapes_of
from trt_attn.families.attention import TEXT_BESIDE_CLIP, FusedProcessor, FusedWanProcessor
from trt_attn.families.base import HEAD_DIM, IMAGE, TEXT, Bounds, Pipeline, Ranges, Shapes
from trt_attn.families.fixed_inputs import FixedInputFamily
from trt_attn.families.layout import Arguments, Layout
from trt_attn.families.naming import names
from trt_attn.sizes import Size

CLIP = "encoder_hidden_states_image"
_CLIP_TOKENS = 257  # of one image
_PATCH = [1, 2, 2]
_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_BLOCK = {"ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2", "norm3": "norm2", "modulation": "scale_shift_table"}
_CONDITIONS = {
    "time_embedding.0": "time_embedder.linear_1",
    "time_embedding.2": "time_embedder.linear_2",
    "text_embedding.0": "text_embedder.linear_1",
    "text_embedding.2": "text_embedder.linear_2",
    "time_projection.1": "time_proj",
    "img_emb.proj.0": "image_embedder.norm1",
    "img_emb.proj.1": "image_embedder.ff.net.0.proj",
    "img_emb.proj.3": "image_embedder.ff.net.2",
    "img_emb.proj.4": "image_embedder.norm2",
    "img_emb.emb_pos": "image_embedder.pos_embed",
}
_CLIP_KEYS = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_PIPELINE = Pipeline(lambda pipe, prompt: len(pipe.tokenizer(prompt).input_ids))


class _Layout(Layout):
    """Every rank keeps the whole text, for cross-attention."""

    options, required, head = "attention_kwargs", (IMAGE, TEXT, "timestep"), "proj_out"
    model_inputs: ClassVar[Mapping[str, int]] = {"timestep": 1}  # if there is one for each token
    first_block_inputs: ClassVar[Mapping[str, int]] = {IMAGE: 1}
    table_outputs: ClassVar[Mapping[str, int]] = {"rope": 1}

    def lengths(self, model: Any, given: Arguments) -> dict[str, int]:
        sizes = zip(given[IMAGE].shape[2:], model.config.patch_size, strict=True)
        return {IMAGE: math.prod(size // patch for size, patch in sizes)}

    def mask(self, given: Arguments, tokens: int) -> None:
        return None


class Wan(FixedInputFamily):
    class_name = "WanTransformer3DModel"
    signatures = ("time_projection.1.weight", "condition_embedder.time_proj.weight")
    sensitive_blocks = 2
    original_names = (
        names({"head.head": "proj_out", "head.modulation": "scale_shift_table"})
        | names(_CONDITIONS, "", "condition_embedder.")
        | names(_BLOCK, "blocks.#.", "blocks.#.")
        | names(_ATTENTION, "blocks.#.self_attn.", "blocks.#.attn1.")
        | names(_ATTENTION | _CLIP_KEYS, "blocks.#.cross_attn.", "blocks.#.attn2.")
    )
    # Image-to-video has more input channels and attends to CLIP's embeddings. VACE adds blocks of its own.
    sibling_layers = (
        "^patch_embedding$",
        "^img_emb_",
        "_image_embedder_",
        "_[kv]_img$",
        "_(add_[kv]_proj|norm_added_k|to_added_kv)$",
        "^vace_",
    )
    layout = _Layout()
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {"WanAttnProcessor": FusedWanProcessor}
    pipelines: ClassVar[Mapping[str, Pipeline]] = {"WanPipeline": _PIPELINE}
    edit_pipelines: ClassVar[Mapping[str, Pipeline]] = {"WanImageToVideoPipeline": replace(_PIPELINE, needs_image=True)}
    makes_video = True
    example_lengths: Mapping[str, int] = {"clip_tokens": _CLIP_TOKENS}

    @property
    def has_token_times(self) -> bool:
        """TI2V-5B gives an image's tokens the time 0."""
        return self.patch == 32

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

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        width, channels, *patch = shapes["patch_embedding.weight"]
        config = {
            "patch_size": patch,
            "attention_head_dim": HEAD_DIM,  # No shape shows it.
            "num_attention_heads": width // HEAD_DIM,
            "in_channels": channels,
            "out_channels": shapes["proj_out.weight"][0] // 4,
            "text_dim": shapes["condition_embedder.text_embedder.linear_1.weight"][1],
            "freq_dim": shapes["condition_embedder.time_embedder.linear_1.weight"][1],
            "ffn_dim": shapes["blocks.0.ffn.net.2.weight"][1],
            "num_layers": shapes_of.depth(shapes, "blocks"),
            "cross_attn_norm": "blocks.0.norm2.weight" in shapes,
        }
        if clip := shapes.get("condition_embedder.image_embedder.norm1.weight"):
            config |= {"image_dim": clip[0], "added_kv_proj_dim": shapes["blocks.0.attn2.add_k_proj.weight"][1]}
        if positions := shapes.get("condition_embedder.image_embedder.pos_embed"):
            config |= {"pos_embed_seq_len": positions[1]}
        return config

    def check_exportable(self) -> None:
        config = self.settings
        if bool(config.image_dim) != bool(config.added_kv_proj_dim):
            raise InputError(
                f"image_dim is {config.image_dim} and added_kv_proj_dim is {config.added_kv_proj_dim}, expected both "
                "or neither. Check the model's config.json."
            )
        if list(config.patch_size) != _PATCH:
            raise InputError(f"patch_size is {config.patch_size}, expected {_PATCH}. Check the model's config.json.")

    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        config, (rows, columns) = self.settings, size.grid(self.patch)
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

    def model_arguments(self, model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
        if self.has_token_times:
            inputs["timestep"] = inputs["timestep"][:, :, ::2, ::2].flatten(1)
        if self.settings.pos_embed_seq_len:  # as the pipeline passes the first and the last frame's
            inputs[CLIP] = inputs[CLIP].unflatten(1, (2, -1)).flatten(0, 1)
        return inputs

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
