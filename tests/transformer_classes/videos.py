"""The transformers that make videos, each with the call that its pipeline makes."""

import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed, get_3d_rotary_pos_embed_allegro
from diffusers.models.transformers.transformer_ltx2 import LTX2AudioVideoRotaryPosEmbed
from diffusers.models.transformers.transformer_sana_wm_refiner import SanaWMRefinerKVCache
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

from tests.transformer_classes.cases import HEAD, POOLED, TEXT, WIDTH, case
from tests.transformer_classes.images import MINIMAX, minimax_image


def plain(s, **others):
    return s.call(s.video(), **others)


def masked(s, **others):
    return plain(s, encoder_attention_mask=s.mask(), **others)


def rope_grid(s):
    return ((0, 0), (s.rows, s.columns)), (s.rows, s.columns), s.frames


def allegro(s):
    *frequencies, frames, rows, columns = get_3d_rotary_pos_embed_allegro(48, *rope_grid(s))
    positions = torch.cartesian_prod(frames.long(), rows.long(), columns.long()).T[:, None].contiguous()
    return masked(s, image_rotary_emb=(tuple(frequencies), tuple(positions)))


def anyflow(s):
    times = {name: s.time()[:, None].repeat(1, s.frames) for name in ("timestep", "r_timestep")}
    return s.call(s.video().transpose(1, 2), **times)


def anyflow_far(s):
    """The first chunk of a video."""
    caches = {
        block: {name: torch.zeros(2, s.batch, 2, s.volume, HEAD) for name in ("full_cache", "compressed_cache")}
        for block in range(2)
    }
    flags = {"num_cached_chunks": 0, "is_cache_step": False}
    return anyflow(s) | {"chunk_partition": [s.frames], "kv_cache": caches, "kv_cache_flag": flags}


def cogvideo(s):
    return s.call(s.video().transpose(1, 2), image_rotary_emb=get_3d_rotary_pos_embed(HEAD, *rope_grid(s)))


def consisid(s):
    return cogvideo(s) | {"id_cond": s.each(12), "id_vit_hidden": [s.each(5, 16)]}


def cosmos3(s):
    """One sample, as a sequence of text and then video."""
    tokens, video = s.text + s.volume, s.text + torch.arange(s.volume)
    return {
        "input_ids": s.integers(50, s.text),
        "text_indexes": torch.arange(s.text),
        "position_ids": torch.cat([torch.arange(s.text).expand(3, -1), s.text + s.positions(s.frames).T], 1),
        "und_len": s.text,
        "sequence_length": tokens,
        "vision_tokens": [s.video()[:1]],
        "vision_token_shapes": [(s.frames, s.rows, s.columns)],
        "vision_sequence_indexes": video,
        "vision_mse_loss_indexes": video.clone(),
        "vision_timesteps": s.time()[:1].repeat(s.volume),
        "vision_noisy_frame_indexes": [torch.arange(s.frames)],
    }


def hunyuan(s, **others):
    return masked(s, pooled_projections=s.each(POOLED), guidance=s.time(), **others)


def hunyuan15(s):
    """From text alone, which the model tells by `image_embeds` being all zeros."""
    glyphs = {"encoder_hidden_states_2": s.each(s.text + 2, 12), "encoder_attention_mask_2": s.each(s.text + 2) > 0}
    return s.call(s.video(patch=1), encoder_attention_mask=s.mask(), image_embeds=torch.zeros(s.batch, 5, 12), **glyphs)


def framepack(s):
    frames = {"clean": 2, "history_2x": 2, "history_4x": 4}
    history = {f"latents_{name}": s.video(frames=count) for name, count in frames.items()}
    history |= {f"indices_latents_{name}": torch.arange(count) for name, count in frames.items()}
    return hunyuan(s, image_embeds=s.each(5, 12), indices_latents=4 + torch.arange(s.frames), **history)


def helios(s):
    frames = {"short": 2, "mid": 2, "long": 4}
    history = {f"latents_history_{name}": s.video(frames=count) for name, count in frames.items()}
    history |= {f"indices_latents_history_{name}": torch.arange(n).repeat(s.batch, 1) for name, n in frames.items()}
    return plain(s, indices_hidden_states=4 + torch.arange(s.frames).repeat(s.batch, 1), **history)


def channels_last(s, channels=4, **options):
    return s.video(channels, **options).permute(0, 2, 3, 4, 1).contiguous()


def grid_positions(*sizes):
    return [torch.arange(size) for size in sizes]


def kandinsky(s, **others):
    return s.call(channels_last(s), pooled_projections=s.each(POOLED), **others)


def kandinsky5(s):
    positions = {"visual_rope_pos": grid_positions(s.frames, s.rows, s.columns), "text_rope_pos": torch.arange(s.text)}
    return kandinsky(s, **positions, scale_factor=(1.0, 2.0, 2.0))


