"""Engines, streams and a TensorRT runtime for a machine with no GPU. They show our calls' order, not the GPU's work."""

import json
import sys
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace

import torch

from tests.backends.stand_in_tensorrt import World
from tests.plugins.cuda.stand_ins import pretend_gpu
from tests.plugins.tensorrt import bindings
from trt_attn.backends import devices, memory, timing
from trt_attn.backends.profile import bounds_for, profile_for
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle

VERSION, GPU = "11.4.0.1", "Interpreter (sm_80)"


def add_engine(folder, size="64..128", batch="1..2", text_tokens="1..16", frames=None, **changes):
    """The record is as `build` writes it. The engine's bytes are only its profile."""
    bundle = Bundle.open(folder)
    bounds = bounds_for(bundle, size, batch, text_tokens, frames)
    config = {"builder": "TensorRT", "version": VERSION, "gpu": GPU, "model": bundle.digest(), "trt_attn": "0.1.0"}
    config |= {"attention": "plugin", "launcher": "aot", "kernels": None, "weight_streaming": False, "bounds": bounds}
    profile = json.dumps(profile_for(bundle.manifest.inputs, bounds)).encode()
    return engines.save(bundle, [profile], engines.BuildConfig(**config | changes))


class Cuda:
    """Takes the place of `torch.cuda`, with "device" memory on the host. `log` gets what is queued on each stream."""

    def __init__(self, monkeypatch, real_driver=False):
        if not real_driver:
            import_module("diffusers.models.transformers")  # Its annotations need the real classes.
            pretend_gpu(monkeypatch)
        self.log, self.capturing, self._timed = [], None, None
        self.computes = lambda model: True
        self.seconds = lambda model: 1e-6 * len(model.graph)  # The fewest nodes win, unless a test says otherwise.
        self.current = self.stream(0)
        self.events = []
        self.free_bytes = self.total_bytes = 80 * 10**9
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
        monkeypatch.setattr(devices, "gpu_index", lambda place: 0)
        monkeypatch.setattr(devices, "cuda", lambda index: torch.device("cpu", 0))
        monkeypatch.setattr(memory, "on_gpu", lambda index: memory.GpuMemory(self.free_bytes, self.total_bytes))
        monkeypatch.setattr(timing, "cuda_event_timer", lambda device: self._time)

    def queue(self, stream, work, model):
        if self._timed is not None:
            self._timed.append(model)
        elif self.capturing is not None:
            self.capturing.append(work)
        else:
            self.log.append(f"run on {stream}")
            if self.computes(model):
                work()

    def _time(self, work):
        """The test's `seconds` for the graph that the work would run."""
        self._timed = []
        work()
        (model,), self._timed = self._timed, None
        return self.seconds(model)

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


def pretend_tensorrt(monkeypatch, cuda, folder=None, run_fused=None):
    """Makes `import tensorrt` give the real bindings with a stand-in builder and runtime. Returns their `World`.

    Engines from `add_engine` run the graph of the bundle in `folder`.
    """
    for name, module in bindings.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    world = World(trt := sys.modules["tensorrt"], cuda.queue, folder, run_fused)
    for name, member in (world.members() | {"__version__": VERSION}).items():
        monkeypatch.setattr(trt, name, member)
    return world
