"""The one pass that replaces the fused ops with standard ONNX."""

import logging
import math
from functools import partial, reduce
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from trt_attn.errors import RequirementError
from trt_attn.ops import dtypes
from trt_attn.ops.contract import DOMAIN, AttentionMerge, FlashAttention, FusedQKNormRope, Op, Spec
from trt_attn.ops.nodes import fused_nodes, node_inputs, read_node

log = logging.getLogger(__name__)

Target = Literal["onnx", "tensorrt"]
NOTICE = "Lowered %d fused ops to standard ONNX; the runtime's own kernels will run them."


def check_promise(op: Op, dtype: str, target: Target, where: str) -> None:
    """Refuse what standard ops cannot promise on `target`."""
    runtime = "TensorRT's own attention" if target == "tensorrt" else "standard ONNX"
    if op.deterministic:
        raise RequirementError(
            f"{where} asks for deterministic=1, which {runtime} cannot promise. "
            "Keep the fused ops, or export without --deterministic."
        )
    # TensorRT reads casts around a product as a request for fp32 sums, and may keep the operands in 16 bits.
    if target == "tensorrt" and isinstance(op, FlashAttention) and op.precision == "fp32" != dtype:
        raise RequirementError(
            f"{where} asks for precision=fp32 on {dtype} inputs, which {runtime} cannot promise. "
            "Keep the fused ops, or export with --dtype fp32 or without --precision."
        )


def lower(model: ir.Model, target: Target = "onnx", only: str | None = None) -> int:
    """Lower every fused op in place, or those of type `only`, and return how many. A refusal changes nothing.

    Whoever ships the result logs `NOTICE`. For TensorRT, the `Attention` nodes of a portable graph are adapted too.
    """
    work = [(node, *read_node(node)) for node in fused_nodes(model.graph) if only in (None, node.op_type)]
    for node, op, specs in work:
        check_promise(op, specs[0].dtype, target, f"Node {node.name}")
    unfused: dict[str | None, str] = {}
    for node, op, specs in work:
        g, inputs, dtype = _Writer(node.name or node.op_type), node_inputs(node), dtypes.ONNX[specs[0].dtype]
        if isinstance(op, FusedQKNormRope):
            outputs = _qk_norm_rope(g, op, dtype, inputs)
        elif isinstance(op, AttentionMerge):
            outputs = _merge(g, op, inputs[::2], inputs[1::2])
        else:
            assert isinstance(op, FlashAttention)
            if reason := _why_unfused(op, specs, target):
                unfused[node.name] = reason
            outputs = _attention(g, op, dtype, reason is None, *inputs)
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], g.nodes, node.outputs, outputs)
    if not fused_nodes(model.graph):
        model.opset_imports.pop(DOMAIN, None)
    if target == "tensorrt":
        for node in [node for node in model.graph.all_nodes() if node.op_type == "Attention" and not node.domain]:
            _adapt_to_tensorrt(node)
        if unfused:
            log.warning(
                "TensorRT has no fused kernel for %d attention ops, so each holds its whole score matrix in fp32. "
                "The first is %s: %s.",
                len(unfused),
                *next(iter(unfused.items())),
            )
    return len(work)


