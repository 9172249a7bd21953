"""Keeps what a user's file names inside its folder, since a model may have been downloaded from anyone."""

import os
from collections.abc import Iterable
from pathlib import Path

from trt_attn.errors import InputError

PIPELINE_INDEX = "model_index.json"
_INDEXES = (PIPELINE_INDEX, f"modular_{PIPELINE_INDEX}")
_MODEL_SUFFIXES = (".safetensors", ".onnx.data", ".engine", ".cubin", ".launch")
_OTHER_PARTS = ("tokenizer", "scheduler", "preprocessor")
_MODEL_PATTERNS = ("*config.json", "*.index*.json", "*.safetensors")


def is_plain_name(name: object) -> bool:
    """Whether `name` is that of a folder's own entry, and not a path that leads above or below it."""
    return isinstance(name, str) and name not in ("", ".", "..") and not {"/", "\0"} & {*name}


def check_link(file: Path, folder: Path) -> None:
    """Raises InputError if `file`, which is about to be published, leads out of `folder` through symlinks.

    Links may lead to the blobs of a Hugging Face cache, to a model's or a tokenizer's folder, or to a model's weights.
    """
    target = Path(os.path.realpath(file))
    if target.is_relative_to(folder.resolve()) or target.name.endswith(_MODEL_SUFFIXES):
        return
    # CACHE/models--NAME/blobs/HASH, which may itself link to CACHE/blobs/XX/HASH
    in_repository = target.parent.name == "blobs" and (target.parents[1] / "snapshots").is_dir()
    shared = target.parent.parent.name == "blobs" and any(target.parents[2].glob("models--*"))
    if not (in_repository or shared or _is_part(target.parent)):
        raise InputError(f"{file} links to {target}, outside {folder}. If it belongs to the model, copy it in.")


def _is_part(folder: Path) -> bool:
    """Whether `folder` holds a pipeline component. A config.json is not enough: many programs keep secrets in one."""
    has_model = (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))
    return has_model or any((folder / f"{kind}_config.json").is_file() for kind in _OTHER_PARTS)


def pipeline_indexes(folder: Path) -> list[Path]:
    """The index files that mark `folder` as a pipeline's. There may be one for each kind of pipeline."""
    return [folder / name for name in _INDEXES if (folder / name).is_file()]


def checkpoint_files(source: Path, loras: Iterable[Path] = ()) -> list[Path]:
    """The weights and settings of a checkpoint's file or folder, of the pipeline around it, and of its LoRAs."""
    files = [source, *(file for path in loras for file in (path, path.with_name("adapter_config.json")))]
    files += [file for pattern in _MODEL_PATTERNS for file in source.glob(pattern)]
    for root in (source, source.parent):
        if pipeline_indexes(root):
            patterns = [*_INDEXES, "tokenizer*/*", *(f"*/{pattern}" for pattern in _MODEL_PATTERNS)]
            files += [file for pattern in patterns for file in root.glob(pattern)]
    return [file for file in files if file.is_file()]
