"""Global and shared memory, with the checks that a GPU does not make.

On a warp's small arrays, `take`, `argmax` and `count_nonzero` are several times quicker than indexing, `max` and
`any`, and the kernels' tests spend much of their time here.
"""

import mmap
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np


class Trap(Exception):
    """The kernel did something wrong, or something that the interpreter does not model."""


@dataclass
class Profile:
    """Pass one to a launch to count traffic."""

    shared_accesses: int = 0
    bank_conflicts: Counter = field(default_factory=Counter)  # extra passes, by instruction
    global_bytes: int = 0  # each 32-byte sector that a cluster reads or writes counts once for that cluster
    distinct_bytes: int = 0  # likewise, but once for the whole launch


def untouched(size):
    """Zero bytes that take memory only once they are written, so that a test can have tensors of any size."""
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    return np.frombuffer(mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE | no_reserve), np.uint8)[:size]


def swizzled(addresses, span):
    """Within each `span` bytes, 16-byte chunks trade places by the low bits of the number of the 128-byte line."""
    return addresses ^ (addresses >> 7 & span // 16 - 1) << 4 if span else addresses


def _check_alignment(addresses, size):
    if np.count_nonzero(addresses & (size - 1)):
        raise Trap(f"misaligned {size}-byte access")


def _rows(data, size):
    return data[: len(data) // size * size].reshape(-1, size)


class GlobalMemory:
    """Buffers lie 2^40 bytes apart, so an overrun never lands in another one."""

    def __init__(self):
        self._buffers = {}
        self.sectors = None  # a set, while profiling

    def input(self, data):
        """Map a uint8 array for reading, and return its address."""
        return self._map(data, None)

    def output(self, data):
        """Map a uint8 array whose bytes count as unwritten, and return its address."""
        return self._map(data, untouched(len(data)).view(bool))

    def _map(self, data, written):
        self._buffers[len(self._buffers) + 1] = data, written
        return len(self._buffers) << 40

    def _locate(self, addresses, size, writing):
        """The buffer and its written flags, both as rows of `size` bytes, and each address's row."""
        _check_alignment(addresses, size)
        index = int(addresses[0]) >> 40
        data, written = self._buffers.get(index, ((), None))
        offsets = addresses - (index << 40)
        if offsets[offsets.argmin()] < 0 or offsets[offsets.argmax()] + size > len(data):
            raise Trap(f"out-of-bounds global access at byte {offsets.max()} of {len(data)}")
        if self.sectors is not None:
            self.sectors.update((writing, sector) for sector in (addresses >> 5).tolist())
        return _rows(data, size), None if written is None else _rows(written, size), offsets // size

    def read(self, addresses, size):
        """`size` bytes from each address."""
        lowest, highest = int(addresses[addresses.argmin()]), int(addresses[addresses.argmax()])
        if (first := lowest + 2**39 >> 40) != highest + 2**39 >> 40:  # The lanes are in several buffers.
            values, same = np.empty((len(addresses), size), np.uint8), addresses + 2**39 >> 40 == first
            values[same], values[~same] = self.read(addresses[same], size), self.read(addresses[~same], size)
            return values
        data, written, rows = self._locate(addresses, size, False)
        if written is not None and np.count_nonzero(~written.take(rows, 0)):
            raise Trap("read of unwritten global memory")
        return data.take(rows, 0)

    def write(self, addresses, values):
        data, written, rows = self._locate(addresses, values.shape[1], True)
        if written is None:
            raise Trap("write to an input")
        if np.count_nonzero(written.take(rows, 0)):  # Blocks run in any order on a GPU, so this could be a race.
            raise Trap("global memory written twice")
        data[rows], written[rows] = values, True


@lru_cache(maxsize=4096)  # A kernel's loops come back to the same addresses.
def _shared_words(address_bytes, size, base):
    addresses = np.frombuffer(address_bytes, np.int64)
    _check_alignment(addresses, size)
    offsets = addresses - base
    words = (offsets >> 2)[:, None] + np.arange(size // 4)
    return words, int(offsets[offsets.argmin()]), int(offsets[offsets.argmax()])


class SharedMemory:
    """Finds races with vector clocks, word by word.

    `warp.clock[0][w]` is the last moment of warp w that this warp has synchronised with. `warp.clock[1]` is the same,
    counting only paths through a fence.proxy.async, which is what wgmma and bulk copies need after an ordinary write.
    """

    BASE = 1024  # Hardware reserves the first kilobyte, so a kernel must not assume that its memory starts at 0.
    RANK_SHIFT = 24  # An address names its block of the cluster, from this bit up.
    _UNWRITTEN, _IN_FLIGHT = -1, -2  # in place of a writer
    _NEVER = 2**62  # Such a word counts as written later than any clock, so one comparison finds every bad read.

    def __init__(self, size, rank, warps, profile):
        self.window = rank << self.RANK_SHIFT
        self.base = self.window + self.BASE
        self._data = np.zeros(size // 4, np.uint32)
        self._writer = np.full(size // 4, self._UNWRITTEN)
        self._written_at = np.full(size // 4, self._NEVER)
        self._read_at = np.zeros((warps, size // 4), np.int32)
        self._by_bulk_copy = np.zeros(size // 4, bool)
        self.being_stored = np.zeros(size // 4, int)  # how many bulk copies are still reading each word
        self._profile = profile

    def words(self, addresses, size):
        """The indices of the words in `size` bytes at each address."""
        if size < 4:
            raise Trap("not modelled: a shared store narrower than a word")
        words, lowest, highest = _shared_words(addresses.astype(np.int64, copy=False).tobytes(), size, self.base)
        self.check_bounds(lowest, highest, size)
        return words

    def check_bounds(self, lowest, highest, size):
        """Of accesses of `size` bytes, at offsets from the base."""
        if lowest < 0 or highest + size > 4 * len(self._data):
            raise Trap(f"out-of-bounds shared access at byte {highest} of {4 * len(self._data)}")

    def count_banks(self, warp, words, lanes=None):
        """The hardware serves 128 bytes' worth of lanes at a time, and different words of one bank in turn."""
        if self._profile is None:
            return
        self._profile.shared_accesses += 1
        phases = (np.arange(len(words)) if lanes is None else np.flatnonzero(lanes)) // (32 // words.shape[1])
        for phase in np.unique(phases):
            if extra := np.bincount(np.unique(words[phases == phase]) % 32).max() - 1:
                self._profile.bank_conflicts[warp.instruction.text] += int(extra)

    def read(self, warp, words, needs_proxy_fence=False):
        writers, times = self._writer.take(words), self._written_at.take(words)
        if np.count_nonzero(warp.clock[0].take(writers, mode="clip") < times):
            raise Trap(self._why_unreadable(writers))
        if needs_proxy_fence:
            unfenced = (warp.clock[1].take(writers) < times) & ~self._by_bulk_copy.take(words)
            if np.count_nonzero(unfenced):
                raise Trap("missing fence.proxy.async between a write to shared memory and wgmma or a bulk copy")
        self._read_at[warp.index][words] = warp.now
        return self._data.take(words)

    def _why_unreadable(self, writers):
        if self._IN_FLIGHT in writers:
            return "missing wait: read of shared memory that a copy is still filling"
        if self._UNWRITTEN in writers:
            return "read of unwritten shared memory: a missing write, or a missing barrier after another warp's"
        return "missing barrier: read of shared memory races with another warp's write"

    def begin_write(self, warp, words, changing=True):
        writers, clock = self._writer.take(words), warp.clock[0]
        if np.count_nonzero(writers == self._IN_FLIGHT):
            raise Trap("missing wait: write to shared memory that a copy is still filling")
        if np.count_nonzero(self.being_stored.take(words)):
            raise Trap("missing wait: write to shared memory that a bulk copy is still reading")
        unseen = clock.take(writers) < self._written_at.take(words)
        if np.count_nonzero(unseen) and np.count_nonzero(unseen & changing & (writers != self._UNWRITTEN)):
            raise Trap("missing barrier: write to shared memory races with another warp's write")
        if np.count_nonzero(self._read_at.take(words.ravel(), 1) > clock[:, None]):
            raise Trap("missing barrier: write to shared memory races with another warp's read")
        self._writer[words], self._written_at[words] = self._IN_FLIGHT, self._NEVER

    def finish_write(self, warp, words, values, time=None, bulk=False):
        self._by_bulk_copy[words] = bulk
        self._data[words], self._writer[words], self._written_at[words] = values, warp.index, time or warp.now

    def write(self, warp, words, values):
        self.begin_write(warp, words, self._data.take(words) != values)  # Warps may all store the same value.
        self.finish_write(warp, words, values)
