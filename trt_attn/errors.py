"""Errors that a user can fix. Each message gives the value found, the value expected and the fix."""

import errno
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

_CHECK_PATH = "Check the path."
_REMEDIES = {
    errno.EACCES: "Give this user access to it, or choose another path.",
    errno.EPERM: "Give this user access to it, or choose another path.",
    errno.EROFS: "Work in a folder that can be written to.",
    errno.ENOSPC: "Free some space, or choose a folder on another disk.",
    errno.EDQUOT: "Free some space, or choose a folder on another disk.",
    errno.EFBIG: "Raise `ulimit -f`, or choose a file system that takes large files.",
    errno.EMFILE: "Raise `ulimit -n`.",
    errno.ENOMEM: "Free some memory.",
    errno.EIO: "Check the disk or the network mount.",
    errno.ESTALE: "Check the disk or the network mount.",
    errno.EISDIR: "Give a file's name.",
    errno.EEXIST: "Move it away, or choose another path.",
    errno.ENAMETOOLONG: "Use a shorter path.",
    errno.ELOOP: "Repair the link.",
    errno.ENOENT: _CHECK_PATH,
    errno.ENOTDIR: _CHECK_PATH,
}


def first_line(error: BaseException) -> str:
    """The start of another library's error, as a clause for a sentence of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".")


class TrtAttnError(Exception):
    """Bad input or a missing requirement. The command line prints it and exits with status 2."""


class InputError(TrtAttnError, ValueError):
    """An argument, a file or a tensor is not what the contract allows."""


class TraceError(InputError):
    """No graph can follow a module's code, though graphs might follow parts of it."""


class RequirementError(TrtAttnError, RuntimeError):
    """The machine or the backend cannot do what was asked."""


class OperatingSystemError(TrtAttnError, OSError):
    """The system refused a file, a socket or memory. It keeps the original error's `errno` and `filename`.

    `of` also keeps its built-in class, so `except PermissionError` and the like catch it.
    """

    _builtin: type[OSError] = OSError

    def __str__(self) -> str:
        cause = " ".join((self.strerror or super().__str__()).split()).rstrip(".")
        paths = " to ".join(str(path) for path in (self.filename, self.filename2) if path is not None)
        return f"{cause}{paths and ': '}{paths}. {_REMEDIES.get(self.errno or 0, '')}".strip()

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle cannot find the subclasses by name."""
        return OperatingSystemError.of, (self._builtin(*super().__reduce__()[1]),)

    @staticmethod
    def of(error: OSError) -> "OperatingSystemError":
        kind = _subclass_for(next(base for base in type(error).__mro__ if base.__module__ == "builtins"))
        if error.errno is None:  # A library raised it, with only a message.
            return kind(str(error) or type(error).__name__)
        return kind(error.errno, error.strerror, error.filename, None, error.filename2)


@cache
def _subclass_for(builtin: type) -> type[OperatingSystemError]:
    return type(builtin.__name__, (OperatingSystemError, builtin), {"_builtin": builtin})


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """Turns an OSError into an OperatingSystemError. It also works as a decorator."""
    try:
        yield
    except (TrtAttnError, BrokenPipeError):  # A closed pipe is the reader's choice, as with `| head`.
        raise
    except OSError as error:
        raise OperatingSystemError.of(error) from error


def one_of(name: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        raise InputError(f"Unknown {name} {value!r}; use one of: {', '.join(map(str, allowed))}.")


def check_count(name: str, value: object, most: int) -> None:
    """None, for an option that was left out, passes."""
    if value is not None and (type(value) is not int or not 1 <= value <= most):
        raise InputError(f"{name} is {value!r}; use a whole number from 1 to {most}.")


def check_merged_scale(name: str, scale: object) -> None:
    """Raises InputError if the argument `name` scales LoRAs, for a bundle that has no LoRA inputs."""
    if scale != 1:
        raise InputError(
            f"{name} sets the LoRA scale {scale}, but a bundle's LoRAs are merged. "
            f"Leave it out, and export with --lora FILE:{scale}; or export with --max-lora-rank."
        )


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
