"""The memref types of views and of casts, as upstream's verifiers compute them."""

from collections.abc import Sequence
from dataclasses import replace

from terrace.dialects import layouts
from terrace.dialects.mixed import Reassociation, Slice
from terrace.ir.attributes import Attribute
from terrace.ir.types import (
    DYNAMIC,
    BufferType,
    MemRefType,
    RankedTensorType,
    StridedLayout,
    Type,
    UnrankedMemRefType,
    dynamic_product,
    element_type,
    refines,
    row_major_strides,
)


def identity(like: Type, space: Attribute | None = None) -> BufferType:
    """The row-major buffer for a tensor or a buffer of this type."""
    if isinstance(like, RankedTensorType | MemRefType):
        return MemRefType(like.shape, like.element, None, space)
    return UnrankedMemRefType(element_type(like), space)


def fully_dynamic(like: Type, space: Attribute | None = None) -> BufferType:
    """The type that every strided buffer of this shape can be cast to."""
    plain = identity(like, space)
    if isinstance(plain, UnrankedMemRefType):
        return plain
    return replace(plain, layout=StridedLayout((DYNAMIC,) * plain.rank, DYNAMIC))


def subview(source: MemRefType, part: Slice, shape: Sequence[int]) -> MemRefType:
    """`shape` may leave out unit dimensions."""
    return layouts.subview(source, part, part.kept_dims(shape) or ())


def collapsed(source: MemRefType, groups: Reassociation, shape: Sequence[int]) -> MemRefType | None:
    """None unless the dimensions of each group are certain to be contiguous."""
    if source.layout is None:
        return source.with_shape(shape)
    sizes, strides, result = source.shape, source.strided.strides, list[int]()
    for group in groups:
        *outer, inner = [dim for dim in group if sizes[dim] != 1] or group[:1]
        expected = dynamic_product(strides[inner], sizes[inner])
        for dim in reversed(outer):
            if expected == DYNAMIC or strides[dim] != expected:
                return None
            expected = dynamic_product(expected, sizes[dim])
        unsure = sizes[inner] == DYNAMIC and inner != group[0]
        result.append(DYNAMIC if unsure else strides[inner])
    layout = StridedLayout(tuple(result), source.strided.offset)
    return replace(source, shape=tuple(shape), layout=layout)


def recast(source: BufferType, like: Type) -> BufferType:
    """The same buffer with the sizes that a tensor type gives."""
    if not isinstance(like, RankedTensorType):
        return identity(like, source.space)
    if isinstance(source, UnrankedMemRefType):
        return fully_dynamic(like, source.space)
    return source.with_shape(like.shape)


def simplest(buffer: BufferType) -> BufferType:
    """Without a layout that only spells out the identity."""
    if isinstance(buffer, MemRefType) and isinstance(layout := buffer.layout, StridedLayout):
        plain = StridedLayout(row_major_strides(buffer.shape))
        if layout is plain and DYNAMIC not in plain.strides:
            return replace(buffer, layout=None)
    return buffer


def join(one: BufferType, other: BufferType) -> BufferType:
    """The most exact type that buffers of two layouts can both be cast to."""
    one, other = simplest(one), simplest(other)
    if one is other or isinstance(one, UnrankedMemRefType) or isinstance(other, UnrankedMemRefType):
        return one
    x, y = one.strided, other.strided
    strides = tuple(p if p == q else DYNAMIC for p, q in zip(x.strides, y.strides, strict=True))
    return replace(
        one, layout=StridedLayout(strides, x.offset if x.offset == y.offset else DYNAMIC)
    )


def casts_to(source: BufferType, target: BufferType) -> bool:
    """Whether a cast is certain to hold at run time, given that the sizes agree."""
    if source.space != target.space:
        return False
    if source is target or isinstance(target, UnrankedMemRefType):
        return True
    source = simplest(source)
    if isinstance(source, UnrankedMemRefType):
        return target is fully_dynamic(target, target.space)
    if target.layout is None:
        return source.layout is None
    have, want = source.strided, target.strided
    return refines((*have.strides, have.offset), (*want.strides, want.offset))
