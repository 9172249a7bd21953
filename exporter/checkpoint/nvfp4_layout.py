"""Tells NVFP4's two layouts apart, in a file that has no metadata to name its layout.

ModelOpt and diffusers put the even element in a byte's low nibble, and the scales in rows. ComfyUI puts the even
element in the high nibble, and the scales in cuBLAS's tiles. Names and shapes are usually the same in both.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trt_attn.errors import InputError, one_of
from trt_attn.formats.tensor_files import Stored
from trt_attn.quantization.numbers import BLOCK

SETTING = "nvfp4_layout"  # in the file of --config
COMFYUI, MODELOPT = "comfyui", "modelopt"
TILE_ROWS, TILE_COLUMNS = 128, 4

Layer = tuple[Stored, Stored]  # its codes, and its blocks' scales

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_SAMPLED_LAYERS = 32
_CONCLUSIVE = 6.0  # standard deviations


def is_comfyuis(layers: Sequence[Layer], given: object, declared: bool) -> bool:
    """Whether `layers` are in ComfyUI's layout. Raises InputError if that is unknown, or `given` contradicts the data.

    `given` is what --config says, or None. `declared` is whether config.json has a `quantization_config`.
    """
    file = layers[0][0].file
    tiled = _has_tiled_scales(layers)
    if given is not None:
        one_of(f"{SETTING} in --config:", given, (COMFYUI, MODELOPT))
        if tiled not in (None, given == COMFYUI):
            raise InputError(
                f"--config sets {SETTING} to {given}, but the scales in {file} are in {'tiles' if tiled else 'rows'}, "
                "unlike that layout's. Leave that setting out."
            )
        return given == COMFYUI
    if tiled is False or (tiled is None and declared):
        return False
    # ModelOpt can also tile its scales, and no data shows the nibbles' order. But it keeps diffusers' names.
    if tiled and not declared and not any(_has_diffusers_name(codes) for codes, _ in layers):
        return True
    raise InputError(
        f"{file} has NVFP4 layers but no metadata, and its values do not settle their layout. Use the file as it was "
        f'published, or pass --config with a file that holds {{"{SETTING}": "{COMFYUI}"}} if it was made for ComfyUI, '
        f'or "{MODELOPT}" if by diffusers, or by ModelOpt without swizzling.'
    )


def scales_shape(codes: Stored, tiled: bool) -> tuple[int, int]:
    rows, columns = codes.shape[0], 2 * codes.shape[1] // BLOCK
    return (rounded_up(rows, TILE_ROWS), rounded_up(columns, TILE_COLUMNS)) if tiled else (rows, columns)


def untiled(scales: Tensor) -> Tensor:
    """Reorder tiled scales into rows. `scales` must hold whole rows of tiles.

    A tile holds 4 scales of each of 128 rows, and rows 32 apart lie side by side.
    """
    width = scales.shape[1]
    return scales.view(-1, width // TILE_COLUMNS, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(-1, width)


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _has_diffusers_name(codes: Stored) -> bool:
    words = ("transformer_blocks.", ".attn1.", ".attn2.", ".ffn.net.")
    return "diffusion_model." not in codes.name and any(word in codes.name for word in words)


def _has_tiled_scales(layers: Sequence[Layer]) -> bool | None:
    """Whether the scales are stored in tiles, or None if neither their shapes nor their values show it."""
    ambiguous = []
    for codes, scales in layers:
        fits_rows, fits_tiles = (scales.shape == scales_shape(codes, tiled) for tiled in (False, True))
        if fits_rows != fits_tiles:
            return fits_tiles
        if fits_rows and scales.dtype in ("F8_E4M3", "U8") and 0 not in scales.shape and codes.shape[1] % 8 == 0:
            ambiguous.append((codes, scales))
    if not ambiguous:
        return None
    sampled = ambiguous[:: math.ceil(len(ambiguous) / _SAMPLED_LAYERS)]
    in_rows, in_tiles = (torch.stack([*map(_agreement, sampled)]).sum(0) / math.sqrt(len(sampled))).tolist()
    if max(in_rows, in_tiles) > _CONCLUSIVE and abs(in_rows - in_tiles) > _CONCLUSIVE:
        return bool(in_tiles > in_rows)
    return None


def _agreement(layer: Layer) -> Tensor:
    """How well the scales fit the codes when read in rows, and in tiles, in standard deviations above chance.

    A block's scale comes from its largest value, so the larger the scale, the smaller the block's other codes.
    """
    codes, scales = (stored.rows(0, TILE_ROWS).raw().view(torch.uint8) for stored in layer)
    magnitudes = _MAGNITUDES[(codes & 7).long()] + _MAGNITUDES[(codes >> 4 & 7).long()]
    sums = magnitudes.view(*scales.shape, -1).sum(-1)
    # The byte of an E4M3 scale grows with its logarithm. Rows differ in size, so each row is centred.
    sums, *readings = ((x - x.mean(1, keepdim=True)).flatten() for x in (sums, scales.float(), untiled(scales).float()))
    return -torch.cosine_similarity(torch.stack(readings), sums[None]) * math.sqrt(len(sums))
