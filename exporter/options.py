"""What the user asked of an export."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from trt_attn.errors import InputError, one_of
from trt_attn.formats.manifest import ExportOptions
from trt_attn.ops import FlashAttention
from trt_attn.ops.contract import FLOATS, resolve_precision
from trt_attn.ops.lowering import check_promise

# `P` for every block and `PATTERN=P` for some, as one string with commas or as several; or {PATTERN: P}.
Rules = str | Sequence[str] | Mapping[str, str] | None

_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "f16": "fp16", "float32": "fp32", "f32": "fp32"}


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
        check_promise(FlashAttention(**promises(options)), name, "onnx", "This --portable export")
    return options


def promises(options: ExportOptions, block: str = "") -> dict[str, Any]:
    """The attributes that both ops carry: in general, or in the block of that path."""
    return {"precision": options.block_precision.get(block, options.precision), "deterministic": options.deterministic}


def precision_rules(precision: Rules, paths: Collection[str]) -> tuple[str | None, dict[str, str]]:
    """The general precision, and that of each path that a pattern names. A later rule overrides an earlier one."""
    if isinstance(precision, Mapping):
        precision = [f"{pattern}={value}" for pattern, value in precision.items()]
    texts = precision if isinstance(precision, list | tuple) else [] if precision is None else [precision]
    general = None
    special: dict[str, str] = {}
    for rule in (rule for text in texts for rule in str(text).split(",")):
        pattern, is_special, value = (part.strip() for part in rule.rpartition("="))
        if not is_special:
            general = _short_name(value)
            continue
        matches = [path for path in paths if fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")]
        if not matches:
            known = list(paths) or ["none"]
            raise InputError(f"--precision {rule} matches no block. The blocks are {known[0]} to {known[-1]}.")
        special |= dict.fromkeys(matches, _short_name(value))
    return general, special


def _short_name(dtype: object) -> str:
    name = str(dtype).strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(name, name)
