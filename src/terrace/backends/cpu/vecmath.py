"""The `math` dialect's floating-point functions, as LLVM IR text for any number of lanes.

In f32, exp, exp2, expm1, log, log2, log10, log1p, tanh, erf, sin and cos are our own vector code,
with the error bounds of docs/numerics.md. A lane's result depends on that lane's input alone,
never on the number of lanes. Functions that are exact use LLVM's intrinsics. The others, and all
of f64, call libm lane by lane.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from terrace.backends.cpu import polynomials as fit

# By the op's name: the intrinsic's or libm's name.
_INTRINSICS = {"absf": "fabs"} | {
    name: name
    for name in ("ceil", "copysign", "floor", "fma", "round", "roundeven", "sqrt", "trunc")
}
_LIBM = {"powf": "pow"} | {
    name: name
    for name in (
        *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf"),
        *("erfc", "exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "sin", "sinh", "tan"),
        "tanh",
    )
}
_ARITY = {"atan2": 2, "copysign": 2, "powf": 2, "fma": 3}
_SCALARS = {"f32": "float", "f64": "double"}

SMALL = 64.0

NAMES = frozenset({*_INTRINSICS, *_LIBM, "rsqrt"})
"""The ops that `define` knows, without their `math.` prefix."""


class Function(NamedTuple):
    symbol: str
    """Without its `@`. The arguments and the result have one type, a scalar for one lane."""
    definitions: tuple[str, ...]
    """What the calling module must hold, once each: two functions may share some of them."""


@functools.cache
def define(
    name: str, element: str, lanes: int, *, libm: bool = False, small: bool = False
) -> Function:
    """`math.<name>` on `lanes` values of `element`, which is `f32` or `f64`.

    `libm=True` asks for libm's results in place of our own, faster ones. `small=True` promises
    that no argument is above `SMALL`, which spares an exponential its test for overflow.
    """
    b = _Body(element, lanes)
    b.small = small
    arguments = [f"%x{index}" for index in range(_ARITY.get(name, 1))]
    if name in _INTRINSICS:
        result = b.intrinsic(_INTRINSICS[name], *arguments)
    elif name == "rsqrt":
        result = b.op("fdiv", 1.0, b.intrinsic("sqrt", *arguments))
    elif name in _OWN and element == "f32" and not libm:
        result = _OWN[name](b, *arguments)
    else:
        return _lane_by_lane(name, element, lanes)
    symbol = f"terrace.{name}{'.small' * small}.{b.suffix}"
    parameters = ", ".join(f"{b.type} {argument}" for argument in arguments)
    head = f"define internal {b.type} @{symbol}({parameters}) alwaysinline nounwind {{\nentry:"
    text = "\n  ".join([head, *b.lines, f"ret {b.type} {result}\n}}"])
    return Function(symbol, (*b.needs, text))


def _lane_by_lane(name: str, element: str, lanes: int) -> Function:
    """A rolled loop that is never inlined: beside libm's own time a call costs nothing."""
    b, scalar = _Body(element, lanes), _SCALARS[element]
    symbol = f"terrace.libm.{name}.{b.suffix}"
    callee = _LIBM[name] + ("f" if element == "f32" else "")
    vector, positions = f"<{lanes} x {scalar}>", range(_ARITY.get(name, 1))
    parameters = ", ".join(f"{b.type} %x{i}" for i in positions)
    extracts = "".join(
        f"  %v{i} = bitcast {b.type} %x{i} to {vector}\n"
        f"  %s{i} = extractelement {vector} %v{i}, i32 %lane\n"
        for i in positions
    )
    text = f"""define internal {b.type} @{symbol}({parameters}) nounwind willreturn memory(none) {{
entry:
  br label %loop
loop:
  %lane = phi i32 [0, %entry], [%next, %loop]
  %partial = phi {vector} [poison, %entry], [%filled, %loop]
{extracts}  %y = call {scalar} @{callee}({", ".join(f"{scalar} %s{i}" for i in positions)})
  %filled = insertelement {vector} %partial, {scalar} %y, i32 %lane
  %next = add i32 %lane, 1
  %more = icmp ult i32 %next, {lanes}
  br i1 %more, label %loop, label %done
done:
  %result = bitcast {vector} %filled to {b.type}
  ret {b.type} %result
}}"""
    declaration = f"declare {scalar} @{callee}({', '.join(scalar for _ in positions)})"
    return Function(symbol, (declaration, text))


