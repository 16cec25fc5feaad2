"""Rules for affine maps."""

import functools
from collections.abc import Sequence

from terrace.backends.cpu.emit import numbers
from terrace.backends.cpu.emit.code import Code, Index, word
from terrace.backends.cpu.emit.emitter import Emitter, rule
from terrace.dialects import affine
from terrace.ir.affine import AffineMap, Binary, Const, Dim, Expr, Symbol


def evaluate(code: Code, expr: Expr, dims: Sequence[Index], symbols: Sequence[Index]) -> Index:
    match expr:
        case Dim(position=position):
            return dims[position]
        case Symbol(position=position):
            return symbols[position]
        case Const(value=value):
            return value
        case _:
            assert isinstance(expr, Binary)
    x, y = evaluate(code, expr.lhs, dims, symbols), evaluate(code, expr.rhs, dims, symbols)
    match expr.operator:
        case "+":
            return code.add(x, y)
        case "*":
            return code.mul(x, y)
        case "floordiv":
            return floor_divide(code, x, y)
        case "mod":
            return code.sub(x, code.mul(floor_divide(code, x, y), y))
        case "ceildiv":
            return floor_divide(code, code.add(x, code.sub(y, 1)), y)


def floor_divide(code: Code, x: Index, y: Index) -> Index:
    if not isinstance(y, int) or y <= 0:
        return numbers.divide(code, "floordivsi", word(x), word(y))
    if isinstance(x, int):
        return x // y
    if y & y - 1 == 0:
        return code.op("ashr", x, y.bit_length() - 1)
    # For a negative x this is ~(~x / y). It folds away wherever LLVM knows the sign.
    sign = code.op("ashr", x, 63)
    return code.op("xor", code.op("udiv", code.op("xor", x, sign), y), sign)


def apply_map(code: Code, map: AffineMap, inputs: Sequence[Index]) -> list[Index]:
    return [evaluate(code, expr, inputs[: map.dims], inputs[map.dims :]) for expr in map.results]


def extreme(code: Code, intrinsic: str, indices: Sequence[Index]) -> Index:
    """The least (`smin`) or the greatest (`smax`)."""
    return functools.reduce(functools.partial(code.intrinsic, intrinsic), map(word, indices))


@rule(affine.Apply, affine.Min, affine.Max)
def mapping(e: Emitter, op: affine.Mapping) -> None:
    results = apply_map(e.code, op.map, e.indices(op.inputs))
    e.bind(
        op.result, word(extreme(e.code, "smin" if isinstance(op, affine.Min) else "smax", results))
    )
