"""Writes the standard ONNX nodes that an op is lowered to."""

from typing import Any

import numpy as np
import onnx_ir as ir


class NodeWriter:
    """Writes named nodes: `g("Add", a, b)`. Lists become int64 constants, and floats fp32 ones."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[ir.Node] = []

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        node = ir.node(op_type, values, attributes, name=f"{self.prefix}/{op_type}_{len(self.nodes)}")
        node.outputs[0].name = f"{node.name}_out"
        self.nodes.append(node)
        return node.outputs[0]

    def constant(self, value: Any) -> ir.Value:
        return self("Constant", value=ir.tensor(np.array(value, np.float32 if isinstance(value, float) else np.int64)))

    def cast(self, x: ir.Value, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        return x if x.dtype == dtype else self("Cast", x, to=dtype)
