"""Mathematical functions, on scalars and element by element."""

from terrace.dialects import arith, checks
from terrace.ir import Dialect
from terrace.ir.fields import Operand, Prop, Result, prop, same_type_as, typed_like
from terrace.ir.types import I1, Type, with_element

dialect = Dialect("math")

AbsF = dialect.row(arith.FloatUnary, "absf")
Ceil = dialect.row(arith.FloatUnary, "ceil")
Floor = dialect.row(arith.FloatUnary, "floor")
Round = dialect.row(arith.FloatUnary, "round")
RoundEven = dialect.row(arith.FloatUnary, "roundeven")
Trunc = dialect.row(arith.FloatUnary, "trunc")
Sqrt = dialect.row(arith.FloatUnary, "sqrt")
Rsqrt = dialect.row(arith.FloatUnary, "rsqrt")
Cbrt = dialect.row(arith.FloatUnary, "cbrt")
Exp = dialect.row(arith.FloatUnary, "exp")
Exp2 = dialect.row(arith.FloatUnary, "exp2")
ExpM1 = dialect.row(arith.FloatUnary, "expm1")
Log = dialect.row(arith.FloatUnary, "log")
Log2 = dialect.row(arith.FloatUnary, "log2")
Log10 = dialect.row(arith.FloatUnary, "log10")
Log1p = dialect.row(arith.FloatUnary, "log1p")
Sin = dialect.row(arith.FloatUnary, "sin")
Cos = dialect.row(arith.FloatUnary, "cos")
Tan = dialect.row(arith.FloatUnary, "tan")
Asin = dialect.row(arith.FloatUnary, "asin")
Acos = dialect.row(arith.FloatUnary, "acos")
Atan = dialect.row(arith.FloatUnary, "atan")
Sinh = dialect.row(arith.FloatUnary, "sinh")
Cosh = dialect.row(arith.FloatUnary, "cosh")
Tanh = dialect.row(arith.FloatUnary, "tanh")
Asinh = dialect.row(arith.FloatUnary, "asinh")
Acosh = dialect.row(arith.FloatUnary, "acosh")
Atanh = dialect.row(arith.FloatUnary, "atanh")
Erf = dialect.row(arith.FloatUnary, "erf")
Erfc = dialect.row(arith.FloatUnary, "erfc")
PowF = dialect.row(arith.FloatBinary, "powf")
Atan2 = dialect.row(arith.FloatBinary, "atan2")
CopySign = dialect.row(arith.FloatBinary, "copysign")
AbsI = dialect.row(arith.Unary, "absi")
Ctlz = dialect.row(arith.Unary, "ctlz")
Cttz = dialect.row(arith.Unary, "cttz")
CtPop = dialect.row(arith.Unary, "ctpop")
IPowI = dialect.row(arith.IntegerBinary, "ipowi")


@dialect.op("fma")
class Fma(arith.Elementwise):
    """`a * b + c`, rounded once."""

    numbers = arith.FLOATS

    syntax = "{a}, {b}, {c} " + arith.FASTMATH_SYNTAX + " {attrs} : {a.type}"

    a: Operand[Type]
    b: Operand[Type] = typed_like("a")
    c: Operand[Type] = typed_like("a")
    result: Result[Type] = same_type_as("a")
    fastmath: Prop[str] = prop(arith.FASTMATH, default="none")


@dialect.op("fpowi")
class FPowI(arith.Elementwise):
    """A float to an integer power."""

    numbers = arith.FLOATS

    syntax = "{lhs}, {rhs} " + arith.FASTMATH_SYNTAX + " {attrs} : {lhs.type}, {rhs.type}"

    lhs: Operand[Type]
    rhs: Operand[Type]
    result: Result[Type] = same_type_as("lhs")
    fastmath: Prop[str] = prop(arith.FASTMATH, default="none")

    def verify(self) -> None:
        super().verify()
        arith.check_elements(self, self.rhs.type, arith.INDICES)
        checks.same_shapes(self, self.lhs.type, self.rhs.type)


@dialect.op("clampf")
class ClampF(arith.Elementwise):
    syntax = "{value} to [{min}, {max}] " + arith.FASTMATH_SYNTAX + " {attrs} : {value.type}"
    numbers = arith.FLOATS
    value: Operand[Type]
    min: Operand[Type] = typed_like("value")
    max: Operand[Type] = typed_like("value")
    result: Result[Type] = same_type_as("value")
    fastmath: Prop[str] = prop(arith.FASTMATH, default="none")


@dialect.op("sincos")
class SinCos(arith.Elementwise):
    syntax = arith.FloatUnary.syntax
    numbers = arith.FLOATS
    operand: Operand[Type]
    sin: Result[Type] = same_type_as("operand")
    cos: Result[Type] = same_type_as("operand")
    fastmath: Prop[str] = prop(arith.FASTMATH, default="none")


class Classification(arith.Elementwise):
    """Whether a float is of some class."""

    syntax = arith.FloatUnary.syntax
    numbers = arith.FLOATS
    operand: Operand[Type]
    result: Result[Type] = same_type_as("operand", lambda type: with_element(type, I1))
    fastmath: Prop[str] = prop(arith.FASTMATH, default="none")


IsNaN = dialect.row(Classification, "isnan")
IsInf = dialect.row(Classification, "isinf")
IsFinite = dialect.row(Classification, "isfinite")
IsNormal = dialect.row(Classification, "isnormal")
