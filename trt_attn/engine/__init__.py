"""From a bundle to a TensorRT engine."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

import trt_attn
from trt_attn.backends import gpu_needs, gpu_plan, memory
from trt_attn.backends.limits import OPTIONS
from trt_attn.backends.profile import (
    Bounds,
    NamedRanges,
    bounds_for,
    default_ranges,
    named_bounds,
    profile_for,
    profile_of,
)
from trt_attn.backends.shared_weights import shared_weights
from trt_attn.backends.signature import check_module_profile
from trt_attn.backends.split import Split
from trt_attn.backends.tensorrt.attention_options import (
    ATTENTIONS,
    LAUNCHERS,
    AttentionBuildOptions,
    lowered_nodes,
    plugin_nodes,
)
from trt_attn.backends.tensorrt.backend import engine_limits
from trt_attn.backends.tensorrt.builder import build_engine
from trt_attn.backends.tensorrt.pairs import joined_nodes
from trt_attn.backends.tensorrt.toolchain import (
    Toolchain,
    best_toolchain,
    full_tensorrt,
    lacking_for_tensorrt,
    rtx_toolchain,
)
from trt_attn.engine import auto_attention
from trt_attn.engine.architectures import checked_archs
from trt_attn.engine.block_timing import time_blocks
from trt_attn.engine.gate import Gate
from trt_attn.engine.library_proof import proven_launcher
from trt_attn.errors import InputError, RequirementError, import_extra, one_of
from trt_attn.families.dimensions import with_derived
from trt_attn.formats import components, engines
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.gpu_needs import GpuNeeds
from trt_attn.formats.schema import TensorSpec, dynamic_dimensions
from trt_attn.ops import FlashAttention, FusedQKNormRope
from trt_attn.ops.lowering import NOTICE, check_promise, warn_of_lost_8_bits
from trt_attn.ops.nodes import fused_nodes
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.plugins.cuda import compiler
from trt_attn.sizes import parse_range, parse_size

log = logging.getLogger(__name__)

OWN_ATTENTION = "This engine uses TensorRT's own attention. %s"
_BUILDER_BYTES = 2_000_000_000  # of GPU memory, for timing tactics and blocks


class _Options(NamedTuple):
    attention: str
    launcher: str
    weight_streaming: bool
    step_cache: bool
    archs: list[str]


def build(
    bundle: AnyPath,
    *,
    size: str | int | None = None,
    batch: str | int | None = None,
    text_tokens: str | int | None = None,
    attention: str = "auto",
    launcher: str = "auto",
    frames: str | int | None = None,
    weight_streaming: bool = False,
    step_cache: bool = False,
    arch: str | Sequence[str] | None = None,
    range: NamedRanges = None,
) -> Path:
    """Build an engine for each graph of the bundle, or reuse one that matches in everything. Returns the first's path.

    A range that is left out is the one that suits the model's family. The text encoders' and the VAE's follow from the
    same options. `range` sets any other dynamic dimension by its name in the graph, like `height=64..256`, and may be
    a list or a dict.
    `attention` is `plugin` (our kernels), `native` (our norm + RoPE, TensorRT's attention) or `stock` (no plugins).
    `auto` times the choices that keep the bundle's promises, and takes the fastest.
    `launcher` is `library` (the C++ plugin library), `aot` (TensorRT launches our PTX) or `cupy` (Python does).
    `auto` takes the library once it has proved itself here, and otherwise `aot`, with a warning.
    `frames` is for video models. `weight_streaming` lets whoever loads the engine keep weights in host memory.
    `step_cache` builds the model in the three parts that `enable_cache` needs.
    `arch`, like `sm_89`, builds with TensorRT-RTX for those GPUs. A quantised layer that would run wider is an error.
    Wherever the engine can run, it is stored only once it has matched ONNX Runtime at its smallest, tuned and largest
    shapes. Raises TrtAttnError for a bad option, a promise that the engine could not keep, a GPU that is too small, a
    failed build or a wrong engine. The bundle's other engines are then unchanged; a stored one that fails its first
    check is removed.
    """
    opened = Bundle.open(bundle)
    one_of("attention", attention, ("auto", *ATTENTIONS))
    one_of("launcher", launcher, ("auto", *LAUNCHERS))
    if step_cache and opened.manifest.source.family is None:
        raise InputError(f"--step-cache is for a transformer's blocks, and {opened.path} is a module's. Leave it out.")
    if weight_streaming and any(graph.manifest.shares_weights for graph in opened.graphs()):
        raise InputError(
            f"The graphs of {opened.path} share their weights, which TensorRT cannot stream. "
            "Leave out --weight-streaming, and export with --quantize if they do not fit."
        )
    tuned = opened.manifest.tuned
    step_cache = step_cache or bool(tuned and tuned.skipping.cache_threshold)
    graphs = components.graphs(opened)
    bounds = _bounds_by_graph(opened, graphs, size, batch, text_tokens, frames, range)
    gpus = [arch] if isinstance(arch, str) else list(arch or ())
    toolchain = _toolchain(opened, attention, launcher, bool(gpus))
    if toolchain.gpu is None and opened.takes_sparsity:
        raise RequirementError(
            f"{opened.path} asks for sparse attention, which TensorRT-RTX does not have. Build it on a GPU with "
            "TensorRT and without --arch, or export it without --sparse-attention."
        )
    if toolchain.gpu is None:
        _check_rtx_has_ops(graphs)
    archs = {name: checked_archs(graph, toolchain, gpus) for name, graph in graphs.items()}
    if toolchain.gpu is None and not gpus:
        log.warning("Using TensorRT-RTX, because %s.", lacking_for_tensorrt())
    top_bounds = next(iter(bounds.values()))
    # Reusing every engine needs no room on the GPU, so this runs only before the first build.
    check_pipeline = cache(partial(_check_pipeline_fits, opened, top_bounds, size, toolchain, weight_streaming))
    paths = []
    for position, (name, graph) in enumerate(graphs.items(), 1):
        if len(graphs) > 1:
            log.info("%s (%d of %d)", name, position, len(graphs))
        is_main = _is_transformer(name)  # Only a transformer streams its weights, or has a step cache.
        options = _Options(attention, launcher, weight_streaming and is_main, step_cache and is_main, archs[name])
        paths.append(_build_graph(graph, bounds[name], toolchain, options, check_pipeline))
    return paths[0]


def _check_rtx_has_ops(graphs: Mapping[str, Bundle]) -> None:
    """Raises RequirementError before any graph is built, since the parser would fail only when it reaches that one."""
    for graph in graphs.values():
        for node in graph.shared_model.graph.all_nodes():
            if node.op_type == "NonZero":
                raise RequirementError(
                    f"TensorRT-RTX cannot build {graph.path}: the size of {node.name}'s result depends on values, as "
                    "in x[mask]. Build it on a GPU with TensorRT and without --arch, or use torch.where in the model."
                )


def _is_transformer(graph_name: str) -> bool:
    """False for a pipeline's text encoders and VAE. Whatever lies at the top of a bundle counts as its transformer."""
    return graph_name.startswith(components.TRANSFORMERS)


def _bounds_by_graph(
    bundle: Bundle,
    graphs: Mapping[str, Bundle],
    size: str | int | None,
    batch: str | int | None,
    text_tokens: str | int | None,
    frames: str | int | None,
    rules: NamedRanges,
) -> dict[str, dict[str, Bounds]]:
    """Each graph's bounds. Raises InputError for a missing or wrong range, before any graph is built."""
    given = {"size": size, "batch": batch, "text-tokens": text_tokens, "frames": frames}
    own_inputs = {
        f"{graph.path}/{name}": spec for graph in bundle.graphs() for name, spec in graph.manifest.inputs.items()
    }
    named = named_bounds(own_inputs, rules, [option for option, text in given.items() if text is not None])
    found = {}
    for name, graph in graphs.items():
        manifest = graph.manifest
        found[name] = bounds = bounds_for(graph, size, batch, text_tokens, frames)
        if _is_transformer(name):
            bounds |= {key: named[key] for key in dynamic_dimensions(manifest.inputs) if key in named}
        profile = profile_for(manifest.inputs, bounds)
        if not manifest.source.family:  # A family's own checks name the argument to change.
            check_module_profile(manifest, profile)
        if not (manifest.source.family or manifest.source.ranges) and size is None:
            _warn_of_pixel_defaults(manifest.inputs, bounds, named)
    return found


def _build_graph(
    opened: Bundle,
    bounds: Mapping[str, Bounds],
    toolchain: Toolchain,
    options: _Options,
    check_pipeline_fits: Callable[[], None],
) -> Path:
    """Build or reuse one graph's engine, and return its path."""
    manifest = opened.manifest
    attention, launcher, weight_streaming, step_cache, archs = options
    model = opened.load_model()
    opened.verify()
    split = Split.of(opened, model) if step_cache else None
    graphs = list(split.graphs.values()) if split else [model]
    local_arch = toolchain.gpu.arch if toolchain.gpu else None
    needs = gpu_needs.for_new_engine(opened, model.graph, bounds, local_arch, weight_streaming)

    @cache
    def check_fits() -> None:
        check_pipeline_fits()
        _check_fits(needs, toolchain)

    candidates = _candidates(model.graph, toolchain, attention, launcher)
    # Without timings, auto can only launch by aot, whose small tiles are likely slower than TensorRT's own kernels.
    untimed = "stock" if launcher == "auto" and "stock" in candidates else candidates[0]
    if candidates != ["stock"]:
        nodes = plugin_nodes(model.graph, candidates[0])
        if toolchain.gpu and "plugin" in candidates and launcher in ("auto", "library"):
            nodes += joined_nodes(model.graph, toolchain.gpu)
        launcher = proven_launcher(launcher, nodes, toolchain)
    build_options = {name: AttentionBuildOptions(name, None if name == "stock" else launcher) for name in candidates}

    facts: dict[str, Any] = toolchain.identity() | {"model": opened.digest(), "trt_attn": trt_attn.__version__}
    facts |= {"weight_streaming": bool(weight_streaming), "bounds": bounds}

    def measure() -> list[engines.BlockTiming]:
        check_fits()
        return time_blocks(opened, model, bounds, toolchain, [*build_options.values()])

    timings = None
    if len(candidates) > 1:
        timings = auto_attention.timings_for(opened, facts, candidates, launcher, measure)
    chosen = build_options[auto_attention.fastest(timings) if timings else untimed]
    if lowered := sum(chosen.prepare(part, toolchain.gpu) for part in graphs):
        log.info(NOTICE, lowered)
    if chosen.attention != "plugin" and manifest.expected_ops():
        ours = "Only QK-norm + RoPE runs our kernel." if chosen.launcher else "It contains none of our kernels."
        log.warning(OWN_ATTENTION, ours)
        warn_of_lost_8_bits((record.op for stage in manifest.stages for record in stage.ops), manifest.options.dtype)

    kernels = compiler.fingerprint() if chosen.launcher else None
    facts |= {"step_cache": True} if step_cache else {}  # Omitted when off, so other engines keep their names.
    facts |= {"archs": archs} if archs else {}
    config = engines.BuildConfig(**facts, **vars(chosen), kernels=kernels)
    path = engines.path_for(opened, config)
    gate = Gate(opened, toolchain, config, split)
    if (record := engines.stored(opened).get(path)) and record.config == config and engines.is_intact(path, record):
        log.info("Reusing %s: the model, options, TensorRT version and GPU all match.", path)
        if record.run is None:
            check_fits()
        engines.prefer(path, record, timings, record.run or gate.admit_stored(path))
        return path
    check_fits()
    memory.warn_if_short(manifest.weights_bytes, weight_streaming)
    settings = chosen.launcher, weight_streaming, archs, manifest.linears(), list(shared_weights(opened))
    plans, run = gate.admit_new(
        lambda: [
            build_engine(part, opened.path, toolchain, profile_of(part.graph, bounds), *settings) for part in graphs
        ]
    )
    engines.save(opened, plans, config, timings, run)
    _report_plugins(graphs)
    covered = engine_limits(opened, path, config).flags() or "its fixed shapes"
    log.info("Built %s (%.1f MB) for %s.", path, path.stat().st_size / 1e6, covered)
    return path


def _check_pipeline_fits(
    bundle: Bundle, bounds: Mapping[str, Bounds], size: str | int | None, toolchain: Toolchain, streams: bool
) -> None:
    """Raises RequirementError if the GPU could not hold the engines of all components at their largest shapes."""
    others = {name: part.bundle for name, part in components.components(bundle).items() if part.bundle is not bundle}
    if not others:
        return
    gpu = toolchain.gpu
    sizes = size or (bundle.manifest.source.ranges or default_ranges(bundle)).size
    _, largest = parse_range(sizes, parse_size, lambda end: end.width * end.height)
    needs = gpu_needs.for_new_engine(bundle, bundle.shared_model.graph, bounds, gpu.arch if gpu else None, streams)
    pipeline = gpu_needs.for_pipeline(list(bundle.path.glob("vae/config.json")), bundle, math.prod(largest), others)
    needs = needs.model_copy(update={"pipeline": pipeline, "ranges_set_by": "build"})
    plan = gpu_plan.plan(needs, memory.available_on_gpu(gpu.index), "This pipeline") if gpu else gpu_plan.least(needs)
    log.info("At its largest shapes the whole pipeline will need %s, by estimate.", plan)


def _check_fits(needs: GpuNeeds, toolchain: Toolchain) -> None:
    """Raises RequirementError if the GPU could not build the engine and run it at its largest shapes."""
    if gpu := toolchain.gpu:
        building = needs.model_copy(update={"builder": _BUILDER_BYTES, "ranges_set_by": "build"})
        gpu_plan.plan(building, memory.available_on_gpu(gpu.index), "This build")
    if needs.per_token:
        log.info("At its largest shapes the engine will need %s, by estimate.", gpu_plan.least(needs))


def _warn_of_pixel_defaults(
    inputs: Mapping[str, TensorSpec], bounds: Mapping[str, Bounds], named: Collection[str]
) -> None:
    """Warn of ranges taken from the default `--size`. A module's token counts as one pixel, so they rarely suit."""
    low, high = (with_derived({name: sizes[end] for name, sizes in bounds.items()}) for end in (0, -1))
    for name in dynamic_dimensions(inputs):
        source = "image_tokens" if name == "tokens" else name
        if OPTIONS.get(source) == "size" and name not in named and source not in named:
            log.warning(
                "%s takes its range from an image model's --size, which makes it %d..%d. Add: --range %s=LOW..HIGH",
                *(name, low[name], high[name], name),
            )


def _report_plugins(graphs: Sequence[ir.Model]) -> None:
    """Log the number of plugin layers. The builder has checked that every fused node of `graphs` became one."""
    counts = Counter(node.op_type for part in graphs for node in fused_nodes(part.graph))
    joined = counts[NormRopeAttention.__name__]  # Each stands for two of the bundle's ops.
    if counts:
        log.info("All %d fused ops became plugin layers.", counts.total() + joined)
    if joined:
        total = joined + counts[FusedQKNormRope.__name__]
        log.info("%d of %d QK-norm + RoPE ops run as one layer with their attention.", joined, total)


def _toolchain(bundle: Bundle, attention: str, launcher: str, for_archs: bool) -> Toolchain:
    """Choose TensorRT or TensorRT-RTX. Raises TrtAttnError for options that cannot be honoured."""
    options = bundle.manifest.options
    if options.portable:
        for precision in (options.precision, *options.block_precision.values()):
            check_promise(FlashAttention(precision=precision), options.dtype, "tensorrt", str(bundle.path))
    if attention == "stock" and launcher != "auto":
        raise InputError(
            f"--launcher {launcher} is for plugins, and --attention stock has none. Leave one of them out."
        )
    if for_archs and (attention in ("plugin", "native") or launcher != "auto"):
        raise InputError("--arch builds with TensorRT-RTX, which has no plugins. Leave out --attention and --launcher.")
    if attention != "plugin" and launcher not in ("library", "cupy"):
        return rtx_toolchain() if for_archs else best_toolchain()
    flag = "--attention plugin" if attention == "plugin" else f"--launcher {launcher}"
    if options.portable:
        raise InputError(f"{flag} needs the fused ops, but {bundle.path} is portable. Export without --portable.")
    toolchain = full_tensorrt(flag, "Leave that option out to build with TensorRT-RTX.")
    if launcher == "cupy":
        import_extra("cupy", "cupy-cuda13x")
    return toolchain


def _candidates(graph: ir.Graph, toolchain: Toolchain, attention: str, launcher: str) -> list[str]:
    """The choices of attention to consider. A choice that leaves no plugin is `stock`, whatever was asked."""
    if toolchain.gpu is None:
        return ["stock"]
    if attention == "auto":
        return auto_attention.candidates(graph, toolchain.gpu, launcher)
    return ["stock" if lowered_nodes(graph, attention) == fused_nodes(graph) else attention]
