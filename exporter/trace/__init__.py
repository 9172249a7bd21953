"""Runs a model's own `forward` under torch.export, and turns the trace into one ONNX graph without weights."""

import inspect
import io
import logging
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import IdentityEliminationPass
from torch import nn
from torch._dynamo.exc import UncapturedHigherOrderOpError
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves, tree_map_only, tree_unflatten

from trt_attn.errors import InputError, TraceError
from trt_attn.exporter.passes.fuse_attention import fuse_attention
from trt_attn.exporter.passes.fuse_norm_rope import fuse_norm_rope
from trt_attn.exporter.passes.infer_missing_types import infer_missing_types
from trt_attn.exporter.passes.join_weights import join_weights
from trt_attn.exporter.passes.lift_weights import Weights, lift_weights
from trt_attn.exporter.passes.name_dimensions import name_dimensions
from trt_attn.exporter.passes.narrow_float64 import narrow_float64
from trt_attn.exporter.passes.random_values import given_values
from trt_attn.exporter.passes.skip_expands import skip_expands
from trt_attn.exporter.trace.blocks import BlockCall, BlockMarker, repeats_of, values_escape
from trt_attn.exporter.trace.modes import ComplexAsPairs, KeepSizesDynamic, OneDtype, ProjectOnce
from trt_attn.families.blocks import find_blocks
from trt_attn.families.weightless import install_output_hooks
from trt_attn.formats.module_call import Arguments
from trt_attn.ops.nodes import OPSET


@dataclass
class Trace:
    model: ir.Model  # with markers around the first block of each kind, and in place of the others
    weights: Weights
    calls: list[BlockCall]
    program: ExportedProgram  # It holds what the tracer assumed about the sizes.

    def result(self) -> Any:
        """What the module returned, with the tracer's tensors, which have no values."""
        outputs = [getattr(node, "meta", {"val": node})["val"] for node in self.program.graph.output_node().args[0]]
        return tree_unflatten(outputs, self.program.call_spec.out_spec)


def trace(
    module: nn.Module,
    arguments: Arguments,
    dynamic_shapes: Any,
    weights: Collection[str],
    op_attributes: Mapping[str, Any],
    narrow: bool = False,
) -> Trace:
    """Trace one call. `weights` names the tensors that stay out of the graph; those may be on the meta device.

    `dynamic_shapes` is as in `torch.onnx.export`. With `narrow`, what the module computes in float64 becomes fp32.
    Raises InputError if the module's code cannot be traced.
    """
    install_output_hooks(module)
    named, axes = named_arguments(module, arguments, dynamic_shapes)
    try:
        with quiet(), _allocated(module):
            program, calls = _with_markers(
                module, arguments, axes if isinstance(dynamic_shapes, Mapping) else dynamic_shapes, weights
            )
            given = given_values(program, tree_leaves(arguments), weights)
            fuse_norm_rope(program.graph, given, repeats_of(program.graph, calls), op_attributes)
            fuse_attention(program, op_attributes, type(module).__name__)
            converted = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
            assert converted is not None and converted.exported_program is not None
            model = converted.model
            name_dimensions(model.graph, converted.exported_program, tree_leaves(arguments), named, axes)
            lifted = lift_weights(model.graph, weights)
            onnxscript.optimizer.optimize_ir(model)
            IdentityEliminationPass()(model)
    except Exception as error:  # The module's code may raise anything.
        cause = cause_of(error)
        raise TraceError(f"Cannot export {type(module).__name__} with these inputs and options: {cause}") from error
    join_weights(model.graph, lifted)
    skip_expands(model.graph)
    if narrow:
        narrow_float64(model.graph)
    infer_missing_types(model)
    return Trace(model, lifted, calls, program)


def named_arguments(
    module: nn.Module, arguments: Arguments, dynamic_shapes: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments, and their entries in `dynamic_shapes`, each by its parameter's name."""
    try:
        named = inspect.signature(module.forward).bind(*arguments[0], **arguments[1]).arguments
    except TypeError as error:
        raise InputError(f"Cannot export {type(module).__name__} with these inputs and options: {error}") from error
    if isinstance(dynamic_shapes, Mapping):
        return named, dict.fromkeys(named) | dict(dynamic_shapes)
    return named, dict(zip(named, dynamic_shapes or (), strict=False))


def _with_markers(
    module: nn.Module, arguments: Arguments, dynamic_shapes: Any, weights: Collection[str]
) -> tuple[ExportedProgram, list[BlockCall]]:
    unnamed = tree_map_only(str, lambda _: torch.export.Dim.DYNAMIC, dynamic_shapes)
    marker = BlockMarker(find_blocks(module), weights)
    try:
        with marker.marking():
            program = export_program(module, arguments, unnamed)
        if not (marker.has_side_effects or values_escape(program.graph)):
            return program, marker.calls
    except Exception as error:
        # torch.cond compiles its branches, and cannot follow how the marker records a block's attributes.
        if not (marker.has_side_effects or isinstance(error, UncapturedHigherOrderOpError)):
            raise
    return export_program(module, arguments, unnamed), []  # Every block is traced where it is called.


def export_program(module: nn.Module, arguments: Arguments, dynamic_shapes: Any) -> ExportedProgram:
    """PyTorch restores the attributes that a trace changes, but leaves those that it adds, with their fake tensors."""
    known = {part: set(vars(part)) for part in module.modules()}
    try:
        silenced = redirect_stderr(io.StringIO())  # On a failure the tracer prints all that it has traced.
        with torch.no_grad(), silenced, OneDtype(), ProjectOnce(), KeepSizesDynamic(), ComplexAsPairs():
            return torch.export.export(module, *arguments, dynamic_shapes=dynamic_shapes)
    finally:
        for part, names in known.items():
            for name in vars(part).keys() - names:
                del vars(part)[name]


@contextmanager
def _allocated(module: nn.Module) -> Iterator[None]:
    """Constants cannot mix with meta tensors. Weights that are allocated but never touched take no memory either."""
    tables: list[dict[str, Any]] = [table for part in module.modules() for table in (part._parameters, part._buffers)]
    absent = [(table, name, x) for table in tables for name, x in table.items() if x is not None and x.is_meta]
    try:
        for table, name, x in absent:
            empty = torch.empty(x.shape, dtype=x.dtype)
            table[name] = nn.Parameter(empty, requires_grad=False) if isinstance(x, nn.Parameter) else empty
        yield
    finally:
        for table, name, x in absent:
            table[name] = x


def cause_of(error: BaseException) -> str:
    """One sentence for an error from the tracer, or from the module's code."""
    while error.__cause__ is not None and not isinstance(error, InputError):
        error = error.__cause__
    if isinstance(error, GuardOnDataDependentSymNode):
        return "its code branches on a tensor's values, which a trace cannot follow. Use torch.where or torch.cond."
    if fixed := re.search(r"L\['(.+?)'\](\S*)\.size\(\)\[(\d+)\] as dynamic but .* constant \((\d+)\)", str(error)):
        name, item, axis, size = fixed.groups()
        return f"its code works only where axis {axis} of {name}{item} is {size}. Take that axis out of dynamic_shapes."
    first, *rest = [line.strip(" -") for line in str(error).strip().splitlines()] or [type(error).__name__]
    is_heading = first.endswith(":") or first.startswith("Constraints violated")
    return " ".join([first, *rest[:1]]) if is_heading else first


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter's notes concern its own internals, such as a missing torchvision."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
