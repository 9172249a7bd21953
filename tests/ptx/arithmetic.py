"""Instructions that only touch registers."""

import operator

import ml_dtypes
import numpy as np

from tests.ptx.decode import LANES, TYPES, opcode, source, target
from tests.ptx.memory import Trap

INTEGER = "([su](?:16|32|64))"
BITS = "(b16|b32|b64)"
WORD = "([sub](?:16|32|64)|f32)"
_SMALLEST_NORMAL = np.full(32, 2.0**-126, np.float32)
_WHOLE_WARP, _LAST_LANE = (np.full(32, value, np.uint32).tobytes() for value in (0xFFFFFFFF, 31))


def compute(kernel, operands, types, function):
    """The first operand becomes `function` of the others, which are read as `types`."""
    write = target(kernel, operands[0])
    reads = [source(kernel, operand, name) for operand, name in zip(operands[1:], types, strict=True)]
    match reads:  # The tests spend much of their time here, so the usual counts have no loop.
        case [a]:
            return lambda warp: write(warp, function(a(warp)))
        case [a, b]:
            return lambda warp: write(warp, function(a(warp), b(warp)))
        case [a, b, c]:
            return lambda warp: write(warp, function(a(warp), b(warp), c(warp)))
    return lambda warp: write(warp, function(*[read(warp) for read in reads]))


def doubled(name):
    return f"{name[0]}{2 * int(name[1:])}"


def flushed(x):
    return x * (np.abs(x) >= _SMALLEST_NORMAL)


def flushed_exp2(x):
    """The input needs no flushing: a subnormal gives 1, as zero does."""
    result = np.exp2(x)
    result[result < _SMALLEST_NORMAL] = 0
    return result


def fma(a, b, c):
    return (a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)).astype(np.float32)


def side_by_side(*parts):
    """Each lane's parts, in one row. It is quicker than np.stack."""
    return np.array(parts).T.copy()


def quotient(a, b):
    return (a - np.fmod(a, b)) // b  # Rounds toward zero, as C does.


_BINARY = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "mul.lo": operator.mul, "rem": np.fmod}
_BINARY |= {"min": np.fmin, "max": np.fmax, "and": operator.and_, "or": operator.or_, "xor": operator.xor}
_BINARY |= {"div": quotient, "div.rn": operator.truediv, "div.full": operator.truediv, "div.approx": operator.truediv}
_BINARY |= {"max.NaN": np.maximum}
_UNARY = {"neg": operator.neg, "abs": np.abs, "not": operator.invert}
_FUNCTIONS = {"ex2": np.exp2, "lg2": np.log2, "rsqrt": lambda x: 1 / np.sqrt(x), "rcp": np.reciprocal}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@opcode(rf"(add|sub|mul\.lo|min|max|div|rem)\.{INTEGER}")
@opcode(r"(add|sub|mul)(?:\.rn)?\.(f32)")
@opcode(r"(min|max|max\.NaN|div\.rn|div\.full|div\.approx)\.(f32)")
@opcode(r"(and|or|xor)\.(pred|b16|b32|b64)")
def binary(kernel, operands, name, dtype):
    return compute(kernel, operands, [dtype] * 2, _BINARY[name])


@opcode(r"(neg|abs)\.(s16|s32|s64|f32)")
@opcode(r"(not)\.(pred|b16|b32|b64)")
def unary(kernel, operands, name, dtype):
    return compute(kernel, operands, [dtype], _UNARY[name])


@opcode(r"(ex2|lg2|rsqrt|rcp)\.approx(\.ftz)?\.f32")
@opcode(r"(rcp)\.rn()\.f32")
def function(kernel, operands, name, ftz):
    exact = _FUNCTIONS[name]
    if name == "ex2" and ftz:
        return compute(kernel, operands, ["f32"], flushed_exp2)
    return compute(kernel, operands, ["f32"], (lambda x: flushed(exact(flushed(x)))) if ftz else exact)


@opcode(r"fma\.rn\.f32")
def fused_multiply_add(kernel, operands):
    return compute(kernel, operands, ["f32"] * 3, fma)


