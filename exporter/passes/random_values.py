"""Evaluates parts of a trace on random numbers, so that a pass can prove a rewrite."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.utils._pytree import tree_map, tree_map_only

from trt_attn.exporter.markers import ENTER, marker_of

LINEAR = torch.ops.aten.linear.default
_QUIETEST_TOKEN = -4.0  # as a power of 10. Only on a quiet token does a norm's epsilon show.
_FEWEST_POSITIONS = 3


def given_values(program: ExportedProgram, leaves: Sequence[Any], weights: Collection[str]) -> dict[str, Any]:
    """By placeholder, the values that a rewrite may rely on: constants, and whole numbers like the example's."""
    stored = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    given = {spec.arg.name: stored[spec.target] for spec in specs if spec.target and spec.target not in weights}
    examples = zip((spec.arg.name for spec in specs if not spec.target), leaves, strict=True)
    generator = torch.Generator().manual_seed(0)
    for name, x in examples:
        if not isinstance(x, Tensor):
            given[name] = x
        elif not (x.is_floating_point() or x.is_complex()):
            # An example's positions may all be 0, where every kind of RoPE is the same. Large ones may miss a table.
            limit = 2 if x.dtype == torch.bool else 1 + max(int(x.max()) if x.numel() else 0, _FEWEST_POSITIONS)
            given[name] = torch.randint(int(limit > 2), limit, x.shape, generator=generator).to(x.dtype)
    return tree_map_only(Tensor, lambda x: x.detach(), given)


class Numbers:
    """A value for each node, in fp32 or wider and on the CPU, at the example's sizes.

    Weights, inputs, linear layers' outputs and blocks' results are random. `stand_in` is a marker whose inputs take
    the place of those of the block that is evaluated.
    """

    def __init__(self, given: Mapping[str, Any], stand_in: fx.Node | None = None) -> None:
        self.block_arguments: set[int] = set()  # the positions of those that were read
        self._given, self._stand_in = given, stand_in
        self._values: dict[fx.Node, Any] = {}
        self._generator = torch.Generator().manual_seed(0)

    def __getitem__(self, node: fx.Node) -> Any:
        if node not in self._values:
            self._values[node] = self._compute(node)
        return self._values[node]

    def _compute(self, node: fx.Node) -> Any:
        traced = node.meta.get("val")
        if isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool):
            return traced.node.hint
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(node.graph.owning_module)
        if node.name in self._given:
            return tree_map(_on_cpu_and_wide, self._given[node.name])
        if node.target is operator.getitem and (marker := marker_of(source := node.all_input_nodes[0])):
            if marker != ENTER:
                return self._random(traced)
            self.block_arguments.add(position := int(node.args[1]))  # type: ignore[arg-type]
            return self[(self._stand_in or source).args[0][position]]  # type: ignore[index]
        if node.op == "placeholder":
            return self._random(traced)
        if node.target is LINEAR:
            x = self._random(traced)
            return x * 10 ** (_QUIETEST_TOKEN * torch.rand((*x.shape[:-1], 1), generator=self._generator))
        args, kwargs = tree_map(_on_cpu_and_wide, fx.map_arg((node.args, node.kwargs), self.__getitem__))
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _random(self, like: Any) -> Tensor:
        return torch.randn(example_shape(like), dtype=_on_cpu_and_wide(like.dtype), generator=self._generator)


def example_shape(traced: Tensor) -> list[int]:
    return [example_size(size) for size in traced.shape]


def example_size(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint


def _on_cpu_and_wide(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to("cpu", _on_cpu_and_wide(value.dtype))
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return torch.float32 if value is torch.bfloat16 or value is torch.float16 else value
