"""A LoRA's tensors and settings, from a file or a state dict. Merging, swapping and serving all start here."""

import json
import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch

from trt_attn.errors import InputError
from trt_attn.formats.tensor_files import copy_with_metadata, parse_json, read_header, read_json
from trt_attn.lora import keys
from trt_attn.lora.settings import FOR_STRENGTH, IN_HEADER, Settings, header_entries
from trt_attn.lora.source import InMemory, Source

log = logging.getLogger(__name__)

PEFT_STEM, PEFT_CONFIG = "adapter_model", "adapter_config.json"
_DIFFUSERS_METADATA = "lora_adapter_metadata"


@dataclass(frozen=True)
class LoraFile:
    """A LoRA's tensors and settings. The tensors of a .safetensors file stay on disk until they are used."""

    label: str  # for messages
    tensors: Mapping[str, Source]
    stated: Mapping[str, Any]  # PEFT's settings. A setting for only one model has that model's name as a prefix.
    origin: str  # of the settings; see `Settings.origin`
    # The files that the LoRA was read from, the weights first, each with its size and time of change.
    files: Mapping[Path, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def open(cls, path: Path) -> Self:
        """Raises InputError if the file is damaged, or if its alpha is known to be elsewhere."""
        files = {path: _state_of(path)}
        config = path.with_name(PEFT_CONFIG)
        tensors, header = (_in_memory(_unpickled(path)), {}) if _is_pickle(path) else read_header(path)
        if path.stem == PEFT_STEM and config.is_file() and not header.get(_DIFFUSERS_METADATA):
            files[config] = _state_of(config)
            return cls(str(path), tensors, read_json(config), "peft", files)
        lora = cls(str(path), tensors, *_stated_in(header, path), files)
        if lora._lacks_pefts_alpha and path.stem == PEFT_STEM:
            raise InputError(
                f"{path} was saved by PEFT, which keeps its alpha in {PEFT_CONFIG}, and that is missing. "
                "Put it beside the file, or rename the file if its alpha equals its rank."
            )
        if lora._lacks_pefts_alpha and config.is_file():
            raise InputError(
                f"{path} has PEFT's names but no alpha, and the {PEFT_CONFIG} beside it may or may not be its own. "
                f"If it is, rename the file to {PEFT_STEM}{path.suffix}; if not, move the file to another folder."
            )
        lora._warn_of_missing_alpha()
        return lora

    @classmethod
    def of_state_dict(cls, state_dict: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> Self:
        """`metadata` has PEFT's settings. A state dict that diffusers has read carries its file's header instead."""
        label = "the state dict"
        header = getattr(state_dict, "metadata", None) or {}
        lora = cls(label, _in_memory(state_dict), *((metadata, "diffusers") if metadata else _stated_in(header, label)))
        lora._warn_of_missing_alpha()
        return lora

    def settings(self, model: str = "transformer") -> Settings:
        """The settings for the pipeline's component named `model`."""
        unprefixed = {key.removeprefix(f"{model}."): value for key, value in self.stated.items()}
        return Settings(self.label, {key: value for key, value in unprefixed.items() if "." not in key}, self.origin)

    @property
    def text_encoder_keys(self) -> list[str]:
        return sorted(filter(keys.is_for_text_encoder, self.tensors))

    def text_encoder_part(self) -> Self:
        return replace(self, tensors={key: self.tensors[key] for key in self.text_encoder_keys})

    def save(self, path: Path) -> None:
        """Write one file that `open` reads as this LoRA.

        Only the settings for its strength are kept, since the others may hold private paths.
        """
        for model in {key.rpartition(".")[0] for key in self.stated}:
            self.settings(model)  # Raises InputError for settings that cannot be honoured.
        stated = {key: value for key, value in self.stated.items() if key.rpartition(".")[2] in FOR_STRENGTH}
        tensors = {key: source.read().clone() for key, source in self.tensors.items()}
        safetensors.torch.save_file(tensors, path, {_DIFFUSERS_METADATA: json.dumps(stated)})

    def copy_into(self, folder: Path) -> Path:
        """Copy the LoRA into `folder`, and return the path of the copied weights.

        diffusers and PEFT read the copy as they do the original. Trainers' paths and captions are left out.
        """
        self.check_unchanged()
        weights, *configs = self.files
        stated = {key: value for key, value in self.stated.items() if not key.endswith("base_model_name_or_path")}
        if _is_pickle(weights):
            shutil.copyfile(weights, folder / weights.name)
        else:
            header = {key: value for key, value in read_header(weights)[1].items() if key in IN_HEADER}
            header |= {_DIFFUSERS_METADATA: json.dumps(stated)} if self.origin == "diffusers" else {}
            copy_with_metadata(weights, folder / weights.name, {"format": "pt"} | header)
        if configs:
            (folder / PEFT_CONFIG).write_text(json.dumps(stated, indent=2))
        self.check_unchanged()
        return folder / weights.name

    def check_unchanged(self) -> None:
        """Raise InputError if a file was overwritten since `open`. Call this after the last use of the tensors."""
        for path, state in self.files.items():
            if _state_of(path) != state:
                raise InputError(f"{path} changed while it was being read. Run this again, or on a copy.")

    @property
    def _lacks_pefts_alpha(self) -> bool:
        has_alpha = self.settings().alpha is not None or any(key.endswith(".alpha") for key in self.tensors)
        return not has_alpha and any(key.startswith("base_model.model.") for key in self.tensors)

    def _warn_of_missing_alpha(self) -> None:
        """Only a warning, since some trainers use PEFT's names for files whose alpha is meant to equal the rank."""
        if self._lacks_pefts_alpha:
            log.warning("%s has PEFT's names but no alpha, so alpha is taken to equal the rank.", self.label)


def _stated_in(header: Mapping[str, str], place: object) -> tuple[Mapping[str, Any], str]:
    if text := header.get(_DIFFUSERS_METADATA):
        return parse_json(text, place), "diffusers"
    entries = header_entries(place, header)
    return entries, "header" if entries else ""


def _in_memory(state_dict: Mapping[str, Any]) -> dict[str, InMemory]:
    for key, value in state_dict.items():
        if not isinstance(key, str) or not isinstance(value, torch.Tensor | int | float):
            raise InputError(f"The LoRA's entry {key!r} is a {type(value).__name__}; expected tensors by their names.")
    return {key: InMemory(key, torch.as_tensor(value)) for key, value in state_dict.items()}


def _is_pickle(path: Path) -> bool:
    """Judged by content, since files get renamed. A safetensors header's length can begin like a pickle."""
    with path.open("rb") as file:
        start = file.read(9)
    return start.startswith((b"PK\x03\x04", b"\x80")) and start[8:] != b"{"


def _unpickled(path: Path) -> Mapping[str, Any]:
    """`weights_only` keeps the file from running code."""
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # The unpickler's errors share no base class.
        raise InputError(f"{path} is damaged, or holds more than tensors. Use the LoRA's .safetensors file.") from error


def _state_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
