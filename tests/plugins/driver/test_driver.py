import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.plugins.driver import libraries

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


@pytest.mark.parametrize(
    "cases",
    [
        "cases_selfcheck.py",
        "cases_ort.py",
        "cases_ort_attributes.py",
        "cases_released.py",
        "cases_library.py",
        "cases_step.py",
    ],
)
def test_on_the_stand_in_driver(tmp_path, cases):
    if cases.startswith(("cases_ort", "cases_released", "cases_step")) and not libraries.provider():
        pytest.skip("this build of ONNX Runtime has no CUDA provider")
    libraries.build(folder := tmp_path / "libraries")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
        "TRT_ATTN_CACHE": str(tmp_path / "cache"),
    }
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", HERE / cases]
    result = subprocess.run([*command, f"--basetemp={tmp_path}/runs"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
