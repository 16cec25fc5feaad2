"""Constant folding, and the identities of `arith` and `math` that hold for every operand."""

import math as python_math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace.dialects import arith, math
from terrace.dialects.arith import constant_number, constant_splat
from terrace.errors import Error
from terrace.ir import AnyValue, Builder, Operation, Trait, Value
from terrace.ir.attributes import (
    DenseElements,
    FloatAttr,
    IntegerAttr,
    scalar_array,
    scalar_attr,
)
from terrace.ir.rewrite import Outcome
from terrace.ir.types import I1, INDEX, Type, element_type, width_of
from terrace.transforms.canonicalize.constants import constant_of, is_computable, is_foldable
from terrace.transforms.canonicalize.rules import CANONICAL


def _constant_like(b: Builder, number: float, like: AnyValue) -> AnyValue | None:
    return arith.constant(b, number, like.type) if is_foldable(like.type) else None


@CANONICAL.rule(arith.Elementwise)
def fold_constants(op: Operation, b: Builder) -> Sequence[AnyValue] | None:
    """An op on constant scalars or vectors is what the interpreter makes of it."""
    operands: list[NDArray[Any]] = []
    for use in op.slots:
        attribute = arith.constant_value(use.value)
        if attribute is None or not is_foldable(use.value.type):
            return None
        if isinstance(attribute, DenseElements):
            operands.append(attribute.array())
        elif isinstance(attribute, IntegerAttr | FloatAttr):
            operands.append(scalar_array(attribute))
        else:
            return None
    if not all(is_foldable(value.type) for value in op.values):
        return None

    from terrace.interpreter import evaluate  # Late, as it is slow to import.

    try:
        results = evaluate(op, operands)
    except Error:  # A division by zero, say, stays for the run that reaches it.
        return None
    return [constant_of(b, np.asarray(r), v.type) for r, v in zip(results, op.values, strict=True)]


@CANONICAL.rule(arith.IntegerBinary, arith.AddF, arith.MulF)
def move_constant_right(op: arith.Binary, b: Builder) -> Outcome:
    """c + x is x + c, so that other rules look on one side only."""
    lhs, rhs = op.lhs, op.rhs
    if Trait.COMMUTATIVE in op.traits and constant_splat(lhs) and not arith.constant_value(rhs):
        op.lhs, op.rhs = rhs, lhs
        return True
    return None


_NEUTRAL_INTEGER: dict[type[Operation], int] = {
    **dict.fromkeys([arith.AddI, arith.SubI, arith.OrI, arith.XOrI, arith.MaxUI], 0),
    **dict.fromkeys([arith.ShLI, arith.ShRSI, arith.ShRUI], 0),
    **dict.fromkeys([arith.MulI, arith.DivSI, arith.DivUI, math.IPowI], 1),
    **dict.fromkeys([arith.CeilDivSI, arith.CeilDivUI, arith.FloorDivSI], 1),
    **dict.fromkeys([arith.AndI, arith.MinUI], -1),
}
_ABSORBING_INTEGER: dict[type[Operation], int] = {
    **dict.fromkeys([arith.MulI, arith.AndI, arith.MinUI], 0),
    **dict.fromkeys([arith.OrI, arith.MaxUI], -1),
}


def _is_integer(value: AnyValue, number: int | None) -> bool:
    """Whether `value` has the bits of `number`: an `i1` that is true is both 1 and -1."""
    splat = constant_splat(value)
    if number is None or not isinstance(splat, IntegerAttr):
        return False
    return (splat.value - number) % (1 << width_of(splat.type)) == 0


@CANONICAL.rule(arith.IntegerBinary)
def drop_integer_constant(op: arith.IntegerBinary, b: Builder) -> AnyValue | None:
    """x + 0, x * 1 and x & -1 are x; x * 0 is 0; x | -1 is -1; x % 1 is 0."""
    if _is_integer(op.rhs, _NEUTRAL_INTEGER.get(type(op))):
        return op.lhs
    if _is_integer(op.rhs, _ABSORBING_INTEGER.get(type(op))):
        return op.rhs
    if type(op) in (arith.RemSI, arith.RemUI) and _is_integer(op.rhs, 1):
        return _constant_like(b, 0, op.result)
    return None


