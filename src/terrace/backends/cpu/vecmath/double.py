"""Our own functions in f64, from their Taylor series. Arguments near the ends go to libm."""

import math
from collections.abc import Callable

from terrace.backends.cpu.vecmath.body import Body

# ln 2 in two parts. The first is short enough for its product with any exponent to be exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_BIAS, _FRACTION_BITS = 1023, 52
_SQRT_HALF = 0x3FE6A09E667F3BCD


def exponential(b: Body, x: str, degree: int) -> str:
    """2^n exp(r) for x = n ln 2 + r, where the result is a normal number."""
    # Adding this rounds to a whole number n, and leaves its biased exponent in the lowest bits.
    rounder = 1.5 * 2**_FRACTION_BITS + _BIAS
    shifted = b.muladd(x, 1 / math.log(2), rounder)
    n = b.op("fsub", shifted, rounder)
    r = b.muladd(n, -_LN2_LOW, b.muladd(n, -_LN2_HIGH, x))
    series = b.horner(r, [1 / math.factorial(power) for power in range(2, degree + 1)])
    near_one = b.op("fadd", b.muladd(b.op("fmul", r, r), series, r), 1.0)
    return b.op("fmul", near_one, b.from_bits(b.op("shl", b.bits(shifted), _FRACTION_BITS)))


def logarithm(b: Body, x: str, terms: int) -> str:
    """e ln 2 + 2 atanh(f / (2 + f)) for a positive normal x = 2^e (1 + f), with 1 + f near 1."""
    offset = b.op("add", b.bits(x), (_BIAS << _FRACTION_BITS) - _SQRT_HALF)
    # AVX2 converts no 64-bit integers, so the exponent is put into the fraction of 2^52.
    biased = b.op("or", b.op("lshr", offset, _FRACTION_BITS), (_BIAS + 52) << _FRACTION_BITS)
    e = b.op("fsub", b.from_bits(biased), 2.0**_FRACTION_BITS + _BIAS)
    fraction = b.op("and", offset, (1 << _FRACTION_BITS) - 1)
    f = b.op("fsub", b.from_bits(b.op("add", fraction, _SQRT_HALF)), 1.0)
    s = b.op("fdiv", f, b.op("fadd", f, 2.0))
    square, half = b.op("fmul", s, s), b.op("fmul", b.op("fmul", f, f), 0.5)
    rest = b.muladd(square, b.horner(square, [2 / (2 * k + 3) for k in range(terms)]), half)
    # 2s is f - half + s half. Only f is large, so it is added last but for the exponent.
    small = b.op("fsub", b.muladd(s, rest, b.op("fmul", e, _LN2_LOW)), half)
    return b.muladd(e, _LN2_HIGH, b.op("fadd", f, small))


def _exp(b: Body, x: str) -> str:
    vanishes = b.op("fcmp olt", x, -746.0)  # As all the masked lanes of a softmax do.
    kept = b.select(vanishes, 0.0, x)
    usual = b.select(vanishes, 0.0, exponential(b, kept, degree=13))
    return b.libm_for(b.op("fcmp ogt", b.intrinsic("fabs", kept), 708.0), "exp", [x], usual)


def _log(b: Body, x: str) -> str:
    odd = b.op("or", b.op("fcmp ult", x, 2.0**-1022), b.op("fcmp oeq", x, math.inf), "i1")
    return b.libm_for(odd, "log", [x], logarithm(b, x, terms=10))


OWN: dict[str, Callable[..., str]] = {"exp": _exp, "log": _log}
