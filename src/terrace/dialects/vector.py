"""Values that live in registers, and their transfers from and to memory."""

from terrace.dialects import arith
from terrace.ir import Dialect, Effects, Op, codecs
from terrace.ir.affine import AffineMap
from terrace.ir.fields import (
    Operand,
    Operands,
    OptionalOperand,
    OptionalResult,
    Prop,
    Result,
    element_of,
    prop,
    same_type_as,
    typed_like,
)
from terrace.ir.types import (
    IndexType,
    MemRefType,
    RankedTensorType,
    ShapedType,
    Type,
    VectorType,
    element_type,
)

dialect = Dialect("vector")

KINDS = "add mul minui minsi minnumf maxui maxsi maxnumf and or xor minimumf maximumf"
KIND = codecs.spelled("#vector.kind<{}>", KINDS)
ITERATORS = codecs.array_of(codecs.spelled("#vector.iterator_type<{}>", "parallel reduction"))
INTEGERS = codecs.array_of(codecs.INT64)


@dialect.op("transfer_read", effects=Effects.PARTIAL)
class TransferRead(Op):
    """Elements that are masked off, or past the end of a dimension not `in_bounds`, are padding."""

    base: Operand[ShapedType]
    indices: Operands[IndexType]
    padding: Operand[Type] = element_of("base")
    mask: OptionalOperand[VectorType]
    permutation_map: Prop[AffineMap] = prop(codecs.MAP)
    in_bounds: Prop[tuple[bool, ...]] = prop(codecs.array_of(codecs.BOOL))
    result: Result[VectorType]

    def own_effects(self) -> Effects:
        return (
            self.effects | Effects.READ if isinstance(self.base.type, MemRefType) else self.effects
        )


@dialect.op("transfer_write", effects=Effects.PARTIAL)
class TransferWrite(Op):
    """It has a result if `base` is a tensor."""

    value: Operand[VectorType]
    base: Operand[ShapedType]
    indices: Operands[IndexType]
    mask: OptionalOperand[VectorType]
    permutation_map: Prop[AffineMap] = prop(codecs.MAP)
    in_bounds: Prop[tuple[bool, ...]] = prop(codecs.array_of(codecs.BOOL))
    result: OptionalResult[RankedTensorType]

    def own_effects(self) -> Effects:
        return Effects.WRITE if isinstance(self.base.type, MemRefType) else self.effects


@dialect.op("contract", effects=Effects.PURE)
class Contract(Op):
    """`acc` plus sums of products. Narrower operands are first extended to its element type."""

    lhs: Operand[VectorType]
    rhs: Operand[VectorType]
    acc: Operand[Type]
    indexing_maps: Prop[tuple[AffineMap, ...]] = prop(codecs.array_of(codecs.MAP))
    iterator_types: Prop[tuple[str, ...]] = prop(ITERATORS)
    kind: Prop[str] = prop(KIND, default="add")
    result: Result[Type] = same_type_as("acc")


@dialect.op("broadcast", effects=Effects.PURE)
class Broadcast(Op):
    source: Operand[Type]
    result: Result[VectorType]


@dialect.op("shape_cast", effects=Effects.PURE)
class ShapeCast(Op):
    source: Operand[VectorType]
    result: Result[VectorType]


@dialect.op("transpose", effects=Effects.PURE)
class Transpose(Op):
    vector: Operand[VectorType]
    permutation: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[VectorType]


@dialect.op("shuffle", effects=Effects.PURE)
class Shuffle(Op):
    """Rows picked from those of `v1` followed by those of `v2`."""

    v1: Operand[VectorType]
    v2: Operand[VectorType]
    mask: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[VectorType]


@dialect.op("extract", effects=Effects.PURE)
class Extract(Op):
    source: Operand[VectorType]
    dynamic_position: Operands[IndexType]
    static_position: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[Type]


@dialect.op("insert", effects=Effects.PURE)
class Insert(Op):
    value: Operand[Type]
    dest: Operand[VectorType]
    dynamic_position: Operands[IndexType]
    static_position: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[VectorType] = same_type_as("dest")


@dialect.op("from_elements", effects=Effects.PURE)
class FromElements(Op):
    elements: Operands[Type] = element_of("result")
    result: Result[VectorType]


@dialect.op("step", effects=Effects.PURE)
class Step(Op):
    """0, 1, 2 and so on."""

    result: Result[VectorType]


@dialect.op("create_mask", effects=Effects.PURE)
class CreateMask(Op):
    sizes: Operands[IndexType]
    result: Result[VectorType]


@dialect.op("reduction", effects=Effects.PURE)
class Reduction(Op):
    kind: Prop[str] = prop(KIND)
    vector: Operand[VectorType]
    acc: OptionalOperand[Type] = element_of("vector")
    result: Result[Type] = same_type_as("vector", element_type)


@dialect.op("fma")
class Fma(arith.Elementwise):
    lhs: Operand[VectorType]
    rhs: Operand[VectorType] = typed_like("lhs")
    acc: Operand[VectorType] = typed_like("lhs")
    result: Result[VectorType] = same_type_as("lhs")
