"""Slices and reshapes, as tensors and memrefs share them.

Their lists of indices are *mixed*: some are constants and some are values.
"""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Generic, NamedTuple, TypeVar

from terrace.dialects import checks
from terrace.ir import AnyValue, Effects, Op, Value, codecs
from terrace.ir.fields import Operand, Operands, Prop, Result, prop
from terrace.ir.types import DYNAMIC, IndexType, ShapedType, Type, refines

Index = int | AnyValue
SourceT = TypeVar("SourceT", bound=Type)
ShapedT = TypeVar("ShapedT", bound=ShapedType)


def static_part(indices: Iterable[Index]) -> tuple[int, ...]:
    return tuple(DYNAMIC if isinstance(index, Value) else index for index in indices)


def dynamic_part(indices: Iterable[Index]) -> list[AnyValue]:
    return [index for index in indices if isinstance(index, Value)]


def mix(static: Iterable[int], dynamic: Iterable[AnyValue]) -> tuple[Index, ...]:
    values = iter(dynamic)
    return tuple(next(values) if index == DYNAMIC else index for index in static)


class Slice(NamedTuple):
    """A strided box, with one entry in each list for each dimension of the whole."""

    offsets: tuple[Index, ...]
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]

    @staticmethod
    def dense(offsets: Sequence[Index], sizes: Sequence[Index]) -> "Slice":
        return Slice(tuple(offsets), tuple(sizes), (1,) * len(sizes))

    def kept_dims(self, shape: Sequence[int]) -> list[int] | None:
        """The dimensions that remain in a part of this shape, which may leave out unit ones."""
        kept: list[int] = []
        for dim, size in enumerate(static_part(self.sizes)):
            if len(kept) < len(shape) and size == shape[len(kept)]:
                kept.append(dim)
            elif size != 1:
                return None
        return kept if len(kept) == len(shape) else None

    def fields(self) -> "SliceFields":
        """The six constructor arguments of an op that holds this slice."""
        return (
            dynamic_part(self.offsets),
            dynamic_part(self.sizes),
            dynamic_part(self.strides),
            static_part(self.offsets),
            static_part(self.sizes),
            static_part(self.strides),
        )


SliceFields = tuple[
    list[AnyValue],
    list[AnyValue],
    list[AnyValue],
    tuple[int, ...],
    tuple[int, ...],
    tuple[int, ...],
]


SLICE = (
    "{mixed(offsets, static_offsets)} {mixed(sizes, static_sizes)} {mixed(strides, static_strides)}"
)


class Sliced(Op):
    """An op whose last three operand fields, with their `static_` properties, are a slice."""

    @property
    def slice(self) -> Slice:
        fields = self.schema.operands[-3:]
        return Slice(*(mix(self.properties[f"static_{f.name}"], f.values(self)) for f in fields))

    @property
    def static_slice(self) -> Slice:
        """The slice with DYNAMIC for each value."""
        return Slice(*(self.properties[f"static_{name}"] for name in Slice._fields))

    def check_lists(self, *lengths: int) -> None:
        for field, length in zip(self.schema.operands[-3:], lengths, strict=True):
            static = self.properties[f"static_{field.name}"]
            checks.count(self, field.name, len(static), length)
            checks.mixed(self, field.name, static, field.values(self))
            if field.name != "strides" and any(DYNAMIC != each < 0 for each in static):
                raise self.error(f"has negative {field.name}")

    def check_slice(self, whole: ShapedType, part: ShapedType) -> None:
        """`part` is the type of this slice of `whole`, and lies inside it as far as is known."""
        self.check_lists(whole.rank, whole.rank, whole.rank)
        checks.same_elements(self, whole, part)
        static = self.static_slice
        if static.kept_dims(part.shape) is None:
            sizes = checks.shape_text(static_part(static.sizes))
            fix = "write '?' just where a size is a value; only sizes of 1 may be left out"
            raise self.error(f"has the sizes {sizes}, which are not those of {part}", fix=fix)
        lists = zip(whole.shape, *map(static_part, static), strict=True)
        for dim, (extent, offset, size, stride) in enumerate(lists):
            if DYNAMIC not in (extent, offset) and size:
                last = offset if DYNAMIC in (size, stride) else offset + (size - 1) * stride
                if max(offset, last) >= extent:
                    message = f"reaches index {max(offset, last)} of dimension {dim} of {whole}"
                    raise self.error(message, fix="lower the offset, the size or the stride")


class Slicing(Sliced, Generic[SourceT, ShapedT]):
    """The elements of `source` at these offsets, sizes and strides."""

    syntax = "{source}" + SLICE + " {attrs} : {source.type} to {result.type}"
    source: Operand[SourceT]
    offsets: Operands[IndexType]
    sizes: Operands[IndexType]
    strides: Operands[IndexType]
    static_offsets: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_sizes: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    static_strides: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    result: Result[ShapedT]


Reassociation = tuple[tuple[int, ...], ...]
"""For each dimension of a collapsed shape, the dimensions of the expanded one that make it."""
REASSOCIATION = codecs.array_of(codecs.array_of(codecs.INT64))


class Collapsing(Op, Generic[ShapedT]):
    """The same elements, with each group of dimensions merged into one."""

    syntax = "{src} {reassociation} {attrs} : {src.type} into {result.type}"
    effects = Effects.PURE
    src: Operand[ShapedT]
    reassociation: Prop[Reassociation] = prop(REASSOCIATION)
    result: Result[ShapedT]

    def verify(self) -> None:
        _check_groups(self, self.reassociation, self.src.type, self.result.type)


class Expanding(Op, Generic[ShapedT]):
    """The same elements, with each dimension split into a group of them."""

    syntax = (
        "{src} {reassociation} output_shape {mixed(output_shape, static_output_shape)} {attrs}"
        " : {src.type} into {result.type}"
    )
    effects = Effects.PURE
    src: Operand[ShapedT]
    output_shape: Operands[IndexType]
    static_output_shape: Prop[tuple[int, ...]] = prop(codecs.INT64S)
    reassociation: Prop[Reassociation] = prop(REASSOCIATION)
    result: Result[ShapedT]

    @property
    def sizes(self) -> tuple[Index, ...]:
        return mix(self.static_output_shape, self.output_shape)

    def verify(self) -> None:
        static, result = self.static_output_shape, self.result.type
        checks.mixed(self, "output sizes", static, self.output_shape)
        checks.count(self, "output sizes", len(static), result.rank)
        if not refines(static, result.shape):
            shape = checks.shape_text(static)
            raise self.error(f"has the output_shape {shape}, but gives {result}")
        _check_groups(self, self.reassociation, result, self.src.type)


def _check_groups(
    op: Op, groups: Reassociation, expanded: ShapedType, collapsed: ShapedType
) -> None:
    checks.same_elements(op, expanded, collapsed)
    checks.count(op, "groups", len(groups), collapsed.rank, f"dimension of {collapsed}")
    if not groups and set(expanded.shape) <= {1, DYNAMIC}:
        return
    if [dim for group in groups for dim in group] != list(range(expanded.rank)) or not all(groups):
        raise op.error(f"needs groups that list each dimension of {expanded} once, in order")
    sizes = ([expanded.shape[dim] for dim in group] for group in groups)
    wanted = tuple(DYNAMIC if DYNAMIC in each else prod(each) for each in sizes)
    if wanted != collapsed.shape:
        fix = "make each collapsed size the product of its group, or '?' if the group has one"
        raise op.error(
            f"groups {expanded} as {checks.shape_text(wanted)}, not as {collapsed}", fix=fix
        )
