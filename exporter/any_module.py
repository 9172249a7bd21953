"""Exports any PyTorch module, with FlashAttention for each call of `scaled_dot_product_attention` that it can serve."""

import inspect
import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves, tree_map_only

from trt_attn import progress, staging
from trt_attn.errors import InputError, TrtAttnError
from trt_attn.exporter.assembly import describe
from trt_attn.exporter.module_checks import check_axes, refuse_randomness, refuse_state
from trt_attn.exporter.module_run import record, run_as_it_is, traced
from trt_attn.exporter.module_sizes import checked_guards
from trt_attn.exporter.options import Rules, precision_rules
from trt_attn.exporter.passes.name_dimensions import name_dimensions
from trt_attn.exporter.tracing import quiet
from trt_attn.formats import bundle, digests
from trt_attn.formats.guards import Guard
from trt_attn.formats.manifest import Digests, ExportOptions, Manifest, Source, StageRecord
from trt_attn.formats.module_call import Arguments, split_arguments
from trt_attn.formats.schema import TensorSpec
from trt_attn.ops import FlashAttention, dtypes, lowering
from trt_attn.ops.contract import FLOATS
from trt_attn.ops.flash_attention import flash_attention
from trt_attn.ops.nodes import OPSET, count_fusions, fused_nodes, spec_of

log = logging.getLogger(__name__)


def write_bundle(
    module: nn.Module,
    example_inputs: Any,
    dynamic_shapes: Any,
    precision: Rules,
    deterministic: bool,
    portable: bool,
    folder: Path,
) -> None:
    """`example_inputs` is a tensor, a tuple of arguments or a dict of keywords."""
    # Given one tensor twice, the trace would read only one of the two inputs.
    arguments, keywords = tree_map_only(Tensor, lambda x: x.detach().clone(), split_arguments(example_inputs))
    general, special = precision_rules(precision, [path for path, _ in module.named_modules() if path])
    FlashAttention(precision=general, deterministic=deterministic)  # Refuse bad options before the work.
    staging.check_space(folder, sum(tensor.nbytes for tensor in module.state_dict().values()), "The bundle")
    calls = _Calls(lambda path: {"precision": special.get(path, general), "deterministic": deterministic})
    with progress.task("Tracing the module"), quiet():
        model, programs = _trace(module, arguments, keywords, dynamic_shapes, calls)
    refuse_randomness(module, model.graph)
    with progress.task("Running the module"):
        result = _result(module, (arguments, keywords))
        refuse_state(module, result, _result(module, (arguments, keywords)))

    try:  # A rule for modules that make no fused call would be ignored.
        precision_rules(precision, calls.paths)
    except InputError as error:
        raise InputError(f"Only modules with fused attention take a precision: {error}") from error
    graph = model.graph
    counts = count_fusions(graph, {name: ["FlashAttention"] for name in calls.fused})
    total = len(calls.fused) + len(calls.left)
    log.info("Fused %d of %d attention calls.", len(calls.fused), total)
    if not total:
        log.warning("%s never calls scaled_dot_product_attention, so nothing was fused.", type(module).__name__)
    for name, reason in calls.left.items():
        log.warning("Left the attention in %s unfused: %s.", name, reason)
    ops = [describe(node) for node in fused_nodes(graph)]
    floats = [dtypes.name_of(value.dtype) for value in graph.outputs if value.dtype and value.dtype.is_floating_point()]
    dtype = next(iter([*calls.fused.values(), *floats]), "fp32")
    if portable:
        log.warning(lowering.NOTICE, lowering.lower(model))

    (folder / bundle.WEIGHTS).touch()
    ir.save(model, folder / bundle.GRAPH, external_data=bundle.WEIGHTS)
    inputs = {str(value.name): TensorSpec.of(spec_of(value)) for value in graph.inputs}
    with progress.task("Checking other sizes"), quiet():
        guards = checked_guards(module, (arguments, keywords), inputs, *programs, folder)
    if guards:
        log.info("The bundle takes only sizes where %s.", "; ".join(map(str, guards)))
    manifest = Manifest(
        source=_source(module, (arguments, keywords), result, graph, guards, folder),
        options=ExportOptions(
            dtype=dtype,
            precision=general or dtype,
            deterministic=bool(deterministic),
            portable=bool(portable),
            block_precision={path: special[path] for path in calls.fused if path in special},
        ),
        inputs=inputs,
        patch=1,
        fusion={"attention_modules": total, **counts, "left": calls.left},
        stages=[StageRecord(path="", kind="module", ops=ops)],
        weights_bytes=(folder / bundle.WEIGHTS).stat().st_size,
        xxh128=Digests(graph=digests.of_file(folder / bundle.GRAPH), weights=digests.of_file(folder / bundle.WEIGHTS)),
    )
    (folder / bundle.MANIFEST).write_text(manifest.to_json())


def _result(module: nn.Module, arguments: Arguments) -> Any:
    try:
        return run_as_it_is(module, arguments)
    except TrtAttnError:
        raise
    except Exception as error:  # The trace ran on no real values.
        raise InputError(
            f"{type(module).__name__} fails on the example ({_cause(error)}). Give inputs on which it runs."
        ) from error


