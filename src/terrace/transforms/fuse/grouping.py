"""Choosing the groups: ops that run together, a tile at a time, while the tile is in cache."""

from terrace.analysis import nests
from terrace.dialects import linalg
from terrace.errors import Note, Remark
from terrace.ir import Block, Builder, Operation
from terrace.ir.pipeline import Context
from terrace.ir.rewrite import is_dead
from terrace.transforms.schedule.blocks import panel_bytes
from terrace.transforms.schedule.groups import Group, shared_loops
from terrace.transforms.schedule.products import product_tile
from terrace.transforms.schedule.registers import RegisterTile, streamed_input
from terrace.transforms.schedule.tasks import ONE_TASK
from terrace.transforms.structured import build

_LEAST_TASKS = 8
_THIN = 128
"""The longest side of a streamed input that counts as short, as an attention's heads are."""
_ONE_BLOCK = 1 << 17
"""The trips that one block of a GPU makes in about the time that more launches would take."""


def find_groups(block: Block, context: Context) -> list[Group]:
    """Walk the block once; each op joins those groups of its producers that it can."""
    regular = [op for op in block if isinstance(op, linalg.Generic) and nests.is_regular(op)]
    starts = {op: _own_starts(op) for op in regular}
    for op in [op for op in regular if is_dead(op)]:
        op.erase()
    is_start = {start for each in starts.values() for start in each.values()}
    products = {
        op: t
        for op in regular
        if op.block and not context.gpu and (t := product_tile(op, context.target, context.strict))
    }
    order = {op: position for position, op in enumerate(block)}
    groups: dict[Operation, Group] = {}
    # A group runs where its last member stands, so it closes when another op needs a result.
    closed: set[Group] = set()
    for op in block:
        if op in is_start:
            continue
        hidden = op.captures()
        if isinstance(op, linalg.Generic) and op in starts:
            hidden += [*op.outputs, *(v for start in starts[op].values() for v in start.inputs)]
        closed.update(
            groups[v.owner] for v in hidden if isinstance(v.owner, Operation) and v.owner in groups
        )
        feeding = [groups[v.producer] for v in op.operands if v.producer and v.producer in groups]
        if isinstance(op, linalg.Generic) and op in starts:
            group = Group.of(op)
            rank = {g: (products.keys().isdisjoint(g.members), -order[g.last]) for g in feeding}
            for other in sorted(rank.keys() - closed, key=rank.__getitem__):
                merged = _merged(other, group, op, order)
                shared = op not in products and _loses_an_axis(other, group, merged, products)
                if reason := shared or _objection(merged, products, context):
                    note = Note(other.last.location, "its input is computed here")
                    message = f"not fused with its input: {reason}"
                    context.remarks.append(Remark("fusion", op.location, message, (note,)))
                else:
                    group = merged
            groups.update(dict.fromkeys(group.members, group))
        closed.update(feeding)
    found = [group for op, group in groups.items() if op is group.last]
    return [_with_starts(group, starts) for group in found]


def _own_starts(op: linalg.Generic) -> dict[int, linalg.Generic]:
    """Give a reduction a private copy of each fill or broadcast that it starts from."""
    found: dict[int, linalg.Generic] = {}
    for use in op.uses(linalg.Generic.outputs) if linalg.REDUCTION in op.iterators else ():
        start = use.value.owner
        if not isinstance(start, linalg.Generic) or op.maps[use.index].positions is None:
            continue
        if nests.only_moves(start) and _cuts_freely(start):
            b = Builder.before(op)
            dest = build.empty_like(b, use.value)
            found[use.index] = own = b.add(start.clone({start.outputs[0]: dest}))
            use.set(own.results[0])
    return found


def _cuts_freely(op: linalg.Generic) -> bool:
    return len(Group.of(op).members[op]) == len(op.iterators)


def _with_starts(group: Group, starts: dict[linalg.Generic, dict[int, linalg.Generic]]) -> Group:
    members: dict[linalg.Generic, tuple[int, ...]] = {}
    for op, axes in group.members.items():
        for operand, start in starts[op].items():
            theirs = {mine: loop for loop, mine in shared_loops(op, operand).items()}
            members[start] = tuple(theirs[loop] for loop in axes)
        members[op] = axes
    return Group(members)