@opcode(r"(add|sub|mul|fma)(?:\.rn)?\.f32x2")
def paired_floats(kernel, operands, name):
    each = fma if name == "fma" else _BINARY[name]
    types = ["b64"] * (len(operands) - 1)
    return compute(kernel, operands, types, lambda *xs: each(*(x.view(np.float32) for x in xs)).view(np.uint64))


@opcode(rf"mad\.lo\.{INTEGER}")
def multiply_add(kernel, operands, dtype):
    return compute(kernel, operands, [dtype] * 3, lambda a, b, c: a * b + c)


@opcode(r"(mul\.wide|mad\.wide|mul\.hi)\.([su](?:16|32))")
def wide_product(kernel, operands, name, dtype):
    wide = TYPES[doubled(dtype)]
    if name == "mul.hi":
        bits = int(dtype[1:])
        return compute(kernel, operands, [dtype] * 2, lambda a, b: (a.astype(wide) * b >> bits).astype(a.dtype))
    types = [dtype, dtype] + [doubled(dtype)] * (name == "mad.wide")
    return compute(kernel, operands, types, lambda a, b, c=0: a.astype(wide) * b + c)


@opcode(rf"(shl)\.{BITS}")
@opcode(r"(shr)\.([sub](?:16|32|64))")
def shift(kernel, operands, name, dtype):
    move = np.left_shift if name == "shl" else np.right_shift  # NumPy clamps long shifts, as PTX does.
    if operands[2].isdigit():
        count = np.full(32, min(int(operands[2]), 64), TYPES[dtype])
        return compute(kernel, operands[:2], [dtype], lambda x: move(x, count))
    return compute(kernel, operands, [dtype, "u32"], lambda x, n: move(x, np.minimum(n, 64).astype(x.dtype)))


@opcode(r"bfe\.([su]32)")
def extract_bits(kernel, operands, dtype):
    def extract(x, start, length):
        spare = 32 - length.astype(x.dtype)
        return x >> start.astype(x.dtype) << spare >> spare

    return compute(kernel, operands, [dtype, "u32", "u32"], extract)


@opcode(r"bfi\.(b32|b64)")
def insert_bits(kernel, operands, dtype):
    def insert(field, base, start, length):
        mask = ((np.ones_like(base) << length) - 1) << start
        return base & ~mask | field << start & mask

    return compute(kernel, operands, [dtype, dtype, "u32", "u32"], insert)


@opcode(r"popc\.b32")
def count_bits(kernel, operands):
    return compute(kernel, operands, ["b32"], lambda x: np.bitwise_count(x).astype(np.uint32))


@opcode(r"prmt\.b32")
def permute_bytes(kernel, operands):
    def permute(a, b, selector):
        choices = selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint32) & 15
        picked = np.take_along_axis(side_by_side(a, b).view(np.uint8), choices & 7, 1)
        return np.where(choices & 8, (picked >> 7) * 255, picked).view(np.uint32)[:, 0]

    return compute(kernel, operands, ["b32"] * 3, permute)


@opcode(rf"setp\.(eq|ne|lt|le|gt|ge)()\.{WORD}")
@opcode(r"setp\.(eq|ne|lt|le|gt|ge)(u)\.(f32)")
def compare(kernel, operands, name, unordered, dtype):
    def holds(a, b):
        return np.where((a != a) | (b != b), bool(unordered), _COMPARISONS[name](a, b))

    return compute(kernel, operands, [dtype] * 2, holds if dtype == "f32" else _COMPARISONS[name])


@opcode(r"setp\.(num|nan)\.f32")
def compare_with_nan(kernel, operands, name):
    return compute(kernel, operands, ["f32"] * 2, lambda a, b: (np.isnan(a) | np.isnan(b)) == (name == "nan"))


@opcode(rf"selp\.{WORD}")
def select(kernel, operands, dtype):
    return compute(kernel, operands, [dtype, dtype, "pred"], lambda a, b, first: np.where(first, a, b))


