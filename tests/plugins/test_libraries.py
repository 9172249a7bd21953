"""How the built C++ libraries link, load and unload."""

import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from trt_attn.plugins import ort, tensorrt

ENTRY_POINTS = {
    ort.library_path: {"RegisterCustomOps", "trt_attn_run_on_cpu"},
    tensorrt.library_path: {"getCreators", "setLoggerFinder", "trt_attn_register"},
}
LIBRARIES = pytest.mark.parametrize("library", ENTRY_POINTS, ids=["ort", "tensorrt"])


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@LIBRARIES
def test_it_exports_only_its_entry_points_and_imports_nothing_of_libstdcxx(library):
    defined, undefined = (
        output_of("nm", "--dynamic", f"--{kind}-only", library()) for kind in ("defined", "undefined")
    )
    assert {line.split()[-1] for line in defined.splitlines()} == ENTRY_POINTS[library]
    assert re.findall(r"GLIBCXX\S*|CXXABI\S*| U _Z\S*", undefined) == []
    dynamic = output_of("readelf", "--dynamic", library())
    assert ("libstdc++" in dynamic, "NODELETE" in dynamic) == (False, True)


@LIBRARIES
def test_it_loads_after_a_libstdcxx_that_has_none_of_its_symbols(library, tmp_path):
    old = tmp_path / "libstdc++.so.6"
    flags = ["-shared", "-nostdlib", f"-Wl,-soname,{old.name}", "-o", old]
    output_of("c++", "-x", "c", "-", *flags, input="int nothing_else;")
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL); ctypes.CDLL(sys.argv[2])"
    output_of(sys.executable, "-S", "-c", script, old, library())


# Each argument after the first loads a library, or undoes the load with that number. A corrupt heap aborts the process.
_LOAD_AND_UNLOAD = """
import ctypes, sys
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_void_p

tensorrt = ctypes.CDLL(sys.argv[1])
tensorrt.getPluginRegistry.restype = c_void_p
registry = tensorrt.getPluginRegistry()
methods = ctypes.cast(registry, POINTER(POINTER(c_void_p)))[0]
load = CFUNCTYPE(c_void_p, c_void_p, c_char_p)(methods[6])
unload = CFUNCTYPE(None, c_void_p, c_void_p)(methods[7])
get_creator = CFUNCTYPE(c_void_p, c_void_p, c_char_p, c_char_p, c_char_p)(methods[10])
for _ in range(20):
    handles = []
    for step in sys.argv[2:]:
        if step.isdigit():
            unload(registry, handles[int(step)])
        else:
            handles.append(load(registry, step.encode()))
            assert handles[-1], f"could not load {step}"
        assert get_creator(registry, b"FlashAttention", b"1", b"trt_attn")
"""


@pytest.mark.parametrize(
    "steps",
    ["library 0 library 1", "library copy 0 1 copy 2", "library library 0 library 2 1"],
    ids=["again", "beside a copy", "twice at once, as two engines at one file descriptor"],
)
def test_the_lean_registry_loads_and_unloads_the_plugin_library(steps, tmp_path):
    lean = Path(find_spec("tensorrt_lean_libs").origin).with_name("libnvinfer_lean.so.11")
    paths = {"library": tensorrt.library_path(), "copy": shutil.copy(tensorrt.library_path(), tmp_path / "copy.so")}
    output_of(sys.executable, "-S", "-c", _LOAD_AND_UNLOAD, lean, *(paths.get(step, step) for step in steps.split()))
