"""A bundle: the folder that `export` writes and every later step reads. docs/bundle.md describes the format."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any

import onnx_ir as ir
from google.protobuf.message import DecodeError

from trt_attn import progress, staging
from trt_attn.errors import InputError, RequirementError
from trt_attn.ops.nodes import count_fusions

FORMAT, FORMAT_VERSION = "trt-attn-bundle", 1
GRAPH, WEIGHTS, MANIFEST = "model.onnx", "model.onnx.data", "manifest.json"
ENGINE_PREFIX = "tensorrt"
KERNELS = "kernels"  # compiled ahead for ONNX Runtime on CUDA
_PENDING = ".trt-attn-pending"

AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class Manifest:
    source: dict[str, Any]  # path, variant, loras, family and config
    options: dict[str, Any]  # dtype, precision, block_precision, deterministic, portable and controlnet
    inputs: dict[str, dict[str, Any]]  # the dtype and shape of each
    patch: int  # pixels along each side of an image token
    fusion: dict[str, Any]  # how many attention modules there are, and nodes of each op
    stages: list[dict[str, Any]]  # each block's path, and the graph's values at its edges and around its ops
    weights_bytes: int

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, "format_version": FORMAT_VERSION} | asdict(self)
        (folder / MANIFEST).write_text(json.dumps(content, indent=1) + "\n")

    def expected_ops(self) -> dict[str, list[str]]:
        """The op types of each attention module."""
        expected: dict[str, list[str]] = {}
        for stage in self.stages:
            for op in stage["ops"]:
                expected.setdefault(op["path"], []).append(op["op_type"])
        return expected


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: AnyPath) -> "Bundle":
        folder = Path(path).expanduser()
        _finish_replacement(folder)
        content = _read_manifest(folder)
        if content is None:
            found = f"has no trt-attn {MANIFEST}" if folder.is_dir() else "is not a folder"
            raise InputError(f"{folder} {found}, so it is not a bundle. Make one: trt-attn export SOURCE -o DIR")
        if (version := content.get("format_version")) != FORMAT_VERSION:
            raise InputError(f"{folder} has format version {version}, expected {FORMAT_VERSION}. Upgrade trt-attn.")
        if missing := [field.name for field in fields(Manifest) if field.name not in content]:
            raise InputError(f"{folder / MANIFEST} lacks {', '.join(missing)}. Export the model again.")
        manifest = Manifest(**{field.name: content[field.name] for field in fields(Manifest)})
        for name in (GRAPH, WEIGHTS):
            if not (folder / name).is_file():
                raise InputError(f"{folder / name} is missing. Copy the whole bundle, or export it again.")
        if (size := (folder / WEIGHTS).stat().st_size) != manifest.weights_bytes:
            raise InputError(
                f"{folder / WEIGHTS} has {size:,} bytes, expected {manifest.weights_bytes:,}. "
                "Copy the bundle again, or export it again."
            )
        return cls(folder, manifest)

    @property
    def source(self) -> Path:
        return self.path / self.manifest.source["path"]

    def owns(self, path: Path) -> bool:
        """Whether `path` is one of the bundle's own files."""
        own = path.name in (GRAPH, WEIGHTS, MANIFEST) or path.match(f"{ENGINE_PREFIX}-*.engine*")
        return own and path.parent.resolve() == self.path.resolve()

    def load_model(self) -> ir.Model:
        """The graph, with its weights left on disk. Unless it is portable, every fused op must still be in it."""
        try:
            model = ir.load(self.path / GRAPH)
        except DecodeError as error:
            raise InputError(f"{self.path / GRAPH} is damaged. Copy the bundle again, or export it again.") from error
        if not self.manifest.options["portable"]:
            count_fusions(model.graph, self.manifest.expected_ops())
        return model

    def digest(self) -> str:
        """A hash of the graph and the weights as they are on disk now."""
        digest = hashlib.sha256((self.path / GRAPH).read_bytes())
        hashing = progress.task("Hashing the model", self.manifest.weights_bytes)
        with hashing as advance, (self.path / WEIGHTS).open("rb") as file:
            while chunk := file.read(1 << 24):
                digest.update(chunk)
                advance(len(chunk))
        return digest.hexdigest()


def check_destination(folder: Path) -> None:
    """Only a new folder, an empty one or a bundle may be written to."""
    _finish_replacement(folder)
    if folder.is_dir():
        others = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith(staging.PREFIX))
        if others and _read_manifest(folder) is None:
            raise InputError(f"{folder} is not a bundle, and holds {others[0]!r}. Choose a new or empty folder.")
    elif folder.exists() or folder.is_symlink():
        raise InputError(f"{folder} exists and is not a folder. Choose a new or empty folder.")


def check_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise RequirementError(
            f"The bundle needs {needed / 1e9:.1f} GB, but its disk has {free / 1e9:.1f} GB free. "
            "Free some space, or choose a folder on another disk."
        )


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A folder to fill, whose content becomes the bundle if the block succeeds.

    An existing folder stays in place, since it may be a mount point or hold the user's own files. One rename commits
    the new content, which then moves in; whoever opens the bundle next finishes that move if it was cut short.
    """
    check_destination(folder)
    existed = folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with staging.scratch_folder(folder if existed else folder.parent) as scratch:
        (content := scratch / "bundle").mkdir()
        yield content
        check_destination(folder)
        content.rename(folder / _PENDING if folder.exists() else folder)
    _finish_replacement(folder)


def _finish_replacement(folder: Path) -> None:
    pending = folder / _PENDING
    if not pending.is_dir():
        return
    with staging.locked(folder):
        if not pending.is_dir():
            return
        for stale in (*folder.glob(f"{ENGINE_PREFIX}-*.engine"), *folder.glob(f"{ENGINE_PREFIX}-*.engine.json")):
            stale.unlink()
        for launch_file in folder.glob(f"{KERNELS}/sm_*/*.launch"):
            for cubin in launch_file.parent.glob("*-sm_*.cubin"):
                cubin.unlink()
            launch_file.unlink()
        for entry in sorted(pending.iterdir(), key=lambda entry: entry.name == MANIFEST):
            if entry.is_dir():
                shutil.rmtree(folder / entry.name, ignore_errors=True)
            entry.replace(folder / entry.name)
        pending.rmdir()


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None
    return content if isinstance(content, dict) and content.get("format") == FORMAT else None
