"""Loads, stores and asynchronous copies."""

from functools import partial

import numpy as np

from tests.ptx.decode import TYPES, address, opcode, source, target, targets
from tests.ptx.memory import Trap

ELEMENT = r"(?:\.v([24]))?\.([sub](?:8|16|32|64)|f32)"


def vector(operand, count):
    parts = operand if isinstance(operand, list) else [operand]
    if len(parts) != int(count or 1):
        raise ValueError(operand)
    return parts


def shared_words(warp, addresses, size):
    warp.may_lag()
    words = warp.block.shared.words(addresses, size)
    warp.block.shared.count_banks(warp, words, warp.mask)
    return words


@opcode(r"ld\.param\.([sub](?:32|64))")
def load_parameter(kernel, operands, dtype):
    write, (name, offset) = target(kernel, operands[0]), operands[1]
    if offset or kernel.parameters[name] != int(dtype[1:]) // 8:
        raise ValueError("part of a parameter")
    return lambda warp: write(warp, np.full(32, warp.block.arguments[name]).view(TYPES[dtype]))


@opcode(rf"ld\.(global|global\.nc|shared){ELEMENT}")
def load(kernel, operands, space, count, dtype):
    writes, where = [target(kernel, part) for part in vector(operands[0], count)], address(kernel, operands[1])
    size = len(writes) * int(dtype[1:]) // 8

    def run(warp):
        if space == "shared" and size < 4:
            at = where(warp)
            data = (
                warp.block.shared.read(warp, shared_words(warp, at & ~(4 - size), 4)) >> at[:, None] % 4 * 8
            ).astype(f"u{size}")
        elif space == "shared":
            data = warp.block.shared.read(warp, shared_words(warp, where(warp), size))
        else:
            data = warp.block.memory.read(where(warp), size)
        if warp.mask is None:
            values = data.view(TYPES[dtype]).T.copy()
        else:
            values = np.zeros((len(writes), 32), TYPES[dtype])
            values[:, warp.mask] = data.view(TYPES[dtype]).T
        for index, write in enumerate(writes):
            write(warp, values[index])

    return run


@opcode(rf"st\.(global|shared){ELEMENT}")
def store(kernel, operands, space, count, dtype):
    where, reads = address(kernel, operands[0]), [source(kernel, part, dtype) for part in vector(operands[1], count)]

    def run(warp):
        data = warp.active_values(np.array([read(warp) for read in reads]).T.copy()).view(np.uint8)
        if space == "shared":
            warp.block.shared.write(warp, shared_words(warp, where(warp), data.shape[1]), data.view(np.uint32))
        else:
            warp.block.memory.write(where(warp), data)

    return run


@opcode(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16", whole_warp=True)
def load_matrices(kernel, operands, count, transposed):
    """Lanes 8i to 8i + 7 give the rows of matrix i. Lane l receives elements 2 (l % 4) and the next of row l / 4."""
    write, where = targets(kernel, vector(operands[0], count)), address(kernel, operands[1])
    lanes = 8 * int(count)

    def run(warp):
        rows = warp.block.shared.read(warp, shared_words(warp, where(warp)[:lanes], 16))
        if transposed:
            rows = rows.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1).copy().view(np.uint32)
        write(warp, rows.reshape(-1, 32))

    return run


@opcode(r"stmatrix\.sync\.aligned\.m8n8\.x([124])\.shared\.b16", whole_warp=True)
def store_matrices(kernel, operands, count):
    """The reverse of ldmatrix."""
    where, reads = address(kernel, operands[0]), [source(kernel, part, "b32") for part in vector(operands[1], count)]

    def run(warp):
        rows = np.array([read(warp) for read in reads]).reshape(-1, 4)
        warp.block.shared.write(warp, shared_words(warp, where(warp)[: len(rows)], 16), rows)

    return run


@opcode(r"cp\.async\.(cg|ca)\.shared\.global")
def copy_async(kernel, operands, cache):
    """Copies 4, 8 or 16 bytes, or writes as many zeros where the source size is 0. They land only at the wait."""
    to, of, size, *source_size = operands
    if (count := int(size, 0)) not in ((16,) if cache == "cg" else (4, 8, 16)):
        raise ValueError(size)
    destination, origin = address(kernel, to), address(kernel, of)
    wanted = source(kernel, *source_size or [size], "u32")

    def run(warp):
        words, sizes = shared_words(warp, destination(warp), count), warp.active_values(wanted(warp))
        real = sizes == count
        if (copying := np.count_nonzero(real)) != np.count_nonzero(sizes):
            raise Trap(f"not modelled: a source size other than 0 or {count}")
        if copying == len(real):
            data = warp.block.memory.read(origin(warp), count).view(np.uint32)
        else:
            data = np.zeros(words.shape, np.uint32)
            if copying:
                data[real] = warp.block.memory.read(origin(warp)[real], count).view(np.uint32)
        warp.block.shared.begin_write(warp, words)
        warp.copies[-1].append(partial(warp.block.shared.finish_write, warp, words, data))

    return run


def complete(groups, keep):
    """Finish all committed groups but the newest `keep`."""
    while len(groups) - 1 > keep:
        for finish in groups.pop(0):
            finish()


# Groups are kept for a whole warp, so its lanes must agree on them.
@opcode(r"cp\.async\.commit_group", whole_warp=True)
def commit_copies(kernel, operands):
    return lambda warp: warp.copies.append([])


@opcode(r"cp\.async\.wait_group", whole_warp=True)
def wait_for_copies(kernel, operands):
    (keep,) = map(int, operands)
    return lambda warp: complete(warp.copies, keep)