def _merged(
    producers: Group, group: Group, op: linalg.Generic, order: dict[Operation, int]
) -> Group:
    """Both groups as one, with the axes along which `op` reads just its own task's tiles."""
    links = [
        (producers.members[producer], shared_loops(op, use.index))
        for use in op.slots
        if isinstance(producer := use.value.owner, linalg.Generic) and producer in producers.members
    ]
    kept: list[tuple[int, int]] = []
    for axis in range(len(links[0][0])):
        loops = {shared.get(axes[axis]) for axes, shared in links}
        if len(loops) == 1 and (loop := loops.pop()) in group.members[op]:
            kept.append((axis, group.members[op].index(loop)))
    members = [(m, tuple(axes[a] for a, _ in kept)) for m, axes in producers.members.items()]
    members += [(m, tuple(axes[a] for _, a in kept)) for m, axes in group.members.items()]
    return Group(dict(sorted(members, key=lambda member: order[member[0]])))


def _loses_an_axis(
    producers: Group, group: Group, merged: Group, products: dict[linalg.Generic, RegisterTile]
) -> str:
    """A mask that all heads share would make each task run all of them."""
    fewer = len(merged.axis_sizes()) < len(group.axis_sizes())
    cheap = products.keys().isdisjoint(producers.members)
    if fewer and cheap and not products.keys().isdisjoint(group.members):
        return "several tasks of the contraction share that input"
    return ""


def _objection(group: Group, products: dict[linalg.Generic, RegisterTile], context: Context) -> str:
    """Why these ops are better run apart, if they are."""
    if context.gpu:
        return _objection_on_gpu(group)
    target = context.target
    work = max(nests.nominal_count(nests.loop_sizes(op)) for op in group.members)
    points = nests.nominal_count(group.axis_sizes())
    mine = [op for op in group.members if op in products]
    for op in mine:
        tile, axes = products[op], group.members[op]
        if op.inputs[streamed_input(op, tile)].owner in group.members:
            return "a contraction must have all of that input packed before it starts"
        reads_member = any(value.owner in group.members for value in op.inputs)
        if len(mine) > 1 or reads_member or len(axes) < len(nests.loops(op, linalg.PARALLEL)):
            if tile.rows not in axes or tile.lanes in axes:
                return "the contraction could not be cut into tiles of whole rows"
            if panel_bytes(op, tile) > target.l2_bytes // 4 and not _is_thin(op, tile):
                return "each task would read more of the contraction's input than the cache holds"
            if points < _LEAST_TASKS * tile.height and work > 16 * ONE_TASK:
                return "there would be too few rows to share among the cores"
    if work <= ONE_TASK:
        return ""
    if points < _LEAST_TASKS:
        return "the two share too few parallel trips to keep the cores busy"
    stored = (r.type for op in group.members if op is not group.last for r in op.results)
    row = max(nests.nominal_count(type.shape) for type in stored) // points
    if row * 4 > target.l2_bytes // 2:
        return "one task's intermediate results would not fit in the cache"
    return ""


def _is_thin(op: linalg.Generic, tile: RegisterTile) -> bool:
    """Whether rereading the streamed input for each few rows moves less than storing those rows
    for another kernel does. So it is in attention, with its short heads and long sequences.
    """
    sizes = nests.loop_sizes(op)
    depth = nests.nominal_count(sizes[loop] for loop in nests.loops(op, linalg.REDUCTION))
    short, long = sorted([depth, nests.nominal(sizes[tile.lanes])])
    return short <= _THIN and nests.nominal(sizes[tile.rows]) * 4 >= long


def _objection_on_gpu(group: Group) -> str:
    """A block has a tile of one contraction, or whole rows of reductions."""
    for op in filter(nests.is_contraction, group.members):
        if any(value.owner in group.members for value in op.inputs):
            return "many blocks read each element of a contraction's input"
        others = (each for each in group.members if each is not op)
        if len(group.members[op]) < len(nests.loops(op, linalg.PARALLEL)) or any(
            len(group.members[each]) < len(each.iterators) for each in others
        ):
            return "it needs more of the contraction's result than one thread has"
    work = max(nests.nominal_count(nests.loop_sizes(op)) for op in group.members)
    if work > _ONE_BLOCK and nests.nominal_count(group.axis_sizes()) < _LEAST_TASKS:
        return "the two share too few parallel trips to keep the GPU busy"
    return ""
