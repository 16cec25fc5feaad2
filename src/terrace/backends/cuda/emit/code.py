"""PTX text in the making: registers, nested scopes, and instructions that are computed once.

Each loop body and branch is a scope. A pure instruction is looked up before it is added, and one
that is also cheap goes to the outermost scope that has its operands. No pure instruction traps, so
running one early is safe.
"""

from collections.abc import Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

_FAMILIES = {1: ("%p", "pred"), 16: ("%h", "b16"), 32: ("%r", "b32"), 64: ("%d", "b64")}


class Reg(NamedTuple):
    """A register, of 1 bit if it is a predicate. Its value is fixed within scope `depth`."""

    name: str
    bits: int
    depth: int

    def __str__(self) -> str:
        return self.name

    @property
    def kind(self) -> str:
        return _FAMILIES[self.bits][1]


Operand = Reg | int | str


def listed(operands: Iterable[Operand]) -> str:
    return ", ".join(map(str, operands))


def braced(operands: Iterable[Operand]) -> str:
    return f"{{{listed(operands)}}}"


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list[str])
    known: dict[str, Reg] = field(default_factory=dict[str, Reg])
    floor: int = 0
    """Nothing moves further out than this depth."""


class Code:
    """The body of one kernel."""

    def __init__(self) -> None:
        self._scopes = [_Scope()]
        self._counts = dict.fromkeys(_FAMILIES, 0)
        self._labels = 0
        self.declarations: list[str] = []

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def fresh(self, bits: int) -> Reg:
        self._counts[bits] += 1
        return Reg(f"{_FAMILIES[bits][0]}{self._counts[bits] - 1}", bits, self.depth)

    def do(self, opcode: str, *operands: Operand, when: Reg | None = None) -> None:
        guard = f"@{when} " if when else ""
        self._scopes[-1].lines.append(f"  {guard}{opcode} {listed(operands)}".rstrip() + ";")

    def value(self, bits: int, opcode: str, *operands: Operand) -> Reg:
        """The result of a pure instruction, computed here unless it is known already."""
        return self._pure(self.depth, bits, opcode, operands)

    def early(self, bits: int, opcode: str, *operands: Operand) -> Reg:
        """The result of a pure instruction, computed as soon as its operands are."""
        depth = max((each.depth for each in operands if isinstance(each, Reg)), default=0)
        return self._pure(
            min(max(depth, self._scopes[-1].floor), self.depth), bits, opcode, operands
        )

    def keep_inside(self) -> None:
        """From here to its end, nothing moves out of this scope."""
        self._scopes[-1].floor = self.depth

    def _pure(self, depth: int, bits: int, opcode: str, operands: Iterable[Operand]) -> Reg:
        text = listed(operands)
        key = f"{opcode} {text}"
        for scope in self._scopes[: depth + 1]:
            if key in scope.known:
                return scope.known[key]
        scope = self._scopes[depth]
        scope.known[key] = result = self.fresh(bits)._replace(depth=depth)
        scope.lines.append(f"  {opcode} {result}, {text};")
        return result

    def constant(self, bits: int, number: int) -> Reg:
        if bits == 1:
            return self.early(1, "setp.ne.b32", self.constant(32, number), 0)
        return self.early(bits, f"mov.b{bits}", hex(number % (1 << bits)))

    def copy(self, source: Reg) -> Reg:
        """A new register with the same value, which may be assigned to."""
        self.assign(result := self.fresh(source.bits), source)
        return result

    def assign(self, target: Reg, source: Reg) -> None:
        if target.name != source.name:
            self.do(f"mov.{target.kind}", target, source)

    def negate(self, x: Reg) -> Reg:
        return self.early(1, "not.pred", x)

    def both(self, x: Reg | None, y: Reg | None) -> Reg | None:
        """None stands for true."""
        return self.early(1, "and.pred", x, y) if x and y else x or y

    def select(self, condition: Reg, x: Reg, y: Reg) -> Reg:
        if x.bits > 1:
            return self.value(x.bits, f"selp.b{x.bits}", x, y, condition)
        yes = self.value(1, "and.pred", condition, x)
        return self.value(1, "or.pred", yes, self.value(1, "and.pred", self.negate(condition), y))

    def label(self) -> str:
        self._labels += 1
        return f"$L{self._labels}"

    def place(self, label: str) -> None:
        self._scopes[-1].lines.append(f"{label}:")

    @contextmanager
    def scope(self, label: str | None = None) -> Generator[None]:
        """What is added inside may be skipped or repeated. What moves out goes before `label`."""
        self._scopes.append(_Scope([f"{label}:"] if label else [], floor=self._scopes[-1].floor))
        yield
        inner = self._scopes.pop()
        self._scopes[-1].lines += inner.lines

    @contextmanager
    def when(self, condition: Reg) -> Generator[None]:
        end = self.label()
        with self.scope():
            self.do(f"@!{condition} bra", end)
            yield
        self.place(end)

    @contextmanager
    def braces(self) -> Generator[None]:
        """What is declared inside is not seen outside."""
        self._scopes[-1].lines.append("  {")
        yield
        self._scopes[-1].lines.append("  }")

    def inside(self, x: Reg) -> Reg:
        """A register that this scope assigns to, so that nothing made from it moves out."""
        return x._replace(depth=self.depth)

    def lines(self) -> list[str]:
        registers = [
            f"  .reg .{kind} {prefix}<{self._counts[bits]}>;"
            for bits, (prefix, kind) in _FAMILIES.items()
            if self._counts[bits]
        ]
        return [*registers, *self.declarations, *self._scopes[0].lines]
