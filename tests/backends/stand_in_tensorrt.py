"""The parts of full TensorRT that need a GPU, put into its real bindings: the builder, the parser and the runtime.

An engine is its profile as JSON, then its pickled graph. ONNX Runtime's CPU provider runs that, and the fused nodes
too unless a test gives `run_fused`. test_stand_in.py checks that the real classes have every member of these.
"""

import ctypes
import json
import math
import pickle
import tempfile
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from tests.plugins.node_by_node import run_graph
from tests.plugins.tensorrt.builder import TYPES
from trt_attn.ops import OPS, dtypes
from trt_attn.ops.lowering import lower
from trt_attn.ops.node_writer import NodeWriter
from trt_attn.ops.nodes import WEIGHT_PREFIX, fused_nodes
from trt_attn.plugins.ort import session


class World:
    """What the stand-ins share, and what a test can see and set."""

    def __init__(self, trt, queue, folder=None, run_fused=None):
        self.trt, self.queue, self.folder, self.run_fused = trt, queue, folder, run_fused
        self.built, self.engine, self.context = [], None, None  # the graphs, and the last of each of those
        self.builds = lambda model: True
        self.builders, self.timing_caches = 0, []  # how many were made, and the content given to each build
        self.fault = lambda model, feed, calls: None  # gives a graph that an engine runs in its own graph's place
        self.streamable_bytes, self.activation_bytes = 40 * 10**9, None
        self.weight_addresses = set()  # that engines were given for their shared weights
        self.described = None  # gives the inspector's entry for a MatMul

    def members(self):
        """To set on the `tensorrt` module."""
        return {
            "Builder": lambda logger: Builder(self, logger),
            "OnnxParser": lambda network, logger: OnnxParser(self, network),
            "Runtime": lambda logger: Runtime(self, logger),
        }


class INetworkDefinition:
    def __init__(self):
        self._model = self._folder = None
        self.add_shape = self.add_slice = self.add_elementwise = self.add_assertion = mock.Mock()

    num_inputs = property(lambda self: len(self._model.graph.inputs))

    def get_input(self, index):
        value = self._model.graph.inputs[index]
        return SimpleNamespace(name=value.name, shape=value.shape, get_dimension_name=lambda i: str(value.shape[i]))

    def __iter__(self):
        return iter(self._layers)


class OnnxParser:
    def __init__(self, world, network):
        self._trt, self._network = world.trt, network

    def parse(self, serialised, path):
        network, registry = self._network, self._trt.get_plugin_registry()
        network._model, network._folder = ir.from_proto(onnx.load_from_string(serialised)), Path(path).parent
        nodes = fused_nodes(network._model.graph)
        network._layers = [SimpleNamespace(name=node.name, type=self._trt.LayerType.PLUGIN_V3) for node in nodes]
        keys = ("plugin_version", "plugin_namespace")
        return all(registry.get_creator(x.op_type, *(x.attributes[key].value for key in keys)) for x in nodes)

    def get_error(self, index):
        return "Plugin not found"


class IOptimizationProfile(dict):
    def set_shape(self, name, *shapes):
        self[name] = shapes


class IBuilderConfig:
    __slots__ = ("_flags", "_profile", "_world", "plugins_to_serialize", "profiling_verbosity", "progress_monitor")

    def __init__(self, world):
        self._world, self._flags, self.plugins_to_serialize = world, set(), []

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def get_flag(self, flag):
        return flag in self._flags

    def add_optimization_profile(self, profile):
        self._profile = dict(profile)

    def create_timing_cache(self, serialised):
        """Each build adds a plus sign, and anything else is damage."""
        return (
            None if serialised.strip(b"+") else SimpleNamespace(given=serialised, serialize=lambda: serialised + b"+")
        )

    def set_timing_cache(self, cache, ignore_mismatch):
        self._world.timing_caches.append(cache.given)
        return True


class Builder:
    def __init__(self, world, logger):
        self._world, self._logger = world, logger
        world.builders += 1

    def create_network(self, flags):
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig(self._world)

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        if not self._world.builds(network._model):
            return self._logger.log(self._logger.ERROR, "Could not find any implementation.")
        self._world.built.append(network._model)
        libraries = [Path(path).read_bytes() for path in config.plugins_to_serialize]
        content = ir.to_proto(network._model).SerializeToString(), network._folder, libraries
        return json.dumps(config._profile).encode() + b"\n" + pickle.dumps(content)


class Runtime:
    __slots__ = ("_logger", "_world", "engine_host_code_allowed")

    def __init__(self, world, logger):
        self._world, self._logger, self.engine_host_code_allowed = world, logger, False

    def deserialize_cuda_engine(self, serialised):
        """An engine that is only a profile has the graph of the world's bundle."""
        world, (profile, _, content) = self._world, bytes(serialised).partition(b"\n")
        graph, folder, libraries = (
            pickle.loads(content) if content else ((world.folder / "model.onnx").read_bytes(), world.folder, [])
        )
        for library in libraries:
            assert self.engine_host_code_allowed
            with tempfile.NamedTemporaryFile() as copy:
                Path(copy.name).write_bytes(library)
                assert world.trt.get_plugin_registry().load_library(copy.name)
        model = ir.from_proto(onnx.load_from_string(graph))
        world.engine = ICudaEngine(world, self._logger, json.loads(profile), model, folder)
        return world.engine


