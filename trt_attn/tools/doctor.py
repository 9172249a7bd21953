"""What is installed, which backends can run, and whether their kernels give right answers on this machine."""

import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text
from torch import Tensor

import trt_attn
from trt_attn import progress
from trt_attn.backends.tensorrt.attention_options import AttentionBuildOptions
from trt_attn.backends.tensorrt.backend import build_runner, fixed_profile
from trt_attn.backends.tensorrt.toolchain import full_tensorrt, lacking_for_tensorrt
from trt_attn.engine.library_proof import prove_in_subprocess
from trt_attn.ops import FlashAttention, dtypes
from trt_attn.ops.contract import Spec
from trt_attn.ops.nodes import single_node_model
from trt_attn.plugins.cuda import catalogue, compiler, device, selfcheck
from trt_attn.plugins.cuda.variant import Target
from trt_attn.plugins.ort import cuda_kernels
from trt_attn.serving import binary
from trt_attn.tools.serve import lacking_for_serving

_PACKAGES = ("torch", "diffusers", "onnx", "onnxruntime", "polygraphy", "cupy", "tensorrt", "tensorrt_rtx")
_OP, _QKV = FlashAttention(), [Spec("bf16", (None, None, 2, 128))] * 3
_NO_GPU = "no NVIDIA GPU was found"


@dataclass(frozen=True)
class Finding:
    name: str
    status: str  # "ok", "unavailable" or "failed"
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str | None]
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        """Whether nothing failed. A backend that is not installed does not count as a failure."""
        return all(finding.status != "failed" for finding in self.findings)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table = Table(box=None, pad_edge=False, show_header=False)
        table.add_column(overflow="fold")
        for name, version in self.versions.items():
            table.add_row(name, "", Text(version or "not found"))
        table.add_row()
        for finding in self.findings:
            colour = {"ok": "green", "unavailable": "yellow", "failed": "bold red"}[finding.status]
            table.add_row(finding.name, Text(finding.status, colour), Text(finding.detail))
        yield table


def doctor() -> Diagnosis:
    """Run one op on every backend that is installed, and on a GPU the self-check of every variant at FLUX's shape.

    Returns a printable `Diagnosis`, with `passed`. A backend that fails is one of its `findings`, not an exception.
    """
    findings = []
    selfcheck.forget_verdicts()
    with progress.task("Checking backends"):
        for name, lacking, check in _checks():
            try:
                findings.append(Finding(name, "unavailable", lacking) if lacking else Finding(name, "ok", check()))
            except Exception as error:  # Whatever breaks is the finding.
                findings.append(Finding(name, "failed", str(error) or type(error).__name__))
    return Diagnosis(_versions(), findings)


def _versions() -> dict[str, str | None]:
    owners = metadata.packages_distributions()
    packages = {name: metadata.version(owners[name][0]) if name in owners else None for name in _PACKAGES}
    return {"trt-attn": trt_attn.__version__, "Python": platform.python_version(), **packages}


