"""Gathers a model's calls of its blocks into runs, so that one graph can stand for each run.

A block's call is only noted, and returns placeholders. The run ends when the code around the blocks uses one of those,
or calls a block that takes none. Export learns the runs in this way, and a loaded model finds them again.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trt_attn.errors import InputError


@dataclass
class Run:
    """`arguments` has every block's, by names like `blocks.3.temb`.

    A result of an earlier block in the run is given as its name, like `result of blocks.2`. An argument that an earlier
    block took too is given as a text like `same as blocks.0.temb`.
    """

    blocks: list[str] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)  # the results that the code around the blocks has used


def is_object(value: Any) -> bool:
    """Whether `value` only holds attributes, as a layer's K/V cache does."""
    is_container = isinstance(value, Tensor | Mapping | list | tuple | int | float | str | torch.SymInt)
    return hasattr(value, "__dict__") and not is_container and not callable(value)


def same_as(name: str) -> str:
    return f"same as {name}"


def result_names(block: str, result: Any) -> Any:
    """`result`, with each tensor replaced by its name."""
    if isinstance(result, Tensor):
        return f"result of {block}"
    if isinstance(result, list | tuple):
        return tuple(result_names(f"{block}[{index}]", item) for index, item in enumerate(result))
    if result is not None:
        raise InputError(f"{block} returns a {type(result).__name__}, expected tensors.")
    return None


class Placeholder(Tensor):
    """A block's result. Any use of it, even of its shape, first ends its run."""

    result_name: str
    run: Run
    finish: Callable[[], None]
    value: Tensor | None = None

    def resolved(self) -> Tensor:
        self.run.used.add(self.result_name)
        self.finish()
        if self.value is None:
            raise InputError(
                f"This call uses the {self.result_name}, which no example of the export did, so the graph does not "
                "return it. Export again with such a call among more_examples (--more-examples)."
            )
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = resolved((args, kwargs or {}))
        return func(*args, **kwargs)


def resolved(values: Any) -> Any:
    """`values`, with each placeholder replaced by its tensor. A container that holds none stays the same object."""
    if not any(isinstance(leaf, Placeholder) for leaf in tree_leaves(values)):
        return values
    return tree_map_only(Placeholder, Placeholder.resolved, values)


class _OpenRun(threading.local):
    def __init__(self) -> None:
        self.run = Run()
        self.placeholders: list[Placeholder] = []
        self.shared: dict[str, tuple[str, Any]] = {}  # by parameter: the latest argument's name, and its value


class BlockRuns:
    """Takes over the blocks of `model`.

    `returns` has `result_names` of each block, by its path. `execute` computes a run, and returns results by name.
    `convert` gives a block's arguments in the form that its graph takes.
    """

    def __init__(
        self,
        model: nn.Module,
        returns: Mapping[str, Any],
        execute: Callable[[Run], Mapping[str, Tensor]],
        convert: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> None:
        self._returns, self._execute, self._convert, self._open = returns, execute, convert, _OpenRun()
        for path in returns:
            block = model.get_submodule(path)
            block.forward = partial(self._note, path, inspect.signature(block.forward))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Wrap a call of the model. The last run ends with the call, and is dropped if the call fails."""
        try:
            yield
            self._finish(self._open.run)
        finally:
            vars(self._open).update(vars(_OpenRun()))

    def _note(self, path: str, signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> Any:
        names = [name for name, item in signature.parameters.items() if item.kind is item.POSITIONAL_OR_KEYWORD]
        if len(args) > len(names):
            raise InputError(f"{path} is given {len(args)} arguments by position, but names only {len(names)}.")
        arguments = self._convert(dict(zip(names, args, strict=False)) | kwargs)
        if path in self._open.run.blocks or not any(map(self._is_pending, tree_leaves(arguments))):
            self._finish(self._open.run)
        run = self._open.run
        for parameter, value in arguments.items():
            run.arguments[f"{path}.{parameter}"] = self._argument(f"{path}.{parameter}", parameter, value)
        run.blocks.append(path)
        return tree_map_only(str, self._placeholder, self._returns[path])

    def _is_pending(self, value: Any) -> bool:
        return isinstance(value, Placeholder) and value.run is self._open.run

    def _argument(self, name: str, parameter: str, value: Any) -> Any:
        if isinstance(value, dict) and any(map(is_object, value.values())):
            # FLUX.2 passes one dict to all blocks, and puts each block's own cache in it just before the call.
            return {key: self._argument(f"{name}.{key}", f"{parameter}.{key}", item) for key, item in value.items()}
        if any(map(self._is_pending, tree_leaves(value))):
            return tree_map_only(Placeholder, lambda x: x.result_name if self._is_pending(x) else x.resolved(), value)
        if value is None or isinstance(value, bool | float | str):
            return value
        earlier_name, earlier = self._open.shared.get(parameter, ("", None))
        if value is earlier or (type(value) is type(earlier) is int and value == earlier):
            return same_as(earlier_name)
        self._open.shared[parameter] = name, value
        return resolved(value)

    def _placeholder(self, name: str) -> Placeholder:
        placeholder = torch.empty(0).as_subclass(Placeholder)
        placeholder.result_name, placeholder.run = name, self._open.run
        placeholder.finish = partial(self._finish, self._open.run)
        self._open.placeholders.append(placeholder)
        return placeholder

    def _finish(self, run: Run) -> None:
        if run is not self._open.run or not run.blocks:
            return
        placeholders = self._open.placeholders
        vars(self._open).update(vars(_OpenRun()))
        results = self._execute(run)
        for placeholder in placeholders:
            placeholder.value = results.get(placeholder.result_name)
