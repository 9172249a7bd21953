"""Sorts a module's example calls into kinds, and finds the sizes that vary between them."""

import inspect
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from trt_attn.errors import InputError
from trt_attn.exporter.arguments import by_name, defaults_of, positional_names
from trt_attn.formats.module_call import Arguments
from trt_attn.formats.routes import kind_of, leaves, plain

Call = dict[str, Any]  # arguments by name
Axis = tuple[str, int]  # a tensor's path, and one of its axes


@dataclass(frozen=True)
class Sample:
    """One call, with its tensors as a graph takes them."""

    arguments: Call
    sizes: list[str]  # the paths of the integers that are passed as a tensor's length
    tensors: dict[str, Tensor]  # by path

    @classmethod
    def of(cls, arguments: Call, sizes: Sequence[str] = ()) -> "Sample":
        found = leaves(plain(arguments))
        # A trace fixes a size of 0 or 1.
        own_sizes = [path for path in sizes if type(found.get(path)) is int and found[path] > 1]
        tensors = {path: x for path, x in leaves(plain(arguments, own_sizes)).items() if isinstance(x, Tensor)}
        return cls(arguments, own_sizes, tensors)

    @property
    def axes(self) -> dict[Axis, int]:
        return {(path, axis): size for path, x in self.tensors.items() for axis, size in enumerate(x.shape)}

    def kind(self) -> object:
        # A frame cache that holds one frame takes another path through the code than one that holds two.
        single = [axis for axis, size in self.axes.items() if size == 1 and axis[1] and re.search(r"\.\d+$", axis[0])]
        forms = [(path, x.dtype, x.ndim) for path, x in self.tensors.items()]
        return kind_of(plain(self.arguments, self.sizes)), frozenset(forms), frozenset(single)


def as_call(module: nn.Module, arguments: Arguments) -> Call:
    """Name each argument, and leave out the keywords that only repeat their default."""
    positional, keywords = arguments
    try:
        inspect.signature(module.forward).bind(*positional, **keywords)
    except TypeError as error:
        raise InputError(f"{type(module).__name__} cannot take an example's arguments: {error}.") from error
    defaults = defaults_of(module)
    given = {
        name: value
        for name, value in keywords.items()
        if not (name in defaults and type(value) is type(defaults[name]) and value == defaults[name])
    }
    return by_name(module, (positional, given))


def called(module: nn.Module, call: Call, forward: Any) -> Any:
    """Pass `call` to `forward`, which is the module's, by position as far as possible."""
    keywords, positional = dict(call), []
    for name in positional_names(module, len(call)):
        if name not in keywords:
            break
        positional.append(keywords.pop(name))
    return forward(*positional, **keywords)


def elements_in(call: Call) -> int:
    return sum(x.numel() for x in leaves(call).values() if isinstance(x, Tensor))


def varying_integers(calls: Sequence[Call]) -> list[str]:
    """The paths of the integers that differ between the calls, as their tensors' shapes do. Others are only flags."""
    if len({frozenset(Sample.of(call).axes.items()) for call in calls}) < 2:
        return []
    values: dict[str, set[int]] = defaultdict(set)
    for call in calls:
        for path, value in leaves(plain(call)).items():
            if type(value) is int and value > 1:
                values[path].add(value)
    return [path for path, seen in values.items() if len(seen) > 1]


def by_kind(samples: Sequence[Sample]) -> list[list[Sample]]:
    kinds: dict[object, list[Sample]] = defaultdict(list)
    for sample in samples:
        kinds[sample.kind()].append(sample)
    return list(kinds.values())


def dynamic_axes(kind: Sequence[Sample], samples: Sequence[Sample], named: Mapping[Axis, Any]) -> dict[Axis, Any]:
    """Name each axis of one kind of call that varies: within that kind, between all `samples`, or by `named`.

    Axes of different tensors share a name if they always agree. Two axes of one tensor never do, since every example
    may be square by chance.
    """
    ranks = {path: x.ndim for path, x in kind[0].tensors.items()}

    def comparable_axes(sample: Sample) -> dict[Axis, int]:  # A tensor of another rank has other things on its axes.
        return {axis: size for axis, size in sample.axes.items() if sample.tensors[axis[0]].ndim == ranks.get(axis[0])}

    own, everyone = [sample.axes for sample in kind], list(map(comparable_axes, samples))
    peers = own if any(axes != own[0] for axes in own) else everyone

    def varies(axis: Axis) -> bool:
        # In another kind of call, a size of 1 is more likely part of that kind, unless it is the batch.
        others = {axes[axis] for axes in everyone if axis in axes and (axes[axis] > 1 or not axis[1])}
        return axis in named or len({axes[axis] for axes in own}) > 1 or len(others) > 1

    def agree(first: Axis, second: Axis) -> bool:
        return all(axes[first] == axes[second] for axes in peers if first in axes and second in axes)

    names = {axis: name for axis, name in named.items() if axis in own[0]}
    varying = [axis for axis in own[0] if varies(axis)]
    # A tensor that only one example has, such as a mask, varies with the axes that it matches.
    unproven = [axis for axis in own[0] if sum(axis in axes for axes in everyone) == 1]
    for axis in varying + unproven:
        taken = [name for (path, _), name in names.items() if path == axis[0]]
        matching = (name for other, name in names.items() if name not in taken and agree(axis, other))
        name = names.get(axis) or next(matching, None)
        if name or axis in varying:
            is_batch = not axis[1] and kind[0].tensors[axis[0]].ndim > 1 and not names
            names[axis] = name or ("batch" if is_batch else _dimension_name(axis, kind[0], list(names.values())))
    return names


def traceable(dynamic: Collection[Axis], traced: Sample, samples: Sequence[Sample]) -> list[Axis]:
    """The axes that stay dynamic in a trace of one sample. It fixes a size of 1, and so any that follows from that."""
    own, everyone = traced.axes, [sample.axes for sample in samples]
    ones = [axis for axis in dynamic if own[axis] < 2]

    def follows(axis: Axis, one: Axis) -> bool:
        pairs = {(axes[axis], axes[one]) for axes in everyone if axis in axes and one in axes}
        is_offset = all(size == own[axis] + other - 1 for size, other in pairs)
        return len(pairs) > 1 and (is_offset or all(size == own[axis] * other for size, other in pairs))

    return [axis for axis in dynamic if axis not in ones and not any(follows(axis, one) for one in ones)]


def identifier(path: str) -> str:
    return re.sub(r"\W+", "_", path).strip("_")


def _dimension_name(axis: Axis, sample: Sample, taken: Collection[Any]) -> str:
    """Like `hidden_states_1`. A block's argument goes without the block's path, unless that name is taken."""
    path, index = axis
    whole = path if path in sample.sizes else f"{path}.{index}"
    block = next(name for name in sample.arguments if f"{path}.".startswith(f"{name}.")).rpartition(".")[0]
    short = identifier(whole.removeprefix(block))
    return identifier(whole) if short in taken else short
