"""Running members at a few neighbouring points of their loops, in one thread.

What a member writes stays in registers for the later ones, and reaches memory once, at the end.
"""

from collections.abc import Sequence
from typing import NamedTuple

from terrace.dialects import arith, linalg, memref, vector
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder, Effects, Operation
from terrace.ir.affine import AffineMap
from terrace.ir.attributes import UNIT
from terrace.ir.types import MemRefType, VectorType, element_type
from terrace.transforms.gpu.build import guarded
from terrace.transforms.gpu.marks import ALIGNED, WIDEST_ACCESS
from terrace.transforms.gpu.members import Member, Place, places_of
from terrace.transforms.indices import add, apply

_UNSAFE = Effects.PARTIAL | Effects.FAULT | Effects.READ


class Run(NamedTuple):
    """`width` trips of one loop, which start at a multiple of `width`."""

    loop: int = -1
    width: int = 1


def widest_run(places: Sequence[Place], loop: int, size: int, most: int = 8) -> Run:
    """The longest that divides the loop, and is one access of at most 16 bytes to some place."""
    for width in 16, 8, 4, 2:
        fitting = (place for place in places if width * place.bytes <= WIDEST_ACCESS)
        divides = width <= most and any(place.divides(loop, size, width) for place in places)
        if divides and any(place.is_aligned(loop, width) for place in fitting):
            return Run(loop, width)
    return Run()


def run_for(members: Sequence[Member], loop: int, size: int, most: int) -> Run:
    return widest_run(list(places_of(members)), loop, size, most)


def read(
    b: Builder,
    base: AnyValue,
    indices: Sequence[Index],
    shape: Sequence[int],
    mask: AnyValue | None = None,
    turned: bool = False,
) -> vector.TransferRead:
    """An aligned transfer along the last dimensions, which `turned` swaps."""
    element, rank = element_type(base.type), len(indices)
    dims = range(rank - len(shape), rank)
    op = vector.TransferRead(
        base,
        [arith.as_value(b, each) for each in indices],
        arith.constant(b, 0, element),
        mask,
        AffineMap.selecting(rank, reversed(dims) if turned else dims),
        (True,) * len(shape),
        VectorType(tuple(shape), element),
    )
    op.attributes[ALIGNED] = UNIT
    return b.add(op)


def write(b: Builder, value: AnyValue, base: AnyValue, indices: Sequence[Index]) -> Operation:
    """An aligned transfer along the last dimensions."""
    rank, at = value.typed(VectorType).type.rank, [arith.as_value(b, each) for each in indices]
    map = AffineMap.selecting(len(at), range(len(at) - rank, len(at)))
    op = vector.TransferWrite(value, base, at, None, map, (True,) * rank, None)
    op.attributes[ALIGNED] = UNIT
    return b.add(op)


def elements(b: Builder, value: AnyValue, *row: int) -> list[AnyValue]:
    """Those of a vector, or of one of its rows."""
    type = value.typed(VectorType).type
    picks = (vector.Extract(value, (), (*row, i), type.element) for i in range(type.shape[-1]))
    return [b.add(pick).result for pick in picks]


