"""Keeps two streams joined from block to block, where each block joins them first and splits them last."""

import onnx_ir as ir

from trt_attn.exporter.stages import Stage, StagedGraph, place, stage_of
from trt_attn.ops.nodes import node_inputs

_TO_THE_END = 2**63 - 1


def keep_streams_joined(staged: StagedGraph) -> int:
    """Such a block takes and gives one stream, named like `text+image`. Returns how many there are."""
    joins = []
    for stage in staged.stages[1::2]:
        streams = [name for name in stage.results if name in stage.arguments]
        join = _only_join(stage, [stage.arguments[name] for name in streams])
        if join is None or (whole := _whole_of([stage.results[name] for name in streams], join)) is None:
            continue
        if any(stage_of(reader) is stage for name in streams for reader in stage.results[name].consumers()):
            continue
        place(join, staged.stages[stage.index - 1], "")
        for name in streams:
            place(stage.results.pop(name).producer(), staged.stages[stage.index + 1], "")  # type: ignore[arg-type]
            del stage.arguments[name]
        stage.arguments["+".join(streams)], stage.results["+".join(streams)] = join.outputs[0], whole
        joins.append(join)
    for join in joins:
        if (whole := _whole_of(node_inputs(join), join)) is not None:
            staged.replace(join.outputs[0], whole)
    staged.tidy()
    return len(joins)


def _only_join(stage: Stage, streams: list[ir.Value]) -> ir.Node | None:
    """The concatenation of the two streams, if the block reads them in no other way."""
    readers = {reader for stream in streams for reader in stream.consumers() if stage_of(reader) is stage}
    join = readers.pop() if len(readers) == 1 and len(streams) == 2 else None
    return join if join and join.op_type == "Concat" and list(join.inputs) == streams else None


def _whole_of(parts: list[ir.Value], join: ir.Node) -> ir.Value | None:
    """The value that was cut into those two parts, along the axis that `join` joins."""
    first, second = (part.producer() for part in parts)
    if not (first and second and first.op_type == second.op_type == "Slice" and first.inputs[0] is second.inputs[0]):
        return None
    axis = [join.attributes["axis"].as_int()]
    meet = first.inputs[2] is second.inputs[1]
    ends = _constant(first.inputs[1]), _constant(second.inputs[2])
    forms = [list(map(_constant, node.inputs[3:])) for node in (first, second)]
    is_whole = meet and ends == ([0], [_TO_THE_END]) and all(form in ([axis], [axis, [1]]) for form in forms)
    return first.inputs[0] if is_whole else None


def _constant(value: ir.Value | None) -> list[int] | None:
    return None if value is None or value.const_value is None else value.const_value.numpy().tolist()
