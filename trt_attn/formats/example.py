"""One run of a module in PyTorch, which its bundle keeps so that `compare` needs no module."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load, save_file
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.formats import digests
from trt_attn.formats.bundle import EXAMPLE, Bundle


@dataclass(frozen=True)
class Example:
    """Tensors by their names in the graph. The file prefixes the names with `inputs/`, `baseline/` or `reference/`."""

    inputs: Mapping[str, Tensor]
    baseline: Mapping[str, Tensor]  # the module's outputs
    reference: Mapping[str, Tensor]  # the same, computed in a wider dtype

    def save(self, folder: Path) -> str:
        """Write the example into `folder`, and return the file's digest."""
        tensors = {f"{part}/{name}": x for part, by_name in vars(self).items() for name, x in by_name.items()}
        copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
        save_file(copies, folder / EXAMPLE)
        (folder / EXAMPLE).chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it.
        return digests.of_file(folder / EXAMPLE)

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        """Read the bundle's example. Raises InputError if it is missing or damaged."""
        file = bundle.path / EXAMPLE
        digest = bundle.manifest.source.example
        advice = "Export it again, or in Python: trt_attn.compare(DIR, source=module, inputs=example_inputs)"
        if digest is None:
            raise InputError(f"{bundle.path} came from a module, and has no recorded outputs to compare with. {advice}")
        if not file.is_file() or digests.of_file(file) != digest:
            raise InputError(f"{file} is missing, or has changed since the export. {advice}")
        parts: dict[str, dict[str, Tensor]] = {"inputs": {}, "baseline": {}, "reference": {}}
        for key, x in load(file.read_bytes()).items():
            part, _, name = key.partition("/")
            parts[part][name] = x
        return cls(**parts)
