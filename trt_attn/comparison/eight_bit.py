"""Gives PyTorch's side the rounding of 8-bit attention, so that a layer's limit allows for that and no more."""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trt_attn.backends.ort import OrtCpu
from trt_attn.backends.runner import Feed
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.manifest import StageRecord
from trt_attn.ops import FlashAttention
from trt_attn.ops.contract import EIGHT_BITS
from trt_attn.ops.nodes import fused_nodes

_SDPA_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"


def coarsest_precision(stages: Iterable[StageRecord]) -> str | None:
    """fp8 or int8, if any attention in those stages has one."""
    found = {op.precision for stage in stages for record in stage.ops if (op := record.op).ROUNDS_OPERANDS}
    return next((precision for precision in ("fp8", "int8") if precision in found), None)


class EightBitAttention(TorchFunctionMode):
    """PyTorch's attention on `dtype` gives what the op's emulation gives."""

    def __init__(self, precision: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.precision, self.dtype = precision, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        exact = func(*args, **(kwargs or {}))  # Modes further out record the call.
        if func is not nn.functional.scaled_dot_product_attention or exact.dtype != self.dtype:
            return exact
        call = dict(zip(_SDPA_PARAMETERS, args, strict=False)) | (kwargs or {})
        q, k, v = (call[name] for name in _SDPA_PARAMETERS[:3])
        if q.ndim != 4 or k.shape != v.shape or q.shape != exact.shape:
            return exact
        op = FlashAttention(
            scale=call.get("scale") or 0.0, causal=bool(call.get("is_causal")), precision=self.precision
        )
        inputs = [x.expand(len(q), -1, -1, -1).transpose(1, 2) for x in (q, k, v)]
        masks = [] if call.get("attn_mask") is None else [call["attn_mask"]]
        return exact.copy_(op.emulate(inputs + masks)[0].transpose(1, 2))


def with_8_bit_rounding(baseline: Feed, bundle: Bundle, feed: Feed) -> dict[str, Tensor]:
    """PyTorch's outputs for a whole graph, plus what the graph's 8-bit attention changes in them on the CPU.

    This is for a module that cannot be run here. Each of those ops has been checked against its definition.
    """
    wide = bundle.shared_model.clone()
    nodes = [node for node in fused_nodes(wide.graph) if node.attributes.get_string("precision") in EIGHT_BITS]
    if not nodes:
        return dict(baseline)
    for node in nodes:
        node.attributes["precision"] = ir.AttrString("precision", "fp32")
    (rounded,), (exact,) = (OrtCpu(bundle, None).run(model, [feed]) for model in (bundle.shared_model, wide))

    def moved(name: str, x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.shape != exact[name].shape:
            return x
        return (x + (rounded[name].float() - exact[name].float()).nan_to_num(0, 0, 0)).to(x.dtype)

    return {name: moved(name, x) for name, x in baseline.items()}
