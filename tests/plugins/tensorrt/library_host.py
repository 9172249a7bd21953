"""Takes a node through the calls that TensorRT makes on a C++ plugin, from the parser to `enqueue`.

The parser is TensorRT-RTX's, and the registry and the creation go through full TensorRT's bindings. Those cannot call a
plugin's other functions, so they are called here by their places in TensorRT 11's virtual tables.
"""

import ctypes
import operator
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p

import numpy as np
import torch

from tests.plugins.driver import stand_in
from tests.plugins.tensorrt.builder import TYPES, parsed_fields
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import node_inputs, spec_of

# Every interface starts with getAPILanguage, getInterfaceInfo and two destructors.
_PLUGIN = "getCapabilityInterface clone"
_BUILD = (
    "configurePlugin getOutputDataTypes getOutputShapes supportsFormatCombination getNbOutputs getWorkspaceSize "
    "getValidTactics getNbTactics getTimingCacheID"
)
_RUNTIME = "setTactic onShapeChange enqueue attachToContext getFieldsToSerialize"
SLOTS = {name: 4 + index for names in (_PLUGIN, _BUILD, _RUNTIME) for index, name in enumerate(names.split())}
_NUMPY = {"CHAR": np.int8, "INT8": np.int8, "INT32": np.int32, "INT64": np.int64, "FLOAT32": np.float32}


class Refused(Exception):
    """The plugin returned a failure. It logs the reason."""


class Dims(Structure):
    _fields_ = (("rank", c_int32), ("sizes", c_int64 * 8))  # DimsExprs is the same, with pointers for sizes.


class TensorDesc(Structure):
    _fields_ = (("dims", Dims), ("type", c_int32), ("format", c_int32), ("scale", c_float))


class DynamicTensorDesc(Structure):
    _fields_ = (("desc", TensorDesc), ("min", Dims), ("max", Dims), ("opt", Dims))


class Field(Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int32), ("length", c_int32))


class FieldCollection(Structure):
    _fields_ = (("count", c_int32), ("fields", POINTER(Field)))


def call(instance, name, *arguments, returns=c_int32):
    table = c_void_p.from_address(instance).value
    function = c_void_p.from_address(table + 8 * SLOTS[name]).value
    return CFUNCTYPE(returns)(function)(c_void_p(instance), *arguments)


def _succeed(instance, name, *arguments):
    if call(instance, name, *arguments):
        raise Refused(name)


def _dims(sizes):
    return Dims(len(sizes), (c_int64 * 8)(*sizes))


def _array(kind, items):
    return (kind * len(items))(*items)


def _capability(plugin, kind):
    return call(plugin, "getCapabilityInterface", int(kind), returns=c_void_p)


class _Expressions:
    """An IExprBuilder. An expression's address is its place in `values`."""

    def __init__(self, trt):
        self.values, kinds = [None], trt.DimensionOperation
        apply = {int(kinds.SUM): operator.add, int(kinds.PROD): operator.mul, int(kinds.FLOOR_DIV): operator.floordiv}
        self._callbacks = (
            CFUNCTYPE(c_int64, c_void_p, c_int64)(lambda _, value: self.add(value)),
            CFUNCTYPE(c_int64, c_void_p, c_int32, c_int64, c_int64)(
                lambda _, kind, a, b: self.add(apply[kind](self.values[a], self.values[b]))
            ),
        )
        self._table = _array(c_void_p, [0, 0, *(ctypes.cast(each, c_void_p) for each in self._callbacks)])
        self._implementation = c_void_p(ctypes.addressof(self._table))
        self.handle = _array(c_void_p, [0, ctypes.addressof(self._implementation)])

    def add(self, value):
        self.values.append(value)
        return len(self.values) - 1


