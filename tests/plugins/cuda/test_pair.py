"""QK-norm + RoPE and attention as one: right against float64, and the same bits as the two ops."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.cases import assert_correct, rope
from tests.plugins.cuda.interpreted import interpret, variants
from tests.ptx import Profile
from trt_attn.ops import FlashAttention
from trt_attn.ops.dtypes import spec_of
from trt_attn.ops.norm_rope_attention import NormRopeAttention

pytestmark = pytest.mark.slow


def together_and_apart(case, precision=None, masks=(), **options):
    """Checks the pair, and returns the profile of each way."""
    inputs, attention, profiles = case.inputs(), FlashAttention(precision=precision), (Profile(), Profile())
    op = NormRopeAttention.of(case.op, attention)
    together = interpret(op, [*inputs, *masks], arch="sm_90a", profile=profiles[0], **options)
    assert_correct(op, [*inputs, *masks], together)
    qkv = interpret(case.op, inputs, arch="sm_90a", profile=profiles[1])
    assert torch.equal(together[0], interpret(attention, [*qkv, *masks], arch="sm_90a", profile=profiles[1])[0])
    return profiles


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        (rope(batch=1, heads=2, kv_heads=1, text=70, tokens=75, extra=8), None),
        (rope("fp16", heads=1, dim=64, tokens=130, rope="half", weights="fp32"), None),
        (rope(batch=1, heads=1, text=20, tokens=120), "fp8"),
        (rope(heads=2, dim=64, tokens=40, rope="half"), "int8"),
    ],
    ids=["two streams", "one stream", "two streams in fp8", "one stream in int8"],
)
def test_it_moves_fewer_bytes_without_bank_conflicts(case, precision):
    together, apart = together_and_apart(case, precision, reverse=True)
    assert not together.bank_conflicts
    assert together.global_bytes < apart.global_bytes


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        (rope(heads=2, tokens=20, rope="half", rotated=96, tables=(2, 2)), None),
        (rope(heads=2, dim=64, text=3, rope="half", rotated=24, tables=(2, 2)), "fp8"),
        (rope(heads=2, kv_heads=1, dim=64, text=3, rotated=40, tables=(1, 1)), None),
        (rope(heads=1, dim=64, text=3, rope="none"), None),
    ],
    ids=["96 of 128 channels", "24 of 64 in fp8", "one table for all samples", "no RoPE"],
)
def test_other_tables(case, precision):
    together_and_apart(case, precision)


@settings(max_examples=4)
@given(text=st.integers(0, 140), image=st.integers(1, 140))
@example(text=0, image=5)
@example(text=64, image=0)
@example(text=64, image=70)
def test_any_lengths_with_a_key_mask(text, image):
    mask = torch.arange(text + image).view(1, 1, 1, -1) % 9 > 0
    together_and_apart(rope(batch=1, heads=1, dim=64, text=text, tokens=image), masks=[mask], clusters=2)


@pytest.mark.parametrize("form", [{"tables": (1, 1)}, {"rope": "none"}], ids=str)
def test_the_self_checks_sample_suits_it(form):
    case = rope(heads=1, dim=64, text=3, **form)
    op = NormRopeAttention.of(case.op, FlashAttention())
    inputs = op.sample_inputs([*case.specs, spec_of(torch.ones(2, 1, 1, 8, dtype=torch.bool))])
    assert_correct(op, inputs, interpret(op, inputs, arch="sm_90a"))


@pytest.mark.parametrize(
    ("case", "attention", "arch", "embedded"),
    [
        (rope(), FlashAttention(), "sm_89", False),
        (rope(), FlashAttention(), "sm_90a", True),
        (rope(), FlashAttention(precision="fp32"), "sm_90a", False),
        (rope("fp32"), FlashAttention(), "sm_90a", False),
        (rope(norm="across_heads"), FlashAttention(), "sm_90a", False),
        (rope(dim=72), FlashAttention(), "sm_90a", False),
        (rope(extra=4), FlashAttention(), "sm_90a", False),
    ],
)
def test_elsewhere_it_has_no_variant(case, attention, arch, embedded):
    assert variants(NormRopeAttention.of(case.op, attention), case.inputs(), arch, embedded) == []
