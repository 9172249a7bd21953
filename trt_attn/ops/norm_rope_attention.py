"""NormRopeAttention: FusedQKNormRope, then FlashAttention of its outputs.

`build` joins the two into this op, inside an engine. No bundle holds it and PyTorch lacks it, so it is not registered.
"""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Self

import onnx_ir as ir
from torch import Tensor

from trt_attn.ops import dtypes
from trt_attn.ops.accuracy import ToleranceCheck
from trt_attn.ops.contract import Node, Op, Runtime, Spec
from trt_attn.ops.flash_attention import FlashAttention
from trt_attn.ops.node_writer import NodeWriter
from trt_attn.ops.qk_norm_rope import FusedQKNormRope
from trt_attn.ops.sparse_attention import SparseAttention

# Whole tiles of text and of image, a tile where they meet, and a ragged end. The sum is FlashAttention's sample length.
_SAMPLE_IMAGE, _SAMPLE_TEXT = 380, 150


@dataclass(frozen=True, kw_only=True)
class NormRopeAttention(Op):
    """Takes the inputs of FusedQKNormRope, with or without text, and then an optional mask."""

    INPUTS = (*FusedQKNormRope.INPUTS, "mask")
    INPUT_COUNTS = (5, 6, 8, 9)
    OUTPUT_COUNTS = (1,)
    ROUNDS_OPERANDS = True

    num_heads: int
    head_dim: int
    num_kv_heads: int
    eps: float
    norm: str
    rope: str
    scale: float

    @classmethod
    def of(cls, norm_rope: FusedQKNormRope, attention: FlashAttention) -> Self | None:
        """Join the two ops, or return None if attention is causal, partial or sparse.

        The norm is always in fp32, so the joined op takes attention's precision.
        """
        if attention.causal or attention.partial or isinstance(attention, SparseAttention):
            return None
        op_attributes = {
            "precision": attention.precision,
            "deterministic": norm_rope.deterministic | attention.deterministic,
        }
        return cls.from_attributes(norm_rope.attributes() | op_attributes | {"scale": attention.scale})

    @property
    def norm_rope(self) -> FusedQKNormRope:
        return FusedQKNormRope(**{name: value for name, value in self.attributes().items() if name != "scale"})

    @property
    def attention(self) -> FlashAttention:
        return FlashAttention(scale=self.scale, precision=self.precision, deterministic=self.deterministic)

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("out",)

    @staticmethod
    def projection_count(inputs: Sized) -> int:
        """How many of the inputs are FusedQKNormRope's."""
        return 8 if len(inputs) >= 8 else 5

    def attention_inputs(self, inputs: Sequence[Spec]) -> list[Spec]:
        """FlashAttention's input specs, from this op's. The lengths in `inputs` must be numbers or None."""
        count = self.projection_count(inputs)
        lengths = [spec.shape[1] for spec in inputs[:count:5]]
        tokens = sum(lengths) if all(isinstance(length, int) for length in lengths) else None
        dtype, (batch, *_) = inputs[0]
        qkv = [Spec(dtype, (batch, tokens, heads, self.head_dim)) for heads in self.norm_rope.head_counts]
        return [*qkv, *inputs[count:]]

    def outputs(self, inputs: Sequence[Spec]) -> list[Spec]:
        return self.norm_rope.outputs(inputs[: self.projection_count(inputs)])[:1]

    def lower(self, g: NodeWriter, inputs: list[ir.Value], specs: Sequence[Spec], runtime: Runtime) -> list[ir.Value]:
        count = self.projection_count(inputs)
        qkv = self.norm_rope.lower(g, inputs[:count], specs[:count], runtime)
        return self.attention.lower(g, qkv + inputs[count:], self.attention_inputs(specs), runtime)

    def sample_inputs(self, inputs: Sequence[Spec]) -> list[Tensor]:
        tensors = super().sample_inputs(inputs)
        # A gain makes attention rescale its output. The norm would undo a gain on the projections.
        for table in tensors[3:5]:
            table /= 2
            (table[:, 300::40] if table.ndim == 4 else table[300::40]).mul_(8)
        if self.rope == "none":
            tensors[1] *= 8
        for mask in tensors[self.projection_count(inputs) :]:
            FlashAttention.give_runs(mask)
        return tensors

    @classmethod
    def flux_nodes(cls) -> list[Node]:
        pairs = [(op, specs) for op, specs in FusedQKNormRope.flux_nodes() if isinstance(op, FusedQKNormRope)]
        attentions = [FlashAttention(precision=precision) for precision in ("bf16", "fp8")]
        return [(joined, specs) for op, specs in pairs for attention in attentions if (joined := cls.of(op, attention))]

    def _check(self, inputs: Sequence[Spec]) -> None:
        self.norm_rope.checked(inputs[: self.projection_count(inputs)])
        self.attention.checked(self.attention_inputs(inputs))

    def _compute(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        count = self.projection_count(inputs)
        return self.attention._compute([*self.norm_rope._compute(inputs[:count]), *inputs[count:]])

    def tolerance_checks(
        self, inputs: Sequence[Tensor], expected: Sequence[Tensor] | None = None
    ) -> list[ToleranceCheck]:
        """Attention's checks, on Q, K and V rounded as they are between the two ops."""
        count = self.projection_count(inputs)
        qkv = [x.to(inputs[0].dtype) for x in self.norm_rope.reference(inputs[:count])]
        return self.attention.checked(list(map(dtypes.spec_of, qkv))).tolerance_checks(
            [*qkv, *inputs[count:]], expected
        )

    def _tolerance_checks(self, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> list[ToleranceCheck]:
        return self.tolerance_checks(inputs, expected)

    def _sample_shapes(self, inputs: Sequence[Spec]) -> list[tuple[int, ...]]:
        count = self.projection_count(inputs)
        tokens = _SAMPLE_IMAGE + _SAMPLE_TEXT
        lengths = [_SAMPLE_IMAGE, _SAMPLE_TEXT] if count == 8 else [tokens]
        shapes = self.norm_rope.sample_shapes(inputs[:count], lengths)
        return shapes + [
            self.attention.sample_mask_shape(mask, self.num_heads, tokens, tokens) for mask in inputs[count:]
        ]
