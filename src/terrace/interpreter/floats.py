"""Floating-point functions that give the same bits for a scalar, a vector and a whole tensor."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, cast

import numpy as np

from terrace.interpreter.values import Function, where

DType = np.dtype[Any]


def _to_odd(rounded: Any, error: Any) -> Any:
    """Make the last bit of an inexact number 1, so that rounding it again gives no false tie."""
    even = rounded.view(f"u{rounded.dtype.itemsize}") & 1 == 0
    inexact = ((error > 0) | (error < 0)) & np.isfinite(rounded)
    toward = np.copysign(np.inf, error).astype(rounded.dtype)
    return where(even & inexact, np.nextafter(rounded, toward), rounded)


def rounded(x: Any, dtype: DType) -> Any:
    """Convert a float or an integer to a float type, rounding once."""
    if dtype.kind == "f" or (x.dtype.itemsize <= 4 and x.dtype.kind not in "iu"):
        return x.astype(dtype)
    # Conversions to bf16 go through f32, which would round twice.
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
        high, low = (x >> 32).astype(np.float64) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64)
        x = _to_odd(high + low, high - (high + low) + low)
    wide = x.astype(np.float64)
    single = wide.astype(np.float32)
    return _to_odd(single, wide - single).astype(dtype)


def directed(mode: str, dtype: DType) -> Function:
    """Truncation to a float type in one of `arith.truncf`'s rounding modes."""

    def run(x: Any) -> Any:
        nearest = rounded(x, dtype)
        exact, near = x.astype(np.float64), nearest.astype(np.float64)
        other = np.nextafter(nearest, np.copysign(np.inf, exact - near).astype(dtype))
        is_tie = exact - near == other.astype(np.float64) - exact
        is_wrong = {
            "downward": near > exact,
            "upward": near < exact,
            "toward_zero": np.abs(near) > np.abs(exact),
            "to_nearest_away": is_tie & (np.abs(near) < np.abs(exact)),
        }
        return where(is_wrong.get(mode, False), other, nearest)

    return run


def in_double(function: Function) -> Function:
    """Compute in f64 and round to the first operand's type."""

    def run(first: Any, *others: Any) -> Any:
        # NumPy picks other routines for scalars and for some strides. Dense rows always get one.
        spread: Any = np.broadcast_arrays(first, *others) if others else [first]
        rows = [np.array(x, np.float64, order="C").reshape(-1) for x in spread]
        return rounded(function(*rows), first.dtype).reshape(spread[0].shape)[()]

    return run


def each(function: Callable[..., float]) -> Function:
    """Apply a function of Python floats to rows."""
    return lambda *rows: np.fromiter(map(function, *rows), np.float64, len(rows[0]))


def _rational_fma(a: float, b: float, c: float) -> float:
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _two_sum(x: Any, y: Any) -> tuple[Any, Any]:
    """The rounded sum, and exactly what rounding took from it."""
    total = x + y
    share = total - x
    return total, (x - (total - share)) + (y - share)


def _halves(x: Any) -> tuple[Any, Any]:
    """Two doubles of 26 bits, whose products are exact."""
    wide = x * (2.0**27 + 1)
    high = wide - (wide - x)
    return high, x - high


def _double_fma(*operands: Any) -> Any:
    """Boldo and Melquiond's emulation, and slow fractions where its terms could leave the range."""
    a, b, c = np.broadcast_arrays(*operands)
    product, (a_high, a_low), (b_high, b_low) = a * b, _halves(a), _halves(b)
    lost = (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low
    high, low = _two_sum(c, product)
    is_plain = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b)
    result = np.where(is_plain, product + c, high + _to_odd(*_two_sum(low, lost)))
    is_moderate = [np.isfinite(x) & (np.abs(np.frexp(x)[1]) < 400) for x in (a, b, c)]
    if (hard := ~(is_plain | np.all(is_moderate, axis=0))).any():
        result[hard] = [*map(_rational_fma, *(x[hard].tolist() for x in (a, b, c)))]
    return result[()]


