"""Rules for products of vectors: for each step of the reduction, one multiply-add a row.

An operand that lacks the accumulator's last dimension is broadcast along it. If it was read from
memory, each number is loaded just before its products: then a broadcast is one instruction, and
holds a register only briefly.
"""

import functools
from collections.abc import Sequence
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


def reads_late(read: vector.TransferRead) -> bool:
    """Whether only broadcasting contractions use this, before anything can change the memory."""
    uses, op = set(read.result.uses), read.next
    if not all(isinstance(use.op, vector.Contract) and broadcasts(use) for use in uses):
        return False
    while uses and op and not op.regions and not op.own_effects() & ~_HARMLESS:
        uses.difference_update(op.slots)
        op = op.next
    return not uses


def broadcasts(use: Use) -> bool:
    """Whether this use takes a vector's numbers one at a time."""
    op = use.op
    if isinstance(op, vector.Contract) and use.index < 2:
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


@rule(vector.Contract)
def contract(e: Emitter, op: vector.Contract) -> None:
    element, totals = element_type(op.acc.type), list(e.rows(op.acc))
    dims = [map.positions or () for map in op.indexing_maps]
    sizes = {
        dim: size
        for value, used in zip(op.operands, dims, strict=True)
        for dim, size in zip(used, shape_of(value), strict=True)
    }
    loops = tuple((dim, sizes[dim]) for dim in (*sorted(sizes.keys() - set(dims[2])), *dims[2]))

    class Factor:
        """An operand's rows as the steps need them, each made just before its first use."""

        def __init__(self, value: AnyValue, used: Sequence[int], element: Type) -> None:
            self.steps = _steps(loops, tuple(used), is_scalar=not dims[2])
            self.addresses = e.unread.get(value)
            self.picks = [] if self.addresses else lanes.every_lane(e.rows(value))
            self.wanted = element
            self.element, self.made = element_type(value.type), dict[tuple[int, ...], Reg]()

        def row(self, step: int) -> Reg:
            if (key := self.steps[step]) not in self.made:
                if self.addresses:
                    (number,) = values.load(e.code, self.element, self.addresses[key[0]])
                    row = lanes.splat(e.code, number, len(key))
                else:
                    row = lanes.gather(e.code, [self.picks[place] for place in key])
                self.made[key] = numbers.extend(e.code, row, self.element, self.wanted)
            return self.made[key]

    lhs, rhs = Factor(op.lhs, dims[0], element), Factor(op.rhs, dims[1], element)
    mask = Factor(op.parent.mask, sorted(sizes), I1) if isinstance(op.parent, vector.Mask) else None
    for step in range(len(lhs.steps)):
        index = step % len(totals)
        x, y = lhs.row(step), rhs.row(step)
        total = numbers.multiply_add(e, op.kind, element, x, y, totals[index])
        totals[index] = e.code.select(mask.row(step), total, totals[index]) if mask else total
    e.bind(op.result, totals)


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
