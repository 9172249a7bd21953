"""The kernels that the real TensorRT-RTX builder makes of a graph, which it lists without a GPU."""

import math
import re
from typing import NamedTuple

import onnx_ir as ir
import tensorrt_rtx as trt

from trt_attn.backends.tensorrt.logger import logger_for
from trt_attn.ops.contract import DOMAIN
from trt_attn.ops.nodes import fused_nodes, node_inputs

_KERNEL = re.compile(r"Name: (\S+), LayerType: (\w+), Inputs: (.*?), Constants: (.*?), Outputs: (.*?), TacticName")
_TENSOR = re.compile(r"Dimensions: \[([^\]]*)\].*?Datatype: (\w+)")
_HOST_LAYERS = ("signal", "wait", "shape_call")
_BITS = {
    "FP4E2M1": 4,
    "Bool": 8,
    "FP8": 8,
    "Int8": 8,
    "BFloat16": 16,
    "Half": 16,
    "Float": 32,
    "Int32": 32,
    "Int64": 64,
}


class Listed(NamedTuple):
    """A tensor that a kernel reads or writes. A dynamic size is -1."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self):
        assert -1 not in self.shape
        return math.prod(self.shape) * _BITS[self.dtype] // 8


class Kernel(NamedTuple):
    name: str
    kind: str
    inputs: list[Listed]
    constants: list[Listed]
    outputs: list[Listed]

    @property
    def nbytes(self):
        """Each of its tensors counts once and whole."""
        return sum(tensor.nbytes for tensor in (*self.inputs, *self.constants, *self.outputs))


def kernels_of(model, profile, folder, arch="SM89"):
    """`folder` has the model's weights."""
    logger = logger_for(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse(ir.to_proto(model).SerializeToString(), str(folder / "model.onnx")), parser.get_error(0)
    config, shapes = builder.create_builder_config(), builder.create_optimization_profile()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(trt.ComputeCapability, arch), 0)
    for name, bounds in profile.items():
        shapes.set_shape(name, *bounds)
    config.add_optimization_profile(shapes)
    logger.errors.clear()
    logger.layers.clear()
    assert builder.build_serialized_network(network, config) is not None, logger.cause
    return [
        Kernel(name, kind, *map(_tensors, tensors))
        for name, kind, *tensors in _KERNEL.findall("\n".join(logger.layers))
        if kind not in _HOST_LAYERS
    ]


def _tensors(text):
    return [Listed(tuple(map(int, re.findall(r"-?\d+", shape))), dtype) for shape, dtype in _TENSOR.findall(text)]


def cut_out_plugins(graph):
    """TensorRT-RTX has no plugin layers. So what the fused ops read becomes outputs, and what they write inputs."""
    plugins = fused_nodes(graph)
    for node in plugins:
        graph.outputs.extend(x for x in node_inputs(node) if x.producer() and x.producer().domain != DOMAIN)
        for result in node.outputs:
            if any(reader.domain != DOMAIN for reader in result.consumers()):
                given = ir.val(f"{result.name}/given", result.dtype, ["batch", "tokens", *result.shape[2:]])
                graph.inputs.append(given)
                result.replace_all_uses_with(given)
    graph.remove(plugins, safe=True)
    for unused in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(unused)
    graph.opset_imports.pop(DOMAIN, None)
