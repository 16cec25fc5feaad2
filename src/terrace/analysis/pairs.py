"""Dot products of two pairs of 16-bit integers, each pair held in one 32-bit word.

Upstream has no op for this instruction of x86, so it is spelled out, on scalars or on vectors:

    extsi(trunci(a)) * extsi(trunci(b)) + (a >> 16) * (b >> 16)
"""

from terrace.dialects import arith, vector
from terrace.ir import AnyValue, Builder
from terrace.ir.attributes import Elements, IntegerAttr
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
    return (
        (x, y) if x and y and (x, y) == (_high_half_of(high.lhs), _high_half_of(high.rhs)) else None
    )


def _low_half_of(value: AnyValue) -> AnyValue | None:
    half = value.producer.operand if isinstance(value.producer, arith.ExtSI) else None
    is_half = half and element_type(half.type) is I16
    return (
        half.producer.operand
        if half and is_half and isinstance(half.producer, arith.TruncI)
        else None
    )


def _high_half_of(value: AnyValue) -> AnyValue | None:
    if not isinstance(shift := value.producer, arith.ShRSI):
        return None
    amount = (
        shift.rhs.producer.source if isinstance(shift.rhs.producer, vector.Broadcast) else shift.rhs
    )
    bits = arith.constant_value(amount)
    bits = bits.splat if isinstance(bits, Elements) else bits
    return shift.lhs if isinstance(bits, IntegerAttr) and bits.value == 16 else None
