"""Reads safetensors files a few rows at a time. Nothing is memory-mapped, so resident memory stays small."""

import json
import math
import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any

import safetensors
import torch

from trt_attn.errors import InputError
from trt_attn.families.naming import Rows

MAX_HEADER = 16 << 20  # bytes, of a file's header or of a JSON file
DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_NUMBERS = DTYPES | {"F64": torch.float64, "I64": torch.int64, "I32": torch.int32}  # A LoRA's alpha can be any.
_RAW = _NUMBERS | {"I8": torch.int8, "U8": torch.uint8}
_TOP_CODES = {"F8_E4M3": (0x7D, 0x7E), "F8_E5M2": (0x7A, 0x7B)}  # the two largest finite values
_PICKLE = "is a pickle file, which can run code when it is read. Use the model's .safetensors weights"
_DOWNLOAD = "Download it again."
_OTHER_FORMATS = {
    b"GGUF": "is a GGUF file, which can only be a whole model. Pass the file itself as the source",
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run: git lfs pull",
    b"PK\x03\x04": _PICKLE,
    **{bytes([0x80, protocol]): _PICKLE for protocol in range(2, 6)},
}


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, or a run of its rows."""

    name: str  # in the file
    file: Path
    offset: int
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    scale: "Stored | None" = None  # The values are multiplied by it: one number, or one for each row.

    @property
    def computes_in(self) -> torch.dtype | None:
        """The model's compute dtype, as far as this tensor shows it. None for a quantised tensor."""
        return DTYPES[self.dtype] if DTYPES[self.dtype].itemsize > 1 else None

    def rows(self, start: int, stop: int) -> "Stored":
        offset = self.offset + start * math.prod(self.shape[1:]) * _RAW[self.dtype].itemsize
        scale = self.scale.rows(start, stop) if self.scale and math.prod(self.scale.shape) > 1 else self.scale
        return replace(self, offset=offset, shape=(stop - start, *self.shape[1:]), scale=scale)

    def select(self, shares: Rows) -> "Weight":
        self.check_dtype()
        if any((edge * self.shape[0]).denominator > 1 for share in shares for edge in share):
            raise InputError(
                f"{self} has {self.shape[0]} rows, which do not divide into its layers. Download it again."
            )
        return Weight(tuple(self.rows(*(int(edge * self.shape[0]) for edge in share)) for share in shares))

    def check_dtype(self) -> None:
        if self.dtype not in DTYPES:
            raise InputError(f"{self} is {self.dtype}; use weights in one of {', '.join(DTYPES)}.")
        self._check_shape()

    def _check_shape(self) -> None:
        if not self.shape or 0 in self.shape:
            raise InputError(f"{self} has shape {list(self.shape)}, which no layer has. Download it again.")

    def read(self) -> torch.Tensor:
        """The values, scaled, and widened if they are fp8."""
        with self.file.open("rb") as file:
            return self._read(file)

    def runs(self, rows: int) -> Iterator[torch.Tensor]:
        """As `read`, but `rows` rows at a time. The file stays open, or the system would stop reading ahead."""
        with self.file.open("rb") as file:
            for start in range(0, self.shape[0], rows):
                yield self.rows(start, min(start + rows, self.shape[0]))._read(file)

    def raw(self, file: BufferedReader | None = None) -> torch.Tensor:
        """The values as they are stored, neither scaled nor widened."""
        values = torch.empty(math.prod(self.shape), dtype=_RAW[self.dtype])
        with nullcontext(file) if file else self.file.open("rb") as opened:
            opened.seek(self.offset)
            if opened.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise InputError(f"{self.file} ends inside {self.name}. Download it again.")
        return values.view(self.shape)

    def _read(self, file: BufferedReader) -> torch.Tensor:
        if self.dtype not in _NUMBERS:
            raise InputError(f"{self} is {self.dtype}; use weights in one of {', '.join(DTYPES)}.")
        values = self.raw(file)
        if not self.scale:
            self.check_needs_no_scale(values)
        values = values.float() if self.scale or values.itemsize == 1 else values
        if self.scale:
            values.view(self.shape[0], -1).mul_(self.scale.read().float().view(-1, 1))
        return values

    def check_needs_no_scale(self, codes: torch.Tensor) -> None:
        """Raises InputError if fp8 `codes` that have no scale look scaled.

        Scaled codes fill the format's range, and no weight that was only cast does.
        """
        if self.dtype in _TOP_CODES and codes.numel():
            largest = (codes.view(torch.uint8) & 0x7F).max()
            if largest.item() in _TOP_CODES[self.dtype]:
                raise InputError(
                    f"{self} reaches {largest.view(codes.dtype).item():g}, as scaled fp8 does, but has no weight_scale "
                    "beside it. Use the checkpoint as it was published, with its scales."
                )

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"


@dataclass(frozen=True)
class Weight:
    """A tensor as diffusers has it: runs of stored rows, one after another."""

    parts: tuple[Stored, ...]
    padding: int = 0  # columns of zeros after the stored columns

    @property
    def shape(self) -> tuple[int, ...]:
        shape = [sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:]]
        return (*shape[:-1], shape[-1] + self.padding)


def read_header(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """A file's tensors and its metadata."""
    with path.open("rb") as file:
        start = file.read(32)
        length = int.from_bytes(start[:8], "little")
        # A header's length can begin like another format, so look for those formats only if no header follows.
        if start[8:9] != b"{":
            _refuse_other_formats(path, start)
        elif length > MAX_HEADER:
            raise InputError(
                f"{path} has a header of {length:,} bytes; the limit is {MAX_HEADER:,}. Download it again."
            )
        try:
            with safetensors.safe_open(path, "numpy"):  # Checks the header against the file's length.
                pass
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is truncated or not a safetensors file ({error}). Download it again.") from error
        file.seek(8)
        header = json.loads(file.read(length))
    metadata = header.pop("__metadata__", None) or {}
    return {
        name: Stored(name, path, 8 + length + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }, metadata


def copy_with_metadata(path: Path, destination: Path, metadata: dict[str, str]) -> None:
    """Copy a file that `read_header` has accepted, with other metadata. Its tensors are never all in memory."""
    with path.open("rb") as file, destination.open("wb") as copy:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little"))) | {"__metadata__": metadata}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)  # so that the tensors stay aligned
        copy.write(len(text).to_bytes(8, "little") + text)
        shutil.copyfileobj(file, copy)


def read_json(path: Path, advice: str = _DOWNLOAD) -> dict[str, Any]:
    if (size := path.stat().st_size) > MAX_HEADER:
        raise InputError(f"{path} has {size:,} bytes; the limit is {MAX_HEADER:,}. {advice}")
    data = path.read_bytes()
    _refuse_other_formats(path, data)
    return parse_json(data, path, advice)


def parse_json(data: bytes | str, path: object, advice: str = _DOWNLOAD) -> dict[str, Any]:
    try:
        content = json.loads(data)  # Given bytes, it detects UTF-16 and skips a byte order mark.
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). {advice}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, expected a JSON object. {advice}")
    return content


def _refuse_other_formats(path: Path, start: bytes) -> None:
    for magic, message in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise InputError(f"{path} {message}.")
