"""Rules for asynchronous copies. Reading a copy's target traps until its thread has waited."""

from typing import Any

import numpy as np

from terrace.dialects import nvgpu
from terrace.interpreter.accesses import block
from terrace.interpreter.gpu import TOKEN
from terrace.interpreter.machine import Frame, Run, rule
from terrace.interpreter.memory import Buffer
from terrace.interpreter.threads import thread_of
from terrace.interpreter.values import Trap, take, updated
from terrace.ir.types import VectorType


@rule(nvgpu.AsyncCopy)
def start_copy(op: nvgpu.AsyncCopy) -> Run:
    size, element, rank = op.dstElements, op.target.type.element, op.target.type.rank

    def run(frame: Frame, target: Buffer, *operands: Any) -> Any:
        source, *indices = operands[rank:]
        count = int(indices.pop()) if op.source_elements else size
        if not 0 <= count <= size:
            raise Trap(f"is to read {count} elements, but copies {size}")
        data = np.zeros(size, target.dtype)
        if count:
            read = take(*block(source, indices, VectorType((count,), element)))
            data = updated(data, slice(count), read)
        target, key = block(target, operands[:rank], VectorType((size,), element))
        target.reserve(key, op)
        thread_of(frame).copies[-1].append((target, key, data))
        return TOKEN

    return run


@rule(nvgpu.AsyncCreateGroup)
def close_group(op: nvgpu.AsyncCreateGroup) -> Run:
    def run(frame: Frame, *_: Any) -> Any:
        thread_of(frame).copies.append([])
        return TOKEN

    return run


@rule(nvgpu.AsyncWait)
def wait(op: nvgpu.AsyncWait) -> Run:
    def run(frame: Frame, _: Any) -> None:
        groups = thread_of(frame).copies
        while len(groups) - 1 > max(op.numGroups or 0, 0):
            for target, key, data in groups.pop(0):
                target[key] = data

    return run
