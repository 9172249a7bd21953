"""TensorRT's real Python bindings and plugin registry, on a machine without the full library.

The bindings link three libraries that only the vendor's own index serves. Stubs with those names define the builder
and parser entry points, which these tests never call, and link the real lean runtime, which has the registry.
"""

import ctypes
import importlib
import subprocess
import sys
import tempfile
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path

_UNUSED = (
    "createInferBuilder_INTERNAL createInferRefitter_INTERNAL createNvOnnxParser_INTERNAL "
    "createNvOnnxParserRefitter_INTERNAL getBuilderPluginRegistry getNvOnnxParserVersion initLibNvInferPlugins"
)


@cache
def modules():
    """The entries for `sys.modules` that make `import tensorrt.plugin` work."""
    if find_spec("tensorrt_libs") is not None:
        return {name: importlib.import_module(name) for name in ("tensorrt", "tensorrt.plugin")}
    lean = Path(find_spec("tensorrt_lean_libs").origin).with_name("libnvinfer_lean.so.11")
    ctypes.CDLL(lean)
    source = "".join(f'extern "C" void* {name}() {{ return nullptr; }}\n' for name in _UNUSED.split())
    with tempfile.TemporaryDirectory() as folder:
        for name in ("libnvinfer.so.11", "libnvinfer_plugin.so.11", "libnvonnxparser.so.11"):
            flags = ["-shared", "-fPIC", f"-Wl,-soname,{name},--no-as-needed", lean, "-o", Path(folder, name)]
            subprocess.run(["c++", *flags, "-x", "c++", "-"], input=source, text=True, check=True)
            ctypes.CDLL(Path(folder, name))
    for name in ("tensorrt", "tensorrt.plugin"):  # Like the real packages, they only re-export the bindings.
        sys.modules[name] = module = module_from_spec(ModuleSpec(name, None, is_package=True))
        original = importlib.import_module(name.replace("tensorrt", "tensorrt_bindings"))
        vars(module).update({key: x for key, x in vars(original).items() if key[0] != "_" or key == "__version__"})
    sys.modules["tensorrt"].plugin = sys.modules["tensorrt.plugin"]
    return {name: sys.modules.pop(name) for name in ("tensorrt", "tensorrt.plugin")}
