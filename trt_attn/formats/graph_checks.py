"""Checks a bundle's graph against its manifest. Each raises ValueError with a clause that names the key or tensor."""

from collections.abc import Iterator

import onnx_ir as ir

from trt_attn.formats.manifest import Manifest, OpRecord, StageRecord
from trt_attn.formats.schema import TensorSpec
from trt_attn.ops.nodes import LORA_PREFIX, SPARSITY_INPUT, fused_nodes, read_node, spec_of, unnumbered
from trt_attn.quantization.nodes import CODES


def check_external_data(model: ir.Model, file: str, size: int) -> None:
    """Every tensor that is not in the graph itself must lie within `file`, so that no other file is ever read."""
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            if str(tensor.location) != file:
                raise ValueError(f"{tensor.name} is stored in {str(tensor.location)!r}, expected {file}")
            if not 0 <= (tensor.offset or 0) <= size - max(tensor.length or 0, tensor.nbytes):
                raise ValueError(f"{tensor.name} lies outside the {size:,} bytes of {file}")


def check_inputs(manifest: Manifest, graph: ir.Graph) -> None:
    actual = {str(value.name): TensorSpec.of(spec_of(value)) for value in graph.inputs}
    stated = dict(manifest.inputs)
    if manifest.takes_sparsity:
        stated[SPARSITY_INPUT] = TensorSpec(dtype="fp32", shape=[1])
    rank = manifest.options.max_lora_rank
    for stage in manifest.stages:
        if stage.lora and rank:
            size = sum(sum(slot.sizes(rank)) for slot in stage.lora)
            stated[LORA_PREFIX + stage.path] = TensorSpec(dtype=manifest.options.dtype, shape=[size])
    for name in stated | actual:
        key = f"{name}, by stages and options.max_lora_rank," if name.startswith(LORA_PREFIX) else f"inputs.{name}"
        _expect(key, stated.get(name, "missing"), "the graph", actual.get(name, "no such input"))
    if not graph.outputs:
        raise ValueError("the graph has no output")
    if call := manifest.source.call:
        outputs = [str(value.name) for value in graph.outputs]
        _expect(
            "source.call", call.names(), "the graph", ([name for name in actual if name in manifest.inputs], outputs)
        )


def check_promises(manifest: Manifest, graph: ir.Graph) -> None:
    """The dtype, precision and determinism that the manifest states must be those of every fused node."""
    options = manifest.options
    is_checkpoint = manifest.source.family is not None  # A module's calls may each have their own dtype.
    if is_checkpoint:
        _expect("patch", manifest.patch, str(manifest.source.family), manifest.fixed_family().patch)
        _expect("options.dtype", options.dtype, "the output", spec_of(graph.outputs[0]).dtype)
    nodes = {str(node.name): node for node in fused_nodes(graph)}
    if options.portable and nodes:
        raise ValueError(f"options.portable is True, but the graph has {len(nodes)} fused nodes")
    if options.portable and options.deterministic:
        raise ValueError("options.deterministic is True, which a portable graph cannot promise")
    for stage in manifest.stages:
        key = f"block_precision.{stage.path}" if stage.path in options.block_precision else "precision"
        for record in stage.ops:
            name = f"{record.path}/{record.op_type}"
            # Once a node is lowered, only its record shows what was asked of it.
            op = read_node(nodes.pop(name))[0] if name in nodes else record.op
            _expect("options.deterministic", options.deterministic, name, bool(op.deterministic))
            if is_checkpoint:
                precision = options.block_precision.get(stage.path, options.precision)
                _expect(f"options.{key}", precision, name, op.precision)
    if nodes:
        raise ValueError(f"stages has no record of {next(iter(nodes))}")


def check_linears(manifest: Manifest, graph: ir.Graph) -> None:
    """The quantised weights must be those that the manifest records, since `build` proves only those."""
    code_dtypes = {name: value.dtype for name, value in graph.initializers.items() if name.endswith(".codes")}
    values = ir.convenience.create_value_mapping(graph)
    nodes = {node.name for node in graph}
    for record in manifest.linears():
        name = f"{record.path}.codes"
        _expect(f"the format of {record.path}", CODES[record.format], name, code_dtypes.pop(name, "no such tensor"))
        for key, known in {"node": nodes, "input": values, "output": values}.items():
            if (stated := getattr(record, key)) not in known:
                raise ValueError(f"the {key} of {record.path} is {stated!r}, which the graph does not have")
    if code_dtypes:
        raise ValueError(f"stages has no record of {next(iter(code_dtypes))}")


def check_stages(manifest: Manifest, graph: ir.Graph) -> None:
    """Each stage must be a piece of the graph that runs on its inputs alone, which earlier stages give."""
    values = ir.convenience.create_value_mapping(graph)
    given = set(manifest.inputs)
    for index, stage in enumerate(manifest.stages):
        pieces: dict[str, StageRecord | OpRecord] = {f"stages.{index}": stage}
        pieces |= {f"stages.{index}.ops.{number}": op for number, op in enumerate(stage.ops)}
        for key, piece in pieces.items():
            for side, names in {"inputs": piece.inputs, "outputs": piece.outputs}.items():
                for name in names:
                    if names[name] not in values:
                        raise ValueError(f"{key}.{side}.{name} is {names[name]!r}, which the graph does not have")
            if stage.kind == "block" and not piece.path.startswith(unnumbered(stage.path)[0]):
                raise ValueError(f"stages.{index}.path is {stage.path!r}, but it holds {piece.path}")
        for name, value in stage.inputs.items():
            if value not in given:
                raise ValueError(f"stages.{index}.inputs.{name} is {value!r}, which no earlier stage gives")
            if stage.kind == "block" and f"{stage.path}/{name}" in values and name not in stage.outputs:
                raise ValueError(f"stages.{index}.outputs.{name} is missing")
        for name, value in stage.arguments.items():
            if value not in values:
                raise ValueError(f"stages.{index}.arguments.{name} is {value!r}, which the graph does not have")
        needed = _sources([values[name] for name in stage.outputs.values()], given)
        if missing := sorted(needed - {*stage.inputs.values()}):
            raise ValueError(f"stages.{index}.inputs has no {missing[0]}, which that stage reads")
        given |= {*stage.outputs.values()}
    if graph.outputs[0].name not in given:
        raise ValueError(f"stages does not end with the graph's output, {graph.outputs[0].name}")


def _sources(outputs: list[ir.Value], known: set[str]) -> set[str]:
    """The names in `known` of the values that `outputs` are computed from."""
    seen, waiting = set(outputs), list(outputs)
    while waiting:
        if (value := waiting.pop()).name not in known and (node := value.producer()):
            new = {operand for operand in node.inputs if operand is not None} - seen
            seen |= new
            waiting += new
    return known & {str(value.name) for value in seen}


def _expect(key: str, stated: object, where: str, found: object) -> None:
    if stated != found:
        raise ValueError(f"{key} is {stated}, but {where} has {found}")


def _tensors(model: ir.Model) -> Iterator[object]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for scope in (graph, *graph.subgraphs()):
            yield from (value.const_value for value in scope.initializers.values())
        for node in graph.all_nodes():
            for attribute in node.attributes.values():
                yield from (attribute.value or ()) if attribute.type == ir.AttributeType.TENSORS else [attribute.value]
