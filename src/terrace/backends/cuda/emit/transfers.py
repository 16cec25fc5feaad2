"""Rules for moving vectors from and to memory. No element that is masked off touches memory.

A transfer that is marked as aligned moves up to 16 bytes an instruction; any other goes by scalars.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from terrace.backends.cuda.emit import fragments, index, values
from terrace.backends.cuda.emit.code import Operand, Reg
from terrace.backends.cuda.emit.emitter import Emitter, rule
from terrace.backends.cuda.emit.index import Index
from terrace.backends.cuda.emit.values import Scalar
from terrace.dialects import nvgpu, vector
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue
from terrace.ir.affine import Dim
from terrace.ir.types import VectorType
from terrace.transforms.gpu.marks import ALIGNED, WIDEST_ACCESS


class _Run(NamedTuple):
    """Neighbours in memory that one instruction moves."""

    address: Index
    width: int
    when: Reg | None


def _runs(
    e: Emitter,
    base: AnyValue,
    indices: Sequence[AnyValue],
    spans: Sequence[tuple[int, int, bool]],
    mask: AnyValue | None,
    aligned: bool,
) -> Iterator[_Run]:
    """`spans` has the buffer's dimensions in order, each with a length and its `in_bounds`."""
    code, buffer, start = e.code, e.buffer(base), e.indices(indices)
    if isinstance(buffer.element, VectorType):
        raise UnsupportedError(
            "a transfer on a memref of vectors cannot be compiled", fix="use memref.load and store"
        )
    first, size = buffer.at(code, start), values.size_of(buffer.element)
    points = list(np.ndindex(*(length for _, length, _ in spans)))
    conditions: list[Reg | None] = [*e.registers(mask)] if mask else [None] * len(points)
    for position, point in enumerate(points):
        for step, (dim, _, in_bounds) in zip(point, spans, strict=True):
            if not in_bounds:
                inside = index.compare(code, "ult", start[dim] + step, buffer.sizes[dim])
                conditions[position] = code.both(conditions[position], inside)
    width = min(spans[-1][1] & -spans[-1][1], WIDEST_ACCESS // size) if aligned and spans else 1
    if any(len(set(conditions[at : at + width])) > 1 for at in range(0, len(points), width)):
        width = 1
    for position in range(0, len(points), width):
        steps = zip(points[position], spans, strict=True)
        shift = sum((buffer.strides[dim] * step for step, (dim, _, _) in steps), Index())
        yield _Run(first + shift * size, width, conditions[position])


def _layout(
    e: Emitter, op: vector.TransferRead | vector.TransferWrite, type: VectorType
) -> tuple[list[int], Iterator[_Run]]:
    """The vector's dimensions that are not broadcast, in memory's order, and the runs they make."""
    results = enumerate(op.permutation_map.results)
    pairs = sorted((result.position, i) for i, result in results if isinstance(result, Dim))
    spans = [(dim, type.shape[i], op.in_bounds[i]) for dim, i in pairs]
    runs = _runs(e, op.base, op.indices, spans, op.mask, ALIGNED in op.attributes)
    return [i for _, i in pairs], runs


def _read(
    e: Emitter, base: AnyValue, runs: Iterator[_Run], padding: Sequence[Scalar | None]
) -> list[Scalar]:
    found: list[Scalar] = []
    for address, count, when in runs:
        own = padding[len(found) : len(found) + count]
        found += e.buffer(base).load(e.code, address, own, when)
    return found


def _write(e: Emitter, base: AnyValue, runs: Iterator[_Run], elements: Sequence[Scalar]) -> None:
    rest = iter(elements)
    for address, count, when in runs:
        e.buffer(base).store(e.code, address, [next(rest) for _ in range(count)], when)


@rule(vector.TransferRead)
def transfer_read(e: Emitter, op: vector.TransferRead) -> None:
    if op.result in e.fragments:
        e.bind(op.result, fragments.read(e, op))
        return
    type = op.result.type
    dims, runs = _layout(e, op, type)
    found = _read(e, op.base, runs, e.elements(op.padding) * type.size)
    order = np.arange(len(found)).reshape([type.shape[d] for d in dims]).transpose(np.argsort(dims))
    order = order.reshape([size if d in dims else 1 for d, size in enumerate(type.shape)])
    e.bind(op.result, [found[i] for i in np.broadcast_to(order, type.shape).flat])


@rule(vector.TransferWrite)
def transfer_write(e: Emitter, op: vector.TransferWrite) -> None:
    if op.value in e.fragments:
        fragments.write(e, op)
        return
    type, elements = op.value.type, e.elements(op.value)
    dims, runs = _layout(e, op, type)
    order = np.arange(type.size).reshape(type.shape).transpose(dims)
    _write(e, op.base, runs, [elements[i] for i in order.flat])


def _trailing(
    e: Emitter, base: AnyValue, indices: Sequence[AnyValue], value: AnyValue, mask: AnyValue | None
) -> Iterator[_Run]:
    shape = value.typed(VectorType).type.shape
    dims = range(len(indices) - len(shape), len(indices))
    spans = [(dim, size, True) for dim, size in zip(dims, shape, strict=True) if dim >= 0]
    return _runs(e, base, indices, spans, mask, False)


@rule(vector.Load)
def load(e: Emitter, op: vector.Load) -> None:
    runs = _trailing(e, op.base, op.indices, op.result, None)
    e.bind(op.result, _read(e, op.base, runs, [None] * values.count_of(op.result.type)))


@rule(vector.Store)
def store(e: Emitter, op: vector.Store) -> None:
    _write(e, op.base, _trailing(e, op.base, op.indices, op.value, None), e.elements(op.value))


@rule(nvgpu.AsyncCopy)
def async_copy(e: Emitter, op: nvgpu.AsyncCopy) -> None:
    code, source, target = e.code, e.buffer(op.source), e.buffer(op.target)
    width = values.size_of(source.element)
    size = op.dstElements * width
    if (source.space, target.space) != (".global", ".shared") or size not in (4, 8, 16):
        raise UnsupportedError(
            "an asynchronous copy takes 4, 8 or 16 bytes from global memory to shared memory",
            fix="copy from a kernel's argument to one of its workgroup buffers, in such pieces",
        )
    operands: list[Operand] = [
        target.operand(code, target.at(code, e.indices(op.target_indices))),
        source.operand(code, source.at(code, e.indices(op.source_indices))),
        size,
    ]
    if op.source_elements:
        operands.append(index.held(code, e.index(op.source_elements) * width, 32))
    code.do(f"cp.async.{'cg' if op.bypassL1 and size == 16 else 'ca'}.shared.global", *operands)
    e.bind(op.token, ())


@rule(nvgpu.AsyncCreateGroup)
def async_group(e: Emitter, op: nvgpu.AsyncCreateGroup) -> None:
    e.code.do("cp.async.commit_group")
    e.bind(op.token, ())


@rule(nvgpu.AsyncWait)
def async_wait(e: Emitter, op: nvgpu.AsyncWait) -> None:
    e.code.do("cp.async.wait_group", op.numGroups or 0)
