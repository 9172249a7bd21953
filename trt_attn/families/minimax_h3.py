"""MiniMax-H3, which makes video and sound together. diffusers has only a modular pipeline for it."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from trt_attn.errors import InputError
from trt_attn.families import shapes_of
from trt_attn.families.attention import FusedMiniMaxH3Processor, FusedProcessor
from trt_attn.families.base import Family, Pipeline, Ranges, Shapes
from trt_attn.families.naming import Layers, Names, interleaved, names, same, swapped, thirds

_QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
_OUTER = {
    "video_patch_proj": "proj_in",
    "audio_patch_proj": "audio_proj_in",
    "condition_proj": "context_embedder",
    "time_embedder.proj_in": "time_embedder.linear_1",
    "time_embedder.proj_out": "time_embedder.linear_2",
    "final_layer.norm": "norm_out.norm",
    "final_layer.adaln_proj.linear": "norm_out.linear",
    "final_layer.video_out": "proj_out",
    "final_layer.audio_out": "audio_proj_out",
}
_BLOCK: dict[str, str | Layers] = {
    **same("norm1", "norm2", "adaln_proj.linear"),
    "attn.qkv_proj": thirds(*_QKV),
    "attn.out_proj": "attn.to_out.0",
    "attn.q_norm": "attn.norm_q",
    "attn.k_norm": "attn.norm_k",
    "mlp.fc1": swapped("ff.net.0.proj"),
    "mlp.fc2": "ff.net.2",
}


def _in_blocks(table: Mapping[str, str | Layers]) -> dict[str, Layers]:
    refiner = names(table, "token_refiner.blocks.#.", "token_refiner.refiner_blocks.#.")
    return refiner | names(table, "blocks.#.", "transformer_blocks.#.")


class MiniMaxH3(Family):
    class_name = "MiniMaxH3Transformer3DModel"
    signatures = ("token_refiner.blocks.0.attn.qkv_proj.weight", "token_refiner.final_norm.weight")
    original_names = names(_OUTER) | _in_blocks(_BLOCK)
    stacked_qkv = "blocks.*.attn.qkv_proj.weight"
    unused_tensors = ("rope.inv_freq",)
    sensitive_blocks = 1
    modulation_layers = ("*.adaln_proj.linear",)
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {"MiniMaxH3AttnProcessor": FusedMiniMaxH3Processor}
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "MiniMaxH3ModularPipeline": Pipeline(
            lambda pipe, prompt: len(pipe.tokenizer(prompt, add_special_tokens=False).input_ids),
            guided=lambda pipe: False,
            max_sequence_length=2048,  # It has no such keyword, and cuts nothing off.
            pad_multiple=1,
        )
    }
    makes_video = True

    @property
    def default_ranges(self) -> Ranges:
        """Its shortest video, of 5 seconds."""
        return Ranges(size="768x768..1344x1344", batch="1", text_tokens="1..2048", frames="124")

    @classmethod
    def names_for(cls, shapes: Shapes, lora_keys: Collection[str] = ()) -> Names:
        """DiffSynth-Studio, known by PEFT's adapter name in its keys, keeps each head's Q, K and V together."""
        if not any(".qkv_proj.lora_B.default." in key for key in lora_keys):
            return cls.original_names
        heads = shapes_of.heads(shapes, "transformer_blocks.0.attn")["num_attention_heads"]
        return {**cls.original_names, **_in_blocks({"attn.qkv_proj": interleaved(_QKV, heads)})}

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        if "adaln_t_table" in shapes:
            raise InputError("This MiniMax-H3 is pruned to an adaln_t_table, which diffusers lacks. Use a whole one.")
        width, patch_channels = shapes["proj_in.weight"]
        time_width, frequencies = shapes["time_embedder.linear_1.weight"]
        return shapes_of.heads(shapes, "transformer_blocks.0.attn") | {
            "hidden_size": width,
            "num_layers": shapes_of.depth(shapes, "transformer_blocks"),
            "num_refiner_layers": shapes_of.depth(shapes, "token_refiner.refiner_blocks"),
            "ffn_dim": shapes["transformer_blocks.0.ff.net.2.weight"][1],
            "in_channels": patch_channels // 4,
            "audio_in_channels": shapes["audio_proj_in.weight"][1],
            "text_dim": shapes["context_embedder.weight"][1],
            "freq_dim": frequencies,
            "time_embed_hidden_dim": time_width,
            "time_embed_dim": shapes["time_embedder.linear_2.weight"][0],
        }
