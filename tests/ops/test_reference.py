"""The reference agrees with independent code, and the tolerances reject the arithmetic that they are meant to."""

import pytest
import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from tests.cases import ATTENTION_CASES, attention, case_id, rope, verdicts


@pytest.mark.parametrize(
    "case", [each for each in ATTENTION_CASES if not (each.op.causal and len(each.specs) == 4)], ids=case_id
)
def test_attention_is_pytorchs(case):
    inputs = case.inputs()
    q, k, v, *mask = (x.double() if x.is_floating_point() else x for x in inputs)
    options = {"is_causal": bool(case.op.causal), "scale": case.op.scale or None, "enable_gqa": True}
    expected = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), *mask, **options)
    torch.testing.assert_close(case.op.reference(inputs)[0], expected.transpose(1, 2), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("style", "axis"), [("interleaved", -1), ("half", -2)])
def test_norm_and_rope_are_diffusers(style, axis):
    from diffusers.models.embeddings import apply_rotary_emb

    case = rope("fp32", text=3, rope=style)
    image, _, k_weight, cos, sin, text, _, txt_k_weight = inputs = case.inputs()
    streams = [(text, txt_k_weight), (image, k_weight)]
    k = torch.cat(
        [rms_norm(x.chunk(3, -1)[1].unflatten(-1, (3, 128)), [128], weight, 1e-6) for x, weight in streams], 1
    )
    tables = [x.repeat_interleave(2, 1) if style == "interleaved" else x.repeat(1, 2) for x in (cos, sin)]
    expected = apply_rotary_emb(k, tables, use_real_unbind_dim=axis, sequence_dim=1)
    torch.testing.assert_close(case.op.reference(inputs)[1].float(), expected)


def normed_q(inputs):
    return rms_norm(inputs[0].chunk(3, -1)[0].unflatten(-1, (-1, len(inputs[1]))), inputs[1].shape, inputs[1], 1e-6)


def test_rope_on_the_first_channels_is_minimax_h3s():
    from diffusers.models.transformers.transformer_minimax_h3 import _apply_rotary_emb

    case = rope("fp32", rope="half", rotated=96)
    inputs = case.inputs()
    expected = _apply_rotary_emb(normed_q(inputs), *(table.repeat(1, 2) for table in inputs[3:]))
    torch.testing.assert_close(case.op.reference(inputs)[0].float(), expected)


@pytest.mark.parametrize("style", ["interleaved", "half"])
def test_tables_for_each_sample_and_head_are_ltx2s(style):
    from diffusers.models.transformers.transformer_ltx2 import apply_interleaved_rotary_emb, apply_split_rotary_emb

    case = rope("fp32", norm="across_heads", rope=style, tables=(2, 3))
    inputs = case.inputs()
    q = normed_q(inputs).flatten(2)
    if style == "half":
        expected = apply_split_rotary_emb(q, [table.transpose(1, 2) for table in inputs[3:]])
    else:
        expected = apply_interleaved_rotary_emb(q, [table.flatten(2).repeat_interleave(2, 2) for table in inputs[3:]])
    torch.testing.assert_close(case.op.reference(inputs)[0].float().flatten(2), expected)


def test_no_rope_is_the_norm_alone():
    case = rope("fp32", rope="none")
    inputs = case.inputs()
    torch.testing.assert_close(case.op.reference(inputs)[0].float(), normed_q(inputs))


def blockwise(q, k, v, weights, sums):
    p = (q[0, :, 0].float() @ k[0, :, 0].float().T / 8).softmax(-1).to(weights).float()
    total = torch.zeros(len(p), 64, dtype=sums)
    for part, values in zip(p.split(64, 1), v[0, :, 0].float().split(64), strict=True):
        total += (part @ values).to(sums)
    return total.to(q.dtype).view(q.shape)


@pytest.mark.parametrize(
    ("dtype", "precision", "weights", "sums"),
    [
        ("fp32", None, torch.half, torch.float),
        ("bf16", "fp32", torch.bfloat16, torch.float),
        ("bf16", None, torch.bfloat16, torch.bfloat16),
    ],
)
def test_narrower_arithmetic_than_promised_fails(dtype, precision, weights, sums):
    case = attention(dtype, keys=16896, precision=precision)
    inputs = case.inputs()
    assert all(verdicts(case.op, inputs, [blockwise(*inputs, torch.float, torch.float)]))
    assert not any(verdicts(case.op, inputs, [blockwise(*inputs, weights, sums)]))


@pytest.mark.parametrize(
    "case", [attention(), attention(precision="fp32"), attention("fp32", partial=1), rope()], ids=case_id
)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_one_element_that_is_not_finite_fails(case, bad):
    inputs = case.inputs()
    outputs = [x.to(inputs[0].dtype).contiguous() for x in case.op.reference(inputs)]
    assert all(verdicts(case.op, inputs, outputs))
    for output in outputs:
        output.view(-1)[7] = bad
    assert not any(verdicts(case.op, inputs, outputs))
