"""Marks each call of a block in a trace, and runs only the first block of each kind.

That block's nodes lie between an `Enter` and a `Leave`. Each later block of its kind is one `Repeat`. Two calls are of
one kind if their arguments have the same form, and the blocks agree in their layers and in every attribute that the
first one read: see kinds.py. So blocks that differ only in an unused `layer_idx` are traced once.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from trt_attn.exporter.markers import ENTER, LEAVE, MARKERS, REPEAT, marker_of
from trt_attn.exporter.trace.kinds import PLAIN, SYMBOLIC, Reads, layouts_of, recording_reads
from trt_attn.exporter.trace.uniform import set_uniform_value, uniform_value
from trt_attn.families.blocks import find_blocks
from trt_attn.formats.nested import encoded, tensors_in
from trt_attn.ops.nodes import numbered


class CannotRepeat(Exception):
    """A block does more than a `Repeat` would, so every block must be traced where it is called."""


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
    layout: Any  # of the arguments, and all else that `_setting` gives
    leaves: list[Any]  # Their sizes are read at each comparison, since the tracer may since have found two to be equal.
    reads: Reads
    result: Any


class BlockMarker:
    def __init__(self, model: nn.Module, streamed: Container[str]) -> None:
        """`streamed` names the weights. Any other tensor of a block is a constant, and so part of its kind."""
        self.blocks = find_blocks(model)
        self.calls: list[BlockCall] = []
        self._layers = layouts_of(model, self.blocks, streamed)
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
        leaves = pytree.tree_leaves(arguments)
        if arguments is None or not all(isinstance(leaf, (Tensor, *PLAIN, *SYMBOLIC)) for leaf in leaves):
            return forward(*positional, **keywords)  # An object, such as a cache, may carry anything in and out.
        tensors = tensors_in(arguments)
        call = BlockCall(numbered(path, self._counts[path]), path, list(tensors))
        self._counts[path] += 1
        self.calls.append(call)
        inputs, forms, layout = list(tensors.values()), [*map(_form, leaves)], _setting(arguments)
        for kind in self._kinds:
            if kind.layout == layout and [*map(_form, kind.leaves)] == forms and self._is_like(path, kind):
                call.template, call.returns, call.results = kind.call, kind.call.returns, kind.call.results
                return self._through(REPEAT, inputs, kind.result)

        entered = dict(zip(map(id, inputs), self._marker(ENTER, inputs, inputs), strict=True))
        for x in inputs:
            set_uniform_value(entered[id(x)], _flag(x))
        inner = _with_tensors(arguments, [entered[id(x)] for x in inputs])  # A block may ask if `context is x`.
        before = _state(inner)
        with recording_reads(self.blocks[path]) as reads:
            result = forward(**inner)
        if reads.has_writes or _state(inner) != before:
            raise CannotRepeat(f"{path} changes its arguments or its attributes")
        if not all(isinstance(leaf, (Tensor, *PLAIN)) for leaf in pytree.tree_leaves(result)):
            raise CannotRepeat(f"{path} returns more than tensors")
        outputs = list(tensors_in({"output": result}).values())
        call.results = _result_names(outputs, tensors)
        names = iter(call.results)
        call.returns = encoded("result", result, lambda *_: next(names))
        self._kinds.append(_Kind(call, layout, leaves, reads, result))
        return self._through(LEAVE, outputs, result)

    def _is_like(self, path: str, kind: _Kind) -> bool:
        return self._layers[path] == self._layers[kind.call.module] and kind.reads.hold_for(self.blocks[path])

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


def check_contained(graph: fx.Graph) -> None:
    """Raises CannotRepeat if a block passes a tensor out other than as its result, as a hook can."""
    inside: set[fx.Node] | None = None
    for node in graph.nodes:
        name = marker_of(node)
        if name == ENTER:
            inside = set()
        elif name == LEAVE and inside is not None:
            tensors = (part for part in inside if isinstance(part.meta.get("val"), Tensor))
            if any(user not in inside and user is not node for part in tensors for user in part.users):
                raise CannotRepeat("a block passes a tensor out other than as its result")
            inside = None
        elif inside is not None:
            if node.meta.get("unbacked_bindings"):  # Its repeats would all be taken to have that one size.
                raise CannotRepeat("a size in a block depends on a tensor's values")
            inside.add(node)


def check_markers(graph: ir.Graph, calls: Sequence[BlockCall]) -> None:
    """Raises CannotRepeat if the optimiser has dropped an unused marker that another one needs."""
    found: dict[str, set[BlockCall]] = {ENTER: set(), LEAVE: set(), REPEAT: set()}
    for node in graph:
        if node.domain == MARKERS and node.op_type in found:
            found[node.op_type].add(calls[node.attributes["call"].as_int()])
    if found[ENTER] != found[LEAVE] or any(call.template not in found[ENTER] for call in found[REPEAT]):
        raise CannotRepeat("a block's arguments or results are never used")


def _setting(arguments: Any) -> Any:
    """What a call depends on beside its values: their nesting, which tensors are the same, flags, and autocast."""
    leaves, layout = pytree.tree_flatten(arguments)
    ids = [id(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    autocast = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")]
    return layout, [*map(ids.index, ids)], [*map(_flag, leaves)], autocast


def _flag(leaf: Any) -> float | None:
    """The value of a scalar tensor on which a block may branch."""
    return uniform_value(leaf) if isinstance(leaf, Tensor) and leaf.ndim == 0 else None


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
