"""Scatters, as loops that keep the order of the updates of each element.

Once `origins` has traced the indices, a loop *owns* a dimension of the output if its index is the
index there. Its trips then never meet, so tasks can share it out. If no other index varies with it,
it is a *window* too: its trips update a slice, as one generic op.

    out[i[m], n] += x[m, n]    =>    forall blocks of n: for m: out[i[m], block] += x[m, block]
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from terrace.analysis import nests
from terrace.analysis.shapes import Extent
from terrace.dialects import arith, linalg, tensor, tm_tensor
from terrace.dialects.mixed import Index, Slice, static_part
from terrace.ir import AnyValue, Builder
from terrace.ir.pipeline import Context
from terrace.ir.types import INDEX
from terrace.transforms.decompose.building import Values, nest
from terrace.transforms.import_torch.building import (
    Cut,
    compare,
    either,
    in_tasks,
    load,
    require_equal,
    store,
)
from terrace.transforms.import_torch.origins import (
    Element,
    Loop,
    Origin,
    loops_of,
    origin_of,
    over_dimension,
    read,
)
from terrace.transforms.indices import add, multiply
from terrace.transforms.structured import build
from terrace.transforms.structured.tiles import Span

_SMALLEST_TASK = 1 << 14
"""In updates."""
_SHORTEST_RUN = 64
"""Tasks that took less of the last dimension would write to the same cache lines."""


@dataclass(frozen=True)
class Plan:
    loops: list[Loop]
    update: Origin
    terms: list[list[Origin]]
    """For each dimension of the output, what sums to its index."""
    owners: dict[int, Loop]
    windows: dict[int, Loop]


def lower_scatter(op: tm_tensor.Scatter, b: Builder, context: Context) -> Values:
    updates, indices = op.inputs
    require_equal(b, op, Extent(updates, 0), Extent(indices, 0))
    if 0 in (*updates.type.shape, indices.type.shape[0]):
        return op.outputs
    plan = _plan(op)
    sizes = {loop: loop.size.computed(b) for loop in plan.loops}

    def task(b: Builder, spans: Mapping[int, Span], parts: Values) -> Values:
        return _updated(b, op, plan, sizes, spans, parts[0])

    def whole(b: Builder) -> Values:
        # A lone generic op is cut into tasks like any other.
        if not plan.owners or len(plan.windows) == len(plan.loops):
            return task(b, {}, op.outputs)
        return in_tasks(b, op.outputs, _cuts(plan, sizes, context), task)

    if isinstance(count := multiply(b, *sizes.values()), int):
        return whole(b) if count else op.outputs
    # With no updates, a window's corner must be neither read nor checked.
    return either(b, compare(b, count, "sgt", 0), whole, lambda _: op.outputs)


def _plan(op: tm_tensor.Scatter) -> Plan:
    """Each row of updates is a box over the output's last dimensions, moved by its indices."""
    (updates, indices), output = op.inputs, op.outputs[0]
    row, *box = (over_dimension(updates, dim) for dim in range(updates.type.rank))
    terms: list[list[Origin]] = [[at] for at in (*[0] * (output.type.rank - len(box)), *box)]
    for column, dim in enumerate(op.dimension_map):
        terms[dim].append(origin_of(indices, [row, column]))
    terms = [[term for term in each if term != 0] for each in terms]
    update = origin_of(updates, [row, *box])
    if isinstance(update, Element) and update.tensor is output:  # It would have to be copied.
        update = Element(updates, (row, *box))

    loops = [loops_of(*each) for each in terms]
    owners: dict[int, Loop] = {}
    for dim, each in enumerate(terms):
        counts = len(each) == len(loops[dim]) == 1 and not isinstance(each[0], Element)
        if counts and loops[dim][0] not in owners.values():
            owners[dim] = loops[dim][0]
    windows = {d: loop for d, loop in owners.items() if sum(loop in each for each in loops) == 1}
    return Plan(loops_of(row, *box), update, terms, owners, windows)


def _cuts(plan: Plan, sizes: Mapping[Loop, Index], context: Context) -> dict[int, Cut]:
    """A GPU takes all the tasks that it can get, and a CPU a few long ones for each core."""
    if context.gpu:
        return {dim: Cut(sizes[loop], 1) for dim, loop in plan.owners.items()}
    nominal = dict(zip(sizes, map(nests.nominal, static_part(sizes.values())), strict=True))
    wanted = min(2 * context.target.cores, math.prod(nominal.values()) // _SMALLEST_TASK)
    cuts: dict[int, Cut] = {}
    for dim, loop in plan.owners.items():
        if wanted > 1:
            unit = _SHORTEST_RUN if dim == len(plan.terms) - 1 else 1
            tile = math.ceil(nominal[loop] / (wanted * unit)) * unit
            cuts[dim] = Cut(sizes[loop], tile)
            wanted //= math.ceil(nominal[loop] / tile)
    return cuts


def _updated(
    b: Builder,
    op: tm_tensor.Scatter,
    plan: Plan,
    sizes: Mapping[Loop, Index],
    spans: Mapping[int, Span],
    part: AnyValue,
) -> Values:
    """One task's `part` of the output, after all its updates."""
    ranges = {loop: Span(0, size) for loop, size in sizes.items()}
    ranges |= {plan.owners[dim]: span for dim, span in spans.items()}
    windows = {dim: loop for dim, loop in plan.windows.items() if ranges[loop].size != 1}
    serial = [loop for loop in plan.loops if loop not in windows.values()]
    update_type, index_type = (value.type.element for value in op.inputs)

    def combined(b: Builder, steps: Mapping[Loop, Index], old: AnyValue) -> Values:
        new = read(b, plan.update, update_type, absolute(b, steps))
        return b.inline(op.region.entry, [new, old])

    def absolute(b: Builder, steps: Mapping[Loop, Index]) -> dict[Loop, Index]:
        return {loop: add(b, ranges[loop].start, step) for loop, step in steps.items()}

    def index(b: Builder, dim: int, steps: Mapping[Loop, Index]) -> Index:
        if dim in plan.owners:
            return steps.get(plan.owners[dim], 0)
        at = absolute(b, steps)
        types = ((t, index_type if isinstance(t, Element) else INDEX) for t in plan.terms[dim])
        return add(b, *(arith.as_index(b, read(b, term, type, at)) for term, type in types))

    def trip(b: Builder, trips: Values, parts: Values) -> Values:
        steps = dict[Loop, Index](zip(serial, trips, strict=True))
        corner = [index(b, dim, steps) for dim in range(len(plan.terms))]
        if not windows:
            return store(b, combined(b, steps, *load(b, parts, *corner)), parts, *corner)

        def element(b: Builder, old: Values) -> Values:
            inner = {w: b.add(linalg.LoopIndex(i)).result for i, w in enumerate(windows.values())}
            return combined(b, steps | inner, old[0])

        widths = {dim: ranges[loop].size for dim, loop in windows.items()}
        box = Slice.dense(corner, [widths.get(dim, 1) for dim in range(len(corner))])
        old = b.add(tensor.ExtractSlice.of(parts[0], box, static_part(widths.values()))).result
        new = build.generic(b, [], [build.whole(old)], [linalg.PARALLEL] * len(widths), element)
        return [b.add(tensor.InsertSlice(new.results[0], parts[0], *box.fields())).result]

    return nest(b, [ranges[loop].size for loop in serial], [part], trip)
