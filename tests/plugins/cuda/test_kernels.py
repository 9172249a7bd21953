"""The PTX that NVRTC emits, run in the interpreter against float64."""

import itertools
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cases import (
    ATTENTION_CASES,
    FP8_CASES,
    LONG_CASES,
    MERGE_CASES,
    ROPE_CASES,
    assert_correct,
    attention,
    case_id,
    check,
    merge,
    rope,
    verdicts,
)
from tests.plugins.cuda.interpreted import first_of, interpret, variants
from tests.ptx import Profile
from tests.ptx.memory import untouched
from trt_attn import TrtAttnError
from trt_attn.ops.contract import EIGHT_BITS, Spec
from trt_attn.ops.dtypes import TORCH
from trt_attn.plugins.cuda import plan
from trt_attn.plugins.cuda.variant import Target

pytestmark = pytest.mark.slow


ARCHS = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]


def on_kernels(cases, *files):
    """Each case with each of those kernels that covers it."""
    return [
        pytest.param(case, arch, file, id=f"{file}-{case.id}")
        for arch, file in files
        for case in cases
        if any(each.file == file for each in plan.plan(case.op, case.specs, Target.of(arch)))
    ]


@pytest.mark.parametrize("case", ATTENTION_CASES + ROPE_CASES + MERGE_CASES + LONG_CASES, ids=case_id)
def test_case(case):
    check(interpret, case)


@pytest.mark.parametrize(
    ("case", "arch", "file"),
    on_kernels(ATTENTION_CASES, ("sm_90a", "attention_tma.cu"), ("sm_90a", "attention_wgmma.cu"))
    + on_kernels(FP8_CASES, ("sm_90a", "attention_tma_8bit.cu"), ("sm_90a", "attention_wgmma_8bit.cu"))
    + on_kernels(FP8_CASES, ("sm_89", "attention_mma_8bit.cu")),
)
def test_case_on_hopper_or_in_8_bits(case, arch, file):
    check(lambda op, inputs: interpret(op, inputs, first_of(file, op, inputs, arch)), case)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_16896_keys_on_hopper(precision):
    check(partial(interpret, arch="sm_90a"), attention(dim=128, keys=16896, skewed=True, precision=precision))


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
def test_8_bit_error_is_the_derived_one(arch):
    """docs/ops.md derives 5.3% for normal inputs."""
    case = attention(dim=128, queries=64, keys=512, precision="fp8")
    inputs = case.inputs()
    (verdict,) = verdicts(case.op, inputs, interpret(case.op, inputs, arch=arch))
    assert verdict.value == pytest.approx(0.053, rel=0.1)


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
@pytest.mark.parametrize(("dtype", "gain"), [("fp16", 1e4), ("bf16", 1e12), ("bf16", 1e-9)])
def test_8_bit_scaling_survives_outliers_and_zeros(arch, dtype, gain):
    case = attention(dtype, keys=400, precision="fp8")
    q, k, v = case.inputs()
    q[:, 3], k[:, 128:256], v[:, 256:384] = 0, 0, 0
    v[:, 7] *= 5
    inputs = [q / gain**0.5, k * gain**0.5, v * (gain / 5)]
    assert_correct(case.op, inputs, interpret(case.op, inputs, arch=arch))


@pytest.mark.parametrize(
    ("case", "arch", "reason"),
    [
        (attention(precision="fp8"), "sm_86", "sm_86 has no 8-bit tensor cores"),
        (attention(precision="fp8"), "sm_100", "only emulates"),
        (attention("fp32", precision="fp8"), "sm_89", "take 16-bit inputs"),
    ],
)
def test_fp8_runs_in_16_bits_where_it_must_and_says_so(case, arch, reason, caplog):
    plan._warn_of_16_bits.cache_clear()
    inputs = case.inputs()
    outputs = interpret(case.op, inputs, arch=arch)
    assert reason in caplog.text
    assert_correct(replace(case.op, precision=None), inputs, outputs)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "case",
    [
        attention(dim=128, queries=70, keys=270, skewed=True),
        attention(dim=128, keys=400, precision="fp8"),
        attention("fp16", queries=70, keys=150),
        rope(heads=24, text=1, tokens=1),
        merge(batch=1, queries=4, heads=24, dim=128, skewed=True),
    ],
    ids=case_id,
)
def test_every_tactic_on_every_architecture(case, arch):
    inputs = case.inputs()
    for variant in {*variants(case.op, inputs, arch), *variants(case.op, inputs, arch, embedded=True)}:
        assert_correct(case.op, inputs, interpret(case.op, inputs, variant, reverse=True))


