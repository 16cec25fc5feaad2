"""The layouts that views of a memref must have, and the checks that they do."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from terrace.dialects import checks
from terrace.dialects.mixed import Reassociation, Slice, Sliced, static_part
from terrace.errors import UnsupportedError
from terrace.ir import Op
from terrace.ir.types import (
    DYNAMIC,
    BufferType,
    MemRefType,
    StridedLayout,
    Type,
    dynamic_product,
    may_equal,
)


def _times(x: int, y: int) -> int:
    """In a layout, nothing times an unknown is still nothing."""
    return dynamic_product(x, y) if x and y else 0


def subview(source: MemRefType, part: Slice, kept: Iterable[int]) -> MemRefType:
    """The type of a slice of `source`, of which the dimensions `kept` remain."""
    (offsets, sizes, steps), layout, kept = map(static_part, part), source.strided, list(kept)
    terms = [layout.offset, *map(_times, offsets, layout.strides)]
    strides = tuple(_times(steps[dim], layout.strides[dim]) for dim in kept)
    layout = StridedLayout(strides, DYNAMIC if DYNAMIC in terms else sum(terms))
    return MemRefType(tuple(sizes[dim] for dim in kept), source.element, layout, source.space)


def kept_dims(source: MemRefType, part: Slice, result: MemRefType) -> list[int] | None:
    """The dimensions of a slice that remain in `result`. Among those of size 1, strides tell."""
    strides = map(_times, static_part(part.strides), source.strided.strides)
    wanted = list(zip(result.shape, result.strided.strides, strict=True))
    kept: list[int] = []
    for dim, (size, stride) in enumerate(zip(static_part(part.sizes), strides, strict=True)):
        if len(kept) < len(wanted) and wanted[len(kept)] == (size, stride):
            kept.append(dim)
        elif size != 1:
            return None
    return kept if len(kept) == len(wanted) else None


def expanded(source: MemRefType, groups: Reassociation, shape: Sequence[int]) -> MemRefType:
    if source.layout is None:
        return source.with_shape(shape)
    strides = [1] * len(shape)
    for group, stride in zip(groups, source.strided.strides, strict=True):
        for dim in reversed(group):
            strides[dim], stride = stride, _times(stride, shape[dim])
    layout = StridedLayout(tuple(strides), source.strided.offset)
    return replace(source, shape=tuple(shape), layout=layout)


def strided(op: Op, type: MemRefType) -> StridedLayout:
    try:
        return type.strided
    except UnsupportedError as error:
        raise op.error(f"needs a strided memref, not {type}", fix=error.fix) from None


def check_same_buffer(op: Op, source: BufferType, view: BufferType) -> None:
    checks.same_elements(op, source, view)
    if source.space != view.space:
        raise op.error(f"needs {source} and {view} to be in the same memory space")


def check_identity(op: Op, *types: Type) -> None:
    for type in types:
        if isinstance(type, MemRefType) and type.layout is not None:
            raise op.error(f"needs the identity layout, not that of {type}")


def _check_layout(op: Op, result: MemRefType, wanted: StridedLayout | None) -> None:
    right = replace(result, layout=wanted)
    if strided(op, result) is not right.strided:
        raise op.error(f"gives {result}, which has the wrong layout", fix=f"write {right}")


def check_cast(op: Op, source: MemRefType, result: MemRefType) -> None:
    if source.layout != result.layout:
        old, new = strided(op, source), strided(op, result)
        dims = [dim for dim, size in enumerate(source.shape) if size != 1]
        extents = ([each.offset, *(each.strides[dim] for dim in dims)] for each in (old, new))
        if not may_equal(*extents):
            fix = "copy it instead, or use '?' for what differs"
            raise op.error(f"cannot turn the layout of {source} into that of {result}", fix=fix)


def check_subview(op: Sliced, source: MemRefType, result: MemRefType) -> None:
    for type in source, result:
        strided(op, type)
    part = op.static_slice
    kept = kept_dims(source, part, result) or part.kept_dims(result.shape) or ()
    _check_layout(op, result, subview(source, part, kept).strided)


def check_collapse(op: Op, source: MemRefType, groups: Reassociation, result: MemRefType) -> None:
    if source.layout is None:
        _check_layout(op, result, None)
        return
    layout, shape, strides = strided(op, source), source.shape, list[int]()
    for group in groups:
        last = next((dim for dim in reversed(group) if shape[dim] != 1), group[0])
        # A dynamic size may be 1 at run time, and then its stride means nothing.
        stride = DYNAMIC if shape[last] == DYNAMIC and last != group[0] else layout.strides[last]
        strides.append(stride)
        for dim in reversed(group[1:]):
            stride = _times(stride, shape[dim])
            if shape[dim - 1] != 1 and not may_equal([stride], [layout.strides[dim - 1]]):
                message = f"cannot merge dimensions of {source} that are not contiguous"
                raise op.error(message, fix="copy it to a new buffer first")
    _check_layout(op, result, StridedLayout(tuple(strides), layout.offset))


def check_expand(op: Op, source: MemRefType, groups: Reassociation, result: MemRefType) -> None:
    strided(op, source)
    wanted = expanded(source, groups, result.shape)
    _check_layout(op, result, None if wanted.layout is None else wanted.strided)


def check_transpose(op: Op, source: MemRefType, order: Sequence[int], result: MemRefType) -> None:
    layout = strided(op, source)
    if result.shape != (shape := tuple(source.shape[dim] for dim in order)):
        raise op.error(f"needs {result} to have the shape {checks.shape_text(shape)}")
    strides = tuple(layout.strides[dim] for dim in order)
    _check_layout(op, result, StridedLayout(strides, layout.offset))


def check_unit_stride(op: Op, type: MemRefType) -> None:
    if type.rank and strided(op, type).strides[-1] != 1:
        raise op.error(f"needs the last stride of {type} to be 1", fix="use a vector transfer")
