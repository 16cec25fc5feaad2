"""Cut each group into tasks, and its reductions into blocks that stay in cache.

A group becomes one `scf.forall`, whose trips run every member on one tile; results that stay
inside the group live in a task's scratch. Each member is left with its register tile recorded,
for `vectorize`. Blocks keep the order of a reduction's terms. Only a very long sum rounds
differently, unless the context is strict: stretches of it are summed apart.

    %y = relu(matmul(%x, %w))   =>  scf.forall (%n, %m) shared_outs(%o = %empty) {
                                      %acc = scf.for %k ... { matmul(%x[m, k], pack(%w[k, n])) }
                                      parallel_insert_slice relu(%acc) into %o[m, n]
                                    }
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from terrace.analysis import nests
from terrace.analysis.nests import Access, Combiner
from terrace.dialects import arith, linalg, scf, tensor
from terrace.dialects.builtin import Module
from terrace.dialects.mixed import Index, static_part
from terrace.errors import Remark
from terrace.ir import AnyValue, Block, Builder, Region
from terrace.ir.affine import AffineMap, Dim
from terrace.ir.attributes import UNIT, DenseArrayAttr, IntegerAttr
from terrace.ir.pipeline import Context, NoOptions, define_pass
from terrace.ir.rewrite import erase_dead
from terrace.ir.types import DYNAMIC, I32, INDEX, RankedTensorType, element_type
from terrace.transforms.canonicalize.tensor import cast
from terrace.transforms.indices import sizes_of
from terrace.transforms.schedule.blocks import OpPlan
from terrace.transforms.schedule.groups import LIVE, Group, host_blocks, recorded_groups
from terrace.transforms.schedule.lanes import register_tile
from terrace.transforms.schedule.registers import streamed_input
from terrace.transforms.schedule.tasks import PREFETCH, STREAM, TaskPlan, plan_tasks
from terrace.transforms.structured import build, panels, tiles
from terrace.transforms.structured.combiners import combine, neutral
from terrace.transforms.structured.tiles import Box, Span


@define_pass("tile", reassociates=True)
def tile(module: Module, options: NoOptions, context: Context) -> None:
    """Turn each group of generic ops into a parallel loop over cache-sized tiles."""
    target, strict = context.target, context.strict
    for block in host_blocks(module):
        for group in recorded_groups(block):
            if not any(0 in nests.loop_sizes(op) for op in group.members):
                registers = {op: register_tile(op, target, strict) for op in group.members}
                plan = plan_tasks(group, registers, target, strict)
                context.remarks.append(_remark(group, plan))
                _tile_group(group, plan)
    erase_dead(module)


def _remark(group: Group, plan: TaskPlan) -> Remark:
    op = max(group.members, key=lambda op: nests.nominal_count(nests.loop_sizes(op)))
    cuts = {f"d{group.members[op][axis]}": size for axis, size in plan.tiles.items()}
    parts = [f"{size} of {loop}" for loop, size in cuts.items()]
    message = f"a task takes {', '.join(parts)}" if parts else "one task does all the work"
    if block := plan.ops[op].block:
        message += f"; the reduction runs in blocks of {block}"
    if plan.ops[op].packs:
        message += "; each task packs its own panels"
    return Remark("tiling", op.location, message, data={"tiles": cuts, "block": block})


def _tile_group(group: Group, plan: TaskPlan) -> None:
    b, escaping = Builder.before(group.last), group.escaping()
    roots = [group.first_destination(result) for result in escaping]
    totals = _axis_sizes(group, b)
    counts = [tiles.count(b, totals[axis], size) for axis, size in plan.tiles.items()] or [1]
    outputs = [op.outputs[index] for op, index in roots]
    body = Block([*(INDEX for _ in counts), *(output.type for output in outputs)])
    loop = b.add(scf.Forall.counting(counts, outputs, Region(body)))
    shared = body.arguments[len(counts) :]

    b = b.inside(body)
    spans = {
        axis: tiles.span(b, Dim(0) * size, index, size, totals[axis])
        for (axis, size), index in zip(plan.tiles.items(), body.arguments, strict=False)
    }
    done: dict[AnyValue, AnyValue] = {}
    live = _live_spans(b, group, plan, spans)
    for op, axes in group.members.items():
        box = {**_box(axes, spans), **live.get(op, {})}
        values: list[AnyValue] = []
        for position, access in enumerate(nests.accesses(op)):
            root = op, position - len(op.inputs)
            if access.value in done:
                values.append(done[access.value])
            elif root in roots:
                values.append(tiles.part_of(b, Access(shared[roots.index(root)], access.map), box))
            elif root[1] >= 0 and isinstance(access.value.owner, tensor.Empty):
                sizes = tiles.footprint(b, access, box).sizes
                values.append(tiles.scratch(b, sizes, element_type(access.value.type)))
            else:
                values.append(tiles.part_of(b, access, box))
        part = tiles.restricted(b, op, box, values)
        done.update(zip(op.results, _finish(part, plan.ops[op]), strict=True))

    inserts = Block()
    for result, dest in zip(escaping, shared, strict=True):
        op = result.owner
        assert isinstance(op, linalg.Generic)
        written = Access(dest, nests.outputs(op)[result.index].map)
        part = tiles.footprint(b, written, _box(group.members[op], spans))
        source = _typed_as(b, done[result], static_part(part.sizes))
        b.inside(inserts).add(tensor.ParallelInsertSlice(source, dest, *part.fields()))
    b.add(scf.InParallel(Region(inserts)))
    for old, new in zip(escaping, loop.results, strict=True):
        old.replace_uses(new)
    for op in group.members:
        op.erase()


def _live_spans(
    b: Builder, group: Group, plan: TaskPlan, spans: dict[int, Span]
) -> dict[linalg.Generic, Box]:
    """Where a member says that only the first trips of a loop count, the trips that a task runs."""
    for op, axes in group.members.items():
        loop, counts = op.attributes.get(LIVE), nests.inputs(op)[-1:]
        if not isinstance(loop, IntegerAttr) or not counts or counts[0].map.positions is None:
            continue
        if op.body.entry.arguments[len(op.inputs) - 1].uses:
            continue  # The counts were dropped as unread, and this is another input.
        loops = group.loops_in_step(op, loop.value)
        if not loops or element_type(counts[0].value.type) is not I32:
            continue
        part = build.whole(tiles.part_of(b, counts[0], _box(axes, spans)))
        start = build.fill(b, arith.constant(b, 1, I32), build.empty(b, [], I32))
        (most,) = build.generic(
            b,
            [part],
            [Access(start, AffineMap.of(part.map.dims, []))],
            [linalg.REDUCTION] * part.map.dims,
            lambda b, elements: b.add(arith.MaxSI(*elements)).values,
        ).results
        count = b.add(arith.IndexCast(b.add(tensor.Extract(most, [])).result, INDEX)).result
        steps = [plan.ops[each].registers.extent(i) for each, i in loops.items()]
        step = math.lcm(*steps, *(nests.granules(each)[i] for each, i in loops.items()))
        size = tiles.first_strips(b, count, step, build.trip_counts(b, op)[loop.value])
        return {each: {i: Span(0, size)} for each, i in loops.items()}
    return {}


def _typed_as(b: Builder, value: AnyValue, shape: Sequence[int]) -> AnyValue:
    return cast(b, value, value.typed(RankedTensorType).type.with_shape(shape))


def _box(axes: Sequence[int], spans: dict[int, Span]) -> Box:
    return {axes[axis]: span for axis, span in spans.items()}


def _axis_sizes(group: Group, b: Builder) -> list[Index]:
    """From the first member, whose operands are all made outside the group."""
    op, axes = next(iter(group.members.items()))
    counts = build.trip_counts(b, op)
    pairs = zip(axes, group.axis_sizes(), strict=True)
    return [counts[loop] if size == DYNAMIC else size for loop, size in pairs]


def _finish(op: linalg.Generic, plan: OpPlan) -> Sequence[AnyValue]:
    """Give a task's op its blocks, its panels and its register tile, and return its results."""
    if plan.subtotals:
        return _by_subtotals(op, plan)
    if plan.block is None:
        plan.registers.record(op)
        if plan.streams:
            op.attributes[STREAM] = UNIT
        reader, operand = op, streamed_input(op, plan.registers) if plan.packs else None
        if operand is not None:
            reader = panels.pack_input(op, operand, *plan.registers[:2], tiles.panel_scratch)
        if any(plan.ahead):
            reader.attributes[PREFETCH] = DenseArrayAttr(plan.ahead)
        return op.results
    b, size, loop = Builder.before(op), plan.block, nests.loops(op, linalg.REDUCTION)[0]
    total = build.trip_counts(b, op)[loop]

    def block(b: Builder, index: AnyValue, outputs: Sequence[AnyValue]) -> Sequence[AnyValue]:
        box = {loop: tiles.span(b, Dim(0) * size, index, size, total)}
        values = [tiles.part_of(b, access, box) for access in nests.inputs(op)]
        part = tiles.restricted(b, op, box, [*values, *outputs])
        return _finish(part, replace(plan, block=None))

    results = scf.loop(b, 0, tiles.count(b, total, size), 1, op.outputs, block)
    op.erase()
    return results


