"""What the typed JSON files share. They are checked when read, and keys from later releases are ignored."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from reprlib import repr as shortened
from typing import Annotated, Any, ClassVar, Self

import onnx_ir as ir
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trt_attn.errors import InputError
from trt_attn.formats import migrations
from trt_attn.ops.contract import Spec

Word = Annotated[str, Field(pattern=r"^\w+$")]  # safe as a part of a file's name


class Schema(BaseModel):
    """A validator's message starts with the key that is wrong, as in "config is missing", or else with "is"."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True, validate_by_name=True, defer_build=True)


class Document(Schema):
    """A whole file. A field that was never set is not written, so a new one with a default changes no bytes."""

    HEADER: ClassVar[dict[str, Any]] = {}  # its `format` and `format_version`, if it has them

    def to_json(self) -> str:
        return json.dumps(self.HEADER | self.model_dump(exclude_unset=True), indent=1) + "\n"

    @classmethod
    def from_file(cls, file: Path, remedy: str) -> Self:
        """Read and check a JSON file. Raises InputError that names the file and the bad key, and ends with `remedy`."""
        if not file.is_file():
            raise InputError(f"{file} is missing. {remedy}")
        try:
            content = json.loads(file.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file} is damaged: it is not JSON ({error}). {remedy}") from error
        return cls.from_content(content, file, remedy)

    @classmethod
    def from_content(cls, content: Any, file: Path, remedy: str) -> Self:
        """As `from_file`, for JSON that is already parsed."""
        if not isinstance(content, dict):
            raise InputError(f"{file} is damaged: it holds {shortened(content)}, expected an object. {remedy}")
        for key, expected in cls.HEADER.items():
            value = content.get(key)
            if type(value) is type(expected):
                if value == expected:
                    continue
                if key == "format_version" and str(value).isdecimal():
                    raise InputError(f"{file} has format version {value}, expected {expected}. Upgrade trt-attn.")
            problem = f"{shortened(value)}, expected {expected!r}" if key in content else "missing"
            raise InputError(f"{file} is damaged: {key} is {problem}. {remedy}")
        content = migrations.upgraded(cls.__name__, content, file)
        try:
            return cls.model_validate_json(json.dumps(content), strict=True, by_name=False)
        except ValidationError as error:
            raise InputError(f"{file} is damaged: {_first_problem(error, content)}. {remedy}") from error


class TensorSpec(Schema):
    dtype: str
    shape: list[int | str]  # a name for each dynamic dimension

    @classmethod
    def of(cls, spec: Spec) -> Self:
        return cls(dtype=spec.dtype, shape=[size if isinstance(size, int) else str(size) for size in spec.shape])

    def __str__(self) -> str:
        return f"{self.dtype} [{', '.join(map(str, self.shape))}]"

    @property
    def dynamic(self) -> list[str]:
        return [size for size in self.shape if isinstance(size, str)]

    def sized(self, dimensions: Mapping[str, int]) -> tuple[int, ...]:
        """The shape, given a value for each dynamic dimension."""
        return tuple(size if isinstance(size, int) else size_of(size, dimensions) for size in self.shape)


def size_of(dimension: str, sizes: Mapping[str, int]) -> int:
    """Inside a graph, a dimension may be a formula like `2*batch`. Raises KeyError if `sizes` do not settle it."""
    if dimension in sizes:
        return sizes[dimension]
    with suppress(ValueError):
        if isinstance(size := ir.SymbolicDim(dimension).evaluate(sizes), int):
            return size
    raise KeyError(dimension)


def is_settled(dimension: str, sizes: Mapping[str, int]) -> bool:
    with suppress(KeyError):
        return size_of(dimension, sizes) is not None
    return False


def dynamic_dimensions(specs: Mapping[str, TensorSpec]) -> list[str]:
    """The name of each dynamic dimension, in order of first use."""
    return list(dict.fromkeys(name for spec in specs.values() for name in spec.dynamic))


def dimension_sizes(specs: Mapping[str, TensorSpec], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The size that `shapes` give each dynamic dimension. Whether the shapes agree is not checked."""
    axes = (pair for name, spec in specs.items() for pair in zip(spec.shape, shapes[name], strict=True))
    return {axis: size for axis, size in axes if isinstance(axis, str)}


def require(keys: Iterable[str], found: Iterable[str], parent: str = "") -> None:
    """Raises ValueError if `found` lacks any of `keys`. For validators where other values decide the required keys."""
    if missing := sorted({*keys} - {*found}):
        raise ValueError(f"{parent}{missing[0]} is missing")


def expect(key: str, found: object, allowed: Collection[str]) -> None:
    """Raises ValueError unless `found` is in `allowed`. For validators where no type lists the allowed values."""
    if found not in list(allowed):
        raise ValueError(f"{key} is {shortened(found)}, expected one of: {', '.join(allowed)}")


def check_model_config(config: Mapping[str, Any], parent: str) -> None:
    """Check a diffusers config's class name and the keys that size tensors. For validators, so it raises ValueError."""
    require(["_class_name"], config, parent)
    name = config["_class_name"]
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"{parent}_class_name is {shortened(name)}, expected the name of a class")
    for key in ("num_layers", "num_single_layers", "num_attention_heads", "attention_head_dim", "in_channels"):
        value = config.get(key, 0)
        if type(value) is not int or value < 0:
            raise ValueError(f"{parent}{key} is {shortened(value)}, expected a whole number")
    for key in ("axes_dims_rope", "patch_size"):
        value = config.get(key, 1)
        sizes = value if isinstance(value, list | tuple) else [value]
        if not sizes or any(type(size) is not int or size < 0 for size in sizes):
            raise ValueError(f"{parent}{key} is {shortened(value)}, expected whole numbers")


def _first_problem(error: ValidationError, content: Any) -> str:
    """Describe one validation error. A union fails once for each of its types; the deepest failure is the one meant."""

    def keys_of(detail: Any) -> list[str]:
        keys = []
        value = content
        for key in detail["loc"]:  # Pydantic's own names for a union's types lie between the file's keys.
            if (isinstance(value, dict) and key in value) or (isinstance(value, list) and key in range(len(value))):
                keys.append(str(key))
                value = value[key]
        return [*keys, str(detail["loc"][-1])] if detail["type"] == "missing" else keys

    detail = max(error.errors(), key=lambda failure: (len(keys_of(failure)), failure["type"] == "value_error"))
    if detail["type"] == "value_error":
        return ".".join([*keys_of(detail), str(detail["ctx"]["error"])]).replace(".is ", " is ", 1)
    expected = detail["msg"].replace("Input should be", "expected").replace("a valid ", "")
    problem = "missing" if detail["type"] == "missing" else f"{shortened(detail['input'])}, {expected}"
    return f"{'.'.join(keys_of(detail))} is {problem}"
