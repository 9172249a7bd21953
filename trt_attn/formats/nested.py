"""Arguments and results as JSON, with `{"tensor": NAME}` in place of each tensor."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from pydantic import Field, model_validator
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.formats.left_out import LeftOut
from trt_attn.formats.schema import Schema


class Nested(Schema):
    """A tensor's name, or a container."""

    tensor: str = ""
    left_out: str = ""  # the path of an output that the graph does not compute
    entries: "dict[str, Value]" = Field({}, alias="dict")
    items: "list[Value]" = Field([], alias="list")
    fixed_items: "list[Value]" = Field([], alias="tuple")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("tensor, dict, list or tuple must be there, and only one of them")
        return self


Value = Nested | bool | int | float | str | None


def encoded(path: str, value: Any, name_of: Callable[[str, Tensor], str]) -> Any:
    """Encode `value` as JSON values. `name_of` names each tensor, given its path, like `kwargs.mask` or `states.0`."""
    if isinstance(value, LeftOut):
        return {"left_out": value._output}
    if isinstance(value, Tensor):
        return {"tensor": name_of(path, value)}
    if isinstance(value, Mapping):
        return {"dict": {key: encoded(f"{path}.{key}", item, name_of) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        items = [encoded(f"{path}.{index}", item, name_of) for index, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise InputError(f"Cannot save {path}, a {type(value).__name__}; the graph cannot take it either. Leave it out.")


def decoded(value: Value, tensor: Callable[[str], Any], mapping: Callable[[dict[str, Any]], Any] = dict) -> Any:
    """The inverse of `encoded`. `tensor` maps each tensor's name to its value, and `mapping` converts each dict."""
    if not isinstance(value, Nested):
        return value
    if "tensor" in value.model_fields_set:
        return tensor(value.tensor)
    if "left_out" in value.model_fields_set:
        return LeftOut(value.left_out)
    if "entries" in value.model_fields_set:
        return mapping({key: decoded(item, tensor, mapping) for key, item in value.entries.items()})
    items = [decoded(item, tensor, mapping) for item in value.items or value.fixed_items]
    return items if "items" in value.model_fields_set else tuple(items)


def tensors_in(values: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each tensor among some arguments, by a path like `image_rotary_emb.0`."""
    found: dict[str, Tensor] = {}
    for name, value in values.items():
        if isinstance(value, Tensor):
            found[name] = value
        elif isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            found |= tensors_in({f"{name}.{key}": item for key, item in items})
    return found
