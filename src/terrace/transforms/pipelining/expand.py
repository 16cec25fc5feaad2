"""Expand a scheduled loop into a prologue, a steady state and an epilogue.

With a load in stage 0 and its use in stage 1:

    for i in 0..n:              x = load(0) if n > 0                  x = load(0) if n > 0
      x = load(i)        =>     for i in 0..n-1:               or     for i in 0..n:
      use(x)                      y = load(i + 1); use(x); x = y        y = load(i + 1) if i < n-1
                                use(x) if n > 0                         use(x); x = y

Each part counts trips from the oldest one that it has not finished, so the steady state is simply
step `last_stage` of the prologue, with block arguments for what earlier steps gave. An op runs for
a trip that does not exist only if it is harmless; what it gives then reaches no real trip, since a
trip depends only on itself and on earlier ones.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from terrace.dialects import arith, scf
from terrace.errors import UnsupportedError
from terrace.ir import AnyValue, Block, Builder, Operation, Region
from terrace.ir.types import I1, IndexType, IntegerType
from terrace.transforms.licm import is_harmless
from terrace.transforms.pipelining.schedule import Schedule, check, inputs
from terrace.transforms.pipelining.stand_ins import StandIns, has_stand_in, with_wide_views_at_uses
from terrace.transforms.pipelining.trips import Guard, Trips, counter_width

Mask = Callable[[Builder, Operation, AnyValue], None]
"""Makes a copy of an op harmless where a condition is false. The builder stands before it."""

_LONGEST_RECOMPUTED = 8


@dataclass(frozen=True)
class Expansion:
    peel: bool = True
    """Finish the last trips after the loop. Otherwise its early stages idle during them."""
    masks: Mapping[Operation, Mask] = field(default_factory=dict[Operation, Mask])
    """Ops that are masked, and not skipped, on a trip that does not exist."""
    observe: Callable[[Operation, str, int], None] = lambda op, part, number: None
    """Is told of each copy of an op: its part, and its trip in the prologue or else its step."""


def expand(schedule: Schedule, options: Expansion) -> scf.For:
    """Replace the loop and give its steady state. If it raises an error, nothing has changed."""
    check(schedule)
    _Expander(schedule, options).refuse_the_impossible()
    return _Expander(with_wide_views_at_uses(schedule), options).run()


@dataclass
class _Part:
    name: str
    b: Builder
    counter: AnyValue
    """The induction variable of the part's trip 0."""
    values: dict[tuple[AnyValue, int], AnyValue]
    """By a value of the original body, and a trip."""
    missing: Callable[[AnyValue, int], AnyValue]
    """Gives a value that the part has not computed."""


