"""Single numbers: PyTorch's conversions between types, and its symbolic expressions."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from terrace.analysis import nests, neutrals
from terrace.dialects import arith, math
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder
from terrace.ir.types import F64, I1, I64, INDEX
from terrace.torch.nodes import ELEMENTS, Expr
from terrace.transforms.decompose.building import binary

HALVES = torch.float16, torch.bfloat16

_COMBINERS = {  # For floats, signed integers and unsigned ones.
    "sum": (arith.AddF, arith.AddI, arith.AddI),
    "prod": (arith.MulF, arith.MulI, arith.MulI),
    "amax": (arith.MaximumF, arith.MaxSI, arith.MaxUI),
    "amin": (arith.MinimumF, arith.MinSI, arith.MinUI),
}
_COMPARISONS = {
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
}
_FOLDS: dict[str, tuple[Any, Any]] = {  # The op for integers, and the op for floats.
    "Add": (arith.AddI, arith.AddF),
    "Mul": (arith.MulI, arith.MulF),
    "Max": (arith.MaxSI, arith.MaximumF),
    "Min": (arith.MinSI, arith.MinimumF),
    "And": (arith.AndI, None),
    "Or": (arith.OrI, None),
    "FloorDiv": (arith.FloorDivSI, None),
    "CleanDiv": (arith.FloorDivSI, None),
    "Mod": (arith.RemSI, None),  # PyTorch uses it only where neither operand is negative.
}
_ON_FLOATS: dict[str, Any] = {
    "ToFloat": None,
    "IntTrueDiv": arith.DivF,
    "FloatTrueDiv": arith.DivF,
    "FloatPow": math.PowF,
    "OpaqueUnaryFn_sqrt": math.Sqrt,
}
_ROUNDINGS = {"TruncToInt": math.Trunc, "FloorToInt": math.Floor, "CeilToInt": math.Ceil}
_KNOWN = {*_COMPARISONS, *_FOLDS, *_ON_FLOATS, *_ROUNDINGS, "Pow", "PythonMod"}


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type that PyTorch computes with."""
    return torch.float32 if dtype in HALVES else dtype


def constant(b: Builder, number: float, dtype: torch.dtype) -> AnyValue:
    if dtype is torch.bool:
        number = bool(number)
    elif not dtype.is_floating_point:
        half = 1 << 8 * dtype.itemsize - 1
        number = (int(number) + half) % (2 * half) - half
    return arith.constant(b, number, ELEMENTS[dtype])


def convert(b: Builder, x: AnyValue, old: torch.dtype, new: torch.dtype) -> AnyValue:
    """A scalar in another type, through the same steps as PyTorch takes."""
    type, unsigned = ELEMENTS[new], old in (torch.bool, torch.uint8)
    if x.type is type:
        return x
    if new is torch.bool:
        return compare(b, "ne", x, constant(b, 0, old), old)
    if torch.float32 not in (old, new) and (old in HALVES or new in HALVES):
        return convert(b, convert(b, x, old, torch.float32), torch.float32, new)
    if old.is_floating_point and new.is_floating_point:
        kind = arith.ExtF if new.itemsize > old.itemsize else arith.TruncF
    elif old.is_floating_point:
        if new.itemsize < 4:
            return convert(b, convert(b, x, old, torch.int32), torch.int32, new)
        kind = arith.FPToSI
    elif new.is_floating_point:
        kind = arith.UIToFP if unsigned else arith.SIToFP
    elif new.itemsize < old.itemsize:
        kind = arith.TruncI
    else:
        kind = arith.ExtUI if unsigned else arith.ExtSI
    return b.add(kind(x, type)).result


def compare(b: Builder, relation: str, x: AnyValue, y: AnyValue, dtype: torch.dtype) -> AnyValue:
    """`relation` is one of eq, ne, lt, le, gt and ge. Only ne holds for a NaN."""
    if dtype.is_floating_point:
        return b.add(arith.CmpF("une" if relation == "ne" else f"o{relation}", x, y)).result
    sign = "" if relation in ("eq", "ne") else "u" if dtype in (torch.bool, torch.uint8) else "s"
    return b.add(arith.CmpI(sign + relation, x, y)).result


