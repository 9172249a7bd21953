"""Notes the branches on sizes that a model's code takes in a trace.

The tracer assumes that every dynamic size is at least 2, so it decides `if batch == 1` and keeps no record of that.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import sympy
import torch


@contextmanager
def recording_branches() -> Iterator[set[sympy.Basic]]:
    """The set gets each condition, in the form in which it held."""
    branches: set[sympy.Basic] = set()
    decide = torch.SymBool.__bool__

    def noted(condition: torch.SymBool) -> Callable[[], bool]:
        caller, node = sys._getframe(1), condition.node
        if caller.f_code is torch.SymInt.__bool__.__code__ and caller.f_back:
            caller = caller.f_back
        is_pytorch = caller.f_globals.get("__name__", "").partition(".")[0] == "torch"
        if not is_pytorch and getattr(node, "hint", None) is not None:
            branches.add(node.expr if node.hint else sympy.Not(node.expr))
        return partial(decide, condition)

    # A property is off the stack again when the tracer looks there for a guard's origin, by which guards.py sorts them.
    with mock.patch.object(torch.SymBool, "__bool__", property(noted)):
        yield branches
