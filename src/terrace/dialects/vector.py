"""Values that live in registers, and their transfers from and to memory."""

from collections.abc import Sequence
from math import prod
from typing import Any

from terrace.dialects import arith, checks, layouts
from terrace.ir import AnyValue, Block, Dialect, Effects, Op, Operation, Trait, Value, codecs
from terrace.ir.affine import AffineMap, Const
from terrace.ir.fields import (
    Body,
    Operand,
    Operands,
    OptionalOperand,
    OptionalResult,
    Prop,
    Result,
    Results,
    always,
    element_of,
    optional,
    prop,
    same_type_as,
    typed_like,
)
from terrace.ir.syntax.formats import Element, directive
from terrace.ir.syntax.parser import Draft, Parser
from terrace.ir.syntax.printer import Printer
from terrace.ir.types import (
    DYNAMIC,
    I1,
    INDEX,
    FloatType,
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


_MOST_RESULTS = 1 << 20


def mask_type(vector: VectorType) -> VectorType:
    return vector.with_element(I1)


def _dims(type: Type) -> list[tuple[int, bool]]:
    """Each size of a vector, and whether it is scalable. A scalar has none."""
    if not isinstance(type, VectorType):
        return []
    return [(size, dim in type.scalable) for dim, size in enumerate(type.shape)]


def _of_dims(dims: Sequence[tuple[int, bool]], element: Type) -> VectorType:
    scalable = tuple(dim for dim, (_, is_scalable) in enumerate(dims) if is_scalable)
    return VectorType(tuple(size for size, _ in dims), element, scalable)


def _check_part(
    op: Op, what: str, type: Type, dims: Sequence[tuple[int, bool]], element: Type
) -> None:
    """`type` has these sizes; with none it may be a scalar."""
    wanted = _of_dims(dims, element) if dims or isinstance(type, VectorType) else element
    checks.is_type(op, what, type, wanted)


def _check_kind(op: Op, kind: str, element: Type) -> None:
    is_float = isinstance(element, FloatType)
    if kind not in ("add", "mul") and kind.endswith("f") != is_float:
        raise op.error(f"cannot combine values of type {element} by <{kind}>")


def _in_memory(map: AffineMap, vector: VectorType) -> list[tuple[int, bool]]:
    """The sizes of a transfer's mask: those that are not broadcast, in the base's order."""
    pairs = zip(map.results, _dims(vector), strict=False)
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
    widths = [getattr(element_type(each.element), "width", 64) for each in (vector, base)]
    if not inner and widths[0] * prod(vector.shape[-1:]) % max(widths[1], 1):
        raise op.error(f"needs a row of {vector} to be a whole number of elements of {base}")
    if op.mask:
        checks.is_type(op, "its mask", op.mask.type, _of_dims(_in_memory(map, vector), I1))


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
        _check_kind(self, self.kind, element_type(self.acc.type))
        loops: dict[int, tuple[int, bool]] = {}
        for map, value in zip(self.indexing_maps, self.operands, strict=True):
            dims, order = _dims(value.type), map.positions
            if order is None or (map.dims, len(order)) != (len(self.iterator_types), len(dims)):
                raise self.error(f"needs a map that picks one loop for each size of {value.type}")
            for loop, dim in zip(order, dims, strict=True):
                if loops.setdefault(loop, dim) != dim:
                    raise self.error(f"gives loop d{loop} the sizes {loops[loop][0]} and {dim[0]}")
        lhs, rhs, acc = (map.used_dims for map in self.indexing_maps)
        if (
            not any(self.iterator_types[loop] == "reduction" for loop in lhs & rhs)
            or acc - lhs - rhs
        ):
            raise self.error(
                "needs a reduction that both factors have, and no loop that neither has"
            )


@dialect.op("broadcast", effects=Effects.PURE)
class Broadcast(Op):
    syntax = "{source} {attrs} : {source.type} to {result.type}"
    source: Operand[Type]
    result: Result[VectorType]

    def verify(self) -> None:
        checks.same_elements(self, self.source.type, self.result.type)
        old, new = _dims(self.source.type), _dims(self.result.type)
        pairs = zip(reversed(old), reversed(new), strict=False)
        is_value = (
            isinstance(self.source.type, VectorType) or self.source.type is self.result.type.element
        )
        if not is_value or len(old) > len(new) or any(x not in (y, (1, False)) for x, y in pairs):
            fix = "the source's sizes must be the result's last ones, or 1"
            raise self.error(f"cannot stretch {self.source.type} to {self.result.type}", fix=fix)


@dialect.op("shape_cast", effects=Effects.PURE)
class ShapeCast(Op):
    syntax = "{source} {attrs} : {source.type} to {result.type}"
    source: Operand[VectorType]
    result: Result[VectorType]

    def verify(self) -> None:
        old, new = self.source.type, self.result.type
        checks.same_elements(self, old, new)
        if (old.size, len(old.scalable)) != (new.size, len(new.scalable)):
            raise self.error(f"needs {old} and {new} to have as many elements")


@dialect.op("transpose", effects=Effects.PURE)
class Transpose(Op):
    syntax = "{vector}, {permutation} {attrs} : {vector.type} to {result.type}"
    vector: Operand[VectorType]
    permutation: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[VectorType]

    def verify(self) -> None:
        dims = _dims(source := self.vector.type)
        checks.permutation(self, "permutation", self.permutation, source.rank)
        wanted = [dims[dim] for dim in self.permutation]
        _check_part(self, "its result", self.result.type, wanted, source.element)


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

    def verify(self) -> None:
        first, second = self.v1.type, self.v2.type
        checks.is_type(self, "v2", second, first.with_shape(second.shape[:1] + first.shape[1:]))
        rows = sum(prod(each.shape[:1]) for each in (first, second))
        if first.rank != second.rank or not self.mask or not all(-1 <= i < rows for i in self.mask):
            raise self.error(f"needs operands of one rank, and a mask of rows from 0 to {rows - 1}")
        wanted = first.with_shape([len(self.mask), *first.shape[1:]])
        checks.is_type(self, "its result", self.result.type, wanted)


def _check_position(op: "Extract | Insert", whole: VectorType, part: Type) -> None:
    position = op.static_position
    checks.mixed(op, "positions", position, op.dynamic_position)
    pairs = zip(position, whole.shape, strict=False)
    if len(position) > whole.rank or any(i != DYNAMIC and not -1 <= i < n for i, n in pairs):
        raise op.error(f"has the position {checks.shape_text(position)}, which is outside {whole}")
    rest = _dims(whole)[len(position) :]
    if not rest and _dims(part) == [(1, False)]:  # One element may come as a vector of one.
        rest = _dims(part)
    _check_part(op, "the part", part, rest, whole.element)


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

    def verify(self) -> None:
        _check_position(self, self.source.type, self.result.type)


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

    def verify(self) -> None:
        _check_position(self, self.dest.type, self.value.type)


@dialect.op("from_elements", effects=Effects.PURE)
class FromElements(Op):
    syntax = "{elements} {attrs} : {result.type}"
    elements: Operands[Type] = element_of("result")
    result: Result[VectorType]

    def verify(self) -> None:
        type = self.result.type
        checks.count(self, "elements", len(self.elements), type.size, f"element of {type}")


@dialect.op("step", effects=Effects.PURE)
class Step(Op):
    """0, 1, 2 and so on."""

    syntax = "{attrs} : {result.type}"

    result: Result[VectorType]

    def verify(self) -> None:
        if (type := self.result.type).rank != 1 or type.element is not INDEX:
            raise self.error(f"gives a vector of indices with one dimension, not {type}")


@dialect.op("create_mask", effects=Effects.PURE)
class CreateMask(Op):
    syntax = "{sizes} {attrs} : {result.type}"
    sizes: Operands[IndexType]
    result: Result[VectorType]

    def verify(self) -> None:
        checks.is_type(self, "its result", self.result.type, mask_type(self.result.type))
        checks.count(self, "sizes", len(self.sizes), self.result.type.rank or 1)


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
        _check_kind(self, self.kind, self.result.type)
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


@dialect.op("constant_mask", effects=Effects.PURE)
class ConstantMask(Op):
    syntax = "{mask_dim_sizes} {attrs} : {result.type}"
    mask_dim_sizes: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[VectorType]

    def verify(self) -> None:
        sizes, type = self.mask_dim_sizes, self.result.type
        checks.is_type(self, "its result", type, mask_type(type))
        checks.count(self, "sizes", len(sizes), type.rank or 1)
        if any(not 0 <= x <= n for x, n in zip(sizes, type.shape or (1,), strict=True)):
            raise self.error(f"has the sizes {list(sizes)}, which do not fit {type}")
        if 0 in sizes and any(sizes):
            raise self.error("needs all sizes to be 0 if one is")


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
        kept = [dim for i, dim in enumerate(_dims(source)) if i not in self.reduction_dims]
        _check_part(self, "its result", self.result.type, kept, source.element)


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
        _check_kind(self, self.kind, source.element)
        checks.dimensions(self, "reduction_dim", [self.reduction_dim], source.rank)
        kept = [dim for i, dim in enumerate(_dims(source)) if i != self.reduction_dim]
        _check_part(self, "its initial value", self.initial_value.type, kept, source.element)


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
        draft.results["result"] = [_of_dims(_dims(lhs) + _dims(rhs), lhs.element)]

    def verify(self) -> None:
        lhs, rhs = self.lhs.type, self.rhs.type
        if lhs.rank != 1 or len(_dims(rhs)) > 1:
            raise self.error("needs vectors of one dimension")
        checks.same_elements(self, lhs, rhs)
        _check_kind(self, self.kind, lhs.element)
        _check_part(self, "its result", self.result.type, _dims(lhs) + _dims(rhs), lhs.element)


@dialect.op("bitcast", effects=Effects.PURE)
class BitCast(Op):
    """The same bits as other elements; only the last size changes."""

    syntax = ShapeCast.syntax
    source: Operand[VectorType]
    result: Result[VectorType]

    def verify(self) -> None:
        old, new = (
            (type.rank, type.shape[:-1], type.size * getattr(type.element, "width", 64))
            for type in (self.source.type, self.result.type)
        )
        if old != new:
            raise self.error("needs the same leading sizes, and as many bits, on both sides")


def _check_box(op: Op, whole: VectorType, offsets: Sequence[int], sizes: Sequence[int]) -> None:
    if set(op.properties["strides"]) - {1}:
        raise op.error("needs all strides to be 1")
    box = zip(offsets, sizes, whole.shape, strict=False)
    if len(offsets) > whole.rank or any(not 0 <= at < at + size <= n for at, size, n in box):
        raise op.error(f"has offsets {list(offsets)} and sizes {list(sizes)}, which leave {whole}")


@dialect.op("extract_strided_slice", effects=Effects.PURE)
class ExtractStridedSlice(Op):
    """A box of the leading dimensions."""

    syntax = ShapeCast.syntax
    source: Operand[VectorType]
    offsets: Prop[tuple[int, ...]] = prop(INTEGERS)
    sizes: Prop[tuple[int, ...]] = prop(INTEGERS)
    strides: Prop[tuple[int, ...]] = prop(INTEGERS)
    result: Result[VectorType]

    def verify(self) -> None:
        source = self.source.type
        checks.count(self, "sizes", len(self.sizes), len(self.offsets), "offset")
        checks.count(self, "strides", len(self.strides), len(self.offsets), "offset")
        _check_box(self, source, self.offsets, self.sizes)
        wanted = source.with_shape(self.sizes + source.shape[len(self.sizes) :])
        checks.is_type(self, "its result", self.result.type, wanted)


@dialect.op("insert_strided_slice", effects=Effects.PURE)
class InsertStridedSlice(Op):
    """`dest` with `value`, which spans its last dimensions, at `offsets`."""

    syntax = "{value}, {dest} {attrs} : {value.type} into {dest.type}"
    value: Operand[VectorType]
    dest: Operand[VectorType]
    offsets: Prop[tuple[int, ...]] = prop(INTEGERS)
    strides: Prop[tuple[int, ...]] = prop(INTEGERS)
    result: Result[VectorType] = same_type_as("dest")

    def verify(self) -> None:
        part, whole = self.value.type, self.dest.type
        checks.same_elements(self, part, whole)
        checks.count(self, "offsets", len(self.offsets), max(whole.rank, part.rank))
        checks.count(self, "strides", len(self.strides), part.rank)
        _check_box(self, whole, self.offsets, (1,) * (whole.rank - part.rank) + part.shape)


def _doubled(type: VectorType) -> Type:
    return type.with_shape([*type.shape[:-1], 2 * prod(type.shape[-1:])])


@dialect.op("interleave", effects=Effects.PURE)
class Interleave(Op):
    syntax = "{lhs}, {rhs} {attrs} : {lhs.type} -> {result.type}"
    lhs: Operand[VectorType]
    rhs: Operand[VectorType] = typed_like("lhs")
    result: Result[VectorType] = same_type_as("lhs", _doubled)


@dialect.op("deinterleave", effects=Effects.PURE)
class Deinterleave(Op):
    """The elements at even, and those at odd, places of the last dimension."""

    syntax = "{source} {attrs} : {source.type} -> {even.type}"
    result_names = "res1", "res2"
    source: Operand[VectorType] = typed_like("even", _doubled)
    even: Result[VectorType]
    odd: Result[VectorType]

    @classmethod
    def infer(cls, draft: Draft) -> None:
        draft.results["odd"] = draft.results["even"]

    def verify(self) -> None:
        checks.is_type(self, "its second result", self.odd.type, self.even.type)


@dialect.op("to_elements", effects=Effects.PURE)
class ToElements(Op):
    syntax = "{source} {attrs} : {source.type}"
    source: Operand[VectorType]
    elements: Results[Type]

    @classmethod
    def infer(cls, draft: Draft) -> None:
        if (source := draft.type_of("source")).size > _MOST_RESULTS:
            raise draft.error(f"would have over {_MOST_RESULTS} results", "use vector.extract")
        draft.results["elements"] = [source.element] * source.size

    def verify(self) -> None:
        source = self.source.type
        checks.count(self, "results", len(self.values), source.size, "element")
        checks.same_types(self, "its results", self.values, [source.element] * source.size)


@dialect.op("vscale", effects=Effects.PURE)
class VScale(Op):
    """What each scalable size is multiplied by on this machine."""

    syntax = "{attrs}"
    result_names = ("vscale",)
    result: Result[IndexType] = always(INDEX)


def _check_scalable(op: Op, part: VectorType, whole: VectorType, position: int) -> None:
    checks.same_elements(op, part, whole)
    if part.rank != 1 or whole.scalable != (0,) or position % part.size:
        raise op.error(
            "needs a scalable vector, and a position that is a multiple of the part's size"
        )


@dialect.op("scalable.extract", effects=Effects.PURE)
class ScalableExtract(Op):
    syntax = "{source}[{pos}] {attrs} : {result.type} from {source.type}"
    source: Operand[VectorType]
    pos: Prop[int] = prop(codecs.INT64)
    result: Result[VectorType]

    def verify(self) -> None:
        _check_scalable(self, self.result.type, self.source.type, self.pos)


@dialect.op("scalable.insert", effects=Effects.PURE)
class ScalableInsert(Op):
    syntax = "{value}, {dest}[{pos}] {attrs} : {value.type} into {dest.type}"
    value: Operand[VectorType]
    dest: Operand[VectorType]
    pos: Prop[int] = prop(codecs.INT64)
    result: Result[VectorType] = same_type_as("dest")

    def verify(self) -> None:
        _check_scalable(self, self.value.type, self.dest.type, self.pos)


class Access(Op):
    """Loads or stores a vector at `base[indices]`. It has `alignment` as its last field."""

    def check_access(
        self, base: Value[ShapedType], indices: Sequence[AnyValue], vector: VectorType
    ) -> None:
        checks.indices(self, base, indices)
        checks.alignment(self, self.properties.get("alignment"))
        if base.type.element is not vector:
            checks.same_elements(self, base.type, vector)

    def check_contiguous(self, base: MemRefType, vector: VectorType) -> None:
        if vector.size > 1 or vector.scalable:
            layouts.check_unit_stride(self, base)
        if base.rank < vector.rank and base.element is not vector:
            raise self.error(f"cannot have {vector}, of higher rank than {base}")


@dialect.op("load", effects=Effects.READ | Effects.PARTIAL)
class Load(Access):
    syntax = "{base}[{indices}] {attrs} : {base.type}, {result.type}"
    base: Operand[MemRefType]
    indices: Operands[IndexType]
    result: Result[VectorType]
    nontemporal: Prop[bool | None] = prop(codecs.BOOL, default=None)
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)

    def verify(self) -> None:
        self.check_access(self.base, self.indices, self.result.type)
        self.check_contiguous(self.base.type, self.result.type)


