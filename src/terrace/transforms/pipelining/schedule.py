"""A loop's schedule as data, and the check that it keeps the loop's dependences.

A pipelined loop runs in steps. In step `t` an op of stage `s` works on trip `t - s`, so the ops of
early stages run ahead. Within a step, ops run in the schedule's order.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from terrace.dialects import arith, memref, nvgpu, scf, vector
from terrace.errors import Note
from terrace.ir import AnyValue, Effects, Operation
from terrace.ir.types import BufferType
from terrace.transforms.gpu.marks import PRODUCER

MOST_STAGES = 64
"""Each stage costs a copy of some of the body."""


@dataclass(frozen=True)
class Schedule:
    loop: scf.For
    stages: Mapping[Operation, int]
    """Each op of the body but its terminator, in the order in which a step runs them."""

    @property
    def last_stage(self) -> int:
        return max(self.stages.values(), default=0)

    def runs(self) -> list[tuple[int, list[Operation]]]:
        """The ops in order, with neighbours of one stage together."""
        return [
            (s, list(ops)) for s, ops in itertools.groupby(self.stages, self.stages.__getitem__)
        ]

    def __str__(self) -> str:
        return "\n".join(f"stage {stage}: {describe(op)}" for op, stage in self.stages.items())


def describe(op: Operation) -> str:
    if PRODUCER in op.attributes:
        return nvgpu.TmaAsyncLoad.name
    named = [repr(value) for value in op.values if value.name]
    return f"{', '.join(named)} = {op.name}" if named else op.name


def body_ops(loop: scf.For) -> list[Operation]:
    return list(loop.body.entry)[:-1]


def inputs(op: Operation) -> list[AnyValue]:
    return op.operands + op.captures() if op.regions else op.operands


def source(loop: scf.For, value: AnyValue) -> tuple[Operation, int] | None:
    """The op of the body that gives `value`, and how many trips earlier."""
    body = loop.body.entry
    for distance in range(len(body.arguments)):  # Any longer chain of arguments is a cycle.
        if value.block is not body or value is body.arguments[0]:
            break
        if value.producer:
            return value.producer, distance
        value = body.terminator.slots[value.index - 1].value
    return None


class Dependence(NamedTuple):
    """`later` must run after `earlier` has run for the trip that is `distance` before its own."""

    earlier: Operation
    later: Operation
    distance: int


def check(schedule: Schedule) -> None:
    """Refuse a schedule that is sure to break a dependence.

    Accesses that only may overlap are for the author of the schedule to answer for.
    """
    loop, stages = schedule.loop, schedule.stages
    for op in body_ops(loop):
        if op not in stages:
            raise op.error("is not assigned a pipeline stage", fix="give it a stage and an order")
        if not 0 <= stages[op] < MOST_STAGES:
            fix = f"number the stages from 0 to at most {MOST_STAGES - 1}"
            raise op.error(f"has the invalid pipeline stage {stages[op]}", fix=fix)
    order = {op: position for position, op in enumerate(stages)}
    for message, dependences in (
        ("is an operation scheduled before its operands", _through_values(loop)),
        ("is scheduled before an access to the same memory that it follows", _through_memory(loop)),
    ):
        for earlier, later, distance in dependences:
            if (stages[earlier] - distance, order[earlier]) > (stages[later], order[later]):
                trips = f", {distance} trip{'s' * (distance > 1)} earlier" if distance else ""
                needed = f"it depends on this op of stage {stages[earlier]}{trips}"
                fix = "give it a later stage, or a later place in the order"
                raise later.error(message, note=Note(earlier.location, needed), fix=fix)
    _check_stack(schedule)


def _check_stack(schedule: Schedule) -> None:
    """What a trip allocates on the stack lasts only until the end of the step."""
    made: dict[AnyValue, Operation] = {}
    for op in body_ops(schedule.loop):
        roots = [made[value] for value in inputs(op) if value in made]
        for root in roots:
            if schedule.stages[root] != schedule.stages[op]:
                raise op.error(
                    "uses stack memory that is gone before its stage runs",
                    note=Note(root.location, f"it is allocated in stage {schedule.stages[root]}"),
                    fix="give both ops one stage, or use memref.alloc",
                )
        if root := op if isinstance(op, memref.Alloca) else next(iter(roots), None):
            made.update((x, root) for x in op.values if isinstance(x.type, BufferType))


def _through_values(loop: scf.For) -> Iterator[Dependence]:
    for op in body_ops(loop):
        for value in inputs(op):
            if found := source(loop, value):
                yield Dependence(found[0], op, found[1])


_Place = list[tuple[AnyValue | None, int]]
"""A buffer and its indices, each as a value plus a constant."""


def _place(op: Operation) -> _Place | None:
    """An element that the op is sure to access."""
    match op:
        case memref.Load() | memref.Store():
            return list(map(_split, (op.memref, *op.indices)))
        case vector.TransferRead() | vector.TransferWrite() if not op.mask and all(op.in_bounds):
            return list(map(_split, (op.base, *op.indices)))
        case vector.Load() | vector.Store():
            return list(map(_split, (op.base, *op.indices)))
        case _:
            return None


def _split(index: AnyValue) -> tuple[AnyValue | None, int]:
    if (number := arith.constant_int(index)) is not None:
        return None, number
    op = index.producer
    if isinstance(op, arith.Binary) and type(op) in (arith.AddI, arith.SubI):
        number = arith.constant_int(op.rhs)
        if number is not None:
            return op.lhs, number if type(op) is arith.AddI else -number
    return index, 0


def _through_memory(loop: scf.For) -> Iterator[Dependence]:
    alike: dict[tuple[AnyValue | None, ...], dict[Operation, _Place]] = {}
    for op in body_ops(loop):
        if place := _place(op):
            alike.setdefault(tuple(value for value, _ in place), {})[op] = place
    for places in alike.values():
        writes = {op for op in places if Effects.WRITE in op.own_effects()}
        for a, b in itertools.permutations(places if writes else (), 2):
            if a in writes or b in writes:
                distance = _distance(loop, places[a], places[b], least=0 if a.is_before(b) else 1)
                if distance is not None:
                    yield Dependence(a, b, distance)


def _distance(loop: scf.For, here: _Place, there: _Place, least: int) -> int | None:
    """After how many trips, at `least`, the place `there` is sure to be what `here` is now.

    The two differ only in their constants.
    """
    distances, step = set[int](), arith.constant_int(loop.step)
    for (value, x), (_, y) in zip(here, there, strict=True):
        if value is loop.body.entry.arguments[0] and step and (x - y) % step == 0:
            distances.add((x - y) // step)
        elif x != y:
            return None
        elif value and loop.defines(value):
            distances.add(0)
    distance = min(distances, default=least)
    return distance if len(distances) < 2 and distance >= least else None
