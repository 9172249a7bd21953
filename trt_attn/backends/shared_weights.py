"""One copy in memory of the weights that a model's graphs have in common.

Neither runtime shares a constant between its sessions or engines. So such a graph takes its matrices as inputs, which
point at the same memory for all.
"""

from collections.abc import Hashable, Iterable
from functools import cached_property

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.backends.runner import Workspace
from trt_attn.formats.bundle import WEIGHTS, Bundle
from trt_attn.ops.nodes import WEIGHT_PREFIX, stored_matrices

_CHUNK_BYTES = 64 << 20


class SharedMemory:
    """What the graphs of one loaded model have in common. They run in turn, so that includes the activations' room."""

    def __init__(self) -> None:
        self.tensors: dict[Hashable, Tensor] = {}

    @cached_property
    def workspace(self) -> Workspace:
        return Workspace()

    def stored(self, bundle: Bundle, device: torch.device) -> dict[str, Tensor]:
        """The bytes of each of the bundle's shared weights, by the name of an engine's input."""
        found = {}
        for name, (key, tensor) in shared_weights(bundle).items():
            if key not in self.tensors:
                self.tensors[key] = _read(bundle, tensor, device)
            found[WEIGHT_PREFIX + name] = self.tensors[key]
        return found


def shared_weights(bundle: Bundle) -> dict[str, tuple[Hashable, ir.ExternalTensor]]:
    """Each weight that the graph takes as an input, by name, with a key that is equal in all graphs which have it.

    The key has the file's digest and not its path, since a copy of the bundle may have turned links into files.
    """
    if not bundle.manifest.shares_weights:
        return {}
    file = digests.weights if (digests := bundle.manifest.xxh128) else (bundle.path / WEIGHTS).resolve()
    matrices = stored_matrices(bundle.shared_model.graph)
    return {name: ((file, x.offset, x.dtype, *x.shape), x) for name, x in matrices.items()}


def weights_to_inputs(graph: ir.Graph, names: Iterable[str]) -> None:
    """Turn the initializers of those names into inputs, for an engine."""
    for name in names:
        value = graph.initializers.pop(name)
        value.name, value.const_value = WEIGHT_PREFIX + name, None
        graph.inputs.append(value)


def _read(bundle: Bundle, tensor: ir.ExternalTensor, device: torch.device) -> Tensor:
    with torch.inference_mode(False), (bundle.path / WEIGHTS).open("rb") as file:
        file.seek(tensor.offset or 0)
        data = torch.empty(tensor.nbytes, dtype=torch.uint8, device=device)
        for part in data.split(_CHUNK_BYTES):
            file.readinto((chunk := torch.empty(len(part), dtype=torch.uint8, device="cpu")).numpy().data)
            part.copy_(chunk)
    return data
