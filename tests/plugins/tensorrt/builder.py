"""Takes a node through the calls that TensorRT's parser and builder make on a plugin.

The parser is TensorRT-RTX's real one, up to the moment when it asks for a plugin. The creator and the plugin are
full TensorRT's real ones. Only the builder's shape expressions, which Python cannot construct, are stand-ins.
"""

import inspect
import operator
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import torch

from tests.plugins.cuda.interpreted import load
from tests.ptx import GlobalMemory
from tests.ptx.tensors import arguments
from trt_attn.backends.tensorrt.builder import logger_for
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import new_model, node_inputs, spec_of

TYPES = {"bf16": "BF16", "fp16": "HALF", "fp32": "FLOAT", "bool": "BOOL", "int32": "INT32", "int64": "INT64"}


class Expression:
    """A size. Those made from a dynamic dimension hide their value until the launch."""

    def __init__(self, value, constant):
        self.value, self.constant = value, constant

    def is_constant(self):
        return self.constant

    def get_constant_value(self):
        assert self.constant
        return self.value


class ExpressionBuilder:
    def constant(self, value):
        return Expression(value, True)

    def operation(self, op, a, b):
        apply = {"SUM": operator.add, "PROD": operator.mul, "FLOOR_DIV": operator.floordiv}[op.name]
        return Expression(apply(a.value, b.value), a.constant and b.constant)


class _Scalars(dict):
    nbSymExprs = 0


def supply_expressions(monkeypatch, trt):
    monkeypatch.setattr(trt, "IDimensionExpr", Expression)
    monkeypatch.setattr(trt, "DimsExprs", lambda rank: [None] * rank)
    # The real `tensorrt` package only re-exports `tensorrt_bindings.plugin`, so the module has either name.
    monkeypatch.setattr(inspect.getmodule(trt.plugin.TensorDesc), "SymExprImpl", lambda each: each._expr)


def alone(node):
    """A model of just this node."""
    inputs = [ir.val(f"x{index}", value.dtype, value.shape) for index, value in enumerate(node_inputs(node))]
    outputs = [ir.val(f"y{index}", value.dtype, value.shape) for index, value in enumerate(node.outputs)]
    copy = ir.node(node.op_type, inputs, node.attributes, domain=node.domain, outputs=outputs, name=node.name)
    return new_model(ir.Graph(inputs, outputs, nodes=[copy], name="alone"))


@contextmanager
def _recording_creator(rtx, like, seen):
    class Recorder(rtx.IPluginCreatorV3One):
        def __init__(self):
            super().__init__()
            self.name, self.plugin_namespace = like.name, like.plugin_namespace
            self.plugin_version = like.plugin_version
            self.field_names = rtx.PluginFieldCollection([rtx.PluginField(each.name) for each in like.field_names])

        def create_plugin(self, name, fields, phase):
            seen.extend((each.name, np.array(each.data), each.type.name) for each in fields)
            raise LookupError("stop here: TensorRT-RTX aborts once a plugin exists")

    recorder, registry = Recorder(), rtx.get_plugin_registry()
    assert registry.register_creator(recorder, like.plugin_namespace)
    try:
        yield
    finally:
        registry.deregister_creator(recorder)


def parsed_fields(trt, node, creator):
    import tensorrt_rtx as rtx

    seen = []
    with _recording_creator(rtx, creator, seen):
        builder = rtx.Builder(logger_for(rtx))
        network = builder.create_network(0)
        assert not rtx.OnnxParser(network, logger_for(rtx)).parse(ir.to_proto(alone(node)).SerializeToString())
    assert seen, "the parser did not find the creator"
    return [trt.PluginField(name, data, getattr(trt.PluginFieldType, kind)) for name, data, kind in seen]


