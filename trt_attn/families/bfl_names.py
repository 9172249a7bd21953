"""The original layer names that Black Forest Labs' models and their relatives share, in single files and LoRAs."""

from trt_attn.families.naming import Layers, names, split, swapped, thirds


def mlp(old: str, new: str) -> dict[str, Layers]:
    return names({"in_layer": "linear_1", "out_layer": "linear_2"}, f"{old}.", f"{new}.")


def sequential(old: str, new: str) -> dict[str, Layers]:
    """The same two layers, as Stable Diffusion 3 and HunyuanVideo name them."""
    return names({"mlp.0": "linear_1", "mlp.2": "linear_2"}, f"{old}.", f"{new}.")


IN_DOUBLE, IN_SINGLE = (
    ("double_blocks.#.", "transformer_blocks.#."),
    ("single_blocks.#.", "single_transformer_blocks.#."),
)
_OUTER: dict[str, str | Layers] = {"img_in": "x_embedder", "txt_in": "context_embedder"}
FINAL_LAYER: dict[str, str | Layers] = {
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": swapped("norm_out.linear"),
}
DOUBLE: dict[str, str | Layers] = {
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    "img_attn.qkv": thirds("attn.to_q", "attn.to_k", "attn.to_v"),
    "txt_attn.qkv": thirds("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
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
BFL = names(_OUTER | FINAL_LAYER) | names(DOUBLE, *IN_DOUBLE) | names(_SINGLE, *IN_SINGLE)

GUIDANCE_LAYERS = ("^guidance_in_", "_guidance_embedder_")  # which a step-distilled sibling lacks
