"""Warps, blocks, clusters and the launch."""

from typing import NamedTuple

import numpy as np

from tests.ptx.decode import LANES, RAW, decode, source
from tests.ptx.memory import SharedMemory, Trap
from tests.ptx.parser import parse
from tests.ptx.sync import Barrier


class _Step(NamedTuple):
    run: object
    whole_warp: bool
    guard: object
    converges: bool  # whether each lane waits there for the others


class _Registers(dict):
    """Each holds its bits in whatever dtype they were computed in.

    A register that was never written holds all ones: NaN as a float, and wild as an address.
    """

    def __init__(self, bits):
        self._bits = bits

    def __missing__(self, name):
        return ~np.zeros(32, RAW[self._bits[name]])


class Warp:
    """Lanes that branch apart run one path after the other, and join where their paths meet."""

    def __init__(self, block, index):
        self.block, self.index = block, index  # The index counts through the cluster.
        self.registers = _Registers(block.program.kernel.register_bits)  # The arrays are never changed in place.
        self.clock = np.zeros((2, block.cluster.warp_count), int)  # See SharedMemory.
        self.clock[0, index] = 1
        self.pc = 0
        self.path = None  # the lanes on the running path; None means all
        self.mask = None  # those of them that the current instruction's guard lets through
        self.parked = {}  # pc: the lanes of another path
        self.done = False
        self.blocked_until = None  # a function that says when the warp may go on
        self.polling = False  # whether it is blocked in a try_wait, which the hardware ends after a while
        self.timeouts = 0  # how often it has
        # On a GPU, lanes may fall behind each other until they next converge. These have since then waited at an
        # mbarrier or used shared memory.
        self.lagging = False
        self.copies, self.products = [[]], [[]]  # cp.async and wgmma groups in flight; the last is uncommitted
        self.stores = [[]]  # likewise, of bulk copies out of shared memory
        self.initialised = 0  # its clock at the last fence.mbarrier_init
        self.cluster_phase = None  # that of its arrival at the cluster's barrier, until it has waited
        self.fenced, self.pinned, self.last_result = {}, set(), []  # See tensor.py.

    @property
    def now(self):
        return self.clock[0, self.index]

    @property
    def instruction(self):
        return self.block.program.kernel.instructions[self.pc - 1]

    def release(self):
        """The clock to hand to a barrier. What the warp does afterwards is not covered by it."""
        clock = self.clock.copy()
        self.clock[0, self.index] += 1
        return clock

    def acquire(self, clock):
        self.clock = np.maximum(self.clock, clock)

    def set(self, name, value):
        if name in self.pinned:
            raise Trap("missing wait: write to a register that wgmma is still reading")
        if self.mask is not None:
            raw = RAW[self.block.program.kernel.register_bits[name]]
            value = np.where(self.mask, value.view(raw), self.registers[name].view(raw))
        self.registers[name] = value

    def active_values(self, values):
        return values if self.mask is None else values[self.mask]

    def may_lag(self):
        self.lagging = True if self.mask is None else self.lagging | self.mask

    def branch(self, pc):
        """Send the active lanes to `pc`, or out of the kernel if it is None."""
        staying = None if self.mask is None else ~self.mask if self.path is None else self.path & ~self.mask
        if staying is not None and staying.any():
            if pc is not None:
                self.parked[pc] = self.parked.get(pc, False) | self.mask
            self.path = staying
        elif pc is not None:
            self.pc = pc
        elif self.parked:
            self.pc, self.path = self.parked.popitem()
        else:
            self.done = True

    def run(self):
        """Run until the warp blocks or ends."""
        steps = self.block.program.steps
        while not self.done and self.blocked_until is None:
            if self.parked:
                self._converge(steps)
            run, whole_warp, guard, converges = steps[self.pc]
            self.pc += 1
            self.mask = self.path
            if guard is not None:
                passing = guard(self) if self.path is None else guard(self) & self.path
                if not (count := np.count_nonzero(passing)):
                    continue
                self.mask = None if count == 32 else passing
            if whole_warp and self.mask is not None:
                raise Trap("only part of the warp reached a warp-wide instruction")
            if converges:
                self.lagging = False
            run(self)

    def _converge(self, steps):
        self.parked[self.pc] = self.parked.get(self.pc, False) | self.path
        # A path waits at a warp-wide instruction for the others. Otherwise the one furthest behind goes first.
        self.pc = min(self.parked, key=lambda pc: (steps[pc].whole_warp, pc))
        lanes = self.parked.pop(self.pc)
        self.path = None if lanes.all() else lanes


class Block:
    def __init__(self, cluster, rank, shared):
        self.cluster, self.rank, self.shared = cluster, rank, shared
        self.program, self.memory, self.arguments, self.threads = cluster.launch
        self.barriers, self.mbarriers = {}, {}
        count = self.threads // 32
        self.warps = [Warp(self, rank * count + number) for number in range(count)]
        self.visited_at = np.zeros(cluster.warp_count, int)  # when each warp of a peer last reached into this block

    @property
    def done(self):
        return all(warp.done for warp in self.warps)

    def check_exit(self):
        """A block's shared memory goes with it, so whatever is aimed at that must be known to be over."""
        if (self.visited_at > np.max([warp.clock[0] for warp in self.warps], 0)).any():
            raise Trap("a block exited while its peer may still write to it")
        if any(barrier.copies for barrier in self.mbarriers.values()):
            raise Trap("missing wait: a block exited while a copy into it was in flight")