class ICudaEngine:
    weight_streaming_budget_v2 = None

    def __init__(self, world, logger, profile, model, folder):
        self._world, self._logger, self._profile, self._model, self._folder = world, logger, profile, model, folder
        self._values = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
        self.num_io_tensors, self._calls = len(self._values), []

    def get_tensor_name(self, index):
        return list(self._values)[index]

    def get_tensor_dtype(self, name):
        return getattr(self._world.trt.DataType, TYPES[dtypes.name_of(self._values[name].dtype)])

    def get_tensor_mode(self, name):
        modes = self._world.trt.TensorIOMode
        return modes.INPUT if self._values[name].is_graph_input() else modes.OUTPUT

    streamable_weights_size = property(lambda self: self._world.streamable_bytes)

    @property
    def device_memory_size_v2(self):
        return self._activation_bytes(largest for _, _, largest in self._profile.values())

    def _activation_bytes(self, shapes):
        return sum(map(math.prod, shapes)) if self._world.activation_bytes is None else self._world.activation_bytes

    def create_engine_inspector(self):
        layers = [self._world.described(node) for node in self._model.graph if node.op_type == "MatMul"]
        return SimpleNamespace(get_engine_information=lambda format: json.dumps({"Layers": layers}))

    def create_execution_context(self, strategy):
        self._world.context = IExecutionContext(self)
        return self._world.context

    def _take_weight(self, name, address):
        """A view of the memory at `address` becomes the constant. PyTorch has no dtype for some weights."""
        value = self._values[name]
        self._world.weight_addresses.add(address)
        self._model.graph.inputs.remove(value)
        size = int(math.prod(value.shape) * value.dtype.itemsize)
        data = np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)
        is_packed = value.dtype.bitwidth < 8
        data = data if is_packed else data.view(value.dtype.numpy()).reshape(value.shape.numpy())
        value.const_value = (ir.PackedTensor if is_packed else ir.Tensor)(
            data, value.dtype, shape=value.shape, name=name
        )
        self._model.graph.register_initializer(value)

    @cached_property
    def _session(self):
        return self._session_of(self._model)

    def _session_of(self, model):
        model = model.clone()  # ONNX Runtime lacks the op that exists only in engines.
        _drop_prepasses(model.graph)
        lower(model, "onnx", [node for node in fused_nodes(model.graph) if node.op_type not in OPS])
        _expand_masks(model.graph)
        return session.create_session(model, self._folder)

    def _infer(self, feed, stream):
        self._calls.append({name: tuple(x.shape) for name, x in feed.items()})
        if faulty := self._world.fault(self._model, feed, self._calls):
            return session.run(self._session_of(faulty), feed)
        if (run_fused := self._world.run_fused) is None:
            return session.run(self._session, feed)
        return run_graph(self._model, self._folder, feed, lambda node, inputs: run_fused(node, inputs, stream))


def _drop_prepasses(graph):
    """An op's CPU kernel prepares for itself what those layers give its last inputs."""
    prepasses = [node for node in fused_nodes(graph) if node.op_type.endswith("Prepass")]
    for node in fused_nodes(graph):
        node.resize_inputs(sum(value is None or value.producer() not in prepasses for value in node.inputs))
    graph.remove(prepasses, safe=True)


def _expand_masks(graph):
    """TensorRT broadcasts an attention's mask over the queries and keys, and ONNX Runtime does not."""
    for node in [node for node in graph if node.op_type == "Attention" and len(node.inputs) > 3]:
        g = NodeWriter(f"{node.name}/mask")
        lengths = g("Concat", *(g("Shape", x, start=2, end=3) for x in node.inputs[:2]), axis=0)
        node.replace_input_with(3, g("Expand", node.inputs[3], lengths))
        graph.insert_before(node, g.nodes)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._shapes, self._addresses, self._memory = engine, {}, {}, -1

    def set_input_shape(self, name, shape):
        self._shapes[name] = shape
        return all(low <= size <= high for size, low, _, high in zip(shape, *self._engine._profile[name], strict=True))

    def get_tensor_shape(self, name):
        sizes = {
            str(axis): size
            for each, shape in self._shapes.items()
            for axis, size in zip(self._engine._values[each].shape, shape, strict=True)
        }
        if all(isinstance(axis, int) or axis.value in sizes for axis in self._engine._values[name].shape):
            return self._engine._world.trt.Dims([sizes.get(str(x), x) for x in self._engine._values[name].shape])
        dtypes = {each: to_torch_dtype(self._engine._values[each].dtype) for each in self._shapes}
        zeros = {each: torch.zeros(shape, dtype=dtypes[each]) for each, shape in self._shapes.items()}
        return self._engine._world.trt.Dims(session.run(self._engine._session, zeros)[name].shape)

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        if name.startswith(WEIGHT_PREFIX):
            self._engine._take_weight(name, address)
        return True

    def update_device_memory_size_for_shapes(self):
        return self._engine._activation_bytes(self._shapes.values())

    def set_device_memory(self, address, size):
        self._memory = size if address else -1

    def execute_async_v3(self, stream_handle):
        engine, shapes, addresses = self._engine, dict(self._shapes), dict(self._addresses)

        def at(name, shape):
            dtype = to_torch_dtype(engine._values[name].dtype)
            memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(addresses[name])
            return torch.frombuffer(memory, dtype=dtype).view(shape)

        def work():
            for name, x in engine._infer(
                {name: at(name, shape) for name, shape in shapes.items()}, stream_handle
            ).items():
                at(name, x.shape).copy_(x)

        if self._memory < self.update_device_memory_size_for_shapes():
            return False
        engine._world.queue(stream_handle, work, engine._model)
        return True