def _by_subtotals(op: linalg.Generic, plan: OpPlan) -> Sequence[AnyValue]:
    b, ((loop, size), *others) = Builder.before(op), plan.subtotals
    total, combiners = build.trip_counts(b, op)[loop], nests.combiners(op) or []

    def stretch(b: Builder, index: AnyValue, outputs: Sequence[AnyValue]) -> Sequence[AnyValue]:
        box = {loop: tiles.span(b, Dim(0) * size, index, size, total)}
        values = [tiles.part_of(b, access, box) for access in nests.inputs(op)]
        for combiner, output in zip(combiners, op.outputs, strict=True):
            empty = tiles.scratch(b, sizes_of(b, output), element_type(output.type))
            values.append(build.fill(b, neutral(b, combiner), empty))
        sums = _finish(tiles.restricted(b, op, box, values), replace(plan, subtotals=tuple(others)))
        return [_added(b, *each) for each in zip(combiners, sums, outputs, strict=True)]

    results = scf.loop(b, 0, tiles.count(b, total, size), 1, op.outputs, stretch)
    op.erase()
    return results


def _added(b: Builder, combiner: Combiner, part: AnyValue, total: AnyValue) -> AnyValue:
    ins, outs = [build.whole(part)], [build.whole(total)]
    loops = [linalg.PARALLEL] * ins[0].map.dims
    op = build.generic(b, ins, outs, loops, lambda b, x: [combine(b, combiner, x[1], x[0])])
    return op.results[0]
