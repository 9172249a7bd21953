"""The transformers that make images, each with the call that its pipeline makes."""

import torch
from diffusers.models.embeddings import get_2d_rotary_pos_embed, get_2d_rotary_pos_embed_lumina
from diffusers.models.transformers.transformer_glm_image import GlmImageKVCache

from tests.transformer_classes.cases import AXES, HEAD, POOLED, TEXT, WIDTH, case

FOUR_AXES = (8, 8, 8, 8)


def flux(s, axes=3, **others):
    image_ids = torch.nn.functional.pad(s.positions(), (0, axes - 3)).float()
    return s.call(s.each(s.area, 4), 1.0, img_ids=image_ids, txt_ids=torch.zeros(s.text, axes), **others)


def joint_mask(s, dtype):
    return torch.cat([s.mask(dtype), torch.ones(s.batch, s.area, dtype=dtype)], 1)


def fibo(s):
    mask = joint_mask(s, torch.bool)
    options = {} if mask.all() else {"attention_mask": mask[:, None, None]}
    return flux(s, text_encoder_layers=[s.each(s.text, 12) for _ in range(4)], joint_attention_kwargs=options)


def qwen(s):
    shapes = [[(1, s.rows, s.columns)]] * s.batch
    return s.call(s.each(s.area, 4), 1.0, encoder_hidden_states_mask=s.mask(), img_shapes=shapes)


def nucleus(s):
    return qwen(s) | {"img_shapes": [(1, s.rows, s.columns)] * s.batch}


