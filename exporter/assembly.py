"""Puts a copy of each traced block in place of its repeats, and runs the passes that work across blocks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import onnx_ir as ir

from trt_attn.exporter.markers import ENTER, LEAVE, MARKERS, REPEAT, UNFUSED, UNFUSED_NORM_ROPE
from trt_attn.exporter.passes.hoist_invariants import hoist_invariants
from trt_attn.exporter.passes.join_weights import joined_name
from trt_attn.exporter.passes.keep_streams_joined import keep_streams_joined
from trt_attn.exporter.passes.localize_sizes import localize_sizes
from trt_attn.exporter.stages import Stage, StagedGraph, copy_of, inputs_of, module_of, place, stage_of, with_nested
from trt_attn.exporter.trace import Trace
from trt_attn.exporter.trace.blocks import BlockCall
from trt_attn.ops.nodes import fused_nodes, node_inputs, numbered, read_node


def assemble(traced: Trace, root: str, precisions: Mapping[str, str]) -> StagedGraph:
    """The whole graph. `root` names an attention call that the model's own `forward` makes.

    `precisions` replaces the traced precision in the modules that it names, and in those inside them.
    """
    graph = traced.model.graph
    graph.name = "main"
    staged = StagedGraph(graph, traced.weights, [Stage(0)])
    _copy_outputs(graph)
    _Repeater(staged, traced.calls).run()
    _remove_markers(staged, root)
    keep_streams_joined(staged)
    hoist_invariants(staged)
    localize_sizes(staged)
    staged.tidy()
    for node in fused_nodes(graph):
        owner = module_of(node)
        place(node, stage_of(node), owner or root)
        for path in sorted(path for path in precisions if f"{owner}.".startswith(f"{path}.")):
            op, specs = read_node(node)
            node.attributes["precision"] = ir.AttrString(
                "precision", str(replace(op, precision=precisions[path]).checked(specs).precision)
            )
    for name, constant in list(graph.initializers.items()):  # No key of a checkpoint has a slash.
        constant.name = f"constants/{name}"
    for weight, keys in staged.weights.items():
        weight.name = joined_name(keys)
    return staged


class _Repeater:
    """Walks the graph in order, and gives each node its stage."""

    def __init__(self, staged: StagedGraph, calls: Sequence[BlockCall]) -> None:
        self.staged, self.calls = staged, calls
        self.templates: dict[BlockCall | None, list[ir.Node]] = {}  # from the Enter marker to the Leave
        self.modules = {call.module for call in calls}
        self.weights = {keys: weight for weight, keys in staged.weights.items()}

    def run(self) -> None:
        template: list[ir.Node] | None = None
        for node in list(self.staged.graph):
            marker = node.op_type if node.domain == MARKERS else None
            call = self.calls[node.attributes["call"].as_int()] if marker in (ENTER, LEAVE, REPEAT) else None
            if marker == ENTER:
                template = self.templates[call] = []
            if marker == REPEAT:
                assert call is not None
                for copy in self._copies(node, call):
                    self._place(copy, call)
                continue
            self._place(node, call)
            if template is not None:
                template.append(node)
            if marker == LEAVE:
                template = None

    def _place(self, node: ir.Node, call: BlockCall | None) -> None:
        stages, marker = self.staged.stages, node.op_type if node.domain == MARKERS else None
        if marker == ENTER and call:
            arguments = dict(zip(call.arguments, node_inputs(node), strict=True))
            stages.append(Stage(len(stages), call.path, arguments, returns=call.returns))
        is_hook = not stages[-1].is_block and module_of(node) in self.modules  # It ran before the block's `forward`.
        place(node, stages[-1], "" if is_hook else None)
        if marker == LEAVE and call:
            stages[-1].results = dict(zip(call.results, node_inputs(node), strict=True))
            stages.append(Stage(len(stages)))

    def _copies(self, repeat: ir.Node, call: BlockCall) -> list[ir.Node]:
        """Replace the marker with its template's nodes, on this block's own weights."""
        assert call.template is not None
        first, (enter, *body) = call.template.module, self.templates[call.template]

        def moved(path: str) -> str:
            return call.module + path.removeprefix(first) if f"{path}.".startswith(f"{first}.") else path

        copies = [copy_of(enter, repeat.inputs)]
        values: dict[ir.Value | None, ir.Value | None] = dict(zip(enter.outputs, copies[0].outputs, strict=True))
        for node in body:
            for weight in (value for value in inputs_of(node) if value in self.staged.weights):
                values[weight] = self._weight(tuple(map(moved, self.staged.weights[weight])), weight)
            copy = copy_of(node, node.inputs)
            for new, old in zip(with_nested(copy), with_nested(node), strict=True):
                place(new, stage_of(node), moved(module_of(old)))
                for index, value in enumerate(new.inputs):  # A branch reads values of the block too.
                    new.replace_input_with(index, values.get(value, value))
            copies.append(copy)
            values.update(zip(node.outputs, copy.outputs, strict=True))
        ir.convenience.replace_nodes_and_values(
            self.staged.graph, repeat, [repeat], copies, repeat.outputs, copies[-1].outputs
        )
        return copies

    def _weight(self, keys: tuple[str, ...], like: ir.Value) -> ir.Value:
        if keys not in self.weights:
            self.weights[keys] = weight = ir.Value(name=joined_name(keys), type=like.type, shape=like.shape)
            self.staged.graph.inputs.append(weight)
            self.staged.weights[weight] = keys
        return self.weights[keys]


def _remove_markers(staged: StagedGraph, root: str) -> None:
    markers = [node for node in staged.graph.all_nodes() if node.domain == MARKERS]
    sources: dict[ir.Value, ir.Value] = {}
    reasons = {UNFUSED: staged.unfused, UNFUSED_NORM_ROPE: staged.norm_rope_left}
    counts = Counter[tuple[str, str]]()
    for node in markers:
        if node.op_type in reasons:
            owner = module_of(node) or root
            reasons[node.op_type][numbered(owner, counts[node.op_type, owner])] = node.attributes["reason"].as_string()
            counts[node.op_type, owner] += 1
        for source, value in zip(node_inputs(node), node.outputs, strict=True):
            value.replace_all_uses_with(source, replace_graph_outputs=True)
            sources[value] = source
        assert node.graph is not None
        node.graph.remove(node, safe=True)
    for named in (names for stage in staged.stages for names in (stage.arguments, stage.results)):
        named.update({name: sources[value] for name, value in named.items() if value in sources})


def _copy_outputs(graph: ir.Graph) -> None:
    """Make the last stage give every output, even one that a block or an earlier stage computes."""
    markers = [node for node in graph if node.domain == MARKERS]
    last_stage = set(takewhile(lambda node: node is not markers[-1], reversed(graph))) if markers else set(graph)
    for index, value in enumerate(graph.outputs):
        if value.producer() and value.producer() not in last_stage:
            name, value.name = value.name, f"{value.name}/source"
            graph.outputs[index] = output = ir.Value(name=name, type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[output]))
