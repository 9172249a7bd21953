"""Branches, barriers and fences."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tests.ptx.arithmetic import compute
from tests.ptx.decode import LANES, address, opcode, source, target
from tests.ptx.memory import SharedMemory, Trap


@dataclass
class Barrier:
    """Counts arrivals, and passes on what the arriving warps had seen. Serves every kind of barrier."""

    expected: int
    arrived: int = 0
    bytes: int = 0  # the transaction count: expected, less copied. Copies may come first.
    phase: int = 0
    gathering: object = 0  # the clock of the current phase
    released: object = 0  # the clock of the last complete one
    copies: list = field(default_factory=list)  # (phase, finish): they land when that phase is waited for

    def arrive(self, clock, count, transaction_bytes=0):
        self.arrived += count
        self.bytes += transaction_bytes
        self.gathering = np.maximum(self.gathering, clock)
        if self.arrived > self.expected:
            raise Trap(f"{self.arrived} arrivals at a barrier that expects {self.expected}")
        if abs(self.bytes) >= 2**20:
            raise Trap(f"a transaction count of {self.bytes} bytes is out of range")
        if self.arrived == self.expected and not self.bytes:
            self.arrived, self.phase, self.released = 0, self.phase + 1, self.gathering


def uniform(values):
    if np.count_nonzero(values != values[0]):
        raise Trap("not modelled: lanes that disagree on a barrier")
    return int(values[0])


@opcode(r"bra(\.uni)?")
def branch(kernel, operands, promised_uniform):
    (pc,) = (kernel.labels[label] for label in operands)

    def run(warp):
        if promised_uniform and warp.mask is not None and not np.array_equal(warp.mask, warp.path):
            raise Trap("bra.uni diverged")
        warp.branch(pc)

    return run


@opcode(r"ret")
def finish(kernel, operands):
    return lambda warp: warp.branch(None)


@opcode(r"trap")
def abort(kernel, operands):
    def run(warp):
        raise Trap("the kernel trapped")

    return run


@opcode(r"nanosleep\.u32")
def sleep(kernel, operands):
    return lambda warp: None


@opcode(r"bar\.(sync|arrive)", whole_warp=True)
@opcode(r"barrier\.(sync|arrive)", whole_warp=True)
def named_barrier(kernel, operands, mode):
    name, *count = (source(kernel, operand, "u32") for operand in operands)

    def run(warp):
        barriers, key = warp.block.barriers, uniform(name(warp))
        threads = uniform(count[0](warp)) if count else warp.block.threads
        barrier = barriers.setdefault(key, Barrier(threads))
        if barrier.expected != threads:
            raise Trap(f"barrier {key} is used for {barrier.expected} and for {threads} threads at once")
        barrier.arrive(warp.release(), 32)
        if barrier.phase:
            del barriers[key]  # The next use starts afresh.

        def passed():
            warp.acquire(barrier.released)
            return barrier.phase > 0

        if mode == "sync":
            warp.blocked_until = passed

    return run


@opcode(r"bar\.warp\.sync", whole_warp=True)
def warp_barrier(kernel, operands):
    if operands != ["-1"]:
        raise ValueError(operands)
    return lambda warp: None


@opcode(r"barrier\.cluster\.arrive(?:\.release|(\.relaxed))?(?:\.aligned)?", whole_warp=True)
def arrive_at_cluster_barrier(kernel, operands, relaxed):
    """A relaxed arrival passes on only what came before a fence.mbarrier_init."""

    def run(warp):
        if warp.cluster_phase is not None:
            raise Trap("two arrivals at the cluster's barrier with no wait between them")
        warp.cluster_phase = warp.block.cluster.barrier.phase
        warp.block.cluster.barrier.arrive(warp.initialised if relaxed else warp.release(), 32)

    return run


@opcode(r"barrier\.cluster\.wait(?:\.acquire)?(?:\.aligned)?", whole_warp=True)
def wait_at_cluster_barrier(kernel, operands):
    def run(warp):
        barrier, phase, warp.cluster_phase = warp.block.cluster.barrier, warp.cluster_phase, None
        if phase is None:
            raise Trap("deadlock: a wait at the cluster's barrier with no arrival before it")

        def passed():
            warp.acquire(barrier.released)
            return barrier.phase > phase

        warp.blocked_until = passed

    return run


@opcode(r"fence\.mbarrier_init\.release\.cluster")
def fence_initialisation(kernel, operands):
    return lambda warp: setattr(warp, "initialised", warp.release())


@opcode(r"mapa\.shared::cluster\.u32")
def map_to_peer(kernel, operands):
    shift = SharedMemory.RANK_SHIFT
    return compute(kernel, operands, ["u32"] * 2, lambda at, rank: at & (1 << shift) - 1 | rank << shift)


def mbarrier(warp, addresses, block=None):
    block = block or warp.block
    block.shared.read(warp, block.shared.words(addresses, 8))  # Its initialisation must be visible.
    if (barrier := block.mbarriers.get(uniform(addresses))) is None:
        raise Trap("use of an mbarrier that was not initialised")
    return barrier


@opcode(r"mbarrier\.init\.shared(?:::cta)?\.b64")
def initialise_mbarrier(kernel, operands):
    where, count = address(kernel, operands[0]), source(kernel, operands[1], "u32")

    def run(warp):
        warp.block.shared.write(warp, warp.block.shared.words(where(warp), 8), 0)
        for at, expected in zip(where(warp), warp.active_values(count(warp)), strict=True):
            warp.block.mbarriers[int(at)] = Barrier(int(expected))

    return run


@opcode(r"mbarrier\.inval\.shared(?:::cta)?\.b64")
def invalidate_mbarrier(kernel, operands):
    (where,) = (address(kernel, each) for each in operands)

    def run(warp):
        if mbarrier(warp, where(warp)).copies:
            raise Trap("missing wait: an mbarrier was invalidated while a copy was in flight")
        del warp.block.mbarriers[uniform(where(warp))]

    return run


def _check_no_lane_lags(warp, arriving):
    """An arrival by some lanes speaks for the whole warp, and lets others move on.

    A lane that is still reading shared memory would then get new data. One that is still polling a barrier could sleep
    through its phase and the next, which has the parity that it began with, and so wait for ever.
    """
    others = np.ones(32, bool)
    others[warp.active_values(LANES)[arriving]] = False
    if np.count_nonzero(others & warp.lagging):
        raise Trap("missing __syncwarp: lanes arrive at an mbarrier while others may still wait or use shared memory")


@opcode(r"mbarrier\.arrive(\.expect_tx)?(?:\.release\.cta)?\.shared(?:::cta|(::cluster))?\.b64")
def arrive_at_mbarrier(kernel, operands, expecting, anywhere):
    """Each active lane arrives, at a barrier of its own choice. The third operand counts bytes, or else arrivals."""
    _, at, *number = operands  # The state that it may return serves only waits that are not modelled.
    where, amount = address(kernel, at), source(kernel, *number or ["1"], "u32")

    def run(warp):
        addresses, amounts = where(warp), warp.active_values(amount(warp))
        arrivals = []
        for each in set(addresses.tolist()):
            block = warp.block.cluster.visit(warp, each >> SharedMemory.RANK_SHIFT) if anywhere else None
            own = amounts[addresses == each]
            counts = (len(own), int(own.sum())) if expecting else (int(own.sum()),)
            _check_no_lane_lags(warp, addresses == each)
            arrivals.append((mbarrier(warp, np.array([each]), block), counts))
        clock = warp.release()
        for barrier, counts in arrivals:
            barrier.arrive(clock, *counts)

    return run


@opcode(r"cp\.async\.mbarrier\.arrive\.noinc\.shared(?:::cta)?\.b64", whole_warp=True)
def arrive_after_copies(kernel, operands):
    """Each lane arrives once its earlier copies have landed."""
    (at,) = operands
    where = address(kernel, at)

    def run(warp):
        barrier = mbarrier(warp, where(warp))
        for group in warp.copies:
            barrier.copies += [(barrier.phase, partial(finish, warp.now)) for finish in group]
            group.clear()
        barrier.arrive(warp.release(), 32)

    return run


@opcode(r"mbarrier\.try_wait\.parity\.shared(?:::cta)?\.b64")
def wait_at_mbarrier(kernel, operands):
    """True once the phase with that parity is over. Otherwise false, and the warp sleeps until a retry can succeed."""
    result, at, parity = operands[:3]  # A fourth limits the sleep.
    write, where, wanted = target(kernel, result), address(kernel, at), source(kernel, parity, "u32")

    def run(warp):
        barrier, bit = mbarrier(warp, where(warp)), uniform(warp.active_values(wanted(warp)))
        if bit > 1:
            raise Trap(f"a parity of {bit}")
        over = barrier.phase % 2 != bit
        write(warp, np.full(32, over))
        warp.may_lag()
        if over:
            warp.acquire(barrier.released)
            while barrier.copies and barrier.copies[0][0] < barrier.phase:
                barrier.copies.pop(0)[1]()
        else:
            warp.blocked_until, warp.polling = lambda: barrier.phase % 2 != bit, True

    return run


@opcode(r"fence\.proxy\.async(?:\.shared::cta)?", whole_warp=True)
def proxy_fence(kernel, operands):
    def run(warp):
        warp.clock[1] = warp.release()[0]

    return run


@opcode(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32", whole_warp=True)
def set_register_limit(kernel, operands):
    """Virtual registers have no limit. The kernels' tests check that the requests fit the register file."""
    return lambda warp: None
