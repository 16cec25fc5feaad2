"""Kernels in which each thread takes a few neighbouring points of the axes, and works alone.

Neighbouring threads take neighbouring elements. A reduction runs in source order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from terrace.analysis import nests
from terrace.dialects import arith, scf
from terrace.dialects.mixed import Index
from terrace.ir import AnyValue, Builder
from terrace.ir.affine import Dim
from terrace.ir.types import DYNAMIC
from terrace.transforms.gpu import build
from terrace.transforms.gpu.lanes import Lanes, Run, run_for
from terrace.transforms.gpu.members import Member, axis_counts, axis_sizes, places_of
from terrace.transforms.indices import apply, multiply

_THREADS = 128
_MANY_POINTS = 1 << 16
"""With fewer, a reduction needs a thread for each point to keep the GPU busy."""
_PATCH = 8, 4
"""The rows and the runs that one warp takes of a transposed input."""


class Digit(NamedTuple):
    """One digit of a thread's number: it counts `scale` trips of an axis at a time."""

    axis: int
    scale: int
    base: int | None = None
    """How many values it takes, or None if it covers the rest of the axis."""


@dataclass(frozen=True)
class PointPlan:
    members: Sequence[Member]
    digits: Sequence[Digit]
    """The most significant first."""
    run: Run

    def __str__(self) -> str:
        return f"each thread takes {self.run.width} of the parallel trips"


def plan_points(members: Sequence[Member], widest: int) -> PointPlan:
    sizes, reduces = axis_sizes(members), any(each.reduces for each in members)
    whole = [place for place in places_of(members) if all(map(place.uses, range(len(sizes))))]
    # Stores are what must be contiguous, unless most accesses are a reduction's loads.
    model = members[-1].outputs[0]
    if reduces:
        model = max(whole, key=lambda place: place.extent, default=model)
    order = sorted(range(len(sizes)), key=lambda axis: (sizes[axis] != 1, -model.stride(axis)))
    if not order or (reduces and nests.nominal_count(sizes) < _MANY_POINTS):
        return PointPlan(members, [Digit(axis, 1) for axis in order], Run())
    *outer, last = order
    run = run_for(members, last, sizes[last], widest)
    digits = [*(Digit(axis, 1) for axis in outer), Digit(last, run.width)]
    # If an input is transposed, a warp takes a patch, and so uses whole sectors on both sides.
    across = (a for p in whole for a in outer if p.stride(a) == 1 < p.stride(last))
    tall, wide = _PATCH[0], _PATCH[1] * run.width
    for axis in across:
        if (
            DYNAMIC not in (sizes[axis], sizes[last])
            and sizes[axis] % tall == sizes[last] % wide == 0
        ):
            digits = [Digit(a, tall if a == axis else wide if a == last else 1) for a in order]
            digits += Digit(axis, 1, tall), Digit(last, run.width, _PATCH[1])
            break
    return PointPlan(members, digits, run)


def build_points(host: Builder, plan: PointPlan) -> None:
    members, digits = plan.members, plan.digits
    sizes = axis_counts(host, members)
    counts = [base or apply(host, Dim(0) // scale, [sizes[axis]]) for axis, scale, base in digits]
    total = multiply(host, *counts)
    if total == 0:
        return  # A size that the type calls dynamic can still be a constant, and less than a run.
    threads = min(total, _THREADS) if isinstance(total, int) else _THREADS
    kernel = build.Kernel(host, build.pieces(host, total, threads), threads)
    number = apply(kernel.b, Dim(0) * threads + Dim(1), [kernel.block, kernel.thread])

    def body(b: Builder) -> None:
        point: list[Index] = [0] * len(sizes)
        for (axis, scale, _), digit in zip(digits, build.unravel(b, number, counts), strict=True):
            point[axis] = apply(b, Dim(0) + Dim(1) * scale, [point[axis], digit])
        lanes = Lanes(b, point, plan.run)
        for member in members:
            if member.reduces:
                _reduce(lanes, member)
            else:
                lanes.map(member)
        lanes.flush(None)

    build.guarded(kernel.b, build.below(kernel.b, number, total, threads), body)


def _reduce(lanes: Lanes, member: Member) -> None:
    counts, each = [member.count(lanes.b, loop) for loop in member.inner], len(member.outputs)

    def rows(flat: Sequence[AnyValue]) -> list[Sequence[AnyValue]]:
        return [flat[at : at + each] for at in range(0, len(flat), each)]

    def nest(b: Builder, inner: list[Index], totals: Sequence[AnyValue]) -> Sequence[AnyValue]:
        if len(inner) < len(counts):
            count = counts[len(inner)]
            return scf.loop(b, 0, count, 1, totals, lambda b, i, now: nest(b, [*inner, i], now))
        trip = Lanes(b, [*lanes.indices, *inner], lanes.run, outer=lanes)
        return [
            new for lane, olds in enumerate(rows(totals)) for new in trip.step(member, lane, olds)
        ]

    starts = lanes.starts(member)
    may_be_empty = any(member.sizes[loop] <= 0 for loop in member.inner)
    inits = [
        start
        or (lanes.load(place)[lane] if may_be_empty else arith.constant(lanes.b, 0, place.element))
        for lane, row in enumerate(starts)
        for start, place in zip(row, member.outputs, strict=True)
    ]
    lanes.finish(member, rows(nest(lanes.b, [], inits)))