def fma(a: Any, b: Any, c: Any) -> Any:
    if a.dtype == np.float64:
        return _double_fma(a, b, c)
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)  # Exact.
    total = product + addend
    if a.dtype == np.float32:
        # Rounding twice is wrong only on a tie: a double that is no f32, but whose last 28 bits
        # are zeros.
        single = total.astype(np.float32)
        if not np.count_nonzero((single != total) & (total.view(np.int64) << (64 - 28) == 0)):
            return single
    return rounded(_to_odd(*_two_sum(product, addend)), a.dtype)


def _extreme(*, largest: bool, skips_nan: bool) -> Function:
    """A maximum or minimum in which -0 is less than +0."""

    def run(x: Any, y: Any) -> Any:
        beats = x > y if largest else x < y
        tie = (x == y) & (np.signbit(x) != largest)
        return where(beats | tie | np.isnan(y if skips_nan else x), x, y)

    return run


def _round_away(x: Any) -> Any:
    whole = np.trunc(x)
    return np.copysign(whole + np.sign(x) * (np.abs(x - whole) >= 0.5), x)


def _rsqrt(x: Any) -> Any:
    return 1 / np.sqrt(x)


maximum = _extreme(largest=True, skips_nan=False)
minimum = _extreme(largest=False, skips_nan=False)


def _clamp(x: Any, low: Any, high: Any) -> Any:
    return maximum(minimum(x, high), low)


def _integer_power(x: Any, n: Any) -> Any:
    """The exponent is signed, so a true i1 is -1. A huge odd one would be rounded to even."""
    n = -n.astype(np.int8) if n.dtype == np.bool_ else n
    size = in_double(np.power)(np.abs(x), n)
    signed = cast("Any", np.where(n & 1, np.copysign(size, x), size))
    return signed[()]


def _is_normal(x: Any) -> Any:
    smallest = np.finfo(x.dtype if x.dtype.kind == "f" else np.float32).smallest_normal
    return np.isfinite(x) & (np.abs(x) >= smallest)


FUNCTIONS: dict[str, Function] = {
    "addf": np.add,
    "subf": np.subtract,
    "mulf": np.multiply,
    "divf": np.divide,
    "negf": np.negative,
    "absf": np.abs,
    "copysign": np.copysign,
    "ceil": np.ceil,
    "floor": np.floor,
    "trunc": np.trunc,
    "roundeven": np.rint,
    "sqrt": np.sqrt,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "isfinite": np.isfinite,
    "maximumf": maximum,
    "minimumf": minimum,
    "maxnumf": _extreme(largest=True, skips_nan=True),
    "minnumf": _extreme(largest=False, skips_nan=True),
    "isnormal": _is_normal,
    "clampf": _clamp,
    "fma": fma,
    "remf": in_double(np.fmod),
    "round": in_double(_round_away),
    "rsqrt": in_double(_rsqrt),
    "erf": in_double(each(math.erf)),
    "erfc": in_double(each(math.erfc)),
    "powf": in_double(np.power),
    "fpowi": _integer_power,
    **{
        name: in_double(getattr(np, name))
        for name in ("cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p")
    },
    **{
        name: in_double(getattr(np, name)) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    **{
        f"a{name}": in_double(getattr(np, f"arc{name}"))
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
    },
}
"""By the name of the op, without its dialect."""

_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": np.equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lt": np.less,
    "le": np.less_equal,
    "ne": lambda x, y: (x < y) | (x > y),
    "rd": lambda x, y: (x == x) & (y == y),  # As in "ord".
    "no": lambda x, y: np.False_,  # As in "uno".
}


def comparison(predicate: str) -> Function:
    def fixed(x: Any, y: Any) -> Any:
        return np.full(np.broadcast(x, y).shape, predicate == "true")[()]

    def unordered(x: Any, y: Any) -> Any:
        return _RELATIONS[predicate[1:]](x, y) | np.isnan(x) | np.isnan(y)

    if predicate in ("true", "false"):
        return fixed
    return _RELATIONS[predicate[1:]] if predicate[0] == "o" else unordered
