"""The backward pass through PyTorch, on the CPU kernels."""

import re
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

from tests.cases import assert_correct, attention, case_id, rope
from tests.gradients import GRADIENT_CASES, assert_gradients_correct, backward_problem, gradients, in_pytorch, incoming
from tests.parallel.test_ring import PeakBytes
from trt_attn import TrtAttnError, flash_attention, fused_qk_norm_rope
from trt_attn.ops.accuracy import FP32_ERROR, relative_error
from trt_attn.ops.torch_ops import call, operator
from trt_attn.tools.bench import training

DTYPES = st.sampled_from(["bf16", "fp16", "fp32"])
LONG = [
    attention("fp32", dim=128, queries=900, keys=1000, skewed=True),
    attention("fp32", dim=32, queries=1000, keys=900, causal=1),
    attention("fp32", dim=32, queries=16896, keys=40),
    attention(dim=128, queries=32, keys=16896, skewed=True),
    rope("fp32", tokens=3000, text=77, heads=2, dim=32),
]


@pytest.mark.parametrize("build", ["", "portable"], ids=["best", "portable"])
@pytest.mark.parametrize("case", [*GRADIENT_CASES, *LONG, attention("fp16", dim=7), rope(dim=6)], ids=case_id)
def test_the_error_is_within_twice_pytorchs(case, build, monkeypatch):
    monkeypatch.setenv("TRT_ATTN_CPU_KERNELS", build)
    assert_gradients_correct(case, gradients(case))


