"""A bundle on TensorRT: its newest engine, and small engines that are built in the same way."""

import shlex
from pathlib import Path

import onnx_ir as ir
import torch

from trt_attn.backends import devices, memory
from trt_attn.backends.base import Backend, Unavailable
from trt_attn.backends.limits import Limits
from trt_attn.backends.profile import Profile
from trt_attn.backends.runner import Feed, Runner, Workspace
from trt_attn.backends.split import Split, SplitRunner
from trt_attn.backends.tensorrt.arrangement import Arrangement
from trt_attn.backends.tensorrt.builder import build_engine
from trt_attn.backends.tensorrt.pairs import joined_nodes
from trt_attn.backends.tensorrt.runner import EngineRunner
from trt_attn.backends.tensorrt.toolchain import Toolchain, full_tensorrt, lacking_for_tensorrt
from trt_attn.errors import InputError
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.plugins.cuda import device as driver


class TensorRT(Backend):
    name = "tensorrt"

    def __init__(self, bundle: Bundle, place: torch.device | None = None, cuda_graph: bool = False) -> None:
        index = devices.gpu_index(place)
        if reason := lacking_for_tensorrt():
            raise Unavailable(reason)
        super().__init__(bundle, devices.cuda(index))
        self._toolchain = full_tensorrt("The tensorrt backend", "", driver.gpus()[index])
        identity = self._toolchain.identity()
        if (engine := engines.newest(bundle, lambda config: config.matches(identity))) is None:
            raise Unavailable(
                f"the bundle has no engine of this model for TensorRT {identity['version']} and {identity['gpu']} "
                f"(trt-attn build {shlex.quote(str(bundle.path))})"
            )
        if cuda_graph and engine.config.launcher == "cupy":
            raise InputError(
                f"cuda_graph needs embedded kernels, but {engine.path} has --launcher cupy. Build without it."
            )
        self.engine, self.bounds, self._cuda_graph = engine, engine.config.bounds, cuda_graph
        self._timing_cache = bytearray()  # Blocks are alike, so only the first of each kind has to time its tactics.

    def open(self, model: ir.Model, threads: int = 0) -> Runner:
        if self.engine.config.step_cache:
            return self.open_split(Split.of(self.bundle, model))
        return self._load()[0]

    def open_split(self, split: Split) -> SplitRunner:
        return SplitRunner(split, self._load())

    def why_unsplittable(self) -> str | None:
        if self.engine.config.step_cache:
            return None
        path, config = self.engine
        limits = engine_limits(self.bundle, path, config.model_copy(update={"step_cache": True}))
        return f"{path} was built without --step-cache. {limits.remedy} {limits.flags()}, and load the bundle again"

    def _load(self) -> list[EngineRunner]:
        """A runner for each TensorRT plan in the engine's file. They run in turn, so their activations share memory."""
        path, config = self.engine
        options = config.launcher, config.weight_streaming, self._cuda_graph, str(path), Workspace()
        with engines.mapped(path) as plans:
            return [EngineRunner(self._toolchain.trt, each, self.device, *options) for each in plans]

    def open_piece(self, piece: ir.Model, feed: Feed, threads: int = 0) -> Runner:
        arrangement, folder = Arrangement.of(self.engine.config), self.bundle.path
        return build_runner(piece, fixed_profile(feed), self._toolchain, arrangement, folder, self._timing_cache)

    def joins_pairs(self, piece: ir.Model) -> bool:
        assert self._toolchain.gpu is not None
        return Arrangement.of(self.engine.config).joins_pairs and bool(joined_nodes(piece.graph, self._toolchain.gpu))

    def too_large(self) -> str | None:
        path, config = self.engine
        return memory.short_on(torch.device("cpu") if config.weight_streaming else self.device, path.stat().st_size)

    def limits(self) -> Limits:
        return engine_limits(self.bundle, *self.engine)


def build_runner(
    model: ir.Model,
    profile: Profile,
    toolchain: Toolchain,
    arrangement: Arrangement,
    folder: Path = Path(),
    timing_cache: bytearray | None = None,
) -> EngineRunner:
    """Build and load a small graph, whose weights are in `folder`. The model is left as it is."""
    assert toolchain.gpu is not None
    device, model = devices.cuda(toolchain.gpu.index), model.clone()
    arrangement.prepare(model, toolchain.gpu)
    with torch.cuda.device(device):
        serialised = build_engine(model, folder, toolchain, profile, arrangement.launcher, timing_cache=timing_cache)
    return EngineRunner(toolchain.trt, serialised, device, arrangement.launcher)


def fixed_profile(feed: Feed) -> Profile:
    return {name: [list(tensor.shape)] * 3 for name, tensor in feed.items()}


def engine_limits(bundle: Bundle, engine: Path, config: engines.BuildConfig) -> Limits:
    """Its remedy builds the same kind of engine again. What `--attention auto` chose is timed anew."""
    command, arrangement = ["trt-attn", "build", str(bundle.path)], Arrangement.of(config)
    if engines.read_record(engine).timings is None:
        command += ["--attention", arrangement.attention]
    if arrangement.launcher in ("aot", "cupy"):
        command += ["--launcher", arrangement.launcher]
    if config.weight_streaming:
        command += ["--weight-streaming"]
    if config.step_cache:
        command += ["--step-cache"]
    dynamic = {name for spec in bundle.manifest.inputs.values() for name in spec.dynamic}
    ranges = {name: (low, high) for name, (low, _, high) in config.bounds.items() if name in dynamic}
    in_pixels = bundle.manifest.source.family is not None
    return Limits(ranges, bundle.manifest.patch, f"the engine {engine.name}", f"Run: {shlex.join(command)}", in_pixels)
