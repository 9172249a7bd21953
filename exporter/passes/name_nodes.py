"""Names each node after the PyTorch module that made it, so that reports and profiles can point to a layer."""

import ast
from collections import Counter
from collections.abc import Mapping

import onnx_ir as ir

from trt_attn.ops.contract import DOMAIN
from trt_attn.ops.nodes import numbered


def name_nodes(graph: ir.Graph, modules: Mapping[str, str]) -> None:
    """A fused node becomes `<path>/<op type>`; any other also gets its index. `modules` maps traced paths to those."""
    fused = Counter[tuple[str, str]]()
    for index, node in enumerate(graph):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        path = modules.get(scopes[-2], "") if len(scopes) > 1 else ""
        if node.domain == DOMAIN:
            node.name = f"{numbered(path, fused[path, node.op_type])}/{node.op_type}"
            fused[path, node.op_type] += 1
        else:
            node.name = f"{path}/{node.op_type}_{index}"
        for position, value in enumerate(node.outputs):
            value.name = f"{node.name}/{position}"
