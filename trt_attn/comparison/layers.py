"""The layers that `compare` checks one by one: each stage, but with the embeddings split into their modules."""

from collections.abc import Iterable

import onnx_ir as ir
from torch import nn

from trt_attn.families.blocks import find_blocks
from trt_attn.formats.manifest import Manifest, StageRecord
from trt_attn.ops.nodes import node_inputs, unnumbered


def layers_of(manifest: Manifest, graph: ir.Graph, model: nn.Module) -> dict[str, StageRecord]:
    """Each layer by its path, in running order. An embedder's record has no inputs: it reads earlier embedders."""
    first, *others = manifest.stages
    if first.kind != "embeddings":
        return {stage.path: stage for stage in manifest.stages}
    values = ir.convenience.create_value_mapping(graph)
    nodes = _nodes_behind([values[name] for name in first.outputs.values()], graph)
    blocks = list(find_blocks(model))
    owners: dict[ir.Node, str] = {}
    for node in nodes:  # A node outside any module continues the module that made its input.
        inherited = (owners[source] for source in node.predecessors() if owners.get(source))
        owners[node] = _outermost(module_of(node), model, blocks) or next(inherited, "")
    arguments = {name for stage in others for name in stage.arguments.values()}
    floats = (node for node in nodes if (dtype := node.outputs[0].dtype) and dtype.is_floating_point())
    last = {owners[node]: node for node in floats if _outermost(module_of(node), model, blocks)}
    wanted: dict[str, dict[str, str]] = {}
    for node in nodes:
        for name in (str(value.name) for value in node.outputs):
            if owners[node] and (name in arguments or node is last.get(owners[node])):
                wanted[owners[node]] = wanted.pop(owners[node], {}) | {name: name}
    rest = {name: name for name in first.outputs.values() if not any(name in own for own in wanted.values())}
    if rest:  # CLIP has a module of the same name as the stage.
        wanted[first.path] = wanted.pop(first.path, {}) | rest
    embedders = {
        path: first.model_copy(update={"path": path, "inputs": {}, "outputs": own}) for path, own in wanted.items()
    }
    return embedders | {stage.path: stage for stage in others}


def module_of(node: ir.Node) -> str:
    """The path of the PyTorch module that made a bundle's node, or else that of its stage."""
    return unnumbered(str(node.name).partition("/")[0])[0]


def _outermost(path: str, model: nn.Module, blocks: Iterable[str]) -> str:
    """The largest module around `path` that runs as a whole and holds no block, or "" if there is none."""
    module, words = model, path.split(".")
    for count, word in enumerate(words, 1):
        if (child := module._modules.get(word)) is None:
            break
        module, prefix = child, ".".join(words[:count])
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
        if not is_container and not any(block.startswith(f"{prefix}.") for block in blocks):
            return prefix
    return ""


def _nodes_behind(outputs: list[ir.Value], graph: ir.Graph) -> list[ir.Node]:
    found: set[ir.Node] = set()
    while outputs:
        if (node := outputs.pop().producer()) and node not in found:
            found.add(node)
            outputs += node_inputs(node)
    return [node for node in graph if node in found]
