"""Counts the warp instructions of an attention kernel's main loop, for each million operations at head size 128.

The main loops are the shortest ones that hold a matrix product or, in a producer warpgroup, a copy. What only a ragged
or masked tile runs is left out, and so are a wait's retries.
"""

import re

from tests.plugins.cuda.sass import disassemble
from trt_attn.plugins.cuda.compiler import compile_variant
from trt_attn.plugins.cuda.variant import Variant

DIM = 128


def loops(cubin: bytes) -> list[list[str]]:
    """The instructions and labels from each backward branch's target to the branch, shortest loop first."""
    instructions: list[str] = []
    labels, found = {}, []
    for label, instruction in re.findall(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(.*?);", disassemble(cubin), re.M):
        instructions.append(instruction or label)
        if label:
            labels[label] = len(instructions)
        if (branch := re.search(r"BRA.*\((\.L\w+)\)", instruction)) and branch[1] in labels:
            found.append(instructions[labels[branch[1]] :])
    # ptxas moves each mbarrier's retry past the end of the kernel, and the jump back from there is no loop.
    return sorted((loop for loop in found if not any(each.startswith("EXIT") for each in loop)), key=len)


def length(loop: list[str], rescaling: bool) -> int:
    """Leave out what a branch skips, unless it holds the softmax, a product, a copy, a wait or a counted rescale."""
    skipped: set[int] = set()
    for start, instruction in enumerate(loop):
        if (branch := re.search(r"BRA.*\((\.L\w+)\)", instruction)) and branch[1] in loop[start:]:
            between = " ".join(loop[start + 1 : (end := loop.index(branch[1]))])
            usual = between.count("EX2") > 8 or re.search("MMA|UTMALDG|LDGSTS|SYNCS", between)
            retries = "NANOSLEEP" in between and not re.search("MMA|UTMALDG|LDGSTS", between)
            if retries or not (usual or (rescaling and "FMUL" in between)):
                skipped.update(range(start + 1, end))
    return sum(index not in skipped and not each.startswith(".L") for index, each in enumerate(loop))


def count(cubin: bytes, warps: int, producers: int = 0, rescaling: bool = True) -> int:
    """`warps` multiply, and `producers` only copy."""

    def shortest(pattern: str) -> int:
        return next(length(loop, rescaling) for loop in loops(cubin) if re.search(pattern, " ".join(loop)))

    return warps * shortest("MMA") + (producers and producers * shortest("LDGSTS|UTMALDG"))


def tile_of(variant: Variant) -> tuple[int, int]:
    rows, keys = map(int, re.findall(r"_(\d+)x(\d+)", variant.name)[0])
    return rows, keys


def rate(instructions: int, rows: int, keys: int) -> int:
    return round(instructions / (4e-6 * rows * keys * DIM))


def our_rate(variant: Variant, rescaling: bool = False) -> int:
    producers = 1 if variant.persistent else 4 if "wgmma" in variant.file else 0
    warps = variant.threads // 32 - (4 if producers else 0)
    return rate(count(compile_variant(variant).cubin, warps, producers, rescaling), *tile_of(variant))