@dialect.op("store", effects=Effects.WRITE)
class Store(Access):
    syntax = "{value}, {base}[{indices}] {attrs} : {base.type}, {value.type}"
    value: Operand[VectorType]
    base: Operand[MemRefType]
    indices: Operands[IndexType]
    nontemporal: Prop[bool | None] = prop(codecs.BOOL, default=None)
    alignment: Prop[int | None] = prop(codecs.INT64, default=None)

    def verify(self) -> None:
        self.check_access(self.base, self.indices, self.value.type)
        self.check_contiguous(self.base.type, self.value.type)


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
        self.check_access(self.base, self.indices, self.result.type)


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
        self.check_access(self.base, self.indices, self.value.type)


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
        self.check_access(self.base, self.indices, self.result.type)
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
        self.check_access(self.base, self.indices, self.value.type)
        checks.integers(self, "index vector", self.index_vector.type)
        checks.same_shapes(self, self.index_vector.type, self.value.type)


@dialect.op("type_cast", effects=Effects.PURE)
class TypeCast(Op):
    """A memref seen with its last dimensions as one vector."""

    syntax = "{memref} {attrs} : {memref.type} to {result.type}"
    memref: Operand[MemRefType]
    result: Result[MemRefType]

    def verify(self) -> None:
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


@dialect.op("yield", effects=Effects.PURE, traits=Trait.TERMINATOR)
class Yield(Op):
    syntax = "{attrs} {?{yielded} : {yielded.type}?}"
    parents = ("vector.mask",)
    yielded: Operands[Type] = optional(default=())


