"""Finds a LoRA's file: on disk, in a folder, or on the Hugging Face Hub."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from trt_attn.errors import InputError, TrtAttnError
from trt_attn.lora.file import PEFT_CONFIG, PEFT_STEM
from trt_attn.staging import AnyPath

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_SUFFIXES = (".safetensors", ".sft", *_PICKLE_SUFFIXES)
_USUAL_STEMS = ("pytorch_lora_weights", PEFT_STEM)
_TRAINING_STATE = re.compile(r"optimizer|scheduler|checkpoint-\d+/")
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(/(?P<inside>[^@]+))?(@(?P<revision>[\w./-]+))?", re.ASCII)


def locate(source: AnyPath, weight_name: str | None = None, subfolder: str | None = None, **hub_options: Any) -> Path:
    """The file that `source` names: a file, a folder, or a Hub id of the form `OWNER/NAME[/FILE][@REVISION]`.

    The other arguments are those of diffusers' `load_lora_weights`. Raises InputError unless exactly one file matches.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        folder = path / (subfolder or "")
        file = folder / (weight_name or _only_lora((entry.name for entry in folder.glob("*")), folder))
        if not file.is_file():
            raise InputError(f"{folder} has no file {weight_name}. Check its name.")
        return file
    match = _HUB_ID.fullmatch(str(source))
    # A mistyped path is not sent to the Hub: it ends like a file, or its first folder exists here.
    if not match or match["repo"].endswith(_SUFFIXES) or (not weight_name and Path(path.parts[0]).exists()):
        raise InputError(f"The LoRA {path} does not exist. Pass a .safetensors file, its folder or a Hub id.")
    inside = PurePosixPath(match["inside"] or "", subfolder or "", weight_name or "")
    if match["revision"]:
        hub_options["revision"] = match["revision"]
    try:
        return _download(match["repo"], inside, hub_options)
    except TrtAttnError:
        raise
    except Exception as error:  # The errors of the Hub's client and of its HTTP library share no base class.
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise InputError(
            f"The LoRA {source} does not exist as a path, and the Hub did not serve it ({cause}). "
            "Check the name and the connection; for a private or gated one, log in: hf auth login"
        ) from error


def _download(repo: str, inside: PurePosixPath, options: dict[str, Any]) -> Path:
    """Fetch the file into the Hugging Face cache, with PEFT's settings beside it if the repository has them."""
    from huggingface_hub import HfApi, constants, errors, hf_hub_download

    if inside.suffix not in _SUFFIXES:
        if options.get("local_files_only") or constants.HF_HUB_OFFLINE:
            raise InputError(f"The files of {repo} cannot be listed offline. Name one: {repo}/NAME.safetensors")
        info = HfApi().model_info(repo, revision=options.get("revision"), token=options.get("token"))
        files = [PurePosixPath(sibling.rfilename) for sibling in info.siblings or ()]
        inside /= _only_lora((str(file.relative_to(inside)) for file in files if file.is_relative_to(inside)), repo)
    file = Path(hf_hub_download(repo, str(inside), **options))
    same_commit: dict[str, Any] = options | {"revision": file.parents[len(inside.parts) - 1].name}
    with suppress(errors.EntryNotFoundError):
        hf_hub_download(repo, str(inside.with_name(PEFT_CONFIG)), **same_commit)
    return file


def _only_lora(names: Iterable[str], place: object) -> str:
    weights = sorted(name for name in names if name.endswith(_SUFFIXES) and not _TRAINING_STATE.search(name))
    weights = [name for name in weights if not name.endswith(_PICKLE_SUFFIXES)] or weights
    weights = [name for name in weights if name.rpartition(".")[0] in _USUAL_STEMS] or weights
    if not weights:
        raise InputError(f"{place} has no .safetensors file. Pass the LoRA's file or its folder.")
    if len(weights) > 1:
        raise InputError(f"{place} has {len(weights)} LoRAs: {', '.join(weights[:5])}. Name the file that you mean.")
    return weights[0]
