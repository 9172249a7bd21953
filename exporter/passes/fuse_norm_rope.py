"""Replaces what lies between the projections and an attention call with FusedQKNormRope.

Nothing is matched by its spelling. The pass lists what the nodes could be: which projections are streams, in which
order, with which weights, tables and kind of RoPE. It takes a candidate only if that gives the nodes' own results on
random numbers. Those prove only plain arithmetic: they would miss a clamp, or a factor that is 1 at the example's
sizes. So nodes that hold any such step are left alone, and their attention call is given the reason.
"""

import logging
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trt_attn.errors import InputError
from trt_attn.exporter.markers import marker_of
from trt_attn.exporter.passes.fuse_attention import NORM_ROPE_LEFT, SDPA
from trt_attn.exporter.passes.norm_rope_forms import Candidate, Form
from trt_attn.exporter.passes.random_values import LINEAR, Numbers, example_size
from trt_attn.exporter.passes.token_cuts import Heads, before_cuts
from trt_attn.ops import FusedQKNormRope, dtypes
from trt_attn.ops.contract import FLOATS

log = logging.getLogger(__name__)

_LARGEST_HEAD, _LARGEST_EPS = 256, 0.01
# The names of ATen's ops that may lie between a projection and attention, beside views
_ARITHMETIC = {"add", "sub", "rsub", "neg", "mul", "div", "reciprocal", "addcmul", "pow", "square", "sqrt", "rsqrt"}
_NORMS = {"mean", "sum", "linalg_vector_norm", "rms_norm"}
_CENTRING_NORMS = {"layer_norm", "native_layer_norm", "group_norm", "var", "var_mean"}
_COPIES = {"cat", "concat", "stack", "flip", "roll", "repeat", "repeat_interleave", "complex", "clone", "copy"}
_CASTS = {"to", "_to_copy", "type_as", "empty_like", "zeros_like", "new_empty", "new_zeros"}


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
            whole = _Region(node, [Heads(x) for x in node.args[:3]])
            reasons: list[str] = []
            for region in whole.with_earlier() if whole.has_norm_or_rope() else ():
                if isinstance(found := region.candidate(given, markers, attributes), Candidate):
                    region.replace(found)
                    count, reasons = count + 1, []
                    break
                reasons.append(found)
            if reasons:
                node.meta[NORM_ROPE_LEFT] = reasons[-1]
    return count


