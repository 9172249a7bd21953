"""FLUX.1's IP-Adapters as diffusers loads them: a linear image projection, and K and V for each double block."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh128

from trt_attn.errors import InputError

# In a bundle's configuration: for each adapter its `embed_dim`, its `tokens` for each image, and its `digest`.
CONFIG_KEY = "_ip_adapters"
EMBEDS, SCALE = "ip_adapter_image_embeds", "ip_adapter_scale"
OPTIONS = "joint_attention_kwargs"  # the argument that holds the embeddings
PROJECTIONS = "encoder_hid_proj.image_projection_layers"

_PROJECTION_KEY = re.compile(r"(?:ip_adapter_proj_model|image_proj)\.(proj|norm)\.(weight|bias)")
_BLOCK_KEY = re.compile(
    r"(?:double_blocks|ip_adapter)\.(\d+)\.(?:processor\.)?(?:ip_adapter_double_stream_|to_)([kv])_(?:proj|ip)\.(weight|bias)"
)
_IN_MODEL = re.compile(rf"(?:{PROJECTIONS}|transformer_blocks\.\d+\.attn\.processor\.to_[kv]_ip)\.(\d+)\..+")


def name_in_model(key: str, index: int) -> str | None:
    """Of a tensor in the file of the adapter with that index, in XLabs' naming or diffusers'."""
    if match := _PROJECTION_KEY.fullmatch(key):
        return f"{PROJECTIONS}.{index}.{match[1].replace('proj', 'image_embeds')}.{match[2]}"
    if match := _BLOCK_KEY.fullmatch(key):
        return f"transformer_blocks.{match[1]}.attn.processor.to_{match[2]}_ip.{index}.{match[3]}"
    return None


def index_of(name: str) -> int | None:
    """Of the adapter that a model's tensor belongs to, if any."""
    return int(match[1]) if (match := _IN_MODEL.fullmatch(name)) else None


def digest(names: Iterable[str], read: Callable[[str], Tensor]) -> str:
    """Of an adapter's tensors, by their names in the model. They count as bf16, so a wider copy is the same adapter."""
    hasher = xxh128()
    for name in sorted(names):
        hasher.update(read(name).detach().cpu().bfloat16().contiguous().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def attach(model: Any, adapters: Sequence[Mapping[str, Any]], dtype: torch.dtype) -> None:
    """Give the model the modules that `load_ip_adapter` would."""
    from diffusers.models.embeddings import ImageProjection, MultiIPAdapterImageProjection
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    width = model.config.joint_attention_dim
    projections = [ImageProjection(each["embed_dim"], width, each["tokens"]) for each in adapters]
    model.encoder_hid_proj = MultiIPAdapterImageProjection(projections).to(dtype)
    for block in model.transformer_blocks:
        tokens = [each["tokens"] for each in adapters]
        block.attn.set_processor(FluxIPAdapterAttnProcessor(model.inner_dim, width, tokens).to(dtype))


def graph_inputs(adapters: Sequence[Mapping[str, Any]], layers: int, embeds: Any, image: Tensor) -> dict[str, Tensor]:
    """Each adapter's embeddings, and the scales. Those are all 1, or 0 for a call without embeddings."""
    scale = torch.full((layers, len(adapters)), float(embeds is not None))
    if embeds is None:
        embeds = [image.new_zeros(len(image), 1, adapter["embed_dim"]) for adapter in adapters]
    elif isinstance(embeds, Tensor):  # diffusers' older form
        embeds = [embeds[:, None]]
    if len(embeds) != len(adapters) or not all(isinstance(x, Tensor) for x in embeds):
        raise InputError(f"{EMBEDS} must hold a tensor for each of the {len(adapters)} IP-Adapters.")
    return {SCALE: scale} | {f"{EMBEDS}_{index}": x.to(image.dtype) for index, x in enumerate(embeds)}


def pass_scales(model: Any, scales: Tensor) -> None:
    """Make each block take its scales from a row of `scales`. diffusers keeps them in the block's processor."""
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    class Scaled(FluxIPAdapterAttnProcessor):
        scale: Any

        def __call__(self, *given: Any, ip_hidden_states: Any, scales: Tensor) -> Any:
            numbers, self.scale = self.scale, scales[:, None].unbind()
            result = super().__call__(*given, ip_hidden_states=ip_hidden_states)
            self.scale = numbers
            return result

    def add_scales(row: Tensor, _: Any, positional: Any, keywords: dict[str, Any]) -> Any:
        return positional, keywords | {OPTIONS: keywords[OPTIONS] | {"scales": row}}

    for block, row in zip(model.transformer_blocks, scales.unbind(), strict=True):
        block.attn.processor.__class__ = Scaled
        block.register_forward_pre_hook(partial(add_scales, row), with_kwargs=True)
