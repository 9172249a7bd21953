"""The persistent Hopper kernels' schedule and parameters, and key masks on every kernel, against float64."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cases import assert_correct, attention, case_id
from tests.plugins.cuda.interpreted import interpret, variants
from tests.ptx import Profile
from trt_attn.plugins.cuda.attention import Tuning, tuned
from trt_attn.plugins.cuda.variant import Target

pytestmark = pytest.mark.slow


HOPPER = Target.of("sm_90a")
KEY_KERNELS = [("sm_80", None), ("sm_89", "fp8"), ("sm_90a", None), ("sm_90a", "fp8")]


def padded(case, *hidden):
    """The case's inputs, with a key mask that hides those (sample, start, stop)."""
    *qkv, mask = case.inputs()
    visible, invisible = (True, False) if mask.dtype == torch.bool else (0, -torch.inf)
    mask[...] = visible
    for sample, start, stop in hidden:
        mask[sample, ..., start:stop] = invisible
    return [*qkv, mask]


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_bits_do_not_depend_on_the_grid(precision):
    """Eight items: four waves of two clusters, a last wave of two among three, and one of two split among six."""
    case = attention(batch=2, heads=2, kv_heads=1, queries=290, keys=130, precision=precision)
    inputs = case.inputs()
    first, *others = (interpret(case.op, inputs, arch="sm_90a", clusters=n, reverse=n == 3) for n in (2, 3, 6))
    assert_correct(case.op, inputs, first)
    assert all(torch.equal(first[0], other[0]) for other in others)


@settings(max_examples=8)
@given(batch=st.integers(1, 2), queries=st.integers(1, 530), keys=st.integers(0, 270), clusters=st.integers(1, 7))
def test_any_lengths_on_any_grid(batch, queries, keys, clusters):
    case = attention(batch=batch, queries=queries, keys=keys)
    assert_correct(case.op, case.inputs(), interpret(case.op, case.inputs(), arch="sm_90a", clusters=clusters))


@pytest.mark.parametrize(
    ("precision", "tuning"),
    [
        ("fp16", Tuning(128, 64, 1, 1)),
        ("fp16", Tuning(192, 96, 3, 2)),
        ("fp16", Tuning(128, 160, 2, 4)),
        ("fp8", Tuning(192, 128, 1, 1)),
    ],
)
def test_other_tiles_stages_and_clusters(precision, tuning):
    case = attention("fp16", heads=3, queries=200, keys=330, precision=precision)
    inputs, variant = case.inputs(), tuned(case.op, case.specs, HOPPER, tuning)
    assert_correct(case.op, inputs, interpret(case.op, inputs, variant, clusters=5 if tuning.cluster == 1 else 2))


def test_a_cluster_loads_each_tile_of_k_and_v_once():
    case, profiles = attention(queries=256, keys=256), {1: Profile(), 2: Profile()}
    for cluster, profile in profiles.items():
        variant = tuned(case.op, case.specs, HOPPER, Tuning(128, 128, 2, cluster))
        interpret(case.op, case.inputs(), variant, clusters=2 // cluster, profile=profile)
    assert [profile.global_bytes // (256 * 64 * 2) for profile in profiles.values()] == [6, 4]


@pytest.mark.parametrize("embedded", [False, True], ids=["persistent", "sliced"])
def test_no_bank_conflicts_with_a_key_mask(embedded):
    case, profile = attention(dim=128, queries=70, keys=130, deterministic=1, mask=("bool", (1, 1, 1, 130))), Profile()
    inputs = case.inputs()
    interpret(case.op, inputs, variants(case.op, inputs, "sm_90a", embedded)[0], profile=profile)
    assert (profile.shared_accesses > 100, profile.bank_conflicts) == (True, {})


@pytest.mark.parametrize(("arch", "precision"), KEY_KERNELS)
@pytest.mark.parametrize("dtype", ["bool", "bf16"])
def test_key_masks_skip_hidden_tiles(arch, precision, dtype):
    """Rows of 701 keys start at odd addresses. NaN in the hidden tiles shows that they are never read."""
    case = attention(batch=3, queries=20, keys=701, mask=(dtype, (3, 1, 1, 701)), precision=precision)
    inputs = padded(case, (0, 77, 384), (1, 0, 128), (1, 600, 701), (2, 0, 701))
    if dtype != "bool":
        inputs[3][0, ..., 500] = 2.5
    q, k, v, mask = (tensor.clone() for tensor in inputs)
    v[0, 128:384] = v[1, :128] = v[1, 640:] = v[2] = torch.nan
    assert_correct(case.op, inputs, interpret(case.op, [q, k, v, mask], arch=arch))


@pytest.mark.parametrize(("arch", "precision"), KEY_KERNELS)
def test_a_key_mask_that_hides_nothing_changes_no_bit(arch, precision):
    case = attention(queries=20, keys=701, mask=("bool", (1, 1, 1, 701)), precision=precision)
    inputs = padded(case)
    assert torch.equal(*(interpret(case.op, each, arch=arch)[0] for each in (inputs, inputs[:3])))


@settings(max_examples=10)
@given(
    arch=st.sampled_from(["sm_80", "sm_90a"]),
    keys=st.integers(1, 900),
    runs=st.lists(st.tuples(st.integers(0, 1), st.integers(0, 900), st.integers(1, 400)), max_size=4),
)
def test_any_key_mask(arch, keys, runs):
    case = attention(batch=2, queries=5, keys=keys, mask=("bool", (2, 1, 1, keys)))
    inputs = padded(case, *((sample, start, start + length) for sample, start, length in runs))
    assert_correct(case.op, inputs, interpret(case.op, inputs, arch=arch))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_a_key_mask_that_broadcasts_over_keys_too(arch):
    case = attention(batch=2, keys=200, mask=("bool", (2, 1, 1, 1)))
    inputs = padded(case, (1, 0, 1))
    assert_correct(case.op, inputs, interpret(case.op, inputs, arch=arch))


@pytest.mark.parametrize(
    ("arch", "case"),
    [
        ("sm_90a", attention(dim=128, queries=70, keys=400, scale=0.5, mask=("bool", (1, 1, 1, 400)))),
        ("sm_90a", attention("fp16", keys=400, partial=1, mask=("fp16", (1, 1, 1, 400)))),
        ("sm_90a", attention(keys=400, scale=1.0, precision="fp8", mask=("bool", (1, 1, 1, 400)))),
        ("sm_90a", attention(queries=260, keys=260, scale=-0.5, causal=1)),
        ("sm_80", attention(dim=128, keys=400, scale=0.5, mask=("bool", (1, 1, 1, 400)))),
    ],
    ids=case_id,
)
def test_every_deterministic_variant_gives_the_same_bits_whatever_is_known_of_the_mask(arch, case):
    op = replace(case.op, deterministic=1)
    inputs = padded(case, (0, 100, 300)) if len(case.specs) == 4 else case.inputs()
    expanded = inputs[:3] + [mask.expand(1, 1, inputs[0].shape[1], -1).contiguous() for mask in inputs[3:]]
    runs = {variant: each for each in (inputs, expanded) for aot in (0, 1) for variant in variants(op, each, arch, aot)}
    first, *others = (interpret(op, each, variant) for variant, each in runs.items())
    assert_correct(op, inputs, first)
    assert others
    assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_deterministic_is_the_default_kernel(precision):
    cases = (attention(heads=24, dim=128, precision=precision, deterministic=flag) for flag in (0, 1))
    default, pinned = (variants(case.op, case.inputs(), "sm_90a")[0] for case in cases)
    assert (pinned, pinned.persistent) == (default, True)
