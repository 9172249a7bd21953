"""Counts a step's arithmetic, to rank bundles where the target does not run, and layers by what they save."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trt_attn.formats.manifest import ExportOptions

ATTENTION = "(attention)"  # beside the linear layers' paths
_RATES = {"fp8": 2, "int8": 2, "nvfp4": 4}  # the tensor cores' peak rates, against 16 bits


class GemmError(NamedTuple):
    layers: list[str]
    error: float  # relative, in its block's output, when this GEMM alone is quantised
    work: int


class _AttentionCounter(TorchFunctionMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            given = dict(zip(("query", "key"), args, strict=False)) | kwargs
            self.counts[ATTENTION] += 2 * given["query"].numel() * given["key"].shape[-2]
        return func(*args, **kwargs)


def count_products(model: nn.Module, arguments: Mapping[str, Any]) -> dict[str, int]:
    """The multiplications in one call: for each linear layer by its path, and for all attention."""
    counts = Counter[str]()

    def count(path: str, layer: nn.Linear, _: Any, output: Tensor) -> None:
        counts[path] += output.numel() * layer.in_features

    with ExitStack() as hooks, _AttentionCounter(counts), torch.no_grad():
        for path, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(count, path)))
        model(**arguments)
    return dict(counts)


def counted_work(products: Mapping[str, int], options: ExportOptions) -> float:
    """The multiplications of a bundle's step, each divided by its format's rate."""
    formats = options.quantize | {ATTENTION: options.precision}
    return sum(count / _RATES.get(formats.get(path, ""), 1) for path, count in products.items())
