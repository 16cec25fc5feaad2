"""What the rules for tensor slices and for subviews share."""

from collections.abc import Sequence

from terrace import limits
from terrace.analysis.shapes import Extent, same_size
from terrace.dialects.mixed import Index, Slice
from terrace.ir import AnyValue, Builder
from terrace.ir.types import DYNAMIC
from terrace.transforms.indices import add, folded, multiply


def same_indices(xs: Sequence[Index], ys: Sequence[Index]) -> bool:
    return len(xs) == len(ys) and all(map(same_size, xs, ys))


def same_slice(x: Slice, y: Slice) -> bool:
    return all(map(same_indices, x, y))


def is_whole(part: Slice, whole: AnyValue) -> bool:
    return all(
        folded(offset) == 0 and folded(stride) == 1 and same_size(size, Extent(whole, dim))
        for dim, (offset, size, stride) in enumerate(zip(*part, strict=True))
    )


def may_fit(part: Slice, shape: Sequence[int]) -> bool:
    """Whether the verifier would accept this slice of that shape.

    One that it would not must stay dynamic: it may sit in a branch that is never taken.
    """
    for offset, size, stride, whole in zip(*part, shape, strict=True):
        if any(isinstance(x, int) and x < 0 for x in (offset, size)) or stride == 0:
            return False
        if any(isinstance(x, int) and abs(x) > limits.ELEMENTS for x in (offset, size, stride)):
            return False  # A subview's layout would overflow.
        if isinstance(offset, int) and whole != DYNAMIC:
            reach = (size - 1) * stride if isinstance(size, int) and isinstance(stride, int) else 0
            if offset >= whole or not 0 <= offset + reach < whole:
                return False
    return True


def with_constants(part: Slice, shape: Sequence[int]) -> Slice | None:
    """The slice with its constant values as numbers, if it has any."""
    new = Slice(*(tuple(map(folded, indices)) for indices in part))
    return new if new != part and may_fit(new, shape) else None


def nested(b: Builder, outer: Slice, kept: Sequence[int], inner: Slice) -> Slice:
    """A slice `inner` of the dimensions `kept` of the slice `outer`, as one slice of the whole."""
    offsets, sizes, strides = map(list, outer)
    for dim, offset, size, stride in zip(kept, *inner, strict=True):
        offsets[dim] = add(b, offsets[dim], multiply(b, offset, strides[dim]))
        sizes[dim], strides[dim] = size, multiply(b, stride, strides[dim])
    return Slice(tuple(offsets), tuple(sizes), tuple(strides))
