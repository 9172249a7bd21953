"""Faults planted in the real kernel source are caught, so a pass in the interpreter means something."""

import pytest

from tests.cases import attention, merge, rope, verdicts
from tests.plugins.cuda.interpreted import interpret, variants
from tests.ptx import Trap
from trt_attn.plugins.cuda import compiler

ATTENTION, MMA = attention(queries=100, keys=150), "attention_mma.cu"
WGMMA = "attention_wgmma.cu"


def run_with_fault(case, file, right, wrong, arch="sm_80", inputs=None, **options):
    files = dict(compiler.sources())
    assert files[file].count(right) == 1
    files[file] = files[file].replace(right, wrong)
    inputs = inputs or case.inputs()
    variant = variants(case.op, inputs, arch)[0]
    outputs = interpret(case.op, inputs, variant, ptx=compiler.run_nvrtc(variant, files).ptx, **options)
    return verdicts(case.op, inputs, outputs)


@pytest.mark.parametrize(
    ("case", "file", "right", "wrong"),
    [
        (ATTENTION, "tiles.cuh", "ldmatrix<true>(tile", "ldmatrix<false>(tile"),
        (ATTENTION, "tiles.cuh", "pack<T>(pair[0], pair[1])", "pack<T>(pair[1], pair[0])"),
        (attention(keys=20), "attention.cuh", "column >= end - key", "column > end - key"),
        (attention(precision="fp32"), MMA, "kSame<T, bf16> ? 3 : 2", "1"),
        (attention("fp32"), "tiles.cuh", "mma<T>(step, a_low, b_high, half), ", ""),
        (rope(), "qk_norm_rope.cu", "-b * sin.get(pair)", "b * sin.get(pair)"),
        (merge(skewed=True), "attention_merge.cu", "lses[p] == -infinity() ? 0 : ", ""),
    ],
    ids=[
        "V not transposed",
        "swapped weights",
        "one key too many",
        "16-bit weights",
        "a TF32 operand",
        "wrong sign",
        "an empty partial counts",
    ],
)
def test_wrong_arithmetic_or_layout_fails_the_tolerance(case, file, right, wrong):
    assert not all(run_with_fault(case, file, right, wrong))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("file", "right", "wrong", "trap"),
    [
        (MMA, "cp_async_wait_all();  // K", "//", "missing wait"),
        (MMA, "cp_async_wait_all();  // V", "//", "missing wait"),
        (MMA, "__syncthreads();    // K is visible", "//", "missing (barrier|wait)"),
        (MMA, "__syncthreads();    // V is visible", "//", "missing (barrier|wait)"),
        ("tiles.cuh", "row + r < rows && ", "", "out-of-bounds global"),
        (
            "attention.cuh",
            "row < block.queries ? kHeadDim - block.first_column : 0",
            "kHeadDim",
            "out-of-bounds global",
        ),
        ("tiles.cuh", "row * i64(kPitch) + chunk * 16", "row * i64(kPitch) + chunk * 8", "misaligned"),
        (MMA, "if constexpr (kQInShared)\n", "if constexpr (false)\n", "unwritten shared"),
    ],
)
def test_wrong_synchronisation_or_addressing_traps(file, right, wrong, trap, reverse):
    with pytest.raises(Trap, match=trap):
        run_with_fault(ATTENTION, file, right, wrong, reverse=reverse)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "trap"),
    [
        ("hopper.cuh", '"fence.proxy.async.shared::cta;"', '""', "missing fence.proxy.async"),
        ("hopper.cuh", '"wgmma.fence.sync.aligned;"', '""', "missing wgmma.fence"),
        ("hopper.cuh", "wait(full(n), n / kStages % 2);", "", "missing (wait|barrier)"),
        ("hopper.cuh", "wait(full(n), n / kStages % 2);", "wait(full(n), 0);", "missing (wait|barrier)|deadlock"),
        ("hopper.cuh", "wait(empty(n), n / kStages % 2 ^ 1);", "", "missing (wait|barrier)"),
        ("hopper.cuh", '"n"(4 * kConsumers)', '"n"(4)', "missing (wait|barrier)|deadlock"),
        ("hopper.cuh", "    __syncthreads();", "", "missing barrier"),
        ("hopper.cuh", "if (id == 2) arrive();", "", "deadlock"),
        (WGMMA, "wgmma_wait<!kFirst>(scores);", "wgmma_wait<1>(scores);", "wgmma is still writing"),
        (WGMMA, "      wgmma_wait<0>(output);", "", "missing (wait|barrier)"),
        (
            WGMMA,
            "ping_pong.arrive();",
            "ping_pong.arrive(); pipeline.k.consumer_release(n);",
            "missing|arrivals|deadlock",
        ),
    ],
)
def test_faults_in_the_hopper_pipeline_trap(file, right, wrong, trap):
    with pytest.raises(Trap, match=trap):
        run_with_fault(attention(keys=600), file, right, wrong, arch="sm_90a")


@pytest.mark.parametrize(
    ("case", "file", "right", "wrong"),
    [
        (attention(dim=128, keys=130), "hopper.cuh", "Tile::kPanelBytes / 16 << 16", "1024 / 16 << 16"),
        (attention(dim=128, keys=130), "hopper.cuh", "step % 4 * 32", "step % 2 * 32"),
        (attention(keys=700, scale=1.0), WGMMA, "if (max_changed) softmax.rescale(output);", ""),
        (
            attention(keys=300, precision="fp8"),
            "attention_fp8.cuh",
            "softmax.tile_scale[half] *= scales.y",
            "(void)scales",
        ),
    ],
)
def test_wrong_arithmetic_or_layout_on_hopper_fails_the_tolerance(case, file, right, wrong):
    assert not all(run_with_fault(case, file, right, wrong, arch="sm_90a"))


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(
    ("arch", "file", "right", "wrong"),
    [
        ("sm_80", MMA, "kTerms == 1) softmax[t].rescale(output[t]);", "kTerms == 1) {}"),
        (
            "sm_90a",
            WGMMA,
            "step(BoolConstant<false>(), BoolConstant<false>());",
            "step(BoolConstant<false>(), BoolConstant<false>()), output = {};",
        ),
    ],
)
def test_the_self_checks_sample_reaches_the_rescale_and_the_main_loop(arch, file, right, wrong, causal):
    case = attention(causal=causal)
    assert not all(run_with_fault(case, file, right, wrong, arch, case.op.sample_inputs(case.specs)))
