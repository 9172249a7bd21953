"""Small hand-written programs for what compiled kernels do not show: each check fires, and only when it should."""

import pytest
import torch

from tests.ptx import GlobalMemory, Profile, Program, Trap
from tests.ptx.tensors import arguments

# %r0 is the thread, %r1 its shared word, and %rd2 and %rd3 its words of the input and the output.
TEMPLATE = """
.version 8.0
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 smem[];
.visible .entry k(.param .u64 k_in, .param .u64 k_out)
{
    .reg .pred %p<3>; .reg .b32 %r<9>; .reg .b64 %rd<4>;
    mov.u32 %r0, %tid.x;
    mov.u32 %r1, smem;
    mad.lo.s32 %r1, %r0, 4, %r1;
    ld.param.u64 %rd0, [k_in];
    ld.param.u64 %rd1, [k_out];
    mad.wide.u32 %rd2, %r0, 4, %rd0;
    mad.wide.u32 %rd3, %r0, 4, %rd1;
    BODY
    ret;
}
"""
SWAP = "st.shared.b32 [%r1], %r0; {} xor.b32 %r2, %r1, 128; ld.shared.b32 %r3, [%r2]; st.global.b32 [%rd3], %r3;"

# An mbarrier, a wait that passes at once, and an arrival by lane 0 of each warp.
MBARRIER = "setp.eq.u32 %p0, %r0, 0; @%p0 mbarrier.init.shared.b64 [smem+512], 64; bar.sync 0;"
WAIT = "mbarrier.try_wait.parity.shared.b64 %p1, [smem+512], 1;"
ARRIVE = "and.b32 %r4, %r0, 31; setp.eq.u32 %p2, %r4, 0; @%p2 mbarrier.arrive.shared.b64 _, [smem+512];"


def run(body, **options):
    memory, out = GlobalMemory(), torch.zeros(64, dtype=torch.int32)
    values = arguments(memory, [torch.arange(64, dtype=torch.int32)], [], [out])
    Program(TEMPLATE.replace("BODY", body)).launch(memory, values, 1, 64, 1024, **options)
    return out.tolist()


@pytest.mark.parametrize(
    ("body", "trap"),
    [
        ("atom.global.add.u32 %r2, [%rd3], 1;", "not modelled: `atom"),
        ("add.rz.f32 %r2, %r0, %r0;", "not modelled: `add.rz"),
        ("add.sat.s32 %r2, %r0, %r0;", "not modelled: `add.sat"),
        ("bra END; cvt.rzi.s32.f32 %r2, %r0; END:", "not modelled"),
        ("mov.u32 %r2, %clock;", "not modelled: the operands"),
        (".local .align 4 .b8 stack[8];", "not modelled"),
        ("shfl.sync.bfly.b32 %r2, %r0, 1, 15, -1;", "not modelled: a shuffle"),
        ("ld.global.b32 %r2, [%rd2+4];", "out-of-bounds global"),
        ("ld.global.b32 %r2, [%rd2+-4];", "out-of-bounds global"),
        ("ld.global.v2.b32 {%r2, %r3}, [%rd2];", "misaligned 8-byte"),
        ("ld.global.b32 %r2, [%rd3];", "unwritten global"),
        ("st.global.b32 [%rd2], %r0;", "write to an input"),
        ("st.global.b32 [%rd1], %r0;", "written twice"),
        ("st.shared.b32 [%r1+772], %r0;", "out-of-bounds shared"),
        ("ld.shared.b32 %r2, [%r1];", "unwritten shared"),
        (
            "st.shared.b32 [%r1], %r0; bar.sync 0; ld.shared.b32 %r3, [smem+128];"
            " setp.eq.u32 %p0, %r0, 32; @%p0 st.shared.b32 [%r1], %r0;",
            "races with another warp's read",
        ),
        (SWAP.format("bar.sync 0; st.shared.b32 [%r1], %r0;"), "missing barrier"),
        ("setp.lt.u32 %p0, %r0, 32; @%p0 bar.sync 0;", "deadlock"),
        ("setp.lt.u32 %p0, %r0, 5; @%p0 bra END; bar.sync 0; END:", "only part of the warp"),
        (MBARRIER + WAIT + ARRIVE, "missing __syncwarp"),
        (MBARRIER + "bar.warp.sync -1;" + WAIT + "fence.proxy.async;" + ARRIVE, "missing __syncwarp"),
        (MBARRIER + "st.shared.b32 [%r1], %r0;" + ARRIVE, "missing __syncwarp"),
        ("st.shared.b32 [%r1], %r0;" + MBARRIER + "ld.shared.b32 %r2, [%r1];" + ARRIVE, "missing __syncwarp"),
        ("trap;", "the kernel trapped"),
    ],
)
def test_traps(body, trap):
    with pytest.raises(Trap, match=trap):
        run(body)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_barrier_passes_data_between_warps(reverse):
    assert run(SWAP.format("bar.sync 0;"), reverse=reverse) == [thread ^ 32 for thread in range(64)]


@pytest.mark.parametrize(
    "release",
    [
        WAIT + "bar.warp.sync -1;" + ARRIVE,
        WAIT + "shfl.sync.bfly.b32 %r3, %r0, 1, 31, -1;" + ARRIVE,
        WAIT + "mbarrier.arrive.shared.b64 _, [smem+512];",
        "setp.eq.u32 %p2, %laneid, 0; @%p2 " + WAIT + ARRIVE,
    ],
    ids=["__syncwarp", "a shuffle", "every lane arrives", "only the lane that arrives has waited"],
)
def test_an_arrival_that_leaves_no_lane_behind(release):
    assert run(MBARRIER + release + "st.global.b32 [%rd3], %r0;") == list(range(64))


def test_lanes_that_loop_apart_join_again_and_labels_are_scoped():
    loop = "{ .reg .pred more; AGAIN: add.s32 %r2, %r2, 3; setp.lt.s32 more, %r2, %r0; @more bra AGAIN; }"
    out = run(f"mov.b32 %r2, 0; {loop} {loop} shfl.sync.bfly.b32 %r3, %r2, 1, 31, -1; st.global.b32 [%rd3], %r3;")
    assert out == [max(3, -(-(thread ^ 1) // 3) * 3) + 3 for thread in range(64)]


def test_bank_conflicts_are_counted():
    profile = Profile()
    run(
        "st.shared.b32 [%r1], %r0; bar.sync 0; mad.lo.s32 %r2, %r0, 12, %r1; st.shared.b32 [%r2], %r0;", profile=profile
    )
    assert profile.bank_conflicts == {"st.shared.b32 [%r2], %r0": 2 * 3}  # Two warps, four words to a bank.


def test_a_wrong_number_of_arguments_traps():
    with pytest.raises(Trap, match="takes arguments"):
        Program(TEMPLATE.replace("BODY", "")).launch(GlobalMemory(), [], 1, 32)