class _Writer:
    """Writes named nodes: `g("Add", a, b)`. Lists become int64 constants, and floats fp32 ones."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[ir.Node] = []

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        node = ir.node(op_type, values, attributes, name=f"{self.prefix}/{op_type}_{len(self.nodes)}")
        node.outputs[0].name = f"{node.name}_out"
        self.nodes.append(node)
        return node.outputs[0]

    def constant(self, value: Any) -> ir.Value:
        return self("Constant", value=ir.tensor(np.array(value, np.float32 if isinstance(value, float) else np.int64)))

    def cast(self, x: ir.Value, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        return x if x.dtype == dtype else self("Cast", x, to=dtype)


def _qk_norm_rope(g: _Writer, op: FusedQKNormRope, dtype: ir.DataType, inputs: list[ir.Value]) -> list[ir.Value]:
    streams = [inputs[5:], inputs[:3]] if len(inputs) == 8 else [inputs[:3]]
    cos, sin = (g("Unsqueeze", table, [1]) for table in inputs[3:5])
    half, end = op.head_dim // 2, op.head_dim
    outputs, column = [], 0
    for index, heads in enumerate(op.head_counts):
        parts, by_head = [], [0, 0, heads, op.head_dim]
        for packed, *weights in streams:
            x = g("Slice", packed, [column], [column + heads * op.head_dim], [2])
            if index < 2:
                x = g("Reshape", x, by_head) if op.norm == "per_head" else x
                x = g("RMSNormalization", g.cast(x), g.cast(weights[index]), epsilon=op.eps)
            parts.append(g("Reshape", x, by_head))
        x = g("Concat", *parts, axis=1)
        if index < 2:
            cuts = [(0, half, 1), (half, end, 1)] if op.rope == "half" else [(0, end, 2), (1, end, 2)]
            a, b = (g("Slice", x, [start], [stop], [3], [step]) for start, stop, step in cuts)
            turned = [g("Sub", g("Mul", a, cos), g("Mul", b, sin)), g("Add", g("Mul", a, sin), g("Mul", b, cos))]
            axis = 3 if op.rope == "half" else 4
            x = g("Concat", *(g("Unsqueeze", part, [axis]) for part in turned), axis=axis)
            x = g.cast(g("Reshape", x, by_head), dtype)
        outputs.append(x)
        column += heads * op.head_dim
    return outputs


def _merge(g: _Writer, op: AttentionMerge, outs: list[ir.Value], lses: list[ir.Value]) -> list[ir.Value]:
    def by_row(x: ir.Value) -> ir.Value:
        return g("Unsqueeze", g("Transpose", x, perm=[0, 2, 1]), [3])

    peak = reduce(partial(g, "Max"), lses)
    empty = g("Equal", peak, -math.inf)
    shift = g("Where", empty, 0.0, peak)
    weights = [g("Exp", g("Sub", lse, shift)) for lse in lses]
    total = g("Where", empty, 1.0, reduce(partial(g, "Add"), weights))
    terms = [
        g("Where", g("Equal", by_row(lse), -math.inf), 0.0, g("Mul", out, by_row(weight)))
        for out, lse, weight in zip(outs, lses, weights, strict=True)
    ]
    out = g("Div", reduce(partial(g, "Add"), terms), by_row(total))
    return [out, g("Add", peak, g("Log", total))] if op.partial else [g.cast(out, dtypes.ONNX[op.out_dtype])]


def _why_unfused(op: FlashAttention, specs: list[Spec], target: Target) -> str | None:
    """Why the standard `Attention` op cannot stand for this one, if it cannot.

    TensorRT refuses to build that op where it has no fused kernel. A masked op is held to TensorRT's limits for either
    target, since a portable graph may be built later.
    """
    (dtype, (*_, head_dim)), masks = specs[0], specs[3:]
    if op.partial:
        return "it returns the log-sum-exp"
    if target != "tensorrt" and not masks:
        return None
    if "fp32" in (dtype, op.precision):
        return "it computes in fp32"
    if masks and masks[0].dtype not in ("bool", dtype):
        return f"its mask is {masks[0].dtype}, and would be rounded to {dtype}"
    if isinstance(head_dim, int) and head_dim not in (range(16, 257, 8) if masks else range(9, 257)):
        return f"its heads are {head_dim} wide"
    return None


def _attention(
    g: _Writer,
    op: FlashAttention,
    dtype: ir.DataType,
    fused: bool,
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    mask: ir.Value | None = None,
) -> list[ir.Value]:
    working = dtype if fused and op.precision != "fp32" else ir.DataType.FLOAT
    q, k, v = (g("Transpose", g.cast(x, working), perm=[0, 2, 1, 3]) for x in (q, k, v))
    out, *lse = (
        [_standard_attention(g, op, dtype, q, k, v, mask)] if fused else _softmax_attention(g, op, q, k, v, mask)
    )
    out = g("Transpose", out, perm=[0, 2, 1, 3])
    return [out, *lse] if op.partial else [out if working == dtype else g.cast(out, dtype)]


def _standard_attention(
    g: _Writer, op: FlashAttention, dtype: ir.DataType, q: ir.Value, k: ir.Value, v: ir.Value, mask: ir.Value | None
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
        later = _later_keys(g, q, k)
        mask = (
            g("And", g("Not", later), mask)
            if is_bool
            else g("Where", later, g.cast(g.constant(-math.inf), dtype), mask)
        )
    # ONNX Runtime does not broadcast a mask over queries or keys.
    lengths = g("Concat", *(g("Shape", x, start=2, end=3) for x in (q, k)), axis=0)
    out = g("Attention", q, k, v, g("Expand", mask, lengths), **scale)
    # Runtimes differ on a row with no visible key.
    empty = g("Equal", g("ReduceMax", g.cast(mask), [3]), 0.0 if is_bool else -math.inf)
    return g("Where", empty, g.cast(g.constant(0.0), dtype), out)


def _adapt_to_tensorrt(attention: ir.Node) -> None:
    """Make a standard `Attention` node broadcast its own mask, and accumulate in fp32."""
    graph, g = attention.graph, _Writer(str(attention.name))
    assert graph is not None
    q, k, v, *rest = node_inputs(attention)
    if rest and (expand := rest[0].producer()) and expand.op_type == "Expand":
        attention.replace_input_with(3, expand.inputs[0])  # TensorRT would store the expanded mask.

    source = v
    while source.dtype is None and (producer := source.producer()) and producer.op_type == "Transpose":
        source = node_inputs(producer)[0]
    if source.dtype != ir.DataType.FLOAT16:
        return
    # TensorRT reads these casts as a request for fp32 sums, and still runs its fp16 kernel. The mask must stay in fp16.
    # Without the product, TensorRT moves a cast ahead of an Expand, and then finds no kernel.
    one = g.cast(g.constant(1.0), ir.DataType.FLOAT16)
    for index, x in enumerate((q, k, v)):
        attention.replace_input_with(index, g.cast(g("Mul", x, one)))
    graph.insert_before(attention, g.nodes)
    out = attention.outputs[0]
    rounded = g("Cast", out, to=ir.DataType.FLOAT16)
    out.type = ir.TensorType(ir.DataType.FLOAT)
    out.replace_all_uses_with(rounded)
    g.nodes[-1].replace_input_with(0, out)
    graph.insert_after(attention, g.nodes[-1])


def _size(g: _Writer, x: ir.Value, axis: int) -> ir.Value:
    return g("Gather", g("Shape", x), axis)


def _later_keys(g: _Writer, q: ir.Value, k: ir.Value) -> ir.Value:
    """[queries, keys]: true where a causal query must not look."""
    queries, keys = (g("Range", 0, _size(g, x, 2), 1) for x in (q, k))
    return g("Greater", keys, g("Unsqueeze", queries, [1]))


def _softmax_attention(
    g: _Writer, op: FlashAttention, q: ir.Value, k: ir.Value, v: ir.Value, mask: ir.Value | None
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
        scores = g("Where", _later_keys(g, q, k), -math.inf, scores)
    peak = g("ReduceMax", scores, [3])
    empty = g("Equal", peak, -math.inf)
    weights = g("Exp", g("Sub", scores, g("Where", empty, 0.0, peak)))
    total = g("Where", empty, 1.0, g("ReduceSum", weights, [3]))
    out = g("Div", g("MatMul", weights, v), total)
    return [out, g("Squeeze", g("Add", peak, g("Log", total)), [3])] if op.partial else [out]
