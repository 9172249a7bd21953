"""The memory that an engine's activations need, at a published model's width, as TensorRT-RTX's builder reports it
and as the memory plan estimates it.

Usage, from the repository's root: python -m benchmarks.activation_memory MODEL... [--size S] [--batch B]

It needs no GPU and no checkpoint: blocks reuse their memory, so it builds two or three, with weights of zeros.
"""

import argparse
import logging
import re
from contextlib import ExitStack
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tensorrt_rtx

from trt_attn.backends.gpu_needs import activation_bytes_per_token
from trt_attn.backends.gpu_plan import tokens_in
from trt_attn.backends.profile import dimension_bounds, profile_for, video_bounds
from trt_attn.backends.tensorrt import builder, logger
from trt_attn.backends.tensorrt.attention_options import AttentionBuildOptions
from trt_attn.backends.tensorrt.toolchain import Toolchain
from trt_attn.exporter.assembly import assemble
from trt_attn.exporter.families import exporter_for
from trt_attn.exporter.options import checked_options
from trt_attn.families.base import Ranges
from trt_attn.formats.bundle import WEIGHTS
from trt_attn.formats.schema import TensorSpec

_BOTH, _WAN = {"num_layers": 1, "num_single_layers": 2}, {"_class_name": "WanTransformer3DModel", "num_layers": 2}
MODELS = {
    "flux1": {"_class_name": "FluxTransformer2DModel", **_BOTH},
    "flux2-dev": {"_class_name": "Flux2Transformer2DModel", **_BOTH},
    "chroma": {"_class_name": "ChromaTransformer2DModel", **_BOTH},
    "qwen": {"_class_name": "QwenImageTransformer2DModel", "num_layers": 2},
    "wan-14b": _WAN,
    "wan-1.3b": _WAN | {"num_attention_heads": 12, "ffn_dim": 8960},
    "wan-5b": _WAN | {"num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
}


def measure(config: dict[str, Any], asked: dict[str, str]) -> tuple[Ranges, int, int]:
    """The ranges, which are the family's unless `asked`, the builder's bytes, and the plan's."""
    family, toolchain = exporter_for(config), Toolchain(tensorrt_rtx, None)
    size, batch, text_tokens, frames = ranges = family.default_ranges._replace(**asked)
    assembly = assemble(family.stages(checked_options("bf16", "bf16", False, False)), {})
    bounds = dimension_bounds(family.patch, size, batch, text_tokens)
    bounds |= video_bounds(family.patch, size, frames) if family.makes_video else {}
    profile = profile_for({name: TensorSpec.of(spec) for name, spec in assembly.inputs.items()}, bounds)
    tokens = tokens_in({name: high for name, (_, _, high) in bounds.items()})
    estimate = tokens * activation_bytes_per_token(assembly.model.graph, assembly.stages)
    AttentionBuildOptions("stock", None).prepare(assembly.model, toolchain.gpu)
    messages, level = BufferingHandler(10**6), logger.log.level
    with TemporaryDirectory() as folder, ExitStack() as restore:
        logger.log.addHandler(messages)
        logger.log.setLevel(logging.DEBUG)
        restore.callback(logger.log.removeHandler, messages)
        restore.callback(logger.log.setLevel, level)
        with Path(folder, WEIGHTS).open("wb") as file:
            file.truncate(assembly.weights_bytes)
        builder.build_engine(assembly.model, Path(folder), toolchain, profile)
    said = " ".join(record.getMessage() for record in messages.buffer)
    needed = int(re.findall(r"Total Activation Memory: (\d+)", said)[-1])
    if needed < 2 * tokens * family.model().proj_out.in_features:  # seen with 340,000 tokens or more
        raise SystemExit(f"The builder reports {needed:,} bytes, less than one hidden state. Use smaller ranges.")
    return ranges, needed, estimate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    for name in Ranges._fields:
        parser.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS)
    asked = vars(parser.parse_args())
    for model in asked.pop("models"):
        ranges, needed, estimate = measure(MODELS[model], asked)
        print(f"{model}: {needed / 1e9:.2f} GB, planned as {estimate / 1e9:.2f} GB, for {ranges}", flush=True)


if __name__ == "__main__":
    main()