class _Expander:
    def __init__(self, schedule: Schedule, options: Expansion) -> None:
        self._loop, self._options, self._last = schedule.loop, options, schedule.last_stage
        self._body, self._before = self._loop.body.entry, Builder.before(self._loop)
        self._trips = Trips(self._loop, self._last)
        self._stand_ins = StandIns(self._loop)
        self._cheap = self._recomputable()
        self._runs = [
            (stage, run) for stage, ops in schedule.runs() for run in self._guarded_runs(ops)
        ]

    def run(self) -> scf.For:
        loop, arguments = self._loop, self._body.arguments[1:]
        prologue = self._prologue()
        steady, carried = self._steady_state(prologue)
        held = dict(zip(carried, steady.results, strict=True))
        if self._options.peel and self._last:
            results = self._epilogue(held)
        else:
            results = [held[argument, 0] for argument in arguments]
        self._stand_ins.free()
        loop.replace(results)
        return steady

    def _prologue(self) -> _Part:
        loop = self._loop
        first = {(a, 0): x for a, x in zip(self._body.arguments[1:], loop.inits, strict=True)}
        part = _Part("prologue", self._before, loop.lower, first, self._stand_in)
        for step in range(self._last):
            self._step(part, step, {s: self._trips.exists(step - s) for s in range(step + 1)})
        return part

    def _steady_state(self, prologue: _Part) -> tuple[scf.For, list[tuple[AnyValue, int]]]:
        loop, last, peel = self._loop, self._last, self._options.peel
        block, carried = Block([loop.lower.type]), list[tuple[AnyValue, int]]()
        counter, b = block.arguments[0], self._before.inside(block)
        counter.name = self._body.arguments[0].name

        def carry(value: AnyValue, trip: int) -> AnyValue:
            carried.append((value, trip))
            argument = block.add_argument(value.type)
            argument.name = value.name
            return argument

        held = {(argument, 0): carry(argument, 0) for argument in self._body.arguments[1:]}
        part = _Part("kernel", b, counter, held, carry)
        stages = dict.fromkeys(stage for stage, _ in self._runs)
        guards = {s: peel or self._trips.followed(b, counter, last - s) for s in stages}
        self._step(part, last, guards)
        # Handing a value on may call for its successor to be carried too: the list grows.
        b.add(scf.Yield([self._at(part, value, trip + 1) for value, trip in carried]))
        inits = [self._at(prologue, value, trip) for value, trip in carried]
        upper = self._trips.limit(last) if peel and last else loop.upper
        steady = self._before.add(scf.For(loop.lower, upper, loop.step, inits, Region(block)))
        steady.properties, steady.attributes = loop.properties, loop.attributes
        return steady, carried

    def _epilogue(self, held: dict[tuple[AnyValue, int], AnyValue]) -> list[AnyValue]:
        """Finish the last `last_stage` trips, or all trips if the loop has fewer."""
        last, arguments, exists = self._last, self._body.arguments[1:], self._trips.exists
        part = _Part(
            "epilogue", self._before, self._trips.first_of_last(last), held, self._stand_in
        )
        results = [held[argument, 0] for argument in arguments]
        for trip in range(last):
            step = last + trip
            self._step(part, step, {s: exists(step - s) for s in range(trip + 1, last + 1)})
            for position, argument in enumerate(arguments):
                if guard := exists(trip):
                    new = self._at(part, argument, trip + 1)
                    if guard is not True:
                        new = part.b.add(arith.Select(guard, new, results[position])).result
                    results[position] = new
        return results

    def _at(self, part: _Part, value: AnyValue, trip: int) -> AnyValue:
        """What a value of the original loop is on one of the part's trips."""
        body = self._body
        while trip and value.owner is body and value.index:
            value, trip = body.terminator.slots[value.index - 1].value, trip - 1
        if value.block is not body:
            return value
        if (value, trip) not in part.values:
            if value is body.arguments[0]:
                part.values[value, trip] = self._trips.advanced(part.b, part.counter, trip)
            elif value.producer and value.producer in self._cheap:
                self._copy(part, part.b, [value.producer], trip)
            else:
                part.values[value, trip] = part.missing(value, trip)
        return part.values[value, trip]

    def _copy(
        self, part: _Part, b: Builder, ops: Sequence[Operation], trip: int
    ) -> list[Operation]:
        copies: list[Operation] = []
        for op in ops:
            copies.append(b.add(op.clone({x: self._at(part, x, trip) for x in inputs(op)})))
            part.values.update(zip([(x, trip) for x in op.values], copies[-1].values, strict=True))
        return copies

    def _step(self, part: _Part, step: int, guards: Mapping[int, Guard]) -> None:
        """Run the stages in `guards`, each where its guard holds."""
        for stage, ops in self._runs:
            if (guard := guards.get(stage)) is None:
                continue
            trip, mask = step - stage, self._options.masks.get(ops[0])
            if guard is True or all(map(_may_run_in_vain, ops)):
                copies = self._copy(part, part.b, ops, trip)
            elif mask:
                condition = guard or arith.constant(part.b, 0, I1)
                copies = self._copy(part, part.b, ops, trip)
                mask(Builder.before(copies[0]), copies[0], condition)
            else:
                copies = self._copy_under(part, guard, ops, trip) if guard else []
            for copy in copies:
                number = trip if part.name == "prologue" else step - self._last
                self._options.observe(copy, part.name, number)

    def _copy_under(
        self, part: _Part, guard: AnyValue, ops: Sequence[Operation], trip: int
    ) -> list[Operation]:
        then, otherwise, needed = Block(), Block(), self._needed_from(ops)
        copies = self._copy(part, part.b.inside(then), ops, trip)
        part.b.inside(then).add(scf.Yield([part.values[value, trip] for value in needed]))
        part.b.inside(otherwise).add(scf.Yield([self._stand_in(x, trip) for x in needed]))
        regions = Region(then), Region(otherwise) if needed else Region()
        branch = part.b.add(scf.If(guard, [value.type for value in needed], *regions))
        part.values.update(zip([(x, trip) for x in needed], branch.results, strict=True))
        return copies

    def _needed_from(self, ops: Sequence[Operation]) -> list[AnyValue]:
        inside, values = set(ops), (value for op in ops for value in op.values)
        return [x for x in values if any(u.ancestor_in(self._body) not in inside for u in x.users)]

    def _guarded_runs(self, ops: Sequence[Operation]) -> list[list[Operation]]:
        """Cut neighbours of one stage so that as few `scf.if`s as possible hold as little."""
        runs: list[list[Operation]] = []
        for is_masked, group in itertools.groupby(ops, self._options.masks.__contains__):
            run = list(group)
            if is_masked:
                runs += ([op] for op in run)
            elif risky := [at for at, op in enumerate(run) if not _may_run_in_vain(op)]:
                runs += run[: risky[0]], run[risky[0] : risky[-1] + 1], run[risky[-1] + 1 :]
            else:
                runs.append(run)
        return [run for run in runs if run]

    def _recomputable(self) -> set[Operation]:
        """Short index arithmetic on the induction variable: a register to carry it costs more."""
        cheap, lengths = set[Operation](), {self._body.arguments[0]: 0}
        for op in self._body:
            on_integers = all(isinstance(x.type, IndexType | IntegerType) for x in op.values)
            if op.values and on_integers and _may_run_in_vain(op):
                inner = (x for x in op.operands if x.block is self._body)
                before = max((lengths.get(x, _LONGEST_RECOMPUTED) for x in inner), default=0)
                if before < _LONGEST_RECOMPUTED:
                    cheap.add(op)
                    lengths.update(dict.fromkeys(op.values, before + 1))
        return cheap

    def refuse_the_impossible(self) -> None:
        loop, step = self._loop, arith.constant_int(self._loop.step)
        if step is not None and (step == 0 if loop.unsignedCmp else step <= 0):
            raise loop.error(f"has the step {step}", fix="give it a positive step")
        if self._last >= 2 ** (counter_width(loop) - 1):
            message = f"cannot count {self._last} trips ahead in {loop.lower.type}"
            raise loop.error(message, fix="use a wider type", kind=UnsupportedError)
        if self._options.peel and self._trips.has_at_least(self._last):
            return
        for stage, ops in self._runs:
            never_idle = stage == self._last and not self._options.peel
            if never_idle or ops[0] in self._options.masks or all(map(_may_run_in_vain, ops)):
                continue
            for value in self._needed_from(ops):
                if value.producer and not has_stand_in(value.type):
                    raise value.producer.error(
                        f"cannot be skipped after the last trip: it gives a {value.type}",
                        fix="put it next to its users, in their stage",
                        kind=UnsupportedError,
                    )

    def _stand_in(self, value: AnyValue, _trip: int) -> AnyValue:
        """Something of the value's type, for a trip that does not exist."""
        return self._stand_ins.of(value.type)


def _may_run_in_vain(op: Operation) -> bool:
    return not op.regions and is_harmless(op)
