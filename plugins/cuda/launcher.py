"""Launches a variant through CuPy, on the caller's stream."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from trt_attn.errors import InputError, import_extra
from trt_attn.plugins.cuda import trial
from trt_attn.plugins.cuda.compiler import compile_variant
from trt_attn.plugins.cuda.device import has_context, resident_blocks
from trt_attn.plugins.cuda.variant import DEFAULT_SHARED, Launch, TensorMap, Variant

ALIGNMENT = 16
_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_free_sms = ContextVar("free_sms", default=0)


class _Stream(NamedTuple):
    """All that CuPy's launch reads of a stream."""

    ptr: int


@cache
def _cupy() -> Any:
    return import_extra("cupy", "cupy-cuda13x")


@cache
def _function(variant: Variant, device: int) -> Any:
    module = _cupy().cuda.Module()
    module.load(compile_variant(variant).cubin)
    function = module.get_function(variant.name)
    if variant.shared_bytes > DEFAULT_SHARED:
        _cupy().cuda.driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED, variant.shared_bytes)
    return function


@cache
def _resident_blocks(variant: Variant, device: int) -> int:
    function = _function(variant, device).ptr
    return resident_blocks(device, function, variant.threads, variant.shared_bytes, variant.cluster)


@lru_cache(maxsize=4096)
def _encoded(layout: TensorMap, address: int, device: int) -> np.ndarray:
    """The encoded tensor map as an array of one element, which CuPy passes by value."""
    if not has_context():  # CuPy would make one current only at the launch.
        _cupy().cuda.runtime.setDevice(device)
    encoded = trial.encode_tensor_map(address, *layout[1:])
    return np.frombuffer(memoryview(encoded), f"V{trial.TENSOR_MAP_BYTES}")


@contextmanager
def leaving_sms_free(count: int) -> Iterator[None]:
    """Inside, this thread's persistent kernels leave `count` SMs to others, but at most half. No bit changes."""
    token = _free_sms.set(count)
    try:
        yield
    finally:
        _free_sms.reset(token)


def _persistent_grid(variant: Variant, device: int) -> int:
    resident = _resident_blocks(variant, device)
    wanted = max(resident - _free_sms.get(), resident // 2)
    return max(1, wanted // variant.cluster) * variant.cluster


def launch(
    variant: Variant, size: Launch, inputs: Sequence[int], outputs: Sequence[int], device: int, stream: int
) -> None:
    """Launch one kernel. `inputs` and `outputs` are the addresses of contiguous tensors on `device`."""
    blocks, scalars, tensor_maps = size
    if not blocks:
        return
    if max(blocks, *scalars) >= 2**31 - 1024:
        raise InputError(f"{variant.name} would need {blocks} blocks for sizes {scalars}; split the batch.")
    if any(address % ALIGNMENT for address in (*inputs, *outputs)):
        raise InputError(f"{variant.name} got a tensor that is not aligned to {ALIGNMENT} bytes; pass a copy of it.")
    arguments: tuple[Any, ...] = (*map(np.uint64, inputs), *map(np.int32, scalars), *map(np.uint64, outputs))
    with _cupy().cuda.Device(device):
        if variant.persistent:
            blocks = min(blocks, _persistent_grid(variant, device))
        arguments += tuple(_encoded(layout, (*inputs, *outputs)[layout.tensor], device) for layout in tensor_maps)
        _function(variant, device)((blocks,), (variant.threads,), arguments, variant.shared_bytes, _Stream(stream))
