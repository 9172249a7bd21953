"""The contract's dtype names in PyTorch and ONNX."""

from typing import Any, NamedTuple

import onnx_ir as ir
import torch

TORCH = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "bool": torch.bool}
ONNX = {"bf16": ir.DataType.BFLOAT16, "fp16": ir.DataType.FLOAT16, "fp32": ir.DataType.FLOAT, "bool": ir.DataType.BOOL}
_NAMES: dict[object, str] = {dtype: name for table in (TORCH, ONNX) for name, dtype in table.items()}
_NAMES[ir.DataType.DOUBLE] = "float64"  # as in PyTorch, so that a graph's input has the name of its tensor's dtype


class Spec(NamedTuple):
    """A tensor's dtype and shape. A dimension that is not an `int` is symbolic, and passes every check."""

    dtype: str
    shape: tuple[Any, ...]


def name_of(dtype: torch.dtype | ir.DataType) -> str:
    """The contract's name for a dtype, or its library's name if the contract has none."""
    return _NAMES.get(dtype) or str(dtype).removeprefix("torch.").lower()


def to_torch(name: str) -> torch.dtype:
    """The PyTorch dtype for any name that `name_of` returns."""
    return TORCH.get(name) or getattr(torch, name)


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(name_of(tensor.dtype), tuple(tensor.shape))
