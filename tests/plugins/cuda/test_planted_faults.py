"""Faults planted in the real kernel source are caught, so a pass in the interpreter means something."""

import re
from dataclasses import replace
from functools import cache

import pytest

from tests.cases import attention, merge, rope, verdicts
from tests.plugins.cuda.interpreted import first_of, interpret, variants
from tests.ptx import Trap
from trt_attn.plugins.cuda import compiler

pytestmark = pytest.mark.slow


ATTENTION, MMA = attention(queries=100, keys=150), "attention_mma.cu"
WGMMA, TMA = "attention_wgmma.cu", "attention_tma.cu"


@cache
def faulty_ptx(variant, file, right, wrong):
    files = dict(compiler.sources())
    assert files[file].count(right) == 1
    files[file] = files[file].replace(right, wrong)
    return compiler.run_nvrtc(replace(variant, arch=variant.arch.replace("sm", "compute")), files).ptx  # No ptxas.


def run_with_fault(case, file, right, wrong, arch="sm_80", inputs=None, kernel=None, **options):
    inputs = inputs or case.inputs()
    variant = first_of(kernel, case.op, inputs) if kernel else variants(case.op, inputs, arch)[0]
    outputs = interpret(case.op, inputs, variant, ptx=faulty_ptx(variant, file, right, wrong), **options)
    return verdicts(case.op, inputs, outputs)


@pytest.mark.parametrize(
    ("case", "file", "right", "wrong"),
    [
        (ATTENTION, "tiles.cuh", "ldmatrix<true>(tile", "ldmatrix<false>(tile"),
        (ATTENTION, "tiles.cuh", "pack<T>(pair[0], pair[1])", "pack<T>(pair[1], pair[0])"),
        (attention(keys=20), "attention.cuh", "column >= end - key", "column > end - key"),
        (attention(precision="fp32"), MMA, "kSame<T, bf16> ? 3 : 2", "1"),
        (attention("fp32"), "tiles.cuh", "mma<T>(step, a_low, b_high, half), ", ""),
        (rope(), "norm_rope.cuh", "-b * sin.get(pair)", "b * sin.get(pair)"),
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
        ("wgmma.cuh", '"fence.proxy.async.shared::cta;"', '""', "missing fence.proxy.async"),
        ("wgmma.cuh", 'ments);\n  asm volatile("wgmma.fence.sync.aligned;"', 'ments); asm(""', "missing wgmma.fence"),
        ("hopper.cuh", "mbarrier_wait(full(n), n / kStages % 2);", "", "missing (wait|barrier)"),
        ("hopper.cuh", "wait(full(n), n / kStages % 2);", "wait(full(n), 0);", "missing (wait|barrier)|deadlock"),
        ("hopper.cuh", "mbarrier_wait_or_trap(empty(n), n / kStages % 2 ^ 1);", "", "missing (wait|barrier)"),
        ("hopper.cuh", "empty(n), 4 * kConsumers", "empty(n), 4", "missing (wait|barrier)|deadlock"),
        ("hopper.cuh", "    __syncthreads();", "", "missing barrier"),
        ("hopper.cuh", "if (id == kConsumers) arrive();", "", "deadlock"),
        (WGMMA, "wgmma_wait<!kFirst>(scores);", "wgmma_wait<1>(scores);", "wgmma is still writing"),
        (WGMMA, "      wgmma_wait<0>(output);", "__syncwarp();", "missing (wait|barrier)"),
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
        run_with_fault(attention(keys=600), file, right, wrong, kernel=WGMMA)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "trap"),
    [
        ("tma.cuh", '"n"(Tile::kBytes)', '"n"(Tile::kBytes + 16)', "deadlock, with transaction counts"),
        ("tma.cuh", '"n"(Tile::kBytes)', '"n"(Tile::kBytes / kBlocks)', "missing (wait|barrier)|transaction counts"),
        ("tma.cuh", "u16((1 << kBlocks) - 1)", "u16(1 << cluster_rank())", "deadlock, with transaction counts"),
        ("tma.cuh", '"fence.mbarrier_init.release.cluster;"', '""', "missing barrier|unwritten shared"),
        (
            "tma.cuh",
            "if constexpr (kCluster == 1) __sync",
            "if constexpr (true) __sync",
            "missing barrier|unwritten shared",
        ),
        ("persistent.cuh", "fence_proxy_async();  // the rows", "//", "missing fence.proxy.async"),
        ("persistent.cuh", "tma_store_wait();  // for the last", "//", "a bulk copy is still reading"),
        ("persistent.cuh", "tma_store_wait();  // Shared", "//", "asynchronous work in flight"),
        ("tma.cuh", "    wait_until_empty(n);\n", "", "missing (wait|barrier)|arrivals"),
        ("tma.cuh", "4 * kConsumers * kBlocks", "4 * kConsumers", "missing (wait|barrier)|deadlock"),
        (
            TMA,
            "wgmma_wait<0>(output);\n        shared.v.consumer_release(n - 1);",
            "__syncwarp(); shared.v.consumer_release(n - 1); wgmma_wait<0>(output);",
            "missing (wait|barrier)",
        ),
        ("persistent.cuh", "shared.k.producer_tail(n), shared.v.producer_tail(n);", "", "exited while its peer"),
        ("tma.cuh", "__syncwarp();  // every lane", "//", "missing __syncwarp"),
        (
            "sources.cuh",
            "__syncwarp();\n    shared.q.consumer_release",
            "shared.q.consumer_release",
            "missing __syncwarp",
        ),
    ],
    ids=[
        "too many bytes",
        "only its own share of the bytes",
        "no multicast",
        "no fence after mbarrier.init",
        "no cluster barrier after mbarrier.init",
        "no fence before the store",
        "the output's stage reused early",
        "exit under a store",
        "a stage reused early",
        "a stage reused before the peer is done",
        "V released early",
        "exit before the peer",
        "a skipped tile released before every lane has seen it",
        "Q released before every lane has read it",
    ],
)
def test_faults_in_the_tma_pipeline_trap(file, right, wrong, trap):
    with pytest.raises(Trap, match=trap):
        run_with_fault(attention(heads=2, queries=140, keys=600), file, right, wrong, kernel=TMA)


