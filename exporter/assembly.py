"""Repeats the traced stages into one graph, and lays out its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from torch import nn

from trt_attn import progress
from trt_attn.exporter.families.base import Stage
from trt_attn.exporter.passes.join_weights import joined_name
from trt_attn.exporter.passes.lift_weights import Weights
from trt_attn.exporter.tracing import Template, trace
from trt_attn.exporter.weights_file import placed_after
from trt_attn.formats.manifest import OpRecord, StageRecord
from trt_attn.ops import dtypes
from trt_attn.ops.contract import DOMAIN, Spec
from trt_attn.ops.nodes import new_model, node_inputs, read_node


@dataclass
class Assembly:
    model: ir.Model
    inputs: dict[str, Spec]
    stages: list[StageRecord] = field(default_factory=list)
    # For each stage's path, its weights, with the checkpoint's tensors that lie back to back in each.
    weights: dict[str, Weights] = field(default_factory=dict)
    weights_bytes: int = 0  # before any quantising


def assemble(stages: Sequence[Stage], precisions: Mapping[str, str]) -> Assembly:
    """`precisions` replaces the traced precision in the stages that it names."""
    kinds = {stage.module: stage for stage in stages}
    templates: dict[nn.Module, Template] = {}
    with progress.task("Tracing each kind of block", len(kinds)) as advance:
        for module, stage in kinds.items():
            templates[module] = trace(stage)
            advance(1)

    inputs: dict[str, Spec] = {}
    known: set[str] = set()
    for stage in stages:
        inputs |= {name: spec for name, spec in stage.inputs.items() if name not in known}
        known |= {*stage.inputs, *stage.outputs}
    latest = {name: ir.val(name, dtypes.ONNX[dtype], shape) for name, (dtype, shape) in inputs.items()}
    graph = ir.Graph(list(latest.values()), [], nodes=[], name="transformer")
    assembly = Assembly(new_model(graph), inputs)
    for stage in stages:
        latest |= _append(assembly, stage, templates[stage.module], latest, precisions.get(stage.path))
    graph.outputs.extend(latest[name] for name in stages[-1].outputs)
    assembly.model = new_model(graph)
    return assembly


def _append(
    assembly: Assembly, stage: Stage, template: Template, latest: dict[str, ir.Value], precision: str | None
) -> dict[str, ir.Value]:
    graph, inputs = assembly.model.graph, {name: latest[name] for name in stage.inputs}
    values: dict[ir.Value | None, Any] = {None: None, **dict(zip(template.graph.inputs, inputs.values(), strict=False))}
    weights = assembly.weights[stage.path] = {}
    for value, names in template.weights.items():
        values[value] = _add_weight(assembly, value, keys := tuple(stage.prefix + name for name in names))
        weights[values[value]] = keys
    for name, value in template.graph.initializers.items():
        values[value] = ir.val(f"{stage.path}/{name}", const_value=value.const_value)
        graph.register_initializer(values[value])

    def placed(name: str | None) -> str:
        return f"{stage.path}{name}" if str(name).startswith("/") else f"{stage.prefix}{name}"

    fused = []
    for node in template.graph:
        values |= {old: ir.Value(name=placed(old.name), type=old.type, shape=old.shape) for old in node.outputs}
        sources, results = ([values[old] for old in side] for side in (node.inputs, node.outputs))
        copy = ir.node(node.op_type, sources, node.attributes, domain=node.domain, outputs=results, graph=graph)
        copy.name = placed(node.name)
        if node.domain == DOMAIN:
            fused.append(copy)
            if precision:
                copy.attributes["precision"] = ir.AttrString("precision", precision)

    outputs = {name: values[old] for name, old in zip(stage.outputs, template.graph.outputs, strict=True)}
    for name, value in outputs.items():
        value.name, value.shape = (
            name if stage.kind == "head" else f"{stage.path}/{name}",
            ir.Shape(stage.outputs[name].shape),
        )
    record = {"path": stage.path, "kind": stage.kind, "inputs": _names(inputs), "outputs": _names(outputs)}
    assembly.stages.append(StageRecord.model_validate(record | {"ops": [describe(node) for node in fused]}))
    return outputs


def _add_weight(assembly: Assembly, like: ir.Value, keys: tuple[str, ...]) -> ir.Value:
    name = joined_name(keys)
    assert like.dtype is not None and like.shape is not None
    tensor = placed_after(assembly.weights_bytes, name, like.dtype, like.shape)
    assembly.model.graph.register_initializer(value := ir.val(name, const_value=tensor))
    assembly.weights_bytes = (tensor.offset or 0) + tensor.nbytes
    return value


def describe(node: ir.Node) -> OpRecord:
    """A fused node, as the manifest records it."""
    op, _ = read_node(node)
    inputs = dict(zip(op.INPUTS, node_inputs(node), strict=False))
    return OpRecord(
        path=str(node.name).rpartition("/")[0],
        op_type=op.name,
        attributes=op.attributes(),
        inputs=_names({name: value for name, value in inputs.items() if not value.is_initializer()}),
        outputs=_names(dict(zip(op.output_names, node.outputs, strict=True))),
    )


def _names(values: dict[str, ir.Value]) -> dict[str, str]:
    return {name: str(value.name) for name, value in values.items()}