class _Region:
    """The nodes that make `qkv` out of linear layers' outputs. `attention` takes those, whole or cut."""

    def __init__(self, attention: fx.Node, qkv: Sequence[Heads]) -> None:
        self.attention, self.qkv = attention, qkv
        self._order = {node: index for index, node in enumerate(attention.graph.nodes)}
        self.q, self.k, self.v = (self._from_projections(heads.node) for heads in qkv)

    def with_earlier(self) -> Iterator["_Region"]:
        """This region, and then the one that ends before any cuts of its tokens."""
        yield self
        if all(_value(heads.node).ndim == 4 for heads in self.qkv):
            earlier = [before_cuts(heads, {*self.q, *self.k, *self.v}) for heads in self.qkv]
            if any(str(new.shape) != str(old.shape) for new, old in zip(earlier, self.qkv, strict=True)):
                yield _Region(self.attention, earlier)

    def candidate(
        self, given: Mapping[str, Any], repeats: Sequence[fx.Node], attributes: Mapping[str, Any]
    ) -> Candidate | str:
        """The candidate that is proven, or why there is none."""
        try:
            found = self._obstacle() or self._proven(given, repeats, attributes)
        except Exception:  # A model's code may do anything on random numbers.
            log.debug("Cannot evaluate the inputs of %s.", self.attention.name, exc_info=True)
            return "it cannot be run on random numbers"
        return found or "no form of the op gives its results on random numbers"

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

    def has_norm_or_rope(self) -> bool:
        return bool(set(map(_name, self.q)) & (_NORMS | _CENTRING_NORMS) or _operands(self.q)[1])

    def _obstacle(self) -> str | None:
        """Why no candidate could be right, if the nodes show that without a run."""
        names, (q, _, v) = set(map(_name, self.q)), (_value(heads.node) for heads in self.qkv)
        if names & _CENTRING_NORMS:
            return "the norm subtracts a mean, and the op's is RMSNorm"
        if not names & _NORMS:
            return "there is RoPE but no norm"
        if not 0 < len(streams := self._streams()) <= 2:
            return "Q, K and V are not projections of the same tokens, in one or two streams"
        if not len(streams) == len(_operands(self.q)[0]) == len(_operands(self.k)[0]):
            return "Q and K do not have one norm weight for each stream"
        if steps := sorted(_name(node) for node in {*self.q, *self.k, *self.v} if not _is_provable(node)):
            return f"random numbers cannot prove its step {steps[0]}"
        if not self._has_all_tokens(streams):
            return "attention takes other tokens than the projections give"
        if dtypes.name_of(v.dtype) not in FLOATS or any(_value(node).dtype != v.dtype for node in streams[0]):
            return f"the projections and V are not all {', '.join(FLOATS[:-1])} or {FLOATS[-1]}"
        if (head_dim := example_size(q.shape[-1])) % 8 or head_dim > _LARGEST_HEAD:
            return f"a head is {head_dim} wide, not a multiple of 8 up to {_LARGEST_HEAD}"
        return None

    def _proven(
        self, given: Mapping[str, Any], repeats: Sequence[fx.Node], attributes: Mapping[str, Any]
    ) -> Candidate | None:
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

    def _candidates(self, attributes: Mapping[str, Any]) -> Iterator[Candidate]:
        (_, _, heads, head_dim), (_, _, v_heads, _) = (map(example_size, own.shape) for own in self.qkv[::2])
        streams, (q_norms, tables), (k_norms, _) = self._streams(), _operands(self.q), _operands(self.k)
        is_packed = len(streams[0]) == 1
        kv_heads = v_heads if is_packed else _value(streams[0][1]).shape[-1] // head_dim
        norm = "per_head" if _value(q_norms[0]).shape[0] == head_dim else "across_heads"
        rotations = (
            list(product(("interleaved", "half"), (-3, -2), ("even", "all", "first half", "matrix")))
            if tables
            else [("none", 0, "all")]
        )
        covers = ("all", "first", "last") if tables else ("all",)
        for rotated, eps, offset, (rope, axis, columns) in product(covers, _small_numbers(self.q), (0, 1), rotations):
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
                    yield Candidate(
                        Form(op, offset, axis, columns, rotated),
                        [streams[index] for index in order],
                        norms,
                        ordered_tables,
                    )

    def _has_all_tokens(self, streams: Sequence[Sequence[fx.Node]]) -> bool:
        """Whether Q, K and V have the streams' batch and tokens at every size, as the op's outputs do."""
        batch, tokens = _value(streams[0][0]).shape[0], sum(_value(stream[0]).shape[1] for stream in streams)
        return all(_value(heads.node).ndim == 4 for heads in self.qkv) and all(
            statically_known_true(heads.shape[0] == batch) and statically_known_true(heads.shape[1] == tokens)
            for heads in self.qkv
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

    def replace(self, candidate: Candidate) -> None:
        graph, nodes = self.attention.graph, sorted({*self.q, *self.k, *self.v}, key=self._order.__getitem__)
        is_whole = [heads.node for heads in self.qkv] == list(self.attention.args[:3])
        first_reader = self.attention if is_whole else nodes[-1].next
        packed = [_joined(stream) for stream in candidate.streams]
        with graph.inserting_before(first_reader):
            inputs = packed, list(candidate.norms), list(candidate.tables)
            added = [fused := graph.call_function(candidate.form.function(), inputs)]
            for index, old in enumerate(self.qkv):
                added.append(graph.call_function(operator.getitem, (fused, index)))
                if old.tokens_first:
                    added.append(graph.call_function(torch.ops.aten.transpose.int, (added[-1], 1, 2)))
                added[-1].meta["val"] = _value(old.node)
                # Only attention itself can do without the repeats of K's and V's heads.
                has_own_heads = index == 0 or example_size(old.shape[2]) == candidate.form.op.num_kv_heads
                for user in list(old.node.users):
                    is_later = self._order.get(user, -1) >= self._order[first_reader]
                    if user is self.attention or (is_later and has_own_heads):
                        user.replace_input_with(old.node, added[-1])
        for node in added:
            node.meta["nn_module_stack"] = self.attention.meta.get("nn_module_stack", {})
        _erase_unused(nodes)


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
    if (name := _name(node)) in _ARITHMETIC:
        return not any(map(_is_varying_scalar, node.all_input_nodes))
    return getattr(node.target, "is_view", False) or name in _NORMS | _COPIES | _CASTS


def _name(node: fx.Node) -> str:
    """That of its op, in place or not."""
    return str(getattr(node.target, "_opname", getattr(node.target, "__name__", node.target))).removesuffix("_")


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
    return weights, list(dict.fromkeys(_own_table(node) for node in tensors if _value(node).ndim > 1))


def _own_table(table: fx.Node) -> fx.Node:
    """The table behind one that was given new axes, or another sign."""
    while len(sources := table.all_input_nodes) == 1 and (
        getattr(table.target, "is_view", False) or _name(table) == "neg"
    ):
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
    elif len(tables) == 1 and _value(tables[0]).shape[-2:] == (2, 2):
        yield list(tables)
    elif len(tables) in (2, 4):
        for runs, step in product(permutations(zip(tables[::2], tables[1::2], strict=True)), (1, -1)):
            yield [table for run in runs for table in run[::step]]


def _small_numbers(nodes: Iterable[fx.Node]) -> list[float]:
    """What a norm's epsilon could be. PyTorch's own norm has a default."""
    numbers = (x for node in nodes for x in (*node.args, *node.kwargs.values()))
    found = [x for x in numbers if isinstance(x, float) and 0 < x < _LARGEST_EPS]
    return list(dict.fromkeys(found)) or [torch.finfo(torch.float32).eps]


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
