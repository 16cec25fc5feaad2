"""Rules for the ops that make, free, read and write buffers."""

from typing import Any

from terrace.dialects import memref
from terrace.errors import UnsupportedError
from terrace.interpreter.arith import combiner
from terrace.interpreter.machine import Frame, Run, giving, rule
from terrace.interpreter.memory import Buffer, Kind, allocate, borrowing, holding
from terrace.interpreter.values import (
    Trap,
    checked_indices,
    checked_shape,
    fill_in,
    require_equal,
)
from terrace.ir import Operation
from terrace.ir.attributes import UNIT, Elements


@rule(memref.Allocation)
def allocation(op: memref.Allocation) -> Run:
    type = op.result.type
    kind: Kind = "stack" if isinstance(op, memref.Alloca) else "heap"

    def run(frame: Frame, *sizes: Any) -> Buffer:
        return frame.own(allocate(type, checked_shape(fill_in(type.shape, sizes)), kind, op))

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


@rule(memref.Realloc)
def realloc(op: memref.Realloc) -> Run:
    type = op.result.type

    def run(frame: Frame, old: Buffer, *size: Any) -> Buffer:
        new = frame.own(allocate(type, checked_shape(fill_in(type.shape, size)), "heap", op))
        kept = slice(min(old.shape[0], new.shape[0]))
        new[kept] = old[kept]
        free(frame, old, op)
        return new

    return run


@rule(memref.AllocaScope)
def alloca_scope(op: memref.AllocaScope) -> Run:
    def run(frame: Frame) -> Any:
        return list(frame.run_scope(op.body))

    return run


@rule(memref.Prefetching, "bufferization.dealloc_tensor")
def hint(op: Operation) -> Run:
    """These ops change nothing that a program can see."""
    return giving(None)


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


@rule(memref.AtomicRMW)
def atomic(op: memref.AtomicRMW) -> Run:
    """Nothing runs at the same time as anything else."""
    combine = op.kind != "assign" and combiner(op.kind, op.value.type, op)

    def run(_: Frame, value: Any, buffer: Buffer, *indices: Any) -> Any:
        old = buffer[checked_indices(indices, buffer.shape)]
        buffer[indices] = combine(old, value) if combine else value
        return old

    return run


@rule(memref.GenericAtomicRMW)
def generic_atomic(op: memref.GenericAtomicRMW) -> Run:
    """Like upstream's lowering, it gives the element that its body took."""

    def run(frame: Frame, buffer: Buffer, *indices: Any) -> Any:
        old = buffer[checked_indices(indices, buffer.shape)]
        buffer[indices] = frame.run(op.body, [old])[0]
        return old

    return run


@rule(memref.Copy)
def copy(op: memref.Copy) -> Run:
    def run(_: Frame, source: Buffer, target: Buffer) -> None:
        require_equal("its source and its target", source.shape, target.shape)
        target[...] = source[...]

    return run


def _define(symbol: memref.Global) -> Buffer:
    type, value = symbol.type, symbol.initial_value
    if value is None and symbol.sym_visibility != "private":
        raise UnsupportedError(
            f"needs @{symbol.sym_name}, which this program does not define",
            fix="give the global an initial value",
        )
    if value is None or value is UNIT:
        return allocate(type, type.shape, "global", symbol)
    if not isinstance(value, Elements):
        message = f"needs @{symbol.sym_name}, whose kind of constant cannot be run"
        raise UnsupportedError(message, fix="use dense<...>")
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
