"""Rules for vector ops that stay in registers."""

import math
from collections.abc import Sequence

import numpy as np

from terrace.backends.cpu.emit import lanes
from terrace.backends.cpu.emit.code import Code, Index, Kind, Reg, word
from terrace.backends.cpu.emit.emitter import Emitter, rule
from terrace.backends.cpu.emit.values import constant, kinds, load, row_major, size_of, store
from terrace.backends.emitting.shuffles import PICKING, Picking, picks, positions
from terrace.dialects import vector
from terrace.dialects.mixed import mix
from terrace.errors import UnsupportedError
from terrace.ir import Operation
from terrace.ir.types import I1, I32, VectorType
from terrace.system import ALIGNMENT


def row_indices(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """The indices of each row of a vector, without the last dimension's."""
    return list(np.ndindex(*shape[:-1]))


@rule(*(op for op in PICKING if op is not vector.Transpose))
def pick(e: Emitter, op: Picking) -> None:
    for result, picked in zip(op.values, picks(op), strict=True):
        e.bind(result, lanes.arrange(e.code, e.flat(op.operands), picked))


@rule(vector.Transpose)
def transpose(e: Emitter, op: vector.Transpose) -> None:
    rows, shape = e.rows(op.vector), op.vector.type.shape
    e.bind(op.result, lanes.transpose(e.code, rows, shape, op.permutation, e.target.vector_bytes))


@rule(vector.ToElements)
def to_elements(e: Emitter, op: vector.ToElements) -> None:
    places = lanes.every_lane(e.rows(op.source))
    e.bind_all(op.elements, [lanes.lane(e.code, *place) for place in places])


@rule(vector.BitCast)
def bitcast(e: Emitter, op: vector.BitCast) -> None:
    rows, wanted = e.rows(op.source), kinds(op.result.type)
    if [row.kind.bits * row.kind.lanes for row in rows] != [k.bits * k.lanes for k in wanted]:
        raise UnsupportedError(
            f"a cast from {op.source.type} to {op.result.type} cannot be compiled",
            fix="use element types whose widths are powers of two",
        )
    pairs = zip(rows, wanted, strict=True)
    e.bind(op.result, [e.code.value(kind, f"bitcast {row} to {kind}") for row, kind in pairs])


def _locate(e: Emitter, op: vector.Extract | vector.Insert, whole: VectorType) -> tuple[Index, int]:
    """Which of the equal parts of `whole` a position names, and how many elements each has."""
    position = e.indices(mix(op.static_position, op.dynamic_position))
    number = e.code.dot(position, row_major(e.code, whole.shape[: len(position)]))
    return number, math.prod(whole.shape[len(position) :])


@rule(vector.Extract)
def extract(e: Emitter, op: vector.Extract) -> None:
    code, rows, count = e.code, e.rows(op.source), len(kinds(op.result.type))
    number, size = _locate(e, op, op.source.type)
    if size > 1:
        e.bind(op.result, [code.choose(number, rows[i::count]) for i in range(count)])
    elif isinstance(number, int):
        e.bind(op.result, lanes.lane(code, *lanes.every_lane(rows)[number % op.source.type.size]))
    else:
        memory = code.stack(size_of(op.source.type), ALIGNMENT)
        store(code, rows, op.source.type, memory)
        inside = code.intrinsic("umin", number, word(op.source.type.size - 1))
        at = code.offset(memory, inside, size_of(op.result.type))
        e.bind(op.result, load(code, op.result.type, at))


@rule(vector.Insert)
def insert(e: Emitter, op: vector.Insert) -> None:
    code, rows, part = e.code, list(e.rows(op.dest)), e.rows(op.value)
    number, size = _locate(e, op, op.dest.type)
    start = 0
    for i, old in enumerate(rows):
        width = old.kind.lanes
        first, last, new = start // size, (start + width - 1) // size, part[i % len(part)]
        start += width
        if isinstance(number, Reg) and first < last:
            places = Kind("i64", width).each(range(first, last + 1))
            here = code.compare("eq", places, lanes.splat(code, number, width))
            rows[i] = code.select(here, lanes.splat(code, new, width), old)
        elif isinstance(number, Reg):
            rows[i] = code.select(code.compare("eq", number, first), new, old)
        elif first <= number <= last and first < last:
            rows[i] = code.value(old.kind, f"insertelement {old}, {new}, i64 {number - first}")
        elif first == number:
            rows[i] = new
    e.bind(op.result, rows)


@rule(vector.Step)
def step(e: Emitter, op: vector.Step) -> None:
    e.bind(op.result, constant(op.result.type, positions(op.result)))


def _leading(code: Code, count: Index, length: int) -> list[Reg]:
    """A mask for one run, whose first `count` lanes are set."""
    if isinstance(count, int):
        return constant(VectorType((length,), I1), np.arange(length) < min(max(count, 0), length))
    # Lanes of 32 bits are what the masked instructions for f32 take.
    limit = code.intrinsic("smin", code.intrinsic("smax", count, word(0)), word(length))
    limit = code.cast("trunc", limit, "i32")
    steps = constant(VectorType((length,), I32), np.arange(length, dtype=np.int32))
    return [code.compare("slt", row, lanes.splat(code, limit, row.kind.lanes)) for row in steps]


def box_mask(code: Code, shape: Sequence[int], sizes: Sequence[Index | None]) -> list[Reg]:
    """A mask that is set where each index is below its size. None is no limit."""
    length, rows = (1, *shape)[-1], list[Reg]()
    made: dict[Index, list[Reg]] = {}
    for indices in row_indices(shape):
        count = length if sizes[-1] is None else sizes[-1]
        for index, size in zip(indices, sizes, strict=False):
            if isinstance(size, Reg):
                count = code.select(code.compare("sgt", size, index), word(count), word(0))
            elif size is not None and index >= size:
                count = 0
        if count not in made:
            made[count] = _leading(code, count, length)
        rows += made[count]
    return rows


@rule(vector.CreateMask)
def create_mask(e: Emitter, op: vector.CreateMask) -> None:
    e.bind(op.result, box_mask(e.code, op.result.type.shape, e.indices(op.sizes)))


@rule(vector.ConstantMask)
def constant_mask(e: Emitter, op: vector.ConstantMask) -> None:
    e.bind(op.result, box_mask(e.code, op.result.type.shape, op.mask_dim_sizes))


def enclosing_mask(e: Emitter, op: Operation) -> list[Reg] | None:
    return e.rows(op.parent.mask) if isinstance(op.parent, vector.Mask) else None
