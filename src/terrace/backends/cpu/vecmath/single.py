"""Our own functions in f32, with the error bounds of docs/numerics.md."""

import math
from collections.abc import Callable, Sequence

from terrace.backends.cpu.vecmath import double
from terrace.backends.cpu.vecmath import polynomials as fit
from terrace.backends.cpu.vecmath.body import Body, Operand

# ln 2 in two parts. The first is short enough for its product with any exponent to be exact.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = math.log(2) - _LN2_HIGH

# Adding this rounds to a whole number n, and leaves n + 151 in the sum's lowest bits.
_ROUNDER = 1.5 * 2**23 + 151


def _reduce(b: Body, x: str) -> tuple[str, str]:
    """For x = n ln 2 + r with |r| <= ln 2 / 2: n + _ROUNDER, and r."""
    shifted = b.muladd(x, 1 / math.log(2), _ROUNDER)
    n = b.op("fsub", shifted, _ROUNDER)
    return shifted, b.muladd(n, -_LN2_LOW, b.muladd(n, -_LN2_HIGH, x))


def _power(b: Body, x: str, shifted: str, r: str, series: Sequence[float], log2: float) -> str:
    """2^n (1 + r P(r)), where `log2` is how far x must rise to double that.

    It is computed as 2^(n + 24) times 2^-24 of the series, so that a denormal result is rounded
    only once. At the lowest n the first factor is 0: an underflow would cost some CPUs a hundred
    cycles, and a masked softmax is full of such lanes.
    """
    scale = b.op("shl", b.bits(shifted), 23)
    small = b.horner(r, [term * 2.0**-24 for term in (1.0, *series)])

    def large() -> str:
        """Here 2^(n + 24) is no float."""
        part = b.op("fmul", small, b.from_bits(b.op("sub", scale, 64 << 23)))
        return b.select(b.op("fcmp ogt", x, 129 * log2), math.inf, b.op("fmul", part, 2.0**64))

    usual = b.op("fmul", small, b.from_bits(scale))
    return usual if b.small else b.rarely(b.op("fcmp ogt", x, 100 * log2), large, usual)


def _exp(b: Body, x: str) -> str:
    shifted, r = _reduce(b, b.at_least(x, -104.6))
    return _power(b, x, shifted, r, (1.0, *fit.EXP), math.log(2))


def _exp2(b: Body, x: str) -> str:
    clamped = b.at_least(x, -151.0)
    shifted = b.op("fadd", clamped, _ROUNDER)
    r = b.op("fsub", clamped, b.op("fsub", shifted, _ROUNDER))
    return _power(b, x, shifted, r, fit.EXP2, 1.0)


def _expm1(b: Body, x: str) -> str:
    """2 (s expm1(r) + s - 1/2) with s = 2^(n - 1), which is finite even where 2^n is not."""
    shifted, r = _reduce(b, b.at_least(b.at_most(x, 89.0), -20.0))
    y = b.muladd(b.op("fmul", r, r), b.horner(r, fit.EXPM1), r)
    s = b.from_bits(b.op("shl", b.op("sub", b.bits(shifted), 25), 23))
    half = b.muladd(s, y, b.op("fsub", s, 0.5))
    return _unless_tiny(b, x, b.op("fadd", half, half))


def _unless_tiny(b: Body, x: str, y: str) -> str:
    """y, or x where a function with slope 1 at 0 rounds to that. This keeps -0 and denormals."""
    return b.select(b.op("fcmp olt", b.intrinsic("fabs", x), 2.0**-25), x, y)


def _logarithm(b: Body, x: str, base: float, correction: str | None = None) -> str:
    """(e ln 2 + log1p(f) + correction) / ln(base), for x = 2^e (1 + f) and 1 + f near 1."""
    sqrt_half = 0x3F3504F3
    denormal = b.op("fcmp olt", x, 2.0**-126)
    bits = b.bits(b.select(denormal, b.op("fmul", x, 2.0**23), x))
    offset = b.op("sub", bits, sqrt_half)
    e = b.cast("sitofp", b.op("ashr", offset, 23), "i32", "float")
    e = b.op("fsub", e, b.select(denormal, 23.0, 0.0))
    f = b.op("fsub", b.from_bits(b.op("add", b.op("and", offset, 0x7FFFFF), sqrt_half)), 1.0)
    tail = b.op("fmul", b.op("fmul", f, f), b.horner(f, fit.LOG1P))
    if correction:
        tail = b.op("fadd", tail, correction)
    # Both constants are split, and the small terms are added first.
    per_f, per_e = 1 / math.log(base), math.log(2, base)
    per_f_high, per_e_high = round(per_f * 2**12) / 2**12, round(per_e * 2**12) / 2**12
    y = b.op("fmul", tail, per_f)
    for x_part, factor in [
        (e, per_e - per_e_high),
        (f, per_f - per_f_high),
        (f, per_f_high),
        (e, per_e_high),
    ]:
        y = b.muladd(x_part, factor, y) if factor else y
    y = b.select(b.op("fcmp ult", x, 0.0), math.nan, y)
    y = b.select(b.op("fcmp oeq", x, 0.0), -math.inf, y)
    return b.select(b.op("fcmp oeq", x, math.inf), math.inf, y)