class LibraryLayer:
    """A prepared node's plugin, built for shapes up to those of `inputs`, then serialised and created again."""

    def __init__(self, trt, node, inputs):
        self.trt, self.inputs, self.name = trt, inputs, node.name
        namespace, version = (node.attributes[name].value for name in ("plugin_namespace", "plugin_version"))
        self.creator = trt.get_plugin_registry().get_creator(node.op_type, version, namespace)
        self.plugin, address = self.create(parsed_fields(trt, node, self.creator), trt.TensorRTPhase.BUILD)
        address = call(address, "clone", returns=c_void_p)
        self.build = build = _capability(address, trt.PluginCapabilityType.BUILD)

        count, types = call(build, "getNbOutputs"), [self._type(x.dtype) for x in inputs]
        output_types, shapes, expressions = (c_int32 * count)(), (Dims * count)(), _Expressions(trt)
        _succeed(build, "getOutputDataTypes", output_types, count, _array(c_int32, types), len(types))
        symbolic = _array(Dims, [_dims([expressions.add(size) for size in x.shape]) for x in inputs])
        _succeed(build, "getOutputShapes", symbolic, len(inputs), None, 0, shapes, count, expressions.handle)
        torch_types = {self._type(dtype): dtype for dtype in dtypes.TORCH.values()}
        self.outputs = [
            torch.empty([expressions.values[at] for at in shape.sizes[: shape.rank]], dtype=torch_types[dtype])
            for dtype, shape in zip(output_types, shapes, strict=True)
        ]

        declared = [spec_of(value).shape for value in (*node_inputs(node), *node.outputs)]
        self.dynamic = _array(DynamicTensorDesc, list(map(self._dynamic, [*inputs, *self.outputs], declared)))
        if not all(self.supports(position) for position in range(len(self.dynamic))):
            raise Refused("supportsFormatCombination")
        sides = self.dynamic, len(inputs), byref(self.dynamic[len(inputs)]), count
        _succeed(build, "configurePlugin", *sides)
        self.workspace_bytes = call(build, "getWorkspaceSize", *sides, returns=c_size_t)
        tactics = (c_int32 * call(build, "getNbTactics"))()
        _succeed(build, "getValidTactics", tactics, len(tactics))
        self.tactics = list(tactics)

        runtime = _capability(address, trt.PluginCapabilityType.RUNTIME)
        stored = call(runtime, "getFieldsToSerialize", returns=POINTER(FieldCollection)).contents
        self.stored = [self._copied(field) for field in stored.fields[: stored.count]]

    def create(self, fields, phase):
        """The bindings' object, and the address of the plugin, which pybind11 keeps after the object's header."""
        if (plugin := self.creator.create_plugin(self.name, self.trt.PluginFieldCollection(fields), phase)) is None:
            raise Refused("createPlugin")
        return plugin, c_void_p.from_address(id(plugin) + object.__basicsize__).value

    def supports(self, position):
        counts = len(self.inputs), len(self.outputs)
        return call(self.build, "supportsFormatCombination", position, self.dynamic, *counts, returns=c_bool)

    def context(self, tactic=1):
        """The runtime interface that an execution context gets, from the serialised fields."""
        self.loaded, address = self.create(self.stored, self.trt.TensorRTPhase.RUNTIME)
        _succeed(runtime := _capability(address, self.trt.PluginCapabilityType.RUNTIME), "setTactic", tactic)
        attached = call(runtime, "attachToContext", None, returns=c_void_p)
        return _capability(attached, self.trt.PluginCapabilityType.RUNTIME)

    def run(self, tactic=1, stream=0, inputs=None, outputs=None, check_shapes=True, context=None):
        context = context or self.context(tactic)
        inputs = [x.contiguous() for x in inputs or self.inputs]
        outputs = [torch.full_like(x, torch.nan) for x in outputs or self.outputs]
        workspace = torch.full([self.workspace_bytes], 255, dtype=torch.uint8)
        descs = [_array(TensorDesc, [self._desc(x, x.shape) for x in side]) for side in (inputs, outputs)]
        if check_shapes:
            _succeed(context, "onShapeChange", descs[0], len(inputs), descs[1], len(outputs))
        addresses = [_array(c_void_p, [x.data_ptr() for x in side]) for side in (inputs, outputs)]
        with stand_in.on_device(*inputs, *outputs, workspace):
            _succeed(context, "enqueue", *descs, *addresses, c_void_p(workspace.data_ptr()), c_void_p(stream))
        return outputs

    def _type(self, dtype):
        return int(getattr(self.trt.DataType, TYPES[dtypes.name_of(dtype)]))

    def _desc(self, tensor, shape):
        return TensorDesc(_dims(shape), self._type(tensor.dtype), int(self.trt.TensorFormat.LINEAR), 1)

    def _dynamic(self, tensor, declared):
        known = [size if isinstance(size, int) else -1 for size in declared]
        smallest = _dims([1 if size < 0 else size for size in known])
        return DynamicTensorDesc(self._desc(tensor, known), smallest, _dims(tensor.shape), smallest)

    def _copied(self, field):
        kind = self.trt.PluginFieldType(field.type)
        dtype = np.dtype(_NUMPY[kind.name])
        data = np.frombuffer(ctypes.string_at(field.data, field.length * dtype.itemsize), dtype)
        return self.trt.PluginField(field.name.decode(), data, kind)
