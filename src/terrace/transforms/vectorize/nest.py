"""The loops round a register tile: parallel ones carry tensors, reductions carry accumulators."""

from collections.abc import Callable, Iterator, Sequence

from terrace.analysis import nests
from terrace.analysis.nests import Access
from terrace.analysis.parts import possible_sizes, size_bound
from terrace.dialects import arith, linalg, scf, vector
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder, Effects
from terrace.ir.affine import Dim
from terrace.ir.attributes import DenseArrayAttr, IntegerAttr
from terrace.ir.pipeline import Context
from terrace.transforms.indices import apply
from terrace.transforms.schedule.registers import NO_LOOP, RegisterTile, even_strips, native_width
from terrace.transforms.schedule.tasks import PREFETCH, STREAM
from terrace.transforms.structured import build
from terrace.transforms.structured.combiners import combine, neutral
from terrace.transforms.vectorize.access import Place, Spread, read, takes_mask, write
from terrace.transforms.vectorize.body import Body

UNROLL = "terrace.unroll"
"""On a loop: how many of its trips to unroll."""
Values = Sequence[AnyValue]
Inner = Callable[[Builder, Place, Values], Values]


class Nest:
    """Builds the vector code of one regular op, for a register tile that is legal for it."""

    def __init__(self, op: linalg.Generic, plan: RegisterTile, context: Context) -> None:
        self._op, self._plan, strict = op, plan, context.strict
        self._masked_lanes = native_width(op, context.target) * context.target.has_free_masks
        self._counts = build.trip_counts(Builder.before(op), op)
        self._reductions = nests.loops(op, linalg.REDUCTION)
        self._combiners = nests.combiners(op) or []
        if not strict and self._combiners and len(self._reductions) > 2:
            *outer, across, along = self._reductions
            if self._slides(along):
                self._reductions = [*outer, along, across]
        self._starts = [self._simple_start(output) for output in nests.outputs(op)]
        # A sum that starts from zero, and is added to its output at the end, is one block of a
        # sum of sums. It also need not wait for the output to be loaded.
        rounds = any(each.rounds for each in self._combiners)
        self._afresh = rounds and not strict and not all(self._starts)

    def _slides(self, loop: int) -> bool:
        """Whether a window moves along the rows, so that successive trips read the same scalars.

        Unrolled, such a loop would keep them in the registers that the accumulators need.
        """
        return any(
            {loop, self._plan.rows} <= e.dims for each in self._op.maps for e in each.results
        )

    def _simple_start(self, output: Access) -> linalg.Generic | None:
        """The fill or broadcast that a reduction starts from, which then need not be stored."""
        start = output.value.owner
        if not self._reductions or not isinstance(start, linalg.Generic):
            return None
        plain = all(each.positions is not None for each in (*start.maps, output.map))
        return start if plain and len(output.value.uses) == 1 and nests.only_moves(start) else None

    def build(self) -> Values:
        """Add the loops before the op, and return what replaces its results."""
        op, plan = self._op, self._plan
        parallel = nests.loops(op, linalg.PARALLEL)
        if self._reductions:  # Innermost, a strip of rows meets all the panels.
            parallel.sort(key=lambda loop: (loop == plan.lanes, loop == plan.rows))
        pairs = zip(self._starts, op.outputs, strict=True)
        dests = [start.outputs[0] if start else output for start, output in pairs]
        origin = Place(plan, (0,) * len(op.iterators))
        if plan.interleaves(op):
            parallel.remove(plan.rows)
            return self._loops(Builder.before(op), parallel, origin, dests, self._interleaved)
        return self._loops(Builder.before(op), parallel, origin, dests, self._tile)

    def _loops(
        self, b: Builder, loops: Sequence[int], place: Place, carried: Values, inner: Inner
    ) -> Values:
        if not loops:
            return inner(b, place, carried)
        loop, count = loops[0], self._counts[loops[0]]
        step, done = self._extent(loop), 0

        def strips(start: Index, end: Index, extent: int, masked: bool = False) -> Values:
            def strip(b: Builder, index: Index, values: Values) -> Values:
                if masked:
                    there = place.at(loop, index, extent, apply(b, Dim(0) - Dim(1), [end, index]))
                elif (padded := self._padded(loop, extent)) > extent:
                    there = place.at(loop, index, padded, extent)
                else:
                    there = place.at(loop, index, extent)
                return self._loops(b, loops[1:], there, values, inner)

            if isinstance(start, int) and isinstance(end, int) and end - start <= extent:
                return strip(b, start, carried) if end > start else carried
            results = scf.loop(b, start, end, extent, carried, strip)
            if loops == self._reductions[-1:] and (factor := self._unroll(loop, place)) > 1:
                assert results[0].producer
                results[0].producer.attributes[UNROLL] = IntegerAttr(factor)
            return results

        sizes = possible_sizes(count)
        remainders = None if sizes is None else {size % step for size in sizes} - {0}
        if step == 1 or remainders == set():
            return strips(0, count, step)
        # A short strip starts off the grid, so at `x[m mod 12]` it might run past a block's end.
        evens_out = self._reductions and loop not in nests.blocked_loops(self._op)
        if loop == self._plan.rows and evens_out and isinstance(count, int):
            (tall, _), (short, last) = even_strips(count, step)
            carried = strips(0, tall * step, step)
            return strips(tall * step, tall * step + short * last, last)
        if remainders and len(remainders) == 1:
            extents = [step]
        else:  # Ever narrower strips; for lanes, one under a mask is better where it is safe.
            masks = loop == self._plan.lanes and self._can_mask()
            narrow = 2 if loop == self._plan.rows else 4
            extents = [step, narrow] if step >= 2 * narrow and not masks else [step]
            remainders = {step if masks else 1}
        for extent in extents:
            left = Dim(0) - Dim(1)
            end = apply(b, Dim(1) + left // extent * extent, [count, done])
            carried, done = strips(done, end, extent), end
        last = remainders.pop()
        return strips(done, count, last, masked=last == step)

    def _interleaved(self, b: Builder, place: Place, tensors: Values) -> Values:
        """Cut the rows into equal runs, and reduce one row of each at a time."""
        loop, runs = self._plan.rows, self._plan.height
        count = self._counts[loop]
        length = apply(b, Dim(0) // runs, [count])

        def rows(offsets: range) -> Callable[[Builder, Index, Values], Values]:
            def reduce(b: Builder, index: Index, tensors: Values) -> Values:
                starts = (apply(b, Dim(0) + Dim(1) * run, [index, length]) for run in offsets)
                return self._reduce_rows(b, [place.at(loop, start, 1) for start in starts], tensors)

            return reduce

        tensors = scf.loop(b, 0, length, 1, tensors, rows(range(runs)))
        if all(size % runs == 0 for size in possible_sizes(count) or [1]):
            return tensors
        return scf.loop(b, apply(b, Dim(0) * runs, [length]), count, 1, tensors, rows(range(1)))

    def _extent(self, loop: int) -> int:
        planned = self._plan.extent(loop)
        return max(1, min(planned, size_bound(self._counts[loop]) or planned))

    def _padded(self, loop: int, extent: int) -> int:
        """14 lanes would run as 8, 4 and 2. Where masks cost nothing, they run as 16."""
        if not self._masked_lanes or loop != self._plan.lanes or loop in self._reductions:
            return extent
        odd = extent % self._masked_lanes
        pays = odd.bit_count() > 1 and self._can_mask()
        return extent - odd + (1 << odd.bit_length()) if pays else extent

    def _can_mask(self) -> bool:
        """Lanes that are masked off hold made-up values, which must be harmless to compute with."""
        ins = [a for start in self._starts if start for a in self._start_inputs(start)]
        return self._op.all_effects() == Effects.PURE and all(
            takes_mask(access, self._plan) for access in (*nests.accesses(self._op), *ins)
        )

    def _unroll(self, loop: int, place: Place) -> int:
        """Short windows are unrolled whole; a product's loop, enough to hide its bookkeeping."""
        count, plan = self._counts[loop], self._plan
        if loop == plan.lanes or plan.lanes == NO_LOOP or len(nests.computation(self._op)) > 4:
            return 1
        # LLVM would regroup unrolled sums of integers, and run out of registers.
        regroups = place.height > 1 and not any(each.rounds for each in self._combiners)
        if regroups or self._slides(loop):
            return 1
        if isinstance(count, int) and count <= 8:
            return count
        return 4 if place.height >= plan.height - 1 and place.width == plan.width else 1

    def _start_inputs(self, start: linalg.Generic) -> list[Access]:
        """A start's inputs, indexed by this op's loops."""
        written = nests.outputs(self._op)[self._starts.index(start)].map
        own = start.maps[-1].positions or ()
        indices = [written.results[own.index(loop)] for loop in range(len(own))]
        return [
            Access(v, each.substitute(indices, written.dims)) for v, each in nests.inputs(start)
        ]

    def _first_value(self, b: Builder, output: int, dest: Access, place: Place) -> Spread:
        if start := self._starts[output]:
            elements = [read(b, access, place) for access in self._start_inputs(start)]
            return Body(b, place).run(start, [*elements, None])[0]
        return read(b, dest, place)

    def _dests(self, tensors: Values) -> list[Access]:
        return [Access(t, out.map) for t, out in zip(tensors, nests.outputs(self._op), strict=True)]

    def _tile(self, b: Builder, place: Place, tensors: Values) -> Values:
        """Compute and store one tile of each output."""
        if self._plan.lanes in self._reductions:
            return self._reduce_rows(b, [place], tensors)
        op, dests = self._op, self._dests(tensors)

        def firsts() -> list[Spread]:
            return [place.whole(b, self._first_value(b, i, d, place)) for i, d in enumerate(dests)]

        if not self._reductions:
            olds = op.body.entry.arguments[len(op.inputs) :]
            pairs = zip(olds, dests, strict=True)
            results = self._body(
                b, place, [read(b, d, place) if x.uses else None for x, d in pairs]
            )
        elif self._afresh:
            zeros = [place.whole(b, Spread(neutral(b, each))) for each in self._combiners]
            sums = self._reduce(b, place, zeros)
            results = [
                x._replace(value=combine(b, each, first.value, x.value))
                for each, first, x in zip(self._combiners, firsts(), sums, strict=True)
            ]
        else:
            results = self._reduce(b, place, firsts())
        written = [write(b, x, dest, place) for x, dest in zip(results, dests, strict=True)]
        self._prefetch(written, len(op.inputs))
        if STREAM in op.attributes and place.width == self._plan.width and written[0].producer:
            written[0].producer.attributes[STREAM] = op.attributes[STREAM]
        return written

    def _prefetch(self, accessed: Sequence[AnyValue | None], first_operand: int) -> None:
        """Hand the op's distances on to the transfers that read or write its operands."""
        distances = self._op.attributes.get(PREFETCH)
        ahead = distances.values[first_operand:] if isinstance(distances, DenseArrayAttr) else ()
        for value, distance in zip(accessed, ahead, strict=False):
            if (
                distance
                and value
                and isinstance(op := value.owner, vector.TransferRead | vector.TransferWrite)
            ):
                op.attributes[PREFETCH] = IntegerAttr(distance)

    def _body(self, b: Builder, place: Place, olds: Sequence[Spread | None]) -> list[Spread]:
        op = self._op
        pairs = zip(op.body.entry.arguments, nests.inputs(op), strict=False)
        elements = [read(b, access, place) if x.uses else None for x, access in pairs]
        self._prefetch([x and x.value for x in elements], 0)
        return Body(b, place).run(op, [*elements, *olds])

    def _reduce(self, b: Builder, place: Place, firsts: Sequence[Spread]) -> list[Spread]:
        """Each point of the tile has an accumulator of its own, which takes its terms in order."""
        by_row, by_lane = place.height > 1, place.width > 1

        def trip(b: Builder, place: Place, totals: Values) -> Values:
            results = self._body(b, place, [Spread(total, by_row, by_lane) for total in totals])
            return [place.whole(b, x).value for x in results]

        totals = self._loops(b, self._reductions, place, [x.value for x in firsts], trip)
        return [Spread(total, by_row, by_lane) for total in totals]

    def _reduce_rows(self, b: Builder, places: Sequence[Place], tensors: Values) -> Values:
        """Reduce along the lanes at each of `places`, all in the same loops, and store."""
        lanes, count = self._plan.lanes, len(tensors)
        width, dests = self._extent(lanes), self._dests(tensors)

        def neutrals(b: Builder, place: Place) -> list[Spread]:
            return [place.whole(b, Spread(neutral(b, each))) for each in self._combiners]

        def folded(b: Builder, parts: Values, scalars: Values) -> list[AnyValue]:
            return [
                combine(b, each, scalar, part)
                if part.type is scalar.type
                else b.add(vector.Reduction(each.kind, part, scalar)).result
                for each, part, scalar in zip(self._combiners, parts, scalars, strict=True)
            ]

        def started(place: Place) -> list[AnyValue]:
            """Each lane has a partial result; a remainder goes straight into the scalar one."""
            strip = place.at(lanes, 0, width)
            firsts = [self._first_value(b, i, dest, place) for i, dest in enumerate(dests)]
            # The neutral of `maxnumf` is NaN, which is slow to compare with. Its start also serves.
            partial = [
                strip.whole(b, first if "num" in each.kind else x)
                for each, first, x in zip(self._combiners, firsts, neutrals(b, strip), strict=True)
            ]
            return [x.value for x in (*partial, *firsts)]

        def step(b: Builder, place: Place, partial: Values, scalars: Values) -> Values:
            if place.width != width:
                terms = [x.value for x in self._body(b, place, neutrals(b, place))]
                return [*partial, *folded(b, terms, scalars)]
            olds = [Spread(v, False, width > 1) for v in partial]
            new = [x.value for x in self._body(b, place, olds)]
            if mask := place.mask(b, [lanes]):
                pairs = zip(new, partial, strict=True)
                new = [b.add(arith.Select(mask, *pair)).result for pair in pairs]
            return [*new, *scalars]

        def by_place(carried: Values) -> Iterator[tuple[Place, Values, Values]]:
            for place, at in zip(places, range(0, len(carried), 2 * count), strict=True):
                yield place, carried[at : at + count], carried[at + count : at + 2 * count]

        def trip(b: Builder, first: Place, carried: Values) -> Values:
            rows = self._plan.rows
            return [
                value
                for place, partial, scalars in by_place(carried)
                for value in step(
                    b,
                    first if rows == NO_LOOP else first.at(rows, place.starts[rows], 1),
                    partial,
                    scalars,
                )
            ]

        carried = [value for place in places for value in started(place)]
        carried = self._loops(b, self._reductions, places[0], carried, trip)
        for place, partial, scalars in by_place(carried):
            pairs = zip(folded(b, partial, scalars), self._dests(tensors), strict=True)
            tensors = [write(b, Spread(total), dest, place) for total, dest in pairs]
        return tensors
