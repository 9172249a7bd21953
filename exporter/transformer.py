"""Exports the checkpoint of a family's transformer, with the inputs that the family declares."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from trt_attn import progress, staging
from trt_attn.errors import InputError
from trt_attn.exporter.bundle_writer import BundleWriter
from trt_attn.exporter.calibration import Calibration
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.layer_formats import bundle_bytes, layer_formats
from trt_attn.exporter.options import Rules, checked_options, op_attributes
from trt_attn.exporter.passes.name_dimensions import SIZE
from trt_attn.exporter.passes.sparsify_attention import require_sparse
from trt_attn.exporter.pytorch_model import checked_model
from trt_attn.exporter.trace import Trace, trace
from trt_attn.exporter.trace.guards import guards_of
from trt_attn.families import FixedInputFamily, fixed_family_for
from trt_attn.families.base import TEXT
from trt_attn.families.blocks import find_blocks
from trt_attn.families.dimensions import with_derived
from trt_attn.formats.guards import Guard, dimensions_in
from trt_attn.formats.manifest import UNQUANTIZED, ExportOptions, Source
from trt_attn.lora import merged
from trt_attn.ops import FlashAttention, FusedQKNormRope, dtypes
from trt_attn.sizes import Size

OUTPUT = "sample"
_FP32_INPUTS = ("*timestep", "guidance", "*_ids", "cos", "sin", "*_scale")  # Any other float has the bundle's dtype.
# Two example calls: the batch, the text's tokens, the image's rows, columns and frames, and any other dimension.
# The sizes are distinct primes, so that a size tells which dimension an axis has.
_EXAMPLES = ((2, 11, 5, 7, 3, 13), (3, 29, 17, 19, 5, 23))
_TRIAL_SIZES = (1, 2, 3, 64, 4097, 100_003)


def write_bundle(
    checkpoint: Checkpoint,
    folder: Path,
    final: Path,
    dtype: str | None = None,
    precision: Rules = None,
    deterministic: bool = False,
    portable: bool = False,
    controlnet: str | None = None,
    quantize: Rules = None,
    calibration: Calibration | None = None,
    max_lora_rank: int | None = None,
    sparse_attention: bool = False,
) -> None:
    """Fill `folder`. A file inside `final`, where the bundle will be, is recorded by its relative path."""
    family = fixed_family_for(checkpoint.config, controlnet)
    model = checked_model(checkpoint, family, torch.bfloat16)
    family.check_exportable()
    dtype = dtype or checkpoint_dtype(checkpoint, model)
    options = checked_options(dtype, precision, deterministic, portable, find_blocks(model), controlnet)
    model = model if options.dtype == "bf16" else family.model(dtypes.TORCH[options.dtype])
    formats = layer_formats(quantize, checkpoint, model, options, family)
    if calibration and not formats:
        raise InputError("--calibration is for quantised layers. Add --quantize fp8, or leave it out.")
    staging.check_space(folder, bundle_bytes(model, formats), "The bundle")

    traced = trace_family(family, model, options)
    writer = BundleWriter(traced, model, options.block_precision, folder)
    _check_fully_fused(writer)
    if sparse_attention:
        writer.make_sparse()
        require_sparse(family.class_name, writer.stages, writer.left_dense)
    if formats := writer.formats_in_graph(formats):
        options = options.model_copy(update={"quantize": formats, "calibration_calls": len(calibration or ())})
    if max_lora_rank:
        options = options.model_copy(update={"max_lora_rank": max_lora_rank})
    quantized = [path for path, format in formats.items() if format != UNQUANTIZED]
    amax = calibration and calibration.measure(checkpoint, family, options.dtype, writer.inputs, quantized)
    writer.write_graph(options, checkpoint.chunks, checkpoint, amax or {})

    guards = [guard for guard in guards_of(traced.program, writer.inputs).required if _can_fail(guard)]
    source = Source(**source_fields(checkpoint, folder, final), family=family.class_name, guards=guards)
    writer.write_manifest(source, options, family.patch)


def checkpoint_dtype(checkpoint: Checkpoint, model: nn.Module) -> str:
    """The dtype to export by default. `model` is in bf16: what diffusers keeps in fp32 says nothing about it."""
    return checkpoint.dtype([name for name, weight in model.named_parameters() if weight.dtype == torch.bfloat16])


def recorded_path(path: Path, final: Path) -> str:
    """The path for a manifest. It is relative if it lies inside `final`, where the bundle will be."""
    path = path.parent.resolve() / path.name if path.is_file() else path.resolve()  # A cache links to its blobs.
    return str(path.relative_to(final.resolve()) if path.is_relative_to(final.resolve()) else path)


def source_fields(checkpoint: Checkpoint, folder: Path, final: Path) -> dict[str, Any]:
    """What a manifest records of the checkpoint. This also copies its merged LoRAs into `folder`."""
    loras = enumerate(zip(checkpoint.loras, checkpoint.adapters, strict=True))
    return {
        "path": recorded_path(checkpoint.path, final),
        "variant": checkpoint.variant,
        "loras": [merged.keep(adapter, lora.scale, folder, index) for index, (lora, adapter) in loras],
        "ip_adapters": [recorded_path(file, final) for file in checkpoint.ip_adapter_files],
        "given_config": checkpoint.given_config,
        "config": checkpoint.config,
    }


def trace_family(family: FixedInputFamily, model: Any, options: ExportOptions) -> Trace:
    """Trace `model` from the graph's inputs. The family may change the model, so it is of no use afterwards."""
    (inputs, sizes), (other_inputs, other_sizes) = (_example(family, options.dtype, *numbers) for numbers in _EXAMPLES)
    names = {(size, other_sizes[name]): name for name, size in reversed(sizes.items())}
    shapes = {
        name: [
            size if size == other else names[size, other]
            for size, other in zip(x.shape, other_inputs[name].shape, strict=True)
        ]
        for name, x in inputs.items()
    }
    shapes[TEXT][1] = "text_tokens"  # even where the examples must all have one length
    dynamic = {
        name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)} for name, shape in shapes.items()
    }

    def forward(model: Any, inputs: dict[str, Tensor]) -> Tensor:
        _declare_equal_sizes(inputs, dynamic)
        return type(model).forward(model, **family.model_arguments(model, dict(inputs)), return_dict=False)[0]

    model.forward = MethodType(forward, model)
    with progress.task("Tracing each kind of block"):
        traced = trace(
            model, ((inputs,), {}), (dynamic,), model.state_dict().keys(), op_attributes(options), narrow=True
        )
    graph = traced.model.graph
    for value, (name, shape) in zip(graph.inputs, shapes.items(), strict=False):
        value.name, value.shape = name, ir.Shape(shape)
    graph.outputs[0].name = OUTPUT
    smallest = sizes | dict.fromkeys(family.other_bounds, 1)  # A reference of one token stands for none.
    _use_known_names(graph, (sizes, other_sizes, with_derived(smallest)))
    return traced


