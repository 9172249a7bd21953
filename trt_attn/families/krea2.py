"""Krea 2 Raw and Turbo."""

from collections.abc import Mapping
from typing import Any, ClassVar

from trt_attn.families import shapes_of
from trt_attn.families.attention import FusedKrea2Processor, FusedProcessor
from trt_attn.families.base import Family, Pipeline, Ranges, Shapes
from trt_attn.families.naming import names

_OUTER = {
    "first": "img_in",
    "tmlp.0": "time_embed.linear_1",
    "tmlp.2": "time_embed.linear_2",
    "tproj.1": "time_mod_proj",
    "txtmlp.0": "txt_in.norm",
    "txtmlp.1": "txt_in.linear_1",
    "txtmlp.3": "txt_in.linear_2",
    "txtfusion.projector": "text_fusion.projector",
    "last.linear": "final_layer.linear",
    "last.norm": "final_layer.norm",
    "last.modulation.lin": "final_layer.scale_shift_table",
}
_ATTENTION = {"wq": "to_q", "wk": "to_k", "wv": "to_v", "wo": "to_out.0", "gate": "to_gate"}
_BLOCK = (
    names({"prenorm": "norm1", "postnorm": "norm2", "mod.lin": "scale_shift_table"})
    | names(_ATTENTION | {"qknorm.qnorm": "norm_q", "qknorm.knorm": "norm_k"}, "attn.", "attn.")
    | names({f"mlp.{name}": f"ff.{name}" for name in ("gate", "up", "down")})
)


def _tokens(pipe: Any, prompt: str) -> int:
    """The template's start is dropped, and its end is kept."""
    count = len(pipe.tokenizer(pipe.prompt_template_encode_prefix + prompt).input_ids)
    return count - pipe.prompt_template_encode_start_idx + pipe.prompt_template_encode_num_suffix_tokens


class Krea2(Family):
    class_name = "Krea2Transformer2DModel"
    signatures = ("txtfusion.projector.weight", "text_fusion.projector.weight")
    original_names = (
        names(_OUTER)
        | names(_BLOCK, "blocks.#.", "transformer_blocks.#.")
        | names(_BLOCK, "txtfusion.layerwise_blocks.#.", "text_fusion.layerwise_blocks.#.")
        | names(_BLOCK, "txtfusion.refiner_blocks.#.", "text_fusion.refiner_blocks.#.")
    )
    flat_tables: ClassVar[Mapping[str, int]] = {"blocks.*.mod.lin": 6}
    sensitive_blocks = 1
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {"Krea2AttnProcessor": FusedKrea2Processor}
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "Krea2Pipeline": Pipeline(
            _tokens,
            step_distilled=lambda pipe, config: pipe.config.is_distilled,
            distilled_steps=lambda pipe: 8,
            no_guidance=0.0,
        )
    }

    @property
    def default_ranges(self) -> Ranges:
        return Ranges()

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        block, text_block = "transformer_blocks.0", "text_fusion.refiner_blocks.0"
        heads, text_heads = (shapes_of.heads(shapes, f"{each}.attn") for each in (block, text_block))
        text_keys = shapes[f"{text_block}.attn.to_k.weight"][0]
        return heads | {
            "in_channels": shapes["img_in.weight"][1],
            "num_layers": shapes_of.depth(shapes, "transformer_blocks"),
            "num_key_value_heads": shapes[f"{block}.attn.to_k.weight"][0] // heads["attention_head_dim"],
            "intermediate_size": shapes[f"{block}.ff.up.weight"][0],
            "timestep_embed_dim": shapes["time_embed.linear_1.weight"][1],
            "text_hidden_dim": shapes["txt_in.norm.weight"][0],
            "num_text_layers": shapes["text_fusion.projector.weight"][1],
            "text_num_attention_heads": text_heads["num_attention_heads"],
            "text_num_key_value_heads": text_keys // text_heads["attention_head_dim"],
            "text_intermediate_size": shapes[f"{text_block}.ff.up.weight"][0],
            "num_layerwise_text_blocks": shapes_of.depth(shapes, "text_fusion.layerwise_blocks"),
            "num_refiner_text_blocks": shapes_of.depth(shapes, "text_fusion.refiner_blocks"),
        }
