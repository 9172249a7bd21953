"""Compiles a graph's CUDA kernels ahead, for the ONNX Runtime library.

A folder holds, for each architecture, the cubins and one launch file for each distinct node.
"""

import hashlib
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir
import torch

from trt_attn import staging
from trt_attn.ops import dtypes
from trt_attn.ops.accuracy import ToleranceCheck
from trt_attn.ops.contract import Op, Spec
from trt_attn.ops.nodes import distinct_nodes
from trt_attn.plugins.cuda import launch_file
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target


def store(graph: ir.Graph, folder: Path, arch: str) -> None:
    """Add the kernels of the graph's fused nodes to `folder`."""
    target = Target.of(arch)
    for op, inputs in distinct_nodes(graph):
        variants = plan(op, inputs, target)
        for name, cubin in launch_file.cubins(variants).items():
            with staging.whole_file(folder / target.arch / name, follow_symlinks=False) as file:
                file.write_bytes(cubin)
        *node, limits = _self_check_lines(op, inputs)
        key = hashlib.sha256(repr(node).encode()).hexdigest()[:16]
        launches = [line for variant in variants for line in launch_file.variant_lines(variant, op, inputs)]
        path = folder / target.arch / f"{op.name}-{key}.launch"
        with staging.whole_file(path, follow_symlinks=False) as file:
            file.write_text(launch_file.text([*node, limits, *launches]))
        # Another release's sample may differ, and so its file's name. The library would take the first file it found.
        for other in set(path.parent.glob(f"{op.name}-*.launch")) - {path}:
            if _node_of(other) == _node_of(path):
                other.unlink()


def _node_of(path: Path) -> list[list[bytes]]:
    """What the library matches a launch file by: the attributes, and each input's dtype and shape."""
    lines = [line.split() for line in path.read_bytes().splitlines()]
    return [line if line[0] == b"node" else line[:3] for line in lines if line[:1] in ([b"node"], [b"input"])]


def _self_check_lines(op: Op, inputs: Sequence[Spec]) -> list[launch_file.Line]:
    def limit(check: ToleranceCheck, spec: Spec) -> float:
        dtype = dtypes.TORCH[spec.dtype]
        verdict = check(torch.zeros(spec.shape, dtype=dtype))
        # Both kernels may use their allowance. A misrounded element is off by at most one step of its dtype.
        return (
            2 * verdict.limit if verdict.measure == "error" else math.sqrt(2 * verdict.limit) * torch.finfo(dtype).eps
        )

    sample = op.sample_inputs(inputs)
    return [
        *launch_file.header(op),
        *(
            [*launch_file.input_line(spec), launch_file.shape(x.shape), op.late_key_gain(index)]
            for index, (spec, x) in enumerate(zip(inputs, sample, strict=True))
        ),
        ["limits", *map(limit, op.tolerance_checks(sample), op.outputs([dtypes.spec_of(x) for x in sample]))],
    ]


class Available:
    """Keeps a graph's kernels in `folder` for as long as this object lives.

    `folder` is `stored` if that has kernels for `arch`. Otherwise it is temporary, since a bundle may be read-only.
    """

    def __init__(self, graph: Callable[[], ir.Graph], stored: Path, arch: str) -> None:
        self.folder = stored
        if not any((stored / arch).glob("*.launch")):
            self._scratch = tempfile.TemporaryDirectory()
            self.folder = Path(self._scratch.name)
            store(graph(), self.folder, arch)
