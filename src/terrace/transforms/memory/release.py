"""The ops that free, compare and duplicate buffers. What is known beforehand costs no op."""

from collections.abc import Callable, Sequence

from terrace.dialects import arith, bufferization, memref, scf
from terrace.dialects.mixed import Slice, mix
from terrace.ir import AnyValue, Block, Builder, Operation, Region
from terrace.ir.types import DYNAMIC, I1, INDEX, BufferType, MemRefType, refines

Condition = bool | AnyValue


def as_value(b: Builder, condition: Condition) -> AnyValue:
    return arith.constant(b, condition, I1) if isinstance(condition, bool) else condition


def either(b: Builder, x: Condition, y: Condition) -> Condition:
    if isinstance(x, bool):
        return x or y
    return (y or x) if isinstance(y, bool) else b.add(arith.OrI(x, y)).result


def split(
    b: Builder, condition: Condition, x: AnyValue, y: AnyValue
) -> tuple[Condition, Condition]:
    """`condition` in two parts: when two buffers share an allocation, and when they do not."""
    pointers = [b.add(memref.ExtractAlignedPointerAsIndex(v)).values[0] for v in (x, y)]
    same, apart = (b.add(arith.CmpI(p, *pointers)).result for p in ("eq", "ne"))
    if isinstance(condition, bool):
        return condition and same, condition and apart
    return b.add(arith.AndI(condition, same)).result, b.add(arith.AndI(condition, apart)).result


def free(b: Builder, buffer: AnyValue, condition: Condition) -> None:
    """Free the allocation that `buffer` points into, if `condition` holds."""

    def release(b: Builder) -> list[AnyValue]:
        b.add(memref.Dealloc(_allocation(b, buffer)))
        return []

    if condition is True:
        release(b)
    elif condition is not False:
        b.add(scf.If(condition, [], _region(b, release), Region()))


def owned(b: Builder, buffer: AnyValue, is_owned: Condition) -> AnyValue:
    """`buffer` if it is owned, and otherwise a new copy of it."""
    if isinstance(is_owned, bool):
        return buffer if is_owned else _duplicate(b, buffer)
    kept, copied = _region(b, lambda _: [buffer]), _region(b, lambda b: [_duplicate(b, buffer)])
    return b.add(scf.If(is_owned, [buffer.type], kept, copied)).results[0]


def _region(b: Builder, build: Callable[[Builder], Sequence[AnyValue]]) -> Region:
    inner = b.inside(Block())
    inner.add(scf.Yield(build(inner)))
    return Region(inner.block)


def _metadata(b: Builder, buffer: AnyValue) -> Operation:
    type = buffer.typed(MemRefType).type
    types = [MemRefType((), type.element, None, type.space), *[INDEX] * (1 + 2 * type.rank)]
    return b.add(memref.ExtractStridedMetadata.create([buffer], [1], types))


def _allocation(b: Builder, buffer: AnyValue) -> AnyValue:
    type = buffer.type
    assert isinstance(type, BufferType)
    if isinstance(buffer.owner, memref.Alloc):
        return buffer
    if isinstance(type, MemRefType):
        return _metadata(b, buffer).values[0]
    base = MemRefType((), type.element, None, type.space)
    return b.add(memref.ReinterpretCast(buffer, *Slice((0,), (), ()).fields(), base)).result


def _duplicate(b: Builder, buffer: AnyValue) -> AnyValue:
    type = buffer.type
    if not isinstance(type, MemRefType):
        return b.add(bufferization.Clone(buffer, type)).result  # Only it needs no rank.
    offset, *rest = (metadata := _metadata(b, buffer)).values[1:]
    sizes, strides, layout = rest[: type.rank], rest[type.rank :], type.strided
    dynamic = [size for size, static in zip(sizes, type.shape, strict=True) if static == DYNAMIC]
    plain = MemRefType(type.shape, type.element, None, type.space)
    if refines((0, *plain.strided.strides), (layout.offset, *layout.strides)):
        copy = b.add(memref.Alloc(dynamic, plain)).result
        copy = copy if plain == type else b.add(memref.Cast(copy, type)).result
    else:  # The type fixes gaps between the elements, so the copy has them too.
        extent = b.add(arith.AddI(offset, arith.constant(b, 1))).result
        for size, stride in zip(sizes, strides, strict=True):
            extent = b.add(arith.AddI(extent, b.add(arith.MulI(size, stride)).result)).result
        flat = b.add(memref.Alloc([extent], plain.with_shape([DYNAMIC]))).result
        varying = [
            s for s, static in zip(strides, layout.strides, strict=True) if static == DYNAMIC
        ]
        place = Slice(
            mix([layout.offset], [offset]), mix(type.shape, dynamic), mix(layout.strides, varying)
        )
        copy = b.add(memref.ReinterpretCast(flat, *place.fields(), type)).result
    b.add(memref.Copy(buffer, copy))
    if not any(value.uses for value in metadata.values):
        metadata.erase()
    return copy