def _combiner(how: str, dtype: torch.dtype) -> type[arith.Binary]:
    if dtype is torch.bool:
        return arith.OrI if how in ("sum", "amax") else arith.AndI
    column = 0 if dtype.is_floating_point else 1 if dtype.is_signed else 2
    return _COMBINERS[how][column]


def combine(b: Builder, how: str, x: AnyValue, y: AnyValue, dtype: torch.dtype) -> AnyValue:
    """`how` is one of sum, prod, amax and amin. The last two keep a NaN."""
    return binary(b, _combiner(how, dtype), x, y)


def neutral(how: str, dtype: torch.dtype) -> float:
    """The number that `combine` starts from."""
    return neutrals.of_no_terms(nests.COMBINERS[_combiner(how, dtype)], ELEMENTS[dtype])


def symbols(expr: Expr) -> list[Expr]:
    return sorted(getattr(expr, "free_symbols", ()), key=str)


def _parts(expr: Expr) -> Iterator[Expr]:
    """Each part of an expression, after its own parts."""
    for part in getattr(expr, "args", ()):
        yield from _parts(part)
    yield expr


def can_compute(expr: Expr) -> bool:
    def is_known(part: Expr) -> bool:
        name = type(part).__name__
        if name == "Pow":
            return bool(part.exp.is_Integer and part.exp > 0)
        if name in _FOLDS and _FOLDS[name][1] is None:
            return all(
                each.is_integer or each.is_Boolean or each.is_Relational for each in part.args
            )
        return name in _KNOWN or part.is_Symbol or part.is_Integer or part.is_Float

    return isinstance(expr, int | float) or all(map(is_known, _parts(expr)))


class Expressions:
    """Computes symbolic expressions, each once: integers as `index`, and floats as `f64`."""

    def __init__(self, b: Builder, unbound: Callable[[Expr], AnyValue]) -> None:
        self._b, self._unbound = b, unbound
        self.known: dict[Expr, AnyValue] = {}

    def index(self, expr: Expr) -> Index:
        return int(expr) if not symbols(expr) else self.value(expr)

    def typed(self, expr: Expr, dtype: torch.dtype) -> AnyValue:
        if isinstance(expr, int | float):
            return constant(self._b, expr, dtype)
        return self._converted(self.value(expr), dtype)

    def value(self, expr: Expr) -> AnyValue:
        for part in _parts(expr):
            if part not in self.known:
                self.known[part] = self._compute(part, [self.known[each] for each in part.args])
        return self.known[expr]

    def _converted(self, x: AnyValue, dtype: torch.dtype) -> AnyValue:
        if x.type is INDEX:
            x = self._b.add(arith.IndexCast(x, I64)).result
        old = torch.float64 if x.type is F64 else torch.bool if x.type is I1 else torch.int64
        return convert(self._b, x, old, dtype)

    def _compute(self, expr: Expr, parts: list[AnyValue]) -> AnyValue:
        b, name = self._b, type(expr).__name__
        if expr.is_Symbol:
            return self._unbound(expr)
        if not parts:
            return arith.constant(
                b, *((int(expr), INDEX) if expr.is_Integer else (float(expr), F64))
            )
        if name == "Pow":
            name, parts = "Mul", parts[:1] * int(expr.exp)
        is_real = name in _ON_FLOATS or name in _ROUNDINGS or any(x.type is F64 for x in parts)
        if is_real:
            parts = [self._converted(x, torch.float64) for x in parts]
        if name in _COMPARISONS:
            dtype = torch.float64 if is_real else torch.int64
            return compare(b, _COMPARISONS[name], parts[0], parts[1], dtype)
        if name in _ROUNDINGS:
            whole = self._converted(b.add(_ROUNDINGS[name](parts[0])).result, torch.int64)
            return b.add(arith.IndexCast(whole, INDEX)).result
        if name in _ON_FLOATS:
            return b.add(_ON_FLOATS[name](*parts)).result if _ON_FLOATS[name] else parts[0]
        if name == "PythonMod":
            x, y = parts
            return binary(
                b, arith.SubI, x, binary(b, arith.MulI, y, binary(b, arith.FloorDivSI, x, y))
            )
        return functools.reduce(lambda x, y: binary(b, _FOLDS[name][is_real], x, y), parts)
