"""Products and reductions of vectors."""

from terrace.dialects import arith, checks
from terrace.dialects.vector.common import (
    ITERATORS,
    KIND,
    check_kind,
    check_part,
    dialect,
    dims_of,
    of_dims,
)
from terrace.ir import Effects, Op, codecs
from terrace.ir.affine import AffineMap
from terrace.ir.fields import (
    Operand,
    OptionalOperand,
    Prop,
    Result,
    element_of,
    prop,
    same_type_as,
    typed_like,
)
from terrace.ir.syntax.draft import Draft
from terrace.ir.types import (
    IntegerType,
    Type,
    VectorType,
    element_type,
)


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

    def verify(self) -> None:
        checks.count(self, "indexing maps", len(self.indexing_maps), 3, "operand")
        checks.same_elements(self, self.lhs.type, self.rhs.type)
        check_kind(self, self.kind, element_type(self.acc.type))
        if isinstance(element := self.lhs.type.element, IntegerType) and element.signedness:
            raise self.error(f"needs signless integers, not {element}", fix=f"use i{element.width}")
        loops: dict[int, tuple[int, bool]] = {}
        for map, value in zip(self.indexing_maps, self.operands, strict=True):
            dims, order = dims_of(value.type), map.positions
            if order is None or (map.dims, len(order)) != (len(self.iterator_types), len(dims)):
                raise self.error(f"needs a map that picks one loop for each size of {value.type}")
            for loop, dim in zip(order, dims, strict=True):
                if loops.setdefault(loop, dim) != dim:
                    raise self.error(f"gives loop d{loop} the sizes {loops[loop][0]} and {dim[0]}")
        lhs, rhs, _ = (map.used_dims for map in self.indexing_maps)
        contracted = {loop for loop in lhs & rhs if self.iterator_types[loop] == "reduction"}
        if not contracted or len(lhs | rhs) < len(self.iterator_types):
            raise self.error(
                "needs a reduction that both factors have, and no loop that neither has"
            )
        acc, is_scalar = self.acc.type, len(contracted) == len(self.iterator_types)
        if not (acc is element_type(acc) if is_scalar else dims_of(acc)):
            wanted = "a scalar" if is_scalar else "a vector with dimensions"
            fix = "give it one dimension for each loop that is not contracted"
            raise self.error(f"needs {wanted} as its accumulator, not {acc}", fix=fix)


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

    def verify(self) -> None:
        check_kind(self, self.kind, self.result.type)
        if self.vector.type.rank > 1:
            raise self.error("needs a vector of one dimension", fix="use vector.multi_reduction")


@dialect.op("fma")
class Fma(arith.Elementwise):
    syntax = "{lhs}, {rhs}, {acc} {attrs} : {lhs.type}"
    numbers = arith.FLOATS
    lhs: Operand[VectorType]
    rhs: Operand[VectorType] = typed_like("lhs")
    acc: Operand[VectorType] = typed_like("lhs")
    result: Result[VectorType] = same_type_as("lhs")


@dialect.op("multi_reduction", effects=Effects.PURE)
class MultiReduction(Op):
    syntax = (
        "{angled(kind)}, {source}, {acc} {attrs} {reduction_dims} : {source.type} to {acc.type}"
    )
    kind: Prop[str] = prop(KIND)
    source: Operand[VectorType]
    acc: Operand[Type]
    reduction_dims: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[Type] = same_type_as("acc")

    def verify(self) -> None:
        source = self.source.type
        checks.dimensions(self, "dimensions", self.reduction_dims, source.rank)
        kept = [dim for i, dim in enumerate(dims_of(source)) if i not in self.reduction_dims]
        check_part(self, "its result", self.result.type, kept, source.element)


@dialect.op("scan", effects=Effects.PURE)
class Scan(Op):
    """Running combinations along a dimension, and the last of each."""

    syntax = (
        "{angled(kind)}, {source}, {initial_value} {attrs} : {source.type}, {initial_value.type}"
    )
    result_names = "dest", "accumulated_value"
    kind: Prop[str] = prop(KIND)
    source: Operand[VectorType]
    initial_value: Operand[VectorType]
    reduction_dim: Prop[int] = prop(codecs.INT64)
    inclusive: Prop[bool] = prop(codecs.BOOL)
    dest: Result[VectorType] = same_type_as("source")
    accumulated_value: Result[VectorType] = same_type_as("initial_value")

    def verify(self) -> None:
        source = self.source.type
        check_kind(self, self.kind, source.element)
        checks.dimensions(self, "reduction_dim", [self.reduction_dim], source.rank)
        kept = [dim for i, dim in enumerate(dims_of(source)) if i != self.reduction_dim]
        check_part(self, "its initial value", self.initial_value.type, kept, source.element)


@dialect.op("outerproduct", effects=Effects.PURE)
class OuterProduct(Op):
    """Each element of `lhs` times `rhs`, a vector or a scalar, combined with `acc`."""

    syntax = "{lhs}, {rhs}{?, {acc}?} {attrs} : {lhs.type}, {rhs.type}"
    lhs: Operand[VectorType]
    rhs: Operand[Type]
    acc: OptionalOperand[VectorType] = typed_like("result")
    result: Result[VectorType]
    kind: Prop[str] = prop(KIND, default="add")

    @classmethod
    def infer(cls, draft: Draft) -> None:
        lhs, rhs = draft.type_of("lhs"), draft.type_of("rhs")
        draft.results["result"] = [of_dims(dims_of(lhs) + dims_of(rhs), lhs.element)]

    def verify(self) -> None:
        lhs, rhs = self.lhs.type, self.rhs.type
        if lhs.rank != 1 or not (len(dims_of(rhs)) == 1 or rhs is element_type(rhs)):
            raise self.error("needs vectors of one dimension, of which the second may be a scalar")
        checks.same_elements(self, lhs, rhs)
        check_kind(self, self.kind, lhs.element)
        check_part(self, "its result", self.result.type, dims_of(lhs) + dims_of(rhs), lhs.element)
