"""Reads PTX text into kernels, variables and instructions, whose operands stay text.

It knows the shape of statements, and nothing of what an instruction means.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from terrace import limits
from terrace.errors import Location, ParseError, Source, UnsupportedError

_NAME = r"[A-Za-z_$%][\w$]*+"
_IGNORED = re.compile(
    r"\.(?:version|target|address_size|loc|file)\b[^\n]*|//[^\n]*|/\*.*?\*/"
    r"|\.section\b[^{]*+\{[^}]*+\}|\.pragma\b[^;]*+;|(?P<open>/\*|\.section\b|\.pragma\b)",
    re.DOTALL,
)
_STATEMENT = re.compile(
    rf"\s*+(?:(?P<brace>[{{}}])|(?P<label>{_NAME})\s*:(?!:)"
    rf"|(?:\.visible\s+|\.weak\s+)?\.entry\s+(?P<entry>{_NAME})"
    r"\s*+(?:\((?P<parameters>[^);]*+)\))?(?P<directives>[^{;]*+)\{"
    r"|(?P<plain>[^;]*);)"
)
_INSTRUCTION = re.compile(r"(?:@(!?[\w$%]+)\s+)?([a-z][\w.:]*)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^{}]*+\}|\[[^][]*+\]|\([^()]*+\)|[^,]+")
_VARIABLE = re.compile(
    r"(?P<linkage>\.(?:extern|visible|weak)\s+)?\.(?P<space>global|const|shared|local|param)\s+"
    r"(?:\.align\s+(?P<align>[0-9]{1,9})\s+)?\.[busf](?P<bits>8|16|32|64)\s+(?:\.\w+\s+(?:\d+\s+)?)*"
    rf"(?P<name>{_NAME})\s*+(?:\[(?P<count>[0-9]{{0,18}})\])?\s*+"
    r"(?:=\s*+\{?(?P<values>[^}]*+)\}?)?\s*"
)
_REGISTERS = re.compile(r"\.reg\s+\.(pred|b?f16x2|(?:bf|[bfus])(?:8|16|32|64))\s+(.*)", re.DOTALL)
_REGISTER = re.compile(rf"({_NAME})(?:<([0-9]{{1,9}})>)?")
_NUMBERED = re.compile(r"[1-9][0-9]*|0")


class Variable(NamedTuple):
    name: str
    space: str
    size: int
    """In bytes. It is 0 for dynamic shared memory."""
    alignment: int
    contents: bytes


class Scope:
    """What one pair of braces declares. A register's width is in bytes, and 0 for a predicate."""

    def __init__(self, parent: "Scope | None" = None) -> None:
        self.chain: list[Scope] = [self, *parent.chain] if parent else [self]
        self.registers: dict[str, int] = {}
        self.series: dict[str, tuple[int, int]] = {}
        """How many registers `%r<9>` declares, and their width, by the stem `%r`."""
        self.variables: dict[str, Variable] = {}
        self.labels: dict[str, int] = {}

    def width(self, name: str) -> int | None:
        """Of the register with this name, if it is declared here."""
        if name in self.registers:
            return self.registers[name]
        for cut in range(max(len(name.rstrip("0123456789")), len(name) - 9), len(name)):
            count, width = self.series.get(name[:cut], (0, 0))
            if count and _NUMBERED.fullmatch(name, cut) and int(name[cut:]) < count:
                return width
        return None


class Instruction(NamedTuple):
    opcode: str
    operands: list[str]
    guard: str | None
    scope: Scope
    location: Location


@dataclass
class Entry:
    """A kernel. `directives` holds such as `reqntid`, with their numbers."""

    name: str
    parameters: list[Variable]
    directives: dict[str, list[int]]
    variables: list[Variable] = field(default_factory=list[Variable])
    instructions: list[Instruction] = field(default_factory=list[Instruction])


