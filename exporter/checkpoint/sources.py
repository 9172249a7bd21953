"""Finds a checkpoint's files, on disk or on the Hugging Face Hub."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trt_attn.errors import InputError, RequirementError
from trt_attn.families import family_for
from trt_attn.families.pipelines import UPSAMPLER
from trt_attn.formats.bundle import AnyPath
from trt_attn.formats.paths import PIPELINE_INDEX, is_plain_name
from trt_attn.formats.tensor_files import read_header, read_json

log = logging.getLogger(__name__)

_CONFIG = "config.json"
_STEMS = ("diffusion_pytorch_model", "model")  # of the weights' files, in diffusers and in transformers
_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model")  # a pipeline's settings and tokenizers
_VARIANTS = (None, "bf16", "fp16")  # in order of preference
_WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".bin", ".ckpt", ".pt", ".pth")
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?P<inside>(?:/\w[\w.-]*)*)(?:@(?P<revision>[\w./-]+))?", re.ASCII)

Fetch = Callable[[str], Path | None]  # Returns a model's file by its relative name, or None if it is missing.


@dataclass(frozen=True)
class Source:
    path: Path  # the model's folder, or its single file
    files: list[Path]
    config: dict[str, Any] | None = None  # A single file has none.
    variant: str | None = None


class _Missing(InputError):
    """A file is missing. On the Hub, that may only mean that the Hub could not be reached."""


def locate(source: AnyPath, variant: str | None = None) -> Source:
    """Find the files of `source`: a single file, a folder or a Hub id. Raises InputError if there are none."""
    path = Path(source).expanduser()
    if variant is not None and not re.fullmatch(r"\w+", variant):
        raise InputError(f"Cannot read the variant {variant!r}; use the word in the weights' file names, like fp16.")
    if path.is_file():
        return _single_file(path, variant)
    if path.is_dir():
        path = _snapshot(path)
        located = _in_folder(partial(_local_file, path), variant)
        if located is None:
            file = next((entry for entry in sorted(path.iterdir()) if entry.suffix in _WEIGHT_SUFFIXES), None)
            advice = f"To export a single file, pass the file, such as {file}." if file else "Pass a diffusers folder."
            raise InputError(f"{path} has no {_CONFIG}. {advice}")
        return located
    match = _HUB_ID.fullmatch(str(source))
    # A mistyped path is not sent to the Hub: its first folder exists here, or it ends like a file.
    if not match or Path(path.parts[0]).exists() or match["repo"].endswith(_WEIGHT_SUFFIXES):
        raise InputError(f"{path} does not exist. Pass a diffusers folder, a .safetensors file or a Hub id.")
    return _on_hub(match["repo"], match["inside"].lstrip("/"), match["revision"], variant)


def component(folder: Path, variant: str | None) -> Source:
    """The files of a pipeline's component: those of `variant` if it has them. Raises InputError if there are none."""
    files, taken = _component_weights(partial(_local_file, folder), "", folder, variant)
    return Source(folder, files, variant=taken)


def pipeline_folder(source: AnyPath, transformer: Path | None, variant: str | None, with_weights: bool) -> Path:
    """The folder of a pipeline, whose other parts are fetched if `source` is a Hub id.

    `transformer` is where `locate` has put that part of it, if it has. Raises InputError if there is no such pipeline.
    """
    path = Path(source).expanduser()
    if path.exists():
        return transformer.parent if transformer else _snapshot(path)
    if not (match := _HUB_ID.fullmatch(str(source))) or Path(path.parts[0]).exists():
        raise InputError(f"{path} does not exist. Pass a diffusers pipeline's folder or Hub id.")
    from huggingface_hub import snapshot_download

    if transformer is None:
        with _from_hub(match["repo"], match["inside"].lstrip("/"), match["revision"]) as fetch:
            if (index := fetch(PIPELINE_INDEX) or fetch(f"modular_{PIPELINE_INDEX}")) is None:
                raise _Missing(f"{source} has no {PIPELINE_INDEX}. Pass a diffusers pipeline's folder or Hub id.")
        folder = index.parent
    else:
        folder = transformer.parent
    snapshot = next(path for path in (folder, *folder.parents) if path.parent.name == "snapshots")
    inside = "/".join(folder.relative_to(snapshot).parts)
    with _from_hub(match["repo"], inside, snapshot.name) as fetch:
        patterns = ["/".join(filter(None, (inside, pattern))) for pattern in _SMALL_FILES]
        with suppress(OSError):  # Offline, the cache may have them all. What it lacks is named later.
            snapshot_download(match["repo"], revision=snapshot.name, allow_patterns=patterns)
        for part in [file.parent for file in sorted(folder.glob(f"*/{_CONFIG}")) if with_weights]:
            if (
                not any(word in part.name for word in ("tokenizer", "processor", UPSAMPLER))
                and part.name != "transformer"
            ):
                _component_weights(fetch, f"{part.name}/", part, variant)
    return folder


