"""Which TensorRT builds the engine."""

from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from trt_attn.backends.tensorrt.logger import logger_for
from trt_attn.errors import RequirementError, import_extra
from trt_attn.plugins.cuda import device

_INSTALL_FULL = "'tensorrt-cu13>=11.3,<12'"


@dataclass(frozen=True)
class Toolchain:
    """Full TensorRT needs a GPU, and runs our plugins. TensorRT-RTX needs no GPU, and has no plugin layers."""

    trt: Any
    gpu: device.Gpu | None  # None for TensorRT-RTX, whose engines are not tied to one GPU

    @property
    def name(self) -> str:
        return "TensorRT" if self.gpu else "TensorRT-RTX"

    @cached_property
    def builder(self) -> Any:
        """The builder shared by all of this toolchain's engines, since creating one loads TensorRT's kernel library."""
        return self.trt.Builder(logger_for(self.trt))

    def rtx_archs(self) -> list[str]:
        """The architectures that TensorRT-RTX can build for."""
        names = (name for name in dir(self.trt.ComputeCapability) if name.startswith("SM"))
        return [f"sm_{number}" for number in sorted(int(name.removeprefix("SM")) for name in names)]

    def identity(self) -> dict[str, Any]:
        gpu = self.gpu and f"{self.gpu.name} ({self.gpu.arch})"
        return {"builder": self.name, "version": self.trt.__version__, "gpu": gpu}


def lacking_for_tensorrt() -> str | None:
    """Why full TensorRT cannot run here, or None if it can."""
    reasons = [] if device.gpus() else ["no NVIDIA GPU was found"]
    if find_spec("tensorrt") is None:
        reasons.append(f"TensorRT is not installed (pip install {_INSTALL_FULL})")
    return " and ".join(reasons) or None


def full_tensorrt(wanted_by: str, alternative: str, gpu: device.Gpu | None = None) -> Toolchain:
    if reason := lacking_for_tensorrt():
        raise RequirementError(f"{wanted_by} needs TensorRT and a GPU, but {reason}. {alternative}")
    return Toolchain(import_extra("tensorrt", _INSTALL_FULL), gpu or device.current_gpu())


def builds_with_rtx() -> bool:
    """Whether `build` falls back to TensorRT-RTX on this machine."""
    return lacking_for_tensorrt() is not None and find_spec("tensorrt_rtx") is not None


def best_toolchain() -> Toolchain:
    if builds_with_rtx():
        return rtx_toolchain()
    if reason := lacking_for_tensorrt():
        raise RequirementError(f"Cannot build an engine: {reason}. To build without a GPU: pip install tensorrt-rtx")
    return full_tensorrt("Building", "")


def rtx_toolchain() -> Toolchain:
    return Toolchain(import_extra("tensorrt_rtx", "tensorrt-rtx"), None)
