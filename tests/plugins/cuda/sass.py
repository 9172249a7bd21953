"""Checks what ptxas made of a kernel's wgmma, which the interpreter cannot see. Both follow every path of the SASS."""

import re
import subprocess
import tempfile
from functools import cache, lru_cache
from importlib.metadata import files
from typing import NamedTuple

_WRITES_NO_REGISTER = re.compile(r"ST[GLS]|LDGSTS|BAR|BRA|RET|WARPSYNC|NANOSLEEP|[FIH]SETP|R2P|UTMA")


@cache
def disassemble(cubin):
    nvdisasm = next(path.locate() for path in files("nvidia-cuda-nvdisasm") if path.name == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([nvdisasm, "-c", file.name], capture_output=True, text=True, check=True).stdout


class Instruction(NamedTuple):
    text: str
    guarded: bool
    writes: frozenset  # register numbers
    names: frozenset  # the first register of each operand
    a_operand: frozenset  # of a wgmma
    successors: list


def _span(operand, count):
    first = re.match(r"R(\d+)", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())


def _width(opcode):
    if product := re.match(r"[HQI]GMMA\.64x(\d+)", opcode):
        return int(product[1]) // 2
    if matrices := re.fullmatch(r"LDSM.*\.([24])", opcode):
        return int(matrices[1])
    return 4 if ".128" in opcode else 2 if re.search(r"\.64|\.WIDE|^CS2R$", opcode) else 1


@lru_cache(maxsize=1)
def parse(listing):
    texts, labels = [], {}
    for label, text in re.findall(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing, re.M):
        labels[label] = len(texts)
        texts += [text] if text else []
    instructions = []
    for index, text in enumerate(texts):
        guard, opcode, rest = re.fullmatch(r"(@\S+ )?(\S+) ?(.*)", text).groups()
        operands = rest.split(", ")
        result = next((each for each in operands[:2] if not re.fullmatch(r"U?P[T\d]", each)), "")
        writes = frozenset() if _WRITES_NO_REGISTER.match(opcode) else _span(result, _width(opcode))
        jumps = [labels[re.search(r"\((\.L\w+)\)", rest)[1]]] if opcode.startswith("BRA") else []
        ends = opcode.split(".")[0] in ("BRA", "EXIT", "RET") and not guard and len(operands) == 1
        a_operand = _span(operands[1], 4) if "GMMA" in opcode else frozenset()
        names = frozenset(map(int, re.findall(r"\bR(\d+)", rest)))
        following = [] if ends or index + 1 == len(texts) else [index + 1]
        instructions.append(Instruction(text, bool(guard), writes, names, a_operand, jumps + following))
    return instructions


def touched_in_flight(listing):
    """The instructions that write a register of a wgmma, or read its result, before the wait for it."""
    instructions, found = parse(listing), set()
    pending = [(0, ((),))]  # a place, and the groups in flight there; the last is uncommitted
    seen = set(pending)
    while pending:
        index, groups = pending.pop()
        each, flying = instructions[index], [instructions[at] for group in groups for at in group]
        if "GMMA" in each.text:
            groups = (*groups[:-1], tuple(sorted({*groups[-1], index})), *[()] * each.text.endswith("gsb0"))[-4:]
            if any(each.writes & other.a_operand or each.a_operand & other.writes for other in flying):
                found.add(each.text)
        elif wait := re.search(r"DEPBAR\.LE gsb0, (\w+)", each.text):
            groups = groups[-1 - int(wait[1], 0) :]
        elif any(each.writes & other.a_operand or (each.writes | each.names) & other.writes for other in flying):
            found.add(each.text)
        fresh = {(successor, groups) for successor in each.successors} - seen
        seen |= fresh
        pending += fresh
    return sorted(found)


def overwritten_operands(listing):
    """The instructions that overwrite an A operand which a later round of a loop still needs.

    ptxas 13.0 can take a register for dead after the wgmma that reads it, though the loop comes back to that wgmma. Q,
    and an 8-bit P, are each made in one place, so a second write that reaches their product is that fault.
    """
    instructions, found = parse(listing), set()
    predecessors = [[] for _ in instructions]
    for index, each in enumerate(instructions):
        for successor in each.successors:
            predecessors[successor].append(index)
    for index, product in enumerate(instructions):
        for register in product.a_operand if "tnspB" not in product.text else ():
            pending, seen, writers = [index], set(), set()
            while pending:
                for at in set(predecessors[pending.pop()]) - seen:
                    seen.add(at)
                    writers |= {at} if register in instructions[at].writes else set()
                    pending += [at] if at not in writers or instructions[at].guarded else []
            found |= {instructions[at].text for at in writers if at > index and len(writers) > 1}
    return sorted(found)