_Operand = str | float
"""A value's name, or a number for all lanes."""


class _Body:
    """Writes a function's instructions. Each method returns its result's name."""

    def __init__(self, element: str, lanes: int) -> None:
        self.lanes = lanes
        self.type = self.vector(_SCALARS[element])
        self.suffix = element if lanes == 1 else f"v{lanes}{element}"
        self.lines: list[str] = []
        self.small = False
        self.needs: tuple[str, ...] = ()

    def vector(self, scalar: str) -> str:
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"

    def emit(self, instruction: str) -> str:
        name = f"%t{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def spell(self, operand: _Operand, scalar: str) -> str:
        if isinstance(operand, str):
            return operand
        text = str(operand)
        if scalar != "i32":
            rounded = np.float32(operand) if scalar == "float" else operand
            text = f"0x{int(np.float64(rounded).view(np.uint64)):016X}"
        return text if self.lanes == 1 else f"splat ({scalar} {text})"

    def op(self, opcode: str, x: _Operand, y: _Operand, scalar: str = "") -> str:
        """A binary instruction: on the function's own floats if it starts with f, else on i32."""
        if not scalar:
            scalar = ("float" if "float" in self.type else "double") if opcode[0] == "f" else "i32"
        operands = f"{self.spell(x, scalar)}, {self.spell(y, scalar)}"
        return self.emit(f"{opcode} {self.vector(scalar)} {operands}")

    def cast(self, opcode: str, x: str, source: str, result: str) -> str:
        return self.emit(f"{opcode} {self.vector(source)} {x} to {self.vector(result)}")

    def bits(self, x: str) -> str:
        return self.cast("bitcast", x, "float", "i32")

    def from_bits(self, x: str) -> str:
        return self.cast("bitcast", x, "i32", "float")

    def intrinsic(self, name: str, *operands: _Operand) -> str:
        arguments = ", ".join(f"{self.type} {self.spell(x, 'float')}" for x in operands)
        return self.emit(f"call {self.type} @llvm.{name}.{self.suffix}({arguments})")

    def select(self, mask: str, x: _Operand, y: _Operand) -> str:
        choices = ", ".join(f"{self.type} {self.spell(z, 'float')}" for z in (x, y))
        return self.emit(f"select {self.vector('i1')} {mask}, {choices}")

    def muladd(self, x: _Operand, y: _Operand, z: _Operand) -> str:
        """x * y + z, fused where the CPU can. The code must be accurate either way."""
        return self.intrinsic("fmuladd", x, y, z)

    def at_most(self, x: str, high: float) -> str:
        """Keeps NaN, as `at_least` does."""
        return self.select(self.op("fcmp ogt", x, high), high, x)

    def at_least(self, x: str, low: float) -> str:
        return self.select(self.op("fcmp olt", x, low), low, x)

    def rarely(self, mask: str, mend: Callable[[], str], usual: str) -> str:
        """`usual`, but for the lanes of `mask`. `mend` runs only if there are any."""
        lanes = self.emit(f"bitcast {self.vector('i1')} {mask} to i{self.lanes}")
        some = self.emit(f"icmp ne i{self.lanes} {lanes}, 0")
        some = self.emit(f"call i1 @llvm.expect.i1(i1 {some}, i1 false)")
        self.lines += [f"br i1 {some}, label %rare, label %done", "rare:"]
        # The empty statement has an effect, so LLVM cannot run this branch's work beforehand.
        self.lines.append('call void asm sideeffect "", ""()')
        mended = self.select(mask, mend(), usual)
        self.lines += ["br label %done", "done:"]
        return self.emit(f"phi {self.type} [{usual}, %entry], [{mended}, %rare]")

    def horner(self, x: str, coefficients: Sequence[float]) -> str:
        total = self.spell(coefficients[-1], "float")
        for coefficient in reversed(coefficients[:-1]):
            total = self.muladd(total, x, coefficient)
        return total


# ln 2 in two parts. The first is short enough for its product with any exponent to be exact.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = math.log(2) - _LN2_HIGH

# Adding this rounds to a whole number n, and leaves n + 151 in the sum's lowest bits.
_ROUNDER = 1.5 * 2**23 + 151


