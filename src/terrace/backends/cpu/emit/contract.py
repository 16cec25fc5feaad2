"""Rules for products of vectors: for each step of the reduction, one multiply-add a row.

An operand that lacks the accumulator's last dimension is broadcast along it. If it was read from
memory, each number is loaded just before its products: then a broadcast is one instruction, and
holds a register only briefly. A contraction far larger than any register tile becomes loops.
"""

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace.backends.cpu.emit import lanes, numbers, values
from terrace.backends.cpu.emit.code import Reg
from terrace.backends.cpu.emit.emitter import Emitter, rule
from terrace.backends.cpu.emit.vector import enclosing_mask
from terrace.backends.emitting.shuffles import numbered, positions, shape_of
from terrace.dialects import vector
from terrace.ir import AnyValue, Effects, Use
from terrace.ir.types import I1, Type, element_type

_HARMLESS = Effects.PARTIAL | Effects.READ
_MOST_UNROLLED = 8192
"""Multiply-adds. LLVM takes ten seconds over four times as many, and minutes soon after."""


def reads_late(read: vector.TransferRead) -> bool:
    """Whether only broadcasting contractions use this, before anything can change the memory."""
    uses, op = set(read.result.uses), read.next
    if not all(isinstance(use.op, vector.Contract) and broadcasts(use) for use in uses):
        return False
    while uses and op and not op.regions and not op.own_effects() & ~_HARMLESS:
        uses.difference_update(op.slots)
        op = op.next
    return not uses


def _is_unrolled(op: vector.Contract) -> bool:
    return math.prod(_loops(op).values()) <= _MOST_UNROLLED


def _loops(op: vector.Contract) -> dict[int, int]:
    """The size of each: first those of the reduction, then the accumulator's in its order."""
    dims = [map.positions or () for map in op.indexing_maps]
    sizes = {
        dim: size
        for value, used in zip(op.operands, dims, strict=True)
        for dim, size in zip(used, shape_of(value), strict=True)
    }
    return {dim: sizes[dim] for dim in (*sorted(sizes.keys() - set(dims[2])), *dims[2])}


def broadcasts(use: Use) -> bool:
    """Whether this use takes a vector's numbers one at a time."""
    op = use.op
    if isinstance(op, vector.Contract) and use.index < 2 and _is_unrolled(op):
        along = op.indexing_maps[2].results[-1:]
        return bool(along) and along[0] not in op.indexing_maps[use.index].results
    return isinstance(op, vector.Extract) and not op.dynamic_position and not shape_of(op.result)


@functools.lru_cache(256)
def _steps(
    loops: tuple[tuple[int, int], ...], used: tuple[int, ...], *, is_scalar: bool
) -> Sequence[tuple[int, ...]]:
    """For each multiply-add of these loops and their sizes, the lanes that an operand gives it."""
    sizes = dict(loops)
    whole = [*sizes.values()]
    grid = dict(zip(sizes, np.indices(whole, sparse=True), strict=True))
    own = numbered([sizes[dim] for dim in used])
    places: NDArray[Any] = own[tuple(grid[dim] for dim in used)]
    return lanes.cut(np.broadcast_to(places, whole).reshape(whole + [1] * is_scalar))


class _Factor:
    """An operand's rows as the steps need them, each made just before its first use."""

    def __init__(
        self, e: Emitter, value: AnyValue, steps: Sequence[tuple[int, ...]], wanted: Type
    ) -> None:
        self.steps, self._code, self._addresses = steps, e.code, e.unread.get(value)
        self._picks = [] if self._addresses else lanes.every_lane(e.rows(value))
        self._element, self._wanted = element_type(value.type), wanted
        self._made: dict[tuple[int, ...], Reg] = {}

    def row(self, step: int) -> Reg:
        code, places = self._code, self.steps[step]
        if places not in self._made:
            if self._addresses:
                (number,) = values.load(code, self._element, self._addresses[places[0]])
                row = lanes.splat(code, number, len(places))
            else:
                row = lanes.gather(code, [self._picks[place] for place in places])
            self._made[places] = numbers.extend(code, row, self._element, self._wanted)
        return self._made[places]


@rule(vector.Contract)
def contract(e: Emitter, op: vector.Contract) -> None:
    e.bind(op.result, _unrolled(e, op) if _is_unrolled(op) else _looped(e, op))


def _unrolled(e: Emitter, op: vector.Contract) -> list[Reg]:
    element, totals, loops = element_type(op.acc.type), list(e.rows(op.acc)), _loops(op)
    dims = [map.positions or () for map in op.indexing_maps]

    def factor(value: AnyValue, used: Sequence[int], wanted: Type) -> _Factor:
        steps = _steps(tuple(loops.items()), tuple(used), is_scalar=not dims[2])
        return _Factor(e, value, steps, wanted)

    lhs, rhs = factor(op.lhs, dims[0], element), factor(op.rhs, dims[1], element)
    mask = factor(op.parent.mask, sorted(loops), I1) if isinstance(op.parent, vector.Mask) else None
    for step in range(len(lhs.steps)):
        index = step % len(totals)
        x, y = lhs.row(step), rhs.row(step)
        total = numbers.multiply_add(e, op.kind, element, x, y, totals[index])
        totals[index] = e.code.select(mask.row(step), total, totals[index]) if mask else total
    return totals


def _looped(e: Emitter, op: vector.Contract) -> list[Reg]:
    """The same products in the same order, one at a time, on copies of the operands."""
    code, element, loops = e.code, element_type(op.acc.type), _loops(op)
    used = [*zip(op.operands, (map.positions or () for map in op.indexing_maps), strict=True)]
    if isinstance(op.parent, vector.Mask):
        used.append((op.parent.mask, tuple(sorted(loops))))
    copies = [values.spill(code, value.type, e.rows(value)) for value, _ in used]
    with ExitStack() as nest:
        counters = {dim: nest.enter_context(code.count(size)) for dim, size in loops.items()}
        places = [
            copy.at(code, [counters[dim] for dim in dims])
            for copy, (_, dims) in zip(copies, used, strict=True)
        ]
        x, y, old, *mask = (
            values.load(code, copy.element, at)[0] for copy, at in zip(copies, places, strict=True)
        )
        x = numbers.extend(code, x, copies[0].element, element)
        y = numbers.extend(code, y, copies[1].element, element)
        new = numbers.multiply_add(e, op.kind, element, x, y, old)
        values.store(code, [code.select(mask[0], new, old) if mask else new], element, places[2])
    return values.load(code, op.acc.type, copies[2].data)


@rule(vector.OuterProduct)
def outer_product(e: Emitter, op: vector.OuterProduct) -> None:
    code, shape, element = e.code, op.result.type.shape, op.result.type.element
    column = positions(op.lhs)[:, None] if shape_of(op.rhs) else positions(op.lhs)
    xs = lanes.arrange(code, e.rows(op.lhs), np.broadcast_to(column, shape))
    ys = lanes.arrange(code, e.rows(op.rhs), np.broadcast_to(positions(op.rhs), shape))
    if op.acc is None:
        e.bind(op.result, map(functools.partial(numbers.combine, e, "mul", element), xs, ys))
        return
    totals = map(
        functools.partial(numbers.multiply_add, e, op.kind, element), xs, ys, e.rows(op.acc)
    )
    masks = enclosing_mask(e, op)
    e.bind(op.result, map(code.select, masks, totals, e.rows(op.acc)) if masks else totals)
