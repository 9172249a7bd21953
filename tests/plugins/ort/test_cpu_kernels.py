"""The C++ kernels, through ONNX Runtime."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.cases import (
    ATTENTION_CASES,
    CASES,
    CPU_ONLY_CASES,
    LONG_CASES,
    assert_correct,
    attention,
    case_id,
    check,
    merge,
    rope,
)
from tests.gradients import GRADIENT_CASES, gradients
from trt_attn.ops.dtypes import TORCH, spec_of
from trt_attn.ops.nodes import single_node_model
from trt_attn.ops.torch_ops import call
from trt_attn.plugins.ort import session

DTYPES = st.sampled_from(["bf16", "fp16", "fp32"])


def run(op, inputs, threads=2):
    model = single_node_model(op, [spec_of(tensor) for tensor in inputs])
    return list(
        session.run(session.create_session(model, threads=threads), dict(zip(op.INPUTS, inputs, strict=False))).values()
    )


@pytest.fixture(params=["", "portable"], ids=["best", "portable"])
def each_build(request, monkeypatch):
    monkeypatch.setenv("TRT_ATTN_CPU_KERNELS", request.param)


@pytest.mark.parametrize("case", CASES + LONG_CASES + CPU_ONLY_CASES, ids=case_id)
def test_case(case, each_build):
    check(run, case)


@given(
    DTYPES,
    st.integers(0, 2),
    st.integers(0, 400),
    st.integers(0, 400),
    st.integers(1, 3),
    st.integers(8, 70),
    st.booleans(),
)
def test_any_attention_shape(dtype, batch, queries, keys, group, dim, causal):
    check(
        run,
        attention(
            dtype,
            batch=batch,
            queries=queries,
            keys=keys,
            heads=2 * group,
            kv_heads=2,
            dim=dim,
            causal=causal,
            partial=1,
        ),
    )


@given(
    DTYPES,
    st.integers(8, 40),
    st.none() | st.integers(0, 20),
    st.integers(1, 40),
    st.integers(0, 9),
    st.sampled_from(["half", "interleaved"]),
    st.sampled_from(["per_head", "across_heads"]),
)
def test_any_rope_shape(dtype, tokens, text, pairs, extra, style, norm):
    check(
        run,
        rope(dtype, tokens=tokens, text=text, heads=4, kv_heads=2, dim=2 * pairs, extra=extra, rope=style, norm=norm),
    )


@given(st.integers(1, 8), st.integers(0, 2), st.integers(9, 300), st.integers(1, 4), st.integers(1, 70), st.booleans())
def test_any_merge_shape(partials, batch, queries, heads, dim, skewed):
    check(
        run,
        merge("fp32", partials=partials, batch=batch, queries=queries, heads=heads, dim=dim, skewed=skewed, partial=1),
    )


@pytest.mark.parametrize(
    "case",
    [
        attention("fp32", batch=3, queries=600, keys=300, heads=2, deterministic=1),
        rope("fp32", batch=3, tokens=41, text=7, deterministic=1),
        merge("fp32", batch=3, queries=301, partials=3, dim=20, partial=1, deterministic=1),
    ],
    ids=case_id,
)
def test_bits_do_not_depend_on_batch_or_threads(case):
    inputs = case.inputs()
    last = [tensor[2:] if tensor.ndim >= 3 else tensor for tensor in inputs]
    for together, alone in zip(run(case.op, inputs, threads=4), run(case.op, last, threads=1), strict=True):
        assert torch.equal(together[2:], alone)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_every_16_bit_value_is_read_and_rounded_right(dtype, each_build):
    """With equal scores over two keys, the output is the mean of two values: exact, or a tie to round."""
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(TORCH[dtype])
    values = torch.where(values.isfinite() & (values.abs() > 1e38), 0, values)  # Their sum would overflow fp32.
    for other in (values, values.roll(1)):
        v = torch.stack([values, other]).view(1, 2, 512, 128)
        (out,) = run(attention().op, [torch.zeros_like(v[:, :1]), torch.zeros_like(v), v])
        torch.testing.assert_close(out, v.double().mean(1, keepdim=True).to(v.dtype), rtol=0, atol=0, equal_nan=True)


def test_nan_is_not_swallowed(each_build):
    case = attention("fp32")
    q, k, v = case.inputs()
    q[0, 4, 0, 9] = torch.nan
    assert run(case.op, [q, k, v])[0].isnan().all(-1).flatten().nonzero().tolist() == [[4]]


def test_a_row_masked_with_the_lowest_float_stays_uniform_as_in_pytorch():
    case = attention("fp32", mask=("fp32", (33, 47)))
    inputs = case.inputs()
    inputs[3][5] = torch.finfo(torch.float32).min
    outputs = run(case.op, inputs)
    assert_correct(case.op, inputs, outputs)
    torch.testing.assert_close(outputs[0][0, 5], inputs[2][0].mean(0))


@pytest.mark.skipif("avx512vl" not in Path("/proc/cpuinfo").read_text(), reason="needs AVX-512")
def test_avx512_gives_the_bits_of_avx2(monkeypatch):
    def outputs(build):
        monkeypatch.setenv("TRT_ATTN_CPU_KERNELS", build)
        forward = [x for case in ATTENTION_CASES for x in call(case.op, case.inputs())]
        return forward + [x for case in GRADIENT_CASES for x in gradients(case)]

    assert all(map(torch.equal, outputs("avx2"), outputs("avx512")))


def test_an_unknown_build_is_refused(monkeypatch):
    monkeypatch.setenv("TRT_ATTN_CPU_KERNELS", "sse9")
    with pytest.raises(Exception, match="TRT_ATTN_CPU_KERNELS is 'sse9'; on this CPU use one of: portable"):
        check(run, attention())
