"""FLUX.1's original tensor names and its stages."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trt_attn.exporter.families import shared
from trt_attn.exporter.families.base import FamilyExporter, Piece, Shapes, Stage
from trt_attn.exporter.families.shared import PER_SAMPLE, stream
from trt_attn.exporter.naming import Targets, names, split, swapped
from trt_attn.exporter.options import Options
from trt_attn.models.base import IMAGE, TEXT
from trt_attn.models.flux1 import Flux1
from trt_attn.ops import dtypes
from trt_attn.ops.contract import Spec

DOUBLE, SINGLE = ("double_blocks.#.", "transformer_blocks.#."), ("single_blocks.#.", "single_transformer_blocks.#.")
_OUTER: dict[str, str | Targets] = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": swapped("norm_out.linear"),
}
_DOUBLE: dict[str, str | Targets] = {
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    "img_attn.qkv": split({"attn.to_q": 1, "attn.to_k": 1, "attn.to_v": 1}),
    "txt_attn.qkv": split({"attn.add_q_proj": 1, "attn.add_k_proj": 1, "attn.add_v_proj": 1}),
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_SINGLE: dict[str, str | Targets] = {
    "modulation.lin": "norm.linear",
    "linear1": split({"attn.to_q": 1, "attn.to_k": 1, "attn.to_v": 1, "proj_mlp": 4}),
    "linear2": "proj_out",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}
BFL_NAMES = names(_OUTER) | names(_DOUBLE, *DOUBLE) | names(_SINGLE, *SINGLE)


def mlp_names(old: str, new: str) -> dict[str, Targets]:
    return names({"in_layer": "linear_1", "out_layer": "linear_2"}, f"{old}.", f"{new}.")


def _embed(
    m: Any,
    image: Tensor,
    text: Tensor,
    pooled: Tensor,
    timestep: Tensor,
    img_ids: Tensor,
    txt_ids: Tensor,
    *more: Tensor,
) -> tuple[Tensor, ...]:
    times = [time.to(image.dtype) * 1000 for time in (timestep, *more)]
    tables = shared.joint_tables(m.pos_embed, txt_ids, img_ids)
    return m.context_embedder(text), m.x_embedder(image), m.time_text_embed(*times, pooled), *tables


def _block(m: Any, text: Tensor, image: Tensor, temb: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return m.block(image, text, temb, (cos, sin))


class Exporter(Flux1, FamilyExporter):
    signatures = ("vector_in.in_layer.weight", "time_text_embed.text_embedder.linear_1.weight")
    original_names = (
        BFL_NAMES
        | mlp_names("time_in", "time_text_embed.timestep_embedder")
        | mlp_names("vector_in", "time_text_embed.text_embedder")
        | mlp_names("guidance_in", "time_text_embed.guidance_embedder")
    )

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        return shared.infer_flux(shapes) | {
            "pooled_projection_dim": shapes["time_text_embed.text_embedder.linear_1.weight"][1],
            "guidance_embeds": "time_text_embed.guidance_embedder.linear_1.weight" in shapes,
        }

    def stages(self, options: Options) -> list[Stage]:
        model, dtype = self.model(dtypes.TORCH[options.dtype]), options.dtype
        config, tables = model.config, shared.table_specs(model.config)
        inputs = {
            **stream(dtype, config.in_channels, IMAGE),
            **stream(dtype, config.joint_attention_dim, TEXT),
            "pooled_projections": Spec(dtype, ("batch", config.pooled_projection_dim)),
            "timestep": PER_SAMPLE,
            **shared.id_specs(config),
        } | ({"guidance": PER_SAMPLE} if config.guidance_embeds else {})
        streams, temb = stream(dtype, model.inner_dim, TEXT, IMAGE), Spec(dtype, ("batch", model.inner_dim))
        embedded = {
            TEXT: ("context_embedder", streams[TEXT]),
            IMAGE: ("x_embedder", streams[IMAGE]),
            "temb": ("time_text_embed", temb),
        } | {name: ("pos_embed", spec) for name, spec in tables.items()}

        embed = Piece.of(model, ("x_embedder", "context_embedder", "time_text_embed", "pos_embed"), _embed)
        stages = [shared.embeddings(embed, inputs, embedded)]
        add, image = Piece(lambda _, x, residual: x + residual), streams[IMAGE]
        for which, name in enumerate(self.block_lists):
            piece = shared.fused_block(getattr(model, name), shared.ExportProcessor(options), _block)
            blocks = shared.block_stages(model, name, piece, streams, {"temb": temb} | tables)
            residuals = self.residual_inputs(which, len(blocks))
            for index, block in enumerate(blocks):
                stages.append(block)
                if residuals:
                    terms = {IMAGE: image, residuals[index]: image}
                    stages.append(Stage(f"{block.path}.controlnet", "glue", add, terms, {IMAGE: image}))
        return [*stages, shared.head_stage(self.head(model), model, dtype, temb)]

    def block_inputs(self, path: str, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        streams = {name: arguments[name] for name in (TEXT, IMAGE, "temb")}
        return streams | shared.observed_tables(arguments["image_rotary_emb"])