def _local_file(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _component_weights(fetch: Fetch, inside: str, folder: Path, variant: str | None) -> tuple[list[Path], str | None]:
    stem = _STEMS["_class_name" not in read_json(folder / _CONFIG)]
    with suppress(_Missing):
        return _weights(fetch, inside, folder, variant, stem)
    return _weights(fetch, inside, folder, None, stem)


def _single_file(path: Path, variant: str | None) -> Source:
    if variant:
        raise InputError(f"--variant chooses among a folder's weights, but {path} is a file. Leave it out.")
    if path.suffix == ".json" or re.search(r"-\d+-of-\d+\.", path.name):
        raise InputError(f"{path} is one part of a model. Pass its folder, {path.parent}.")
    return Source(path, [path])


def _snapshot(folder: Path) -> Path:
    """A repository's folder in the Hugging Face cache stands for its main branch."""
    main = folder / "refs" / "main"
    if not main.is_file():
        return folder
    if not is_plain_name(commit := main.read_text(errors="replace").strip()):
        raise InputError(f"{main} holds {commit[:60]!r}, expected a commit's hash. Download the model again.")
    return snapshot if (snapshot := folder / "snapshots" / commit).is_dir() else folder


def _in_folder(fetch: Fetch, variant: str | None) -> Source | None:
    for inside in ("transformer/", ""):
        if config_file := fetch(inside + _CONFIG):
            config = read_json(config_file)
            family_for(config)  # Refuse another kind of model before fetching its weights.
            files, taken = _weights(fetch, inside, config_file.parent, variant)
            if taken != variant:
                log.info("Found no plain weights, so taking the %s variant.", taken)
            if inside:
                fetch(f"transformer_2/{_CONFIG}")  # `export` points out a second model, if it finds this file.
            return Source(config_file.parent, files, config, taken)
    return None


def _weights(
    fetch: Fetch, inside: str, folder: Path, variant: str | None, stem: str = _STEMS[0]
) -> tuple[list[Path], str | None]:
    """The weights' files, and which variant they are."""
    for candidate in (variant,) if variant else _VARIANTS:
        tag = f".{candidate}" if candidate else ""
        for name in dict.fromkeys((f"index{tag}.json", f"{tag}.index.json".lstrip("."))):  # the new and the old form
            if index := fetch(f"{inside}{stem}.safetensors.{name}"):
                return _shards(index, lambda shard: fetch(inside + shard)), candidate
        if file := fetch(f"{inside}{stem}{tag}.safetensors"):
            return [file], candidate
    for other in sorted(folder.iterdir()):
        if other.suffix in _WEIGHT_SUFFIXES and other.is_file():
            read_header(other)  # This raises an error that says what is wrong with a file of another format.
    wanted = folder / f"{stem}{f'.{variant}' if variant else ''}.safetensors"
    raise _Missing(f"{wanted} is missing, and so is an index of its shards. Download the .safetensors weights.")


def shard_names(index: Path) -> list[str]:
    """The files that a safetensors index lists. Raises InputError unless they are all beside it."""
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(map(is_plain_name, names.values())):
        raise InputError(f"{index} has no weight_map of files in its folder. Download it again.")
    return sorted(set(names.values()))


def _shards(index: Path, fetch: Fetch) -> list[Path]:
    files = []
    for name in shard_names(index):
        if (file := fetch(name)) is None:
            raise _Missing(f"{index.with_name(name)} is missing. Download every shard that {index.name} lists.")
        files.append(file)
    return files


def _on_hub(repo: str, inside: str, revision: str | None, variant: str | None) -> Source:
    """Fetches one file at a time into the Hugging Face cache, so the text encoders and the VAE stay on the Hub."""
    with _from_hub(repo, inside, revision) as fetch:
        if inside.endswith(_WEIGHT_SUFFIXES):
            located = _single_file(file, variant) if (file := fetch("")) else None
        else:
            located = _in_folder(fetch, variant)
        if located is None:
            raise _Missing(f"{repo} has no {inside or _CONFIG}. For a single file, pass {repo}/NAME.safetensors.")
    return located


@contextmanager
def _from_hub(repo: str, inside: str, revision: str | None) -> Iterator[Fetch]:
    """Yield a function that fetches the files under `inside`, and explain a file that the Hub did not serve."""
    from huggingface_hub import errors, hf_hub_download

    unreachable: list[Exception] = []

    def fetch(name: str) -> Path | None:
        nonlocal revision
        name = "/".join(filter(None, (inside, name)))
        try:
            file = Path(hf_hub_download(repo, name, revision=revision))
        except errors.GatedRepoError as error:
            raise RequirementError(
                f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, and log in: hf auth login"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise InputError(
                f"{repo} does not exist, as a path or on the Hub. If it is a private model, log in: hf auth login"
            ) from error
        except errors.LocalEntryNotFoundError as error:  # The cache may still have another form of the model.
            unreachable.append(error)
            return None
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise InputError(f"Cannot fetch {name} of {repo}: {' '.join(str(error).split())}") from error
        revision = file.parents[name.count("/")].name  # Every file comes from one commit.
        return file

    try:
        yield fetch
    except _Missing as error:
        if unreachable:
            raise RequirementError(
                f"{repo} does not exist as a path, is not whole in the cache, and the Hub did not serve it. "
                "Check the connection and HF_HUB_OFFLINE; for a gated model, log in: hf auth login"
            ) from error
        raise
