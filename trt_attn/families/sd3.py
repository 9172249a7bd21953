"""Stable Diffusion 3 and 3.5."""

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from trt_attn.errors import InputError
from trt_attn.families import shapes_of
from trt_attn.families.attention import FusedProcessor, FusedSD3Processor
from trt_attn.families.base import Family, Pipeline, Ranges, Shapes
from trt_attn.families.bfl_names import FINAL_LAYER, sequential
from trt_attn.families.naming import Layers, Names, names, swapped, thirds

_HEAD_DIM = 64  # Only 3.5's norms show it.
_ATTENTION = names({"qkv": thirds("to_q", "to_k", "to_v"), "proj": "to_out.0", "ln_q": "norm_q", "ln_k": "norm_k"})
_IMAGE = (
    names({"adaLN_modulation.1": "norm1.linear", "mlp.fc1": "ff.net.0.proj", "mlp.fc2": "ff.net.2"})
    | names(_ATTENTION, "attn.", "attn.")
    | names(_ATTENTION, "attn2.", "attn2.")
)
_TEXT: dict[str, str | Layers] = {
    "adaLN_modulation.1": "norm1_context.linear",
    "attn.qkv": thirds("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    "attn.proj": "attn.to_add_out",
    "attn.ln_q": "attn.norm_added_q",
    "attn.ln_k": "attn.norm_added_k",
    "mlp.fc1": "ff_context.net.0.proj",
    "mlp.fc2": "ff_context.net.2",
}


def _tokens(pipe: Any, prompt: str) -> int:
    """CLIP is meant to see only the start, unless the pipeline has no T5."""
    if pipe.tokenizer_3 is not None:
        return len(pipe.tokenizer_3(prompt).input_ids)
    if (count := len(pipe.tokenizer(prompt).input_ids)) > pipe.tokenizer_max_length:
        raise InputError(f"The prompt has {count} tokens; with no T5, shorten it to {pipe.tokenizer_max_length}.")
    return count


class StableDiffusion3(Family):
    class_name = "SD3Transformer2DModel"
    signatures = ("joint_blocks.0.x_block.attn.qkv.weight", "pos_embed.pos_embed")
    resembles = ("FluxTransformer2DModel",)
    original_names = (
        names({"pos_embed": "pos_embed.pos_embed", "x_embedder.proj": "pos_embed.proj"} | FINAL_LAYER)
        | sequential("t_embedder", "time_text_embed.timestep_embedder")
        | sequential("y_embedder", "time_text_embed.text_embedder")
        | names(_IMAGE, "joint_blocks.#.x_block.", "transformer_blocks.#.")
        | names(_TEXT, "joint_blocks.#.context_block.", "transformer_blocks.#.")
    )
    sensitive_blocks = 1
    modulation_layers = ("*.norm1*.linear",)
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {"JointAttnProcessor2_0": FusedSD3Processor}
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "StableDiffusion3Pipeline": Pipeline(_tokens, max_sequence_length=256)
    }

    @property
    def default_ranges(self) -> Ranges:
        """The table of positions ends at `pos_embed_max_size` tokens of 16 pixels."""
        return Ranges(size=f"512x512..{(side := min(2048, 16 * self.settings.pos_embed_max_size))}x{side}")

    @classmethod
    def names_for(cls, shapes: Shapes, lora_keys: Collection[str] = ()) -> Names:
        """The last block's text has only a shift and a scale, which diffusers holds in the other order."""
        last = max(shapes_of.depth(shapes, blocks) for blocks in ("joint_blocks", "transformer_blocks")) - 1
        modulation = {"adaLN_modulation.1": swapped("norm1_context.linear")}
        return {
            **names(modulation, f"joint_blocks.{last}.context_block.", "transformer_blocks.#."),
            **cls.original_names,
        }

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        width, channels, patch, _ = shapes["pos_embed.proj.weight"]
        norm = shapes.get("transformer_blocks.0.attn.norm_q.weight")
        return {
            "patch_size": patch,
            "in_channels": channels,
            "out_channels": shapes["proj_out.weight"][0] // patch**2,
            "num_layers": shapes_of.depth(shapes, "transformer_blocks"),
            "attention_head_dim": (head_dim := norm[0] if norm else _HEAD_DIM),
            "num_attention_heads": width // head_dim,
            "joint_attention_dim": shapes["context_embedder.weight"][1],
            "caption_projection_dim": width,
            "pooled_projection_dim": shapes["time_text_embed.text_embedder.linear_1.weight"][1],
            "pos_embed_max_size": math.isqrt(shapes["pos_embed.pos_embed"][1]),
            "dual_attention_layers": shapes_of.blocks_with(shapes, "transformer_blocks", "attn2.to_q.weight"),
            "qk_norm": "rms_norm" if norm else None,
        }
