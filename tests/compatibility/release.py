"""What generate.py stored of release 0.1.0."""

import json
import tarfile
from pathlib import Path

from safetensors.torch import load_file

from trt_attn.formats.captures import read_capture
from trt_attn.ops.accuracy import relative_error

_FOLDER = Path(__file__).with_name("0.1.0")
INTERFACE = json.loads((_FOLDER / "interface.json").read_text())


def unpack(folder):
    """It then holds `bundle` (with its `pipeline`, an engine and kernels), `repository` and `capture.safetensors`."""
    with tarfile.open(_FOLDER / "files.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def captured_feed(folder):
    """The graph's inputs in the capture."""
    arguments = read_capture(folder / "capture.safetensors")
    inputs = json.loads((folder / "bundle/manifest.json").read_text())["inputs"]
    return {
        name: x.float() if inputs[name]["dtype"] == "fp32" else x for name, x in arguments.items() if name in inputs
    }


def assert_released_output(folder, sample):
    """For the captured inputs. Another CPU or kernel may round differently, by about a step of bf16."""
    assert relative_error(sample, load_file(folder / "output.safetensors")["sample"]) < 2**-7
