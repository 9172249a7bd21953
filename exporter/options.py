"""What the user asked of an export."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from trt_attn.errors import InputError, one_of
from trt_attn.formats.manifest import ExportOptions
from trt_attn.ops import FlashAttention
from trt_attn.ops.contract import FLOATS, resolve_precision
from trt_attn.ops.lowering import check_promise

# `VALUE` in general and `PATTERN=VALUE` for some layers, as one string with commas or as several; or {PATTERN: VALUE}.
Rules = str | Sequence[str] | Mapping[str, str] | None

_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "f16": "fp16", "float32": "fp32", "f32": "fp32"}


@dataclass(frozen=True)
class LinearOptions:
    """What becomes of the linear layers of a model with several graphs. Each layer is named by its path."""

    formats: Mapping[str, str] = field(default_factory=dict)
    input_amax: Mapping[str, Tensor] = field(default_factory=dict)  # as calibration measured it
    calibration_calls: int = 0
    max_lora_rank: int | None = None

    def inside(self, submodule: str) -> "LinearOptions":
        """The same, with paths that are relative to one submodule."""
        prefix = submodule and f"{submodule}."
        formats, amax = (
            {path.removeprefix(prefix): value for path, value in table.items() if path.startswith(prefix)}
            for table in (self.formats, self.input_amax)
        )
        return replace(self, formats=formats, input_amax=amax)  # type: ignore[arg-type]


def checked_options(
    dtype: object,
    precision: Rules,
    deterministic: bool,
    portable: bool,
    blocks: Collection[str] = (),
    controlnet: str | None = None,
) -> ExportOptions:
    """The options as the manifest stores them, for a model with those blocks. Raises InputError for a bad one."""
    name = _short_name(dtype)
    one_of("dtype", name, FLOATS)
    general, special = precision_rules(precision, blocks)
    floor = resolve_precision(general, name)
    options = ExportOptions(
        dtype=name,
        precision=floor,
        deterministic=bool(deterministic),
        portable=bool(portable),
        block_precision={path: each for path, each in special.items() if resolve_precision(each, name) != floor},
        controlnet=controlnet and str(controlnet),
    )
    if portable:
        check_promise(FlashAttention(**op_attributes(options)), name, "onnx", "This --portable export")
    return options


def op_attributes(options: ExportOptions, path: str = "") -> dict[str, Any]:
    """The attributes that both ops carry: in general, or in the module of that path."""
    around = [other for other in options.block_precision if f"{path}.".startswith(f"{other}.")]
    precision = options.block_precision[max(around, key=len)] if around else options.precision
    return {"precision": precision, "deterministic": options.deterministic}


def precision_rules(precision: Rules, paths: Collection[str]) -> tuple[str | None, dict[str, str]]:
    """The general precision, and that of each path that a pattern names. A later rule overrides an earlier one."""
    general = None
    special: dict[str, str] = {}
    for pattern, value in parsed_rules(precision):
        if pattern is None:
            general = value
        elif found := matches(pattern, paths):
            special |= dict.fromkeys(found, value)
        else:
            known = list(paths) or ["none"]
            raise InputError(
                f"--precision {pattern}={value} matches no block. The blocks are {known[0]} to {known[-1]}."
            )
    return general, special


def parsed_rules(rules: Rules) -> list[tuple[str | None, str]]:
    """The pattern of each, if it has one, and its value."""
    if isinstance(rules, Mapping):
        rules = [f"{pattern}={value}" for pattern, value in rules.items()]
    texts = rules if isinstance(rules, list | tuple) else [] if rules is None else [rules]
    parts = (rule.rpartition("=") for text in texts for rule in str(text).split(","))
    return [(pattern.strip() if sign else None, _short_name(value)) for pattern, sign, value in parts]


def matches(pattern: str, paths: Collection[str]) -> list[str]:
    """Those that it names, or that are inside what it names."""
    return [path for path in paths if fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")]


def _short_name(dtype: object) -> str:
    name = str(dtype).strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(name, name)
