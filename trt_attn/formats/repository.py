"""A Triton model repository: the folder that `deploy` writes and `serve` starts. docs/deploy.md has the format."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from trt_attn import staging
from trt_attn.errors import InputError

FORMAT, FORMAT_VERSION = "trt-attn-deployment", 1
TRANSFORMER, TEXT_TO_IMAGE = MODELS = "transformer", "text_to_image"
CONFIG, RECORD, BUNDLE, PIPELINE = "config.pbtxt", "deployment.json", "bundle", "pipeline"
BACKENDS = ("tensorrt", "onnxruntime", "python")
# A new version loads beside the old one, which serves until then. Triton must not guess at the configuration.
SERVER_FLAGS = ("--model-control-mode=poll", "--repository-poll-secs=2", "--disable-auto-complete-config")


@dataclass(frozen=True)
class Record:
    """What one version is. Later releases may add fields with defaults, and must go on reading these."""

    backend: str  # Triton's
    inputs: dict[str, dict[str, Any]]  # the dtype and shape of each input of `transformer`, as a client sends it
    output: dict[str, Any]
    batches: bool  # whether Triton joins requests; an input with one value for each sample is then [batch, 1]
    dtype: str  # the graph's
    config: dict[str, Any]  # the diffusers model's
    patch: int
    ranges: dict[str, list[int]]  # the smallest and largest value of each dynamic dimension
    warm_up: dict[str, int]  # a value for each
    runtime: str | None  # on the Python backend, the `backend` for `load`
    cuda_graph: bool
    tensorrt: str | None  # the version that built the engine, if there is one
    gpu: str | None  # the kind that it was built for
    pipeline: dict[str, Any] | None  # for `text_to_image`: its class, variant and max_steps
    widened: list[str]  # the inputs and the output that travel as fp32, and are in `dtype` inside the graph
    settings: dict[str, Any]  # the options of `deploy` that the next version inherits

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, "format_version": FORMAT_VERSION} | asdict(self)
        (folder / RECORD).write_text(json.dumps(content, indent=1) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Record":
        file = folder / RECORD
        try:
            content = json.loads(file.read_bytes())
            if (version := content["format_version"]) == FORMAT_VERSION:
                return cls(**{field.name: content[field.name] for field in fields(cls) if field.name in content})
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is missing or damaged. Remove {folder}, and deploy again.") from error
        raise InputError(f"{file} has format version {version}, expected {FORMAT_VERSION}. Upgrade trt-attn.")


def versions(model: Path) -> list[int]:
    """Oldest first."""
    names = (entry.name for entry in model.iterdir() if entry.is_dir()) if model.is_dir() else ()
    return sorted(int(name) for name in names if name.isascii() and name.isdecimal() and name == str(int(name)))


def latest(repository: Path, model: str = TRANSFORMER) -> Record | None:
    found = versions(repository / model)
    return Record.read(repository / model / str(found[-1])) if found else None


def check_destination(repository: Path) -> Record | None:
    """Only a new folder, an empty one or a repository of ours may be written to. Returns what it serves now."""
    if not repository.is_dir():
        if repository.exists() or repository.is_symlink():
            raise InputError(f"{repository} exists and is not a folder. Choose a new or empty folder.")
        return None
    others = sorted(entry.name for entry in repository.iterdir() if not entry.name.startswith(staging.PREFIX))
    if others and not any(repository.glob(f"{TRANSFORMER}/*/{RECORD}")):
        raise InputError(
            f"{repository} is not a repository from trt-attn deploy, and holds {others[0]!r}. "
            "Choose a new or empty folder."
        )
    return latest(repository)


@contextmanager
def staged(repository: Path) -> Iterator[Path]:
    """A folder to fill with each model's new version, under the model's name, and with any files for the top level.

    Triton takes every folder in a repository for a model, so this one lies outside wherever a rename can cross.
    """
    parent = repository.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    apart = repository.is_dir() and (repository.resolve().is_mount() or not os.access(parent, os.W_OK))
    with staging.scratch_folder(repository if apart else parent) as scratch:
        yield scratch


def publish(scratch: Path, repository: Path, version: int) -> None:
    """Each model's version appears by one rename, and a new repository by one in all."""
    target = repository if repository.is_dir() else scratch / "repository"
    files = [entry for entry in scratch.iterdir() if entry.is_file()]
    target.mkdir(exist_ok=True)
    for name in (name for name in MODELS if (scratch / name).is_dir()):
        config, model = (scratch / name / CONFIG).read_bytes(), target / name
        (shell := scratch / f"{name}.model").mkdir()
        (shell / CONFIG).write_bytes(config)
        if not model.is_dir():
            (scratch / name).rename(shell / str(version))
            shell.rename(model)
            continue
        (scratch / name).rename(model / str(version))
        if not (model / CONFIG).is_file() or (model / CONFIG).read_bytes() != config:
            (shell / CONFIG).replace(model / CONFIG)
    for file in files:
        file.replace(target / file.name)
    if target != repository:
        target.rename(repository)


def next_version(repository: Path) -> int:
    return 1 + max((version for name in MODELS for version in versions(repository / name)), default=0)
