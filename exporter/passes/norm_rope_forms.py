"""The ways in which a model's tensors can become the inputs of FusedQKNormRope, and the test of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from trt_attn.errors import InputError
from trt_attn.exporter.passes.random_values import Numbers
from trt_attn.exporter.passes.token_cuts import Heads
from trt_attn.ops import FusedQKNormRope, torch_ops

_LARGEST_ERROR = 1e-4  # of any head of any token. Both sides compute in fp32 or wider.


@dataclass(frozen=True)
class Form:
    """All that defines a candidate, apart from its tensors."""

    op: FusedQKNormRope
    weight_offset: int  # 1 for a norm that multiplies by `1 + weight`
    table_axis: int = 0  # where the model's tables have their tokens, counted from the end
    columns: str = "all"  # which of their columns are distinct: "all", "even" or "first half"; or "matrix", for 2 x 2
    rotated: str = "all"  # which tokens the tables cover: "all", or only the "first" or the "last"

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
        if self.columns == "matrix":  # The first column of a rotation is the cosine and the sine.
            column = tables[0] if tables[1:] else tables[0][..., 0]
            tables = [column[..., 0], column[..., 1]]
        parts = [part for x in tables for part in (torch.view_as_real(x).unbind(-1) if x.is_complex() else [x])]
        sides = [[self._table(x) for x in parts[side::2]] for side in (0, 1)]
        cos, sin = (torch.cat(side, 0 if side[0].ndim == 2 else 1) if side[1:] else side[0] for side in sides)
        if self.rotated == "all":
            return [cos, sin]
        # The other tokens turn by an angle of 0.
        others = sum(x.shape[1] for x in packed) - cos.shape[0 if cos.ndim == 2 else 1]
        padding = [0] * cos.ndim + ([0, others] if self.rotated == "first" else [others, 0])
        return [nn.functional.pad(cos, padding, value=1), nn.functional.pad(sin, padding)]

    def _table(self, x: Tensor) -> Tensor:
        """As `[tokens, pairs]`, or as `[batch, tokens, heads, pairs]` if it differs between samples or heads."""
        if x.shape[-1] > self.op.head_dim:  # The model rotates before it splits the heads.
            x = x.unflatten(-1, (self.op.num_heads, -1))
        if self.columns == "even":
            x = x[..., ::2]
        elif self.columns == "first half":
            x = x[..., : x.shape[-1] // 2]
        if x.ndim == 2:
            return x.float()
        if x.ndim == 3 and self.table_axis == -2:
            x = x[:, None]
        x = x[(None,) * (4 - x.ndim)] if x.ndim < 4 else x
        x = x.transpose(1, 2) if self.table_axis == -2 else x
        is_shared = all(isinstance(size, int) and size == 1 for size in x.shape[::2])
        return (x[0, :, 0] if is_shared else x).float()


@dataclass(frozen=True)
class Candidate:
    form: Form
    streams: Sequence[Sequence[fx.Node]]  # in the order of their tokens: Q's, K's and V's projections, or one for all
    norms: Sequence[fx.Node]  # each stream's weight for Q, and for K
    tables: Sequence[fx.Node]

    def gives(self, qkv: Sequence[Heads], numbers: Numbers) -> bool:
        packed = [torch.cat([numbers[node] for node in stream], -1) for stream in self.streams]
        try:
            inputs = self.form.inputs(
                packed, *([numbers[node] for node in nodes] for nodes in (self.norms, self.tables))
            )
            results = self.form.op.reference(inputs)
        except (InputError, RuntimeError, IndexError):  # The candidate's shapes do not fit together.
            return False
        expected = (heads.by_token(numbers[heads.node]) for heads in qkv)
        return all(map(_agree, results, expected))


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape[2] < theirs.shape[2]:  # The model repeats K's and V's heads, which FlashAttention does for itself.
        ours = ours.repeat_interleave(theirs.shape[2] // ours.shape[2], 2)
    return ours.shape == theirs.shape and bool(
        ((ours - theirs).norm(dim=-1) <= _LARGEST_ERROR * theirs.norm(dim=-1)).all()
    )
