"""Keeps a product's batch axis, so that TensorRT computes the bias, the gate and the residual in the GEMM's epilogue.

Given more than one sample, or a range, TensorRT flattens the `x` of `x @ W` to a matrix. The reshape back then splits
the GEMM from what follows, which becomes a kernel of its own. A 2-D Gemm ends in the same reshape.
"""

import onnx_ir as ir

from trt_attn.backends.tensorrt.passes.products import Product, Sizes, is_quantized_result, products, replace
from trt_attn.ops.nodes import node_inputs
from trt_attn.quantization.nodes import TypedWriter

_LOW_RANK = 256  # A matrix with no more rows than this costs little to copy, beside the product's result.


def keep_batch_axis(graph: ir.Graph, sizes: Sizes) -> int:
    """Rewrite each product of many tokens that has an epilogue, and return how many."""
    count = 0
    for product in products(graph):
        if not (product.fills_tiles(sizes) and _gains_from_epilogue(product)):
            continue
        source = product.x.producer()
        if product.is_constant and not (source and source.op_type == "MatMul"):
            _put_matrix_first(product)
        elif product.rows <= _LOW_RANK and product.rows < product.columns:
            _repeat_matrix(product)
        else:
            continue
        count += 1
    return count


def _gains_from_epilogue(product: Product) -> bool:
    """Whether the product has additions worth fusing into its epilogue.

    They are not if a kernel that runs anyway can do them: one that scales a quantised GEMM, or reads a slice.
    """
    terms = [term for node in product.epilogue() for term in node_inputs(node)]
    return bool(terms) and not product.is_read_in_parts() and not any(map(is_quantized_result, terms))


def _put_matrix_first(product: Product) -> None:
    """`(W.T @ x.T).T`. TensorRT folds the three transposes into the GEMM's strides."""
    g = TypedWriter(str(product.node.name))
    result = g("MatMul", g("Transpose", product.matrix, perm=[1, 0]), g("Transpose", product.x, perm=[0, 2, 1]))
    g("Transpose", result, perm=[0, 2, 1])
    replace(product, g.nodes)


def _repeat_matrix(product: Product) -> None:
    """Copy the matrix for each sample. Transposes would spread to a low-rank branch's first GEMM and copy its input."""
    g = TypedWriter(str(product.node.name))
    shape = g("Concat", g("Shape", product.x, end=1, dtype=ir.DataType.INT64), [1, 1], axis=0)
    g("MatMul", product.x, g("Expand", product.matrix, shape))
    replace(product, g.nodes)