@CANONICAL.rule(arith.AndI, arith.OrI, arith.MaxSI, arith.MaxUI, arith.MinSI, arith.MinUI)
@CANONICAL.rule(arith.MaximumF, arith.MinimumF, arith.MaxNumF, arith.MinNumF)
def drop_repeated_operand(op: arith.Binary, b: Builder) -> AnyValue | None:
    """x & x and max(x, x) are x."""
    return op.lhs if op.lhs is op.rhs else None


@CANONICAL.rule(arith.SubI, arith.XOrI)
def cancel_operands(op: arith.Binary, b: Builder) -> AnyValue | None:
    """x - x is 0, and (x + y) - y is x; likewise for exclusive or."""
    if op.lhs is op.rhs:
        return _constant_like(b, 0, op.result)
    inner = op.lhs.producer
    if inner and type(inner) is (arith.AddI if type(op) is arith.SubI else arith.XOrI):
        x, y = inner.operands
        return x if y is op.rhs else y if x is op.rhs else None
    return None


@CANONICAL.rule(arith.AddI, arith.MulI, arith.AndI, arith.OrI, arith.XOrI)
def merge_integer_constants(op: arith.Binary, b: Builder) -> AnyValue | None:
    """(x + c) + d is x + (c + d). The new ops make no promise about overflow."""
    inner, kind = op.lhs.producer, type(op)
    if not (isinstance(inner, kind) and is_foldable(op.result.type)):
        return None
    if constant_splat(op.rhs) and constant_splat(inner.rhs) and not constant_splat(inner.lhs):
        return b.add(kind(inner.lhs, b.add(kind(inner.rhs, op.rhs)).result)).result
    return None


_NEUTRAL_FLOAT: dict[type[Operation], float] = {
    arith.AddF: -0.0,  # Adding +0 would turn -0 into +0.
    arith.SubF: 0.0,
    arith.MulF: 1.0,
    arith.DivF: 1.0,
    arith.MaximumF: -python_math.inf,
    arith.MinimumF: python_math.inf,
}


@CANONICAL.rule(*_NEUTRAL_FLOAT)
def drop_float_constant(op: arith.Binary, b: Builder) -> AnyValue | None:
    """x * 1, x / 1, x - 0, x + -0 and maximum(x, -inf) are x."""
    number = constant_number(op.rhs)
    return op.lhs if number is not None and number.hex() == _NEUTRAL_FLOAT[type(op)].hex() else None


def _is_representable(number: float, type: Type) -> bool:
    return is_computable(type) and scalar_attr(number, element_type(type)).value == number


@CANONICAL.rule(arith.DivF)
def multiply_by_reciprocal(op: arith.Binary, b: Builder) -> AnyValue | None:
    """x / 2^k is x * 2^-k: both round the same real number."""
    divisor = constant_number(op.rhs)
    if divisor is None or abs(python_math.frexp(divisor)[0]) != 0.5:
        return None
    if python_math.isinf(1 / divisor) or not _is_representable(1 / divisor, op.rhs.type):
        return None
    reciprocal = _constant_like(b, 1 / divisor, op.rhs)
    return reciprocal and b.add(arith.MulF(op.lhs, reciprocal)).result


@CANONICAL.rule(math.PowF, math.FPowI)
def expand_small_power(op: arith.Binary | math.FPowI, b: Builder) -> AnyValue | None:
    """x^1 is x, x^2 is x * x and x^0 is 1. A higher power would round twice."""
    if element_type(op.rhs.type) is I1:
        return None
    match constant_number(op.rhs):
        case 0:
            return _constant_like(b, 1, op.result)
        case 1:
            return op.lhs
        case 2:
            return b.add(arith.MulF(op.lhs, op.lhs)).result
        case _:
            return None


@CANONICAL.rule(arith.NegF)
def cancel_negations(op: arith.Unary, b: Builder) -> AnyValue | None:
    """-(-x) is x."""
    return inner.operand if isinstance(inner := op.operand.producer, arith.NegF) else None