def _example(
    family: FixedInputFamily, dtype: str, batch: int, text: int, rows: int, columns: int, frames: int, other: int
) -> tuple[dict[str, Tensor], dict[str, int]]:
    """The graph's inputs for one call, and the size of each dimension that has a name."""
    lengths = {name: other + 18 * index for index, name in enumerate(family.other_bounds)}
    family = family.within({name: [length] for name, length in lengths.items()})
    size = Size(columns * family.patch, rows * family.patch)
    inputs = family.graph_inputs(family.example_inputs(size, batch, text, torch.Generator().manual_seed(0), frames))
    for name, x in inputs.items():
        is_fp32 = any(fnmatchcase(name, pattern) for pattern in _FP32_INPUTS)
        wanted = x.dtype if not x.is_floating_point() else torch.float32 if is_fp32 else dtypes.TORCH[dtype]
        inputs[name] = x.to(wanted, memory_format=torch.contiguous_format, copy=True)
    video = {"latent_frames": frames, "latent_height": 2 * rows, "latent_width": 2 * columns}
    image = video if family.makes_video else {"image_tokens": rows * columns}
    return inputs, with_derived({"batch": batch, "text_tokens": inputs[TEXT].shape[1], **image, **lengths})


def _declare_equal_sizes(inputs: Mapping[str, Tensor], dynamic: Mapping[str, Mapping[int, str]]) -> None:
    """Tell the tracer which sizes agree, so that it writes each dimension in one way."""
    sizes: dict[str, Any] = {}
    for name, axes in dynamic.items():
        for axis, dimension in axes.items():
            torch._check(sizes.setdefault(dimension, inputs[name].shape[axis]) == inputs[name].shape[axis])
    if "tokens" in sizes:
        torch._check(sizes["tokens"] == sizes["text_tokens"] + sizes["image_tokens"])


def _use_known_names(graph: ir.Graph, examples: Sequence[Mapping[str, int]]) -> None:
    """Write `tokens` for `text_tokens + image_tokens`, and so on, where the two agree in all the examples."""
    names: dict[Any, str] = {tuple(sizes[name] for sizes in examples): name for name in reversed(list(examples[0]))}
    known: dict[str, str] = {}

    def renamed(size: Any) -> Any:
        if isinstance(size, int) or (text := getattr(size, "value", size)) is None:
            return size
        if text not in known:
            known[text] = names.get(tuple(ir.SymbolicDim(text).evaluate(sizes) for sizes in examples), text)
        return known[text]

    for value in (value for node in graph for value in node.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(map(renamed, value.shape))
        if SIZE in value.meta:
            value.meta[SIZE] = renamed(value.meta[SIZE])


def _can_fail(guard: Guard) -> bool:
    """Whether sizes that agree with each other can break it. Every call is checked for that agreement anyway."""
    names = [name for name in dimensions_in(guard) if name != "tokens"]
    grid = dict(zip(names, np.ix_(*[_TRIAL_SIZES] * len(names)), strict=True))
    sizes: dict[str, Any] = {
        name: 2 * size if name in ("latent_height", "latent_width") else size for name, size in grid.items()
    }
    return not guard.holds(with_derived(sizes)).all() if names else True


def _check_fully_fused(writer: BundleWriter) -> None:
    """A family's every attention module becomes FlashAttention, and every self-attention FusedQKNormRope too."""
    found = {(op.path, op.op_type) for op in writer.ops}
    for path, module in writer.module.named_modules():
        if hasattr(module, "set_processor"):
            for op in (
                (FlashAttention,) if getattr(module, "is_cross_attention", False) else (FusedQKNormRope, FlashAttention)
            ):
                if (path, op.__name__) not in found:
                    raise InputError(
                        f"{path} did not become {op.__name__}, so the bundle would be slower than it should. "
                        "Use the version of diffusers in trt-attn's constraints.txt, and an unmodified model."
                    )
