"""Makes each stage read sizes from its own inputs' shapes.

A trace reads every size from the model's inputs. A stage that runs alone would then need sizes as inputs, which an
engine's profile cannot give.
"""

import math

import onnx_ir as ir

from trt_attn.exporter.passes.name_dimensions import SIZE
from trt_attn.exporter.stages import Stage, StagedGraph, copy_of, inputs_of, place, stage_of
from trt_attn.ops.nodes import node_inputs

_FROM_A_SIZE = ("Range", "Expand", "ConstantOfShape", "Tile")  # These make a tensor of that size.


def localize_sizes(staged: StagedGraph) -> int:
    """Returns how many inputs of nodes were replaced."""
    sizes = sizes_in(staged.graph)
    count = 0
    for stage, nodes in staged.nodes_by_stage().items():
        local = _LocalSizes(staged, stage, nodes, sizes)
        for node in nodes:
            for index, value in enumerate(node.inputs):
                if value in sizes and (own := local.value(value, node)) is not value:
                    node.replace_input_with(index, own)
                    count += 1
    return count


def sizes_in(graph: ir.Graph) -> set[ir.Value]:
    """The scalars and short vectors that follow from shapes and constants alone."""
    sizes: set[ir.Value] = set()
    for node in graph:
        inputs = [value for value in node_inputs(node) if not value.is_initializer()]
        follows = bool(inputs) and all(value in sizes for value in inputs) and node.op_type not in _FROM_A_SIZE
        if node.op_type in ("Shape", "Size") or follows:
            sizes.update(value for value in node.outputs if value.shape is None or value.shape.is_static())
    return sizes


class _LocalSizes:
    def __init__(self, staged: StagedGraph, stage: Stage, nodes: list[ir.Node], sizes: set[ir.Value]) -> None:
        self.graph, self.stage, self.sizes = staged.graph, stage, sizes
        self.copies: dict[ir.Value, ir.Value] = {}
        self.axes: dict[str, tuple[ir.Value, int]] = {}  # where an input has each dimension
        smallest_first = sorted((value for value in self.graph.inputs if value not in staged.weights), key=_rough_size)
        for value in (*(value for node in nodes for value in inputs_of(node)), *smallest_first):
            if value not in sizes and self._is_from_outside(value):
                for axis, size in enumerate(value.shape or ()):
                    if isinstance(size, ir.SymbolicDim) and size.value:
                        self.axes.setdefault(size.value, (value, axis))

    def value(self, size: ir.Value, reader: ir.Node) -> ir.Value:
        """`size`, computed within the stage before `reader`."""
        if size not in self.sizes or not self._is_from_outside(size):
            return size
        if size not in self.copies:
            self.copies[size] = self._computed(size, reader)
        return self.copies[size]

    def _computed(self, size: ir.Value, reader: ir.Node) -> ir.Value:
        source = size.producer()
        assert source is not None

        def add(node: ir.Node) -> ir.Node:
            self.graph.insert_before(reader, place(node, self.stage, ""))
            self.sizes.update(node.outputs)  # A later stage may copy a node that reads this one.
            return node

        if (name := _dimension_of(size)) in self.axes:
            tensor, axis = self.axes[name]
            (value,) = add(ir.node("Shape", [tensor], {"start": axis, "end": axis + 1})).outputs
            value.dtype, value.shape = ir.DataType.INT64, ir.Shape([1])
            if source.op_type != "Shape":
                (value,) = add(ir.node("Squeeze", [value])).outputs
                value.dtype, value.shape = ir.DataType.INT64, ir.Shape([])
                value.meta[SIZE] = name
            return value
        copy = add(copy_of(source, [value and self.value(value, reader) for value in source.inputs]))
        return copy.outputs[source.outputs.index(size)]

    def _is_from_outside(self, value: ir.Value) -> bool:
        source = value.producer()
        return source is None or stage_of(source) is not self.stage


def _rough_size(value: ir.Value) -> int:
    return math.prod(size if isinstance(size, int) else 10 for size in value.shape or ())


def _dimension_of(size: ir.Value) -> str | None:
    """The name of the dimension that the value holds, if it holds one."""
    source = size.producer()
    assert source is not None
    if source.op_type != "Shape":
        return size.meta.get(SIZE)
    shape = source.inputs[0].shape or ()  # type: ignore[union-attr]
    sizes = shape[source.attributes.get_int("start", 0) : source.attributes.get_int("end")]
    return str(sizes[0]) if len(sizes) == 1 else None