def qwen21(s):
    return qwen(s) | {"img_mask": (torch.arange(s.text + s.area // 4) >= s.text).repeat(s.batch, 1)}


def krea(s):
    ids = torch.cat([torch.zeros(s.text, 3), s.positions()])
    text = {"encoder_hidden_states": s.each(s.text, 3, WIDTH), "encoder_attention_mask": s.mask(torch.bool)}
    return s.call(s.each(s.area, 4), 1.0, position_ids=ids, **text)


def pixel_sizes(s, *names):
    size = torch.tensor([[16.0 * s.rows, 16.0 * s.columns]]).repeat(s.batch, 1)
    return {name: size.clone() for name in names} | {"crop_coords": torch.zeros(s.batch, 2)}


def cogview(s):
    return s.call(s.image(), **pixel_sizes(s, "original_size", "target_size"))


def glm(s):
    prior = {"prior_token_id": s.integers(50, s.batch, s.area), "prior_token_drop": s.each(s.area) > 0}
    return s.call(s.image(), **prior, **pixel_sizes(s, "target_size"), kv_caches=GlmImageKVCache(2))


def dit(s):
    """Its pipeline makes only the size in its config."""
    return {"hidden_states": s.each(4, 10, 10), "timestep": s.time().long(), "class_labels": s.integers(1000, s.batch)}


def hunyuan_dit(s):
    """Both prompts are padded to the lengths in its config."""
    grid = s.rows, s.columns
    return s.call(s.image()) | {
        "encoder_hidden_states": s.each(6, WIDTH),
        "text_embedding_mask": (s.each(6) > -1).long(),
        "encoder_hidden_states_t5": s.each(5, TEXT),
        "text_embedding_mask_t5": (s.each(5) > -1).long(),
        "image_meta_size": torch.cat([*pixel_sizes(s, "original", "target").values()], 1),
        "style": torch.zeros(s.batch, dtype=torch.int64),
        "image_rotary_emb": get_2d_rotary_pos_embed(HEAD, ((0, 0), grid), grid, output_type="pt"),
    }


def hunyuan_image(s):
    glyphs = {"encoder_hidden_states_2": s.each(s.text + 2, 12), "encoder_attention_mask_2": s.each(s.text + 2) > 0}
    return s.call(s.image(patch=1), encoder_attention_mask=s.mask(), **glyphs)


def hidream(s):
    return {
        "hidden_states": s.image(),
        "timesteps": s.time(),
        "encoder_hidden_states_t5": s.each(s.text, TEXT),
        "encoder_hidden_states_llama3": s.noise(4, s.batch, s.text, TEXT),
        "pooled_embeds": s.each(POOLED),
    }


def ideogram(s, text_length=None):
    """One sequence, with the padding first. Its indicator is 0 for padding, 3 for text and 2 for the image."""
    real = torch.cat([s.mask().flip(1), torch.ones(s.batch, s.area, dtype=torch.int64)], 1)
    ids = torch.cat([torch.arange(s.text)[:, None].expand(-1, 3), s.positions() + 100]).repeat(s.batch, 1, 1)
    kinds = real * torch.tensor([3] * s.text + [2] * s.area)
    text = s.each(text_length or s.text + s.area, TEXT)
    layout = {"position_ids": ids, "segment_ids": 2 * real - 1, "indicator": kinds}
    return s.call(s.each(s.text + s.area, 4), 1.0, encoder_hidden_states=text, **layout)


def joy_plus(s):
    shapes = [[(1, s.rows, s.columns), (1, s.rows, s.columns)]] * s.batch
    return s.call(s.each(2 * s.area, 4, 1, 2, 2), encoder_hidden_states_mask=s.mask(), shape_list=shapes)


def lumina(s):
    tables = get_2d_rotary_pos_embed_lumina(HEAD, 16, 16)
    return s.call(s.image(), 1.0, encoder_mask=s.mask(), image_rotary_emb=tables, cross_attention_kwargs={})


def minimax_image(s):
    is_text = torch.arange(s.text + s.area) < s.text
    return {
        "hidden_states": s.noise(1, s.area, 16),
        "encoder_hidden_states": s.noise(1, s.text, TEXT),
        "timestep": s.noise(2).sigmoid(),
        "timestep_indices": is_text.long(),
        "token_tags": is_text.long(),
        "position_ids": torch.cat([torch.arange(s.text)[:, None] * torch.eye(3)[0], s.positions()]),
        "image_indices": s.text + torch.arange(s.area),
        "text_indices": torch.arange(s.text),
        "pdd_step_index": 1,
    }


def omnigen(s):
    tokens = s.text + 1 + s.area
    mask = torch.ones(s.batch, tokens, tokens).tril()
    mask[:, -s.area :] = 1
    return {
        "hidden_states": s.image(),
        "timestep": s.time(1.0),
        "input_ids": s.integers(50, s.batch, s.text),
        "input_img_latents": [],
        "input_image_sizes": {},
        "attention_mask": mask,
        "position_ids": torch.arange(tokens).repeat(s.batch, 1),
    }


def unet_layer(s):
    return {"hidden_states": s.image(patch=1), "encoder_hidden_states": s.each(s.text, WIDTH)}


def z_image(s):
    prompts = [s.noise(length, TEXT) for length in s.lengths().tolist()]
    return {"x": list(s.video(frames=1)), "t": s.time(1.0), "cap_feats": prompts}


def masked(patch):
    return lambda s: s.call(s.image(patch=patch), encoder_attention_mask=s.mask())


IDEOGRAM = {"adaln_dim": 16, "llm_features_dim": TEXT, "mrope_section": (6, 5, 5)}
MINIMAX = {"time_embed_hidden_dim": 40, "rope_freq_dim": 4}  # RoPE turns 24 of a head's 32 channels.

IMAGES = {
    "AuraFlowTransformer2DModel": case(lambda s: s.call(s.image(), 1.0), pos_embed_max_size=256),
    "BriaFibo2Transformer2DModel": case(
        lambda s: s.call(
            s.image(), 1.0, encoder_hidden_states=s.each(2, s.text, TEXT), encoder_attention_mask=s.mask() > 0
        ),
        single_differs=True,
        injection_layer_ids=(1,),
        perceiver_num_layers=1,
        min_num_gist_tokens=4,
        max_num_gist_tokens=18,
        gist_step=1,
        gist_min_text_len=2,
        gist_max_text_len=16,
    ),
    "BriaFiboTransformer2DModel": case(fibo, single_differs=True, text_encoder_dim=12),
    "BriaTransformer2DModel": case(flux),
    "ChromaTransformer2DModel": case(
        lambda s: flux(s, attention_mask=joint_mask(s, torch.float32)),
        approximator_hidden_dim=16,
        approximator_layers=1,
    ),
    "CogView3PlusTransformer2DModel": case(cogview, condition_dim=8, pos_embed_max_size=16),
    "CogView4Transformer2DModel": case(cogview, condition_dim=8, rope_axes_dim=(16, 16)),
    "DiTTransformer2DModel": case(dit, sample_size=10),
    "DreamLiteTransformer2DModel": case(
        lambda s: unet_layer(s) | {"encoder_attention_mask": s.mask()}, qk_norm="rms_norm"
    ),
    "ErnieImageTransformer2DModel": case(
        lambda s: {
            "hidden_states": s.image(patch=1),
            "timestep": s.time(),
            "text_bth": s.each(s.text, TEXT),
            "text_lens": s.lengths(),
        },
        text_in_dim=TEXT,
    ),
    "Flux2Transformer2DModel": case(lambda s: flux(s, 4, guidance=s.time(1.0)), axes_dims_rope=FOUR_AXES),
    "Flux3Transformer2DModel": case(lambda s: flux(s, 4), axes_dims_rope=FOUR_AXES, cond_in_channels=4),
    "FluxTransformer2DModel": case(lambda s: flux(s, pooled_projections=s.each(POOLED))),
    "GlmImageTransformer2DModel": case(glm, condition_dim=8, prior_vq_quantizer_codebook_size=50),
    "HiDreamImageTransformer2DModel": case(
        hidream,
        patch_size=2,
        caption_channels=[TEXT, TEXT],
        text_emb_dim=POOLED,
        max_resolution=(16, 16),
        llama_layers=[0, 1, 2, 3],
    ),
    "HunyuanDiT2DModel": case(
        hunyuan_dit, patch_size=2, num_layers=4, cross_attention_dim_t5=TEXT, text_len=6, text_len_t5=5
    ),
    "HunyuanImageTransformer2DModel": case(hunyuan_image, text_embed_2_dim=12, rope_axes_dim=(16, 16)),
    "Ideogram46Transformer2DModel": case(lambda s: ideogram(s, s.text), **IDEOGRAM),
    "Ideogram4Transformer2DModel": case(ideogram, **IDEOGRAM),
    "JoyImageEditPlusTransformer3DModel": case(joy_plus),
    "JoyImageEditTransformer3DModel": case(lambda s: s.call(s.each(2, 4, 1, 2 * s.rows, 2 * s.columns))),
    "Krea2Transformer2DModel": case(
        krea,
        num_key_value_heads=1,
        text_num_attention_heads=2,
        text_num_key_value_heads=2,
        text_hidden_dim=WIDTH,
        num_text_layers=3,
        text_intermediate_size=48,
    ),
    "LongCatImageTransformer2DModel": case(flux),
    "Lumina2Transformer2DModel": case(
        lambda s: s.call(s.image(), 1.0, encoder_attention_mask=s.mask()), single_differs=True, num_kv_heads=1
    ),
    "LuminaNextDiT2DModel": case(lumina, num_kv_heads=1, cross_attention_dim=TEXT),
    "MiniMaxH3ImageTransformer2DModel": case(minimax_image, **MINIMAX),
    "NucleusMoEImageTransformer2DModel": case(
        nucleus,
        num_key_value_heads=1,
        dense_moe_strategy="leave_first_block_dense",
        num_experts=4,
        moe_intermediate_dim=16,
        capacity_factors=2.0,
    ),
    "OmniGenTransformer2DModel": case(
        omnigen,
        num_key_value_heads=2,
        pad_token_id=0,
        vocab_size=50,
        pos_embed_max_size=16,
        rope_scaling={"short_factor": [1.0] * (HEAD // 2), "long_factor": [2.0] * (HEAD // 2)},
    ),
    "OvisImageTransformer2DModel": case(flux),
    "PRXTransformer2DModel": case(
        lambda s: s.call(s.image(), 1.0, attention_mask=s.mask(torch.bool)), axes_dim=[16, 16]
    ),
    "PixArtTransformer2DModel": case(
        lambda s: masked(2)(s) | {"added_cond_kwargs": {"resolution": None, "aspect_ratio": None}}, sample_size=64
    ),
    "QwenImage21Transformer2DModel": case(qwen21),
    "QwenImageTransformer2DModel": case(qwen),
    "SD3Transformer2DModel": case(
        lambda s: s.call(s.image(), pooled_projections=s.each(POOLED)),
        pos_embed_max_size=16,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    ),
    "SanaTransformer2DModel": case(masked(1)),
    "Transformer2DModel": case(unet_layer, in_channels=4, use_linear_projection=True),
    "ZImageTransformer2DModel": case(z_image, n_kv_heads=2, axes_dims=list(AXES)),
}
