"""Matrix products on tensor cores.

Products are exact, and so are sums of integers. A sum of floats is truncated, not rounded, as published measurements of
the hardware show: to fp32, or for e4m3 operands to 13 bits of fraction. So a kernel that lets that bias pile up fails
here too.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import repeat
from operator import is_, itemgetter

import ml_dtypes
import numpy as np

from tests.ptx.decode import opcode, source, targets
from tests.ptx.memory import SharedMemory, Trap, swizzled
from tests.ptx.transfers import complete

_NARROW = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "e4m3": ml_dtypes.float8_e4m3fn, "s8": np.int8}
_DEPTH = {"bf16": 16, "f16": 16, "e4m3": 32, "s8": 32, "tf32": 8}
_KEPT_BITS = {name: np.array(2**64 - 2 ** (52 - (13 if name == "e4m3" else 23)), np.uint64) for name in _DEPTH}
_TF32_BITS = np.array(0xFFFFE000, np.uint32)


@cache
def _values(dtype):
    size = np.dtype(_NARROW[dtype]).itemsize
    with np.errstate(all="ignore"):
        return np.arange(256**size, dtype=f"u{size}").view(_NARROW[dtype]).astype(np.float64)


def elements(words, dtype):
    """The numbers in uint32 words, along the last axis."""
    if dtype == "tf32":
        return (words & _TF32_BITS).view(np.float32).astype(np.float64)
    return _values(dtype).take(words.view(np.uint8 if _DEPTH[dtype] == 32 else np.uint16))


@cache
def left_order(depth):
    """Register i holds row half i % 2 and depth half i / 2. In it, lane l has row l / 4 and word l % 4."""
    return np.arange(16 * depth).reshape(2, 2, 8, -1).transpose(1, 2, 0, 3).reshape(16, -1)


@cache
def right_order(depth):
    """Register i holds depth half i. In it, lane l has column l / 4 and word l % 4."""
    return np.arange(8 * depth).reshape(2, 8, -1).transpose(0, 2, 1).reshape(-1, 8)


@cache
def sum_order(width):
    """Register 4g + 2h + e holds, in lane l, row 8h + l / 4 and column 8g + 2 (l % 4) + e."""
    return np.arange(16 * width).reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).ravel()


def add_product(sums, a, b, dtype):
    """`sums` holds one register after another. The result has a row for each."""
    total = a.dot(b).take(sum_order(b.shape[1]))
    if dtype == "s8":
        return (total.astype(np.int32) + sums.view(np.int32)).reshape(-1, 32)
    total += sums.astype(np.float64)
    bits = total.view(np.uint64)
    bits &= _KEPT_BITS[dtype]
    return total.astype(np.float32).reshape(-1, 32)


def _sum(dtype):
    return "s32" if dtype == "s8" else "f32"


def registers(kernel, operand, count, dtype):
    """A function from a warp to the values of `count` 32-bit operands, one after another."""
    if len(operand) != count:
        raise ValueError(operand)
    reads = [source(kernel, part, dtype) for part in operand]
    return lambda warp: np.concatenate([read(warp) for read in reads])


@opcode(r"mma\.sync\.aligned\.m16n8k(\d+)\.row\.col\.s32\.(s8)\.s8\.s32", whole_warp=True)
@opcode(r"mma\.sync\.aligned\.m16n8k(\d+)\.row\.col\.f32\.(bf16|f16|tf32|e4m3)\.\2\.f32", whole_warp=True)
def mma(kernel, operands, depth, dtype):
    if int(depth) != _DEPTH[dtype]:
        raise ValueError(depth)
    d, a, b, c = operands
    if list(map(len, operands)) != [4, 4, 2, 4]:
        raise ValueError(operands)
    write, factors, sums = targets(kernel, d), registers(kernel, a + b, 6, "b32"), registers(kernel, c, 4, _sum(dtype))
    left, right = left_order(_DEPTH[dtype]), right_order(_DEPTH[dtype]) + 16 * _DEPTH[dtype]

    def run(warp):
        numbers = elements(factors(warp), dtype)
        write(warp, add_product(sums(warp), numbers.take(left), numbers.take(right), dtype))

    return run


_BLOCK_SCALED = r"kind::mxf8f6f4\.block_scale\.scale_vec::1X\.m16n8k32\.row\.col\.f32\.e4m3\.e4m3\.f32\.ue8m0"


@opcode(rf"mma\.sync\.aligned\.{_BLOCK_SCALED}", whole_warp=True)
def block_scaled_mma(kernel, operands):
    """A scale is 2^(byte - 127). Only 1 in every byte and lane is modelled, so the selectors cannot matter."""
    *plain, a_scales, a_selector, b_scales, b_selector = operands
    if not a_selector == b_selector == ["0", "0"]:
        raise ValueError(operands)
    multiply, scales = mma(kernel, plain, "32", "e4m3"), registers(kernel, [a_scales, b_scales], 2, "b32")

    def run(warp):
        if np.count_nonzero(scales(warp) != 0x7F7F7F7F):
            raise Trap("not modelled: a block scale other than 1")
        multiply(warp)

    return run


class InFlight:
    """Stands in a register for a wgmma result. Only mov and the next wgmma may touch it before its wait."""

    __slots__ = ("product", "row")
    dtype = None  # so that every read goes through `view`

    def __init__(self, product, row):
        self.product, self.row = product, row

    @property
    def values(self):
        return self.product.values[self.row]

    def view(self, dtype):
        if not self.product.landed:
            raise Trap("missing wait: read of a register that wgmma is still writing")
        values = self.product.values[self.row]
        return values if values.dtype is dtype else values.view(dtype)


@dataclass(slots=True)
class Product:
    """The result of one wgmma, with a row for each register."""

    values: np.ndarray
    landed: bool = False


def check_fenced(warp, names):
    """Each register must hold a result of wgmma, or a value that existed at the last wgmma.fence."""
    existed = None
    for name in names:
        value = warp.registers[name]
        if type(value) is not InFlight and value is not warp.fenced.get(name):
            existed = existed or set(map(id, warp.fenced.values()))  # A mov may have renamed it since.
            if id(value) not in existed:
                raise Trap("missing wgmma.fence after a write to one of wgmma's registers")


def accumulated(warp, names):
    """The sums that a wgmma adds to, one register after another. Mostly they are the result of the wgmma before it."""
    held = itemgetter(*names)(warp.registers)
    if len(held) == len(warp.last_result) and all(map(is_, held, warp.last_result)):
        return held[0].product.values.ravel()
    check_fenced(warp, names)
    return np.concatenate([(value.values if type(value) is InFlight else value).view(np.float32) for value in held])


def operand_words(warp, descriptors, first, count, transposed):
    """The shared words of `count` rows of A, or columns of B, from `first`; a row is 32 bytes deep.

    Returns one line for each of them, or if `transposed` one for each of the 16 steps in depth.
    """
    if np.count_nonzero(descriptors != descriptors[0]):
        raise Trap("lanes disagree on a matrix descriptor")
    words, lowest, highest = _operand_words(int(descriptors[0]), first, count, transposed)
    warp.block.shared.check_bounds(4 * lowest, 4 * highest, 4)
    return words


@lru_cache(maxsize=512)
def _operand_words(descriptor, first, count, transposed):
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    if descriptor >> 62 != 1 or descriptor >> 49 & 7:
        raise Trap("not modelled: a descriptor with a base offset, or without the 128-byte swizzle")
    if transposed:
        depth, byte = np.arange(16)[:, None], np.arange(2 * first, 2 * (first + count), 16)
        at = start + depth // 8 * stride + depth % 8 * 128 + byte // 128 * leading + byte % 128
    else:
        row = np.arange(first, first + count)[:, None]
        at = start + row // 8 * stride + row % 8 * 128 + np.array([0, 16])
    words = (swizzled(at, 128).ravel() - SharedMemory.BASE >> 2)[:, None] + np.arange(4)
    return words.reshape(len(at), -1), int(words.min()), int(words.max())


@opcode(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)\.s32\.(s8)\.s8", whole_warp=True)
@opcode(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)\.f32\.(bf16|f16|e4m3)\.\3", whole_warp=True)
def wgmma(kernel, operands, width, depth, dtype):
    """Each warp of the group computes its own 16 rows."""
    d, a, b, accumulate, *modes = operands
    in_registers, transpose_b = isinstance(a, list), modes[2:][-1:] == ["1"]
    transposes = [] if dtype == "e4m3" else ["0"] * (not in_registers) + [str(int(transpose_b))]
    expected = [] if dtype == "s8" else ["1", "1", *transposes]  # Integer products cannot negate their operands.
    if modes != expected or int(depth) != _DEPTH[dtype] or 2 * len(d) != int(width):
        raise ValueError(modes)
    left = registers(kernel, a, 4, "b32") if in_registers else source(kernel, a, "b64")
    right, accumulating = source(kernel, b, "b64"), source(kernel, accumulate, "pred")
    order = left_order(_DEPTH[dtype])

    def run(warp):
        shared, adding, held = warp.block.shared, accumulating(warp)[0], a if in_registers else []
        check_fenced(warp, held)
        sums = accumulated(warp, d) if adding else np.zeros(1, np.float32)
        sources = [operand_words(warp, right(warp), 0, int(width), transpose_b)]
        sources += (
            [] if in_registers else [operand_words(warp, left(warp), warp.block.warps.index(warp) % 4 * 16, 16, False)]
        )
        data = [shared.read(warp, words, warp.block.program.require_proxy_fences) for words in sources]
        a_matrix = elements(left(warp), dtype).take(order) if in_registers else elements(data[1], dtype)
        b_matrix = elements(data[0], dtype) if transpose_b else elements(data[0], dtype).T
        product = Product(add_product(sums, a_matrix, b_matrix, dtype))
        warp.last_result = list(map(InFlight, repeat(product), range(len(d))))
        warp.registers.update(zip(d, warp.last_result, strict=True))
        warp.pinned.update(held)

        def finish():  # The hardware may read its operands at any time until now.
            product.landed = True
            warp.pinned.difference_update(held)
            for words, seen in zip(sources, data, strict=True):
                if shared.read(warp, words).tobytes() != seen.tobytes():
                    raise Trap("missing wait: shared memory changed while wgmma was reading it")

        warp.products[-1].append(finish)

    return run


@opcode(r"wgmma\.fence\.sync\.aligned", whole_warp=True)
def wgmma_fence(kernel, operands):
    """Remembers the values that exist now. Arrays are never changed in place, so any other one is a later write."""

    def run(warp):
        warp.fenced = warp.registers.copy()

    return run


@opcode(r"wgmma\.commit_group\.sync\.aligned", whole_warp=True)
def commit_products(kernel, operands):
    return lambda warp: warp.products.append([])


@opcode(r"wgmma\.wait_group\.sync\.aligned", whole_warp=True)
def wait_for_products(kernel, operands):
    (keep,) = map(int, operands)
    return lambda warp: complete(warp.products, keep)