@opcode(rf"mov\.(?:{WORD}|(pred))")
@opcode(r"cvta\.(?:to\.global|param|shared|to\.shared::cluster)\.(u64)()")
def move(kernel, operands, word, predicate):
    dtype, (to, of) = word or predicate, operands
    if isinstance(of, list):
        part = f"b{int(dtype[1:]) // len(of)}"
        return compute(kernel, [to, *of], [part] * len(of), lambda *xs: side_by_side(*xs).view(TYPES[dtype])[:, 0])
    if isinstance(to, list):
        read, writes = source(kernel, of, dtype), [target(kernel, part) for part in to]

        def split(warp):
            parts = read(warp).view(f"u{int(dtype[1:]) // 8 // len(to)}").reshape(32, -1)
            for write, values in zip(writes, parts.T, strict=True):
                write(warp, values.copy())

        return split
    if of in kernel.register_bits and kernel.register_bits[of] == kernel.register_bits[to]:
        # A plain copy only renames, which ptxas undoes; so it may also pass on a result that is still in flight.
        return lambda warp: warp.set(to, warp.registers[of])
    return compute(kernel, operands, [dtype], np.copy)  # A new array marks a write; see wgmma_fence.


@opcode(r"cvt\.([su](?:8|16|32|64))\.([su](?:8|16|32|64))")
@opcode(r"cvt\.(f32)\.(f16|bf16)")
@opcode(r"cvt\.rn\.(f16|bf16)\.(f32)")
@opcode(r"cvt\.rn\.(f32)\.(s32|u32)")
def convert(kernel, operands, to, of):
    return compute(kernel, operands, [of], lambda x: x.astype(TYPES[to]))


@opcode(r"cvt\.rn\.(f16|bf16)x2\.f32")
@opcode(r"cvt\.rn\.satfinite\.(e4m3)x2\.f32")
def convert_pair(kernel, operands, to):
    def pack(high, low):
        pair = side_by_side(low, high)
        if to == "e4m3":
            return np.minimum(np.maximum(pair, -448), 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint16)[:, 0]
        return pair.astype(TYPES[to]).view(np.uint32)[:, 0]

    return compute(kernel, operands, ["f32"] * 2, pack)


@opcode(r"cvt\.rna\.tf32\.f32")
def round_to_tf32(kernel, operands):
    half, kept = np.full(32, 0x1000, np.uint32), np.full(32, 0xFFFFE000, np.uint32)

    def nearest_away(x):
        bits = x.view(np.uint32)
        return np.where(np.isfinite(x), bits + half & kept, bits)

    return compute(kernel, operands, ["f32"], nearest_away)


_VOTES = {"any.pred": np.any, "all.pred": np.all, "ballot.b32": lambda x: np.packbits(x, bitorder="little").view("u4")}


@opcode(r"vote\.sync\.(any\.pred|all\.pred|ballot\.b32)", whole_warp=True)
def vote(kernel, operands, mode):
    def count(votes, members):
        if members.tobytes() != _WHOLE_WARP:
            raise Trap("not modelled: a vote in part of a warp")
        return np.full(32, _VOTES[mode](votes))

    return compute(kernel, operands, ["pred", "b32"], count)


@opcode(r"elect\.sync", whole_warp=True)
def elect(kernel, operands):
    """The manual promises only that it is the same lane each time, so this is not lane 0."""
    (lane, chosen), members = (target(kernel, each) for each in operands[0].split("|")), operands[1]
    if int(members, 0) & 0xFFFFFFFF != 0xFFFFFFFF:
        raise ValueError(members)
    return lambda warp: (lane(warp, np.full(32, 5, np.uint32)), chosen(warp, LANES == 5))


@opcode(r"shfl\.sync\.(bfly|idx)\.b32", whole_warp=True)
def shuffle(kernel, operands, mode):
    to, _, in_range = operands[0].partition("|")

    def exchange(x, lane, clamp, members):
        if clamp.tobytes() != _LAST_LANE or members.tobytes() != _WHOLE_WARP:
            raise Trap("not modelled: a shuffle over part of a warp")
        return x[(LANES ^ lane if mode == "bfly" else lane) & 31]

    run = compute(kernel, [to, *operands[1:]], ["b32"] * 4, exchange)
    flag = target(kernel, in_range or "_")
    return lambda warp: (run(warp), flag(warp, np.ones(32, bool)))
