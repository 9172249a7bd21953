"""Turns self-attention into SparseAttention, whose threshold is an input of the graph, and tells it the text's keys."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from trt_attn.errors import InputError
from trt_attn.exporter.passes.locate_text import Run, Size, TextLocator, size_of
from trt_attn.exporter.stages import place, stage_of
from trt_attn.formats.manifest import OpRecord, StageRecord
from trt_attn.ops import FlashAttention, SparseAttention
from trt_attn.ops.attributes import node_attributes
from trt_attn.ops.contract import DOMAIN
from trt_attn.ops.nodes import SPARSITY_INPUT, fused_nodes, node_inputs, read_node
from trt_attn.ops.sparse_attention import BLOCK
from trt_attn.quantization.nodes import TypedWriter

_FEWEST_TOKENS = 3 * BLOCK  # With fewer, every whole block is some tile's neighbour, or nearly so.


class _StaysDense(Exception):
    """Its message is the reason."""


def sparsify_attention(
    graph: ir.Graph, inputs: Collection[ir.Value], stages: Sequence[StageRecord], sees_all_inputs: bool
) -> tuple[list[StageRecord], dict[str, str]]:
    """Returns the stages' new records, and why each attention call that stays dense does so.

    `inputs` are those of the graph that are not weights. Without `sees_all_inputs` the graph is only a part of its
    model, so an input may have text in it under any name.
    """
    locator, nodes = TextLocator(graph, inputs), {node.name: node for node in fused_nodes(graph)}
    values = ir.convenience.create_value_mapping(graph)
    threshold = ir.val(SPARSITY_INPUT, ir.DataType.FLOAT, [1])
    attentions = [node_inputs(node) for node in nodes.values() if node.op_type == FlashAttention.__name__]
    has_cross_attention = any(locator.holds_text(v) and not locator.holds_text(q) for q, _, v, *_ in attentions)
    text_is_known = (sees_all_inputs or has_cross_attention) and not locator.has_other_text
    # All are located before the first is replaced, since a replacement makes values that the locator has not seen.
    texts: dict[str, tuple[list[Size], bool]] = {}
    dense: dict[str, str] = {}
    for record in (record for stage in stages for record in stage.ops if record.op_type == FlashAttention.__name__):
        try:
            _check_suits(node := nodes[f"{record.path}/{record.op_type}"], graph, locator)
            texts[record.path] = _text_keys(node, locator, text_is_known)
        except _StaysDense as reason:
            dense[record.path] = str(reason)

    def sparsified(stage: StageRecord) -> StageRecord:
        ops, reads = list(stage.ops), dict(stage.inputs)
        for index, record in enumerate(ops):
            if record.op_type != FlashAttention.__name__ or record.path not in texts:
                continue
            sizes, is_first = texts[record.path]
            known = [*(values[name] for name in reads.values()), *sorted(locator.text_inputs, key=str)]
            lengths = [size if isinstance(size, int) else _axis_of(size, known) for size in sizes]
            for value, _ in (length for length in lengths if not isinstance(length, int)):
                reads |= {} if value.name in reads.values() else {str(value.name): str(value.name)}
            ops[index] = _replace(nodes[f"{record.path}/{record.op_type}"], record, threshold, lengths, is_first)
        return stage.model_copy(update={"ops": ops, "inputs": reads})

    if texts:
        graph.inputs.append(threshold)
    return list(map(sparsified, stages)), dense


def require_sparse(model: str, stages: Sequence[StageRecord], left_dense: Mapping[str, str]) -> None:
    """Raises InputError if none of a model's attention became sparse, since its bundle could honour no sparsity."""
    if not any(op.op_type == SparseAttention.__name__ for stage in stages for op in stage.ops):
        reasons = "; ".join(
            f"in {path}, {why}" for why, path in {why: path for path, why in left_dense.items()}.items()
        )
        raise InputError(
            f"No attention of {model} can be sparse: {reasons or 'none is fused'}. "
            "Leave out --sparse-attention, or for serve, --sparsity."
        )


