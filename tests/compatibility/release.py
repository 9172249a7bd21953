"""What generate.py stored of each release."""

import json
import tarfile
from pathlib import Path

from safetensors.torch import load_file

from trt_attn.formats.captures import read_capture
from trt_attn.ops.accuracy import relative_error


def unpack(folder, release="0.1.0"):
    """It then holds `bundle` (with its `pipeline` and an engine), `repository` and `capture.safetensors`."""
    with tarfile.open(Path(__file__).parent / release / "files.tar.xz") as archive:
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
