"""Lists of indices of which some are constants and some are values, as slices have."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from terrace.dialects import checks
from terrace.ir import AnyValue, Op, Value, codecs
from terrace.ir.types import DYNAMIC, ShapedType

Index = int | AnyValue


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
COLLAPSE = "{src} {reassociation} {attrs} : {src.type} into {result.type}"
EXPAND = (
    "{src} {reassociation} output_shape {mixed(output_shape, static_output_shape)} {attrs}"
    " : {src.type} into {result.type}"
)


class Sliced(Op):
    """An op whose last three operand fields, with their `static_` properties, are a slice."""

    @property
    def slice(self) -> Slice:
        fields = self.schema.operands[-3:]
        return Slice(*(mix(self.properties[f"static_{f.name}"], f.values(self)) for f in fields))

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
        static = Slice(*(self.properties[f"static_{name}"] for name in Slice._fields))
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


Reassociation = tuple[tuple[int, ...], ...]
"""For each dimension of a collapsed shape, the dimensions of the expanded one that make it."""
REASSOCIATION = codecs.array_of(codecs.array_of(codecs.INT64))


def check_reshape(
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


def check_output_shape(
    op: Op, static: Sequence[int], values: Sequence[AnyValue], result: ShapedType
) -> None:
    checks.mixed(op, "output sizes", static, values)
    checks.count(op, "output sizes", len(static), result.rank)
    if any(size not in (DYNAMIC, given) for size, given in zip(result.shape, static, strict=True)):
        raise op.error(f"has the output_shape {checks.shape_text(static)}, but gives {result}")
