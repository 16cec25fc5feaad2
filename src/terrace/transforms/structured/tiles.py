"""Restricting a generic op to a box of its loops."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from terrace.analysis import nests
from terrace.analysis.nests import Access
from terrace.analysis.parts import size_bound
from terrace.dialects import affine, linalg, tensor
from terrace.dialects.mixed import Index, Slice, dynamic_part
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import AffineMap, Binary, Dim, Expr
from terrace.ir.types import Type
from terrace.transforms.indices import add, apply, size_of
from terrace.transforms.structured import build

_LARGEST_SCRATCH = 1 << 22
"""In elements."""


class Span(NamedTuple):
    """Some consecutive trips of a loop."""

    start: Index
    size: Index


Box = Mapping[int, Span]
"""The loops that are cut. Each is in `nests.granules`, and starts at a multiple of its granule."""


def count(b: Builder, total: Index, tile: int) -> Index:
    """How many tiles cover `total` trips."""
    return apply(b, (Dim(0) + tile - 1) // tile, [total])


def span(b: Builder, start: Expr, index: AnyValue, tile: int, total: Index) -> Span:
    """The tile that starts at `start`, an expression of `index`; the last may be ragged."""
    offset = apply(b, start, [index])
    if tile == 1 or (isinstance(total, int) and total % tile == 0):
        return Span(offset, tile)
    left = (total if isinstance(total, int) else Dim(1)) - start
    values = dynamic_part([index, total])
    return Span(offset, b.add(affine.Min(AffineMap.of(len(values), [tile, left]), values)).result)


def first_strips(b: Builder, wanted: AnyValue, step: int, total: Index) -> Index:
    """The trips in as many strips of `step` as hold the first `wanted`, but `total` at most."""
    bounds = [total if isinstance(total, int) else Dim(1), (Dim(0) + step - 1) // step * step]
    values = dynamic_part([wanted, total])
    return b.add(affine.Min(AffineMap.of(len(values), bounds), values)).result


def footprint(b: Builder, access: Access, box: Box) -> Slice:
    """The part of an operand that the box touches, laid so that its map holds unchanged."""
    starts = [box[loop].start if loop in box else 0 for loop in range(access.map.dims)]
    offsets, sizes = list[Index](), list[Index]()
    for dim, expr in enumerate(access.map.results):
        block = nests.blocking(expr)
        within_block = block and isinstance(expr, Binary) and expr.operator == "mod"
        if within_block or not expr.dims & box.keys():
            offsets.append(0)
            sizes.append(size_of(b, access.value, dim))
            continue
        offsets.append(apply(b, expr - expr.linear.constant, starts))
        if isinstance(expr, Dim):
            sizes.append(box[expr.position].size)
        elif block:
            sizes.append(count(b, box[block[0]].size, block[1]))
        else:  # A window gives no loop its trip count, so it may as well reach to the end.
            whole = size_of(b, access.value, dim)
            sizes.append(apply(b, Dim(0) - Dim(1), [whole, offsets[-1]]))
    return Slice.dense(offsets, sizes)


def part_of(b: Builder, access: Access, box: Box) -> AnyValue:
    if not access.map.used_dims & box.keys():
        return access.value
    return b.add(tensor.ExtractSlice.of(access.value, footprint(b, access, box))).result


def panel_scratch(b: Builder, sizes: Sequence[Index], element: Type) -> AnyValue:
    """Room for panels, which are written side by side, and so must not share their cache sets."""
    rows = size_bound(sizes[-2])
    return scratch(b, sizes, element, spare_row=rows is not None and rows % 16 == 0)


def scratch(b: Builder, sizes: Sequence[Index], element: Type, spare_row: bool = False) -> AnyValue:
    """An empty tensor. Where its sizes have bounds it is part of a static one, which is free."""
    bounds = [size_bound(size) or size for size in sizes]
    if math.prod(bound for bound in bounds if isinstance(bound, int)) > _LARGEST_SCRATCH:
        bounds = list(sizes)  # The tiles of several dynamic loops are seldom all full.
    elif spare_row:
        bounds[-2] = add(b, bounds[-2], 1)
    whole = build.empty(b, bounds, element)
    if bounds == list(sizes):
        return whole
    return b.add(tensor.ExtractSlice.of(whole, Slice.dense([0] * len(sizes), sizes))).result


def restricted(
    b: Builder, op: linalg.Generic, box: Box, values: Sequence[AnyValue]
) -> linalg.Generic:
    """A copy of `op` that runs the box alone. `values` are the operands' parts."""
    loops, body = range(len(op.iterators)), op.body.clone({})
    starts = [box[loop].start if loop in box else 0 for loop in loops]
    build.replace_indices(body, [Dim(loop) + Dim(len(loops) + loop) for loop in loops], starts)
    parts = list(map(Access, values, op.maps))
    new = build.generic(b, parts[: len(op.inputs)], parts[len(op.inputs) :], op.iterators, body)
    new.location = op.location
    return new
