"""Floats in registers, with Python's operators, and their conversions.

f16 and bf16 are computed in f32. The operators round each result, as written: `ptxas` fuses none.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from terrace.backends.cuda.emit.code import Code, Reg
from terrace.ir.types import BF16, F16, F32, F64, Type


@dataclass(frozen=True)
class Real:
    """An f32 or an f64."""

    code: Code
    register: Reg

    @property
    def bits(self) -> int:
        return self.register.bits

    def _spelled(self, x: "Real | float") -> Reg | str:
        if isinstance(x, Real):
            return x.register
        prefix, layout = ("0f", ">f") if self.bits == 32 else ("0d", ">d")
        return prefix + struct.pack(layout, x).hex().upper()

    def number(self, x: "Real | float") -> "Real":
        """`x`, in this one's format."""
        if isinstance(x, Real):
            return x
        return Real(self.code, self.code.early(self.bits, f"mov.f{self.bits}", self._spelled(x)))

    def op(self, opcode: str, *others: "Real | float") -> "Real":
        operands = map(self._spelled, (self, *others))
        return Real(self.code, self.code.value(self.bits, f"{opcode}.f{self.bits}", *operands))

    def test(self, how: str, other: "Real | float") -> Reg:
        return self.code.value(1, f"setp.{how}.f{self.bits}", self.register, self._spelled(other))

    def where(self, condition: Reg, other: "Real | float") -> "Real":
        """`other` where `condition` holds, and else this."""
        return Real(
            self.code, self.code.select(condition, self.number(other).register, self.register)
        )

    def __add__(self, other: "Real | float") -> "Real":
        return self.op("add.rn", other)

    def __sub__(self, other: "Real | float") -> "Real":
        return self.op("sub.rn", other)

    def __rsub__(self, other: float) -> "Real":
        return self.number(other) - self

    def __mul__(self, other: "Real | float") -> "Real":
        return self.op("mul.rn", other)

    def __truediv__(self, other: "Real | float") -> "Real":
        return self.op("div.rn", other)

    def __rtruediv__(self, other: float) -> "Real":
        return self.number(other) / self

    def __neg__(self) -> "Real":
        return self.op("neg")

    def __abs__(self) -> "Real":
        return self.op("abs")

    def __lt__(self, other: "Real | float") -> Reg:
        return self.test("lt", other)

    def __gt__(self, other: "Real | float") -> Reg:
        return self.test("gt", other)

    def fma(self, factor: "Real | float", term: "Real | float") -> "Real":
        return self.op("fma.rn", factor, term)

    def sqrt(self) -> "Real":
        return self.op("sqrt.rn")

    def whole(self, rounding: str = "rni") -> "Real":
        return self.op(f"cvt.{rounding}.f{self.bits}")

    def signed_as(self, model: "Real") -> "Real":
        return model.op("copysign", self)

    def clamped(self, low: float, high: float) -> "Real":
        """Keeps NaN."""
        if self.bits == 32:
            return self.op("max.NaN", low).op("min.NaN", high)
        return self.where(self < low, low).where(self > high, high)

    def horner(self, coefficients: Sequence[float]) -> "Real":
        """The polynomial with these coefficients, lowest power first."""
        total = self.number(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.fma(self, coefficient)
        return total

    def integer(self, opcode: str, other: Reg | int) -> "Real":
        """An instruction on the bits."""
        made = self.code.value(self.bits, f"{opcode}{self.bits}", self.register, other)
        return Real(self.code, made)

    def double(self) -> "Real":
        if self.bits == 64:
            return self
        return Real(self.code, self.code.value(64, "cvt.f64.f32", self.register))

    def extreme(self, name: str, other: "Real") -> "Real":
        """`max` or `min`, which is NaN if either is, and for which -0 is less than 0."""
        if self.bits == 32:
            return self.op(f"{name}.NaN", other)
        return self.op(name, other).where(self.test("nan", other), math.nan)

    def narrowed(self, type: Type) -> Reg:
        """As `type`, rounded once."""
        code, x = self.code, self
        if type is F64:
            return x.double().register
        if x.bits == 64:
            x = _round_to_odd(x) if type is not F32 else Real(code, _to_single(x, "rn"))
        return x.register if type is F32 else code.value(16, f"cvt.rn.{type}.f32", x.register)


def _to_single(x: Real, rounding: str) -> Reg:
    return x.code.value(32, f"cvt.{rounding}.f32.f64", x.register)


def _round_to_odd(x: Real) -> Real:
    """An f32 that rounds to a narrower type as `x` does: the nearest may land on a false tie."""
    cut = Real(x.code, _to_single(x, "rz"))
    return cut.where(cut.double().test("ne", x), cut.integer("or.b", 1))


def widened(code: Code, x: Reg, type: Type) -> Real:
    if type is F16:
        x = code.value(32, "cvt.f32.f16", x)
    elif type is BF16:
        x = code.value(32, "shl.b32", code.value(32, "cvt.u32.u16", x), 16)
    return Real(code, x)
