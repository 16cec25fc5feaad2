"""The sizes and strides of a view of a buffer, in whichever form an emitter holds indices."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

from terrace.dialects import memref
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue
from terrace.ir.types import row_major_strides

IndexT = TypeVar("IndexT")


class Arithmetic(Protocol[IndexT]):
    """Emits the code for what is not known yet."""

    def indices(self, given: Iterable[AnyValue | int], /) -> list[IndexT]: ...

    def multiply(self, x: IndexT, y: IndexT) -> IndexT: ...

    def product(self, factors: Iterable[IndexT]) -> IndexT: ...

    def row_major(self, sizes: Sequence[IndexT]) -> Sequence[IndexT]: ...

    def if_one(self, size: IndexT, then: IndexT, otherwise: IndexT) -> IndexT: ...


Regrouping = memref.Transpose | memref.CollapseShape | memref.ExpandShape
"""A view of all of its source's elements, which starts where that does."""


def view_layout(
    math: Arithmetic[IndexT],
    op: Regrouping | memref.SubView,
    sizes: Sequence[IndexT],
    strides: Sequence[IndexT],
) -> tuple[list[IndexT], list[IndexT]]:
    """The sizes and the strides of the result of `op`, from those of its source."""
    match op:
        case memref.Transpose():
            order = op.permutation.positions or ()
            return [sizes[dim] for dim in order], [strides[dim] for dim in order]
        case memref.SubView():
            _, lengths, steps = map(math.indices, op.slice)
            kept = op.slice.kept_dims(op.result.type.shape)
            assert kept is not None
            return [lengths[d] for d in kept], [math.multiply(strides[d], steps[d]) for d in kept]
        case memref.CollapseShape():
            groups = op.reassociation
            lengths = [math.product(sizes[dim] for dim in group) for group in groups]
            return lengths, [_collapsed_stride(math, group, sizes, strides) for group in groups]
        case memref.ExpandShape():
            lengths = math.indices(op.sizes)
            steps = [
                math.multiply(stride, inner)
                for group, stride in zip(op.reassociation, strides, strict=True)
                for inner in math.row_major([lengths[dim] for dim in group])
            ]
            return lengths, steps or math.indices([1] * len(lengths))  # Rank 0 has no groups.


def _collapsed_stride(
    math: Arithmetic[IndexT],
    group: Sequence[int],
    sizes: Sequence[IndexT],
    strides: Sequence[IndexT],
) -> IndexT:
    """That of the innermost dimension that is longer than 1: the others' mean nothing."""
    found = strides[group[0]]
    for dim in group[1:]:
        found = math.if_one(sizes[dim], found, strides[dim])
    return found


def require_dense_global(op: memref.GetGlobal) -> None:
    """A global's elements are stored in row-major order, so no other layout may view them."""
    type = op.result.type
    if (type.strided.offset, *type.strided.strides) != (0, *row_major_strides(type.shape)):
        fix = "give it the default layout, and take a view of it"
        raise op.error(f"cannot lay a global out as {type}", fix=fix, kind=UnsupportedError)
