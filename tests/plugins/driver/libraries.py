"""Stand-ins for the CUDA driver and for the libraries that ONNX Runtime's real CUDA provider links.

A function that stand_in.py defines is forwarded to it. Any other that the provider imports does nothing and succeeds,
so the provider's own kernels compute nothing.
"""

import re
import subprocess
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from tests.conftest import STARTUP
from tests.plugins.driver import stand_in

DRIVER = "libcuda.so.1"
# The plugin library's proof starts a Python of its own, which needs the stand-in TensorRT too.
_SITE = """
import sys

if "library_proof" in sys.orig_argv[-1]:
    import pytest
    import trt_attn.engine
    from tests.plugins.driver.tensorrt_on_cuda import pretend

    pretend(pytest.MonkeyPatch())
"""


def provider():
    """None for a build of ONNX Runtime without one."""
    path = Path(find_spec("onnxruntime").origin).parent / "capi/libonnxruntime_providers_cuda.so"
    return path if path.exists() else None


def build(folder):
    driver = [name for name in vars(stand_in) if re.match("cu[A-Z]", name)]
    functions = defaultdict(set, {DRIVER: {*driver, *(f"{name}_v2" for name in driver)}})
    if provider():
        linked = subprocess.check_output(["readelf", "--dynamic", provider()], text=True)
        functions |= {library: functions[library] for library in re.findall(r"\[(libcu\S+)\]", linked)}
        imported = subprocess.check_output(["nm", "--dynamic", "--undefined-only", provider()], text=True)
        for name, version in re.findall(r" (_*cu\w+)(?:@(\S+))?$", imported, re.MULTILINE):
            functions[version or DRIVER].add(name)  # NVIDIA names a symbol's version after its library.
    folder.mkdir()
    (folder / "sitecustomize.py").write_text((STARTUP / "sitecustomize.py").read_text() + _SITE)
    for library, names in functions.items():
        lines = [f"{'FORWARD' if hasattr(stand_in, x.removesuffix('_v2')) else 'SUCCEED'}({x})" for x in sorted(names)]
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library}", "-include", Path(__file__).with_name("forward.h")]
        if library == DRIVER:
            lines.append(f'LOOK_UP_IN("{DRIVER}")')
        else:
            flags.append("-Wl,--default-symver")
        command = ["c++", "-x", "c", "-", *flags, "-o", folder / library]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)
