"""Sends each call of a loaded module to the graph that was exported for its kind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

from trt_attn.backends.step import Step
from trt_attn.errors import InputError
from trt_attn.families.block_runs import Run
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.module_call import EXPORT_THAT_CALL
from trt_attn.formats.nested import decoded
from trt_attn.formats.routes import Route, kind_of, leaves, overwrite, plain
from trt_attn.formats.size_rules import SizeRules


@dataclass(frozen=True)
class Graph:
    step: Step
    route: Route
    submodule: str
    ranges: SizeRules | None  # only if its calls were learned from a pipeline
    is_transformer: bool  # only for the first graph

    @classmethod
    def of(cls, bundle: Bundle, step: Step) -> Self:
        source = bundle.manifest.source
        return cls(
            step,
            bundle.manifest.route(bundle.shared_model.graph),
            source.submodule,
            source.ranges,
            bundle.manifest.is_transformer,
        )

    def longest_sides(self) -> list[int]:
        """How many pixels the graph's engine covers on each side of an image, if it limits that."""
        return self.ranges.longest_sides(self.step.limits.ranges) if self.ranges and self.step.limits else []

    def advised(self, refusal: InputError) -> InputError:
        """The refusal, with advice that suits how the graph was exported: `--components` takes no examples."""
        if self.is_transformer:
            advice = "export again with such a call in --pipeline-arguments or --more-examples"
            return InputError(str(refusal).replace(EXPORT_THAT_CALL, advice))
        if self.ranges is None:
            return refusal
        return InputError(str(refusal).replace(EXPORT_THAT_CALL, "leave this model out of --components"))

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.route.call.positional, args, strict=False)) | dict(kwargs)

    def feed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        """The graph's inputs. Raises InputError unless the call is of this graph's kind."""
        call = self.route.call
        by_position = plain(self.named(args, {}), self.route.sizes)
        keywords = plain(kwargs, self.route.sizes)
        for arguments in (by_position, keywords):
            for name in arguments.keys() & self.route.updates.keys():
                # A VAE makes a slot in its cache for each convolution that it finds, and finds none in a bundle.
                if arguments[name] == [] and isinstance(slots := decoded(call.arguments[name], str), list):
                    arguments[name] = [None] * len(slots)
        return call.feed([*by_position.values(), *args[len(by_position) :]], keywords)

    def distance(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
        """How many of the call's tensors and constants differ in kind from this graph's."""
        call = self.route.call
        defaults = {name: decoded(value, str) for name, value in call.defaults.items()}
        expected = {name: decoded(value, lambda _: torch.empty(0)) for name, value in call.arguments.items()}
        given = plain(self.named(args, kwargs), self.route.sizes)
        return len({path for path, _ in kind_of(defaults | expected) ^ kind_of(defaults | given)})

    def run(self, feed: dict[str, Tensor], arguments: Mapping[str, Any]) -> Any:
        if with_gradient := [name for name, x in feed.items() if x.requires_grad and torch.is_grad_enabled()]:
            raise InputError(
                f"{with_gradient[0]} requires a gradient, but a bundle has none. Call it in torch.no_grad()."
            )
        device = next((x.device for x in leaves(arguments).values() if isinstance(x, Tensor)), self.step.device)
        tensors = feed | {name: x.to(device) for name, x in self.step.runner.infer(feed).items()}
        for name, content in self.route.updates.items():
            overwrite(arguments[name], decoded(content, tensors.__getitem__))
        return decoded(self.route.call.result, tensors.__getitem__, dict if self.route.blocks else _model_output)


@dataclass(frozen=True)
class Graphs:
    """A stand-in for one `forward`. It holds no state, so copies of a model share it."""

    graphs: Sequence[Graph]
    first: Graph | None = None  # of the bundle, if it is not among `graphs`

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Raises the InputError of the nearest graph, which names an argument, if no graph takes the call."""
        refusals: list[tuple[Graph, InputError]] = []
        for graph in self.graphs:
            try:
                graph.step.check(feed := graph.feed(args, kwargs))
            except InputError as error:
                refusals.append((graph, error))
            else:
                return graph.run(feed, graph.named(args, kwargs))
        _, refusal = min(refusals, key=lambda pair: pair[0].distance(args, kwargs))
        raise self._advised(refusal)

    def run_blocks(self, run: Run) -> dict[str, Tensor]:
        if matching := [graph for graph in self.graphs if list(graph.route.blocks) == run.blocks]:
            return Graphs(matching, self.graphs[0])(**run.arguments)
        refusal = InputError(
            f"This call runs {len(run.blocks)} blocks in a row, {run.blocks[0]} to {run.blocks[-1]}, as no example of "
            f"the export did. Leave out the argument that skips blocks or adds to their results, or {EXPORT_THAT_CALL}."
        )
        raise self._advised(refusal)

    def _advised(self, refusal: InputError) -> InputError:
        return (self.first or self.graphs[0]).advised(refusal)


@dataclass(frozen=True)
class WholeForward:
    """The graphs for a model's own `forward`. The other fields are as in `ComponentRecord`."""

    graphs: Graphs
    unread: Mapping[str, int | float]
    output_fields: Sequence[str]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (self.unread or self.output_fields):
            return self.graphs(*args, **kwargs)
        call = self.graphs.graphs[0].route.call
        if len(args) > len(call.positional) or kwargs.keys() & call.positional[: len(args)]:
            return self.graphs(*args, **kwargs)  # which names the mistake
        arguments = self.graphs.graphs[0].named(args, kwargs)
        arguments |= {name: x for name, x in self.unread.items() if isinstance(arguments.get(name), Real)}
        if not (self.output_fields and arguments.get("return_dict", True)):
            return self.graphs(**arguments)
        results = self.graphs(**arguments | {"return_dict": False})
        return _model_output(dict(zip(self.output_fields, results, strict=True)))


def _model_output(entries: dict[str, Any]) -> Any:
    from trt_attn.runtime.model_output import ModelOutput  # This loads diffusers, which is slow.

    return ModelOutput(entries)
