"""Runs a model without its weights, and with almost no work, to see the shapes and the kinds of its calls."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from trt_attn.families.block_runs import is_object

_NOISE_STRIDES = (1, 37, 211, 1009, 4099, 16411, 65537, 262147)  # from the last axis to the first
_SKIPPED = {
    *(functional.embedding, functional.scaled_dot_product_attention),
    *(functional.conv1d, functional.conv2d, functional.conv3d),
    *(functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d),
}


class SkippingWork(TorchFunctionMode):
    """Gives zeros for the costly operations without computing them, and notes which watched tensors are used."""

    def __init__(self) -> None:
        super().__init__()
        self._watched: dict[int, tuple[Any, str, set[str]]] = {}  # Holding the tensor keeps its id from being reused.

    def watch(self, outputs: Mapping[str, Any], used: set[str]) -> None:
        """Add an output's name to `used` when an operation takes it."""
        self._watched |= {id(x): (x, name, used) for name, x in outputs.items() if isinstance(x, Tensor)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for argument in (*args, *kwargs.values()) if self._watched else ():
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if id(item) in self._watched:
                    _, name, used = self._watched[id(item)]
                    used.add(name)
        if func is functional.linear:
            x, weight = args[:2]
            if x.shape[-1] != weight.shape[-1]:
                raise ValueError(f"a layer of width {weight.shape[-1]} gets an input of width {x.shape[-1]}")
            return x.new_zeros(*x.shape[:-1], len(weight))
        if func not in _SKIPPED:
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
        return torch.zeros_like(func(*args, **kwargs), device="cpu")


@contextmanager
def zero_weights(model: nn.Module) -> Iterator[None]:
    """Make each parameter on the meta device a view of a single zero, which is on the CPU and takes no memory."""
    with ExitStack() as restore:
        for layer in model.modules():
            absent = {name: x for name, x in layer._parameters.items() if x is not None and x.is_meta}
            restore.callback(layer._parameters.update, absent)
            for name, x in absent.items():
                layer._parameters[name] = nn.Parameter(torch.zeros((), dtype=x.dtype).expand(x.shape), False)
        yield


@contextmanager
def idle_blocks(model: nn.Module, paths: Collection[str]) -> Iterator[None]:
    """Make the blocks run without weights. One that is like an earlier block, and called alike, repeats its result."""
    results: dict[str, Any] = {}

    def idle(block: nn.Module) -> Callable[..., Any]:
        original, layers = block.forward, repr([(name, x.shape) for name, x in block.named_parameters()])

        @wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            leaves, layout = tree_flatten((args, kwargs))
            is_plain = all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves)
            key = repr([layers, layout, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)])
            if not is_plain or key not in results:  # An object may be a cache, which each block fills.
                with zero_weights(block), SkippingWork():
                    result = original(*args, **kwargs)
                if not is_plain or not all(isinstance(leaf, Tensor | None) for leaf in tree_leaves(result)):
                    return result
                results[key] = result
            return tree_map_only(Tensor, Tensor.clone, results[key])

        return forward

    with ExitStack() as patches:
        for block in map(model.get_submodule, paths):
            patches.enter_context(mock.patch.object(block, "forward", idle(block)))
        yield


def with_values(call: Any) -> Any:
    """The call, with seeded random numbers in place of the zeros that weightless models gave it."""
    generator = torch.Generator().manual_seed(0)

    def noise(x: Tensor) -> Tensor:
        """The rows overlap in memory: a prompt's embeddings from all of an encoder's layers take hundreds of MB."""
        strides = _NOISE_STRIDES[: x.ndim][::-1]
        count = 1 + sum(size * stride for size, stride in zip(x.shape, strides, strict=True))
        return torch.randn(count, generator=generator).to(x.dtype).as_strided(x.shape, strides)

    return map_tensors(call, lambda x: noise(x) if x.is_meta else x)


def blanked(tensor: Tensor) -> Tensor:
    """A copy, on the meta device if it has only zeros. Guidance may have divided those by each other."""
    is_blank = tensor.is_floating_point() and (not tensor.any() or tensor.isnan().any())
    return tensor.to("meta") if is_blank else tensor.clone()


def map_tensors(value: Any, convert: Callable[[Tensor], Any], show: Callable[[Any], Any] = lambda same: same) -> Any:
    """A copy of `value` with its tensors converted, also those in an object such as a K/V cache, which `show` gets."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, dict):
        return {key: map_tensors(item, convert, show) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, convert, show) for item in value)
    if is_object(value):
        duplicate = copy.copy(value)
        vars(duplicate).update(map_tensors(vars(value), convert, show))
        return show(duplicate)
    return value
