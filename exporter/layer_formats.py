"""Which format each linear layer gets."""

import fnmatch
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import groupby

import torch
from torch import nn

from trt_attn.errors import InputError, one_of
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.checkpoint.quantized import Quantized
from trt_attn.exporter.options import Rules, matches, parsed_rules
from trt_attn.families.base import Family, in_any_block
from trt_attn.families.blocks import find_blocks
from trt_attn.formats.manifest import UNQUANTIZED, ExportOptions
from trt_attn.ops import dtypes
from trt_attn.quantization import FORMATS

log = logging.getLogger(__name__)

_MULTIPLE = 16  # of both sides of a weight, for the tensor cores' loads
_BYTES = {"fp8": 1.0, "int8": 1.0, "nvfp4": 0.6}  # of a weight's element, with its scales and any branch
_WIDE = "BF16", "F16", "F32"  # in a checkpoint


def layer_formats(
    rules: Rules, checkpoint: Checkpoint, model: nn.Module, options: ExportOptions, family: Family | None = None
) -> dict[str, str]:
    """Of every linear layer by its path, or nothing if no rule asks for a format. Raises InputError for a bad rule."""
    if not (parsed := parsed_rules(rules)):
        return {}
    dtype = dtypes.TORCH[options.dtype]
    linears = {path: each for path, each in model.named_modules() if isinstance(each, nn.Linear)}
    unfit = {path: reason for path, each in linears.items() if (reason := _why_unfit(each, dtype))}
    general, special = UNQUANTIZED, dict[str, str]()
    for pattern, format in parsed:
        one_of("--quantize", format, (*FORMATS, UNQUANTIZED))
        if pattern is None:
            general = format
            continue
        if not (paths := matches(pattern, linears)):
            kinds = ", ".join(dict.fromkeys(map(in_any_block, linears)))
            raise InputError(f"--quantize {pattern}={format} matches no linear layer. They are: {kinds}.")
        special |= dict.fromkeys(paths, format)
    if {general, *special.values()} == {UNQUANTIZED}:
        return {}

    formats = dict.fromkeys(linears, UNQUANTIZED)
    if general != UNQUANTIZED:
        formats |= _files_choice(general, checkpoint, linears) or _defaults(general, family, model, linears)
    for path in (path for path in unfit if special.get(path, UNQUANTIZED) != UNQUANTIZED):
        raise InputError(f"{path} cannot be {special[path]}, since {unfit[path]}. Add --quantize {path}=none.")
    if left := [path for path in unfit if path not in special and formats[path] != UNQUANTIZED]:
        log.warning("%d layers cannot be quantised, such as %s, since %s.", len(left), left[0], unfit[left[0]])
    formats |= dict.fromkeys(unfit, UNQUANTIZED) | special
    _check(formats, checkpoint, options)
    return formats


def bundle_bytes(model: nn.Module, formats: Mapping[str, str]) -> int:
    """Roughly how large the model's weights are in those formats."""
    by_weight = {f"{path}.weight": _BYTES.get(format) for path, format in formats.items()}
    return int(sum(x.numel() * (by_weight.get(name) or x.itemsize) for name, x in model.named_parameters()))


def summary(formats: Mapping[str, str], dtype: str) -> str:
    counts = Counter(formats.values())
    quantized = ", ".join(f"{counts[format]} in {format}" for format in FORMATS if counts[format])
    return f"Of {len(formats)} linear layers, there are {quantized} and {counts[UNQUANTIZED]} in {dtype}."


def _files_choice(format: str, checkpoint: Checkpoint, paths: Iterable[str]) -> dict[str, str]:
    """Whoever quantised a file to that format has chosen which layers can bear it. A plain cast to FP8 chose none."""
    parts = {path: checkpoint.tensors[f"{path}.weight"].parts[0] for path in paths}
    stored = {path: part for path, part in parts.items() if isinstance(part, Quantized)}
    if not any(part.format == format and part.beside for part in stored.values()):
        return {}
    chosen = {path: part for path, part in stored.items() if not part.wide_input} or stored
    return {path: part.format if (format, part.format) == ("nvfp4", "fp8") else format for path, part in chosen.items()}


def _defaults(format: str, family: Family | None, model: nn.Module, linears: Mapping[str, nn.Linear]) -> dict[str, str]:
    facts = family or Family
    lists = [list(paths) for _, paths in groupby(find_blocks(model), lambda path: path.rpartition(".")[0])]
    edge = facts.sensitive_blocks
    inner = tuple(f"{path}." for paths in lists for path in paths[edge:][: -edge or None])
    sensitive = {path for pattern in facts.sensitive_layers for path in fnmatch.filter(linears, pattern)}
    formats = {path: format for path in linears if path.startswith(inner) and path not in sensitive}
    # A modulation layer sees one token, so 4 bits would gain no speed, and its error reaches every token.
    modulations = [path for pattern in facts.modulation_layers for path in fnmatch.filter(formats, pattern)]
    return formats | dict.fromkeys(modulations, "fp8" if format == "nvfp4" else format)


def _why_unfit(linear: nn.Linear, dtype: torch.dtype) -> str | None:
    if linear.weight.dtype != dtype:
        return f"the model keeps it in {dtypes.name_of(linear.weight.dtype)}"
    if any(size % _MULTIPLE for size in linear.weight.shape):
        return f"its weight is {list(linear.weight.shape)}, and both sides must be multiples of {_MULTIPLE}"
    return None


def _check(formats: Mapping[str, str], checkpoint: Checkpoint, options: ExportOptions) -> None:
    chosen = {path: format for path, format in formats.items() if format != UNQUANTIZED}
    if options.dtype == "fp32":
        raise InputError("--quantize needs a 16-bit model around its layers, not fp32. Add --dtype bf16.")
    if not chosen:
        raise InputError(
            "--quantize leaves every layer in 16 bits, since each is sensitive, unfit or set to none. "
            f"Name some, like --quantize {list(formats)[len(formats) // 2]}=fp8."
        )
    if options.portable and "nvfp4" in chosen.values():
        raise InputError(
            "nvfp4 needs TensorRT's own op for its activations, which is not standard ONNX. "
            "Leave out --portable, or use fp8 or int8."
        )
    kept = {path for path in chosen if checkpoint.stored_format(f"{path}.weight") == chosen[path]}
    for path in (path for path in chosen if path in kept and f"{path}.weight" in checkpoint.updates):
        raise InputError(
            f"{path} is already {chosen[path]} in the checkpoint, so rounding it again would lose most of its "
            "LoRA. Export from the 16-bit checkpoint, or leave out --quantize."
        )
    narrow = [path for path in chosen if checkpoint.tensors[f"{path}.weight"].parts[0].dtype not in _WIDE]
    if twice := [path for path in narrow if path not in kept]:
        log.warning(
            "%d layers, such as %s, are quantised in another format in the checkpoint, and are rounded a second time. "
            "The 16-bit checkpoint would lose less.",
            *(len(twice), twice[0]),
        )
