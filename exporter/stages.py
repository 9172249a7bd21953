"""A graph whose nodes each belong to a stage: a block, or the code before, between or after the blocks."""

import ast
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from trt_attn.exporter.passes.lift_weights import Weights
from trt_attn.formats.manifest import OpRecord, StageRecord
from trt_attn.ops import FusedQKNormRope
from trt_attn.ops.contract import DOMAIN
from trt_attn.ops.nodes import IR_VERSION, node_inputs, numbered, read_node, unnumbered

_STAGE, _MODULE = "stage", "module"  # keys of a node's `meta`


@dataclass(eq=False)
class Stage:
    index: int  # Blocks have the odd ones, and the code around them the even ones.
    path: str = ""  # of a block
    arguments: dict[str, ir.Value] = field(default_factory=dict)  # of a block, by the names in its `forward`
    results: dict[str, ir.Value] = field(default_factory=dict)
    returns: Any = None

    @property
    def is_block(self) -> bool:
        return self.index % 2 == 1


@dataclass
class StagedGraph:
    graph: ir.Graph  # Its weights are inputs, until they are written.
    weights: Weights
    stages: list[Stage]
    unfused: dict[str, str] = field(default_factory=dict)  # why each attention call that is not fused is not
    norm_rope_left: dict[str, str] = field(default_factory=dict)  # the same, for a call's norm and RoPE

    def nodes_by_stage(self) -> dict[Stage, list[ir.Node]]:
        nodes: dict[Stage, list[ir.Node]] = {stage: [] for stage in self.stages}
        for node in self.graph:
            nodes[stage_of(node)].append(node)
        return nodes

    def is_constant(self, value: ir.Value) -> bool:
        return value.is_initializer() or value in self.weights

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        old.replace_all_uses_with(new)
        for named in (names for stage in self.stages for names in (stage.arguments, stage.results)):
            named.update({name: new for name, value in named.items() if value is old})

    def tidy(self) -> None:
        """Drop the nodes and weights that no output needs, and put the stages' nodes one stage after another."""
        for node in reversed(self.graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                self.graph.remove(node, safe=True)
        for weight in [weight for weight in self.weights if not weight.uses()]:
            self.graph.inputs.remove(weight)
            del self.weights[weight]
        for name in [name for name, value in self.graph.initializers.items() if not value.uses()]:
            del self.graph.initializers[name]
        self.graph.extend(sorted(self.graph, key=lambda node: stage_of(node).index))

    def records(self) -> list[StageRecord]:
        """Name the nodes after their PyTorch modules, so that reports and profiles can point to a layer."""
        nodes = {stage: own for stage, own in self.nodes_by_stage().items() if own}
        paths = _paths(nodes)
        ops = Counter[tuple[str, str]]()
        for stage, own in nodes.items():
            _name_nodes(paths[stage], own, ops)
        ClearMetadataAndDocStringPass()(
            ir.Model(self.graph, ir_version=IR_VERSION)
        )  # It has the exporting machine's paths.
        outputs = {stage: self._outputs(stage, paths[stage], own) for stage, own in nodes.items()}
        records = []
        for stage, own in nodes.items():
            names = {value: name for name, value in stage.arguments.items()}
            read = dict.fromkeys(value for node in own for value in inputs_of(node) if not self.is_constant(value))
            inputs = [value for value in read if (source := value.producer()) is None or stage_of(source) is not stage]
            record = {
                "path": paths[stage],
                "kind": _kind(stage, list(nodes)),
                "inputs": _names({names.get(value, str(value.name)): value for value in inputs}),
                "outputs": _names(outputs[stage]),
                "ops": [
                    describe(fused, self.weights)
                    for node in own
                    for fused in with_nested(node)
                    if fused.domain == DOMAIN
                ],
            }
            if stage.is_block:
                kept = {
                    name: value
                    for name, value in stage.arguments.items()
                    if value.uses() and not self.is_constant(value)
                }
                record |= {"arguments": _names(kept), "returns": stage.returns}
            records.append(StageRecord.model_validate(record))
        return records

    def _outputs(self, stage: Stage, path: str, nodes: Iterable[ir.Node]) -> dict[str, ir.Value]:
        """The values that later stages read. Each is named after the result or the argument that it is."""
        named = [stage.results, *(later.arguments for later in self.stages[stage.index + 1 :])]
        outputs: dict[str, ir.Value] = {}
        for value in (value for node in nodes for value in node.outputs):
            if value.is_graph_output():
                outputs[str(value.name)] = value
            elif any(stage_of(reader) is not stage for reader in value.consumers()):
                names = (name for values in named for name, other in values.items() if other is value)
                name = next((name for name in names if name not in outputs), f"value_{len(outputs)}")
                outputs[name], value.name = value, f"{path}/{name}"
        order = [*stage.results, *outputs]
        return dict(sorted(outputs.items(), key=lambda item: order.index(item[0])))


def stage_of(node: ir.Node) -> Stage:
    return node.meta[_STAGE]


def module_of(node: ir.Node) -> str:
    """The path of the innermost PyTorch module that made the node."""
    if _MODULE not in node.meta:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        node.meta[_MODULE] = scopes[-2].partition("@")[0] if len(scopes) > 1 else ""
    return str(node.meta[_MODULE])


def place(node: ir.Node, stage: Stage, module: str | None = None) -> ir.Node:
    """Put the node, and any inside it, in a stage."""
    for part in with_nested(node):
        part.meta[_STAGE] = stage
    if module is not None:
        node.meta[_MODULE] = module
    return node


def with_nested(node: ir.Node) -> list[ir.Node]:
    """The node, and those in its branches."""
    graphs = [
        attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH
    ]
    return [node, *(inner for graph in graphs for inner in graph.all_nodes())]


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """The values of the node's own graph that it reads, also from within its branches."""
    return [value for part in with_nested(node) for value in node_inputs(part) if value.graph is node.graph]


def copy_of(node: ir.Node, inputs: Iterable[ir.Value | None]) -> ir.Node:
    outputs = [ir.Value(type=value.type, shape=value.shape) for value in node.outputs]
    for new, old in zip(outputs, node.outputs, strict=True):
        new.meta.update(old.meta)
    attributes = [
        ir.AttrGraph(name, attribute.as_graph().clone(allow_outer_scope_values=True))
        if attribute.type == ir.AttributeType.GRAPH
        else attribute
        for name, attribute in node.attributes.items()
    ]
    return ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs)


