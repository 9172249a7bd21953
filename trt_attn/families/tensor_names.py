"""Each family's original layer names, and the layers by which its published models differ.

Single files and LoRAs use the original names. Qwen-Image's are the same as diffusers'.
"""

from trt_attn.families.naming import Layers, Names, names, split, swapped


def _mlp(old: str, new: str) -> dict[str, Layers]:
    return names({"in_layer": "linear_1", "out_layer": "linear_2"}, f"{old}.", f"{new}.")


_IN_DOUBLE, _IN_SINGLE = (
    ("double_blocks.#.", "transformer_blocks.#."),
    ("single_blocks.#.", "single_transformer_blocks.#."),
)
_OUTER: dict[str, str | Layers] = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": swapped("norm_out.linear"),
}
_DOUBLE: dict[str, str | Layers] = {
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
_SINGLE: dict[str, str | Layers] = {
    "modulation.lin": "norm.linear",
    "linear1": split({"attn.to_q": 1, "attn.to_k": 1, "attn.to_v": 1, "proj_mlp": 4}),
    "linear2": "proj_out",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}
_BFL = names(_OUTER) | names(_DOUBLE, *_IN_DOUBLE) | names(_SINGLE, *_IN_SINGLE)

FLUX1 = (
    _BFL
    | _mlp("time_in", "time_text_embed.timestep_embedder")
    | _mlp("vector_in", "time_text_embed.text_embedder")
    | _mlp("guidance_in", "time_text_embed.guidance_embedder")
)

CHROMA = _BFL | _mlp("distilled_guidance_layer.layers.#", "distilled_guidance_layer.layers.#")

_FLUX2_MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
FLUX2 = (
    _BFL
    | _mlp("time_in", "time_guidance_embed.timestep_embedder")
    | _mlp("guidance_in", "time_guidance_embed.guidance_embedder")
    | names({f"{name}.lin": f"{name}.linear" for name in _FLUX2_MODULATIONS})
    | names({"img_mlp.0": "ff.linear_in", "txt_mlp.0": "ff_context.linear_in"}, *_IN_DOUBLE)
    | names({"img_mlp.2": "ff.linear_out", "txt_mlp.2": "ff_context.linear_out"}, *_IN_DOUBLE)
    | names({"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}, *_IN_SINGLE)
)

_FLUX3_MODULATIONS = [
    f"{kind}_stream_modulations.{mode}" for kind in ("early", "single") for mode in ("txt", "image", "image_cond")
]
_FLUX3_BLOCK = {
    "q_proj": "attn.to_q",
    "k_proj": "attn.to_k",
    "v_proj": "attn.to_v",
    "attn_out": "attn.to_out.0",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
    "mlp_in": "ff.linear_in",
    "mlp_out": "ff.linear_out",
}
FLUX3 = (
    names({"txt_in": "context_embedder", "final_layer.image.linear": "proj_out"})
    | names({"final_layer.image.adaLN_modulation.1": swapped("norm_out.linear")})
    | names({"image": "image", "image_cond": "image_cond"}, "emb_in.", "x_embedders.")
    | names({f"{path}.lin": f"{path}.linear" for path in _FLUX3_MODULATIONS})
    | _mlp("time_in", "timestep_embedder")
    | _mlp("ref_time_in", "target_timestep_embedder")
    | names(_FLUX3_BLOCK, "txt_mode_blocks.#.", "txt_mode_blocks.#.")
    | names(_FLUX3_BLOCK, "content_mode_blocks.image.#.", "mode_blocks.image.#.")
    | names(_FLUX3_BLOCK, "content_mode_blocks.image_cond.#.", "mode_blocks.image_cond.#.")
    | names(_FLUX3_BLOCK, "single_blocks.#.", "single_transformer_blocks.#.")
)

_WAN_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_WAN_BLOCK = {"ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2", "norm3": "norm2", "modulation": "scale_shift_table"}
_WAN_CONDITIONS = {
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
_WAN_CLIP_KEYS = {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
WAN = (
    names({"head.head": "proj_out", "head.modulation": "scale_shift_table"})
    | names(_WAN_CONDITIONS, "", "condition_embedder.")
    | names(_WAN_BLOCK, "blocks.#.", "blocks.#.")
    | names(_WAN_ATTENTION, "blocks.#.self_attn.", "blocks.#.attn1.")
    | names(_WAN_ATTENTION | _WAN_CLIP_KEYS, "blocks.#.cross_attn.", "blocks.#.attn2.")
)

# Both tables are keyed by the diffusers class.
ORIGINAL_NAMES: dict[str, Names] = {
    "FluxTransformer2DModel": FLUX1,
    "ChromaTransformer2DModel": CHROMA,
    "Flux2Transformer2DModel": FLUX2,
    "Flux3Transformer2DModel": FLUX3,
    "WanTransformer3DModel": WAN,
}
# Patterns for the layers that a sibling model has, and this one may lack or have in another shape. They are searched
# for in a layer's name, in either naming, with underscores for dots. A LoRA's changes to those layers are left out.
SIBLING_LAYERS: dict[str, tuple[str, ...]] = {
    # FLUX.1-schnell lacks dev's guidance embedder, and both lack Chroma's approximator.
    "FluxTransformer2DModel": ("^guidance_in_", "_guidance_embedder_", "^distilled_guidance_layer_"),
    # Chroma is FLUX.1 without its time embedders and its modulation layers.
    "ChromaTransformer2DModel": (
        "^(time|vector|guidance)_in_",
        "^time_text_embed_",
        "_(mod|modulation)_lin$",
        "(^|_)norm(1|1_context|_out)?_linear$",
        "^final_layer_adaLN_modulation_1$",
    ),
    "Flux2Transformer2DModel": ("^guidance_in_", "_guidance_embedder_"),
    # Only the distilled model embeds a second timestep.
    "Flux3Transformer2DModel": ("^ref_time_in_", "^target_timestep_embedder_"),
    "QwenImageTransformer2DModel": ("_addition_t_embedding$",),  # Qwen-Image-Layered's
    # Image-to-video has more input channels and attends to CLIP's embeddings. VACE adds blocks of its own.
    "WanTransformer3DModel": (
        "^patch_embedding$",
        "^img_emb_",
        "_image_embedder_",
        "_[kv]_img$",
        "_(add_[kv]_proj|norm_added_k|to_added_kv)$",
        "^vace_",
    ),
}
