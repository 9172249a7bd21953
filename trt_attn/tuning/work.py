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
from trt_attn.ops import SparseAttention
from trt_attn.ops.contract import EIGHT_BITS

ATTENTION = "(attention)"  # beside the linear layers' paths
_RATES = {"fp8": 2, "int8": 2, "nvfp4": 4}  # the tensor cores' peak rates, against 16 bits


class GemmError(NamedTuple):
    layers: list[str]
    error: float  # relative, in its block's output, when this GEMM alone is quantised
    work: int


class _AttentionCounter(TorchFunctionMode):
    def __init__(self, counts: Counter[str], by_length: dict[int, int]) -> None:
        super().__init__()
        self.counts, self.by_length = counts, by_length

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            given = dict(zip(("query", "key"), args, strict=False)) | kwargs
            keys = given["key"].shape[-2]
            self.counts[ATTENTION] += (products := 2 * given["query"].numel() * keys)
            if keys == given["query"].shape[-2]:
                self.by_length[keys] = self.by_length.get(keys, 0) + products
        return func(*args, **kwargs)


class Products(NamedTuple):
    """The multiplications in one call."""

    by_layer: dict[str, int]  # for each linear layer by its path, and for all attention
    self_attention: dict[int, int]  # the part of attention's that each length of self-attention has

    def skipped(self, sparsity: float | None, text_tokens: int) -> float:
        """About how many of them sparse attention leaves out. The text is taken to come first."""
        setting = torch.tensor([sparsity or 0, 0, text_tokens], dtype=torch.float32)
        return sum(
            count * SparseAttention().skipped_share([*[torch.zeros(1, tokens, 1, 1)] * 3, setting])
            for tokens, count in self.self_attention.items()
        )


def count_products(model: nn.Module, arguments: Mapping[str, Any]) -> Products:
    counts, by_length = Counter[str](), dict[int, int]()

    def count(path: str, layer: nn.Linear, _: Any, output: Tensor) -> None:
        counts[path] += output.numel() * layer.in_features

    with ExitStack() as hooks, _AttentionCounter(counts, by_length), torch.no_grad():
        for path, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(count, path)))
        model(**arguments)
    return Products(dict(counts), by_length)


def counted_work(products: Mapping[str, int], options: ExportOptions, has_fp8: bool, skipped: float) -> float:
    """The multiplications of a bundle's step, less attention's `skipped` ones, each divided by its format's rate."""
    rates: dict[str, float] = {path: _RATES.get(format, 1) for path, format in options.quantize.items()}
    if options.precision in EIGHT_BITS and options.dtype != "fp32":  # Without fp8, the product with V is in 16 bits.
        rates[ATTENTION] = 2 if has_fp8 else 4 / 3
    return sum((count - skipped * (path == ATTENTION)) / rates.get(path, 1) for path, count in products.items())
