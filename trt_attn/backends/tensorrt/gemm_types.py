"""Proves that each quantised layer became a GEMM on quantised operands. TensorRT silently falls back to 16 bits."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import onnx_ir as ir

from trt_attn.errors import RequirementError
from trt_attn.formats.manifest import LinearRecord
from trt_attn.ops.nodes import WEIGHT_PREFIX
from trt_attn.quantization.nodes import FP4_QUANTIZE

log = logging.getLogger(__name__)

_OPERANDS = {"fp8": "fp8", "int8": "int8", "nvfp4": "fp4"}  # a word in TensorRT's name for the type
_WIDE = re.compile(r"\b(half|float|bfloat16|fp16|fp32|bf16)\b", re.IGNORECASE)
# Layer types that always multiply. Others, such as kgen, may or may not.
_MULTIPLIES = re.compile("gemm|convolution|correlation|matrix|fused_mlp", re.IGNORECASE)
_NODE = re.compile(r"\[ONNX Layer: ([^\]]+)\]")
_LOGGED = re.compile(r"LayerType: (\w+), Inputs: (.*?), (?:Constants|Outputs): .*?Metadata: ([^\n]*)")


class Kernel(NamedTuple):
    kind: str
    inputs: list[str]  # the inputs' types, without the constants
    nodes: list[str]  # the ONNX nodes that it covers


class Verdict(Enum):
    QUANTIZED = auto()
    WIDE = auto()
    UNKNOWN = auto()


def live_linears(linears: Sequence[LinearRecord], graph: ir.Graph) -> list[LinearRecord]:
    """The linears that the outputs depend on. For example, nothing reads the last dual-stream block's text output."""
    needed, live = set(graph.outputs), set()
    for node in reversed(graph) if linears else ():
        if node.op_type != "Shape" and needed.intersection(node.outputs):
            needed.update(value for value in node.inputs if value is not None)
            live.add(node.name)
    return [linear for linear in linears if linear.node in live]


def logged_kernels(messages: Iterable[str]) -> list[Kernel]:
    """Parse the kernels from a detailed build's verbose log, which is all that TensorRT-RTX shows without a GPU."""
    rows = (match.groups() for message in messages for match in _LOGGED.finditer(message))
    return [Kernel(kind, re.findall(r"Datatype: (\w+)", inputs), _NODE.findall(nodes)) for kind, inputs, nodes in rows]


def inspected_kernels(trt: Any, logger: Any, serialised: Any, has_library: bool) -> list[Kernel]:
    """Read the kernels from the engine inspector, which has to load the engine."""
    runtime = trt.Runtime(logger)
    runtime.engine_host_code_allowed = has_library
    if (engine := runtime.deserialize_cuda_engine(serialised)) is None:
        raise RequirementError(f"TensorRT could not load the new engine to read its GEMMs' types: {logger.cause}")
    described = json.loads(engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON))
    return [
        Kernel(
            layer.get("LayerType", ""),
            [tensor.get("Datatype") or tensor.get("Format/Datatype", "") for tensor in layer.get("Inputs", ())],
            _NODE.findall(layer.get("Metadata", "")),
        )
        for layer in described.get("Layers", ())
        if isinstance(layer, dict)  # An engine without details lists only names.
    ]


def prove(linears: Sequence[LinearRecord], graph: ir.Graph, kernels: Iterable[Kernel], builder: str) -> None:
    """Raises RequirementError for a layer that is shown to multiply in a wider type. Warns where nothing is shown."""
    covering: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        for node in kernel.nodes:
            covering.setdefault(node, []).append(kernel)
    nodes, inputs = {node.name: node for node in graph}, {value.name for value in graph.inputs}
    judged: dict[Verdict, list[LinearRecord]] = {verdict: [] for verdict in Verdict}
    for linear in linears:
        own = covering.get(linear.node, [])
        if f"{WEIGHT_PREFIX}{linear.path}.codes" in inputs:
            own = [_without_weight(kernel, linear.format) for kernel in own]
        judged[judge(linear.format, own, _quantizer_of(nodes[linear.node]))].append(linear)

    if wide := judged[Verdict.WIDE]:
        first = wide[0]
        dtype = next(dtype for kernel in covering[first.node] for dtype in kernel.inputs if _WIDE.search(dtype))
        raise RequirementError(
            f"{first.path} was exported as {first.format}, but in {builder}'s engine it runs in {dtype}; "
            f"{len(wide)} of {len(linears)} quantised GEMMs are not in their format. "
            f"Export with --quantize {','.join(f'{layer}=none' for layer in first.layers)}, or in another format."
        )
    if counts := Counter(linear.format for linear in judged[Verdict.QUANTIZED]):
        shown = " and ".join(f"{count} in {format}" for format, count in counts.items())
        log.info("Quantised GEMMs shown to run as exported: %s.", shown)
    if unknown := judged[Verdict.UNKNOWN]:
        log.warning(
            "%s's list of kernels does not show the types of %d of %d quantised GEMMs, such as %s. "
            "Any that run in 16 bits cost speed, not accuracy; `trt-attn bench` would show it.",
            *(builder, len(unknown), len(linears), unknown[0].path),
        )


def judge(format: str, kernels: Sequence[Kernel], quantizer: str | None) -> Verdict:
    """Decide from the kernels covering a product's node whether it is quantised. `quantizer` rounds its input.

    Kernels that only prepare the operands or convert the result may list the product's node too.
    """
    products = [kernel for kernel in kernels if _MULTIPLIES.search(kernel.kind)]
    verdicts = set()
    for kernel in products or kernels:
        operands = " ".join(kernel.inputs).lower()
        if _OPERANDS[format] in operands:
            verdicts.add(Verdict.QUANTIZED)
        elif quantizer in kernel.nodes:  # This kernel quantises its own input, so its operand types prove nothing.
            verdicts.add(Verdict.UNKNOWN)
        elif _WIDE.search(operands):
            verdicts.add(Verdict.WIDE)
    if products and Verdict.WIDE in verdicts:
        return Verdict.WIDE
    return verdicts.pop() if len(verdicts) == 1 else Verdict.UNKNOWN


def _without_weight(kernel: Kernel, format: str) -> Kernel:
    """A shared weight is listed among the inputs, and its type says nothing of the activations'."""
    weight = next((index for index, dtype in enumerate(kernel.inputs) if _OPERANDS[format] in dtype.lower()), None)
    return kernel._replace(inputs=[dtype for index, dtype in enumerate(kernel.inputs) if index != weight])


def _quantizer_of(product: ir.Node) -> str | None:
    """The name of the node that quantises the product's activations."""
    node: ir.Node | None = product
    while node is not None and node.op_type not in ("QuantizeLinear", FP4_QUANTIZE):
        source = node.inputs[0] if node.inputs else None
        node = source.producer() if source is not None else None
        if node is not None and node.op_type in ("MatMul", "Gemm"):
            return None
    return None if node is None else node.name