@directive("masked")
class Masked(Element):
    """`{ op }`: one op on one line, whose results are yielded."""

    def parse(self, p: Parser, draft: Draft) -> None:
        region = p.region(draft.kind)
        block = region.blocks[-1] if region.blocks else region.append(Block())
        if not isinstance(block.last, Yield):
            block.insert(Yield(block.last.values if block.last else ())).location = draft.location
        draft.regions["region"] = [region]

    def text(self, p: Printer, op: "Mask") -> str:
        if op.masked is None or op.region.entry.terminator.attributes:
            return p.region(op.region)
        return f"{{ {p.op(op.masked, with_results=False)} }}"


@dialect.op("mask", effects=Effects.PURE)
class Mask(Op):
    """Runs the one op in its region on just the lanes of `mask`. That op must stay there, alone."""

    syntax = "{mask}{?, {passthru}?} {masked(region)} {attrs} : {mask.type} {arrow(results)}"
    mask: Operand[VectorType]
    passthru: OptionalOperand[Type]
    results: Results[Type]
    region: Body

    @property
    def masked(self) -> Operation | None:
        block = self.region.entry
        return None if block.first is block.last else block.first

    def verify(self) -> None:
        end = checks.body(self, self.region, [], Yield, checks.types_of(self.results))
        checks.is_type(self, "its mask", self.mask.type, mask_type(self.mask.type))
        if self.passthru:
            checks.same_types(self, "its results", self.results, [self.passthru.type])
        if (inner := self.masked) is None:
            return
        if inner.next is not end or list(inner.values) != end.operands:
            raise self.error("needs just one op in its region, whose results it yields")
        checks.is_type(self, "its mask", self.mask.type, _of_dims(self._lanes(inner), I1))

    def _lanes(self, inner: Operation) -> list[tuple[int, bool]]:
        match inner:
            case TransferRead() | TransferWrite():
                vector = inner.result if isinstance(inner, TransferRead) else inner.value
                return _in_memory(inner.permutation_map, vector.type)
            case Contract():
                pairs = zip(inner.indexing_maps, inner.operands, strict=True)
                loops = {
                    loop: dim
                    for map, value in pairs
                    for loop, dim in zip(map.positions or (), _dims(value.type), strict=True)
                }
                return [loops[loop] for loop in sorted(loops)]
            case Reduction() | MultiReduction():
                return _dims(inner.operands[0].type)
            case OuterProduct() | Gather():
                return _dims(inner.result.type)
            case _:
                raise self.error(f"cannot mask {inner.name}", fix="move that op out of the region")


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
