"""Which backend runs a bundle."""

import logging
import shlex
from pathlib import Path

import torch

from trt_attn.backends.limits import Limits
from trt_attn.backends.ort import OrtCpu, OrtCuda
from trt_attn.backends.runner import Runner
from trt_attn.backends.signature import Signature
from trt_attn.backends.tensorrt.runner import TensorRT
from trt_attn.backends.tensorrt.toolchain import full_tensorrt, lacking_for_tensorrt
from trt_attn.errors import InputError, RequirementError, one_of
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.plugins.cuda import device as gpu
from trt_attn.plugins.ort import session

log = logging.getLogger(__name__)

BACKENDS = ("tensorrt", "ort-cuda", "ort-cpu")  # best first


class _Unavailable(Exception):
    """Something that a backend needs is absent. A backend that is present and fails is an error instead."""


def open_runner(
    bundle: Bundle, backend: str | None = None, device: str | int | torch.device | None = None, cuda_graph: bool = False
) -> Runner:
    """The named backend, or else the best that can run here. Says which, and why not a better one."""
    one_of("backend", backend or BACKENDS[0], BACKENDS)
    if cuda_graph and backend not in (None, "tensorrt"):
        raise InputError(f"cuda_graph is for the tensorrt backend, not {backend}. Leave one of the two out.")
    place = _parse_device(device)
    model = bundle.load_model()
    signature = Signature.of(bundle, model.graph)

    def start(name: str) -> Runner:
        if name == "ort-cpu":
            if place and place.type != "cpu":
                raise _Unavailable(f"the device is {place}")
            return OrtCpu(bundle, model, signature)
        cuda = _cuda_device(place)
        with torch.cuda.device(cuda):
            if name == "tensorrt":
                return _tensorrt(bundle, signature, cuda, cuda_graph)
            if reason := session.lacking_for_cuda():
                raise _Unavailable(f"ONNX Runtime lacks its CUDA provider ({reason})")
            return OrtCuda(bundle, model, signature, cuda)

    passed_over: dict[str, list[str]] = {}
    for name in ["tensorrt"] if cuda_graph else [backend] if backend else BACKENDS:
        try:
            runner = start(name)
        except _Unavailable as reason:
            passed_over.setdefault(str(reason), []).append(name)
            continue
        # Python shows only warnings unless logging is set up, and a slower backend must not go unseen.
        level = logging.WARNING if passed_over and not (place and place.type == "cpu") else logging.INFO
        log.log(level, "Running %s on %s (%s).%s", bundle.path, name, runner.device, _reasons(passed_over))
        return runner
    raise RequirementError(f"{_reasons(passed_over).strip()} `trt-attn doctor` shows what runs here.")


def _reasons(passed_over: dict[str, list[str]]) -> str:
    return "".join(f" Cannot use {' or '.join(names)}: {reason}." for reason, names in passed_over.items())


def _parse_device(device: str | int | torch.device | None) -> torch.device | None:
    if device is None:
        return None
    try:
        place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"Cannot read the device {device!r}; use cpu, cuda or cuda:N.") from error
    one_of("device", place.type, ("cpu", "cuda"))
    return place


def _cuda_device(place: torch.device | None) -> torch.device:
    if place and place.type == "cpu":
        raise _Unavailable("the device is cpu")
    if not gpu.gpus():
        raise _Unavailable("no NVIDIA GPU was found")
    if not torch.cuda.is_available():
        raise _Unavailable("this PyTorch has no CUDA (install a CUDA build of it)")
    index = torch.cuda.current_device() if place is None or place.index is None else place.index
    if index >= len(gpu.gpus()):
        raise InputError(f"There is no cuda:{index}; use cuda:0 to cuda:{len(gpu.gpus()) - 1}.")
    return torch.device("cuda", index)


def _tensorrt(bundle: Bundle, signature: Signature, device: torch.device, cuda_graph: bool) -> Runner:
    if reason := lacking_for_tensorrt():
        raise _Unavailable(reason)
    toolchain = full_tensorrt("The tensorrt backend", "", gpu.gpus()[device.index])
    identity = toolchain.identity()
    if (found := engines.newest(bundle, lambda config: config.matches(identity))) is None:
        raise _Unavailable(
            f"the bundle has no engine of this model for TensorRT {identity['version']} and {identity['gpu']} "
            f"(trt-attn build {shlex.quote(str(bundle.path))})"
        )
    engine, config = found
    limits = engine_limits(bundle, signature, engine, config)
    return TensorRT(toolchain.trt, engine, config, signature, limits, device, cuda_graph)


def engine_limits(bundle: Bundle, signature: Signature, engine: Path, config: engines.BuildConfig) -> Limits:
    """Its remedy builds the same kind of engine again."""
    command = ["trt-attn", "build", str(bundle.path)]
    command += ["--attention", "native"] * (config.attention == "native")
    command += ["--launcher", "cupy"] * (config.launcher == "cupy")
    command += ["--weight-streaming"] * config.weight_streaming
    ranges = {name: (low, high) for name, (low, _, high) in config.bounds.items() if name in signature.dynamic}
    return Limits(ranges, bundle.manifest.patch, f"the engine {engine.name}", f"Run: {shlex.join(command)}")
