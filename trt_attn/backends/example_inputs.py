"""Seeded inputs for a bundle's graph, at any sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trt_attn.families import FixedInputFamily
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.example import Example
from trt_attn.formats.manifest import Manifest
from trt_attn.formats.schema import dimension_sizes
from trt_attn.lora.inputs import zeros_for
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import SPARSITY_INPUT
from trt_attn.sizes import Size

_LORA_SCALE = 0.02  # Factors of this size change a real model's layers by about a fifth.


def feed_at(bundle: Bundle, graph: ir.Graph, dimensions: Mapping[str, int], sparsity: float = 0) -> dict[str, Tensor]:
    """Make a value for every graph input, held inputs included, at the given dynamic dimensions."""
    manifest, generator = bundle.manifest, torch.Generator().manual_seed(0)
    if manifest.source.family:
        feed = _transformer_feed(manifest, dimensions, generator)
    elif manifest.source.example:
        feed = example_at(bundle, dimensions)
    else:
        specs = manifest.inputs.items()
        feed = {name: random_input(dtypes.to_torch(spec.dtype), spec.sized(dimensions)) for name, spec in specs}
    for name, zeros in zeros_for(graph).items():
        value = sparsity if name == SPARSITY_INPUT else _LORA_SCALE * torch.randn(zeros.shape, generator=generator)
        feed[name] = (zeros + value).to(zeros.dtype)
    return feed


def typed_call(
    manifest: Manifest, family: FixedInputFamily, given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Cast `given`, the arguments of diffusers' `forward`, to the bundle's dtypes. Also returns the graph's inputs."""
    input_dtypes = {name: dtypes.TORCH[spec.dtype] for name, spec in manifest.inputs.items()}

    def cast(name: str, values: Any) -> Any:
        if name in input_dtypes and input_dtypes[name].is_floating_point:
            dtype = input_dtypes[name]
        else:
            dtype = dtypes.TORCH[manifest.options.dtype]
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)

    arguments = {name: cast(name, values) for name, values in given.items()}
    return arguments, {
        name: x.to(input_dtypes.get(name, x.dtype)) for name, x in family.graph_inputs(arguments).items()
    }


def random_input(dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Make a seeded input: normally distributed floats, an all-true mask, or zeros for indices."""
    if dtype.is_floating_point:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
    return torch.full(shape, dtype == torch.bool, dtype=dtype, device="cpu")


def _transformer_feed(
    manifest: Manifest, dimensions: Mapping[str, int], generator: torch.Generator
) -> dict[str, Tensor]:
    if "latent_height" in dimensions:
        size = Size(*(dimensions[f"latent_{side}"] * manifest.patch // 2 for side in ("width", "height")))
    else:
        size = Size.squarest(dimensions["image_tokens"], manifest.patch)
    family = manifest.fixed_family().within({name: [length] for name, length in dimensions.items()})
    batch, text_tokens, frames = dimensions["batch"], dimensions["text_tokens"], dimensions.get("latent_frames", 1)
    return typed_call(manifest, family, family.example_inputs(size, batch, text_tokens, generator, frames))[1]


def example_at(bundle: Bundle, dimensions: Mapping[str, int]) -> dict[str, Tensor]:
    """The inputs that the export recorded, cut or repeated to other sizes. Indices stay distinct, and in range."""
    specs, example = bundle.manifest.inputs, Example.of(bundle).inputs
    recorded = dimension_sizes(specs, {name: x.shape for name, x in example.items()})
    feed = {name: resized(example[name], spec.sized(dimensions)) for name, spec in specs.items()}
    for name, x in example.items():
        if x.ndim != 1 or x.dtype != torch.int64 or len(x) < 2 or recorded.items() <= dimensions.items():
            continue
        if (x.diff() > 0).all():
            feed[name] = torch.arange(len(feed[name]))
        elif x.min() < x.max():  # It may choose among the rows of an input, which has then lost some.
            rows = (dimensions[axis] for axis, size in recorded.items() if size == x.max() + 1)
            feed[name] = feed[name].clamp(max=min(rows, default=int(x.max()) + 1) - 1)
    return feed


def resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Truncate or repeat `x` along each axis, so that token ids and masks keep valid values."""
    wanted = tuple(slice(size) for size in shape)
    repeats = [-(-size // length) for size, length in zip(shape, x.shape, strict=True)]
    return x[wanted].tile(repeats)[wanted].contiguous()
