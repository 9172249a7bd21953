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

from tests.exporter.models import without_weights
from trt_attn.backends.gpu_needs import activation_bytes_per_token
from trt_attn.backends.gpu_plan import tokens_in
from trt_attn.backends.profile import dimension_bounds, profile_for, video_bounds
from trt_attn.backends.tensorrt import builder, logger
from trt_attn.backends.tensorrt.attention_options import AttentionBuildOptions
from trt_attn.backends.tensorrt.toolchain import Toolchain
from trt_attn.exporter.weights_file import placed_after
from trt_attn.families import family_for
from trt_attn.families.base import Ranges
from trt_attn.formats.bundle import WEIGHTS
from trt_attn.ops.nodes import new_model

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
    family, toolchain = family_for(config), Toolchain(tensorrt_rtx, None)
    size, batch, text_tokens, frames = ranges = family.default_ranges._replace(**asked)
    writer, end = without_weights(family), 0
    for weight in [value for value in writer.graph.inputs if value.name not in writer.inputs]:
        weight.const_value = tensor = placed_after(end, weight.name, weight.dtype, weight.shape)
        writer.graph.inputs.remove(weight)
        writer.graph.register_initializer(weight)
        end = tensor.offset + tensor.nbytes
    model = new_model(writer.graph)
    bounds = dimension_bounds(family.patch, size, batch, text_tokens)
    bounds |= video_bounds(family.patch, size, frames) if family.makes_video else {}
    profile = profile_for(writer.inputs, bounds)
    tokens = tokens_in({name: high for name, (_, _, high) in bounds.items()})
    estimate = tokens * activation_bytes_per_token(writer.graph, writer.stages)
    AttentionBuildOptions("stock", None).prepare(model, toolchain.gpu)
    messages, level = BufferingHandler(10**6), logger.log.level
    with TemporaryDirectory() as folder, ExitStack() as restore:
        logger.log.addHandler(messages)
        logger.log.setLevel(logging.DEBUG)
        restore.callback(logger.log.removeHandler, messages)
        restore.callback(logger.log.setLevel, level)
        with Path(folder, WEIGHTS).open("wb") as file:
            file.truncate(end)
        builder.build_engine(model, Path(folder), toolchain, profile)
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
