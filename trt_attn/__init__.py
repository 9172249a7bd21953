"""FLUX from PyTorch to TensorRT and ONNX Runtime, with fused attention and layer-by-layer proof.

The names in `__all__` are the public interface, with those of `parallel`, `plugins.ort` and `plugins.tensorrt`.
They load on first use, so the kernels need neither diffusers nor an ONNX runtime.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trt_attn.errors import TrtAttnError, explaining_os_errors

if TYPE_CHECKING:
    from trt_attn import parallel, plugins
    from trt_attn.comparison import compare
    from trt_attn.deployment import deploy
    from trt_attn.deployment.versions import prune, rollback
    from trt_attn.engine import build
    from trt_attn.exporter import export
    from trt_attn.formats.captures import capture
    from trt_attn.parallel.model import fuse, unfuse
    from trt_attn.plugins.pytorch import attention_merge, flash_attention, fused_qk_norm_rope
    from trt_attn.runtime import load
    from trt_attn.runtime.pipeline import load_pipeline
    from trt_attn.skipping.config import ForecastConfig
    from trt_attn.tools.bench import bench
    from trt_attn.tools.demo import demo
    from trt_attn.tools.doctor import doctor
    from trt_attn.tools.kernels import kernels
    from trt_attn.tools.serve import serve
    from trt_attn.tuning import tune

__version__ = "0.3.0"
__all__ = [
    "ForecastConfig",
    "TrtAttnError",
    "attention_merge",
    "bench",
    "build",
    "capture",
    "compare",
    "demo",
    "deploy",
    "doctor",
    "export",
    "flash_attention",
    "fuse",
    "fused_qk_norm_rope",
    "kernels",
    "load",
    "load_pipeline",
    "parallel",
    "plugins",
    "prune",
    "rollback",
    "serve",
    "tune",
    "unfuse",
]

_HOMES = {
    "ForecastConfig": "skipping.config",
    "attention_merge": "plugins.pytorch",
    "bench": "tools.bench",
    "build": "engine",
    "capture": "formats.captures",
    "compare": "comparison",
    "demo": "tools.demo",
    "deploy": "deployment",
    "doctor": "tools.doctor",
    "export": "exporter",
    "flash_attention": "plugins.pytorch",
    "fuse": "parallel.model",
    "fused_qk_norm_rope": "plugins.pytorch",
    "kernels": "tools.kernels",
    "load": "runtime",
    "load_pipeline": "runtime.pipeline",
    "prune": "deployment.versions",
    "rollback": "deployment.versions",
    "serve": "tools.serve",
    "tune": "tuning",
    "unfuse": "parallel.model",
}
_STEPS = {
    "bench",
    "build",
    "compare",
    "demo",
    "deploy",
    "doctor",
    "export",
    "kernels",
    "load",
    "load_pipeline",
    "prune",
    "rollback",
    "serve",
    "tune",
}


def __getattr__(name: str) -> Any:
    if name in ("parallel", "plugins"):
        return import_module(f"trt_attn.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'trt_attn' has no attribute {name!r}")
    function = getattr(import_module(f"trt_attn.{_HOMES[name]}"), name)
    if name in _STEPS:
        function = explaining_os_errors()(function)
        function.__module__ = __name__  # Pickle finds a function by its module and name.
    globals()[name] = function
    return function


def __dir__() -> list[str]:
    return __all__