class Lanes:
    """A run of points that starts at `indices`. Unless `guard` holds, nothing touches memory."""

    def __init__(
        self,
        b: Builder,
        indices: Sequence[Index],
        run: Run,
        guard: AnyValue | None = None,
        outer: "Lanes | None" = None,
    ) -> None:
        self.b, self.indices, self.run, self.guard, self.outer = b, indices, run, guard, outer
        self.loaded: set[AnyValue] = outer.loaded if outer else set()
        """The buffers that were read from memory."""
        self.pending: dict[Place, Sequence[AnyValue]] = {}
        self._known: dict[Place, Sequence[AnyValue]] = {}

    def _point(self, b: Builder, lane: int) -> list[Index]:
        along = self.run.loop
        return [add(b, x, lane) if i == along else x for i, x in enumerate(self.indices)]

    def _subscripts(self, b: Builder, place: Place, lane: int) -> list[AnyValue]:
        point = self._point(b, lane)
        return [arith.as_value(b, apply(b, each, point)) for each in place.subscripts]

    def _is_wide(self, place: Place) -> bool:
        return self.run.width > 1 and place.is_aligned(*self.run)

    def load(self, place: Place) -> Sequence[AnyValue]:
        """One element for each lane."""
        width = self.run.width
        if not isinstance(place.value.type, MemRefType):
            return [place.value] * width
        if self.outer and place in self.outer.pending:
            return [*self.outer.pending[place]] * (width // self.outer.run.width)

        def fetch(b: Builder) -> Sequence[AnyValue]:
            if self._is_wide(place):
                return elements(
                    b, read(b, place.value, self._subscripts(b, place, 0), [width]).result
                )
            lanes = range(width if place.uses(self.run.loop) else 1)
            return [
                b.add(memref.Load(place.value, self._subscripts(b, place, i))).result for i in lanes
            ]

        if place not in self._known:
            found = guarded(self.b, self.guard, fetch)
            self._known[place] = [*found] * (width // len(found))
            self.loaded.add(place.value)
        return self._known[place]

    def store(self, place: Place, values: Sequence[AnyValue]) -> None:
        self.pending[place] = self._known[place] = values

    def flush(self, guard: AnyValue | None) -> None:
        def put(b: Builder) -> None:
            for place, values in self.pending.items():
                if self._is_wide(place):
                    type = VectorType((len(values),), place.element)
                    whole = b.add(vector.FromElements(values, type)).result
                    write(b, whole, place.value, self._subscripts(b, place, 0))
                    continue
                for lane, value in enumerate(values):
                    b.add(memref.Store(value, place.value, self._subscripts(b, place, lane)))

        if self.pending:
            guarded(self.b, guard, put)

    def starts(self, member: Member) -> list[list[AnyValue | None]]:
        """For each lane, what the outputs hold so far. One that the body ignores is not loaded."""
        arguments = member.op.body.entry.arguments[len(member.inputs) :]
        columns = [
            self.load(place) if argument.uses else [None] * self.run.width
            for place, argument in zip(member.outputs, arguments, strict=True)
        ]
        return [list(row) for row in zip(*columns, strict=True)]

    def step(
        self, member: Member, lane: int, olds: Sequence[AnyValue | None]
    ) -> Sequence[AnyValue]:
        """What the body yields in one lane. A reduction that is guarded off yields `olds`."""
        block = member.op.body.entry
        used = zip(block.arguments, member.inputs, strict=False)
        given = {argument: self.load(place)[lane] for argument, place in used if argument.uses}
        outputs = zip(block.arguments[len(member.inputs) :], olds, strict=True)
        given |= {argument: old for argument, old in outputs if old}

        def body(b: Builder) -> Sequence[AnyValue]:
            indices = member.op.find(linalg.LoopIndex)
            point = self._point(b, lane) if indices else []
            at = [arith.as_value(b, point[member.loops.index(each.dim)]) for each in indices]
            b.copy((op for op in block if op is not block.last), given)
            for each, value in zip(indices, at, strict=True):
                copy = given[each.result].producer
                assert copy
                copy.replace([value])
                given[each.result] = value
            return [given.get(value, value) for value in block.terminator.operands]

        harmless = not member.reduces and all(not op.all_effects() & _UNSAFE for op in block)
        return guarded(self.b, None if harmless else self.guard, body, olds)

    def finish(self, member: Member, rows: Sequence[Sequence[AnyValue]]) -> None:
        """`rows` has each lane's results."""
        for place, values in zip(member.outputs, zip(*rows, strict=True), strict=True):
            self.store(place, values)

    def map(self, member: Member) -> None:
        """Run a member that reduces nothing."""
        self.finish(member, [self.step(member, *each) for each in enumerate(self.starts(member))])
