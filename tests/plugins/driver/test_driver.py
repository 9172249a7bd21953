import os
import subprocess
import sys
from pathlib import Path

import pytest

from trt_attn.plugins.ort import library_path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


@pytest.mark.parametrize(
    "cases", ["cases_selfcheck.py", "cases_ort.py", "cases_ort_attributes.py", "cases_released.py"]
)
def test_on_the_stand_in_driver(tmp_path, cases):
    flags = ["c++", "-std=c++17", "-shared", "-fPIC"]
    subprocess.run(
        [*flags, HERE / "libcuda.cc", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"], check=True
    )
    shim = [HERE / "as_cpu.cc", "-fvisibility=hidden", f"-I{ROOT}/plugins/ort/csrc", tmp_path / "libcuda.so.1"]
    subprocess.run([*flags, *shim, "-o", tmp_path / "as_cpu.so"], check=True)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")])),
        "PYTHONPATH": str(ROOT),
        "TRT_ATTN_CACHE": str(tmp_path / "cache"),
        "REAL_LIBRARY": library_path(),
        "AS_CPU_LIBRARY": str(tmp_path / "as_cpu.so"),
    }
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", HERE / cases]
    result = subprocess.run([*command, f"--basetemp={tmp_path}/runs"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
