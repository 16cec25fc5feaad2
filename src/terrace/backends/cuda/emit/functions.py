"""The `math` dialect's functions, as PTX. All keep NaN, infinities and denormals.

The common ones have f32 code of their own. Every one has f64 code, from series and identities,
and the other f32 functions are that, rounded.
"""

import functools
import math
from collections.abc import Callable

from terrace.backends.cpu.vecmath import polynomials as fit
from terrace.backends.cuda.emit.reals import Real

_LN2 = math.log(2)
_LN2_LOW = 2.3190468138462996e-17
_HALF_PI = math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33
_INVERSE_FACTORIALS = [1 / math.factorial(n) for n in range(20)]


def _mantissa(x: Real) -> tuple[Real, Real]:
    """`e` and `m` between sqrt(1/2) and sqrt(2) such that a positive `x` is 2^e m."""
    code, bits = x.code, x.bits
    digits, least, root = (23, -126, 0x3F3504F3) if bits == 32 else (52, -1022, 0x3FE6A09E667F3BCD)
    denormal = x < 2.0**least
    offset = x.where(denormal, x * 2.0**digits).integer("sub.s", root)
    e = Real(
        code, code.value(bits, f"cvt.rn.f{bits}.s{bits}", offset.integer("shr.s", digits).register)
    )
    m = offset.integer("and.b", (1 << digits) - 1).integer("add.s", root)
    return e.where(denormal, e - digits), m


def _at_ends(x: Real, y: Real) -> Real:
    """The logarithm `y`, mended where `x` is not positive and finite."""
    y = y.where(x.test("ltu", 0.0), math.nan).where(x.test("eq", 0.0), -math.inf)
    return y.where(x.test("eq", math.inf), math.inf)


# In f32.


def _single_exp(x: Real) -> Real:
    """2^t for t = x / ln 2, times a correction for what rounding t lost."""
    x, high = x.clamped(-110.0, 89.0), 1.4426950216293335
    t = x * high
    lost = x.fma(1 / _LN2 - high, x.fma(high, -t))
    return t.op("ex2.approx") * lost.fma(_LN2, 1.0)


def _single_log(x: Real) -> Real:
    e, m = _mantissa(x)
    f, high = m - 1.0, 0.693145751953125
    return _at_ends(x, e.fma(high, (f * f).fma(f.horner(fit.LOG1P), e * (_LN2 - high)) + f))


def _sigmoidal(x: Real, p: tuple[float, ...], q: tuple[float, ...], limit: float) -> Real:
    inside = x.clamped(-limit, limit)
    square = inside * inside
    y = (inside * square.horner(p)).op("div.full", square.horner(q)).clamped(-1.0, 1.0)
    return y.where(abs(x) > limit, x.number(1.0).signed_as(x))


SINGLE: dict[str, Callable[[Real], Real]] = {
    "exp": _single_exp,
    "exp2": lambda x: x.op("ex2.approx"),
    "log": _single_log,
    "rsqrt": lambda x: x.op("rsqrt.approx"),
    "tanh": lambda x: _sigmoidal(x, fit.TANH_P, fit.TANH_Q, fit.TANH_LIMIT),
    "erf": lambda x: _sigmoidal(x, fit.ERF_P, fit.ERF_Q, fit.ERF_LIMIT),
}


# In f64.


def _two_to(n: Real) -> Real:
    return (n + (2.0**52 + 1023)).integer("shl.b", 52)


def _scaled(y: Real, n: Real) -> Real:
    """`y * 2^n`, in two steps, since 2^n need not be a normal float."""
    half = (n * 0.5).whole()
    return y * _two_to(half) * _two_to(n - half)


def _reduced(x: Real, low: Real | float) -> tuple[Real, Real]:
    """`n` and `p` such that exp(x + low) is 2^n (1 + p)."""
    n = (x * (1 / _LN2)).whole()
    r = n.fma(-_LN2_LOW, n.fma(-_LN2, x)) + low
    return n, (r * r).fma(r.horner(_INVERSE_FACTORIALS[2:15]), r)


def _exp(x: Real, low: Real | float = 0.0) -> Real:
    n, p = _reduced(x.clamped(-750.0, 712.0), x.number(low).where(abs(x) > 750.0, 0.0))
    return _scaled(p + 1.0, n)


def _exp2(x: Real) -> Real:
    x = x.clamped(-1100.0, 1030.0)
    n = x.whole()
    return _scaled(((x - n) * _LN2).horner(_INVERSE_FACTORIALS[:15]), n)


def _expm1(x: Real) -> Real:
    n, p = _reduced(x.clamped(-50.0, 712.0), 0.0)
    scale = _two_to(n)
    return scale.fma(p, scale - 1.0).where(x > 50.0, _scaled(p + 1.0, n)).signed_as(x)


def _two_sum(x: Real, y: Real) -> tuple[Real, Real]:
    """The rounded sum, and what rounding lost."""
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


