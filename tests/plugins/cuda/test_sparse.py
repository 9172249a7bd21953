"""The sparse kernels in the interpreter: their choice of blocks, their results and what they load."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cases import SPARSE_CASES, assert_correct, attention, case_id, sparse
from tests.plugins.cuda.interpreted import first_of, interpret, variants
from tests.ptx import Profile
from trt_attn import TrtAttnError
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target

pytestmark = pytest.mark.slow

KERNELS = [
    ("sm_80", None, "attention_mma.cu"),
    ("sm_80", "int8", "attention_mma.cu"),
    ("sm_120", "fp8", "attention_mma_8bit.cu"),
    ("sm_90a", None, "attention_tma.cu"),
    ("sm_90a", None, "attention_wgmma_sliced.cu"),
    ("sm_90a", "int8", "attention_tma_8bit.cu"),
    ("sm_90a", "int8", "attention_wgmma_8bit.cu"),
]


class Chosen(Exception):
    pass


def kernels_choice(op, inputs):
    """Runs only the prepasses, and reads the skipped blocks from their table."""

    def stop(temporaries):
        raise Chosen(temporaries[1])

    with pytest.raises(Chosen) as chosen:
        interpret(op, inputs, after_prepasses=stop)
    batch, queries, heads, _ = inputs[0].shape
    words = chosen.value.args[0].view(np.uint32).reshape(batch, heads, -(-queries // 128), -1, 4)[..., 2].copy()
    return torch.from_numpy(np.unpackbits(words.view(np.uint8), -1, bitorder="little")).bool()


@settings(max_examples=6)
@given(
    share=st.sampled_from([-1, 0.1, 0.3, 0.5, 0.99, 7, float("nan")]),
    text=st.sampled_from([(0, 0), (0, 128), (500, 513), (700, 700)]),
    tokens=st.sampled_from([(520, 1100), (770, 770), (3, 1024)]),
    values=st.sampled_from(["random", "ties", "near ties", "nan"]),
)
def test_the_choice_of_blocks_is_the_references(share, text, tokens, values):
    queries, keys = tokens
    case = sparse(attention(queries=queries, keys=keys, dim=32, mask=("bool", (keys,))), share, text)
    _, k, *_ = inputs = case.inputs()
    if values != "random":
        k[:, 384:768] = k[:, :128].repeat(1, 3, 1, 1)
    if values == "near ties":
        k[:, 512:640] = k[:, 512:640].flip(1)
        k[:, 700, :, 0] *= 1.01
    if values == "nan":
        k[:, 600] = torch.nan
    expected, found = case.op.skipped_blocks(inputs), kernels_choice(case.op, inputs)
    assert torch.equal(found[..., : expected.shape[-1]], expected)
    assert found.sum() == expected.sum()


@pytest.mark.parametrize(("arch", "precision", "file"), KERNELS)
def test_a_skipped_block_counts_and_is_never_loaded(arch, precision, file):
    """Of 10 blocks one is hidden, one is masked, one is ragged and one is a neighbour; the other 6 are skipped."""
    case = sparse(attention(queries=20, keys=1200, precision=precision, mask=("bool", (1200,))), 0.7)
    inputs, profile = case.inputs(), Profile()
    assert case.op.skipped_blocks(inputs).sum() == 6

    def count_from_here(_):
        profile.distinct_bytes = 0

    variant = first_of(file, case.op, inputs, arch)
    outputs = interpret(case.op, inputs, variant, profile=profile, after_prepasses=count_from_here, reverse=True)
    assert_correct(case.op, inputs, outputs)
    block_bytes = 128 * 64 * (4 if not precision else 3 if arch == "sm_80" else 2)
    assert 2 * block_bytes < profile.distinct_bytes < 4.5 * block_bytes  # three blocks, the means, Q and the output


@pytest.mark.parametrize(("arch", "precision", "file"), KERNELS)
def test_no_sparsity_gives_the_bits_of_the_dense_kernel(arch, precision, file):
    case = sparse(attention(queries=20, keys=530, precision=precision, mask=("bool", (530,))), 0)
    inputs = case.inputs()
    (out,) = interpret(case.op, inputs, first_of(file, case.op, inputs, arch))
    assert torch.equal(out, interpret(case.op.dense, case.op.dense_inputs(inputs), arch=arch)[0])


@pytest.mark.parametrize(
    ("arch", "case"),
    list(zip(["sm_90a", "sm_90a", "sm_86", "sm_80", "sm_90a"], SPARSE_CASES, strict=True)),
    ids=case_id,
)
def test_case(arch, case):
    inputs = case.inputs()
    assert case.op.skipped_blocks(inputs).any() or not inputs[1].numel()
    assert_correct(case.op, inputs, interpret(case.op, inputs, arch=arch, clusters=5))


def test_more_blocks_than_one_tile_of_means_holds():
    case = sparse(attention(queries=3, keys=130 * 128, dim=32, precision="int8"), 0.97)
    inputs = case.inputs()
    assert case.op.skipped_blocks(inputs)[..., 128:].any()
    assert_correct(case.op, inputs, interpret(case.op, inputs, arch="sm_89"))


def test_deterministic_bits_do_not_depend_on_the_batch_or_the_launcher():
    case = sparse(attention(batch=2, queries=20, keys=700, deterministic=1, mask=("bool", (700,))))
    inputs = case.inputs()
    last = [x[1:] for x in inputs[:3]] + inputs[3:]
    (embedded,) = variants(case.op, last, "sm_90a", embedded=True)
    assert torch.equal(interpret(case.op, inputs, arch="sm_90a")[0][1:], interpret(case.op, last, embedded)[0])


@pytest.mark.parametrize("precision", [None, "int8", "fp8"])
@pytest.mark.parametrize("mask", [None, ("bool", (47,))])
def test_the_self_checks_sample_would_show_a_kernel_that_skips_nothing_or_drops_the_means(mask, precision):
    case = sparse(attention(mask=mask, precision=precision))
    q, k, v, _, *masks = sample = case.op.sample_inputs(case.specs)
    skipped = case.op.skipped_blocks(sample).repeat_interleave(128, 2).repeat_interleave(128, 3)
    computed = ~skipped[:, :, : q.shape[1], : k.shape[1]]
    (check,) = case.op.tolerance_checks(sample)
    for wrong_masks in (masks, [computed & masks[0] if masks else computed]):
        assert not check(case.op.dense.reference([q, k, v, *wrong_masks])[0])


def test_a_layer_without_its_prepasses_is_refused_by_name():
    case = sparse(attention())
    with pytest.raises(TrtAttnError, match="SparseAttention needs layers before it"):
        plan(case.op, case.specs, replace(Target.of("sm_80"), max_prepasses=0))
