"""Exports any PyTorch module, with the inputs of an example call."""

import logging
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trt_attn import progress, staging
from trt_attn.errors import InputError, TrtAttnError, first_line
from trt_attn.exporter.bundle_writer import BundleWriter
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.layer_formats import bundle_bytes
from trt_attn.exporter.module.checks import check_axes, refuse_randomness, refuse_state
from trt_attn.exporter.module.run import call_of, record, run_as_it_is
from trt_attn.exporter.module.sizes import check_repeats, checked_guards
from trt_attn.exporter.options import LinearOptions, Rules, precision_rules
from trt_attn.exporter.trace import Trace, cause_of, named_arguments, quiet, trace
from trt_attn.exporter.trace.guards import branching_at_one, guards_of
from trt_attn.formats.example import Example
from trt_attn.formats.guards import Guard
from trt_attn.formats.manifest import UNQUANTIZED, ExportOptions, Source
from trt_attn.formats.module_call import Arguments, split_arguments
from trt_attn.formats.schema import dynamic_dimensions
from trt_attn.ops import FlashAttention, dtypes
from trt_attn.ops.nodes import unnumbered

log = logging.getLogger(__name__)


def write_bundle(
    module: nn.Module,
    example_inputs: Any,
    dynamic_shapes: Any,
    precision: Rules,
    deterministic: bool,
    portable: bool,
    folder: Path,
    *,
    weights: Checkpoint | None = None,
    linears: LinearOptions | None = None,
    sparse: bool = False,
) -> None:
    """Fill `folder`. `example_inputs` is a tensor, a tuple of arguments or a dict of keywords.

    With `weights`, the module's own may be on the meta device. They are then streamed, and the module is never run.
    Only then do `linears` apply.
    """
    # Given one tensor twice, the trace would read only one of the two inputs.
    arguments = tree_map_only(Tensor, lambda x: x.detach().clone(), split_arguments(example_inputs))
    general, special = precision_rules(precision, [path for path, _ in module.named_modules() if path])
    FlashAttention(precision=general, deterministic=deterministic)  # Refuse bad options before the work.
    check_axes(*named_arguments(module, arguments, dynamic_shapes))
    state = module.state_dict()
    # Whole numbers and scalars stay in the graph, where they can give shapes.
    streamed = {name for name, x in state.items() if x.is_meta or (x.is_floating_point() and x.ndim)}
    own_dtype = dtypes.name_of(next((x.dtype for name, x in state.items() if name in streamed), torch.float32))
    options = ExportOptions(
        dtype=own_dtype,
        precision=general or own_dtype,
        deterministic=bool(deterministic),
        portable=bool(portable),
        block_precision={},
    )
    linears = linears or LinearOptions()
    staging.check_space(folder, bundle_bytes(module, linears.formats), "The bundle")

    with progress.task("Tracing the module"):
        attributes = {"precision": general, "deterministic": deterministic}
        traced = trace(module, arguments, dynamic_shapes, streamed, attributes, narrow=weights is not None)
    refuse_randomness(module, traced.model.graph)
    writer = BundleWriter(traced, module, special, folder)
    try:  # A rule for modules that make no fused call would be ignored.
        precision_rules(precision, [unnumbered(op.path)[0] for op in writer.ops])
    except InputError as error:
        raise InputError(f"Only modules with fused attention take a precision: {error}") from error
    if not (writer.ops or writer.unfused):
        log.warning("%s never calls scaled_dot_product_attention, so nothing was fused.", type(module).__name__)
    if sparse:
        writer.make_sparse()
    floats = [dtypes.name_of(x.dtype) for x in writer.graph.outputs if x.dtype and x.dtype.is_floating_point()]
    dtype = next(iter([*writer.attention_dtypes, *floats]), "fp32")
    found: dict[str, Any] = {
        "dtype": dtype,
        "precision": general or dtype,
        "block_precision": {op.path: special[op.path] for op in writer.ops if op.path in special},
    }
    if {*(formats := writer.formats_in_graph(linears.formats)).values()} - {UNQUANTIZED}:
        found |= {"quantize": formats, "calibration_calls": linears.calibration_calls}
    options = options.model_copy(update=found | ({"max_lora_rank": rank} if (rank := linears.max_lora_rank) else {}))

    source = Source(path=None, family=None, module=type(module).__name__)
    if weights:
        writer.write_graph(options, weights.chunks, weights, linears.input_amax)
        call = call_of(module, arguments, traced.result(), list(writer.inputs), _output_names(writer.graph))
        if narrowed := [name for name, x in call.feed(*arguments).items() if x.dtype == torch.float64]:
            call = call.model_copy(update={"narrowed": narrowed})
        example = Example(call.feed(*arguments), baseline={}, reference={}).save(folder)
        guards = guards_of(traced.program, writer.inputs).required
        if "_class_name" in weights.config:  # transformers branches on a length of 1 only to save work.
            risky = branching_at_one(traced.program, writer.inputs, traced.branches)
            guards += [Guard.of(">", name, 1) for name in sorted(risky)]
        source = source.model_copy(update={"call": call, "example": example, "guards": guards})
    else:
        source = _write_checked(writer, traced, arguments, options, source)
    if source.guards:
        conditions = textwrap.shorten("; ".join(map(str, source.guards)), 400, placeholder=" ... (see the manifest)")
        log.info("The bundle takes only sizes where %s.", conditions)
    writer.write_manifest(source, options)


def _write_checked(
    writer: BundleWriter, traced: Trace, arguments: Arguments, options: ExportOptions, source: Source
) -> Source:
    """Write the graph of a module that holds its weights, check it beside the module, and record its outputs."""
    module, state = writer.module, writer.module.state_dict()

    def chunks(name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        yield state[name].to("cpu", dtype).contiguous()

    with progress.task("Running the module"):
        result = _result(module, arguments)
        refuse_state(module, result, _result(module, arguments))
    writer.write_graph(options, chunks)
    with progress.task("Checking other sizes"), quiet():
        if any(call.template for call in traced.calls) and not dynamic_dimensions(writer.inputs):
            check_repeats(module, arguments, writer.inputs, writer.folder)
        guards = checked_guards(module, arguments, writer.inputs, traced, writer.folder)
    source = source.model_copy(update={"guards": guards})
    try:
        with progress.task("Recording the module's outputs"):
            call, example = record(module, arguments, result, list(writer.inputs), _output_names(writer.graph))
    except Exception as error:  # The call may hold objects, and the run in a wider dtype may not fit in memory.
        log.warning(
            "No outputs were recorded for compare, and load will take the graph's own inputs, %s. The cause: %s",
            *(", ".join(writer.inputs), first_line(error)),
        )
        return source
    return source.model_copy(update={"call": call, "example": example.save(writer.folder)})


def _output_names(graph: ir.Graph) -> list[str]:
    return [str(value.name) for value in graph.outputs]


def _result(module: nn.Module, arguments: Arguments) -> Any:
    try:
        return run_as_it_is(module, arguments)
    except TrtAttnError:
        raise
    except Exception as error:  # The trace ran on no real values.
        raise InputError(
            f"{type(module).__name__} fails on the example ({cause_of(error)}). Give inputs on which it runs."
        ) from error
