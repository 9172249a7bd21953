"""Compiles variants with NVRTC, which needs no GPU, into a disk cache that processes can share."""

import ctypes
import hashlib
import logging
import os
import re
import tempfile
import zipfile
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import load_nvidia_dynamic_lib

from trt_attn.errors import RequirementError
from trt_attn.plugins.cuda.variant import Variant

log = logging.getLogger(__name__)

KERNELS = Path(__file__).with_name("kernels")
# NVRTC's own cache would start the driver.
_FLAGS = ("--std=c++17", "--no-cache", "--minimal", "--device-as-default-execution-space", "--ptxas-options=-v")


@dataclass(frozen=True)
class Binary:
    ptx: str
    cubin: bytes
    log: str  # ptxas's report

    @property
    def registers(self) -> int:
        return self._reported(r"Used (\d+) registers")

    @property
    def spilled_bytes(self) -> int:
        """The size of the stack frame, which holds spills and any array that missed the registers."""
        return self._reported(r"(\d+) bytes stack frame")

    @property
    def notes(self) -> list[str]:
        """ptxas's C75xx notes, which mean that ptxas serialised or repaired wgmma."""
        return sorted(set(re.findall(r"C75\d\d", self.log)))

    def _reported(self, pattern: str) -> int:
        if not (match := re.search(pattern, self.log)):
            raise RequirementError(f"ptxas's report lacks {pattern!r}; use NVRTC 13. It said: {self.log}")
        return int(match[1])


@cache
def sources() -> dict[str, str]:
    return {path.name: path.read_text() for path in sorted(KERNELS.glob("*.cu*"))}


@cache
def nvrtc_version() -> tuple[int, int]:
    try:
        major, minor = _checked(nvrtc.nvrtcVersion())
    except (OSError, RuntimeError) as error:
        raise RequirementError("Cannot load NVRTC. Install it: pip install 'nvidia-cuda-nvrtc>=13,<14'") from error
    # NVRTC opens its builtins by bare name, which fails if another library loaded NVRTC from a wheel first.
    library = Path(load_nvidia_dynamic_lib("nvrtc").abs_path)
    for builtins in library.parent.glob(f"libnvrtc-builtins.so.{major}.{minor}"):
        ctypes.CDLL(str(builtins))
    return major, minor


def fingerprint() -> str:
    """A hash that changes whenever the compiler, its flags or any kernel source does."""
    return hashlib.sha256(repr((nvrtc_version(), _FLAGS, sources())).encode()).hexdigest()


def cache_folder() -> Path:
    if chosen := os.environ.get("TRT_ATTN_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trt-attn"


def cache_path(variant: Variant) -> Path:
    key = hashlib.sha256(f"{fingerprint()} {variant.arch} {_program(variant)}".encode()).hexdigest()
    return cache_folder() / f"{variant.name}-{variant.arch}-{key[:20]}.zip"


def compile_variant(variant: Variant) -> Binary:
    """The variant's PTX and cubin, from the cache if they are there."""
    path = cache_path(variant)
    try:
        with zipfile.ZipFile(path) as entry:  # Its checksums expose a damaged entry.
            return Binary(entry.read("ptx").decode(), entry.read("cubin"), entry.read("log").decode())
    except (OSError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        pass
    binary = run_nvrtc(variant, sources())
    try:
        _store(path, binary)
    except OSError as error:
        log.warning("Cannot cache kernels in %s (%s). Set TRT_ATTN_CACHE to a writable folder.", path.parent, error)
    return binary


def run_nvrtc(variant: Variant, files: dict[str, str]) -> Binary:
    """Compile the variant from `files`, the sources by name, with no cache. Raises RequirementError on failure."""
    version = "{}.{}".format(*nvrtc_version())
    texts = [text.encode() for text in files.values()]
    names = [name.encode() for name in files]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(_program(variant).encode(), b"variant.cu", len(files), texts, names))

    def fetch(what: str) -> bytes:
        (size,) = _checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program))
        buffer = bytearray(size)
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    try:
        flags = [flag.encode() for flag in (*_FLAGS, f"--gpu-architecture={variant.arch}")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        report = fetch("ProgramLog").rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RequirementError(f"NVRTC {version} cannot compile {variant.name} for {variant.arch}: {report}")
        return Binary(fetch("PTX").rstrip(b"\0").decode(), fetch("CUBIN"), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _program(variant: Variant) -> str:
    return f'#include "numbers.cuh"\n#define KERNEL {variant.name}\n{variant.definitions}\n#include "{variant.file}"\n'


def _store(path: Path, binary: Binary) -> None:
    """Write a cache entry atomically, by rename. Processes that race write the same content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        with zipfile.ZipFile(Path(folder, path.name), "w", zipfile.ZIP_DEFLATED) as entry:
            for name, content in vars(binary).items():
                entry.writestr(name, content)
        Path(folder, path.name).replace(path)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RequirementError(f"NVRTC failed with {result[0].name}; reinstall nvidia-cuda-nvrtc.")
    return result[1:]
