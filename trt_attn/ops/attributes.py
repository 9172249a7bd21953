"""The attributes of an op's ONNX node."""

from typing import Any

from trt_attn.ops.contract import DOMAIN, VERSION, Op


def plugin_namespace(num_inputs: int, num_outputs: int) -> str:
    """TensorRT's Python plugins have no optional tensors, so each form of an op has a namespace of its own."""
    return f"{DOMAIN}_{num_inputs}in_{num_outputs}out"


def node_attributes(op: Op, num_inputs: int) -> dict[str, Any]:
    """Every attribute of a checked op, plus the attributes by which TensorRT's parser finds the op's plugin."""
    namespace = plugin_namespace(num_inputs, len(op.output_names))
    return op.attributes() | {"plugin_namespace": namespace, "plugin_version": str(VERSION), "aot": 1}
