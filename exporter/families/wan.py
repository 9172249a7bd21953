"""Wan's original tensor names and its stages."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.exporter.families import shared
from trt_attn.exporter.families.base import Calls, FamilyExporter, Shapes, Stage, StageModule
from trt_attn.exporter.families.shared import PER_SAMPLE, stream
from trt_attn.formats.manifest import ExportOptions
from trt_attn.models.attention import Rotary
from trt_attn.models.base import HEAD_DIM, TEXT
from trt_attn.models.naming import names
from trt_attn.models.wan import Wan
from trt_attn.ops import dtypes
from trt_attn.ops.contract import Spec
from trt_attn.ops.flash_attention import flash_attention

_VIDEO, _PATCH, _THETA = "video_states", [1, 2, 2], 10000
_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_BLOCK = {"ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2", "norm3": "norm2", "modulation": "scale_shift_table"}
_CONDITIONS = {
    "time_embedding.0": "time_embedder.linear_1",
    "time_embedding.2": "time_embedder.linear_2",
    "text_embedding.0": "text_embedder.linear_1",
    "text_embedding.2": "text_embedder.linear_2",
    "time_projection.1": "time_proj",
}


class _Processor(shared.ExportProcessor):
    def __call__(self, attn: Any, x: Tensor, text: Tensor | None, mask: Tensor | None, rotary: Rotary) -> Any:
        if text is None:
            return attn.to_out[0](self.attend(attn, shared.project(attn, x), None, mask, rotary, norm="across_heads"))
        joined = attn.norm_q(attn.to_q(x)), attn.norm_k(attn.to_k(text)), attn.to_v(text)
        q, k, v = (each.unflatten(2, (attn.heads, -1)) for each in joined)
        return attn.to_out[0](flash_attention(q, k, v, mask, **self.promises).flatten(2))


def _embed(m: Any, latents: Tensor, text: Tensor, timestep: Tensor) -> tuple[Tensor, ...]:
    patches = m.patch_embedding(latents)
    axes = torch.meshgrid(*(torch.arange(size).float() for size in patches.shape[2:]), indexing="ij")
    ids = torch.stack([axis.flatten() for axis in axes], 1)
    tables = shared.rotary_tables(ids, m.axes, _THETA)
    temb, modulation, text, _ = m.condition_embedder(timestep, text)
    return patches.flatten(2).transpose(1, 2), text, modulation.unflatten(1, (6, -1)), temb, *tables


def _block(m: Any, video: Tensor, text: Tensor, modulation: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return m.block(video, text, modulation, (cos, sin))


def _head(m: Any, video: Tensor, temb: Tensor, latents: Tensor) -> Tensor:
    shift, scale = (m.scale_shift_table + temb[:, None]).chunk(2, 1)
    patches = m.proj_out((m.norm_out(video.to(shift.dtype)) * (1 + scale) + shift).type_as(video))
    batch, _, frames, height, width = latents.shape
    grid = patches.reshape(batch, frames, height // 2, width // 2, 2, 2, patches.shape[2] // 4)
    return grid.permute(0, 6, 1, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4)


class Exporter(Wan, FamilyExporter):
    signatures = ("time_projection.1.weight", "condition_embedder.time_proj.weight")
    refused_kinds: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("img_emb", "image_embedder"), "an image-to-video model that reads CLIP embeddings"
    )
    sensitive_blocks = 2
    original_names = (
        names({"head.head": "proj_out", "head.modulation": "scale_shift_table"})
        | names(_CONDITIONS, "", "condition_embedder.")
        | names(_BLOCK, "blocks.#.", "blocks.#.")
        | names(_ATTENTION, "blocks.#.self_attn.", "blocks.#.attn1.")
        | names(_ATTENTION, "blocks.#.cross_attn.", "blocks.#.attn2.")
    )

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        width, channels, *patch = shapes["patch_embedding.weight"]
        return {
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

    def stages(self, options: ExportOptions) -> list[Stage]:
        model, dtype = self.model(dtypes.TORCH[options.dtype]), options.dtype
        config, width = model.config, model.proj_out.in_features
        if config.image_dim or config.added_kv_proj_dim:
            raise InputError(
                "config.json sets image_dim, but the graph has no input for CLIP's image embeddings. "
                "Use a text-to-video model, or one of Wan 2.2's 14B models."
            )
        if list(config.patch_size) != _PATCH:
            raise InputError(f"patch_size is {config.patch_size}, expected {_PATCH}. Check the model's config.json.")

        def latents(channels: int) -> Spec:
            return Spec(dtype, ("batch", channels, "latent_frames", "latent_height", "latent_width"))

        noisy, temb = {"hidden_states": latents(config.in_channels)}, {"temb": Spec(dtype, ("batch", width))}
        video = {_VIDEO: Spec(dtype, ("batch", "image_tokens", width))}
        conditions = stream(dtype, width, TEXT) | {"modulation": Spec(dtype, ("batch", 6, width))}
        tables = dict.fromkeys(("cos", "sin"), Spec("fp32", ("image_tokens", config.attention_head_dim // 2)))
        made_by = {"patch_embedding": video, "condition_embedder": conditions | temb, "rope": tables}
        embedded = {name: (path, spec) for path, specs in made_by.items() for name, spec in specs.items()}

        axes = model.rope.t_dim, model.rope.h_dim, model.rope.w_dim
        embed = StageModule(
            _embed, patch_embedding=model.patch_embedding, condition_embedder=model.condition_embedder, axes=axes
        )
        inputs = noisy | stream(dtype, config.text_dim, TEXT) | {"timestep": PER_SAMPLE}
        traced = shared.fused_block(model.blocks, _Processor(options), _block)
        sample = {"sample": latents(model.proj_out.out_features // 4)}
        return [
            shared.embeddings(embed, inputs, embedded),
            *shared.block_stages(model, "blocks", traced, video, conditions | tables),
            Stage("proj_out", "head", self.head(model), video | temb | noisy, sample),
        ]

    def block_inputs(self, path: str, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        streams = {_VIDEO: arguments["hidden_states"], TEXT: arguments[TEXT], "modulation": arguments["temb"]}
        return streams | shared.observed_tables(arguments["rotary_emb"])

    def head(self, model: Any) -> StageModule:
        return StageModule.of(model, ("scale_shift_table", "norm_out", "proj_out"), _head)

    def head_inputs(self, calls: Calls) -> dict[str, Tensor]:
        return {"temb": calls["condition_embedder"][1][0]}
