"""Marks each call of a block in a trace, and runs only the first block of each kind.

That block's nodes lie between an `Enter` and a `Leave`. Each later block of its kind is one `Repeat`. Two calls are of
one kind if their arguments have the same form, and the blocks agree in their layers and in every attribute that the
first one read. So blocks that differ only in an unused `layer_idx` are traced once.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from trt_attn.exporter.markers import ENTER, LEAVE, MARKERS, REPEAT, marker_of
from trt_attn.formats.nested import encoded, tensors_in
from trt_attn.ops.nodes import numbered

_PLAIN = (type(None), bool, int, float, str)
_SYMBOLIC = (torch.SymInt, torch.SymFloat)
_MODULE_INTERNALS = {*vars(nn.Module()), "forward"} - {"training"}


@dataclass(eq=False)
class BlockCall:
    path: str  # of the block, with `#2` or the like for a later call of the same block
    module: str
    arguments: list[str]  # the name of each tensor, like `image_rotary_emb.0`
    template: "BlockCall | None" = None  # the call that was traced in this one's place
    returns: Any = None  # the result as JSON, with a name for each tensor
    results: list[str] = field(default_factory=list)  # those names, in order


@dataclass
class _Kind:
    call: BlockCall
    layout: Any  # of the arguments
    leaves: list[Any]  # Their sizes are read at each comparison, since the tracer may since have found two to be equal.
    attributes: dict[tuple[str, str], Any]  # those that the block read, by the path of their module and their name
    result: Any


class BlockMarker:
    def __init__(self, blocks: Mapping[str, nn.Module], streamed: Container[str]) -> None:
        """`streamed` names the weights. Any other tensor of a block is a constant, and so part of its kind."""
        self.blocks = blocks
        self.calls: list[BlockCall] = []
        self.has_side_effects = False  # whether a block changes its arguments, which a `Repeat` would not
        self._layers = {path: _layers_of(block, path, streamed) for path, block in blocks.items()}
        self._kinds: list[_Kind] = []
        self._counts: Counter[str] = Counter()

    @contextmanager
    def marking(self) -> Iterator[None]:
        with ExitStack() as patches:
            for path, block in self.blocks.items():
                patches.enter_context(mock.patch.object(block, "forward", partial(self._call, path, block.forward)))
            yield

    def _call(self, path: str, forward: Callable[..., Any], *positional: Any, **keywords: Any) -> Any:
        arguments = by_name(forward, positional, keywords)
        leaves, layout = pytree.tree_flatten(arguments)
        if arguments is None or not all(isinstance(leaf, (Tensor, *_PLAIN, *_SYMBOLIC)) for leaf in leaves):
            return forward(*positional, **keywords)  # An object, such as a cache, may carry anything in and out.
        tensors = tensors_in(arguments)
        call = BlockCall(numbered(path, self._counts[path]), path, list(tensors))
        self._counts[path] += 1
        self.calls.append(call)
        inputs, forms = list(tensors.values()), [*map(_form, leaves)]
        for kind in self._kinds:
            if kind.layout == layout and [*map(_form, kind.leaves)] == forms and self._is_like(path, kind):
                call.template, call.returns, call.results = kind.call, kind.call.returns, kind.call.results
                return self._through(REPEAT, inputs, kind.result)

        inner = _with_tensors(arguments, self._marker(ENTER, inputs, inputs))
        before = _state(inner)
        with _recording_reads(self.blocks[path]) as attributes:
            result = forward(**inner)
        is_plain = all(isinstance(leaf, (Tensor, *_PLAIN)) for leaf in pytree.tree_leaves(result))
        if not is_plain or _state(inner) != before:
            self.has_side_effects = True
            return result
        outputs = list(tensors_in({"output": result}).values())
        call.results = _result_names(outputs, tensors)
        names = iter(call.results)
        call.returns = encoded("result", result, lambda *_: next(names))
        self._kinds.append(_Kind(call, layout, leaves, attributes, result))
        return self._through(LEAVE, outputs, result)

    def _is_like(self, path: str, kind: _Kind) -> bool:
        block = self.blocks[path]
        return self._layers[path] == self._layers[kind.call.module] and all(
            _equal(vars(block.get_submodule(owner)).get(name), value)
            for (owner, name), value in kind.attributes.items()
        )

    def _through(self, marker: str, inputs: Sequence[Tensor], result: Any) -> Any:
        """`result`, with each tensor replaced by an output of the marker."""
        return _with_tensors(result, self._marker(marker, inputs, list(tensors_in({"output": result}).values())))

    def _marker(self, name: str, inputs: Sequence[Tensor], like: Sequence[Tensor]) -> list[Tensor]:
        shapes = [[*x.shape, 2] if x.is_complex() else x.shape for x in like]
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{MARKERS}::{name}",
            [torch.view_as_real(x) if x.is_complex() else x for x in inputs],
            {"call": len(self.calls) - 1},
            dtypes=[x.dtype.to_real() if x.is_complex() else x.dtype for x in like],
            shapes=shapes,
            version=1,
        )
        outputs = [
            x if x.device == model.device else x.to(model.device) for x, model in zip(outputs, like, strict=True)
        ]
        return [torch.view_as_complex(x) if model.is_complex() else x for x, model in zip(outputs, like, strict=True)]


def by_name(
    forward: Callable[..., Any], positional: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any] | None:
    """A call's arguments as keywords, in the signature's order. None if some can be given only by position."""
    parameters = inspect.signature(forward).parameters
    names = [name for name, parameter in parameters.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if len(positional) > len(names) or names != list(parameters)[: len(names)]:
        return None
    given = dict(zip(names, positional, strict=False)) | dict(keywords)
    return {name: given[name] for name in names if name in given} | given


def repeats_of(graph: fx.Graph, calls: Sequence[BlockCall]) -> dict[fx.Node, list[fx.Node]]:
    """For each Enter marker, the Repeat markers of its kind."""
    markers = {calls[node.kwargs["attr_ints"][0]]: node for node in graph.nodes if marker_of(node) in (ENTER, REPEAT)}
    return {markers[first]: [markers[call] for call in markers if call.template is first] for first in markers}


def values_escape(graph: fx.Graph) -> bool:
    """Whether a block passes a tensor out other than as its result, as a hook or an attribute can."""
    inside: set[fx.Node] | None = None
    for node in graph.nodes:
        name = marker_of(node)
        if name == ENTER:
            inside = set()
        elif name == LEAVE and inside is not None:
            tensors = (part for part in inside if isinstance(part.meta.get("val"), Tensor))
            if any(user not in inside and user is not node for part in tensors for user in part.users):
                return True
            inside = None
        elif inside is not None:
            inside.add(node)
    return False


def _form(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.dtype, [str(size) for size in leaf.shape]
    return type(leaf), str(leaf)


def _state(arguments: Any) -> Any:
    leaves, layout = pytree.tree_flatten(arguments)
    return layout, [(id(leaf), leaf._version) if isinstance(leaf, Tensor) else _form(leaf) for leaf in leaves]


def _with_tensors(values: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(remaining), values)


def _result_names(results: Sequence[Tensor], arguments: Mapping[str, Tensor]) -> list[str]:
    """A result takes the name of the first argument of its dtype and shape, which is the stream that it updates."""
    names: list[str] = []
    for index, result in enumerate(results):
        streams = (name for name, x in arguments.items() if name not in names and _form(x) == _form(result))
        names.append(next(streams, f"output_{index}"))
    return names


def _layers_of(block: nn.Module, path: str, streamed: Container[str]) -> list[Any]:
    def described(name: str, x: Tensor) -> Any:
        return name, x.dtype, x.shape, None if f"{path}.{name}" in streamed else x.tolist()

    tensors = (*block.named_parameters(remove_duplicate=False), *block.named_buffers(remove_duplicate=False))
    layers = [
        (name, type(module), vars(module).keys() - _MODULE_INTERNALS, _hooks_of(module) if name else ())
        for name, module in block.named_modules(remove_duplicate=False)
    ]
    return [*layers, *(described(name, x) for name, x in tensors)]


def _hooks_of(module: nn.Module) -> list[Any]:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values(), vars(module).get("forward"))
    # transformers gives every layer a closure of its own, which only records outputs.
    return [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("transformers.")]


@contextmanager
def _recording_reads(block: nn.Module) -> Iterator[dict[tuple[str, str], Any]]:
    paths = {id(module): path for path, module in block.named_modules()}
    attributes: dict[tuple[str, str], Any] = {}

    def read(module: nn.Module, name: str) -> Any:
        value = object.__getattribute__(module, name)
        if (
            name not in _MODULE_INTERNALS
            and id(module) in paths
            and name in object.__getattribute__(module, "__dict__")
        ):
            attributes.setdefault((paths[id(module)], name), value)
        return value

    with mock.patch.object(nn.Module, "__getattribute__", read):
        yield attributes


def _equal(first: Any, second: Any) -> bool:
    """Whether two attributes are surely the same to a trace. Each layer has its own processor, or module for RoPE."""
    if first is second:
        return True
    if type(first) is not type(second) or isinstance(first, Tensor) or inspect.isroutine(first):
        return False
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_equal(value, second[key]) for key, value in first.items())
    if isinstance(first, (*_PLAIN, set)):
        return bool(first == second)
    return hasattr(first, "__dict__") and not isinstance(first, partial | type) and _equal(vars(first), vars(second))
