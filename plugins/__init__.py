"""The kernels, and the code that runs them in each runtime."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("ort", "tensorrt"):
        raise AttributeError(f"module 'trt_attn.plugins' has no attribute {name!r}")
    return import_module(f"trt_attn.plugins.{name}")