def _checks() -> Iterator[tuple[str, str | None, Callable[[], str]]]:
    """Yield each check's name, what this machine lacks for it, and the function that runs it."""

    def without(module: str, package: str) -> str | None:
        return None if find_spec(module) else f"pip install {package}"

    def describe_gpus() -> str:
        return "; ".join("{} ({}), CUDA {}.{}".format(gpu.name, gpu.arch, *gpu.driver_version) for gpu in device.gpus())

    try:
        no_gpu = None if device.gpus() else _NO_GPU
        yield "GPU", no_gpu, describe_gpus
    except trt_attn.TrtAttnError:
        no_gpu = "the driver does not work"
        yield "GPU", None, describe_gpus
    no_cuda_torch = no_gpu or (None if torch.cuda.is_available() else "install a CUDA build of PyTorch")
    no_cupy = without("cupy", "cupy-cuda13x")
    no_tensorrt = no_gpu or lacking_for_tensorrt() or no_cuda_torch

    yield "NVRTC", None, lambda: "version {}.{}".format(*compiler.nvrtc_version())
    yield "PyTorch, CPU", None, partial(_one_op, lambda qkv: [trt_attn.flash_attention(*qkv)], "cpu")
    yield (
        "PyTorch, CUDA",
        no_cuda_torch or no_cupy,
        partial(_one_op, lambda qkv: [trt_attn.flash_attention(*qkv)], "cuda"),
    )
    yield "ort-cpu", None, partial(_one_op, partial(_in_ort, False), "cpu")
    yield "ort-cuda", no_gpu or _lacking_for_ort_cuda(), partial(_one_op, partial(_in_ort, True), "cpu")
    yield "tensorrt", no_tensorrt, _plugin_library
    yield "tensorrt, aot", no_tensorrt, partial(_one_op, partial(_in_tensorrt, "aot"), "cuda")
    yield "tensorrt, CuPy", no_tensorrt or no_cupy, partial(_one_op, partial(_in_tensorrt, "cupy"), "cuda")
    yield "TensorRT-RTX", without("tensorrt_rtx", "tensorrt-rtx"), lambda: "installed; builds without our kernels"
    yield "serve", lacking_for_serving() or _lacking_for_triton(), lambda: "its libraries and a tritonserver are here"
    for gpu in {} if no_gpu else {gpu.name: gpu for gpu in device.gpus()}.values():
        yield f"Kernels on {gpu.name}", None, partial(_self_checks, gpu)


def _lacking_for_triton() -> str | None:
    try:
        with TemporaryDirectory() as scratch:
            binary.locate("python", Path(scratch))
    except trt_attn.TrtAttnError as error:
        return str(error)
    return None


def _lacking_for_ort_cuda() -> str | None:
    from trt_attn.plugins.ort import session  # Only a machine with a GPU needs it this early.

    return session.lacking_for_cuda()


def _one_op(run: Callable[[Sequence[Tensor]], Sequence[Tensor]], where: str) -> str:
    inputs = _OP.sample_inputs(_QKV)
    (check,) = _OP.tolerance_checks(inputs)
    (out,) = run([tensor.to(where) for tensor in inputs])
    if not (verdict := check(out.cpu())):
        raise ArithmeticError(f"attention's error is {verdict.value:.1e}, above {verdict.limit:.1e}")
    return f"attention's error is {verdict.value:.1e}"


def _in_ort(on_cuda: bool, qkv: Sequence[Tensor]) -> list[Tensor]:
    from trt_attn.plugins.ort import session  # Its import may be what is broken.

    model = single_node_model(_OP, [dtypes.spec_of(tensor) for tensor in qkv])
    with TemporaryDirectory() as folder:
        if on_cuda:
            cuda_kernels.store(model.graph, Path(folder), device.current_gpu().arch)
        ort_session = session.create_session(
            model, provider=session.CUDA if on_cuda else session.CPU, kernels=Path(folder)
        )
        return list(session.run(ort_session, dict(zip(_OP.INPUTS, qkv, strict=False))).values())


def _plugin_library() -> str:
    prove_in_subprocess([(_OP.checked(_QKV), tuple(_QKV))], device.current_gpu())
    return "the plugin library's attention matches float64"


def _in_tensorrt(launcher: str, qkv: Sequence[Tensor]) -> list[Tensor]:
    model = single_node_model(_OP, [dtypes.spec_of(x) for x in qkv])
    feed = dict(zip(_OP.INPUTS, qkv, strict=False))
    runner = build_runner(
        model, fixed_profile(feed), full_tensorrt("This check", ""), AttentionBuildOptions("plugin", launcher)
    )
    return list(runner.infer(feed).values())


def _self_checks(gpu: device.Gpu) -> str:
    nodes = catalogue.flux_nodes(Target.of(gpu.arch))
    work = [(*node, variant) for node in nodes for variant in catalogue.every_variant(node, gpu.arch)]
    reasons = {variant.name: selfcheck.failure(op, inputs, variant, gpu) for op, inputs, variant in work}
    if failures := [f"{name}: {reason}" for name, reason in reasons.items() if reason]:
        raise ArithmeticError("\n".join(failures))
    return f"all {len(reasons)} variants pass their self-check"
