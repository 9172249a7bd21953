"""Shared weights for ONNX Runtime, each in the form in which its products read it: transposed, dequantised, widened.

A session would fold those constants into a copy of its own. Here each is computed once, and is an input of all.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from trt_attn.backends.shared_weights import SharedMemory, shared_weights
from trt_attn.formats.bundle import Bundle
from trt_attn.ops.nodes import WEIGHT_PREFIX, new_model, node_inputs
from trt_attn.plugins.ort import session


def fold_weights(
    bundle: Bundle, model: ir.Model, provider: str, memory: SharedMemory, device: torch.device
) -> tuple[ir.Model, dict[str, Tensor]]:
    """The bundle's graph `model` with inputs in place of its shared weights, and the tensors for those inputs."""
    if not (weights := shared_weights(bundle)):
        return model, {}
    model = session.prepared(model, provider)
    operands = _operands(model.graph, {name: key for name, (key, _) in weights.items()})
    if missing := {key: value for value, key in operands.items() if key not in memory.tensors}:
        computed = _computed(bundle, model, missing.values())
        memory.tensors |= {key: computed.pop(0).to(device) for key in missing}
    inputs = {}
    for index, (value, key) in enumerate(operands.items()):
        name = f"{WEIGHT_PREFIX}{index}"
        inputs[name] = x = memory.tensors[key]
        model.graph.inputs.append(given := ir.val(name, from_torch_dtype(x.dtype), x.shape))
        value.replace_all_uses_with(given)
    RemoveUnusedNodesPass()(model)
    return model, inputs


def _operands(graph: ir.Graph, weights: Mapping[str, Hashable]) -> dict[ir.Value, Hashable]:
    """The constants that come from `weights` and that a call's own work reads, each with a key for how it is made."""
    keys = {value: weights.get(name) or _key_of(value.const_value) for name, value in graph.initializers.items()}
    from_weights = dict.fromkeys(graph.initializers[name] for name in weights)
    for node in graph:
        inputs = node_inputs(node)
        has_branches = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        if node.domain or has_branches or not all(value in keys for value in inputs):
            continue
        attributes = frozenset(
            _key_of(attribute.value) if attribute.type == ir.AttributeType.TENSOR else (name, str(attribute.value))
            for name, attribute in node.attributes.items()
        )
        for index, output in enumerate(node.outputs):
            keys[output] = node.op_type, attributes, index, *(value and keys[value] for value in node.inputs)
            if any(value in from_weights for value in inputs):
                from_weights[output] = None
    return {
        value: keys[value]
        for value in from_weights
        if any(reader.outputs[0] not in keys for reader in value.consumers())
    }


def _key_of(tensor: Any) -> Hashable:
    """For a constant beside a shared weight, such as its scales. Both lie in one file, if this one is in any."""
    return tensor.dtype, *tensor.shape, tensor.offset if isinstance(tensor, ir.ExternalTensor) else tensor.tobytes()


def _computed(bundle: Bundle, model: ir.Model, values: Iterable[ir.Value]) -> list[Tensor]:
    copies = [ir.node("Identity", [value], outputs=[ir.val(f"{value.name}/copy", value.dtype)]) for value in values]
    model.graph.extend(copies)  # No output of the model reads them, so they are removed with the other unused nodes.
    graph = ir.convenience.extract(model.graph, [], [node.outputs[0] for node in copies])
    return list(session.run(session.create_session(new_model(graph), bundle.path, low_memory=True), {}).values())
