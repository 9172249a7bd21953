"""What each tensor of an adapter's file is, in the namings of PEFT, diffusers, kohya, LyCORIS, ComfyUI and XLabs."""

import re
from collections import defaultdict
from collections.abc import Mapping

from trt_attn.errors import InputError
from trt_attn.lora.source import Source

Parts = dict[str, Source]  # a layer's tensors, by their role
Layers = dict[tuple[str, str], Parts]  # by the prefix and the layer that their keys name

_TEXT_ENCODER = re.compile(
    r"(base_model\.model\.)?(lora_te\d*[_.]|text_encoders\.\w+\.|text_encoder(_\d)?\.|te\d*\.)"
    # LTX-2's connectors finish encoding the prompt. The original code keeps some of them inside the transformer.
    r"|connectors\.|text_embedding_projection\.|((model\.)?diffusion_model\.|lora_unet_)(?=\w+_embeddings_connector)"
)
_PREFIX = re.compile(
    r"(base_model\.model\.)?((model\.)?diffusion_model\.|transformer\.|unet\.|lora_unet__?|lora_transformer_|lycoris_)?"
)
_ADAPTER = r"(\.\w+)??"  # PEFT may leave the adapter's name in a key.
_ROLES = {
    "down": rf"[._]lora(_linear_layer)?[._](A|down){_ADAPTER}(\.weight)?",
    "up_bias": rf"\.lora[._](B|up){_ADAPTER}\.bias",
    "up": rf"[._]lora(_linear_layer)?[._](B|up){_ADAPTER}(\.weight)?",
    "lora_magnitude_vector": rf"\.lora_magnitude_vector{_ADAPTER}(\.weight)?",
    **{f"lokr_w{n}{half}": rf"\.lokr_w{n}{half}{_ADAPTER}" for n in "12" for half in ("", "_a", "_b")},
    **{f"hada_w{n}_{half}": rf"\.hada_w{n}_{half}{_ADAPTER}" for n in "12" for half in "ab"},
    **{role: rf"\.{role}" for role in ("alpha", "dora_scale", "reshape_weight")},
    "diff": r"(\.scale)?\.(diff|w_norm)",
    "diff_b": r"\.(diff_b|b_norm)",
    # Whole parameters: norms of Black Forest Labs' control LoRAs, and PEFT's `bias` and `modules_to_save`.
    "weight": r"(\.scale)?\.set_weight|(\.base_layer)?\.(weight|scale)",
    "bias": r"(\.base_layer)?\.bias",
}
_KEYS = {role: re.compile(rf"(?P<layer>.+?)({suffix})") for role, suffix in _ROLES.items()}
_OTHER_KINDS = re.compile(r"lora_|lokr_|hada_|oft_|ia3_|\.[ab][12]\.weight")
_RENAMES = {
    r"\.processor\.(qkv|proj)_lora1\.": r".img_attn.\1.lora_",
    r"\.processor\.(qkv|proj)_lora2\.": r".txt_attn.\1.lora_",
    r"\.processor\.qkv_lora\.": ".linear1_qkv.lora_",
    r"\.processor\.proj_lora\.": ".linear2.lora_",
    r"\.diff_m$": ".modulation.diff",
}


def is_for_text_encoder(key: str) -> bool:
    return bool(_TEXT_ENCODER.match(key))


def transformer_layers(tensors: Mapping[str, Source]) -> Layers:
    return _by_layer({key: x for key, x in tensors.items() if not is_for_text_encoder(key)}, _PREFIX)


def text_encoder_layers(tensors: Mapping[str, Source]) -> Layers:
    return _by_layer({key: x for key, x in tensors.items() if is_for_text_encoder(key)}, _TEXT_ENCODER)


def _by_layer(tensors: Mapping[str, Source], prefixes: re.Pattern[str]) -> Layers:
    layers: Layers = defaultdict(dict)
    for key in sorted(tensors):
        prefix = prefixes.match(key)[0]  # type: ignore[index]
        name = key[len(prefix) :]
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        parsed = next(((role, match["layer"]) for role, form in _KEYS.items() if (match := form.fullmatch(name))), None)
        if parsed is None or (parsed[0] in ("weight", "bias") and _OTHER_KINDS.search(name)):
            raise InputError(
                f"{tensors[key]} is no part of a LoRA, DoRA, LoKr, LoHa or whole difference. "
                "Merge this adapter with the tool that trained it, and export the result."
            )
        role, layer = parsed
        if earlier := layers[prefix, layer].get(role):
            raise InputError(f"{tensors[key]} and {earlier.name} are both one layer's {role}. Save one adapter a file.")
        layers[prefix, layer][role] = tensors[key]
    for place in [place for place, parts in layers.items() if parts.keys() == {"alpha"}]:
        alpha = layers.pop(place)["alpha"]
        owners = [parts for (_, layer), parts in layers.items() if layer == place[1] and "alpha" not in parts]
        if len(owners) != 1:  # The layer that lacks an alpha may be under another prefix.
            raise InputError(f"{alpha} has no down tensor beside it. Download the LoRA again.")
        owners[0]["alpha"] = alpha
    return layers
