"""Index arithmetic, loops and accesses, written as affine maps."""

from terrace.ir import Dialect, Effects, Op, codecs
from terrace.ir.affine import AffineMap
from terrace.ir.fields import Operands, Prop, Result, always, prop
from terrace.ir.types import INDEX, IndexType

dialect = Dialect("affine")


class Mapping(Op):
    """`inputs` are the map's dimensions, then its symbols."""

    effects = Effects.PURE
    map: Prop[AffineMap] = prop(codecs.MAP)
    inputs: Operands[IndexType]
    result: Result[IndexType] = always(INDEX)


@dialect.op("apply")
class Apply(Mapping):
    pass


@dialect.op("min")
class Min(Mapping):
    pass


@dialect.op("max")
class Max(Mapping):
    pass
