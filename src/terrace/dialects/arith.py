"""Integer and floating-point arithmetic, on scalars and element by element."""

from typing import Self

from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder, Dialect, Effects, Op, Trait, Value, codecs
from terrace.ir.attributes import (
    Attribute,
    DenseElements,
    Elements,
    FloatAttr,
    IntegerAttr,
    scalar_array,
    scalar_attr,
)
from terrace.ir.fields import Operand, Prop, Result, prop, same_type_as, typed_like
from terrace.ir.types import I1, INDEX, ShapedType, Type, element_type, with_element

dialect = Dialect("arith")


@dialect.op("constant", effects=Effects.PURE)
class Constant(Op):
    value: Prop[Attribute] = prop(codecs.ANY)
    result: Result[Type]

    @classmethod
    def of(cls, value: IntegerAttr | FloatAttr | Elements) -> Self:
        return cls(value, value.type)


class Elementwise(Op):
    effects = Effects.PURE
    traits = Trait.ELEMENTWISE


class Unary(Elementwise):
    operand: Operand[Type]
    result: Result[Type] = same_type_as("operand")


class Binary(Elementwise):
    lhs: Operand[Type]
    rhs: Operand[Type] = typed_like("lhs")
    result: Result[Type] = same_type_as("lhs")


class IntegerBinary(Binary):
    pass


class Division(IntegerBinary):
    effects = Effects.PARTIAL


class FloatUnary(Unary):
    pass


class FloatBinary(Binary):
    pass


class Cast(Elementwise):
    operand: Operand[Type]
    result: Result[Type]


AddI = dialect.row(IntegerBinary, "addi", traits=Trait.COMMUTATIVE)
MulI = dialect.row(IntegerBinary, "muli", traits=Trait.COMMUTATIVE)
AndI = dialect.row(IntegerBinary, "andi", traits=Trait.COMMUTATIVE)
OrI = dialect.row(IntegerBinary, "ori", traits=Trait.COMMUTATIVE)
XOrI = dialect.row(IntegerBinary, "xori", traits=Trait.COMMUTATIVE)
MaxSI = dialect.row(IntegerBinary, "maxsi", traits=Trait.COMMUTATIVE)
MaxUI = dialect.row(IntegerBinary, "maxui", traits=Trait.COMMUTATIVE)
MinSI = dialect.row(IntegerBinary, "minsi", traits=Trait.COMMUTATIVE)
MinUI = dialect.row(IntegerBinary, "minui", traits=Trait.COMMUTATIVE)
SubI = dialect.row(IntegerBinary, "subi")
ShLI = dialect.row(IntegerBinary, "shli")
ShRSI = dialect.row(IntegerBinary, "shrsi")
ShRUI = dialect.row(IntegerBinary, "shrui")
DivSI = dialect.row(Division, "divsi")
DivUI = dialect.row(Division, "divui")
RemSI = dialect.row(Division, "remsi")
RemUI = dialect.row(Division, "remui")
CeilDivSI = dialect.row(Division, "ceildivsi")
CeilDivUI = dialect.row(Division, "ceildivui")
FloorDivSI = dialect.row(Division, "floordivsi")
AddF = dialect.row(FloatBinary, "addf", traits=Trait.COMMUTATIVE)
MulF = dialect.row(FloatBinary, "mulf", traits=Trait.COMMUTATIVE)
MaximumF = dialect.row(FloatBinary, "maximumf", traits=Trait.COMMUTATIVE)
MinimumF = dialect.row(FloatBinary, "minimumf", traits=Trait.COMMUTATIVE)
MaxNumF = dialect.row(FloatBinary, "maxnumf", traits=Trait.COMMUTATIVE)
MinNumF = dialect.row(FloatBinary, "minnumf", traits=Trait.COMMUTATIVE)
SubF = dialect.row(FloatBinary, "subf")
DivF = dialect.row(FloatBinary, "divf")
RemF = dialect.row(FloatBinary, "remf")
NegF = dialect.row(FloatUnary, "negf")
ExtF = dialect.row(Cast, "extf")
TruncF = dialect.row(Cast, "truncf")
ExtSI = dialect.row(Cast, "extsi")
ExtUI = dialect.row(Cast, "extui")
TruncI = dialect.row(Cast, "trunci")
SIToFP = dialect.row(Cast, "sitofp")
UIToFP = dialect.row(Cast, "uitofp")
FPToSI = dialect.row(Cast, "fptosi")
FPToUI = dialect.row(Cast, "fptoui")
IndexCast = dialect.row(Cast, "index_cast")
IndexCastUI = dialect.row(Cast, "index_castui")
Bitcast = dialect.row(Cast, "bitcast")


def _booleans(like: Type) -> Type:
    return with_element(like, I1)


@dialect.op("cmpi")
class CmpI(Elementwise):
    predicate: Prop[str] = prop(codecs.numbered("eq ne slt sle sgt sge ult ule ugt uge"))
    lhs: Operand[Type]
    rhs: Operand[Type] = typed_like("lhs")
    result: Result[Type] = same_type_as("lhs", _booleans)


@dialect.op("cmpf")
class CmpF(Elementwise):
    predicate: Prop[str] = prop(
        codecs.numbered("false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true")
    )
    lhs: Operand[Type]
    rhs: Operand[Type] = typed_like("lhs")
    result: Result[Type] = same_type_as("lhs", _booleans)


@dialect.op("select")
class Select(Elementwise):
    """`condition` is one `i1`, or has the shape of the values."""

    condition: Operand[Type]
    true_value: Operand[Type]
    false_value: Operand[Type] = typed_like("true_value")
    result: Result[Type] = same_type_as("true_value")


def constant(b: Builder, number: float, type: Type = INDEX) -> AnyValue:
    """Add a constant scalar, or a vector or tensor that holds one number throughout."""
    scalar = scalar_attr(number, element_type(type))
    value = DenseElements(type, scalar_array(scalar)) if isinstance(type, ShapedType) else scalar
    return b.add(Constant.of(value)).result


def as_value(b: Builder, index: Index) -> AnyValue:
    return index if isinstance(index, Value) else constant(b, index)


def constant_value(value: AnyValue) -> Attribute | None:
    return value.owner.value if isinstance(value.owner, Constant) else None


def constant_int(index: Index) -> int | None:
    """The number that an integer scalar is, if it is a constant."""
    if not isinstance(index, Value):
        return index
    value = constant_value(index)
    return value.value if isinstance(value, IntegerAttr) else None
