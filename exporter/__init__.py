"""From a checkpoint to a bundle: trace each kind of block once, repeat it, and stream the weights."""

import logging
import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn
from xxhash import xxh128

from trt_attn import progress, staging
from trt_attn.errors import InputError
from trt_attn.exporter import any_module
from trt_attn.exporter.assembly import Assembly, assemble
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.checkpoint.lora import LoraSpec
from trt_attn.exporter.families import exporter_for
from trt_attn.exporter.options import Rules, checked_options
from trt_attn.exporter.pytorch_model import checked_model
from trt_attn.formats import bundle, digests
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.manifest import Digests, Manifest, MergedLora, Source
from trt_attn.formats.schema import TensorSpec
from trt_attn.ops import dtypes, lowering
from trt_attn.ops.nodes import count_fusions

log = logging.getLogger(__name__)

_QUEUED_CHUNKS = 16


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
) -> Path:
    """Write a bundle, and return its folder: `export(checkpoint, DIR)` or `export(module, example_inputs, DIR)`.

    A checkpoint is a diffusers folder, a .safetensors file or a Hub id. `dtype` defaults to the checkpoint's, and
    `precision` to `dtype`. `portable` lowers the fused ops to standard ONNX. docs/export.md describes the rest.
    """
    if isinstance(source, nn.Module):
        _refuse("a checkpoint; apply it to the module", dtype=dtype, lora=lora, variant=variant, controlnet=controlnet)
        if output is None or example_inputs is None:
            raise InputError("A module needs inputs and a folder: trt_attn.export(module, example_inputs, DIR).")
        folder = Path(output).expanduser()
        with bundle.replacing(folder) as content:
            any_module.write_bundle(source, example_inputs, dynamic_shapes, precision, deterministic, portable, content)
    else:
        if output is None:
            example_inputs, output = None, example_inputs
        _refuse("a module; leave it out", example_inputs=example_inputs, dynamic_shapes=dynamic_shapes)
        if not isinstance(output, str | os.PathLike):
            raise InputError("A checkpoint needs a folder to go to: trt_attn.export(source, DIR).")
        folder = Path(output).expanduser()
        bundle.check_destination(folder)  # before any download
        checkpoint = Checkpoint.open(source, variant, lora_list(lora))
        for name in bundle.FILES:
            if (folder / name).exists() and any(map((folder / name).samefile, checkpoint.files())):
                raise InputError(f"{folder / name} is part of the checkpoint. Export to another folder.")
        with bundle.replacing(folder) as content:
            write_bundle(checkpoint, content, folder, dtype, precision, deterministic, portable, controlnet)
    log.info("Wrote the bundle %s.", folder)
    return Bundle.open(folder).path


def lora_list(lora: AnyPath | Sequence[LoraSpec] | None) -> list[LoraSpec]:
    return [lora] if isinstance(lora, str | os.PathLike) else list(lora or ())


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
) -> None:
    """Fill `folder`. A file inside `final`, where the bundle will be, is recorded by its relative path."""
    family = exporter_for(checkpoint.config, controlnet)
    model = checked_model(checkpoint, family, torch.bfloat16)
    if dtype is None:  # What diffusers keeps in fp32 says nothing about it.
        dtype = checkpoint.dtype([name for name, each in model.named_parameters() if each.dtype == torch.bfloat16])
    options = checked_options(dtype, precision, deterministic, portable, family.blocks(model), controlnet)
    needed = sum(each.nbytes for each in family.model(dtypes.TORCH[options.dtype]).parameters())
    staging.check_space(folder, needed, "The bundle")

    assembly = assemble(family.stages(options), options.block_precision)
    modules = {path: family.fused_ops(each) for path, each in model.named_modules() if hasattr(each, "set_processor")}
    counts = count_fusions(assembly.model.graph, modules)
    nodes = " and ".join(f"{count} {op_type}" for op_type, count in counts.items())
    log.info("Fused %d of %d attention modules: %s nodes.", counts["FlashAttention"], len(modules), nodes)
    if options.portable:
        log.warning(lowering.NOTICE, lowering.lower(assembly.model))

    weights_digest = _write_weights(checkpoint, assembly, folder / bundle.WEIGHTS)
    ir.save(assembly.model, folder / bundle.GRAPH)

    def recorded(path: Path) -> str:
        path = path.parent.resolve() / path.name if path.is_file() else path.resolve()  # A cache links to its blobs.
        return str(path.relative_to(final.resolve()) if path.is_relative_to(final.resolve()) else path)

    manifest = Manifest(
        source=Source(
            path=recorded(checkpoint.path),
            variant=checkpoint.variant,
            loras=[
                MergedLora(path=recorded(each.lora.path), scale=each.lora.scale, left_out=each.left_out)
                for each in checkpoint.adapters
            ],
            family=family.class_name,
            config=checkpoint.config,
        ),
        options=options,
        inputs={name: TensorSpec.of(spec) for name, spec in assembly.inputs.items()},
        patch=family.patch,
        fusion={"attention_modules": len(modules), **counts},
        stages=assembly.stages,
        weights_bytes=assembly.weights_bytes,
        xxh128=Digests(graph=digests.of_file(folder / bundle.GRAPH), weights=weights_digest),
    )
    (folder / bundle.MANIFEST).write_text(manifest.to_json())


def _write_weights(checkpoint: Checkpoint, assembly: Assembly, path: Path) -> str:
    """Returns the file's digest. A second thread writes, so that the disk's reading and writing overlap."""
    hasher = xxh128()

    def write_at(position: int, chunk: torch.Tensor) -> int:
        padding, data = bytes(position - file.tell()), chunk.view(torch.uint8).numpy().data
        hasher.update(padding)
        hasher.update(data)
        return file.write(padding) + file.write(data)

    task, queued = progress.task("Writing weights", assembly.weights_bytes), deque[Future[int]]()
    with task as advance, path.open("wb") as file, ThreadPoolExecutor(1) as writer:
        for offset, (dtype, keys) in assembly.layout.items():
            position = offset
            for key in keys:
                for chunk in checkpoint.chunks(key, dtypes.TORCH[dtype]):
                    queued.append(writer.submit(write_at, position, chunk))
                    position += chunk.nbytes
                    while len(queued) > _QUEUED_CHUNKS:
                        advance(queued.popleft().result())
        while queued:
            advance(queued.popleft().result())
        file.flush()
        os.fsync(file.fileno())
    return hasher.hexdigest()
