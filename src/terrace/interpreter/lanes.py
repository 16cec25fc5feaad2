"""Running a scalar body at many points at once.

Each scalar of the body becomes an array with one element for each point, or one that broadcasts
to that. This gives the same results as a loop if the body holds only the ops named here.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from terrace.dialects import affine, arith, cf, linalg, memref, tensor
from terrace.interpreter.machine import Frame
from terrace.interpreter.values import Grid, Shape, broadcast, undefined
from terrace.ir import Operation, Region, Trait
from terrace.ir.types import FloatType, IndexType, IntegerType, Type

_SCALAR = FloatType | IndexType | IntegerType
_PER_LANE = arith.Constant, affine.Mapping, linalg.LoopIndex, cf.Assert, tensor.Extract, memref.Load


def _works_on_lanes(op: Operation) -> bool:
    if not all(isinstance(value.type, _SCALAR) for value in op.values):
        return False
    if isinstance(op, tensor.Dim | memref.Dim):
        return isinstance(op.index.owner, arith.Constant) or op.index.block is not op.block
    if Trait.TERMINATOR in op.traits:
        return not op.successors and all(isinstance(v.type, _SCALAR) for v in op.operands)
    return Trait.ELEMENTWISE in op.traits or isinstance(op, _PER_LANE)


def runs_on_lanes(body: Region) -> bool:
    return all(map(_works_on_lanes, body.entry))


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
    for index in [tuple(indices.T)] if runs_on_lanes(body) else map(tuple, indices):
        grid[index] = frame.run(body, index)[0]
    return grid.value()
