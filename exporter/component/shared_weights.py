"""Makes several graphs of one module share one file of weights."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from xxhash import xxh128

from trt_attn.exporter.weights_file import placed_after
from trt_attn.formats import digests
from trt_attn.formats.bundle import GRAPH, WEIGHTS
from trt_attn.formats.manifest import Digests
from trt_attn.ops.nodes import stored_matrices

_CHUNK_BYTES = 16 << 20


class SharedWeights:
    """The weights file of the graph in `owner`. A tensor is found by its bytes, whatever a pass has named it."""

    def __init__(self, owner: Path) -> None:
        self.owner, self.sharers = owner, list[Path]()
        self._offsets: dict[bytes, int] = {}

    def take(self, folder: Path) -> None:
        """Point the graph in `folder` at the shared file, add the tensors that it lacks, and delete the graph's own."""
        shared, own = self.owner / WEIGHTS, folder / WEIGHTS
        if not self.sharers:
            self._offsets = {_digest(shared, x): x.offset or 0 for _, x in _external(ir.load(self.owner / GRAPH))}
        model = ir.load(folder / GRAPH)
        with shared.open("ab") as file:
            for value, tensor in _external(model):
                if (digest := _digest(own, tensor)) not in self._offsets:
                    self._offsets[digest] = placed_after(file.tell(), "", tensor.dtype, tensor.shape).offset or 0
                    file.write(bytes(self._offsets[digest] - file.tell()))
                    file.writelines(_chunks(own, tensor))
                place = WEIGHTS, self._offsets[digest], tensor.nbytes
                value.const_value = ir.ExternalTensor(*place, tensor.dtype, shape=tensor.shape, name=tensor.name)
            file.flush()
            os.fsync(file.fileno())
        ir.save(model, folder / GRAPH)
        own.unlink()
        self.sharers.append(folder)

    def link(self) -> dict[Path, dict[str, object]]:
        """Link each sharer to the finished file. Returns what changes in the manifest of each graph, by its folder."""
        if not self.sharers:
            return {}
        file = self.owner / WEIGHTS
        size, digest = file.stat().st_size, digests.of_file(file)
        for folder in self.sharers:
            (folder / WEIGHTS).symlink_to(os.path.relpath(file, folder))
        offsets = {
            folder: {x.offset for x in stored_matrices(ir.load(folder / GRAPH).graph).values()}
            for folder in (self.owner, *self.sharers)
        }
        readers = Counter(offset for own in offsets.values() for offset in own)
        return {
            folder: {
                "weights_bytes": size,
                "xxh128": Digests(graph=digests.of_file(folder / GRAPH), weights=digest),
                "shares_weights": any(readers[offset] > 1 for offset in own),
            }
            for folder, own in offsets.items()
        }


def _external(model: ir.Model) -> list[tuple[ir.Value, ir.ExternalTensor]]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [(value, value.const_value) for value in values if isinstance(value.const_value, ir.ExternalTensor)]


def _chunks(path: Path, tensor: ir.ExternalTensor) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(tensor.offset or 0)
        for start in range(0, tensor.nbytes, _CHUNK_BYTES):
            yield file.read(min(_CHUNK_BYTES, tensor.nbytes - start))


def _digest(path: Path, tensor: ir.ExternalTensor) -> bytes:
    hasher = xxh128()
    for chunk in _chunks(path, tensor):
        hasher.update(chunk)
    return hasher.digest()