def parse(text: str, name: str) -> tuple[dict[str, Entry], list[Variable]]:
    """A file's kernels by name, and the variables outside them."""
    source = Source(name, text)

    def blank(found: re.Match[str]) -> str:
        if found["open"]:
            raise ParseError(f"this {found[0]} does not end", Location(source, found.start()))
        return " " * len(found[0])

    text = _IGNORED.sub(blank, text).rstrip()
    entries: dict[str, Entry] = {}
    scope = outermost = Scope()
    entry, position = Entry("", [], {}), 0
    while position < len(text):
        if not (found := _STATEMENT.match(text, position)):
            raise ParseError("this PTX statement does not end", Location(source, position))
        position = found.end()
        location = Location(source, position - len(found[0].lstrip()))
        if found["entry"]:
            entry = entries[found["entry"]] = _entry(found, location)
            scope = Scope(outermost)
            scope.variables = {each.name: each for each in entry.parameters}
        elif found["brace"] == "{":
            if len((scope := Scope(scope)).chain) > limits.REGION_DEPTH:
                raise ParseError(
                    f"braces are nested more than {limits.REGION_DEPTH} deep", location
                )
        elif found["brace"] and scope is not outermost:
            scope = scope.chain[1]
        elif found["label"]:
            scope.labels[found["label"]] = len(entry.instructions)
        elif (plain := found["plain"] or found[0]).startswith("."):
            if (variable := _declare(plain, scope, location)) and scope is not outermost:
                entry.variables.append(variable)
        elif scope is not outermost and (parts := _INSTRUCTION.fullmatch(plain)):
            operands = _OPERAND.findall("".join(parts[3].split()))
            entry.instructions.append(Instruction(parts[2], operands, parts[1], scope, location))
        else:
            raise ParseError("expected a PTX statement", location)
    if scope is not outermost:
        raise ParseError(f"the kernel {entry.name} does not end", Location(source, position))
    return entries, list(outermost.variables.values())


def _entry(found: re.Match[str], location: Location) -> Entry:
    declared = filter(None, map(str.strip, (found["parameters"] or "").split(",")))
    directives = {
        key: [int(number) for number in re.findall(r"[0-9]{1,18}", numbers)]
        for key, numbers in re.findall(r"\.(\w+)([\d\s,]*)", found["directives"])
    }
    return Entry(found["entry"], [_variable(each, location) for each in declared], directives)


def _declare(text: str, scope: Scope, location: Location) -> Variable | None:
    if found := _REGISTERS.fullmatch(text):
        type = found[1]
        width = 0 if type == "pred" else 4 if "x2" in type else int(type.lstrip("bfus")) // 8
        for name in "".join(found[2].split()).split(","):
            if not (register := _REGISTER.fullmatch(name)):
                raise ParseError(f"expected a register's name, found {name[:40]!r}", location)
            if register[2] is None:
                scope.registers[name] = width
            else:
                scope.series[register[1]] = int(register[2]), width
        return None
    if re.match(r"\.extern\s+\.func\b", text):  # Only a call can tell whether we have it.
        return None
    variable = _variable(text, location)
    scope.variables[variable.name] = variable
    return variable


def _variable(text: str, location: Location) -> Variable:
    if not (found := _VARIABLE.fullmatch(text)):
        raise UnsupportedError("the simulator does not know this kind of declaration", location)
    width = int(found["bits"]) // 8
    try:
        values = [bits_of(each) for each in found["values"].split(",")] if found["values"] else []
    except ValueError:
        raise UnsupportedError("the simulator takes only numbers here", location) from None
    count = 1 if found["count"] is None else int(found["count"] or len(values))
    contents = b"".join((value % 256**width).to_bytes(width, "little") for value in values)
    if (alignment := int(found["align"] or width)).bit_count() != 1:
        raise ParseError(f"the alignment {alignment} is not a power of 2", location)
    if len(values) > count:
        raise ParseError(f"{len(values)} values are given for {count} elements", location)
    if count * width > limits.PTX_VARIABLE_BYTES:
        message = f"the simulator takes variables of at most {limits.PTX_VARIABLE_BYTES} bytes"
        raise UnsupportedError(message, location)
    return Variable(found["name"], found["space"], count * width, alignment, contents)


def bits_of(literal: str) -> int:
    """An integer, or the bits of a float that is written as `0f...` or `0d...`."""
    literal = literal.strip()
    if literal[:2].lower() in ("0f", "0d"):
        return int(literal[2:], 16)
    return int(literal.removesuffix("U"), 0)
