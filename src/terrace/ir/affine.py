"""Affine expressions, maps and integer sets.

The constructors keep an expression as it was written. The operators (`+`, `-`, `*`, `//`, `%`)
and `substitute` give a normal form: a sum of multiples of distinct atoms, then a constant.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from terrace.ir.interned import Interned

Operator = Literal["+", "*", "mod", "floordiv", "ceildiv"]
Compute = Callable[[Operator, Any, Any], Any]


def _compute(operator: Operator, x: Any, y: Any) -> Any:
    match operator:
        case "+":
            return x + y
        case "*":
            return x * y
        case "mod":
            return x % y
        case "floordiv":
            return x // y
        case "ceildiv":
            return (x + y - 1) // y


class Linear(NamedTuple):
    """An expression as multiples of atoms (dimensions, symbols, divisions) plus a constant."""

    terms: Mapping["Expr", int]
    constant: int


class Expr(Interned):
    """An integer expression over a map's dimensions and symbols."""

    @cached_property
    def linear(self) -> Linear:
        match self:
            case Const(value=value):
                return Linear({}, value)
            case Binary(operator="+", lhs=lhs, rhs=rhs):
                terms = dict(lhs.linear.terms)
                for atom, factor in rhs.linear.terms.items():
                    terms[atom] = terms.get(atom, 0) + factor
                kept = {atom: factor for atom, factor in terms.items() if factor}
                return Linear(kept, lhs.linear.constant + rhs.linear.constant)
            case Binary(operator="*", lhs=lhs, rhs=rhs):
                for (terms, constant), by in (lhs.linear, rhs.linear), (rhs.linear, lhs.linear):
                    if not by.terms:
                        scaled = {a: f * by.constant for a, f in terms.items() if by.constant}
                        return Linear(scaled, constant * by.constant)
            case _:
                pass
        return Linear({self: 1}, 0)

    @cached_property
    def dims(self) -> frozenset[int]:
        """The positions of the dimensions that this mentions."""
        return frozenset(leaf.position for leaf in self.leaves() if isinstance(leaf, Dim))

    @cached_property
    def divides_by_zero(self) -> bool:
        """Whether some divisor in this is a constant, and zero."""
        if not isinstance(self, Binary):
            return False
        if self.lhs.divides_by_zero or self.rhs.divides_by_zero:
            return True
        if self.operator in ("+", "*"):
            return False
        is_constant = all(isinstance(leaf, Const) for leaf in self.rhs.leaves())
        return is_constant and self.rhs.evaluate(()) == 0

    def leaves(self) -> Iterator["Expr"]:
        pending: list[Expr] = [self]
        while pending:
            if isinstance(expr := pending.pop(), Binary):
                pending += expr.rhs, expr.lhs
            else:
                yield expr

    def evaluate(
        self, dims: Sequence[Any], symbols: Sequence[Any] = (), compute: Compute = _compute
    ) -> Any:
        """Compute this from integers, arrays of integers, or other expressions.

        For other operands, `compute` applies one operator. It gets constants as Python integers.
        """
        match self:
            case Dim(position=position):
                return dims[position]
            case Symbol(position=position):
                return symbols[position]
            case Const(value=value):
                return value
            case _:
                assert isinstance(self, Binary)
                x = self.lhs.evaluate(dims, symbols, compute)
                return compute(self.operator, x, self.rhs.evaluate(dims, symbols, compute))

    def substitute(
        self, dims: Sequence["Expr | int"], symbols: Sequence["Expr | int"] = ()
    ) -> "Expr":
        return _substituted(self, tuple(dims), tuple(symbols))

    def __add__(self, other: "Expr | int") -> "Expr":
        return _normalized("+", self, other)

    def __mul__(self, other: "Expr | int") -> "Expr":
        return _normalized("*", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: "Expr | int") -> "Expr":
        return self + other * -1

    def __rsub__(self, other: int) -> "Expr":
        return self * -1 + other

    def __floordiv__(self, other: "Expr | int") -> "Expr":
        return _divide(self, as_expr(other))[0]

    def __mod__(self, other: "Expr | int") -> "Expr":
        return _divide(self, as_expr(other))[1]

    def __rfloordiv__(self, other: int) -> "Expr":
        return Const(other) // self

    def __rmod__(self, other: int) -> "Expr":
        return Const(other) % self


class Dim(Expr):
    position: int


class Symbol(Expr):
    position: int


class Const(Expr):
    value: int


class Binary(Expr):
    operator: Operator
    lhs: Expr
    rhs: Expr


