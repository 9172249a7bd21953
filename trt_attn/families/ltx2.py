"""LTX-2, 2.3 and 2.5, which make video and sound together."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from trt_attn.families import shapes_of
from trt_attn.families.base import Family, Pipeline, Ranges, Shapes
from trt_attn.families.naming import names

_PIPELINE = Pipeline(lambda pipe, prompt: len(pipe.tokenizer(prompt.strip()).input_ids), max_sequence_length=1024)
_CONNECTORS = ("video_embeddings_connector.", "audio_embeddings_connector.", "text_embedding_projection.")
_HEAD_DIMS = {"": 128, "audio_": 64}  # by each stream's prefix. The norms span all heads, so no shape shows them.
_MODULATIONS = {
    **{f"{stream}adaln_single": f"{stream}time_embed" for stream in _HEAD_DIMS},
    **{f"{stream}prompt_adaln_single": f"{stream}prompt_adaln" for stream in _HEAD_DIMS},
    **{f"av_ca_{kind}_scale_shift_adaln_single": f"av_cross_attn_{kind}_scale_shift" for kind in ("video", "audio")},
    "av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
    "av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
}
_IN_MODULATION = ("emb.timestep_embedder.linear_1", "emb.timestep_embedder.linear_2", "linear")
_ATTENTIONS = ("attn1", "attn2", "audio_attn1", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn")
_BLOCK = {f"{attention}.{x}_norm": f"{attention}.norm_{x}" for attention in _ATTENTIONS for x in "qk"} | {
    f"scale_shift_table_a2v_ca_{kind}": f"{kind}_a2v_cross_attn_scale_shift_table" for kind in ("video", "audio")
}
_IN_HEADER = {key: key for key in ("rope_type", "norm_eps", "timestep_scale_multiplier")} | {
    "positional_embedding_theta": "rope_theta",
    "av_ca_timestep_scale_multiplier": "cross_attn_timestep_scale_multiplier",
}
_POSITIONS_IN_HEADER = {
    "positional_embedding_max_pos": ("pos_embed_max_pos", "base_height", "base_width"),
    "audio_positional_embedding_max_pos": ("audio_pos_embed_max_pos",),
}


class LTX2(Family):
    class_name = "LTX2VideoTransformer3DModel"
    signatures = ("av_ca_a2v_gate_adaln_single.linear.weight", "av_cross_attn_video_a2v_gate.linear.weight")
    original_names = (
        names({f"{stream}patchify_proj": f"{stream}proj_in" for stream in _HEAD_DIMS})
        | names({f"{old}.{layer}": f"{new}.{layer}" for old, new in _MODULATIONS.items() for layer in _IN_MODULATION})
        | names(_BLOCK, "transformer_blocks.#.", "transformer_blocks.#.")
    )
    unused_tensors = (*_CONNECTORS, "audio_vae.", "vocoder.", "duration_head.")  # the pipeline's other models
    sensitive_blocks = 2
    sensitive_layers = ("*.to_gate_logits",)
    pipelines: ClassVar[Mapping[str, Pipeline]] = {"LTX2Pipeline": _PIPELINE}
    edit_pipelines: ClassVar[Mapping[str, Pipeline]] = {
        "LTX2ImageToVideoPipeline": replace(_PIPELINE, needs_image=True)
    }
    makes_video = True

    @property
    def default_ranges(self) -> Ranges:
        return Ranges(size="512x512..768x768", batch="1", text_tokens="1..1024", frames="1..121")

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        block, captions = "transformer_blocks.0.", shapes.get("caption_projection.linear_1.weight")
        config: dict[str, Any] = {"caption_channels": captions[1]} if captions else {}
        for stream, head_dim in _HEAD_DIMS.items():
            width, channels = shapes[f"{stream}proj_in.weight"]
            config |= {
                f"{stream}in_channels": channels,
                f"{stream}out_channels": shapes[f"{stream}proj_out.weight"][0],
                f"{stream}attention_head_dim": head_dim,
                f"{stream}num_attention_heads": width // head_dim,
                f"{stream}cross_attention_dim": shapes[f"{block}{stream}attn2.to_k.weight"][1],
                f"{stream}gated_attn": f"{block}{stream}attn1.to_gate_logits.weight" in shapes,
                f"{stream}cross_attn_mod": shapes[f"{block}{stream}scale_shift_table"][0] == 9,
                f"{stream}ff_bias": f"{block}{stream}ff.net.2.bias" in shapes,
            }
        return config | {
            "num_layers": shapes_of.depth(shapes, "transformer_blocks"),
            "use_prompt_embeddings": bool(captions),
            "use_prompt_adaln_single": "prompt_adaln.linear.weight" in shapes or not config["cross_attn_mod"],
            "use_keyframes_abs_pos_embedding": "keyframes_abs_pos_embedding" in shapes,
        }

    @classmethod
    def usual_config(cls, shapes: Shapes) -> dict[str, Any]:
        """Blocks can be perturbed since 2.3, which also added the gates."""
        return {"rope_type": "split", "perturbed_attn": "transformer_blocks.0.attn1.to_gate_logits.weight" in shapes}

    @classmethod
    def header_config(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        config = {new: stated[old] for old, new in _IN_HEADER.items() if old in stated}
        for old, keys in _POSITIONS_IN_HEADER.items():
            config |= zip(keys, stated[old], strict=False) if isinstance(stated.get(old), list) else {}
        precision = stated.get("frequencies_precision")
        return config | ({"rope_double_precision": precision == "float64"} if precision else {})
