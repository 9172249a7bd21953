"""The CUDA calls that libraries.py forwards. Device memory is host memory, and a cubin runs as its cached PTX.

STAND_IN_FAULTS lists faults to plant: `wrong:TEXT` and `crash:TEXT` for kernels with TEXT in their name,
`trap:TEXT` for ones that also spoil the context, `hang:TEXT` for ones that never end (time passes at once, up to the
process's alarm), `full:` for a GPU with no room for a module, and
`exclusive:PID` for a GPU that only that process may use.
"""

import ctypes
import inspect
import os
import signal
import struct
import threading
import zipfile
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np

from tests.ptx import GlobalMemory, Program, TiledMap, Trap
from tests.ptx.launches import host_arguments

INVALID_VALUE, OUT_OF_MEMORY, UNAVAILABLE, ILLEGAL_ADDRESS, LAUNCH_FAILED = 1, 2, 46, 700, 719

SM_COUNT = 4

launches = []  # (kernel name, stream)
grids = []  # the blocks of each launch
sticky_errors = []  # While there is one, every driver call that needs the context returns it.
allocations = {}  # the driver's, by address: the array that owns it
modules = [None]  # the cubins that were loaded
_arenas, _extents, _functions = {}, {}, [None]
thread = threading.local()
_load = lru_cache(maxsize=4)(Program)


def call(name, *words):
    if sticky_errors and name.startswith(("cuMem", "cuModule", "cuLaunch", "cuStream", "cuFunc")):
        return sticky_errors[0]
    function = globals()[name.removesuffix("_v2")]
    return function(*words[: len(inspect.signature(function).parameters)]) or 0


def _put(address, value, kind=ctypes.c_int):
    kind.from_address(address).value = value


def _int(word):
    return word & 0xFFFFFFFF


def _faults(kind):
    faults = (each.partition(":") for each in os.environ.get("STAND_IN_FAULTS", "").split())
    return [text for name, _, text in faults if name == kind]


def _nothing():
    pass


cuInit = cuCtxPushCurrent = cuCtxPopCurrent = cuDevicePrimaryCtxRelease = cuModuleUnload = cuStreamSynchronize = (
    _nothing
)


def cuDriverGetVersion(out):
    _put(out, 13090)


def cuDeviceGetCount(out):
    _put(out, 1)


def cuDeviceGet(out):
    _put(out, 0)


cuCtxGetDevice = cuDeviceGet


def cuDeviceGetName(out):
    ctypes.memmove(out, b"Stand-in H\0", 11)


def cuDeviceGetAttribute(out, attribute):
    _put(out, {16: SM_COUNT, 75: 9, 76: 0}[_int(attribute)])


def cuOccupancyMaxActiveClusters(out, function, config):
    _put(out, SM_COUNT // ctypes.c_uint.from_address(config).value)


def cuCtxGetCurrent(out):
    _put(out, getattr(thread, "context", 1), ctypes.c_uint64)


def cuCtxSetCurrent(context):
    thread.context = context


def cuStreamGetCtx(stream, out):
    _put(out, 1, ctypes.c_uint64)


def cuDevicePrimaryCtxRetain(out):
    return UNAVAILABLE if set(_faults("exclusive")) - {str(os.getpid())} else cuCtxGetCurrent(out)


def cuModuleLoadData(out, image):
    if _faults("full"):
        return OUT_OF_MEMORY
    programs, sections, _, _, *sizes = struct.unpack("<QQIHHHHH", ctypes.string_at(image + 32, 30))
    modules.append(ctypes.string_at(image, max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])))
    _put(out, len(modules) - 1, ctypes.c_uint64)


def cuModuleGetFunction(out, module, name):
    for path in Path(os.environ["TRT_ATTN_CACHE"]).glob(f"{ctypes.string_at(name).decode()}-sm_90a-*.zip"):
        with zipfile.ZipFile(path) as entry:
            if entry.read("cubin") == modules[module]:
                _functions.append({"ptx": entry.read("ptx").decode(), "shared": 48 * 1024})
                return _put(out, len(_functions) - 1, ctypes.c_uint64)
    return INVALID_VALUE


def cuFuncSetAttribute(function, attribute, value):
    assert _int(attribute) == 8
    _functions[function]["shared"] = _int(value)


