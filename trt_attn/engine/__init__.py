"""From a bundle to a TensorRT engine."""

import logging
from pathlib import Path

import trt_attn
from trt_attn.backends import memory
from trt_attn.backends.limits import options_for
from trt_attn.backends.profile import bounds_for, profile_for
from trt_attn.backends.tensorrt.builder import build_engine, prepare
from trt_attn.backends.tensorrt.toolchain import best_toolchain, full_tensorrt, lacking_for_tensorrt
from trt_attn.errors import InputError, import_extra, one_of
from trt_attn.formats import engines
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.ops import FlashAttention
from trt_attn.ops.lowering import NOTICE, check_promise
from trt_attn.ops.nodes import fused_nodes
from trt_attn.plugins.cuda import compiler

log = logging.getLogger(__name__)


def build(
    bundle: AnyPath,
    *,
    size: str | int | None = None,
    batch: str | int | None = None,
    text_tokens: str | int | None = None,
    attention: str | None = None,
    launcher: str = "aot",
    frames: str | int | None = None,
    weight_streaming: bool = False,
) -> Path:
    """Build an engine for those ranges into the bundle, or reuse one that matches in everything. Returns its path.

    A range that is left out is the one that suits the model's family.
    `attention` is `plugin` or `native` (TensorRT's own); by default `plugin` wherever that is possible.
    `launcher` is `aot`, for an engine that needs no Python, or `cupy`. `frames` is for video models.
    `weight_streaming` lets whoever loads the engine keep some of its weights in host memory.
    """
    opened = Bundle.open(bundle)
    manifest, options = opened.manifest, opened.manifest.options
    one_of("attention", attention or "plugin", ("plugin", "native"))
    one_of("launcher", launcher, ("aot", "cupy"))
    bounds = bounds_for(opened, size, batch, text_tokens, frames)
    profile = profile_for(manifest.inputs, bounds)
    if attention == "plugin" or launcher == "cupy":
        flag = "--attention plugin" if attention == "plugin" else "--launcher cupy"
        if options.portable:
            raise InputError(f"{flag} needs the fused ops, but {opened.path} is portable. Export without --portable.")
        toolchain = full_tensorrt(flag, "Leave that option out to build with TensorRT-RTX.")
    else:
        toolchain = best_toolchain()
    if launcher == "cupy":
        import_extra("cupy", "cupy-cuda13x")
    if options.portable:
        for precision in (options.precision, *options.block_precision.values()):
            check_promise(FlashAttention(precision=precision), options.dtype, "tensorrt", str(opened.path))

    model = opened.load_model()
    opened.verify()
    native = attention == "native" or options.portable or toolchain.gpu is None
    if lowered := prepare(model, toolchain, native, aot=launcher == "aot"):
        log.info(NOTICE, lowered)
    has_plugins = bool(fused_nodes(model.graph))
    if toolchain.gpu is None:
        log.warning("Using TensorRT-RTX, because %s.", lacking_for_tensorrt())
    if native:
        ours = "Only QK-norm + RoPE runs our kernel." if has_plugins else "It contains none of our kernels."
        log.warning("This engine uses TensorRT's own attention. %s", ours)

    config = engines.BuildConfig(
        **toolchain.identity(),
        model=opened.digest(),
        trt_attn=trt_attn.__version__,
        attention="native" if native else "plugin",
        launcher=("cupy" if launcher == "cupy" else "aot") if has_plugins else None,
        kernels=compiler.fingerprint() if has_plugins else None,
        weight_streaming=bool(weight_streaming),
        bounds=bounds,
    )
    path = engines.path_for(opened, config)
    if (record := engines.stored(opened).get(path)) and record.config == config:
        log.info("Reusing %s: the model, options, TensorRT version and GPU all match.", path)
        engines.prefer(path)
        return path
    memory.warn_if_short(manifest.weights_bytes, weight_streaming)
    engines.save(opened, build_engine(model, opened.path, toolchain, profile, weight_streaming), config)
    covered = " ".join(f"--{option} {text}" for option, text in options_for(bounds, manifest.patch).items())
    log.info("Built %s (%.1f MB) for %s.", path, path.stat().st_size / 1e6, covered)
    return path
