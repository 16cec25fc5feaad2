"""The ops that free, compare and duplicate buffers. What is known beforehand costs no op."""

from collections.abc import Callable, Sequence

from terrace.dialects import arith, bufferization, memref, scf
from terrace.dialects.mixed import Slice, mix
from terrace.ir import AnyValue, Block, Builder, Region
from terrace.ir.types import DYNAMIC, I1, BufferType, MemRefType, refines
from terrace.transforms.indices import add, ends, maximum, metadata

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


def _allocation(b: Builder, buffer: AnyValue) -> AnyValue:
    type = buffer.type
    assert isinstance(type, BufferType)
    if isinstance(buffer.owner, memref.Alloc):
        return buffer
    if isinstance(type, MemRefType):
        return metadata(b, buffer).base_buffer
    base = MemRefType((), type.element, None, type.space)
    return b.add(memref.ReinterpretCast(buffer, *Slice((0,), (), ()).fields(), base)).result


def _duplicate(b: Builder, buffer: AnyValue) -> AnyValue:
    type = buffer.type
    if not isinstance(type, MemRefType):
        return b.add(bufferization.Clone(buffer, type)).result  # Only it needs no rank.
    found, layout = metadata(b, buffer), type.strided
    dynamic = _where_dynamic(found.sizes, type.shape)
    plain = MemRefType(type.shape, type.element, None, type.space)
    if refines((0, *plain.strided.strides), (layout.offset, *layout.strides)):
        copy = b.add(memref.Alloc(dynamic, plain)).result
        copy = copy if plain == type else b.add(memref.Cast(copy, type)).result
    else:  # The type fixes gaps between the elements, so the copy has them too.
        _, last = ends(b, found.offset, found.sizes, found.strides)
        length = arith.as_value(b, maximum(b, add(b, last, 1), 0))
        flat = b.add(memref.Alloc([length], plain.with_shape([DYNAMIC]))).result
        strides = mix(layout.strides, _where_dynamic(found.strides, layout.strides))
        place = Slice(mix([layout.offset], [found.offset]), mix(type.shape, dynamic), strides)
        copy = b.add(memref.ReinterpretCast(flat, *place.fields(), type)).result
    b.add(memref.Copy(buffer, copy))
    if not any(value.uses for value in found.values):
        found.erase()
    return copy


def _where_dynamic(values: Sequence[AnyValue], static: Sequence[int]) -> list[AnyValue]:
    return [value for value, number in zip(values, static, strict=True) if number == DYNAMIC]
