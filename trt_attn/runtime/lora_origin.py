"""What a pipeline was asked to do with a LoRA, of which it tells its transformer only a part.

diffusers drops keys and settings before it calls the transformer, so only the stack can show that it did.
"""

import inspect
import logging
import os
import traceback
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import safetensors

from trt_attn.errors import InputError
from trt_attn.lora import keys
from trt_attn.lora.settings import Settings, header_entries

log = logging.getLogger(__name__)

MERGE = "trt-attn export SOURCE -o DIR --lora FILE[:SCALE]"


def pipeline_call(method: str) -> Mapping[str, Any] | None:
    """The variables of the pipeline's method of that name, if that is the caller."""
    for frame, _ in islice(traceback.walk_stack(inspect.currentframe()), 10):
        if frame.f_code.co_name == method and frame.f_globals.get("__name__", "").startswith("diffusers.loaders.lora_"):
            return frame.f_locals
    return None


def check_what_diffusers_dropped(passed_on: Mapping[str, Any], prefix: str) -> None:
    """Raises InputError for a DoRA or a changed base, and warns of the rest. It sees a dictionary or a local file."""
    call = pipeline_call("load_lora_weights") or {}
    source = call.get("pretrained_model_name_or_path_or_dict")
    names = list(source) if isinstance(source, Mapping) else []
    if file := _local_file(source, call.get("kwargs", {})):
        with safetensors.safe_open(file, "pt") as opened:
            names, header = list(opened.keys()), opened.metadata() or {}
        if "lora_adapter_metadata" not in header:
            _check_settings(file, header, has_alphas=any(name.endswith(".alpha") for name in names))
    for name in (name for name in names if name.endswith(".dora_scale")):
        raise InputError(f"{name} makes this a DoRA, which is no low-rank change. Merge it instead: {MERGE}")
    ignored = [key for key in passed_on if not key.startswith(prefix)]
    ignored += [name for name in names if name.endswith((".diff", ".diff_m")) and name not in passed_on]
    if ignored := [key for key in dict.fromkeys(ignored) if not keys.is_for_text_encoder(key)]:
        log.warning(
            "diffusers may leave out %d tensors of this LoRA, such as %s. To apply them, merge it: %s",
            *(len(ignored), ignored[0], MERGE),
        )


def _local_file(source: Any, options: Mapping[str, Any]) -> Path | None:
    if not isinstance(source, str | os.PathLike):
        return None
    folder = Path(source, options.get("subfolder") or "")
    files = [Path(source)] if Path(source).is_file() else list(folder.glob("*.safetensors"))
    if name := options.get("weight_name"):
        files = files if Path(source).is_file() else [folder / name]
    return files[0] if len(files) == 1 and files[0].suffix == ".safetensors" and files[0].is_file() else None


def _check_settings(file: Path, header: Mapping[str, str], has_alphas: bool) -> None:
    if file.stem == "adapter_model" and file.with_name("adapter_config.json").is_file():
        unread = "the adapter_config.json beside"
    elif (stated := Settings(str(file), header_entries(file, header), "header")).alpha is not None and not has_alphas:
        unread = f"the alpha of {stated.alpha} in the header of"
    else:
        return
    log.warning(
        "diffusers does not read %s %s, so its strength may be wrong. `export --lora` and `deploy --lora` read it.",
        *(unread, file),
    )
