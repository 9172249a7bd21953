"""A quantised linear layer as ONNX nodes, in the forms that TensorRT fuses into one low-precision GEMM."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.ops.node_writer import NodeWriter
from trt_attn.ops.nodes import TENSORRT_DOMAIN
from trt_attn.quantization import numbers
from trt_attn.quantization.linear import WEIGHT_UNIT, LowRank, QuantizedLinear
from trt_attn.quantization.numbers import BLOCK, LARGEST
from trt_attn.quantization.weights import QuantizedWeight

FP4_QUANTIZE = "TRT_FP4DynamicQuantize"
FLOAT, E4M3, E2M1 = ir.DataType.FLOAT, ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT4E2M1
CODES = {"fp8": E4M3, "int8": ir.DataType.INT8, "nvfp4": E2M1}
TENSORS = "codes", "scales", "global_scale", "pre_quant_scale", "up", "down"  # all that `tensors_of` may give


class TypedWriter(NodeWriter):
    """A NodeWriter that also sets each result's type, which shape inference cannot find past TensorRT's own op."""

    def __call__(self, op_type: str, *inputs: Any, dtype: ir.DataType | None = None, **attributes: Any) -> ir.Value:
        """By default `dtype` is that of the first input."""
        result = super().__call__(op_type, *inputs, **attributes)
        dtype = dtype or attributes.get("to") or (inputs[0] if inputs else attributes["value"]).dtype
        result.type = ir.TensorType(dtype)
        return result


def tensors_of(linear: QuantizedLinear) -> dict[str, Tensor]:
    """The tensors that a bundle stores for the layer, by the last word of each initializer's name."""
    weight = linear.weight
    tensors = {"codes": weight.codes, "scales": weight.scales}
    if weight.global_scale is not None:
        tensors["global_scale"] = torch.tensor(weight.global_scale)
    if weight.pre_quant_scale is not None:
        tensors["pre_quant_scale"] = weight.pre_quant_scale
    return tensors | (linear.low_rank._asdict() if linear.low_rank else {})


def linear_of(
    tensors: Mapping[str, Tensor], format: str, dtype: torch.dtype, input_scale: float | None, rotation: int
) -> QuantizedLinear:
    """The inverse of `tensors_of`. Raises KeyError or ValueError if the tensors do not make a layer."""
    overall = tensors["global_scale"].item() if "global_scale" in tensors else None
    smoothing = tensors.get("pre_quant_scale")
    weight = QuantizedWeight(format, tensors["codes"], tensors["scales"], overall, input_scale, smoothing, rotation)
    return QuantizedLinear(weight, dtype, LowRank(tensors["up"], tensors["down"]) if "up" in tensors else None)


def write_product(
    g: TypedWriter, x: ir.Value, linear: QuantizedLinear, stored: Mapping[str, ir.Value]
) -> tuple[ir.Value, ir.Value]:
    """Write the nodes of `linear(x)`, and return the layer's output and the GEMM's own result.

    `stored` has the initializers of `tensors_of`.
    """
    weight = linear.weight
    dtype = x.dtype
    values = g.cast(x)
    assert dtype is not None and x.shape is not None
    if weight.pre_quant_scale is not None:
        values = g("Mul", values, stored["pre_quant_scale"])
    if weight.rotation:
        leading = [0] * (len(x.shape) - 1)
        groups = g("Reshape", g.cast(values, dtype), [*leading, weight.shape[1] // weight.rotation, weight.rotation])
        values = g.cast(g("Reshape", g("MatMul", groups, stored["rotation"]), [*leading, weight.shape[1]]))
    scale, divisor = linear.input_scales()
    factors = None if divisor is None else g.constant(divisor)
    if weight.input_scale is None:  # Given a computed scale, Q and DQ would silently leave the GEMM in 16 bits.
        amax = g("Max", g("ReduceMax", g("Abs", values), [-1]), numbers.SMALLEST_AMAX)
        factors = g("Div", amax, LARGEST[weight.format] * scale)
    if factors is not None:
        values = g("Div", values, factors)

    if weight.format == "nvfp4":
        operands = _widened_blocks(g, *_fp4_quantized(g, values, scale), g.constant(scale))
        codes = _widened_blocks(g, stored["codes"], stored["scales"], stored["global_scale"])
    else:
        zero = g("Constant", value=ir.tensor(np.zeros((), CODES[weight.format].numpy())))
        quantized = g("QuantizeLinear", values, scale, zero, dtype=CODES[weight.format])
        operands = g("DequantizeLinear", quantized, scale, zero, dtype=FLOAT)
        # Given a scale for each row, DQ would make TensorRT's GEMM write fp32, which is twice the traffic. Given one
        # for the tensor, TensorRT before 11.5 is reported to give NaN when it merges FP8 GEMMs that share an input.
        codes = g("DequantizeLinear", stored["codes"], WEIGHT_UNIT[weight.format], dtype=FLOAT)
    y = product = _times_transposed(g, g.cast(operands, dtype), g.cast(codes, dtype))
    if linear.scales_result:
        y = g("Mul", g.cast(y), g("Div", stored["scales"], WEIGHT_UNIT[weight.format]))
    if factors is not None:
        y = g.cast(g("Mul", g.cast(y), factors), dtype)
    if linear.low_rank:
        y = g("Add", y, _times_transposed(g, _times_transposed(g, x, stored["down"]), stored["up"]))
    return y, product


def _times_transposed(g: TypedWriter, x: ir.Value, weight: ir.Value) -> ir.Value:
    return g("MatMul", x, g("Transpose", weight, perm=[1, 0]))


def _fp4_quantized(g: TypedWriter, x: ir.Value, scale: float) -> tuple[ir.Value, ir.Value]:
    """The codes, and each block's scale."""
    inputs = [x, g.constant(scale)]
    name = f"{g.prefix}/{FP4_QUANTIZE}"
    codes, scales = ir.val(f"{name}_codes", E2M1), ir.val(f"{name}_scales", E4M3)
    attributes = {"axis": -1, "block_size": BLOCK, "scale_type": int(E4M3)}
    g.nodes.append(
        ir.node(FP4_QUANTIZE, inputs, attributes, domain=TENSORRT_DOMAIN, outputs=[codes, scales], name=name)
    )
    return codes, scales


def _widened_blocks(g: TypedWriter, codes: ir.Value, scales: ir.Value, overall: ir.Value) -> ir.Value:
    steps = g("DequantizeLinear", scales, overall, dtype=FLOAT)
    return g("DequantizeLinear", codes, steps, axis=-1, block_size=BLOCK, dtype=FLOAT)
