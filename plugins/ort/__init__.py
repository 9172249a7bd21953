"""The C++ custom-op library for ONNX Runtime."""

from pathlib import Path

from trt_attn.errors import built_library

__all__ = ["library_path"]


def library_path() -> str:
    """The file to pass to `SessionOptions.register_custom_ops_library`."""
    return built_library(Path(__file__).with_name("libtrt_attn_ops.so"))
