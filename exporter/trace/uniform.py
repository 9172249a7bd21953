"""Follows the tensors that hold one known number throughout, so that a model may branch on them in a trace.

LTX-2, for one, makes a mask with `torch.zeros`, and asks in each block whether all of it is 0.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_MOVES = {"__getitem__", "view", "reshape", "flatten", "unsqueeze", "squeeze", "expand", "repeat", "clone"}
# On one element these give what they give on any number of equal ones.
_ALIKE = {"to", "float", "bool", "all", "any", "logical_not", "__eq__", "eq", "ne", "lt", "le", "gt", "ge"}
_NOTE = "_uniform_value"


def uniform_value(x: Any) -> float | None:
    """The number in every element of `x`, if that is known."""
    version, value = getattr(x, _NOTE, (None, None))
    return value if value is not None and version == x._version else None


def set_uniform_value(x: Tensor, value: float | None) -> None:
    if value is not None and not x.is_inference() and statically_known_true(x.numel() > 0):
        setattr(x, _NOTE, (x._version, value))  # A write changes the version, also through a view.


class FollowUniform(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        value = uniform_value(args[0]) if args else None
        if name == "__bool__" and value is not None and statically_known_true(args[0].numel() == 1):
            return bool(value)
        result = func(*args, **kwargs)
        if name in _FILLS:
            set_uniform_value(result, _FILLS[name])
        elif value is not None and name in _MOVES and result.dtype == args[0].dtype:
            set_uniform_value(result, value)
        elif value is not None and name in _ALIKE:
            set_uniform_value(result, _result_of(name, value, args[1:]))
        return result


def _result_of(name: str, value: float, others: Any) -> float | None:
    """`value` is 0 or 1, which every dtype holds exactly."""
    if name in ("to", "float", "bool", "all", "any"):
        return value
    if name == "logical_not":
        return int(not value)
    is_exact = len(others) == 1 and isinstance(others[0], int | float) and others[0] in (0, 1)
    return int(getattr(float(value), f"__{name.strip('_')}__")(others[0])) if is_exact else None
