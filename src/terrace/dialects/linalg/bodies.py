"""The scalar computations that the names of linalg's ops stand for.

Each function takes the body's arguments, the output's element last, and returns what is yielded.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from terrace.dialects import arith, math
from terrace.dialects.linalg.structured import LoopIndex, Yield
from terrace.ir import AnyValue, Block, Builder, Region
from terrace.ir.types import F64, I1, I64, FloatType, IndexType, IntegerType, Type


class NoSuchBodyError(Exception):
    """The op's name means nothing for these element types."""


_FLOAT: dict[str, Any] = {
    "add": arith.AddF,
    "sub": arith.SubF,
    "mul": arith.MulF,
    "div": arith.DivF,
    "max_signed": arith.MaximumF,
    "min_signed": arith.MinimumF,
    "max_unsigned": arith.MaximumF,
    "min_unsigned": arith.MinimumF,
    "powf": math.PowF,
}
_INTEGER: dict[str, Any] = {
    "add": arith.AddI,
    "sub": arith.SubI,
    "mul": arith.MulI,
    "div": arith.DivSI,
    "div_unsigned": arith.DivUI,
    "max_signed": arith.MaxSI,
    "min_signed": arith.MinSI,
    "max_unsigned": arith.MaxUI,
    "min_unsigned": arith.MinUI,
}
_BOOLEAN = {
    **{name: kind for name, kind in _INTEGER.items() if name[:3] in ("max", "min")},
    "add": arith.OrI,
    "mul": arith.AndI,
}
_UNARY: dict[str, Any] = {
    "exp": math.Exp,
    "log": math.Log,
    "abs": math.AbsF,
    "ceil": math.Ceil,
    "floor": math.Floor,
    "negf": arith.NegF,
    "round": math.Round,
    "sqrt": math.Sqrt,
    "rsqrt": math.Rsqrt,
    "tanh": math.Tanh,
    "erf": math.Erf,
}
ARITIES = {
    **dict.fromkeys([*_UNARY, "reciprocal", "square"], 1),
    **dict.fromkeys([*_FLOAT, *_INTEGER], 2),
    "select": 3,
}
"""The functions that `Scalars.apply` knows."""


class Scalars(Builder):
    """Builds a body. Integers are converted as unsigned if `unsigned`."""

    def __init__(self, block: Block, unsigned: bool) -> None:
        super().__init__(block)
        self.unsigned = unsigned

    def cast(self, x: AnyValue, like: AnyValue) -> AnyValue:
        kind = None
        match x.type, like.type:
            case source, target if source is target:
                return x
            case IntegerType() as source, IntegerType() as target if source.width != target.width:
                widen = arith.ExtUI if self.unsigned else arith.ExtSI
                kind = widen if source.width < target.width else arith.TruncI
            case FloatType() as source, FloatType() as target if source.width != target.width:
                kind = arith.ExtF if source.width < target.width else arith.TruncF
            case IntegerType(), FloatType():
                kind = arith.UIToFP if self.unsigned else arith.SIToFP
            case FloatType(), IntegerType():
                kind = arith.FPToUI if self.unsigned else arith.FPToSI
            case IndexType(), IntegerType():
                kind = arith.IndexCast
            case _:
                raise NoSuchBodyError(f"cannot convert {x.type} to {like.type}")
        return self.add(kind(x, like.type)).result

    def apply(self, function: str, *operands: AnyValue) -> AnyValue:
        x, is_float = operands[0], isinstance(operands[0].type, FloatType)
        if function == "select":
            return self.add(arith.Select(*operands)).result
        if function == "reciprocal" and is_float:
            return self.apply("div", arith.constant(self, 1, x.type), x)
        if function == "square" and is_float:
            return self.apply("mul", x, x)
        table = _FLOAT | _UNARY if is_float else _BOOLEAN if x.type is I1 else _INTEGER
        is_number = is_float or isinstance(x.type, IntegerType)
        if function not in table or not is_number or x.type is not operands[-1].type:
            types = " and ".join(dict.fromkeys(str(value.type) for value in operands))
            raise NoSuchBodyError(f"cannot compute {function} of {types}")
        return self.add(table[function](*operands)).result


Recipe = Callable[..., AnyValue]


def build(recipe: Recipe, types: Iterable[Type], unsigned: bool) -> Region:
    block = Block(types)
    s = Scalars(block, unsigned)
    s.add(Yield([recipe(s, *block.arguments)]))
    return Region(block)


@cache
def elementwise(function: str) -> Recipe:
    def body(s: Scalars, *arguments: AnyValue) -> AnyValue:
        return s.apply(function, *arguments[:-1])

    return body


@cache
def pooling(function: str) -> Recipe:
    def body(s: Scalars, x: AnyValue, _window: AnyValue, out: AnyValue) -> AnyValue:
        s.unsigned = function.endswith("_unsigned")
        return s.apply(function, out, s.cast(x, out))

    return body


def converted(s: Scalars, x: AnyValue, out: AnyValue) -> AnyValue:
    return s.cast(x, out)


def product(s: Scalars, x: AnyValue, y: AnyValue, out: AnyValue) -> AnyValue:
    return s.apply("add", out, s.apply("mul", s.cast(x, out), s.cast(y, out)))


def quantized_product(
    s: Scalars, x: AnyValue, y: AnyValue, x_zero: AnyValue, y_zero: AnyValue, out: AnyValue
) -> AnyValue:
    x = s.apply("sub", s.cast(x, out), s.cast(x_zero, out))
    y = s.apply("sub", s.cast(y, out), s.cast(y_zero, out))
    return s.apply("add", out, s.apply("mul", x, y))


def random(s: Scalars, low: AnyValue, high: AnyValue, seed: AnyValue, out: AnyValue) -> AnyValue:
    """Two steps of a linear congruential generator, one for each index, scaled to the range."""

    def number(value: float, like: AnyValue) -> AnyValue:
        return s.cast(arith.constant(s, value, F64 if isinstance(value, float) else I64), like)

    half = number(2**31 - 1, low)
    column, row = (s.cast(s.add(LoopIndex(dim)).result, seed) for dim in (1, 0))
    state = seed
    for index in row, column:
        state = s.apply("mul", s.apply("add", index, state), number(1103515245, seed))
        state = s.apply("add", state, number(12345, seed))
    shifted = s.apply("add", half, s.cast(state, low))
    scale = s.apply("mul", s.apply("sub", high, low), number(2.3283063999999999e-10, low))
    return s.cast(s.apply("add", s.apply("mul", shifted, scale), low), out)