def _source(
    module: nn.Module, arguments: Arguments, result: Any, graph: ir.Graph, guards: list[Guard], folder: Path
) -> Source:
    """Also records the module's outputs in the folder."""
    source = Source(path=None, family=None, module=type(module).__name__, guards=guards)
    inputs, outputs = ([str(value.name) for value in each] for each in (graph.inputs, graph.outputs))
    try:
        with progress.task("Recording the module's outputs"):
            call, example = record(module, arguments, result, inputs, outputs)
    except Exception as error:  # The call may hold objects, and the run in a wider dtype may not fit in memory.
        log.warning(
            "No outputs were recorded for compare, and load will take the graph's own inputs, %s. The cause: %s",
            *(", ".join(inputs), str(error).strip().partition("\n")[0]),
        )
        return source
    return source.model_copy(update={"call": call, "example": example.save(folder)})


def _trace(
    module: nn.Module, arguments: Any, keywords: Any, dynamic_shapes: Any, calls: "_Calls"
) -> tuple[ir.Model, tuple[ExportedProgram, ExportedProgram]]:
    """Traces twice. The first shows every call, even those inside PyTorch's own functions; the second fuses them."""
    try:
        bound = inspect.signature(module.forward).bind(*arguments, **keywords).arguments
        if isinstance(dynamic_shapes, Mapping):
            by_name = dynamic_shapes = {name: dynamic_shapes.get(name) for name in bound} | dict(dynamic_shapes)
        else:
            by_name = dict(zip(bound, dynamic_shapes or (), strict=False))
        check_axes(bound, by_name)
        unnamed = tree_map_only(str, lambda _: torch.export.Dim.DYNAMIC, dynamic_shapes)
        first = traced(module, (arguments, keywords), unnamed)
        fused = first.module(check_guards=False)
        calls.take_over(fused, type(module).__name__)
        program = torch.onnx.export(
            fused,
            arguments,
            kwargs=keywords,
            dynamic_shapes=dynamic_shapes,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        assert program is not None and program.exported_program is not None
        model = program.model
        for node, name in zip(fused_nodes(model.graph), calls.fused, strict=True):
            node.name = f"{name}/{node.op_type}"
        name_dimensions(model.graph, tree_leaves((arguments, keywords)), bound, by_name)
        onnxscript.optimizer.optimize_ir(model)
    except Exception as error:
        cause = _cause(error)
        raise InputError(f"Cannot export {type(module).__name__} with these inputs and options: {cause}") from error
    passes.ClearMetadataAndDocStringPass()(model)
    return model, (first, program.exported_program)


def _cause(error: BaseException) -> str:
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


class _Calls:
    """The attention calls of one module, in running order, named by the module that makes each."""

    def __init__(self, op_attributes: Callable[[str], dict[str, Any]]) -> None:
        self.op_attributes = op_attributes
        self.fused: dict[str, str] = {}  # and the dtype of each
        self.paths: list[str] = []  # of the modules that make them
        self.left: dict[str, str] = {}  # and the reason for each

    def take_over(self, whole: fx.GraphModule, root: str) -> None:
        def attention(name: str, path: str, *args: Any, **kwargs: Any) -> Tensor:
            return self._attend(name, path, *args, **kwargs)

        seen: Counter[str] = Counter()
        for part in [each for each in whole.modules() if isinstance(each, fx.GraphModule)]:
            part.graph.eliminate_dead_code()
            for node in part.graph.nodes:
                if node.target is torch.ops.aten.scaled_dot_product_attention.default:
                    path = ["", *(each for each, _ in node.meta.get("nn_module_stack", {}).values())][-1]
                    seen[path] += 1
                    name = (path or root) + (f"#{seen[path]}" if seen[path] > 1 else "")
                    node.target, node.args = attention, (name, path, *node.args)
            part.recompile()

    def _attend(
        self,
        name: str,
        path: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if dropout_p:
            raise InputError(
                f"the attention in {name} has dropout {dropout_p}, so the bundle's results would be random. "
                "Call eval() on the module, or pass dropout_p=0."
            )
        if reason := _obstacle(q, k, v, scale):
            self.left[name] = reason
            return _written_out(q, k, v, attn_mask, is_causal, scale, enable_gqa)
        self.paths.append(path)
        self.fused[name] = dtypes.name_of(v.dtype)
        rank = max(x.ndim for x in (q, k, v))
        q, k, v = (x[(None,) * (4 - x.ndim)] for x in (q, k, v))
        # PyTorch broadcasts batches and heads. The op does that only for the heads of K and V.
        (batch,) = torch.broadcast_shapes(q.shape[:1], k.shape[:1], v.shape[:1])
        (kv_heads,) = torch.broadcast_shapes(k.shape[1:2], v.shape[1:2])
        q = q.expand(batch, kv_heads if q.shape[1] == 1 else -1, -1, -1)
        k, v = (x.expand(batch, kv_heads, -1, -1) for x in (k, v))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = flash_attention(q, k, v, attn_mask, scale=scale, causal=is_causal, **self.op_attributes(path))
        return out.transpose(1, 2).contiguous()[(0,) * (4 - rank)]


def _obstacle(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> str | None:
    """Why FlashAttention cannot serve a call, if it cannot."""
    if (dtype := dtypes.name_of(v.dtype)) not in FLOATS:
        return f"its inputs are {dtype}, not one of {', '.join(FLOATS)}"
    if (rank := max(x.ndim for x in (q, k, v))) > 4:
        return f"its inputs have {rank} dimensions, and the op takes at most 4"
    if q.shape[-1] != v.shape[-1]:
        return f"V's heads are {v.shape[-1]} wide, and Q's are {q.shape[-1]}"
    return "its scale is 0, which the op reads as the default" if scale == 0 else None


def _written_out(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, gqa: bool
) -> Tensor:
    """PyTorch's own steps for attention. ONNX's Attention op takes few of the calls that ours cannot."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
    steps = torch.ops.aten._scaled_dot_product_attention_math
    return steps(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=gqa)[0]
