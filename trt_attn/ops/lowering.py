"""The one pass that replaces the fused ops with standard ONNX."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from trt_attn.errors import RequirementError
from trt_attn.ops.contract import DOMAIN, EIGHT_BITS, Op, Runtime
from trt_attn.ops.node_writer import NodeWriter
from trt_attn.ops.nodes import fused_nodes, node_inputs, read_node
from trt_attn.ops.sparse_attention import SparseAttention

log = logging.getLogger(__name__)

NOTICE = "Lowered %d fused ops to standard ONNX; the runtime's own kernels will run them."


def check_promise(op: Op, dtype: str, runtime: Runtime, where: str) -> None:
    """Raise RequirementError if standard ops on `runtime` cannot give the op's sparsity, determinism or precision."""
    name = "TensorRT's own attention" if runtime == "tensorrt" else "standard ONNX"
    if isinstance(op, SparseAttention):
        raise RequirementError(
            f"{where} asks for sparse attention, which {name} does not have. "
            "Keep the fused ops, or export without --sparse-attention."
        )
    if op.deterministic:
        raise RequirementError(
            f"{where} asks for deterministic=1, which {name} cannot promise. "
            "Keep the fused ops, or export without --deterministic."
        )
    # TensorRT reads casts around a product as a request for fp32 sums, and may keep the operands in 16 bits.
    if runtime == "tensorrt" and op.ROUNDS_OPERANDS and op.precision == "fp32" != dtype:
        raise RequirementError(
            f"{where} asks for precision=fp32 on {dtype} inputs, which {name} cannot promise. "
            "Keep the fused ops, or export with --dtype fp32 or without --precision."
        )


def warn_of_lost_8_bits(ops: Iterable[Op], dtype: str) -> None:
    """For ops that were lowered: standard attention keeps the promise of `int8` and `fp8`, but not their speed."""
    if lost := sorted({str(op.precision) for op in ops if op.ROUNDS_OPERANDS and op.precision in EIGHT_BITS}):
        log.warning(
            "Only our kernels have attention in %s, so it runs in %s and is no faster.", " and ".join(lost), dtype
        )


def lower(model: ir.Model, runtime: Runtime = "onnx", only: Sequence[ir.Node] | None = None) -> int:
    """Lower every fused op in place, or just the nodes in `only`, and return how many. A refusal changes nothing.

    Whoever ships the result logs `NOTICE`. For TensorRT, the `Attention` nodes of a portable graph are adapted too.
    """
    work = [(node, *read_node(node)) for node in (fused_nodes(model.graph) if only is None else only)]
    for node, op, specs in work:
        check_promise(op, specs[0].dtype, runtime, f"Node {node.name}")
    unfused: dict[str | None, str] = {}
    for node, op, specs in work:
        if reason := op.why_unfused(specs, runtime):
            unfused[node.name] = reason
        g = NodeWriter(node.name or node.op_type)
        outputs = op.lower(g, node_inputs(node), specs, runtime)
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], g.nodes, node.outputs, outputs)
    if not fused_nodes(model.graph):
        model.opset_imports.pop(DOMAIN, None)
    if runtime == "tensorrt":
        attentions = [node for node in model.graph.all_nodes() if node.op_type == "Attention" and not node.domain]
        _unshare_operands(attentions)
        for node in attentions:
            _adapt_to_tensorrt(node)
        if unfused:
            log.warning(
                "TensorRT has no fused kernel for %d attention ops, so each holds its whole score matrix in fp32. "
                "The first is %s: %s.",
                len(unfused),
                *next(iter(unfused.items())),
            )
    return len(work)


def _unshare_operands(attentions: Sequence[ir.Node]) -> None:
    """TensorRT-RTX's builder crashes or fails on two `Attention` nodes with an operand in common.

    The builder sees through any identity. So each later node has Q and V multiplied by a factor (-1, 2, -2 and so on),
    and K and the result divided by that factor.
    """
    uses = Counter[ir.Value]()
    for attention in attentions:
        graph = attention.graph
        operands = node_inputs(attention)[:3]
        sources = [_before_layout_changes(x) for x in operands]
        earlier = max(uses[x] for x in sources)
        for x in sources:
            uses[x] = earlier + 1
        if not earlier or graph is None:
            continue
        g = NodeWriter(f"{attention.name}/unshared")
        factor = (-1.0) ** earlier * 2 ** (earlier // 2)
        for index, (x, scale) in enumerate(zip(operands, (factor, 1 / factor, factor), strict=True)):
            attention.replace_input_with(index, g("Mul", x, g("CastLike", scale, x)))
        divisor = g("CastLike", factor, operands[2])
        out = attention.outputs[0]
        graph.insert_before(attention, g.nodes)
        out.replace_all_uses_with(g("Div", divisor, divisor), replace_graph_outputs=True)
        g.nodes[-1].replace_input_with(0, out)
        graph.insert_after(attention, g.nodes[-1])


def _before_layout_changes(value: ir.Value) -> ir.Value:
    while (producer := value.producer()) and producer.op_type in ("Transpose", "Reshape", "Cast", "Identity"):
        value = node_inputs(producer)[0]
    return value


def _adapt_to_tensorrt(attention: ir.Node) -> None:
    """Make a standard `Attention` node broadcast its own mask, and accumulate in fp32."""
    graph = attention.graph
    g = NodeWriter(str(attention.name))
    assert graph is not None
    q, k, v, *rest = node_inputs(attention)
    if rest and (expand := rest[0].producer()) and expand.op_type == "Expand":
        attention.replace_input_with(3, expand.inputs[0])  # TensorRT would store the expanded mask.

    source = v
    while source.dtype is None and (producer := source.producer()) and producer.op_type in ("Transpose", "Mul"):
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
