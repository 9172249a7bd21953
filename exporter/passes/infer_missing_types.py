"""Gives a dtype and a shape to the values inside one PyTorch op, which the conversion to ONNX leaves without."""

import re

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

_MADE_UP = re.compile(r"\b(unk__|u)\d+\b")  # by ONNX's inference, or by the tracer for a size that depends on values


def infer_missing_types(model: ir.Model) -> None:
    """A made-up name becomes an unknown size, since runtimes assume that equal names mean equal sizes in all blocks."""
    ShapeInferencePass(strict_mode=False, data_prop=True)(model)
    for value in (value for node in model.graph for value in node.outputs if not value.is_graph_output()):
        if value.shape is not None:
            value.shape = ir.Shape([None if _MADE_UP.search(str(size)) else size for size in value.shape])
