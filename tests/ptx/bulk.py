"""The tensor memory accelerator (TMA): tensor maps, and bulk copies between global and shared memory.

A load is counted at its mbarrier as soon as it is issued, but lands only when that phase is waited for. So a phase that
expects too few bytes ends without some of its data, and one that expects too many never ends.
"""

import struct
from dataclasses import dataclass
from functools import partial

import numpy as np

from tests.ptx.decode import PARAMETERS, address, opcode, source
from tests.ptx.memory import SharedMemory, Trap, swizzled
from tests.ptx.sync import mbarrier
from tests.ptx.transfers import complete

_LAYOUT = struct.Struct("<Q3I10Q5I8x")


@dataclass(frozen=True)
class TiledMap:
    """The arguments of cuTensorMapEncodeTiled, held to its rules. A map of an empty tensor is blank, and unusable."""

    address: int = 0
    element_bytes: int = 1
    sizes: tuple = (0,)  # innermost first
    strides: tuple = ()  # in bytes, for every axis but the innermost
    box: tuple = ()
    swizzle: int = 0

    itemsize = 128  # as a kernel's parameter

    def __post_init__(self):
        if 0 in self.sizes:
            return
        line = self.box[0] * self.element_bytes
        rules = {
            "1 to 5 axes": 1 <= len(self.sizes) == len(self.box) == len(self.strides) + 1 <= 5,
            "an address aligned to 16 bytes": self.address % 16 == 0,
            "sizes up to 2^32": max(self.sizes) <= 2**32,
            "strides that are multiples of 16, below 2^40": all(x % 16 == 0 and x < 2**40 for x in self.strides),
            "a box of 1 to 256 along each axis": all(1 <= x <= 256 for x in self.box),
            "a box whose lines are multiples of 16 bytes": line % 16 == 0,
            "lines within the swizzle's span": self.swizzle in (0, 32, 64, 128) and line <= (self.swizzle or line),
        }
        if broken := [rule for rule, kept in rules.items() if not kept]:
            raise Trap(f"a tensor map needs {broken[0]}: {self}")
        if self.swizzle > line or self.sizes[0] * self.element_bytes % 16:
            raise Trap("not modelled: lines shorter than the swizzle's span, or a tensor that ends within 16 bytes")

    def __bytes__(self):
        """The real layout is secret. This one serves the stand-ins for the driver."""
        axes = [value for part in (self.sizes, self.strides, self.box) for value in (*part, 0, 0, 0, 0, 0)[:5]]
        return _LAYOUT.pack(self.address, self.element_bytes, self.swizzle, len(self.sizes), *axes)

    @classmethod
    def from_bytes(cls, data, relocate):
        """`relocate` turns the address that was encoded into the interpreter's."""
        address, element_bytes, swizzle, rank, *axes = _LAYOUT.unpack(data)
        sizes, strides, box = (
            tuple(axes[start : start + count]) for start, count in ((0, rank), (5, rank - 1), (10, rank))
        )
        return cls(relocate(address), element_bytes, sizes, strides, box, swizzle) if rank else cls()

    def chunks(self, corner):
        """The address of each 16 bytes of the box at `corner`, in order, and whether they lie within the tensor."""
        if 0 in self.sizes or len(corner) != len(self.sizes):
            raise Trap(f"a copy with {len(corner)} coordinates through {self}")
        if corner[0] * self.element_bytes % 16:
            raise Trap("misaligned box: its innermost coordinate must be a multiple of 16 bytes")
        addresses, inside = np.int64(self.address), np.True_
        for axis, stride in enumerate((self.element_bytes, *self.strides)):
            at = corner[axis] + np.arange(0, self.box[axis], 1 if axis else 16 // self.element_bytes)[:, None]
            addresses, inside = (
                (at * stride + addresses).ravel(),
                ((at >= 0) & (at < self.sizes[axis]) & inside).ravel(),
            )
        return addresses, inside


def one(values):
    """The value of the single lane that issues a copy."""
    if len(values) != 1:
        raise Trap(f"not modelled: {len(values)} lanes that issue one bulk copy")
    return int(values[0])


def scalar(kernel, operand, dtype):
    read = source(kernel, operand, dtype)
    return lambda warp: one(warp.active_values(read(warp)))


def tensor_map(warp, at):
    arguments = dict(enumerate(warp.block.arguments.values()))
    if not isinstance(found := arguments.get((at - PARAMETERS) / 128), TiledMap):
        raise Trap("an address that is not a tensor map's")
    return found


def global_side(kernel, operand, rank, size):
    """A function from a warp to the chunks' global addresses, which of them exist, and the swizzle."""
    if rank:
        at, corner = scalar(kernel, operand[0], "u64"), [scalar(kernel, each, "s32") for each in operand[1]]
        if len(corner) != int(rank):
            raise ValueError(operand)

        def box(warp):
            found = tensor_map(warp, at(warp))
            return *found.chunks([each(warp) for each in corner]), found.swizzle

        return box
    start, length = address(kernel, operand), scalar(kernel, size, "u32")

    def span(warp):
        if length(warp) % 16:
            raise Trap(f"a bulk copy of {length(warp)} bytes, which is no multiple of 16")
        addresses = one(start(warp)) + np.arange(0, length(warp), 16)
        return addresses, np.ones(len(addresses), bool), 0

    return span


def shared_side(shared, start, count, swizzle, rank):
    """The words of `count` chunks. The swizzle goes by the address, so a box starts where its pattern does."""
    if start % (alignment := max(8 * swizzle, 128) if rank else 16):
        raise Trap(f"misaligned bulk copy: its shared memory must start at a multiple of {alignment} bytes")
    return shared.words(swizzled(start + 16 * np.arange(count), swizzle), 16)


@opcode(
    r"cp\.async\.bulk(?:\.tensor\.([1-5])d)?\.shared::(?:cluster|cta)\.global(?:\.tile)?\.mbarrier::complete_tx::bytes"
    r"(\.multicast::cluster)?(\.L2::cache_hint)?"
)
def load(kernel, operands, rank, multicast, hint):
    """A multicast lands, and is counted, at the same offsets in each block of its mask. Outside a tensor lie zeros."""
    to, of, *rest = operands[: -1 if hint else None]
    size = None if rank else rest.pop(0)
    members = scalar(kernel, rest.pop(), "u16") if multicast else None
    (barrier_at,) = (address(kernel, each) for each in rest)
    destination, origin, shift = address(kernel, to), global_side(kernel, of, rank, size), SharedMemory.RANK_SHIFT

    def run(warp):
        addresses, inside, swizzle = origin(warp)
        data = np.zeros((len(addresses), 4), np.uint32)
        if inside.any():
            data[inside] = warp.block.memory.read(addresses[inside], 16).view(np.uint32)
        (own, start), (barrier_rank, offset) = (divmod(one(x(warp)), 1 << shift) for x in (destination, barrier_at))
        if own != barrier_rank:
            raise Trap("a bulk copy's mbarrier is not in the block that it copies to")
        barriers = []
        for each in [bit for bit in range(16) if members(warp) >> bit & 1] if multicast else [own]:
            block = warp.block.cluster.visit(warp, each)
            shared = block.shared
            barriers.append(barrier := mbarrier(warp, np.array([shared.window + offset]), block))
            words = shared_side(shared, shared.window + start, len(data), swizzle, rank)
            shared.begin_write(warp, words)
            barrier.copies.append((barrier.phase, partial(shared.finish_write, warp, words, data, warp.now, True)))
        clock = warp.release()
        for barrier in barriers:
            barrier.arrive(clock, 0, -data.nbytes)

    return run


@opcode(r"cp\.async\.bulk(?:\.tensor\.([1-5])d)?\.global\.shared::cta(?:\.tile)?\.bulk_group(\.L2::cache_hint)?")
def store(kernel, operands, rank, hint):
    """What lies outside the tensor is dropped. The source must stay as it is until the wait."""
    to, of, *size = operands[: -1 if hint else None]
    destination, origin = global_side(kernel, to, rank, *size or [None]), address(kernel, of)

    def run(warp):
        shared, (addresses, inside, swizzle) = warp.block.shared, destination(warp)
        words = shared_side(shared, one(origin(warp)), len(addresses), swizzle, rank)[inside]
        if not inside.any():
            return
        warp.block.memory.write(addresses[inside], shared.read(warp, words, True).view(np.uint8))
        shared.being_stored[words] += 1
        lanes = warp.mask

        def finish():
            if warp.mask is not None and not warp.mask[lanes].all():
                raise Trap("missing wait: a bulk copy is waited for by another lane than issued it")
            shared.being_stored[words] -= 1
            shared.read(warp, words)

        warp.stores[-1].append(finish)

    return run


@opcode(r"cp\.async\.bulk\.commit_group")
def commit_stores(kernel, operands):
    return lambda warp: warp.stores.append([])


@opcode(r"cp\.async\.bulk\.wait_group(?:\.read)?")
def wait_for_stores(kernel, operands):
    (keep,) = map(int, operands)
    return lambda warp: complete(warp.stores, keep)


@opcode(r"prefetch\.tensormap")
def prefetch_map(kernel, operands):
    (where,) = (address(kernel, each) for each in operands)
    return lambda warp: [tensor_map(warp, int(at)) for at in set(where(warp))]
