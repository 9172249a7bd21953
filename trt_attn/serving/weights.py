"""Loads a version's transformer and exported parts into this process, whichever Triton backend it was deployed for."""

import mmap
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.backends.ort import CudaRunner, HostRunner
from trt_attn.backends.runner import Feed, Runner
from trt_attn.backends.signature import OUTPUT, Signature
from trt_attn.backends.step import Step
from trt_attn.backends.tensorrt.runner import EngineRunner
from trt_attn.backends.tensorrt.toolchain import full_tensorrt
from trt_attn.errors import RequirementError
from trt_attn.families import fixed_family_for
from trt_attn.formats.bundle import GRAPH, KERNELS, Bundle
from trt_attn.formats.repository import BUNDLE, PLAN, PLUGIN_LIBRARY, Deployment
from trt_attn.ops import dtypes
from trt_attn.plugins.cuda import device as driver
from trt_attn.plugins.ort import cuda_kernels, session
from trt_attn.runtime import load_bundle, pipeline_methods
from trt_attn.runtime.transformer import Transformer


def load_part(bundle: Path, deployment: Deployment, device: torch.device, weight_budget: int | None = None) -> Any:
    """`load`, with the deployment's options."""
    runtime = "tensorrt" if deployment.backend == "tensorrt" else deployment.runtime
    place = device if device.type == "cuda" and runtime != "ort-cpu" else None
    return load_bundle(Bundle.open(bundle.absolute()), runtime, place, deployment.cuda_graph, weight_budget)


def load_transformer(version: Path, deployment: Deployment, device: torch.device, weight_budget: int | None) -> Any:
    """The transformer in `version`, a folder of `transformer`. For Triton's other backends that holds no bundle."""
    if deployment.backend == "python":
        return load_part(version / BUNDLE, deployment, device, weight_budget)
    if deployment.backend == "tensorrt":
        name, runner = "tensorrt", _engine(version, deployment, device)
    else:
        name, runner = "ort-cuda" if device.type == "cuda" else "ort-cpu", _graph(version, device)
    specs = deployment.inputs | deployment.outputs
    specs |= {name: specs[name].model_copy(update={"dtype": deployment.dtype}) for name in deployment.sent_as_fp32}
    signature = Signature({name: specs[name] for name in deployment.inputs}, specs[OUTPUT])
    step = Step(name, device, signature, _Fp32Ends(runner, deployment) if deployment.sent_as_fp32 else runner)
    pipeline_methods.take_over()
    return Transformer(fixed_family_for(deployment.config), deployment.dtype, step)


def _engine(version: Path, deployment: Deployment, device: torch.device) -> Runner:
    trt = full_tensorrt("text_to_image", f"The engine is for TensorRT {deployment.tensorrt}.").trt
    if trt.__version__ != deployment.tensorrt:
        raise RequirementError(
            f"The engine is for TensorRT {deployment.tensorrt}, but Python has {trt.__version__}. "
            f"Run: pip install tensorrt-cu13=={deployment.tensorrt}"
        )
    launcher = "library" if (version.parent.parent / PLUGIN_LIBRARY).is_file() else None
    with (version / PLAN).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as plan:
        return EngineRunner(trt, plan, device, launcher, label=str(version / PLAN))


def _graph(version: Path, device: torch.device) -> Runner:
    model = ir.load(version / GRAPH)
    if device.type != "cuda":
        return HostRunner(session.create_session(model, version))
    kernels = cuda_kernels.Available(lambda: model.graph, version / KERNELS, driver.gpus()[device.index].arch)
    return CudaRunner(model, version, kernels, device)


class _Fp32Ends(Runner):
    """Runs a bf16 graph that takes and gives fp32, as Triton's ONNX Runtime backend needs."""

    def __init__(self, runner: Runner, deployment: Deployment) -> None:
        self._runner, self._names, self._dtype = runner, deployment.sent_as_fp32, dtypes.TORCH[deployment.dtype]

    def infer(self, feed: Feed) -> dict[str, Tensor]:
        outputs = self._runner.infer({name: x.float() if name in self._names else x for name, x in feed.items()})
        return {name: x.to(self._dtype) if name in self._names else x for name, x in outputs.items()}