def _reduce(b: _Body, x: str) -> tuple[str, str]:
    """For x = n ln 2 + r with |r| <= ln 2 / 2: n + _ROUNDER, and r."""
    shifted = b.muladd(x, 1 / math.log(2), _ROUNDER)
    n = b.op("fsub", shifted, _ROUNDER)
    return shifted, b.muladd(n, -_LN2_LOW, b.muladd(n, -_LN2_HIGH, x))


def _power(b: _Body, x: str, shifted: str, r: str, series: Sequence[float], log2: float) -> str:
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


def _exp(b: _Body, x: str) -> str:
    shifted, r = _reduce(b, b.at_least(x, -104.6))
    return _power(b, x, shifted, r, (1.0, *fit.EXP), math.log(2))


def _exp2(b: _Body, x: str) -> str:
    clamped = b.at_least(x, -151.0)
    shifted = b.op("fadd", clamped, _ROUNDER)
    r = b.op("fsub", clamped, b.op("fsub", shifted, _ROUNDER))
    return _power(b, x, shifted, r, fit.EXP2, 1.0)


def _expm1(b: _Body, x: str) -> str:
    """2 (s expm1(r) + s - 1/2) with s = 2^(n - 1), which is finite even where 2^n is not."""
    shifted, r = _reduce(b, b.at_least(b.at_most(x, 89.0), -20.0))
    y = b.muladd(b.op("fmul", r, r), b.horner(r, fit.EXPM1), r)
    s = b.from_bits(b.op("shl", b.op("sub", b.bits(shifted), 25), 23))
    half = b.muladd(s, y, b.op("fsub", s, 0.5))
    return _unless_tiny(b, x, b.op("fadd", half, half))


def _unless_tiny(b: _Body, x: str, y: str) -> str:
    """y, or x where a function with slope 1 at 0 rounds to that. This keeps -0 and denormals."""
    return b.select(b.op("fcmp olt", b.intrinsic("fabs", x), 2.0**-25), x, y)


def _logarithm(b: _Body, x: str, base: float, correction: str | None = None) -> str:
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


def _log1p(b: _Body, x: str) -> str:
    total = b.op("fadd", x, 1.0)
    lost = b.op("fsub", x, b.op("fsub", total, 1.0))
    return _unless_tiny(b, x, _logarithm(b, total, math.e, b.op("fdiv", lost, total)))


def _sigmoidal(b: _Body, x: str, p: Sequence[float], q: Sequence[float], limit: float) -> str:
    """x P(x^2) / Q(x^2), within [-1, 1]. The quotient reaches 1 at `limit`."""
    x = b.at_least(b.at_most(x, limit), -limit)
    square = b.op("fmul", x, x)
    y = b.op("fdiv", b.op("fmul", x, b.horner(square, p)), b.horner(square, q))
    return b.at_least(b.at_most(y, 1.0), -1.0)


def _sine(b: _Body, x: str, name: str) -> str:
    """(-1)^n sin(r) for x = (n - phase) pi + r, where cos has the phase 1/2 and sin has 0."""
    phase, pi_high = (0.5 if name == "cos" else 0.0), round(math.pi * 2**24) / 2**24
    pi_low = math.pi - pi_high + math.sin(math.pi)  # The last term is what math.pi lacks of pi.

    def wide(opcode: str, y: _Operand, z: _Operand) -> str:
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
    symbol, b.needs = _lane_by_lane(name, "f32", b.lanes)
    return b.rarely(huge, lambda: b.emit(f"call {b.type} @{symbol}({b.type} {x}) cold"), y)


_OWN: dict[str, Callable[[_Body, str], str]] = {
    "exp": _exp,
    "exp2": _exp2,
    "expm1": _expm1,
    "log": lambda b, x: _logarithm(b, x, math.e),
    "log2": lambda b, x: _logarithm(b, x, 2),
    "log10": lambda b, x: _logarithm(b, x, 10),
    "log1p": _log1p,
    "tanh": lambda b, x: _sigmoidal(b, x, fit.TANH_P, fit.TANH_Q, fit.TANH_LIMIT),
    "erf": lambda b, x: _sigmoidal(b, x, fit.ERF_P, fit.ERF_Q, fit.ERF_LIMIT),
    "sin": lambda b, x: _sine(b, x, "sin"),
    "cos": lambda b, x: _sine(b, x, "cos"),
}
