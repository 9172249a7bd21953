"""One fused op's inputs and reference outputs: as seen in PyTorch's attention module, or by the op's definition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.comparison.taps import PACKED, AttentionTap
from trt_attn.comparison.tolerances import Tolerance
from trt_attn.exporter.device import moved
from trt_attn.exporter.options import op_attributes
from trt_attn.formats.manifest import ExportOptions, OpRecord
from trt_attn.ops import FlashAttention, FusedQKNormRope, SparseAttention
from trt_attn.ops.accuracy import ToleranceCheck
from trt_attn.ops.contract import Op
from trt_attn.ops.nodes import fused_nodes, read_node, spec_of, unnumbered

_RANKS = {"fp8": 0, "int8": 1, "bf16": 2, "fp16": 2, "fp32": 3}  # from the least precise

Observed = tuple[Op, Mapping[str, Tensor | None], list[Tensor]]  # the op, its inputs by name, its reference outputs


def observed_cases(
    records: Sequence[OpRecord],
    taps: Mapping[str, AttentionTap],
    values: Mapping[str, ir.Value],
    known: Mapping[str, Tensor],
    options: ExportOptions,
    tolerance: Tolerance,
) -> list["OpCase | OpRecord"]:
    """For each fused op its case, from what the taps saw; or only its record, if it is sparse or PyTorch differs.

    `values` are the graph's, and `known` has the block's inputs by their names there. `options` has what the export
    asked for. The attributes in a record come from the node, which may have lost them.
    """
    cases: list[OpCase | OpRecord] = []
    for record in records:
        module, index = unnumbered(record.path)
        tap, op = taps[module], replace(record.op, **op_attributes(options, module))
        calls = sum(isinstance(other.op, FlashAttention) and unnumbered(other.path)[0] == module for other in records)
        seen = None
        if isinstance(op, FlashAttention) and not isinstance(op, SparseAttention) and calls == len(tap.calls):
            tap.sdpa = tap.calls[index]
            seen = _attention(op, record, tap, heads=spec_of(values[record.inputs["k"]]).shape[2])
        elif isinstance(op, FusedQKNormRope) and tap.calls and not index:
            tap.sdpa = tap.calls[0]
            seen = _qk_norm_rope(op, record, tap, known)
        if seen is None:
            cases.append(record.model_copy(update={"attributes": op.attributes()}))
            continue
        op, (tensors, reference) = seen[0], moved(seen[1:], "cpu")
        inputs = {name: x for name in op.INPUTS if (x := tensors.get(name)) is not None}
        cases.append(OpCase(record, op, inputs, reference, tolerance.op(op, list(inputs.values()), reference)))
    return cases


def _attention(op: FlashAttention, record: OpRecord, tap: AttentionTap, heads: int) -> Observed | None:
    mask, (q, k, v) = tap.sdpa.get("attn_mask"), tap.qkv()
    if (mask is None) == (op.INPUTS[3] in record.inputs) or not len(q) == len(k) == len(v):
        return None
    inputs = dict(zip(op.INPUTS, (q, _with_heads(k, heads), _with_heads(v, heads), mask), strict=True))
    # The tolerance depends on these, so take them from PyTorch's call, not from the exported node.
    op = replace(op, scale=tap.sdpa.get("scale") or 0.0, causal=bool(tap.sdpa.get("is_causal")))
    return op, inputs, [tap.reference_attention()]


def _qk_norm_rope(
    op: FusedQKNormRope, record: OpRecord, tap: AttentionTap, known: Mapping[str, Tensor]
) -> Observed | None:
    inputs = {name: known[value] for name, value in record.inputs.items() if value in known}
    for name, keys in record.weights.items():
        if name in PACKED:
            inputs[name] = torch.cat([tap.projections[key.removesuffix(".weight")] for key in keys], -1)
        else:
            inputs[name] = tap.module.get_parameter(keys[0]).clone()
    if not inputs.keys() >= {*op.INPUTS[: 8 if "txt_qkv" in record.inputs else 5]}:
        return None
    tokens = sum(inputs[name].shape[1] for name in PACKED if name in inputs)
    if any(x.shape[1] != tokens for x in tap.qkv()):  # Attention gets a part of them, or a cache's too.
        return None
    reference = tap.reference_qkv(torch.float64 if inputs["qkv"].dtype == torch.float32 else torch.float32)
    return op, inputs, list(map(_with_heads, reference, op.head_counts))


def _with_heads(x: Tensor, heads: int) -> Tensor:
    """Some models repeat the heads of K and V for each group of Q's."""
    return x[:, :, :: x.shape[2] // heads]


@dataclass(frozen=True)
class OpCase:
    record: OpRecord
    op: Op
    inputs: dict[str, Tensor]  # by the contract's names, in its order
    reference: list[Tensor]
    checks: list[ToleranceCheck]

    @classmethod
    def defined(cls, record: OpRecord, inputs: dict[str, Tensor], tolerance: Tolerance) -> "OpCase":
        """Make the case for a graph of the op alone, with the contract's names and its definition as the reference."""
        op, tensors = record.op, list(inputs.values())
        names = {"inputs": {name: name for name in inputs}, "outputs": {name: name for name in op.output_names}}
        reference = op.reference(tensors)
        return cls(record.model_copy(update=names), op, inputs, reference, tolerance.op(op, tensors, reference))

    @property
    def feed(self) -> dict[str, Tensor]:
        return {value: self.inputs[name] for name, value in self.record.inputs.items() if name in self.inputs}

    @property
    def batched(self) -> list[str]:
        """The values that have a batch axis. A mask that is broadcast along it has none."""
        first = self.inputs[self.op.INPUTS[0]]
        return [name for name, x in self.feed.items() if x.ndim >= first.ndim and len(x) == len(first)]

    def broken_promise(self, subgraph: ir.Model) -> tuple[str, object, object] | None:
        """Find a weakened attribute, which the CPU's fp32 would hide: its name, the value asked for, and the node's."""
        for node in fused_nodes(subgraph.graph):
            node_op, _ = read_node(node)
            if _RANKS[str(node_op.precision)] < _RANKS[str(self.op.precision)]:
                return "precision", self.op.precision, node_op.precision
            if node_op.deterministic < self.op.deterministic:
                return "deterministic", 1, 0
        return None
