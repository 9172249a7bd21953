"""Learns the runs of a model's blocks from its example calls, for a model that cannot be traced whole."""

import contextvars
import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trt_attn.errors import InputError
from trt_attn.exporter.component.calls import Call, called
from trt_attn.exporter.component.pure_blocks import call_pure, pure
from trt_attn.exporter.no_weights import blanked, idle_blocks, map_tensors, with_values
from trt_attn.families.block_runs import BlockRuns, Run, resolved, result_names, same_as


class Blocks(nn.Module):
    """Some blocks of a model, under their paths in it. It takes a `Run`'s arguments, and returns results by name."""

    is_run_of_blocks = True  # So its inputs are not the model's, and may have text joined into them.

    def __init__(self, model: nn.Module, paths: Sequence[str]) -> None:
        super().__init__()
        self.paths = paths
        for path in paths:
            *outer, holder, name = path.split(".")
            parent: nn.Module = self
            for step, kind in (*((step, nn.Module) for step in outer), (holder, nn.ModuleList)):
                parent = parent._modules.setdefault(step, kind())  # type: ignore[assignment]
            parent.add_module(name, pure(model.get_submodule(path)))
        self.eval()

    def forward(self, **arguments: Any) -> dict[str, Tensor]:
        known = {same_as(name): value for name, value in arguments.items()}
        dicts = {name: value for name, value in arguments.items() if isinstance(value, dict)}
        known |= {same_as(f"{name}.{key}"): item for name, value in dicts.items() for key, item in value.items()}
        results: dict[str, Tensor] = {}

        def looked_up(value: Any) -> Any:
            if not any(isinstance(leaf, str) and leaf in known for leaf in tree_leaves(value)):
                return value  # A list that the block changes must stay the caller's.
            return tree_map_only(str, lambda text: known.get(text, text), value)

        for path in self.paths:
            block = self.get_submodule(path)
            own = {name.rpartition(".")[2]: x for name, x in arguments.items() if name.rpartition(".")[0] == path}
            result = call_pure(block, {name: looked_up(value) for name, value in own.items()})
            pairs = zip(tree_leaves(result_names(path, result)), tree_leaves(result), strict=True)
            results |= {name: x for name, x in pairs if name}
            known |= results
        return results


@dataclass
class LearnedRun:
    calls: list[Call] = field(default_factory=list)
    origins: list[int] = field(default_factory=list)  # for each call, the index of the model's call that made it
    used: set[str] = field(default_factory=set)


def run_eagerly(model: nn.Module, calls: Sequence[Call], blocks: Collection[str]) -> tuple[list[Any], dict[str, Any]]:
    """The model's result for each call, and `result_names` of each block that was called."""
    returns: dict[str, Any] = {}

    def note(path: str, _: nn.Module, __: Any, result: Any) -> None:
        if returns.setdefault(path, names := result_names(path, result)) != names:
            raise InputError(f"{path} returns a different number of tensors in different examples.")

    with ExitStack() as hooks, torch.no_grad():
        for path in blocks:
            hooks.enter_context(model.get_submodule(path).register_forward_hook(partial(note, path)))
        return [called(model, copied(call), model) for call in calls], returns


def learn_runs(
    model: nn.Module,
    hollow: nn.Module,
    calls: Sequence[Call],
    expected: Sequence[Any] | None,
    returns: Mapping[str, Any],
    convert: Callable[[Call], Call] = dict,
) -> dict[tuple[str, ...], LearnedRun]:
    """Call `hollow` as a loaded model is called, with the blocks of `model` in place of graphs. Runs are by blocks.

    Raises InputError unless that gives the `expected` results, which are the model's own. `convert` is as in
    `BlockRuns`. With no `expected`, the blocks do no work, and the runs' calls get random values.
    """
    seen: list[tuple[int, Run, Call]] = []

    def execute(run: Run) -> dict[str, Tensor]:
        blocks, is_idle = Blocks(model, run.blocks), expected is None
        seen.append((index, run, map_tensors(run.arguments, blanked) if is_idle else copied(run.arguments)))
        # In the caller's context, transformers' hooks would record each block's result a second time.
        with idle_blocks(blocks, run.blocks if is_idle else ()):
            return contextvars.Context().run(blocks, **run.arguments)

    gatherer = BlockRuns(hollow, returns, execute, convert)
    for index, call in enumerate(calls):
        with torch.no_grad(), gatherer.calling():
            result = resolved(called(hollow, copied(call), hollow))
        if expected is not None and not _agree(result, expected[index]):
            raise InputError(
                f"{type(model).__name__} gives another result when it is built from its config and its blocks run "
                "together. Remove any hooks or changes that its config does not describe."
            )
    learned: dict[tuple[str, ...], LearnedRun] = defaultdict(LearnedRun)
    for origin, run, arguments in seen:
        learned[*run.blocks].calls.append(arguments if expected else with_values(arguments))
        learned[*run.blocks].origins.append(origin)
        learned[*run.blocks].used |= run.used | {name for name in tree_leaves(returns[run.blocks[-1]]) if name}
    return learned


def copied(call: Call) -> Call:
    """A deep copy, with a tensor of its own for each argument. `deepcopy` alone refuses a tensor with a history."""
    detached = tree_map_only(Tensor, lambda x: x.detach().clone(), call)
    return copy.deepcopy(detached, {id(x): x for x in tree_leaves(detached) if isinstance(x, Tensor)})


def _agree(first: Any, second: Any) -> bool:
    """Within rounding, since some GPU kernels sum in another order each time."""
    ours, theirs = ([x for x in tree_leaves(result) if isinstance(x, Tensor)] for result in (first, second))
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return False
    for x, y in zip(ours, theirs, strict=True):
        limit = 8 * torch.finfo(y.dtype).eps if y.is_floating_point() else 0
        actual, right = x.double().nan_to_num(0, 0, 0), y.double().nan_to_num(0, 0, 0)
        if (actual - right).norm() > limit * right.norm():
            return False
    return True
