"""Shows one kind of call to the exporter as a function from tensors to tensors."""

import inspect
import keyword
from collections.abc import Callable, Mapping
from typing import Any, get_args

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from trt_attn.errors import InputError, TraceError
from trt_attn.exporter.arguments import defaults_of, positional_names
from trt_attn.exporter.component.calls import Axis, Sample, called, identifier
from trt_attn.exporter.component.runs import Blocks
from trt_attn.formats.module_call import Repeats, is_repeated, with_repeats
from trt_attn.formats.nested import encoded
from trt_attn.formats.routes import UNCHANGED, Route, leaves, opened, plain, restored

Keep = Callable[[Any], Any]


class TensorCall:
    """`module` has the original's layers and weights. It takes the sample's tensors, and returns a tuple of tensors:
    those of the result, and then those that the call put into its arguments. `names` has the dynamic axes.
    """

    def __init__(self, original: nn.Module, sample: Sample, keep: Keep | None, names: Mapping[Axis, Any] = {}) -> None:
        if "forward" in vars(original) or original._forward_hooks or original._forward_pre_hooks:
            raise InputError(f"{type(original).__name__} has hooks on its forward, as offloading adds. Remove them.")
        self._original, self._sample, self._keep = original, sample, keep
        self._named_axes = {axis: name for axis, name in names.items() if isinstance(name, str)}
        self._repeated = _repeated_tables(sample.tensors, names) if isinstance(original, Blocks) else {}
        self._layout: dict[str, Any] = {}  # the result and the updates as JSON, with a number for each tensor
        refuse_objects(plain(sample.arguments))
        self.parameters: dict[str, str] = {}  # of `module.forward`, by each tensor's path
        for path in sample.tensors:
            name = identifier(path)
            while name in ("self", *self.parameters.values()) or keyword.iskeyword(name):
                name += "_"
            self.parameters[path] = name
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in ("self", *self.parameters.values())])
        base = type(original)

        def forward(module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> tuple[Tensor, ...]:
            given = signature.bind(module, *args, **kwargs).arguments
            tensors = {path: given[name] for path, name in self.parameters.items()}
            return self._run(base.forward.__get__(module), tensors)

        forward.__signature__ = signature  # type: ignore[attr-defined]
        # transformers looks a model's settings up by the full name of its class.
        identity = {"__module__": base.__module__, "__qualname__": base.__qualname__}
        self.module: Any = object.__new__(type(base.__name__, (base,), identity | {"forward": forward}))
        self.module.__dict__.update(vars(original))

    def _run(self, forward: Callable[..., Any], tensors: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        sizes: dict[Any, Any] = {}
        # Blocks repeat only if their caches are known to be alike, and one symbol for each name keeps sizes simple.
        for (path, axis), name in self._named_axes.items():
            torch._check(sizes.setdefault(name, tensors[path].shape[axis]) == tensors[path].shape[axis])
        tensors = {**tensors, **{path: with_repeats(tensors[path], kind) for path, kind in self._repeated.items()}}
        arguments = restored(self._sample.arguments, tensors)
        before = opened(arguments)
        originals = leaves(before)
        result = called(self._original, arguments, forward)
        outputs: list[Tensor] = []

        def numbered(path: str, x: Tensor) -> Any:
            if originals.get(path) is x and not x.is_complex():
                return list(tensors).index(path)
            outputs.append(x)
            return len(tensors) + len(outputs) - 1

        result, after = self._keep(result) if self._keep else result, opened(arguments)
        refuse_objects({"the result": result})
        layout = {"result": encoded("the result", result, numbered)}
        sizes_kept = {path for path in self._sample.sizes if originals[path] is leaves(after).get(path)}
        updated = opened(after, lambda path, leaf: UNCHANGED if path in sizes_kept else leaf)
        layout["updates"] = {name: encoded(name, updated[name], numbered) for name in changed_arguments(before, after)}
        self._layout = self._layout or layout
        return tuple(outputs)

    def route(self, inputs: list[str], outputs: list[str], narrowed: list[str]) -> Route:
        """The route to the exported graph, whose tensors have those names. `narrowed` is as in `ModuleCall`."""
        names = positional_names(self._original, len(self._sample.arguments))
        arguments = plain(self._sample.arguments, self._sample.sizes)
        by_path = dict(zip(self._sample.tensors, inputs, strict=True))
        call = {
            "positional": [name for name in names if name in self._sample.arguments or name.isidentifier()],
            "arguments": {name: encoded(name, x, lambda path, _: by_path[path]) for name, x in arguments.items()},
            "defaults": defaults_of(self._original),
            "result": _renamed(self._layout["result"], inputs + outputs),
            "repeated": {by_path[path]: kind for path, kind in self._repeated.items()},
            "narrowed": narrowed,
        }
        updates = {name: _renamed(value, inputs + outputs) for name, value in self._layout["updates"].items()}
        found = leaves(opened(self._sample.arguments)).items()
        pairs = [path for path, x in found if isinstance(x, Tensor) and x.is_complex()]
        try:
            return Route.model_validate(
                {"call": call, "sizes": self._sample.sizes, "updates": updates, "complex": pairs}
            )
        except ValidationError as error:
            raise InputError("A dictionary in the arguments or the result has a key that is not text.") from error


def _repeated_tables(tensors: Mapping[str, Tensor], dynamic: Mapping[Axis, Any]) -> dict[str, Repeats]:
    """The tables whose columns the code around the blocks has repeated. RoPE fuses only if a trace sees that."""
    found: dict[str, Repeats] = {}
    for path, x in tensors.items():
        if x.is_floating_point() and x.ndim > 1 and (path, x.ndim - 1) not in dynamic and x.numel():
            kinds: list[Repeats] = [kind for kind in get_args(Repeats) if is_repeated(x, kind)]
            if len(kinds) == 1 and x.abs().max() <= 1 and x.frac().any():  # A mask may repeat by chance.
                found[path] = kinds[0]
    return found


def changed_arguments(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The names of the arguments that hold other tensors or constants than before. Both are results of `opened`."""

    def content(value: Any) -> dict[str, Any]:
        return {path: id(x) if isinstance(x, Tensor) else repr(x) for path, x in leaves({"": value}).items()}

    return [name for name in before if content(before[name]) != content(after[name])]


def refuse_objects(values: Mapping[str, Any]) -> None:
    for path, value in leaves(values).items():
        if not isinstance(value, Tensor | int | float | str | Mapping | list | tuple | None):
            advice = "Pass use_cache=False." if "past_key_value" in path else "Use tensors, constants, lists and dicts."
            raise TraceError(f"{path} is a {type(value).__name__}, which a graph cannot take or return. {advice}")


def _renamed(value: Any, names: list[str]) -> Any:
    """`encoded`'s result, with each tensor's number replaced by its name."""
    if not isinstance(value, dict) or "left_out" in value:
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return {kind: names[content]}
    if kind == "dict":
        return {kind: {key: _renamed(item, names) for key, item in content.items()}}
    return {kind: [_renamed(item, names) for item in content]}
