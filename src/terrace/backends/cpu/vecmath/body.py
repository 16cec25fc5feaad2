"""Writing the instructions of a math function, and calling libm for some or all of its lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

LIBM = {"powf": "pow"} | {
    name: name
    for name in (
        *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf"),
        *("erfc", "exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "sin", "sinh", "tan"),
        "tanh",
    )
}
ARITY = {"atan2": 2, "copysign": 2, "powf": 2, "fma": 3}
_SCALARS = {"f32": "float", "f64": "double"}


class Function(NamedTuple):
    symbol: str
    """Without its `@`. The arguments and the result have one type, a scalar for one lane."""
    definitions: tuple[str, ...]
    """What the calling module must hold, once each: two functions may share some of them."""


def lane_by_lane(name: str, element: str, lanes: int) -> Function:
    """A rolled loop that is never inlined: beside libm's own time a call costs nothing."""
    b, scalar = Body(element, lanes), _SCALARS[element]
    symbol = f"terrace.libm.{name}.{b.suffix}"
    callee = LIBM[name] + ("f" if element == "f32" else "")
    vector, positions = f"<{lanes} x {scalar}>", range(ARITY.get(name, 1))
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


Operand = str | float
"""A value's name, or a number for all lanes."""


class Body:
    """Writes a function's instructions. Each method returns its result's name."""

    def __init__(self, element: str, lanes: int) -> None:
        self.element, self.lanes, self.scalar = element, lanes, _SCALARS[element]
        self.integer = f"i{element[1:]}"
        self.type = self.vector(_SCALARS[element])
        self.suffix = element if lanes == 1 else f"v{lanes}{element}"
        self.lines: list[str] = []
        self.small = False
        self.needs: tuple[str, ...] = ()

    def in_f64(self) -> Body:
        """A writer that adds instructions on f64 to the same function."""
        wide = Body("f64", self.lanes)
        wide.lines = self.lines
        return wide

    def vector(self, scalar: str) -> str:
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"

    def emit(self, instruction: str) -> str:
        name = f"%t{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def spell(self, operand: Operand, scalar: str) -> str:
        if isinstance(operand, str):
            return operand
        text = str(operand)
        if scalar[0] != "i":
            rounded = np.float32(operand) if scalar == "float" else operand
            text = f"0x{int(np.float64(rounded).view(np.uint64)):016X}"
        return text if self.lanes == 1 else f"splat ({scalar} {text})"

    def op(self, opcode: str, x: Operand, y: Operand, scalar: str = "") -> str:
        """A binary instruction: on floats if it starts with f, else on their bits."""
        scalar = scalar or (self.scalar if opcode[0] == "f" else self.integer)
        operands = f"{self.spell(x, scalar)}, {self.spell(y, scalar)}"
        return self.emit(f"{opcode} {self.vector(scalar)} {operands}")

    def cast(self, opcode: str, x: str, source: str, result: str) -> str:
        return self.emit(f"{opcode} {self.vector(source)} {x} to {self.vector(result)}")

    def bits(self, x: str) -> str:
        return self.cast("bitcast", x, self.scalar, self.integer)

    def from_bits(self, x: str) -> str:
        return self.cast("bitcast", x, self.integer, self.scalar)

    def intrinsic(self, name: str, *operands: Operand) -> str:
        arguments = ", ".join(f"{self.type} {self.spell(x, self.scalar)}" for x in operands)
        return self.emit(f"call {self.type} @llvm.{name}.{self.suffix}({arguments})")

    def select(self, mask: str, x: Operand, y: Operand) -> str:
        choices = ", ".join(f"{self.type} {self.spell(z, self.scalar)}" for z in (x, y))
        return self.emit(f"select {self.vector('i1')} {mask}, {choices}")

    def muladd(self, x: Operand, y: Operand, z: Operand) -> str:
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

    def libm_for(self, mask: str, name: str, arguments: Sequence[str], usual: str) -> str:
        """`usual`, but libm's result in the lanes of `mask`, which should be rare."""
        symbol, self.needs = lane_by_lane(name, self.element, self.lanes)
        listed = ", ".join(f"{self.type} {x}" for x in arguments)
        call = f"call {self.type} @{symbol}({listed}) cold"
        return self.rarely(mask, lambda: self.emit(call), usual)

    def horner(self, x: str, coefficients: Sequence[float]) -> str:
        total = self.spell(coefficients[-1], self.scalar)
        for coefficient in reversed(coefficients[:-1]):
            total = self.muladd(total, x, coefficient)
        return total
