"""Lists of indices of which some are constants and some are values, as slices have."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from terrace.ir import AnyValue, Op, Value, codecs
from terrace.ir.types import DYNAMIC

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


Reassociation = tuple[tuple[int, ...], ...]
"""For each dimension of a collapsed shape, the dimensions of the expanded one that make it."""
REASSOCIATION = codecs.array_of(codecs.array_of(codecs.INT64))
