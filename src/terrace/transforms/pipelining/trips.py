"""Which trips of a loop exist, in arithmetic that cannot wrap wherever its bounds lie."""

from functools import cached_property

from terrace.dialects import arith, scf
from terrace.ir import AnyValue, Builder
from terrace.ir.types import IntegerType

Guard = AnyValue | bool


def counter_width(loop: scf.For) -> int:
    return loop.lower.type.width if isinstance(loop.lower.type, IntegerType) else 64


def trip_count(loop: scf.For) -> int | None:
    lower, upper, step = map(arith.constant_int, (loop.lower, loop.upper, loop.step))
    if lower is None or upper is None or not step:
        return None
    if loop.unsignedCmp:
        lower, upper, step = (x % 2 ** counter_width(loop) for x in (lower, upper, step))
    return max(-((lower - upper) // step), 0)


class Trips:
    """Answers for looking up to `reach` trips ahead. What it computes stands before the loop."""

    def __init__(self, loop: scf.For, reach: int) -> None:
        self._loop, self._b, self._known = loop, Builder.before(loop), trip_count(loop)
        self._half = 2 ** (counter_width(loop) - 1)
        self._lower, self._step = arith.constant_int(loop.lower), arith.constant_int(loop.step)
        self._less = "ult" if loop.unsignedCmp else "slt"
        self._exists: dict[int, Guard] = {}
        self._plain: tuple[int, int] | None = None
        """The lower bound and the step, if nothing wraps within `reach` steps of that bound."""
        if self._lower is not None and self._step and not loop.unsignedCmp:
            fits = abs(self._lower) + reach * self._step < self._half
            self._plain = (self._lower, self._step) if fits else None

    def _number(self, number: int) -> AnyValue:
        wrapped = (number + self._half) % (2 * self._half) - self._half
        return arith.constant(self._b, wrapped, self._loop.lower.type)

    def _apply(self, kind: type[arith.Binary], x: AnyValue, y: AnyValue) -> AnyValue:
        return self._b.add(kind(x, y)).result

    def _steps(self, count: int) -> AnyValue:
        if self._step is not None:
            return self._number(count * self._step)
        return self._apply(arith.MulI, self._loop.step, self._number(count))

    @cached_property
    def _count(self) -> AnyValue:
        """To be read as unsigned, as the distance between the bounds is."""
        loop, one = self._loop, self._number(1)
        runs = self._b.add(arith.CmpI(self._less, loop.lower, loop.upper)).result
        span = self._apply(arith.SubI, self._apply(arith.SubI, loop.upper, loop.lower), one)
        further = self._apply(arith.DivUI, span, self._apply(arith.MaxUI, loop.step, one))
        count = self._apply(arith.AddI, further, one)
        return self._b.add(arith.Select(runs, count, self._number(0))).result

    def has_at_least(self, count: int) -> bool:
        """Whether that is known before the program runs."""
        return count <= (self._known or 0)

    def exists(self, trip: int) -> Guard:
        """Whether the loop has this trip, counting from 0."""
        if self._known is not None:
            return trip < self._known
        if trip not in self._exists:
            if self._plain:
                lower, step = self._plain
                test = arith.CmpI("slt", self._number(lower + trip * step), self._loop.upper)
            else:
                test = arith.CmpI("ult", self._number(trip), self._count)
            self._exists[trip] = self._b.add(test).result
        return self._exists[trip]

    def first_of_last(self, count: int) -> AnyValue:
        """The induction variable of the first of the last `count` trips, or of all if fewer."""
        if self._known is not None:
            return self.advanced(self._b, self._loop.lower, max(self._known - count, 0))
        last = self._apply(arith.MinUI, self._count, self._number(count))
        before = self._apply(arith.SubI, self._count, last)
        distance = self._apply(arith.MulI, before, self._loop.step)
        return self._apply(arith.AddI, self._loop.lower, distance)

    def limit(self, count: int) -> AnyValue:
        """What the induction variable is below as long as `count` more trips follow."""
        if self._known is not None or not self._plain:
            return self.first_of_last(count)
        upper = self._apply(arith.MaxSI, self._loop.upper, self._loop.lower)
        return self._apply(arith.SubI, upper, self._steps(count))

    def followed(self, b: Builder, counter: AnyValue, count: int) -> Guard:
        """Whether `count` more trips follow the one with this induction variable."""
        return not count or b.add(arith.CmpI(self._less, counter, self.limit(count))).result

    def advanced(self, b: Builder, counter: AnyValue, count: int) -> AnyValue:
        """The induction variable `count` trips on. It may wrap if there is no such trip."""
        if not count:
            return counter
        if (start := arith.constant_int(counter)) is not None and self._step is not None:
            return self._number(start + count * self._step)
        return b.add(arith.AddI(counter, self._steps(count))).result
