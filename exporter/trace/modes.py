"""Changes to PyTorch's functions that hold while a model is traced."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.overrides import TorchFunctionMode

from trt_attn.exporter.trace.kinds import SYMBOLIC

_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


@contextmanager
def skipping_idle_autocast() -> Iterator[None]:
    """Models turn autocast off around RoPE. If it is off anyway, that would only hide those nodes in a subgraph."""
    enter, leave, idle = torch.autocast.__enter__, torch.autocast.__exit__, set[torch.autocast]()

    def entered(scope: torch.autocast) -> Any:
        if scope._enabled or torch.is_autocast_enabled(scope.device):
            idle.discard(scope)
            return enter(scope)
        idle.add(scope)
        return scope

    def left(scope: torch.autocast, *error: Any) -> Any:
        return False if scope in idle else leave(scope, *error)

    with mock.patch.multiple(torch.autocast, __enter__=entered, __exit__=left):
        yield


class OneDtype(TorchFunctionMode):
    """A norm or RoPE often leaves Q and K in fp32 beside a 16-bit V, which attention rejects."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not sdpa:
            return func(*args, **(kwargs or {}))
        named = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | (kwargs or {})
        dtype = named["value"].dtype
        return func(**named | {name: named[name].to(dtype) for name in ("query", "key") if named[name].dtype != dtype})


class ProjectOnce(TorchFunctionMode):
    """Some models repeat a time's embedding for each token, and then project it. This projects it, and then repeats."""

    def __init__(self) -> None:
        super().__init__()
        self._results: list[Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_by_row = func in (nn.functional.linear, nn.functional.silu) and not kwargs.get("inplace")
        if not (is_by_row and args and self._is_repeated(x := args[0])):
            return func(*args, **kwargs)
        repeated = func(x[:, :1], *args[1:], **kwargs).expand(-1, x.shape[1], -1)
        # The model may view the result, or write into it. The copy leaves no node in the graph.
        self._results.append(repeated.clone(memory_format=torch.contiguous_format))
        return self._results[-1]

    def _is_repeated(self, x: Any) -> bool:
        if any(x is result for result in self._results):
            return not x._version
        return isinstance(x, Tensor) and x.ndim == 3 and statically_known_true(x.stride(1) == 0)


class KeepSizesDynamic(TorchFunctionMode):
    """`as_tensor` and `linspace` would fix a size, and ONNX's optimiser fails on a `chunk` of a dynamic axis."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.as_tensor and len(args) == 1 and isinstance(args[0], torch.SymInt):
            return torch.full((), cast(int, args[0]), **{"dtype": torch.int64} | kwargs)
        if func is torch.linspace and len(args) == 3 and any(isinstance(x, SYMBOLIC) for x in args):
            return _linspace(*args, **kwargs)
        if func in (torch.chunk, Tensor.chunk):
            return _chunk(*args, **kwargs)
        return func(*args, **kwargs)


def _linspace(start: Any, end: Any, steps: int, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    counts = torch.arange(steps, dtype=torch.float64 if dtype is torch.float64 else torch.float32, **options)
    return (start + counts * (end - start) / counts[-1].clamp(min=1)).to(dtype or torch.get_default_dtype())


def _chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    if isinstance(length := input.shape[dim], int):
        return torch.chunk(input, chunks, dim)
    sizes = [(length + chunks - 1) // chunks] * (chunks - 1)
    torch._check(length > sum(sizes))  # A shorter axis gives fewer chunks.
    return tuple(input.split_with_sizes([*sizes, length - sum(sizes)], dim))
