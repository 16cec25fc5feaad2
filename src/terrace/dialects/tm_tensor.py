"""torch-mlir's own ops, which the import pass rewrites into upstream's."""

from terrace.ir import Dialect, Effects, Op, Trait, codecs
from terrace.ir.fields import Body, Operands, Prop, Results, prop
from terrace.ir.types import RankedTensorType, ShapedType, Type

dialect = Dialect("tm_tensor")


@dialect.op("scan", effects=Effects.PURE)
class Scan(Op):
    """Running combinations along a dimension. The outputs are the result and the accumulator."""

    syntax = (
        "{attrs} dimension({dimension}) inclusive({inclusive}) {ins_outs(inputs, outputs)} {region}"
        " {?-> {results.type}?}"
    )

    inputs: Operands[ShapedType]
    outputs: Operands[ShapedType]
    dimension: Prop[int] = prop(codecs.INT64)
    inclusive: Prop[bool] = prop(codecs.BOOL)
    region: Body
    results: Results[RankedTensorType]


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    syntax = "{attrs} {?{yielded} : {yielded.type}?}"
    yielded: Operands[Type]
