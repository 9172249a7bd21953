"""Writes `concat(a, b) @ W` as `a @ W[:n] + b @ W[n:]`, so that the concatenation is never stored.

The first product is rounded before the second is added, as each of their inputs has been. In fp16 it could also
overflow where the sum does not, so fp16 is left alone.
"""

from itertools import accumulate, pairwise

import onnx_ir as ir

from trt_attn.backends.tensorrt.passes.products import Product, products, replace
from trt_attn.ops.nodes import node_inputs
from trt_attn.quantization.nodes import TypedWriter


def split_concat_products(graph: ir.Graph) -> int:
    """Split the products of concatenations where that pays, and return the number of concatenations removed.

    The partial result is written and read once more. So splitting pays only if a wider part comes straight from a
    GEMM's epilogue, and then needs no kernel of its own.
    """
    all_products = products(graph)
    by_node = {product.node: product for product in all_products}
    activations = {product.activation(): product.columns for product in all_products}
    count = 0
    for concat in [node for node in graph if node.op_type == "Concat" and len(node.inputs) == 2]:
        joined, parts = concat.outputs[0], node_inputs(concat)
        readers = [by_node.get(node) for node in joined.consumers()]
        sums = [reader for reader in readers if reader and reader.x is joined and reader.node.op_type == "MatMul"]
        if not sums or len(sums) < len(joined.uses()) or joined.is_graph_output():
            continue
        widths = [part.shape[-1] for part in parts if part.shape and isinstance(part.shape[-1], int)]
        if (
            concat.attributes.get_int("axis") in (-1, len(sums[0].x_shape) - 1)
            and joined.dtype != ir.DataType.FLOAT16
            and len(widths) == len(parts)
            and max(activations.get(part, 0) for part in parts) > sum(product.columns for product in sums)
        ):
            for product in sums:
                _split(product, parts, widths)
            graph.remove(concat, safe=True)
            count += 1
    return count


def _split(product: Product, parts: list[ir.Value], widths: list[int]) -> None:
    g, terms = TypedWriter(str(product.node.name)), []
    for part, (start, stop) in zip(parts, pairwise(accumulate(widths, initial=0)), strict=True):
        rows = g("Slice", product.matrix, [start], [stop], [0])
        rows.shape = ir.Shape([stop - start, product.columns])
        terms.append(g("MatMul", part, rows))
    product.result.shape = ir.Shape([*product.x_shape[:-1], product.columns])
    g("Add", *terms)
    replace(product, g.nodes)
