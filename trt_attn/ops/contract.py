"""What every op provides. Every Python backend takes its attributes, checks and output shapes from here.

plugins/csrc/core/contract.cc repeats the checks for the library that runs without Python; the tables in
tests/cases.py keep the two in agreement.
"""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from numbers import Real
from typing import Any, ClassVar, Literal, Self

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.errors import InputError, one_of
from trt_attn.ops.accuracy import ToleranceCheck
from trt_attn.ops.dtypes import TORCH
from trt_attn.ops.dtypes import Spec as Spec
from trt_attn.ops.node_writer import NodeWriter

DOMAIN = "trt_attn"
VERSION = 1
FLOATS = ("bf16", "fp16", "fp32")
EIGHT_BITS = ("fp8", "int8")
PRECISIONS = (*FLOATS, *EIGHT_BITS)
MODULE_OPS = ("FusedQKNormRope", "FlashAttention")  # what an attention module becomes at export
FLUX_HEADS, FLUX_HEAD_DIM = 24, 128
_FLOAT32_MAX = 3.4028234663852886e38


Node = tuple["Op", tuple[Spec, ...]]  # an op and its inputs
Runtime = Literal["onnx", "tensorrt"]  # what a lowered graph is meant for
Mistake = tuple[str, list[Tensor]]  # what went wrong, and the outputs that it gives for the first tokens, or for all


def resolve_precision(precision: str | None, dtype: str) -> str:
    """The precision that inputs of `dtype` get."""
    if precision is None:
        return dtype
    one_of("precision", precision, PRECISIONS)
    allowed = list(dict.fromkeys(("fp32", dtype, *EIGHT_BITS)))
    if precision not in allowed:
        raise InputError(f"precision {precision} does not suit {dtype} inputs; use one of: {', '.join(allowed)}.")
    return precision


