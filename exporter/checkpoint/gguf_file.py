"""A GGUF file's tensors, which the `gguf` package widens a few rows at a time."""

import math
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from trt_attn.errors import InputError, RequirementError
from trt_attn.formats.tensor_files import DTYPES, Stored


@dataclass(frozen=True, kw_only=True)
class GgufTensor(Stored):
    """`dtype` is GGML's name for the tensor's type. `offset` is the whole tensor's, even for a slice of rows."""

    model_dtype: torch.dtype
    first: int = 0  # the index of the slice's first element

    @property
    def computes_in(self) -> torch.dtype:
        return self.model_dtype

    def check_dtype(self) -> None:
        self._check_shape()

    def rows(self, start: int, stop: int) -> Self:
        first = self.first + start * math.prod(self.shape[1:])
        return replace(self, first=first, shape=(stop - start, *self.shape[1:]))

    def _read(self, file: BufferedReader) -> torch.Tensor:
        """A block may span two rows, since converters reshape a tensor whose rows are not whole blocks."""
        gguf = _gguf(self.file)
        kind = gguf.GGMLQuantizationType[self.dtype]
        count = math.prod(self.shape)
        per_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        before, skipped = divmod(self.first, per_block)
        blocks = np.empty((1, math.ceil((skipped + count) / per_block) * block_bytes), np.uint8)
        file.seek(self.offset + before * block_bytes)
        if file.readinto(blocks.data) != blocks.nbytes:
            raise InputError(f"{self.file} ends inside {self.name}. Download it again.")
        try:
            values = gguf.dequantize(blocks, kind)
        except NotImplementedError as error:
            raise InputError(f"{self} is {self.dtype}, which gguf cannot read. Use another quantisation.") from error
        return torch.from_numpy(values)[0, skipped : skipped + count].view(self.shape)


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def read_tensors(path: Path) -> dict[str, Stored]:
    gguf = _gguf(path)
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise InputError(f"{path} is a truncated or damaged GGUF file ({error}). Download it again.") from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise InputError(f"{path} is a big-endian GGUF file. Use a little-endian one.")
    # Converters keep small tensors in F32 whatever the model's dtype was.
    kinds = {tensor.tensor_type.name for tensor in reader.tensors} - {"F32"}
    dtype = DTYPES["F32" if not kinds else "F16" if kinds == {"F16"} else "BF16"]
    tensors: dict[str, Stored] = {}
    for tensor in reader.tensors:
        original = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
        shape = tuple(np.ravel(original.contents()).tolist() if original else tensor.shape[::-1].tolist())
        if not all(type(size) is int and size > 0 for size in shape) or math.prod(shape) != tensor.n_elements:
            raise InputError(
                f"{tensor.name} in {path} has {tensor.n_elements} values, but shape {shape}. Download it again."
            )
        place = tensor.name, path, int(tensor.data_offset)
        tensors[tensor.name] = GgufTensor(*place, tensor.tensor_type.name, shape, model_dtype=dtype)
    return tensors


def _gguf(path: Path) -> Any:
    try:
        import gguf
    except ImportError as error:
        raise RequirementError(f"{path} is a GGUF file. To read it, run: pip install gguf") from error
    return gguf
