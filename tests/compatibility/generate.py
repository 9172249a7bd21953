"""Writes the files that a release must keep opening, with the results that it gave for them.

Run it with that release importable, never with the present code. It is written for 0.2.0:

    PYTHONPATH=RELEASE python tests/compatibility/generate.py tests/compatibility/0.2.0
"""

import base64
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import openai
import torch
from safetensors.torch import save_file

import trt_attn
from trt_attn import engine
from trt_attn.backends.tensorrt.toolchain import Toolchain
from trt_attn.formats.captures import read_capture
from trt_attn.tools import demo_models

TINY = {
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 16,
    "axes_dims_rope": (4, 6, 6),
    "joint_attention_dim": 8,
    "pooled_projection_dim": 8,
}
RANGES = {"size": "32..128", "batch": "1..2", "text_tokens": "1..16"}


def save_lora(file):
    """For one layer of the transformer, and one of CLIP."""
    layers = {"transformer.transformer_blocks.0.attn.to_v": 32, "text_encoder.encoder.layers.0.self_attn.v_proj": 8}
    shapes = {f"{layer}.lora_A.weight": (2, width) for layer, width in layers.items()}
    shapes |= {f"{layer}.lora_B.weight": (width, 2) for layer, width in layers.items()}
    save_file({name: torch.randn(shape) for name, shape in shapes.items()}, file)


def write_files():
    """Into the current folder, by relative paths."""
    with mock.patch.dict(demo_models._SMALL, TINY):
        pipe = demo_models.seeded_pipeline()
    pipe.save_pretrained("pipeline")
    trt_attn.export("pipeline", "bundle")
    Path("pipeline").rename("bundle/pipeline")  # What lies inside its bundle is recorded by a relative path.
    save_lora("bundle/merged.safetensors")
    trt_attn.export("bundle/pipeline", "bundle", lora="bundle/merged.safetensors", quantize="fp8", max_lora_rank=4)

    with trt_attn.capture(pipe, "capture.safetensors", step=1):
        pipe("a red boat", width=64, height=48, num_inference_steps=2, max_sequence_length=12)
    sample = trt_attn.load("bundle", backend="ort-cpu")(**read_capture(Path("capture.safetensors"))).sample
    save_file({"sample": sample}, "output.safetensors")

    save_lora(served := Path("served.safetensors"))
    trt_attn.deploy("bundle", "repository", backend="python", runtime="ort-cpu", lora={"style": served}, **RANGES)
    served.unlink()
    next(Path("repository").glob("*.whl")).unlink()  # Only NVIDIA's container needs it, and it holds all the source.
    with trt_attn.serve("repository", http_port=0, grpc_port=0, metrics_port=0) as server:
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"http://{server.api}/v1", api_key="none", http_client=direct)
        for name, choice in {"plain": {}, "style": {"loras": {"style": 1}}}.items():
            answer = client.images.generate(prompt="a boat", size="64x48", extra_body={"seed": 5, "steps": 2} | choice)
            Path(f"{name}.png").write_bytes(base64.b64decode(answer.data[0].b64_json))

    # Full TensorRT needs a GPU. `build` writes the record, and the engine's bytes are only its profile.
    toolchain = Toolchain(SimpleNamespace(__version__="11.4.0.1"), SimpleNamespace(name="Interpreter", arch="sm_89"))
    with mock.patch.multiple(
        engine,
        best_toolchain=lambda: toolchain,
        build_engine=lambda model, folder, toolchain, profile, *_: json.dumps(profile).encode(),
    ):
        trt_attn.build("bundle", attention="stock", **RANGES)


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    print("Running", trt_attn.__file__)
    (output := Path(sys.argv[1]).resolve()).mkdir(exist_ok=True)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(output / "files.tar.xz", "w:xz") as archive:
        os.chdir(folder)
        write_files()
        for entry in sorted(Path().iterdir()):
            archive.add(entry, filter=anonymous)
