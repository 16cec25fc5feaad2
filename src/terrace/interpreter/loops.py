"""Running many trips of a scalar loop at once, where that cannot change a result.

    scf.for %i = ... { ... memref.store %x, %m[%j, %i] ... }

If every access to a buffer that the loop writes has the induction variable at one same place,
different trips touch different elements. The variable then becomes an array along an axis of its
own, and the loops inside may do the same along theirs.
"""

import numpy as np

from terrace.dialects import affine, arith, memref, scf
from terrace.interpreter.lanes import works_on_lanes
from terrace.interpreter.machine import Frame
from terrace.interpreter.memory import Buffer
from terrace.ir import AnyValue, Operation
from terrace.ir.affine import Dim
from terrace.ir.types import INDEX, ShapedType

Loop = scf.For | affine.For
_STORES = memref.Store | affine.Store
_ACCESSES = _STORES | memref.Load | affine.Load
_MOST_LANES = 1 << 18
_FEWEST_TRIPS = 4


def _places(access: _ACCESSES, variable: AnyValue) -> set[int]:
    """The dimensions whose index is just this variable."""
    if isinstance(access, memref.Load | memref.Store):
        return {dim for dim, index in enumerate(access.indices) if index is variable}
    results = enumerate(access.map.results)
    return {d for d, e in results if isinstance(e, Dim) and access.inputs[e.position] is variable}


def _height(op: Operation, outermost: Loop) -> int | None:
    """How deep loops nest from this op down, or None if something in it cannot run on lanes."""
    if isinstance(op, _STORES):
        return None if isinstance(op.value.type, ShapedType) else 0
    if not isinstance(op, Loop):
        return 0 if works_on_lanes(op) else None
    bounds = op.operands[: len(op.slots) - len(op.inits)]
    if any(outermost.defines(b) and not isinstance(b.owner, arith.Constant) for b in bounds):
        return None
    deepest = 0
    for inner in op.body.entry:
        if (height := _height(inner, outermost)) is None:
            return None
        deepest = max(deepest, height)
    return deepest + 1


class Trips:
    """Runs the trips of one loop in arrays, if they are independent."""

    def __init__(self, loop: Loop) -> None:
        self.body = loop.body
        variable = loop.body.entry.arguments[0]
        self.height = None if loop.inits or variable.type is not INDEX else _height(loop, loop)
        accesses = [op for op in loop.walk() if isinstance(op, _ACCESSES)] if self.height else []
        self.touched = list(dict.fromkeys(op.memref for op in accesses))
        self.written = list(dict.fromkeys(op.memref for op in accesses if isinstance(op, _STORES)))
        for buffer in self.written:
            first, *others = (_places(op, variable) for op in accesses if op.memref is buffer)
            if not first.intersection(*others):
                self.height = None

    def _overlap(self, frame: Frame) -> bool:
        buffers: dict[AnyValue, Buffer] = {value: frame.values[value] for value in self.touched}
        return any(
            buffers[written].overlaps_itself() if other is written else buffers[written].overlaps(b)
            for written in self.written
            for other, b in buffers.items()
        )

    def run_together(self, frame: Frame, trips: range) -> bool:
        """Run all trips, as many at once as the loops outside leave room for; or else none."""
        if not self.height or not trips[_FEWEST_TRIPS - 1 :] or self._overlap(frame):
            return False
        outer = frame.lanes
        count = max(_MOST_LANES // outer, 1)
        while part := trips[:count]:
            trips, frame.lanes = trips[count:], outer * len(part)
            indices = np.arange(len(part), dtype=np.int64) * part.step + part.start
            frame.run(self.body, [indices.reshape(-1, *[1] * (self.height - 1))])
        frame.lanes = outer
        return True
