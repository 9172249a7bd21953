"""Names each node after the PyTorch module that made it, so that reports and profiles can point to a layer."""

import ast
from collections.abc import Mapping

import onnx_ir as ir

from trt_attn.ops.contract import DOMAIN


def name_nodes(graph: ir.Graph, modules: Mapping[str, str]) -> None:
    """A fused node becomes `<path>/<op type>`; any other also gets its index. `modules` maps traced paths to those."""
    for index, node in enumerate(graph):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        path = modules.get(scopes[-2], "") if len(scopes) > 1 else ""
        node.name = f"{path}/{node.op_type}" + ("" if node.domain == DOMAIN else f"_{index}")
        for position, value in enumerate(node.outputs):
            value.name = f"{node.name}/{position}"
