"""Ops that move vectors from and to memrefs and tensors, and that print them."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from terrace.dialects import checks, layouts
from terrace.dialects.vector.common import check_has_lanes, dialect, dims_of, mask_type, of_dims
from terrace.ir import AnyValue, Effects, Op, Value, codecs
from terrace.ir.affine import AffineMap, Const
from terrace.ir.fields import (
    Operand,
    Operands,
    OptionalOperand,
    OptionalResult,
    Prop,
    Result,
    element_of,
    optional,
    prop,
    same_type_as,
    typed_like,
)
from terrace.ir.syntax.draft import Draft
from terrace.ir.types import (
    I1,
    BufferType,
    IndexType,
    MemRefType,
    RankedTensorType,
    ShapedType,
    TensorType,
    Type,
    VectorType,
    element_type,
    width_of,
)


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


def in_memory(map: AffineMap, vector: VectorType) -> list[tuple[int, bool]]:
    """The sizes of a transfer's mask: those that are not broadcast, in the base's order."""
    pairs = zip(map.results, dims_of(vector), strict=False)
    ordered = sorted((min(each.dims), dim) for each, dim in pairs if each.dims)
    return [dim for _, dim in ordered] or [(1, False)]


def _check_transfer(op: "TransferRead | TransferWrite", vector: VectorType) -> None:
    base, map = op.base.type, op.permutation_map
    if isinstance(base, VectorType):
        raise op.error(f"needs a tensor or a memref as its base, not {base}")
    checks.indices(op, op.base, op.indices)
    inner = base.element.rank if isinstance(base.element, VectorType) else 0
    checks.count(op, "results in its permutation_map", len(map.results), vector.rank - inner)
    checks.count(op, "entries in in_bounds", len(op.in_bounds), len(map.results))
    moving = AffineMap.of(map.dims, (each for each in map.results if each is not Const(0)))
    if (map.dims, map.symbols) != (base.rank, 0) or (order := moving.positions) is None:
        fix = f"map {base.rank} dimensions to distinct ones of them, or to 0"
        raise op.error("has a permutation_map that is no projected permutation", fix=fix)
    if isinstance(op, TransferWrite) and len(order) < len(map.results):
        raise op.error("cannot broadcast", fix="remove the 0 from its permutation_map")
    widths = [width_of(element_type(each.element)) for each in (vector, base)]
    if not inner and widths[0] * prod(vector.shape[-1:]) % max(widths[1], 1):
        raise op.error(f"needs a row of {vector} to be a whole number of elements of {base}")
    if op.mask and isinstance(base.element, VectorType):
        raise op.error(f"cannot have a mask on {base}", fix="use a base whose elements are scalars")
    if op.mask:
        checks.is_type(op, "its mask", op.mask.type, of_dims(in_memory(map, vector), I1))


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

    def verify(self) -> None:
        _check_transfer(self, self.result.type)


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

    def verify(self) -> None:
        _check_transfer(self, self.value.type)
        wanted = [self.base.type] if isinstance(self.base.type, RankedTensorType) else []
        checks.same_types(self, "its results", self.values, wanted)


class Access(Op):
    """Loads or stores a vector at `base[indices]`."""

    def check_access(
        self, base: Value[ShapedType], indices: Sequence[AnyValue], vector: VectorType
    ) -> None:
        checks.indices(self, base, indices)
        checks.alignment(self, self.properties.get("alignment"))
        if base.type.element is not vector:
            checks.same_elements(self, base.type, vector)

    def check_contiguous(
        self, base: Value[MemRefType], indices: Sequence[AnyValue], vector: VectorType
    ) -> None:
        """For an access to a whole vector, which may also be one element of `base`."""
        self.check_access(base, indices, vector)
        if vector.size > 1 or vector.scalable:
            layouts.check_unit_stride(self, base.type)
        if base.type.rank < vector.rank and base.type.element is not vector:
            raise self.error(f"cannot have {vector}, of higher rank than {base.type}")

    def check_masked(
        self, base: Value[ShapedType], indices: Sequence[AnyValue], vector: VectorType
    ) -> None:
        """For an access in which each lane is an element of `base`."""
        self.check_access(base, indices, vector)
        check_has_lanes(self, vector)
        checks.is_type(self, "the elements of its base", base.type.element, vector.element)


@dialect.op("load", effects=Effects.READ | Effects.PARTIAL)
class Load(Access):
    syntax = "{base}[{indices}] {attrs} : {base.type}, {result.type}"
    base: Operand[MemRefType]
    indices: Operands[IndexType]
    result: Result[VectorType]
    nontemporal: Prop[bool | None] = prop(codecs.BOOL, default=None)
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)

    def verify(self) -> None:
        self.check_contiguous(self.base, self.indices, self.result.type)


@dialect.op("store", effects=Effects.WRITE)
class Store(Access):
    syntax = "{value}, {base}[{indices}] {attrs} : {base.type}, {value.type}"
    value: Operand[VectorType]
    base: Operand[MemRefType]
    indices: Operands[IndexType]
    nontemporal: Prop[bool | None] = prop(codecs.BOOL, default=None)
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)

    def verify(self) -> None:
        self.check_contiguous(self.base, self.indices, self.value.type)


class MaskedReading(Access):
    """Lanes that are masked off come from `pass_thru`."""

    syntax = (
        "{base}[{indices}], {mask}, {pass_thru} {attrs}"
        " : {base.type}, {mask.type}, {pass_thru.type} into {result.type}"
    )
    effects = Effects.READ | Effects.PARTIAL
    base: Operand[MemRefType]
    indices: Operands[IndexType]
    mask: Operand[VectorType] = typed_like("pass_thru", mask_type)
    pass_thru: Operand[VectorType]
    result: Result[VectorType] = same_type_as("pass_thru")
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)

    def verify(self) -> None:
        self.check_masked(self.base, self.indices, self.result.type)


class MaskedWriting(Access):
    """Lanes that are masked off are not stored."""

    syntax = "{base}[{indices}], {mask}, {value} {attrs} : {base.type}, {mask.type}, {value.type}"
    effects = Effects.WRITE
    base: Operand[MemRefType]
    indices: Operands[IndexType]
    mask: Operand[VectorType] = typed_like("value", mask_type)
    value: Operand[VectorType]
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)

    def verify(self) -> None:
        self.check_masked(self.base, self.indices, self.value.type)


MaskedLoad = dialect.row(MaskedReading, "maskedload")
ExpandLoad = dialect.row(MaskedReading, "expandload")
MaskedStore = dialect.row(MaskedWriting, "maskedstore")
CompressStore = dialect.row(MaskedWriting, "compressstore")


@dialect.op("gather", effects=Effects.PARTIAL)
class Gather(Access):
    """Each lane reads the element that lies its `index_vector` places after `base[indices]`."""

    syntax = (
        "{base}[{indices}] [{index_vector}], {mask}, {pass_thru} {attrs}"
        " : {base.type}, {index_vector.type}, {mask.type}, {pass_thru.type} into {result.type}"
    )
    base: Operand[MemRefType | RankedTensorType]
    indices: Operands[IndexType]
    index_vector: Operand[VectorType]
    mask: Operand[VectorType] = typed_like("pass_thru", mask_type)
    pass_thru: Operand[VectorType]
    result: Result[VectorType] = same_type_as("pass_thru")
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)

    def own_effects(self) -> Effects:
        return (
            self.effects | Effects.READ if isinstance(self.base.type, MemRefType) else self.effects
        )

    def verify(self) -> None:
        self.check_masked(self.base, self.indices, self.result.type)
        checks.integers(self, "index vector", self.index_vector.type)
        checks.same_shapes(self, self.index_vector.type, self.result.type)


@dialect.op("scatter", effects=Effects.PARTIAL)
class Scatter(Access):
    """The reverse of a gather. It has a result if `base` is a tensor."""

    syntax = (
        "{base}[{indices}] [{index_vector}], {mask}, {value} {attrs}"
        " : {base.type}, {index_vector.type}, {mask.type}, {value.type} {?-> {result.type}?}"
    )
    base: Operand[MemRefType | RankedTensorType]
    indices: Operands[IndexType]
    index_vector: Operand[VectorType]
    mask: Operand[VectorType] = typed_like("value", mask_type)
    value: Operand[VectorType]
    result: OptionalResult[RankedTensorType]
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)

    def own_effects(self) -> Effects:
        return Effects.WRITE if isinstance(self.base.type, MemRefType) else self.effects

    def verify(self) -> None:
        self.check_masked(self.base, self.indices, self.value.type)
        checks.integers(self, "index vector", self.index_vector.type)
        checks.same_shapes(self, self.index_vector.type, self.value.type)
        if self.result:
            checks.is_type(self, "its result", self.result.type, self.base.type)


def _is_dense(type: MemRefType) -> bool:
    return type.layout is None or type.strided == replace(type, layout=None).strided


@dialect.op("type_cast", effects=Effects.PURE)
class TypeCast(Op):
    """A memref seen with its last dimensions as one vector."""

    syntax = "{memref} {attrs} : {memref.type} to {result.type}"
    memref: Operand[MemRefType]
    result: Result[MemRefType]

    def verify(self) -> None:
        for type in self.memref.type, self.result.type:
            if not type.is_static or not _is_dense(type):
                fix = "copy it to a buffer of static sizes and the usual layout"
                raise self.error(f"cannot cast {type}, which may have gaps or any size", fix=fix)
        old, new = (
            (
                type.shape + getattr(type.element, "shape", ()),
                element_type(type.element),
                type.space,
            )
            for type in (self.memref.type, self.result.type)
        )
        if old != new:
            raise self.error("needs the same sizes, scalars and memory space on both sides")


@dialect.op("print", effects=Effects.OUTPUT)
class Print(Op):
    """Prints a value and then the punctuation; or a string."""

    syntax = (
        "{?{source} : {source.type}?} {?str {stringLiteral}?}"
        " {?punctuation {angled(punctuation)}?} {attrs}"
    )
    source: OptionalOperand[Type] = optional(default=None)
    punctuation: Prop[str] = prop(
        codecs.spelled("#vector.punctuation<{}>", "no_punctuation newline comma open close"),
        default="newline",
    )
    stringLiteral: Prop[str | None] = prop(codecs.STRING, default=None)

    def verify(self) -> None:
        if self.stringLiteral is not None and (self.source or self.punctuation != "newline"):
            fix = "print the string with an op of its own"
            raise self.error("has a value or punctuation beside its string", fix=fix)
        if self.source and isinstance(type := self.source.type, TensorType | BufferType):
            fix = "print its elements, or call a function such as @printMemrefF32"
            raise self.error(f"cannot print {type}", fix=fix)
