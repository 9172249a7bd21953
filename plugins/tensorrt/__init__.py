"""The ops as TensorRT plugins."""

from functools import cache
from pathlib import Path

from trt_attn.errors import built_library, import_extra

__all__ = ["library_path", "register"]


def library_path() -> str:
    """The C++ plugin library, for `trtexec --staticPlugins`, `polygraphy run --plugins` and Triton's TensorRT backend.

    It registers its plugins when it is opened after TensorRT. Raises TrtAttnError if it has not been built.
    """
    return built_library(Path(__file__).with_name("libtrt_attn_plugins.so"))


@cache
def register() -> None:
    """Register the Python plugins. Call it before parsing `model.onnx`, or loading a CuPy-launched engine."""
    import_extra("tensorrt", "'tensorrt-cu13>=11.3,<12'")
    from trt_attn.plugins.tensorrt.definitions import define_plugins

    define_plugins()
