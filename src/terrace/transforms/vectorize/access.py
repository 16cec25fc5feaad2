"""Reading and writing one register tile of a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from terrace.analysis.nests import Access
from terrace.dialects import arith, tensor, vector
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import AffineMap, Dim, Expr
from terrace.ir.types import I1, RankedTensorType, Type, VectorType, element_type
from terrace.transforms.indices import add, apply
from terrace.transforms.schedule.registers import NO_LOOP, RegisterTile, step_along


class Spread(NamedTuple):
    """A body's scalar over a tile: a scalar, or a vector that has the dimensions it varies in."""

    value: AnyValue
    by_row: bool = False
    by_lane: bool = False


@dataclass(frozen=True)
class Place:
    """One tile of a nest: where each loop stands, and how many trips the tile covers there."""

    plan: RegisterTile
    starts: tuple[Index, ...]
    height: int = 1
    width: int = 1
    active: Index | None = None
    """How many of the lanes count, if not all."""

    def at(self, loop: int, start: Index, extent: int, active: Index | None = None) -> "Place":
        moved = replace(self, starts=(*self.starts[:loop], start, *self.starts[loop + 1 :]))
        if loop == self.plan.lanes:
            return replace(moved, width=extent, active=active)
        return replace(moved, height=extent) if loop == self.plan.rows else moved

    @property
    def rows(self) -> int:
        return self.plan.rows if self.height > 1 else NO_LOOP

    @property
    def lanes(self) -> int:
        return self.plan.lanes if self.width > 1 else NO_LOOP

    def type(self, element: Type, by_row: bool, by_lane: bool) -> Type:
        width = self.width if by_lane else 1
        if by_row:
            return VectorType((self.height, width), element)
        return VectorType((width,), element) if by_lane else element

    def stretch(self, b: Builder, x: Spread, by_row: bool, by_lane: bool) -> AnyValue:
        wanted = self.type(element_type(x.value.type), by_row, by_lane)
        return (
            x.value if wanted is x.value.type else b.add(vector.Broadcast(x.value, wanted)).result
        )

    def whole(self, b: Builder, x: Spread) -> Spread:
        """`x` with a value of its own at every point of the tile."""
        by_row, by_lane = self.height > 1, self.width > 1
        return Spread(self.stretch(b, x, by_row, by_lane), by_row, by_lane)

    def mask(self, b: Builder, loops: Sequence[int]) -> AnyValue | None:
        """The mask for a vector whose dimensions are these loops."""
        if self.active is None or self.lanes not in loops:
            return None
        shape = [self.width if loop == self.lanes else self.height for loop in loops]
        sizes = [self.active if loop == self.lanes else self.height for loop in loops]
        bounds = [arith.as_value(b, size) for size in sizes]
        return b.add(vector.CreateMask(bounds, VectorType(tuple(shape), I1))).result


def moving_dim(access: Access, loop: int, extent: int) -> tuple[int, int] | None:
    """The dimension that a loop walks and its step there, if it walks just one, and evenly."""
    steps = [step_along(expr, loop, extent) for expr in access.map.results]
    moving = [(dim, step) for dim, step in enumerate(steps) if step != 0]
    return (moving[0][0], moving[0][1]) if len(moving) == 1 and moving[0][1] is not None else None


def _indices(b: Builder, exprs: Sequence[Expr], starts: Sequence[Index]) -> list[AnyValue]:
    return [arith.as_value(b, apply(b, expr, starts)) for expr in exprs]


def _walked(access: Access, place: Place) -> dict[int, int] | None:
    """For a tile that is a box of the tensor, the loop that walks each of its dimensions."""
    walked: dict[int, int] = {}
    for loop in (loop for loop in (place.rows, place.lanes) if loop in access.map.used_dims):
        found = moving_dim(access, loop, place.plan.extent(loop))
        if not found or found[1] != 1 or found[0] in walked:
            return None
        walked[found[0]] = loop
    return dict(sorted(walked.items()))


def transfer_read(
    b: Builder,
    source: AnyValue,
    indices: Sequence[AnyValue],
    dims: Sequence[Expr | int],
    shape: Sequence[int],
    mask: AnyValue | None = None,
) -> AnyValue:
    type = source.typed(RankedTensorType).type
    padding, order = arith.constant(b, 0, type.element), AffineMap.of(type.rank, dims)
    result = VectorType(tuple(shape), type.element)
    inside = (True,) * len(shape)
    return b.add(vector.TransferRead(source, indices, padding, mask, order, inside, result)).result


def _transposed(b: Builder, value: AnyValue) -> AnyValue:
    type = value.typed(VectorType).type
    return b.add(vector.Transpose(value, (1, 0), type.with_shape(type.shape[::-1]))).result


def reversed_lanes(b: Builder, row: AnyValue) -> AnyValue:
    type = row.typed(VectorType).type
    return b.add(vector.Shuffle(row, row, tuple(reversed(range(type.size))), type)).result