class _Launch(NamedTuple):
    program: object
    memory: object
    arguments: dict
    threads: int


class Cluster:
    """Blocks that run together and can reach each other's shared memory. Without clusters, each block is one."""

    def __init__(self, launch, indices, grid, shared_bytes, profile):
        self.launch, self.warp_count = launch, len(indices) * launch.threads // 32
        self.barrier = Barrier(len(indices) * launch.threads)
        self.blocks = [
            Block(self, rank, SharedMemory(shared_bytes, rank, self.warp_count, profile))
            for rank in range(len(indices))
        ]
        for block, index in zip(self.blocks, indices, strict=True):
            special = {"%ntid.x": launch.threads, "%laneid": LANES, "%ctaid.x": index, "%nctaid.x": grid}
            special |= {"%cluster_ctarank": block.rank, "%cluster_ctaid.x": block.rank}
            for number, warp in enumerate(block.warps):
                for name, value in (special | {"%tid.x": LANES + 32 * number}).items():
                    warp.registers[name] = np.full(32, value, np.uint32)

    def visit(self, warp, rank):
        """The block of that rank, which `warp` is about to write to."""
        if not 0 <= rank < len(self.blocks):
            raise Trap(f"a cluster of {len(self.blocks)} has no block {rank}")
        if (block := self.blocks[rank]) is not warp.block:
            if block.done:
                raise Trap("a block exited while its peer may still write to it")
            block.visited_at[warp.index] = warp.now
        return block

    def run(self, reverse, retry):
        warps = [warp for block in self.blocks for warp in block.warps][:: -1 if reverse else 1]
        while waiting := [warp for warp in warps if not warp.done]:
            warp = next((warp for warp in waiting if warp.blocked_until is None or warp.blocked_until()), None)
            if warp is None and retry:
                warp = min((warp for warp in waiting if warp.polling), key=lambda warp: warp.timeouts, default=None)
                if warp is not None:
                    warp.timeouts += 1
            if warp is None:
                raise Trap(self._deadlock(waiting))
            warp.blocked_until, warp.polling = None, False
            try:
                warp.run()
                if warp.done and any(warp.copies + warp.products + warp.stores):
                    raise Trap("missing wait: the warp ended with asynchronous work in flight")
                if warp.done and warp.block.done:
                    warp.block.check_exit()
            except Trap as trap:
                raise Trap(f"{trap} (warp {warp.index}, `{warp.instruction.text[:120]}`)") from None

    def _deadlock(self, waiting):
        owed = [each.bytes for block in self.blocks for each in block.mbarriers.values() if each.bytes]
        cause = f", with transaction counts of {owed} bytes," if owed else ""
        return f"deadlock{cause} at " + "; ".join(f"warp {w.index}: `{w.instruction.text}`" for w in waiting)


class Program:
    def __init__(self, ptx, require_proxy_fences=True, cluster=1):
        """`cluster` is the launch attribute, for a kernel that does not fix its own."""
        self.require_proxy_fences = require_proxy_fences
        self.kernel = parse(ptx)
        self.cluster = self.kernel.cluster or cluster
        self.steps = [
            _Step(
                *decode(self.kernel, instruction),
                guard=instruction.guard and source(self.kernel, instruction.guard, "pred"),
                converges=instruction.opcode.startswith("bar") or ".sync" in instruction.opcode,
            )
            for instruction in self.kernel.instructions
        ]

    def launch(
        self, memory, arguments, blocks, threads, shared_bytes=0, *, reverse=False, only=None, profile=None, retry=False
    ):
        """Run a one-dimensional grid, or `only` the clusters that start at some of its blocks.

        `arguments` are NumPy scalars, each as wide as its parameter, and `TiledMap`s. `reverse` gives the last warp
        priority, and runs the last block first. With `retry`, a deadlock at an mbarrier is left for the kernel to find.
        """
        sizes = list(self.kernel.parameters.values())
        if [argument.itemsize for argument in arguments] != sizes:
            raise Trap(f"the kernel takes arguments of {sizes} bytes, and got {arguments}")
        if threads % 32 or threads > (self.kernel.thread_limit or 1024):
            raise Trap(f"cannot launch {threads} threads; the kernel allows {self.kernel.thread_limit}")
        if blocks % (size := self.cluster):
            raise Trap(f"{blocks} blocks do not make whole clusters of {size}")
        launch = _Launch(self, memory, dict(zip(self.kernel.parameters, arguments, strict=True)), threads)
        sectors = set()
        with np.errstate(all="ignore"):
            firsts = [index for index in (range(blocks) if only is None else only) if index % size == 0]
            for first in reversed(firsts) if reverse else firsts:
                memory.sectors = None if profile is None else set()
                Cluster(launch, range(first, first + size), blocks, shared_bytes, profile).run(reverse, retry)
                if profile is not None:
                    profile.global_bytes += 32 * len(memory.sectors)
                    profile.distinct_bytes += 32 * len(memory.sectors - sectors)
                    sectors |= memory.sectors