class Layer:
    """A plugin that is configured for the node's declared shapes, and runs on `inputs`."""

    def __init__(self, trt, node, inputs):
        self.trt, self.inputs = trt, inputs
        namespace, version, aot = (
            node.attributes[name].value for name in ("plugin_namespace", "plugin_version", "aot")
        )
        creator = trt.get_plugin_registry().get_creator(node.op_type, version, namespace)
        fields = trt.PluginFieldCollection(kept := parsed_fields(trt, node, creator))
        request = trt.QuickPluginCreationRequest.STRICT_AOT if aot else trt.QuickPluginCreationRequest.STRICT_JIT
        self.plugin = creator.create_plugin(node.op_type, namespace, fields, trt.TensorRTPhase.BUILD, request)
        del kept

        specs = [spec_of(value) for value in node_inputs(node)]
        types = [getattr(trt.DataType, TYPES[spec.dtype]) for spec in specs]
        self.shapes = [
            [Expression(size, isinstance(declared, int)) for size, declared in zip(x.shape, spec.shape, strict=True)]
            for x, spec in zip(inputs, specs, strict=True)
        ]
        types += self.plugin.get_output_data_types(list(types), [len(shape) for shape in self.shapes])
        self.shapes += self.plugin.get_output_shapes(self.shapes, [], ExpressionBuilder())
        self.descriptions = [self._describe(*each) for each in zip(types, self.shapes, strict=True)]
        self.formats = self.plugin.get_supported_format_combinations(self.descriptions, len(inputs))
        self.plugin.configure_plugin(*self._sides(self.descriptions))
        self.tactics = self.plugin.get_valid_tactics()

    def _describe(self, dtype, shape, known=False):
        description = self.trt.DynamicPluginTensorDesc()
        description.desc.type, description.desc.format = dtype, self.trt.TensorFormat.LINEAR
        description.desc.dims = [size.value if known or size.constant else -1 for size in shape]
        return description

    def _sides(self, items):
        return items[: len(self.inputs)], items[len(self.inputs) :]

    def _outputs(self):
        dtype_of = {theirs: dtypes.TORCH.get(ours, torch.int32) for ours, theirs in TYPES.items()}
        pairs = self._sides(list(zip(self.descriptions, self.shapes, strict=True)))[1]
        ones = [torch.empty([size.value for size in shape], dtype=dtype_of[x.desc.type.name]) for x, shape in pairs]
        return [x.view(torch.uint8).fill_(255).view(x.dtype) for x in ones]  # NaN

    def embedded(self, tactic):
        """What the engine would hold: the kernel's name, its PTX, the launch, and the scalars."""
        launch, scalars, count = SimpleNamespace(), _Scalars(), len(self.inputs)
        self.plugin.set_tactic(tactic)
        self.plugin.get_launch_params(
            self.shapes[:count], self.descriptions, count, launch, scalars, ExpressionBuilder()
        )
        name, ptx = self.plugin.get_kernel(*self._sides([each.desc for each in self.descriptions]))
        sizes = {key: each.value for key, each in vars(launch).items()}
        return name, ptx.decode(), sizes, [scalars[index].value for index in range(scalars.nbSymExprs)]

    def run_embedded(self, tactic):
        name, ptx, launch, scalars = self.embedded(tactic)
        program, memory, outputs = load(ptx), GlobalMemory(), self._outputs()
        assert program.kernel.name == name
        assert [launch[key] for key in ("grid_y", "grid_z", "block_y", "block_z")] == [1] * 4
        values = arguments(memory, self.inputs, scalars, outputs)
        program.launch(memory, values, launch["grid_x"], launch["block_x"], launch["shared_mem"])
        return outputs

    def enqueue(self, tactic, cupy, stream):
        outputs = self._outputs()
        cupy.tensors = tensors = self.inputs + outputs
        known = [
            self._describe(each.desc.type, shape, True)
            for each, shape in zip(self.descriptions, self.shapes, strict=True)
        ]
        columns = [each.desc for each in known], [x.data_ptr() for x in tensors], [x.stride() for x in tensors]
        self.plugin.set_tactic(tactic)
        self.plugin.enqueue(*(side for column in columns for side in self._sides(column)), stream)
        return outputs


def run_graph(trt, graph, inputs, run):
    """Run a prepared graph's plugins in order; `run(layer)` gives one's outputs."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph:
        outputs = run(Layer(trt, node, [values[value] for value in node.inputs]))
        for value, tensor in zip(node.outputs, outputs, strict=True):
            values[value], value.shape = tensor, ir.Shape(tensor.shape) if value.shape is None else value.shape
    return [values[value] for value in graph.outputs]
