"""Gives every linear layer a low-rank branch, whose factors are inputs of the graph."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import onnx_ir as ir
from torch import nn

from trt_attn.errors import InputError
from trt_attn.exporter.passes.lift_weights import Weights, products_of
from trt_attn.formats.manifest import LoraSlot
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import LORA_PREFIX
from trt_attn.quantization.nodes import TypedWriter


def add_lora_inputs(
    graph: ir.Graph,
    stage: str,
    weights: Weights,
    model: nn.Module,
    dtype: str,
    max_rank: int,
    unused: Sequence[str] = (),
) -> list[LoraSlot]:
    """Add the input for one stage's `weights`. Each layer's own product stays as it is, so that can be quantised.

    `unused` names weights that no output depends on. Their layers get slots that nothing reads, so that a LoRA fits.
    """
    linears = {f"{path}.weight": layer for path, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    slots = {weight: _slot(keys, linears) for weight, keys in weights.items() if keys[0] in linears}
    every = [*slots.values(), *(_slot([key], linears) for key in unused if key in linears)]
    if every:
        edges = list(accumulate((size for slot in every for size in slot.sizes(max_rank)), initial=0))
        graph.inputs.append(packed := ir.val(LORA_PREFIX + stage, dtypes.ONNX[dtype], [edges[-1]]))
        spans = pairwise(edges)
        for weight, slot in slots.items():
            places = [(next(spans), shape) for shape in slot.shapes(max_rank)]
            if not (products := products_of(weight)):
                raise InputError(
                    f"The model also uses {weight.name} in another way, so a LoRA's change to it would be lost. "
                    "Leave out --max-lora-rank, and merge the LoRA with --lora."
                )
            for product in products:
                _add_branch(graph, product, packed, places)
    return every


def _slot(keys: Sequence[str], linears: Mapping[str, nn.Linear]) -> LoraSlot:
    layers = {key.removesuffix(".weight"): linears[key].out_features for key in keys}
    return LoraSlot(layers=layers, columns=linears[keys[0]].in_features)


def _add_branch(
    graph: ir.Graph, product: ir.Node, packed: ir.Value, places: Sequence[tuple[tuple[int, int], Sequence[int]]]
) -> None:
    """`places` has the span in `packed`, and the shape, of each of the branch's tensors."""
    x, base = product.inputs[0], product.outputs[0]
    assert x is not None and x.dtype is not None
    g = TypedWriter(f"{product.name}/lora")

    down, up, bias = (
        g.cast(g("Reshape", g("Slice", packed, [start], [stop]), list(shape)), x.dtype)
        for (start, stop), shape in places
    )
    change = g("Add", g("MatMul", g("MatMul", x, g("Transpose", down, perm=[1, 0])), up), bias)
    total = g("Add", change, change)
    base.replace_all_uses_with(total, replace_graph_outputs=True)
    g.nodes[-1].replace_input_with(0, base)
    graph.insert_after(product, g.nodes)
    # The manifest may name the layer's output.
    name, base.name = base.name, f"{base.name}/base"
    total.name, total.shape = name, base.shape