def kandinsky_s2v(s):
    """One sample. Its memory has three sets of frames, in patches of 4, 2 and 1 times the video's."""
    s.batch, s.rows, s.columns = 1, 2 * s.rows, 2 * s.columns
    return kandinsky5(s) | {
        "audio_hidden_states": s.each(3 * s.frames, 12),
        "audio_rope_pos": torch.arange(3 * s.frames),
        "reference_hidden_states": channels_last(s, frames=1),
        "reference_rope_pos": grid_positions(1, s.rows, s.columns),
        "memory_hidden_states": tuple(channels_last(s, frames=frames) for frames in (4, 2, 1)),
        "memory_rope_pos": tuple(grid_positions(1, s.rows // step, s.columns // step) for step in (4, 2, 1)),
    }


def latte(s):
    """Its config fixes the number of frames."""
    return s.call(s.video(frames=3))


def ltx(s):
    grid = {"num_frames": s.frames, "height": s.rows, "width": s.columns, "rope_interpolation_scale": (0.32, 32, 32)}
    return s.call(s.each(s.volume, 4), encoder_attention_mask=s.mask(), **grid)


def ltx_coordinates(s):
    return LTX2AudioVideoRotaryPosEmbed(WIDTH).prepare_video_coords(s.batch, s.frames, s.rows, s.columns, "cpu")


def ltx2(s):
    sounds = 3 * s.frames + 1
    return s.call(s.each(s.volume, 4), encoder_attention_mask=s.mask()) | {
        "audio_hidden_states": s.each(sounds, 6),
        "audio_encoder_hidden_states": s.each(s.text, TEXT),
        "audio_encoder_attention_mask": s.mask(),
        "video_coords": ltx_coordinates(s),
        "audio_coords": LTX2AudioVideoRotaryPosEmbed(32, modality="audio").prepare_audio_coords(s.batch, sounds, "cpu"),
    }


def minimax(s):
    call, sounds = minimax_image(s), 3 * s.frames + 1
    start, later = len(call["token_tags"]), torch.arange(sounds)
    call["video_indices"] = call.pop("image_indices")
    del call["pdd_step_index"]
    return call | {
        "audio_hidden_states": s.noise(1, sounds, 6),
        "audio_indices": start + later,
        "timestep_indices": torch.cat([call["timestep_indices"], later * 0]),
        "token_tags": torch.cat([call["token_tags"], later * 0 + 2]),
        "position_ids": torch.cat([call["position_ids"], later[:, None] * torch.eye(3)[0]]),
    }


def sana_wm(s):
    poses = torch.eye(4).repeat(s.batch, s.frames, 1, 1)
    poses[..., :3, 3] = s.each(s.frames, 3)
    lens = torch.tensor([5.0, 5.0, s.columns / 2, s.rows / 2]).expand(s.batch, s.frames, -1)
    return s.call(s.video(patch=1), mask=s.mask(), chunk_plucker=s.video(6, patch=1)) | {
        "timestep": s.time()[:, None, None].repeat(1, 1, s.frames),
        "encoder_hidden_states": s.each(1, s.text, TEXT),
        "camera_conditions": torch.cat([poses.flatten(2), lens], 2),
    }


def sana_refiner(s):
    """The first chunk of a video."""
    rope = LTX2AudioVideoRotaryPosEmbed(WIDTH, rope_type="split", num_attention_heads=2)
    cache = {"kv_cache": SanaWMRefinerKVCache(2), "kv_cache_mode": "inject"}
    call = s.call(s.each(s.volume, 4), encoder_attention_mask=s.mask(), video_rotary_emb=rope(ltx_coordinates(s)))
    return call | cache | {"timestep": s.time()[:, None].repeat(1, s.volume)}


def temporal(s):
    return {"hidden_states": s.noise(s.batch * s.frames, 4, s.rows, s.columns), "num_frames": s.frames}


def wan_animate(s):
    faces = s.each(3, 4 * s.frames - 3, 8, 8)
    others = {"pose_hidden_states": s.video(), "face_pixel_values": faces, "encoder_hidden_states_image": s.each(5, 12)}
    return s.call(s.video(12, frames=s.frames + 1), **others)


def wan_animate2(s):
    """The call that fills the cache from the reference video."""
    return {
        "hidden_states": list(s.video()),
        "timestep": s.time(),
        "encoder_hidden_states": list(s.each(s.text, TEXT)),
        "condition_latents": list(s.video()),
        "kv_cache": WanAnimate2KVCache(2),
        "kv_cache_mode": "extract",
        "seq_len": s.volume,
        "offset_grid_sizes": torch.tensor([[s.frames, s.rows, s.columns]]),
    }


COGVIDEO = {"use_rotary_positional_embeddings": True}
LTX2 = {
    "rope_type": "split",
    "audio_in_channels": 6,
    "audio_out_channels": 6,
    "audio_num_attention_heads": 2,
    "audio_attention_head_dim": 16,
    "audio_cross_attention_dim": 32,
}

VIDEOS = {
    "AllegroTransformer3DModel": case(allegro, attention_head_dim=48, cross_attention_dim=96),
    "AnyFlowFARTransformer3DModel": case(anyflow_far),
    "AnyFlowTransformer3DModel": case(anyflow),
    "ChronoEditTransformer3DModel": case(plain),
    "CogVideoXTransformer3DModel": case(cogvideo, **COGVIDEO),
    "ConsisIDTransformer3DModel": case(
        consisid,
        **COGVIDEO,
        is_train_face=True,
        cross_attn_dim_head=8,
        cross_attn_num_heads=2,
        LFE_id_dim=12,
        LFE_vit_dim=16,
        LFE_depth=1,
        LFE_dim_head=8,
        LFE_num_heads=2,
        LFE_output_dim=42,
        LFE_num_scale=1,
    ),
    "Cosmos3OmniTransformer": case(
        cosmos3, num_key_value_heads=1, latent_channel=4, patch_latent_dim=16, vocab_size=50, rope_axes_dim=(6, 5, 5)
    ),
    # Resizing its padding mask needs torchvision.
    "CosmosTransformer3DModel": case(
        lambda s: plain(s, fps=24), concat_padding_mask=False, adaln_lora_dim=8, max_size=(16, 32, 32)
    ),
    "EasyAnimateTransformer3DModel": case(plain, patch_size=2),
    "HeliosTransformer3DModel": case(helios),
    "HunyuanVideo15Transformer3DModel": case(hunyuan15, text_embed_2_dim=12, image_embed_dim=12),
    "HunyuanVideoFramepackTransformer3DModel": case(
        framepack, single_differs=True, has_image_proj=True, image_proj_dim=12, has_clean_x_embedder=True
    ),
    "HunyuanVideoTransformer3DModel": case(hunyuan),
    "Kandinsky5Transformer3DModel": case(kandinsky5),
    "Kandinsky6SRTransformer3DModel": case(
        lambda s: {"hidden_states": s.each(s.frames, 4 * s.rows, 4 * s.columns, 9), "timestep": s.time()}
    ),
    "Kandinsky6Transformer3DModel": case(
        lambda s: kandinsky(s, audio_hidden_states=s.each(3 * s.frames + 1, 20)), visual_cond=False
    ),
    "KandinskyS2VTransformer3DModel": case(kandinsky_s2v, in_audio_dim=12, audio_inject_layers=(0, 1)),
    "LTX2VideoTransformer3DModel": case(ltx2, **LTX2),
    "LTXVideoTransformer3DModel": case(ltx),
    "LatteTransformer3DModel": case(latte, patch_size=2, norm_type="ada_norm_single", video_length=3),
    "MiniMaxH3Transformer3DModel": case(minimax, **MINIMAX, audio_in_channels=6),
    "MochiTransformer3DModel": case(lambda s: plain(s, encoder_attention_mask=s.mask(torch.bool))),
    "MotifVideoTransformer3DModel": case(masked),
    "PAN2Transformer3DModel": case(plain),
    "SanaVideoTransformer3DModel": case(masked),
    "SanaWMLTX2RefinerTransformer3DModel": case(sana_refiner, **LTX2),
    "SanaWMTransformer3DModel": case(sana_wm, linear_head_dim=HEAD, softmax_every_n=2, chunk_plucker_channels=6),
    "SkyReelsV2Transformer3DModel": case(plain),
    "TransformerTemporalModel": case(temporal, cross_attention_dim=None),
    "WanAnimate2Transformer3DModel": case(wan_animate2, in_dim=8, out_dim=4, text_len=16, use_img_emb=False),
    "WanAnimateTransformer3DModel": case(
        wan_animate,
        in_channels=12,
        latent_channels=4,
        image_dim=12,
        motion_encoder_channel_sizes={"4": 8, "8": 8},
        motion_encoder_size=8,
        motion_style_dim=8,
        motion_dim=4,
        motion_encoder_dim=8,
        face_encoder_hidden_dim=16,
        face_encoder_num_heads=2,
        inject_face_latents_blocks=2,
    ),
    "WanTransformer3DModel": case(plain),
    "WanVACETransformer3DModel": case(
        lambda s: plain(s, control_hidden_states=s.video(6), control_hidden_states_scale=s.noise(2)),
        vace_layers=[0, 1],
        vace_in_channels=6,
    ),
}
