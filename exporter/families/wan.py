"""Wan's stages."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.exporter.families import shared
from trt_attn.exporter.families.base import Calls, FamilyExporter, Shapes, Stage, StageModule
from trt_attn.exporter.families.shared import PER_SAMPLE, stream
from trt_attn.families import tensor_names
from trt_attn.families.attention import Rotary
from trt_attn.families.base import HEAD_DIM, TEXT
from trt_attn.families.wan import CLIP, TEXT_BESIDE_CLIP, Wan
from trt_attn.formats.manifest import ExportOptions
from trt_attn.ops import dtypes
from trt_attn.ops.contract import Spec

_VIDEO, _PATCH, _THETA = "video_states", [1, 2, 2], 10000
_GRID = ("latent_frames", "latent_height", "latent_width")


class _Processor(shared.ExportProcessor):
    def __call__(  # type: ignore[override]
        self, attn: Any, x: Tensor, context: tuple[Tensor, ...] | None, mask: None, rotary: Rotary
    ) -> Tensor:
        """`context` is the text, and then any of CLIP's embeddings. Each has a softmax of its own."""
        if context is None:
            return attn.to_out[0](self.attend(attn, shared.project(attn, x), None, mask, rotary, norm="across_heads"))
        query, (text, *clip) = attn.norm_q(attn.to_q(x)), context
        of_clip = [
            self.cross(attn, query, attn.norm_added_k(attn.add_k_proj(each)), attn.add_v_proj(each)) for each in clip
        ]
        return attn.to_out[0](sum(of_clip, self.cross(attn, query, attn.norm_k(attn.to_k(text)), attn.to_v(text))))


def _embed(m: Any, latents: Tensor, text: Tensor, timestep: Tensor, clip: Tensor | None = None) -> tuple[Tensor, ...]:
    patches = m.patch_embedding(latents)
    axes = torch.meshgrid(*(torch.arange(size).float() for size in patches.shape[2:]), indexing="ij")
    ids = torch.stack([axis.flatten() for axis in axes], 1)
    tables = shared.rotary_tables(ids, m.axes, _THETA)
    tokens = None
    if timestep.ndim > 1:
        timestep, tokens = timestep[:, :, ::2, ::2].flatten(), ids.shape[0]
    if clip is not None and m.condition_embedder.image_embedder.pos_embed is not None:
        clip = clip.unflatten(1, (2, -1)).flatten(0, 1)  # as the pipeline passes the first and the last frame's
    temb, modulation, text, clip = m.condition_embedder(timestep, text, clip, tokens)
    context = [text] if clip is None else [text, clip]
    return patches.flatten(2).transpose(1, 2), modulation.unflatten(-1, (6, -1)), *context, temb, *tables


def _block(m: Any, video: Tensor, cos: Tensor, sin: Tensor, modulation: Tensor, *context: Tensor) -> Tensor:
    return m.block(video, context, modulation, (cos, sin))


def _head(m: Any, video: Tensor, temb: Tensor, latents: Tensor) -> Tensor:
    by_token = temb if temb.ndim == 3 else temb[:, None]
    shift, scale = (row + by_token for row in m.scale_shift_table.chunk(2, 1))
    patches = m.proj_out((m.norm_out(video.to(shift.dtype)) * (1 + scale) + shift).type_as(video))
    batch, _, frames, height, width = latents.shape
    grid = patches.reshape(batch, frames, height // 2, width // 2, 2, 2, patches.shape[2] // 4)
    return grid.permute(0, 6, 1, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4)


class Exporter(Wan, FamilyExporter):
    signatures = ("time_projection.1.weight", "condition_embedder.time_proj.weight")
    sensitive_blocks = 2
    original_names = tensor_names.WAN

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
            "num_layers": shared.depth(shapes, "blocks"),
            "cross_attn_norm": "blocks.0.norm2.weight" in shapes,
        }
        if clip := shapes.get("condition_embedder.image_embedder.norm1.weight"):
            config |= {"image_dim": clip[0], "added_kv_proj_dim": shapes["blocks.0.attn2.add_k_proj.weight"][1]}
        if positions := shapes.get("condition_embedder.image_embedder.pos_embed"):
            config |= {"pos_embed_seq_len": positions[1]}
        return config

    def stages(self, options: ExportOptions) -> list[Stage]:
        model, dtype = self.model(dtypes.TORCH[options.dtype]), options.dtype
        config, width = model.config, model.proj_out.in_features
        if bool(config.image_dim) != bool(config.added_kv_proj_dim):
            raise InputError(
                f"image_dim is {config.image_dim} and added_kv_proj_dim is {config.added_kv_proj_dim}, expected both "
                "or neither. Check the model's config.json."
            )
        if list(config.patch_size) != _PATCH:
            raise InputError(f"patch_size is {config.patch_size}, expected {_PATCH}. Check the model's config.json.")

        def latents(channels: int) -> Spec:
            return Spec(dtype, ("batch", channels, *_GRID))

        times = ("batch", "image_tokens") if self.has_token_times else ("batch",)
        noisy, temb = {"hidden_states": latents(config.in_channels)}, {"temb": Spec(dtype, (*times, width))}
        timestep = Spec("fp32", ("batch", *_GRID)) if self.has_token_times else PER_SAMPLE
        inputs = noisy | stream(dtype, config.text_dim, TEXT) | {"timestep": timestep}
        video = {_VIDEO: Spec(dtype, ("batch", "image_tokens", width))}
        conditions = {"modulation": Spec(dtype, (*times, 6, width))} | stream(dtype, width, TEXT)
        if config.image_dim:
            keys = config.pos_embed_seq_len or "clip_tokens"
            inputs[CLIP], conditions[CLIP] = (Spec(dtype, ("batch", keys, size)) for size in (config.image_dim, width))
        tables = dict.fromkeys(("cos", "sin"), Spec("fp32", ("image_tokens", config.attention_head_dim // 2)))
        made_by = {"patch_embedding": video, "condition_embedder": conditions | temb, "rope": tables}
        embedded = {name: (path, spec) for path, specs in made_by.items() for name, spec in specs.items()}

        axes = model.rope.t_dim, model.rope.h_dim, model.rope.w_dim
        embed = StageModule(
            _embed, patch_embedding=model.patch_embedding, condition_embedder=model.condition_embedder, axes=axes
        )
        traced = shared.fused_block(model.blocks, _Processor(options), _block)
        sample = {"sample": latents(model.proj_out.out_features // 4)}
        return [
            shared.embeddings(embed, inputs, embedded),
            *shared.block_stages(model, "blocks", traced, video, tables | conditions),
            Stage("proj_out", "head", self.head(model), video | temb | noisy, sample),
        ]

    def block_inputs(self, path: str, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        streams = {_VIDEO: arguments["hidden_states"], TEXT: arguments[TEXT], "modulation": arguments["temb"]}
        if self.config.get("image_dim"):
            streams[CLIP], streams[TEXT] = arguments[TEXT].tensor_split([-TEXT_BESIDE_CLIP], 1)
        return streams | shared.observed_tables(arguments["rotary_emb"])

    def head(self, model: Any) -> StageModule:
        return StageModule.of(model, ("scale_shift_table", "norm_out", "proj_out"), _head)

    def head_inputs(self, calls: Calls) -> dict[str, Tensor]:
        return {"temb": calls["condition_embedder"][1][0]}
