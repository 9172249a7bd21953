"""Where PyTorch's model runs, to calibrate or to compare."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trt_attn.errors import RequirementError


def pytorch_device() -> torch.device:
    """The current GPU, if PyTorch has one."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def moved(values: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(device), values)


@contextmanager
def running_pytorch() -> Iterator[None]:
    """Turns TF32 off, which has only fp16's digits, and leaves the caller's settings and random state as they were."""
    switches: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    before = [each.fp32_precision for each in switches]
    try:
        for each in switches:
            each.fp32_precision = "ieee"
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_available() else []):
            yield
    except torch.OutOfMemoryError as error:
        raise RequirementError(
            "PyTorch ran out of GPU memory. Use a smaller --size, or run on the CPU with CUDA_VISIBLE_DEVICES= set "
            "and --backend ort-cpu."
        ) from error
    finally:
        for each, precision in zip(switches, before, strict=True):
            each.fp32_precision = precision


def release_memory(cycles: bool = True) -> None:
    """glibc keeps freed memory that lies below anything still in use, and PyTorch keeps the GPU's from the backend."""
    if cycles:
        gc.collect()
    torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
