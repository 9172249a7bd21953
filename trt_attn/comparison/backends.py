"""Runs a bundle's graph, whole or in pieces, through Polygraphy's runners."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from cuda.pathfinder import load_nvidia_dynamic_lib
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.comparator import Comparator
from torch import Tensor

from trt_attn.backends import memory
from trt_attn.backends.tensorrt.builder import build_engine, logger_for, prepare
from trt_attn.backends.tensorrt.toolchain import full_tensorrt, lacking_for_tensorrt
from trt_attn.errors import InputError, RequirementError, one_of
from trt_attn.formats import engines
from trt_attn.formats.bundle import KERNELS, Bundle
from trt_attn.plugins import tensorrt as plugins
from trt_attn.plugins.cuda import device
from trt_attn.plugins.ort import cuda_kernels, session

BACKENDS = ("ort-cpu", "ort-cuda", "tensorrt")

Feed = Mapping[str, Tensor]


class Backend(ABC):
    name: str
    has_threads = False  # whether a run can be given a thread count
    bounds: Mapping[str, Sequence[int]] = {}  # the smallest and largest value of each dimension that has limits

    @abstractmethod
    def runner(self, piece: ir.Model, feed: Feed, threads: int = 0) -> Any:
        """For inputs with the shapes of `feed`."""

    @abstractmethod
    def whole_runner(self, model: ir.Model, threads: int = 0) -> Any:
        """For what ships: the unmodified graph, or its engine."""

    def too_large(self) -> str | None:
        """Why the whole model does not fit this machine, if it does not."""
        return None

    def run(self, piece: ir.Model, feeds: Sequence[Feed], threads: int = 0) -> list[Feed]:
        """The feeds have equal shapes."""
        feeds = [{str(value.name): feed[str(value.name)] for value in piece.graph.inputs} for feed in feeds]
        return _run(self.runner(piece, feeds[0], threads), feeds)

    def run_whole(self, model: ir.Model, feeds: Sequence[Feed], threads: int = 0) -> list[Feed]:
        return _run(self.whole_runner(model, threads), feeds)


def _run(runner: Any, feeds: Sequence[Feed]) -> list[Feed]:
    results = Comparator.run([runner], [{name: x.contiguous() for name, x in feed.items()} for feed in feeds])
    # The outputs may lie in the runner's buffers, and would keep all its memory alive.
    return [{name: x.clone() for name, x in each.items()} for each in results[runner.name]]


def open_backend(name: str | None, bundle: Bundle) -> Backend:
    """By default TensorRT, if it can run here."""
    name = name or ("ort-cpu" if lacking_for_tensorrt() else "tensorrt")
    one_of("backend", name, BACKENDS)
    return TensorRT(bundle) if name == "tensorrt" else Ort(name, bundle)


class OrtRunner(OnnxrtRunner):
    """Polygraphy's own fails on bf16."""

    def infer_impl(self, feed_dict: Feed) -> dict[str, Tensor]:
        start = time.perf_counter()
        outputs = session.run(self.sess, feed_dict)
        self.inference_time = time.perf_counter() - start
        return outputs


class Ort(Backend):
    def __init__(self, name: str, bundle: Bundle) -> None:
        self.name, self.bundle, self.has_threads = name, bundle, name == "ort-cpu"
        self.provider = session.CPU if name == "ort-cpu" else session.CUDA
        if self.provider == session.CUDA and not device.gpus():
            raise RequirementError("--backend ort-cuda needs an NVIDIA GPU, and none was found. Use --backend ort-cpu.")
        self.kernels = None
        if self.provider == session.CUDA:  # Kernels stored in the bundle are what ships, so those are what is checked.
            arch = device.current_gpu().arch
            self.kernels = cuda_kernels.Available(lambda: bundle.load_model().graph, bundle.path / KERNELS, arch)

    def runner(self, piece: ir.Model, feed: Feed, threads: int = 0) -> Any:
        def create() -> Any:  # The runner then frees the session as soon as it has run.
            kernels = self.kernels.folder if self.kernels else None
            return session.create_session(piece, self.bundle.path, self.provider, threads, kernels)

        return OrtRunner(create, self.name)

    def whole_runner(self, model: ir.Model, threads: int = 0) -> Any:
        return self.runner(model, {}, threads)

    def too_large(self) -> str | None:
        manifest = self.bundle.manifest
        if self.provider == session.CUDA:
            return _short_of_gpu_memory(manifest.weights_bytes)
        # The CPU provider maps the file, and holds an fp32 copy of the weights and another packed for its matmul.
        needed = manifest.weights_bytes * (2 if manifest.options.dtype == "fp32" else 5)
        return _short_of("memory", needed, memory.available_memory())


class TensorRT(Backend):
    """The whole model runs as the bundle's newest engine, and each piece as an engine built in the same way."""

    name = "tensorrt"

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.toolchain = full_tensorrt("--backend tensorrt", "Use --backend ort-cpu.")
        identity = self.toolchain.identity()
        if (found := engines.newest(bundle, lambda config: config.matches(identity))) is None:
            raise InputError(f"{bundle.path} has no engine for this model, GPU and TensorRT. Run trt-attn build first.")
        self.engine, self.config = found
        self.timings = bytearray()  # Blocks are alike, so only the first of each kind has to time its tactics.
        _show_cuda_runtime_to_polygraphy()
        self.bounds = self.config.bounds
        self.runtime = self.toolchain.trt.Runtime(logger_for(self.toolchain.trt))  # It must outlive the engines.

    def runner(self, piece: ir.Model, feed: Feed, threads: int = 0) -> Any:
        piece = piece.clone()
        prepare(piece, self.toolchain, self.config.attention == "native", aot=self.config.launcher != "cupy")
        profile = {name: [list(tensor.shape)] * 3 for name, tensor in feed.items()}
        return self._runner(build_engine(piece, self.bundle.path, self.toolchain, profile, timings=self.timings))

    def whole_runner(self, model: ir.Model, threads: int = 0) -> Any:
        if self.config.launcher == "cupy":
            plugins.register()
        return self._runner(self.engine.read_bytes(), self.config.weight_streaming)

    def too_large(self) -> str | None:
        size = self.engine.stat().st_size
        on_gpu = None if self.config.weight_streaming else _short_of_gpu_memory(size)
        return on_gpu or _short_of("memory", size, memory.available_memory())

    def _runner(self, serialised: Any, streaming: bool = False) -> Any:
        from polygraphy.backend.trt import TrtRunner

        if (engine := self.runtime.deserialize_cuda_engine(serialised)) is None:
            errors = logger_for(self.toolchain.trt).errors
            raise RequirementError(f"TensorRT cannot load an engine: {errors[-1:]}. Build it again.")
        # By default it would reserve memory for the profile's largest call. A budget of -1 is automatic.
        budget = -1 if streaming else None
        return TrtRunner(engine, self.name, allocation_strategy="runtime", weight_streaming_budget=budget)


def _short_of(what: str, needed: int, free: int) -> str | None:
    if needed <= free:
        return None
    return f"it needs about {needed / 2**30:.1f} GiB of {what}, and {free / 2**30:.1f} GiB is free"


def _short_of_gpu_memory(needed: int) -> str | None:
    return _short_of("GPU memory", needed, torch.cuda.mem_get_info()[0]) if torch.cuda.is_available() else None


def _show_cuda_runtime_to_polygraphy() -> None:
    """Polygraphy searches this variable, but not the folder where the CUDA 13 wheel puts libcudart."""
    folder = str(Path(load_nvidia_dynamic_lib("cudart").abs_path).parent)
    if folder not in (searched := os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [*searched, folder]))
