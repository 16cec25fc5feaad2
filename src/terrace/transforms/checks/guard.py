"""Stating what an op needs, and asserting whatever of it cannot be proved."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

from terrace.analysis.linear import Form
from terrace.analysis.ranges import Ranges
from terrace.analysis.shapes import Combined, Extent, Size, trace
from terrace.dialects import arith, cf, math, scf, vector
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Block, Builder, Operation, Value
from terrace.ir.types import F64, I1, I64, ShapedType
from terrace.transforms.checks.allocations import Allocations
from terrace.transforms.checks.prelude import Prelude
from terrace.transforms.indices import materialize

LONGEST_REACH = 2**56
"""Far outside any buffer, yet one such distance for each dimension adds up within 64 bits."""


class Guard:
    """Adds assertions in front of one op."""

    def __init__(
        self,
        op: Operation,
        ranges: Ranges,
        allocations: Allocations,
        preludes: dict[Block, Prelude],
    ) -> None:
        self.op, self.ranges, self.form = op, ranges, ranges.form
        self.allocations, self._preludes = allocations, preludes
        is_enclosed = isinstance(parent := op.parent, scf.InParallel | vector.Mask)
        self.b = Builder.before(parent if parent and is_enclosed else op)
        self.b.location = op.location

    @property
    def prelude(self) -> Prelude:
        """That of the block that the assertions go in."""
        if (block := self.b.block) not in self._preludes:
            self._preludes[block] = Prelude(block)
        self._preludes[block].b.location = self.op.location
        return self._preludes[block]

    def require(self, claims: Sequence[Form], test: Callable[[], AnyValue], message: str) -> None:
        """Assert `test`, which is true just when each claim is at least 0, unless that is known."""
        if not self.ranges.proves(*claims):
            self.insist(test(), message)
            self.ranges.assume(*claims)

    def insist(self, condition: AnyValue, message: str) -> None:
        """`message` gives the cause and then, after a semicolon, a fix."""
        self.b.add(cf.Assert(condition, f"{self.op.name} {message}"))

    def index(self, size: Size) -> Index:
        return materialize(self.b, trace(size) if isinstance(size, Extent) else size)

    def value(self, size: Size) -> AnyValue:
        return arith.as_value(self.b, self.index(size))

    def compare(self, x: Size, predicate: str, y: Size) -> AnyValue:
        lhs = self.value(x)
        rhs = arith.constant(self.b, y, lhs.type) if isinstance(y, int) else self.value(y)
        return self.b.add(arith.CmpI(predicate, lhs, rhs)).result

    def compute(self, kind: type[arith.Binary], x: Size, y: Size) -> AnyValue:
        return self.b.add(kind(self.value(x), self.value(y))).result

    def as_float(self, size: Size) -> AnyValue:
        """A float is exact for the size of any array that exists, and cannot wrap round."""
        if isinstance(size, Value) and size.type is F64:
            return size
        if isinstance(size, int):
            return arith.constant(self.b, float(size), F64)
        if isinstance(size, Combined):
            kind = arith.AddF if size.operator == "+" else arith.MulF
            return reduce(partial(self.compute, kind), map(self.as_float, size.parts))
        integer = self.b.add(arith.IndexCast(self.value(size), I64)).result
        return self.b.add(arith.SIToFP(integer, F64)).result

    def product(self, sizes: Sequence[Size]) -> AnyValue:
        """As a float."""
        return reduce(partial(self.compute, arith.MulF), map(self.as_float, sizes or [1]))

    def is_short(self, factors: Sequence[Size]) -> AnyValue:
        """Whether a distance, which is their product, is at most `LONGEST_REACH` either way."""
        reach = self.b.add(math.AbsF(self.product(factors))).result
        return self.compare_floats(reach, "ole", LONGEST_REACH)

    def compare_floats(self, x: AnyValue, predicate: str, y: AnyValue | int) -> AnyValue:
        return self.b.add(arith.CmpF(predicate, x, self.as_float(y))).result

    def allocated(self, bounds: tuple[Index, Index], *positions: Index) -> AnyValue:
        """Whether each position lies within what `Allocations.bounds` gave."""
        tests = zip(("sge", "slt"), bounds, strict=True)
        return self.all(*(self.compare(x, test, bound) for test, bound in tests for x in positions))

    def within(self, b: Builder) -> "Guard":
        """A guard that adds its ops elsewhere, where this one's knowledge would mislead."""
        inner = Guard(self.op, Ranges(), self.allocations, self._preludes)
        inner.b = b
        return inner

    def all(self, *conditions: AnyValue) -> AnyValue:
        if not conditions:
            return arith.constant(self.b, 1, I1)
        return reduce(partial(self.compute, arith.AndI), conditions)

    def any(self, *conditions: AnyValue) -> AnyValue:
        return reduce(partial(self.compute, arith.OrI), conditions)

    def at_least(self, x: Size, least: int, message: str) -> None:
        self.require([self.form(x) - least], lambda: self.compare(x, "sge", least), message)
        self.defuse(x, range(least, 2**63))

    def not_negative(self, sizes: Iterable[Size]) -> None:
        for size in sizes:
            self.at_least(size, 0, "has a negative size; pass one that is at least 0")

    def defuse(self, x: Size, valid: range) -> None:
        """Replace an operand that is known to fail an assertion, and so is never used.

        Later passes would fold it into the op's types, and make IR that does not verify.
        """
        form = self.form(x)
        if isinstance(x, Value) and not form.terms and form.constant not in valid:
            harmless = arith.constant(self.b, valid.start, x.type)
            x.replace_uses(harmless, lambda use: use.op is self.op)

    def equal(self, x: Size, y: Size, message: str) -> None:
        gap = self.form(x) - self.form(y)
        self.require([gap, -gap], lambda: self.compare(x, "eq", y), message)

    def below(self, index: Size, limit: Size, message: str) -> None:
        """One unsigned comparison, to which a negative index looks huge."""
        claims = [self.form(index), self.form(limit) - self.form(index) - 1]
        self.require(claims, lambda: self.compare(index, "ult", limit), message)

    def inside(self, index: Index, whole: AnyValue, dim: int) -> None:
        self.below(index, Extent(whole, dim), out_of_bounds(whole, dim))


def out_of_bounds(whole: AnyValue, dim: int) -> str:
    return (
        f"is out of bounds in dimension {dim} of {whole.type};"
        " keep each index at least 0 and below the dimension's size"
    )


def extents(value: AnyValue) -> list[Extent]:
    return [Extent(value, dim) for dim in range(value.typed(ShapedType).type.rank)]


Check = Callable[[Any, Guard], None]
CheckT = TypeVar("CheckT", bound=Check)
CHECKS: list[tuple[tuple[type[Operation], ...], Check]] = []


def checks(*kinds: type[Operation]) -> Callable[[CheckT], CheckT]:
    """Register what the ops of these classes need."""

    def register(check: CheckT) -> CheckT:
        CHECKS.append((kinds, check))
        return check

    return register