_UNDONE_BY: dict[type[Operation], tuple[type[Operation], ...]] = {
    arith.TruncF: (arith.ExtF,),
    arith.TruncI: (arith.ExtSI, arith.ExtUI),
    arith.IndexCast: (arith.IndexCast, arith.IndexCastUI),
    arith.IndexCastUI: (arith.IndexCast, arith.IndexCastUI),
    arith.Bitcast: (arith.Bitcast,),
}


@CANONICAL.rule(*_UNDONE_BY)
def cancel_casts(op: arith.Cast, b: Builder) -> AnyValue | None:
    """A cast there and back is nothing, if the way there lost no bits."""
    if op.operand.type is op.result.type:
        return op.operand
    inner = op.operand.producer
    if not isinstance(inner, arith.Cast) or type(inner) not in _UNDONE_BY[type(op)]:
        return None
    narrow, wide = (width_of(element_type(each.result.type)) for each in (op, inner))
    return inner.operand if inner.operand.type is op.result.type and wide >= narrow else None


@CANONICAL.rule(arith.ExtF, arith.ExtSI, arith.ExtUI, arith.TruncI)
def merge_casts(op: arith.Cast, b: Builder) -> AnyValue | None:
    """Two extensions of one kind are one, and so are two integer truncations."""
    inner = op.operand.producer
    if isinstance(inner, kind := type(op)):
        return b.add(kind(inner.operand, op.result.type)).result
    return None


@CANONICAL.rule(arith.IndexCast)
def index_without_extension(op: arith.Cast, b: Builder) -> AnyValue | None:
    """index_cast(extsi(x)) is index_cast(x)."""
    inner = op.operand.producer
    if isinstance(inner, arith.ExtSI) and element_type(op.result.type) is INDEX:
        return b.add(arith.IndexCast(inner.operand, op.result.type)).result
    return None


@CANONICAL.rule(arith.CmpI)
def compare_with_itself(op: arith.CmpI, b: Builder) -> AnyValue | None:
    """x <= x is true, and x < x is false."""
    holds = op.predicate in ("eq", "sle", "sge", "ule", "uge")
    return _constant_like(b, holds, op.result) if op.lhs is op.rhs else None


@CANONICAL.rule(arith.CmpI)
def compare_extended_boolean(op: arith.CmpI, b: Builder) -> AnyValue | None:
    """extui(c) != 0 is c."""
    inner = op.lhs.producer
    if op.predicate != "ne" or not isinstance(inner, arith.ExtSI | arith.ExtUI):
        return None
    return (
        inner.operand if _is_integer(op.rhs, 0) and inner.operand.type is op.result.type else None
    )


@CANONICAL.rule(arith.CmpF)
def compare_before_extending(op: arith.CmpF, b: Builder) -> AnyValue | None:
    """extf(x) < c is x < c if the narrow type holds c exactly; extf(x) < extf(y) is x < y."""
    narrow = [x.owner.operand if isinstance(x.owner, arith.ExtF) else None for x in op.operands]
    like = narrow[0] or narrow[1]
    if like is None or not is_foldable(like.type):
        return None
    operands: list[AnyValue | float] = []
    for wide, x in zip(op.operands, narrow, strict=True):
        if x and x.type is like.type:
            operands.append(x)
        elif (number := constant_number(wide)) is not None and _is_representable(number, like.type):
            operands.append(number)
        else:
            return None
    lhs, rhs = (x if isinstance(x, Value) else arith.constant(b, x, like.type) for x in operands)
    return b.add(arith.CmpF(op.predicate, lhs, rhs)).result


@CANONICAL.rule(arith.Select)
def resolve_select(op: arith.Select, b: Builder) -> AnyValue | None:
    """select(true, x, y) and select(c, x, x) are x; select(c, true, false) is c."""
    if (chosen := constant_number(op.condition)) is not None:
        return op.true_value if chosen else op.false_value
    if op.true_value is op.false_value:
        return op.true_value
    copies = _is_integer(op.true_value, 1) and _is_integer(op.false_value, 0)
    return op.condition if copies and op.condition.type is op.result.type else None
