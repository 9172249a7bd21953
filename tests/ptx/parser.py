"""Reads the one kernel in a PTX module."""

import itertools
import re
from dataclasses import dataclass, field

from tests.ptx.memory import Trap

_ENTRY = re.compile(r"(?s)(.*?)\.visible \.entry (\w+)\((.*?)\)(.*?)\{(.*)\}\s*")
# A global variable may be declared; its use is an unknown operand.
_MODULE_LINE = re.compile(r"\.(version|target|address_size|global) .*|\.extern \.shared \.align \d+ \.b8 (\w+)\[\];")
_DIRECTIVES = {".maxntid", ".reqntid", ".minnctapersm", ".maxnreg", ".explicitcluster", ".reqnctapercluster"}
_PARAMETER = re.compile(r"\.param (?:\.[ubs](32|64) [^,]*?(\w+)|\.align \d+ \.b8 (\w+)\[(\d+)\])\s*(?:,|$)")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


@dataclass
class Instruction:
    text: str
    guard: str | None  # a predicate, with "!" if negated
    opcode: str
    operands: list  # strings; a vector is a list of them; an address is (base, offset) or (tensor map, coordinates)
    scopes: list  # for each enclosing { }, from the outermost: its local names and what they stand for


@dataclass
class Kernel:
    name: str
    parameters: dict[str, int]  # name: bytes
    shared_symbols: list[str]
    thread_limit: int | None
    cluster: int | None  # blocks, if the kernel fixes that
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    register_bits: dict[str, int] = field(default_factory=dict)  # 1 for a predicate


def parse(ptx):
    if not (entry := _ENTRY.fullmatch(re.sub(r"//.*", "", ptx))):
        raise Trap("expected a module with one kernel")
    preamble, name, parameters, directives, body = entry.groups()
    shared = []
    for line in filter(None, map(str.strip, preamble.splitlines())):
        if not (match := _MODULE_LINE.fullmatch(line)):
            raise Trap(f"not modelled: {line}")
        shared += filter(None, [match[2]])
    if unknown := set(re.findall(r"\.\w+", directives)) - _DIRECTIVES:
        raise Trap(f"not modelled: {unknown}")
    limit = re.search(r"ntid (\d+)", directives)
    cluster = re.search(r"reqnctapercluster (\d+)", directives)
    sizes = {name or array: int(size or int(bits) // 8) for bits, name, array, size in _PARAMETER.findall(parameters)}
    if re.search(r"\.align (?!64|128)\d+ \.b8 \w+\[128\]", parameters):
        raise Trap("a tensor map must be aligned to 64 bytes")
    if len(sizes) != parameters.count(".param"):
        raise Trap(f"not modelled: a parameter of {parameters}")
    kernel = Kernel(name, sizes, shared, limit and int(limit[1]), cluster and int(cluster[1]))
    _parse_body(body, kernel)
    for instruction in kernel.instructions:  # Labels may come after their use, so names are resolved last.
        instruction.guard = _resolve(instruction.guard, instruction.scopes)
        instruction.operands = _resolve(instruction.operands, instruction.scopes)
    return kernel


def _parse_body(body, kernel):
    scopes, numbers = [], itertools.count()

    def declare(name):
        return scopes[-1].setdefault(name, f"{name}#{next(numbers)}") if scopes else name

    for match in _STATEMENT.finditer(body):
        brace, label, statement = match.groups()
        if brace:
            scopes = [*scopes, {}] if brace == "{" else scopes[:-1]
        elif label:
            kernel.labels[declare(label)] = len(kernel.instructions)
        elif registers := re.fullmatch(r"(?s)\.reg\s*\.(?:pred|[bfsu](16|32|64))\s+(.*)", statement):
            for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", registers[2]):
                for each in [f"{name}{i}" for i in range(int(count))] if count else [name]:
                    kernel.register_bits[declare(each)] = int(registers[1] or 1)
        elif statement and not statement.startswith(".pragma"):
            guard, opcode, rest = re.fullmatch(r"(?s)(?:@(\S+)\s+)?([\w.:]+)(.*)", statement).groups()
            operands = [_operand(text) for text in _OPERAND.findall(rest)]
            kernel.instructions.append(Instruction(" ".join(statement.split()), guard, opcode, operands, scopes))


def _operand(text):
    if text[0] == "{":
        return _OPERAND.findall(text[1:-1])
    if text[0] == "[" and "{" in text:
        return tuple(map(_operand, _OPERAND.findall(text[1:-1])))
    if text[0] == "[":
        base, _, offset = text[1:-1].replace(" ", "").partition("+")
        return base, int(offset or "0", 0)
    return text


def _resolve(operand, scopes):
    if isinstance(operand, list | tuple):
        return type(operand)(_resolve(part, scopes) for part in operand)
    if not isinstance(operand, str) or not scopes:
        return operand
    names = {name: unique for scope in scopes for name, unique in scope.items()}
    return re.sub(r"[%\w$.]+", lambda match: names.get(match[0], match[0]), operand)
