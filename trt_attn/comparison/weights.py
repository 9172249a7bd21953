"""Compares the bundle's weights with the checkpoint's. At full width, one wrong row barely moves a block's output."""

import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir
import torch

from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.passes.join_weights import joined_keys
from trt_attn.ops import dtypes


@dataclass(frozen=True)
class Difference:
    """The row of a weight that is farthest from the checkpoint's."""

    key: str
    row: int = 0
    error: float = 0.0  # relative L2; infinite for NaN


def worst_differences(subgraph: ir.Model, folder: Path, checkpoint: Checkpoint) -> list[Difference]:
    """Find the worst row of each checkpoint tensor in `subgraph`. Both sides are read in small parts."""
    differences = []
    for name, value in sorted(subgraph.graph.initializers.items()):
        keys, tensor = joined_keys(name), value.const_value
        if tensor is None or not all(key in checkpoint.tensors for key in keys):
            continue  # one of the graph's own constants
        if sum(math.prod(checkpoint.tensors[key].shape) for key in keys) != tensor.size:
            differences.append(Difference(keys[0], error=math.inf))
            continue
        with opened(tensor, folder) as file:
            differences += [_compare(file, checkpoint, key, dtypes.TORCH[dtypes.name_of(tensor.dtype)]) for key in keys]
    return differences


def difference_from(checkpoint: Checkpoint, key: str, x: torch.Tensor) -> Difference:
    """The same for one tensor in memory."""
    data = x.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return _compare(io.BytesIO(data), checkpoint, key, x.dtype)


def opened(tensor: ir.TensorProtocol, folder: Path) -> BinaryIO:
    if not isinstance(tensor, ir.ExternalTensor):
        return io.BytesIO(tensor.tobytes())
    file = (folder / tensor.location).open("rb")
    file.seek(tensor.offset or 0)
    return file


def _compare(file: BinaryIO, checkpoint: Checkpoint, key: str, dtype: torch.dtype) -> Difference:
    worst, rows = Difference(key), 0
    for expected in checkpoint.chunks(key, dtype):
        stored = file.read(expected.nbytes)
        if stored != expected.contiguous().view(torch.uint8).numpy().tobytes():
            padded = bytearray(stored.ljust(expected.nbytes, b"\xff"))  # What a short file lacks reads as NaN.
            errors = row_distances(torch.frombuffer(padded, dtype=dtype), expected)
            if (error := errors.max().item()) > worst.error:
                worst = Difference(key, rows + int(errors.argmax()), error)
        rows += len(expected)
    return worst


def row_distances(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The relative L2 distance of each row. NaN counts as infinite."""
    theirs = expected.double().reshape(len(expected), -1)
    gaps = (actual.double().view_as(theirs) - theirs).norm(dim=1)
    # A merged LoRA may round differently on another machine, which shows most in a row of nearly zero.
    sizes = theirs.norm(dim=1)
    return torch.where(gaps == 0, 0, gaps / sizes.clamp(min=sizes.median())).nan_to_num(math.inf, math.inf)
