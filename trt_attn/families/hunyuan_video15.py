"""HunyuanVideo 1.5. Tencent's files, ComfyUI's and the trainers' name its layers in slightly different ways."""

from collections.abc import Mapping
from typing import Any, ClassVar

from trt_attn.families import shapes_of
from trt_attn.families.attention import FusedHunyuanVideo15Processor, FusedProcessor
from trt_attn.families.base import Family, Pipeline, Ranges, Shapes
from trt_attn.families.bfl_names import DOUBLE, FINAL_LAYER, IN_DOUBLE, mlp, sequential
from trt_attn.families.hunyuan_video15_vae import mask_frames_without_loop
from trt_attn.families.naming import names, same, thirds

_EMBEDDERS = {
    "time_in": "time_embed.timestep_embedder",
    "time_r_in": "time_embed.timestep_embedder_r",
    "txt_in.t_embedder": "context_embedder.time_text_embed.timestep_embedder",
}
_POOLED = ("txt_in.c_embedder", "context_embedder.time_text_embed.text_embedder")
_REFINER = ("txt_in.individual_token_refiner.blocks.#.", "context_embedder.token_refiner.refiner_blocks.#.")
_MLP = {"fc1": "net.0.proj", "fc2": "net.2"}
_GLYPHS = {"layernorm": "norm", "fc1": "linear_1", "fc2": "linear_2", "fc3": "linear_3"}
_VISION = {"0": "norm_in", "1": "linear_1", "3": "linear_2", "4": "norm_out"}
_BLOCK = (
    names({"img_mod.linear": "norm1.linear", "txt_mod.linear": "norm1_context.linear"})
    | names({x: f"to_{x}" for x in "qkv"} | {f"{x}_norm": f"norm_{x}" for x in "qk"}, "img_attn_", "attn.")
    | names({x: f"add_{x}_proj" for x in "qkv"} | {f"{x}_norm": f"norm_added_{x}" for x in "qk"}, "txt_attn_", "attn.")
    | names({"img_attn_proj": "attn.to_out.0", "txt_attn_proj": "attn.to_add_out"})
    | names(_MLP, "img_mlp.", "ff.")
    | names(_MLP, "txt_mlp.", "ff_context.")
)
_REFINER_BLOCK = (
    names(same("norm1", "norm2") | {"adaLN_modulation.1": "norm_out.linear"})
    | names({"qkv": thirds("to_q", "to_k", "to_v"), "proj": "to_out.0"}, "self_attn_", "attn.")
    | names(_MLP | {"0": "net.0.proj", "2": "net.2"}, "mlp.", "ff.")
)


def _tokens(pipe: Any, prompt: str) -> int:
    chat = [{"role": "system", "content": pipe.system_message}, {"role": "user", "content": prompt or " "}]
    tokens = pipe.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=True, return_dict=True)
    return len(tokens["input_ids"]) - pipe.prompt_template_encode_start_idx


class HunyuanVideo15(Family):
    class_name = "HunyuanVideo15Transformer3DModel"
    signatures = ("cond_type_embedding.weight", "cond_type_embed.weight")
    resembles = ("FluxTransformer2DModel",)
    original_names = (
        names({"img_in.proj": "x_embedder.proj", "cond_type_embedding": "cond_type_embed"} | FINAL_LAYER)
        | {old: new for form in (sequential, mlp) for pair in _EMBEDDERS.items() for old, new in form(*pair).items()}
        | names(same("linear_1", "linear_2"), *(f"{prefix}." for prefix in _POOLED))
        | mlp(*_POOLED)
        | names({"txt_in.input_embedder": "context_embedder.proj_in"})
        | names(_GLYPHS, "byt5_in.", "context_embedder_2.")
        | names(_VISION, "vision_in.proj.", "image_embedder.")
        | names(_REFINER_BLOCK, *_REFINER)
        | names({**_BLOCK, **DOUBLE}, *IN_DOUBLE)
    )
    sensitive_blocks = 1
    modulation_layers = ("*.norm*.linear",)
    sibling_layers = ("^time_r_in_", "_timestep_embedder_r_")  # the step-distilled model's
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {
        "HunyuanVideo15AttnProcessor2_0": FusedHunyuanVideo15Processor
    }
    pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "HunyuanVideo15Pipeline": Pipeline(_tokens, max_sequence_length=1000)
    }
    makes_video = True

    @property
    def default_ranges(self) -> Ranges:
        size = "480x480..848x848" if self.settings.target_size <= 640 else "720x720..1280x1280"
        return Ranges(size=size, batch="1", text_tokens="1..1000", frames="1..121")

    def make_traceable(self, component: Any) -> None:
        mask_frames_without_loop(component)

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        width, channels, frames, patch, _ = shapes["x_embedder.proj.weight"]
        return shapes_of.heads(shapes, "transformer_blocks.0.attn") | {
            "in_channels": channels,
            "out_channels": shapes["proj_out.weight"][0] // (frames * patch**2),
            "patch_size": patch,
            "patch_size_t": frames,
            "num_layers": shapes_of.depth(shapes, "transformer_blocks"),
            "num_refiner_layers": shapes_of.depth(shapes, "context_embedder.token_refiner.refiner_blocks"),
            "mlp_ratio": shapes["transformer_blocks.0.ff.net.2.weight"][1] / width,
            "text_embed_dim": shapes["context_embedder.proj_in.weight"][1],
            "text_embed_2_dim": shapes["context_embedder_2.norm.weight"][0],
            "image_embed_dim": shapes["image_embedder.norm_in.weight"][0],
            "use_meanflow": "time_embed.timestep_embedder_r.linear_1.weight" in shapes,
        }

    @classmethod
    def usual_config(cls, shapes: Shapes) -> dict[str, Any]:
        """The 480p and 720p models have the same shapes, and the pipelines size a video by this."""
        return {"target_size": None}