@pytest.mark.parametrize(
    "case", [attention(dim=256), attention(dim=512), attention("fp32", dim=512, queries=9)], ids=case_id
)
def test_wide_heads_within_48_kb(case):
    inputs = case.inputs()
    variant = variants(case.op, inputs, embedded=True)[0]
    assert variant.shared_bytes <= 48 * 1024
    assert_correct(case.op, inputs, interpret(case.op, inputs, variant))


@settings(max_examples=15)
@given(queries=st.integers(1, 200), keys=st.integers(1, 200), causal=st.booleans())
def test_any_lengths(queries, keys, causal):
    check(interpret, attention(queries=queries, keys=keys, causal=causal))


@pytest.mark.parametrize(
    ("arch", "case"),
    [
        *((arch, attention(batch=2, keys=200, dim=128, deterministic=1)) for arch in ("sm_80", "sm_89", "sm_90a")),
        *((arch, attention(batch=2, keys=200, deterministic=1, precision="fp8")) for arch in ("sm_89", "sm_90a")),
        ("sm_90a", attention(batch=2, keys=300, deterministic=1)),
        ("sm_80", attention("fp16", batch=2, dim=256, deterministic=1)),
        ("sm_80", attention("fp32", batch=2, queries=9, keys=20, dim=512, deterministic=1)),
        ("sm_80", rope(batch=2, text=2, norm="across_heads", deterministic=1)),
        ("sm_80", rope(batch=2, rotated=96, tables=(2, 3), deterministic=1)),
        ("sm_80", merge("fp32", partials=3, partial=1, deterministic=1)),
    ],
    ids=case_id,
)
def test_bits_do_not_depend_on_batch_place_warp_order_or_launcher(arch, case):
    inputs = case.inputs()
    last = [tensor[1:] if tensor.ndim >= 3 else tensor for tensor in inputs]
    embedded = variants(case.op, inputs, arch, embedded=True)[0]
    outputs = interpret(case.op, inputs, arch=arch), interpret(case.op, last, embedded, reverse=True)
    assert all(torch.equal(together[1:], alone) for together, alone in zip(*outputs, strict=True))


@pytest.mark.parametrize("arch", ARCHS)
def test_every_head_size_has_a_pinned_arithmetic_that_all_launchers_share(arch):
    dims = [*range(8, 257, 8), 512]
    for dim, dtype, precision in itertools.product(dims, ["bf16", "fp32"], [None, "fp32", *EIGHT_BITS]):
        case = attention(dtype, dim=dim, precision=precision, deterministic=1)
        roomy, tight = (plan.plan(case.op, case.specs, Target.of(arch, aot))[0] for aot in (False, True))
        assert (roomy.arithmetic, tight.shared_bytes <= 48 * 1024) == (tight.arithmetic, True)


@pytest.mark.parametrize(
    ("arch", "case"),
    [
        *((arch, attention(batch=2**20 + 1, keys=20, queries=20, dim=128, partial=1)) for arch in ("sm_80", "sm_90a")),
        ("sm_80", attention(batch=2**20 + 1, keys=64, queries=64, dim=32, mask=("bool", (2**20 + 1, 1, 64, 64)))),
        ("sm_89", attention(batch=2**20 + 1, keys=20, queries=20, dim=128, precision="fp8")),
        ("sm_80", rope(batch=2**22 + 1, tokens=1, text=1)),
        ("sm_80", rope(batch=2**22 + 1, tokens=3, tables=(2**22 + 1, 3))),
        ("sm_80", merge("fp32", batch=2**20 + 1, partials=1, partial=1)),
    ],
    ids=case_id,
)
def test_the_last_sample_of_tensors_past_2_to_the_31_elements(arch, case):
    """The tensors are sparse: only the pages of the last sample are ever touched."""
    batch = case.specs[0].shape[0]
    single = replace(
        case, specs=tuple(Spec(x.dtype, (1, *x.shape[1:])) if len(x.shape) >= 3 else x for x in case.specs)
    )
    small = single.inputs()
    inputs = [sparse(spec) if len(spec.shape) >= 3 else x for spec, x in zip(case.specs, small, strict=True)]
    outputs = [sparse(spec) for spec in case.op.outputs(case.specs)]
    assert min(inputs[0].numel(), outputs[0].numel()) > 2**31
    for large, x in zip(inputs, small, strict=True):
        large[-len(x) :] = x
    interpret(case.op, inputs, arch=arch, outputs=outputs, last_of=batch)
    assert_correct(case.op, small, [x[-1:] for x in outputs])