@given(
    DTYPES,
    st.integers(4, 300),
    st.integers(4, 400),
    st.integers(1, 3),
    st.integers(8, 70),
    st.booleans(),
    st.sampled_from([None, "bool", "additive"]),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_any_attention_shape(dtype, queries, keys, group, dim, causal, kind, broadcast):
    shape = tuple(1 if one else size for one, size in zip(broadcast, (2, 2 * group, queries, keys), strict=True))
    mask = kind and (kind.replace("additive", dtype), shape)
    sizes = {"queries": queries, "keys": keys, "heads": 2 * group, "kv_heads": 2, "dim": dim}
    case = attention(dtype, batch=2, causal=causal, mask=mask, **sizes)
    assert_gradients_correct(case, gradients(case), floor=FP32_ERROR)


@given(
    DTYPES,
    st.integers(4, 40),
    st.none() | st.integers(4, 20),
    st.integers(4, 40),
    st.integers(0, 9),
    st.sampled_from(["half", "interleaved"]),
    st.sampled_from(["per_head", "across_heads"]),
)
def test_any_rope_shape(dtype, tokens, text, pairs, extra, style, norm):
    case = rope(dtype, tokens=tokens, text=text, heads=4, kv_heads=2, dim=2 * pairs, extra=extra, rope=style, norm=norm)
    assert_gradients_correct(case, gradients(case), floor=FP32_ERROR)


@pytest.mark.parametrize("case", [attention(queries=0), attention(keys=0), attention(batch=0)], ids=case_id)
def test_attention_over_nothing_has_zero_gradients(case):
    assert not any(x.any() for x in gradients(case))


def test_a_stream_with_no_tokens_has_zero_gradients():
    found = gradients(rope(text=0))
    assert all(x.any() for x in found[:3]) and not any(x.any() for x in found[3:])


def test_hidden_keys_and_rows_with_no_visible_key_get_exact_zeros():
    q, k, v = (x.requires_grad_() for x in attention().inputs())
    mask = torch.ones(33, 47, dtype=torch.bool)
    mask[4], mask[:, 9] = False, False
    flash_attention(q, k, v, mask).sum().backward()
    assert [(~x.grad.any(-1)).flatten().nonzero().tolist() for x in (q, k, v)] == [[[4]], [[9]], [[9]]]


@pytest.mark.parametrize("case", GRADIENT_CASES, ids=case_id)
def test_training_has_the_forward_bits_of_inference(case):
    inputs = case.inputs()
    expected = call(case.op, inputs)
    inputs[0].requires_grad_()
    assert all(map(torch.equal, call(case.op, inputs), expected))


@pytest.mark.parametrize("causal", [0, 1])
def test_attention_bits_do_not_depend_on_batch_place_or_threads(causal):
    """With one thread a task takes a whole head, and with many a part of dQ, or of dK and dV."""
    op, inputs = backward_problem(attention("fp32", batch=3, heads=2, kv_heads=1, queries=900, keys=800, causal=causal))
    with mock.patch.object(torch, "get_num_threads", lambda: 1):
        together = call(op, inputs)
    assert_correct(op, inputs, together)
    for threads in (1, 2, 7):
        with mock.patch.object(torch, "get_num_threads", lambda count=threads: count):
            alone = call(op, [x[1:2] for x in inputs])
        assert all(torch.equal(x[1:2], y) for x, y in zip(together, alone, strict=True))


def test_norm_and_rope_bits_do_not_depend_on_threads_nor_a_samples_on_the_batch():
    case = rope("fp32", batch=3, tokens=700, text=30)
    with mock.patch.object(torch, "get_num_threads", lambda: 1):
        together = gradients(case)
    with mock.patch.object(torch, "get_num_threads", lambda: 5):
        assert all(map(torch.equal, gradients(case), together))
    last = [x[2:].requires_grad_() if x.ndim == 3 else x for x in case.inputs()]
    alone = torch.autograd.grad(call(case.op, last), last[::5], [x[2:] for x in incoming(case)])
    assert all(torch.equal(x[2:], y) for x, y in zip(together[::3], alone, strict=True))


def test_memory_is_linear_in_the_sequence():
    q, k, v = (x.requires_grad_() for x in attention("fp32", queries=2048, keys=2048, dim=16).inputs())
    with PeakBytes(q, k, v) as mode:
        flash_attention(q, k, v, causal=True).sum().backward()
    assert 4 * q.nbytes <= mode.peak <= 6 * q.nbytes  # The scores would take 128 times.


@pytest.mark.parametrize(
    "case", [attention(heads=2, kv_heads=1, causal=1, mask=("bool", (33, 47))), rope(text=2, extra=8)], ids=case_id
)
def test_opcheck(case):
    inputs = case.inputs()
    for x in inputs[:3] + inputs[5:]:
        x.requires_grad_()
    results = torch.library.opcheck(operator(type(case.op)), tuple(inputs), case.op.checked(case.specs).attributes())
    assert set(results.values()) == {"SUCCESS"}


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.norms = torch.nn.Linear(16, 96), torch.nn.Parameter(torch.randn(2, 16))
        self.x, self.angles = torch.randn(2, 21, 16), torch.randn(21, 8)

    def forward(self, x):
        tables = self.angles.cos(), self.angles.sin()
        return flash_attention(*fused_qk_norm_rope(self.qkv(x), *self.norms, *tables, num_heads=2, head_dim=16))

    def gradients(self, run):
        return torch.autograd.grad(run(self.x).float().square().sum(), list(self.parameters()))


def test_torch_compile_and_gradient_checkpointing_give_the_same_bits():
    block = Block()
    expected = block.gradients(block)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for run in (compiled, lambda x: checkpoint(block, x, use_reentrant=False)):
        assert all(map(torch.equal, block.gradients(run), expected))
    checkpoint(block, block.x.requires_grad_(), use_reentrant=True).square().sum().backward()
    assert all(torch.equal(x.grad, y) for x, y in zip(block.parameters(), expected, strict=True))


@pytest.mark.parametrize("weights", [torch.float32, torch.float16], ids=str)
def test_under_autocast(weights):
    block = Block()
    expected = block.gradients(block)
    found = block.to(weights).gradients(torch.autocast("cpu", torch.bfloat16)(block))
    for x, y in zip(found, expected, strict=True):
        assert x.dtype == weights and 1e-3 < (x - y).norm() / y.norm() < 3e-2


def test_autocast_casts_only_inputs_that_differ_and_keeps_the_precision():
    q, k, v = attention("fp32").inputs()
    with torch.autocast("cpu", torch.bfloat16):
        outs = flash_attention(q, k, v), *(flash_attention(q, k, v.bfloat16(), precision=x) for x in (None, "fp32"))
    assert [x.dtype for x in outs] == [torch.float32, torch.bfloat16, torch.float32]


@pytest.mark.parametrize(
    ("case", "index", "message"),
    [
        (attention(precision="fp8"), 0, "no gradient with precision=fp8"),
        (attention(partial=1), 1, "no gradient with partial=1"),
        (attention(mask=("fp32", (47,))), 3, "no gradient for mask, which requires one; pass mask.detach()"),
        (rope(), 4, "no gradient for sin"),
    ],
    ids=case_id,
)
def test_what_has_no_gradient_is_refused_by_name_and_only_in_the_backward_pass(case, index, message):
    inputs = case.inputs()
    inputs[index].requires_grad_()
    outputs = call(case.op, inputs)
    assert_correct(case.op, case.inputs(), [x.detach() for x in outputs])
    with pytest.raises(TrtAttnError, match=re.escape(message)):
        outputs[0].sum().backward()


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_benchmark_times_the_same_gradients_and_restores_pytorchs_switch(deterministic):
    torch.manual_seed(0)
    ours = training.ours(9, torch.float32, "cpu")
    torch.manual_seed(0)
    theirs = training.pytorchs(9, torch.float32, "cpu", SDPBackend.FLASH_ATTENTION, deterministic)
    theirs._d_out, seen = ours._d_out.transpose(1, 2), []
    theirs.inputs[0].requires_grad_().register_hook(lambda _: seen.append(torch.are_deterministic_algorithms_enabled()))
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close([x.transpose(1, 2) for x in theirs.backward()], list(ours.both_passes()))
    assert (seen, torch.are_deterministic_algorithms_enabled()) == ([deterministic] * 2, False)


@pytest.mark.parametrize("case", [attention("fp32"), rope("fp32")], ids=case_id)
def test_a_forward_mode_derivative_is_refused(case):
    first, *rest = case.inputs()
    with pytest.raises(TrtAttnError, match=f"{case.op.name} has no forward-mode derivative"):
        torch.func.jvp(lambda x: call(case.op, [x, *rest]), (first,), (first,))


def test_strided_expanded_and_shared_inputs():
    def found(forward, dtype):
        generator = torch.Generator().manual_seed(0)
        x, y = (torch.randn(n, n, 40, 16, generator=generator).to(dtype).requires_grad_() for n in (2, 1))
        inputs = [x.transpose(1, 2), y.transpose(1, 2).expand(2, -1, 2, -1), x.transpose(1, 2)]
        return torch.autograd.grad(forward(attention().op, inputs)[0].mean(1).square().sum(), (x, y))

    assert max(map(relative_error, found(call, torch.float32), found(in_pytorch, torch.float64))) <= FP32_ERROR


def test_a_second_derivative_is_refused():
    q, k, v = attention("fp32").inputs()
    (dq,) = torch.autograd.grad(flash_attention(q.requires_grad_(), k, v).sum(), q, create_graph=True)
    with pytest.raises(TrtAttnError, match="no second derivative"):
        dq.sum().backward()


@pytest.mark.parametrize(("index", "message"), [(3, "d_out has shape"), (4, "lse has shape"), (5, "delta has shape")])
def test_the_backward_operator_checks_what_its_kernel_will_read(index, message):
    op, inputs = backward_problem(attention())
    inputs[index] = inputs[index][..., 1:]
    with pytest.raises(TrtAttnError, match=message):
        operator(type(op))(*inputs, **op.attributes() | {"precision": "bf16"})
