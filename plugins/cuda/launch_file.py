"""A node's variants and their launches as text, for the C++ libraries, which have no Python to plan with.

csrc/core/launch_file.cc reads it. Bundles and engines store it, so a line's meaning never changes. Its lines are words:

    trt-attn-launch 1
    node OP_TYPE name=value ...        every attribute, by name; a float as its 32 bits
    input DTYPE SHAPE [SAMPLE GAIN]    for each input: ONNX's element type and its sizes (-1 for any); for ONNX Runtime
                                       also the self-check's sizes and Op.late_key_gain
    limits ERROR ...                   ONNX Runtime: each output's largest error against the CPU kernel
    output DTYPE SIZES                 TensorRT: for each output
    cubin FILE BYTES                   TensorRT: the cubins, in the order in which the engine holds them
    variant WORDS ...                  in order of preference; the size of each temporary in int32, or 0 for none
    kernel FILE NAME THREADS SHARED BLOCKS ARGUMENT ...
    grid CLUSTER PERSISTENT            of the last kernel, unless they are 1 and 0
    map POINTER OFFSET ELEMENT_BYTES SWIZZLE SIZES STRIDES BOX    a tensor map, passed after the kernel's arguments

SHAPE, SAMPLE and BOX are numbers, each followed by a comma. SIZES and STRIDES are expressions, each followed by a
semicolon. An expression is in postfix: `0.1,127,+,128,/` is (size 1 of input 0 + 127) / 128. WORDS and BLOCKS are
expressions. An argument is an int32 expression, or the pointer `@n`, counting inputs, outputs and then temporaries.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from trt_attn.ops import dtypes
from trt_attn.ops.contract import Op, Spec
from trt_attn.plugins.cuda import compiler
from trt_attn.plugins.cuda.variant import Variant, steps

Line = list[Any]


def text(lines: Iterable[Line]) -> str:
    return "".join(" ".join(map(str, line)) + "\n" for line in lines)


def header(op: Op) -> list[Line]:
    def word(value: Any) -> Any:
        return struct.unpack("I", struct.pack("f", value))[0] if isinstance(value, float) else value

    attributes = [f"{name}={word(value)}" for name, value in sorted(op.attributes().items())]
    return [["trt-attn-launch", 1], ["node", op.name, *attributes]]


def input_line(spec: Spec) -> Line:
    return ["input", int(dtypes.ONNX[spec.dtype]), shape(spec.shape)]


def output_lines(op: Op, inputs: Sequence[Spec]) -> list[Line]:
    return [["output", int(dtypes.ONNX[dtype]), _expressions(sizes)] for dtype, sizes in op.outputs(_symbolic(inputs))]


def variant_lines(variant: Variant, op: Op, inputs: Sequence[Spec]) -> list[Line]:
    pointers = [f"@{index}" for index in range(len(inputs) + len(op.output_names))]
    lines: list[Line] = []
    temporaries: list[Any] = []

    def allocate(words: Any) -> str:
        temporaries.append(words)
        return f"@{len(pointers) + len(temporaries) - 1}"

    shapes = [spec.shape for spec in _symbolic(inputs)]
    for kernel, launch, reads, writes in steps(
        variant, shapes, pointers[: len(inputs)], pointers[len(inputs) :], allocate
    ):
        function = [cubin_name(kernel), kernel.name, kernel.threads, kernel.shared_bytes]
        lines.append(["kernel", *function, launch.blocks, *reads, *launch.scalars, *writes])
        if kernel.cluster > 1 or kernel.persistent:
            lines.append(["grid", kernel.cluster, int(kernel.persistent)])
        for tensor_map in launch.tensor_maps:
            layout = [_expressions(tensor_map.sizes), _expressions(tensor_map.strides), shape(tensor_map.box)]
            pointer = [*reads, *writes][tensor_map.tensor]
            lines.append(["map", pointer, tensor_map.offset, tensor_map.element_bytes, tensor_map.swizzle, *layout])
    return [["variant", *(temporaries or [0])], *lines]


def cubins(variants: Iterable[Variant]) -> dict[str, bytes]:
    """The cubin of each kernel of the variants, by file name."""
    kernels = (kernel for variant in variants for kernel in variant.kernels)
    return {cubin_name(kernel): compiler.compile_variant(kernel).cubin for kernel in kernels}


def cubin_name(kernel: Variant) -> str:
    return compiler.cache_path(kernel).with_suffix(".cubin").name


def shape(sizes: Sequence[Any]) -> str:
    return "".join(f"{size if isinstance(size, int) else -1}," for size in sizes) or ","


def _expressions(sizes: Sequence[Any]) -> str:
    return "".join(f"{size};" for size in sizes) or ";"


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


def _symbolic(inputs: Sequence[Spec]) -> list[Spec]:
    return [
        Spec(spec.dtype, tuple(_Postfix(f"{index}.{axis}") for axis in range(len(spec.shape))))
        for index, spec in enumerate(inputs)
    ]