def sparse(spec):
    size = math.prod(spec.shape) * TORCH[spec.dtype].itemsize
    return torch.from_numpy(untouched(size)).view(TORCH[spec.dtype]).view(spec.shape)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("dtype", "precision"), [("bf16", None), ("bf16", "fp8"), ("bf16", "fp32"), ("fp32", None)])
def test_no_bank_conflicts(arch, dtype, precision):
    queries = 70 if arch == "sm_90a" else 33  # for both consumers
    case, profile = (
        attention(dtype, dim=128, queries=queries, keys=130 if precision else 66, precision=precision),
        Profile(),
    )
    interpret(case.op, case.inputs(), arch=arch, profile=profile)
    assert profile.shared_accesses > 100
    assert not profile.bank_conflicts


@pytest.mark.parametrize("arch", ARCHS)
def test_norm_and_rope_moves_little_more_than_the_minimum(arch):
    case, profile = rope(batch=1, heads=24, tokens=6, text=2), Profile()
    inputs = case.inputs()
    outputs = interpret(case.op, inputs, arch=arch, profile=profile)
    assert 1 <= profile.global_bytes / sum(tensor.nbytes for tensor in inputs + outputs) <= 1.05


@settings(max_examples=8)
@given(data=st.data(), lanes=st.integers(1, 32), style=st.sampled_from(["interleaved", "half"]))
def test_rope_on_any_number_of_channels_with_any_tables(data, lanes, style):
    rotated = 8 * data.draw(st.integers(1, lanes))
    tables = data.draw(st.sampled_from([None, (1, 1), (2, 1), (1, 3), (2, 3)]))
    check(interpret, rope(tokens=2, dim=8 * lanes, rotated=rotated, tables=tables, rope=style))


def test_rope_that_would_split_a_lanes_channels_is_refused():
    case = rope(rotated=36)
    with pytest.raises(TrtAttnError, match="no kernel for RoPE on 36 channels; use a multiple of 8"):
        plan.plan(case.op, case.specs, Target.of("sm_80"))


def test_every_merge_tactic_gives_the_same_bits():
    case = merge("fp32", partials=3, heads=24, queries=2, partial=1, deterministic=1)
    inputs = case.inputs()
    first, second = (interpret(case.op, inputs, variant) for variant in variants(case.op, inputs))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("arch", "dtype", "precision"), [("sm_80", "fp16", None), ("sm_90a", "bf16", None), ("sm_89", "fp16", "fp8")]
)
def test_huge_scores_give_the_right_answer_or_nan_never_a_wrong_number(arch, dtype, precision):
    case = attention(dtype, keys=200, precision=precision)
    q, k, v = case.inputs()
    large, huge, beyond = ([q * gain, k * gain, v] for gain in (32, 1024, 8192))
    assert_correct(case.op, large, interpret(case.op, large, arch=arch))
    (verdict,) = verdicts(case.op, huge, interpret(case.op, huge, arch=arch))
    assert verdict.value <= verdict.limit + torch.finfo(q.dtype).eps / 2  # docs/ops.md allows one more rounding here.
    assert interpret(case.op, beyond, arch=arch)[0].isnan().all()


@pytest.mark.parametrize(
    "case", [attention(dim=128, deterministic=1), rope(norm="across_heads", deterministic=1)], ids=case_id
)
def test_a_deterministic_op_can_fall_back_only_to_the_same_bits(case):
    for arch in ARCHS:
        assert len({each.arithmetic for each in plan.plan(case.op, case.specs, Target.of(arch))}) == 1
