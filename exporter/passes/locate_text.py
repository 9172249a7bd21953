"""Finds where the text lies among the tokens of each value in a graph.

Text comes from an input with a name like `encoder_hidden_states`. It meets other tokens in a concatenation, or in a
FusedQKNormRope of two streams. That order holds in every later value of the same length, until a node reorders tokens.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

import onnx_ir as ir

from trt_attn.ops import FlashAttention, FusedQKNormRope
from trt_attn.ops.nodes import node_inputs

_TEXT_INPUT = re.compile(r"encoder_hidden_states|te?xt|prompt|caption|cap_feats|instruction")
_MAY_REORDER = ("GatherND", "GatherElements", "ScatterND", "ScatterElements", "Compress", "ReverseSequence", "Pad")

Size = int | str  # a length, or the expression for it


class Run(NamedTuple):
    """Tokens that lie together, and came from one tensor."""

    size: Size
    is_text: bool


class _Order(NamedTuple):
    size: Size  # of all the runs together
    runs: tuple[Run, ...]


class TextLocator:
    def __init__(self, graph: ir.Graph, inputs: Collection[ir.Value]) -> None:
        """`inputs` are those of the graph that are not weights."""
        named = [value for value in inputs if _TEXT_INPUT.search(str(value.name))]
        self.text_inputs = {value for value in named if len(value.shape or ()) >= 3 and size_of(value, 1) != 1}
        self.has_other_text = bool(named) and not self.text_inputs  # such as ids, or prompts without a batch axis
        self._text_sizes = {size_of(value, 1) for value in self.text_inputs}
        self._sources = {value: frozenset([value]) for value in inputs}  # the inputs whose tokens a value holds
        self._orders: dict[ir.Value, _Order] = {}
        for node in graph:
            self._follow(node)

    def runs(self, value: ir.Value, axis: int = 1) -> tuple[Run, ...]:
        """The runs of tokens along an axis. A model without text has learned tokens in its place, like a ViT's CLS."""
        size, order = size_of(value, axis), self._orders.get(value)
        if order and order.size == size:
            return order.runs
        if not self.text_inputs:
            return (Run(size, not self._sources.get(value)),)
        return (Run(size, size in self._text_sizes and self.holds_text(value)),)

    def holds_text(self, value: ir.Value) -> bool:
        """Whether some of its tokens may be text. Having attended to text does not count."""
        return not self.text_inputs.isdisjoint(self._sources.get(value, ()))

    def _follow(self, node: ir.Node) -> None:
        operands = _token_operands(node)
        sources = frozenset[ir.Value]().union(*(self._sources.get(value, ()) for value in operands))
        for output in node.outputs:
            sizes = {size_of(output, axis) for axis in range(1, len(output.shape or ()))}
            is_pooled = node.op_type.startswith("Reduce") and sizes.isdisjoint(self._text_sizes)
            is_apart = node.op_type in ("Slice", "Split") and self._is_other_run(output, operands[0])
            self._sources[output] = sources - self.text_inputs if is_pooled or is_apart else sources
            if (axis := _joined_axis(node)) is not None:
                runs = tuple(run for value in operands for run in self.runs(value, axis))
                self._orders[output] = _Order(size_of(output, axis), runs)
            elif orders := [self._orders[value] for value in operands if value in self._orders]:
                order = max(orders, key=lambda order: (order.size in sizes, any(run.is_text for run in order.runs)))
                if order.size in sizes and not _reorders(node, order.size):
                    self._orders[output] = order
                elif (prefix := self._prefix(node, order)) is not None:
                    self._orders[output] = prefix

    def _is_other_run(self, part: ir.Value, whole: ir.Value) -> bool:
        """Whether a part that was cut out has the length of a run that is not text."""
        size, order = size_of(part, 1), self._orders.get(whole)
        return order is not None and Run(size, False) in order.runs and size not in self._text_sizes

    def _prefix(self, node: ir.Node, order: _Order) -> _Order | None:
        """The order after a slice that keeps the leading text, and drops tokens from the end of the last run."""
        if node.op_type != "Slice" or [_constant(node, index) for index in (1, 3)] != [[0], [1]] or _is_strided(node):
            return None
        size, (first, *others) = size_of(node.outputs[0], 1), order.runs
        if size in (None, *self._text_sizes) or not first.is_text or any(run.is_text for run in others):
            return None
        return _Order(size, (first, Run(f"{size} - {first.size}", False)))


def size_of(value: ir.Value, axis: int) -> Size:
    """An unknown size equals no other."""
    size = value.shape[axis] if value.shape is not None and axis < len(value.shape) else ir.SymbolicDim(None)
    return size if isinstance(size, int) else size.value or f"axis {axis} of {value.name}"


def _token_operands(node: ir.Node) -> list[ir.Value]:
    """The inputs whose tokens the node's outputs hold, in their order."""
    inputs = node_inputs(node)
    if node.op_type == FusedQKNormRope.__name__:
        return inputs[::5][::-1]
    if node.op_type in (FlashAttention.__name__, "CastLike"):
        return inputs[:1]
    return [] if node.op_type in ("Shape", "Size") else inputs


def _joined_axis(node: ir.Node) -> int | None:
    """The axis along which the node joins tokens, if it does. The first is the batch, and the last has the channels."""
    if node.op_type == FusedQKNormRope.__name__:
        return 1 if len(_token_operands(node)) == 2 else None
    if node.op_type != "Concat" or (rank := len(node.outputs[0].shape or ())) < 3:
        return None
    axis = node.attributes["axis"].as_int() % rank
    return axis if 0 < axis < rank - 1 and not _stacks(node, axis) else None


def _stacks(concat: ir.Node, axis: int) -> bool:
    return all(size_of(value, axis) == 1 for value in node_inputs(concat))


def _reorders(node: ir.Node, tokens: Size) -> bool:
    if node.op_type == "Gather":
        source = node_inputs(node)[0]
        return size_of(source, node.attributes.get_int("axis", 0) % len(source.shape or [0])) == tokens
    return node.op_type in _MAY_REORDER or (node.op_type == "Slice" and (_constant(node, 4) or [1])[0] < 0)


def _is_strided(slice_node: ir.Node) -> bool:
    return len(node_inputs(slice_node)) > 4 and _constant(slice_node, 4) != [1]


def _constant(node: ir.Node, index: int) -> list[int] | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    return None if value is None or value.const_value is None else value.const_value.numpy().tolist()
