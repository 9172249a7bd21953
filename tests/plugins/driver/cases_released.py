"""The kernels that release 0.1.0 stored in a bundle, on today's launcher."""

import os
import zipfile
from pathlib import Path

import onnx_ir as ir

from tests.compatibility.release import assert_released_output, captured_feed
from tests.plugins.driver import stand_in
from tests.plugins.driver.ort_on_cuda import run_step


def test_its_launch_files_and_cubins_run(released):
    (cache := Path(os.environ["TRT_ATTN_CACHE"])).mkdir(exist_ok=True)
    for ptx in released.glob("dump/sm_90a/*.ptx"):  # where the stand-in looks for a cubin's PTX
        with zipfile.ZipFile(cache / f"{ptx.stem}-sm_90a-released.zip", "w") as entry:
            entry.writestr("ptx", ptx.read_bytes())
            entry.writestr("cubin", ptx.with_suffix(".cubin").read_bytes())
    bundle = released / "bundle"
    outputs = run_step(ir.load(bundle / "model.onnx"), bundle, captured_feed(released), bundle / "kernels")
    assert_released_output(released, outputs["sample"])
    assert {name.split("_")[0] for name, stream in stand_in.launches if stream} == {"qk", "attention"}
