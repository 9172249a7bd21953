"""FusedQKNormRope's backward pass, for one stream of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_attn.ops import accuracy
from trt_attn.ops.accuracy import ToleranceCheck
from trt_attn.ops.backward.base import BackwardOp
from trt_attn.ops.contract import FLUX_HEAD_DIM, FLUX_HEADS, Node, Spec
from trt_attn.ops.qk_norm_rope import FLUX_ROPE, FusedQKNormRope

CHUNK_TOKENS = 16  # tokens that share a row of d_weights; must match csrc/cpu/backward_ops.h
_SAMPLE_TOKENS, _SAMPLE_OTHER_TOKENS = CHUNK_TOKENS + 3, 2


@dataclass(frozen=True, kw_only=True)
class QKNormRopeBackward(BackwardOp):
    """The tables and the incoming gradients cover both streams. This op's stream is first with `text`, otherwise last.

    `d_qkv` has only the columns of Q, K and V. `d_weights` has a column for each channel of Q and K, and a row for each
    CHUNK_TOKENS of a sample. The caller adds up the rows in a fixed order, so the kernels need no atomics.
    """

    INPUTS = ("qkv", "q_weight", "k_weight", "cos", "sin", "dq", "dk", "dv")
    INPUT_COUNTS = (8,)
    OUTPUT_COUNTS = (2,)
    TORCH_NAME = "_qk_norm_rope_backward"

    num_heads: int
    head_dim: int
    num_kv_heads: int
    eps: float
    norm: str
    rope: str
    text: int = 0

    @property
    def forward(self) -> FusedQKNormRope:
        return FusedQKNormRope(**{name: value for name, value in self.attributes().items() if name != "text"})

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("d_qkv", "d_weights")

    @property
    def widths(self) -> list[int]:
        """The column counts of Q, K and V."""
        return [heads * self.head_dim for heads in self.forward.head_counts]

    def outputs(self, inputs: Sequence[Spec]) -> list[Spec]:
        dtype, (batch, tokens, _) = inputs[0]
        chunks = (tokens + (CHUNK_TOKENS - 1)) // CHUNK_TOKENS
        return [Spec(dtype, (batch, tokens, sum(self.widths))), Spec("fp32", (batch, chunks, sum(self.widths[:2])))]

    @classmethod
    def flux_nodes(cls) -> list[Node]:
        _, inputs = FusedQKNormRope.flux_nodes()[0]
        gradients = (Spec("bf16", (None, None, FLUX_HEADS, FLUX_HEAD_DIM)),) * 3
        return [(cls(**FLUX_ROPE.attributes(), text=text), inputs[:5] + gradients) for text in (0, 1)]

    def _check(self, inputs: Sequence[Spec]) -> None:
        self._flag("text")
        self._expect_shape("qkv", inputs[0], ("batch", "tokens", "width"))
        self._expect_shape("dq", inputs[5], ("batch", "tokens", self.num_heads, self.head_dim))
        dtype, (batch, tokens, width) = inputs[0]
        all_tokens = inputs[5].shape[1]
        if isinstance(tokens, int) and isinstance(all_tokens, int) and tokens > all_tokens:
            raise self._error(f"qkv has {tokens} tokens, expected at most the {all_tokens} of dq")
        joint = [Spec(dtype, (batch, all_tokens, width)), *inputs[1:5]]
        for index, expected in enumerate(self.forward.checked(joint).outputs(joint), 5):
            self._expect(self.INPUTS[index], inputs[index], expected)

    def _compute(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        qkv, *weights = inputs[:3]
        tokens = qkv.shape[1]
        first = 0 if self.text else inputs[5].shape[1] - tokens
        cos, sin, dq, dk, dv = inputs[3:]
        rotated_back = [self.forward.rotate(dy, cos, -sin) for dy in (dq, dk)]
        *incoming, dv = (x[:, first : first + tokens].flatten(2) for x in (*rotated_back, dv))
        packed = qkv[..., : sum(self.widths)].split(self.widths, -1)
        d_qkv, d_weights = [], []
        for x, weight, dy in zip(packed, weights, incoming, strict=False):
            x, g = (tensor.unflatten(-1, (-1, len(weight))) for tensor in (x, dy))
            factor = torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)
            normed = x * factor
            d_qkv.append(((g * weight - normed * (g * weight * normed).mean(-1, keepdim=True)) * factor).flatten(2))
            d_weights.append((g * normed).flatten(2))
        by_token = torch.nn.functional.pad(torch.cat(d_weights, -1), (0, 0, 0, -tokens % CHUNK_TOKENS))
        return [torch.cat([*d_qkv, dv], -1), by_token.unflatten(1, (-1, CHUNK_TOKENS)).sum(2)]

    def _tolerance_checks(self, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> list[ToleranceCheck]:
        return [accuracy.rounded_once(inputs[0].dtype, expected[0]), accuracy.as_close_as(torch.float32, expected[1])]

    def _sample_shapes(self, inputs: Sequence[Spec]) -> list[tuple[int, ...]]:
        gradients = [(2, _SAMPLE_TOKENS + _SAMPLE_OTHER_TOKENS, *spec.shape[2:]) for spec in inputs[5:]]
        return self.forward.sample_shapes(inputs[:5], [_SAMPLE_TOKENS], _SAMPLE_OTHER_TOKENS) + gradients
