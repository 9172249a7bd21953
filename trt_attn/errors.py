"""Errors that a user can fix. Each message gives the value found, the value expected and the fix."""

from collections.abc import Collection
from importlib import import_module
from numbers import Real
from pathlib import Path
from types import ModuleType


class TrtAttnError(Exception):
    """Bad input or a missing requirement. The command line prints it and exits with status 2."""


class InputError(TrtAttnError, ValueError):
    """An argument, a file or a tensor is not what the contract allows."""


class RequirementError(TrtAttnError, RuntimeError):
    """The machine or the backend cannot do what was asked."""


def one_of(name: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        raise InputError(f"Unknown {name} {value!r}; use one of: {', '.join(map(str, allowed))}.")


def check_count(name: str, value: object, most: int) -> None:
    """None, for an option that was left out, passes."""
    if value is not None and (type(value) is not int or not 1 <= value <= most):
        raise InputError(f"{name} is {value!r}; use a whole number from 1 to {most}.")


def check_threshold(name: str, value: object) -> None:
    """None, for an option that was left out, passes."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not float(value) >= 0):
        raise InputError(f"{name} is {value!r}; use a number of 0 or more, like 0.1.")


def import_extra(module: str, package: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise RequirementError(f"Cannot import {module} ({error}). Install it: pip install {package}") from error


def built_library(path: Path) -> str:
    """The path of one of our C++ libraries, or an error that says how to build it."""
    if not path.exists():
        raise RequirementError(f"{path} has not been built. Install trt-attn with pip, or run `make install`.")
    return str(path)
