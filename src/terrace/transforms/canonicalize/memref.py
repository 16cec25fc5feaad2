"""Casts, views and copies of buffers."""

from terrace.dialects import linalg, memref, vector
from terrace.ir import AnyValue, Builder, Operation, Value
from terrace.ir.rewrite import Outcome
from terrace.ir.types import MemRefType, StridedLayout, Type, may_equal, refines
from terrace.transforms.canonicalize import slices
from terrace.transforms.canonicalize.rules import CANONICAL


def _cast(b: Builder, value: AnyValue, type: Type) -> AnyValue:
    return value if value.type is type else b.add(memref.Cast(value, type)).result


def _is_strided(type: Type) -> bool:
    return isinstance(type, MemRefType) and isinstance(type.layout, StridedLayout | None)


def _numbers(type: MemRefType) -> tuple[int, ...]:
    return *type.shape, *type.strided.strides, type.strided.offset


def _uncast(value: AnyValue) -> Value[MemRefType] | None:
    """The source of a cast that only forgets sizes, strides or an offset."""
    op = value.owner
    if not (
        isinstance(op, memref.Cast) and _is_strided(op.source.type) and _is_strided(value.type)
    ):
        return None
    source, vague = op.source.typed(MemRefType), value.typed(MemRefType).type
    # The identity promises contiguous rows even where its strides are not known.
    if vague.layout is None and source.type.layout is not None and not vague.is_static:
        return None
    return source if refines(_numbers(source.type), _numbers(vague)) else None


def _kept(op: memref.SubView) -> list[int] | None:
    return op.kept_dims if _is_strided(op.source.type) and _is_strided(op.result.type) else None


@CANONICAL.rule(memref.Cast)
def drop_buffer_cast(op: memref.Cast, b: Builder) -> AnyValue | None:
    """A cast to the same type is nothing, and a cast need not first forget what it knew."""
    if op.source.type is op.result.type:
        return op.source
    source, wanted = _uncast(op.source), op.result.type
    if source is None or (isinstance(wanted, MemRefType) and not _is_strided(wanted)):
        return None
    if isinstance(wanted, MemRefType) and not may_equal(_numbers(source.type), _numbers(wanted)):
        return None
    return _cast(b, source, wanted)


@CANONICAL.rule(memref.Load, memref.Store, memref.Dealloc)
@CANONICAL.rule(vector.TransferRead, vector.TransferWrite, linalg.Fill)
def access_before_cast(op: Operation, b: Builder) -> Outcome:
    """An access works as well on the buffer of which more is known."""
    for use in op.slots:
        is_stored = isinstance(op, memref.Store) and use.index == 0
        if not is_stored and (source := _uncast(use.value)):
            use.set(source)
            return True
    return None


@CANONICAL.rule(memref.Copy)
def simplify_copy(op: memref.Copy, b: Builder) -> Outcome:
    """A copy onto itself does nothing, and a copy needs no cast of a layout."""
    source, target = op.source.producer, op.target.producer
    if op.source is op.target:
        return ()
    if isinstance(source, memref.SubView) and isinstance(target, memref.SubView):
        same_view = source.source is target.source and op.source.type is op.target.type
        if same_view and slices.same_slice(source.slice, target.slice):
            return ()
    for use in op.slots:
        precise = _uncast(use.value)
        if precise and precise.type.shape == use.value.typed(MemRefType).type.shape:
            use.set(precise)
            return True
    return None


@CANONICAL.rule(memref.SubView)
def fold_subview(op: memref.SubView, b: Builder) -> AnyValue | None:
    """Constant offsets, sizes and strides are written into the op; a cast is looked through."""
    source = _uncast(op.source) or op.source
    part = slices.with_constants(op.slice, source.type.shape)
    if part is None and (source is op.source or not slices.may_fit(op.slice, source.type.shape)):
        return None
    if (kept := _kept(op)) is None:
        return None
    return _cast(b, b.add(memref.SubView.of(source, part or op.slice, kept)).result, op.result.type)


@CANONICAL.rule(memref.SubView)
def drop_whole_subview(op: memref.SubView, b: Builder) -> AnyValue | None:
    if op.source.type.rank != op.result.type.rank or not slices.is_whole(op.slice, op.source):
        return None
    return _cast(b, op.source, op.result.type) if _kept(op) is not None else None


@CANONICAL.rule(memref.SubView)
def merge_subviews(op: memref.SubView, b: Builder) -> AnyValue | None:
    """A subview of a subview that has no other user is one subview."""
    outer = op.source.producer
    if not isinstance(outer, memref.SubView) or len(op.source.uses) > 1:
        return None
    if outer.block is not op.block or (first := _kept(outer)) is None:
        return None
    if (second := _kept(op)) is None:
        return None
    part = slices.nested(b, outer.slice, first, op.slice)
    if not slices.may_fit(part, outer.source.type.shape):
        return None
    merged = b.add(memref.SubView.of(outer.source, part, [first[dim] for dim in second]))
    return _cast(b, merged.result, op.result.type)
