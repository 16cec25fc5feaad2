"""Integer and floating-point arithmetic, on scalars and element by element."""

from typing import Any, ClassVar, NamedTuple, Self

from terrace.dialects import checks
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
from terrace.ir.syntax.draft import Draft
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.parser import Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import (
    I1,
    I32,
    INDEX,
    BufferType,
    FloatType,
    IndexType,
    IntegerType,
    ShapedType,
    TensorType,
    Type,
    VectorType,
    element_type,
    width_of,
    with_element,
)

dialect = Dialect("arith")

FASTMATH = codecs.flag_set("#arith.fastmath", "none reassoc nnan ninf nsz arcp contract afn fast")
OVERFLOW = codecs.flag_set("#arith.overflow", "none nsw nuw")
FASTMATH_SYNTAX = "{?fastmath{angled(fastmath)}?}"
_OVERFLOW_SYNTAX = "{?overflow{angled(overflowFlags)}?}"
_CONTAINERS = VectorType | TensorType

_ROUNDING = codecs.numbered("to_nearest_even downward upward toward_zero to_nearest_away", I32)
COMBINING_KINDS = "add mul minui minsi minnumf maxui maxsi maxnumf and or xor minimumf maximumf"
ATOMIC_KIND = codecs.numbered(
    "addf addi andi assign maximumf maxnumf maxs maxu minimumf minnumf mins minu mulf muli ori xori"
)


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

    def verify(self) -> None:
        if (type := getattr(self.value, "type", None)) is not self.result.type:
            raise self.error(f"has a value of type {type}, but gives {self.result.type}")
        checks.constant(self, self.value)
        if isinstance(type, IntegerType) and type.signedness:
            raise self.error(f"cannot give {type}", fix=f"use i{type.width}")


class Numbers(NamedTuple):
    """The element types that an op computes with."""

    name: str
    kinds: Any


FLOATS = Numbers("floats", FloatType)
INTEGERS = Numbers("signless integers", IntegerType)
INDICES = Numbers("signless integers or indices", IntegerType | IndexType)
NUMBERS = Numbers("signless integers or floats", IntegerType | FloatType)


def check_elements(op: Op, type: Type, numbers: Numbers) -> None:
    """`type` is such a number, or a vector or tensor of them."""
    element = type.element if isinstance(type, _CONTAINERS) else type
    if not isinstance(element, numbers.kinds) or getattr(element, "signedness", ""):
        fix = "convert the operands, or use the op for this kind of number"
        raise op.error(f"works on {numbers.name}, not on {type}", fix=fix)


def check_atomic(op: Op, kind: str, type: Type) -> None:
    if kind != "assign":
        check_elements(op, type, FLOATS if kind.endswith("f") else INTEGERS)


class Elementwise(Op):
    effects = Effects.PURE
    traits = Trait.ELEMENTWISE
    numbers: ClassVar[Numbers] = INDICES
    """What its first operand holds."""

    def verify(self) -> None:
        check_elements(self, self.slots[0].value.type, self.numbers)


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
    numbers = FLOATS
    syntax = "{operand} " + FASTMATH_SYNTAX + " {attrs} : {operand.type}"
    fastmath: Prop[str] = prop(FASTMATH, default="none")


class FloatBinary(Binary):
    numbers = FLOATS
    syntax = "{lhs}, {rhs} " + FASTMATH_SYNTAX + " {attrs} : {lhs.type}"
    fastmath: Prop[str] = prop(FASTMATH, default="none")


class Cast(Elementwise):
    syntax = "{operand} {attrs} : {operand.type} to {result.type}"
    operand: Operand[Type]
    result: Result[Type]
    converts: ClassVar[tuple[Numbers, Numbers, str]]
    """From what, to what, and how the result's width compares."""

    def verify(self) -> None:
        source, target, wanted = self.converts
        old, new = self.operand.type, self.result.type
        checks.same_shapes(self, old, new)
        if isinstance(old, BufferType) and source in (NUMBERS, INDICES):
            old, new = old.element, element_type(new)
        check_elements(self, old, source)
        check_elements(self, new, target)
        gain = width_of(element_type(new)) - width_of(element_type(old))
        found = "wider" if gain > 0 else "narrower" if gain else "equally wide"
        if wanted and found != wanted:
            raise self.error(f"needs a result that is {wanted}, but converts {old} to {new}")


class FloatResize(Cast):
    syntax = "{operand} " + FASTMATH_SYNTAX + " {attrs} : {operand.type} to {result.type}"
    fastmath: Prop[str | None] = prop(FASTMATH, default=None)


class FloatTruncation(FloatResize):
    syntax = (
        "{operand} {?{roundingmode}?} " + FASTMATH_SYNTAX + " {attrs}"
        " : {operand.type} to {result.type}"
    )
    roundingmode: Prop[str | None] = prop(_ROUNDING, default=None)


class IntegerTruncation(Cast):
    syntax = "{operand} " + _OVERFLOW_SYNTAX + " {attrs} : {operand.type} to {result.type}"
    overflowFlags: Prop[str] = prop(OVERFLOW, default="none")


