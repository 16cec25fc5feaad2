"""Integers of any width up to 64, which wrap around.

An `i1` is held as a bool, and any other width sign-extended to the next standard one.
"""

import operator
from functools import cache
from typing import Any

import numpy as np

from terrace.interpreter.values import Function, Trap
from terrace.ir.types import Type, dtype_of, width_of


class Integers:
    """The two readings of one integer type's bits, and the way back from either."""

    def __init__(self, type: Type) -> None:
        self.dtype = dtype_of(type)
        self.width = width_of(type)
        self._spare = 8 * self.dtype.itemsize - self.width
        self._signed = np.dtype(f"i{self.dtype.itemsize}")
        self._unsigned = np.dtype(f"u{self.dtype.itemsize}")
        self.is_native = not self._spare and self.dtype == self._signed

    def signed(self, x: Any) -> Any:
        return x if self.is_native else x.astype(self._signed) << self._spare >> self._spare

    def unsigned(self, x: Any) -> Any:
        bits = x.astype(self._unsigned)
        return bits << self._spare >> self._spare if self._spare else bits

    def wrap(self, x: Any) -> Any:
        """The low bits of any integer."""
        if self.width == 1:
            return (x.astype(np.uint8) & 1).astype(np.bool_)
        if self.is_native:
            return x.astype(self.dtype, copy=False)
        return self.unsigned(x) if self.dtype.kind == "u" else self.signed(x)


integers = cache(Integers)


def _dividing(function: Function) -> Function:
    def run(x: Any, y: Any) -> Any:
        result = function(x, y)  # First, so that a huge splat runs out of memory, not of time.
        if not y.all():
            raise Trap("divides an integer by zero")
        return result

    return run


def _toward_zero(x: Any, y: Any) -> Any:
    return (x - np.fmod(x, y)) // y


def divide_upward(x: Any, y: Any) -> Any:
    return x // y + (x % y != 0)


def _power(x: Any, y: Any) -> Any:
    if ((x == 0) & (y < 0)).any():
        raise Trap("raises zero to a negative power, which divides an integer by zero")
    return np.where((y >= 0) | (np.abs(x) == 1), x ** np.maximum(y, y & 1), 0)[()]


_ON_SIGNED: dict[str, Function] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "maxsi": np.maximum,
    "minsi": np.minimum,
    "absi": np.abs,
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "divsi": _dividing(_toward_zero),
    "remsi": _dividing(np.fmod),
    "floordivsi": _dividing(np.floor_divide),
    "ceildivsi": _dividing(divide_upward),
    "ipowi": _power,
}
_ON_UNSIGNED: dict[str, Function] = {
    "maxui": np.maximum,
    "minui": np.minimum,
    "shrui": np.right_shift,
    "divui": _dividing(np.floor_divide),
    "remui": _dividing(operator.mod),
    "ceildivui": _dividing(divide_upward),
    "ctpop": np.bitwise_count,
}
_ON_BOOLEANS = "andi", "ori", "xori"
NAMES = (*_ON_SIGNED, *_ON_UNSIGNED, "ctlz", "cttz")
SHIFTS = "shli", "shrsi", "shrui"
DIVISIONS = "divsi", "remsi", "floordivsi", "ceildivsi", "divui", "remui", "ceildivui"


def function(name: str, type: Type) -> Function:
    """What the op of this name, without its dialect, computes."""
    kind = integers(type)

    def leading_zeros(x: Any) -> Any:
        for shift in 1, 2, 4, 8, 16, 32:
            x = x | x >> shift
        return kind.width - np.bitwise_count(x)

    def trailing_zeros(x: Any) -> Any:
        return np.minimum(np.bitwise_count(~x & (x - 1)), kind.width)

    if name in _ON_SIGNED:
        apply, read = _ON_SIGNED[name], kind.signed
        if kind.is_native or (kind.width == 1 and name in _ON_BOOLEANS):
            return apply
    else:
        apply = {**_ON_UNSIGNED, "ctlz": leading_zeros, "cttz": trailing_zeros}[name]
        read = kind.unsigned
    return lambda *operands: kind.wrap(apply(*map(read, operands)))


def comparison(predicate: str, type: Type) -> Function:
    holds = getattr(operator, predicate[-2:])
    if predicate in ("eq", "ne"):
        return holds
    read = integers(type).signed if predicate[0] == "s" else integers(type).unsigned

    def run(x: Any, y: Any) -> Any:
        return holds(read(x), read(y))

    return run
