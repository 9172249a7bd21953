"""From an ONNX graph to a serialised engine. TensorRT and TensorRT-RTX share this interface."""

import logging
import signal
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trt_attn import progress
from trt_attn.backends.profile import Profile
from trt_attn.backends.tensorrt import gemm_types, timing_cache
from trt_attn.backends.tensorrt.logger import logger_for
from trt_attn.backends.tensorrt.passes import optimized
from trt_attn.backends.tensorrt.shape_checks import tie_token_axes
from trt_attn.backends.tensorrt.toolchain import Toolchain
from trt_attn.backends.tensorrt.wide_attention import widen_attention
from trt_attn.errors import RequirementError
from trt_attn.formats.bundle import GRAPH
from trt_attn.formats.manifest import LinearRecord
from trt_attn.ops.nodes import fused_nodes
from trt_attn.plugins import tensorrt as plugins
from trt_attn.plugins.tensorrt import library

log = logging.getLogger(__name__)


def load_plugins(launcher: str | None) -> None:
    if launcher == "library":
        library.load()
    elif launcher:
        plugins.register()


def build_engine(
    model: ir.Model,
    folder: Path,
    toolchain: Toolchain,
    profile: Profile,
    launcher: str | None = None,
    weight_streaming: bool = False,
    archs: Sequence[str] = (),
    linears: Sequence[LinearRecord] = (),
    shared: Collection[str] = (),
) -> Any:
    """Build a model that was prepared for `launcher`, and whose weights are in `folder`. Returns a buffer.

    `archs` are TensorRT-RTX's target GPUs. Each of `linears` in this graph must become a GEMM in its quantised format.
    The weights that `shared` names become inputs of the engine.
    """
    model = optimized(model, profile, shared)
    trt = toolchain.trt
    load_plugins(launcher)
    logger, builder = logger_for(trt), toolchain.builder
    network, _parser = _parsed(model, folder, toolchain)

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # It is on by default, and TF32 is not fp32.
    if config.get_flag(trt.BuilderFlag.TF32) and network.get_output(0).dtype == trt.float32:
        raise RequirementError(f"{toolchain.name} cannot turn TF32 off, so fp32 would not be fp32. Use a 16-bit dtype.")
    if weight_streaming:
        config.set_flag(trt.BuilderFlag.WEIGHT_STREAMING)
    if launcher == "library":
        config.plugins_to_serialize = [plugins.library_path()]
    if archs:
        config.num_compute_capabilities = len(archs)
        for index, arch in enumerate(archs):
            config.set_compute_capability(getattr(trt.ComputeCapability, arch.replace("sm_", "SM")), index)
    if linears := gemm_types.live_linears(linears, model.graph):
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    shapes = builder.create_optimization_profile()
    for name, bounds in profile.items():
        shapes.set_shape(name, *bounds)
    config.add_optimization_profile(shapes)

    def build() -> Any:
        with (
            timing_cache.attached(config, toolchain),
            _monitor(trt, f"Building with {toolchain.name}") as config.progress_monitor,
        ):
            logger.errors.clear()
            logger.layers.clear()
            return builder.build_serialized_network(network, config)

    if (engine := build()) is None and toolchain.gpu is None and _lacks_attention_kernel(logger.errors):
        log.warning(
            "%s has no fused attention kernel for this model at these sizes, so it uses separate products in fp32, "
            "which are slower and hold the whole score matrix. A larger --size may have a kernel.",
            toolchain.name,
        )
        widen_attention(model)
        network, _parser = _parsed(model, folder, toolchain)
        engine = build()
    if engine is None:
        out_of_memory = any("memory" in error.lower() for error in logger.errors)
        advice = (
            "Try a smaller --size or --batch, or --weight-streaming."
            if out_of_memory
            else "--debug shows its whole log."
        )
        if toolchain.gpu and _lacks_attention_kernel(logger.errors):
            advice = "It has no attention kernel for this model at these sizes. Build with --attention plugin."
        raise RequirementError(f"{toolchain.name} could not build the engine: {logger.cause} {advice}")
    if linears:
        if toolchain.gpu:
            kernels = gemm_types.inspected_kernels(trt, logger, engine, launcher == "library")
        else:
            kernels = gemm_types.logged_kernels(logger.layers)
        gemm_types.prove(linears, model.graph, kernels, toolchain.name)
    return engine


def _parsed(model: ir.Model, folder: Path, toolchain: Toolchain) -> tuple[Any, Any]:
    """The network, and its parser, which owns the weights and so must outlive the build."""
    trt = toolchain.trt
    network = toolchain.builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger_for(trt))
    with progress.task("Parsing the graph"), _interrupts_held():
        parsed = parser.parse(ir.to_proto(model).SerializeToString(), str(folder.resolve() / GRAPH))
    if not parsed:
        raise RequirementError(f"{toolchain.name} cannot parse the graph: {parser.get_error(0)}")
    expected = [str(node.name) for node in fused_nodes(model.graph)]
    verify_plugin_layers(expected, (layer for layer in network if layer.type == trt.LayerType.PLUGIN_V3))
    tie_token_axes(trt, network)
    return network, parser


def _lacks_attention_kernel(errors: Iterable[str]) -> bool:
    """Whether the errors report no fused attention kernel, as with very few heads and tokens. Only a build can tell."""
    return any("decomposable" in error for error in errors)


def verify_plugin_layers(nodes: list[str], plugin_layers: Iterable[Any]) -> None:
    """Raise RequirementError unless every node became a plugin layer. The parser names each layer after its node."""
    layers = {layer.name for layer in plugin_layers}
    if missing := [name for name in nodes if name not in layers]:
        raise RequirementError(
            f"Only {len(nodes) - len(missing)} of {len(nodes)} fused ops became plugin layers; {missing[0]} did not. "
            "Use TensorRT 11.3 or later."
        )


@contextmanager
def _interrupts_held() -> Iterator[list[int]]:
    """Collect signals in a list, and deliver the first on exit, because TensorRT swallows what its callbacks raise."""
    held: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    numbers = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, lambda number, _: held.append(number)) for number in numbers}
    try:
        yield held
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])


@contextmanager
def _monitor(trt: Any, description: str) -> Iterator[Any]:
    """Shows the outermost phase of the build, and cancels it after an interrupt."""

    class Monitor(trt.IProgressMonitor):
        def __init__(self, advance: Callable[[float], None]) -> None:
            super().__init__()
            self.advance, self.phase, self.steps, self.done = advance, "", 1, 0.0

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            if not parent:
                self.phase, self.steps = phase, max(steps, 1)

        def step_complete(self, phase: str, step: int) -> bool:
            if phase == self.phase:
                self.advance((step + 1) / self.steps - self.done)
                self.done = (step + 1) / self.steps
            return not interrupts

        def phase_finish(self, phase: str) -> None:
            pass

    with progress.task(description, 1) as advance, _interrupts_held() as interrupts:
        monitor = Monitor(advance)
        yield monitor
