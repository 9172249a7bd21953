"""Runs a model's own `forward` under torch.export, and turns the trace into one ONNX graph without weights."""

import inspect
import io
import logging
import mmap
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import sympy
import torch
from onnx_ir.passes.common import IdentityEliminationPass
from torch import nn
from torch._dynamo.exc import UserError
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, GuardOnDataDependentSymNode
from torch.onnx._internal.exporter._errors import DispatchError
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
from trt_attn.exporter.passes.replace_bool_where import replace_bool_where
from trt_attn.exporter.passes.respell_ops import respell_ops
from trt_attn.exporter.passes.separate_weights import separate_weights
from trt_attn.exporter.passes.skip_expands import skip_expands
from trt_attn.exporter.trace.blocks import BlockCall, BlockMarker, check_contained, check_markers, repeats_of
from trt_attn.exporter.trace.branches import recording_branches
from trt_attn.exporter.trace.modes import KeepSizesDynamic, OneDtype, ProjectOnce, skipping_idle_autocast
from trt_attn.exporter.trace.state import restoring_state
from trt_attn.exporter.trace.uniform import FollowUniform
from trt_attn.families.weightless import install_output_hooks
from trt_attn.formats.module_call import Arguments
from trt_attn.ops.nodes import OPSET

log = logging.getLogger(__name__)

# A trace without markers would end in these too.
_MODELS_OWN = (InputError, GuardOnDataDependentSymNode, ConstraintViolationError, UserError, DispatchError)
_NOISY = ("torch.onnx", "onnxscript", "onnx_ir", "torch.fx.experimental.symbolic_shapes")


@dataclass
class Trace:
    model: ir.Model  # with markers around the first block of each kind, and in place of the others
    weights: Weights
    calls: list[BlockCall]
    program: ExportedProgram  # It holds what the tracer assumed about the sizes.
    branches: set[sympy.Basic]  # the conditions on sizes that the code asked about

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
    shapes = axes if isinstance(dynamic_shapes, Mapping) else dynamic_shapes
    unnamed = tree_map_only(str, lambda _: torch.export.Dim.DYNAMIC, shapes)
    leaves, name = tree_leaves(arguments), type(module).__name__

    def traced_with(marker: BlockMarker | None) -> Trace:
        with marker.marking() if marker else nullcontext(), recording_branches() as branches:
            program, calls = export_program(module, arguments, unnamed), marker.calls if marker else []
        check_contained(program.graph)
        given = given_values(program, leaves, weights)
        fuse_norm_rope(program.graph, given, repeats_of(program.graph, calls), op_attributes)
        fuse_attention(program, op_attributes, name)
        respell_ops(program)
        converted = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
        assert converted is not None and converted.exported_program is not None
        model = converted.model
        name_dimensions(model.graph, converted.exported_program, leaves, named, axes)
        lifted = lift_weights(model.graph, weights)
        with separate_weights(model.graph, lifted):
            onnxscript.optimizer.optimize_ir(model)
        IdentityEliminationPass()(model)
        check_markers(model.graph, calls)
        return Trace(model, lifted, calls, program, branches)

    try:  # With dynamic sizes, PyTorch's cache of fake tensors costs more time than it saves.
        with quiet(), _allocated(module), torch._dynamo.config.patch(fake_tensor_cache_enabled=False):
            marker = BlockMarker(module, weights)
            try:
                traced = traced_with(marker)
            except Exception as error:  # Outer code may need what a skipped block would have stored, for instance.
                if not marker.calls or isinstance(_root_of(error), _MODELS_OWN):
                    raise
                log.info("Tracing every block of %s, since none can be repeated: %s", name, cause_of(error))
                traced = traced_with(None)
    except Exception as error:  # The module's code may raise anything.
        raise TraceError(f"Cannot export {name} with these inputs and options: {cause_of(error)}") from error
    join_weights(traced.model.graph, traced.weights)
    skip_expands(traced.model.graph)
    replace_bool_where(traced.model.graph)
    if narrow:
        narrow_float64(traced.model.graph)
    infer_missing_types(traced.model)
    return traced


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


def export_program(module: nn.Module, arguments: Arguments, dynamic_shapes: Any) -> ExportedProgram:
    silenced = redirect_stderr(io.StringIO())  # On a failure the tracer prints all that it has traced.
    with (
        restoring_state(module),
        torch.no_grad(),
        silenced,
        skipping_idle_autocast(),
        OneDtype(),
        ProjectOnce(),
        KeepSizesDynamic(),
        FollowUniform(),
    ):
        return torch.export.export(module, *arguments, dynamic_shapes=dynamic_shapes)


@contextmanager
def _allocated(module: nn.Module) -> Iterator[None]:
    """Constants cannot mix with meta tensors. So each absent weight becomes a read-only mapping of zeros."""
    tables: list[dict[str, Any]] = [table for part in module.modules() for table in (part._parameters, part._buffers)]
    absent = [(table, name, x) for table in tables for name, x in table.items() if x is not None and x.is_meta]
    try:
        for table, name, x in absent:
            # The system reserves no memory for such a mapping, whatever its size, and it does not stop a later fork.
            zeros = mmap.mmap(-1, x.nbytes + x.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, mmap.PROT_READ)
            empty = torch.frombuffer(zeros, dtype=x.dtype)[: x.numel()].view(x.shape).detach()
            table[name] = nn.Parameter(empty, requires_grad=False) if isinstance(x, nn.Parameter) else empty
        yield
    finally:
        for table, name, x in absent:
            table[name] = x


def _root_of(error: BaseException) -> BaseException:
    while error.__cause__ is not None and not isinstance(error, InputError):
        error = error.__cause__
    return error


def cause_of(error: BaseException) -> str:
    """One sentence for an error from the tracer, or from the module's code."""
    error = _root_of(error)
    if isinstance(error, GuardOnDataDependentSymNode):
        return "its code branches on a tensor's values, which a trace cannot follow. Use torch.where or torch.cond."
    if ".numpy() is not supported" in str(error):
        return "its code reads a tensor's values through NumPy, which a trace cannot follow."
    if fixed := re.search(r"L\['(.+?)'\](\S*)\.size\(\)\[(\d+)\] as dynamic but .* constant \((\d+)\)", str(error)):
        name, item, axis, size = fixed.groups()
        return (
            f"its code works only where axis {axis} of {name}{item} is {size}. Take that axis out of dynamic_shapes, "
            "or give it one size in every example."
        )
    if re.search(r"should have been constant, but got u\d", str(error)):
        return "a size in its code depends on a tensor's values, where PyTorch's tracer needs a constant."
    if isinstance(error, DispatchError) and (op := re.search(r"op='(.+?)'", str(error))):
        return f"it calls {op[1]}{' on complex numbers' * ('complex' in str(error))}, which has no translation to ONNX."
    first, *rest = [line.strip(" -") for line in str(error).strip().splitlines()] or [type(error).__name__]
    is_heading = first.endswith(":") or first.startswith("Constraints violated")
    return " ".join([first, *rest[:1]]) if is_heading else first


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter's notes concern its own internals, such as a missing torchvision."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, _NOISY)}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
