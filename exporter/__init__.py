"""From a checkpoint or a module to a bundle: trace each kind of block once, repeat it, and stream the weights."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from trt_attn.errors import InputError, check_count
from trt_attn.exporter.calibration import Calibration
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.checkpoint.config import read_given
from trt_attn.exporter.checkpoint.lora import LoraSpec
from trt_attn.exporter.component import write_component
from trt_attn.exporter.learned_transformer import write_learned
from trt_attn.exporter.options import Rules
from trt_attn.exporter.origin import Origin, named_pipeline, read_examples, read_variations
from trt_attn.exporter.pipeline import PipelineExport, check_left_out, split_loras
from trt_attn.exporter.transformer import write_bundle
from trt_attn.families import FixedInputFamily, family_for
from trt_attn.formats import bundle
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.components import TRANSFORMER
from trt_attn.formats.module_call import split_arguments

log = logging.getLogger(__name__)

_MAX_LORA_RANK = 1024


def export(
    source: AnyPath | nn.Module,
    example_inputs: Any = None,
    output: AnyPath | None = None,
    *,
    dtype: str | None = None,
    precision: Rules = None,
    deterministic: bool = False,
    portable: bool = False,
    sparse_attention: bool = False,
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
    pipeline: AnyPath | None = None,
    pipeline_arguments: str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]] | None = None,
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
    `sparse_attention` lets `load` and the later steps take a `sparsity`: see docs/fast-attention.md.

    Most transformers' calls are learned from their pipeline: the one around `source`, or else `pipeline`, a folder or
    Hub id. Each of `pipeline_arguments`, a dict or its JSON, is a further way to call it. For a checkpoint,
    `more_examples` are files from `capture`, or calls of the transformer. docs/families.md has the rest.
    """
    if not isinstance(more_examples, list | None):
        raise InputError(f"more_examples is a {type(more_examples).__name__}, expected a list of examples.")
    if sparse_attention and portable:
        raise InputError("Standard ONNX has no sparse attention. Leave out --portable or --sparse-attention.")
    if isinstance(source, nn.Module):
        _refuse("a checkpoint; apply it to the module", dtype=dtype, lora=lora, variant=variant, controlnet=controlnet)
        _refuse("a checkpoint; save the model with save_pretrained", quantize=quantize, calibration=calibration)
        _refuse("a checkpoint; leave it out", max_lora_rank=max_lora_rank, config=config, ip_adapter=ip_adapter)
        _refuse("a pipeline's folder; save it with save_pretrained", components=components, pipeline=pipeline)
        _refuse("a pipeline's folder; give the calls as more_examples", pipeline_arguments=pipeline_arguments)
        if output is None or example_inputs is None:
            raise InputError("A module needs inputs and a folder: trt_attn.export(module, example_inputs, DIR).")
        folder = Path(output).expanduser()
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
                sparse_attention=sparse_attention,
            )
    else:
        if output is None:
            example_inputs, output = None, example_inputs
        _refuse("a module; leave it out", example_inputs=example_inputs, dynamic_shapes=dynamic_shapes)
        if not isinstance(output, str | os.PathLike):
            raise InputError("A checkpoint needs a folder to go to: trt_attn.export(source, DIR).")
        folder = Path(output).expanduser()
        check_count("--max-lora-rank", max_lora_rank, _MAX_LORA_RANK)
        bundle.check_destination(folder)  # before any download
        captures = Calibration(_paths(calibration)) if calibration else None
        given = None if config is None else read_given(config)
        examples, variations = read_examples(more_examples or ()), read_variations(pipeline_arguments)
        loras, second_loras = split_loras(lora_list(lora))
        named, its_config = named_pipeline(pipeline, variant, bool(components)) if pipeline else (None, None)
        checkpoint = Checkpoint.open(source, variant, loras, given, _paths(ip_adapter), its_config)
        for name in bundle.FILES:
            if (folder / name).exists() and any(map((folder / name).samefile, checkpoint.files())):
                raise InputError(f"{folder / name} is part of the checkpoint. Export to another folder.")
        origin = Origin(source, checkpoint, named, bool(components), examples, variations)
        checkpoint = origin.checkpoint
        family = family_for(checkpoint.config, controlnet)
        others = None
        if origin.pipeline and components:
            choices = components, folder, precision, quantize
            others = PipelineExport(origin.pipeline, checkpoint, *choices, origin.learn, second_loras)
        check_left_out(checkpoint, others.names if others else (), folder, bool(second_loras))

        def write_transformer(name: str, weights: Checkpoint, destination: Path, dtype: str | None) -> None:
            floor, formats = others.rules[name] if others else (precision, quantize)
            final, calibrated = (folder, captures) if name == TRANSFORMER else (folder / name, None)
            options: dict[str, Any] = {"deterministic": deterministic, "portable": portable, "quantize": formats}
            options |= {"calibration": calibrated, "max_lora_rank": max_lora_rank, "sparse_attention": sparse_attention}
            if isinstance(family, FixedInputFamily):
                write_bundle(weights, destination, final, dtype, floor, controlnet=controlnet, **options)
            else:
                write_learned(weights, destination, final, origin, dtype, floor, **options)

        with bundle.replacing(folder) as content:
            write_transformer(TRANSFORMER, checkpoint, content, dtype)
            if others:
                others.write(content, write_transformer, is_dtype_given=dtype is not None)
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
