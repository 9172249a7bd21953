"""A bundle: the folder that `export` writes and every later step reads. docs/bundle.md describes the format."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from trt_attn import progress, staging
from trt_attn.errors import InputError, RequirementError
from trt_attn.formats.manifest import Manifest
from trt_attn.ops.nodes import count_fusions

GRAPH, WEIGHTS, MANIFEST = "model.onnx", "model.onnx.data", "manifest.json"
ENGINE_PREFIX = "tensorrt"
KERNELS = "kernels"  # compiled ahead for ONNX Runtime on CUDA
_PENDING = ".trt-attn-pending"

AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: AnyPath) -> "Bundle":
        folder = Path(path).expanduser()
        _finish_replacement(folder)
        if not _is_bundle(folder):
            found = f"has no trt-attn {MANIFEST}" if folder.is_dir() else "is not a folder"
            raise InputError(f"{folder} {found}, so it is not a bundle. Make one: trt-attn export SOURCE -o DIR")
        manifest = Manifest.from_file(folder / MANIFEST, "Copy the bundle again, or export it again.")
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
        return self.path / str(self.manifest.source.path)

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
        if not self.manifest.options.portable:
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
        if others and not _is_bundle(folder):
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


def _is_bundle(folder: Path) -> bool:
    """Even a damaged one, so that it can be exported again. Other programs write a manifest.json too."""
    file, marks = folder / MANIFEST, (Manifest.HEADER["format"], "weights_bytes")
    text = file.read_bytes().replace(b"\0", b"") if file.is_file() else b""  # Some editors save as UTF-16.
    return any(f'"{mark}"'.encode() in text for mark in marks)
