"""Rules for affine maps. `--lower-affine` has rewritten the dialect's other ops."""

import functools

from terrace.backends.cpu.emit import numbers
from terrace.backends.cpu.emit.code import Code, Index, word
from terrace.backends.cpu.emit.emitter import Emitter, rule
from terrace.dialects import affine
from terrace.ir.affine import Operator


def _compute(code: Code, operator: Operator, x: Index, y: Index) -> Index:
    match operator:
        case "+":
            return code.add(x, y)
        case "*":
            return code.mul(x, y)
        case "floordiv":
            return _floor_divide(code, x, y)
        case "mod":
            return code.sub(x, code.mul(_floor_divide(code, x, y), y))
        case "ceildiv":  # Adding y - 1 first could overflow.
            quotient = _floor_divide(code, x, y)
            rest = code.sub(x, code.mul(quotient, y))
            if isinstance(rest, int):
                return code.add(quotient, int(rest != 0))
            return code.add(quotient, code.cast("zext", code.compare("ne", rest, 0), "i64"))


def _floor_divide(code: Code, x: Index, y: Index) -> Index:
    if not isinstance(y, int) or y <= 0:
        return numbers.divide(code, "floordivsi", word(x), word(y))
    if isinstance(x, int):
        return x // y
    if y & y - 1 == 0:
        return code.op("ashr", x, y.bit_length() - 1)
    # For a negative x this is ~(~x / y). It folds away wherever LLVM knows the sign.
    sign = code.op("ashr", x, 63)
    return code.op("xor", code.op("udiv", code.op("xor", x, sign), y), sign)


@rule(affine.Apply, affine.Min, affine.Max)
def mapping(e: Emitter, op: affine.Mapping) -> None:
    results = op.map.evaluate(e.indices(op.inputs), functools.partial(_compute, e.code))
    pick = functools.partial(e.code.intrinsic, "smin" if isinstance(op, affine.Min) else "smax")
    e.bind(op.result, functools.reduce(pick, map(word, results)))
