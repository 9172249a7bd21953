"""From a checkpoint to a bundle: trace each kind of block once, repeat it, and stream the weights."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from trt_attn import progress, staging
from trt_attn.errors import InputError, check_count
from trt_attn.exporter.assembly import Assembly, assemble
from trt_attn.exporter.calibration import Calibration
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.checkpoint.config import read_given
from trt_attn.exporter.checkpoint.lora import LoraSpec
from trt_attn.exporter.component import write_component
from trt_attn.exporter.families import exporter_for
from trt_attn.exporter.layer_formats import layer_formats, summary
from trt_attn.exporter.options import Rules, checked_options
from trt_attn.exporter.passes.add_lora_inputs import add_lora_inputs
from trt_attn.exporter.passes.quantize_linears import LinearQuantizer
from trt_attn.exporter.pipeline import PipelineExport, point_out_second_transformer
from trt_attn.exporter.pytorch_model import checked_model
from trt_attn.exporter.weights_file import WeightsFile
from trt_attn.formats import bundle, digests
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.components import TRANSFORMER
from trt_attn.formats.manifest import UNQUANTIZED, Digests, Manifest, Source
from trt_attn.formats.module_call import split_arguments
from trt_attn.formats.schema import TensorSpec
from trt_attn.lora import merged
from trt_attn.ops import dtypes, lowering
from trt_attn.ops.nodes import count_fusions, new_model

log = logging.getLogger(__name__)

_MAX_LORA_RANK = 1024
_BYTES = {"fp8": 1.0, "int8": 1.0, "nvfp4": 0.6}  # of a weight's element, with its scales and any branch


def export(
    source: AnyPath | nn.Module,
    example_inputs: Any = None,
    output: AnyPath | None = None,
    *,
    dtype: str | None = None,
    precision: Rules = None,
    deterministic: bool = False,
    portable: bool = False,
    lora: AnyPath | Sequence[LoraSpec] | None = None,
    variant: str | None = None,
    controlnet: str | None = None,
    dynamic_shapes: Any = None,
    more_examples: list[Any] | None = None,
    quantize: Rules = None,
    calibration: AnyPath | Sequence[AnyPath] | None = None,
    max_lora_rank: int | None = None,
    config: AnyPath | None = None,
    ip_adapter: AnyPath | Sequence[AnyPath] | None = None,
    components: str | Sequence[str] | None = None,
) -> Path:
    """Write a bundle, and return its folder: `export(checkpoint, DIR)` or `export(module, example_inputs, DIR)`.

    A checkpoint is a diffusers folder, a .safetensors file or a Hub id. `dtype` defaults to the checkpoint's, and
    `precision` to `dtype`. `portable` lowers the fused ops to standard ONNX. `quantize` is fp8, int8 or nvfp4 for
    the linear layers, with `PATTERN=FORMAT` or `PATTERN=none` for some. `calibration` names files from `capture`, which
    give their activations constant scales. With `max_lora_rank`, LoRAs whose ranks add up to that can be swapped
    at run time. `config` is a JSON file of the settings that shapes cannot show. `ip_adapter` names FLUX.1's
    IP-Adapters, which become part of the graph. `more_examples` are a module's other calls: sizes that differ are
    dynamic, and each kind of call gets a graph. docs/export.md, docs/modules.md and docs/quantization.md have the rest.
    `components` is `all`, or the names of a pipeline's other models to put in the bundle: see docs/pipeline.md.
    """
    if isinstance(source, nn.Module):
        _refuse("a checkpoint; apply it to the module", dtype=dtype, lora=lora, variant=variant, controlnet=controlnet)
        _refuse("a checkpoint; save the model with save_pretrained", quantize=quantize, calibration=calibration)
        _refuse("a checkpoint; leave it out", max_lora_rank=max_lora_rank, config=config, ip_adapter=ip_adapter)
        _refuse("a pipeline's folder; save it with save_pretrained", components=components)
        if output is None or example_inputs is None:
            raise InputError("A module needs inputs and a folder: trt_attn.export(module, example_inputs, DIR).")
        folder = Path(output).expanduser()
        if not isinstance(more_examples, list | None):
            raise InputError(f"more_examples is a {type(more_examples).__name__}, expected a list of examples.")
        calls = {"": [split_arguments(example) for example in (example_inputs, *(more_examples or ()))]}
        with bundle.replacing(folder) as content:
            write_component(
                source,
                calls,
                content,
                dynamic_shapes=dynamic_shapes,
                precision=precision,
                deterministic=deterministic,
                portable=portable,
            )
    else:
        if output is None:
            example_inputs, output = None, example_inputs
        _refuse("a module; leave it out", example_inputs=example_inputs, dynamic_shapes=dynamic_shapes)
        _refuse("a module; leave it out", more_examples=more_examples)
        if not isinstance(output, str | os.PathLike):
            raise InputError("A checkpoint needs a folder to go to: trt_attn.export(source, DIR).")
        folder = Path(output).expanduser()
        check_count("--max-lora-rank", max_lora_rank, _MAX_LORA_RANK)
        bundle.check_destination(folder)  # before any download
        captures = Calibration(_paths(calibration)) if calibration else None
        given = None if config is None else read_given(config)
        checkpoint = Checkpoint.open(source, variant, lora_list(lora), given, _paths(ip_adapter))
        for name in bundle.FILES:
            if (folder / name).exists() and any(map((folder / name).samefile, checkpoint.files())):
                raise InputError(f"{folder / name} is part of the checkpoint. Export to another folder.")
        pipeline = PipelineExport(source, checkpoint, components, folder, precision, quantize) if components else None
        point_out_second_transformer(checkpoint, pipeline)

        def write_transformer(name: str, weights: Checkpoint, destination: Path, dtype: str | None) -> None:
            floor, formats = pipeline.rules[name] if pipeline else (precision, quantize)
            final, calibrated = (folder, captures) if name == TRANSFORMER else (folder / name, None)
            choices = dtype, floor, deterministic, portable, controlnet, formats
            write_bundle(weights, destination, final, *choices, calibrated, max_lora_rank)

        with bundle.replacing(folder) as content:
            write_transformer(TRANSFORMER, checkpoint, content, dtype)
            if pipeline:
                pipeline.write(content, write_transformer, is_dtype_given=dtype is not None)
    log.info("Wrote the bundle %s.", folder)
    return Bundle.open(folder).path


def lora_list(lora: AnyPath | Sequence[LoraSpec] | None) -> list[LoraSpec]:
    return [lora] if isinstance(lora, str | os.PathLike) else list(lora or ())


def _paths(named: AnyPath | Sequence[AnyPath] | None) -> list[Path]:
    return [Path(each).expanduser() for each in ([named] if isinstance(named, str | os.PathLike) else named or ())]


def _refuse(purpose: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InputError(f"{name} is only for {purpose}.")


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
) -> None:
    """Fill `folder`. A file inside `final`, where the bundle will be, is recorded by its relative path."""
    family = exporter_for(checkpoint.config, controlnet)
    model = checked_model(checkpoint, family, torch.bfloat16)
    if dtype is None:  # What diffusers keeps in fp32 says nothing about it.
        dtype = checkpoint.dtype([name for name, each in model.named_parameters() if each.dtype == torch.bfloat16])
    options = checked_options(dtype, precision, deterministic, portable, family.blocks(model), controlnet)
    if formats := layer_formats(quantize, checkpoint, family, options):
        options = options.model_copy(update={"quantize": formats, "calibration_calls": len(calibration or ())})
    elif calibration:
        raise InputError("--calibration is for quantised layers. Add --quantize fp8, or leave it out.")
    staging.check_space(folder, _bundle_bytes(family.model(dtypes.TORCH[options.dtype]), formats), "The bundle")

    assembly = assemble(family.stages(options), options.block_precision)
    modules = {path: family.fused_ops(each) for path, each in model.named_modules() if hasattr(each, "set_processor")}
    counts = count_fusions(assembly.model.graph, modules)
    nodes = " and ".join(f"{count} {op_type}" for op_type, count in counts.items())
    log.info("Fused %d of %d attention modules: %s nodes.", len(modules), len(modules), nodes)
    if max_lora_rank:
        options = options.model_copy(update={"max_lora_rank": max_lora_rank})
        add_lora_inputs(assembly, model, dtypes.ONNX[options.dtype], max_lora_rank)
    if options.portable:
        log.warning(lowering.NOTICE, lowering.lower(assembly.model))

    quantized = [path for path, format in formats.items() if format != UNQUANTIZED]
    amax = calibration.measure(checkpoint, family, options.dtype, assembly.inputs, quantized) if calibration else {}
    with WeightsFile.create(folder / bundle.WEIGHTS) as weights:
        quantizer = LinearQuantizer(assembly.model.graph, checkpoint, weights, formats, amax)
        _write_weights(checkpoint, assembly, weights, quantizer)
    ir.save(assembly.model, folder / bundle.GRAPH)

    def recorded(path: Path) -> str:
        path = path.parent.resolve() / path.name if path.is_file() else path.resolve()  # A cache links to its blobs.
        return str(path.relative_to(final.resolve()) if path.is_relative_to(final.resolve()) else path)

    manifest = Manifest(
        source=Source(
            path=recorded(checkpoint.path),
            variant=checkpoint.variant,
            loras=[
                merged.keep(adapter, lora.scale, folder, index)
                for index, (lora, adapter) in enumerate(zip(checkpoint.loras, checkpoint.adapters, strict=True))
            ],
            ip_adapters=list(map(recorded, checkpoint.ip_adapter_files)),
            given_config=checkpoint.given_config,
            family=family.class_name,
            config=checkpoint.config,
        ),
        options=options,
        inputs={name: TensorSpec.of(spec) for name, spec in assembly.inputs.items()},
        patch=family.patch,
        fusion={"attention_modules": len(modules), **counts},
        stages=assembly.stages,
        weights_bytes=weights.size,
        xxh128=Digests(graph=digests.of_file(folder / bundle.GRAPH), weights=weights.hasher.hexdigest()),
    )
    (folder / bundle.MANIFEST).write_text(manifest.to_json())
    if formats:
        _report_linears(manifest)


def _bundle_bytes(model: nn.Module, formats: Mapping[str, str]) -> int:
    """Roughly."""
    formats = {f"{path}.weight": format for path, format in formats.items()}
    sizes = (x.numel() * _BYTES.get(formats.get(name, ""), x.itemsize) for name, x in model.named_parameters())
    return int(sum(sizes))


def _write_weights(checkpoint: Checkpoint, assembly: Assembly, file: WeightsFile, quantizer: LinearQuantizer) -> None:
    """Stream each weight into the file. Those that are quantised change the graph, and their stage's record."""
    with progress.task("Writing weights", assembly.weights_bytes) as advance:
        for index, stage in enumerate(assembly.stages):
            linears = []
            for value, keys in assembly.weights[stage.path].items():
                planned = value.const_value
                assert planned is not None
                if quantizer.wants(keys):
                    linears += quantizer.replace(value, keys)
                else:
                    dtype = dtypes.TORCH[dtypes.name_of(planned.dtype)]
                    chunks = (chunk for key in keys for chunk in checkpoint.chunks(key, dtype))
                    value.const_value = file.add(str(value.name), planned.dtype, planned.shape, chunks)
                advance(planned.nbytes)
            if linears:
                assembly.stages[index] = stage.model_copy(update={"linears": linears})
    assembly.model = new_model(assembly.model.graph)


def _report_linears(manifest: Manifest) -> None:
    linears, options = manifest.linears(), manifest.options
    log.info("%s", summary(options.quantize, options.dtype))
    if kept := sum(len(each.layers) for each in linears if each.from_checkpoint):
        log.info("%d keep the checkpoint's own codes and scales.", kept)
    by_token = [layer for each in linears if each.input_scale is None for layer in each.layers]
    constant = sum(len(each.layers) for each in linears) - len(by_token)
    log.info("The activations of %d are scaled per token, and of %d by a constant.", len(by_token), constant)
    if by_token and options.calibration_calls:
        log.warning(
            "Calibration does not apply where the input is rotated, all zero or never seen, as in %s.", by_token[0]
        )
