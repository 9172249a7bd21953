"""Makes a graph's nodes ready for the C++ plugin library: each gets its cubins and their launches as attributes."""

import ctypes
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from trt_attn.errors import RequirementError
from trt_attn.ops.contract import Node
from trt_attn.ops.nodes import distinct_nodes, fused_nodes, read_node, without_symbols
from trt_attn.plugins.cuda import launch_file, selfcheck
from trt_attn.plugins.cuda.device import Gpu
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target
from trt_attn.plugins.tensorrt import library_path

NAMESPACE, VERSION = "trt_attn", "2"  # the last version in csrc/tensorrt/plugin.h


def load() -> None:
    """Register the library's plugins with the TensorRT that this process has imported."""
    register = ctypes.CDLL(library_path()).trt_attn_register
    register.restype = ctypes.c_bool
    if not register():
        raise RequirementError("The plugin library is for TensorRT 11, which is not loaded. Use --launcher aot.")


def plugin_fields(node: Node, gpu: Gpu) -> dict[str, Any]:
    """The node's plugin attributes. The variants that pass their self-check become TensorRT's tactics."""
    op, inputs = node
    passing = selfcheck.passing(op, inputs, plan(op, inputs, Target.of(gpu.arch)), gpu)
    variants = list(islice(passing, 1 if op.deterministic else None))
    cubins = launch_file.cubins(variants)
    lines = [*launch_file.header(op), *map(launch_file.input_line, inputs), *launch_file.output_lines(op, inputs)]
    lines += [["cubin", name, len(cubin)] for name, cubin in cubins.items()]
    lines += [line for variant in variants for line in launch_file.variant_lines(variant, op, inputs)]
    joined = ir.tensor(np.frombuffer(b"".join(cubins.values()), np.int8))
    return op.attributes() | {"launch": launch_file.text(lines), "cubins": joined}


def prepare_nodes(graph: ir.Graph, gpu: Gpu) -> None:
    fields = {node: plugin_fields(node, gpu) for node in distinct_nodes(graph)}
    for node in fused_nodes(graph):
        op, specs = read_node(node)
        attributes = fields[op, tuple(map(without_symbols, specs))]
        attributes = attributes | {"plugin_namespace": NAMESPACE, "plugin_version": VERSION}
        node.resize_inputs(len(specs))  # The parser cannot pass an empty input name to a plugin.
        node.attributes.clear()
        node.attributes.update(
            {attribute.name: attribute for attribute in ir.convenience.convert_attributes(attributes)}
        )
