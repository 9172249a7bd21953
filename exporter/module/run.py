"""Runs any module in PyTorch as it is or in a wider dtype, and leaves it unchanged."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trt_attn.errors import InputError
from trt_attn.exporter.arguments import by_name, defaults_of, positional_names
from trt_attn.exporter.device import running_pytorch
from trt_attn.exporter.module.checks import refuse_writes
from trt_attn.exporter.pytorch_model import arithmetic
from trt_attn.exporter.trace.modes import OneDtype
from trt_attn.formats.example import Example
from trt_attn.formats.module_call import Arguments, ModuleCall
from trt_attn.formats.nested import encoded


def run_as_it_is(module: nn.Module, arguments: Arguments) -> Any:
    """The module's result. Raises InputError if the call writes to an argument or a buffer."""
    result, changed, buffers = _run(module, arguments, _as_it_is(module))
    refuse_writes(dict(module.named_buffers()) | by_name(module, arguments), buffers | by_name(module, changed))
    return result


def run_widened(module: nn.Module, arguments: Arguments) -> Any:
    tensors = (*module.parameters(), *(x for x in tree_leaves(arguments) if isinstance(x, Tensor)))
    is_narrow = any(x.is_floating_point() and x.itemsize < 4 for x in tensors)
    return _run(module, arguments, _Widened(torch.float32 if is_narrow else torch.float64))[0]


def record(
    module: nn.Module, arguments: Arguments, result: Any, inputs: Sequence[str], outputs: Sequence[str]
) -> tuple[ModuleCall, Example]:
    """The module's call, and its results on the example."""
    call = call_of(module, arguments, result, inputs, outputs)
    return call, _example(module, call, arguments, result)


def call_of(
    module: nn.Module, arguments: Arguments, result: Any, inputs: Sequence[str], outputs: Sequence[str]
) -> ModuleCall:
    """`inputs` and `outputs` name the graph's. Raises InputError if the call or its result holds what JSON cannot."""
    positional, given = positional_names(module, len(arguments[0])), by_name(module, arguments)
    layout = {"arguments": _named("the arguments", given, inputs)["dict"], "result": _named("result", result, outputs)}
    try:
        return ModuleCall.model_validate(layout | {"positional": positional, "defaults": defaults_of(module)})
    except ValidationError as error:
        raise InputError("A dictionary in its arguments or its result has a key that is not text.") from error


def run_example(module: nn.Module, call: ModuleCall, arguments: Arguments) -> Example:
    """Raises InputError if the module's result is not laid out as the exported one's."""
    return _example(module, call, arguments, run_as_it_is(module, arguments))


def _example(module: nn.Module, call: ModuleCall, arguments: Arguments, result: Any) -> Example:
    feed, baseline = call.feed(*arguments), call.outputs(result)
    reference = call.outputs(run_widened(module, arguments))
    return Example(*({name: x.detach().cpu() for name, x in each.items()} for each in (feed, baseline, reference)))


def _named(path: str, value: Any, names: Sequence[str]) -> Any:
    """The graph has the tensors in the order in which they lie in the value."""
    if (count := sum(isinstance(x, Tensor) for x in tree_leaves(value))) != len(names):
        raise InputError(f"The graph has {len(names)} tensors for {path}, where PyTorch has {count}.")
    left = iter(names)
    return encoded(path, value, lambda *_: next(left))


def _as_it_is(module: nn.Module) -> AbstractContextManager[Any]:
    weight = next(module.parameters(), torch.empty(0))
    return arithmetic(weight.dtype if weight.itemsize == 2 else torch.float32, weight.device)


def _run(
    module: nn.Module, arguments: Arguments, precision: AbstractContextManager[Any]
) -> tuple[Any, Arguments, dict[str, Tensor]]:
    """On copies of the inputs and the buffers, since a module may write to either. Those follow the result."""
    (positional, keywords), buffers = tree_map_only(Tensor, Tensor.clone, (arguments, dict(module.named_buffers())))
    with running_pytorch(), torch.no_grad(), precision, OneDtype():
        return torch.func.functional_call(module, buffers, positional, keywords), (positional, keywords), buffers


class _Widened(TorchFunctionMode):
    """Widens each weight only as it is used, so the module is never held twice."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func.__name__ == "__get__":  # A module must see its own dtypes, and go the same way.
            return func(*args)
        if func is Tensor.float:
            return args[0].to(self.dtype)
        args, kwargs = tree_map_only((Tensor, torch.dtype), self._wide, (args, kwargs or {}))
        return tree_map_only(Tensor, self._wide, func(*args, **kwargs or {}))

    def _wide(self, x: Any) -> Any:
        dtype = x.dtype if isinstance(x, Tensor) else x
        if not dtype.is_floating_point or dtype.itemsize >= self.dtype.itemsize:
            return x
        return x.to(self.dtype) if isinstance(x, Tensor) else self.dtype
