"""Building loop nests, and the arithmetic on their bounds, with constants folded as we go."""

from collections.abc import Callable, Sequence

from terrace.dialects import arith, scf
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Block, Builder, Region
from terrace.ir.types import INDEX

Bounds = tuple[Index, Index, Index]
"""A loop's lower bound, upper bound and step."""


def loop_nest(b: Builder, bounds: Sequence[Bounds]) -> tuple[Builder, list[AnyValue]]:
    """Add empty `scf.for` loops. Give a builder for the innermost body, and the indices."""
    values = {bound: arith.as_value(b, bound) for loop in bounds for bound in loop}
    indices: list[AnyValue] = []
    for lower, upper, step in bounds:
        block = Block([INDEX])
        b.add(scf.For(values[lower], values[upper], values[step], (), Region(block)))
        b = Builder.before(b.inside(block).add(scf.Yield()))
        indices += block.arguments
    return b, indices


def _binary(
    kind: type[arith.Binary], fold: Callable[[int, int], int], neutral: int | None = None
) -> Callable[[Builder, Index, Index], Index]:
    """`neutral` is the right operand that changes nothing."""

    def build(b: Builder, x: Index, y: Index) -> Index:
        left, right = arith.constant_int(x), arith.constant_int(y)
        if left is not None and right is not None and (right or not divides):
            return fold(left, right)
        if neutral is not None and right == neutral:
            return x
        return b.add(kind(arith.as_value(b, x), arith.as_value(b, y))).result

    divides = issubclass(kind, arith.Division)
    return build


subtract = _binary(arith.SubI, lambda x, y: x - y, 0)
maximum = _binary(arith.MaxSI, max)
minimum = _binary(arith.MinSI, min)
ceil_divide = _binary(arith.CeilDivSI, lambda x, y: -(-x // y), 1)
_quotient = _binary(arith.DivUI, lambda x, y: x // y, 1)
_remainder = _binary(arith.RemUI, lambda x, y: x % y)


def trip_count(b: Builder, bounds: Bounds) -> Index:
    """Never negative: two empty ranges must not multiply to a positive number of trips."""
    lower, upper, step = bounds
    return maximum(b, ceil_divide(b, subtract(b, upper, lower), step), 0)


def unravel(b: Builder, number: Index, sizes: Sequence[Index]) -> list[Index]:
    """The indices of the element that comes `number`-th in row-major order."""
    inner: list[Index] = []
    for size in reversed(sizes[1:]):
        inner.append(_remainder(b, number, size))
        number = _quotient(b, number, size)
    return [number, *reversed(inner)] if sizes else []
