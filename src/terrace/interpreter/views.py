"""Rules for the ops that give another view of a buffer, or tell where it lies."""

import math
from typing import Any

import numpy as np

from terrace.dialects import memref
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.memory import Buffer
from terrace.interpreter.slices import Slicer, collapsed
from terrace.interpreter.values import (
    Trap,
    cell,
    checked_shape,
    fill_in,
    listed,
    require_equal,
)
from terrace.ir import Operation
from terrace.ir.types import MemRefType, Type, row_major_strides

_PAGE = 4096


def _typed(buffer: Buffer, type: Type) -> Buffer:
    return buffer.require_type(type) if isinstance(type, MemRefType) else buffer


@rule("memref.cast", "memref.memory_space_cast", "memref.assume_alignment")
def cast(op: Operation) -> Run:
    def run(_: Frame, source: Any) -> Any:
        return _typed(source, op.values[0].type)

    return run


@rule(memref.SubView)
def subview(op: memref.SubView) -> Run:
    slicer = Slicer(op, op.result.type.shape, op.kept_dims)

    def run(_: Frame, source: Buffer, *numbers: Any) -> Buffer:
        box = slicer.box(source.shape, numbers)
        shift = sum([offset * s for (offset, _, _), s in zip(box, source.strides, strict=True)])
        shape = tuple([box[dim][1] for dim in slicer.kept])
        strides = tuple([box[dim][2] * source.strides[dim] for dim in slicer.kept])
        return source.view(shape, strides, source.offset + shift)

    return run


@rule(memref.ReinterpretCast)
def reinterpret_cast(op: memref.ReinterpretCast) -> Run:
    static = (*op.static_offsets, *op.static_sizes, *op.static_strides)
    rank = len(op.static_sizes)

    def run(_: Frame, source: Buffer, *numbers: Any) -> Buffer:
        offset, *rest = fill_in(static, numbers)
        return source.view(checked_shape(rest[:rank]), tuple(rest[rank:]), offset)

    return run


@rule(memref.View)
def view(op: memref.View) -> Run:
    type = op.result.type

    def run(_: Frame, source: Buffer, shift: Any, *sizes: Any) -> Buffer:
        shape, first = checked_shape(fill_in(type.shape, sizes)), int(shift)
        result = Buffer(source.allocation, cell(type.element), shape, base=source.start + first)
        end = first + row_major_strides((1, *shape))[0] * result.element_bytes
        if first < 0 or end > source.shape[0]:
            raise Trap(f"is out of bounds: it takes bytes {first} to {end} of {source.shape[0]}")
        return result

    return run


@rule(memref.CollapseShape)
def collapse_shape(op: memref.CollapseShape) -> Run:
    def run(_: Frame, source: Buffer) -> Buffer:
        strides: list[int] = []
        for group in op.reassociation:
            dims = [dim for dim in group if source.shape[dim] != 1] or group[-1:]
            strides.append(source.strides[dims[-1]])
            dense = row_major_strides(tuple(source.shape[dim] for dim in dims))
            found = [source.strides[dim] for dim in dims]
            if 0 not in source.shape and found != [strides[-1] * step for step in dense]:
                raise Trap(f"collapses dimensions {listed(group)}, which are not contiguous")
        shape = collapsed(source.shape, op.reassociation)
        return source.view(shape, tuple(strides), source.offset)

    return run


@rule(memref.ExpandShape)
def expand_shape(op: memref.ExpandShape) -> Run:
    def run(_: Frame, source: Buffer, *sizes: Any) -> Buffer:
        shape = checked_shape(fill_in(op.static_output_shape, sizes))
        require_equal("its source and its result", source.shape, collapsed(shape, op.reassociation))
        strides = tuple(
            stride * step
            for group, stride in zip(op.reassociation, source.strides, strict=True)
            for step in row_major_strides(tuple(shape[dim] for dim in group))
        )
        return source.view(shape, strides or None, source.offset)

    return run


@rule(memref.Transpose)
def transpose(op: memref.Transpose) -> Run:
    def run(_: Frame, source: Buffer) -> Buffer:
        shape, strides = (tuple(op.permutation.evaluate(x)) for x in (source.shape, source.strides))
        return source.view(shape, strides, source.offset)

    return run


@rule(memref.Reshape)
def reshape(op: memref.Reshape) -> Run:
    def run(_: Frame, source: Buffer, sizes: Buffer) -> Buffer:
        shape = checked_shape(np.array(sizes[...], np.int64))
        require_equal("the element counts", (math.prod(source.shape),), (math.prod(shape),))
        return _typed(source.view(shape, None, source.offset), op.result.type)

    return run


@rule(memref.DistinctObjects)
def distinct_objects(op: memref.DistinctObjects) -> Run:
    def run(_: Frame, *buffers: Any) -> Any:
        return list(buffers)

    return run


@rule(memref.ExtractStridedMetadata)
def metadata(op: memref.ExtractStridedMetadata) -> Run:
    def run(_: Frame, source: Buffer) -> list[Any]:
        numbers = source.offset, *source.shape, *source.strides
        return [source.view((), (), 0), *map(np.int64, numbers)]

    return run


@rule(memref.ExtractAlignedPointerAsIndex)
def address(op: memref.ExtractAlignedPointerAsIndex) -> Run:
    """Addresses are made up, in order, and never used twice."""

    def run(frame: Frame, source: Buffer) -> Any:
        allocation, machine = source.allocation, frame.machine
        if allocation.address is None:
            allocation.address = machine.next_address
            machine.next_address += (allocation.bytes.size // _PAGE + 1) * _PAGE
        return np.int64(allocation.address + source.base)

    return run
