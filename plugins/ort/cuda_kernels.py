"""Compiles a graph's CUDA kernels ahead, for the C++ library, which has no Python to choose a variant with.

A folder holds, for each architecture, the cubins and one `.launch` file for each distinct node. Its lines are words:

    trt-attn-launch 1
    node OP_TYPE name=value ...      every attribute, by name; a float as its 32 bits
    input DTYPE SHAPE SAMPLE GAIN    for each input: ONNX's element type, its sizes (-1 for any), the self-check's
                                     sizes, and Op.late_key_gain
    limits ERROR ...                 for each output: the self-check's largest error against the CPU kernel
    variant WORDS                    in order of preference; WORDS is the size of its temporary, in int32
    kernel FILE NAME THREADS SHARED BLOCKS ARGUMENT ...

A shape is its sizes, each followed by a comma. An argument is `@n` for a pointer, counting inputs, outputs and then the
temporary, or else an int32. WORDS, BLOCKS and int32 arguments are in postfix: `0.1,127,+,128,/` is (size 1 of input 0
+ 127) / 128. csrc/launch_file.cc reads this.
"""

import hashlib
import math
import struct
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from trt_attn import staging
from trt_attn.ops import dtypes
from trt_attn.ops.contract import Op, Spec
from trt_attn.ops.nodes import distinct_nodes
from trt_attn.plugins.cuda import compiler
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target, Variant, steps


def store(graph: ir.Graph, folder: Path, arch: str) -> None:
    """Add the kernels of the graph's fused nodes to `folder`."""
    target = Target.of(arch)
    for op, inputs in distinct_nodes(graph):
        variants = plan(op, inputs, target)
        for kernel in (kernel for variant in variants for kernel in variant.kernels):
            with staging.whole_file(folder / target.arch / _cubin_name(kernel)) as file:
                file.write_bytes(compiler.compile_variant(kernel).cubin)
        header = _header(op, inputs)
        key = hashlib.sha256(repr(header[:-1]).encode()).hexdigest()[:16]
        lines = header + [line for variant in variants for line in _describe(variant, op, inputs)]
        with staging.whole_file(folder / target.arch / f"{op.name}-{key}.launch") as file:
            file.write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))


def _cubin_name(kernel: Variant) -> str:
    return compiler.cache_path(kernel).with_suffix(".cubin").name


def _header(op: Op, inputs: Sequence[Spec]) -> list[list[Any]]:
    def word(value: Any) -> Any:
        return struct.unpack("I", struct.pack("f", value))[0] if isinstance(value, float) else value

    def shape(sizes: Sequence[Any]) -> str:
        return "".join(f"{-1 if size is None else size}," for size in sizes) or ","

    def limit(judge: Any, spec: Spec) -> float:
        dtype = dtypes.TORCH[spec.dtype]
        verdict = judge(torch.zeros(spec.shape, dtype=dtype))
        # Both kernels may use their allowance. A misrounded element is off by at most one step of its dtype.
        return (
            2 * verdict.limit if verdict.measure == "error" else math.sqrt(2 * verdict.limit) * torch.finfo(dtype).eps
        )

    sample = op.sample_inputs(inputs)
    return [
        ["trt-attn-launch", 1],
        ["node", op.name, *(f"{name}={word(value)}" for name, value in sorted(op.attributes().items()))],
        *(
            ["input", int(dtypes.ONNX[x.dtype]), shape(x.shape), shape(y.shape), op.late_key_gain(index)]
            for index, (x, y) in enumerate(zip(inputs, sample, strict=True))
        ),
        ["limits", *map(limit, op.tolerance_checks(sample), op.outputs([dtypes.spec_of(x) for x in sample]))],
    ]


@dataclass(frozen=True)
class _Postfix:
    """A size that records the arithmetic done on it."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: Any) -> "_Postfix":
        return _Postfix(f"{self},{other},+")

    def __mul__(self, other: Any) -> "_Postfix":
        return _Postfix(f"{self},{other},*")

    def __floordiv__(self, other: Any) -> "_Postfix":
        return _Postfix(f"{self},{other},/")


def _describe(variant: Variant, op: Op, inputs: Sequence[Spec]) -> list[list[Any]]:
    shapes = [[_Postfix(f"{index}.{axis}") for axis in range(len(spec.shape))] for index, spec in enumerate(inputs)]
    pointers = [f"@{index}" for index in range(len(inputs) + len(op.output_names) + 1)]
    lines: list[list[Any]] = [["variant", 0]]

    def temporary(words: Any) -> str:
        lines[0][1] = words
        return pointers[-1]

    sources, results = pointers[: len(inputs)], pointers[len(inputs) : -1]
    for kernel, (blocks, scalars, _), reads, writes in steps(variant, shapes, sources, results, temporary):
        facts = [_cubin_name(kernel), kernel.name, kernel.threads, kernel.shared_bytes]
        lines.append(["kernel", *facts, blocks, *reads, *scalars, *writes])
    return lines


class Available:
    """`folder` has a graph's kernels for as long as this object lives.

    It is `stored` if that has any for `arch`, and otherwise a temporary one, since a bundle may be read-only.
    """

    def __init__(self, graph: Callable[[], ir.Graph], stored: Path, arch: str) -> None:
        self.folder = stored
        if not any((stored / arch).glob("*.launch")):
            self._scratch = tempfile.TemporaryDirectory()
            self.folder = Path(self._scratch.name)
            store(graph(), self.folder, arch)
