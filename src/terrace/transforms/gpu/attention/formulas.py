"""Formulas for one element of a tensor, in terms of a kernel's loops.

Formulas that are equal stand for equal numbers. Integers that depend only on the loops are kept as
linear expressions, so that a mask is the same comparison however the program spelled it.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from terrace.dialects import arith
from terrace.ir import AnyValue, Operation
from terrace.ir.affine import Const, Dim, Expr
from terrace.ir.attributes import FloatAttr, IntegerAttr, scalar_attr
from terrace.ir.types import I1, I32, I64, INDEX, Type, element_type

ROW: Dim = Dim(0)
KEY: Dim = Dim(1)
DEPTH: Dim = Dim(2)
WIDTH: Dim = Dim(3)
"""The loops over queries, over keys, along either, and along a value."""
BATCH = 4
"""The first of the other loops."""
WHOLE_NUMBERS = INDEX, I64, I32
CASTS = arith.ExtF, arith.TruncF
_SMALL = 1 << 24
"""Constants below this cannot make an expression of indices overflow."""


@dataclass(frozen=True)
class Element:
    """`indices` is None if they are not known."""

    tensor: AnyValue
    indices: tuple[Expr, ...] | None

    @property
    def type(self) -> Type:
        return element_type(self.tensor.type)

    def uses(self, loop: Dim) -> bool:
        return any(loop.position in each.dims for each in self.indices or ())


@dataclass(frozen=True)
class Number:
    attribute: FloatAttr | IntegerAttr

    @staticmethod
    def of(value: float, type: Type) -> "Number":
        attribute = scalar_attr(value, type)
        assert isinstance(attribute, FloatAttr | IntegerAttr)
        return Number(attribute)

    @property
    def type(self) -> Type:
        return self.attribute.type

    @property
    def value(self) -> float:
        return self.attribute.value


@dataclass(frozen=True)
class Given:
    """A scalar from outside."""

    value: AnyValue

    @property
    def type(self) -> Type:
        return self.value.type


@dataclass(frozen=True)
class Position:
    expr: Expr
    type: Type


@dataclass(frozen=True)
class Comparison:
    """Whether `expr >= 0` is `holds`. A later key never makes `expr` larger."""

    expr: Expr
    holds: bool
    type: Type = I1


@dataclass(frozen=True)
class Product:
    """A query times a key, times a positive `scale`."""

    scale: float
    type: Type


@dataclass(frozen=True)
class Applied:
    """An elementwise op like `model`."""

    kind: Hashable
    operands: "tuple[Formula, ...]"
    type: Type
    model: Operation = field(compare=False)

    @cached_property
    def size(self) -> int:
        return 1 + sum(each.size if isinstance(each, Applied) else 1 for each in self.operands)


Formula = Element | Number | Given | Position | Comparison | Product | Applied


def operands(formula: Formula | None, *kinds: type[Operation]) -> tuple[Formula, ...]:
    """There are none, unless it is one of these ops."""
    if isinstance(formula, Applied) and isinstance(formula.model, kinds):
        return formula.operands
    return ()


def leaves(formula: Formula) -> Iterator[Formula]:
    if not isinstance(formula, Applied):
        yield formula
        return
    for each in formula.operands:
        yield from leaves(each)


def rebuilt(formula: Formula, change: Callable[[Formula], Formula]) -> Formula:
    """With each leaf changed, and folded again."""
    if not isinstance(formula, Applied):
        return change(formula)
    return applied(formula.model, [rebuilt(each, change) for each in formula.operands])


def factor(expr: Expr, loop: Dim) -> int:
    return expr.linear.terms.get(loop, 0)


def at_least_zero(expr: Expr) -> Formula:
    if isinstance(expr, Const):
        return Number.of(expr.value >= 0, I1)
    return Comparison(-1 - expr, False) if factor(expr, KEY) > 0 else Comparison(expr, True)


def applied(op: Operation, given: Sequence[Formula]) -> Formula:
    type = op.values[0].type
    folded = _on_positions(op, given, type) or _on_truth(op, given) or _scaled(op, given, type)
    kind = op.name, frozenset(op.properties.items())
    return folded or Applied(kind, tuple(given), type, op)


def linear(formula: Formula) -> Expr | None:
    match formula:
        case Position(expr):
            return expr
        case Number(IntegerAttr(value=value)) if formula.type in WHOLE_NUMBERS:
            return Const(value) if abs(value) < _SMALL else None
        case _:
            return None


def _on_positions(op: Operation, given: Sequence[Formula], type: Type) -> Formula | None:
    found = [linear(each) for each in given]
    match op, found:
        case arith.IndexCast() | arith.ExtSI() | arith.TruncI(), [Expr() as x]:
            may_wrap = type is I32 and not _is_gentle(x)
            result = x if type in WHOLE_NUMBERS and not may_wrap else None
        case arith.AddI(), [Expr() as x, Expr() as y]:
            result = x + y
        case arith.SubI(), [Expr() as x, Expr() as y]:
            result = x - y
        case arith.MulI(), [Expr() as x, Const() as y] | [Const() as y, Expr() as x]:
            result = x * y if type is not I32 else None
        case arith.CmpI(predicate="sge" | "sgt" | "sle" | "slt" as how), [Expr() as x, Expr() as y]:
            return at_least_zero((x - y if how[1] == "g" else y - x) - (how[2] == "t"))
        case _:
            result = None
    if result is None or max(map(abs, result.linear.terms.values()), default=0) >= _SMALL:
        return None
    return Position(result, type)


def _is_gentle(expr: Expr) -> bool:
    """Whether it is about as large as the sizes are."""
    terms, constant = expr.linear
    return abs(constant) < _SMALL and all(abs(step) <= 1 for step in terms.values())


def _on_truth(op: Operation, given: Sequence[Formula]) -> Formula | None:
    if isinstance(op, arith.Select):
        return given[1 if given[0].value else 2] if isinstance(given[0], Number) else None
    if op.name not in ("arith.andi", "arith.ori", "arith.xori") or given[0].type is not I1:
        return None
    for known, other in given, given[::-1]:
        if not isinstance(known, Number):
            continue
        if bool(known.value) == (op.name == "arith.andi"):
            return other
        if op.name != "arith.xori":
            return known
        if isinstance(other, Comparison):
            return replace(other, holds=not other.holds)
        if isinstance(other, Number):
            return Number.of(not other.value, I1)
    return None


def multiplier(formula: Formula) -> tuple[Formula, float] | None:
    """What this multiplies or divides by a moderate positive constant, and the factor."""
    product, quotient = operands(formula, arith.MulF), operands(formula, arith.DivF)
    for other, known in filter(None, (product, product[::-1], quotient)):
        if isinstance(known, Number) and 2**-20 < known.value < 2**20:
            return other, known.value if product else 1 / known.value
    return None


def _scaled(op: Operation, given: Sequence[Formula], type: Type) -> Formula | None:
    """A product is scaled once, in f32, and rounded only where something else then uses it."""
    if isinstance(op, CASTS) and isinstance(given[0], Product):
        return Product(given[0].scale, type)
    match multiplier(Applied(None, tuple(given), type, op)):
        case Product(scale), by:
            return Product(scale * by, type)
        case _:
            return None
