"""Rules for moving vectors from and to memory. No lane that is masked off touches memory.

A transfer moves rows in the order that memory has them, and is transposed or broadcast in
registers. `rows` has the accesses themselves.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace.backends.cpu.emit import lanes, values
from terrace.backends.cpu.emit.code import WORD, Code, Index, Reg, word
from terrace.backends.cpu.emit.contract import broadcasts, reads_late
from terrace.backends.cpu.emit.emitter import Emitter, rule
from terrace.backends.cpu.emit.rows import Row
from terrace.backends.cpu.emit.values import Buffer
from terrace.backends.cpu.emit.vector import box_mask, enclosing_mask, row_indices
from terrace.backends.emitting.shuffles import numbered
from terrace.dialects import vector
from terrace.errors import UnsupportedError
from terrace.ir.affine import Dim
from terrace.ir.types import VectorType, element_type
from terrace.transforms.schedule.tasks import STREAM


def _moving(op: vector.TransferRead | vector.TransferWrite) -> list[tuple[int, int]]:
    """Each dimension of the buffer that the vector runs along, in order, and the vector's own."""
    results = enumerate(op.permutation_map.results)
    return sorted((result.position, i) for i, result in results if isinstance(result, Dim))


def mask_positions(op: vector.TransferRead) -> NDArray[Any]:
    """Each element's position in the mask, which is in memory's order and is not broadcast."""
    shape, dims = op.result.type.shape, [i for _, i in _moving(op)]
    found = numbered([shape[dim] for dim in dims]).transpose(np.argsort(dims))
    return np.broadcast_to(found.reshape(_unbroadcast(shape, dims)), shape)


def _unbroadcast(shape: Sequence[int], dims: Sequence[int]) -> list[int]:
    return [size if dim in dims else 1 for dim, size in enumerate(shape)]


def _layout(
    e: Emitter, op: vector.TransferRead | vector.TransferWrite, type: VectorType
) -> tuple[list[int], list[Row]]:
    """The vector's dimensions that are not broadcast, in memory's order, and the rows they make."""
    code, buffer, start = e.code, e.buffer(op.base), e.indices(op.indices)
    if isinstance(buffer.element, VectorType):
        raise UnsupportedError(
            "a transfer on a memref of vectors cannot be compiled", fix="use memref.load and store"
        )
    pairs = _moving(op)
    shape = [type.shape[i] for _, i in pairs]
    strides = [buffer.strides[dim] for dim, _ in pairs]
    room = [None if op.in_bounds[i] else code.sub(buffer.sizes[d], start[d]) for d, i in pairs]
    masks = e.rows(op.mask) if op.mask else enclosing_mask(e, op)
    if any(limit is not None for limit in room):
        inside = box_mask(code, shape, room)
        masks = (
            [code.op("and", x, y) for x, y in zip(inside, masks, strict=True)] if masks else inside
        )
    rows = _box(code, buffer, start, shape, strides, masks)
    return [i for _, i in pairs], rows


def _box(
    code: Code,
    buffer: Buffer,
    start: Sequence[Index],
    shape: Sequence[int],
    strides: Sequence[Index],
    masks: Sequence[Reg] | None,
) -> list[Row]:
    """Where each register of a vector of `shape` lies, with these strides from `start` on."""
    first, rows = buffer.at(code, start), list[Row]()
    element, stride = element_type(buffer.element), (1, *strides)[-1]
    for indices in row_indices(shape):
        run = code.offset(first, code.dot(indices, strides[:-1]), values.size_of(element))
        for piece in lanes.pieces((1, *shape)[-1]):
            at = code.offset(run, code.mul(piece.start, stride), values.size_of(element))
            width, mask = piece.stop - piece.start, masks[len(rows)] if masks else None
            rows.append(Row(element, at, width, stride if width > 1 else 1, mask))
    return rows


@rule(vector.TransferRead)
def transfer_read(e: Emitter, op: vector.TransferRead) -> None:
    code, shape = e.code, op.result.type.shape
    dims, places = _layout(e, op, op.result.type)
    if dims == list(range(len(shape))) and not any(p.mask for p in places) and reads_late(op):
        e.unread[op.result] = [at for place in places for at in place.each(code)]
        return
    e.unread.pop(op.result, None)  # An earlier trip of an unrolled loop may have needed no mask.
    by_scalars = len(shape) - 1 not in dims or all(map(broadcasts, op.result.uses))
    rows = [
        place.read(
            code, place.mask and lanes.splat(code, e.one(op.padding), place.width), by_scalars
        )
        for place in places
    ]
    if dims != sorted(dims):
        order = [dims.index(dim) for dim in sorted(dims)]
        rows = lanes.transpose(code, rows, [shape[d] for d in dims], order, e.target.vector_bytes)
    if len(dims) < len(shape):
        narrow = numbered(_unbroadcast(shape, dims))
        rows = lanes.arrange(code, rows, np.broadcast_to(narrow, shape))
    e.bind(op.result, rows)


