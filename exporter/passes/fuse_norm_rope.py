"""Replaces what lies between the projections and an attention call with FusedQKNormRope.

Nothing is matched by its spelling. The pass lists what the nodes could be: which projections are streams, in which
order, with which weights, tables and kind of RoPE. It takes a candidate only if that gives the nodes' own results on
random numbers. Those prove only plain arithmetic: they would miss a clamp, or a factor that is 1 at the example's
sizes. So nodes that hold any such step are left alone.
"""

import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trt_attn.errors import InputError
from trt_attn.exporter.markers import marker_of
from trt_attn.exporter.passes.fuse_attention import SDPA
from trt_attn.exporter.passes.random_values import LINEAR, Numbers, example_shape
from trt_attn.ops import FusedQKNormRope, dtypes, torch_ops
from trt_attn.ops.contract import FLOATS

log = logging.getLogger(__name__)

_LARGEST_ERROR = 1e-4  # of any head of any token. Both sides compute in fp32 or wider.
_LARGEST_HEAD, _LARGEST_EPS = 256, 0.01
# The names of ATen's ops that may lie between a projection and attention, beside views
_ARITHMETIC = {"add", "sub", "rsub", "neg", "mul", "div", "reciprocal", "addcmul", "pow", "square", "sqrt", "rsqrt"}
_NORMS = {"mean", "sum", "linalg_vector_norm", "rms_norm"}
_COPIES = {"cat", "concat", "stack", "flip", "roll", "repeat", "repeat_interleave", "complex", "clone", "copy"}
_CASTS = {"to", "_to_copy", "type_as", "empty_like", "zeros_like", "new_empty", "new_zeros"}


