"""Notes the branches on sizes that a model's code takes in a trace, and for which the tracer stores no guard.

The tracer assumes that every dynamic size is at least 2, so it decides `if batch == 1` and keeps no record of that.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import sympy
import torch


@contextmanager
def recording_branches() -> Iterator[set[sympy.Basic]]:
    """The set gets each such condition, in the form in which it held."""
    unguarded: set[sympy.Basic] = set()
    guarded: set[sympy.Basic] = set()
    decide = torch.SymBool.__bool__

    def decided(condition: torch.SymBool) -> bool:
        caller = sys._getframe(1)
        if caller.f_code is torch.SymInt.__bool__.__code__ and caller.f_back:
            caller = caller.f_back
        environment = condition.node.shape_env
        if environment is None or caller.f_globals.get("__name__", "").partition(".")[0] == "torch":
            return decide(condition)
        term, count = condition.node.expr, len(environment.guards)
        held = term if (outcome := decide(condition)) else sympy.Not(term)
        if len(environment.guards) > count:
            guarded.add(held)
        elif held not in guarded:
            unguarded.add(held)
        return outcome

    with mock.patch.object(torch.SymBool, "__bool__", decided):
        yield unguarded
