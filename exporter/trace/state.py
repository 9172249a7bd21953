"""Keeps a trace's fake tensors out of the user's model, whose later calls would return no values."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves


@contextmanager
def restoring_state(module: nn.Module) -> Iterator[None]:
    """PyTorch restores a module's attributes, but not new ones, nor those of a plain object such as RoPE's cache."""
    known = {part: set(vars(part)) for part in module.modules()}
    helpers = [vars(value) for part in known for value in vars(part).values() if _is_helper(value)]
    saved = [{name: copy.copy(x) if type(x) in (list, dict) else x for name, x in state.items()} for state in helpers]
    try:
        yield
    finally:
        for part, names in known.items():
            for name in vars(part).keys() - names:
                del vars(part)[name]
        for state, before in zip(helpers, saved, strict=True):
            if any(isinstance(leaf, Tensor) and is_fake(leaf) for leaf in tree_leaves(state)):
                state.clear()
                state.update(before)


def _is_helper(value: Any) -> bool:
    is_code = inspect.isroutine(value) or inspect.ismodule(value) or inspect.isclass(value)
    return hasattr(value, "__dict__") and not is_code and not isinstance(value, Tensor | nn.Module)
