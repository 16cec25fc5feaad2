"""Ops that make vectors and move their elements about."""

from collections.abc import Sequence
from math import prod

from terrace.dialects import arith, checks
from terrace.dialects.vector.common import (
    INTEGERS,
    check_has_lanes,
    check_part,
    dialect,
    dims_of,
    of_dims,
)
from terrace.ir import AnyValue, Effects, Op, codecs
from terrace.ir.fields import (
    Operand,
    Operands,
    Prop,
    Result,
    Results,
    always,
    element_of,
    prop,
    same_type_as,
    typed_like,
)
from terrace.ir.syntax.draft import Draft
from terrace.ir.types import (
    DYNAMIC,
    INDEX,
    IndexType,
    Type,
    VectorType,
    width_of,
)

POISON = -1
"""As a position, it stands for an undefined element."""
_MOST_RESULTS = 1 << 20


@dialect.op("broadcast", effects=Effects.PURE)
class Broadcast(Op):
    syntax = "{source} {attrs} : {source.type} to {result.type}"
    source: Operand[Type]
    result: Result[VectorType]

    def verify(self) -> None:
        checks.same_elements(self, self.source.type, self.result.type)
        old, new = dims_of(self.source.type), dims_of(self.result.type)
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
        dims = dims_of(source := self.vector.type)
        checks.permutation(self, "permutation", self.permutation, source.rank)
        wanted = [dims[dim] for dim in self.permutation]
        check_part(self, "its result", self.result.type, wanted, source.element)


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
        is_inside = all(POISON <= i < rows for i in self.mask)
        if first.rank != second.rank or not self.mask or not is_inside:
            raise self.error(f"needs operands of one rank, and a mask of rows from 0 to {rows - 1}")
        wanted = first.with_shape([len(self.mask), *first.shape[1:]])
        checks.is_type(self, "its result", self.result.type, wanted)


def _check_position(op: "Extract | Insert", whole: VectorType, part: Type) -> None:
    position = op.static_position
    checks.mixed(op, "positions", position, op.dynamic_position)
    pairs = zip(position, whole.shape, strict=False)
    if len(position) > whole.rank or any(i != DYNAMIC and not POISON <= i < n for i, n in pairs):
        raise op.error(f"has the position {checks.shape_text(position)}, which is outside {whole}")
    rest = dims_of(whole)[len(position) :]
    if isinstance(op, Extract) and not rest and dims_of(part) == [(1, False)]:
        rest = dims_of(part)  # One element may be taken as a vector of one.
    checks.is_type(op, "the part", part, of_dims(rest, whole.element) if rest else whole.element)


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


@dialect.op("bitcast", effects=Effects.PURE)
class BitCast(Op):
    """The same bits as other elements; only the last size changes."""

    syntax = ShapeCast.syntax
    source: Operand[VectorType]
    result: Result[VectorType]

    def verify(self) -> None:
        old, new = (
            (type.rank, type.shape[:-1], type.size * width_of(type.element))
            for type in (self.source.type, self.result.type)
        )
        if old != new:
            raise self.error("needs the same leading sizes, and as many bits, on both sides")


def _check_box(op: Op, whole: VectorType, offsets: Sequence[int], sizes: Sequence[int]) -> None:
    check_has_lanes(op, whole)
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
        check_has_lanes(self, part)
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
        check_has_lanes(self, self.even.type)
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
    if (part.rank, whole.rank) != (1, 1) or whole.scalable != (0,) or position % part.size:
        raise op.error(
            "needs a scalable row, and a position in it that is a multiple of the part's size"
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


def uniform(value: AnyValue) -> float | None:
    """The number in every element of `value`, if it is a constant or a broadcast of one."""
    while isinstance(value.owner, Broadcast):
        value = value.owner.source
    return arith.constant_number(value)
