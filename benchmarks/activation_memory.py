"""The memory that an engine's activations need, at a published model's width, as TensorRT-RTX's builder reports it.

Usage, from the repository's root: python -m benchmarks.activation_memory MODEL... [--size S] [--batch B]

It needs no GPU and no checkpoint: blocks reuse their memory, so it builds two of them, with weights of zeros.
"""

import argparse
import logging
import re
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory

import tensorrt_rtx

from trt_attn.backends.profile import dimension_bounds, profile_for, video_bounds
from trt_attn.backends.tensorrt import builder
from trt_attn.backends.tensorrt.arrangement import Arrangement
from trt_attn.backends.tensorrt.toolchain import Toolchain
from trt_attn.exporter.assembly import assemble
from trt_attn.exporter.families import exporter_for
from trt_attn.exporter.options import checked_options
from trt_attn.formats.bundle import WEIGHTS
from trt_attn.formats.schema import TensorSpec
from trt_attn.models.base import Ranges

_SINGLES, _WAN = {"num_layers": 0, "num_single_layers": 2}, {"_class_name": "WanTransformer3DModel", "num_layers": 2}
MODELS = {
    "flux1": {"_class_name": "FluxTransformer2DModel", **_SINGLES},
    "flux2-dev": {"_class_name": "Flux2Transformer2DModel", **_SINGLES},
    "chroma": {"_class_name": "ChromaTransformer2DModel", **_SINGLES},
    "qwen": {"_class_name": "QwenImageTransformer2DModel", "num_layers": 2},
    "wan-14b": _WAN,
    "wan-1.3b": _WAN | {"num_attention_heads": 12, "ffn_dim": 8960},
    "wan-5b": _WAN | {"num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
}


def measure(model: str, asked: dict[str, str]) -> tuple[Ranges, int]:
    """The ranges, which are the family's unless `asked`, and the bytes."""
    family, toolchain = exporter_for(MODELS[model]), Toolchain(tensorrt_rtx, None)
    size, batch, text_tokens, frames = ranges = family.default_ranges._replace(**asked)
    assembly = assemble(family.stages(checked_options("bf16", "bf16", False, False)), {})
    bounds = dimension_bounds(family.patch, size, batch, text_tokens) | video_bounds(family.patch, size, frames)
    profile = profile_for({name: TensorSpec.of(spec) for name, spec in assembly.inputs.items()}, bounds)
    Arrangement("stock", None).prepare(assembly.model, toolchain.gpu)
    builder.log.handlers = [log := BufferingHandler(10**6)]
    builder.log.setLevel(logging.DEBUG)
    with TemporaryDirectory() as folder:
        with Path(folder, WEIGHTS).open("wb") as file:
            file.truncate(assembly.weights_bytes)
        builder.build_engine(assembly.model, Path(folder), toolchain, profile)
    said = " ".join(record.getMessage() for record in log.buffer)
    needed = int(re.findall(r"Total Activation Memory: (\d+)", said)[-1])
    tokens = bounds["batch"][-1] * bounds["image_tokens"][-1]
    if "latent_frames" in assembly.inputs["hidden_states"].shape:
        tokens *= bounds["latent_frames"][-1]
    if needed < 2 * tokens * family.model().proj_out.in_features:  # seen with 340,000 tokens or more
        raise SystemExit(f"The builder reports {needed:,} bytes, less than one hidden state. Use smaller ranges.")
    return ranges, needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    for name in Ranges._fields:
        parser.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS)
    asked = vars(parser.parse_args())
    for model in asked.pop("models"):
        ranges, needed = measure(model, asked)
        print(f"{model}: {needed / 1e9:.1f} GB for {ranges}", flush=True)


if __name__ == "__main__":
    main()
