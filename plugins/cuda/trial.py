"""Runs kernels once on a GPU, with nothing but the driver.

As a script, this file reads a pickled `run` call from stdin. The self-check uses that, because a kernel that faults
or traps spoils its process's CUDA context for good, and one that hangs can only be killed.
"""

import ctypes
import pickle
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from cuda.bindings import driver

KERNEL_FAILED = 3  # As an exit status. Any other failure says nothing about the kernel.
KERNEL_SECONDS = 90  # The script's kernels get this long, and then SIGALRM ends it. A deadlock usually traps sooner.
TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64

# cubin, name, blocks, threads, shared bytes, input buffers, scalars, output buffers, tensor maps
Step = tuple[bytes, str, int, int, int, Sequence[int], Sequence[int], Sequence[int], Sequence[tuple[Any, ...]]]


class NoContext(RuntimeError):
    """The GPU cannot take the work now, which says nothing about the kernel."""


class ContextLost(RuntimeError):
    """A kernel faulted or trapped, so every later CUDA call of this process will fail."""


def run(
    device_index: int, buffers: Sequence[bytes], steps: Sequence[Step], wanted: Sequence[int], alarm: bool = False
) -> list[bytes]:
    """Upload `buffers`, launch the steps, which name buffers by index, and return the buffers that `wanted` lists.

    With `alarm`, SIGALRM ends the process if the steps still run `KERNEL_SECONDS` after the upload.
    """
    with ExitStack() as cleanup:
        try:
            _call("cuInit", 0)
            device = _call("cuDeviceGet", device_index)
            context = _call("cuDevicePrimaryCtxRetain", device)
            cleanup.callback(driver.cuDevicePrimaryCtxRelease, device)
            _call("cuCtxPushCurrent", context)
            cleanup.callback(driver.cuCtxPopCurrent)
            addresses = []
            for data in buffers:
                addresses.append(int(_call("cuMemAlloc", len(data))))
                cleanup.callback(driver.cuMemFree, addresses[-1])
                _call("cuMemcpyHtoD", addresses[-1], data, len(data))
        except RuntimeError as error:
            raise NoContext(str(error)) from error

        if alarm:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(KERNEL_SECONDS)
        try:
            for step in steps:
                _launch(step, addresses, cleanup)
            results = [bytearray(len(buffers[index])) for index in wanted]
            for index, result in zip(wanted, results, strict=True):
                _call("cuMemcpyDtoH", result, addresses[index], len(result))
        except RuntimeError as error:
            if driver.cuStreamSynchronize(0)[0] != driver.CUresult.CUDA_SUCCESS:
                raise ContextLost(str(error)) from error
            raise
        return [bytes(result) for result in results]


def _launch(step: Step, addresses: Sequence[int], cleanup: ExitStack) -> None:
    cubin, name, blocks, threads, shared, inputs, scalars, outputs, maps = step
    module = _call("cuModuleLoadData", cubin)
    cleanup.callback(driver.cuModuleUnload, module)
    function = _call("cuModuleGetFunction", module, name.encode())
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _call("cuFuncSetAttribute", function, limit, shared)
    reads, writes = [addresses[i] for i in inputs], [addresses[i] for i in outputs]
    arguments: list[Any] = [*map(ctypes.c_uint64, reads), *map(ctypes.c_int32, scalars), *map(ctypes.c_uint64, writes)]
    arguments += [encode_tensor_map([*reads, *writes][tensor], *layout) for tensor, *layout in maps]
    pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    _call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared, 0, ctypes.addressof(pointers), 0)


def encode_tensor_map(
    address: int,
    element_bytes: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
    offset: int,
) -> "ctypes.Array[ctypes.c_ubyte]":
    """The CUtensorMap for the fields of a `variant.TensorMap`, as csrc/core/cuda_launcher.cc makes it.

    The driver cannot describe an empty tensor. A kernel copies nothing from one, so its map stays blank.
    """
    memory = ctypes.create_string_buffer(TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT)
    encoded = (ctypes.c_ubyte * TENSOR_MAP_BYTES).from_buffer(memory, -ctypes.addressof(memory) % TENSOR_MAP_ALIGNMENT)
    if 0 in sizes:
        return encoded
    rank = len(sizes)
    status = _encode_tiled()(
        encoded,
        int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}")),
        rank,
        ctypes.c_uint64(address + offset),
        (ctypes.c_uint64 * rank)(*sizes),
        (ctypes.c_uint64 * rank)(*strides),
        (ctypes.c_uint32 * rank)(*box),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(driver.CUtensorMapSwizzle, "CU_TENSOR_MAP_SWIZZLE_" + (f"{swizzle}B" if swizzle else "NONE"))),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    _check("cuTensorMapEncodeTiled", driver.CUresult(status))
    return encoded


@cache
def _encode_tiled() -> Any:
    """The driver needs a map aligned to 64 bytes. cuda-bindings allocates its own, aligned only to 16."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(driver, name)(*arguments)
    _check(name, status)
    return results[0] if results else None


def _check(name: str, status: Any) -> None:
    if status != driver.CUresult.CUDA_SUCCESS:
        busy = status.name in ("CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_DEVICE_UNAVAILABLE")
        raise (NoContext if busy else RuntimeError)(f"{name} failed with {status.name}")


if __name__ == "__main__":
    device_index, buffers, steps, wanted = pickle.load(sys.stdin.buffer)
    try:
        pickle.dump(run(device_index, buffers, steps, wanted, alarm=True), sys.stdout.buffer)
    except RuntimeError as failure:
        print(failure, file=sys.stderr)
        sys.exit(1 if isinstance(failure, NoContext) else KERNEL_FAILED)
