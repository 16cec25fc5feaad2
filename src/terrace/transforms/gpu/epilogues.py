"""Running the members round a contraction on a warp group's sums, a block of them at a time."""

from collections.abc import Sequence

from terrace.analysis import nests
from terrace.dialects import arith, linalg, vector
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder, Effects, Operation, Trait
from terrace.ir.attributes import UNIT
from terrace.ir.types import INDEX, MemRefType, VectorType
from terrace.transforms.gpu import marks, warpgroups
from terrace.transforms.gpu.members import Member, Place, axis_sizes
from terrace.transforms.indices import apply


def obstacle(members: Sequence[Member], product: Member, loops: Sequence[int]) -> str | None:
    """Why `Epilogue` cannot run these on vectors along `loops`, if it cannot."""
    for member in members:
        for place in member.outputs if member is product else member.places:
            if any(place.uses(loop) and warpgroups.dim_of(place, loop) is None for loop in loops):
                return "an op that is fused with it gathers its operands"
        for op in member.op.walk()[1:-1]:
            plain = Trait.ELEMENTWISE in op.traits and op.all_effects() is Effects.PURE
            if not (plain or isinstance(op, arith.Constant | linalg.LoopIndex)) or not all(
                nests.is_number(value.type) for value in op.values
            ):
                return f"'{op.name}' is fused with it, and cannot run on whole tiles"
    return None


class Epilogue:
    """The points from `corner` on, along two `loops`. What is the same in all stays a scalar."""

    def __init__(
        self, b: Builder, corner: Sequence[Index], loops: Sequence[int], shape: tuple[int, int]
    ) -> None:
        self._b, self._corner, self._loops, self._shape = b, corner, loops, shape
        self._written: dict[Place, AnyValue] = {}
        self._read: dict[Place, AnyValue] = {}

    def run(
        self, members: Sequence[Member], product: Member, sums: AnyValue, thread: AnyValue
    ) -> None:
        for member in members:
            if member is not product:
                self._map(member)
                continue
            start = self._load(place := member.outputs[0])
            is_zero = getattr(arith.constant_value(start), "value", None) == 0
            added = sums if is_zero else self._b.add(arith.AddF(self._whole(start), sums)).result
            self._written[place] = added
        if any(place in self._read for place in self._written):
            # Each thread of the group reads and writes all of it, as far as the IR says.
            warpgroups.group_barrier(self._b, thread)
        for place, value in self._written.items():
            whole = self._whole(value)
            op = warpgroups.write_ragged(self._b, whole, place.value, *self._place(place))
            self._mark_pairs(op, place, members)
            if not warpgroups.obstacle(place, *self._loops):
                op.attributes[marks.TILE] = UNIT
        for place, value in self._read.items():
            assert value.producer
            self._mark_pairs(value.producer, place, members)

    def _mark_pairs(self, op: Operation, place: Place, members: Sequence[Member]) -> None:
        along = self._loops[1]
        if place.is_aligned(along, 2) and place.divides(along, axis_sizes(members)[along], 2):
            op.attributes[marks.ALIGNED] = UNIT

    def _place(self, place: Place) -> tuple[list[Index], list[int | None]]:
        indices = [apply(self._b, each, self._corner) for each in place.subscripts]
        return indices, [warpgroups.dim_of(place, loop) for loop in self._loops]

    def _load(self, place: Place) -> AnyValue:
        if not isinstance(place.value.type, MemRefType):
            return place.value
        if place not in self._written and place not in self._read:
            op = warpgroups.read_ragged(self._b, place.value, *self._place(place), self._shape)
            self._read[place] = op.result
        return self._written.get(place) or self._read[place]

    def _whole(self, value: AnyValue) -> AnyValue:
        if isinstance(value.type, VectorType):
            return value
        return self._b.add(vector.Broadcast(value, VectorType(self._shape, value.type))).result

    def _map(self, member: Member) -> None:
        body = member.op.body.entry
        pairs = zip(body.arguments, member.places, strict=True)
        known = {argument: self._load(place) for argument, place in pairs if argument.uses}
        for op in list(body)[:-1]:
            if isinstance(op, linalg.LoopIndex):
                known[op.result] = self._index(member.loops.index(op.dim))
                continue
            given = {value: known.get(value, value) for value in op.operands}
            varies = any(isinstance(value.type, VectorType) for value in given.values())
            new = op.clone({x: self._whole(y) for x, y in given.items()} if varies else given)
            for old, value in zip(op.values, self._b.add(new).values, strict=True):
                value.retype(VectorType(self._shape, old.type) if varies else old.type)
                known[old] = value
        for place, value in zip(member.outputs, body.terminator.operands, strict=True):
            self._written[place] = known.get(value, value)

    def _index(self, loop: int) -> AnyValue:
        b, start = self._b, arith.as_value(self._b, self._corner[loop])
        if loop not in self._loops:
            return start
        shape = tuple(
            n if each == loop else 1 for n, each in zip(self._shape, self._loops, strict=True)
        )
        steps = b.add(vector.Step(VectorType((max(shape),), INDEX))).result
        steps = b.add(vector.ShapeCast(steps, VectorType(shape, INDEX))).result
        steps = b.add(vector.Broadcast(steps, VectorType(self._shape, INDEX))).result
        return b.add(arith.AddI(self._whole(start), steps)).result
