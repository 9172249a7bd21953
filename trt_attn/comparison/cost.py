"""What quantising cost: PyTorch in fp32 with the bundle's quantised layers, against the same without them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from trt_attn import progress
from trt_attn.comparison.quantized import QuantizedLayers, simulated
from trt_attn.comparison.report_data import Cost, LayerCost, Suggestion
from trt_attn.exporter.device import release_memory
from trt_attn.exporter.pytorch_model import ModelSource, StreamedModel, cast_floats
from trt_attn.families.base import in_any_block
from trt_attn.formats.manifest import LinearRecord
from trt_attn.formats.nested import tensors_in
from trt_attn.ops.accuracy import relative_error, row_errors
from trt_attn.quantization.linear import QuantizedLinear
from trt_attn.quantization.nodes import tensors_of

_SUGGESTIONS = 3


def measure_cost(
    layers: QuantizedLayers,
    source: ModelSource,
    arguments: Mapping[str, Any],
    quantized_output: Tensor,
    outputs_of: Callable[[Any], Tensor] = itemgetter(0),
) -> Cost:
    """Measure the cost by running each block on unquantised inputs: plain, all quantised, and one GEMM at a time."""
    model = StreamedModel(layers.checkpoint, source, torch.float32)
    costs, blocks = list[LayerCost](), {}

    def stored(record: LinearRecord) -> QuantizedLinear:
        linear = layers.stored(record)
        assert linear is not None  # The check of the stored weights has passed.
        return linear

    def add(record: LinearRecord, stage: str, linear: QuantizedLinear, error: float) -> None:
        saved = layers.dtype.itemsize * math.prod(linear.weight.shape) - sum(
            x.nbytes for x in tensors_of(linear).values()
        )
        costs.append(LayerCost(record.path, record.layers, stage, record.format, error, saved))

    def visit(path: str, block_arguments: dict[str, Any]) -> Any:
        with model.loaded(path) as block:
            plain, everything = model.call(block, block_arguments), dict[str, QuantizedLinear]()

            def error_with(linears: Mapping[str, QuantizedLinear]) -> float:
                with simulated(model.model, linears):
                    return _token_error(_streams(model.call(block, block_arguments)), _streams(plain))

            for record in layers.in_blocks.get(path, ()):
                linear = stored(record)
                parts = layers.by_layer(record, linear)
                add(record, path, linear, error_with(parts))
                everything |= parts
            if everything:
                blocks[path] = error_with(everything)
        release_memory(cycles=False)
        advance(1)
        return plain

    def watch(record: LinearRecord, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        linear = stored(record)  # Outside the blocks, no GEMM joins layers.
        quantized = linear(inputs[0]) if module.bias is None else linear(inputs[0]) + module.bias
        add(record, record.path, linear, _token_error([quantized], [output]))

    with ExitStack() as hooks, progress.task("Measuring what quantising cost", len(model.blocks)) as advance:
        for record in layers.outside:
            hooks.enter_context(model.model.get_submodule(record.path).register_forward_hook(partial(watch, record)))
        output = model.run(cast_floats(arguments, torch.float32), visit)
    best = sorted(_suggestions(costs), key=lambda suggestion: -suggestion.share)
    return Cost(relative_error(quantized_output, outputs_of(output)), blocks, costs, best[:_SUGGESTIONS])


def _streams(result: Any) -> list[Tensor]:
    return [x for x in tensors_in({"result": result}).values() if x.ndim == 3]


def _token_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The RMS over the tokens of all streams, so that a few large ones cannot hide the rest."""
    return torch.cat(list(map(row_errors, actual, expected))).square().mean().sqrt().item()


def _suggestions(costs: Sequence[LayerCost]) -> Iterator[Suggestion]:
    """Suggest what to leave unquantised for each kind of layer: all, or one that has most of the squared error."""
    kinds: dict[str, list[LayerCost]] = {}
    for cost in costs:
        kinds.setdefault(in_any_block(cost.path), []).append(cost)
    total = sum(cost.error**2 for cost in costs)
    for alike in kinds.values() if total else ():
        worst, patterns = max(alike, key=lambda cost: cost.error), list(map(in_any_block, alike[0].layers))
        if worst.error**2 > 2 / 3 * sum(cost.error**2 for cost in alike):
            alike, patterns = [worst], worst.layers
        share = sum(cost.error**2 for cost in alike) / total
        size = sum(cost.saved_bytes for cost in alike)
        yield Suggestion(",".join(f"{pattern}=none" for pattern in patterns), share, size)
