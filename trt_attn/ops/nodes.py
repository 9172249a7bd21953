"""The ops as ONNX nodes: writing them, reading them back and counting them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields

import onnx_ir as ir

from trt_attn.errors import InputError
from trt_attn.ops import dtypes
from trt_attn.ops.attributes import node_attributes
from trt_attn.ops.contract import DOMAIN, MODULE_OPS, VERSION, Node, Op, Spec
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.ops.registry import OPS

OPSET = 23  # The first with Attention and RMSNormalization, which the lowering uses.
LORA_PREFIX = "lora/"  # of an input's name, before its stage's path
WEIGHT_PREFIX = "weight/"  # of an input that a backend makes of a weight which several graphs share
SPARSITY_INPUT = "attention/sparsity"  # fp32 [1], the threshold of every SparseAttention
IR_VERSION = 11
TENSORRT_DOMAIN = "trt"  # of the op that quantises activations to NVFP4


def fused_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph.all_nodes() if node.domain == DOMAIN]


def node_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def spec_of(value: ir.Value) -> Spec:
    if value.dtype is None or value.shape is None:
        raise InputError(f"The graph gives no dtype or shape for {value.name!r}; export the model again.")
    return Spec(dtypes.name_of(value.dtype), tuple(value.shape))


def read_node(node: ir.Node) -> tuple[Op, list[Spec]]:
    """A node's checked op, with defaults for the attributes that it leaves out, and its inputs."""
    if not (kind := (OPS | {NormRopeAttention.__name__: NormRopeAttention}).get(node.op_type)):
        raise InputError(f"Node {node.name!r} is {DOMAIN}::{node.op_type}, expected one of: {', '.join(OPS)}.")
    attributes = {
        field.name: node.attributes[field.name].value for field in fields(kind) if field.name in node.attributes
    }
    specs = [spec_of(value) for value in node_inputs(node)]
    try:
        op = kind.from_attributes(attributes).checked(specs)
    except InputError as error:
        raise InputError(f"Node {node.name!r}: {error}") from error
    if len(node.outputs) != len(op.output_names):
        raise InputError(
            f"Node {node.name!r} has {len(node.outputs)} outputs, expected {' and '.join(op.output_names)}. "
            "Make them match its attributes."
        )
    return op, specs


def without_symbols(spec: Spec) -> Spec:
    """The spec with None for each dynamic size."""
    return Spec(spec.dtype, tuple(size if isinstance(size, int) else None for size in spec.shape))


def distinct_nodes(graph: ir.Graph) -> list[Node]:
    """Each different op of the graph with its inputs, whose dynamic sizes are None."""
    return list(
        dict.fromkeys((op, tuple(map(without_symbols, specs))) for op, specs in map(read_node, fused_nodes(graph)))
    )


def numbered(path: str, earlier: int) -> str:
    """The path for an op of an attention module that has had `earlier` ops of the same type."""
    return f"{path}#{earlier + 1}" if earlier else path


def unnumbered(path: str) -> tuple[str, int]:
    """The inverse of `numbered`: the module's path, and how many ops of the same type came earlier."""
    module, _, number = path.partition("#")
    return module, int(number or 1) - 1


def count_fusions(graph: ir.Graph, expected: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Count the nodes of each op. `expected` gives the op types of each attention module; a shortfall is an error."""
    nodes = fused_nodes(graph)
    counts = Counter(((node.name or "").rpartition("/")[0], node.op_type) for node in nodes)
    for module, op_types in expected.items():
        for index, op_type in enumerate(op_types):
            path = numbered(module, op_types[:index].count(op_type))
            if (count := counts[path, op_type]) != 1:
                raise InputError(
                    f"{path} has {count} {op_type} nodes, expected exactly 1. "
                    "Export again from an unmodified diffusers model."
                )
    return {op_type: sum(node.op_type == op_type for node in nodes) for op_type in MODULE_OPS}


def new_model(graph: ir.Graph) -> ir.Model:
    graph.opset_imports[""] = OPSET
    used = {node.domain for node in graph.all_nodes()}
    for domain, version in {DOMAIN: VERSION, TENSORRT_DOMAIN: 1}.items():
        if domain in used:
            graph.opset_imports[domain] = version
        else:
            graph.opset_imports.pop(domain, None)
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="trt-attn")


def is_held(name: str | None) -> bool:
    """Whether a graph input is a setting that a runner keeps between calls. Zeros give the plain model."""
    return name == SPARSITY_INPUT or str(name).startswith(LORA_PREFIX)


def held_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if is_held(value.name)]


def lora_inputs(graph: ir.Graph) -> list[ir.Value]:
    """The graph inputs that hold LoRAs' factors, which a runner keeps between calls."""
    return [value for value in graph.inputs if str(value.name).startswith(LORA_PREFIX)]


def stored_matrices(graph: ir.Graph) -> dict[str, ir.ExternalTensor]:
    """The matrices in the file of weights, by name. A table of a few rows, such as a modulation's, is not one."""
    tensors = {name: value.const_value for name, value in graph.initializers.items()}
    stored = {name: x for name, x in tensors.items() if isinstance(x, ir.ExternalTensor)}
    return {name: x for name, x in stored.items() if len(x.shape) == 2 and x.shape.numpy()[0] >= 16}


def cut(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> ir.Model:
    """The subgraph from `inputs` to `outputs`. It keeps only the inputs that it reads, including held inputs."""
    graph = ir.convenience.extract(model.graph, [*inputs, *held_inputs(model.graph)], outputs)
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
    return new_model(graph)


def single_node_model(op: Op, inputs: Sequence[Spec]) -> ir.Model:
    """A model that holds one op. Its inputs and outputs have the contract's names."""

    def values(names: Sequence[str], specs: Sequence[Spec]) -> list[ir.Value]:
        return [ir.val(name, dtypes.ONNX[dtype], shape) for name, (dtype, shape) in zip(names, specs, strict=False)]

    op = op.checked(inputs)
    sources, results = values(op.INPUTS, inputs), values(op.output_names, op.outputs(inputs))
    node = ir.node(op.name, sources, node_attributes(op, len(inputs)), domain=DOMAIN, outputs=results, name=op.name)
    return new_model(ir.Graph(sources, results, nodes=[node], name=op.name))
