"""FlashAttention: softmax attention with grouped heads, a mask, and an optional fp32 partial result."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.ops import accuracy, dtypes, eight_bit, torch_ops
from trt_attn.ops.accuracy import ToleranceCheck
from trt_attn.ops.contract import (
    EIGHT_BITS,
    FLOATS,
    FLUX_HEAD_DIM,
    FLUX_HEADS,
    Mistake,
    Node,
    Op,
    Runtime,
    Spec,
    show_shape,
    sizes_differ,
)
from trt_attn.ops.node_writer import NodeWriter
from trt_attn.ops.registry import register

_SCORES_AT_ONCE = 1 << 24
# The queries fill two tiles of a persistent kernel's cluster, and leave most of a third idle. The keys are ragged, and
# enough to reuse every pipeline stage and enter every main loop.
_SAMPLE_QUERIES, _SAMPLE_KEYS = 530, 420
_DIAGNOSED_QUERIES = 16  # enough to tell one mistake from another


@register
@dataclass(frozen=True, kw_only=True)
class FlashAttention(Op):
    INPUTS = ("q", "k", "v", "mask")
    INPUT_COUNTS = (3, 4)
    OUTPUT_COUNTS = (1, 2)
    TORCH_NAME = "flash_attention"
    ROUNDS_OPERANDS = True

    scale: float = 0.0
    causal: int = 0
    partial: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._float32("scale")
        self._flag("causal")
        self._flag("partial")

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("out", "lse") if self.partial else ("out",)

    def scale_for(self, head_dim: int) -> float:
        return self.scale or 1 / math.sqrt(head_dim)

    def outputs(self, inputs: Sequence[Spec]) -> list[Spec]:
        batch, queries, heads, _ = shape = inputs[0].shape
        return [Spec("fp32", shape), Spec("fp32", (batch, heads, queries))] if self.partial else [inputs[0]]

    def _check(self, inputs: Sequence[Spec]) -> None:
        q, k, v, *masks = inputs
        if not q.dtype == k.dtype == v.dtype:
            raise self._error(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; cast them to one dtype")
        self._expect_shape("q", q, ("batch", "queries", "heads", "head_dim"))
        batch, queries, heads, head_dim = q.shape
        self._expect_shape("k", k, (batch, "keys", "kv_heads", head_dim))
        self._expect_shape("v", v, k.shape)
        _, keys, kv_heads, _ = k.shape
        if any(isinstance(size, int) and size == 0 for size in (heads, kv_heads, head_dim)):
            raise self._error(
                f"q is {show_shape(q.shape)} and k {show_shape(k.shape)}; heads and head_dim must be positive"
            )
        if isinstance(heads, int) and isinstance(kv_heads, int) and heads % kv_heads:
            raise self._error(f"q has {heads} heads, expected a multiple of k's {kv_heads}")
        for mask in masks:
            self._expect_dtype("mask", mask, ("bool", *FLOATS))
            full = (batch, heads, queries, keys)
            pairs = zip(reversed(mask.shape), reversed(full), strict=False)
            if len(mask.shape) > 4 or any(
                sizes_differ(size, 1) and sizes_differ(size, wanted) for size, wanted in pairs
            ):
                raise self._error(
                    f"mask has shape {show_shape(mask.shape)}, expected one that broadcasts to {show_shape(full)}"
                )

    def _compute(self, inputs: Sequence[Tensor], rounded: Callable[[Tensor], Tensor] = lambda x: x) -> list[Tensor]:
        """`rounded` rounds the softmax weights."""
        q, k, v, *masks = inputs
        batch, queries, heads, _ = q.shape
        k, v = (x.repeat_interleave(heads // x.shape[2], 2).transpose(1, 2).contiguous() for x in (k, v))
        out, lse = q.new_empty(q.shape), q.new_empty(batch, heads, queries)
        for rows, scores in self.scores(q, k, masks):
            lse[:, :, rows] = scores.logsumexp(-1)
            weights = scores.softmax(-1).masked_fill(lse[:, :, rows, None].isneginf(), 0)
            out[:, rows] = (rounded(weights) @ v).transpose(1, 2)
        return [out, lse] if self.partial else [out]

    def emulate(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs in fp32, with the roundings of ops/eight_bit.py. `precision` must be fp8 or int8."""
        q, k, v, *masks = (x.float() if x.is_floating_point() else x for x in inputs)
        visible = self.visible_keys(inputs)
        return self.in_8_bits(k, v, visible, eight_bit.visible_mean(k, visible))(q, masks)

    def in_8_bits(
        self, k: Tensor, v: Tensor, visible: Tensor, mean: Tensor
    ) -> Callable[[Tensor, Sequence[Tensor]], list[Tensor]]:
        """Round fp32 K and V, and return a function from Q and the masks to the outputs."""
        precision = str(self.precision)
        k = eight_bit.round_tiles((k - mean).where(visible, 0), precision)
        v = eight_bit.round_tiles(v.where(visible, 0), "fp8")

        def attend(q: Tensor, masks: Sequence[Tensor]) -> list[Tensor]:
            operands = [eight_bit.round_rows(q, precision), k, v, *masks]
            out, *lses = FlashAttention._compute(self, operands, eight_bit.round_weights)
            shift = (q * mean.repeat_interleave(q.shape[2] // k.shape[2], 2)).sum(-1).mT * self.scale_for(q.shape[3])
            return [out, *(lse + shift for lse in lses)]

        return attend

    def visible_keys(self, inputs: Sequence[Tensor]) -> Tensor:
        """Bool `[B, Sk, Hkv, 1]`: whether any query, of any head that shares the key, can see it."""
        q, k, _, *masks = inputs
        batch, queries, heads, _ = q.shape
        _, keys, kv_heads, _ = k.shape
        seen = q.new_ones(1, 1, 1, 1, dtype=torch.bool)
        for mask in masks:
            seen = seen & (mask if mask.dtype == torch.bool else ~mask.isneginf())
        if self.causal:
            last_query = torch.arange(queries, device=q.device)[:, None] if seen.shape[2] > 1 else queries - 1
            seen = seen & (torch.arange(keys, device=q.device) <= last_query)
        by_head = seen.any(2).expand(batch, heads, keys)
        return by_head.unflatten(1, (kv_heads, heads // kv_heads)).any(2).mT[..., None]

    def scores(self, q: Tensor, k: Tensor, masks: Sequence[Tensor]) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of the queries, each with the reference's masked scores. `k` is `[B, H, Sk, D]`."""
        batch, queries, heads, head_dim = q.shape
        keys = k.shape[2]
        step = max(1, _SCORES_AT_ONCE // max(1, batch * heads * keys))
        for start in range(0, queries, step):
            rows = slice(start, start + step)
            scores = (q[:, rows].transpose(1, 2) * self.scale_for(head_dim)) @ k.mT
            for mask in masks:
                part = mask.expand(batch, heads, queries, keys)[:, :, rows]
                scores = scores.masked_fill(~part, -torch.inf) if part.dtype == torch.bool else scores + part
            if self.causal:
                future = torch.arange(keys, device=q.device) > torch.arange(queries, device=q.device)[rows, None]
                scores = scores.masked_fill(future, -torch.inf)
            yield rows, scores

    def _tolerance_checks(self, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> list[ToleranceCheck]:
        dtype = inputs[0].dtype
        out, *lse = expected
        if self.precision in EIGHT_BITS:
            baseline, *baseline_lse = self.emulate(inputs)
            return [accuracy.near_baseline(baseline.to(dtype), out), *map(accuracy.log_sum_exp, lse, baseline_lse)]
        if dtype != torch.float32 and self.precision != "fp32":
            check = accuracy.near_baseline(self.reference(inputs, dtype)[0], out)
        else:
            check = accuracy.as_close_as(torch.float32 if self.partial else dtype, out)
        return [check, *map(accuracy.log_sum_exp, lse)]

    def why_unfused(self, specs: Sequence[Spec], runtime: Runtime) -> str | None:
        """Why the standard `Attention` op cannot replace this op, or None if it can.

        TensorRT refuses to build `Attention` where it has no fused kernel. A masked op is held to TensorRT's limits for
        either runtime, since a portable graph may be built later.
        """
        dtype, (*_, head_dim) = specs[0]
        masks = specs[3:]
        if self.partial:
            return "it returns the log-sum-exp"
        if runtime != "tensorrt" and not masks:
            return None
        if "fp32" in (dtype, self.precision):
            return "it computes in fp32"
        if masks and masks[0].dtype not in ("bool", dtype):
            return f"its mask is {masks[0].dtype}, and would be rounded to {dtype}"
        if isinstance(head_dim, int) and head_dim not in (range(16, 257, 8) if masks else range(9, 257)):
            return f"its heads are {head_dim} wide"
        return None

    def lower(self, g: NodeWriter, inputs: list[ir.Value], specs: Sequence[Spec], runtime: Runtime) -> list[ir.Value]:
        dtype = dtypes.ONNX[specs[0].dtype]
        fused = self.why_unfused(specs, runtime) is None
        q, k, v = inputs[:3]
        mask = inputs[3] if len(inputs) == 4 else None
        working = dtype if fused and self.precision != "fp32" else ir.DataType.FLOAT
        q, k, v = (g("Transpose", g.cast(x, working), perm=[0, 2, 1, 3]) for x in (q, k, v))
        out, *lse = (
            [_standard_attention(g, self, dtype, q, k, v, mask)]
            if fused
            else _softmax_attention(g, self, q, k, v, mask)
        )
        out = g("Transpose", out, perm=[0, 2, 1, 3])
        return [out, *lse] if self.partial else [out if working == dtype else g.cast(out, dtype)]

    def _sample_shapes(self, inputs: Sequence[Spec]) -> list[tuple[int, ...]]:
        queries = _SAMPLE_KEYS if self.causal else _SAMPLE_QUERIES
        keys = _SAMPLE_KEYS
        shapes = [(2, tokens, *spec.shape[2:]) for spec, tokens in zip(inputs, (queries, keys, keys), strict=False)]
        return shapes + [self.sample_mask_shape(mask, inputs[0].shape[2], queries, keys) for mask in inputs[3:]]

    @staticmethod
    def sample_mask_shape(mask: Spec, heads: int, queries: int, keys: int) -> tuple[int, ...]:
        """The sample mask's shape. A mask that is the same for every query stays so, since it has its own kernels."""
        return (2, heads, 1 if (1, 1, *mask.shape)[-2] == 1 else queries, keys)[4 - len(mask.shape) :]

    def sample_inputs(self, inputs: Sequence[Spec]) -> list[Tensor]:
        tensors = super().sample_inputs(inputs)
        for mask in tensors[self.INPUTS.index("mask") :]:
            self.give_runs(mask)
        return tensors

    @staticmethod
    def give_runs(mask: Tensor) -> None:
        """Make a sample mask leave the first 128 keys alone and hide the next 128: kernels have a path for each."""
        if mask.ndim:
            mask[..., :128], mask[..., 128:256] = (True, False) if mask.dtype == torch.bool else (0, -math.inf)

    def late_key_gain(self, index: int) -> int:
        """Large late keys make the 16-bit kernels rescale their output. The fp32 kernels rescale on any input."""
        return 8 if index == 1 and self.precision != "fp32" else 1

    @classmethod
    def flux_nodes(cls) -> list[Node]:
        qkv = (Spec("bf16", (None, None, FLUX_HEADS, FLUX_HEAD_DIM)),) * 3
        nodes: list[Node] = [(cls(precision=precision), qkv) for precision in ("bf16", "fp32", *EIGHT_BITS)]
        return [*nodes, (cls(deterministic=1), qkv)]

    def likely_mistakes(self, inputs: Sequence[Tensor], actual: Sequence[Tensor]) -> Iterator[Mistake]:
        all_q, k, v, *masks = inputs
        batch, queries, heads, head_dim = all_q.shape
        q = all_q[:, :_DIAGNOSED_QUERIES]
        keys = k.shape[1]
        masks = [mask.expand(batch, heads, queries, keys)[:, :, :_DIAGNOSED_QUERIES] for mask in masks]
        if masks:
            yield "the mask is dropped", self.reference([q, k, v])
        yield "attention is causal", replace(self, causal=1).reference([q, k, v, *masks])
        if k.shape == all_q.shape:
            yield "Q and K are swapped", self.reference([k[:, :_DIAGNOSED_QUERIES], all_q, v, *masks])
        yield "K and V are swapped", self.reference([q, v, k, *masks])

        one_head = [x[:, :, :1] for x in (q, k, v)] + [mask[:, :1] for mask in masks]

        def error_with(scale: float) -> float:
            (out,) = replace(self, scale=scale, partial=0).reference(one_head)
            return accuracy.relative_error(actual[0][:, :_DIAGNOSED_QUERIES, :1], out)

        right = best = self.scale_for(head_dim)
        for step in (2, 2**0.125, 2**0.015625, 2**0.001953125):
            best = min([best * step**power for power in range(-7, 8)], key=error_with)
        if abs(best / right - 1) > 0.005:
            rescaled = replace(self, scale=best).reference([q, k, v, *masks])
            yield f"the softmax scale is {best:.3g}, not {right:.3g}", rescaled


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool | int = False,
    partial: bool | int = False,
    precision: str | None = None,
    deterministic: bool | int = False,
    sparsity: float | Tensor | None = None,
    text_keys: tuple[int, int] = (0, 0),
) -> Any:
    """Attention of `[B, Sq, H, D]` queries over `[B, Sk, Hkv, D]` keys and values.

    `mask` is boolean (true attends) or additive, and broadcasts to `[B, H, Sq, Sk]`. `scale` defaults to 1 / sqrt(D).
    `precision` is the least that the products may use: `fp32`, `fp8`, `int8`, or by default the inputs' dtype.

    `sparsity`, from 0 towards 1, is about the share of blocks of keys that count only through their means. A tensor of
    one number may change between calls of one graph. The keys from `text_keys[0]` up to `text_keys[1]` are always
    computed. Sparse attention cannot be causal, and its mask must be the same for all heads and queries.

    Returns the output, shaped like `q`; with `partial`, the fp32 output and its fp32 `[B, H, Sq]` log-sum-exp.
    Raises `TrtAttnError` for a dtype, shape or attribute that the op does not take. `q`, `k` and `v` get gradients;
    in 8 bits, or with `sparsity`, `partial` or a mask that requires one, the backward pass raises `TrtAttnError`.
    """
    from trt_attn.ops import sparse_attention  # It imports this module.

    if sparsity is not None and not isinstance(sparsity, Tensor):
        sparsity = torch_ops.constant(sparsity)
        sparse_attention.check_sparsity(sparsity)
        sparsity = sparsity or None
    op = (FlashAttention if sparsity is None else sparse_attention.SparseAttention)(
        scale=torch_ops.constant(scale) or 0.0,
        causal=causal,
        partial=partial,
        precision=precision,
        deterministic=deterministic,
    )
    inputs = list(torch_ops.alike_under_autocast((q, k, v), precision))
    if sparsity is not None:
        torch_ops.present(op, inputs)
        inputs.append(sparse_attention.sparsity_input(sparsity, text_keys, k))
    outputs = torch_ops.call(op, (*inputs, mask))
    return tuple(outputs) if partial else outputs[0]


def _standard_attention(
    g: NodeWriter, op: FlashAttention, dtype: ir.DataType, q: ir.Value, k: ir.Value, v: ir.Value, mask: ir.Value | None
) -> ir.Value:
    # Attention scales Q and K by the root of `scale`, so a negative sign moves to Q.
    scale = {"scale": abs(op.scale)} if op.scale else {}
    if op.scale < 0:
        q = g("Neg", q)
    if mask is None:
        return g("Attention", q, k, v, is_causal=op.causal, **scale)

    assert mask.shape is not None
    is_bool = mask.dtype == ir.DataType.BOOL
    if missing := 4 - len(mask.shape):
        mask = g("Unsqueeze", mask, list(range(missing)))
    if op.causal:  # TensorRT takes a mask or is_causal, but not both.
        future = _causal_mask(g, q, k)
        mask = (
            g("And", g("Not", future), mask)
            if is_bool
            else g("Where", future, g.cast(g.constant(-math.inf), dtype), mask)
        )
    # ONNX Runtime does not broadcast a mask over queries or keys.
    lengths = g("Concat", *(g("Shape", x, start=2, end=3) for x in (q, k)), axis=0)
    out = g("Attention", q, k, v, g("Expand", mask, lengths), **scale)
    # Runtimes differ on a row with no visible key.
    empty = g("Equal", g("ReduceMax", g.cast(mask), [3]), 0.0 if is_bool else -math.inf)
    return g("Where", empty, g.cast(g.constant(0.0), dtype), out)


def _size(g: NodeWriter, x: ir.Value, axis: int) -> ir.Value:
    return g("Gather", g("Shape", x), axis)


def _causal_mask(g: NodeWriter, q: ir.Value, k: ir.Value) -> ir.Value:
    """[queries, keys]: true where a causal query must not look."""
    queries, keys = (g("Range", 0, _size(g, x, 2), 1) for x in (q, k))
    return g("Greater", keys, g("Unsqueeze", queries, [1]))


def _softmax_attention(
    g: NodeWriter, op: FlashAttention, q: ir.Value, k: ir.Value, v: ir.Value, mask: ir.Value | None
) -> list[ir.Value]:
    """Attention in fp32 steps, with its whole score matrix."""
    heads = _size(g, q, 1)
    kv_head = g("Div", g("Mul", g("Range", 0, heads, 1), _size(g, k, 1)), heads)
    k, v = (g("Gather", x, kv_head, axis=1) for x in (k, v))
    scale = op.scale or g("Reciprocal", g("Sqrt", g.cast(_size(g, q, 3))))
    scores = g("Mul", g("MatMul", q, g("Transpose", k, perm=[0, 1, 3, 2])), scale)
    if mask is not None:
        is_bool = mask.dtype == ir.DataType.BOOL
        scores = g("Where", mask, scores, -math.inf) if is_bool else g("Add", scores, g.cast(mask))
    if op.causal:
        scores = g("Where", _causal_mask(g, q, k), -math.inf, scores)
    row_max = g("ReduceMax", scores, [3])
    empty = g("Equal", row_max, -math.inf)
    weights = g("Exp", g("Sub", scores, g("Where", empty, 0.0, row_max)))
    row_sum = g("Where", empty, 1.0, g("ReduceSum", weights, [3]))
    out = g("Div", g("MatMul", weights, v), row_sum)
    return [out, g("Squeeze", g("Add", row_max, g("Log", row_sum)), [3])] if op.partial else [out]
