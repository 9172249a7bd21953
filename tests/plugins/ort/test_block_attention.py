"""8-bit and sparse attention on the CPU, against their definitions in PyTorch."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.cases import assert_correct, attention
from tests.plugins.ort.test_cpu_kernels import each_build, run  # noqa: F401
from trt_attn import flash_attention
from trt_attn.ops import SparseAttention
from trt_attn.ops.accuracy import relative_error
from trt_attn.ops.torch_ops import call

EIGHT_BITS = st.sampled_from(["fp8", "int8"])
DTYPES = st.sampled_from(["bf16", "fp16", "fp32"])


def sparse_inputs(dtype="fp32", sparsity=(0.6, 0, 0), queries=900, keys=900, dim=16, batch=1, mask=None, group=1):
    """Neighbouring tokens are alike, as in an image, so that the blocks' means matter."""
    q, k, v = attention(dtype, batch=batch, queries=queries, keys=keys, heads=2 * group, kv_heads=2, dim=dim).inputs()
    q, k, v = (x + x[:, torch.arange(x.shape[1]) // 100].flip(-1) for x in (q, k, v))
    inputs = [q, k, v, torch.tensor(sparsity, dtype=torch.float32)]
    if mask is None:
        return inputs
    hidden = torch.zeros(batch, 1, 1, keys, dtype=torch.bool)
    hidden[0, ..., 100:300] = True
    additive = torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    additive[..., keys // 2] = 1.5
    return [*inputs, ~hidden if mask == "bool" else additive]


def assert_rounds_as_emulated(op, inputs):
    """Far nearer to the emulation than that is to the exact result, which fp32 or another rounding would not be."""
    for ours, emulated, exact in zip(call(op, inputs), op.emulate(inputs), op.reference(inputs), strict=True):
        assert torch.equal(ours.isneginf(), exact.isneginf())
        ours, emulated, exact = (x.nan_to_num(torch.nan, neginf=0) for x in (ours, emulated, exact))
        assert relative_error(ours, emulated) <= 0.1 * relative_error(emulated, exact) + 1e-5


@given(
    EIGHT_BITS,
    DTYPES,
    st.integers(20, 300),
    st.integers(0, 300),
    st.integers(8, 70),
    st.booleans(),
    st.sampled_from([None, "keys", "rows", "heads"]),
    st.sampled_from(["bool", "fp32"]),
)
def test_8_bits_round_as_the_emulation_does(precision, dtype, queries, keys, dim, causal, mask, mask_dtype):
    shapes = {"keys": (2, 1, 1, keys), "rows": (queries, keys), "heads": (1, 4, queries, keys)}
    sizes = {"batch": 2, "queries": queries, "keys": max(keys, 1), "heads": 4, "kv_heads": 2, "dim": dim}
    mask = (mask_dtype, shapes[mask]) if mask and keys else None
    case = attention(dtype, **sizes, mask=mask, skewed=True, causal=causal, partial=1, precision=precision)
    assert_rounds_as_emulated(case.op, case.inputs())


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_8_bits_ignore_hidden_keys_and_keep_a_visible_nan(precision, each_build):  # noqa: F811
    q, k, v = attention("fp32", queries=40, keys=200).inputs()
    mask = torch.arange(200) < 150
    clean = flash_attention(q, k, v, mask, precision=precision)
    k[:, 160], v[:, 170] = torch.nan, 1e30
    assert torch.equal(flash_attention(q, k, v, mask, precision=precision), clean)
    k[0, 3, 0, 5] = torch.nan
    assert flash_attention(q, k, v, mask, precision=precision).isnan().all()


@given(
    DTYPES,
    st.floats(0.125, 1, width=32),
    st.sampled_from([(0, 0), (0, 77), (500, 700), (0, 5000)]),
    st.none() | st.integers(1, 600),
    st.integers(1, 1200),
    st.integers(3, 20),
    st.sampled_from([None, "bool", "fp32"]),
    st.sampled_from([0.0, -0.3]),
)
def test_sparse_attention_follows_its_reference(dtype, share, text, queries, fewer_keys, dim, mask, scale):
    keys = 1201 - fewer_keys
    inputs = sparse_inputs(dtype, (share, *text), queries or keys, keys, dim, batch=2, mask=mask, group=2)
    op = SparseAttention(scale=scale, partial=1, precision="fp32")
    assert_correct(op, inputs, call(op, inputs))


@pytest.mark.parametrize("precision", ["fp32", "fp8", "int8"])
@pytest.mark.parametrize("shape", [{"mask": "bool"}, {"queries": 140, "keys": 17000, "dim": 6}], ids=["masked", "long"])
def test_sparsity_composes_with_8_bits_and_masks(precision, shape, each_build):  # noqa: F811
    """The long case has more means than one block holds."""
    op, inputs = SparseAttention(partial=1, precision=precision), sparse_inputs(**shape)
    assert op.skipped_share(inputs) > 0.25
    assert_correct(op, inputs, run(op, inputs))
    if precision != "fp32":
        assert_rounds_as_emulated(op, inputs)


@pytest.mark.parametrize("precision", ["bf16", "fp8", "int8"])
def test_no_sparsity_gives_the_dense_bits(precision):
    q, k, v, _, mask = sparse_inputs("bf16", mask="bool")
    dense = flash_attention(q, k, v, mask, precision=precision)
    assert torch.equal(flash_attention(q, k, v, mask, precision=precision, sparsity=torch.zeros(1)), dense)
    assert not torch.equal(flash_attention(q, k, v, mask, precision=precision, sparsity=0.5), dense)


def test_a_skipped_block_counts_only_through_its_means():
    """Keys of a block that keep its mean but would overflow any score change no tile that skips it."""
    op, inputs = SparseAttention(), sparse_inputs(queries=1024, keys=1024)
    block = slice(5 * 128, 6 * 128)
    inputs[1][:, block] = 0
    (before,) = call(op, inputs)
    inputs[1][:, block] = (2.0**120 * (-1) ** torch.arange(128))[:, None, None]
    (after,) = call(op, inputs)
    is_same = (before == after).unflatten(1, (8, 128)).all(4).all(2).mT
    assert is_same.any() and torch.equal(is_same, op.skipped_blocks(inputs)[..., 5])


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_sparse_bits_do_not_depend_on_batch_or_threads(precision):
    op, inputs = SparseAttention(precision=precision, deterministic=1), sparse_inputs("bf16", batch=9, mask="bool")
    first = [x[:1] if x.ndim == 4 else x for x in inputs]
    assert torch.equal(run(op, inputs, threads=4)[0][:1], run(op, first, threads=1)[0])


@pytest.mark.skipif("avx512vl" not in Path("/proc/cpuinfo").read_text(), reason="needs AVX-512")
@pytest.mark.parametrize("precision", ["fp32", "fp8", "int8"])
def test_avx512_gives_the_sparse_bits_of_avx2(precision, monkeypatch):
    def outputs(build):
        monkeypatch.setenv("TRT_ATTN_CPU_KERNELS", build)
        return call(SparseAttention(precision=precision, partial=1), sparse_inputs(dim=42, mask="fp32"))

    assert all(map(torch.equal, outputs("avx2"), outputs("avx512")))
