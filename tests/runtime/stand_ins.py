"""Engines, streams and a TensorRT runtime for a machine with no GPU. They show our calls' order, not the GPU's work."""

import ctypes
import json
import math
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace

import torch

from tests.plugins.cuda.stand_ins import pretend_gpu
from trt_attn.backends import choice
from trt_attn.backends.profile import bounds_for, profile_for
from trt_attn.backends.tensorrt.toolchain import Toolchain
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.ops import dtypes
from trt_attn.plugins.ort import session

VERSION, GPU = "11.4.0.1", "Interpreter (sm_80)"


def add_engine(folder, size="64..128", batch="1..2", text_tokens="1..16", frames=None, **changes):
    """The record is as `build` writes it. The engine's bytes are only its profile."""
    bundle = Bundle.open(folder)
    bounds = bounds_for(bundle, size, batch, text_tokens, frames)
    config = {"builder": "TensorRT", "version": VERSION, "gpu": GPU, "model": bundle.digest(), "trt_attn": "0.1.0"}
    config |= {"attention": "plugin", "launcher": "aot", "kernels": None, "weight_streaming": False, "bounds": bounds}
    profile = json.dumps(profile_for(bundle.manifest.inputs, bounds)).encode()
    return engines.save(bundle, profile, engines.BuildConfig(**config | changes))


class Cuda:
    """Takes the place of `torch.cuda`, with "device" memory on the host. `log` gets what is queued on each stream."""

    def __init__(self, monkeypatch):
        import_module("diffusers.models.transformers")  # Its annotations need the real classes.
        self.log, self.capturing = [], None
        self.current = self.stream(0)
        self.events = []
        event = SimpleNamespace(
            record=lambda stream: self.events.append(f"{stream.cuda_stream} records"),
            synchronize=lambda: self.events.append("the host waits"),
        )
        members = {
            "Stream": lambda device: self.stream("own"),
            "Event": lambda: event,
            "current_stream": lambda: self.current,
            "device": lambda device: nullcontext(),
            "CUDAGraph": SimpleNamespace,
            "graph": self._capture,
        }
        for name, member in members.items():
            monkeypatch.setattr(torch.cuda, name, member)
        monkeypatch.setattr(choice, "_cuda_device", lambda place: torch.device("cpu", 0))
        pretend_gpu(monkeypatch)

    def stream(self, handle):
        def wait_stream(other):
            self.log.append(f"{handle} waits for {other.cuda_stream}")

        def wait_event(_):
            self.events.append(f"{handle} waits")

        return SimpleNamespace(cuda_stream=handle, wait_stream=wait_stream, wait_event=wait_event)

    @contextmanager
    def _capture(self, graph, stream, capture_error_mode):
        self.capturing = []
        yield
        (work,), self.capturing = self.capturing, None
        graph.replay = lambda: (self.log.append("replay"), work())


def pretend_tensorrt(monkeypatch, cuda, folder):
    """Its context runs the bundle's graph in ONNX Runtime, on the addresses that it was given."""
    bundle = Bundle.open(folder)
    graph, specs = session.create_session(bundle.load_model(), bundle.path), bundle.manifest.inputs

    def at(address, shape, dtype):
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    class Context:
        def __init__(self, profile):
            self.profile, self.shapes, self.addresses = profile, {}, {}

        def set_input_shape(self, name, shape):
            self.shapes[name] = shape
            return all(low <= size <= high for size, low, _, high in zip(shape, *self.profile[name], strict=True))

        def set_tensor_address(self, name, address):
            self.addresses[name] = address
            return True

        def execute_async_v3(self, stream_handle):
            shapes, addresses = dict(self.shapes), dict(self.addresses)

            def work():
                feed = {x: at(addresses[x], shapes[x], dtypes.TORCH[spec.dtype]) for x, spec in specs.items()}
                sample = session.run(graph, feed)["sample"]
                at(addresses["sample"], sample.shape, sample.dtype).copy_(sample)

            if cuda.capturing is not None:
                cuda.capturing.append(work)
            else:
                cuda.log.append(f"run on {stream_handle}")
                work()
            return True

    def deserialize(buffer):
        context = trt.context = Context(json.loads(bytes(buffer)))
        trt.engine = SimpleNamespace(
            create_execution_context=lambda: context, get_weight_streaming_automatic_budget=lambda: 123
        )
        return trt.engine

    trt = SimpleNamespace(__name__="stand-in", __version__=VERSION, ILogger=object)
    trt.Runtime = lambda logger: SimpleNamespace(deserialize_cuda_engine=deserialize)
    monkeypatch.setattr(choice, "lacking_for_tensorrt", lambda: None)
    monkeypatch.setattr(choice, "full_tensorrt", lambda wanted_by, alternative, gpu: Toolchain(trt, gpu))
    return trt
