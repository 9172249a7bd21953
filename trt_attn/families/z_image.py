"""Z-Image and Z-Image Turbo."""

from collections.abc import Mapping
from typing import Any, ClassVar

from trt_attn.families import shapes_of
from trt_attn.families.attention import FusedProcessor, FusedZImageProcessor
from trt_attn.families.base import HEAD_DIM, Family, Pipeline, Ranges, Shapes
from trt_attn.families.naming import Layers, names, thirds

_TURBO_SHIFT = 3  # The base model's scheduler has 6, and nothing else in their folders' settings tells them apart.
_ATTENTION: dict[str, str | Layers] = {
    "qkv": thirds("to_q", "to_k", "to_v"),
    "out": "to_out.0",
    "q_norm": "norm_q",
    "k_norm": "norm_k",
}


def _attention(blocks: str) -> dict[str, Layers]:
    return names(_ATTENTION, f"{blocks}.#.attention.", f"{blocks}.#.attention.")


def _tokens(pipe: Any, prompt: str) -> int:
    chat = [{"role": "user", "content": prompt}]
    text = pipe.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=True)
    return len(pipe.tokenizer(text).input_ids)


class ZImage(Family):
    class_name = "ZImageTransformer2DModel"
    signatures = ("cap_pad_token",)
    original_names = (
        names({"x_embedder": "all_x_embedder.2-1"})
        | names(
            {"linear": "linear", "adaLN_modulation.1": "adaLN_modulation.1"}, "final_layer.", "all_final_layer.2-1."
        )
        | _attention("layers")
        | _attention("noise_refiner")
        | _attention("context_refiner")
        | _attention("siglip_refiner")
    )
    unused_tensors = ("norm_final.",)
    sensitive_blocks = 1
    modulation_layers = ("*.adaLN_modulation.0",)
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {"ZSingleStreamAttnProcessor": FusedZImageProcessor}
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "ZImagePipeline": Pipeline(
            _tokens,
            pad_multiple=1,
            step_distilled=lambda pipe, config: pipe.scheduler.config.get("shift") == _TURBO_SHIFT,
            distilled_steps=lambda pipe: 8,
            no_guidance=0.0,
        )
    }

    @property
    def default_ranges(self) -> Ranges:
        return Ranges()

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        width, patch_channels = shapes["all_x_embedder.2-1.weight"]
        siglip = shapes.get("siglip_embedder.1.weight")
        return {
            "in_channels": patch_channels // 4,
            "dim": width,
            "n_layers": shapes_of.depth(shapes, "layers"),
            "n_refiner_layers": shapes_of.depth(shapes, "noise_refiner"),
            "n_heads": width // HEAD_DIM,
            "n_kv_heads": width // HEAD_DIM,
            "qk_norm": "layers.0.attention.norm_q.weight" in shapes,
            "cap_feat_dim": shapes["cap_embedder.1.weight"][1],
            "siglip_feat_dim": siglip and siglip[1],
        }
