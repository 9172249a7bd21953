"""Writes what a release promises to keep: the files that it wrote, and its public interface.

Run it with that release importable, never with the present code:

    PYTHONPATH=RELEASE python tests/compatibility/generate.py tests/compatibility/0.1.0
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from interface import describe_interface
from safetensors.torch import save_file

import trt_attn

TINY = {
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 16,
    "axes_dims_rope": (4, 6, 6),
    "joint_attention_dim": 8,
    "pooled_projection_dim": 8,
}


def write_files():
    """Into the current folder, by relative paths."""
    from trt_attn import demo_models, engine
    from trt_attn.engine.toolchain import Toolchain

    with mock.patch.dict(demo_models._SMALL, TINY):
        pipe = demo_models.seeded_pipeline()
    pipe.save_pretrained("pipeline")
    trt_attn.export("pipeline", "bundle")
    shutil.move("pipeline", "bundle")
    trt_attn.export("bundle/pipeline", "bundle")  # A checkpoint inside its bundle is recorded by a relative path.
    trt_attn.kernels(arch=["sm_90"], bundle="bundle", dump="dump")  # The interpreter runs a cubin as its PTX.

    with trt_attn.capture(pipe, "capture.safetensors", step=1):
        pipe("a red boat", width=64, height=48, num_inference_steps=2, max_sequence_length=12)
    from trt_attn.captures import read_capture

    sample = trt_attn.load("bundle", backend="ort-cpu")(**read_capture(Path("capture.safetensors"))).sample
    save_file({"sample": sample}, "output.safetensors")

    limits = {"size": "32..128", "batch": "1..2", "text_tokens": "1..16"}
    trt_attn.deploy("bundle", "repository", backend="python", runtime="ort-cpu", max_steps=7, **limits)
    next(Path("repository").glob("*.whl")).unlink()  # Only NVIDIA's container needs it, and it holds all the source.

    # Full TensorRT needs a GPU. `build` writes the record, and the engine's bytes are only its profile.
    toolchain = Toolchain(SimpleNamespace(__version__="11.4.0.1"), SimpleNamespace(name="Interpreter", arch="sm_80"))
    with mock.patch.multiple(
        engine,
        best_toolchain=lambda: toolchain,
        prepare=lambda *_, **__: 0,
        build_engine=lambda model, folder, toolchain, profile, streaming: json.dumps(profile).encode(),
    ):
        trt_attn.build("bundle", **limits)


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    print("Running", trt_attn.__file__)
    (output := Path(sys.argv[1]).resolve()).mkdir(exist_ok=True)
    (output / "interface.json").write_text(json.dumps(describe_interface(), indent=1) + "\n")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(output / "files.tar.xz", "w:xz") as archive:
        os.chdir(folder)
        write_files()
        for entry in sorted(Path().iterdir()):
            archive.add(entry, filter=anonymous)