def describe(node: ir.Node, weights: Weights) -> OpRecord:
    """A fused node, as the manifest records it."""
    op, _ = read_node(node)
    inputs = dict(zip(op.INPUTS, node_inputs(node), strict=False))
    path = str(node.name).rpartition("/")[0]
    module = f"{unnumbered(path)[0]}."
    keys = {
        name: _weight_behind(value, weights) for name, value in inputs.items() if op.name == FusedQKNormRope.__name__
    }
    return OpRecord(
        path=path,
        op_type=op.name,
        attributes=op.attributes(),
        inputs=_names(
            {name: value for name, value in inputs.items() if not value.is_initializer() and value not in weights}
        ),
        outputs=_names(dict(zip(op.output_names, node.outputs, strict=True))),
        weights={
            name: [key.removeprefix(module) for key in own]
            for name, own in keys.items()
            if own and own[0].startswith(module)
        },
    )


def _weight_behind(value: ir.Value, weights: Weights) -> tuple[str, ...]:
    """The keys of the weight that the value is, or of the linear layers whose output it is."""
    for op_type, operand in (("Add", 0), ("MatMul", 1), ("Transpose", 0)):
        if (node := value.producer()) and node.op_type == op_type:
            value = node_inputs(node)[operand]
    is_scaled = (node := next(iter(value.consumers()), None)) is not None and node.op_type == "Add"  # as `1 + weight`
    return () if is_scaled else weights.get(value, ())


def _kind(stage: Stage, stages: list[Stage]) -> str:
    if stage.is_block:
        return "block"
    if len(stages) == 1:
        return "module"
    return "embeddings" if stage.index == 0 else "head" if stage is stages[-1] else "glue"


def _paths(nodes: dict[Stage, list[ir.Node]]) -> dict[Stage, str]:
    """The head is named after its last layer, and the code between two blocks after the second."""
    stages = list(nodes)
    paths = {}
    for stage, following in zip(stages, [*stages[1:], stages[-1]], strict=True):
        modules = [module for node in nodes[stage] if (module := module_of(node)) and "." not in module]
        by_kind = {"embeddings": "embeddings", "glue": f"before.{following.path}", "head": ["head", *modules][-1]}
        paths[stage] = by_kind.get(_kind(stage, stages), stage.path)
    return paths


def _name_nodes(path: str, nodes: Iterable[ir.Node], ops: Counter[tuple[str, str]]) -> None:
    """A fused node becomes `<module>/<op type>`, and any other also gets its index. `ops` counts the names so far."""
    for index, node in enumerate(chain.from_iterable(map(with_nested, nodes))):
        owner = module_of(node) or path
        label = node.op_type if node.domain == DOMAIN else f"{node.op_type}_{index}"
        node.name = f"{numbered(owner, ops[owner, label])}/{label}"
        ops[owner, label] += 1
        for position, value in enumerate(node.outputs):
            if not value.is_graph_output() or value.graph.name != "main":  # type: ignore[union-attr]
                value.name = f"{node.name}/{position}"


def _names(values: dict[str, ir.Value]) -> dict[str, str]:
    return {name: str(value.name) for name, value in values.items()}
