"""The `index` dialect as `arith`, which is the same where an index has 64 bits."""

from terrace.dialects import arith, index
from terrace.ir import AnyValue, Builder
from terrace.ir.rewrite import Rules
from terrace.ir.types import I1, INDEX, IntegerType

INDEX_OPS = Rules()


@INDEX_OPS.rule(index.Binary)
def convert_binary(op: index.Binary, b: Builder) -> AnyValue:
    """`index.divs` is `arith.divsi`, and so on."""
    kind = arith.dialect.ops[f"arith.{op.name.removeprefix('index.')}i"]
    assert issubclass(kind, arith.Binary)
    return b.add(kind(op.lhs, op.rhs)).result


@INDEX_OPS.rule(index.Cast)
def convert_cast(op: index.Cast, b: Builder) -> AnyValue | None:
    if any(isinstance(x.type, IntegerType) and x.type.signedness for x in (op.input, op.result)):
        return None  # `arith` knows signless integers only.
    kind = arith.IndexCast if type(op) is index.CastS else arith.IndexCastUI
    return b.add(kind(op.input, op.result.type)).result


@INDEX_OPS.rule(index.Cmp)
def convert_comparison(op: index.Cmp, b: Builder) -> AnyValue:
    return b.add(arith.CmpI(op.pred, op.lhs, op.rhs)).result


@INDEX_OPS.rule(index.Constant, index.BoolConstant)
def convert_constant(op: index.Constant | index.BoolConstant, b: Builder) -> AnyValue:
    return arith.constant(b, op.value, INDEX if isinstance(op, index.Constant) else I1)


@INDEX_OPS.rule(index.SizeOf)
def convert_size(op: index.SizeOf, b: Builder) -> AnyValue:
    return arith.constant(b, 64)
