"""How a module was called when it was exported: which argument is which input of the graph, and what it returned."""

from collections.abc import Iterator, Mapping, Sequence
from reprlib import repr as shortened
from typing import Any, Literal, Self

import torch
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.formats.left_out import LeftOut
from trt_attn.formats.nested import Value, decoded
from trt_attn.formats.schema import Schema

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # positional and keywords
Repeats = Literal["pairs", "halves"]  # how a table for RoPE has each of its columns twice

EXPORT_THAT_CALL = "export again with such a call in more_examples"


class _Name(str):
    """The name of a tensor in the graph."""


class ModuleCall(Schema):
    positional: list[str]  # the parameters that may be given by position
    arguments: dict[str, Value]  # Those that are not tensors are constants of the graph.
    defaults: dict[str, Value] = {}  # of the parameters that were left out
    result: Value
    repeated: dict[str, Repeats] = {}  # the inputs of which the graph reads only the distinct columns
    narrowed: list[str] = []  # the inputs that the module takes in float64, and the graph in fp32

    @classmethod
    def flat(cls, inputs: Sequence[str], outputs: Sequence[str]) -> Self:
        """The call for a bundle that recorded none: it takes the graph's inputs, and returns its output or a tuple."""
        results = [{"tensor": name} for name in outputs]
        arguments = {name: {"tensor": name} for name in inputs}
        result = results[0] if len(results) == 1 else {"tuple": results}
        return cls.model_validate({"positional": inputs, "arguments": arguments, "result": result})

    def names(self) -> tuple[list[str], list[str]]:
        """The names of the graph's inputs, and those of its outputs."""
        inputs: list[str] = []
        outputs: list[str] = []
        for value in self.arguments.values():
            decoded(value, inputs.append)
        decoded(self.result, outputs.append)
        return inputs, outputs

    def feed(self, positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Tensor]:
        """Map a call's arguments to the graph's inputs. Raises InputError for one that the graph cannot honour."""
        if len(positional) > len(self.positional):
            raise InputError(f"Got {len(positional)} arguments, expected at most: {', '.join(self.positional)}.")
        by_position = dict(zip(self.positional, positional, strict=False))
        if repeated := by_position.keys() & keywords.keys():
            raise InputError(f"{next(iter(repeated))} is given twice. Leave one out.")
        defaults = {name: decoded(value, _Name) for name, value in self.defaults.items()}
        expected = defaults | {name: decoded(value, _Name) for name, value in self.arguments.items()}
        feed = dict(_paired("", expected, defaults | by_position | dict(keywords)))
        for name, repeats in self.repeated.items():
            if name not in feed or not is_repeated(feed[name], repeats):
                raise InputError(
                    f"The graph cannot honour {name}: its columns do not repeat in {repeats}, as at the export. "
                    f"Pass the model's own table, or {EXPORT_THAT_CALL}."
                )
        wide = [name for name in self.narrowed if name in feed and feed[name].dtype == torch.float64]
        return feed | {name: feed[name].float() for name in wide}

    def arguments_for(self, feed: Mapping[str, Tensor]) -> Arguments:
        """The inverse of `feed`: the module's arguments for these inputs of the graph."""
        keywords = {name: decoded(value, feed.__getitem__) for name, value in self.arguments.items()}
        count = next((index for index, name in enumerate(self.positional) if name not in keywords), None)
        return tuple(keywords.pop(name) for name in self.positional[:count]), keywords

    def outputs(self, result: Any) -> dict[str, Tensor]:
        """The module's result, by the graph's names."""
        return dict(_paired("the result", decoded(self.result, _Name), result))


def is_repeated(table: Tensor, repeats: Repeats) -> bool:
    return table.ndim > 0 and table.shape[-1] % 2 == 0 and torch.equal(table, with_repeats(table, repeats))


def with_repeats(table: Tensor, repeats: Repeats) -> Tensor:
    """The table that its distinct columns make."""
    if repeats == "pairs":
        return table[..., ::2].repeat_interleave(2, -1)
    return torch.cat([table[..., : table.shape[-1] // 2]] * 2, -1)


def split_arguments(inputs: Any) -> Arguments:
    """Return positional and keyword arguments, from a tensor, a tuple of arguments or a dict of keywords."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def _paired(path: str, expected: Any, given: Any) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of `given` with its name in the graph. All else must be as it was at the export."""
    prefix = path and f"{path}."
    if isinstance(expected, LeftOut):
        return
    if isinstance(expected, _Name) and isinstance(given, Tensor):
        yield str(expected), given
    elif isinstance(expected, dict) and isinstance(given, Mapping):
        if missing := [key for key in expected if key not in given]:
            raise InputError(f"{prefix}{missing[0]} is missing, and the module was exported with it. Pass it.")
        for key, value in given.items():
            yield from _paired(f"{prefix}{key}", expected.get(key), value)
    elif isinstance(expected, list | tuple) and isinstance(given, list | tuple) and len(expected) == len(given):
        for index, pair in enumerate(zip(expected, given, strict=True)):
            yield from _paired(f"{prefix}{index}", *pair)
    elif isinstance(expected, _Name | dict) or not _is_plain(given) or given != expected:
        raise InputError(
            f"The graph cannot honour {path}: it is {_shown(given)}, but was {_shown(expected)} at the export. "
            f"Pass the same, or {EXPORT_THAT_CALL}."
        )


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def _shown(value: Any) -> str:
    if isinstance(value, _Name | Tensor):
        return "a tensor"
    if isinstance(value, list | tuple | Mapping):
        return f"a {type(value).__name__} of {len(value)}"
    return shortened(value) if _is_plain(value) else f"a {type(value).__name__}"