def _check_suits(node: ir.Node, graph: ir.Graph, locator: TextLocator) -> None:
    q, k, v, *masks = node_inputs(node)
    if node.graph is not graph:
        raise _StaysDense("it is inside a branch")
    if all(run.is_text for run in locator.runs(v)):
        raise _StaysDense("all its keys are text")
    if (tokens := size_of(k, 1)) != size_of(q, 1):
        raise _StaysDense("its keys are not its own queries' tokens")
    if node.attributes.get_int("causal"):
        raise _StaysDense("it is causal")
    if any(size != 1 for mask in masks for size in (mask.shape or ())[-3:-1]):
        raise _StaysDense("its mask differs between heads or queries")
    if isinstance(tokens, int) and tokens < _FEWEST_TOKENS:
        raise _StaysDense(f"it has only {tokens} tokens")


def _text_keys(node: ir.Node, locator: TextLocator, text_is_known: bool) -> tuple[list[Size], bool]:
    """The lengths of the runs of text, and whether they come first, and not last. V shows them best: it has no RoPE.

    Without `text_is_known`, tokens that come from no text input may be text all the same.
    """
    v = node_inputs(node)[2]
    runs = locator.runs(v)
    text = [run for run in runs if run.is_text]
    joins_unknown_streams = not locator.text_inputs and len(runs) > len(text) + 1
    may_hide_text = locator.holds_text(v) or joins_unknown_streams or not text_is_known
    if may_hide_text and not (text and locator.text_inputs):
        raise _StaysDense("the graph does not show which of its keys are text")
    if not (_starts_with(runs, text) or _starts_with(runs[::-1], text[::-1])):
        raise _StaysDense("its text is neither first nor last")
    return [run.size for run in text], _starts_with(runs, text)


def _starts_with(runs: Sequence[Run], text: Sequence[Run]) -> bool:
    return list(runs[: len(text)]) == list(text)


def _axis_of(size: str, values: Sequence[ir.Value]) -> tuple[ir.Value, int]:
    return next((x, axis) for x in values for axis in range(len(x.shape or ())) if size_of(x, axis) == size)


def _replace(
    node: ir.Node, record: OpRecord, threshold: ir.Value, lengths: Sequence[int | tuple[ir.Value, int]], is_first: bool
) -> OpRecord:
    """Each of the text's `lengths` is a number, or the axis of a value that has it."""
    graph, (q, k, v, *masks) = node.graph, node_inputs(node)
    assert graph is not None
    g = TypedWriter(f"{record.path}/sparsity")

    def length(value: ir.Value, axis: int) -> ir.Value:
        return g("Shape", value, start=axis, end=axis + 1, dtype=ir.DataType.INT64)

    text = g.constant([sum(size for size in lengths if isinstance(size, int))])
    for value, axis in (size for size in lengths if not isinstance(size, int)):
        text = g("Add", text, length(value, axis))
    start = g.constant([0]) if is_first else g("Sub", length(k, 1), text)
    sparsity = g("Concat", threshold, g.cast(start), g.cast(g("Add", start, text)), axis=0)
    sparsity.shape = ir.Shape([3])

    op, operands = SparseAttention(**read_node(node)[0].attributes()), [q, k, v, sparsity, *masks]
    name = f"{record.path}/{op.name}"
    sparse = ir.node(op.name, operands, node_attributes(op, len(operands)), domain=DOMAIN, name=name)
    new_nodes = [place(new, stage_of(node)) for new in (*g.nodes, sparse)]
    ir.convenience.replace_nodes_and_values(graph, node, [node], new_nodes, node.outputs, sparse.outputs)
    return record.model_copy(update={"op_type": op.name, "inputs": record.inputs | {"sparsity": str(sparsity.name)}})