@dataclass(frozen=True, kw_only=True)
class Op(ABC):
    """One node's attributes. The class name is its ONNX op type."""

    INPUTS: ClassVar[tuple[str, ...]]
    INPUT_COUNTS: ClassVar[tuple[int, ...]]
    OUTPUT_COUNTS: ClassVar[tuple[int, ...]]
    TORCH_NAME: ClassVar[str]  # in `torch.ops.trt_attn`
    ROUNDS_OPERANDS: ClassVar[bool] = False  # Whether it multiplies in `precision`. Other ops compute in fp32.

    precision: str | None = None
    deterministic: int = 0

    def __post_init__(self) -> None:
        if self.precision is not None:
            one_of("precision", self.precision, PRECISIONS)
        self._flag("deterministic")

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> Self:
        """Build the op from a node's attributes, with defaults for the missing ones."""
        return cls(**attributes)

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    @abstractmethod
    def output_names(self) -> tuple[str, ...]: ...

    def attributes(self) -> dict[str, Any]:
        return asdict(self)

    def checked(self, inputs: Sequence[Spec]) -> Self:
        """Return the op with its default precision filled in. Raises InputError if the inputs do not suit it."""
        if len(inputs) not in self.INPUT_COUNTS:
            raise self._error(f"got {len(inputs)} inputs; pass {self._forms()}")
        self._expect_dtype(self.INPUTS[0], inputs[0], FLOATS)
        self._check(inputs)
        return replace(self, precision=resolve_precision(self.precision, inputs[0].dtype))

    @abstractmethod
    def outputs(self, inputs: Sequence[Spec]) -> list[Spec]: ...

    def reference(self, inputs: Sequence[Tensor], dtype: torch.dtype = torch.float64) -> list[Tensor]:
        """The outputs from PyTorch's own ops, every step in `dtype`. In float64 they define the right answer."""
        return self._compute([tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in inputs])

    def tolerance_checks(
        self, inputs: Sequence[Tensor], expected: Sequence[Tensor] | None = None
    ) -> list[ToleranceCheck]:
        """One check for each output. `expected` replaces the float64 reference."""
        return self._tolerance_checks(inputs, self.reference(inputs) if expected is None else expected)

    @abstractmethod
    def lower(self, g: NodeWriter, inputs: list[ir.Value], specs: Sequence[Spec], runtime: Runtime) -> list[ir.Value]:
        """Write the op as standard ONNX nodes, and return their outputs."""

    def why_unfused(self, specs: Sequence[Spec], runtime: Runtime) -> str | None:
        """Why the lowered op cannot use the runtime's own fused kernel. None if it can, or if there is none."""
        return None

    def sample_inputs(self, inputs: Sequence[Spec]) -> list[Tensor]:
        """Small seeded tensors that get the same kernels as `inputs`, and reach every path through them."""
        op = self.checked(inputs)
        generator = torch.Generator().manual_seed(0)
        tensors = []
        for index, (shape, spec) in enumerate(zip(self._sample_shapes(inputs), inputs, strict=True)):
            x = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            if (gain := op.late_key_gain(index)) > 1:
                x[:, 300::40] *= gain
            tensors.append(x > -1 if spec.dtype == "bool" else x.to(TORCH[spec.dtype]))
        return tensors

    def late_key_gain(self, index: int) -> int:
        """The factor by which sample input `index` of a checked op scales every 40th token from token 300 on."""
        return 1

    @classmethod
    @abstractmethod
    def flux_nodes(cls) -> list[Node]:
        """The op's usual forms, in bf16 at FLUX's shape, which `kernels` and `doctor` report on."""

    def likely_mistakes(self, inputs: Sequence[Tensor], actual: Sequence[Tensor]) -> Iterable[Mistake]:
        """Common faults, for `compare` to try against the wrong outputs `actual`."""
        return ()

    @abstractmethod
    def _check(self, inputs: Sequence[Spec]) -> None: ...

    @abstractmethod
    def _compute(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...

    @abstractmethod
    def _tolerance_checks(self, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> list[ToleranceCheck]: ...

    @abstractmethod
    def _sample_shapes(self, inputs: Sequence[Spec]) -> list[tuple[int, ...]]: ...

    def _forms(self) -> str:
        return f"{' or '.join(map(str, self.INPUT_COUNTS))} of: {', '.join(self.INPUTS)}"

    def _error(self, message: str) -> InputError:
        return InputError(f"{self.name}: {message}.")

    def _flag(self, name: str) -> None:
        value = getattr(self, name)
        if value not in (0, 1):
            raise self._error(f"{name} is {value!r}; use 0 or 1")
        object.__setattr__(self, name, int(value))

    def _float32(self, name: str) -> None:
        """ONNX stores floats in 32 bits. Rounding here gives every backend the same value."""
        value = getattr(self, name)
        if not isinstance(value, Real) or not math.isfinite(value) or abs(float(value)) > _FLOAT32_MAX:
            raise self._error(f"{name} is {value!r}; use a finite number")
        rounded = struct.unpack("f", struct.pack("f", value))[0]
        if value and not rounded:
            raise self._error(f"{name} is {value}, which is 0 in fp32; use a larger one")
        object.__setattr__(self, name, rounded)

    def _expect_dtype(self, name: str, spec: Spec, allowed: Sequence[str]) -> None:
        if spec.dtype not in allowed:
            raise self._error(f"{name} is {spec.dtype}; cast it to {' or '.join(dict.fromkeys(allowed))}")

    def _expect_shape(self, name: str, spec: Spec, expected: Sequence[Any]) -> None:
        if len(spec.shape) != len(expected) or any(map(sizes_differ, spec.shape, expected)):
            raise self._error(f"{name} has shape {show_shape(spec.shape)}, expected {show_shape(expected)}")


def attribute_types(kind: type[Op]) -> dict[str, Any]:
    """The type of each of the op's attributes: `int`, `float` or `str`."""
    return {field.name: field.type if field.type in (int, float) else str for field in fields(kind)}


def sizes_differ(first: Any, second: Any) -> bool:
    return isinstance(first, int) and isinstance(second, int) and first != second


def show_shape(shape: Sequence[Any]) -> str:
    return f"[{', '.join(str(size) if isinstance(size, int | str) else '?' for size in shape)}]"
