"""One fused op's inputs and reference outputs, as seen in PyTorch's attention module."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.comparison.taps import AttentionTap
from trt_attn.comparison.tolerances import Tolerance
from trt_attn.exporter.device import moved
from trt_attn.families.attention import projections
from trt_attn.formats.manifest import OpRecord
from trt_attn.ops import FlashAttention, FusedQKNormRope
from trt_attn.ops.accuracy import ToleranceCheck
from trt_attn.ops.contract import Op
from trt_attn.ops.nodes import fused_nodes, read_node

_NORMS = {"q_weight": "norm_q", "k_weight": "norm_k", "txt_q_weight": "norm_added_q", "txt_k_weight": "norm_added_k"}
_WIDTHS = {"fp8": 8, "bf16": 16, "fp16": 16, "fp32": 32}


Observed = tuple[Op, Mapping[str, Tensor | None], list[Tensor]]  # the op, its inputs by name, its reference outputs


def _attention(op: FlashAttention, tap: AttentionTap, tables: Mapping[str, Tensor]) -> Observed:
    inputs = dict(zip(op.INPUTS, (*tap.qkv(), tap.sdpa.get("attn_mask")), strict=True))
    # The tolerance depends on these, so take them from PyTorch's call, not from the exported node.
    op = replace(op, scale=tap.sdpa.get("scale") or 0.0, causal=bool(tap.sdpa.get("is_causal")))
    return op, inputs, [tap.reference_attention()]


def _qk_norm_rope(op: FusedQKNormRope, tap: AttentionTap, tables: Mapping[str, Tensor]) -> Observed:
    packed = projections(tap.module).items()
    streams = {name: torch.cat([tap.projections[layer] for layer in names], -1) for name, names in packed}
    norms = {name: getattr(tap.module, attribute, None) for name, attribute in _NORMS.items()}
    weights = {name: norm.weight.clone() for name, norm in norms.items() if norm is not None}
    dtype = torch.float64 if streams["qkv"].dtype == torch.float32 else torch.float32
    return op, {**streams, **weights, **tables}, tap.reference_qkv(dtype)


# Where, in a diffusers attention module, to find each op that the exporter writes for it.
_OBSERVERS: dict[type[Op], Callable[..., Observed]] = {FlashAttention: _attention, FusedQKNormRope: _qk_norm_rope}


@dataclass(frozen=True)
class OpCase:
    record: OpRecord
    op: Op
    inputs: dict[str, Tensor]  # by the contract's names, in its order
    reference: list[Tensor]
    checks: list[ToleranceCheck]

    @classmethod
    def observed(
        cls,
        record: OpRecord,
        asked: Mapping[str, Any],
        tap: AttentionTap,
        tables: Mapping[str, Tensor],
        tolerance: Tolerance,
    ) -> "OpCase":
        """Make the case from what `tap` saw in PyTorch's attention module.

        `asked` has the attributes that the export asked for. Those in `record` come from the node, which may have lost
        them.
        """
        op = replace(record.op, **asked)
        op, tensors, reference = _OBSERVERS[type(op)](op, tap, tables)
        tensors, reference = moved((tensors, reference), "cpu")
        inputs = {name: x for name in op.INPUTS if (x := tensors.get(name)) is not None}
        return cls(record, op, inputs, reference, tolerance.op(op, list(inputs.values()), reference))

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
        return [name for name, x in self.feed.items() if x.ndim == first.ndim and len(x) == len(first)]

    def broken_promise(self, subgraph: ir.Model) -> tuple[str, object, object] | None:
        """Find a weakened attribute, which the CPU's fp32 would hide: its name, the value asked for, and the node's."""
        for node in fused_nodes(subgraph.graph):
            node_op, _ = read_node(node)
            if _WIDTHS[str(node_op.precision)] < _WIDTHS[str(self.op.precision)]:
                return "precision", self.op.precision, node_op.precision
            if node_op.deterministic < self.op.deterministic:
                return "deterministic", 1, 0
        return None
