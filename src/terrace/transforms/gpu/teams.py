"""Kernels in which a team of threads takes a row: one point of the axes, with its inner loops.

Each thread takes every so-many-th run of the row, the same ones in every member, so only reductions
need the others: they combine by warp shuffles, and across warps through shared memory. A short row
stays in registers from member to member, so that a softmax reads and writes memory once.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from terrace.analysis import nests
from terrace.analysis.nests import Combiner
from terrace.analysis.provenance import function_of, origin
from terrace.dialects import arith, gpu, memref, scf
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import Dim
from terrace.ir.types import DYNAMIC, I32, I64, INDEX
from terrace.transforms.bufferize.calls import REUSES
from terrace.transforms.gpu import build
from terrace.transforms.gpu.build import WARP
from terrace.transforms.gpu.lanes import Lanes, Run, run_for
from terrace.transforms.gpu.members import Member, axis_counts, axis_sizes, places_of
from terrace.transforms.indices import apply, multiply
from terrace.transforms.structured.combiners import combine, neutral

_THREADS, _LARGEST_TEAM = 128, 512
_RUNS_A_THREAD = 4
"""A team grows past one warp only as far as each thread keeps so many."""
_HELD_ELEMENTS = 32
"""The most of a row that one thread keeps in registers."""
_SHORTEST_ROW, _LONG_ROW, _FEW_ROWS = 16, 2048, 1024


@dataclass(frozen=True)
class TeamPlan:
    members: Sequence[Member]
    size: int
    run: Run
    steps: int | None
    """How many runs each thread holds in registers, or None if it loops over them."""

    def __str__(self) -> str:
        held = ", which stays in registers" if self.steps else ""
        return f"{self.size} threads share each row{held}"


def plan_teams(members: Sequence[Member], widest: int, strict: bool) -> TeamPlan | None:
    """None if the members cannot share rows, or a thread to each point would do better."""
    wide = [each for each in members if each.inner]
    if not wide or not all(_is_shareable(each, wide[:at], strict) for at, each in enumerate(wide)):
        return None
    inner, rows = wide[0].inner, nests.nominal_count(axis_sizes(members))
    length = nests.nominal_count(sizes := wide[0].sizes[inner.start :])
    model = max(places_of(wide), key=lambda place: place.extent)
    across = [s for axis in range(inner.start) if (s := model.stride(axis))]
    contiguous = 0 < model.stride(inner[-1]) < min(across, default=length + 2)
    # A short reduction is one thread's work, but a member that spreads has nowhere else to run.
    long_enough = length >= _SHORTEST_ROW or any(each.spreads for each in wide)
    crowded = length >= _LONG_ROW or (rows < _FEW_ROWS and length > rows * _SHORTEST_ROW)
    if not (contiguous and long_enough) and not crowded:
        return None
    run = run_for(wide, inner[-1], sizes[-1], widest)
    runs = length // run.width
    size = min(_power_of_two(runs), WARP)
    size = max(size, min(_power_of_two(-(-runs // _RUNS_A_THREAD)), _LARGEST_TEAM))
    steps = -(-runs // size)
    held = DYNAMIC not in sizes and steps * run.width <= _HELD_ELEMENTS
    return TeamPlan(members, size, run, steps if held else None)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _is_shareable(member: Member, earlier: Sequence[Member], strict: bool) -> bool:
    if member.reduces:
        found = nests.combiners(member.op)
        if member.spreads or not found or (strict and any(each.rounds for each in found)):
            return False
    sizes = member.sizes[member.inner.start :]
    if not earlier:
        return 0 not in sizes
    # Dynamic sizes are known to be equal only if they are those of one buffer.
    shared = [place for other in earlier for place in other.places if place in member.places]
    known = {each for place in shared for each in place.subscripts}
    return sizes == earlier[0].sizes[member.inner.start :] and all(
        Dim(loop) in known for loop in member.inner if member.sizes[loop] == DYNAMIC
    )


def build_teams(host: Builder, plan: TeamPlan) -> None:
    team = _Team(host, plan)
    for member in plan.members:
        if not member.inner:
            team.row.map(member)
        elif member.reduces:
            team.reduce(member)
        else:
            team.spread(member)
    team.finish()


class _Team:
    def __init__(self, host: Builder, plan: TeamPlan) -> None:
        self.plan, size = plan, plan.size
        first = next(each for each in plan.members if each.inner)
        counts = axis_counts(host, plan.members)
        self.inner = [first.count(host, loop) for loop in first.inner]
        self.runs = apply(host, Dim(0) // plan.run.width, [multiply(host, *self.inner)])
        rows, teams = multiply(host, *counts), _THREADS // size if size <= WARP else 1
        self.kernel = kernel = build.Kernel(host, build.pieces(host, rows, teams), teams * size)
        self.b = b = kernel.b
        number = apply(b, Dim(0) * teams + Dim(1) // size, [kernel.block, kernel.thread])
        self.rank = apply(b, Dim(0) % size, [kernel.thread])
        guard = build.below(b, number, rows, teams)
        self.row = Lanes(b, build.unravel(b, number, counts), Run(), guard)
        self.held: list[Lanes] = []
        for step in range(plan.steps or 0):
            at = apply(b, Dim(0) + step * size, [self.rank])
            inside = build.below(b, at, self.runs, size) if step + 1 == plan.steps else None
            self.held.append(self._lanes(b, at, build.both(b, guard, inside)))

    def _lanes(self, b: Builder, number: Index, guard: AnyValue | None) -> Lanes:
        inner = build.unravel(b, multiply(b, number, self.plan.run.width), self.inner)
        return Lanes(b, [*self.row.indices, *inner], self.plan.run, guard, self.row)

    def _end(self) -> Index:
        """Where a loop over the row's runs ends. A team that has no row makes no trip."""
        b = self.b
        if not self.row.guard:
            return self.runs
        choices = arith.as_value(b, self.runs), arith.constant(b, 0)
        return b.add(arith.Select(self.row.guard, *choices)).result

    def spread(self, member: Member) -> None:
        def trip(b: Builder, number: AnyValue, _: Sequence[AnyValue]) -> Sequence[AnyValue]:
            lanes = self._lanes(b, number, None)
            lanes.map(member)
            lanes.flush(None)
            return ()

        for lanes in self.held:
            lanes.map(member)
        if not self.held:
            scf.loop(self.b, self.rank, self._end(), self.plan.size, (), trip)

    def reduce(self, member: Member) -> None:
        def fold(lanes: Lanes, totals: Sequence[AnyValue]) -> Sequence[AnyValue]:
            for lane in range(self.plan.run.width):
                totals = lanes.step(member, lane, totals)
            return totals

        def trip(b: Builder, number: AnyValue, totals: Sequence[AnyValue]) -> Sequence[AnyValue]:
            return fold(self._lanes(b, number, None), totals)

        b, combiners = self.b, nests.combiners(member.op) or ()
        totals: Sequence[AnyValue] = [neutral(b, each) for each in combiners]
        for lanes in self.held:
            totals = fold(lanes, totals)
        if not self.held:
            totals = scf.loop(b, self.rank, self._end(), self.plan.size, totals, trip)
        for place, combiner, total in zip(member.outputs, combiners, totals, strict=True):
            (start,) = self.row.load(place)
            self.row.store(place, [combine(b, combiner, start, self._everybody(combiner, total))])

    def _everybody(self, combiner: Combiner, own: AnyValue) -> AnyValue:
        """What the whole team's values combine to, in each of its threads."""
        b, warps = self.b, self.plan.size // WARP
        total = _butterfly(b, combiner, own, min(self.plan.size, WARP))
        if warps <= 1:
            return total
        parts = self.kernel.shared([warps], own.type)
        mine, theirs, lane = (
            arith.as_value(b, apply(b, each, [self.rank]))
            for each in (Dim(0) // WARP, Dim(0) % warps, Dim(0) % WARP)
        )
        build.guarded(
            b, build.is_zero(b, lane), lambda b: b.add(memref.Store(total, parts, [mine])).values
        )
        b.add(gpu.Barrier())
        return _butterfly(b, combiner, b.add(memref.Load(parts, [theirs])).result, warps)

    def finish(self) -> None:
        for lanes in self.held:
            lanes.flush(lanes.guard)
        if any(_may_be_among(place.value, self.row.loaded) for place in self.row.pending):
            self.b.add(gpu.Barrier())  # The others may not have read the old values yet.
        self.row.flush(build.both(self.b, self.row.guard, build.is_zero(self.b, self.rank)))


def _may_be_among(buffer: AnyValue, others: Collection[AnyValue]) -> bool:
    """A caller may pass one buffer as an input, and as the destination that reuses it."""
    root = origin(buffer).root
    function = function_of(root)
    reuses = function and function.argument_attribute(root.index, REUSES) is not None
    return reuses or any(origin(each).root is root for each in others)


def _butterfly(b: Builder, combiner: Combiner, x: AnyValue, lanes: int) -> AnyValue:
    """Combine over each aligned set of so many lanes. Both sides of a swap get the same bits."""
    for bit in range(lanes.bit_length() - 1):
        sent = b.add(arith.IndexCast(x, I64)).result if x.type is INDEX else x
        how = arith.constant(b, 1 << bit, I32), arith.constant(b, WARP, I32)
        other = b.add(gpu.Shuffle("xor", sent, *how)).result
        other = b.add(arith.IndexCast(other, INDEX)).result if x.type is INDEX else other
        x = combine(b, combiner, x, other)
    return x