def cuMemAlloc(out, size):
    owner = np.full(size + 256, 255, np.uint8)
    address = -(-owner.ctypes.data // 256) * 256
    allocations[address] = owner
    _extents[address] = size
    _put(out, address, ctypes.c_uint64)


def cuMemFree(address):
    del allocations[address], _extents[address]


cuMemAllocAsync, cuMemFreeAsync = cuMemAlloc, cuMemFree


def restart():
    """Act as a new process would after a trap: no sticky error, and none of the buffers that could not be freed."""
    sticky_errors.clear()
    for address in list(allocations):
        cuMemFree(address)  # An extent left behind would cut short any later buffer that lies across its address.


def cuMemcpyHtoD(to, of, size):
    ctypes.memmove(to, of, size)


cuMemcpyDtoH = cuMemcpyHtoD


@contextmanager
def on_device(*tensors):
    """Kernels may use those tensors' memory as the device's."""
    _extents.update(extents := {x.data_ptr(): x.nbytes for x in tensors})
    try:
        yield
    finally:
        for address in extents:
            del _extents[address]


def _bytes_from(address):
    """Up to the end of the buffer. ONNX Runtime carves its tensors out of larger ones."""
    start = max((each for each in _extents if each <= address), default=0)
    size = max(start + _extents.get(start, 0) - address, 0)
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def cuTensorMapEncodeTiled(out, dtype, rank, address, sizes, strides, box, steps, interleave, swizzle, _l2, fill):
    def array(at, kind, count=None):
        return tuple((kind * (count or _int(rank))).from_address(at))

    assert (_int(interleave), _int(fill), set(array(steps, ctypes.c_uint32))) == (0, 0, {1})
    axes = array(sizes, ctypes.c_uint64), array(strides, ctypes.c_uint64, _int(rank) - 1), array(box, ctypes.c_uint32)
    if 0 in axes[0] or out % 64:
        return INVALID_VALUE
    encoded = TiledMap(address, (1, 2, 4)[_int(dtype)], *axes, (0, 32, 64, 128)[_int(swizzle)])
    ctypes.memmove(out, bytes(encoded), encoded.itemsize)


def cuLaunchKernel(function, blocks, _y, _z, threads, _ty, _tz, shared, stream, parameters):
    program, memory = _load(_functions[function]["ptx"]), GlobalMemory()
    name, sizes = program.kernel.name, list(program.kernel.parameters.values())
    if _int(shared) > _functions[function]["shared"] or {*map(_int, (_y, _z, _ty, _tz))} != {1}:
        return INVALID_VALUE
    values = [
        np.frombuffer(ctypes.string_at(at, size), {4: np.int32, 8: np.uint64, 128: "V128"}[size])[0]
        for size, at in zip(sizes, (ctypes.c_uint64 * len(sizes)).from_address(parameters), strict=True)
    ]
    arguments = host_arguments(memory, values, _bytes_from)
    launches.append((name, stream))
    grids.append(_int(blocks))
    if any(text in name for text in _faults("trap")):
        return sticky_errors.append(LAUNCH_FAILED)  # The launch itself succeeds.
    if any(text in name for text in _faults("hang")):
        assert signal.alarm(0), "nothing would end this wait"
        signal.raise_signal(signal.SIGALRM)
    if any(text in name for text in _faults("crash")):
        return ILLEGAL_ADDRESS
    try:  # A "wrong" kernel leaves its last cluster undone.
        count = _int(blocks) - program.cluster * any(text in name for text in _faults("wrong"))
        program.launch(memory, arguments, _int(blocks), _int(threads), _int(shared), only=range(count))
    except Trap as trap:
        print(trap)
        return ILLEGAL_ADDRESS


# The runtime API, as far as ONNX Runtime's CUDA provider needs it.


def cudaMalloc(out, size):
    cuMemAlloc(out, size)
    address = ctypes.c_uint64.from_address(out).value
    _arenas[address] = allocations.pop(address)


def cudaFree(address):
    if address:
        del _arenas[address], _extents[address]


cudaMallocHost, cudaHostAlloc, cudaFreeHost = cudaMalloc, cudaMalloc, cudaFree
cudaMemcpy = cudaMemcpyAsync = cuMemcpyHtoD
cudaGetDevice, cudaGetDeviceCount, cudaDeviceGetAttribute = cuDeviceGet, cuDeviceGetCount, cuDeviceGetAttribute


def cudaMemGetInfo(free, total):
    _put(free, 1 << 34, ctypes.c_uint64)
    _put(total, 1 << 34, ctypes.c_uint64)


def cudaStreamIsCapturing(stream, out):
    _put(out, 0)