def read(b: Builder, access: Access, place: Place) -> Spread:
    source, exprs = access.value, access.map.results
    if not isinstance(source.type, RankedTensorType):
        return Spread(source)
    by_row, by_lane = place.rows in access.map.used_dims, place.lanes in access.map.used_dims
    walked = _walked(access, place)
    if walked is None:
        return Spread(_read_scattered(b, access, place, by_row, by_lane), by_row, by_lane)
    indices = _indices(b, exprs, place.starts)
    if not walked:
        return Spread(b.add(tensor.Extract(source, indices)).result)
    loops, dims = list(walked.values()), list[Expr | int](map(Dim, walked))
    shape = [place.width if loop == place.lanes else place.height for loop in loops]
    if not by_lane:  # A column, so that each of its elements is a scalar to broadcast.
        dims, shape = [*dims, 0], [*shape, 1]
    value = transfer_read(b, source, indices, dims, shape, place.mask(b, loops))
    turned = loops == [place.lanes, place.rows]
    return Spread(_transposed(b, value) if turned else value, by_row, by_lane)


def _step_in_row(access: Access, plan: RegisterTile) -> int | None:
    """How far apart the lanes lie, if they are all in one row of the tensor."""
    found = moving_dim(access, plan.lanes, plan.width)
    return found[1] if found and found[0] == len(access.map.results) - 1 else None


def takes_mask(access: Access, plan: RegisterTile) -> bool:
    """Whether some of a tile's lanes can be read without the others."""
    whole = Place(plan, (), plan.height, plan.width)
    is_uniform = plan.lanes not in access.map.used_dims
    return is_uniform or _walked(access, whole) is not None or _step_in_row(access, plan) in (1, 2)


def _read_scattered(
    b: Builder, access: Access, place: Place, by_row: bool, by_lane: bool
) -> AnyValue:
    exprs, width = access.map.results, place.width
    type = place.type(element_type(access.value.type), by_row, by_lane)
    step = _step_in_row(access, place.plan) if by_lane else None

    def shifted(row: int, lane: int) -> list[AnyValue]:
        moves = {place.rows: row, place.lanes: lane}
        loops = [Dim(loop) + moves.get(loop, 0) for loop in range(access.map.dims)]
        return _indices(b, [expr.substitute(loops) for expr in exprs], place.starts)

    if by_row and step in (-1, 1, 2):
        tile = arith.constant(b, 0, type)
        for row in range(place.height):
            one = read(b, access, place.at(place.rows, add(b, place.starts[place.rows], row), 1))
            tile = b.add(vector.Insert(one.value, tile, [], (row,))).result
        return tile
    if step == 2:
        return _read_every_second(b, access, place)
    assert place.active is None or not by_lane, "see `takes_mask`"
    if step == -1:
        first = shifted(0, width - 1)
        return reversed_lanes(
            b, transfer_read(b, access.value, first, [Dim(len(first) - 1)], [width])
        )
    elements = [
        b.add(tensor.Extract(access.value, shifted(row, lane))).result
        for row in range(place.height if by_row else 1)
        for lane in range(width if by_lane else 1)
    ]
    return b.add(vector.FromElements(elements, type)).result


def _read_every_second(b: Builder, access: Access, place: Place) -> AnyValue:
    """Two reads that overlap by one element, so that neither passes the last one needed."""
    (*outer, last), width = access.map.results, place.width

    def half(shift: int) -> AnyValue:
        start = _indices(b, [*outer, last + shift], place.starts)
        active = place.active and apply(b, Dim(0) * 2 - 1 - shift, [place.active])
        mask = replace(place, active=active).mask(b, [place.lanes])
        return transfer_read(b, access.value, start, [Dim(len(outer))], [width], mask)

    low, high = half(0), half(width - 1)
    picks = tuple(i if i < width else i + 1 for i in range(0, 2 * width, 2))
    return b.add(vector.Shuffle(low, high, picks, low.type)).result


def write(b: Builder, x: Spread, dest: Access, place: Place) -> AnyValue:
    """Store a whole tile, and return the new tensor."""
    indices, walked = _indices(b, dest.map.results, place.starts), _walked(dest, place)
    assert walked is not None, "a regular op's outputs are written in boxes"
    if not walked:
        return b.add(tensor.Insert(x.value, dest.value, indices)).result
    value, loops = place.whole(b, x).value, list(walked.values())
    if loops == [place.rows]:
        column = VectorType((place.height,), element_type(value.type))
        value = b.add(vector.ShapeCast(value, column)).result
    elif loops == [place.lanes, place.rows]:
        value = _transposed(b, value)
    order, inside = AffineMap.selecting(len(indices), walked), (True,) * len(loops)
    mask = place.mask(b, loops)
    op = vector.TransferWrite(value, dest.value, indices, mask, order, inside, dest.value.type)
    return b.add(op).values[0]
