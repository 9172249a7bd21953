"""The opcode table, and access to operands.

A decoder takes the kernel, the operands and the groups of its pattern, and returns a function of a warp. The pattern
must match the whole opcode, so a mode that nobody modelled matches nothing.
"""

import re
from functools import cache

import ml_dtypes
import numpy as np

from tests.ptx.memory import Trap

TYPES = {"pred": np.bool_, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
for _bits in (8, 16, 32, 64):
    TYPES |= {f"{kind}{_bits}": getattr(np, f"{'int' if kind == 's' else 'uint'}{_bits}") for kind in "sub"}
RAW = {1: np.bool_, 16: np.uint16, 32: np.uint32, 64: np.uint64}
SPECIAL = ("%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x", "%laneid", "%cluster_ctarank", "%cluster_ctaid.x")
PARAMETERS = 1 << 60  # where the tensor maps among a kernel's parameters lie, 128 bytes apart
LANES = np.arange(32)

_decoders = []


def opcode(pattern, whole_warp=False):
    """Register a decoder. With `whole_warp`, all 32 lanes must reach the instruction together."""

    def register(decoder):
        _decoders.append((re.compile(pattern), decoder, whole_warp))
        return decoder

    return register


@cache
def _look_up(name):
    for pattern, decoder, whole_warp in _decoders:
        if match := pattern.fullmatch(name):
            return decoder, match.groups(), whole_warp
    return None


def decode(kernel, instruction):
    if (found := _look_up(instruction.opcode)) is None:
        raise Trap(f"not modelled: `{instruction.text}`")
    decoder, groups, whole_warp = found
    try:
        return decoder(kernel, instruction.operands, *groups), whole_warp
    except (KeyError, ValueError, TypeError) as error:
        raise Trap(f"not modelled: the operands of `{instruction.text}` ({error!r})") from error


def is_register(kernel, operand):
    return operand in kernel.register_bits or operand in SPECIAL


def source(kernel, operand, type_name):
    """A function from a warp to the operand's 32 values."""
    dtype = np.dtype(TYPES[type_name])
    if operand.startswith("!"):
        plain = source(kernel, operand[1:], "pred")
        return lambda warp: ~plain(warp)
    if is_register(kernel, operand):
        if kernel.register_bits.get(operand, 32) > 8 * dtype.itemsize:  # The low bits of a wider register.
            whole = source(kernel, operand, f"b{kernel.register_bits.get(operand, 32)}")
            return lambda warp: whole(warp).astype(f"u{dtype.itemsize}").view(dtype)
        return lambda warp: value if (value := warp.registers[operand]).dtype is dtype else value.view(dtype)
    if operand in kernel.shared_symbols:
        return lambda warp: np.full(32, warp.block.shared.base, dtype)
    if kernel.parameters.get(operand) == 128:
        number = PARAMETERS + 128 * list(kernel.parameters).index(operand)
    elif operand[:2] == "0f":
        number = int(operand[2:], 16)
    elif dtype.kind in "iub":
        number = int(operand.removesuffix("U"), 0)
    else:
        raise ValueError(operand)
    raw = np.full(32, number % 2**64, np.uint64)
    value = raw != 0 if dtype == np.bool_ else raw.astype(f"u{dtype.itemsize}").view(dtype)
    return lambda warp: value


def target(kernel, operand):
    """A function that gives a warp's active lanes new values of a register. Narrower integers are extended."""
    if operand == "_":
        return lambda warp, value: None
    raw = np.dtype(RAW[kernel.register_bits[operand]])
    size = raw.itemsize

    def write(warp, value):
        if value.itemsize != size:
            value = value.astype(raw)
        if warp.mask is None and operand not in warp.pinned:
            warp.registers[operand] = value
        else:
            warp.set(operand, value)

    return write


def targets(kernel, operands):
    """Like `target` for 32-bit registers, each of which gets one row of the values."""
    if any(kernel.register_bits[operand] != 32 for operand in operands):
        raise ValueError(operands)

    def write(warp, rows):
        if warp.mask is None and not warp.pinned:
            for index, operand in enumerate(operands):  # Indexing is quicker than iterating over an array.
                warp.registers[operand] = rows[index]
        else:
            for operand, row in zip(operands, rows, strict=True):
                warp.set(operand, row)

    return write


def address(kernel, operand):
    """A function from a warp to its active lanes' addresses."""
    base, offset = operand
    wide = kernel.register_bits.get(base) == 64
    read = source(kernel, base, "s64" if wide else "s32")
    offsets = np.full(32, offset, np.int64 if wide else np.int32)
    return lambda warp: warp.active_values(read(warp) + offsets).astype(np.int64)
