"""Reads PTX text into kernels, variables and instructions, whose operands stay text.

It knows the shape of statements, and nothing of what an instruction means.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from terrace.errors import Location, ParseError, Source, UnsupportedError

_NAME = r"[A-Za-z_$%][\w$]*"
_IGNORED = re.compile(
    r"\.(?:version|target|address_size|loc|file)\b[^\n]*|//[^\n]*|/\*.*?\*/"
    r"|\.section\b[^{]*\{[^}]*\}|\.pragma\b[^;]*;",
    re.DOTALL,
)
_STATEMENT = re.compile(
    rf"\s*(?:(?P<brace>[{{}}])|(?P<label>{_NAME})\s*:(?!:)"
    rf"|(?:\.visible\s+|\.weak\s+)?\.entry\s+(?P<entry>{_NAME})"
    r"\s*(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{;]*)\{"
    r"|(?P<plain>[^;]*);)"
)
_INSTRUCTION = re.compile(r"(?:@(!?[\w$%]+)\s+)?([a-z][\w.:]*)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,]+")
_VARIABLE = re.compile(
    r"(?P<linkage>\.(?:extern|visible|weak)\s+)?\.(?P<space>global|const|shared|local|param)\s+"
    r"(?:\.align\s+(?P<align>\d+)\s+)?\.[busf](?P<bits>8|16|32|64)\s+(?:\.\w+\s+(?:\d+\s+)?)*"
    rf"(?P<name>{_NAME})\s*(?:\[(?P<count>\d*)\])?\s*(?:=\s*\{{?(?P<values>[^}}]*)\}}?)?\s*"
)
_REGISTERS = re.compile(r"\.reg\s+\.(pred|b?[a-z]\d+(?:x2)?)\s+(.*)", re.DOTALL)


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
        self.variables: dict[str, Variable] = {}
        self.labels: dict[str, int] = {}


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
    text = _IGNORED.sub(lambda found: " " * len(found[0]), text).rstrip()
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
            scope = Scope(scope)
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
        key: [int(number) for number in re.findall(r"\d+", numbers)]
        for key, numbers in re.findall(r"\.(\w+)([\d\s,]*)", found["directives"])
    }
    return Entry(found["entry"], [_variable(each, location) for each in declared], directives)


def _declare(text: str, scope: Scope, location: Location) -> Variable | None:
    if found := _REGISTERS.fullmatch(text):
        type = found[1]
        width = 0 if type == "pred" else 4 if "x2" in type else int(type.lstrip("bfus")) // 8
        for name in "".join(found[2].split()).split(","):
            stem, _, count = name.rstrip(">").partition("<")
            names = [f"{stem}{index}" for index in range(int(count))] if count else [stem]
            scope.registers.update(dict.fromkeys(names, width))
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
    alignment = int(found["align"] or width)
    return Variable(found["name"], found["space"], count * width, alignment, contents)


def bits_of(literal: str) -> int:
    """An integer, or the bits of a float that is written as `0f...` or `0d...`."""
    literal = literal.strip()
    if literal[:2].lower() in ("0f", "0d"):
        return int(literal[2:], 16)
    return int(literal.removesuffix("U"), 0)
