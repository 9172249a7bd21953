"""What the CUDA driver says about this machine."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from cuda.bindings import driver

from trt_attn.errors import RequirementError


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    arch: str
    driver_version: tuple[int, int]  # the newest CUDA that the driver supports


@cache
def gpus() -> tuple[Gpu, ...]:
    """This machine's GPUs: none if there is no driver or no device. A broken driver raises RequirementError."""
    try:
        (status,) = driver.cuInit(0)
    except (OSError, RuntimeError):
        return ()
    if status in (driver.CUresult.CUDA_ERROR_NO_DEVICE, driver.CUresult.CUDA_ERROR_STUB_LIBRARY):
        return ()
    _checked((status, None))
    return tuple(map(_describe, range(_checked(driver.cuDeviceGetCount()))))


def current_gpu() -> Gpu:
    """The GPU of this thread's CUDA context, or the first one."""
    if not gpus():
        raise RequirementError("No NVIDIA GPU was found. Run this on a machine with one, and check nvidia-smi.")
    status, device = driver.cuCtxGetDevice()
    return gpus()[int(device) if status == driver.CUresult.CUDA_SUCCESS else 0]


def default_archs() -> list[str]:
    """The architectures to compile for: those of this machine's GPUs or, if it has none, all the usual ones."""
    return list(dict.fromkeys(gpu.arch for gpu in gpus())) or ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"]


def resident_blocks(index: int, function: int, threads: int, shared_bytes: int, cluster: int) -> int:
    """The size of a persistent grid: one block an SM. A cluster cannot span two GPCs, so some SMs may be left over."""
    count = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    sms = _checked(driver.cuDeviceGetAttribute(count, _checked(driver.cuDeviceGet(index))))
    if cluster == 1:
        return sms
    config = driver.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = cluster, threads, shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    clusters = min(_checked(driver.cuOccupancyMaxActiveClusters(driver.CUfunction(function), config)), sms // cluster)
    if not clusters:
        raise RequirementError(
            f"GPU {index} has no room for a cluster of {cluster} blocks. Give this process more SMs."
        )
    return clusters * cluster


def has_context() -> bool:
    """Whether this thread has a current CUDA context."""
    return bool(int(_checked(driver.cuCtxGetCurrent())))


def _describe(index: int) -> Gpu:
    device = _checked(driver.cuDeviceGet(index))
    attribute = driver.CUdevice_attribute
    major = _checked(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = _checked(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    name = _checked(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode()
    version = _checked(driver.cuDriverGetVersion())
    arch = f"sm_{major}{minor}" + "a" * (major == 9)
    return Gpu(index, name, arch, (version // 1000, version % 1000 // 10))


def _checked(result: tuple[Any, Any]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RequirementError(f"The CUDA driver failed with {result[0].name}. Check it with nvidia-smi.")
    return result[1]
