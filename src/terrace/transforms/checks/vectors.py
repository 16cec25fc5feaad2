"""Each lane of a vector that touches memory lies inside its buffer, unless it is masked off."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from terrace.analysis.shapes import Extent
from terrace.dialects import arith, vector
from terrace.dialects.mixed import Index, mix
from terrace.ir import AnyValue, Value
from terrace.ir.affine import Dim
from terrace.ir.attributes import DenseElements
from terrace.ir.types import INDEX, MemRefType, ShapedType, VectorType
from terrace.transforms.checks.accesses import span
from terrace.transforms.checks.allocations import root_of
from terrace.transforms.checks.guard import Guard, checks, extents, out_of_bounds
from terrace.transforms.checks.scalars import every_lane
from terrace.transforms.indices import add, metadata, multiply

Gathering = vector.Gather | vector.Scatter | vector.MaskedReading | vector.MaskedWriting


def _spread(scalar: AnyValue, like: AnyValue, g: Guard) -> AnyValue:
    type = like.typed(VectorType).type.with_element(scalar.type)
    return g.b.add(vector.Broadcast(scalar, type)).result


def _constant(type: VectorType, lanes: NDArray[np.int64], g: Guard) -> AnyValue:
    return g.b.add(arith.Constant.of(DenseElements(type, lanes))).result


def _unless_masked(holds: AnyValue, mask: AnyValue, message: str, g: Guard) -> None:
    always = arith.constant(g.b, 1, mask.type)
    g.insist(every_lane(g.b.add(arith.Select(mask, holds, always)).result, g), message)


def _box(
    base: AnyValue,
    indices: Sequence[AnyValue],
    lengths: Mapping[int, int],
    mask: AnyValue | None,
    g: Guard,
    clipped: Sequence[int] = (),
) -> None:
    """A box that starts at `indices` and has `lengths` in some dimensions, in the mask's order.

    In the dimensions `clipped`, the op itself leaves out what lies past the end.
    """
    for dim, index in enumerate(indices):
        extent, message, length = Extent(base, dim), out_of_bounds(base, dim), lengths.get(dim, 1)
        if mask is None:
            if dim in clipped:
                g.at_least(index, 0, message)
            elif length == 1:
                g.inside(index, base, dim)
            else:
                span(g, index, length, 1, extent, message)
            continue
        axis = list(lengths).index(dim) if dim in lengths else None
        start, room = g.form(index), g.form(extent) - g.form(index)
        counts = [g.form(length)]
        if axis is not None and isinstance(mask.owner, vector.CreateMask):
            counts.append(g.form(mask.owner.sizes[axis]))
        has_room = dim in clipped or any(g.ranges.proves(room - count) for count in counts)
        if has_room and g.ranges.proves(start):
            continue
        type = mask.typed(VectorType).type.with_element(INDEX)
        steps = np.zeros(type.shape, np.int64) if axis is None else np.indices(type.shape)[axis]
        if dim in clipped:
            holds = g.compare(_spread(index, mask, g), "sge", _constant(type, -steps, g))
        else:
            lanes = g.compute(arith.AddI, _spread(index, mask, g), _constant(type, steps, g))
            holds = g.compare(lanes, "ult", _spread(g.value(extent), mask, g))
        _unless_masked(holds, mask, message, g)


@checks(vector.TransferRead, vector.TransferWrite)
def transfer(op: vector.TransferRead | vector.TransferWrite, g: Guard) -> None:
    shape = (op.result if isinstance(op, vector.TransferRead) else op.value).type.shape
    results = op.permutation_map.results
    axes = {expr.position: axis for axis, expr in enumerate(results) if isinstance(expr, Dim)}
    lengths = {dim: shape[axes[dim]] for dim in sorted(axes)}
    clipped = [dim for dim, axis in axes.items() if not op.in_bounds[axis]]
    mask = op.parent.mask if isinstance(op.parent, vector.Mask) else op.mask
    _box(op.base, op.indices, lengths, mask, g, clipped)


@checks(vector.Extract, vector.Insert)
def lane(op: vector.Extract | vector.Insert, g: Guard) -> None:
    whole = op.source if isinstance(op, vector.Extract) else op.dest
    for dim, index in enumerate(mix(op.static_position, op.dynamic_position)):
        if isinstance(index, Value):
            g.inside(index, whole, dim)


def names_a_row(base: AnyValue, indices: Sequence[AnyValue], g: Guard) -> list[AnyValue]:
    """What must hold for every index but the last to be inside its dimension."""
    return [
        g.compare(index, "ult", extent)
        for index, extent in zip(indices[:-1], extents(base), strict=False)
        if not g.ranges.proves(g.form(index), g.form(extent) - g.form(index) - 1)
    ]


def place(base: AnyValue, indices: Sequence[AnyValue], g: Guard) -> Index:
    """How many elements into its allocation `base[indices]` lies."""
    found = metadata(g.b, base)
    steps = (multiply(g.b, index, x) for index, x in zip(indices, found.strides, strict=True))
    return add(g.b, found.offset, *steps)


def _run(base: AnyValue, indices: Sequence[AnyValue], g: Guard) -> tuple[Index, Index]:
    """Where consecutive elements start, and how many there is room for in all.

    A row that does not exist has no room. That is no fault yet, since no lane may be wanted.
    """
    start, room = _run_from_row(base, indices, g)
    if holds := names_a_row(base, indices, g):
        room = g.b.add(arith.Select(g.all(*holds), g.value(room), g.value(0))).result
    return start, room


def _run_from_row(base: AnyValue, indices: Sequence[AnyValue], g: Guard) -> tuple[Index, Index]:
    """Elements may run on from one row into the next and out of a view, as they do upstream."""
    type, sizes = base.typed(ShapedType).type, [g.index(extent) for extent in extents(base)]
    if isinstance(type, MemRefType) and indices:
        if type.strided.strides[-1] != 1 and type.layout is not None:
            return indices[-1], sizes[-1]
        if type.layout is not None or root_of(base) is not base:
            first, end = g.allocations.bounds(g.b, base)
            before = multiply(g.b, first, -1)
            return add(g.b, place(base, indices, g), before), add(g.b, end, before)
    start: Index = 0
    for index, size in zip(indices, sizes, strict=True):
        start = add(g.b, multiply(g.b, start, size), index)
    return start, multiply(g.b, *sizes)


def _outside(base: AnyValue) -> str:
    return f"is out of bounds of {base.type}; keep every lane inside it, or mask it off"


def _is_within_row(base: AnyValue, indices: Sequence[AnyValue], length: int, g: Guard) -> bool:
    pairs = list(zip(indices, extents(base), strict=True))
    rooms = [g.form(extent) - g.form(index) - 1 for index, extent in pairs]
    return bool(rooms) and g.ranges.proves(*map(g.form, indices), *rooms, rooms[-1] - (length - 1))


@checks(vector.Load, vector.Store)
def contiguous(op: vector.Load | vector.Store, g: Guard) -> None:
    type, base = (op.result if isinstance(op, vector.Load) else op.value).type, op.base
    if type is base.type.element or type.rank != 1:
        shape = () if type is base.type.element else type.shape
        lengths = dict(zip(reversed(range(base.type.rank)), reversed(shape), strict=False))
        _box(base, op.indices, lengths, None, g)
    else:
        consecutive(base, op.indices, type.size, g)


def consecutive(base: AnyValue, indices: Sequence[AnyValue], count: Index, g: Guard) -> None:
    """`count` elements, from `base[indices]` on."""
    if isinstance(count, int) and _is_within_row(base, indices, count, g):
        return
    (start, total), message = _run(base, indices, g), _outside(base)
    room = g.compute(arith.SubI, total, start)
    fits = g.all(g.compare(start, "ult", total), g.compare(count, "ule", room))
    g.insist(fits if isinstance(count, int) else g.any(g.compare(count, "eq", 0), fits), message)


def _lanes(offsets: AnyValue, op: Gathering, g: Guard) -> None:
    start, total = (_spread(g.value(x), op.mask, g) for x in _run(op.base, op.indices, g))
    holds = g.compare(g.compute(arith.AddI, start, offsets), "ult", total)
    mask = g.all(op.mask, op.parent.mask) if isinstance(op.parent, vector.Mask) else op.mask
    _unless_masked(holds, mask, _outside(op.base), g)


@checks(vector.MaskedReading, vector.MaskedWriting)
def masked(op: vector.MaskedReading | vector.MaskedWriting, g: Guard) -> None:
    type = op.mask.type.with_element(INDEX)
    if type.rank != 1:
        lengths = dict(zip(range(op.base.type.rank)[-type.rank :], type.shape, strict=False))
        _box(op.base, op.indices, lengths, op.mask, g)
    elif _is_within_row(op.base, op.indices, type.size, g):
        return
    elif op.name in (vector.ExpandLoad.name, vector.CompressStore.name):
        ones = g.b.add(arith.IndexCastUI(op.mask, type)).result
        count = g.b.add(vector.Reduction("add", ones, None)).result
        consecutive(op.base, op.indices, count, g)
    else:
        _lanes(g.b.add(vector.Step(type)).result, op, g)


@checks(vector.Gather, vector.Scatter)
def scattered(op: vector.Gather | vector.Scatter, g: Guard) -> None:
    offsets = op.index_vector
    if offsets.type.element is not INDEX:
        offsets = g.b.add(arith.IndexCast(offsets, offsets.type.with_element(INDEX))).result
    _lanes(offsets, op, g)
