"""FusedQKNormRope: splits packed projections into heads, and RMS-normalises and rotates Q and K."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.errors import one_of
from trt_attn.ops import accuracy, dtypes, torch_ops
from trt_attn.ops.accuracy import ToleranceCheck
from trt_attn.ops.contract import FLUX_HEAD_DIM, FLUX_HEADS, Mistake, Node, Op, Runtime, Spec, sizes_differ
from trt_attn.ops.node_writer import NodeWriter
from trt_attn.ops.registry import register

# With rope="none", cos and sin are unread placeholders of this shape, since TensorRT's plugins have no optional inputs.
NO_TABLE = (1, 1)
_NORMS, _TEXT_NORMS = ("q_weight", "k_weight"), ("txt_q_weight", "txt_k_weight")
_STREAMS, _STREAM_NORMS = ("qkv", "txt_qkv"), tuple(zip(_NORMS, _TEXT_NORMS, strict=True))
# A mistake, and the pairs of inputs that it exchanges.
_SWAPS: tuple[tuple[Any, ...], ...] = (
    ("the Q and K norm weights are swapped", _NORMS),
    ("the text's Q and K norm weights are swapped", _TEXT_NORMS),
    ("the Q and K norm weights are swapped in both streams", _NORMS, _TEXT_NORMS),
    ("the text and image streams are swapped", _STREAMS, *_STREAM_NORMS),
    ("the text and image streams are swapped", _STREAMS),
    ("the text and image norm weights are swapped", *_STREAM_NORMS),
    ("cos and sin are swapped", ("cos", "sin")),
)


@register
@dataclass(frozen=True, kw_only=True)
class FusedQKNormRope(Op):
    INPUTS = ("qkv", "q_weight", "k_weight", "cos", "sin", "txt_qkv", "txt_q_weight", "txt_k_weight")
    INPUT_COUNTS = (5, 8)
    OUTPUT_COUNTS = (3,)
    TORCH_NAME = "fused_qk_norm_rope"

    num_heads: int
    head_dim: int
    num_kv_heads: int
    eps: float = 1e-6
    norm: str = "per_head"
    rope: str = "interleaved"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("num_heads", "head_dim", "num_kv_heads"):
            value = getattr(self, name)
            if not isinstance(value, Integral) or not 0 < int(value) <= 65536:
                raise self._error(f"{name} is {value!r}; use a whole number from 1 to 65536")
            object.__setattr__(self, name, int(value))
        if self.head_dim % 2:
            raise self._error(f"head_dim is {self.head_dim}; RoPE rotates pairs, so use an even number")
        self._float32("eps")
        if self.eps < 0:
            raise self._error(f"eps is {self.eps}; use a number that is not negative")
        one_of("norm", self.norm, ("per_head", "across_heads"))
        one_of("rope", self.rope, ("interleaved", "half", "none"))

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> Self:
        unset: dict[str, Any] = {"num_heads": None, "head_dim": None, "num_kv_heads": attributes.get("num_heads")}
        return cls(**{**unset, **attributes})

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("q", "k", "v")

    @property
    def head_counts(self) -> tuple[int, int, int]:
        """The head counts of Q, K and V, in the order of the packed columns."""
        return self.num_heads, self.num_kv_heads, self.num_kv_heads

    @property
    def width(self) -> int:
        return sum(self.head_counts) * self.head_dim

    def outputs(self, inputs: Sequence[Spec]) -> list[Spec]:
        dtype, (batch, tokens, _) = inputs[0]
        if len(inputs) == 8:
            tokens = tokens + inputs[5].shape[1]
        return [Spec(dtype, (batch, tokens, heads, self.head_dim)) for heads in self.head_counts]

    def _check(self, inputs: Sequence[Spec]) -> None:
        dtype = inputs[0].dtype
        batch = "batch"
        lengths = []
        for first in range(0, len(inputs), 5):
            name, packed = self.INPUTS[first], inputs[first]
            self._expect_dtype(name, packed, [dtype])
            self._expect_shape(name, packed, (batch, "tokens", "width"))
            batch, tokens, width = packed.shape
            lengths.append(tokens)
            if isinstance(width, int) and width < self.width:
                raise self._error(f"{name} has {width} columns, expected at least {self.width} for Q, K and V")
            for index, heads in ((first + 1, self.num_heads), (first + 2, self.num_kv_heads)):
                size = self.head_dim * (heads if self.norm == "across_heads" else 1)
                self._expect_dtype(self.INPUTS[index], inputs[index], [dtype, "fp32"])
                self._expect_shape(self.INPUTS[index], inputs[index], (size,))
        rows = sum(lengths) if all(isinstance(length, int) for length in lengths) else "tokens"
        for name, table in zip(("cos", "sin"), inputs[3:5], strict=True):
            self._expect_dtype(name, table, ["fp32"])
            self._expect_shape(name, table, self._table_shape(inputs[3].shape, batch, rows))

    def _table_shape(self, found: Sequence[Any], batch: Any, tokens: Any) -> tuple[Any, ...]:
        """The valid shape of the tables that is nearest to the shape `found`."""
        if self.rope == "none":
            return NO_TABLE
        most = self.head_dim // 2
        pairs = found[-1] if found else most
        if isinstance(pairs, int) and not 1 <= pairs <= most:
            pairs = most
        if len(found) != 4:
            return tokens, pairs
        per_sample, per_head = sizes_differ(found[0], 1), sizes_differ(found[2], 1)
        if per_head and self.num_kv_heads != self.num_heads:
            raise self._error(
                f"cos has angles for {found[2]} heads, but Q and K differ in their head counts; "
                "use one table for all heads"
            )
        return batch if per_sample else found[0], tokens, self.num_heads if per_head else found[2], pairs

    def _compute(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        qkv, q_weight, k_weight, cos, sin, *text = inputs

        def heads(x: Tensor) -> Tensor:
            return x.unflatten(-1, (-1, self.head_dim))

        def normalise(x: Tensor, weight: Tensor) -> Tensor:
            groups = x.unflatten(-1, (-1, len(weight)))
            return (groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + self.eps) * weight).flatten(-2)

        def stream(packed: Tensor, q_weight: Tensor, k_weight: Tensor) -> list[Tensor]:
            q, k, v = packed[..., : self.width].split([count * self.head_dim for count in self.head_counts], -1)
            return [heads(normalise(q, q_weight)), heads(normalise(k, k_weight)), heads(v)]

        streams = [stream(*text)] if text else []
        q, k, v = (torch.cat(parts, 1) for parts in zip(*streams, stream(qkv, q_weight, k_weight), strict=True))
        return [self.rotate(q, cos, sin), self.rotate(k, cos, sin), v]

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The reference's RoPE of `[B, S, heads, head_dim]`, by tables as the op takes them."""
        if self.rope == "none":
            return x
        if cos.ndim == 2:
            cos, sin = cos[:, None], sin[:, None]
        x, rest = x.tensor_split([2 * cos.shape[-1]], -1)
        a, b = x.chunk(2, -1) if self.rope == "half" else (x[..., 0::2], x[..., 1::2])
        rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], -2 if self.rope == "half" else -1)
        return torch.cat([rotated.flatten(-2), rest], -1)

    def _tolerance_checks(self, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> list[ToleranceCheck]:
        return [accuracy.as_close_as(inputs[0].dtype, x) for x in expected]

    def lower(self, g: NodeWriter, inputs: list[ir.Value], specs: Sequence[Spec], runtime: Runtime) -> list[ir.Value]:
        dtype = dtypes.ONNX[specs[0].dtype]
        streams = [inputs[5:], inputs[:3]] if len(inputs) == 8 else [inputs[:3]]
        pairs, tables = self._lowered_tables(g, inputs[3:5], specs[3].shape)
        runs = self._channel_runs(pairs)
        outputs = []
        column = 0
        for index, heads in enumerate(self.head_counts):
            by_head = [0, 0, heads, self.head_dim]
            columns = ([column], [column + heads * self.head_dim], [2])
            parts = [g("Reshape", g("Slice", stream[0], *columns), by_head) for stream in streams]
            column += heads * self.head_dim
            if index == 2:
                outputs.append(g("Concat", *parts, axis=1))
                continue
            weights = (g("Reshape", g.cast(stream[1 + index]), [-1, self.head_dim]) for stream in streams)
            normed = [self._normalised(g, x, weight, runs, runtime) for x, weight in zip(parts, weights, strict=True)]
            pieces = [g("Concat", *of_streams, axis=1) for of_streams in zip(*normed, strict=True)]
            rotated = []
            if pairs:
                (a, b, *pieces), (cos, sin) = pieces, tables
                sides = [g("Sub", g("Mul", a, cos), g("Mul", b, sin)), g("Add", g("Mul", a, sin), g("Mul", b, cos))]
                axis = 3 if self.rope == "half" else 4
                x = g("Concat", *(g("Unsqueeze", g.cast(side, dtype), [axis]) for side in sides), axis=axis)
                rotated = [g("Reshape", x, [0, 0, heads, 2 * pairs])]
            channels = [*rotated, *(g.cast(piece, dtype) for piece in pieces)]
            outputs.append(g("Concat", *channels, axis=3) if pieces else channels[0])
        return outputs

    def _lowered_tables(
        self, g: NodeWriter, tables: list[ir.Value], shape: Sequence[Any]
    ) -> tuple[int, list[ir.Value]]:
        """How many pairs of a head rotate, and cos and sin with an axis for the heads."""
        if self.rope == "none":
            return 0, []
        pairs = shape[-1]
        if not isinstance(pairs, int):  # The whole head rotates, and the Reshape refuses a narrower table.
            pairs = self.head_dim // 2
            tables = [g("Reshape", table, [0] * (len(shape) - 1) + [pairs]) for table in tables]
        return pairs, tables if len(shape) == 4 else [g("Unsqueeze", table, [1]) for table in tables]

    def _channel_runs(self, pairs: int) -> list[range]:
        """A head's channels: the two sides of RoPE's pairs, then those that do not rotate. Empty runs are left out."""
        if not pairs:  # TensorRT would drop a Slice of the whole head, and `_normalised` needs one.
            return [range(self.head_dim // 2), range(self.head_dim // 2, self.head_dim)]
        end = 2 * pairs
        sides = [range(pairs), range(pairs, end)] if self.rope == "half" else [range(0, end, 2), range(1, end, 2)]
        return [run for run in (*sides, range(end, self.head_dim)) if run]

    def _normalised(
        self, g: NodeWriter, x: ir.Value, weight: ir.Value, runs: Sequence[range], runtime: Runtime
    ) -> list[ir.Value]:
        """Each run of channels after the norm, in fp32. `x` is `[B, S, heads, head_dim]`, and `weight` a matrix."""

        def cut(heads: ir.Value) -> list[ir.Value]:
            return [g("Slice", heads, [run.start], [run.stop], [-1], [run.step]) for run in runs]

        axes = [3] if self.norm == "per_head" else [2, 3]
        wide = g.cast(x)
        if runtime != "tensorrt":
            weight = g("Squeeze", weight, [0]) if self.norm == "per_head" else weight
            return cut(g("RMSNormalization", wide, weight, axis=axes[0], epsilon=self.eps))
        # TensorRT sums in one kernel and rotates in another. If they shared a cast, its result would pass between them
        # in fp32. So the sides are cut from the 16-bit tensor, which adds no rounding.
        scale = g("Reciprocal", g("Sqrt", g("Add", g("ReduceMean", g("Mul", wide, wide), axes), self.eps)))
        sides = zip(cut(x), cut(weight), strict=True)
        return [g("Mul", g("Mul", g.cast(side), scale), factors) for side, factors in sides]

    def _sample_shapes(self, inputs: Sequence[Spec]) -> list[tuple[int, ...]]:
        return self.sample_shapes(inputs, [5] * len(inputs[::5]))

    def sample_shapes(
        self, inputs: Sequence[Spec], lengths: Sequence[int], other_tokens: int = 0
    ) -> list[tuple[int, ...]]:
        """The input shapes for two samples with streams of these `lengths`. The tables also cover `other_tokens`."""
        shapes = [tuple(spec.shape) for spec in inputs]
        shapes[::5] = [(2, length, shape[2]) for length, shape in zip(lengths, shapes[::5], strict=True)]
        tokens, table = sum(lengths) + other_tokens, shapes[3]
        leading = (2, tokens, table[2]) if len(table) == 4 else (tokens,)
        shapes[3] = shapes[4] = NO_TABLE if self.rope == "none" else (*leading, table[-1])
        return shapes

    @classmethod
    def flux_nodes(cls) -> list[Node]:
        stream = Spec("bf16", (None, None, FLUX_ROPE.width)), *[Spec("bf16", (FLUX_HEAD_DIM,))] * 2
        tables = (Spec("fp32", (None, FLUX_HEAD_DIM // 2)),) * 2
        return [(FLUX_ROPE, stream + tables + stream), (FLUX_ROPE, stream + tables)]

    def likely_mistakes(self, inputs: Sequence[Tensor], actual: Sequence[Tensor]) -> Iterator[Mistake]:
        if self.rope != "none":
            halves = "RoPE rotates the two halves of a head, not neighbouring channels"
            yield halves, replace(self, rope="half").reference(inputs)
        by_name = dict(zip(self.INPUTS, inputs, strict=False))
        for mistake, *pairs in _SWAPS:
            if all(name in by_name for pair in pairs for name in pair):
                swapped = by_name | {a: by_name[b] for pair in pairs for a, b in (pair, pair[::-1])}
                yield mistake, self.reference(list(swapped.values()))


FLUX_ROPE = FusedQKNormRope(num_heads=FLUX_HEADS, num_kv_heads=FLUX_HEADS, head_dim=FLUX_HEAD_DIM)


def fused_qk_norm_rope(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    txt_qkv: Tensor | None = None,
    txt_q_weight: Tensor | None = None,
    txt_k_weight: Tensor | None = None,
    *,
    num_heads: int,
    head_dim: int,
    num_kv_heads: int | None = None,
    eps: float = FusedQKNormRope.eps,
    norm: str = FusedQKNormRope.norm,
    rope: str = FusedQKNormRope.rope,
    precision: str | None = None,
    deterministic: bool | int = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split packed `[B, S, W]` projections into heads, and RMS-normalise and rotate Q and K.

    Returns q, k and v as `[B, S_txt + S, heads, head_dim]`, text tokens first, in the dtype of `qkv`.
    `cos` and `sin` are fp32 `[S_txt + S, P]` or `[B or 1, S_txt + S, heads or 1, P]`, and rotate the first 2P channels
    of each head. `norm` is `per_head` or `across_heads`. `rope` is `interleaved`, `half`, or `none`, which takes no
    tables. Raises `TrtAttnError` for a dtype, shape or attribute that the op does not take.
    The projections and the weights get gradients; `cos` and `sin` do not.
    """
    op = FusedQKNormRope(
        num_heads=torch_ops.constant(num_heads),
        head_dim=torch_ops.constant(head_dim),
        num_kv_heads=torch_ops.constant(num_heads if num_kv_heads is None else num_kv_heads),
        eps=torch_ops.constant(eps),
        norm=norm,
        rope=rope,
        precision=precision,
        deterministic=deterministic,
    )
    if rope == "none" and cos is None and sin is None and isinstance(qkv, Tensor):
        cos = sin = qkv.new_empty(NO_TABLE, dtype=torch.float32)
    qkv, txt_qkv = torch_ops.alike_under_autocast((qkv, txt_qkv), precision)
    weights = [_under_autocast(x, qkv) for x in (q_weight, k_weight, txt_q_weight, txt_k_weight)]
    q, k, v = torch_ops.call(op, (qkv, *weights[:2], cos, sin, txt_qkv, *weights[2:]))
    return q, k, v


def _under_autocast(weight: Any, qkv: Any) -> Any:
    """Widen a weight to fp32 if autocast gave `qkv` another dtype, such as fp16 in a bf16 model."""
    differs = isinstance(weight, Tensor) and isinstance(qkv, Tensor) and weight.dtype != qkv.dtype
    return weight.float() if differs and torch_ops.is_autocast(qkv) else weight
