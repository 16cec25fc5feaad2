"""Indices and addresses as sums of multiples of registers, with bounds.

Sums stay symbolic until a register is needed. So constants end up in an access's immediate offset,
the terms that a loop does not change are added outside it, and whatever is known to fit is computed
in 32 bits, though an index has 64.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from terrace.backends.cuda.emit.code import Code, Reg

Bounds = tuple[int, int]
WIDE: Bounds = -(2**63), 2**63 - 1
NARROW: Bounds = -(2**31), 2**31 - 1


def _within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _wrapped(number: int, bits: int = 64) -> int:
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


class Atom(NamedTuple):
    """A register, and the least and the greatest signed number that it may hold."""

    register: Reg
    low: int
    high: int


@dataclass(frozen=True)
class Index:
    """`constant` plus each atom times its factor, modulo 2^64."""

    constant: int = 0
    terms: tuple[tuple[Atom, int], ...] = ()

    @staticmethod
    def of(register: Reg, bounds: Bounds = WIDE) -> "Index":
        full = NARROW if register.bits == 32 else WIDE
        return Index(0, ((Atom(register, *(bounds if _within(bounds, full) else full)), 1),))

    @cached_property
    def bounds(self) -> Bounds:
        ends = [sorted((atom.low * factor, atom.high * factor)) for atom, factor in self.terms]
        found = self.constant + sum(e[0] for e in ends), self.constant + sum(e[1] for e in ends)
        return found if _within(found, WIDE) else WIDE

    @property
    def known(self) -> int | None:
        return None if self.terms else self.constant

    @property
    def bits(self) -> int:
        return 32 if _within(self.bounds, NARROW) else 64

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(_wrapped(self.constant + other), self.terms)
        factors = dict(self.terms)
        for atom, factor in other.terms:
            factors[atom] = _wrapped(factors.get(atom, 0) + factor)
        terms = tuple(term for term in factors.items() if term[1])
        return Index(_wrapped(self.constant + other.constant), terms)

    def __mul__(self, by: int) -> "Index":
        terms = ((atom, _wrapped(factor * by)) for atom, factor in self.terms)
        return Index(_wrapped(self.constant * by), tuple(term for term in terms if term[1]))

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def split(self, unit: int) -> tuple["Index", "Index"]:
        """`whole` and `rest` such that this is `whole * unit + rest`."""
        whole = tuple((atom, f // unit) for atom, f in self.terms if f % unit == 0)
        rest = tuple((atom, f) for atom, f in self.terms if f % unit)
        return Index(self.constant // unit, whole), Index(self.constant % unit, rest)


def resized(code: Code, x: Reg, bits: int) -> Reg:
    return x if x.bits == bits else code.early(bits, f"cvt.s{bits}.s{x.bits}", x)


def held(code: Code, x: Index, bits: int) -> Reg:
    """A register with the lowest `bits` of `x`."""
    if x.terms and bits > x.bits:
        return resized(code, held(code, x, 32), bits)
    total: Reg | None = None
    for atom, factor in sorted(x.terms, key=lambda t: (t[0].register.depth, -t[0].register.bits)):
        term, factor = atom.register, _wrapped(factor, bits)
        widens = term.bits < bits and _within((factor, factor), NARROW)
        if not widens or (factor == 1 and not total):
            term, widens = resized(code, term, bits), False
        how = "wide.s32" if widens else f"lo.s{bits}"
        if factor == 1 and not widens:
            total = code.early(bits, f"add.s{bits}", total, term) if total else term
        elif total:
            total = code.early(bits, f"mad.{how}", term, factor, total)
        else:
            total = code.early(bits, f"mul.{how}", term, factor)
    if not total:
        return code.constant(bits, x.constant)
    number = _wrapped(x.constant, bits)
    return code.early(bits, f"add.s{bits}", total, number) if number else total


def _operand(code: Code, x: Index, bits: int) -> Reg | int:
    return held(code, x, bits) if x.terms else x.constant


def _combine(code: Code, opcode: str, x: Index, y: Index, bounds: Bounds) -> Index:
    """`opcode` lacks its width, which is the least that holds the operands and the result."""
    bits = max(x.bits, y.bits, 32 if _within(bounds, NARROW) else 64)
    result = code.early(bits, f"{opcode}{bits}", held(code, x, bits), _operand(code, y, bits))
    return Index.of(result, bounds)


def multiply(code: Code, x: Index, y: Index) -> Index:
    if not x.terms or not y.terms:
        return x * y.constant if x.terms else y * x.constant
    if x.constant and x.bounds != WIDE:  # So that neighbours share the product.
        return multiply(code, x - x.constant, y) + y * x.constant
    corners = [a * b for a in x.bounds for b in y.bounds]
    return _combine(code, "mul.lo.s", x, y, (min(corners), max(corners)))


def product(code: Code, factors: Iterable[Index]) -> Index:
    total = Index(1)
    for factor in factors:
        total = multiply(code, total, factor)
    return total


def dot(code: Code, xs: Iterable[Index], ys: Iterable[Index]) -> Index:
    return sum((multiply(code, x, y) for x, y in zip(xs, ys, strict=True)), Index())


def extreme(code: Code, name: str, x: Index, y: Index) -> Index:
    """`name` is `min` or `max`."""
    pick = min if name == "min" else max
    if x.bounds[1] <= y.bounds[0] or y.bounds[1] <= x.bounds[0]:
        return pick(x, y, key=lambda each: each.bounds)
    bounds = pick(x.bounds[0], y.bounds[0]), pick(x.bounds[1], y.bounds[1])
    return _combine(code, f"{name}.s", x, y, bounds)


def divide(code: Code, x: Index, y: Index) -> tuple[Index, Index]:
    """The quotient, rounded down, and the remainder, for a positive `y`."""
    whole, by = Index(), y.known
    if by and by > 0 and x.bounds != WIDE and (parts := x.split(by))[1].bounds != WIDE:
        whole, x = parts
    (low, high), least = x.bounds, max(y.bounds[0], 1)
    if low >= 0 and high < least:
        return whole, x
    bounds = (low // least, high // least) if by else (min(low, 0), max(high, 0))
    remainders = 0, max(y.bounds[1] - 1, 0)
    if by and by > 0 and by & by - 1 == 0:
        quotient = _combine(code, "shr.s", x, Index(by.bit_length() - 1), bounds)
        return whole + quotient, _narrowed(code, _combine(code, "and.b", x, y - 1, remainders))
    if low >= 0:
        quotient = _combine(code, "div.u", x, y, bounds)
    else:  # For a negative x this is ~(~x / y).
        sign = _combine(code, "shr.s", x, Index(x.bits - 1), (-1, 0))
        size = _combine(code, "xor.b", x, sign, (0, max(high, ~low)))
        quotient = _combine(code, "xor.b", _combine(code, "div.u", size, y, WIDE), sign, bounds)
    rest = held(code, x - multiply(code, quotient, y), 32 if remainders[1] <= NARROW[1] else 64)
    return whole + _narrowed(code, quotient), Index.of(rest, remainders)


def divide_up(code: Code, x: Index, y: Index) -> Index:
    """The quotient, rounded up, for a positive `y`."""
    if x.bounds[1] + y.bounds[1] <= WIDE[1]:
        return divide(code, x + y - 1, y)[0]
    quotient, rest = divide(code, x, y)
    return quotient + extreme(code, "min", rest, Index(1))


def _narrowed(code: Code, x: Index) -> Index:
    return Index.of(held(code, x, x.bits), x.bounds)


def compare(code: Code, predicate: str, x: Index, y: Index) -> Reg:
    """`predicate` is one of `arith.cmpi`'s."""
    if min(x.bits, y.bits) == max(x.bits, y.bits) == 32 and predicate[0] != "u" and not y.terms:
        x, y = x - x.constant, y - x.constant  # Neighbours then compare the same register.
    bits, sign = max(x.bits, y.bits), "u" if predicate[0] == "u" else "s"
    opcode = f"setp.{predicate[-2:]}.{sign}{bits}"
    return code.early(1, opcode, held(code, x, bits), held(code, y, bits))


def select(code: Code, condition: Reg, x: Index, y: Index) -> Index:
    bits = max(x.bits, y.bits)
    chosen = code.early(bits, f"selp.b{bits}", held(code, x, bits), held(code, y, bits), condition)
    return Index.of(chosen, (min(x.bounds[0], y.bounds[0]), max(x.bounds[1], y.bounds[1])))
