"""Quantised layers as ModelOpt, ComfyUI and Black Forest Labs store them: a weight's codes, and scales beside it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.exporter.checkpoint import nvfp4_layout
from trt_attn.exporter.checkpoint.nvfp4_layout import TILE_ROWS, rounded_up
from trt_attn.formats.tensor_files import Stored, parse_json
from trt_attn.quantization import QuantizedWeight
from trt_attn.quantization.numbers import BLOCK

_FORMATS = {"F8_E4M3": "fp8", "I8": "int8", "U8": "nvfp4"}  # by the codes' dtype
_COMFY_FORMATS = ("float8_", "int8_tensorwise", "nvfp4")
_OLD_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}
_BESIDE = ("weight_scale", "weight_scale_2", "input_scale", "pre_quant_scale", "comfy_quant", *_OLD_NAMES)
_OTHER_LAYOUTS = {  # by a word in a tensor's name
    "quant_state": "bitsandbytes' 4-bit weights",
    "SCB": "bitsandbytes' 8-bit weights",
    "qweight": "Nunchaku's, AWQ's or GPTQ's packed weights",
    "svdquant_lora_a": "ModelOpt's SVDQuant weights",
    "weight_packed": "compressed-tensors' packed weights",
    "weight_scale_inv": "FP8 weights that are scaled by blocks",
    "_data": "Quanto's weights",
    "_weight_qdata": "TorchAO's weights",
}
_ADVICE = "Use the model's 16-bit, FP8, INT8, NVFP4 or GGUF weights."


@dataclass(frozen=True, kw_only=True)
class Quantized(Stored):
    """Rows of a quantised layer. `shape` counts values, of which NVFP4 has two in a byte."""

    codes: Stored  # of the whole layer
    beside: Mapping[str, Stored]  # its scales, by the last word of their names
    first: int = 0  # the index of the slice's first row
    tiled: bool = False  # ComfyUI's NVFP4: the even element in the high nibble, and the scales in cuBLAS's tiles
    rotation: int = 0
    wide_input: bool = False  # ComfyUI leaves its activations in 16 bits

    @property
    def format(self) -> str:
        return _FORMATS[self.dtype]

    @property
    def computes_in(self) -> torch.dtype | None:
        return None

    def check_dtype(self) -> None:
        """Nothing to check: `with_scales` has checked the dtype already."""

    def rows(self, start: int, stop: int) -> Self:
        return replace(self, first=self.first + start, shape=(stop - start, self.shape[1]))

    def weight(self, with_input_scale: bool = True) -> QuantizedWeight:
        """The stored codes and scales, bit for bit, rearranged into `QuantizedWeight`'s layout."""
        codes = self.codes.rows(self.first, self.first + self.shape[0]).raw()
        return self._with_scales(codes, self._number("input_scale") if with_input_scale else None)

    def _read(self, file: BufferedReader) -> Tensor:
        codes = self.codes.rows(self.first, self.first + self.shape[0]).raw(file)
        return self._with_scales(codes, None).dequantize()

    def _with_scales(self, codes: Tensor, input_scale: float | None) -> QuantizedWeight:
        if "weight_scale" not in self.beside:
            self.check_needs_no_scale(codes)
        smoothing = self.beside.get("pre_quant_scale")
        scales = self._block_scales() if self.format == "nvfp4" else self._row_scales()
        codes, scales, overall = _without_zero_scales(codes, scales, self._number("weight_scale_2"))
        try:
            return QuantizedWeight(
                self.format,
                codes << 4 | codes >> 4 if self.tiled else codes,
                scales,
                overall,
                None if input_scale == 1 else input_scale,  # ComfyUI's converters write 1 where they measured none.
                smoothing.read().float().flatten() if smoothing else None,
                self.rotation,
            )
        except ValueError as error:
            raise InputError(f"{self} is not a valid {self.format} layer: its {error}. Download it again.") from error

    def _row_scales(self) -> Tensor:
        if (stored := self.beside.get("weight_scale")) is None:
            return torch.tensor(1.0)
        scales = stored.read().float().flatten()
        return scales[0] if len(scales) == 1 else scales[self.first : self.first + self.shape[0]]

    def _block_scales(self) -> Tensor:
        stored = self.beside["weight_scale"]
        start = self.first
        stop = self.first + self.shape[0]
        if not self.tiled:
            return stored.rows(start, stop).raw().view(torch.float8_e4m3fn)
        top = start - start % TILE_ROWS
        scales = nvfp4_layout.untiled(stored.rows(top, rounded_up(stop, TILE_ROWS)).raw())
        return scales[start - top : stop - top, : self.shape[1] // BLOCK].contiguous().view(torch.float8_e4m3fn)

    def _number(self, word: str) -> float | None:
        if (stored := self.beside.get(word)) and math.prod(stored.shape) != 1:
            raise InputError(f"{stored} has shape {list(stored.shape)}, expected one number. {_ADVICE}")
        return stored.read().item() if stored else None


def _without_zero_scales(codes: Tensor, scales: Tensor, overall: float | None) -> tuple[Tensor, Tensor, float | None]:
    """A weight of zeros gets a scale of zero, which TensorRT refuses. ModelOpt also divides by it, and stores NaN."""
    if overall == 0 and scales.float().isnan().all():
        return torch.zeros_like(codes), torch.ones_like(scales), 1.0
    if scales.dtype == torch.float32 and not (live := scales != 0).all():
        return (codes.view(torch.uint8) * live.reshape(-1, 1)).view(codes.dtype), scales.where(live, 1), overall
    return codes, scales, overall


def refuse_other_layouts(tensors: Mapping[str, Stored]) -> None:
    for name, tensor in tensors.items():
        for word in _OTHER_LAYOUTS.keys() & name.split("."):
            raise InputError(f"{tensor} belongs to {_OTHER_LAYOUTS[word]}, which cannot be read. {_ADVICE}")


def with_scales(
    stored: Mapping[str, Stored],
    metadata: Mapping[Path, Mapping[str, str]],
    given_layout: object = None,
    declared: bool = False,
) -> dict[str, Stored]:
    """Join each quantised weight with the tensors that describe it. `metadata` holds each file's header metadata.

    `given_layout` and `declared` are for NVFP4 without metadata: see `nvfp4_layout.is_comfyuis`.
    """
    tensors = {}
    layers = dict[str, dict[str, Stored]]()
    for name, tensor in stored.items():
        layer, _, word = name.rpartition(".")
        if word in _BESIDE:
            layers.setdefault(layer, {})[_OLD_NAMES.get(word, word)] = tensor
        elif word != "scaled_fp8":
            tensors[name] = tensor
    settings = _comfy_settings(layers, metadata)
    for layer, beside in layers.items():
        if "weight_scale" in beside and f"{layer}.weight" not in tensors:
            raise InputError(f"{beside['weight_scale']} has no weight beside it. Download the checkpoint again.")
    packed = {
        layer: (weight, beside["weight_scale"])
        for layer, beside in layers.items()
        if beside.keys() >= {"weight_scale", "weight_scale_2"}
        and (weight := tensors[f"{layer}.weight"]).dtype == "U8"
        and len(weight.shape) == 2
        and "quantization_config" not in metadata[weight.file]
    }
    tiled = packed and not settings and nvfp4_layout.is_comfyuis([*packed.values()], given_layout, declared)
    unlisted = {layer: {"format": "nvfp4"} for layer in packed if tiled}
    for name, weight in tensors.items():
        if (layer := name.removesuffix(".weight")) != name:
            layer_settings = settings.get(layer, settings.get(weight.name.removesuffix(".weight"), unlisted.get(layer)))
            if weight.dtype in ("I8", "U8") and settings and layer_settings is None:
                raise InputError(f"{weight} is quantised, but the file's list of such layers lacks it. {_ADVICE}")
            tensors[name] = _layer(weight, layers.get(layer, {}), layer_settings, metadata[weight.file])
    return tensors


def _comfy_settings(
    layers: Mapping[str, Mapping[str, Stored]], metadata: Mapping[Path, Mapping[str, str]]
) -> dict[str, dict[str, Any]]:
    """Each layer's ComfyUI settings, from a tensor of JSON or from the header. As in ComfyUI, the header wins."""
    settings = {
        layer: parse_json(tensor.raw().numpy().tobytes().rstrip(b"\0"), tensor)
        for layer, beside in layers.items()
        if (tensor := beside.get("comfy_quant")) and tensor.dtype == "U8"
    }
    for file, header in metadata.items():
        where = f"_quantization_metadata in {file}"
        listed = parse_json(header.get("_quantization_metadata", "{}"), where).get("layers", {})
        if not isinstance(listed, dict):
            raise InputError(f"{where} has no table of layers. Download it again.")
        for layer, entry in listed.items():
            settings[layer.removeprefix("model.diffusion_model.")] = (
                entry if isinstance(entry, dict) else {"format": entry}
            )
    return settings


def _layer(
    weight: Stored, beside: dict[str, Stored], comfy: dict[str, Any] | None, header: Mapping[str, str]
) -> Stored:
    options = {**comfy["params"], **comfy} if comfy and isinstance(comfy.get("params"), dict) else comfy or {}
    by_modelopt = "quantization_config" in header  # ModelOpt writes its own names for the formats.
    if "format" in options and not by_modelopt and not str(options["format"]).startswith(_COMFY_FORMATS):
        raise InputError(f"{weight} is in ComfyUI's format {options['format']!r}, which cannot be read. {_ADVICE}")
    scale = beside.get("weight_scale")
    is_coded = weight.dtype in _FORMATS and len(weight.shape) == 2
    if weight.dtype == "U8" and is_coded:
        if scale is None or "weight_scale_2" not in beside:
            raise InputError(f"{weight} is U8, but lacks NVFP4's weight_scale or weight_scale_2. {_ADVICE}")
        if by_modelopt:
            raise InputError(
                f"{weight.file} was rearranged by ModelOpt, which does not record if it swizzled the NVFP4 scales. "
                "Call export_hf_checkpoint without its swizzling, padding, merging and metadata options."
            )
        _check_block_scales(weight, scale, tiled=comfy is not None)
    elif scale:
        if math.prod(scale.shape) != 1 and scale.shape not in (weight.shape[:1], (*weight.shape[:1], 1)):
            raise InputError(
                f"{scale} has shape {list(scale.shape)}, expected one number or one for each row. "
                "Use a checkpoint that is not scaled by blocks."
            )
    elif weight.dtype == "I8":
        raise InputError(f"{weight} is I8, but has no weight_scale beside it. {_ADVICE}")
    rotation = options.get("convrot_groupsize", 256) if options.get("convrot") else 0
    if type(rotation) is not int or (options.get("convrot") and not rotation):
        raise InputError(
            f"The convrot_groupsize of {weight} is {rotation!r}, expected a power of 4. Download it again."
        )
    if not is_coded or 0 in weight.shape:
        if rotation or beside.keys() & {"pre_quant_scale", "weight_scale_2"}:
            raise InputError(f"{weight} is {weight.dtype}, but is described as rotated, smoothed or NVFP4. {_ADVICE}")
        return replace(weight, scale=scale)
    is_packed = weight.dtype == "U8"
    return Quantized(
        *(weight.name, weight.file, weight.offset, weight.dtype, (weight.shape[0], weight.shape[1] * (1 + is_packed))),
        codes=weight,
        beside=beside,
        tiled=is_packed and comfy is not None,
        rotation=rotation,
        wide_input=bool(options.get("full_precision_matrix_mult")),
    )


def _check_block_scales(weight: Stored, scales: Stored, tiled: bool) -> None:
    expected = nvfp4_layout.scales_shape(weight, tiled)
    if scales.dtype not in ("F8_E4M3", "U8") or scales.shape != expected:
        raise InputError(
            f"{scales} is {scales.dtype} {list(scales.shape)}, but NVFP4 has F8_E4M3 {list(expected)}. {_ADVICE}"
        )
