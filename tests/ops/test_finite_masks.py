"""Gradients under additive masks that hide keys with a large finite number, as transformers' do."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.finite_masks import HIDDEN, assert_like_pytorch, finite_mask_problem, output_and_gradients
from trt_attn import flash_attention


@pytest.mark.parametrize("build", ["", "portable"], ids=["best", "portable"])
@pytest.mark.parametrize(("dtype", "mask_dtype", "hidden"), HIDDEN)
def test_a_left_padded_causal_sample(dtype, mask_dtype, hidden, build, monkeypatch):
    monkeypatch.setenv("TRT_ATTN_CPU_KERNELS", build)
    problem = finite_mask_problem(dtype, mask_dtype, hidden)
    assert_like_pytorch(problem, output_and_gradients(flash_attention, *problem))


@given(st.sampled_from(HIDDEN), st.integers(20, 420), st.floats(0, 1), st.booleans())
def test_any_length_and_padding(hidden, tokens, share, key_mask):
    problem = finite_mask_problem(*hidden, tokens=tokens, padding=round(share * tokens), key_mask=key_mask)
    assert_like_pytorch(problem, output_and_gradients(flash_attention, *problem))


def test_each_query_of_a_wholly_hidden_sample_shares_its_gradient_evenly_among_the_values():
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 1, 8, 1, 16, generator=torch.manual_seed(0)))
    flash_attention(q, k, v, torch.full((8,), torch.finfo(torch.float32).min)).sum().backward()
    torch.testing.assert_close(v.grad, torch.ones_like(v))


def test_it_compiles():
    problem = finite_mask_problem("fp32", "fp32", "min")
    compiled = torch.compile(flash_attention, fullgraph=True, backend="aot_eager")
    assert_like_pytorch(problem, output_and_gradients(compiled, *problem))
