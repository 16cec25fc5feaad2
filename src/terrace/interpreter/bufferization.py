"""Rules for the border between tensors and buffers. Crossing it copies."""

from typing import Any

from terrace.dialects import bufferization
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.memory import Buffer, holding
from terrace.interpreter.values import checked_shape, fill_in, require_equal, undefined
from terrace.ir.types import BufferType, MemRefType, Type


def _ranked(type: Type, value: Any) -> MemRefType:
    assert isinstance(type, BufferType)
    return type if isinstance(type, MemRefType) else MemRefType(value.shape, type.element)


@rule(bufferization.AllocTensor)
def alloc_tensor(op: bufferization.AllocTensor) -> Run:
    type = op.result.type
    if op.copy:
        return lambda _, copy, *hint: copy
    return lambda _, *sizes: undefined(checked_shape(fill_in(type.shape, sizes)), type.element, op)


@rule(bufferization.ToTensor)
def to_tensor(op: bufferization.ToTensor) -> Run:
    return lambda _, buffer: buffer[...]


@rule(bufferization.ToBuffer)
def to_buffer(op: bufferization.ToBuffer) -> Run:
    return lambda _, tensor: holding(tensor, _ranked(op.result.type, tensor), "tensor", op)


@rule(bufferization.MaterializeInDestination)
def materialize(op: bufferization.MaterializeInDestination) -> Run:
    def run(_: Frame, source: Any, dest: Any) -> Any:
        require_equal("its source and its destination", source.shape, dest.shape)
        if not isinstance(dest, Buffer):
            return source
        dest[...] = source
        return None

    return run


@rule(bufferization.Clone)
def clone(op: bufferization.Clone) -> Run:
    def run(frame: Frame, source: Buffer) -> Buffer:
        copy = holding(source[...], _ranked(op.result.type, source), "heap", op)
        frame.machine.heap[copy.allocation] = None
        return copy

    return run
