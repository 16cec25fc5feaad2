"""Dot products of two pairs of 16-bit integers, each pair held in one 32-bit word.

Upstream has no op for this instruction of x86, so it is spelled out, on scalars or on vectors:

    extsi(trunci(a)) * extsi(trunci(b)) + (a >> 16) * (b >> 16)
"""

from terrace.dialects import arith, vector
from terrace.ir import AnyValue, Builder
from terrace.ir.types import I16, I32, element_type

STEPS = 9
"""The ops in one dot product."""


def dot(b: Builder, x: AnyValue, y: AnyValue) -> AnyValue:
    """On scalars."""
    half = arith.constant(b, 16, I32)
    lows = [b.add(arith.ExtSI(b.add(arith.TruncI(v, I16)).result, I32)).result for v in (x, y)]
    highs = [b.add(arith.ShRSI(v, half)).result for v in (x, y)]
    low, high = (b.add(arith.MulI(each[0], each[1])).result for each in (lows, highs))
    return b.add(arith.AddI(low, high)).result


def factors(value: AnyValue) -> tuple[AnyValue, AnyValue] | None:
    """The two words, if `value` is their dot product."""
    total = value.producer
    if not isinstance(total, arith.AddI) or element_type(value.type) is not I32:
        return None
    low, high = total.lhs.producer, total.rhs.producer
    if not isinstance(low, arith.MulI) or not isinstance(high, arith.MulI):
        return None
    x, y = _low_half_of(low.lhs), _low_half_of(low.rhs)
    highs = _high_half_of(high.lhs), _high_half_of(high.rhs)
    return (x, y) if x and y and (x, y) == highs else None


def _low_half_of(value: AnyValue) -> AnyValue | None:
    match value.producer:
        case arith.ExtSI(operand=half) if isinstance(half.producer, arith.TruncI):
            return half.producer.operand if element_type(half.type) is I16 else None
        case _:
            return None


def _high_half_of(value: AnyValue) -> AnyValue | None:
    shift = value.producer
    return shift.lhs if isinstance(shift, arith.ShRSI) and vector.uniform(shift.rhs) == 16 else None
