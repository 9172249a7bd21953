"""Which backend runs a bundle."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from trt_attn.backends import devices
from trt_attn.backends.base import Backend, Unavailable
from trt_attn.backends.ort import OrtCpu, OrtCuda
from trt_attn.backends.shared_weights import SharedMemory
from trt_attn.backends.step import Step
from trt_attn.backends.tensorrt.backend import TensorRT
from trt_attn.errors import InputError, RequirementError, one_of
from trt_attn.formats.bundle import WEIGHTS, Bundle

log = logging.getLogger(__name__)

BACKENDS = ("tensorrt", "ort-cuda", "ort-cpu")  # best first
SIMULATED = "%s rounds as %s does, but multiplies wider, so it is slower than with no --quantize. TensorRT gains."


def open_step(
    bundle: Bundle,
    backend: str | None = None,
    device: devices.AnyDevice = None,
    cuda_graph: bool = False,
    weight_budget: int | None = None,
) -> Step:
    """Load one graph on the named backend, or else the best available. `weight_budget` is as in `Backend`."""
    model = bundle.shared_model
    chosen = choose(bundle, backend, device, cuda_graph)
    chosen.weight_budget = weight_budget
    return Step.open(chosen.sharing(SharedMemory()), model)


def open_steps(
    graphs: Sequence[Bundle],
    backend: str | None = None,
    device: devices.AnyDevice = None,
    cuda_graph: bool = False,
    weight_budget: int | None = None,
) -> list[Step]:
    """Load all the graphs of one model on one backend, with one copy of the weights that they have in common."""
    first = open_step(graphs[0], backend, device, cuda_graph, weight_budget)  # Its plan for memory covers them all.
    assert first.source is not None
    steps, verified = [first], {_weights_of(graphs[0])}
    for graph in graphs[1:]:
        model = graph.shared_model
        chosen, _ = _first_available(graph, [first.backend], devices.parse(device), cuda_graph)
        if _reads_weights(chosen) and _weights_of(graph) not in verified:
            graph.verify()
            verified.add(_weights_of(graph))
        steps.append(Step.open(chosen.sharing(first.source.shared), model))
    return steps


def _reads_weights(backend: Backend) -> bool:
    """An engine has weights of its own, unless it shares them."""
    return not isinstance(backend, TensorRT) or any(graph.manifest.shares_weights for graph in backend.bundle.graphs())


def _weights_of(graph: Bundle) -> tuple[Path, object]:
    return (graph.path / WEIGHTS).resolve(), graph.manifest.xxh128 and graph.manifest.xxh128.weights


def choose(bundle: Bundle, backend: str | None, device: devices.AnyDevice, cuda_graph: bool) -> Backend:
    """Return the named backend, or else the best that can run the whole model here, and log the choice."""
    one_of("backend", backend or BACKENDS[0], BACKENDS)
    if cuda_graph and backend not in (None, "tensorrt"):
        raise InputError(f"cuda_graph is for the tensorrt backend, not {backend}. Leave one of the two out.")
    place = devices.parse(device)
    names = ["tensorrt"] if cuda_graph else [backend] if backend else BACKENDS
    chosen, passed_over = _first_available(bundle, names, place, cuda_graph)
    if reason := chosen.too_large():
        raise RequirementError(f"The model does not fit on {chosen.name}: {reason}.")
    if _reads_weights(chosen):
        bundle.verify()
    # Python shows only warnings unless logging is set up, and a slower backend must not go unseen.
    level = logging.WARNING if passed_over and not (place and place.type == "cpu") else logging.INFO
    log.log(level, "Running %s on %s (%s).%s", bundle.path, chosen.name, chosen.device, passed_over)
    if (formats := bundle.manifest.formats()) and not isinstance(chosen, TensorRT):
        log.warning(SIMULATED, chosen.name, " and ".join(formats))
    return chosen


def open_backend(bundle: Bundle, name: str) -> Backend:
    one_of("backend", name, BACKENDS)
    return _first_available(bundle, [name])[0]


def _first_available(
    bundle: Bundle, names: Sequence[str], place: torch.device | None = None, cuda_graph: bool = False
) -> tuple[Backend, str]:
    """Return the first backend in `names` that can run, and a text that says why the earlier ones cannot."""
    passed_over: dict[str, list[str]] = {}

    def reasons() -> str:
        return "".join(f" Cannot use {' or '.join(skipped)}: {reason}." for reason, skipped in passed_over.items())

    for name in names:
        try:
            if name == "tensorrt":
                return TensorRT(bundle, place, cuda_graph), reasons()
            return (OrtCuda if name == "ort-cuda" else OrtCpu)(bundle, place), reasons()
        except Unavailable as reason:
            passed_over.setdefault(str(reason), []).append(name)
    raise RequirementError(f"{reasons().strip()} `trt-attn doctor` shows which backends run here.")
