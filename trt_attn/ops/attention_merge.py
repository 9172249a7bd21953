"""AttentionMerge: combines the fp32 partial results of attention over different keys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.errors import InputError, one_of
from trt_attn.ops import accuracy, dtypes, torch_ops
from trt_attn.ops.accuracy import ToleranceCheck
from trt_attn.ops.contract import (
    FLOATS,
    FLUX_HEAD_DIM,
    FLUX_HEADS,
    Node,
    Op,
    Runtime,
    Spec,
    show_shape,
)
from trt_attn.ops.node_writer import NodeWriter
from trt_attn.ops.registry import register

MAX_PARTIALS = 8  # of one node
_SAMPLE_ROWS = 19  # enough that a few misrounded outputs stay under the limit, at any head size


@register
@dataclass(frozen=True, kw_only=True)
class AttentionMerge(Op):
    INPUTS = tuple(f"{name}_{index}" for index in range(MAX_PARTIALS) for name in ("out", "lse"))
    INPUT_COUNTS = tuple(range(2, len(INPUTS) + 1, 2))
    OUTPUT_COUNTS = (1, 2)
    TORCH_NAME = "attention_merge"

    out_dtype: str = "fp32"
    partial: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("out_dtype", self.out_dtype, FLOATS)
        self._flag("partial")
        if self.partial and self.out_dtype != "fp32":
            raise self._error(f"out_dtype is {self.out_dtype}, but a partial is fp32; round only in the last merge")

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("out", "lse") if self.partial else ("out",)

    def outputs(self, inputs: Sequence[Spec]) -> list[Spec]:
        return list(inputs[:2]) if self.partial else [Spec(self.out_dtype, inputs[0].shape)]

    def _forms(self) -> str:
        return f"1 to {MAX_PARTIALS} pairs of out and lse"

    def _check(self, inputs: Sequence[Spec]) -> None:
        self._expect_shape("out_0", inputs[0], ("batch", "queries", "heads", "head_dim"))
        batch, queries, heads, head_dim = shape = inputs[0].shape
        if any(isinstance(size, int) and size == 0 for size in (heads, head_dim)):
            raise self._error(f"out_0 is {show_shape(shape)}; heads and head_dim must be positive")
        for index, (name, spec) in enumerate(zip(self.INPUTS, inputs, strict=False)):
            if spec.dtype != "fp32":  # A cast would pass, but could not bring back what rounding lost.
                raise self._error(f"{name} is {spec.dtype}, expected fp32; take it from attention with partial=1")
            self._expect_shape(name, spec, (batch, heads, queries) if index % 2 else shape)

    def _compute(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outs, lses = torch.stack(list(inputs[::2])), torch.stack(list(inputs[1::2]))
        shares, empty = (x.mT[..., None] for x in (lses.softmax(0), lses.isneginf()))
        out = (outs * shares).masked_fill(empty, 0).sum(0)
        return [out, lses.logsumexp(0)] if self.partial else [out]

    def _tolerance_checks(self, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> list[ToleranceCheck]:
        out, *lse = expected
        return [accuracy.as_close_as(dtypes.TORCH[self.out_dtype], out), *map(accuracy.log_sum_exp, lse)]

    def lower(self, g: NodeWriter, inputs: list[ir.Value], specs: Sequence[Spec], runtime: Runtime) -> list[ir.Value]:
        def stacked(tensors: Sequence[ir.Value]) -> ir.Value:
            return g("Concat", *(g("Unsqueeze", x, [0]) for x in tensors), axis=0)

        # Where arithmetic would broadcast sizes that disagree at run time, Concat refuses them. So the partials are
        # stacked, and each lse goes through a Concat with a channel of its out.
        outs = stacked(inputs[::2])
        lses = g("Unsqueeze", g("Transpose", stacked(inputs[1::2]), perm=[0, 1, 3, 2]), [4])
        lses = g("Slice", g("Concat", lses, g("Slice", outs, [0], [1], [4]), axis=4), [0], [1], [4])

        row_max = g("ReduceMax", lses, [0], keepdims=0)
        empty = g("Equal", row_max, -math.inf)
        weights = g("Exp", g("Sub", lses, g("Where", empty, 0.0, row_max)))
        row_sum = g("Where", empty, 1.0, g("ReduceSum", weights, [0], keepdims=0))
        terms = g("Where", g("Equal", lses, -math.inf), 0.0, g("Mul", outs, weights))
        out = g("Div", g("ReduceSum", terms, [0], keepdims=0), row_sum)
        if not self.partial:
            return [g.cast(out, dtypes.ONNX[self.out_dtype])]
        lse = g("Squeeze", g("Add", row_max, g("Log", row_sum)), [3])
        return [out, g("Transpose", lse, perm=[0, 2, 1])]

    def _sample_shapes(self, inputs: Sequence[Spec]) -> list[tuple[int, ...]]:
        heads, head_dim = inputs[0].shape[2:]
        return [(2, _SAMPLE_ROWS, heads, head_dim), (2, heads, _SAMPLE_ROWS)] * (len(inputs) // 2)

    def sample_inputs(self, inputs: Sequence[Spec]) -> list[Tensor]:
        values = super().sample_inputs(inputs)
        for index, lse in enumerate(values[1::2]):
            # No partial sees row 0, and each partial misses one more row of its own.
            lse[..., [0, 1 + index]] = -math.inf
        return values

    @classmethod
    def flux_nodes(cls) -> list[Node]:
        pair = Spec("fp32", (None, None, FLUX_HEADS, FLUX_HEAD_DIM)), Spec("fp32", (None, FLUX_HEADS, None))
        return [(cls(out_dtype="bf16"), pair * 2)]


def attention_merge(
    partials: Sequence[tuple[Tensor, Tensor]],
    *,
    out_dtype: torch.dtype | str = AttentionMerge.out_dtype,
    partial: bool | int = False,
    precision: str | None = None,
    deterministic: bool | int = False,
) -> Any:
    """Combine, in the order given, what `flash_attention(..., partial=True)` returned for different keys.

    Returns the attention over all those keys, rounded once to `out_dtype`; with `partial`, another fp32 pair.
    Raises `TrtAttnError` unless `partials` is a list of fp32 `(out, lse)` pairs of one shape.
    """
    op = AttentionMerge(
        out_dtype=dtypes.name_of(out_dtype) if isinstance(out_dtype, torch.dtype) else out_dtype,
        partial=partial,
        precision=precision,
        deterministic=deterministic,
    )
    if not isinstance(partials, list | tuple):
        raise InputError(f"{op.name}: partials is a {type(partials).__name__}; pass a list of (out, lse) pairs.")
    for index, pair in enumerate(partials):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError(f"{op.name}: partial {index} is a {type(pair).__name__}; pass an (out, lse) pair.")
        if not isinstance(pair[0], Tensor) or (index >= MAX_PARTIALS and not isinstance(pair[1], Tensor)):
            raise InputError(f"{op.name}: partial {index} holds something other than tensors; leave it out.")
    inputs = [tensor for pair in partials for tensor in pair]
    max_inputs = 2 * MAX_PARTIALS
    for index in range(MAX_PARTIALS, len(partials)):  # A chained node would count them from 0 again.
        try:
            op.checked([dtypes.spec_of(tensor) for tensor in (*partials[0], *partials[index])])
        except InputError as error:
            raise InputError(str(error).replace("_1 ", f"_{index} ")) from None
    while len(inputs) > max_inputs:
        so_far = AttentionMerge(partial=1, precision=precision, deterministic=deterministic)
        inputs = [*torch_ops.call(so_far, inputs[:max_inputs]), *inputs[max_inputs:]]
    outputs = torch_ops.call(op, inputs)
    return tuple(outputs) if partial else outputs[0]