class IndexConversion(Cast):
    converts = INDICES, INDICES, ""

    def verify(self) -> None:
        super().verify()
        if (element_type(self.operand.type) is INDEX) == (element_type(self.result.type) is INDEX):
            fix = "use arith.extsi or arith.trunci between integers"
            raise self.error("must convert either from index or to index", fix=fix)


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
ExtF = dialect.row(FloatResize, "extf", converts=(FLOATS, FLOATS, "wider"))
TruncF = dialect.row(FloatTruncation, "truncf", converts=(FLOATS, FLOATS, "narrower"))
ExtSI = dialect.row(Cast, "extsi", converts=(INTEGERS, INTEGERS, "wider"))
ExtUI = dialect.row(Cast, "extui", converts=(INTEGERS, INTEGERS, "wider"))
TruncI = dialect.row(IntegerTruncation, "trunci", converts=(INTEGERS, INTEGERS, "narrower"))
SIToFP = dialect.row(Cast, "sitofp", converts=(INTEGERS, FLOATS, ""))
UIToFP = dialect.row(Cast, "uitofp", converts=(INTEGERS, FLOATS, ""))
FPToSI = dialect.row(Cast, "fptosi", converts=(FLOATS, INTEGERS, ""))
FPToUI = dialect.row(Cast, "fptoui", converts=(FLOATS, INTEGERS, ""))
IndexCast = dialect.row(IndexConversion, "index_cast")
IndexCastUI = dialect.row(IndexConversion, "index_castui")
Bitcast = dialect.row(Cast, "bitcast", converts=(NUMBERS, NUMBERS, "equally wide"))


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
    numbers = FLOATS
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

    def verify(self) -> None:
        if (condition := self.condition.type) is not I1:
            wanted = _booleans(self.result.type) if isinstance(condition, _CONTAINERS) else I1
            checks.is_type(self, "its condition", condition, wanted)


@dialect.op("addui_extended", traits=Trait.COMMUTATIVE)
class AddUIExtended(Elementwise):
    """A sum and its carry."""

    syntax = "{lhs}, {rhs} {attrs} : {lhs.type}, {overflow.type}"
    result_names = "sum", "overflow"
    lhs: Operand[Type]
    rhs: Operand[Type] = typed_like("lhs")
    sum: Result[Type] = same_type_as("lhs")
    overflow: Result[Type] = same_type_as("lhs", _booleans)


class ExtendedProduct(Elementwise):
    """The two halves of a product of twice the width."""

    syntax = Binary.syntax
    result_names = "low", "high"
    lhs: Operand[Type]
    rhs: Operand[Type] = typed_like("lhs")
    low: Result[Type] = same_type_as("lhs")
    high: Result[Type] = same_type_as("lhs")


class Scaling(Elementwise):
    """A conversion between floats, with a scale for each element."""

    syntax = (
        "{operand}, {scale} {?{roundingmode}?} "
        + FASTMATH_SYNTAX
        + " {attrs} : {operand.type}, {scale.type} to {result.type}"
    )
    operand: Operand[Type]
    scale: Operand[Type]
    result: Result[Type]
    fastmath: Prop[str | None] = prop(FASTMATH, default=None)
    roundingmode: Prop[str | None] = prop(_ROUNDING, default=None)

    def verify(self) -> None:
        for value in (*self.operands, self.result):
            check_elements(self, value.type, FLOATS)
            checks.same_shapes(self, self.operand.type, value.type)


MulSIExtended = dialect.row(ExtendedProduct, "mulsi_extended", traits=Trait.COMMUTATIVE)
MulUIExtended = dialect.row(ExtendedProduct, "mului_extended", traits=Trait.COMMUTATIVE)
ScalingExtF = dialect.row(Scaling, "scaling_extf")
ScalingTruncF = dialect.row(Scaling, "scaling_truncf")


def constant(b: Builder, number: float, type: Type = INDEX) -> AnyValue:
    """Add a constant scalar, or a vector or tensor that holds one number throughout."""
    scalar = scalar_attr(number, element_type(type))
    value = DenseElements(type, scalar_array(scalar)) if isinstance(type, ShapedType) else scalar
    return b.add(Constant.of(value)).result


def as_value(b: Builder, index: Index) -> AnyValue:
    return index if isinstance(index, Value) else constant(b, index)


def as_index(b: Builder, integer: AnyValue) -> AnyValue:
    return integer if integer.type is INDEX else b.add(IndexCast(integer, INDEX)).result


def constant_value(value: AnyValue) -> Attribute | None:
    return value.owner.value if isinstance(value.owner, Constant) else None


def constant_splat(value: AnyValue) -> IntegerAttr | FloatAttr | None:
    """The constant that a scalar is, or that fills a vector or a tensor."""
    attribute = constant_value(value)
    if isinstance(attribute, Elements):
        return attribute.splat
    return attribute if isinstance(attribute, IntegerAttr | FloatAttr) else None


def constant_number(value: AnyValue) -> float | None:
    """The same as a Python number."""
    splat = constant_splat(value)
    return splat and splat.value


def constant_int(index: Index) -> int | None:
    """The number that an integer scalar is, if it is a constant."""
    if not isinstance(index, Value):
        return index
    value = constant_value(index)
    return value.value if isinstance(value, IntegerAttr) else None
