"""Proves that each quantised layer became a GEMM on quantised operands. TensorRT falls back to 16 bits in silence."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from trt_attn.errors import RequirementError
from trt_attn.formats.manifest import LinearRecord

_OPERANDS = {"fp8": "fp8", "int8": "int8", "nvfp4": "fp4"}  # a word in TensorRT's name for the type
_GEMM = re.compile("gemm|fusion|convolution|matrix", re.IGNORECASE)  # among its layer types
_NODE = re.compile(r"\[ONNX Layer: ([^\]]+)\]")
_LOGGED = re.compile(r"LayerType: (\w+), Inputs: (.*?), (?:Constants|Outputs): .*?Metadata: ([^\n]*)")


class Kernel(NamedTuple):
    kind: str
    inputs: list[str]  # their types, without its constants'
    nodes: list[str]  # the ONNX nodes that it covers


def live_linears(linears: Sequence[LinearRecord], graph: ir.Graph) -> list[LinearRecord]:
    """Those that the graph's outputs need. Nothing reads the text that a model's last dual-stream block writes."""
    needed, live = set(graph.outputs), set()
    for node in reversed(graph) if linears else ():
        if node.op_type != "Shape" and needed.intersection(node.outputs):
            needed.update(value for value in node.inputs if value is not None)
            live.add(node.name)
    return [each for each in linears if each.node in live]


def logged_kernels(messages: Iterable[str]) -> list[Kernel]:
    """From the verbose log of a detailed build, which is all that TensorRT-RTX shows without a GPU."""
    found = (match.groups() for message in messages for match in _LOGGED.finditer(message))
    return [Kernel(kind, re.findall(r"Datatype: (\w+)", inputs), _NODE.findall(nodes)) for kind, inputs, nodes in found]


def inspected_kernels(trt: Any, logger: Any, serialised: Any, has_library: bool) -> list[Kernel]:
    """From the engine inspector, which loads the engine."""
    runtime = trt.Runtime(logger)
    runtime.engine_host_code_allowed = has_library
    if (engine := runtime.deserialize_cuda_engine(serialised)) is None:
        cause = logger.errors[0] if logger.errors else "it gave no reason."
        raise RequirementError(f"TensorRT could not load the new engine to read its GEMMs' types: {cause}")
    described = json.loads(engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON))
    return [
        Kernel(
            layer["LayerType"],
            [each.get("Datatype") or each.get("Format/Datatype", "") for each in layer.get("Inputs", ())],
            _NODE.findall(layer.get("Metadata", "")),
        )
        for layer in described["Layers"]
    ]


def prove(linears: Sequence[LinearRecord], kernels: Iterable[Kernel], builder: str) -> None:
    """Raises RequirementError with the first layer that has no GEMM, or one in another type."""
    gemms: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        for node in kernel.nodes if _GEMM.search(kernel.kind) else ():
            gemms.setdefault(node, []).append(kernel)
    failed = []
    for linear in linears:
        own = gemms.get(linear.node, [])
        wide = [each for each in own if _OPERANDS[linear.format] not in " ".join(each.inputs).lower()]
        if wide or not own:
            failed.append((linear, f"runs in {wide[0].inputs[0]}" if wide and wide[0].inputs else "has no GEMM"))
    if failed:
        linear, how = failed[0]
        raise RequirementError(
            f"{linear.path} was exported as {linear.format}, but in {builder}'s engine it {how}; "
            f"{len(failed)} of {len(linears)} quantised GEMMs are not in their format. "
            f"Export with --quantize {','.join(f'{layer}=none' for layer in linear.layers)}, or in another format."
        )