def _log1p(b: Body, x: str) -> str:
    total = b.op("fadd", x, 1.0)
    lost = b.op("fsub", x, b.op("fsub", total, 1.0))
    return _unless_tiny(b, x, _logarithm(b, total, math.e, b.op("fdiv", lost, total)))


def _sigmoidal(b: Body, x: str, p: Sequence[float], q: Sequence[float], limit: float) -> str:
    """x P(x^2) / Q(x^2), within [-1, 1]. The quotient reaches 1 at `limit`."""
    x = b.at_least(b.at_most(x, limit), -limit)
    square = b.op("fmul", x, x)
    y = b.op("fdiv", b.op("fmul", x, b.horner(square, p)), b.horner(square, q))
    return b.at_least(b.at_most(y, 1.0), -1.0)


def _sine(b: Body, x: str, name: str) -> str:
    """(-1)^n sin(r) for x = (n - phase) pi + r, where cos has the phase 1/2 and sin has 0."""
    phase, pi_high = (0.5 if name == "cos" else 0.0), round(math.pi * 2**24) / 2**24
    pi_low = math.pi - pi_high + math.sin(math.pi)  # The last term is what math.pi lacks of pi.

    def wide(opcode: str, y: Operand, z: Operand) -> str:
        return b.op(opcode, y, z, "double")

    # In f64, because r can be as small as 2^-30 of x.
    exact = b.cast("fpext", x, "float", "double")
    shifted = wide("fadd", wide("fadd", wide("fmul", exact, 1 / math.pi), phase), 1.5 * 2**52)
    turns = wide("fsub", wide("fsub", shifted, 1.5 * 2**52), phase)
    rest = wide("fsub", exact, wide("fmul", turns, pi_high))
    r = b.cast("fptrunc", wide("fsub", rest, wide("fmul", turns, pi_low)), "double", "float")
    square = b.op("fmul", r, r)
    y = b.muladd(b.op("fmul", r, square), b.horner(square, fit.SIN), r)
    y = b.at_least(b.at_most(y, 1.0), -1.0)  # Rounding can pass 1, where acos would give NaN.
    n = b.cast("trunc", b.cast("bitcast", shifted, "double", "i64"), "i64", "i32")
    y = b.from_bits(b.op("xor", b.bits(y), b.op("shl", n, 31)))
    if name == "sin":
        y = _unless_tiny(b, x, y)
    # Huge angles need hundreds of digits of pi. They are rare, and libm has those.
    huge = b.op("fcmp ogt", b.intrinsic("fabs", x), 2.0**24)
    return b.libm_for(huge, name, [x], y)


def _angle(b: Body, y: str, x: Operand) -> tuple[str, str]:
    """atan2(y, x), and the lanes in which the slope is NaN, such as 0 / 0, where it is wrong."""
    across, up = b.intrinsic("fabs", x), b.intrinsic("fabs", y)
    steep = b.op("fcmp ogt", up, across)
    longer = b.select(steep, up, across)
    t = b.op("fdiv", b.select(steep, across, up), longer)
    square = b.op("fmul", t, t)
    angle = b.muladd(b.op("fmul", t, square), b.horner(square, fit.ATAN), t)
    angle = b.select(steep, b.op("fsub", math.pi / 2, angle), angle)
    angle = b.select(b.op("fcmp olt", x, 0.0), b.op("fsub", math.pi, angle), angle)
    return b.intrinsic("copysign", angle, y), b.op("fcmp uno", t, t)


def _atan2(b: Body, y: str, x: str) -> str:
    angle, undefined = _angle(b, y, x)
    return b.libm_for(undefined, "atan2", [y, x], angle)


def _pow(b: Body, x: str, y: str) -> str:
    """exp(y ln x) in f64, which leaves so many digits to spare that short series do."""
    wide = b.in_f64()
    base, exponent = (b.cast("fpext", each, "float", "double") for each in (x, y))
    product = wide.op("fmul", exponent, double.logarithm(wide, base, terms=6))
    power = double.exponential(wide, wide.at_least(wide.at_most(product, 95.0), -110.0), degree=9)
    finite = b.op("fcmp olt", b.op("fadd", x, b.intrinsic("fabs", y)), math.inf)
    plain = b.op("and", b.op("fcmp ogt", x, 0.0), finite, "i1")
    usual = b.cast("fptrunc", power, "double", "float")
    return b.libm_for(b.op("xor", plain, 1, "i1"), "powf", [x, y], usual)


_UNARY: dict[str, Callable[[Body, str], str]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": lambda b, x: _logarithm(b, x, math.e),
    "log2": lambda b, x: _logarithm(b, x, 2),
    "log10": lambda b, x: _logarithm(b, x, 10),
    "log1p": _log1p,
    "tanh": lambda b, x: _sigmoidal(b, x, fit.TANH_P, fit.TANH_Q, fit.TANH_LIMIT),
    "erf": lambda b, x: _sigmoidal(b, x, fit.ERF_P, fit.ERF_Q, fit.ERF_LIMIT),
    "atan": lambda b, x: _angle(b, x, 1.0)[0],
    "sin": lambda b, x: _sine(b, x, "sin"),
    "cos": lambda b, x: _sine(b, x, "cos"),
}
OWN: dict[str, Callable[..., str]] = {**_UNARY, "atan2": _atan2, "powf": _pow}