@pytest.mark.parametrize(
    ("kernel", "file", "right", "wrong"),
    [
        (TMA, "hopper.cuh", "if (id == kConsumers) arrive();", ""),
        (TMA, "tma.cuh", '"n"(Tile::kBytes)', '"n"(Tile::kBytes + 16)'),
        (WGMMA, "hopper.cuh", "if (id == kConsumers) arrive();", ""),
    ],
)
def test_a_kernel_ends_its_own_deadlock_with_a_trap(kernel, file, right, wrong):
    case = attention(keys=420)
    variant = first_of(kernel, case.op, case.inputs())
    ptx, bounds = re.subn(r", 20000[01];", ", 50;", faulty_ptx(variant, file, right, wrong))  # That is kMostRetries.
    assert bounds
    with pytest.raises(Trap, match="the kernel trapped"):
        interpret(case.op, case.inputs(), variant, ptx=ptx, retry=True)


@pytest.mark.parametrize(
    ("case", "file", "right", "wrong"),
    [
        (attention(dim=128, keys=130), "wgmma.cuh", "Tile::kPanelBytes / 16 << 16", "1024 / 16 << 16"),
        (attention(dim=128, keys=130), "wgmma.cuh", "step % 4 * 32;", "step % 2 * 32;"),
        (attention(keys=700, scale=1.0), TMA, "if (!kFirst && max_changed) softmax.rescale(output);", ""),
        (
            attention(keys=300, precision="fp8"),
            "attention_8bit.cuh",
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
    kernel = file if arch == "sm_90a" else None
    assert not all(run_with_fault(case, file, right, wrong, arch, case.op.sample_inputs(case.specs), kernel))


@pytest.mark.parametrize(
    ("mask", "file", "right", "wrong"),
    [
        (None, TMA, "if (!kFirst && max_changed) softmax.rescale(output);", ""),
        (("bool", (47,)), "attention.cuh", "visible - u32(visible) % kBlockN", "visible + (visible > key) * kBlockN"),
        (("bool", (47,)), "attention.cuh", "{ score = scaled(score, scale.of[half]); }", "{ score = 0; }"),
        (None, "sources.cuh", "block.first_row, block.batch}", "block.first_row, block.batch + int(round > 1)}"),
    ],
    ids=["the rescale", "a hidden tile", "a tile that the mask leaves alone", "a cluster's third tile"],
)
def test_the_self_checks_sample_reaches_the_persistent_kernels_paths(mask, file, right, wrong):
    case = attention(mask=mask)
    sample = [tensor[:1] if tensor.ndim == 4 else tensor for tensor in case.op.sample_inputs(case.specs)]
    assert not all(run_with_fault(case, file, right, wrong, inputs=sample, kernel=TMA))
