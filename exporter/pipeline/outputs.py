"""A component's graph computes only the outputs that its pipeline reads, so the layers after those drop out."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from trt_attn.formats.left_out import LeftOut


def named_outputs(result: Any) -> dict[str, Any]:
    """Each leaf of a module's result by its path, such as `hidden_states.3`."""
    outputs: dict[str, Any] = {}
    _mapped(result, outputs.setdefault)
    return outputs


def keeping(read: Collection[str], example: Any) -> Callable[[Any], Any]:
    """A function that takes a result like `example`, and leaves out the outputs that are not in `read`."""
    unread = {path: LeftOut(path) for path, x in named_outputs(example).items() if path not in read and x is not None}
    return lambda result: _mapped(result, unread.get)


def _mapped(value: Any, convert: Callable[[str, Any], Any], *path: object) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(item, convert, *path, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(_mapped(item, convert, *path, index) for index, item in enumerate(value))
    return convert(".".join(map(str, path)), value)