def _long_log(x: Real) -> tuple[Real, Real]:
    """The logarithm as a sum of two floats: e ln 2 + 2 atanh(s), for s = (m - 1) / (m + 1)."""
    e, m = _mantissa(x)
    f = m - 1.0
    s = f / (m + 1.0)
    s_low = (-s).fma(f, s.fma(-2.0, f)) / (m + 1.0)
    square = s * s
    series = square.horner([2 / (2 * n + 3) for n in range(11)])
    tail = (s * square).fma(series, s_low * square.fma(2.0, 2.0))
    whole = e * _LN2
    high, low = _two_sum(whole, s * 2.0)
    high, low = _two_sum(high, low + e.fma(_LN2_LOW, e.fma(_LN2, -whole)) + tail)
    return _at_ends(x, high), low


def _log(x: Real, per_ln: float = 1.0, per_ln_low: float = 0.0) -> Real:
    high, low = _long_log(x)
    return _at_ends(x, high.fma(per_ln, high.fma(per_ln_low, low * per_ln)))


def _log1p(x: Real) -> Real:
    total, lost = _two_sum(x, x.number(1.0))
    high, low = _long_log(total)
    return _at_ends(total, high + (low + lost / total)).where(x.test("eq", 0.0), x)


def magnitude_power(x: Real, y: Real) -> Real:
    """|x| to the `y`."""
    high, low = _long_log(abs(x))
    t = high * y
    result = _exp(t, low.fma(y, high.fma(y, -t)))
    return result.where(y.test("eq", 0.0), 1.0).where(abs(x).test("eq", 1.0), 1.0)


def _power(x: Real, y: Real) -> Real:
    code, size, half = x.code, magnitude_power(x, y), y * 0.5
    signed = size.where(half.whole().test("ne", half), size.signed_as(x))
    negative = code.value(1, "and.pred", x < 0.0, x > -math.inf)
    return signed.where(y.whole().test("neu", y), size.where(negative, math.nan))


def _cbrt(x: Real) -> Real:
    y = magnitude_power(x, x.number(1 / 3)).signed_as(x)
    better = (x / (y * y) - y).fma(1 / 3, y)
    return better.where(better.test("nan", better), x)


@functools.cache
def _quarter_turns_per_radian() -> list[float]:
    """2^200 * 2 / pi in pieces of 52 bits, from Machin's formula."""
    one = 1 << 1400

    def arc_cotangent(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(310))

    digits = (2 * one << 52 * 22) // (16 * arc_cotangent(5) - 4 * arc_cotangent(239))
    return [math.ldexp(digits >> 52 * (21 - i) & (1 << 52) - 1, 148 - 52 * i) for i in range(22)]


def _quadrant(x: Real) -> tuple[Real, Real]:
    """`n` and `r` such that `x` is n pi / 2 + r, give or take whole turns."""
    code, n = x.code, (x * (2 / math.pi)).whole()
    r = n.fma(-_HALF_PI[2], n.fma(-_HALF_PI[1], n.fma(-_HALF_PI[0], x)))
    found = code.copy(n.register), code.copy(r.where(n.test("eq", 0.0), x).register)
    with code.when(abs(x) > 2.0**40):
        # Each piece's product is exact as two floats, from which whole turns come off exactly.
        high, low, small = x.number(0.0), x.number(0.0), x * 2.0**-200
        for piece in _quarter_turns_per_radian():
            product = small * piece
            for part in product, small.fma(piece, -product):
                high, lost = _two_sum(high, (part * 0.25).whole().fma(-4.0, part))
                low += lost
        n = high.whole()
        code.assign(found[0], n.register)
        code.assign(found[1], ((high - n + low) * _HALF_PI[0]).register)
    return Real(code, found[0]), Real(code, found[1])


def _sine(x: Real, quarters: float) -> Real:
    """sin(x + quarters * pi / 2)."""
    n, r = _quadrant(x)
    n = n + quarters
    n, square = (n * 0.25).whole("rmi").fma(-4.0, n), -(r * r)
    sine = (r * square).fma(square.horner(_INVERSE_FACTORIALS[3:18:2]), r).signed_as(r)
    y = sine.where(abs(n - 2.0).test("eq", 1.0), square.horner(_INVERSE_FACTORIALS[0:19:2]))
    return y.where(n > 1.5, -y)


def _atan2(y: Real, x: Real) -> Real:
    steep = abs(y) > abs(x)
    t = abs(y).where(steep, abs(x)) / abs(x).where(steep, abs(y))
    t = t.where(abs(y).test("eq", abs(x)), x.number(1.0).where(x.test("eq", 0.0), 0.0))
    far = t > math.tan(math.pi / 8)
    t = t.where(far, (t - 1.0) / (t + 1.0))
    square = -(t * t)
    angle = (t * square).fma(square.horner([1 / (2 * n + 3) for n in range(21)]), t)
    angle = angle.where(far, angle + math.pi / 4)
    angle = angle.where(steep, math.pi / 2 - angle)
    return angle.where(x.number(1.0).signed_as(x) < 0.0, math.pi - angle).signed_as(y)


def _other_side(x: Real) -> Real:
    return ((1.0 - x) * (x + 1.0)).sqrt()


