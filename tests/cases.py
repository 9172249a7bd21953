"""The tables of good and bad cases that every backend runs."""

from dataclasses import dataclass, replace

import torch

from trt_attn.ops import AttentionMerge, FlashAttention, FusedQKNormRope, SparseAttention, dtypes
from trt_attn.ops.contract import Spec
from trt_attn.ops.norm_rope_attention import NormRopeAttention
from trt_attn.ops.sparse_attention import SPARSITY


@dataclass(frozen=True)
class Case:
    op: object
    specs: tuple
    skewed: bool = False
    sparsity: tuple = ()

    @property
    def id(self):
        defaults = {"scale": 0, "norm": "per_head", "rope": "interleaved"}
        shown = {name: value for name, value in self.op.attributes().items() if value and defaults.get(name) != value}
        tensors = self.specs[:2] + self.specs[3:] if isinstance(self.op, FlashAttention) else self.specs[::5]
        if isinstance(self.op, AttentionMerge):
            tensors, shown = tensors[:1], {"of": len(self.specs) // 2, **shown}
        elif "rope" in self.op.attributes() and self.specs[3].shape[1:] != (self.op.head_dim // 2,):
            tensors += self.specs[3:4]
        words = [self.op.name, *(f"{dtype}_{'x'.join(map(str, shape))}" for dtype, shape in tensors)]
        words += [
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}" for name, value in shown.items()
        ]
        return "-".join(words + ["skewed"] * self.skewed + list(map(str, self.sparsity)))

    def inputs(self, seed=0):
        generator = torch.Generator().manual_seed(seed)
        tensors = [torch.randn(shape, generator=generator) for _, shape in self.specs]
        prepare = {FlashAttention: _attention_inputs, FusedQKNormRope: _rope_inputs, AttentionMerge: _merge_inputs}
        prepare |= {NormRopeAttention: _rope_inputs, SparseAttention: _sparse_inputs}
        tensors = prepare[type(self.op)](self, *tensors)
        return [tensor.to(dtypes.TORCH[dtype]) for tensor, (dtype, _) in zip(tensors, self.specs, strict=True)]


def _attention_inputs(case, q, k, v, *masks):
    if case.skewed:  # Outlier channels, a few dominant keys, and V with a mean.
        q[..., 3::29] *= 4
        k[..., 3::29] += 3
        k[:, 2::97] *= 2.5
        v += 3
    for mask in masks:
        hidden = mask < -0.5
        if mask.ndim >= 2 and mask.shape[-2] > 2:
            hidden[..., 1, :] = True  # A row with no visible key.
            hidden[..., 2, : mask.shape[-1] * 3 // 4] = True  # One whose first tiles are all hidden.
        masks = [~hidden if case.specs[3].dtype == "bool" else mask.masked_fill(hidden, -torch.inf)]
    return [q, k, v, *masks]


def _sparse_inputs(case, q, k, v, _, *masks):
    """Blocks differ in their means, as in a video. A mask hides the second block and a part of the third."""
    q, k, v = (x + x[:, ::128].roll(1, -1).repeat_interleave(128, 1)[:, : x.shape[1]] / 2 for x in (q, k, v))
    for mask in masks:
        mask[...] = 0
        mask[..., 128:300] = -torch.inf
        masks = [mask == 0 if case.specs[4].dtype == "bool" else mask]
    return [q, k, v, torch.tensor(case.sparsity, dtype=torch.float32), *masks]


def _rope_inputs(case, qkv, q_weight, k_weight, angles, _, *text):
    if case.skewed:
        qkv[..., 5::31] *= 300  # Their squares overflow fp16.
        qkv[:, ::3] *= 1e-4  # Here eps matters.
    return [qkv, q_weight, k_weight, (3 * angles).cos(), (3 * angles).sin(), *text]


def _merge_inputs(case, *tensors):
    for index, (out, lse) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        if case.skewed:
            out += 3
            lse[..., 1::3] *= 200  # Their exponentials overflow, or are all zero.
            lse[..., 2::3] += 5000
            for row in (0, index + 1):  # No partial sees the first row, and each misses one more.
                out[:, row], lse[..., row] = torch.nan, -torch.inf
    return tensors


def merge(out_dtype="bf16", *, partials=2, batch=2, queries=11, heads=3, dim=64, skewed=False, **attributes):
    pair = Spec("fp32", (batch, queries, heads, dim)), Spec("fp32", (batch, heads, queries))
    return Case(AttentionMerge(out_dtype=out_dtype, **attributes), pair * partials, skewed)


def attention(
    dtype="bf16", *, batch=1, queries=33, keys=47, heads=1, kv_heads=None, dim=64, mask=None, skewed=False, **attributes
):
    kv = Spec(dtype, (batch, keys, kv_heads or heads, dim))
    specs = (Spec(dtype, (batch, queries, heads, dim)), kv, kv, *([Spec(*mask)] if mask else []))
    return Case(FlashAttention(**attributes), specs, skewed)


def sparse(case, share=0.5, text=(0, 0)):
    """A case of `attention`, made sparse."""
    specs = (*case.specs[:3], SPARSITY, *case.specs[3:])
    return Case(SparseAttention(**case.op.attributes()), specs, sparsity=(share, *text))


def rope(
    dtype="bf16",
    *,
    batch=2,
    tokens=5,
    text=None,
    heads=3,
    kv_heads=None,
    dim=128,
    extra=0,
    weights=None,
    rotated=None,
    tables=None,
    skewed=False,
    **attributes,
):
    """`rotated` counts the channels that rotate. `tables` gives 4D tables their sizes for samples and heads."""
    op = FusedQKNormRope(num_heads=heads, num_kv_heads=kv_heads or heads, head_dim=dim, **attributes)
    sizes = [dim * (count if op.norm == "across_heads" else 1) for count in op.head_counts[:2]]
    norms = [Spec(weights or dtype, (size,)) for size in sizes]
    rows, pairs = tokens + (text or 0), (rotated or dim) // 2
    shape = (tables[0], rows, tables[1], pairs) if tables else (rows, pairs)
    table = Spec("fp32", (1, 1) if op.rope == "none" else shape)
    second = [] if text is None else [Spec(dtype, (batch, text, op.width)), *norms]
    return Case(op, (Spec(dtype, (batch, tokens, op.width + extra)), *norms, table, table, *second), skewed)


def pair(case, **attributes):
    """A case of `rope` and the attention of its outputs, as one op."""
    return replace(case, op=NormRopeAttention.of(case.op, FlashAttention(**attributes)))


def rope_of_models(batch, tokens, heads):
    """By model, the forms of the op that FLUX does not use."""
    shape = {"batch": batch, "tokens": tokens, "heads": heads}
    return {
        "MiniMax-H3": rope(rope="half", rotated=96, **shape),
        "LTX-2": rope(rope="half", norm="across_heads", tables=(batch, heads), **shape),
        "Z-Image": rope(tables=(batch, 1), **shape),
        "Stable Diffusion 3.5": rope(rope="none", dim=64, text=tokens // 8, **shape),
    }


ATTENTION_CASES = [
    *(
        attention(dtype, dim=dim, queries=130, keys=131, skewed=dim == 128)
        for dtype in ("bf16", "fp16")
        for dim in (64, 128)
    ),
    attention("fp32", dim=128, queries=70, keys=131, skewed=True),
    attention(batch=2, heads=3, dim=128),
    attention(queries=1, keys=1),
    attention(queries=20, keys=700, scale=1.0),  # The row max keeps rising.
    attention(queries=128, keys=128),
    attention(queries=5, keys=0),
    attention(scale=0.3),
    attention("fp16", scale=-0.2, skewed=True),
    attention(deterministic=1, dim=128, keys=200),
    attention(deterministic=1, dim=256),
    attention(batch=2, heads=6, kv_heads=2, dim=32),
    *(attention("bf16", dim=dim) for dim in (40, 72, 160, 248, 512)),
    *(attention("fp32", dim=dim, queries=20) for dim in (32, 88, 256, 512)),
    *(attention(dtype, dim=128, keys=300, precision="fp32", skewed=True) for dtype in ("bf16", "fp16")),
    *(attention("fp16", dim=dim, precision="fp32") for dim in (40, 200, 512)),
    attention(queries=300, keys=300, causal=1),
    attention("fp32", queries=70, keys=150, causal=1),
    attention("fp16", queries=150, keys=70, causal=1, partial=1),
    attention(partial=1, heads=2, batch=2, precision="fp32", skewed=True),
    attention(partial=1, queries=3, keys=0),
    attention(keys=300, mask=("bool", (33, 300))),
    attention(batch=2, heads=2, dim=128, mask=("bf16", (2, 1, 33, 47)), partial=1),
    attention("fp16", batch=2, heads=2, mask=("fp32", (2, 1, 1, 47))),
    attention("fp32", heads=4, kv_heads=2, keys=150, mask=("fp32", (4, 33, 150)), causal=1, partial=1),
    attention(mask=("bool", (33, 1))),
]

# 16,896 keys are FLUX at 2048 px.
LONG_CASES = [
    attention("bf16", dim=128, queries=32, keys=16896, skewed=True),
    attention("fp16", dim=64, queries=32, keys=16896),
    attention("bf16", dim=128, queries=32, keys=16896, skewed=True, precision="fp32"),
    attention("fp16", dim=64, queries=32, keys=16896, skewed=True, precision="fp32"),
    attention("fp32", dim=32, queries=32, keys=16896, skewed=True),
]

ROPE_CASES = [
    *(rope(dtype, text=text, skewed=bool(text)) for dtype in ("bf16", "fp16", "fp32") for text in (None, 3)),
    rope(heads=24, text=2, tokens=2),
    rope(heads=37, tokens=2, dim=64, deterministic=1),
    rope(heads=1, dim=32, precision="fp32"),
    rope(text=0),
    rope(text=4, tokens=0),
    rope(heads=6, kv_heads=2, dim=72, text=1),
    rope(extra=768, text=2),
    rope("fp16", extra=3),
    rope("fp32", extra=2, dim=256),
    rope(weights="fp32", text=2, eps=1e-2),
    rope(rope="half", text=2),
    rope("fp32", rope="half", dim=40),
    rope(norm="across_heads", heads=12, kv_heads=3, text=2, weights="fp32", skewed=True),
    rope("fp16", norm="across_heads", rope="half", dim=24, extra=4),
    rope(rope="half", rotated=96),  # MiniMax-H3
    rope("fp32", heads=4, kv_heads=2, dim=72, rotated=24, text=2, tables=(2, 1)),
    rope("fp16", rope="half", dim=40, rotated=8, tables=(1, 3), extra=1),
    rope(tables=(2, 1), skewed=True),  # Z-Image
    rope(norm="across_heads", rope="half", heads=9, dim=64, tables=(2, 9)),  # LTX-2
    rope(rope="none", dim=64, text=3, skewed=True),  # Stable Diffusion 3.5
    rope("fp32", rope="none", norm="across_heads", heads=4, kv_heads=1, dim=24),
]

FP8_CASES = [
    attention(dim=128, queries=130, keys=300, precision="fp8"),
    attention("fp16", keys=300, precision="fp8", skewed=True),
    attention(batch=2, heads=4, kv_heads=2, dim=40, precision="fp8", scale=-0.2),
    attention("fp16", dim=200, keys=130, precision="fp8"),
    attention(queries=270, keys=270, precision="fp8", causal=1, partial=1),
    attention(dim=128, keys=300, precision="fp8", mask=("bf16", (33, 300)), partial=1),
    attention(keys=300, precision="fp8", mask=("bool", (33, 300))),
    attention(queries=3, keys=0, precision="fp8"),
]

INT8_CASES = [
    attention(heads=4, kv_heads=2, queries=20, keys=150, precision="int8", mask=("bool", (4, 20, 150)), partial=1),
    attention("fp16", batch=2, dim=40, queries=70, keys=140, precision="int8", scale=-0.2, causal=1, skewed=True),
    attention(dim=200, queries=5, keys=130, precision="int8", mask=("bf16", (130,))),
    attention(queries=3, keys=0, precision="int8", partial=1),
]

SPARSE_CASES = [
    sparse(attention(heads=2, kv_heads=1, queries=385, keys=530, partial=1, scale=-0.1), 0.5, (400, 410)),
    sparse(attention("fp16", batch=2, keys=700, precision="fp8", partial=1, mask=("fp16", (2, 1, 1, 700)))),
    sparse(attention(dim=200, queries=5, keys=530, precision="int8")),
    sparse(attention("fp32", dim=40, queries=5, keys=530, mask=("fp32", (530,)))),
    sparse(attention(heads=2, kv_heads=1, queries=3, keys=0, partial=1, scale=-0.1)),
]

MERGE_CASES = [
    *(merge(dtype, skewed=True) for dtype in ("bf16", "fp16", "fp32")),
    merge("fp32", partials=3, partial=1, skewed=True),
    merge(partials=1, skewed=True),
    merge(partials=8, heads=1, dim=40, skewed=True),
    merge(batch=1, queries=2, heads=24, dim=128, deterministic=1),
    merge("fp16", heads=1, dim=512, precision="fp8"),
    merge(queries=0),
]

CASES = ATTENTION_CASES + ROPE_CASES + FP8_CASES + INT8_CASES + MERGE_CASES
# The contract allows any head size, and so do the CPU kernels.
CPU_ONLY_CASES = [
    attention("fp16", dim=7, heads=2),
    attention("fp32", dim=1),
    rope(dim=6),
    rope("fp16", dim=2, rope="half"),
    rope(dim=64, rotated=6, tables=(2, 3)),
    rope("fp16", dim=64, rotated=2, rope="half"),
    merge("fp16", dim=7, queries=40, skewed=True),
]


def _changes(case, **values):
    return [(case, replace(case, op=replace(case.op, **{name: value}))) for name, value in values.items()]


# A case, and the same with one attribute changed. Each change gives other bits, or other shapes.
CHANGED_CASES = [
    *_changes(attention(), scale=0.3, causal=1, partial=1, precision="fp32"),
    *_changes(attention(), precision="fp8"),
    *_changes(rope(heads=2, dim=64), eps=0.5, rope="half", num_heads=1, num_kv_heads=1),
    (rope(heads=2, dim=64), rope(heads=2, dim=32, extra=192)),
    (rope(), rope(norm="across_heads")),
    (rope(), rope(rope="none")),
    (rope(), rope(rotated=96, tables=(2, 3))),
    *_changes(merge("fp32"), out_dtype="bf16", partial=1),
    *_changes(merge(), out_dtype="fp16"),
]


def assert_change_arrives(run, case, changed):
    """`run(case)` gives a launcher's outputs for an ONNX node of that case."""
    before, after = run(case), run(changed)
    assert_correct(changed.op, changed.inputs(), after)
    assert len(before) != len(after) or any(
        a.shape != b.shape or a.dtype != b.dtype or not torch.equal(a, b) for a, b in zip(before, after, strict=False)
    )


def _broken(case, changes=(), **attributes):
    specs = dict(enumerate(case.specs)) | dict(changes)
    return (
        case.op.name,
        case.op.checked(case.specs).attributes() | attributes,
        [Spec(*spec) for spec in specs.values() if spec],
    )


# (op type, attributes, inputs), and what the error must say.
BAD_CASES = [
    (_broken(attention(), {0: ("fp32", (1, 33, 1, 64))}), "are fp32, bf16 and bf16; cast them to one dtype"),
    (_broken(attention(), {2: ("fp16", (1, 47, 1, 64))}), "are bf16, bf16 and fp16"),
    (_broken(attention(), {0: ("bool", (1, 33, 1, 64))}), "q is bool"),
    (_broken(attention(), precision="tf32"), "Unknown precision 'tf32'; use one of: bf16, fp16, fp32, fp8"),
    (_broken(attention(), precision=""), "Unknown precision ''"),
    (_broken(attention(), precision="fp16"), "precision fp16 does not suit bf16"),
    (_broken(attention("fp32"), precision="bf16"), "precision bf16 does not suit fp32"),
    (_broken(attention(), deterministic=2), "deterministic is 2; use 0 or 1"),
    (_broken(attention(), causal=-1), "causal is -1"),
    (_broken(attention(), scale=float("nan")), "scale is nan"),
    (_broken(attention(), {0: ("bf16", (33, 1, 64))}), "q has shape [33, 1, 64]"),
    (_broken(attention(), {1: ("bf16", (1, 47, 1, 32))}), "k has shape [1, 47, 1, 32]"),
    (_broken(attention(), {1: ("bf16", (2, 47, 1, 64))}), "k has shape [2, 47, 1, 64]"),
    (_broken(attention(), {2: ("bf16", (1, 46, 1, 64))}), "v has shape [1, 46, 1, 64], expected [1, 47, 1, 64]"),
    (_broken(attention(heads=2), {0: ("bf16", (1, 33, 3, 64))}), "3 heads, expected a multiple of k's 2"),
    (_broken(attention(), dict.fromkeys((1, 2), ("bf16", (1, 47, 0, 64)))), "must be positive"),
    (_broken(attention(), {3: ("bool", (33, 46))}), "mask has shape [33, 46], expected one that broadcasts"),
    (_broken(attention(), {3: ("bool", (1, 1, 1, 33, 47))}), "mask has shape [1, 1, 1, 33, 47]"),
    (_broken(rope(), num_heads=0), "num_heads is 0"),
    (_broken(rope(), num_kv_heads=2**40), "num_kv_heads is 1099511627776"),
    (_broken(rope(), head_dim=127), "head_dim is 127"),
    (_broken(rope(), eps=-1.0), "eps is -1"),
    (_broken(rope(), norm="layer"), "Unknown norm 'layer'"),
    (_broken(rope(), rope="neox"), "Unknown rope 'neox'"),
    (_broken(rope(), num_heads=4), "qkv has 1152 columns, expected at least 1280"),
    (_broken(rope(), norm="across_heads"), "q_weight has shape [128], expected [384]"),
    (_broken(rope(), {2: ("fp16", (128,))}), "k_weight is fp16; cast it to bf16 or fp32"),
    (_broken(rope(), {3: ("bf16", (5, 64))}), "cos is bf16; cast it to fp32"),
    (_broken(rope(), {4: ("fp32", (5, 128))}), "sin has shape [5, 128], expected [5, 64]"),
    (_broken(rope(text=2), {3: ("fp32", (5, 64))}), "cos has shape [5, 64], expected [7, 64]"),
    (_broken(rope(), {3: ("fp32", (5, 65))}), "cos has shape [5, 65], expected [5, 64]"),
    (_broken(rope(), {3: ("fp32", (5, 0))}), "cos has shape [5, 0], expected [5, 64]"),
    (_broken(rope(), {3: ("fp32", (2, 5, 64))}), "cos has shape [2, 5, 64], expected [5, 64]"),
    (_broken(rope(rotated=96), {4: ("fp32", (5, 64))}), "sin has shape [5, 64], expected [5, 48]"),
    (_broken(rope(), {3: ("fp32", (3, 5, 1, 64))}), "cos has shape [3, 5, 1, 64], expected [2, 5, 1, 64]"),
    (_broken(rope(), {3: ("fp32", (2, 3, 5, 64))}), "cos has shape [2, 3, 5, 64], expected [2, 5, 3, 64]"),
    (_broken(rope(tables=(2, 3)), {4: ("fp32", (1, 5, 3, 64))}), "sin has shape [1, 5, 3, 64], expected [2, 5, 3, 64]"),
    (_broken(rope(tables=(1, 3)), num_kv_heads=1), "cos has angles for 3 heads, but Q and K differ"),
    (_broken(rope(), rope="none"), "cos has shape [5, 64], expected [1, 1]"),
    (_broken(rope(text=2), {5: ("fp16", (2, 2, 1152))}), "txt_qkv is fp16"),
    (_broken(rope(text=2), {5: ("bf16", (1, 2, 1152))}), "txt_qkv has shape [1, 2, 1152]"),
    (_broken(rope(text=2), {7: None}), "got 7 inputs; pass 5 or 8"),
    (_broken(merge(), {2: ("bf16", (2, 11, 3, 64))}), "out_1 is bf16, expected fp32; take it from attention"),
    (_broken(merge(), {1: ("fp16", (2, 3, 11))}), "lse_0 is fp16, expected fp32"),
    (_broken(merge(), {0: ("fp32", (11, 3, 64))}), "out_0 has shape [11, 3, 64]"),
    (_broken(merge(), {2: ("fp32", (2, 12, 3, 64))}), "out_1 has shape [2, 12, 3, 64], expected [2, 11, 3, 64]"),
    (_broken(merge(), {3: ("fp32", (2, 11, 3))}), "lse_1 has shape [2, 11, 3], expected [2, 3, 11]"),
    (_broken(merge(), {0: ("fp32", (2, 11, 3, 0))}), "must be positive"),
    (_broken(merge(), {3: None}), "got 3 inputs; pass 1 to 8 pairs of out and lse"),
    (_broken(merge(), out_dtype="fp8"), "Unknown out_dtype 'fp8'; use one of: bf16, fp16, fp32"),
    (_broken(merge(), partial=1), "out_dtype is bf16, but a partial is fp32"),
    (_broken(merge(), precision="bf16"), "precision bf16 does not suit fp32"),
]

# `flash_attention` makes the sparsity input itself, so only a graph can get it wrong.
BAD_SPARSE_CASES = [
    (_broken(sparse(attention()), causal=1), "sparse attention cannot be causal"),
    (_broken(sparse(attention()), {3: ("fp32", (1,))}), "sparsity has shape [1], expected [3]"),
    (_broken(sparse(attention()), {3: ("fp16", (3,))}), "sparsity is fp16; cast it to fp32"),
    (_broken(sparse(attention()), {4: ("bool", (33, 47))}), "expected one for all heads and queries"),
    (_broken(sparse(attention(dim=1)), dict.fromkeys((1, 2), ("bf16", (1, 2**20 + 1, 1, 1)))), "at most 1048576"),
]


def case_id(value):
    return value.id if isinstance(value, Case) else None


def zeros(specs):
    return [torch.zeros(shape, dtype=dtypes.TORCH[dtype]) for dtype, shape in specs]


def nan_outputs(op, inputs, device="cpu"):
    specs = op.outputs([dtypes.spec_of(tensor) for tensor in inputs])
    return [torch.full(shape, torch.nan, dtype=dtypes.TORCH[dtype], device=device) for dtype, shape in specs]


def verdicts(op, inputs, outputs):
    expected = op.outputs([dtypes.spec_of(tensor) for tensor in inputs])
    assert [dtypes.spec_of(tensor) for tensor in outputs] == expected
    return [check(output) for check, output in zip(op.tolerance_checks(inputs), outputs, strict=True)]


def assert_correct(op, inputs, outputs):
    results = verdicts(op, inputs, outputs)
    assert all(results), results


def check(run, case):
    """`run(op, inputs)` gives a backend's outputs."""
    inputs = case.inputs()
    assert_correct(case.op, inputs, run(case.op, inputs))
