"""Running a scalar body at many points at once.

Each scalar of the body becomes an array with one element for each point, or one that broadcasts
to that. This gives the same results as a loop if the body holds only the ops named here.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from terrace.dialects import affine, arith, cf, index, linalg, memref, scf, tensor
from terrace.interpreter.machine import Frame
from terrace.interpreter.values import Grid, Shape, broadcast, take, undefined
from terrace.ir import Operation, Region, Trait
from terrace.ir.types import FloatType, IndexType, IntegerType, Type

_SCALAR = FloatType | IndexType | IntegerType
_PER_LANE = (
    arith.Constant,
    index.Binary,
    index.Cast,
    index.Cmp,
    index.Constant,
    affine.Mapping,
    affine.Load,
    linalg.LoopIndex,
    cf.Assert,
    tensor.Extract,
    memref.Load,
)


def works_on_lanes(op: Operation) -> bool:
    if not all(isinstance(value.type, _SCALAR) for value in op.values):
        return False
    if isinstance(op, tensor.Dim | memref.Dim):
        return isinstance(op.index.owner, arith.Constant)
    if isinstance(op, scf.If):
        return all(runs_on_lanes(region) for region in op.regions if region.blocks)
    if Trait.TERMINATOR in op.traits:
        return not op.successors and all(isinstance(v.type, _SCALAR) for v in op.operands)
    return Trait.ELEMENTWISE in op.traits or isinstance(op, _PER_LANE)


def runs_on_lanes(body: Region) -> bool:
    return all(map(works_on_lanes, body.entry))


def lane_indices(shape: Sequence[int]) -> tuple[Any, ...]:
    """For each dimension its indices, along an axis of their own."""
    return np.ix_(*(np.arange(size, dtype=np.int64) for size in shape))


def tabulate(frame: Frame, op: Operation, shape: Shape, element: Type, wanted: Any = None) -> Any:
    """What the op's region yields for each index, or for those where `wanted` is true."""
    body, blank = op.regions[0], undefined(shape, element, op)
    if 0 in shape or (wanted is not None and not wanted.any()):
        return blank
    if runs_on_lanes(body) and wanted is None:
        return broadcast(frame.run(body, lane_indices(shape))[0], shape)
    grid = Grid(blank)
    indices = np.argwhere(np.ones(shape, np.bool_) if wanted is None else wanted)
    for point in [tuple(indices.T)] if runs_on_lanes(body) else map(tuple, indices):
        grid[point] = frame.run(body, point)[0]
    return grid.value()


def branch_on_lanes(frame: Frame, op: scf.If, condition: Any) -> list[Any]:
    """Run each region on the lanes that take it, and on no other: the rest might trap there."""
    captures = op.captures()
    varying = {v: frame.values[v] for v in captures if isinstance(v.type, _SCALAR)}
    shape = np.broadcast_shapes(condition.shape, *(value.shape for value in varying.values()))
    taken = np.broadcast_to(np.asarray(condition), shape)
    results = [Grid(undefined(shape, value.type, op)) for value in op.values]
    for region, chosen in zip(op.regions, (taken, ~taken), strict=True):
        if region.blocks and chosen.any():
            picked = {
                k: take(broadcast(v, shape), chosen) if v.shape else v for k, v in varying.items()
            }
            inner = Frame(frame.machine, frame.thread)
            inner.values.update(
                (value, picked.get(value, frame.values[value])) for value in captures
            )
            for result, value in zip(results, inner.run(region), strict=True):
                result[chosen] = value
    return [result.value() for result in results]