def as_expr(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else Const(value)


def _in_normal_form(expr: Expr) -> Expr:
    if not isinstance(expr, Binary):
        return expr
    return _compute(expr.operator, _in_normal_form(expr.lhs), _in_normal_form(expr.rhs))


def collapsed(expr: Expr) -> Expr:
    """The dimension or the 0 that `expr` comes to, as `d0 + 0` does; else `expr` itself."""
    simple = _in_normal_form(expr)
    return simple if isinstance(simple, Dim) or simple is Const(0) else expr


@lru_cache(4096)
def _substituted(expr: Expr, dims: tuple[Expr | int, ...], symbols: tuple[Expr | int, ...]) -> Expr:
    return as_expr(expr.evaluate(dims, symbols))


@lru_cache(4096)
def _normalized(operator: Operator, x: Expr, y: Expr | int) -> Expr:
    return _sum(*Binary(operator, x, as_expr(y)).linear)


def _sum(terms: Mapping[Expr, int], constant: int) -> Expr:
    def rank(atom: Expr) -> tuple[int, int]:
        if isinstance(atom, Dim | Symbol):
            return isinstance(atom, Symbol), atom.position
        return 2, 0

    parts = [
        atom if terms[atom] == 1 else Binary("*", atom, Const(terms[atom]))
        for atom in sorted(terms, key=rank)
    ]
    total, *rest = [*parts, Const(constant)] if constant or not parts else parts
    for part in rest:
        total = Binary("+", total, part)
    return total


def _divide(x: Expr, by: Expr) -> tuple[Expr, Expr]:
    """The quotient and the remainder, with exact multiples of a constant divisor taken out."""
    if not isinstance(by, Const) or by.value <= 0:
        return Binary("floordiv", x, by), Binary("mod", x, by)
    terms, constant = x.linear
    exact = {atom: f // by.value for atom, f in terms.items() if f % by.value == 0}
    whole = _sum(exact, constant // by.value)
    rest = _sum({a: f for a, f in terms.items() if a not in exact}, constant % by.value)
    if isinstance(rest, Const):
        return whole, rest
    return whole + Binary("floordiv", rest, by), Binary("mod", rest, by)


class AffineMap(Interned):
    """A function from `dims` dimensions and `symbols` symbols to a tuple of integers."""

    dims: int
    symbols: int
    results: tuple[Expr, ...]

    @staticmethod
    def of(dims: int, results: Iterable[Expr | int]) -> "AffineMap":
        return AffineMap(dims, 0, tuple(map(as_expr, results)))

    @staticmethod
    def selecting(dims: int, positions: Iterable[int]) -> "AffineMap":
        return AffineMap(dims, 0, tuple(map(Dim, positions)))

    @staticmethod
    @cache
    def identity(rank: int) -> "AffineMap":
        return AffineMap.selecting(rank, range(rank))

    @cached_property
    def positions(self) -> tuple[int, ...] | None:
        """The dimension that each result is, if the results are distinct plain dimensions."""
        found = tuple(e.position for e in self.results if isinstance(e, Dim))
        return found if len(set(found)) == len(self.results) else None

    @property
    def is_permutation(self) -> bool:
        return len(self.results) == self.dims and self.positions is not None

    @property
    def is_identity(self) -> bool:
        return self is AffineMap.identity(self.dims)

    @cached_property
    def used_dims(self) -> frozenset[int]:
        return frozenset(d for result in self.results for d in result.dims)

    def strides(self) -> list[int | None] | None:
        """As a memref's layout: each stride and then the offset, None where a symbol gives it."""
        if len(self.results) != 1:
            return None
        found: list[int | None] = [0] * (self.dims + 1)
        pending = [(self.results[0], False)]
        for expr, times_symbol in pending:
            terms, constant = expr.linear
            if constant:
                found[-1] = None if times_symbol else constant
            for atom, factor in terms.items():
                match atom:
                    case Dim(position=position):
                        found[position] = None if times_symbol else factor
                    case _ if not atom.dims:
                        found[-1] = None
                    case Binary(operator="*", lhs=lhs, rhs=rhs):
                        pending.append((lhs if lhs.dims else rhs, True))
                    case _:
                        return None
        return found

    def evaluate(self, operands: Sequence[Any], compute: Compute = _compute) -> list[Any]:
        """Apply this to its dimensions, then its symbols."""
        dims, symbols = operands[: self.dims], operands[self.dims :]
        return [result.evaluate(dims, symbols, compute) for result in self.results]

    def substitute(self, dims: Sequence[Expr | int], new_dims: int) -> "AffineMap":
        """Replace each dimension of a map without symbols by an expression over new ones."""
        return AffineMap.of(new_dims, (e.substitute(dims) for e in self.results))


class IntegerSet(Interned):
    """The points at which each constraint is zero (if paired with True) or at least zero."""

    dims: int
    symbols: int
    constraints: tuple[tuple[Expr, bool], ...]
