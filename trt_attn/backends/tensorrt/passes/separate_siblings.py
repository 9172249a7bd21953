"""Keeps TensorRT from merging products that share an input, where one GEMM for them costs more than it saves.

A merged GEMM has no epilogue, so each bias and activation then reads and writes its whole result again. And to merge a
weight with a LoRA's factor, which is an input, TensorRT copies the weight in every call. It merges only products that
read the same tensor in the same shape.
"""

from collections import defaultdict

import onnx_ir as ir

from trt_attn.backends.tensorrt.passes.products import Product, Sizes, products, replace
from trt_attn.quantization.nodes import TypedWriter


def separate_siblings(graph: ir.Graph, sizes: Sizes) -> int:
    """Reshape the input of each product that should not be merged, and return how many were reshaped."""
    readers = defaultdict[ir.Value, list[Product]](list)
    for product in products(graph):
        readers[product.x].append(product)
    chosen = [product for siblings in readers.values() for product in _to_separate(siblings, sizes)]
    for product in chosen:
        _reshape_input(product)
    return len(chosen)


def _to_separate(siblings: list[Product], sizes: Sizes) -> list[Product]:
    weights = [product for product in siblings if product.is_constant]
    if 0 < len(weights) < len(siblings):  # A LoRA's second product takes the epilogue, so the weights may merge.
        return [product for product in siblings if not product.is_constant and product.node.op_type == "MatMul"]
    activated = [product for product in weights if product.activation() and product.fills_tiles(sizes)]
    others = [product for product in weights if product not in activated]
    if not activated or not others:
        return []
    # TensorRT flattens the products that `keep_batch_axis` leaves alone, and would merge them with any other flat one.
    return others if all(product.is_read_in_parts() for product in others) else activated


def _reshape_input(product: Product) -> None:
    """Give a 2-D input a leading axis, and flatten any other input to 2-D."""
    g = TypedWriter(str(product.node.name))
    x, rank = product.x, len(product.x_shape)
    rows = g("Unsqueeze", x, [0]) if rank == 2 else g("Flatten", x, axis=rank - 1)
    result = g("MatMul", rows, product.matrix)
    bias = product.bias() if product.activation() else None
    if bias is not None:  # After the reshape, TensorRT would add it in a kernel of its own.
        result = g("Add", result, bias)
        (addition,) = product.result.consumers()
        addition.outputs[0].replace_all_uses_with(product.result)
        assert addition.graph is not None
        addition.graph.remove(addition, safe=True)
    shape = g("Concat", g("Shape", x, end=rank - 1, dtype=ir.DataType.INT64), [product.columns], axis=0)
    g("Reshape", result, shape, allowzero=1)
    product.result.shape = ir.Shape([*product.x_shape[:-1], product.columns])
    replace(product, g.nodes)
