"""A bundle on TensorRT: its newest engine, and small engines that are built in the same way."""

import shlex
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
import torch

from trt_attn.backends import devices, gpu_needs, memory
from trt_attn.backends.base import Backend, Unavailable
from trt_attn.backends.limits import Limits
from trt_attn.backends.profile import Profile
from trt_attn.backends.runner import Feed, Runner
from trt_attn.backends.split import Split, SplitRunner
from trt_attn.backends.tensorrt.attention_options import AttentionBuildOptions
from trt_attn.backends.tensorrt.builder import build_engine
from trt_attn.backends.tensorrt.pairs import joined_nodes
from trt_attn.backends.tensorrt.runner import EngineRunner, load_plans
from trt_attn.backends.tensorrt.toolchain import Toolchain, full_tensorrt, lacking_for_tensorrt
from trt_attn.errors import InputError
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.gpu_needs import GpuNeeds
from trt_attn.formats.schema import dynamic_dimensions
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
        path, config = self.engine
        with engines.mapped(path) as plans:
            options = config, str(path), self._cuda_graph, self.weight_budget
            weights = self.shared.stored(self.bundle, self.device)
            return load_plans(self._toolchain.trt, plans, self.device, *options, weights, self.shared.workspace)

    def open_piece(self, piece: ir.Model, feed: Feed, threads: int = 0) -> Runner:
        build_options, folder = AttentionBuildOptions.of(self.engine.config), self.bundle.path
        return build_runner(piece, fixed_profile(feed), self._toolchain, build_options, folder)

    @property
    def lowers_attention(self) -> bool:
        return super().lowers_attention or self.engine.config.attention != "plugin"

    def joins_pairs(self, piece: ir.Model) -> bool:
        assert self._toolchain.gpu is not None
        return AttentionBuildOptions.of(self.engine.config).joins_pairs and bool(
            joined_nodes(piece.graph, self._toolchain.gpu)
        )

    def gpu_needs(self, bounds: gpu_needs.Bounds) -> GpuNeeds:
        return gpu_needs.for_engine(self.bundle, self.bundle.shared_model.graph, self.engine, bounds)

    def too_large(self, dimensions: Mapping[str, int] | None = None) -> str | None:
        path, config = self.engine
        on_host = config.weight_streaming and memory.short_on(torch.device("cpu"), path.stat().st_size)
        return on_host or super().too_large(dimensions)

    def limits(self) -> Limits:
        return engine_limits(self.bundle, *self.engine)


def build_runner(
    model: ir.Model,
    profile: Profile,
    toolchain: Toolchain,
    build_options: AttentionBuildOptions,
    folder: Path = Path(),
    weight_streaming: bool = False,
) -> EngineRunner:
    """Build and load an engine for part of a model, whose weights are in `folder`. `model` is not modified."""
    assert toolchain.gpu is not None
    device = devices.cuda(toolchain.gpu.index)
    model = model.clone()
    build_options.prepare(model, toolchain.gpu)
    with torch.cuda.device(device):
        serialised = build_engine(model, folder, toolchain, profile, build_options.launcher, weight_streaming)
    return EngineRunner(toolchain.trt, serialised, device, build_options.launcher, weight_streaming)


def fixed_profile(feed: Feed) -> Profile:
    return {name: [list(tensor.shape)] * 3 for name, tensor in feed.items()}


def engine_limits(bundle: Bundle, engine: Path, config: engines.BuildConfig) -> Limits:
    """An engine's limits, whose remedy builds the same kind of engine. A choice by `--attention auto` is retimed."""
    command = ["trt-attn", "build", str(bundle.path)]
    build_options = AttentionBuildOptions.of(config)
    if engines.read_record(engine).timings is None:
        command += ["--attention", build_options.attention]
    if build_options.launcher in ("aot", "cupy"):
        command += ["--launcher", build_options.launcher]
    if config.weight_streaming:
        command += ["--weight-streaming"]
    if config.step_cache:
        command += ["--step-cache"]
    dynamic = dynamic_dimensions(bundle.manifest.inputs)
    ranges = {name: (low, high) for name, (low, _, high) in config.bounds.items() if name in dynamic}
    in_pixels = bundle.manifest.source.family is not None
    remedy = f"Run: {shlex.join(command)}"
    if bundle.manifest.source.ranges:  # One graph's ranges would not do for the bundle's others.
        remedy = "Build the bundle with a larger --size, --batch, --text-tokens or --frames, or with:"
    return Limits(ranges, bundle.manifest.patch, f"the engine {engine.name}", remedy, in_pixels)
