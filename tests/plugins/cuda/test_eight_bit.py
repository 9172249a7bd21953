"""int8 scores and the removal of K's mean, in the interpreter against float64 and against the PyTorch emulation."""

import pytest
import torch

from tests.cases import INT8_CASES, assert_correct, attention, case_id
from tests.plugins.cuda import sass
from tests.plugins.cuda.interpreted import first_of, interpret, variants
from tests.ptx import Profile
from trt_attn.ops import AttentionMerge
from trt_attn.ops.accuracy import relative_error
from trt_attn.plugins.cuda.compiler import compile_variant

pytestmark = pytest.mark.slow

KERNELS = [("sm_80", "attention_mma.cu"), ("sm_120", "attention_mma_8bit.cu"), ("sm_90a", "attention_tma_8bit.cu")]
KERNELS += [("sm_90a", "attention_wgmma_8bit.cu")]
PLAIN = attention(dim=128, queries=40, keys=300, precision="int8")


@pytest.mark.parametrize(("arch", "file"), KERNELS)
def test_int8_is_closer_than_fp8_can_be_and_rounds_as_the_emulation_does(arch, file):
    """With normal inputs, P and V in e4m3 cost about 3.6%, and Q and K in int8 about 1.1%."""
    inputs, profile = PLAIN.inputs(), Profile()
    (out,) = interpret(PLAIN.op, inputs, first_of(file, PLAIN.op, inputs, arch), profile=profile)
    assert relative_error(out, PLAIN.op.reference(inputs)[0]) < (0.015 if arch == "sm_80" else 0.04)
    assert arch == "sm_80" or relative_error(out, PLAIN.op.emulate(inputs)[0]) < 0.004
    assert not profile.bank_conflicts


@pytest.mark.parametrize(("arch", "case"), [("sm_86", case) for case in INT8_CASES[1:]], ids=case_id)
def test_case(arch, case):
    inputs = case.inputs()
    assert_correct(case.op, inputs, interpret(case.op, inputs, arch=arch, reverse=True))


@pytest.mark.parametrize(("arch", "precision"), [("sm_86", "int8"), ("sm_90a", "fp8")])
def test_shards_whose_keys_have_different_means_still_merge(arch, precision):
    case = attention(keys=300, precision=precision, partial=1)
    q, k, v = case.inputs()
    k += 20
    k[:, 150:] += torch.linspace(-1, 1, 64)
    partials = [
        x for keys in (slice(150), slice(150, 300)) for x in interpret(case.op, [q, k[:, keys], v[:, keys]], arch=arch)
    ]
    out, lse = AttentionMerge(partial=1).reference(partials)
    expected, expected_lse = case.op.reference([q, k, v])
    assert relative_error(out, expected) < 0.07
    assert (lse - expected_lse).abs().max() < 0.05


@pytest.mark.parametrize("arch", ["sm_86", "sm_90a"])
def test_keys_that_no_query_sees_change_no_bit(arch):
    """The mask has a row for each query and head. The keys from 100 to 140 are hidden from the first group of heads."""
    case = INT8_CASES[0]
    q, k, v, mask = case.inputs()
    mask[:2, :, 100:140] = False
    mask[:2, :, 7] = False
    mask[1, 3, 7] = True
    (before, _) = interpret(case.op, [q, k, v, mask], arch=arch)
    k[:, 100:140, 0] = v[:, 100:140, 0] = 1e4
    outputs = interpret(case.op, [q, k, v, mask], arch=arch)
    assert torch.equal(outputs[0], before)
    assert_correct(case.op, [q, k, v, mask], outputs)
    assert case.op.visible_keys([q, k, v, mask])[0, [7, 100], 0, 0].tolist() == [True, False]


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
@pytest.mark.parametrize("index", [0, 1, 2], ids=["q", "k", "v"])
def test_a_nan_reaches_the_output(arch, index):
    inputs = [x[:, :5].contiguous() for x in PLAIN.inputs()]
    inputs[index][0, 3, 0, 9] = torch.nan
    assert interpret(PLAIN.op, inputs, arch=arch)[0][0, 3, 0, 9].isnan()


@pytest.mark.parametrize(("arch", "products"), [("sm_80", {"IMMA", "HMMA"}), ("sm_120", {"IMMA", "QMMA.SF"})])
def test_the_tensor_core_instructions(arch, products):
    """QMMA.SF is the block-scaled one."""
    listing = sass.disassemble(compile_variant(variants(PLAIN.op, PLAIN.inputs(), arch)[0]).cubin)
    assert {name for name in ("IMMA", "HMMA", "QMMA.SF", "QMMA.16832") if name in listing} == products
