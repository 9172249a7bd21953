"""A kernel variant and its launch: what every launcher needs, with no GPU and no tensors."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple, TypeVar

from trt_attn.errors import InputError, RequirementError
from trt_attn.ops.contract import Op

DEFAULT_SHARED = 48 * 1024  # What a block may use without opting in.
MAX_PREPASSES = 3
_SHARED_KB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}  # Other architectures allow 99.

T = TypeVar("T")
Shapes = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Target:
    """An architecture, and what the launcher can do on it."""

    arch: str
    number: int
    max_shared: int  # for one block
    max_prepasses: int  # of a variant. TensorRT's Python plugins need a layer for each.
    embedded: bool  # TensorRT's `aot` launcher: pointers and int32 only, no clusters and no persistent grid

    @classmethod
    def of(cls, arch: str, embedded: bool = False, max_prepasses: int = MAX_PREPASSES) -> "Target":
        if not (match := re.fullmatch(r"sm_(\d+)a?", arch)):
            raise InputError(f"Unknown architecture {arch!r}; write it like sm_80 or sm_90a.")
        if (number := int(match[1])) < 80:
            raise RequirementError(f"The GPU is {arch}; the CUDA kernels need sm_80 (Ampere) or later.")
        shared = DEFAULT_SHARED if embedded else _SHARED_KB.get(number, 99) * 1024
        return cls(f"sm_{number}" + "a" * (number == 90), number, shared, max_prepasses, embedded)

    @property
    def has_tcgen05(self) -> bool:
        """Whether the tensor cores reach their full rate only through tcgen05, which our kernels do not use."""
        return self.number // 10 in (10, 11)


class TensorMap(NamedTuple):
    """The arguments of `cuTensorMapEncodeTiled`. Axes are innermost first, and reads past their ends give 0."""

    tensor: int  # among the kernel's pointers: its inputs, then its outputs
    element_bytes: int
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]  # in bytes, for every axis but the innermost
    box: tuple[int, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes
    offset: int = 0  # in bytes, from the tensor's start


class Launch(NamedTuple):
    """A one-dimensional grid. A kernel takes input pointers, int32 `scalars`, output pointers, then tensor maps."""

    blocks: Any
    scalars: tuple[Any, ...]
    tensor_maps: tuple[TensorMap, ...] = ()


@dataclass(frozen=True)
class Variant:
    """One instantiation of a `.cu` file.

    `launch` maps the input shapes to a `Launch`. TensorRT calls it with symbolic sizes, so it may use only
    `+`, `*` and `//`, with a size on the left.
    """

    name: str
    file: str
    arch: str
    definitions: str
    threads: int
    shared_bytes: int
    launch: Callable[[Shapes], Launch] = field(compare=False)
    arithmetic: str  # Variants of one op that agree in this give the same bits.
    prepasses: tuple["Prepass", ...] = ()
    cluster: int = 1  # blocks, as the kernel's `__cluster_dims__` declares
    persistent: bool = False  # The launcher caps the grid at one block an SM, in whole clusters.

    @property
    def kernels(self) -> tuple["Variant", ...]:
        """The variant's kernels, in launch order."""
        return (*(prepass.variant for prepass in self.prepasses), self)


@dataclass(frozen=True)
class Prepass:
    """A kernel that runs first, on some of the op's inputs. Every later kernel takes its int32 output as an input."""

    variant: Variant
    inputs: slice = field(compare=False)
    output_shape: Callable[[Shapes], tuple[Any, ...]] = field(compare=False)  # from the shapes of `inputs`


def steps(
    variant: Variant, shapes: Shapes, inputs: Sequence[T], outputs: Sequence[T], allocate: Callable[[Any], T]
) -> Iterator[tuple[Variant, Launch, Sequence[T], Sequence[T]]]:
    """Yield each kernel with its launch, inputs and outputs. `allocate(n)` returns a temporary of n int32."""
    temporaries: list[T] = []
    for prepass in variant.prepasses:
        own_shapes = shapes[prepass.inputs]
        output = allocate(reduce(operator.mul, prepass.output_shape(own_shapes)))
        yield prepass.variant, prepass.variant.launch(own_shapes), [*inputs[prepass.inputs], *temporaries], [output]
        temporaries.append(output)
    yield variant, variant.launch(shapes), [*inputs, *temporaries], outputs


def define(types: dict[str, str], switches: dict[str, bool], **constants: bool | int | float) -> str:
    """C++ for a variant's type aliases, preprocessor switches and constants."""

    def literal(value: bool | int | float) -> str:
        return f"float({value.hex()})" if isinstance(value, float) else str(value).lower()

    lines = [f"#define {name} {int(on)}" for name, on in switches.items()]
    lines += [f"using {name} = {dtype};" for name, dtype in types.items()]
    lines += [f"[[maybe_unused]] constexpr auto {name} = {literal(value)};" for name, value in constants.items()]
    return "\n".join(lines)


def static(op: Op, what: str, size: Any) -> int:
    """Return `size`. Raises RequirementError if it is dynamic; `what` names it in the message."""
    if not isinstance(size, int):
        raise RequirementError(f"{op.name} on CUDA needs a fixed {what}, but it is dynamic; give it a size.")
    return size


def ceil_div(size: Any, step: int) -> Any:
    return (size + (step - 1)) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
