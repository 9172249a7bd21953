import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.conftest import _shared_root
from tests.plugins.driver import libraries
from trt_attn.plugins.cuda.compiler import cache_folder

pytestmark = pytest.mark.slow


HERE = Path(__file__).parent
ROOT = HERE.parents[2]


def share_kernels(source, target):
    """Each group has a cache of its own, for its verdicts. What is compiled can serve all."""
    target.mkdir(parents=True, exist_ok=True)
    for path in source.glob("*-sm_90a-*.zip"):
        with suppress(OSError):  # It is there already, or on another file system.
            (target / path.name).hardlink_to(path)


@pytest.mark.parametrize("group", ["selfcheck library", "ort released ort_attributes", "step"])
def test_on_the_stand_in_driver(tmp_path, tmp_path_factory, group):
    """The files of a group share a process, since its imports take seconds."""
    if "library" not in group and not libraries.provider():
        pytest.skip("this build of ONNX Runtime has no CUDA provider")
    libraries.build(folder := tmp_path / "libraries")
    share_kernels(cache_folder(), cache := tmp_path / "cache")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
        "TRT_ATTN_CACHE": str(cache),
        "TESTS_SHARED_ROOT": str(_shared_root(tmp_path_factory)),
    }
    files = [HERE / f"cases_{name}.py" for name in group.split()]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files]
    result = subprocess.run([*command, f"--basetemp={tmp_path}/runs"], env=environment, capture_output=True, text=True)
    share_kernels(cache, cache_folder())
    assert result.returncode == 0, result.stdout + result.stderr