def _half_exp(x: Real) -> Real:
    """exp(|x|) / 2, which is finite for a little longer than exp."""
    root = _exp(abs(x) * 0.5)
    return root * 0.5 * root


def _sinh(x: Real) -> Real:
    e = _expm1(abs(x))
    return ((e + e / (e + 1.0)) * 0.5).where(abs(x) > 40.0, _half_exp(x)).signed_as(x)


def _cosh(x: Real) -> Real:
    e = _exp(x)
    return ((e + 1.0 / e) * 0.5).where(abs(x) > 40.0, _half_exp(x))


def _tanh(x: Real) -> Real:
    e = _expm1(abs(x).clamped(0.0, 20.0) * 2.0)
    return (e / (e + 2.0)).signed_as(x)


def _area(x: Real, less_one: Real) -> Real:
    """log1p(less_one), or log(2 x) where `x` is so large that `less_one` may have overflowed."""
    huge = x > 2.0**60
    y = _log1p(less_one.where(huge, x))
    return y.where(huge, y + _LN2)


def _asinh(x: Real) -> Real:
    return _area(abs(x), abs(x) + x * x / (x.fma(x, 1.0).sqrt() + 1.0)).signed_as(x)


def _acosh(x: Real) -> Real:
    return _area(x, (x - 1.0) + ((x - 1.0) * (x + 1.0)).sqrt()).where(x < 1.0, math.nan)


def _small_erf(x: Real) -> Real:
    series = [2 / math.sqrt(math.pi) * f / (2 * n + 1) for n, f in enumerate(_INVERSE_FACTORIALS)]
    return x * (-(x * x)).horner(series)


def _large_erfc(x: Real) -> Real:
    """From 1 on: the trapezoid rule for its integral, in steps of 1/2, and the pole's residue."""
    x = x.clamped(1.0, 30.0)
    square = x * x
    total = x.number(0.0)
    for n in range(12, 0, -1):
        total += math.exp(-n * n / 4) / (square + n * n / 4)
    y = (total + 0.5 / square) * (x * (1 / math.pi)) * _exp(-square, (-x).fma(x, square))
    return y.where(x < 2 * math.pi, y - 2.0 / _expm1(x * (4 * math.pi)))


def _erfc(x: Real) -> Real:
    tail = _large_erfc(abs(x))
    return tail.where(x < 0.0, 2.0 - tail).where(abs(x) < 1.0, 1.0 - _small_erf(x))


def remainder(x: Real, y: Real) -> Real:
    """C's fmod, by long division, in which every step is exact."""
    code, size = x.code, abs(y)
    valid = code.value(1, "and.pred", abs(x) < math.inf, size > 0.0)
    rest, step = (Real(code, code.copy(each.register)) for each in (abs(x), size))
    with code.when(code.value(1, "and.pred", valid, size < math.inf)):
        with code.scope(up := code.label()):
            fits = (step * 2.0).test("le", rest)
            code.assign(step.register, step.where(fits, step * 2.0).register)
            code.do("bra", up, when=fits)
        with code.scope(down := code.label()):
            more = step > size
            code.assign(rest.register, (rest - step).where(rest < step, rest).register)
            code.assign(step.register, (step * 0.5).register)
            code.do("bra", down, when=more)
    return x.number(math.nan).where(valid, rest.signed_as(x))


_COMPOSED: dict[str, Callable[[Real], Real]] = {
    "sin": lambda x: _sine(x, 0.0),
    "cos": lambda x: _sine(x, 1.0),
    "tan": lambda x: _sine(x, 0.0) / _sine(x, 1.0),
    "atan": lambda x: _atan2(x, x.number(1.0)),
    "asin": lambda x: _atan2(x, _other_side(x)),
    "acos": lambda x: _atan2(_other_side(x), x),
    "atanh": lambda x: (_log1p(abs(x) * 2.0 / (1.0 - abs(x))) * 0.5).signed_as(x),
    "erf": lambda x: (1.0 - _large_erfc(abs(x))).signed_as(x).where(abs(x) < 1.0, _small_erf(x)),
}
DOUBLE: dict[str, Callable[..., Real]] = {
    **_COMPOSED,
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": _log,
    "log2": functools.partial(_log, per_ln=1.4426950408889634, per_ln_low=2.0355273740931033e-17),
    "log10": functools.partial(_log, per_ln=0.4342944819032518, per_ln_low=1.098319650216765e-17),
    "log1p": _log1p,
    "powf": _power,
    "cbrt": _cbrt,
    "atan2": _atan2,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "erfc": _erfc,
}

EXACT: dict[str, Callable[[Real], Real]] = {
    "absf": abs,
    "sqrt": Real.sqrt,
    "rsqrt": lambda x: 1.0 / x.sqrt(),
    "ceil": lambda x: x.whole("rpi"),
    "floor": lambda x: x.whole("rmi"),
    "trunc": lambda x: x.whole("rzi"),
    "roundeven": Real.whole,
    "round": lambda x: x.op("add.rz", x.number(0.5).signed_as(x)).whole("rzi"),
}
"""Those that need no approximation, in either format."""
