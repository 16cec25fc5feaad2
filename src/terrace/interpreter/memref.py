"""Rules for buffers."""

from typing import Any

from terrace.dialects import memref
from terrace.dialects.mixed import static_part
from terrace.errors import UnsupportedError
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.memory import Buffer, Kind, allocate, borrowing, holding
from terrace.interpreter.slices import Slicer, collapsed
from terrace.interpreter.values import (
    Trap,
    cell,
    checked_indices,
    checked_shape,
    fill_in,
    listed,
    require_equal,
)
from terrace.ir import Operation
from terrace.ir.attributes import Elements
from terrace.ir.types import DYNAMIC, MemRefType, Type, row_major_strides


def _typed(buffer: Buffer, type: Type) -> Buffer:
    return buffer.require_type(type) if isinstance(type, MemRefType) else buffer


@rule(memref.Allocation)
def allocation(op: memref.Allocation) -> Run:
    type = op.result.type
    kind: Kind = "stack" if isinstance(op, memref.Alloca) else "heap"

    def run(frame: Frame, *sizes: Any) -> Buffer:
        buffer = allocate(type, checked_shape(fill_in(type.shape, sizes)), kind, op)
        if kind == "stack":
            frame.stack.append(buffer.allocation)
        else:
            frame.machine.heap[buffer.allocation] = None
        return buffer

    return run


def free(frame: Frame, buffer: Buffer, op: Operation) -> None:
    allocation = buffer.allocation
    allocation.require_live("frees")
    if allocation.kind not in ("heap", "tensor"):
        raise Trap(f"frees {allocation.kind} memory, which is not its own", note=allocation.note())
    allocation.freed_by = op
    frame.machine.heap.pop(allocation, None)


@rule(memref.Dealloc)
def dealloc(op: memref.Dealloc) -> Run:
    def run(frame: Frame, buffer: Any) -> Any:
        return free(frame, buffer, op)

    return run


@rule(memref.Load)
def load(op: memref.Load) -> Run:
    def run(_: Frame, buffer: Any, *indices: Any) -> Any:
        return buffer[checked_indices(indices, buffer.shape)]

    return run


@rule(memref.Store)
def store(op: memref.Store) -> Run:
    def run(_: Frame, value: Any, buffer: Buffer, *indices: Any) -> None:
        buffer[checked_indices(indices, buffer.shape)] = value

    return run


@rule(memref.Copy)
def copy(op: memref.Copy) -> Run:
    def run(_: Frame, source: Buffer, target: Buffer) -> None:
        require_equal("its source and its target", source.shape, target.shape)
        target[...] = source[...]

    return run


@rule("memref.cast", "memref.memory_space_cast", "memref.assume_alignment")
def cast(op: Operation) -> Run:
    def run(_: Frame, source: Any) -> Any:
        return _typed(source, op.values[0].type)

    return run


def _kept_dims(op: memref.SubView) -> list[int] | None:
    """Which of several unit dimensions stay shows in the strides, and matters only to them."""
    sizes, result = static_part(op.slice.sizes), op.result.type
    pairs = zip(op.source.type.strided.strides, static_part(op.slice.strides), strict=True)
    strides = [DYNAMIC if DYNAMIC in pair else pair[0] * pair[1] for pair in pairs]
    wanted = list(zip(result.shape, result.strided.strides, strict=True))
    kept: list[int] = []
    for dim, found in enumerate(zip(sizes, strides, strict=True)):
        if len(kept) < len(wanted) and found == wanted[len(kept)]:
            kept.append(dim)
        elif found[0] != 1:
            return None
    return kept if len(kept) == len(wanted) else None


@rule(memref.SubView)
def subview(op: memref.SubView) -> Run:
    slicer = Slicer(op, op.result.type.shape, _kept_dims(op))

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


def _define(symbol: memref.Global) -> Buffer:
    type, value = symbol.type, symbol.initial_value
    if value is None:
        raise UnsupportedError(
            f"needs @{symbol.sym_name}, which this program does not define",
            fix="give the global an initial value",
        )
    if not isinstance(value, Elements):
        return allocate(type, type.shape, "global", symbol)
    shared = borrowing(value.array(), type, "global", symbol) if symbol.constant else None
    buffer = shared or holding(value.array(), type, "global", symbol)
    buffer.allocation.bytes.flags.writeable = not symbol.constant
    return buffer.view(buffer.shape, buffer.strides, buffer.offset)


@rule(memref.GetGlobal)
def get_global(op: memref.GetGlobal) -> Run:
    def run(frame: Frame) -> Buffer:
        symbol = frame.machine.lookup(op, op.name_)
        assert isinstance(symbol, memref.Global)
        if symbol not in frame.machine.globals:
            frame.machine.globals[symbol] = _define(symbol)
        return frame.machine.globals[symbol]

    return run
