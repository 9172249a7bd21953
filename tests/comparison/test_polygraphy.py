"""The real `polygraphy` command, with the runners that installing the package adds to it."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.comparison import faults
from tests.comparison.faults import BLOCK, compare

pytestmark = pytest.mark.slow


SAMPLE = Path(__file__).parents[2] / "samples" / "polygraphy_run.sh"


def polygraphy(*arguments):
    """In this process, which has imported everything already."""
    from polygraphy.tools._main import main

    return main(["run", *map(str, arguments)])


def test_the_sample(shared_bundle, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run([SAMPLE, shared_bundle, tmp_path], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"PASSED \| Output: 'sample'", result.stdout)
    assert "Input tensor" not in result.stdout  # Polygraphy had no need to cast or reshape one.


def test_the_printed_command_passes_until_there_is_a_fault(bundle, tmp_path, caplog):
    caplog.set_level("INFO", "trt_attn")
    compare(bundle, save_inputs=tmp_path / "my inputs.json", save_outputs=tmp_path / "outputs.json")
    arguments = shlex.split(caplog.messages[-1].partition("polygraphy run ")[2])
    assert polygraphy(*arguments) == 0
    faults.swap_inputs((0, 5), (1, 6), (2, 7))(bundle)
    assert polygraphy(*arguments) == 1


def test_polygraphys_own_inputs_and_marked_outputs(shared_bundle, tmp_path):
    from polygraphy.comparator import RunResults

    name, file = f"{BLOCK}/hidden_states", tmp_path / "outputs.json"
    assert polygraphy(shared_bundle, "--trt-attn-ort-cpu", "--onnx-outputs", name, "--save-outputs", file) == 0
    ((_, (outputs,)),) = RunResults.load(str(file)).items()
    assert {name: (x.dtype, x.shape) for name, x in outputs.items()} == {name: (np.float32, (1, 1, 256))}
    assert np.abs(outputs[name]).max() > 0


def test_a_generated_script_runs(shared_bundle, tmp_path):
    assert polygraphy(shared_bundle, "--trt-attn-ort-cpu", "--gen-script", tmp_path / "script.py") == 0
    exec((tmp_path / "script.py").read_text(), names := {})
    assert [runner.name.startswith("trt-attn-ort-cpu") for runner in names["runners"]] == [True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{bundle}/manifest.json --model-type onnx --trt-attn-ort-cpu", "is not a bundle"),
        ("{bundle} --trt-attn-ort-cpu --onnx-outputs nothing", "has no value 'nothing'"),
        ("{bundle} --trt-attn-ort-cpu --onnx-outputs mark all", "run trt-attn compare"),
        ("{bundle} --trt-attn-ort-cpu --input-shapes img_ids:[5,3]", "compare --save-inputs"),
        ("{bundle} --trt-attn-ort-cuda", "Cannot use ort-cuda: no NVIDIA GPU"),
        ("{bundle} --trt-attn-tensorrt", "Cannot use tensorrt: no NVIDIA GPU"),
    ],
)
def test_bad_input(shared_bundle, capsys, monkeypatch, arguments, message):
    monkeypatch.setattr("trt_attn.plugins.cuda.device.gpus", tuple)
    assert polygraphy(*(word.format(bundle=shared_bundle) for word in arguments.split())) == 1
    assert message in "".join(capsys.readouterr())