@dataclass(frozen=True)
class _Form:
    """All that defines a candidate, apart from its tensors."""

    op: FusedQKNormRope
    weight_offset: int  # 1 for a norm that multiplies by `1 + weight`
    table_axis: int = 0  # where the model's tables have their tokens, counted from the end
    columns: str = "all"  # which of their columns are distinct: "all", "even" or "first half"

    def function(self) -> Callable[..., list[Tensor]]:
        """A node's target, which gives Q, K and V as attention takes them. The conversion to ONNX traces it."""

        def fused_norm_rope(
            packed: Sequence[Tensor], norms: Sequence[Tensor], tables: Sequence[Tensor]
        ) -> list[Tensor]:
            results = torch_ops.call(self.op, self.inputs(packed, norms, tables))
            return [x.to(packed[0].device).transpose(1, 2) for x in results]

        return fused_norm_rope

    def inputs(self, packed: Sequence[Tensor], norms: Sequence[Tensor], tables: Sequence[Tensor]) -> list[Tensor]:
        """The op's inputs. `tables` holds a complex tensor, or a cosine and a sine, for each run of tokens."""
        norms = [x.float() + 1 for x in norms] if self.weight_offset else norms
        norms = [x if x.dtype in (packed[0].dtype, torch.float32) else x.float() for x in norms]
        first = [packed[0], *norms[:2]] if len(packed) == 2 else []
        return [packed[-1], *norms[-2:], *self._tables(tables, packed), *first]

    def _tables(self, tables: Sequence[Tensor], packed: Sequence[Tensor]) -> list[Tensor]:
        if not tables:
            return [packed[0].new_zeros(1, 1, dtype=torch.float32)] * 2
        parts = [part for x in tables for part in (torch.view_as_real(x).unbind(-1) if x.is_complex() else [x])]
        sides = [[self._table(x) for x in parts[side::2]] for side in (0, 1)]
        return [torch.cat(side, 0 if side[0].ndim == 2 else 1) if side[1:] else side[0] for side in sides]

    def _table(self, x: Tensor) -> Tensor:
        """As `[tokens, pairs]`, or as `[batch, tokens, heads, pairs]` if it differs between samples or heads."""
        x = {"all": lambda: x, "even": lambda: x[..., ::2], "first half": lambda: x[..., : x.shape[-1] // 2]}[
            self.columns
        ]()
        if x.ndim == 2:
            return x.float()
        if x.ndim == 3 and self.table_axis == -2:
            x = x[:, None]
        x = x[(None,) * (4 - x.ndim)] if x.ndim < 4 else x
        x = x.transpose(1, 2) if self.table_axis == -2 else x
        is_shared = all(isinstance(size, int) and size == 1 for size in x.shape[::2])
        return (x[0, :, 0] if is_shared else x).float()


@dataclass(frozen=True)
class _Candidate:
    form: _Form
    streams: Sequence[Sequence[fx.Node]]  # in the order of their tokens: Q's, K's and V's projections, or one for all
    norms: Sequence[fx.Node]  # each stream's weight for Q, and for K
    tables: Sequence[fx.Node]

    def gives(self, qkv: Sequence[fx.Node], numbers: Numbers) -> bool:
        packed = [torch.cat([numbers[node] for node in stream], -1) for stream in self.streams]
        try:
            inputs = self.form.inputs(
                packed, *([numbers[node] for node in nodes] for nodes in (self.norms, self.tables))
            )
            results = self.form.op.reference(inputs)
        except (InputError, RuntimeError, IndexError):  # The candidate's shapes do not fit together.
            return False
        expected = (numbers[node].transpose(1, 2) for node in qkv)
        return all(map(_agree, results, expected))


def fuse_norm_rope(
    graph: fx.Graph,
    given: Mapping[str, Any],
    repeats: Mapping[fx.Node, Sequence[fx.Node]],
    attributes: Mapping[str, Any],
) -> int:
    """`given` is as for `Numbers`, and `repeats` has the Repeat markers for each Enter. Returns how many were fused."""
    count, markers = 0, list[fx.Node]()
    for node in list(graph.nodes):
        if marker_of(node):
            markers = list(repeats.get(node, ()))
        if node.target is SDPA and len(node.args) >= 3:
            region = _Region(node)
            try:
                candidate = region.proven(given, markers, attributes)
            except Exception:  # A model's code may do anything on random numbers.
                log.debug("Cannot evaluate the inputs of %s.", node.name, exc_info=True)
                continue
            if candidate:
                region.replace(candidate)
                count += 1
    return count


class _Region:
    """The nodes that make an attention call's Q, K and V out of linear layers' outputs."""

    def __init__(self, attention: fx.Node) -> None:
        self.attention = attention
        self.qkv: list[fx.Node] = list(attention.args[:3])  # type: ignore[arg-type]
        self._order = {node: index for index, node in enumerate(attention.graph.nodes)}
        self.q, self.k, self.v = (self._from_projections(node) for node in self.qkv)

    def _from_projections(self, result: fx.Node) -> list[fx.Node]:
        """In running order, the nodes between projections and `result`, and those that write into them."""
        seen, waiting = {result}, [result]
        while waiting:
            node = waiting.pop()
            is_source = node.target is LINEAR or marker_of(node) or _is_size(node) or _is_attention(node)
            found = set() if is_source else {*node.all_input_nodes, *self._writers(node)}
            waiting += found - seen
            seen |= found
        main: dict[fx.Node, None] = {}
        for node in sorted(seen, key=self._order.__getitem__):
            if node.target is LINEAR or (not _is_size(node) and any(source in main for source in node.all_input_nodes)):
                main[node] = None
        return list(main)

    def _writers(self, node: fx.Node) -> Iterator[fx.Node]:
        for user in node.users:
            schema = getattr(user.target, "_schema", None)
            if schema and user.args and user.args[0] is node and self._order[user] < self._order[self.attention]:
                if schema.is_mutable:
                    yield user
                elif user.target.is_view and node.target is not LINEAR:  # type: ignore[union-attr]
                    yield from self._writers(user)

    def proven(
        self, given: Mapping[str, Any], repeats: Sequence[fx.Node], attributes: Mapping[str, Any]
    ) -> _Candidate | None:
        """The candidate that is right in the traced block, and with the tables that each of its repeats gets."""
        numbers = None
        for candidate in self._candidates(attributes):
            numbers = numbers or self._evaluated(Numbers(given))
            if candidate.gives(self.qkv, numbers):
                distinct = {tuple(marker.args[0][at] for at in numbers.block_arguments): marker for marker in repeats}  # type: ignore[index]
                others = (self._evaluated(Numbers(given, marker)) for marker in distinct.values())
                return candidate if all(candidate.gives(self.qkv, other) for other in others) else None
        return None

    def _evaluated(self, numbers: Numbers) -> Numbers:
        for node in sorted({*self.q, *self.k, *self.v}, key=self._order.__getitem__):
            numbers[node]  # In this order, so that each write comes before the reads that follow it.
        return numbers

    def _candidates(self, attributes: Mapping[str, Any]) -> Iterator[_Candidate]:
        q, v = (node.meta["val"] for node in self.qkv[::2])
        streams, (q_norms, tables), (k_norms, _) = self._streams(), _operands(self.q), _operands(self.k)
        if (
            q.ndim != 4
            or dtypes.name_of(v.dtype) not in FLOATS
            or not 0 < len(streams) == len(q_norms) == len(k_norms) <= 2
        ):
            return
        if not (all(map(_is_provable, {*self.q, *self.k, *self.v})) and self._has_all_tokens(streams)):
            return
        _, heads, _, head_dim = example_shape(q)
        if head_dim % 8 or head_dim > _LARGEST_HEAD or any(_value(node).dtype != v.dtype for node in streams[0]):
            return
        is_packed = len(streams[0]) == 1
        kv_heads = example_shape(v)[1] if is_packed else _value(streams[0][1]).shape[-1] // head_dim
        norm = "per_head" if _value(q_norms[0]).shape[0] == head_dim else "across_heads"
        rotations = (
            list(product(("interleaved", "half"), (-3, -2), ("even", "all", "first half")))
            if tables
            else [("none", 0, "all")]
        )
        for eps, offset, (rope, axis, columns) in product(_small_numbers(self.q), (0, 1), rotations):
            with suppress(InputError):
                op = FusedQKNormRope(
                    num_heads=heads,
                    num_kv_heads=kv_heads,
                    head_dim=head_dim,
                    eps=eps,
                    norm=norm,
                    rope=rope,
                    **attributes,
                )
                for order, ordered_tables in product(permutations(range(len(streams))), _orders(tables)):
                    norms = [weights[index] for index in order for weights in (q_norms, k_norms)]
                    yield _Candidate(
                        _Form(op, offset, axis, columns), [streams[index] for index in order], norms, ordered_tables
                    )

    def _has_all_tokens(self, streams: Sequence[Sequence[fx.Node]]) -> bool:
        """Whether Q, K and V have the streams' batch and tokens at every size, as the op's outputs do."""
        batch, tokens = _value(streams[0][0]).shape[0], sum(_value(stream[0]).shape[1] for stream in streams)
        shapes = (_value(node).shape for node in self.qkv)
        return all(
            len(shape) == 4 and statically_known_true(shape[0] == batch) and statically_known_true(shape[2] == tokens)
            for shape in shapes
        )

    def _streams(self) -> list[list[fx.Node]]:
        """For each stream, the projections of one tensor that give Q, K and V. Cross-attention has none."""
        projections = [[node for node in nodes if node.target is LINEAR] for nodes in (self.q, self.k, self.v)]
        is_joined = any("val" not in node.meta for node in projections[0])  # for an earlier call
        if is_joined or len(set(map(len, projections))) > 1:
            return []
        streams = [list(dict.fromkeys(stream)) for stream in zip(*projections, strict=True)]
        for stream in streams:
            operands = {(node.args[0], len(node.all_input_nodes), _value(node).ndim) for node in stream}
            if len(stream) == 2 or len(operands) > 1 or _value(stream[0]).ndim != 3:
                return []
            if stream[1:] and any(weight.op != "placeholder" for node in stream for weight in node.all_input_nodes[1:]):
                return []  # Only stored weights can be joined once.
        return streams

    def replace(self, candidate: _Candidate) -> None:
        graph = self.attention.graph
        packed = [_joined(stream) for stream in candidate.streams]
        with graph.inserting_before(self.attention):
            fused = graph.call_function(
                candidate.form.function(), (packed, list(candidate.norms), list(candidate.tables))
            )
            results = [graph.call_function(operator.getitem, (fused, index)) for index in range(3)]
        for node in (fused, *results):
            node.meta["nn_module_stack"] = self.attention.meta.get("nn_module_stack", {})
        for old, new in zip(self.qkv, results, strict=True):
            new.meta["val"] = _value(old)
            has_own_heads = new is results[0] or example_shape(_value(old))[1] == candidate.form.op.num_kv_heads
            later = {
                user for user in old.users if self._order.get(user, -1) > self._order[self.attention] and has_own_heads
            }
            old.replace_all_uses_with(new, lambda user, later=later: user is self.attention or user in later)  # type: ignore[misc]
        _erase_unused(sorted({*self.q, *self.k, *self.v}, key=self._order.__getitem__))


def _joined(projections: Sequence[fx.Node]) -> fx.Node:
    """One product for all the layers, whose columns take their places. The bundle joins their weights once."""
    first = min(projections)
    if len(projections) == 1:
        return first
    graph, aten = first.graph, torch.ops.aten
    with graph.inserting_before(first):
        operands = zip(*(node.all_input_nodes[1:] for node in projections), strict=True)
        joined = graph.call_function(
            LINEAR, (first.args[0], *(graph.call_function(aten.cat.default, (list(parts),)) for parts in operands))
        )
    stack = first.meta.get("nn_module_stack", {})
    joined.meta["nn_module_stack"] = dict(list(stack.items())[:-1])
    start = 0
    for node in projections:
        node.target, node.args = aten.slice.Tensor, (joined, -1, start, start := start + _value(node).shape[-1])
    return joined


def _is_provable(node: fx.Node) -> bool:
    """Whether what the node does to random numbers, at the example's sizes, shows what it does to any."""
    if node.target in (LINEAR, operator.getitem):
        return True
    name = getattr(node.target, "_opname", "").removesuffix("_")
    if name in _ARITHMETIC:
        return not any(map(_is_varying_scalar, node.all_input_nodes))
    return getattr(node.target, "is_view", False) or name in _NORMS | _COPIES | _CASTS


def _is_varying_scalar(node: fx.Node) -> bool:
    """Whether it is one number that may follow from sizes, or from whole numbers that the caller gives."""
    value = node.meta.get("val")
    if not isinstance(value, Tensor):
        return isinstance(value, torch.SymInt | torch.SymFloat)
    return value.ndim == 0 and not _is_from_floats(node)


def _is_from_floats(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.is_floating_point() and all(map(_is_from_floats, node.all_input_nodes))


def _operands(main: Sequence[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The other tensors that those nodes read: the norms' weights, and the tables."""
    readers = (node for node in main if node.target is not LINEAR)
    others = dict.fromkeys(source for node in readers for source in node.all_input_nodes if source not in main)
    tensors = [node for node in others if isinstance(node.meta.get("val"), Tensor) and _value(node).ndim]
    weights = [_stored(node) for node in tensors if _value(node).ndim == 1]
    return weights, list(dict.fromkeys(_without_new_axes(node) for node in tensors if _value(node).ndim > 1))


def _without_new_axes(table: fx.Node) -> fx.Node:
    while len(sources := table.all_input_nodes) == 1 and getattr(table.target, "is_view", False):
        sizes = [[str(size) for size in _value(node).shape if str(size) != "1"] for node in (table, sources[0])]
        if sizes[0] != sizes[1] or _value(table).dtype != _value(sources[0]).dtype or len(sizes[0]) < 2:
            break
        table = sources[0]
    return table


def _stored(weight: fx.Node) -> fx.Node:
    """The parameter behind a weight that was cast, or had 1 added."""
    while len(sources := weight.all_input_nodes) == 1 and _is_provable(weight):
        weight = sources[0]
    return weight


def _orders(tables: Sequence[fx.Node]) -> Iterator[list[fx.Node]]:
    """Each way to put the tables of each run of tokens in order, with a cosine before its sine."""
    if not tables or _value(tables[0]).is_complex():
        yield from map(list, permutations(tables[:2]))
    elif len(tables) in (2, 4):
        for runs, step in product(permutations(zip(tables[::2], tables[1::2], strict=True)), (1, -1)):
            yield [table for run in runs for table in run[::step]]


def _small_numbers(nodes: Iterable[fx.Node]) -> list[float]:
    """What a norm's epsilon could be. PyTorch's own norm has a default."""
    numbers = (x for node in nodes for x in (*node.args, *node.kwargs.values()))
    found = [x for x in numbers if isinstance(x, float) and 0 < x < _LARGEST_EPS]
    return list(dict.fromkeys(found)) or [torch.finfo(torch.float32).eps]


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape[2] < theirs.shape[2]:  # The model repeats K's and V's heads, which FlashAttention does for itself.
        ours = ours.repeat_interleave(theirs.shape[2] // ours.shape[2], 2)
    return ours.shape == theirs.shape and bool(
        ((ours - theirs).norm(dim=-1) <= _LARGEST_ERROR * theirs.norm(dim=-1)).all()
    )


def _erase_unused(nodes: Sequence[fx.Node]) -> None:
    """Erase those that nothing else reads. Writes count as reads, so they stay until the conversion drops them."""
    for node in reversed(nodes):
        for check in [user for user in node.users if user.target is torch.ops.aten._assert_tensor_metadata.default]:
            node.graph.erase_node(check)
        if not node.users and not node.is_impure():
            node.graph.erase_node(node)


def _is_attention(node: fx.Node) -> bool:
    return node.target is SDPA or getattr(node.target, "__name__", "") == "fused_norm_rope"


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def _value(node: fx.Node) -> Tensor:
    return node.meta["val"]
