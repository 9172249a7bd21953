"""Rewrites NVFP4 in ops that ONNX Runtime has, with the same rounding. Its E2M1 values become fp32 ones."""

import numpy as np
import onnx_ir as ir

from trt_attn.ops.nodes import TENSORRT_DOMAIN
from trt_attn.quantization import numbers
from trt_attn.quantization.nodes import E2M1, E4M3, FLOAT, FP4_QUANTIZE, TypedWriter


def lower_fp4(graph: ir.Graph) -> int:
    """Replace the graph's NVFP4 nodes in place, and return how many."""
    quantizers = [node for node in graph if node.op_type == FP4_QUANTIZE]
    readers = [node for node in graph if node.op_type == "DequantizeLinear" and _inputs(node)[0].dtype == E2M1]
    for node in (*quantizers, *readers):
        g = TypedWriter(str(node.name))
        block = node.attributes["block_size"].as_int()
        results = (_quantized if node.op_type == FP4_QUANTIZE else _widened)(g, block, *_inputs(node))
        for old, new in zip(node.outputs, results, strict=True):
            old.replace_all_uses_with(new)
        graph.insert_before(node, g.nodes)
        graph.remove(node, safe=True)
    graph.opset_imports.pop(TENSORRT_DOMAIN, None)
    return len(quantizers) + len(readers)


def _inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _quantized(g: TypedWriter, block: int, x: ir.Value, overall: ir.Value) -> list[ir.Value]:
    blocks = g("Reshape", x, [-1, block])
    amax = g("ReduceMax", g("Abs", blocks), [-1])
    scales = g("QuantizeLinear", amax, g("Mul", overall, numbers.E2M1_MAX), output_dtype=int(E4M3), dtype=E4M3)
    steps = g("DequantizeLinear", scales, overall, dtype=FLOAT)
    ratios = g("Div", blocks, g("Where", g("Greater", steps, 0.0, dtype=ir.DataType.BOOL), steps, 1.0, dtype=FLOAT))
    clipped = g("Clip", ratios, -numbers.E2M1_MAX, numbers.E2M1_MAX)
    below_2, below_4 = (g("Less", g("Abs", clipped), edge, dtype=ir.DataType.BOOL) for edge in (2.0, 4.0))
    spacing = g("Where", below_2, 0.5, g("Where", below_4, 1.0, 2.0, dtype=FLOAT), dtype=FLOAT)
    rounded = g("Mul", g("Round", g("Div", clipped, spacing)), spacing)
    return [g("Reshape", rounded, _shape(g, x)), scales]


def _widened(g: TypedWriter, block: int, codes: ir.Value, steps: ir.Value) -> list[ir.Value]:
    values = _unpacked(g, codes) if codes.is_initializer() else codes
    scaled = g("Mul", g("Reshape", values, [-1, block]), g("Reshape", steps, [-1, 1]))
    return [g("Reshape", scaled, _shape(g, values))]


def _shape(g: TypedWriter, x: ir.Value) -> ir.Value:
    return g("Shape", x, dtype=ir.DataType.INT64)


def _unpacked(g: TypedWriter, codes: ir.Value) -> ir.Value:
    """Turn the initializer into uint8, and look up the two fp32 values of each byte."""
    tensor = codes.const_value
    assert tensor is not None
    rows, columns = tensor.shape.numpy()
    shape = ir.Shape([rows, columns // 2])
    uint8 = ir.DataType.UINT8
    if isinstance(tensor, ir.ExternalTensor):
        place = tensor.location, tensor.offset, tensor.length
        codes.const_value = ir.ExternalTensor(*place, uint8, shape=shape, name=str(codes.name))
    else:
        codes.const_value = ir.tensor(np.frombuffer(tensor.tobytes(), np.uint8).reshape(shape.numpy()), name=codes.name)
    codes.type, codes.shape = ir.TensorType(uint8), shape
    table = g("Constant", value=ir.tensor(numbers.E2M1_PAIRS.numpy()))
    return g("Reshape", g("Gather", table, g.cast(codes, ir.DataType.INT32)), [rows, columns])
