"""Writes a bundle's weights, one tensor after another."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import onnx_ir as ir
import torch
from torch import Tensor
from xxhash import xxh128

from trt_attn.formats.bundle import WEIGHTS

_ALIGNMENT = 4096  # Runtimes map aligned weights instead of copying them.
_QUEUED_BYTES = 32 << 20


def placed_after(end: int, name: str, dtype: ir.DataType, shape: ir.Shape) -> ir.ExternalTensor:
    """A tensor at the first aligned offset from `end`."""
    size = ir.ExternalTensor(WEIGHTS, None, None, dtype, shape=shape, name=name).nbytes
    return ir.ExternalTensor(WEIGHTS, end + -end % _ALIGNMENT, size, dtype, shape=shape, name=name)


class WeightsFile:
    """A second thread writes, so that the disk's reading and writing overlap."""

    def __init__(self, file: BinaryIO, writer: ThreadPoolExecutor) -> None:
        self.size, self.hasher = 0, xxh128()
        self._file, self._writer = file, writer
        self._queued: deque[tuple[Future[None], int]] = deque()

    @classmethod
    @contextmanager
    def create(cls, path: Path) -> Iterator["WeightsFile"]:
        with path.open("wb") as file, ThreadPoolExecutor(1) as writer:
            yield (weights := cls(file, writer))
            weights._wait(0)
            file.flush()
            os.fsync(file.fileno())

    def add(self, name: str, dtype: ir.DataType, shape: Iterable[Any], chunks: Iterable[Tensor]) -> ir.ExternalTensor:
        """`chunks` are the tensor's bytes in order."""
        tensor = placed_after(self.size, name, dtype, ir.Shape(shape))
        self._queue(memoryview(bytes((tensor.offset or 0) - self.size)))
        for chunk in chunks:
            self._queue(chunk.reshape(-1).view(torch.uint8).numpy().data)
        return tensor

    def _queue(self, data: memoryview) -> None:
        self._queued.append((self._writer.submit(self._write, data), data.nbytes))
        self.size += data.nbytes
        self._wait(_QUEUED_BYTES)

    def _wait(self, most: int) -> None:
        while sum(size for _, size in self._queued) > most:
            self._queued.popleft()[0].result()

    def _write(self, data: memoryview) -> None:
        self.hasher.update(data)
        self._file.write(data)
