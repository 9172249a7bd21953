"""Runs kernels once on a GPU, with nothing but the driver.

As a script it takes a pickled `run` call on standard input. The self-check uses that, because a kernel that faults
spoils its process's CUDA context for good, and one that hangs can only be killed.
"""

import ctypes
import pickle
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from cuda.bindings import driver

KERNEL_FAILED = 3  # As an exit status. Any other failure says nothing about the kernel.

# cubin, name, blocks, threads, shared bytes, input buffers, scalars, output buffers, tensor maps
Step = tuple[bytes, str, int, int, int, Sequence[int], Sequence[int], Sequence[int], Sequence[tuple[Any, ...]]]


class NoContext(RuntimeError):
    """The GPU cannot take the work now, which says nothing about the kernel."""


def run(device_index: int, buffers: Sequence[bytes], steps: Sequence[Step], wanted: Sequence[int]) -> list[bytes]:
    """Upload `buffers`, launch the steps, which name them by index, and return those `wanted`."""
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

        for cubin, name, blocks, threads, shared, inputs, scalars, outputs, maps in steps:
            module = _call("cuModuleLoadData", cubin)
            cleanup.callback(driver.cuModuleUnload, module)
            function = _call("cuModuleGetFunction", module, name.encode())
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", function, limit, shared)
            reads, writes = [addresses[i] for i in inputs], [addresses[i] for i in outputs]
            encoded = [encode_tensor_map([*reads, *writes][tensor], *layout) for tensor, *layout in maps]
            values = (*reads, *scalars, *writes, *encoded)
            types: list[Any] = [ctypes.c_void_p] * len(reads) + [ctypes.c_int] * len(scalars)
            types += [ctypes.c_void_p] * len(writes) + [None] * len(encoded)
            _call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared, 0, (values, tuple(types)), 0)

        results = [bytearray(len(buffers[index])) for index in wanted]
        for index, result in zip(wanted, results, strict=True):
            _call("cuMemcpyDtoH", result, addresses[index], len(result))
        return [bytes(result) for result in results]


def encode_tensor_map(
    address: int,
    element_bytes: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
    offset: int,
) -> Any:
    """The CUtensorMap for the fields of a `variant.TensorMap`, as csrc/core/cuda_launcher.cc makes it.

    The driver describes no empty tensor. A kernel copies nothing from one, so its map stays blank.
    """
    if 0 in sizes:
        return driver.CUtensorMap()
    return _call(
        "cuTensorMapEncodeTiled",
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}"),
        len(sizes),
        address + offset,
        list(map(driver.cuuint64_t, sizes)),
        list(map(driver.cuuint64_t, strides)),
        list(map(driver.cuuint32_t, box)),
        [driver.cuuint32_t(1)] * len(sizes),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, "CU_TENSOR_MAP_SWIZZLE_" + (f"{swizzle}B" if swizzle else "NONE")),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        busy = status.name in ("CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_DEVICE_UNAVAILABLE")
        raise (NoContext if busy else RuntimeError)(f"{name} failed with {status.name}")
    return results[0] if results else None


if __name__ == "__main__":
    try:
        pickle.dump(run(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
    except RuntimeError as failure:
        print(failure, file=sys.stderr)
        sys.exit(1 if isinstance(failure, NoContext) else KERNEL_FAILED)
