"""Arithmetic on single indices."""

from terrace.ir import Dialect, Effects, Op, Trait, codecs
from terrace.ir.fields import Operand, Prop, Result, always, prop
from terrace.ir.types import I1, INDEX, IndexType, IntegerType

dialect = Dialect("index")


class Binary(Op):
    syntax = "{lhs}, {rhs} {attrs}"
    effects = Effects.PURE
    lhs: Operand[IndexType]
    rhs: Operand[IndexType]
    result: Result[IndexType] = always(INDEX)


def _define_rows() -> None:
    for name in "add", "mul", "and", "or", "xor", "maxs", "maxu", "mins", "minu":
        dialect.row(Binary, name, traits=Trait.COMMUTATIVE)
    for name in "sub", "shl", "shrs", "shru":
        dialect.row(Binary, name)
    for name in "divs", "divu", "ceildivs", "ceildivu", "floordivs", "rems", "remu":
        dialect.row(Binary, name, effects=Effects.PARTIAL)


_define_rows()


class Cast(Op):
    syntax = "{input} {attrs} : {input.type} to {result.type}"
    effects = Effects.PURE
    input: Operand[IntegerType | IndexType]
    result: Result[IntegerType | IndexType]

    def verify(self) -> None:
        if (self.input.type is INDEX) == (self.result.type is INDEX):
            raise self.error("must convert either from index or to index")


CastS = dialect.row(Cast, "casts")
CastU = dialect.row(Cast, "castu")


@dialect.op("cmp", effects=Effects.PURE)
class Cmp(Op):
    syntax = "{pred}({lhs}, {rhs}) {attrs}"
    pred: Prop[str] = prop(
        codecs.spelled("#index<cmp_predicate {}>", "eq ne slt sle sgt sge ult ule ugt uge")
    )
    lhs: Operand[IndexType]
    rhs: Operand[IndexType]
    result: Result[IntegerType] = always(I1)


@dialect.op("constant", effects=Effects.PURE)
class Constant(Op):
    syntax = "{attrs} {value}"
    value: Prop[int] = prop(codecs.INDEX_INT)
    result: Result[IndexType] = always(INDEX)

    def suggested_names(self) -> tuple[str, ...]:
        return (f"idx{self.value}",)


@dialect.op("bool.constant", effects=Effects.PURE)
class BoolConstant(Op):
    syntax = "{attrs} {value}"
    value: Prop[bool] = prop(codecs.BOOL)
    result: Result[IntegerType] = always(I1)


@dialect.op("sizeof", effects=Effects.PURE)
class SizeOf(Op):
    """The number of bits in an index."""

    syntax = "{attrs}"
    result: Result[IndexType] = always(INDEX)
