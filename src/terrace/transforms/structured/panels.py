"""Packing a contraction's streamed input into panels, which its inner loop reads in order.

A panel holds `width` trips of the lanes loop for every trip of the reduction. Only the indexing
map says so: an input `B[k, n]` becomes `P[n floordiv width, k, n mod width]`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from terrace import system
from terrace.analysis import nests
from terrace.analysis.nests import Access
from terrace.analysis.parts import size_bound
from terrace.dialects import linalg
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import AffineMap, Dim, Expr
from terrace.ir.types import Type, element_type
from terrace.transforms.structured import build, operands, tiles

Allocate = Callable[[Builder, Sequence[Index], Type], AnyValue]


def _order(op: linalg.Generic, operand: int, lanes: int) -> tuple[list[int], list[int]]:
    """The operand's loops that stand outside a panel, and those that run within one."""
    used = sorted(op.maps[operand].used_dims - {lanes})
    within = [loop for loop in used if op.iterators[loop] == linalg.REDUCTION]
    return [loop for loop in used if loop not in within], within


def panel_map(
    op: linalg.Generic, operand: int, lanes: int, width: int, streams: int = 1
) -> AffineMap:
    """With several `streams`, successive trips of the last reduction take turns among them."""
    outside, within = _order(op, operand, lanes)
    steps: list[Expr] = [*map(Dim, within)]
    if streams > 1:
        steps = [steps[-1] % streams, *steps[:-1], steps[-1] // streams]
    exprs = [*map(Dim, outside), Dim(lanes) // width, *steps, Dim(lanes) % width]
    return AffineMap.of(len(op.iterators), exprs)


def packed_data(
    op: linalg.Generic, operand: int, lanes: int, width: int, data: NDArray[Any], streams: int
) -> NDArray[Any]:
    """A constant operand's values as panels, the last one padded with zeros."""
    outside, within = _order(op, operand, lanes)
    read = op.maps[operand].positions or ()
    source = data.transpose([read.index(loop) for loop in (*outside, *within, lanes)])
    cut = len(outside)
    if streams > 1:
        source = np.moveaxis(
            source.reshape(*source.shape[:-2], -1, streams, source.shape[-1]), -2, cut
        )
    shape = (*source.shape[:cut], -(-source.shape[-1] // width), *source.shape[cut:-1], width)
    panels = system.allocate(int(np.prod(shape)) * data.itemsize).view(data.dtype).reshape(shape)
    each = np.moveaxis(panels, cut, 0)
    share = max(1, len(each) * system.HUGE_PAGE // max(panels.nbytes, 1))

    def fill(first: int) -> None:
        for number, panel in enumerate(each[first : first + share], first):
            columns = source[..., number * width : (number + 1) * width]
            panel[..., : columns.shape[-1]] = columns
            panel[..., columns.shape[-1] :] = 0

    system.in_parallel(fill, range(0, len(each), share))
    return panels


def pack_input(
    op: linalg.Generic, operand: int, lanes: int, width: int, allocate: Allocate
) -> linalg.Generic:
    """Make `op` read panels, and return the new op that fills them, widening what `op` would."""
    b = Builder.before(op)
    counts, layout = build.trip_counts(b, op), panel_map(op, operand, lanes, width)

    def size(expr: Expr) -> Index:
        if isinstance(expr, Dim):
            return counts[expr.position]
        if expr is layout.results[-1]:
            return width
        return tiles.count(b, size_bound(counts[lanes]) or counts[lanes], width)

    return restage_input(
        op, operand, layout, lambda type: allocate(b, [*map(size, layout.results)], type)
    )


def restage_input(
    op: linalg.Generic, operand: int, layout: AffineMap, allocate: Callable[[Type], AnyValue]
) -> linalg.Generic:
    """Make `op` read a copy of an input, with another map, and return the op that copies."""
    source, element = nests.inputs(op)[operand], op.body.entry.arguments[operand]
    users = element.users
    cast = users[0] if len(users) == 1 and isinstance(users[0], nests.WIDENINGS) else None
    dest = allocate(cast.result.type if cast else element_type(source.value.type))
    read = source.map.positions or ()
    indices = [Dim(read.index(loop)) if loop in read else 0 for loop in range(layout.dims)]

    def body(b: Builder, elements: Sequence[AnyValue]) -> Sequence[AnyValue]:
        return b.add(cast.clone({element: elements[0]})).values if cast else elements[:1]

    written = Access(dest, layout.substitute(indices, len(read)))
    iterators = [linalg.PARALLEL] * len(read)
    copy = build.generic(
        Builder.before(op), [build.whole(source.value)], [written], iterators, body
    )
    operands.set_access(op, operand, Access(copy.results[0], layout))
    if cast:
        cast.replace([element])
    return copy
