"""Every op, by its ONNX op type. The package's `__init__` imports the modules that fill it."""

from typing import TypeVar

from trt_attn.ops.contract import Op

Kind = TypeVar("Kind", bound=type[Op])

OPS: dict[str, type[Op]] = {}


def register(kind: Kind) -> Kind:
    """A class decorator that adds an op to `OPS`."""
    OPS[kind.__name__] = kind
    return kind
