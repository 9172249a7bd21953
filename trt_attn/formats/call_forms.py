"""Tells which of a model's own arguments is new, when the graph of a run of its blocks refuses a call."""

import inspect
from collections.abc import Mapping, Sequence
from reprlib import repr as shortened
from typing import Any

from torch import Tensor, nn

Form = dict[str, str]  # a description of each argument, which its sizes do not change


def call_form(model: nn.Module, arguments: Mapping[str, Any]) -> Form:
    """The form of a call by keywords, with the defaults of those that it leaves out."""
    parameters = inspect.signature(model.forward).parameters
    defaults = {name: item.default for name, item in parameters.items() if item.default is not item.empty}
    given = (defaults | dict(arguments)).items()
    return {name: _described(value) for name, value in given if name != "return_dict"}


def what_is_new(form: Form, known: Sequence[Form]) -> str:
    """A sentence that names how `form` differs from the nearest that is `known`, or nothing if it is one of them."""

    def differences(other: Form) -> list[str]:
        return [name for name in form if form[name] != other.get(name, "None")]

    nearest = min(known, key=lambda other: len(differences(other)), default=form)
    clauses = [f"{name} is {form[name]}, but was {nearest.get(name)}" for name in differences(nearest)]
    return f"In this call {', and '.join(clauses)} at the export. " if clauses else ""


def _described(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict of {', '.join(sorted(map(str, value)))}" if value else "None"
    is_flags = isinstance(value, list | tuple) and all(type(item) is int for item in value)
    if value is None or isinstance(value, bool | str) or is_flags:
        return shortened(value)
    if isinstance(value, Tensor) and not value.is_floating_point():  # A mask's dtype decides what it does.
        return f"a Tensor of {str(value.dtype).removeprefix('torch.')}"
    return f"a {type(value).__name__}"
