"""Values that live in registers, and their transfers from and to memory."""

from typing import Any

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
from terrace.ir.syntax.parser import Draft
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


def _usual_transfer(base: ShapedType, vector: VectorType, map: AffineMap | None) -> dict[str, Any]:
    """Unless it says otherwise, a transfer runs along the last dimensions, and may overrun them."""
    rank = vector.rank - (base.element.rank if isinstance(base.element, VectorType) else 0)
    usual = AffineMap.selecting(base.rank, range(max(base.rank - rank, 0), base.rank))
    if base.rank == 0 and vector.shape == (1,):
        usual = AffineMap.of(0, [0])
    return {"permutation_map": usual, "in_bounds": (False,) * len((map or usual).results)}


def _infer_transfer(draft: Draft, vector: Any) -> None:
    usual = _usual_transfer(draft.type_of("base"), vector, draft.properties.get("permutation_map"))
    draft.properties = usual | draft.properties


@dialect.op("transfer_read", effects=Effects.PARTIAL)
class TransferRead(Op):
    """Elements that are masked off, or past the end of a dimension not `in_bounds`, are padding."""

    syntax = "{base}[{indices}], {padding}{?, {mask}?} {attrs} : {base.type}, {result.type}"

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

    @classmethod
    def infer(cls, draft: Draft) -> None:
        _infer_transfer(draft, draft.results["result"][0])

    def inferred_properties(self) -> dict[str, Any]:
        return _usual_transfer(self.base.type, self.result.type, self.permutation_map)


@dialect.op("transfer_write", effects=Effects.PARTIAL)
class TransferWrite(Op):
    """It has a result if `base` is a tensor."""

    syntax = "{value}, {base}[{indices}]{?, {mask}?} {attrs} : {value.type}, {base.type}"

    value: Operand[VectorType]
    base: Operand[ShapedType]
    indices: Operands[IndexType]
    mask: OptionalOperand[VectorType]
    permutation_map: Prop[AffineMap] = prop(codecs.MAP)
    in_bounds: Prop[tuple[bool, ...]] = prop(codecs.array_of(codecs.BOOL))
    result: OptionalResult[RankedTensorType]

    def own_effects(self) -> Effects:
        return Effects.WRITE if isinstance(self.base.type, MemRefType) else self.effects

    @classmethod
    def infer(cls, draft: Draft) -> None:
        _infer_transfer(draft, draft.type_of("value"))
        if isinstance(base := draft.type_of("base"), RankedTensorType):
            draft.results["result"] = [base]

    def inferred_properties(self) -> dict[str, Any]:
        return _usual_transfer(self.base.type, self.value.type, self.permutation_map)


@dialect.op("contract", effects=Effects.PURE)
class Contract(Op):
    """`acc` plus sums of products. Narrower operands are first extended to its element type."""

    syntax = (
        "{traits(indexing_maps, iterator_types, kind)} {lhs}, {rhs}, {acc} {attrs}"
        " : {lhs.type}, {rhs.type} into {acc.type}"
    )

    lhs: Operand[VectorType]
    rhs: Operand[VectorType]
    acc: Operand[Type]
    indexing_maps: Prop[tuple[AffineMap, ...]] = prop(codecs.array_of(codecs.MAP))
    iterator_types: Prop[tuple[str, ...]] = prop(ITERATORS)
    kind: Prop[str] = prop(KIND, default="add")
    result: Result[Type] = same_type_as("acc")


@dialect.op("broadcast", effects=Effects.PURE)
class Broadcast(Op):
    syntax = "{source} {attrs} : {source.type} to {result.type}"
    source: Operand[Type]
    result: Result[VectorType]


@dialect.op("shape_cast", effects=Effects.PURE)
class ShapeCast(Op):
    syntax = "{source} {attrs} : {source.type} to {result.type}"
    source: Operand[VectorType]
    result: Result[VectorType]


@dialect.op("transpose", effects=Effects.PURE)
class Transpose(Op):
    syntax = "{vector}, {permutation} {attrs} : {vector.type} to {result.type}"
    vector: Operand[VectorType]
    permutation: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[VectorType]


@dialect.op("shuffle", effects=Effects.PURE)
class Shuffle(Op):
    """Rows picked from those of `v1` followed by those of `v2`."""

    syntax = "{v1}, {v2} {mask} {attrs} : {v1.type}, {v2.type}"

    v1: Operand[VectorType]
    v2: Operand[VectorType]
    mask: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[VectorType]

    @classmethod
    def infer(cls, draft: Draft) -> None:
        rows: VectorType = draft.type_of("v1")
        draft.results["result"] = [
            rows.with_shape([len(draft.properties["mask"]), *rows.shape[1:]])
        ]


@dialect.op("extract", effects=Effects.PURE)
class Extract(Op):
    syntax = (
        "{source}{mixed(dynamic_position, static_position)} {attrs}"
        " : {result.type} from {source.type}"
    )
    source: Operand[VectorType]
    dynamic_position: Operands[IndexType]
    static_position: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[Type]


@dialect.op("insert", effects=Effects.PURE)
class Insert(Op):
    syntax = (
        "{value}, {dest} {mixed(dynamic_position, static_position)} {attrs}"
        " : {value.type} into {dest.type}"
    )
    value: Operand[Type]
    dest: Operand[VectorType]
    dynamic_position: Operands[IndexType]
    static_position: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[VectorType] = same_type_as("dest")


@dialect.op("from_elements", effects=Effects.PURE)
class FromElements(Op):
    syntax = "{elements} {attrs} : {result.type}"
    elements: Operands[Type] = element_of("result")
    result: Result[VectorType]


@dialect.op("step", effects=Effects.PURE)
class Step(Op):
    """0, 1, 2 and so on."""

    syntax = "{attrs} : {result.type}"

    result: Result[VectorType]


@dialect.op("create_mask", effects=Effects.PURE)
class CreateMask(Op):
    syntax = "{sizes} {attrs} : {result.type}"
    sizes: Operands[IndexType]
    result: Result[VectorType]


@dialect.op("reduction", effects=Effects.PURE)
class Reduction(Op):
    syntax = (
        "{angled(kind)}, {vector}{?, {acc}?} " + arith.FASTMATH_SYNTAX + " {attrs}"
        " : {vector.type} into {result.type}"
    )
    kind: Prop[str] = prop(KIND)
    vector: Operand[VectorType]
    acc: OptionalOperand[Type] = element_of("vector")
    result: Result[Type] = same_type_as("vector", element_type)
    fastmath: Prop[str] = prop(arith.FASTMATH, default="none")


@dialect.op("fma")
class Fma(arith.Elementwise):
    syntax = "{lhs}, {rhs}, {acc} {attrs} : {lhs.type}"
    numbers = arith.FLOATS
    lhs: Operand[VectorType]
    rhs: Operand[VectorType] = typed_like("lhs")
    acc: Operand[VectorType] = typed_like("lhs")
    result: Result[VectorType] = same_type_as("lhs")