@rule(vector.TransferWrite)
def transfer_write(e: Emitter, op: vector.TransferWrite) -> None:
    dims, places = _layout(e, op, op.value.type)
    rows = e.rows(op.value)
    if dims != sorted(dims):
        rows = lanes.transpose(e.code, rows, op.value.type.shape, dims, e.target.vector_bytes)
    plain = all(place.stride == 1 and not place.mask for place in places)
    if STREAM in op.attributes and plain and e.target.architecture == "x86_64":
        _stream(e, places, rows)
        return
    for place, row in zip(places, rows, strict=True):
        place.write(e.code, row)


def _stream(e: Emitter, places: Sequence[Row], rows: Sequence[Reg]) -> None:
    """Store past the caches, which x86 can do only at aligned addresses."""
    code, alignment = e.code, e.target.vector_bytes
    addresses = [code.cast("ptrtoint", place.pointer, WORD.element) for place in places]
    low = code.op(
        "and", functools.reduce(functools.partial(code.op, "or"), addresses), alignment - 1
    )
    aligned = code.compare("eq", low, 0)
    with code.when(aligned):
        for place, row in zip(places, rows, strict=True):
            stored, hint = values.to_stored(code, row, place.element), code.metadata("i32 1")
            code.do(f"store {stored}, {place.pointer}, align {alignment}, !nontemporal {hint}")
    with code.when(code.op("xor", aligned, -1)):
        code.do('call void asm sideeffect "", ""()')  # Or LLVM merges the two, and drops the hint.
        for place, row in zip(places, rows, strict=True):
            place.write(code, row)


def _minor(
    code: Code, buffer: Buffer, start: Sequence[Index], type: VectorType, masks: list[Reg] | None
) -> list[Row]:
    """The rows of a vector that lies along the last dimensions of `buffer`."""
    if isinstance(buffer.element, VectorType):
        strides = values.row_major(code, type.shape)
    else:
        strides = [*[1] * type.rank, *buffer.strides][len(buffer.strides) :]
    return _box(code, buffer, start, type.shape, strides, masks)


@rule(vector.Load)
def load(e: Emitter, op: vector.Load) -> None:
    places = _minor(e.code, e.buffer(op.base), e.indices(op.indices), op.result.type, None)
    e.bind(op.result, [place.read(e.code) for place in places])


@rule(vector.MaskedLoad)
def masked_load(e: Emitter, op: vector.MaskedReading) -> None:
    places = _minor(
        e.code, e.buffer(op.base), e.indices(op.indices), op.result.type, e.rows(op.mask)
    )
    pairs = zip(places, e.rows(op.pass_thru), strict=True)
    e.bind(op.result, [place.read(e.code, padding) for place, padding in pairs])


@rule(vector.Store, vector.MaskedStore)
def store(e: Emitter, op: vector.Store | vector.MaskedWriting) -> None:
    masks = None if isinstance(op, vector.Store) else e.rows(op.mask)
    type = op.value.typed(VectorType).type
    places = _minor(e.code, e.buffer(op.base), e.indices(op.indices), type, masks)
    for place, row in zip(places, e.rows(op.value), strict=True):
        place.write(e.code, row)


def _scattered(
    e: Emitter, op: vector.Gather | vector.Scatter | vector.MaskedReading | vector.MaskedWriting
) -> list[Row]:
    """The rows of a gather or a scatter, or of an access that packs its enabled lanes together."""
    code, buffer, masks = e.code, e.buffer(op.base), e.rows(op.mask)
    if isinstance(op, vector.Gather | vector.Scatter):
        offsets = [code.resize(row, WORD.element) for row in e.rows(op.index_vector)]
        if outer := enclosing_mask(e, op):
            masks = [code.op("and", x, y) for x, y in zip(masks, outer, strict=True)]
    else:
        flags = (
            code.cast("zext", lanes.lane(code, *p), WORD.element) for p in lanes.every_lane(masks)
        )
        counts = itertools.accumulate(flags, functools.partial(code.op, "add"), initial=word(0))
        offsets = lanes.arrange(code, list(counts), numbered(op.mask.type.shape))
    first, stride = buffer.at(code, e.indices(op.indices)), word((1, *buffer.strides)[-1])
    rows: list[Row] = []
    for row, mask in zip(offsets, masks, strict=True):
        row = code.op("mul", row, lanes.splat(code, stride, width := row.kind.lanes))
        if width == 1:
            at = code.offset(first, row, values.size_of(buffer.element))
            rows.append(Row(buffer.element, at, 1, 1, mask))
        else:
            rows.append(Row(buffer.element, first, width, row, mask))
    return rows


@rule(vector.Gather, vector.ExpandLoad)
def gather(e: Emitter, op: vector.Gather | vector.MaskedReading) -> None:
    pairs = zip(_scattered(e, op), e.rows(op.pass_thru), strict=True)
    e.bind(op.result, [place.read(e.code, padding) for place, padding in pairs])


@rule(vector.Scatter, vector.CompressStore)
def scatter(e: Emitter, op: vector.Scatter | vector.MaskedWriting) -> None:
    for place, row in zip(_scattered(e, op), e.rows(op.value), strict=True):
        place.write(e.code, row)


@rule(vector.TypeCast)
def type_cast(e: Emitter, op: vector.TypeCast) -> None:
    data, type = e.buffer(op.memref).data, op.result.type
    e.bind(op.result, Buffer.dense(e.code, type.element, data, type.shape))
