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
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.parser import Draft, Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import I1, I32, INDEX, ShapedType, Type, element_type, with_element

dialect = Dialect("arith")

FASTMATH = codecs.flag_set("#arith.fastmath", "none reassoc nnan ninf nsz arcp contract afn fast")
OVERFLOW = codecs.flag_set("#arith.overflow", "none nsw nuw")
FASTMATH_SYNTAX = "{?fastmath{angled(fastmath)}?}"
_OVERFLOW_SYNTAX = "{?overflow{angled(overflowFlags)}?}"


@dialect.op("constant", effects=Effects.PURE)
class Constant(Op):
    syntax = "{attrs} {value}"
    value: Prop[Attribute] = prop(codecs.ANY)
    result: Result[Type]

    @classmethod
    def of(cls, value: IntegerAttr | FloatAttr | Elements) -> Self:
        return cls(value, value.type)

    @classmethod
    def infer(cls, draft: Draft) -> None:
        if (type := getattr(draft.properties["value"], "type", None)) is None:
            raise draft.error("needs a value with a type", "write a number or dense<...> : TYPE")
        draft.results["result"] = [type]

    def suggested_names(self) -> tuple[str, ...]:
        if not isinstance(value := self.value, IntegerAttr):
            return ("cst",)
        if value.type is I1:
            return ("true" if value.value else "false",)
        return (f"c{value.value}" if value.type is INDEX else f"c{value.value}_{value.type}",)


class Elementwise(Op):
    effects = Effects.PURE
    traits = Trait.ELEMENTWISE


class Unary(Elementwise):
    syntax = "{operand} {attrs} : {operand.type}"
    operand: Operand[Type]
    result: Result[Type] = same_type_as("operand")


class Binary(Elementwise):
    syntax = "{lhs}, {rhs} {attrs} : {lhs.type}"
    lhs: Operand[Type]
    rhs: Operand[Type] = typed_like("lhs")
    result: Result[Type] = same_type_as("lhs")


class IntegerBinary(Binary):
    pass


class Division(IntegerBinary):
    effects = Effects.PARTIAL


class Wrapping(IntegerBinary):
    syntax = "{lhs}, {rhs} " + _OVERFLOW_SYNTAX + " {attrs} : {lhs.type}"
    overflowFlags: Prop[str] = prop(OVERFLOW, default="none")


class Exact(IntegerBinary):
    """`isExact` promises that nothing is rounded off."""

    syntax = "{lhs}, {rhs} {keyword(isExact, exact)} {attrs} : {lhs.type}"
    isExact: Prop[bool] = prop(codecs.FLAG, default=False)


class ExactDivision(Exact, Division):
    pass


class FloatUnary(Unary):
    syntax = "{operand} " + FASTMATH_SYNTAX + " {attrs} : {operand.type}"
    fastmath: Prop[str] = prop(FASTMATH, default="none")


class FloatBinary(Binary):
    syntax = "{lhs}, {rhs} " + FASTMATH_SYNTAX + " {attrs} : {lhs.type}"
    fastmath: Prop[str] = prop(FASTMATH, default="none")


class Cast(Elementwise):
    syntax = "{operand} {attrs} : {operand.type} to {result.type}"
    operand: Operand[Type]
    result: Result[Type]


class FloatResize(Cast):
    syntax = "{operand} " + FASTMATH_SYNTAX + " {attrs} : {operand.type} to {result.type}"
    fastmath: Prop[str | None] = prop(FASTMATH, default=None)


class FloatTruncation(FloatResize):
    syntax = (
        "{operand} {?{roundingmode}?} " + FASTMATH_SYNTAX + " {attrs}"
        " : {operand.type} to {result.type}"
    )
    roundingmode: Prop[str | None] = prop(
        codecs.numbered("to_nearest_even downward upward toward_zero to_nearest_away", I32),
        default=None,
    )


class IntegerTruncation(Cast):
    syntax = "{operand} " + _OVERFLOW_SYNTAX + " {attrs} : {operand.type} to {result.type}"
    overflowFlags: Prop[str] = prop(OVERFLOW, default="none")


AddI = dialect.row(Wrapping, "addi", traits=Trait.COMMUTATIVE)
MulI = dialect.row(Wrapping, "muli", traits=Trait.COMMUTATIVE)
AndI = dialect.row(IntegerBinary, "andi", traits=Trait.COMMUTATIVE)
OrI = dialect.row(IntegerBinary, "ori", traits=Trait.COMMUTATIVE)
XOrI = dialect.row(IntegerBinary, "xori", traits=Trait.COMMUTATIVE)
MaxSI = dialect.row(IntegerBinary, "maxsi", traits=Trait.COMMUTATIVE)
MaxUI = dialect.row(IntegerBinary, "maxui", traits=Trait.COMMUTATIVE)
MinSI = dialect.row(IntegerBinary, "minsi", traits=Trait.COMMUTATIVE)
MinUI = dialect.row(IntegerBinary, "minui", traits=Trait.COMMUTATIVE)
SubI = dialect.row(Wrapping, "subi")
ShLI = dialect.row(Wrapping, "shli")
ShRSI = dialect.row(Exact, "shrsi")
ShRUI = dialect.row(Exact, "shrui")
DivSI = dialect.row(ExactDivision, "divsi")
DivUI = dialect.row(ExactDivision, "divui")
RemSI = dialect.row(Division, "remsi")
RemUI = dialect.row(Division, "remui")
CeilDivSI = dialect.row(ExactDivision, "ceildivsi")
CeilDivUI = dialect.row(ExactDivision, "ceildivui")
FloorDivSI = dialect.row(ExactDivision, "floordivsi")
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
ExtF = dialect.row(FloatResize, "extf")
TruncF = dialect.row(FloatTruncation, "truncf")
ExtSI = dialect.row(Cast, "extsi")
ExtUI = dialect.row(Cast, "extui")
TruncI = dialect.row(IntegerTruncation, "trunci")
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
    syntax = "{predicate}, {lhs}, {rhs} {attrs} : {lhs.type}"
    predicate: Prop[str] = prop(codecs.numbered("eq ne slt sle sgt sge ult ule ugt uge"))
    lhs: Operand[Type]
    rhs: Operand[Type] = typed_like("lhs")
    result: Result[Type] = same_type_as("lhs", _booleans)


@dialect.op("cmpf")
class CmpF(Elementwise):
    syntax = "{predicate}, {lhs}, {rhs} " + FASTMATH_SYNTAX + " {attrs} : {lhs.type}"
    predicate: Prop[str] = prop(
        codecs.numbered("false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true")
    )
    lhs: Operand[Type]
    rhs: Operand[Type] = typed_like("lhs")
    result: Result[Type] = same_type_as("lhs", _booleans)
    fastmath: Prop[str] = prop(FASTMATH, default="none")


@directive("select_types")
class SelectTypes(Element):
    """The values' type, after the condition's if that is not `i1`."""

    def parse(self, p: Parser, draft: Draft) -> None:
        at, first = p.start, p.type()
        types = (first, p.type()) if p.accept(",") else (I1, first)
        for field, type in zip(self.fields, types, strict=True):
            draft.set_types(field, [type], at)

    def text(self, p: Printer, op: Op) -> str:
        return p.types_of(op.operands[op.operands[0].type is I1 : 2])


@dialect.op("select")
class Select(Elementwise):
    """`condition` is one `i1`, or has the shape of the values."""

    syntax = (
        "{condition}, {true_value}, {false_value} {attrs} : {select_types(condition, true_value)}"
    )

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
