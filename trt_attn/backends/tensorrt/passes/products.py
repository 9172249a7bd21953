"""Finds the products of activations with a matrix, which are what the passes rewrite."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trt_attn.ops.nodes import node_inputs

Sizes = Mapping[str, int]  # of each named dimension, in the call that the engine is tuned for
Shape = Sequence[int | ir.SymbolicDim]

_ACTIVATIONS = ("Gelu", "Relu")  # that TensorRT computes in a GEMM's epilogue
_TILE = 128  # rows of a GEMM's output that one thread block computes


@dataclass(frozen=True)
class Product:
    """A MatMul or a Gemm, in 16 or 32 bits."""

    node: ir.Node
    x_shape: Shape
    rows: int  # K
    columns: int  # N

    @property
    def x(self) -> ir.Value:
        return node_inputs(self.node)[0]

    @property
    def matrix(self) -> ir.Value:
        """[K, N], unless a Gemm transposes it."""
        return node_inputs(self.node)[1]

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def is_constant(self) -> bool:
        """False for a matrix that comes from the graph's inputs, as a LoRA's factors do."""
        return _source(self.matrix).is_initializer()

    def fills_tiles(self, sizes: Sizes) -> bool:
        """Whether `x` is [batch, tokens, K], with enough tokens that a GEMM for each sample wastes next to nothing."""
        if len(self.x_shape) != 3:
            return False
        tokens = self.x_shape[1] if isinstance(self.x_shape[1], int) else sizes.get(str(self.x_shape[1]), 0)
        return tokens >= 2 * _TILE and -tokens % _TILE <= tokens // 16

    def epilogue(self) -> list[ir.Node]:
        """The additions that alone read the result, one after another, and any activation that ends them."""
        nodes, value = [], self.result
        while len(readers := value.consumers()) == 1 and not value.is_graph_output():
            if readers[0].op_type in ("Add", *_ACTIVATIONS):
                nodes.append(readers[0])
            if readers[0].op_type != "Add":
                break
            value = readers[0].outputs[0]
        return nodes

    def is_read_in_parts(self) -> bool:
        """Whether only slices read the result after its epilogue. TensorRT then applies the epilogue in each reader."""
        readers = [self.node, *self.epilogue()][-1].successors()
        return bool(readers) and all(node.op_type in ("Slice", "Split") for node in readers)

    def bias(self) -> ir.Value | None:
        """The stored vector that the epilogue adds first. None if there is none, or if the sum is a graph output."""
        first = self.epilogue()[:1]
        if not first or first[0].outputs[0].is_graph_output():
            return None
        return next(
            (term for term in node_inputs(first[0]) if term.is_initializer() and term.shape == [self.columns]), None
        )

    def activation(self) -> ir.Value | None:
        """The output of the activation in its epilogue, if there is one."""
        last = self.epilogue()[-1:]
        return last[0].outputs[0] if last and last[0].op_type in _ACTIVATIONS else None


def products(graph: ir.Graph) -> list[Product]:
    """Find the unquantised products. Quantised kernels take no epilogue, and `gemm_types` needs their nodes intact."""
    unquantized = []
    for node in graph:
        if node.op_type not in ("MatMul", "Gemm") or node.domain or node.attributes.get_int("transA"):
            continue
        x, matrix = node_inputs(node)[:2]
        x_shape, matrix_shape = _shape(x), _shape(matrix)
        if x_shape is None or matrix_shape is None or len(x_shape) < 2 or len(matrix_shape) != 2:
            continue
        rows, columns = reversed(matrix_shape) if node.attributes.get_int("transB") else matrix_shape
        is_float = x.dtype is not None and x.dtype == matrix.dtype and x.dtype.is_floating_point()
        is_quantized = _is_dequantized(x) or _is_dequantized(matrix)
        if is_float and not is_quantized and isinstance(rows, int) and isinstance(columns, int):
            unquantized.append(Product(node, x_shape, rows, columns))
    return unquantized


def is_quantized_result(value: ir.Value) -> bool:
    """Whether `value` comes from a quantised product, looking through scales, low-rank branch and joined layers."""
    while (node := value.producer()) and node.op_type in ("Identity", "Concat", "Add", "Cast", "Mul"):
        value = node_inputs(node)[0]
    return node is not None and node.op_type == "MatMul" and _is_dequantized(node_inputs(node)[0])


def replace(product: Product, nodes: Sequence[ir.Node]) -> None:
    """Put `nodes` in the product's place. The last one gives its result."""
    graph = product.node.graph
    assert graph is not None
    ir.convenience.replace_nodes_and_values(
        graph, product.node, [product.node], nodes, [product.result], nodes[-1].outputs
    )


def _source(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and node.op_type in ("Transpose", "Slice", "Cast"):
        value = node_inputs(node)[0]
    return value


def _is_dequantized(value: ir.Value) -> bool:
    node = _source(value).producer()
    return node is not None and node.op_type == "DequantizeLinear"


def _shape(value: ir.Value) -> Shape | None:
    """The shape of `value`, inferred if necessary: a bundle states no shapes inside a low-rank branch."""
    node = value.producer()
    if value.shape is not None or node is None:
        return None if value.shape is None else list(value.shape)
    inputs = node_inputs(node)
    if node.op_type == "Reshape" and (target := ir.convenience.get_const_tensor(inputs[1])) is not None:
        return target.numpy().tolist() if (target.numpy() > 0).all() else None
    if node.op_type not in ("Cast", "Transpose", "MatMul") or (first := _shape(inputs[0])) is None:
        return None
    if node.op_type == "MatMul":
        second = _shape(inputs[1])
        return [*first[:-1], second[1]] if second is not None and len(second) == 2 else None
    if node.op_type == "Transpose":
        return [first[axis] for axis in node.attributes.get_ints("perm") or reversed(range(len(first)))]
    return first
