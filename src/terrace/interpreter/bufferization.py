"""Rules for the border between tensors and buffers. Crossing it copies."""

from typing import Any

import numpy as np

from terrace.dialects import bufferization
from terrace.interpreter.boundary import ranked
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.memory import Buffer, holding
from terrace.interpreter.memref import free
from terrace.interpreter.values import checked_shape, fill_in, require_equal, undefined


@rule(bufferization.AllocTensor)
def alloc_tensor(op: bufferization.AllocTensor) -> Run:
    type = op.result.type

    def run(_: Frame, *operands: Any) -> Any:
        if op.copy:
            return operands[0]
        return undefined(checked_shape(fill_in(type.shape, operands)), type.element, op)

    return run


@rule(bufferization.ToTensor)
def to_tensor(op: bufferization.ToTensor) -> Run:
    def run(_: Frame, buffer: Any) -> Any:
        return buffer[...]

    return run


@rule(bufferization.ToBuffer)
def to_buffer(op: bufferization.ToBuffer) -> Run:
    def run(_: Frame, tensor: Any) -> Any:
        return holding(tensor, ranked(op.result.type, tensor), "tensor", op)

    return run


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
        type = ranked(op.result.type, source)
        return frame.own(holding(source[...], type, "heap", op).require_type(type))

    return run


@rule(bufferization.Dealloc)
def dealloc(op: bufferization.Dealloc) -> Run:
    """Free what is owned and not retained, once each, and tell which of the retained are owned."""
    count = len(op.memrefs)

    def run(frame: Frame, *operands: Any) -> list[Any]:
        pairs = zip(operands[:count], operands[count : 2 * count], strict=True)
        owned = {buffer.allocation: buffer for buffer, is_owned in pairs if is_owned}
        retained = [buffer.allocation for buffer in operands[2 * count :]]
        for allocation, buffer in owned.items():
            if allocation not in retained:
                free(frame, buffer, op)
        return [np.bool_(allocation in owned) for allocation in retained]

    return run
