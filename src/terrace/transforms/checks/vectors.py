"""Each lane of a vector that touches memory lies inside its buffer, unless it is masked off."""

from collections.abc import Mapping, Sequence

import numpy as np

from terrace.analysis.shapes import Extent
from terrace.dialects import arith, vector
from terrace.dialects.mixed import mix
from terrace.ir import AnyValue, Value
from terrace.ir.affine import Dim
from terrace.ir.attributes import DenseElements
from terrace.ir.types import INDEX, VectorType
from terrace.transforms.checks.accesses import span
from terrace.transforms.checks.guard import Guard, checks, out_of_bounds
from terrace.transforms.checks.scalars import every_lane


def _spread(scalar: AnyValue, like: AnyValue, g: Guard) -> AnyValue:
    type = like.typed(VectorType).type.with_element(scalar.type)
    return g.b.add(vector.Broadcast(scalar, type)).result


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
        lanes = g.b.add(arith.Constant.of(DenseElements(type, steps))).result
        lanes = g.compute(arith.AddI, _spread(index, mask, g), lanes)
        if dim in clipped:
            holds = g.compare(lanes, "sge", 0)
        else:
            holds = g.compare(lanes, "ult", _spread(g.value(extent), mask, g))
        _unless_masked(holds, mask, message, g)


@checks(vector.TransferRead, vector.TransferWrite)
def transfer(op: vector.TransferRead | vector.TransferWrite, g: Guard) -> None:
    shape = (op.result if isinstance(op, vector.TransferRead) else op.value).type.shape
    results = op.permutation_map.results
    axes = {expr.position: axis for axis, expr in enumerate(results) if isinstance(expr, Dim)}
    lengths = {dim: shape[axes[dim]] for dim in sorted(axes)}
    clipped = [dim for dim, axis in axes.items() if not op.in_bounds[axis]]
    _box(op.base, op.indices, lengths, op.mask, g, clipped)


@checks(vector.Extract, vector.Insert)
def lane(op: vector.Extract | vector.Insert, g: Guard) -> None:
    whole = op.source if isinstance(op, vector.Extract) else op.dest
    for dim, index in enumerate(mix(op.static_position, op.dynamic_position)):
        if isinstance(index, Value):
            g.inside(index, whole, dim)
